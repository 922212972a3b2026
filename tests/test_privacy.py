"""What must not reach a stored run or a page, and what must reach it unchanged."""

import base64
import getpass
import html
import json
import random
import re
import socket
import subprocess
import sys
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

import opstudy
from opstudy import UsageError, cli
from opstudy.results import Results
from opstudy.run import notebooks
from opstudy.run.sharing import make_shareable
from opstudy.show import figures, wording
from opstudy.spec import as_label
from opstudy.system.privacy import label, scrub, scrub_markup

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
        ("cannot open /Volumes/Team Drive/Client/x.npy today", "cannot open …/x.npy today"),
        ("/mnt/Ada's files (old)/client=acme/x.npy and a/b.npy", "…/x.npy and a/b.npy"),
        ("wrote /tmp/out at 3 GB/s", "wrote …/out at 3 GB/s"),
        ('glob("/srv/Client/*.npy"), f"/srv/Client/{name}", /srv/Client/', 'glob("…/*.npy"), f"…/{name}", …/'),
        ("/tmp/torchinductor_ada /scratch/ada", "…/torchinductor_USER …/USER"),
        ("postgres://bob:p@ss/w0rd@db:5432/x", "postgres://…@db:5432/x"),
        ("https://t0ken@example.org/a/b", "https://…@example.org/a/b"),
        ("https://example.org/a?n=1&api_key=abc&m=2", "https://example.org/a?n=1&api_key=…&m=2"),
        ("Bearer hunter2hunter2", "Bearer $SERVICE_TOKEN"),
        ("0  Bearer hunter2hunt...  1", "0  Bearer $SERVICE_TOKEN  1"),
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
        assert not re.findall(".{0,60}(?:people|Lovelace|client).{0,60}", stored)


def test_private_parameters_are_hidden_in_every_cell_that_sets_them():
    sources = {
        "parameters": 'é = 1\ntable: str = "payroll.csv"  # private: a file\nlabel = "# private"\nn = 1',
        "injected-parameters": '# Parameters\ntarget = "salary"\nn = 2\nrun_dir = "/tmp/a/results"\n',
        "more-parameters": 'target = ""  # private\nskip = [\n    "bonus",\n]  # private',
    }
    cells = shared(*(new_code_cell(source, metadata={"tags": [tag]}) for tag, source in sources.items()))
    assert [cell.source for cell in cells] == [
        sources["parameters"].replace("payroll.csv", "(private)"),
        '# Parameters\ntarget = "(private)"\nn = 2',
        'target = ""  # private\nskip = "(private)"  # private',
    ]


@pytest.mark.parametrize(
    "source",
    [
        "wage = 642871  # Private",
        "wage = 642871#private",
        "wage: int = 642_871  ## PRIVATE: do not share",
        "wage = 642871  # noqa: E501  # private",
        "wage = 642871  # the wage (private)",
        "wage = 642871  # private data",
        "import os\nwage = 642871  # private\nprint(wage)",
        "%matplotlib inline\nwage = 642871  # private\nfiles = !ls",
        "wages = [  # private\n    642871,\n]",
        "wages = {\n    'ada': 642871,  # private\n}",
        "def pay():\n    wage = 642871  # private\n    return wage",
        "settings['wage'] = 642871  # private",
        "wage, hours = 642871, 40  # private",
        "wage = 642871; hours = 40  # private",
    ],
)
def test_any_ordinary_spelling_of_the_mark_hides_the_value(notebook, source):
    notebooks.find(notebook("mine", source))
    cells = shared(new_code_cell(source), new_code_cell("wage = 0", outputs=[new_output("stream", text="642,871")]))
    assert "642" not in cells[0].source and cells[1].outputs[0].text == "(private)"


@pytest.mark.parametrize(
    "source",
    [
        "wage = int('642871')  # private",
        "wage = read()  # Private",
        "wage = 12 * 642871  # private data",
        "pay(642871)  #private",
        "# private\nwage = 642871",
        "def pay(wage=642871):  # private\n    pass",
        "%env WAGE=642871  # private",
        "%%bash\necho 642871 $x  # private",
    ],
)
def test_a_mark_that_cannot_take_effect_is_refused(notebook, source):
    with pytest.raises(UsageError, match="cannot make anything private"):
        notebooks.find(notebook("mine", source))


@pytest.mark.parametrize(
    "source",
    ["# private helpers\nn = 4096", "n = 4096  # not private", "f = torch._C.f  # private API", "s = '# private'"],
)
def test_prose_is_no_mark(notebook, source):
    notebooks.find(notebook("mine", source))
    assert shared(new_code_cell(source))[0].source == source


