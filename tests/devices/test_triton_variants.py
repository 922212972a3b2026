"""A kernel of the user's own as a variant: on the card with DEVICE=cuda, or else in Triton's interpreter."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from opstudy.system.processes import inherited_environment

DEVICE = os.environ.get("DEVICE") or "cpu"
TRITON = Path(__file__).parents[2] / "build/triton"  # where make test-extras installs it

pytestmark = [
    pytest.mark.extras if DEVICE == "cpu" else pytest.mark.slow,
    pytest.mark.skipif(not TRITON.exists() and not importlib.util.find_spec("triton"), reason="needs Triton"),
]

KERNELS = """
import torch, triton
import triton.language as tl
from triton.language import zeros_like

ONE = tl.constexpr(1)
count = (unpicklable for unpicklable in ())  # a global with the name of a kernel's argument

@triton.jit
def plus_one(x):
    return x + ONE + zeros_like(x)

@triton.jit(do_not_specialize=["count"])
def kernel(source, target, count, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + places, plus_one(tl.load(source + places, places < count)), places < count)

blocks = (64, 128) if torch.cuda.is_available() else (64,)  # the interpreter cannot tune
tuned = triton.autotune([triton.Config({"BLOCK": block}) for block in blocks], key=["count"])(kernel)
ruled = triton.heuristics({"BLOCK": lambda arguments: 32})(kernel)

def launcher(chosen, **options):
    def launch(x):
        y = torch.empty_like(x)
        chosen[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, y, x.numel(), **options)
        return y
    return launch

def adding(amount):
    step = tl.constexpr(amount)

    @triton.jit
    def nested(source, target, count, BLOCK: tl.constexpr):
        places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(target + places, tl.load(source + places, places < count) + step, places < count)

    return launcher(nested, BLOCK=128)
"""

COMPARISON = f"""
import json, opstudy, in_a_module
from opstudy.sending.pickling import pack

variants = {{"plain": launcher(kernel, BLOCK=64), "tuned": launcher(tuned), "heuristics": launcher(ruled)}}
variants |= {{"imported": launcher(in_a_module.tuned)}}
if torch.cuda.is_available():  # the interpreter cannot run a closure
    variants |= {{"closure": adding(1)}}
before = [pack(variant, "") for variant in variants.values()]
for variant in variants.values():
    variant(torch.ones(100, device={DEVICE!r}))
is_unchanged = before == [pack(variant, "") for variant in variants.values()]
variants["wrong"] = lambda x, once=variants["plain"]: once(once(x))
results = opstudy.compare(
    variants, setup=lambda: torch.arange(100.0), reference=lambda x: x + 1, device={DEVICE!r}, preset="smoke"
)
print(json.dumps([is_unchanged, results.summary[["variant", "status", "message"]].values.tolist()]))
"""

# As IPython runs a cell: its text is in the line cache, and in no file.
AS_A_CELL = """
import linecache, sys
__file__ = "notebook"  # or Triton's interpreter adds its own
text = sys.stdin.read()
linecache.cache["/no/such/cell.py"] = (len(text), None, text.splitlines(keepends=True), "/no/such/cell.py")
exec(compile(text, "/no/such/cell.py", "exec"))
"""


@pytest.mark.parametrize("arguments", [["script.py"], ["-c", AS_A_CELL]], ids=["script", "cell"])
def test_kernels_with_helpers_constants_and_tuning_are_variants(arguments, tmp_path):
    (tmp_path / "in_a_module.py").write_text(KERNELS)
    (tmp_path / "script.py").write_text(KERNELS + COMPARISON)
    variables = inherited_environment()
    variables["PYTHONPATH"] += f"{os.pathsep}{TRITON}"
    if DEVICE == "cpu":
        variables |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    child = subprocess.run(
        [sys.executable, *arguments],
        input=KERNELS + COMPARISON,
        cwd=tmp_path,
        env=variables,
        capture_output=True,
        text=True,
    )
    assert child.returncode == 0, child.stderr
    pickles_are_unchanged_by_use, rows = json.loads(child.stdout.splitlines()[-1])
    assert [status for _, status, _ in rows] == ["ok"] * (len(rows) - 1) + ["wrong"], rows
    assert pickles_are_unchanged_by_use


COMPILE_AFTER_PICKLING = """
import pickle, sys, torch, triton
from types import SimpleNamespace
from triton.backends.compiler import GPUTarget

absent_card = SimpleNamespace(
    get_current_target=lambda: GPUTarget("cuda", 90, 32), get_current_device=int, get_current_stream=int
)
triton.runtime.driver.set_active(absent_card)
kernel, tuned, nested = pickle.load(sys.stdin.buffer)
x = torch.ones(100)
compiled = [each.warmup(x, x, 100, BLOCK=64, grid=(2,)) for each in (kernel, nested)]
compiled += tuned.warmup(x, x, 100, grid=(2,))
print(*(each.name for each in compiled if "add.f32" in each.asm["ptx"]))
"""


@pytest.mark.skipif(DEVICE != "cpu", reason="the card runs them")
def test_outside_the_interpreter_a_pickled_kernel_compiles_for_a_card(tmp_path):
    sending = """
import inspect, sys
from opstudy.sending.pickling import pack
sys.stdout.buffer.write(pack([kernel, tuned, inspect.getclosurevars(adding(1)).nonlocals["chosen"]], ""))
"""
    (tmp_path / "script.py").write_text(KERNELS + sending)
    variables = inherited_environment() | {"TRITON_CACHE_DIR": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    variables["PYTHONPATH"] += f"{os.pathsep}{TRITON}"
    pickled = subprocess.check_output([sys.executable, tmp_path / "script.py"], env=variables)
    (tmp_path / "script.py").unlink()
    printed = subprocess.check_output([sys.executable, "-c", COMPILE_AFTER_PICKLING], input=pickled, env=variables)
    assert printed.split() == [b"kernel", b"nested", b"kernel"]
