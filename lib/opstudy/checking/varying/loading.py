"""Give each call of the search its function as it was sent, without loading large data again for each."""

import contextlib
import inspect
import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from opstudy.calling import arrays, plain_data, trees
from opstudy.sending import pickling

_LEAST_BYTES_KEPT = 2**16  # a smaller pickle is loaded faster than it could be compared


@dataclass(frozen=True)
class _Kept:
    function: Any
    records: list[plain_data.Record]  # of the large data that it holds
    hash_of_rest: int

    def is_as_loaded(self) -> bool:
        with contextlib.suppress(Exception):  # a call may have left something that cannot be pickled
            is_data_unchanged = all(record.is_current() for record in self.records)
            return is_data_unchanged and _hash_of_rest(self.function, self.records) == self.hash_of_rest
        return False


class Loader:
    """Keeps the functions that hold many small objects, for as long as no call changes anything about them."""

    def __init__(self) -> None:
        self._kept: dict[bytes, _Kept | None] = {}  # by their pickles; None for one that is always loaded anew

    def load(self, pickled: bytes) -> Any:
        kept = self._kept.get(pickled)
        if kept and kept.is_as_loaded():
            return kept.function
        function = pickling.unpack(pickled)
        if len(pickled) >= _LEAST_BYTES_KEPT:
            self._kept[pickled] = None if pickled in self._kept else _keep(function)
        return function

    @contextlib.contextmanager
    def calling(self, function: Any) -> Iterator[None]:
        """Compare a function's large data once after the calls inside, for all who ask until its next call."""
        kept_records = {record for kept in self._kept.values() if kept for record in kept.records}
        # A function that is not kept may reach the same data, through a module of the user's.
        reached = kept_records.intersection(_records_among(_nodes_of(function))) if kept_records else set()
        try:
            yield
        finally:
            for record in reached:
                record.is_vouched_for = record.matches_data()


def _nodes_of(function: Any) -> list[trees.Node]:
    return trees.walk(function, inspect.isbuiltin, records_under=())


def _records_among(nodes: list[trees.Node]) -> list[plain_data.Record]:
    return [node.value for node in nodes if isinstance(node.value, plain_data.Record)]


def _keep(function: Any) -> _Kept | None:
    nodes = _nodes_of(function)
    records = _records_among(nodes)
    with contextlib.suppress(Exception):
        if records or any(_has_many_objects(node.value) for node in nodes):
            return _Kept(function, records, _hash_of_rest(function, records))
    return None


def _has_many_objects(leaf: Any) -> bool:
    if not (type(leaf) is np.ndarray or arrays.is_pandas(leaf)) or leaf.size < plain_data.LEAST_ITEMS:
        return False
    return any(part.dtype == object for part in arrays.dense_parts(leaf))


def _hash_of_rest(function: Any, records: list[plain_data.Record]) -> int:
    """Hash all else that loading would renew. That is more than a walk sees, such as the attributes of classes."""
    buffer = io.BytesIO()
    recorded_ids = {id(record.data) for record in records}

    class Pickler(pickling.Pickler):
        def persistent_id(self, value: Any) -> Any:
            if arrays.is_tensor(value):  # its own pickle would copy its values, and leave out its gradient
                gradient = value.grad if value.is_leaf else None
                return trees.leaf_hash(value), str(value.device), value.requires_grad, gradient, vars(value)
            if type(value) is np.ndarray and (not value.dtype.hasobject or trees.hash_of_scalars(value)):
                return trees.leaf_hash(value), value.flags.writeable
            return id(value) if id(value) in recorded_ids else None

    with contextlib.ExitStack() as cleanup:
        Pickler(buffer, cleanup).dump((function, [record.classes for record in records]))
    return xxhash.xxh3_64_intdigest(buffer.getbuffer())