def test_no_folder_login_or_token_stays_in_code_or_in_a_label(ada):
    draw = random.Random(0)
    places = ['np.load("{}")', "open(f'{}')", "# see {} for more", "!head {}", 'run("--data={}")', "%run {}"]
    for _ in range(300):
        words = ["".join(draw.choices("BbDdFfGg", k=6)) for _ in range(9)]
        folders = [draw.choice([" ", " - ", "'s ", " & ", "_"]).join(words[i : i + draw.randint(1, 3)]) for i in (0, 3)]
        path = draw.choice(["/Volumes", "~", HOME]) + f"/{folders[0]}/{folders[1]}/x.npy"
        url = f"postgresql://ada:{words[6]}@db.example.org/prod?sslkey={words[7]}"
        for value in (path, url, "hunter2hunter2"):
            code = draw.choice(places).format(value)
            stored = [label(value), *(cell.source for cell in shared(new_code_cell(code), new_markdown_cell(code)))]
            assert not [text for text in stored for word in (*words, "hunter2", "Lovelace") if word in text], code
            assert label(stored[0]) == stored[0]


def test_a_label_follows_from_its_value_alone(ada):
    values = ["/d/a/x.npy", "/d/b/x.npy", "…/x.npy", "\x1b", r"\x1b", ("1", "a"), (1, "a"), ("1, a",), np.dtype(">f4")]
    labels = [label(as_label(value)) for value in [*values, np.float32]]
    assert len(set(labels)) == len(labels)
    assert re.fullmatch("…/x.npy #[a-z]{8}", labels[1])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("TOKENIZER", "distilgpt2"),
        ("TOKENIZER_NAME", "bert-base-uncased"),
        ("SORT_KEY", "timestamp"),
        ("NO_PROXY", "localhost"),
    ],
)
def test_a_harmless_variable_renames_nothing(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert label(value) == value == scrub(value)


@pytest.mark.parametrize("name", ["HF_TOKEN", "HF_TOKEN_WRITE", "PGPASSWORD", "OPENAI_KEY", "APIKEY", "https_proxy"])
def test_a_secret_variable_is_known_by_its_name(monkeypatch, name):
    monkeypatch.setenv(name, "a1b2c3d4e5")
    assert scrub("a1b2c3d4e5") == f"${name}"


@pytest.mark.slow
def test_where_finds_the_same_case_in_a_new_process_and_in_another_order(tmp_path):
    paths = ["/d/a/x.npy", "/d/b/x.npy"]
    for folder, order in {"one": paths, "two": paths[::-1]}.items():
        variants = {"mine": lambda path: 1 / ("/a/" in path)}
        results = opstudy.check(variants, setup=lambda path: path, cases=opstudy.grid(path=order), vary=False)
        results.save(tmp_path / folder)
    one, two = (opstudy.load(tmp_path / folder).summary.set_index("case").status for folder in ("one", "two"))
    assert one.to_dict() == two.to_dict() and one.nunique() == 2
    program = "import opstudy; print(*opstudy.load('one').select(where={'path': '/d/b/x.npy'}).status)"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True) == "error\n"


def test_the_labels_that_a_reader_sees_differ():
    draw = random.Random(0)
    for _ in range(200):
        choices = {"n": [99, 99.0, "n 99"], "input": ["bfloat16", "float32"], "output": ["bfloat16", "float32"]}
        drawn = [{key: draw.choice(choices[key]) for key in draw.sample(list(choices), 2)} for _ in range(4)]
        cases = {json.dumps(case, sort_keys=True) for case in drawn}
        for brief in (True, False):
            assert len(set(wording.case_labels(cases, brief=brief).values())) == len(cases)
    swapped = [{"n": 99, "a": "bfloat16", "b": "float32"}, {"n": 99, "a": "float32", "b": "bfloat16"}]
    swapped += [case | {"n": 5} for case in swapped]
    assert len(set(wording.case_labels(map(json.dumps, swapped)).values())) == 4


