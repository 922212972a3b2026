"""All that must be the same for an experiment's old timings to hold, as keyed digests, and what differs from them."""

import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any, cast

from opstudy.job import Job
from opstudy.records import Check, Checked
from opstudy.request import Request
from opstudy.reuse import surroundings
from opstudy.reuse.digest import digest
from opstudy.reuse.observer import Observation, stamp
from opstudy.system import machine
from opstudy.system.secret import key_name, keyed_digest

PROVENANCE_KEYS = ("digest", "digests", "digest_key", "used", "modules")
_MOST_NAMED = 4
_ADDRESS = re.compile(r"0x[0-9a-f]+")


@dataclass(frozen=True)
class _Dependency:
    """A file, a package or a variable. It is stored as two digests, since its name may be private too."""

    description: str
    name_digest: str
    state_digest: str


class Evidence:
    """What is known of an experiment that has just been checked."""

    def __init__(self, request: Request, job: Job, checked: Checked) -> None:
        """`job` is the one that was asked for, before checking isolated any variant."""
        observations = cast(Sequence[Observation], checked.observations)
        modules = {name: file for seen in observations for name, file in seen.modules.items()}
        texts = [word for file in modules.values() for word in surroundings.quoted_words(file)]
        self.digests = _definition_digests(request, job, texts)
        self._variables = [
            _dependency(f"the variable {name}", name, value) for name, value in surroundings.variables(texts).items()
        ]
        self._files = [_file(path) for path in sorted({path for seen in observations for path in seen.files})]
        self._libraries = _libraries(observations)
        self._results = _result_digests(checked)
        self._modules = {name: keyed_digest(surroundings.file_state(file)) for name, file in sorted(modules.items())}
        self._stamps = [path_and_stamp for seen in observations for path_and_stamp in seen.files.items()]
        self._gap = _gap(checked, observations)

    def provenance(self) -> dict[str, Any]:
        """Return the keys to store. Call it after timing, since a file may change until then."""
        can_be_reused = not self._gap and not self._changed_while_in_use()
        return {
            "digest": keyed_digest(self.digests) if can_be_reused else "",
            "digests": self.digests,
            "digest_key": key_name(),
            "used": {
                "variables": _as_stored(self._variables),
                "files": _as_stored(self._files),
                "libraries": _as_stored(self._libraries),
                "results": self._results,
            },
            "modules": self._modules,
        }

    def difference_from(self, stored: Mapping[str, Any]) -> str:
        """Say why the timings of an experiment with this provenance do not hold today. Return "" if they do."""
        if "digest_key" not in stored:
            return "an older opstudy measured it"
        if stored["digest_key"] != key_name():
            return "another machine or user measured it, or opstudy’s cache folder did not last"
        changed = _differing(self.digests, stored["digests"])
        if changed:
            return _sentence(changed)
        obstacle = self._gap or self._changed_while_in_use()
        if obstacle:
            return obstacle
        changed = self._changed_dependencies(stored["used"])
        if not changed:  # a changed file explains a changed output, so only the file is named
            changed = _differing(self._results, stored["used"]["results"])
        if changed:
            return _sentence(changed)
        if not stored["digest"]:
            return "last time a process ended early or started another program, or a file changed while it was in use"
        return ""

    def _changed_dependencies(self, stored: Mapping[str, Mapping[str, str]]) -> list[str]:
        # Which libraries a process has loaded depends on what ran before it, so only those that both had are compared.
        shared_libraries = [library for library in self._libraries if library.name_digest in stored["libraries"]]
        changed = [
            *_changed(self._files, stored["files"]),
            *_changed(shared_libraries, stored["libraries"]),
            *_changed(self._variables, stored["variables"]),
        ]
        # What is gone cannot be named, since only a digest of its name was stored.
        if not changed and len(stored["files"]) > len(self._files):
            changed.append("the list of files that it reads")
        if not changed and len(stored["variables"]) > len(self._variables):
            changed.append("the list of environment variables")
        return list(dict.fromkeys(changed))

    def _changed_while_in_use(self) -> str:
        for path, first_stamp in self._stamps:
            if stamp(path) != first_stamp:
                return f"the file {Path(path).name} changed while it was in use"
        return ""


def without_addresses(message: str) -> str:
    """Return a message without the addresses of objects, which differ on each run."""
    return _ADDRESS.sub("", message)


