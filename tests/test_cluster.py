"""`opstudy report --cluster`, and the page of machines. The cluster is real, and on loopback only."""

import contextlib
import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

import nbformat
import psutil
import pytest

import opstudy
from opstudy import cli, store
from opstudy.cluster import client, receiving, shipping
from opstudy.errors import UsageError
from opstudy.run import notebooks
from opstudy.system import machine
from opstudy.system.processes import guarded

# Dask's HTTP servers listen on every interface unless they are told otherwise. This stops a socket that strays.
LOOPBACK_ONLY = """
import asyncio, signal, socket, sys
def checked(method):
    def call(self, address):
        assert not isinstance(address, tuple) or address[0] in ("127.0.0.1", "127.0.0.2"), address
        return method(self, address)
    return call
for name in ("bind", "connect", "connect_ex"):
    setattr(socket.socket, name, checked(getattr(socket.socket, name)))
"""
SERVE = """
import pathlib
from distributed import Scheduler, Worker
async def serve(name, host, scheduler=None):
    options = {"host": host, "port": 0, "dashboard": False, "dashboard_address": f"{host}:0"}
    node = await (Worker(scheduler, nthreads=2, **options) if scheduler else Scheduler(**options))
    pathlib.Path(name + ".tmp").write_text(node.address)
    pathlib.Path(name + ".tmp").rename(name + ".address")
    await node.finished()
asyncio.run(serve(*sys.argv[1:]))
"""
COMMAND = "signal.signal(2, signal.default_int_handler); import opstudy.__main__"
WITHOUT_OPSTUDY = "sys.modules['opstudy'] = None\n"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def text_of(page):
    return " ".join(re.sub("<style>.*</style>|<[^>]+>", " ", Path(page).read_text(), flags=re.DOTALL).split())


