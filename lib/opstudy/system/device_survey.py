"""The child process of `devices.survey`. It counts the devices of each kind that its command line names."""

import json
import sys
import warnings

from opstudy.system.devices import Availability, import_backend, unavailable


def _availability(kind: str) -> Availability:
    """Count the devices of one kind without taking any. Neither is_available() nor device_count() takes a Gaudi."""
    try:
        backend = import_backend(kind)
        with warnings.catch_warnings(record=True) as caught:  # torch only warns of a driver or a card that is too old
            warnings.simplefilter("always")
            count = backend.device_count() if backend.is_available() else 0
            memory = []
            if kind in ("cuda", "xpu"):
                memory = [backend.get_device_properties(index).total_memory for index in range(count)]
    except Exception as error:
        lacks_plug_in = isinstance(error, ModuleNotFoundError) and error.name == "habana_frameworks"
        return unavailable(_explain(error), broken=not lacks_plug_in)

    warning = " ".join(_one_line(str(entry.message)) for entry in caught if entry.category is UserWarning)
    if count:
        reason = ""
    elif warning:
        reason = f"torch sees none ({warning})"
    else:
        reason = "torch sees none"
    return Availability(count=count, reason=reason, broken=False, memory=memory, warning=warning)


def _explain(error: BaseException) -> str:
    """Say why a back end could not be loaded, with the remedy for the two assertions of the Gaudi plug-in."""
    cause = error.__cause__ or error  # torch loads a plug-in by itself, and wraps what that raises
    reason = _one_line(f"{type(cause).__name__}: {cause}")
    if not isinstance(cause, AssertionError):
        return reason
    if "lazy mode" in reason.lower():
        return f"lazy mode needs Intel's build of torch: use that, or hpu_mode=eager ({reason})"
    return f"the Gaudi plug-in was built for another torch: restore the one that came with it ({reason})"


def _one_line(text: str) -> str:
    return " ".join(text.split())


if __name__ == "__main__":
    print("\nsurvey:", json.dumps({kind: _availability(kind) for kind in sys.argv[1:]}), flush=True)
