"""Code that only newer Pythons can run. `make test-extras` runs this file on Python 3.14."""

import sys

import numpy as np
import pytest

from opstudy import compare
from opstudy.errors import UsageError
from opstudy.reuse.digest import digest
from opstudy.sending.pickling import pack

pytestmark = pytest.mark.skipif(sys.version_info < (3, 14), reason="needs Python 3.14")

# Size, Array, Number and np.Missing are never defined.
CELL = """
import abc, dataclasses, functools, typing
import numpy as np

def setup(n: Size) -> tuple[Array]:
    return (np.arange(n * 1.0),)

def plain(x: Array) -> Array:
    return x * 2

def nested(x: list[Array] | None, by: np.Missing = 2):
    return x * by

def reads_its_own(x: np.ndarray, by: Number = 2):
    assert reads_its_own.__annotations__["x"] is np.ndarray
    return x * by

@functools.wraps(plain)
def wrapped(x):
    return plain(x)

@dataclasses.dataclass
class Scale(abc.ABC):
    by: Number = 2

    def __call__(self, x: Array):
        return x * self.by

class Factor(typing.NamedTuple):
    by: Number

type Vector = Array

def aliased(x: Vector):
    return x * Factor(2).by

def generic[T: Array](x: T) -> T:
    return x * 2

def in_place(table: Array):
    table *= 2
    return table
"""


def defined(source):
    names = {"__name__": "__main__"}
    exec(source, names)
    return names


@pytest.mark.slow
def test_annotations_may_name_what_is_not_defined():
    names = defined(CELL)
    right = {name: names[name] for name in ("plain", "nested", "reads_its_own", "wrapped", "aliased", "generic")}
    variants = right | {"dataclass": names["Scale"](), "in place": names["in_place"]}
    summary = compare(variants, setup=names["setup"], cases=[{"n": 4}], preset="smoke").summary
    assert list(summary.status) == ["ok"] * 7 + ["wrong"], list(summary.message)
    assert summary.message[7].startswith("changed its input `table`")


def test_the_parameters_of_such_a_setup_are_still_checked():
    names = defined(CELL)
    with pytest.raises(UsageError, match="missing a required argument: 'n'"):
        compare({"plain": names["plain"]}, setup=names["setup"], cases=[{"rows": 4}])


def test_sending_a_function_leaves_its_annotations_to_be_evaluated_later():
    names = defined(CELL)
    pack(names["plain"], "plain")
    names["Array"] = np.ndarray
    assert names["plain"].__annotations__ == {"x": np.ndarray, "return": np.ndarray}


def test_a_class_has_the_same_digest_on_another_line():
    first, moved = (defined(start + CELL)["Scale"]() for start in ("", "\n\n"))
    assert digest(first, []) == digest(moved, [])
