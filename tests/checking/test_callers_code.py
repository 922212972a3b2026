"""The worker runs what the caller has, or the comparison is refused."""

import importlib
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from opstudy import UsageError, Variant, compare
from opstudy.sending import pickling, sources

slow = pytest.mark.slow
SMOKE = {"preset": "smoke", "threads": 1}


@pytest.fixture
def package(tmp_path, monkeypatch):
    """Write a copy of the package `kit`, and import it in place of any earlier one."""

    def forget():
        for name in [name for name in sys.modules if name.partition(".")[0] == "kit"]:
            del sys.modules[name]

    def write(folder, helper="K = 2\ndef work(): return K", main="from . import helper\ndef f(): return helper.work()"):
        (tmp_path / folder / "kit").mkdir(parents=True, exist_ok=True)
        (tmp_path / folder / "kit/__init__.py").write_text(main)
        (tmp_path / folder / "kit/helper.py").write_text(helper)
        forget()
        monkeypatch.syspath_prepend(tmp_path / folder)
        return importlib.import_module("kit")

    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield write
    forget()


def returned(function):
    return Variant(function, probe=lambda function: {"value": function()})


@slow
def test_two_copies_of_a_package_keep_their_own_helpers(package):
    old, new = package("old", "def work(): return 10").f, package("new", "def work(): return 1").f
    results = compare({"old": returned(old), "new": returned(new)}, check=False, **SMOKE)
    assert list(results.readings.probe_value) == [10, 1]


def test_an_earlier_copy_that_imports_inside_a_function_is_refused_with_both_files(package):
    main = "def f():\n    from .helper import work\n    return work()"
    old, _ = package("old", main=main).f, package("new", main=main).f
    with pytest.raises(UsageError, match=r"old/kit/__init__.py.*new/kit/__init__.py"):
        pickling.pack(old, "it")


@slow
def test_an_edited_helper_is_refused_until_it_is_reloaded(package):
    kit = package("a")
    Path(kit.helper.__file__).write_text("K = 2\ndef work(): return K + 1")
    with pytest.raises(UsageError, match=r"kit.helper.work differs from its source in .*helper.py.*reload"):
        compare({"it": kit.f}, **SMOKE)
    importlib.reload(kit.helper)
    assert compare({"it": returned(kit.f)}, **SMOKE).readings.probe_value[0] == 3


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda helper: setattr(helper, "K", 3), "kit.helper.K"),
        (lambda helper: setattr(helper, "work", lambda: 0), "kit.helper.work"),
        (lambda helper: Path(helper.__file__).write_text(HELPER.replace("K = 2", "K = 3")), "kit.helper.K"),
        (lambda helper: Path(helper.__file__).write_text(HELPER.replace("return 1", "return 2")), "Layer.forward"),
        (lambda helper: Path(helper.__file__).write_text(HELPER.replace("range(4)", "range(5)")), "The module"),
        (lambda helper: Path(helper.__file__).write_text(f"# A comment.\n\n{HELPER}"), None),
        (lambda helper: helper.work(), None),
    ],
)
def test_any_difference_between_a_module_and_its_file_is_named(package, change, named):
    helper = package("a", HELPER).helper
    files = {"kit.helper": helper.__file__}
    sources.require_same(files)
    change(helper)
    if named is None:
        sources.require_same(files)
    else:
        with pytest.raises(UsageError, match=named):
            sources.require_same(files)


HELPER = """
import dataclasses, functools
K = 2
calls, SIZES = 0, list(range(4))
count = 0
seen = {}
@functools.cache
def cached(x): return x in {1, 2, 3}
@dataclasses.dataclass
class Layer:
    width: int = 1
    def forward(self): return 1
def work():
    global count
    count += 1
    seen[count] = K
"""


@slow
def test_a_relative_search_path_follows_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", ["src", *sys.path])
    for folder in "AB":
        (tmp_path / folder / "src").mkdir(parents=True)
        (tmp_path / folder / "src/here.py").write_text(f"NAME = {folder!r}")
        monkeypatch.chdir(tmp_path / folder)
        assert compare({"it": returned(lambda: __import__("here").NAME)}, **SMOKE).readings.probe_value[0] == folder


def file_at(address):
    for line in Path("/proc/self/maps").read_text().splitlines():
        low, high = (int(each, 16) for each in line.split()[0].split("-"))
        if low <= address < high:
            return Path(line.split()[-1]).name


@slow
@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells what is mapped")
def test_a_mapped_file_stays_mapped_and_unharmed(tmp_path):
    created = np.memmap(tmp_path / "table", float, "w+", shape=(50, 4))
    created[:] = np.arange(200).reshape(50, 4)
    read, private = (np.memmap(tmp_path / "table", float, mode, shape=(50, 4)) for mode in ("r", "c"))
    held = {"created": created, "view": np.asarray(read)[::-2, 1:], "tensor": torch.from_numpy(private)[3]}

    def reading(array):
        def probe(_):
            return {"file": file_at(np.asarray(array).ctypes.data), "total": float(array.sum())}

        return Variant(int, probe=probe)

    readings = compare({name: reading(array) for name, array in held.items()}, **SMOKE).readings
    assert list(readings.probe_file) == ["table"] * 3
    assert list(readings.probe_total) == [float(array.sum()) for array in held.values()]
    assert read.sum() == 19_900
    private[0] = -1
    with pytest.raises(UsageError, match="cannot map the same"):
        compare({"it": lambda: private.sum()}, **SMOKE)


@slow
def test_the_callers_modes_are_taken_on_and_recorded():
    def modes(function, x):
        return {"modes": (torch.is_grad_enabled(), str(x.dtype), str(function(x).dtype))}

    def seen(**options):
        results = compare(
            {"it": Variant(lambda x: x @ x, probe=modes)}, setup=lambda: torch.rand(3, 3), **SMOKE | options
        )
        assert results.summary.status[0] == "ok"
        return results.readings.probe_modes[0], results.provenance.query("key == 'modes'").value.item()

    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        found, recorded = seen(reference=lambda x: x @ x)
        assert found == [False, "torch.float32", "torch.bfloat16"]
        assert recorded == '{"no_grad": true, "autocast": {"cpu": "bfloat16"}}'
        with pytest.raises(UsageError, match="backward=True needs gradients"):
            seen(backward=True)
    torch.set_default_dtype(torch.float64)
    try:
        assert seen() == ([True, "torch.float64", "torch.float64"], '{"default_dtype": "float64"}')
    finally:
        torch.set_default_dtype(torch.float32)


@slow
def test_a_variant_that_replaces_the_clock_changes_no_time():
    def slow_clock():
        for name in ("perf_counter", "monotonic"):
            if not hasattr(real := getattr(time, name), "is_slow"):
                setattr(time, name, lambda real=real: real() / 100)
                getattr(time, name).is_slow = True
        time.sleep(0.002)

    summary = compare({"freezes": slow_clock, "sleeps": lambda: time.sleep(0.002)}, **SMOKE).summary
    assert (summary.seconds >= 0.002).all()
