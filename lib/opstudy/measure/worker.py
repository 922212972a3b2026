"""The worker process: for each task of its job, check the variants, time them, and report."""

import contextlib
import gc
import importlib.util
import json
import os
import pickle
import random
import resource
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from opstudy.measure import arrays, probes
from opstudy.measure.failures import exit_if_device_is_lost, failure
from opstudy.measure.job import REFERENCE_FAILED, SETUP_FAILED, Heartbeat, Job, Row
from opstudy.measure.timing import Timer
from opstudy.measure.trial import InputChanged, Trial
from opstudy.spec import CONTROL
from opstudy.system import devices, machine, modules, nvml

_CHANGED_INPUT = {
    "status": "wrong",
    "message": "changed its input on a later call. If it is meant to, give it mutates=True",
}


class Worker:
    def __init__(self, job: Job, device: devices.Device, beat: Heartbeat) -> None:
        self._job, self._device, self._beat = job, device, beat
        self._retries_left = job.preset.retries

    def run(self, index: int) -> Row:
        """One task's report: a row for each variant, and the samples."""
        job, names = self._job, self._job.todo[index]
        try:
            trial, rows = self._check(index, names)
        except BaseException as error:
            stage = self._beat.read()[0]
            context = REFERENCE_FAILED if stage == "reference" else SETUP_FAILED
            return {"rows": dict.fromkeys(names, failure(error, context)), "samples": []}
        if job.tasks[index].edge_case:
            shown = arrays.describe(arrays.argument_sets(trial.host_arguments)[0])
            return {"rows": {name: rows[name] | {"input": shown} for name in names}, "samples": []}

        samples, shared, helpers = self._time(trial, rows, random.Random(f"{job.seed} {job.worker} {index}"))
        if not trial.inputs_intact():
            message = "a variant changed the shared input on a later call; give each isolated=True to find which"
            changed = _CHANGED_INPUT if len(names) == 1 else {"status": "error", "message": message}
            return {"rows": {name: rows[name] | changed for name in names}, "samples": samples}
        shared |= self._bandwidth(trial)
        if job.worker == 0:
            self._call_again(trial, rows)
        self._probe(trial, rows)
        for name in names:
            rows[name] |= trial.compilations.facts(name)
        # More threads at work than one pool holds: two pools are spinning against each other.
        crowded = helpers >= job.threads and len(names) > 1 and not self._device.is_accelerator
        return {"rows": {name: shared | rows[name] for name in names}, "samples": samples, "crowded": crowded}

    def _check(self, index: int, names: list[str]) -> tuple[Trial, dict[str, Row]]:
        job = self._job
        changed_input: dict[str, Row] = {}
        baseline_usable = job.baseline not in job.failed.get(index, ())
        # With no reference, a variant in a worker of its own still needs the baseline's answer.
        lacks_answer = not job.reference and job.baseline not in names and baseline_usable
        alike = job.variants[names[0]].process == job.variants[job.baseline].process
        borrowed = [job.baseline] if lacks_answer and alike else []
        while True:
            trial, rows = Trial(job, job.tasks[index], self._device, self._beat), {}
            if lacks_answer and not alike:  # here the baseline's function would agree with itself, and prove nothing
                trial.take_over_answer()
            try:
                for name in borrowed + names:
                    rows[name] = changed_input.get(name) or trial.check(name)
                return trial, {name: rows[name] for name in names}
            except InputChanged as change:
                changed_input[name] = {"status": "wrong", "message": str(change)}
                del trial

    def _time(self, trial: Trial, rows: dict[str, Row], shuffler: random.Random) -> tuple[list[Row], Row, int]:
        job = self._job
        self._restore_compiled(trial, rows)
        calls = {name: trial.calls[name] for name, row in rows.items() if row["status"] == "ok"}
        if not calls:
            return [], {}, 0
        if job.baseline in calls:
            calls[CONTROL] = calls[job.baseline]

        def owner(name: str) -> str:
            return job.baseline if name == CONTROL else name

        timer = Timer(
            calls, job.preset, self._device, lambda name: self._beat("call", owner(name)), self._evictor(trial)
        )
        for name in list(calls):
            timer.warm_up(name, rows[owner(name)]["first_call_seconds"])
        samples: list[Row] = []
        while True:
            attempt, helpers, conditions = self._watch_rounds(timer, shuffler)
            disturbed = any(conditions.get(column) for column in ("busy", "gpu_busy", "gpu_throttled"))
            retry = disturbed and self._retries_left > 0
            samples += [sample | {"discarded": retry} for sample in attempt]
            if not retry:
                break
            self._retries_left -= 1
        if not disturbed:  # while the machine stays busy, retrying would only multiply the wait
            self._retries_left = job.preset.retries
        for name, row in timer.failures.items():
            rows[owner(name)] |= row
        torch = sys.modules.get("torch")
        threads = torch.get_num_threads() if torch else job.threads
        return samples, conditions | {"threads": threads}, helpers

    def _restore_compiled(self, trial: Trial, rows: dict[str, Row]) -> None:
        for name, row in rows.items():
            try:
                if row["status"] == "ok":
                    trial.compilations.restore(name)
            except BaseException as error:
                exit_if_device_is_lost(self._device.synchronize, error)
                row |= failure(error, "on a later call: ")

    def _watch_rounds(self, timer: Timer, shuffler: random.Random) -> tuple[list[Row], int, Row]:
        """Run the rounds, and read what else the CPU and the card were doing."""
        card = nvml.CardWatch(self._device.card) if self._device.card else None
        load = probes.LoadWatch()
        samples, helpers = timer.run_rounds(shuffler, card.sample if card else int)
        # An accelerator needs one core, for the thread that launches its work.
        other_cpu, busy = load.read(1 if self._device.is_accelerator else self._job.threads)
        return samples, helpers, {"other_cpu": other_cpu, "busy": busy, **(card.read() if card else {})}

    def _evictor(self, trial: Trial) -> Callable[[], object] | None:
        return probes.evictor(self._device, trial.has_tensors) if self._job.cache == "cold" else None

    def _bandwidth(self, trial: Trial) -> Row:
        self._beat("copy")
        inputs = arrays.argument_sets(trial.arguments)[0]
        moved = trial.output_bytes + (arrays.byte_count(inputs) if self._job.reads_all_input else trial.output_bytes)
        copy_seconds = probes.copy_seconds(moved, self._device, trial.has_tensors, self._evictor(trial))
        return {"bytes": moved, "copy_seconds": copy_seconds}

    def _call_again(self, trial: Trial, rows: dict[str, Row]) -> None:
        """Read each variant's peak memory, and see that it is still right now that it is warm."""
        for name, row in rows.items():
            if name not in trial.calls or row["status"] not in ("ok", "wrong"):
                continue
            held: list[Any] = []
            try:
                call, arguments = trial.calls[name], trial.start_call(name)
                row["peak_bytes"] = probes.peak_bytes(
                    lambda name=name, held=held, given=arguments: held.append(trial.call(name, given)),  # type: ignore[misc]
                    self._device,
                )
                if (
                    row["status"] == "ok"
                    and (verdict := trial.judge(name, call.result(held[0], arguments)))["status"] != "ok"
                ):
                    row |= verdict | {"message": f"on a later call: {verdict['message']}"}
            except BaseException as error:
                exit_if_device_is_lost(self._device.synchronize, error)
                row |= failure(error, "on a later call: ")

    def _probe(self, trial: Trial, rows: dict[str, Row]) -> None:
        for name, row in rows.items():
            if row["status"] == "ok" and (probe := self._job.variants[name].probe):
                self._beat("probe", name)
                call = trial.calls[name]
                try:
                    with call.mode():
                        row["reading"] = json.loads(json.dumps(pickle.loads(probe)(call.function, *call.arguments())))
                except BaseException as error:
                    row |= failure(error, "in its probe: ")


