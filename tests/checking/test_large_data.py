"""Large data is neither walked nor loaded again and again, and a change in it is still seen."""

import pickle
from collections import OrderedDict, defaultdict, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from opstudy import Variant
from opstudy.calling import opening, plain_data, trees
from opstudy.checking.saved_answers import Marks
from opstudy.checking.varying.loading import Loader
from opstudy.sending import bulk, pickling

COUNT = 10_000


@dataclass
class Point:
    x: int
    tags: list


@dataclass(slots=True)
class Slotted:
    x: int


Pair = namedtuple("Pair", "x tags")


def points():
    return [Point(i, [f"point {i}"]) for i in range(COUNT)]


def vector():
    return (np.random.rand(8),)


def test_a_large_closure_is_not_walked_and_the_search_loads_it_once(search, monkeypatch):
    data = points()
    opened, loaded = [], []
    children, unpack = opening.children, pickling.unpack
    monkeypatch.setattr(opening, "children", lambda value: opened.append(type(value)) or children(value))
    monkeypatch.setattr(pickling, "unpack", lambda pickled: loaded.append(len(pickled)) or unpack(pickled))
    results = search({"holds": lambda x: x + len(data), "plain": lambda x: x + COUNT}, vector)
    assert set(results.summary.status) == {"ok"}
    assert Point not in opened
    assert sum(size > COUNT for size in loaded) <= 2  # for the checks, and for the search


