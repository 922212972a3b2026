"""Put a finished comparison into the stored tables, with its provenance and without its private data."""

from opstudy import store
from opstudy.job import Job
from opstudy.records import Checked, Measurement, Row
from opstudy.request import Request
from opstudy.show import snippets
from opstudy.stages import rows, search_rows
from opstudy.system import machine, privacy
from opstudy.system.progress import say_privately

_MOST_FAILURES_TOLD = 10


def tables(request: Request, checked: Checked, measurement: Measurement) -> store.Tables:
    edge_cases = rows.edge_case_rows(checked) + _with_scrubbed_scripts(search_rows.failure_rows(request, checked))
    variations = search_rows.variation_rows(checked)
    outcomes = measurement.outcomes
    if request.is_private:
        _tell_failures(edge_cases + outcomes)
        edge_cases = [privacy.withhold_data(row) for row in edge_cases]
        outcomes = [privacy.withhold_data(row) for row in outcomes]
        variations = [row | {"message": ""} for row in variations]
    contents = {
        "samples": measurement.samples,
        "outcomes": outcomes,
        "checks": edge_cases,
        "variations": variations,
        "profile": measurement.profile,
    }
    provenance = {"git_commit": machine.git_commit(), "machine": machine.identity()}
    provenance |= measurement.provenance | _what_was_asked(request, checked.job)
    return store.build_tables(request.options.study, request.experiment, contents, provenance)


def _with_scrubbed_scripts(failures: list[Row]) -> list[Row]:
    return [row | {"script": privacy.scrub(row["script"])} for row in failures]


def _what_was_asked(request: Request, job: Job) -> Row:
    variants = [
        {
            "name": name,
            "paste": privacy.scrub_code(variant.paste or snippets.paste(variant)),
            "advice": variant.advice,
            "tolerance": variant.tolerance,
            "revision": job.variants[name].revision,
        }
        for name, variant in request.variants.items()
    ]
    return {
        "operation": request.op.name if request.op else request.experiment,
        "variants": variants,
        "has_reference": job.reference is not None,
        "check": _name_of_check(request),
        "backward": job.backward,
        "inference": job.inference,
        "modes": job.modes,
        "preset": request.options.preset,
        "threads": request.thread_counts if request.options.sweeps_threads else request.thread_counts[0],
        "cache": job.cache,
        "seed": privacy.hidden(job.seed),
        "timeout": job.timeout,
        "budget": job.budget,
        "memory_budget": job.memory_budget,
    }


def _name_of_check(request: Request) -> str:
    if isinstance(request.check, str):
        return request.check
    return "custom" if request.check else "none"


def _tell_failures(stored_rows: list[Row]) -> None:
    """Tell the user why variants failed, in a place where nothing is stored."""
    messages = {row["variant"]: row["message"] for row in stored_rows if row["status"] in ("wrong", "error", "crashed")}
    for variant, message in list(messages.items())[:_MOST_FAILURES_TOLD]:
        say_privately(f"{variant}: {message}")