# Each marked value is a private parameter, a secret, a home path or a login, and takes every route that there is.
PLANTING = """
import functools, os, pathlib, numpy as np, pandas as pd, matplotlib.pyplot as plt, opstudy
from opstudy import Variant
home, token = str(pathlib.Path.home()), os.environ["SERVICE_TOKEN"]
marked = [margin, count, table, *columns, token, f"{home}/a/x.csv", shared_file, pathlib.Path("url.txt").read_text()]
text, half = " ".join(map(str, marked)) + " \\x1b[31m", margin / 2
def scaled(x, by):
    return x * by
def with_margin(x):
    return x * margin
def with_half(x):
    return x * half
def raises(x):
    raise OSError(text)
def refuses(x):
    raise NotImplementedError(text)
study = opstudy.Study("mine", run_dir, preset, device, threads=1, seed=count)
variants = {
    "base": Variant(with_margin, advice=text, env={"OMP_X": text}, probe=lambda *_: {"m": margin, text: text}),
    "half": with_half,
    "partial": functools.partial(scaled, by=margin),
    "pasted": Variant(with_margin, paste=text),
    text: raises,
    "refuses": refuses,
}
results = study.compare(
    f"about {text}",
    variants,
    setup=lambda v: np.ones(3, np.float32) + 0 * len(pathlib.Path(table).read_text()),
    cases=opstudy.grid(v=[*marked, (margin, 1)]),
    edge_cases={text: (np.float32([margin]),), "ones": (np.ones(2),)},
    metrics={"largest": lambda _, expected: expected.max(), text: lambda *_: {}[text]},
)
print(text, np.float32(margin), f"{margin:.2%} {count:,}", results)
display(results, results.checks, results.plot(title=text), pd.DataFrame({text: marked}), {"text": text})
display(study.table(pd.DataFrame({"v": marked}), text), study.conclude(text), study.claim(text, text, text, holds=True))
axes = plt.figure().subplots()
axes.barh(list(map(str, marked)), range(len(marked)))
display(study.caption(axes, text))
plt.close()
"""
DRAWING = """
for title in (home, "~"):
    plt.figure(figsize=(2, 1)).suptitle(title)
    plt.gca().set_axis_off()
    plt.show()"""


def readable(path):
    """All that a reader could get out of a file."""
    if path.suffix == ".parquet":
        return pd.read_parquet(path).drop(columns=["seconds"], errors="ignore").to_csv()
    text = path.read_text()
    for drawing in re.findall(r"svg\+xml;base64,([\w+/=]+)", text):
        text += base64.b64decode(drawing).decode()
    return html.unescape(re.sub(r";base64,[\w+/=]+", "", text))


@pytest.mark.slow
def test_no_marked_value_reaches_any_file_that_a_run_writes(notebook, tmp_path, monkeypatch):
    draw = random.Random(0)
    table, first, second, token, user, password = ("".join(draw.choices("bcdfghjklm", k=12)) for _ in range(6))
    margin, count = round(draw.uniform(0.5, 1), 6), draw.randrange(10**8, 10**9)
    home = tmp_path / f"Ada {user}"
    home.mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("SERVICE_TOKEN", token)
    Path("url.txt").write_text(f"https://li:{password}@example.org")
    Path(f"{table}.csv").write_text("1")
    parameters = (
        f"margin = 0.5  # private\ncount = {count}  # private\ntable = ''  # private\ncolumns = ['']  # private"
    )
    client, late_token, wage = (
        "".join(draw.choices("bcdfghjklm", k=12)),
        "t" + token[::-1],
        draw.randrange(10**6, 10**7),
    )
    in_code = (
        f"import os\nshared_file = '/Volumes/Team Drive/{client}/x.npy'  # at {home}/a\n"
        f"url, token = 'postgresql://li:{password}@example.org/prod', '{token}'\n"
        f"os.environ['LATE_TOKEN'] = '{late_token}'\n"
        f"wage = {wage}  # Private\n"
        "print(wage, os.environ['LATE_TOKEN'], shared_file)\n"
    )
    study = notebook("mine", in_code, PLANTING, DRAWING, "study.save()", parameters=parameters)
    fails = notebook("fails", "raise OSError(margin)", parameters=parameters)
    fails_in_code = notebook("fails_in_code", in_code + "raise OSError")
    settings = f"margin={margin} table={table}.csv columns=[{first},{second}]"
    assert (
        cli.main(["report", study, fails, fails_in_code, "--run", "r", "--preset", "smoke", "--params", settings]) == 1
    )
    assert cli.main(["diff", "r", "r"]) == 0

    numbers = [str(margin)[:-1], f">{margin:.3}<", str(margin / 2)[:8], f"{margin:.2%}", str(count), f"{count:,}"]
    marks = [table, first, second, token, user, password, client, late_token, str(wage), *numbers, "\x1b", r"\u001b"]
    written = [path for folder in ("data", "reports") for path in Path(folder).rglob("*") if path.is_file()]
    assert {".parquet", ".ipynb", ".html", ".failed"} <= {path.suffix for path in written}
    for path, text in zip(written, map(readable, written), strict=True):
        assert not [text[text.find(mark) - 80 :][:160] for mark in marks if mark in text], path

    results = opstudy.load("r")
    assert results.summary.groupby("variant").case_v.nunique().eq(10).all()  # cases stay distinct
    assert "\x1b" not in str(results) and r"\x1b[31m" in Path("reports/r/mine.html").read_text()
    stored = nbformat.read("data/results/r/mine/notebook.ipynb", 4)
    with_home, with_tilde = (output.data["image/png"] for output in stored.cells[-2].outputs)
    assert with_home == with_tilde
