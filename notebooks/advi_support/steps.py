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
        # The model is built on this table, so a check with another table does not apply.
        self._table = convert(table)
        self._converting_seconds = time.perf_counter() - start

        advi, optimiser = model(self._table, labels, seed)
        self._mode = mode
        self._parameters = advi.approx.params
        self._step = advi.objective.step_function(
            score=True, obj_optimizer=optimiser, compile_kwargs=compile_options(mode)
        )
        self._initial_state = {shared: copy.deepcopy(shared.get_value()) for shared in self._step.get_shared()}
        self._step()  # Numba compiles on the first call

    def __call__(self, table: np.ndarray, labels: np.ndarray, iterations: int, seed: int) -> list[np.ndarray]:
        self._reset()
        for _ in range(iterations):
            self._step()
        return [parameter.get_value() for parameter in self._parameters]

    def _reset(self) -> None:
        """Put every array and random generator of the model back to what it was before the first step."""
        for shared, value in self._initial_state.items():
            storage = shared.container.storage
            if isinstance(value, np.ndarray):
                storage[0] = value.copy()
            else:
                storage[0].bit_generator.state = value.bit_generator.state

    def profile(self, *_: Any) -> dict[str, Any]:
        """Return what the conversion cost, and the share of a step that goes to indexing the table. It is a probe."""
        import pytensor

        reading = {"converting_seconds": self._converting_seconds, "blas_linked": bool(pytensor.config.blas__ldflags)}
        if self._mode != "NUMBA":  # Numba makes one fused function, which the profiler cannot see into
            reading["indexing_share"] = self._indexing_share()
        return reading

    def _indexing_share(self) -> float:
        from pytensor.compile.profiling import ProfileStats

        statistics = ProfileStats(atexit_print=False)
        profiled_step = self._step.copy(profile=statistics)
        start = time.perf_counter()
        while time.perf_counter() - start < _PROFILED_SECONDS:
            profiled_step()
        seconds_by_op = statistics.op_time()
        indexing = sum(seconds for op, seconds in seconds_by_op.items() if "AdvancedSubtensor" in type(op).__name__)
        return indexing / sum(seconds_by_op.values())


def compile_options(mode: str) -> dict[str, str]:
    """Return PyTensor's options for a back end. Raise NotImplementedError if it cannot run here."""
    import pytensor

    if mode == "CVM" and not pytensor.config.cxx:  # it would silently run Python instead
        raise NotImplementedError("not measured: PyTensor's C back end needs a C++ compiler")
    return {"mode": mode}
