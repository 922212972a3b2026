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
    """One card, read through the module `pynvml`. Reading it opens no CUDA context."""

    def __init__(self, library: Any, handle: Any) -> None:
        self._library, self._handle = library, handle
        self.was_idle = (self.use() or 0) <= _TOLERATED_USE

    def describe(self) -> dict[str, Any]:
        milliwatts = self._read("EnforcedPowerLimit")
        return {
            "driver": self._library.nvmlSystemGetDriverVersion(),
            "highest_mhz": self.highest_mhz(),
            "power_limit_watts": milliwatts and milliwatts / 1000,
        }

    def name(self) -> str:
        return self._read("Name")

    def mhz(self) -> int | None:
        return self._read("ClockInfo", self._library.NVML_CLOCK_SM)

    def highest_mhz(self) -> int | None:
        return self._read("MaxClockInfo", self._library.NVML_CLOCK_SM)

    def limits_hit(self) -> set[str]:
        # Older drivers have only the second name, and NVIDIA is removing it from newer ones.
        bits = self._read("CurrentClocksEventReasons") or self._read("CurrentClocksThrottleReasons") or 0
        return {name for bit, name in _LIMITS.items() if bits & bit}

    def processes(self) -> int | None:
        """How many have the card open. In a container their ids are the host's, so they cannot be told apart."""
        running = self._read("ComputeRunningProcesses")
        return None if running is None else len(running)

    def use(self) -> float | None:
        """The share of the driver's last period in which any kernel ran."""
        rates = self._read("UtilizationRates")
        return rates and rates.gpu / 100

    def _read(self, reading: str, *arguments: Any) -> Any:
        """None for a reading that the card, its driver or pynvml lacks. Virtual and partitioned cards lack several."""
        mismatch = getattr(self._library, "NVMLLibraryMismatchError", AttributeError)  # older bindings lack it
        with contextlib.suppress(self._library.NVMLError, mismatch, AttributeError):
            return getattr(self._library, f"nvmlDeviceGet{reading}")(self._handle, *arguments)
        return None


class CardWatch:
    """A card's clock and its other users, while one case is timed."""

    def __init__(self, card: Card) -> None:
        self._card = card
        self._clocks: list[int] = []
        self._limits: set[str] = set()

    def sample(self) -> None:
        self._clocks += filter(None, [self._card.mhz()])
        self._limits |= self._card.limits_hit()

    def read(self) -> dict[str, Any]:
        """Columns of the table `outcomes`. Call it when this process has no work on the card."""
        card = self._card
        mhz, processes = statistics.median(self._clocks) if self._clocks else None, card.processes()
        is_slow = mhz is not None and mhz < _LEAST_CLOCK_SHARE * (card.highest_mhz() or 0)
        others_use = 0.0 if processes == 1 and card.was_idle else self._use_without_us()
        return {
            "gpu_mhz": mhz,
            "gpu_limits": ", ".join(sorted(self._limits)),
            "gpu_throttled": is_slow and bool(self._limits),
            "other_gpu_processes": processes - 1 if processes else None,
            "other_gpu": others_use,
            "gpu_busy": (others_use or 0) > _TOLERATED_USE,
        }

    def _use_without_us(self) -> float | None:
        """Wait for our own work to leave the average. A notebook that merely has the card open then reads as zero."""
        deadline = time.monotonic() + _SETTLE_SECONDS
        while (use := self._card.use()) and use > _TOLERATED_USE and time.monotonic() < deadline:
            time.sleep(0.02)
        return use


def find(uuid: str) -> Card | None:
    """By UUID, because CUDA_VISIBLE_DEVICES renumbers the cards for torch and not for NVML."""
    if library := _library():
        with contextlib.suppress(library.NVMLError):
            return Card(library, library.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}"))
    return None


def cards() -> list[Card]:
    found = []
    if library := _library():
        with contextlib.suppress(library.NVMLError):
            for index in range(library.nvmlDeviceGetCount()):
                found.append(Card(library, library.nvmlDeviceGetHandleByIndex(index)))
    return found


@functools.cache
def _library() -> Any:
    """None without NVIDIA's driver, as under ROCm, or in an interpreter that lacks nvidia-ml-py."""
    try:
        import pynvml
    except ImportError:
        return None
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        return pynvml
    return None