def _start(job: Job) -> devices.Device:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):  # if memory runs out, the system should end this process and not the user's
        Path("/proc/self/oom_score_adj").write_text("1000")
    gc.disable()  # collections take a tenth of the import's time, and find nothing
    if importlib.util.find_spec("torch"):
        import torch

        torch.set_num_threads(job.threads)
    device = devices.open_device(job.device)
    gc.freeze()
    gc.enable()
    return device


def main() -> None:
    job_descriptor, report_descriptor, beat_descriptor = map(int, sys.argv[1:])
    with os.fdopen(job_descriptor, "rb") as file:
        job: Job = pickle.load(file)
    beat = Heartbeat(beat_descriptor, list(job.variants))
    try:
        device = _start(job)
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {error}")
    worker, modules_seen = Worker(job, device, beat), 0
    with os.fdopen(report_descriptor, "w") as reports:
        for index in job.todo:
            report = {"task": index, **worker.run(index)}
            beat("report")
            if job.worker == 0 and len(sys.modules) != modules_seen:
                report["modules"], modules_seen = modules.loaded(), len(sys.modules)
            if job.worker == 0 and index == list(job.todo)[-1]:
                report["process"] = {
                    "thread_pools": machine.thread_pools(),
                    "variables": machine.speed_variables(),
                    "versions": machine.loaded_versions(
                        n for name in job.todo[index] for n in job.variants[name].needs
                    ),
                    **device.describe(),
                }
            print(json.dumps(report), file=reports, flush=True)
    os._exit(0)  # a variant may have left threads that would never let the interpreter end


if __name__ == "__main__":
    main()
