"""Run the notebook's model where PyMC is installed, step by step, to time it."""

import copy
import time
from collections.abc import Callable
from typing import Any

import numpy as np

Function = Callable[..., Any]

_PROFILED_SECONDS = 0.3


class Steps:
    """The compiled function that `pm.fit` calls in its loop. Each call starts afresh, so that it can be checked."""

    def __init__(
        self, model: Function, convert: Function, mode: str, table: np.ndarray, labels: np.ndarray, _: int, seed: int
    ) -> None:
        start = time.perf_counter()
        self._table = table = convert(table)  # the model is built on it, so a check with another table does not apply
        self._converting = time.perf_counter() - start
        advi, optimiser = model(table, labels, seed)
        self._mode, self._parameters = mode, advi.approx.params
        self._step = advi.objective.step_function(
            score=True, obj_optimizer=optimiser, compile_kwargs=compile_options(mode)
        )
        self._start = {shared: copy.deepcopy(shared.get_value()) for shared in self._step.get_shared()}
        self._step()  # Numba compiles on the first call

    def __call__(self, table: np.ndarray, labels: np.ndarray, iterations: int, seed: int) -> list[np.ndarray]:
        for shared, value in self._start.items():
            storage = shared.container.storage
            if isinstance(value, np.ndarray):
                storage[0] = value.copy()
            else:
                storage[0].bit_generator.state = value.bit_generator.state
        for _ in range(iterations):
            self._step()
        return [parameter.get_value() for parameter in self._parameters]

    def profile(self, *_: Any) -> dict[str, Any]:
        """What the conversion cost, and the share of a step that goes to indexing the table."""
        import pytensor
        from pytensor.compile.profiling import ProfileStats

        reading = {"converting_seconds": self._converting, "blas_linked": bool(pytensor.config.blas__ldflags)}
        if self._mode == "NUMBA":  # one fused function, which the profiler cannot see into
            return reading
        statistics = ProfileStats(atexit_print=False)
        step, start = self._step.copy(profile=statistics), time.perf_counter()
        while time.perf_counter() - start < _PROFILED_SECONDS:
            step()
        seconds = statistics.op_time()
        indexing = sum(spent for op, spent in seconds.items() if "AdvancedSubtensor" in type(op).__name__)
        return reading | {"indexing_share": indexing / sum(seconds.values())}


def compile_options(mode: str) -> dict[str, str]:
    import pytensor

    if mode == "CVM" and not pytensor.config.cxx:  # it would run Python in silence
        raise NotImplementedError("not measured: PyTensor's C back end needs a C++ compiler")
    return {"mode": mode}