def _definition_digests(request: Request, job: Job, texts: list[str]) -> dict[str, str]:
    """Return a digest of each part that is known before anything runs. The texts in its code are added to `texts`.

    The functions come from the request, since the job's pickles of them differ from one process to the next.
    """
    variants = [replace(variant, paste="", advice="", python=None) for variant in request.variants.values()]
    variant_settings = {
        name: replace(variant, function=b"", prepare=None, memory=None, probe=None, check=None)
        for name, variant in job.variants.items()
    }
    job_settings = replace(job, variants={}, tasks=[], setup=b"", reference=None, check=b"", metrics={}, shared_data=())
    job_settings = replace(job_settings, vary=())  # the search is always made again, and changes no time
    job_settings = replace(job_settings, revisions={})  # each variant has its commit
    other_pythons = {variant.python for variant in job.variants.values() if variant.python}
    parts = {
        "its variants": digest([variants, variant_settings], texts),
        "its inputs": digest([request.setup, request.cases, request.edge_cases], texts),
        "its checks": digest([request.reference, request.check, request.metrics], texts),
        "its settings": digest([job_settings, request.thread_counts, request.is_private], []),
        # Variables and packages are left out of the machine, so that a change is given its own name.
        "the machine": machine.identity() | {"variables": {}, "versions": sys.version},
        "the installed packages": surroundings.installed_packages(other_pythons),
        "the working folder": str(Path.cwd()),
        "opstudy’s code": surroundings.measuring_code(),
    }
    return {part: keyed_digest(value) for part, value in parts.items()}


def _dependency(description: str, name: str, state: str) -> _Dependency:
    return _Dependency(description, keyed_digest(name), keyed_digest((name, state)))


def _file(path: str) -> _Dependency:
    return _dependency(f"the file {Path(path).name}", path, surroundings.file_state(path))


def _libraries(observations: Sequence[Observation]) -> list[_Dependency]:
    packages = sorted({path for seen in observations for path in seen.packages})
    files = sorted({path for seen in observations for path in seen.library_files})
    libraries = [
        _dependency(f"the package {Path(path).name}", path, surroundings.package_state(path)) for path in packages
    ]
    return libraries + [_file(path) for path in files]


def _case_checks(checked: Checked) -> dict[tuple[int, str], Check]:
    """Return the checks of the cases, in a fixed order. Those of edge cases are never taken over."""
    return {key: checked.checks[key] for key in sorted(checked.checks) if not checked.job.tasks[key[0]].edge_case}


def _result_digests(checked: Checked) -> dict[str, str]:
    checks = _case_checks(checked)
    timed = {key: check for key, check in checks.items() if check.outcome.may_be_timed}
    isolated = [name for name, variant in checked.job.variants.items() if variant.isolated]
    findings = {key: _findings(check) for key, check in checks.items()}
    return {
        "the values of its inputs": keyed_digest({key: check.input_fingerprint for key, check in timed.items()}),
        "its outputs": keyed_digest({key: check.fingerprint for key, check in timed.items()}),
        "the results of its checks": keyed_digest([findings, isolated]),
    }


def _findings(check: Check) -> tuple:
    """Return what a check found, without what differs on each run: times, addresses and the lines of a traceback."""
    outcome = replace(check.outcome, message=without_addresses(check.outcome.message), frames=())
    compilation = check.compilation
    if compilation:
        reasons = without_addresses(compilation.graph_break_reasons)
        compilation = replace(compilation, compile_seconds=0, graph_break_reasons=reasons)
    return astuple(replace(check, outcome=outcome, compilation=compilation, fingerprint=None, input_fingerprint=None))


def _gap(checked: Checked, observations: Sequence[Observation]) -> str:
    """Say why the checks cannot show that nothing has changed. Return "" if they can."""
    if not checked.all_processes_finished:
        return "a process ended early while it was checked"
    programs = [program for seen in observations for program in seen.programs]
    if any(programs):
        return f"it starts another program, {max(programs)}"
    if programs:
        return "it starts another program"
    for (_, variant), check in _case_checks(checked).items():
        if check.outcome.may_be_timed and None in (check.fingerprint, check.input_fingerprint):
            return f"part of the input or the output of {variant} cannot be compared"
    return ""


def _as_stored(dependencies: list[_Dependency]) -> dict[str, str]:
    return {dependency.name_digest: dependency.state_digest for dependency in dependencies}


def _changed(dependencies: list[_Dependency], stored: Mapping[str, str]) -> list[str]:
    return [today.description for today in dependencies if stored.get(today.name_digest) != today.state_digest]


def _differing(today: Mapping[str, str], stored: Mapping[str, str]) -> list[str]:
    return [part for part in today if stored.get(part) != today[part]]


def _sentence(changed: list[str]) -> str:
    named = ", ".join(changed[:_MOST_NAMED])
    if len(changed) > _MOST_NAMED:
        return f"{named} and {len(changed) - _MOST_NAMED} more changed"
    return f"{named} changed"
