"""What the layout and drawdown studies make of a user's file, and what they keep to themselves."""

import base64
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import opstudy
from opstudy import cli, ops, tables
from opstudy.calling.effects import Result
from opstudy.checking import answers
from opstudy.errors import UsageError
from opstudy.tables import _read


def features(path, target="", budget=2**30, **options):
    return tables.features(str(path), target, tables.Options(**options), budget)


def loaded(mine, name):
    return np.load(mine.folder / f"{name}.npy")


def prices(path, column="", date_column="", newest_first=None, **options):
    mine = tables.prices(str(path), column, date_column, newest_first, tables.Options(**options), 2**30)
    return np.load(Path(mine.folder) / "prices.npy").tolist(), " ".join(mine.findings + mine.private)


def test_features_are_standardised_and_every_loss_is_counted(write):
    text = """a,day,city,void,b,flag,Has Paid
        1,1/2/2024,x,,5,true,yes
        ,1/3/2024,y,,5,true,No
        3,,z,,inf,false,YES
        9,,z,,5,true,"""
    mine = features(write(text), "has_paid")
    table, labels = loaded(mine, "table"), loaded(mine, "labels")
    assert table == pytest.approx(np.array([[-1, 0, 0.5**0.5], [0, 0, 0.5**0.5], [1, 0, -(2**0.5)]]))
    assert (table.flags.f_contiguous, labels.tolist()) == (True, [1, 0, 1])
    said = " ".join(mine.findings)
    for count in ["3 rows of 3 columns", "3 columns dropped", "1 gap and 1 infinite value", "1 row without a target"]:
        assert count in said
    assert mine.private[1:] == ["The target is 'Has Paid'.", "Dropped: 'day', 'city', 'void'."]


def test_the_real_order_is_the_files_own_and_the_numbers_are_the_same(write):
    array = np.random.default_rng(0).normal(size=(6, 4)) * 1e200
    frame = pd.DataFrame(array, columns=list("abcd"))
    forms = [("C", array), ("Fortran", np.asfortranarray(array)), ("Fortran", frame), ("Fortran", frame.to_csv())]
    found = []
    for number, (order, content) in enumerate(forms):
        mine = features(write(content, str(number)), "-1")
        assert f"is in {order} order" in mine.findings[-1]
        found.append(loaded(mine, "table").tolist())
    assert all(each == found[0] for each in found)
    assert np.std(found[0], axis=0) == pytest.approx([1, 1, 1])


@pytest.mark.parametrize(
    ("values", "labels", "rule"),
    [
        ("2 1 2 1", [1, 0, 1, 0], "two classes"),
        ("0.5 9 3 7", [0, 1, 0, 1], "4 distinct values, so it is split at its median"),
        ("1 2 3 3 3", [0, 0, 1, 1, 1], "median"),
        ("cat dog Dog owl", [0, 1, 1, 0], "3 distinct values, so it is split into its commonest class"),
    ],
)
def test_any_target_that_varies_becomes_two_classes(write, values, labels, rule):
    mine = features(write("x,y\n" + "".join(f"1,{value}\n" for value in values.split())), "y")
    assert loaded(mine, "labels").tolist() == labels
    assert rule in " ".join(mine.findings)


def test_an_exact_name_wins_and_a_position_settles_twins(write):
    path = write("Y,y,z,z\n1,0,1,0\n0,1,0,1\n")
    for target, labels in {"y": [0, 1], "Y": [1, 0], "3": [0, 1]}.items():
        assert loaded(features(path, target), "labels").tolist() == labels
    with pytest.raises(UsageError, match="2 columns match target='z'; give a position instead: 2 for 'z' or 3 for 'z'"):
        features(path, "z")


def test_a_file_is_read_once_until_it_changes(write, monkeypatch):
    reads, read = [], _read.read
    monkeypatch.setattr(_read, "read", lambda *arguments: reads.append(1) or read(*arguments))
    path = write("a,b\n1,2\n")
    assert (features(path), len(reads)) == (features(path), 1)
    assert (features(write("a,b\n1,2\n3,4\n")).rows, len(reads)) == (2, 2)


def test_the_copy_of_a_table_goes_with_a_killed_process(write, wait_until):
    path = str(write("a,b\n1,2\n"))
    code = f"import opstudy.tables as t; print(t.features({path!r}, '', t.Options(), 1e9).folder); input()"
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OPSTUDY")}
    command = [sys.executable, "-uc", code]
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:
        folder = Path(child.stdout.readline().strip())
        assert (folder / "table.npy").exists()
        child.send_signal(signal.SIGKILL)
    wait_until(lambda: not folder.parent.exists())