CHANGES = {
    "an attribute": lambda data: setattr(data[0], "x", 5),
    "an equal value of another type": lambda data: setattr(data[0], "x", 0.0),
    "a new attribute": lambda data: setattr(data[0], "y", 0),
    "a nested list": lambda data: data[0].tags.append(""),
    "an item that moves to the next list": lambda data: data[1].tags.insert(0, data[0].tags.pop()),
    "a key": lambda data: data[-1].update(b=data[-1].pop("a")),
    "a list in a named tuple": lambda data: data[-2].tags.append(0),
    "a set": lambda data: data[-3].add(2),
    "a namespace": lambda data: setattr(data[-4], "a", 2),
    "a default": lambda data: data[-5]["new"],
    "the order of a dict": lambda data: data[-6].move_to_end("a"),
    "the order of the list": list.reverse,
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_in_plain_data_is_seen_and_undone(change):
    data = [*points(), OrderedDict(a=1, b=1), defaultdict(list), SimpleNamespace(a=1), {1}, Pair(0, []), {"a": 1}]
    text = repr(data)
    record = plain_data.record_of(data)
    assert record and plain_data.record_of(data) is record
    change(data)
    assert plain_data.record_of(data) is not record
    record.restorer()()
    assert repr(data) == text and record.matches_data()


def test_slots_and_cycles_are_watched():
    data = [Slotted(i) for i in range(COUNT)]
    data.append(data)
    record = plain_data.record_of(data)
    data[7].x = -1
    assert not record.matches_data()


@pytest.mark.parametrize("item", [np.zeros(2), np.float64(1), torch.zeros(2), lambda: 0, iter([]), bytearray(1)])
def test_data_with_anything_else_in_it_is_walked(item):
    data = points()
    data[-1].tags.append(item)
    assert plain_data.record_of(data) is None


def test_an_array_among_many_objects_is_still_watched(run):
    data = points()
    data[5].tags.append(np.zeros(8))

    def adds_up(x):
        data[5].tags[1] += 1
        return x

    rows = run({"right": lambda x: x, "adds up": adds_up}, vector, vary=False)
    assert rows.message["adds up"].startswith("changed `data.5.tags.1`, which it holds")


def test_an_array_that_a_call_puts_in_plain_data_is_compared(run):
    data = points()

    def sorts(x):
        x.sort()

    def also_stores(x):
        x.sort()
        data[5].x = x[0]

    def sorts_and_reads(x):
        x[: len(data)].sort()

    functions = {"reads": sorts_and_reads, "sorts": sorts, "stores": also_stores}
    rows = run({name: Variant(function, mutates=True) for name, function in functions.items()}, vector, vary=False)
    assert rows.status["sorts"] == "ok"
    assert rows.message["stores"].endswith("it changes `data.5.x`, which should stay as it is")


def test_what_a_mutating_call_does_to_plain_data_is_undone(run):
    data = points()

    def pops(x):
        return x + data.pop().x

    assert run({"right": lambda x: x + (COUNT - 1), "pops": Variant(pops, mutates=True)}, vector).status["pops"] == "ok"


def test_the_search_gets_a_new_function_once_a_call_has_changed_anything():
    class Notes:
        count = 0

    data = [Notes() for _ in range(3 * COUNT)]
    weight = torch.ones(2, requires_grad=True)
    table = pd.DataFrame({"name": [f"name {i}" for i in range(COUNT)]}, dtype=object)

    def function(change):
        change(function, data, weight, table)

    changes = [
        lambda function, data, weight, table: data.pop(),
        lambda function, data, weight, table: setattr(type(data[0]), "count", 1),
        lambda function, data, weight, table: setattr(function, "cache", 1),
        lambda function, data, weight, table: weight.sum().backward(),
        lambda function, data, weight, table: weight.detach().zero_(),
        lambda function, data, weight, table: table.iloc.__setitem__((3, 0), "other"),
        lambda function, data, weight, table: table.attrs.update(seen=True),
    ]
    pickled = pickling.pack(function, "the function")
    for change in changes:
        loader = Loader()
        loaded = loader.load(pickled)
        with loader.calling(loaded):
            loaded(lambda *_: None)
        assert loader.load(pickled) is loaded
        with loader.calling(loaded):
            loaded(change)
        assert loader.load(pickled) is not loaded


@pytest.mark.parametrize("dtype", [object, "string[pyarrow]", "string[python]", pd.ArrowDtype(pa.string())])
def test_columns_of_texts_are_told_apart(dtype):
    columns = [["ab", "c"], ["a", "bc"], ["abc", ""], ["abc", None], [None, "abc"], ["", ""], [None, None], []]
    hashes = [trees.leaf_hash(pd.Series(column, dtype=dtype)) for column in columns]
    assert len(set(hashes)) == len(columns)
    in_pieces = pd.concat([pd.Series(["x", "ab"], dtype=dtype)[1:], pd.Series(["c"], dtype=dtype)], ignore_index=True)
    assert trees.leaf_hash(in_pieces) == hashes[0]
    assert trees.leaf_hash(pd.Series(["x", "ab", "c"], dtype=dtype)[1:].reset_index(drop=True)) == hashes[0]


def test_an_object_column_is_read_again_only_if_it_may_have_changed(monkeypatch):
    texts = pd.DataFrame({"name": [f"name {i}" for i in range(COUNT)]}, dtype=object)
    lists = pd.DataFrame({"tags": [[i] for i in range(COUNT)]})
    before = trees.leaf_hash(texts), trees.leaf_hash(lists)
    with monkeypatch.context() as patch:
        patch.setattr(trees, "_scalars_as_bytes", lambda items: len(items) < COUNT or pytest.fail("it was read"))
        trees.hash_of_scalars(np.asarray(texts.name))
    texts.iloc[5, 0] = "other"
    lists.tags[5].append(0)
    assert trees.leaf_hash(texts) != before[0] and trees.leaf_hash(lists) != before[1]


def test_a_saved_answer_holds_however_pandas_stores_the_texts():
    table = pd.DataFrame({"name": ["a", None, "c"]}, dtype=object)
    assert Marks.of((table,)).match(Marks.of((table.astype("string[pyarrow]"),)))


def test_small_tensors_arrive_as_they_were(tmp_path):
    whole = torch.arange(12.0).reshape(3, 4)
    tensors = [whole[1:, ::2], torch.empty(0, 3), torch.ones(3, dtype=torch.bfloat16), torch.tensor(True)]
    with (tmp_path / "data").open("wb") as file:
        arrived = pickle.loads(pickling.pack(tensors, "the tensors", bulk.Writer(file)))
    for sent, got in zip(tensors, arrived, strict=True):
        assert got.equal(sent) and got.dtype == sent.dtype
        assert (got.stride(), got.storage_offset()) == (sent.stride(), sent.storage_offset())
        assert got.untyped_storage().data_ptr() % 64 == 0
