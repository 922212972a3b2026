"""The BLAS study's tables and sentences."""

import itertools
import json
import re
from typing import Any

from opstudy.analysis import claims
from opstudy.analysis.experiment import Experiment
from opstudy.analysis.intervals import Estimate
from opstudy.results import Results
from opstudy.show import findings, markup, plots, wording
from opstudy.studies.blas import kernels
from opstudy.studies.blas.kernels import AVX2, AVX512, NO_AVX
from opstudy.studies.blas.variants import ALL_THREADS, GIGAFLOPS, LIBRARIES, ONE_THREAD, OVERRIDES

PUBLISHED = 10


def rate(operation: str) -> Any:
    return plots.Rate("GFLOP/s", GIGAFLOPS[operation])


def rates(results: Results) -> markup.Shown:
    """A row for each variant, and a column for each case."""
    (experiment,) = results.experiments
    labels = wording.case_labels(experiment.times, brief=False)
    rows: dict[str, dict[str, str]] = {}
    for row in rate(experiment.facts["operation"]).added_to(experiment.rows).itertuples():
        cells = rows.setdefault(row.variant, {"variant": row.variant, "as read in its worker": wording.MISSING})
        cells[labels[row.case]] = row.status
        if row.status == "ok":
            cells["as read in its worker"] = experiment.note(row.case, row.variant)
            cells[labels[row.case]] = wording.estimate(Estimate(row.rate, row.rate_low, row.rate_high))
    return markup.table("GFLOP/s, with 95% intervals", list(rows.values()))


def warnings(results: Results) -> list[str]:
    """What is missing, which library took a generic kernel by itself, and what the shell had set."""
    experiment = results.experiments[0]
    case, notes = next(iter(experiment.times)), []
    for library in LIBRARIES:
        row = experiment.row(case, f"{library}, {ONE_THREAD}")
        if row.status != "ok":
            notes.append(f"{library}: {row.message}")
            continue
        kernel, note = experiment.readings(case, row.variant)[0]["kernel"], experiment.note(case, row.variant)
        if kernel == kernels.MKL_DEFAULT:
            notes.append(
                f"Generic kernel in {library} ({note}): it names no instruction set, as on CPUs that are not Intel's. "
                "Its speed can then differ from routine to routine."
            )
        elif kernels.width_of(kernel) == NO_AVX or kernel.lower() == "armv8":
            notes.append(f"Generic kernel in {library} ({note}): it chose none that is made for this CPU.")
    held = [f"{name}={value}" for name, value in experiment.facts["machine"]["variables"].items() if name in OVERRIDES]
    return notes + [f"This shell sets {', '.join(held)}. Only this study's workers ran without."] * bool(held)


def split(results: Results) -> markup.Shown:
    """Each library's gap to the fastest, as a product of three factors."""
    (experiment,) = results.experiments
    (case,) = experiment.times
    times = experiment.times[case]
    right = set(experiment.rows.variant[experiment.rows.status == "ok"])
    usable = [name for name in LIBRARIES if {f"{name}, {ALL_THREADS}", f"{name}, {ONE_THREAD}"} <= right]
    if len(usable) < 2:
        return markup.bullets(["Not measured: a gap needs two libraries."])
    best = min(usable, key=lambda name: times.seconds(f"{name}, {ALL_THREADS}").value)

    def ladder(library: str) -> list[str]:
        held = AVX2 if f"{library}, {AVX2}" in right else ONE_THREAD
        return [f"{library}, {setting}" for setting in (ALL_THREADS, ONE_THREAD, held)]

    rows = []
    for library in (name for name in usable if name != best):
        whole, serial, level = (times.log_ratios(*pair) for pair in zip(ladder(best), ladder(library), strict=True))
        factors = {
            "gap": list(whole.values()),
            "threads": [whole[worker] - serial[worker] for worker in whole],
            "kernel": [serial[worker] - level[worker] for worker in whole],
            "library": list(level.values()),
        }
        cells = {name: wording.ratio(Estimate.from_logs(logs)) for name, logs in factors.items()}
        if unheld := [name for name in (best, library) if f"{name}, {AVX2}" not in right]:
            cells["library"] += f", with the kernel of {' and '.join(unheld)}, which could not be held to AVX2"
        rows.append({f"{best} over": f"{library} ({experiment.note(case, ladder(library)[0])})", **cells})
    caption = (
        f"Gap = threads × kernel × library, with 95% intervals. {best} is {experiment.note(case, ladder(best)[0])}."
    )
    return markup.table(
        f"{caption} Do not rely on this: {times.reason_withheld}." if times.reason_withheld else caption, rows
    )


