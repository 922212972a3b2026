"""A variant that runs a function as it stood at a git revision."""

import functools
import importlib
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import opstudy
from opstudy import UsageError, Variant, compare

SMOKE = {"preset": "smoke", "threads": 1, "check": False}
STEP = """
import importlib, pathlib
import shop.a
from . import _version, b
def step(scale=1):
    from shop.c import C
    import loose
    data = int(pathlib.Path(__file__).with_name("data.txt").read_text())
    return [scale * x for x in ({0}, shop.a.A, b.B, C, importlib.import_module("shop.d").D, loose.E, data)]
def build():
    return lambda: step()
"""
SCRIPT = """
import opstudy
from shop.a import A
def main():
    variants = {{"before": opstudy.Variant(step, revision="HEAD"), "after": step}}
    print(*opstudy.compare(variants, preset="smoke", threads=1).summary.message, sep="|")
def step(): return A + OFFSET
OFFSET = {0}
main()
"""


def git(folder, *arguments):
    command = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.org", *arguments]
    return subprocess.check_output(command, text=True)


def write(root, value):
    files = {f"src/shop/{name}.py": f"{name.upper()} = {value}" for name in "abcd"}
    files |= {"src/shop/__init__.py": "", "src/shop/steps.py": STEP.format(value), "src/shop/data.txt": str(value)}
    files |= {"src/loose.py": f"E = {value}", "src/shop/_version.py": "", "bench.py": SCRIPT.format(10 * value)}
    for name, text in (files | {".gitignore": "_version.py\n__pycache__"}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """Its commit has 1 everywhere, its index 2, and its working tree 3."""
    root = tmp_path / "a repository"
    write(root, 1)
    git(root, "init", "--quiet")
    git(root, "add", ".")
    git(root, "commit", "--quiet", "-m", "First")
    write(root, 2)
    git(root, "add", ".")
    write(root, 3)
    with (root / "src/shop/steps.py").open("a") as file:
        file.write("def newer(): pass")
    monkeypatch.syspath_prepend(root / "src")
    yield root
    for name in [name for name in sys.modules if name.partition(".")[0] in ("shop", "loose")]:
        del sys.modules[name]


def state(root):
    files = [path for path in root.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


@pytest.mark.slow
def test_every_helper_is_as_it_stood_and_nothing_is_touched_or_left(repository, tmp_path, monkeypatch):
    def variant(*function, **options):
        return Variant(*function, probe=lambda function: {"values": sorted(set(function()))}, **options)

    steps, before = importlib.import_module("shop.steps"), state(repository)
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    variants = {
        "before": variant(steps.step, revision="HEAD"),
        "after": variant(steps.step),
        "partial": variant(functools.partial(steps.step, scale=5), revision="HEAD"),
        "built": variant(prepare=steps.build, revision="HEAD"),
    }
    results = compare(variants, **SMOKE)
    assert list(results.readings.probe_values) == [[1], [3], [5], [1]], list(results.summary.message)
    assert results.samples.group.nunique() == 2  # the variants of one commit share their workers
    assert state(repository) == before and not any((tmp_path / "temporary").iterdir())


@pytest.mark.slow
def test_a_scripts_function_is_taken_without_running_the_script(repository, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    printed = subprocess.check_output([sys.executable, repository / "bench.py"], text=True)
    assert "|disagrees with before: got 33, expected 11" in printed


@pytest.mark.parametrize(
    ("function", "revision", "message"),
    [
        ("shop.steps:step", "nowhere", "has no revision 'nowhere'"),
        ("shop.steps:step", "--all", "has no revision '--all'"),
        ("shop.steps:newer", "HEAD", "newer did not exist in src/shop/steps.py at HEAD"),
        ("outside:step", "HEAD", "not a git repository"),
        ("textwrap:dedent", "HEAD", "not in a file of a git repository"),
        ("builtins:abs", "HEAD", "defined by name"),
    ],
)
def test_what_has_no_such_revision_is_refused(repository, tmp_path, monkeypatch, function, revision, message):
    Path(tmp_path, "outside.py").write_text("def step(): pass")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    module, name = function.split(":")
    with pytest.raises(UsageError, match=message):
        compare({"it": Variant(getattr(importlib.import_module(module), name), revision=revision)}, **SMOKE)


@pytest.mark.slow
def test_the_manuals_guard_fails_a_branch_that_differs_from_main(tmp_path, monkeypatch):
    (tmp_path / "shop.py").write_text("def step(x): return x + 1")
    for command in (["init", "--quiet", "--initial-branch=main"], ["add", "."], ["commit", "--quiet", "-m", "First"]):
        git(tmp_path, *command)
    (tmp_path / "shop.py").write_text("def step(x): return x + 20")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(opstudy, "compare", functools.partial(compare, preset="smoke"))
    page, names = (Path(__file__).parents[2] / "docs/testing.md").read_text(), {"__name__": "__main__"}
    exec(page.split("```python")[1].split("```")[0], names)
    try:
        with pytest.raises(AssertionError, match="disagrees"):
            names["test_step_is_no_slower_than_on_main"]()
    finally:
        del sys.modules["shop"]
