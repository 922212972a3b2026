"""What NVIDIA's driver says about a card: what it is, how fast it is clocked, and who else uses it."""

import contextlib
import functools
import statistics
import time
from typing import Any

# The bits of nvmlClocksEventReasons that mean a limit was hit. The others mean idleness or a chosen clock.
_LIMITS = {0x4: "power cap", 0x8: "hardware slowdown", 0x20: "temperature", 0x40: "temperature", 0x80: "power brake"}
_LEAST_CLOCK_SHARE = 0.75  # of the highest clock. Large matrix products touch the power cap on a healthy card
_TOLERATED_USE = 0.1  # a desktop on the card takes a few percent
_SETTLE_SECONDS = 2.0  # the driver averages use over periods of up to a second


class Card:
    """One card, read through the module `pynvml`. Reading it opens no CUDA context.

    A reading is None if the card, its driver or pynvml lacks it. Virtual and partitioned cards lack several.
    """

    def __init__(self, library: Any, handle: Any) -> None:
        self._library = library
        self._handle = handle
        self.was_idle = not _is_busy(self.use())

    def describe(self) -> dict[str, Any]:
        """Return the facts about the card that are stored with an experiment."""
        milliwatts = self._read("EnforcedPowerLimit")
        return {
            "driver": self._library.nvmlSystemGetDriverVersion(),
            "highest_mhz": self.highest_mhz(),
            "power_limit_watts": None if milliwatts is None else milliwatts / 1000,
        }

    def name(self) -> str:
        return self._read("Name")

    def mhz(self) -> int | None:
        return self._read("ClockInfo", self._library.NVML_CLOCK_SM)

    def highest_mhz(self) -> int | None:
        return self._read("MaxClockInfo", self._library.NVML_CLOCK_SM)

    def limits_hit(self) -> set[str]:
        """Return the names of the limits that are holding the clock down."""
        # Older drivers have only the second name, and NVIDIA is removing it from newer ones.
        bits = self._read("CurrentClocksEventReasons") or self._read("CurrentClocksThrottleReasons") or 0
        return {name for bit, name in _LIMITS.items() if bits & bit}

    def processes(self) -> int | None:
        """Count the processes that have the card open. In a container their ids are the host's, and so of no use."""
        running = self._read("ComputeRunningProcesses")
        return None if running is None else len(running)

    def use(self) -> float | None:
        """Return the share of the driver's last period in which any kernel ran."""
        rates = self._read("UtilizationRates")
        return None if rates is None else rates.gpu / 100

    def _read(self, reading: str, *arguments: Any) -> Any:
        mismatch = getattr(self._library, "NVMLLibraryMismatchError", AttributeError)  # older bindings lack it
        try:
            return getattr(self._library, f"nvmlDeviceGet{reading}")(self._handle, *arguments)
        except (self._library.NVMLError, mismatch, AttributeError):
            return None


class CardWatch:
    """Watches a card's clock and its other users while one case is timed."""

    def __init__(self, card: Card) -> None:
        self._card = card
        self._clocks_mhz: list[int] = []
        self._limits_hit: set[str] = set()

    def sample(self) -> None:
        """Note the card's clock, and any limit that it is hitting."""
        mhz = self._card.mhz()
        if mhz:
            self._clocks_mhz.append(mhz)
        self._limits_hit |= self._card.limits_hit()

    def read(self) -> dict[str, Any]:
        """Return the card's columns of the table `outcomes`. Call it when this process has no work on the card."""
        mhz = statistics.median(self._clocks_mhz) if self._clocks_mhz else None
        processes = self._card.processes()
        is_slow = mhz is not None and mhz < _LEAST_CLOCK_SHARE * (self._card.highest_mhz() or 0)
        is_alone = processes == 1 and self._card.was_idle
        use_by_others = 0.0 if is_alone else self._use_by_others()
        return {
            "gpu_mhz": mhz,
            "gpu_limits": ", ".join(sorted(self._limits_hit)),
            "gpu_throttled": is_slow and bool(self._limits_hit),
            "other_gpu_processes": processes - 1 if processes else None,
            "other_gpu": use_by_others,
            "gpu_busy": _is_busy(use_by_others),
        }

    def _use_by_others(self) -> float | None:
        """Return the card's use once this process's work has left the driver's average.

        A notebook that merely has the card open then reads as zero.
        """
        deadline = time.monotonic() + _SETTLE_SECONDS
        use = self._card.use()
        while _is_busy(use) and time.monotonic() < deadline:
            time.sleep(0.02)
            use = self._card.use()
        return use


def find(uuid: str) -> Card | None:
    """Return the card with this UUID. An index would not do: CUDA_VISIBLE_DEVICES renumbers cards for torch alone."""
    library = _library()
    if not library:
        return None
    try:
        return Card(library, library.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}"))
    except library.NVMLError:
        return None


def cards() -> list[Card]:
    """Return the NVIDIA cards of this machine, as far as the driver lets them be read."""
    library = _library()
    if not library:
        return []
    readable = []
    with contextlib.suppress(library.NVMLError):
        for index in range(library.nvmlDeviceGetCount()):
            readable.append(Card(library, library.nvmlDeviceGetHandleByIndex(index)))
    return readable


def _is_busy(use: float | None) -> bool:
    return use is not None and use > _TOLERATED_USE


@functools.cache
def _library() -> Any:
    """Return `pynvml`, ready for use. It is None without NVIDIA's driver, as under ROCm, or without nvidia-ml-py."""
    try:
        import pynvml
    except ImportError:
        return None
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    return pynvml