@pytest.mark.parametrize(
    ("text", "options", "finding"),
    [
        ("Date,Close\n2024-01-01,4\n2024-01-02,2\n2024-01-03,3\n", {}, "-50.0000%, from 2024-01-01 to 2024-01-02"),
        ("when,p\n1/13/2024,3\n1/12/2024,2\n1/11/2024,4\n", {}, "were newest first"),
        ("when,p\n2 Jan 2024,2\n3 Jan 2024,3\n1 Jan 2024,4\n", {}, "were out of order"),
        ("date,p\n45295,3\n45294,2\n45293,4\n", {}, "were newest first"),
        ("n,p\n3,3\n2,2\n1,4\n", {"date_column": "N"}, "were newest first"),
        ("p\n4\n2\n3\n", {}, "No column holds dates"),
        ("p\n3\n2\n4\n", {"newest_first": True}, "taken as newest first"),
        ("date,p\n1/2/2024,4\n1/2/2024,2\n,3\n", {"newest_first": False}, "taken as oldest first"),
        ("v,ADJ Close\n1,4\nhalted,2\n3,3\n", {"column": "adj_close", "newest_first": False}, "1 other column dropped"),
        ("FY,ticker,open,p\n2019,A,3.5,4\n2020,A,1.5,2\n2021,A,2.5,3\n", {"column": "p"}, "taken as oldest first"),
        ("As of,p\n20240201,3\n20240131,2\n20240130,4\n", {"date_column": "As of"}, "were newest first"),
    ],
)
def test_prices_come_oldest_first(write, text, options, finding):
    values, said = prices(write(text), **options)
    assert values == [4, 2, 3]
    assert finding in said


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("p\n1\n0\n", {}, r"line 3, column 'p': '0' is not a positive.*missing=\['0'\]"),
        ("p\n0.01\n-0.02\n", {}, "not returns"),
        ("p\n1\ninf\n", {}, "'inf' is not a positive, finite"),
        ("p,q\n1,2\n", {}, "set column to the one that holds the prices: 'p', 'q'"),
        ("p,q\n1,x\n", {"column": "q"}, "'x' is not a price"),
        ("p,q\n1,\n", {"column": "q"}, "'q' is empty"),
        ("p\n1\n2\nx\n", {}, "line 4, column 'p': 'x' is not a number"),
        ("d,p\n2024-01-01,1\n2024-01-01,2\n", {}, "line 3, column 'd': '2024-01-01' repeats an earlier date"),
        ("d,p\n2024-01-01,1\n,2\n", {}, "line 3, column 'd': '' is a gap"),
        ("d,p\n1/2/2024,1\n1/3/2024,2\n", {}, "date_order='dmy' or date_order='mdy'"),
        ("Date,p\n2 mars 24h,1\n1 mars 24h,2\n", {}, "not a date that opstudy knows.*newest_first"),
        ("date,p\n30012024,1\n31012024,2\n1022024,3\n", {}, "'date' neither rise nor fall"),
        ("d,e,p\n2024-01-01,2024-01-03,1\n", {}, "set date_column to the one that orders the rows: 'd', 'e'"),
    ],
)
def test_a_series_that_would_mislead_is_refused(write, text, options, message):
    with pytest.raises(UsageError, match=message):
        prices(write(text), **options)


@pytest.mark.parametrize(
    "times",
    [
        "Q1 2021|Q4 2020|Q3 2020",
        "2021Q1|2020Q4|2020Q3",
        "März|Februar|Januar",
        "16:00|12:00|09:30",
        "2021|2020|2019",
        "2021|2020|2020",
        "TTM|2020|2019",
        "2021.0|2020.75|2020.5",
        "20240201|20240131|20240130",
        "1022024|31012024|30012024",
    ],
)
def test_times_that_are_not_read_as_dates_need_the_order_stated(write, times):
    path = write("As of,p\n{},3\n{},2\n{},4\n".format(*times.split("|")))
    with pytest.raises(UsageError, match=r"'As of' may hold times in another form; set newest_first=true if"):
        prices(path, "p")
    assert prices(path, "p", newest_first=True)[0] == [4, 2, 3]


def test_times_in_an_unnamed_index_need_the_order_stated_too(write):
    quarters = pd.period_range("2020Q3", periods=3, freq="Q")
    frame = pd.DataFrame({"p": [4, 2, 3]}, quarters.astype(str))
    with pytest.raises(UsageError, match="the order of the rows is unknown"):
        prices(write(frame[::-1]))
    assert prices(write(frame.set_axis([0, 2, 7]), "filtered"))[0] == [4, 2, 3]


