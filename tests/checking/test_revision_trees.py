"""A revision's workers get all of the old tree, or the comparison is refused."""

import importlib
import shutil
import subprocess
import sys
import textwrap

import pytest

import opstudy
from opstudy import UsageError, Variant
from opstudy.revisions import git, laying_out
from opstudy.system import modules

pytestmark = pytest.mark.slow

MODEL = """
from dataclasses import dataclass
import torch
ACTIVATION = torch.nn.functional.{function}
@dataclass
class Config:
    width: int = 8
class GPT(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.linear, self.activation = torch.nn.Linear(config.width, {outputs}), torch.nn.{layer}()
    def forward(self, x):
        return self.activation(self.linear(x))[:, :4]{suffix}
"""
BENCHMARK = """
import torch
from model import ACTIVATION, GPT, Config
def step(model, x): return model(x)
def activate(x): return ACTIVATION(x)
def setup():
    x = torch.randn(4, 8)
    return GPT(Config()), x
"""


def model(layer="GELU", outputs=8, suffix=""):
    return MODEL.format(layer=layer, function=layer.lower(), outputs=outputs, suffix=suffix)


class Repository:
    def __init__(self, root):
        self.root = root
        root.mkdir(parents=True, exist_ok=True)
        if not (root / ".git").exists():
            self.git("init", "--quiet", "--initial-branch=main")

    def git(self, *arguments):
        settings = ["user.name=test", "user.email=test@example.org", "protocol.file.allow=always"]
        options = [word for setting in settings for word in ("-c", setting)]
        return subprocess.check_output(["git", "-C", self.root, *options, *arguments], text=True)

    def write(self, files):
        for name, text in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(textwrap.dedent(text))

    def commit(self, files):
        self.write(files)
        self.git("add", ".")
        self.git("commit", "--quiet", "-m", "A change")
        return self.git("rev-parse", "HEAD").strip()

    def clone(self, root, *options):
        self.git("config", "uploadpack.allowFilter", "true")
        self.git("clone", "--quiet", *options, self.root.as_uri(), root)
        return Repository(root)


@pytest.fixture
def use(tmp_path, monkeypatch):
    """Work in a repository, and import a module from it."""

    def use(repository, module, folder="."):
        monkeypatch.chdir(repository.root)
        monkeypatch.syspath_prepend(repository.root / folder)
        return importlib.import_module(module)

    yield use
    for name, module in list(sys.modules.items()):
        places = [vars(module).get("__file__")] if hasattr(module, "__dict__") else []
        if any(str(place).startswith(str(tmp_path)) for place in places):
            del sys.modules[name]


@pytest.fixture
def repository(tmp_path):
    return Repository(tmp_path / "work" / "a repository")


def checked(function, revision="HEAD", **options):
    variants = {"before": Variant(function, revision=revision), "after": function}
    return opstudy.check(variants, threads=1, **{"vary": False} | options)


def after(results):
    (row,) = results.summary.query("variant == 'after'").itertuples()
    return row


def old_value(function, revision="HEAD"):
    """Return what a function without arguments gives at a revision."""
    variant = Variant(function, revision=revision, probe=lambda function: {"value": function()})
    results = opstudy.compare({"before": variant}, preset="smoke", threads=1, check=False)
    assert len(results.readings), results.summary.message[0]
    return results.readings.probe_value[0]


def test_a_new_benchmark_finds_that_a_class_from_setup_has_changed(repository, use):
    repository.commit({"model.py": model("GELU")})
    repository.write({"model.py": model("ReLU"), "tests/benchmark.py": BENCHMARK})
    use(repository, "model")
    benchmark = use(repository, "benchmark", "tests")
    config = benchmark.Config()
    for setup in (benchmark.setup, lambda: (benchmark.GPT(config), benchmark.torch.randn(4, 8))):
        row = after(checked(benchmark.step, setup=setup))
        assert row.status == "wrong" and row.message.startswith("disagrees with before")
    assert after(checked(benchmark.activate, setup=lambda: (benchmark.torch.randn(9),))).status == "wrong"

    built_today = benchmark.GPT(config)
    with pytest.raises(UsageError, match="a GPT that today's code has built cannot stand for one of HEAD"):
        checked(benchmark.step, setup=lambda: (built_today, benchmark.torch.randn(4, 8)))


