"""Threads, forks, the disk cache, and other processors."""

import multiprocessing
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import numpy as np
import pytest
import torch
from numba.core.codegen import get_host_cpu_features

import opstudy.kernels
from opstudy.kernels import _threads, cummax, safe_softmax
from opstudy.kernels._compile import compile_task
from opstudy.kernels._target import VECTOR_BITS

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="forks a process that has used OpenMP")

# The feature that the processor needs, the variables that choose the target, and the property tests to run on it.
TARGETS = {
    "AVX2 only": (
        "+avx2",
        {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"},
        "(test_every and float32) or thread_count or parts_on_several",
    ),
    "SSE2 only, which has no fused multiply-add and no F16C": (
        "+sse2",
        {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": ""},
        "((row_length or test_every_dtype) and torch.float16) or a_float16_gradient or (subnormals and float32)",
    ),
    "512-bit vectors": (None, {"OPSTUDY_VECTOR_BITS": "512"}, "test_softmax and test_every and float32"),
}
del TARGETS["512-bit vectors" if VECTOR_BITS == 512 else "AVX2 only"]  # the other files test this processor's width


@pytest.fixture(scope="module", autouse=True)
def target_runs(request):
    """Started before the module's first test, so that they compile while the others run."""
    items = [item for item in request.session.items if item.originalname == "test_compiled_for_another_target"]
    runs = {}
    for target in (item.callspec.params["target"] for item in items):
        feature, variables, selection = TARGETS[target]
        if feature is None or feature in get_host_cpu_features().split(","):
            tests = [HERE / "test_softmax.py", HERE / "test_cummax.py", "-k", selection]
            runs[target] = subprocess.Popen(
                [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests],
                env=os.environ | variables | {"OMP_WAIT_POLICY": "passive"},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
    yield runs
    for run in runs.values():
        run.kill()
        run.communicate()


def run_python(*arguments, **variables):
    done = subprocess.run(
        [sys.executable, *arguments], env=os.environ | variables, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def results(x):
    return [tensor.numpy() for tensor in (safe_softmax(x, 1), *cummax(x, 0))]


def agrees(x, expected):
    return all(np.array_equal(*pair) for pair in zip(results(x), expected, strict=True))


@pytest.fixture
def large(set_threads):
    set_threads(2)
    torch.manual_seed(0)
    x = torch.randn(2000, 500)
    return x, results(x)


@pytest.mark.parametrize("torch_pool", [True, False])
def test_python_threads(large, torch_pool, monkeypatch):
    if not torch_pool:
        monkeypatch.setattr(_threads, "_parallel_for", None)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda _: agrees(*large), range(16)))


@needs_fork
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_data_loader_worker(large):
    loader = torch.utils.data.DataLoader(
        [0, 1], num_workers=1, multiprocessing_context="fork", collate_fn=lambda _: agrees(*large), timeout=120
    )
    assert list(loader) == [True, True]


@needs_fork
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_that_keeps_its_thread_count(large):
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(not agrees(*large)))
    child.start()
    child.join(120)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_a_fresh_process_follows_the_thread_count_and_imports_little():
    script = """
import os, sys, torch
from opstudy.kernels import safe_softmax

def threads_started(count):
    torch.set_num_threads(count)
    before = len(os.listdir("/proc/self/task"))
    safe_softmax(x, 1)
    assert torch.get_num_threads() == count
    return len(os.listdir("/proc/self/task")) - before

assert not {"pandas", "matplotlib", "seaborn", "pyarrow"} & sys.modules.keys()
torch.set_num_threads(1)
x = torch.zeros(2000, 500)
safe_softmax(x[:1], 1)
print(threads_started(1), threads_started(3))
"""
    serial, three = map(int, run_python("-c", script).split())
    assert serial == 0
    assert 1 <= three <= 2


@pytest.mark.extras
def test_the_disk_cache(tmp_path):
    package = tmp_path / "copied_kernels"
    shutil.copytree(Path(opstudy.kernels.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    script = """
import torch
from copied_kernels import _cummax_loops, cummax
x = torch.randn(200, 200)
torch.set_num_threads(1)
assert torch.equal(cummax(x, 1).indices, x.cummax(1).indices)
print(_cummax_loops.scan_task("float32", "int64", 1, False, False).compiled.cache_hits)
"""

    def cache_hits(**variables):
        return int(run_python("-c", script, PYTHONPATH=str(tmp_path), NUMBA_CACHE_DIR="", **variables))

    assert cache_hits() == 0
    assert cache_hits() == 1
    with (package / "_vector.py").open("a") as helper:
        helper.write("# changed\n")
    assert cache_hits() == 0

    # A file in the way of every cache folder stands for a read-only install, and stops root too.
    shutil.rmtree(package / "__pycache__")
    blocker = package / "__pycache__"
    blocker.touch()
    assert cache_hits(HOME=str(blocker), XDG_CACHE_HOME=str(blocker)) == 0


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("share_left", [0, 0.5])
def test_a_damaged_cache_file_is_compiled_again(suffix, share_left, tmp_path, monkeypatch):
    def do_nothing(begin, end, arguments):
        pass

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert compile_task(do_nothing).cache_hits == 0
    (file,) = tmp_path.rglob(f"*.{suffix}")
    os.truncate(file, int(file.stat().st_size * share_left))
    assert compile_task(do_nothing).cache_hits == 0
    assert compile_task(do_nothing).cache_hits == 1


def test_stock_ops_stand_in_when_numba_is_disabled():
    script = """
import numpy as np, torch
from opstudy.kernels import cummax, cummax_values, safe_softmax, take_rows
x = torch.randn(300, 300)
rows = np.arange(299, -1, -1)
print(
    torch.equal(safe_softmax(x, 1), x.softmax(1)),
    torch.equal(cummax(x, 1).indices, x.cummax(1).indices),
    torch.equal(cummax_values(x, 0), x.cummax(0).values),
    all(np.array_equal(take_rows(table, rows), table[::-1]) for table in (x.numpy(), x.numpy().T)),
)
"""
    assert run_python("-c", script, NUMBA_DISABLE_JIT="1") == "True True True True"


@pytest.mark.parametrize("target", TARGETS)
def test_compiled_for_another_target(target, target_runs):
    if target not in target_runs:
        pytest.skip("this processor cannot run that code")
    output, _ = target_runs[target].communicate(timeout=600)
    assert target_runs[target].returncode == 0, output
