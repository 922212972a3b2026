import tracemalloc

import numpy as np
import pytest

from opstudy.kernels import _threads, take_rows

pytestmark = pytest.mark.slow


def layouts(table):
    read_only = np.asfortranarray(table).view()
    read_only.flags.writeable = False
    return [table, np.asfortranarray(table), read_only, table[::-1], table[::2, ::-1], table[:, :1], table[:, 0]]


def assert_takes(table, indices):
    out = take_rows(table, indices)
    np.testing.assert_array_equal(out, table[indices], strict=True)
    assert not np.shares_memory(out, table)


@pytest.mark.parametrize("dtype", ["f8", "f4", "i2", "u1", "?", "c16", ">f8", "M8[s]", "U3", "O"])
def test_any_dtype_and_layout(dtype):
    rng = np.random.default_rng(0)
    for columns in (1, 4, 33, 50):
        for table in layouts(rng.integers(0, 100, (500, columns)).astype(dtype)):
            for count in (0, 3, 4099):
                assert_takes(table, rng.integers(-len(table), len(table), count))


def test_every_run_length():
    rng = np.random.default_rng(0)
    for size in [*range(30, 100), 1500]:
        assert_takes(rng.integers(0, 256, (50, size), dtype=np.uint8), rng.integers(0, 50, 5000))


@pytest.mark.parametrize("order", "CF")
def test_any_indices(order):
    rng = np.random.default_rng(0)
    rows = rng.integers(0, 100, 6000)
    for shape in [(100, 20), (100, 4, 5), (100, 0)]:
        table = np.asarray(rng.random(shape), order=order)
        for indices in (rows.tolist(), rows[::-2], rows.reshape(3, -1).T, rows.astype("u1"), rows.astype(">i4"), []):
            assert_takes(table, indices)
        assert_takes(table, np.arange(100) % 3 == 0)
        np.testing.assert_array_equal(take_rows(table, 7), table[7])
        np.testing.assert_array_equal(take_rows(table, (1, 2)), table[[1, 2]])


def test_a_small_batch_of_any_kind_of_array():
    table, rows = np.arange(24.0).reshape(6, 4), np.array([5, -1, 0, 2])
    kinds = [rows, rows[::2], rows[:0], rows.reshape(2, 2), np.array(3), rows.astype(">i8"), np.ones(6, bool)]
    for each in (table, table.astype(object), np.ma.masked_less(table, 3), table[:, :0]):
        for indices in kinds:
            out = take_rows(each, indices)
            assert type(out) is type(each[indices])
            np.testing.assert_array_equal(out, each[indices], strict=True)
    for bad in (None, 3, np.array(1.0), [[1], [2]]):
        with pytest.raises((TypeError, IndexError)):
            take_rows(bad, rows)


def test_fortran_order():
    table = np.asfortranarray([[0, 1, 2], [3, 4, 5]])
    assert take_rows(table, [1, 0]).tolist() == [[3, 4, 5], [0, 1, 2]]


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("count", [1, 5000])
def test_an_index_out_of_range(order, count):
    for length, bad in [(5, 5), (5, -6), (5, 2**62), (5, -(2**63)), (0, 0)]:
        indices = np.zeros(count, np.int64)
        indices[-1] = bad
        with pytest.raises(IndexError):
            take_rows(np.zeros((length, 50), order=order), indices)
    with pytest.raises(IndexError):
        take_rows(np.zeros((5, 50), order=order), np.zeros(count))


@pytest.mark.parametrize("count", [2, 1000])
def test_the_table_is_never_copied(count):
    table, indices = np.zeros((50_000, 20)), np.arange(count)
    unaligned = np.zeros(table.nbytes + 1, np.uint8)[1:].view(float).reshape(table.shape)
    for view in [*layouts(table), unaligned]:
        take_rows(view, indices)
        tracemalloc.start()
        try:
            out = take_rows(view, indices)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert peak < out.nbytes + 50_000


class FakeTask:
    """It keeps a clock of its own. An item takes 0.5 µs, and the threads finish `late`."""

    now = late = 0.0

    def run(self, items, elements, arguments, timed):
        arguments.extend(range(items))
        self.now += items * 0.25e-6 + self.late if elements else items * 0.5e-6
        return 500 if elements else 0


def test_threads_are_left_out_while_they_are_late(monkeypatch):
    task, guard = FakeTask(), _threads.StallGuard()
    monkeypatch.setattr(_threads, "perf_counter", lambda: task.now)

    def mean_microseconds(late, calls):
        task.late, start = late, task.now
        for _ in range(calls):
            guard.run(task, 1000, 400_000, done := [])
            assert done == list(range(1000))
        return (task.now - start) / calls * 1e6

    assert mean_microseconds(0, 10) < 260
    assert 500 < mean_microseconds(0.015, 2000) < 600
    mean_microseconds(0, 2000)  # the longest pause
    assert mean_microseconds(0, 10) < 260
