"""Notice when a variant writes to the inputs that it shares with the others."""

from typing import Any

from opstudy.calling.case import BuiltCase
from opstudy.calling.snapshots import REMEDY, InputChanged, Snapshot
from opstudy.records import Outcome


class InputGuard:
    """Holds a hash of a case's inputs, and of what prepare steps have made of them so far."""

    def __init__(self, case: BuiltCase) -> None:
        self._announce = case.announce
        self._snapshots: dict[int, tuple[tuple, Snapshot]] = {}
        self.add(case.inputs.on_device)
        for prepared in case.inputs.prepared.values():
            self.add(prepared.arguments)

    def add(self, arguments: tuple) -> None:
        if id(arguments) not in self._snapshots:
            self._snapshots[id(arguments)] = arguments, Snapshot(arguments)

    def require_intact(self, suspect: Any = None, remedy: str = REMEDY) -> None:
        """Raise InputChanged if any input has changed. The message takes the argument's name from `suspect`."""
        self._announce("check")
        for arguments, before in self._snapshots.values():
            before.require_intact(Snapshot(arguments), suspect, remedy)

    def outcome_after_later_calls(self, variant_count: int) -> Outcome | None:
        """Return the outcome for all the variants that share the inputs, if one of them has changed those."""
        try:
            self.require_intact()
        except InputChanged:
            if variant_count == 1:
                return Outcome("wrong", f"changed its input on a later call. {REMEDY}")
            message = "a variant changed the shared input on a later call; give each isolated=True to find which"
            return Outcome("error", message)
        return None