@pytest.mark.parametrize("import_mode", ["prepend", "importlib"])
def test_a_new_test_file_fails_under_pytest(repository, import_mode):
    test = """
def test_it():
    import opstudy
    variants = {"main": opstudy.Variant(step, revision="main"), "branch": step}
    results = opstudy.check(variants, setup=lambda: (GPT(Config()), torch.randn(4, 8)), vary=False)
    results.assert_correct("branch")
"""
    repository.commit({"model.py": model("GELU")})
    repository.write({"model.py": model("ReLU"), "tests/test_speed.py": BENCHMARK + test})
    command = [sys.executable, "-m", "pytest", f"--import-mode={import_mode}", "-p", "no:cacheprovider"]
    printed = subprocess.run(command, cwd=repository.root, capture_output=True, text=True).stdout
    assert "AssertionError" in printed and "disagrees with main" in printed


def test_the_search_varies_the_input_of_both_revisions_models(repository, use):
    repository.commit({"model.py": model(), "benchmark.py": BENCHMARK})
    repository.write({"model.py": model(suffix=".clamp(max=50)")})
    benchmark = use(repository, "benchmark")
    results = checked(benchmark.step, setup=benchmark.setup, vary="large")
    assert after(results).status == "ok"
    assert list(results.checks.query("status == 'wrong'").variant) == ["after"]


def test_other_weights_or_sizes_are_neither_a_pass_nor_a_fault(repository, use):
    sized = "\ndef sized(): return (torch.randn({}),)"
    repository.commit({"model.py": model(outputs=8), "benchmark.py": BENCHMARK + sized.format(1000)})
    repository.write({"model.py": model(outputs=16), "benchmark.py": BENCHMARK + sized.format(10)})
    benchmark = use(repository, "benchmark")
    row = after(checked(benchmark.step, setup=benchmark.setup))
    assert row.status == "not checked" and "before had other weights or settings" in row.message
    row = after(checked(benchmark.activate, setup=benchmark.sized, reference=benchmark.ACTIVATION))
    assert row.message == "not checked: setup gave it 40 bytes of input, and gave before 4,000"


def test_data_is_as_it_stood_however_it_is_opened(repository, use):
    reader = """\ufeff
import importlib.resources, pathlib, pkgutil, subprocess, sys
def read():
    child = subprocess.check_output([sys.executable, "-c", "import shop; print(shop.VALUE)"], cwd="/")
    return "".join([
        importlib.resources.files("shop").joinpath("data.txt").read_text(),
        pkgutil.get_data("shop", "data.txt").decode(),
        (pathlib.Path(__file__).resolve().parent / "data.txt").read_text(),
        open("shop/data.txt").read(),
        child.decode().strip(),
        *(module.name for module in pkgutil.iter_modules(sys.modules["shop"].__path__)),
        open("ignored/data.txt").read(),
        open("../outside.txt").read(),
    ])
"""
    files = {"shop/__init__.py": "VALUE = 1", "shop/data.txt": "1", "shop/reader.py": reader, ".gitignore": "ignored"}
    repository.commit(files | {"ignored/data.txt": "i", "../outside.txt": "o"})
    repository.write({"shop/__init__.py": "VALUE = 22", "shop/data.txt": "2", "shop/plugin.py": ""})
    assert old_value(use(repository, "shop.reader").read) == "11111readerio"