def test_machines_stand_side_by_side_and_are_never_pooled(made_up, monkeypatch, capsys):
    def check(status):
        return [{"edge_case": "empty", "variant": "<i>mine", "status": status, "message": "it gave NaN"}]

    made_up({1: {"base": [1.0] * 4, "<i>mine": [0.5] * 4}}, checks=check("ok")).save("data/results/laptop")
    identity = machine.identity()
    monkeypatch.setattr(machine, "identity", lambda: identity | {"cpu": "abacus"})
    timings = {case: {"base": [3.0] * 4, "<i>mine": [12.0] * 4} for case in (1, 2)}
    made_up(timings, checks=check("wrong")).save("data/results/server")
    store.mark_failed(Path("data/results/gone"), "study", "The host was lost.")

    assert cli.main(["render", "laptop", "server", "gone"]) == 0
    page = Path(capsys.readouterr().out.strip())
    text = text_of(page)
    assert f"CPU {identity['cpu']} abacus" in text
    assert "&lt;i&gt;mine 500 ms 2.00× (2.00–2.00) faster 12.0 s 0.250× (0.250–0.250) slower" in text
    assert "Use &lt;i&gt;mine: 2.00× as fast as base" in text
    assert "n 2 base not run 3.00 s" in text
    assert "(study, experiment) empty ok wrong it gave NaN" in text
    assert "gone has no result for study. The host was lost." in text

    before = page.read_text()
    shutil.move("data/results", "copied")
    assert cli.main(["render", "copied/laptop", "copied/server/", "copied/gone"]) == 0
    assert page.read_text() == before
    assert cli.main(["render", "copied/laptop", "./copied/laptop"]) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--cluster=", "scheduler's address"),
        ("--cluster=8786", "scheduler's address"),
        ("--cluster=127.0.0.1:1 softmx", "did you mean softmax"),
        ("--cluster=127.0.0.1:1 -p colz=1", "did you mean cols"),
        ("--cluster=127.0.0.1:1 --run ../up", "not a path"),
        ("--cluster=127.0.0.1:1", "cluster extra"),
    ],
)
def test_bad_input_is_refused_before_connecting(arguments, message, monkeypatch, capsys, tmp_path):
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert cli.main(["report", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


def test_what_comes_back_is_only_data(made_up, tmp_path):
    made_up({1: {"base": [1.0, 1.0]}}, study="good").save("sent")
    nbformat.write(nbformat.v4.new_notebook(), "sent/good/notebook.ipynb")
    study = {path.name: path.read_bytes() for path in Path("sent/good").iterdir()}
    shutil.rmtree("sent")
    files = {f"{name}/{file}": content for name in ("good", "torn", "renamed") for file, content in study.items()}
    files |= {"torn/samples.parquet": b"PAR1", "raised.failed": b"no route to 127.0.0.2:80"}
    files |= dict.fromkeys(["../out", "good/../../out", str(tmp_path / "out"), "good/extra"], b"")
    run = Path("results/r-1")
    answer = {"files": files, "code": 1, "ending": "exited with code 1"}
    host = receiving.Host("127.0.0.2", "", run)
    receiving.store_answer(host, answer, ["good", "torn", "renamed", "raised", "absent"], is_private=False)

    failures = store.failures(run)
    assert failures.pop("torn").startswith("What came back cannot be read: samples.parquet is damaged")
    assert failures == {
        "absent": "On the host, opstudy exited with code 1",
        "raised": "no route to HOST:80",
        "renamed": "What came back is another study.",
    }
    written = {str(path.relative_to(tmp_path / run)) for path in tmp_path.rglob("*") if path.is_file()}
    assert {name for name in written if not name.endswith(".failed")} == {f"good/{file}" for file in study}


def test_a_host_is_asked_by_calls_that_a_scheduler_without_opstudy_can_unpickle(monkeypatch):
    class Client:
        status = "running"

        def nthreads(self):
            return {"worker": 1}

        def submit(self, function, *arguments, **_):
            sent = pickle.dumps(function)
            assert b"opstudy" not in sent
            future = Future()
            future.release = lambda: None
            future.set_result(pickle.loads(sent)(*(a.result() if isinstance(a, Future) else a for a in arguments)))
            return future

    monkeypatch.setitem(sys.modules, "opstudy.host", SimpleNamespace(report=lambda *arguments: arguments))
    monkeypatch.setattr(client, "_POLL_SECONDS", 0)
    host = receiving.Host("name", "worker", Path("run"))
    assert list(client._answers(Client(), [host], ["a"], {"b": b""})) == [(host, (["a"], {"b": b""}))]


@pytest.mark.extras
@pytest.mark.skipif(os.geteuid(), reason="only root can act as two users")
def test_two_users_take_turns_on_a_host(monkeypatch):
    from opstudy.cluster import host

    def take_turn(user, stack):
        os.seteuid(user)
        mask = os.umask(0o077)
        try:
            host._wait_for_turn(stack, iter([False, True]).__next__)
        finally:
            os.umask(mask)
            os.seteuid(0)

    with tempfile.TemporaryDirectory(dir="/tmp") as shared, contextlib.ExitStack() as second:
        Path(shared).chmod(0o1777)
        monkeypatch.setattr(host, "_LOCK", Path(shared, "lock"))
        with contextlib.ExitStack() as first:
            take_turn(60001, first)
            with pytest.raises(InterruptedError):
                take_turn(60002, second)
        take_turn(60002, second)
        assert host._LOCK.stat().st_uid == 60001


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def test_a_notebook_is_sent_with_the_modules_that_it_imports(notebook):
    sent = {
        "one.py": "import two, json",
        "two.py": "def f():\n    import one, plain.code",
        "plain/code.py": "not Python",
    }
    sent |= {"support/__init__.py": "from . import unused", "support/templates/page.html": ""}
    unsent = ["unused.py", "prices.csv", "plain/prices.csv", "support/.env", "support/.git/config", "support/a.pyc"]
    write(sent | dict.fromkeys(unsent, ""))
    name = notebook("mine", "%matplotlib inline\nimport os; import one as first", "from support.more import unused")
    assert set(shipping.files_of([notebooks.find(name)])) == {name, *sent}

    write({"elsewhere/other.ipynb": Path(name).read_text(), "elsewhere/one.py": "# another module"})
    with pytest.raises(UsageError, match=r"different files named one\.py"):
        shipping.files_of(map(notebooks.find, [name, "elsewhere/other.ipynb"]))


class Cluster:
    def __init__(self, stack, wait_until):
        self._stack, self._wait_until, self.nodes = stack, wait_until, {}
        self._start("scheduler", "127.0.0.1", prelude=WITHOUT_OPSTUDY)
        self.address = self._address("scheduler")

    def add(self, prelude="", **hosts):
        for name, host in hosts.items():
            self._start(name, host, self.address, prelude=prelude)
        for name in hosts:
            self._address(name)

    def report(self, *arguments):
        command = [sys.executable, "-c", LOOPBACK_ONLY + COMMAND, "report", "--cluster", self.address, *arguments]
        return self._stack.enter_context(guarded(command, stdout=subprocess.PIPE, text=True))

    def _start(self, name, *arguments, prelude):
        Path("nodes").mkdir(exist_ok=True)
        command = [sys.executable, "-c", LOOPBACK_ONLY + prelude + SERVE, name, *arguments]
        environment = os.environ | {"NODE": name, "OMP_NUM_THREADS": "1", "TMPDIR": str(Path("nodes").resolve())}
        self.nodes[name] = self._stack.enter_context(guarded(command, cwd="nodes", env=environment))

    def _address(self, name):
        path = Path(f"nodes/{name}.address")
        self._wait_until(lambda: path.exists() or self.nodes[name].poll() is not None)
        return path.read_text()


@pytest.fixture
def dask(wait_until):
    with contextlib.ExitStack() as stack:
        yield Cluster(stack, wait_until)


@pytest.fixture
def mine(notebook, tmp_path):
    """A notebook that notes where it starts, and then stalls if it is told to."""
    start = f"""
import os, time
with open({str(tmp_path / "started")!r}, "a") as started:
    print(os.environ["NODE"] + label, file=started)
while os.environ["NODE"].startswith(stall):
    time.sleep(1)
"""
    write({"support/__init__.py": "", "support/ways.py": "def total():\n    return sum(range(100))"})
    measure = "import opstudy, support.ways; opstudy.compare({'sum': support.ways.total}, preset=preset).save(run_dir);"
    Path("started").touch()
    return notebook("mine", start, measure, parameters="stall = 'nobody'\nlabel = ''")


def started():
    return Path("started").read_text().split()


@pytest.mark.slow
@pytest.mark.extras
def test_a_host_that_is_killed_costs_only_its_own_run(dask, mine, wait_until, has_ended, capsys):
    dask.add(kept="127.0.0.1", doomed="127.0.0.2")
    command = dask.report(mine, "--preset=smoke", "--run=r", "-p", "stall=doomed")
    wait_until(lambda: "doomed" in started(), 300)
    family = psutil.Process(dask.nodes["doomed"].pid).children(recursive=True)
    dask.nodes["doomed"].kill()
    page = Path(command.communicate(timeout=300)[0].strip())

    assert command.returncode == 1
    assert sorted(started()) == ["doomed", "kept"]
    kept = opstudy.load("data/results/r-1")
    assert list(kept.summary.status) == ["ok"]
    assert kept.studies["mine"].facts["parameters"]["stall"] == "doomed"
    assert "OMP_NUM_THREADS" not in kept.studies["mine"].facts["machine"]["variables"]
    assert "r-2 has no result for mine. The host was lost" in text_of(page)
    written = [path.read_text() for path in Path().glob("[dr]*/**/*") if path.suffix in (".html", ".ipynb", ".failed")]
    assert not [text for text in [*written, *kept.provenance.value] if "127.0.0" in text]
    wait_until(lambda: all(map(has_ended, family)), 30)
    assert not list(Path("nodes").glob("opstudy-*"))

    from_cluster = page.read_text()
    page.unlink()
    shutil.copytree("data/results", "by-hand")
    assert cli.main(["render", "by-hand/r-1", "by-hand/r-2"]) == 0
    assert Path(capsys.readouterr().out.strip()).read_text() == from_cluster


@pytest.mark.slow
@pytest.mark.extras
def test_two_clients_take_turns_on_a_host_and_a_stopped_one_frees_it(dask, mine, wait_until, has_ended):
    dask.add(one="127.0.0.1", two="127.0.0.1")
    dask.add(WITHOUT_OPSTUDY, bare="127.0.0.2")
    commands = {name: dask.report(mine, f"--run={name}", "--params", f"stall= label=:{name}") for name in "ab"}
    for name in commands:
        marker = Path(f"data/results/{name}-2/mine.failed")
        wait_until(lambda marker=marker: marker.exists() and "cannot import opstudy" in marker.read_text())
    wait_until(started, 300)
    node, name = started()[0].split(":")
    # Both tasks have long been handed out, and a run makes its folder at once.
    (notebook,) = Path("nodes").glob("opstudy-*/**/mine.ipynb")
    folders = list(Path("nodes").glob("opstudy-*"))  # the run's, and that of its interpreters
    family = psutil.Process(dask.nodes[node].pid).children(recursive=True)

    first, second = commands.pop(name), *commands.values()
    first.send_signal(signal.SIGINT)
    assert first.wait(60) == 130
    wait_until(lambda: all(map(has_ended, family)), 30)
    wait_until(lambda: set(Path("nodes").glob("opstudy-*/**/mine.ipynb")) - {notebook}, 30)
    assert not any(folder.exists() for folder in folders)

    dask.nodes["scheduler"].kill()
    printed, _ = second.communicate(timeout=120)
    assert second.returncode == 1
    assert "The host was lost" in text_of(printed.strip())
    wait_until(lambda: not list(Path("nodes").glob("opstudy-*")), 60)
