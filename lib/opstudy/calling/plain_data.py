"""Watch a large list, tuple, set or dict that holds no array, without a step of Python for each of its items.

Such data is nothing but references to immutable values and to other containers. So it is unchanged for as long as each
container refers to the same objects, and the garbage collector lists those many times faster than a walk.
"""

import datetime
import decimal
import enum
import functools
import gc
import itertools
import operator
import weakref
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import BuiltinFunctionType, SimpleNamespace
from typing import Any

from opstudy.calling import opening
from opstudy.sending.pickling import without_collections

LEAST_ITEMS = 1000  # a smaller container is walked

_COLLECTIONS = frozenset({list, dict, set, defaultdict, OrderedDict, Counter})
_FIXED_COLLECTIONS = frozenset({tuple, frozenset})
_IMMUTABLE = frozenset(
    {*opening.SCALARS, range, datetime.date, datetime.datetime, datetime.time, datetime.timedelta, decimal.Decimal}
)
# A class that defines one of these may have more state than its attributes, or is an array or a function.
_SPECIAL_METHODS = (
    *("__reduce__", "__reduce_ex__", "__getattr__", "__call__"),
    *("__array__", "__array_interface__", "__arrow_c_array__", "__arrow_c_stream__"),
)

_records: "weakref.WeakValueDictionary[int, Record]" = weakref.WeakValueDictionary()  # by the id of their data


class _NotPlainError(Exception):
    pass


class Record:
    """What each container in some plain data refers to, at one moment."""

    def __init__(self, data: Any) -> None:
        self.data = data
        by_class = _containers_by_class(data)
        self.classes = list(by_class)
        self._collections = [item for kind in _COLLECTIONS for item in by_class.get(kind, ())]
        self._copies = list(map(operator.methodcaller("copy"), self._collections))
        self._mutable = [item for kind in by_class if kind not in _FIXED_COLLECTIONS for item in by_class[kind]]
        self._referents = gc.get_referents(*self._mutable)
        self.is_vouched_for = False  # set by an owner that compares after each call, so that nobody else need

    def is_current(self) -> bool:
        return self.is_vouched_for or self.matches_data()

    def matches_data(self) -> bool:
        # The collector leaves out keys that are texts, and where one container ends. The copies show those.
        return _are_identical(gc.get_referents(*self._mutable), self._referents) and self._collections == self._copies

    def restorer(self) -> Callable[[], None]:
        """Return a function that puts back, in place, the lists, dicts and sets that have changed by now."""
        pairs = zip(self._collections, self._copies, strict=True)
        return functools.partial(_refill, [pair for pair in pairs if not _hold_the_same(*pair)])


def record_of(value: Any) -> Record | None:
    """Return a record of large, plain data, or None for any other value. Unchanged data gets the same record again."""
    is_collection = type(value) in _COLLECTIONS or type(value) in _FIXED_COLLECTIONS
    if not is_collection or len(value) < LEAST_ITEMS:
        return None
    record = _records.get(id(value))
    if record and record.is_current():
        return record
    try:
        with without_collections():
            record = _records[id(value)] = Record(value)
    except _NotPlainError:
        return None
    return record


def _containers_by_class(data: Any) -> dict[type, list]:
    """Return all the containers in the data, which is opened a whole level at a time."""
    by_class: dict[type, list] = {}
    seen_ids: set[int] = set()
    level = [data]
    while level:
        kinds = list(map(type, level))
        next_level: list[Any] = []
        for kind in [kind for kind in set(kinds) if _is_container(kind)]:
            found = list(itertools.compress(level, map(operator.is_, kinds, itertools.repeat(kind))))
            by_id = dict(zip(map(id, found), found, strict=True))
            for seen_id in seen_ids.intersection(by_id):
                del by_id[seen_id]
            seen_ids.update(by_id)
            by_class.setdefault(kind, []).extend(by_id.values())
            if kind.__dictoffset__:
                next_level += map(vars, by_id.values())  # Python may make an object's dict only when it is asked for
            next_level += gc.get_referents(*by_id.values())
        level = next_level
    return by_class


def _is_container(kind: type) -> bool:
    """Return True for a class of containers, and False for one of immutable values. Raise for any other."""
    if kind in _IMMUTABLE or issubclass(kind, type | enum.Enum):
        return False
    if kind in _COLLECTIONS or kind in _FIXED_COLLECTIONS or kind is SimpleNamespace:
        return True
    own_classes = [base for base in kind.__mro__ if base not in (object, tuple)]
    if not own_classes or issubclass(kind, Mapping | Iterator) or not all(map(_only_has_attributes, own_classes)):
        raise _NotPlainError
    return True


def _only_has_attributes(kind: type) -> bool:
    """Return whether a class is written in Python, and leaves its state in its attributes."""
    is_made_at_run_time = kind.__flags__ & (1 << 9)  # Py_TPFLAGS_HEAPTYPE, which classes written in C may have too
    allocates_in_c = isinstance(vars(kind).get("__new__"), BuiltinFunctionType)
    return bool(is_made_at_run_time) and not allocates_in_c and vars(kind).keys().isdisjoint(_SPECIAL_METHODS)


def _are_identical(first: Any, second: Any) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _hold_the_same(collection: Any, copy: Any) -> bool:
    if isinstance(collection, set):
        return bool(collection == copy)
    has_same_values = not isinstance(collection, dict) or _are_identical(collection.values(), copy.values())
    return has_same_values and _are_identical(collection, copy)


def _refill(collections_and_copies: Iterable[tuple[Any, Any]]) -> None:
    for collection, copy in collections_and_copies:
        if isinstance(collection, list):
            collection[:] = copy
        else:
            collection.clear()
            collection.update(copy)
