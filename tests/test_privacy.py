"""What must not reach a stored run or a page, and what must reach it unchanged."""

import base64
import getpass
import re
import socket
from pathlib import Path

import nbformat
import pytest
from matplotlib.figure import Figure
from nbformat.v4 import new_code_cell, new_notebook, new_output

from opstudy import cli
from opstudy.results import Results
from opstudy.run.sharing import make_shareable
from opstudy.show import figures
from opstudy.system.privacy import scrub, scrub_markup

HOME = "/mnt/people/Ada Lovelace"


@pytest.fixture
def ada(monkeypatch):
    monkeypatch.setenv("HOME", HOME)
    monkeypatch.setenv("SERVICE_TOKEN", "hunter2hunter2")
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    monkeypatch.setattr(socket, "gethostname", lambda: "engine.example.org")


def shared(*cells):
    notebook = new_notebook(cells=list(cells))
    make_shareable(notebook)
    nbformat.validate(notebook)
    return notebook.cells


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"cannot open {HOME}/work/x.py today", "cannot open …/x.py today"),
        (f"in {HOME}.", "in ~."),
        (f"'{HOME}/Big Client/x.csv'", "'…/x.csv'"),
        ("file:///mnt/people/Ada%20Lovelace/x.csv", "file://~/x.csv"),
        (r"ls /mnt/people/Ada\ Lovelace", "ls ~"),
        ("/home/Charles Babbage/x.py and /Users/charles", "~/x.py and ~"),
        ("g++ -I/srv/client/include PATH=/srv/a/bin:/srv/b/bin", "g++ -I…/include PATH=…/bin:…/bin"),
        ("/tmp/torchinductor_ada /scratch/ada", "…/torchinductor_USER …/USER"),
        ("postgres://bob:p@ss/w0rd@db:5432/x", "postgres://…@db:5432/x"),
        ("https://t0ken@example.org/a/b", "https://…@example.org/a/b"),
        ("https://example.org/a?n=1&api_key=abc&m=2", "https://example.org/a?n=1&api_key=…&m=2"),
        ("Bearer hunter2hunter2", "Bearer $SERVICE_TOKEN"),
        ("ada@engine: tcp://engine:8786 engine.example.org", "USER@HOST: tcp://HOST:8786 HOST"),
        ("data:image/png;base64,AA+/bb/cc/dd== /srv/client/x.py", "data:image/png;base64,AA+/bb/cc/dd== …/x.py"),
    ],
)
def test_private_values_are_scrubbed(ada, text, expected):
    assert scrub(text) == expected
    assert scrub(expected) == expected


@pytest.mark.parametrize("name", ["max", "li", "code", "torch"])
def test_code_and_html_are_intact_whatever_the_user_and_host_are_called(monkeypatch, name):
    monkeypatch.setenv("HOME", f"/{name}")
    monkeypatch.setattr(getpass, "getuser", lambda: name)
    monkeypatch.setattr(socket, "gethostname", lambda: name)
    code = "li = torch.max(x)/max(y)/2 + max@w + li@self.weight  # exp/sum, https://a.org:80/b/@c"
    page = f'<ul><li class="max" style="max-width: 1em"><code>{code} &amp; &lt;/li&gt;</code></li></ul>'
    output = new_output("display_data", {"text/html": page, "text/plain": code})
    (cell,) = shared(new_code_cell(code, outputs=[output]))
    assert (cell.source, cell.outputs[0].data) == (code, {"text/html": page, "text/plain": code})


def test_markup_is_scrubbed_as_it_reads(ada):
    markup = f'<img alt="&#x27;{HOME}/A &amp; B/x&#x27;"><!-- {HOME} --><b>https://a:&lt;b@c.org</b>'
    assert scrub_markup(markup) == '<img alt="&#x27;…/x&#x27;"><!-- ~ --><b>https://…@c.org</b>'


def test_every_kind_of_output_is_scrubbed(ada):
    photo = "/9j/4AAQ/SkZJ"
    data = {"image/svg+xml": f"<svg><text>{HOME}</text></svg>", "application/json": {"a": [HOME]}, "image/jpeg": photo}
    outputs = [
        new_output("stream", text=HOME[:16]),
        new_output("stream", name="stderr", text="a warning"),
        new_output("stream", text=HOME[16:]),
        new_output("display_data", data, metadata={"image/jpeg": {"alt": HOME}}),
    ]
    printed, displayed = shared(new_code_cell("", outputs=outputs))[0].outputs
    assert printed.text == displayed.metadata["image/jpeg"]["alt"] == "~"
    assert list(displayed.data.values()) == ["<svg><text>~</text></svg>", {"a": ["~"]}, photo]


def test_text_in_plots_is_scrubbed_before_it_is_wrapped_or_cut(ada, made_up):
    path = f"{HOME}/client/x.csv"
    axes = Figure().subplots()
    axes.barh([path], [1], label=path)
    axes.set(title=path, xlabel=path)
    axes.legend()
    tables = made_up({2: {"base": [1.0, 1.0], path: "error"}}).tables
    tables["outcomes"]["message"] = f"{'x' * 50} {path}"  # as an older version stored it
    for shown in (figures.captioned(axes, path), Results(tables).plot(title=path)):
        stored = str(shown._repr_mimebundle_())
        assert "…/x.csv" in stored
        assert not re.search("people|Lovelace|client", stored)


def test_private_parameters_are_hidden_in_every_cell_that_sets_them():
    sources = {
        "parameters": 'é = 1\ntable: str = "payroll.csv"  # private: a file\nlabel = "# private"\nn = 1\n# private',
        "injected-parameters": '# Parameters\ntarget = "salary"\nn = 2\nrun_dir = "/tmp/a/results"\n',
        "more-parameters": 'target = ""  # private\nskip = [\n    "bonus",\n]  # private',
    }
    cells = shared(*(new_code_cell(source, metadata={"tags": [tag]}) for tag, source in sources.items()))
    assert [cell.source for cell in cells] == [
        sources["parameters"].replace("payroll.csv", "(private)"),
        '# Parameters\ntarget = "(private)"\nn = 2',
        'target = ""  # private\nskip = "(private)"  # private',
    ]


@pytest.mark.slow
def test_nothing_private_reaches_a_run_or_its_pages(notebook, tmp_path, monkeypatch):
    home = tmp_path / "Ada Lovelace"
    home.mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("LOGNAME", "li")
    measuring = """
import pathlib, opstudy
def fails(x):
    raise OSError(f"{pathlib.Path.home()}/a/x.csv: https://li:{'hunter'[::-1]}@example.org")
study = opstudy.Study("mine", run_dir, preset, device)
study.compare("e", {"fails": fails}, setup=lambda: 1.0, cases=[{}])
study.save()
study.say(pathlib.Path.home())"""
    drawing = """
import matplotlib.pyplot as plt
for title in (pathlib.Path.home(), "~"):
    plt.figure(figsize=(2, 1)).suptitle(title)
    plt.gca().set_axis_off()
    plt.show()"""
    study = notebook("mine", measuring, drawing, parameters='table = "payroll.csv"  # private')
    assert cli.main(["report", study, "--run", "r", "--preset", "smoke"]) == 0

    stored = nbformat.read("data/results/r/mine/notebook.ipynb", 4)
    with_home, with_tilde = (base64.b64decode(output.data["image/png"]) for output in stored.cells[-1].outputs)
    assert with_home == with_tilde
    page = Path("reports/r/mine.html").read_text()
    assert "<li>~</li>" in page
    assert "…/x.csv: https://…@example.org" in page
    assert not re.search("Lovelace|retnuh|payroll", f"{stored}{page}")
