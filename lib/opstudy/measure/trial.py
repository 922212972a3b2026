"""Inside a worker: build one task's inputs, and check each variant on them."""

import contextlib
import copy
import importlib
import pickle
import random
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from opstudy.errors import UsageError
from opstudy.measure import arrays, expect
from opstudy.measure.checks import on_host
from opstudy.measure.failures import OverBudgetError, exit_if_device_is_lost, failure, is_wrong_argument_count
from opstudy.measure.job import Heartbeat, Job, Row, Task
from opstudy.spec import EdgeCase, Function
from opstudy.system.devices import HOST, Device


class InputChanged(Exception):
    """A variant wrote to inputs that the others share, so they must be built again."""


@dataclass(frozen=True)
class Call:
    function: Function
    argument_sets: list[tuple]


@dataclass(frozen=True)
class _Prepared:
    arguments: tuple
    fingerprint: int
    function: Function | None = None
    seconds: float | None = None


class Trial:
    """Variants share one set of inputs: no copy can lose their strides, and none gets a luckier address."""

    def __init__(self, job: Job, task: Task, device: Device, beat: Heartbeat) -> None:
        self._job, self._device, self._beat = job, device, beat
        self._edge: EdgeCase | None = pickle.loads(task.edge_case) if task.edge_case else None
        self._backward = bool(self._edge.backward) if self._edge else job.backward
        self._check = (self._edge and self._edge.check) or pickle.loads(job.check)
        self.calls: dict[str, Call] = {}
        self.output_bytes = 0

        beat("setup")
        self._seed()
        if self._edge:
            made = self._edge.arguments() if callable(self._edge.arguments) else self._edge.arguments
        else:
            made = pickle.loads(job.setup)(**(task.case or {}))
        self.host_arguments = self._as_arguments(made)
        self._refuse_other_devices(self.host_arguments, "an input")
        self.has_tensors = any(map(arrays.is_tensor, arrays.leaves(self.host_arguments)))
        self._note = self._narrowing()
        self._tf32 = device.tf32()  # as setup left it, for all the variants
        self.arguments = self._as_arguments(arrays.map_leaves(self._place, self.host_arguments))
        self._prepared: dict[bytes | None, _Prepared] = {
            None: _Prepared(self.arguments, arrays.fingerprint(self.arguments))
        }
        self.answer = self._run_reference(job.reference) if job.reference else None
        # Named after the inputs too, so that an answer to other inputs is never found.
        task_digest = xxhash.xxh3_64_hexdigest(ascii((task.name, bool(self._edge))).encode())
        self._answer_file = Path(job.answers, f"{task_digest}-{self._prepared[None].fingerprint}")

    def take_over_answer(self) -> None:
        """Use what the baseline returned in its own kind of process."""
        try:
            result = pickle.loads(self._answer_file.read_bytes())
        except Exception:
            self._note += " (the baseline's process had other inputs, or an output that cannot be sent here)"
        else:
            self.answer = expect.from_variant(self._job.baseline, result, self._check)

    def check(self, name: str) -> Row:
        """Prepare a variant, call it once and judge what it returns."""
        row: Row = {}
        try:
            prepared = self._prepare(name)
            row["prepare_seconds"] = prepared.seconds
            function = prepared.function or pickle.loads(self._job.variants[name].function)
            if function is None:
                raise TypeError("the variant has no function, so its prepare step must return one")
            self.calls[name] = Call(self._wrap(function), arrays.argument_sets(prepared.arguments))
            self._seed()
            self._beat("call", name)
            with self._device.watch_fallback() as fallback:
                start = time.perf_counter()
                result = self.call(name)
                row["first_call_seconds"] = time.perf_counter() - start
            self._refuse_other_devices(result, "its output")
            row |= {"fallback": ", ".join(fallback), **self.judge(name, result)}
            if row["status"] == "wrong" and self._is_right_without_tf32(name):
                row["message"] += ". It is right with TF32 off: turn that off in setup, or give a looser check"
        except InputChanged:
            raise
        except BaseException as error:  # sys.exit() included
            exit_if_device_is_lost(self._device.synchronize, error)
            row |= self._judge_exception(name, error)
        if not self.inputs_intact(name):
            raise InputChanged
        return self._restore_threads(name) or self._restore_tf32(name) or row

    def call(self, name: str) -> Any:
        call = self.calls[name]
        result = call.function(*call.argument_sets[0])
        self._device.synchronize()
        return result

    def call_as_checked(self, name: str) -> Any:
        self._seed()
        self._beat("call", name)
        return self.call(name)

    def judge(self, name: str, result: Any) -> Row:
        self._beat("check", name)
        if self.answer is None:
            self.answer = expect.from_variant(name, result, self._check)
            if self._job.answers and name == self._job.baseline and not self._job.worker:
                with contextlib.suppress(Exception):  # those who look for it will say that it is missing
                    self._answer_file.write_bytes(pickle.dumps(on_host(result)))
        source = self.answer.source
        problem = self._misplaced(result) or self.answer.mismatch(result)
        if problem:
            against = "" if source == "reference" else f"disagrees with {source}: "
            if self._job.private and not self._edge:
                problem = "its result differs; the values are private"
            row = {"status": "wrong", "message": against + problem, "checked_against": source}
            return row | self.answer.side_by_side(result) if self._edge else row
        self.output_bytes = arrays.byte_count(result)
        if source == "reference":
            message = "matches the reference"
        elif source == name:
            message = "not checked: there is no reference"
        else:
            message = "agrees with " + ("the baseline" if source == self._job.baseline else source)
        return {"status": "ok", "message": message + self._note, "checked_against": source}

    def inputs_intact(self, name: str | None = None) -> bool:
        """Whether one variant's inputs, or all, are as they were built."""
        self._beat("check", name)
        keys = [self._job.variants[name].prepare] if name else list(self._prepared)
        held = [self._prepared[key] for key in keys if key in self._prepared]
        return all(arrays.fingerprint(prepared.arguments) == prepared.fingerprint for prepared in held)

    def _prepare(self, name: str) -> _Prepared:
        self._beat("prepare", name)
        variant, shared = self._job.variants[name], self._prepared[None]
        if variant.devices and self._device.kind not in variant.devices:
            raise NotImplementedError(f"runs on {', '.join(variant.devices)} only")
        if missing := [module for module in variant.needs if not _loads(module)]:
            raise NotImplementedError(f"needs {', '.join(missing)}, which cannot be imported")
        if variant.memory:
            estimate = pickle.loads(variant.memory)(*arrays.argument_sets(self.arguments)[0])
            if estimate > self._job.memory_budget:
                budget = self._job.memory_budget / 2**30
                raise OverBudgetError(f"needs about {estimate / 2**30:,.1f} GiB; the budget is {budget:.3g} GiB")
        if variant.prepare and variant.prepare not in self._prepared:
            prepare = pickle.loads(variant.prepare)
            self._seed()
            try:
                start = time.perf_counter()
                made = prepare(*self.arguments)
                self._device.synchronize()
                seconds = time.perf_counter() - start
            finally:
                if arrays.fingerprint(self.arguments) != shared.fingerprint:
                    raise InputChanged
            if callable(made) or made is None:
                self._prepared[variant.prepare] = _Prepared(self.arguments, shared.fingerprint, made, seconds)
            else:
                arguments = self._as_arguments(made)
                self._prepared[variant.prepare] = _Prepared(arguments, arrays.fingerprint(arguments), None, seconds)
        return self._prepared[variant.prepare]

    def _run_reference(self, packed: bytes) -> expect.Answer:
        self._beat("reference")
        before = arrays.fingerprint(self.host_arguments)
        self._seed()
        try:
            arguments = arrays.argument_sets(self.host_arguments)[0]
            answer = expect.from_reference(self._wrap(pickle.loads(packed)), arguments, self._check)
        except (IndexError, ValueError, TypeError) as error:
            if not self._edge or is_wrong_argument_count(error):
                raise
            answer = expect.Answer("reference", raises=type(error))
        if arrays.fingerprint(self.host_arguments) != before:
            raise RuntimeError("it changed its input")
        return answer

    def _judge_exception(self, name: str, error: BaseException) -> Row:
        expected = self.answer and self.answer.raises
        if expected and name in self.calls and isinstance(error, expected) and not is_wrong_argument_count(error):
            return {"status": "ok", "message": f"raises {expected.__name__}", "checked_against": "reference"}
        return failure(error, f"expected {expected.__name__}, got " if expected else "")

    def _restore_threads(self, name: str) -> Row | None:
        torch = sys.modules.get("torch")
        if not torch or self._job.variants[name].isolated or torch.get_num_threads() == self._job.threads:
            return None
        message = f"set torch's thread count to {torch.get_num_threads()} for its neighbours too; give it isolated=True"
        torch.set_num_threads(self._job.threads)
        return {"status": "error", "message": message}

    def _restore_tf32(self, name: str) -> Row | None:
        if self._job.variants[name].isolated or self._device.tf32() == self._tf32:
            return None
        self._device.set_tf32(self._tf32)
        return {"status": "error", "message": "changed the TF32 settings for its neighbours too; give it isolated=True"}

    def _is_right_without_tf32(self, name: str) -> bool:
        """cuDNN rounds float32 to TF32 by default, which fails a float32 tolerance through no fault of the variant."""
        settings = self._device.tf32()
        if not self.answer or not any(settings.values()):
            return False
        self._device.set_tf32(dict.fromkeys(settings, False))
        try:
            result = self.call_as_checked(name)
        finally:
            self._device.set_tf32(settings)
        self._beat("check", name)
        return not (self._misplaced(result) or self.answer.mismatch(result))

    def _place(self, leaf: Any) -> Any:
        if self._device.is_accelerator and arrays.is_module(leaf):
            return copy.deepcopy(leaf).to(self._device.kind)  # the reference keeps the original
        return self._device.place(leaf) if arrays.is_tensor(leaf) else leaf

    def _refuse_other_devices(self, values: Any, what: str) -> None:
        """Nobody would wait for that device's work, so only the launch would be timed."""
        for tensor in filter(arrays.is_tensor, arrays.leaves(values)):
            if (kind := tensor.device.type) not in (HOST, "meta", self._device.kind):
                raise UsageError(f"{what} is on {kind}, but the device is {self._device.kind}: give device={kind!r}")

    def _misplaced(self, result: Any) -> str:
        """A variant that leaves its output on the host has skipped a transfer."""
        if self._device.is_accelerator and self.has_tensors:
            for leaf in filter(arrays.is_tensor, arrays.leaves(result)):
                if leaf.device.type != self._device.kind:
                    return f"output is on {leaf.device.type}, expected {self._device.kind}"
        return ""

    def _narrowing(self) -> str:
        """Refuse inputs that the device would silently cut to 32 bits; note the integers that survive it."""
        note = ""
        for tensor in filter(arrays.is_tensor, arrays.leaves(self.host_arguments)):
            if self._device.narrows(tensor.dtype):
                narrowing = f"{self._device.kind} does not hold {arrays.dtype_name(tensor)} in 64 bits"
                if tensor.is_floating_point() or not tensor.equal(tensor.int().long()):
                    raise NotImplementedError(narrowing)
                note = f" ({narrowing}, but these values fit in 32)"
        return note

    def _as_arguments(self, made: Any) -> tuple:
        arguments = made if type(made) is tuple else (made,)
        return expect.require_gradients(arguments) if self._backward else arguments

    def _wrap(self, function: Function) -> Function:
        return expect.with_backward(function, self._edge and self._edge.upstream) if self._backward else function

    def _seed(self) -> None:
        random.seed(self._job.seed)
        np.random.seed(self._job.seed)
        if torch := sys.modules.get("torch"):
            torch.manual_seed(self._job.seed)


def _loads(module: str) -> bool:
    try:
        importlib.import_module(module)
    except ImportError:
        return False
    return True
