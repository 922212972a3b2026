"""A measuring process: for each task of its job, check the variants, time them, and report."""

import contextlib
import functools
import json
import os
import pickle
import random
import resource
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from opstudy.calling import calls, settings, trees
from opstudy.calling.effects import InputChanged, Result
from opstudy.calling.failures import exit_if_device_is_lost, failure
from opstudy.checking import second_input
from opstudy.checking.case import Trial
from opstudy.job import REFERENCE_FAILED, SETUP_FAILED, Heartbeat, Job, Row, is_timed
from opstudy.revisions import earlier_code
from opstudy.sending import bulk, sources
from opstudy.spec import CONTROL, NOT_CHECKED, Preset
from opstudy.stages import usage
from opstudy.system import clock, devices, machine, nvml
from opstudy.timing import probes, profiling
from opstudy.timing.timer import SLOW_CALL, Timer

_CHANGED_INPUT = {
    "status": "wrong",
    "message": "changed its input on a later call. If it is meant to, give it mutates=True",
    "is_off": False,
}
_ONE_OFF_SECONDS = 0.25  # what a first call in a new process may lose to page faults and to loading code


class Worker:
    def __init__(self, job: Job, device: devices.Device, beat: Heartbeat) -> None:
        self._job, self._device, self._beat = job, device, beat
        self._retries_left = job.preset.retries
        self._load = probes.LoadWatch()
        self._threads_can_settle = True
        self._failed: set[tuple[int, str]] = set()
        self._visited: set[tuple[int, str]] = set()
        self._state_at_start = settings.read(device.tf32)

    def run(self, pass_number: int, index: int) -> Row:
        """The report of one pass over one task: a row for each variant, and the samples."""
        names = [name for name in self._job.todo[pass_number, index] if (index, name) not in self._failed]
        report: Row = self._run(pass_number, index, names) if names else {"rows": {}, "is_last": False}
        self._failed |= {(index, name) for name, row in report["rows"].items() if not is_timed(row)}
        self._visited |= {(index, name) for name in names}
        return {"pass": pass_number, "task": index, **report}

    def _run(self, pass_number: int, index: int, names: list[str]) -> Row:
        job = self._job
        try:
            trial, rows = self._recognise(index, names) or self._check(index, names)
        except BaseException as error:
            stage = self._beat.read()[0]
            context = REFERENCE_FAILED if stage == "reference" else SETUP_FAILED
            return {"rows": dict.fromkeys(names, failure(error, context)), "is_last": self._state_has_changed()}
        if job.only_profiles:
            report = {"rows": rows, "profile": self._profile(trial, rows)}
        elif job.tasks[index].edge_case:
            shown = trees.describe(calls.argument_sets(trial.host_arguments)[0])
            report = {"rows": {name: rows[name] | {"input": shown} for name in names}}
        elif self._disturbers(trial, names):
            report = {"rows": rows}
        else:
            report = self._measure(trial, pass_number, index, rows)
        # What a variant has changed would reach the next case's setup too.
        is_last = bool(trial.changes) or (job.is_forked and self._state_has_changed())
        has_samples = not (job.only_profiles or job.tasks[index].edge_case)
        return report | {"changes": self._disturbers(trial, names) if has_samples else {}, "is_last": is_last}

    def _state_has_changed(self) -> bool:
        return bool(settings.changes(self._state_at_start, settings.read(self._device.tf32)))

    def _disturbers(self, trial: Trial, names: list[str]) -> dict[str, str]:
        """The variants that changed something in a process that is not theirs alone, and what."""
        job = self._job
        groups = [job.group_of(name) for name in job.variants]
        alone = [name for name in names if groups.count(job.group_of(name)) == 1]
        return {name: changed for name, changed in trial.changes.items() if name not in alone}

    def _recognise(self, index: int, names: list[str]) -> tuple[Trial, dict[str, Row]] | None:
        """An output that is, bit for bit, one that has passed needs no reference. None if any is not."""
        passed = {name: self._job.checked.get((index, name), {}) for name in names}
        if not all(row.get("fingerprint") for row in passed.values()):
            return None
        trial, rows = Trial(self._job, self._job.tasks[index], self._device, self._beat, judges=False), {}
        for name in names:
            row = trial.check(name)
            if row.get("fingerprint") != passed[name]["fingerprint"]:
                return None
            rows[name] = passed[name] | row
        return trial, rows

    def _check(self, index: int, names: list[str]) -> tuple[Trial, dict[str, Row]]:
        job = self._job
        changed_input: dict[str, Row] = {}
        baseline = job.variants[job.baseline]
        # With no reference, a variant that runs without the baseline still needs the baseline's answer.
        lacks_answer = not job.reference and job.baseline not in [*names, *job.failed.get(index, ())]
        can_borrow = job.variants[names[0]].process == baseline.process and not baseline.changes
        borrowed = [job.baseline] if lacks_answer and can_borrow else []
        while True:
            trial, rows = Trial(job, job.tasks[index], self._device, self._beat), {}
            if lacks_answer and not can_borrow:  # here the baseline's function would prove nothing, or do harm
                trial.take_over_answer()
            try:
                for name in borrowed + names:
                    rows[name] = changed_input.get(name) or trial.check(name)
                return trial, {name: rows[name] for name in names}
            except InputChanged as change:
                changed_input[name] = {"status": "wrong", "message": str(change)}
                del trial

    def _measure(self, trial: Trial, pass_number: int, index: int, rows: dict[str, Row]) -> Row:
        job = self._job
        self._restore_compiled(trial, rows)
        if job.is_first:
            for name in (name for name, row in rows.items() if is_timed(row)):
                found = trial.find_shortcut(name, rows[name]["first_call_seconds"])
                rows[name] |= {"is_off": False} if found and rows[name]["status"] == "wrong" else found
            second_input.check(trial, rows)  # afterwards, or a cache by address would know the search's new inputs
        build_seconds = {name: self._build_seconds(trial, index, name, rows) for name in rows}
        preset = job.preset.for_pass(pass_number, statistics.fmean(build_seconds.values()))
        shuffler = random.Random(f"{job.seed} {job.worker} {pass_number} {index}")
        with usage.paused():
            samples, shared, crowded = self._time(trial, rows, preset, shuffler)
        first_round = pass_number * job.preset.rounds * job.preset.passes  # so that no two passes share a round
        samples = [sample | {"round": first_round + sample["round"]} for sample in samples]
        try:
            trial.require_intact()
        except InputChanged:
            message = "a variant changed the shared input on a later call; give each isolated=True to find which"
            changed = _CHANGED_INPUT if len(rows) == 1 else {"status": "error", "message": message}
            return {"rows": {name: row | changed for name, row in rows.items()}, "samples": samples}
        if not pass_number:
            shared |= self._bandwidth(trial)
            if job.worker == 0:
                self._call_again(trial, rows)
            self._probe(trial, rows)
        for name, row in rows.items():
            row |= trial.compilations.facts(name)
            if is_timed(row):
                row["cost_seconds"] = build_seconds[name] + row["rounds_seconds"]
        return {"rows": {name: shared | row for name, row in rows.items()}, "samples": samples, "crowded": crowded}

    def _build_seconds(self, trial: Trial, index: int, name: str, rows: dict[str, Row]) -> float:
        """What one more pass would spend on a variant before its rounds, with its share of the setup."""
        first_call = rows[name].get("first_call_seconds", 0)
        if (index, name) not in self._visited and first_call < _ONE_OFF_SECONDS:
            first_call = 0
        will_be_recognised = self._job.is_first and all(row.get("fingerprint", True) for row in rows.values())
        shared = trial.setup_seconds + (0 if will_be_recognised else trial.reference_seconds)
        return shared / len(rows) + (rows[name].get("prepare_seconds") or 0) + first_call

    def _time(
        self, trial: Trial, rows: dict[str, Row], preset: Preset, shuffler: random.Random
    ) -> tuple[list[Row], Row, bool]:
        """The samples, the conditions that they were taken under, and whether two thread pools competed."""
        job = self._job
        timed = {name: trial.calls[name] for name, row in rows.items() if is_timed(row)}
        if not timed:
            return [], {}, False
        known = rows.get(job.baseline, {}).get("call_seconds") or 0
        if job.baseline in timed and (preset.least_rounds > 1 or known < SLOW_CALL):  # a slow one has it in one pass
            timed[CONTROL] = timed[job.baseline]

        def owner(name: str) -> str:
            return job.baseline if name == CONTROL else name

        announce, watch = (lambda name: self._beat("call", owner(name))), (lambda name: trial.watch(owner(name)))
        timer = Timer(timed, preset, self._device, announce, self._evictor(trial), watch)
        for name in list(timed):
            timer.warm_up(name, rows[owner(name)]["first_call_seconds"], rows[owner(name)].get("call_seconds"))
        samples, conditions, crowded = self._run_until_undisturbed(timer, shuffler)
        for name in timer.leaking():
            trial.changes.setdefault(owner(name), "the memory that is held between calls")
        for name, row in timer.failures.items():
            rows[owner(name)] |= row
        for name, seconds in timer.call_seconds.items():
            if name != CONTROL:
                rows[name]["call_seconds"] = seconds
                rows[name]["rounds_seconds"] = timer.cost(name, job.preset.for_pass(1))
        return samples, conditions, crowded and len(rows) > 1

    def _run_until_undisturbed(self, timer: Timer, shuffler: random.Random) -> tuple[list[Row], Row, bool]:
        job, samples, was_crowded = self._job, [], False
        torch = sys.modules.get("torch")
        threads = torch.get_num_threads() if torch else job.threads  # setup may have set its own
        while True:
            self._threads_can_settle = self._threads_can_settle and timer.settle()
            attempt, helpers, conditions = self._watch_rounds(timer, shuffler, threads)
            # More threads at work than one pool holds: two pools are spinning against each other.
            crowded = helpers >= max(threads, job.threads) and not self._device.is_accelerator
            disturbed = any(conditions.get(column) for column in ("busy", "gpu_busy", "gpu_throttled"))
            retry = (crowded and not was_crowded) or (disturbed and self._retries_left > 0)
            samples += [sample | {"discarded": retry} for sample in attempt]
            if not retry:
                break
            if crowded and not was_crowded:  # a pool that only the setup or the reference woke will go to sleep
                was_crowded = True
                probes.wait_for_idle_threads()
            else:
                self._retries_left -= 1
                self._load = probes.LoadWatch()
        if not disturbed:  # while the machine stays busy, retrying would only multiply the wait
            self._retries_left = job.preset.retries
        return samples, conditions | {"threads": threads}, crowded

    def _restore_compiled(self, trial: Trial, rows: dict[str, Row]) -> None:
        for name, row in rows.items():
            try:
                if is_timed(row):
                    trial.compilations.restore(name)
            except BaseException as error:
                exit_if_device_is_lost(self._device.synchronize, error)
                row |= failure(error, "on a later call: ")

    def _watch_rounds(self, timer: Timer, shuffler: random.Random, threads: int) -> tuple[list[Row], int, Row]:
        """Run the rounds, and read what else the CPU and the card were doing."""
        card = nvml.CardWatch(self._device.card) if self._device.card else None
        self._load.mark()
        samples, helpers = timer.run_rounds(shuffler, card.sample if card else int)
        # An accelerator needs one core, for the thread that launches its work.
        other_cpu, busy = self._load.read(1 if self._device.is_accelerator else threads)
        return samples, helpers, {"other_cpu": other_cpu, "busy": busy, **(card.read() if card else {})}

    def _evictor(self, trial: Trial) -> Callable[[], object] | None:
        return probes.evictor(self._device, trial.has_tensors) if self._job.cache == "cold" else None

    def _bandwidth(self, trial: Trial) -> Row:
        self._beat("copy")
        inputs = calls.argument_sets(trial.inputs.placed)[0]
        moved = trial.output_bytes + (trees.byte_count(inputs) if self._job.reads_all_input else trial.output_bytes)
        copy_seconds = probes.copy_seconds(moved, self._device, trial.has_tensors, self._evictor(trial))
        return {"bytes": moved, "copy_seconds": copy_seconds}

    def _call_again(self, trial: Trial, rows: dict[str, Row]) -> None:
        """Read each variant's peak memory, and see that it is still right now that it is warm."""
        for name, row in rows.items():
            if name not in trial.calls or row["status"] not in ("ok", "wrong", NOT_CHECKED):
                continue
            held: list[Any] = []
            try:
                arguments = trial.calls[name].arguments()
                row["peak_bytes"] = probes.peak_bytes(
                    lambda name=name, held=held, given=arguments: held.append(trial.call(name, given)),  # type: ignore[misc]
                    self._device,
                )
                if row["status"] != "ok" or (
                    row["fingerprint"] and row["fingerprint"] == Result.of(held.pop()).signature
                ):
                    continue
                verdict = trial.verdict(name, trial.observe(name, trial.inputs, self._job.seed))
                if verdict["status"] == "wrong":
                    row |= verdict | {"message": f"on a later call: {verdict['message']}", "is_off": False}
            except BaseException as error:
                exit_if_device_is_lost(self._device.synchronize, error)
                row |= failure(error, "on a later call: ")

    def _probe(self, trial: Trial, rows: dict[str, Row]) -> None:
        for name, row in rows.items():
            if is_timed(row) and row["status"] != "wrong" and (probe := self._job.variants[name].probe):
                self._beat("probe", name)
                call = trial.calls[name]
                try:
                    with call.mode():
                        row["reading"] = json.loads(json.dumps(pickle.loads(probe)(call.function, *call.arguments())))
                except BaseException as error:
                    row |= failure(error, "in its probe: ")

    def _profile(self, trial: Trial, rows: dict[str, Row]) -> list[Row]:
        self._restore_compiled(trial, rows)
        found: list[Row] = []
        for name in (name for name, row in rows.items() if is_timed(row)):
            with contextlib.suppress(Exception):  # another interpreter may have no torch
                announce = functools.partial(self._beat, "profile", name)
                operators = profiling.operators(trial.calls[name], self._device, announce)
                found += [{"variant": name, **row} for row in operators]
        return found