def test_code_that_has_moved_is_found_where_it_was(repository, use):
    old = {"shop/__init__.py": "from shop.core import step", "shop/core.py": "def step(): return 'old'"}
    repository.commit(old)
    shutil.rmtree(repository.root / "shop")
    new = {"src/shop/__init__.py": "from shop.core import step", "src/shop/core/fast.py": "def step(): return 'new'"}
    repository.write(new | {"src/shop/core/__init__.py": "from shop.core.fast import step"})
    assert old_value(use(repository, "shop", "src").step) == "old"


def test_a_name_that_has_been_pointed_at_another_function_is_not_guessed(repository, use):
    files = {f"shop/{name}.py": f"def step(): return {name!r}" for name in ("slow", "fast")}
    repository.commit(files | {"shop/__init__.py": "from .slow import step"})
    repository.write(
        {"shop/__init__.py": "from .fast import step", "new.py": "import shop\ndef step(): return shop.step()"}
    )
    results = checked(use(repository, "shop").step)
    assert "shop.fast.step and shop.step are one thing today, but were two at HEAD" in results.summary.message[0]
    assert old_value(use(repository, "new").step) == "slow"


def test_a_wrapper_that_the_caller_adds_is_kept(repository, use):
    shop = "import torch\ndef step(): return f'{} {{torch.is_grad_enabled()}}'"
    repository.commit({"shop.py": shop.format("old")})
    repository.write({"shop.py": shop.format("newer")})
    shop = use(repository, "shop")
    assert old_value(shop.torch.no_grad()(shop.step)) == "old False"


def test_a_new_setup_in_an_old_file_builds_the_old_class(repository, use):
    step = "\ndef step(model, x): return model(x)"
    repository.commit({"model.py": model("GELU") + step})
    repository.write({"model.py": model("ReLU") + step + "\ndef setup(): return GPT(Config()), torch.randn(4, 8)"})
    module = use(repository, "model")
    assert after(checked(module.step, setup=module.setup)).message.startswith("disagrees with before")


def test_a_scripts_own_class_is_as_it_stood(repository):
    ending = """
import opstudy
def step(model, x): return model(x)
variants = {"before": opstudy.Variant(step, revision="HEAD"), "after": step}
print(*opstudy.check(variants, setup=lambda: (GPT(Config()), torch.randn(4, 8)), vary=False).summary.status)
"""
    repository.commit({"train.py": model("GELU") + ending})
    repository.write({"train.py": model("ReLU") + ending})
    assert subprocess.check_output([sys.executable, "train.py"], cwd=repository.root, text=True) == "ok wrong\n"


def test_a_new_file_that_uses_nothing_old_is_not_compared_with_itself(repository, use):
    repository.commit({"shop/__init__.py": "NAME = 'shop'"})
    repository.write({"shop/fast.py": "def step(): return 1"})
    with pytest.raises(UsageError, match="did not exist at HEAD, and it uses nothing that did"):
        checked(use(repository, "shop.fast").step)


def test_todays_copy_of_a_changed_file_is_refused_by_name(repository, use, tmp_path, monkeypatch):
    reader = f"""
        def by_path(): return open({str(repository.root / "data.txt")!r}).read()
        def installed(): return __import__("kit").VALUE
    """
    repository.commit({"reader.py": reader, "data.txt": "1", "packages/kit/__init__.py": "VALUE = 1"})
    repository.write({"data.txt": "2", "packages/kit/__init__.py": "VALUE = 22"})
    shutil.copytree(repository.root / "packages", tmp_path / "site-packages")
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    assert modules.is_installed(tmp_path / "site-packages")
    reader = use(repository, "reader")
    with pytest.raises(UsageError, match=r"it reads today's data\.txt, which has changed since"):
        checked(reader.by_path)
    with pytest.raises(UsageError, match=r"an installed copy of today's packages/kit/__init__\.py"):
        checked(reader.installed)


