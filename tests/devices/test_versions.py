"""Other versions of Python and of the libraries: the oldest that are declared, Colab's, and the newest Python.

Each environment takes Python and a CPU build of torch from conda-forge, and the rest from pip.
"""

import contextlib
import importlib
import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import opstudy

tomllib = importlib.import_module("tomllib" if sys.version_info >= (3, 11) else "tomli")  # pytest brings tomli

pytestmark = [pytest.mark.extras, pytest.mark.skipif(not shutil.which("micromamba"), reason="needs micromamba")]

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
TEST_TOOLS = ["playwright", "pytest", "ruff", "xlsxwriter"]

# From pip-freeze.txt in github.com/googlecolab/backend-info, at the commit 003ff57. It has Python 3.13 and NumPy 2.1.3.
# These are what opstudy needs, what papermill needs, and what Colab's kernel and server are made of.
COLAB = [
    *("beautifulsoup4==4.13.5", "cloudpickle==3.1.2", "filelock==4.2.4", "jinja2==3.1.6", "llvmlite==0.44.0"),
    *("matplotlib==3.10.0", "nbclient==0.10.4", "nbconvert==7.17.2", "nbformat==5.11.1", "numba==0.61.2"),
    *("nvidia-ml-py==13.615.71", "openpyxl==3.1.5", "pandas==2.2.3", "psutil==5.9.5", "pyarrow==23.0.1"),
    *("scipy==1.16.3", "seaborn==0.13.2", "threadpoolctl==3.7.0", "tqdm==4.67.3", "xxhash==4.0.2"),
    *("aiohttp==3.14.5", "click==8.5.0", "entrypoints==0.4.2", "requests==2.32.4", "tenacity==9.1.4"),
    *("ipykernel==6.17.1", "ipython==7.34.0", "jupyter-client==7.4.9", "jupyter-core==5.9.1", "pyzmq==27.0.2"),
    *("jupyter-server==2.20.0", "notebook==6.5.7", "tornado==6.6", "traitlets==5.7.1"),
]

# A notebook that uses each of the ways in. It fails if one of them gives another status than it should.
CELLS = [
    "import opstudy, torch\n%load_ext opstudy\nx = torch.arange(6.0)",
    "%%compare --preset smoke --vary=False\nx * 2\nx + x\nx * 3",
    "assert list(_.summary.status) == ['ok', 'ok', 'wrong']",
    "def fails(x):\n    raise ValueError('no')\nvariants = {'twice': lambda x: x * 2, 'fails': fails}",
    "assert list(opstudy.compare(variants, setup=lambda: x, preset=preset).summary.status) == ['ok', 'error']",
    "study = opstudy.Study('mine', run_dir, preset)\ncases = opstudy.grid(n=[4, 8])",
    "variants['kernel'] = lambda x: opstudy.kernels.cummax(x, 0)[0] * 2",
    "study.compare('double', variants, setup=lambda n: torch.arange(n * 1.0), cases=cases, vary=False)",
    "_.plot()",
    "study.save()",
]


@dataclass(frozen=True)
class Environment:
    prefix: Path

    def run(self, *arguments, cwd=None, **variables):
        """Run its Python, and return what that prints."""
        inherited = {
            name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "PYTEST_"))
        }
        command = [self.prefix / "bin/python", *arguments]
        done = subprocess.run(command, cwd=cwd, env=inherited | variables, stdout=subprocess.PIPE, text=True)
        assert done.returncode == 0, done.stdout
        return done.stdout

    def install(self, *requirements):
        self.run("-m", "pip", "install", "--quiet", "--no-compile", *requirements)

    def versions(self):
        return {each["name"]: each["version"] for each in json.loads(self.run("-m", "pip", "list", "--format=json"))}

    def run_tests(self, *arguments):
        self.run("-m", "pytest", "-q", "--disable-warnings", *arguments, cwd=ROOT, PYTHONPATH=str(ROOT / "lib"))


@contextlib.contextmanager
def from_conda(folder, *packages):
    prefix = folder / "env"
    subprocess.run(["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", "pip", *packages], check=True)
    try:
        yield Environment(prefix)
    finally:
        shutil.rmtree(prefix)


@pytest.fixture(scope="module")
def oldest(tmp_path_factory):
    """The oldest Python that pyproject.toml allows, with the oldest version of each library that it allows."""
    floors = {}
    for requirement in map(Requirement, PROJECT["dependencies"]):
        (bound,) = requirement.specifier
        floors[requirement.name] = bound.version
    python = PROJECT["requires-python"].removeprefix(">=")
    torch = floors.pop("torch")  # conda-forge lacks the first release of some series, so any of that series will do
    folder = tmp_path_factory.mktemp("oldest")
    with from_conda(folder, f"python={python}", f"pytorch-cpu={torch}", "numpy=1", "gperftools") as environment:
        environment.install(ROOT, *TEST_TOOLS, *(f"{name}=={version}" for name, version in floors.items()))
        yield environment


def test_the_fast_tests_pass_on_the_oldest_versions(oldest):
    oldest.run_tests("-m", "not slow and not extras")


def test_a_report_runs_on_the_oldest_versions_with_tcmalloc_as_in_intels_images(oldest, tmp_path):
    tcmalloc = str(oldest.prefix / "lib/libtcmalloc.so")
    oldest.run("-m", "opstudy", "report", "cummax", "--preset=smoke", "--run=r", cwd=tmp_path, LD_PRELOAD=tcmalloc)
    summary = opstudy.load(tmp_path / "data/results/r").summary
    assert set(summary.query("variant == 'opstudy'").status) == {"ok"}
    assert summary.peak_bytes.isna().all()
    page = (tmp_path / "reports/r/cummax.html").read_text()
    assert "tcmalloc was preloaded" in page
    assert "were pinned" not in page


def test_installing_on_colab_moves_no_version_and_a_notebook_runs_in_its_kernel(notebook, tmp_path):
    with from_conda(tmp_path, "python=3.13", "numpy=2.1.3", "pytorch-cpu") as colab:
        colab.install(*COLAB)
        before = colab.versions()
        colab.install(ROOT)
        after = colab.versions()
        assert {name: after[name] for name in before} == before
        colab.run("-m", "opstudy", "report", notebook("mine", *CELLS), "--preset=smoke", "--run=r")
    assert list(opstudy.load("data/results/r").summary.status) == ["ok", "error", "ok"] * 2
    assert "<img" in Path("reports/r/mine.html").read_text()


def test_what_python_3_14_changed_works_there(tmp_path):
    with from_conda(tmp_path, "python=3.14", "pytorch-cpu") as newest:
        newest.install(ROOT, "pytest")
        newest.run_tests("tests/test_new_pythons.py", "tests/test_magic.py")