def _start(job: Job) -> devices.Device:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):  # if memory runs out, the system should end this process and not the user's
        Path("/proc/self/oom_score_adj").write_text("1000")
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(job.threads)
    settings.adopt(job.modes)
    device = devices.open_device(job.device)
    clock.take()
    return device


def _describe(job: Job, device: devices.Device) -> Row:
    needs = [module for names in job.todo.values() for name in names for module in job.variants[name].needs]
    return {
        "thread_pools": machine.thread_pools(),
        "variables": machine.speed_variables(),
        "versions": machine.loaded_versions(needs),
        **device.describe(),
    }


def work(job_descriptor: int, data_descriptor: int, report_descriptor: int, beat_descriptor: int) -> None:
    preloaded = set(sys.modules)
    with os.fdopen(job_descriptor, "rb") as file:
        job: Job = pickle.load(file)
    bulk.reader.descriptor, earlier_code.checkouts = data_descriptor, Path(job.scratch)
    beat = Heartbeat(beat_descriptor, list(job.variants))
    watch = usage.Watch(job)
    device = _start(job)
    worker, modules_seen = Worker(job, device, beat), 0
    with os.fdopen(report_descriptor, "w") as reports:
        for step in job.todo:
            report = worker.run(*step)
            beat("report")
            is_last = report["is_last"] or step == next(reversed(job.todo))
            if job.is_first and len(sys.modules) != modules_seen:
                modules_seen = len(sys.modules)
                report["libraries"] = [name for name in list(sys.modules) if name not in preloaded]
                report["sources"] = sources.imported()
            if job.is_first and is_last:
                report["process"] = _describe(job, device)
            report["usage"] = watch.report(is_last)
            print(json.dumps(report), file=reports, flush=True)
            if is_last:
                break