def test_a_price_that_marks_a_gap_stays_one(write):
    values, said = prices(write("p\n4\n0.00\n3\n"), missing=["0"])
    assert np.isnan(values).tolist() == [False, True, False]
    assert "1 gap, and none filled" in said
    assert "-25.0000%, from row 0 to row 2" in said


def test_a_series_that_hardly_falls_passes(functions_of):
    series = 100 + 1e-3 * torch.randn(500, generator=torch.Generator().manual_seed(0))
    series[7] = torch.nan
    cummax = functions_of("cummax", drawdown=ops.drawdown)

    def reference(change):
        return Result(cummax.reference_as_rounded(change(series)))

    answer = answers.from_reference(reference, [series], ops.drawdown.check)
    assert answer.findings(Result(cummax.drawdown_by_cummax(series))).problem == ""
    assert answer.findings(Result(cummax.drawdown_ignoring_gaps(series))).problem


@pytest.mark.parametrize(
    ("study", "params", "message"),
    [
        ("layout", "table=absent.csv", "absent.csv: there is no such file"),
        ("layout", "target=y", "needs table=FILE"),
        ("layout", "table=mine target=z", "mine: no column matches target='z'; choose from: 'x', 'y', 'w'"),
        ("layout", "table=mine target=y", "the target 'y' has 1 distinct value"),
        ("layout", "table=mine target=x text_columns=[y]", "no column but the target holds numbers"),
        ("layout", "table=holes.npy", "at least 8.94 GiB, over the memory budget of"),
        ("cummax", "series=mine column=x", "'-1' is not a positive"),
        ("cummax", "column=x", "series=FILE"),
    ],
)
def test_the_command_refuses_before_it_stores_anything(write, tmp_path, monkeypatch, capsys, study, params, message):
    monkeypatch.chdir(tmp_path)
    write("x,y,w\n-1,1,a\n2,1,b\n")
    np.lib.format.open_memmap("holes.npy", "w+", float, (6_000_000, 50))
    assert cli.main(["report", study, "--params", params]) == 2
    assert message in capsys.readouterr().err
    assert not Path("data").exists()


def all_text(folder):
    texts = [pd.read_parquet(path).to_csv() for path in folder.glob("data/**/*.parquet")]
    texts += [path.read_text() for kind in ("html", "ipynb", "failed") for path in folder.glob(f"*/**/*.{kind}")]
    images = [image for text in texts for image in re.findall(r"svg\+xml;base64,([\w+/=]+)", text)]
    return "\n".join(texts + [base64.b64decode(image).decode() for image in images])


@pytest.mark.extras
@pytest.mark.parametrize("reveal", [False, True])
def test_both_studies_run_on_a_file_and_show_only_what_was_asked_for(write, tmp_path, reveal):
    rows = [
        [f"{day}.03.1987", "zebranone" if day == 20 else f"7.654,{321 + day}", day * 86531, "Zebraville", day % 2]
        for day in range(28, 0, -1)
    ]
    rows[0][1] = "3.827,1745"
    names = ["Zebra Day", "Zebra Price", "Zebra Count", "Zebra Town", "Zebra Label"]
    write({"Zebra Sheet": [["Zebra Title"], [], names, *rows], "Other": [["a"], [1]]}, "zebra file.xlsx")
    params = (
        "table='zebra file.xlsx' target=zebra_label series='zebra file.xlsx' column='ZEBRA PRICE' sheet='zebra sheet' "
        f"date_column=zebraday missing=[zebranone] text_columns=[zebratown] reveal={reveal}"
    )
    command = [sys.executable, "-m", "opstudy", "report", "layout", "cummax", "--preset=smoke", "--run=r", "--params"]
    done = subprocess.run([*command, params], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "reports/r/index.html\n"), done.stderr
    assert done.stderr.count("Dropped: 'Zebra Day', 'Zebra Town'.") == 1

    yours = opstudy.load(tmp_path / "data/results/r").summary.query("experiment.str.contains('your')")
    assert yours.groupby("experiment").size().tolist() == [4, 4, 10]
    assert yours.query("status != 'ok'")[["variant", "message"]].to_numpy().tolist() == [
        ["torch.cummax, gaps ignored", "it does not pass the check; the details are private"]
    ]
    index = (tmp_path / "reports/r/index.html").read_text()
    for finding in ["28 rows of 2 columns", "2 columns dropped", "1 gap filled", "is in Fortran order", "newest first"]:
        assert finding in index
    text = all_text(tmp_path)
    for private in ["zebra file.xlsx", "Zebra Price", "Zebra Label", "Zebra Town", "1987-03-28", "-50.0000%"]:
        assert (private in text) == reveal
    assert ("zebra" in text.lower()) == reveal
    for never in ["Zebraville", "zebranone", "3827.17", str(tmp_path)]:
        assert never not in text