def test_a_submodule_is_as_it_stood_or_is_refused(repository, use, tmp_path):
    library = Repository(tmp_path / "library")
    first = library.commit({"__init__.py": "VALUE = 'old'"})
    repository.git("submodule", "--quiet", "add", library.root.as_uri(), "vendored")
    repository.commit({"shop.py": "import vendored\ndef step(): return vendored.VALUE"})
    library.commit({"__init__.py": "VALUE = 'newer'"})
    repository.git("submodule", "--quiet", "update", "--remote")
    step = use(repository, "shop").step
    assert (step(), old_value(step)) == ("newer", "old")

    shutil.rmtree(repository.root / "vendored")
    library.clone(repository.root / "vendored", "--depth=1")
    with pytest.raises(UsageError, match=f"In vendored, run: git fetch origin {first}"):
        checked(step)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_todays_build_serves_only_while_its_sources_are_the_same(repository, use):
    shop = "import ctypes\ndef step(): return ctypes.CDLL('./native.so').value()"
    repository.commit({"shop.py": shop, "native.c": "int value() { return 7; }", ".gitignore": "*.so"})
    subprocess.run(["cc", "-shared", "-o", "native.so", "native.c"], cwd=repository.root, check=True)
    step = use(repository, "shop").step
    assert old_value(step) == 7
    repository.write({"native.c": "int value() { return 8; }"})
    with pytest.raises(UsageError, match=r"today's build of native\.so, and native\.c has changed"):
        checked(step)


def test_a_pull_requests_checkout_works_or_says_what_to_fetch(repository, tmp_path):
    main = repository.commit({"shop.py": "1"})
    repository.git("switch", "--quiet", "--create", "branch")
    repository.commit({"shop.py": "2"})
    assert git.commit_of(repository.clone(tmp_path / "whole").root, "main") == main
    for number, revision in enumerate(["main", "origin/main", "HEAD~1", main]):
        shallow = repository.clone(tmp_path / f"shallow{number}", "--depth=1")
        with pytest.raises(UsageError, match="run: git fetch") as refusal:
            git.commit_of(shallow.root, revision)
        subprocess.run(str(refusal.value).partition("run: ")[2], shell=True, cwd=shallow.root, check=True)
        assert git.commit_of(shallow.root, revision) == main


def test_gits_own_reason_is_given(repository, use, monkeypatch):
    repository.commit({"shop.py": "def step(): pass"})
    monkeypatch.setenv("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", "/dev/null")
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    with pytest.raises(UsageError, match="dubious ownership"):
        checked(use(repository, "shop").step)


def test_a_blobless_clone_fetches_only_what_is_used(repository, use, tmp_path):
    shop = "def step(): return open('used.txt').read()"
    repository.commit({"shop.py": shop, "used.txt": "old", "unused.txt": "large"})
    repository.commit({"used.txt": "new", "unused.txt": "larger"})
    clone = repository.clone(tmp_path / "clone", "--filter=blob:none")
    assert old_value(use(clone, "shop").step, "HEAD~1") == "old"
    unused = repository.git("rev-parse", "HEAD~1:unused.txt").strip()
    assert laying_out._absent_blobs(clone.root, "HEAD~1") == {unused}


@pytest.mark.skipif(not shutil.which("git-lfs"), reason="needs Git LFS")
def test_lfs_fetches_only_what_is_used(repository, use, tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    repository.git("lfs", "install")
    repository.git("lfs", "track", "*.bin")
    shop = "def step(): return open('used.bin').read()"
    repository.commit({"shop.py": shop, "used.bin": "old", "unused.bin": "large"})
    repository.commit({"used.bin": "new", "unused.bin": "larger"})
    clone = repository.clone(tmp_path / "clone")
    assert old_value(use(clone, "shop").step, "HEAD~1") == "old"
    stored = [file.read_text() for file in (clone.root / ".git/lfs/objects").rglob("*") if file.is_file()]
    assert sorted(stored) == ["larger", "new", "old"]
