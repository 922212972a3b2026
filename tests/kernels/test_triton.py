"""The Triton kernels without a card. Triton changes how PyTorch behaves, so only child processes import it."""

import json
import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

pytestmark = pytest.mark.extras

HERE = Path(__file__).parent
TRITON = HERE.parents[1] / "build" / "triton"
KERNELS = {
    *("softmax_whole", "summarize_logits", "softmax_looped"),
    *("backward_whole", "summarize_gradient", "backward_looped"),
    *("scan_whole", "find_winners", "scan_looped"),
}
MOST_SHARED_BYTES = 99 * 1024  # what sm_86 and sm_89 allow a block, the least among the supported cards


@pytest.fixture
def run_with_triton(tmp_path):
    if not TRITON.exists() and not find_spec("triton"):
        pytest.skip("needs Triton, which make test-extras installs in build/triton")

    def run(*arguments, **variables):
        path = os.pathsep.join(filter(None, [str(TRITON), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": path, "TRITON_CACHE_DIR": str(tmp_path)} | variables
        command = [sys.executable, *arguments]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def test_the_edge_cases_in_the_interpreter(run_with_triton):
    output = run_with_triton("-m", "pytest", "-q", "-pno:cacheprovider", HERE / "test_gpu.py", TRITON_INTERPRET="1")
    assert re.search(r"\d+ passed", output)


@pytest.mark.parametrize("capability", ["80", "90"])
def test_every_kernel_compiles(capability, run_with_triton):
    compiled = json.loads(run_with_triton(HERE / "compile_ahead.py", capability))
    assert {kernel["name"] for kernel in compiled} == KERNELS
    for kernel in compiled:
        assert f".target sm_{capability}" in kernel["ptx"]
        assert kernel["shared_bytes"] <= MOST_SHARED_BYTES
        # The interpreter cannot show a race, so no kernel may talk to another block through memory.
        assert not re.search(r"\b(atom|red)\.|\.volatile", kernel["ptx"]), kernel["name"]


def test_cpu_tensors_never_import_triton(run_with_triton):
    script = """
import sys, torch
from opstudy.kernels import cummax, safe_softmax
x = torch.randn(300, 300)
safe_softmax(x, 1), cummax(x, 1)
print([name for name in sys.modules if name == "triton" or name.startswith("opstudy.kernels._triton")])
"""
    assert run_with_triton("-c", script).strip() == "[]"