def widths(results: Results) -> list[str]:
    """For each library, what each step up in width gains."""
    (experiment,) = results.experiments
    (case,) = experiment.times
    sentences = []
    declined: dict[tuple[str, str, str], list[str]] = {}
    for library in dict.fromkeys(name.partition(", ")[0] for name in experiment.variants):
        for narrow, wide in itertools.pairwise([NO_AVX, AVX2, AVX512]):
            names = [f"{library}, {wide}", f"{library}, {narrow}"]
            if failed := [row for name in names if (row := experiment.row(case, name)).status != "ok"]:
                declined.setdefault((wide, narrow, failed[0].message), []).append(library)
            else:
                sentences.append(_with_kernels(experiment, case, *names))
    return sentences + [
        f"{wide} against {narrow} in {wording.listed(libraries)}: {reason}."
        for (wide, narrow, reason), libraries in declined.items()
    ]


def tenfold(results: Results) -> dict[str, Any]:
    """The arguments of the claim."""
    claim = {
        "claim": "Hacker News: MKL is ten times as fast as OpenBLAS in some operations, on AMD Zen 3",
        "published": f"{PUBLISHED}×",
    }
    gaps = _gaps(results, [("MKL", "OpenBLAS")])
    if not gaps:
        return claim | {"measured": " ".join(note for note in warnings(results) if note.startswith(LIBRARIES[:2]))}
    judged = {claims.judge(PUBLISHED, contrast.speedup, contrast.verdict) for contrast, _ in gaps}
    host = results.experiments[0].facts["machine"]
    on_zen_3 = re.search(r"AMD.*family 25,", host["cpu"]) and "avx512f" not in host["cpu_flags"]
    return claim | {
        "measured": f"At most {gaps[-1][1]}. Of {len(gaps)} comparisons in {wording.listed(list(GIGAFLOPS))}, "
        f"the least is {wording.ratio(gaps[0][0].speedup)}.",
        "holds": True if True in judged else None if None in judged else False,
        "differs": "" if on_zen_3 else "this CPU is not a Zen 3",
    }


def gain_of_avx512(results: Results) -> dict[str, Any]:
    """The arguments of a claim, for the question that the same thread left open."""
    gains, reason = [], ""
    for experiment in results.experiments:
        for case, variant in itertools.product(experiment.times, experiment.variants):
            if variant.endswith(AVX512):
                gain = findings.contrast(experiment, variant, variant.replace(AVX512, AVX2), json.loads(case))
                reason = reason or experiment.row(case, variant).message
                place = f"{experiment.facts['operation']} in {variant.partition(',')[0]}"
                gains += [f"{place} {wording.ratio(gain.speedup)}"] * (not gain.reason_withheld)
    measured = "; ".join(gains) or (reason if reason.startswith("not measured") else "no trusted comparison")
    claim = {"claim": "Hacker News: what does AVX-512 gain over AVX2?", "published": "asked, and left open"}
    return claim | {"measured": measured, "holds": bool(gains) or None, "differs": "no figure was published"}


def widest_gap(results: Results) -> str:
    gaps = _gaps(results, list(itertools.permutations(LIBRARIES, 2)))
    return f"The widest gap on equal threads is {gaps[-1][1]}." if gaps else "Not measured: a gap needs two libraries."


def _gaps(results: Results, pairs: list[tuple[str, ...]]) -> list[tuple[findings.Contrast, str]]:
    """Each pair in each case, on equal threads, from the least. Cases in doubt count only if there are no others."""
    gaps = []
    for experiment in (each for each in results.experiments if each.name in GIGAFLOPS):
        labels = wording.case_labels(experiment.times, brief=False)
        for case, setting, pair in itertools.product(experiment.times, (ALL_THREADS, ONE_THREAD), pairs):
            variant, over = (f"{library}, {setting}" for library in pair)
            contrast = findings.contrast(experiment, variant, over, json.loads(case))
            if contrast.verdict:
                sides = " over ".join(f"{name} ({experiment.note(case, f'{name}, {setting}')})" for name in pair)
                gaps.append(
                    (contrast, f"{wording.ratio(contrast.speedup)}: {sides}, in {experiment.name} at {labels[case]}")
                )
    return sorted([gap for gap in gaps if not gap[0].reason_withheld] or gaps, key=lambda gap: gap[0].speedup.value)


def _with_kernels(experiment: Experiment, case: str, variant: str, over: str) -> str:
    contrast = findings.contrast(experiment, variant, over, json.loads(case))
    return f"{contrast} ({experiment.note(case, variant)}, against {experiment.readings(case, over)[0]['kernel']}.)"
