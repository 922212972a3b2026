"""A file as people save it gives the clean file's numbers, or a message whose remedy does."""

import bz2
import datetime
import gzip
import inspect
import lzma
import os
import pickle
import random
import re
import tracemalloc
import zipfile
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter

from opstudy.errors import UsageError
from opstudy.tables import Options, _grid, features, prices, read_table
from opstudy.tables._options import Budget

CLEAN = """date,Größe,count,city
2024-01-02,1234.5,1000,Zürich
2024-01-15,-0.125,2,São Paulo
2024-02-01,,-30,Paris
2024-03-31,1234567.75,4000000,Paris
"""
GERMAN = """date;Größe;count;city
02.01.2024;1.234,5;1.000;Zürich
15.01.2024;-0,125;2;São Paulo
01.02.2024;#NV;-30;Paris
31.03.2024;1.234.567,75;4.000.000;Paris
"""
AMERICAN = """date,Größe,count,city
1/2/2024,"$1,234.50","1,000",Zürich
1/15/2024,($0.125),2,São Paulo
2/1/2024,N/A,30-,Paris
3/31/2024,"$1,234,567.75","4,000,000",Paris
"""
FRENCH = """date\tGröße\tcount\tcity
2 Jan 2024\t1\u202f234,5 €\t1 000\tZürich
January 15th, 2024\t−0,125 €\t+2\tSão Paulo
2024/02/01\t-\t-30\tParis
31-Mar-24\t1\u00a0234\u00a0567,75 €\t4'000'000\tParis
"""
ROWS = [
    ["date", "Größe", "count", "city"],
    [datetime.date(2024, 1, 2), 1234.5, 1000, "Zürich"],
    [datetime.datetime(2024, 1, 15), -0.125, 2, "São Paulo"],
    ["2024-02-01", "#DIV/0!", "-30", "Paris"],
    [datetime.date(2024, 3, 31), "1.234.567,75", 4000000, "Paris"],
]
SAVED = {
    "clean": CLEAN,
    "German": GERMAN.encode("cp1252"),
    "American": AMERICAN,
    "French": FRENCH,
    **{name: CLEAN.encode(name) for name in ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]},
    **{module.__name__: module.compress(GERMAN.encode("utf-16")) for module in (gzip, bz2, lzma)},
    **{f"bzip2 level {level}": bz2.compress(CLEAN.encode(), level) for level in range(1, 9)},
    "NULs": CLEAN + "\0" * 10,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "bars": CLEAN.replace(",", "|"),
    "spaces": CLEAN.replace(",", " , "),
    "title": "Sales, by city\n\n" + GERMAN,
    "title as wide as the table": "Sales,by city,first quarter,final\n\n" + CLEAN,
    "padded details": "Report,,,\nExported,2024-04-01,,\nRows,4,,\n,,,\n" + CLEAN,
    "details with numbers": "Rows,4,Pages,1\nFrom,2024-01-02,To,2024-03-31\nLeast,1,Most,2\n\n" + CLEAN,
    "sep line": "sep=;\n" + GERMAN,
    "empty rows": "\n" + CLEAN.replace("\n", "\n  \n,,,\n"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators on rows only": CLEAN.replace("\n", ",\n").replace("city,", "city"),
    "rule": CLEAN.replace("city\n", "city\n---,---,---,---\n"),
    "row numbers": "".join(f"{at - 1 if at else ''},{line}\n" for at, line in enumerate(CLEAN.splitlines())),
    "xlsx": {"data": ROWS},
    "xlsx with a title and notes": {"notes": [["Read me"]], "data": [["Sales"], [], *([None, *row] for row in ROWS)]},
}


def same(found, expected):
    pd.testing.assert_frame_equal(found, expected, check_dtype=False, check_exact=True, check_column_type=False)
    assert [kind.kind for kind in found.dtypes] == [kind.kind for kind in expected.dtypes]


@pytest.mark.parametrize("form", SAVED)
def test_a_messy_file_gives_the_clean_table(write, clean, form):
    same(read_table(write(SAVED[form])), clean)


def test_parquet_gives_the_clean_table_with_dates_from_its_index_or_from_text(write, clean):
    same(read_table(write(clean.set_index("date")))[list(clean)], clean)
    same(read_table(write(clean.assign(date=clean.date.dt.strftime("%d/%m/%Y")).set_axis([9, 3, 5, 1]))), clean)


def test_parquet_types_become_numbers(tmp_path):
    columns = {
        "money": [Decimal("0.10"), None, Decimal("1234.56")],
        "id": [2**60 + 1, None, 3],
        "flag": [True, None, False],
        "kind": pa.array([7, 8, 7]).dictionary_encode(),
        "list": [[1], [], [2, 3]],
    }
    pq.write_table(pa.table(columns), tmp_path / "t", row_group_size=2)
    table = read_table(tmp_path / "t")
    assert [kind.kind for kind in table.dtypes] == list("fibiO")
    assert (table.money[2], table.id[0], table.flag.sum(), table.kind.sum()) == (1234.56, 2**60 + 1, 1, 22)


@pytest.mark.parametrize("order", "CF")
def test_npy_keeps_its_order(write, order):
    array = np.arange(6, dtype=">f4").reshape(3, 2).copy(order)
    table = read_table(write(array))
    assert (list(table), table.to_numpy().tolist()) == (["0", "1"], array.tolist())
    assert table.to_numpy().flags[f"{order}_CONTIGUOUS"]


def test_npy_may_be_one_column_or_have_fields(write):
    assert read_table(write(np.array([1, -999])), missing=[-999])["0"].isna().tolist() == [False, True]
    assert read_table(write(np.array([(1, 2.5)], [("a", int), ("b", float)]))).to_dict("list") == {"a": [1], "b": [2.5]}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a,b\n1.234,1\n", {"a": [1.234], "b": [1]}),
        ("a;b\n1.234;0,5\n", {"a": [1234], "b": [0.5]}),
        ("a;b\n1,234;0.5\n", {"a": [1234], "b": [0.5]}),
        ("a\n1,5\n2\n", {"a": [1.5, 2]}),
        ("Prices\n\na\n1 234,5\n", {"a": [1234.5]}),
        ('a\n1\n""\n2\n', {"a": [1, None, 2]}),
        ('Prices\n""\na\n1\n', {"a": [1]}),
        ("a, EUR;b, kg\n1,5;2,5\n", {"a, EUR": [1.5], "b, kg": [2.5]}),
        ("a,b\n1,x|y\n2,y|z\n", {"a": [1, 2], "b": ["x|y", "y|z"]}),
        ("a  b\n 1.5   2\n-3.5  40\n", {"a": [1.5, -3.5], "b": [2, 40]}),
        ('a,b\n1,"x\n2,y"\n3,"""z"""\n', {"a": [1, 3], "b": ["x\n2,y", '"z"']}),
        ('a,b\n12.5%,"1,23,456"\n', {"a": [0.125], "b": [123456]}),
        ("a,b\n5 %,1\n0,2\n(9%),3\n-,4\n", {"a": [0.05, 0, -0.09, None], "b": [1, 2, 3, 4]}),
        ("a,b\n9007199254740993,1\n,2\n", {"a": [9007199254740993, None], "b": [1, 2]}),
        ("a,b\n18446744073709551615,18446744073709551617\n", {"a": [2**64 - 1], "b": ["18446744073709551617"]}),
        ("a,b\nTRUE,none\nfalse,n/a\n,some\n", {"a": [True, False, None], "b": ["none", None, "some"]}),
        ("a,b\n$1,1\n€2,2\n", {"a": ["$1", "€2"], "b": [1, 2]}),
        ("a,b\n1.2.3,0x10\n1.2.4,0x11\n", {"a": ["1.2.3", "1.2.4"], "b": ["0x10", "0x11"]}),
        ("a,b\n1,2\n2,4\n3,6\n", {"a": [1, 2, 3], "b": [2, 4, 6]}),
        ("a,,c\nx,y,1\n", {"a": ["x"], "1": ["y"], "c": [1]}),
        ("a,b\nx,2000\ny,7\n", {"a": ["x", "y"], "b": [2000, 7]}),
        ("a,b\n1990,2000\n1995,2005\n", {"a": [1990, 1995], "b": [2000, 2005]}),
        ("Least,0,0,\na,b,c,d\nx,1,2,3\n", {"a": ["x"], "b": [1], "c": [2], "d": [3]}),
        ("a,Sales,Sales\n,2023,2024\nx,1,2\n", {"a": ["x"], "Sales 2023": [1], "Sales 2024": [2]}),
        (",AAA,AAA\n,Close,Open\n0,1.5,2.5\n", {"Close": [1.5], "Open": [2.5]}),
        ("BZh9,b\n1,2\n", {"BZh9": [1], "b": [2]}),
        ("Title\n\nt\n1\n", {"t": [1]}),
        ("a,b\n1,2\nNA,NA\n,\n\n3,4", {"a": [1, None, 3], "b": [2, None, 4]}),
        ('a,b,c\nx,"y\ny",1\nz,w,\nu,v,2\n', {"a": ["x", "z", "u"], "b": ["y\ny", "w", "v"], "c": [1, None, 2]}),
        ("a,b\nx,y\nz,w\n", {"a": ["x", "z"], "b": ["y", "w"]}),
    ],
)
def test_values(write, text, expected):
    table = read_table(write(text))
    assert table.astype(object).where(table.notna(), None).to_dict("list") == expected


@pytest.mark.parametrize("word", ["NA", "Na", "NaN", "Nat", "null", "None"])
def test_a_word_is_a_gap_among_values_and_text_among_text(write, word):
    path = write(f"text,number,day,flag\nUS,1,2024-01-02,true\n{word},{word},{word},{word}\nN/A,2,2024-01-03,false\n")
    table = read_table(path)
    assert [kind.kind for kind in table.dtypes] == list("OfMb")
    assert table.text.fillna("gap").tolist() == ["US", word, "gap"]
    assert table.iloc[1].isna().tolist() == [False, True, True, True]
    assert read_table(path, missing=[word]).iloc[1].isna().all()


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("2024-01-31T09:30:00+01:00", "2024-01-31 08:30Z"),
        ("1/31/2024 9:30 PM GMT-3:30", "2024-02-01 01:00Z"),
        ("2024-01-31 00:00:00+01:00", "2024-01-31"),
        ("1/31/2024 1:05 PM", "2024-01-31 13:05"),
        ("31.1.2024 23:59:58", "2024-01-31 23:59:58"),
        ("Wed, 31 Jan 2024", "2024-01-31"),
        ("31-Jan-99", "1999-01-31"),
        ("2024-01-31 10:00:00 UTC", "2024-01-31 10:00"),
        ("Feb 2024", "2024-02-01"),
        ("2024-02", "2024-02-01"),
        ("03/03/2024", "2024-03-03"),
    ],
)
def test_dates(write, written, expected):
    assert read_table(write(f"a;b\n{written};1\n;2\n")).a.tolist() == [pd.Timestamp(expected), pd.NaT]


JANUARY_2, FEBRUARY_1 = pd.Timestamp("2024-01-02"), pd.Timestamp("2024-02-01")
SUMS = "a,b\n1,10\n2,20\n4,40\n7,70\n"


@pytest.mark.parametrize(
    ("content", "cause", "remedy", "column"),
    [
        ("a;b\n5;1\n1.234;1\n", "line 3, column 'a': '1.234'", "decimal=','", [5, 1234]),
        ("a\tb\n1.234\t1\n", "line 2, column 'a': '1.234'", "decimal='.'", [1.234]),
        ('a,b\n"1,234",1\n', "line 2, column 'a': '1,234'", "decimal='.'", [1234]),
        ("a\n1,234\n", "line 2, column 'a': '1,234'", "decimal=','", [1.234]),
        ({"s": [["a", "b"], ["1,234", 0.5]]}, "line 2, column 'a': '1,234'", "decimal=','", [1.234]),
        ("a,b\n01/02/2024,1\n", "line 2, column 'a': '01/02/2024'", "date_order='dmy'", [FEBRUARY_1]),
        ("a,b\n01/02/2024,1\n", "01 February 2024 or 02 January 2024", "date_order='mdy'", [JANUARY_2]),
        ("a,b\n24/01/02,1\n", "'24/01/02'", "date_order='ymd'", [JANUARY_2]),
        ("a,b\n2024-01-02,1\n2024-02-30,2\n", "line 3, column 'a': '2024-02-30'", "skip_lines=[3]", [JANUARY_2]),
        ('a,b\n1,"x\ny"\n2,x\nabout 3,x\n', "line 5, column 'a': 'about 3'", "skip_lines=[5]", [1, 2]),
        ("a,b\n1,x\nnot yet,x\n", "line 3, column 'a': 'not yet'", "missing=['not yet']", [1, None]),
        ("a,b\n1,x\n2,x\nu,x\nu,x\nu,x\n", "line 4", "missing=['u']", [1, 2, None, None, None]),
        ("a,b\n007,1\nSW1,2\n", "line 3, column 'a': 'SW1'", "text_columns=['a']", ["007", "SW1"]),
        ("a\n5%\n7\n9%\n", "line 3, column 'a': '7' has no percent sign", "text_columns=['a']", ["5%", "7", "9%"]),
        ("a\n$5\n7%\n", "line 2, column 'a': '$5' has no percent sign", "text_columns=['a']", ["$5", "7%"]),
        ("a,b\nkg,m\n1,2\n3,4\n", "line 2, column 'a': 'kg'", "skip_lines=[2]", [1, 3]),
        ("a,b\n\nkg,m\n1,2\n3,4\n", "line 3, column 'a': 'kg'", "skip_lines=[3]", [1, 3]),
        ("a,b,c\n\n[ft],USD,count\n1,2,3\n", "line 3, column 'a': '[ft]'", "skip_lines=[3]", [1]),
        ("a,b\n\ncrates,crates\n1,2\n3,4\n", "line 3, column 'a': 'crates'", "skip_lines=[3]", [1, 3]),
        ({"s": [["a", "b"], [], ["s", "m"], [1, 2]]}, "line 3, column 'a': 's'", "skip_lines=[3]", [1]),
        ("Title\nSubtitle\na\n1\n2\n3\n", "line 2", "skip_lines=[2]", [1, 2, 3]),
        ("size,shape\na,b\n1,2\n3,4\n", "line 2", "header_line=2", [1, 3]),
        ("a,Sales,,Cost,\n,Q1,Q2,Q1,Q2\nx,1,2,3,4\n", "line 1 may be part of a header", "header_line=2", ["x"]),
        (",2023,,2024,\na,Q1,Q2,Q1,Q2\nx,1,2,3,4\n", "line 1 may be part of a header", "header_line=2", ["x"]),
        ("a,Sales,,Cost,\n,1,2,1,2\nx,5,6,7,8\n", "line 2 may be part of a header", "header_line=2", ["x"]),
        (",Sales,\na,2023,2024\nx,1,2\ny,3,4\n", "line 2 may be part of a header", "header_line=2", ["x", "y"]),
        ({"s": [["a", "GDP"], [None, 2020], ["x", 1]]}, "line 2 may be part of a header", "header_line=2", ["x"]),
        ("a,b\n2000,1990\n1,2\n", "line 2 may be part of a header", "header_line=1", [2000, 1]),
        ("1.5,2\n3.5,4\n", "line 1 looks like data", "header_line=0", [1.5, 3.5]),
        (";2\n3;4\n5;6\n", "line 1 looks like data", "header_line=0", [None, 3, 5]),
        ("a,2023,2024\nx,1,2\ny,3,4\n", "line 1 looks like data", "header_line=1", ["x", "y"]),
        ("a,b\n1,2\n3\n4,5\n", "line 3 has 1 field", "skip_lines=[3]", [1, 4]),
        ("a,b\n1,2\n1,234,\n4,5\n", "line 3 has 3 fields", "skip_lines=[3]", [1, 4]),
        ('a,b\n1,x\n2,"y\n3,z\n', "line 3 cannot be split", "skip_lines=[3]", [1, 3]),
        ("a,b\nx,1\nTotal,1\n", "line 3, column 'a': 'Total'", "skip_lines=[3]", ["x"]),
        ("a,b\nx,1\nTotal,1\n", "line 3, column 'a': 'Total'", "keep_totals=True", ["x", "Total"]),
        (SUMS, "line 5, column 'a': '7'", "skip_lines=[5]", [1, 2, 4]),
        (SUMS, "line 5, column 'a': '7'", "keep_totals=True", [1, 2, 4, 7]),
        ("a,b\n神戸ビール,1\n".encode("shift_jis"), "cannot be decoded", "encoding='shift_jis'", ["神戸ビール"]),
        ({"Q 1": [["a"], [1]], "Q 2": [["a"], [2]]}, "'Q 1', 'Q 2'", "sheet='Q 1'", [1]),
        ("a,b\n1,2\na,b\n3,4\n", "line 3 has the names of a second table", "skip_lines=[3]", [1, 3]),
        ("a,b\nx,y\na,b\nz,w\n", "line 3 has the names of a second table", "last_line=2", ["x"]),
        ("a,b\n31/01/67,1\n", "31 January 2067 or 31 January 1967", "first_year=1930", [pd.Timestamp("1967-01-31")]),
        ("a,b\n23-Nov-01,1\n23-Nov-02,2\n", "'23-Nov-01'", "date_order='ymd'", [*pd.date_range("2023-11", periods=2)]),
        ({"s": [["a"], [1], ["=A2*2"]]}, "cell A3", "skip_lines=[3]", [1]),
    ],
)
def test_a_doubt_is_refused_with_a_remedy_that_works_in_params(write, as_params, content, cause, remedy, column):
    path = write(content)
    with pytest.raises(UsageError) as refusal:
        read_table(path)
    message = str(refusal.value)
    assert message.startswith(str(path))
    assert cause in message
    assert all(part in message for part in remedy.split("=", 1))
    assert as_params("layout", remedy) == as_params("cummax", remedy)
    found = read_table(path, **as_params("layout", remedy)).iloc[:, 0]
    assert found.astype(object).where(found.notna(), None).tolist() == column


def test_following_each_hint_in_turn_reads_the_file(write, as_params):
    path, options = write("a,b\nkg,m\nnet,gross\n1,2\n3,4\n5,6\n"), {}
    for hint in ("skip_lines=[2]", "skip_lines=[2,3]"):
        with pytest.raises(UsageError, match=re.escape(hint)):
            read_table(path, **options)
        options = as_params("layout", hint)
    assert read_table(path, **options).a.tolist() == [1, 3, 5]


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
@pytest.mark.parametrize("level_names", [["Price", "Ticker"], None])
@pytest.mark.parametrize(
    ("levels", "names"),
    [
        ([["Close", "Open"], ["AAA"]], ["Close", "Open"]),
        ([["AAA"], ["Close", "Open"]], ["Close", "Open"]),
        ([["Close", "Open"], ["AAA", "BBB"]], ["Close AAA", "Close BBB", "Open AAA", "Open BBB"]),
    ],
)
def test_two_levels_of_columns_as_pandas_writes_them(tmp_path, suffix, level_names, levels, names):
    days = pd.date_range("2024-01-02", periods=3, name="Date")
    values = np.arange(3 * len(names)).reshape(3, -1) + 0.5
    frame = pd.DataFrame(values, days, pd.MultiIndex.from_product(levels, names=level_names))
    path = tmp_path / f"prices.{suffix}"
    frame.to_csv(path) if suffix == "csv" else frame.to_excel(path)
    for options in ({}, {"header_line": 1}):
        same(read_table(path, **options), pd.DataFrame(values, days, names).reset_index())


def merged_sheet(folder, text, ranges):
    """Write rows such as "a,b|1,2" as a sheet in which these ranges are merged."""
    book = openpyxl.Workbook()
    for line in text.split("|"):
        book.active.append([int(cell) if cell.isdigit() else cell or None for cell in line.split(",")])
    for cells in ranges.split():
        book.active.merge_cells(cells)
    book.save(folder / "merged.xlsx")
    return folder / "merged.xlsx"


@pytest.mark.parametrize(
    ("header", "ranges", "names"),
    [
        ("Region,Sales,,Cost|,Q1,Q2,Q1,Q2", "A1:A2 B1:C1 D1:E1", "Sales Q1,Sales Q2,Cost Q1,Cost Q2"),
        (",Sales,,Cost|Region,home,away,rent,pay", "B1:C1 D1:E1", "Sales home,Sales away,Cost rent,Cost pay"),
        ("Region,Sales,,Cost|,2023,2024,2023,2024", "B1:C1 D1:E1", "Sales 2023,Sales 2024,Cost 2023,Cost 2024"),
        ("Region,2023,,2024|,Q1,Q2,Q1,Q2", "A1:A2 B1:C1 D1:E1", "2023 Q1,2023 Q2,2024 Q1,2024 Q2"),
        ("Region,Trial,,Age,Pay|,1,2", "A1:A2 B1:C1 D1:D2 E1:E2", "Trial 1,Trial 2,Age,Pay"),
        ("Region,Pay|,2023,,2024|,a,b,a,b", "A1:A3 B1:E1 B2:C2 D2:E2", "Pay 2023 a,Pay 2023 b,Pay 2024 a,Pay 2024 b"),
        ("Title|Region,Sales,,Cost|,Q1,Q2,Q1,Q2", "A1:E1 B2:C2 D2:E2", "Sales Q1,Sales Q2,Cost Q1,Cost Q2"),
        ("Title||Region,a,b,c,d|", "A1:C2 A3:A4 B3:B4 C3:C4 D3:D4 E3:E4", "a,b,c,d"),
    ],
)
def test_merged_names_are_joined(tmp_path, header, ranges, names):
    table = read_table(merged_sheet(tmp_path, header + "|North,1,2,3,4|South,5,6,7,8", ranges))
    assert list(table) == ["Region", *names.split(",")]
    assert table.to_numpy().tolist() == [["North", 1, 2, 3, 4], ["South", 5, 6, 7, 8]]


def test_a_merged_cell_gives_its_value_to_each_cell_that_it_covers(tmp_path):
    path = merged_sheet(tmp_path, "a,b,c|x,1,2|,,3|,4|y,,5", "A2:A4 B2:B3 B4:C4")
    expected = pd.DataFrame({"a": list("xxxy"), "b": [1, 1, 4, np.nan], "c": [2, 3, 4, 5]})
    same(read_table(path), expected)
    same(read_table(path, skip_lines=[2]), expected[1:].reset_index(drop=True))


def test_a_merge_that_only_makes_a_cell_larger_adds_no_row_or_column(tmp_path):
    path = merged_sheet(tmp_path, "a,,b|x,,1||y,,2", "A1:B1 A2:B3 C2:C3 A4:B4")
    assert read_table(path).to_dict("list") == {"a": ["x", "y"], "b": [1, 2]}


def test_days_with_an_offset_stay_the_days_that_were_written(write):
    path = write("day,p\n2024-01-02 00:00:00+01:00,4\n2024-07-02 00:00:00+02:00,2\n")
    assert read_table(path).day.tolist() == [pd.Timestamp("2024-01-02"), pd.Timestamp("2024-07-02")]
    assert "from 2024-01-02 to 2024-07-02." in prices(str(path), "", "", None, Options(), 2**30).private[-1]


def test_times_keep_their_offset_or_are_labelled_as_utc(write):
    assert str(read_table(write("t,p\n2024-01-02 00:30+01:00,1\n")).t[0]) == "2024-01-02 00:30:00+01:00"
    # Summer time ends between these two, so the later one has the earlier time on the clock.
    path = write("t,p\n2024-10-27 02:45+02:00,4\n2024-10-27 02:15+01:00,2\n")
    assert list(map(str, read_table(path).t)) == ["2024-10-27 00:45:00+00:00", "2024-10-27 01:15:00+00:00"]
    drawdown = prices(str(path), "", "", None, Options(), 2**30).private[-1]
    assert "-50.0000%, from 2024-10-27 02:45+02:00 to 2024-10-27 02:15+01:00" in drawdown


@pytest.mark.parametrize(("text", "encoding"), [("Ижд", "cp1251"), ("Łódź", "cp1250"), ("東京", "shift_jis")])
def test_other_code_pages_give_their_numbers_and_need_a_name_for_their_text(write, text, encoding):
    path = write(f"a,b\n{text},1.5\n".encode(encoding))
    assert read_table(path).b.tolist() == [1.5]
    assert read_table(path, encoding=encoding).a.tolist() == [text]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_may_be_in_the_last_line(write, encoding):
    text = "a,b\n" + f"1,{'x' * 100}\n" * 20_000 + "2,café\n"
    assert read_table(write(text.encode(encoding))).b.iloc[-1] == "café"


@pytest.mark.parametrize(
    ("last", "expected"),
    [("1.5,x", 1.5), ("+3,x", 3), ('"1,000",x', 1000), ("9007199254740993,x", 2**53 + 1), ('4,"x\ny"', 4)],
)
def test_a_row_far_below_the_sample_may_differ_from_it(write, last, expected):
    table = read_table(write("a,b\n" + "1,x\n" * 300 + last), decimal=".")
    assert (len(table), table.a.tolist()[-1]) == (301, expected)


def test_lines_that_may_each_be_one_number_need_a_delimiter(write):
    path = write("1,5\n2,5\n")
    with pytest.raises(UsageError, match=r"line 1: '1,5'.*delimiter=';'"):
        read_table(path, header_line=0)
    assert read_table(path, header_line=0, delimiter=";").to_numpy().tolist() == [[1.5], [2.5]]
    assert read_table(path, header_line=0, delimiter=",").to_numpy().tolist() == [[1, 5], [2, 5]]


def test_a_formula_gives_the_value_that_it_last_had(write, tmp_path):
    rows = [[], ["a", "b"], [1, "=A3*2"], [], [2, 5], [3, "=A6*2"]]
    with zipfile.ZipFile(write({"s": rows})) as source, zipfile.ZipFile(tmp_path / "saved", "w") as target:
        for name in source.namelist():
            text = re.sub(
                r"(A(\d)\*2</f>)<v ?/>", r"\1<v>\2.5</v>", source.read(name).decode().replace("<v></v>", "<v/>")
            )
            target.writestr(name, text.replace('<dimension ref="A2:B6"', '<dimension ref="A1:A1"'))
    assert read_table(tmp_path / "saved").to_dict("list") == {"a": [1, 2, 3], "b": [3.5, 5, 6.5]}


def test_a_formula_whose_result_is_empty_text_is_a_gap(write, tmp_path):
    rows = [["a", "b"], [1, 1e20], [2, '=""']]
    with zipfile.ZipFile(write({"s": rows})) as source, zipfile.ZipFile(tmp_path / "saved", "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b'<c r="B3">', b'<c r="B3" t="str">'))
    same(read_table(tmp_path / "saved"), pd.DataFrame({"a": [1, 2], "b": [1e20, np.nan]}))


def test_a_sheets_percentages_are_exact_and_do_not_mix_with_plain_numbers(tmp_path):
    path = tmp_path / "t.xlsx"
    with xlsxwriter.Workbook(path) as book:
        sheet = book.add_worksheet()
        sheet.write(0, 0, "a")
        sheet.write_column(1, 0, [0.07, -1.234567e-9, 1], book.add_format({"num_format": "0.0%"}))
        sheet.write(4, 0, 7, book.add_format({"num_format": '0"%"'}))
    with pytest.raises(UsageError, match=r"line 5, column 'a': '7' has no percent sign, but line 2, .*'7%' has one"):
        read_table(path)
    assert read_table(path, last_line=4).a.tolist() == [0.07, -1.234567e-9, 1]


def test_a_sheet_is_judged_by_its_farthest_value_and_not_by_its_formatting(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["a"])
    book.active.append([1])
    book.active["XFD2000"].number_format = "0.0"
    book.save(tmp_path / "t.xlsx")
    assert read_table(tmp_path / "t.xlsx", memory_gib=0.1).a.tolist() == [1]
    book.active["XFD2000"] = "stray"
    book.save(tmp_path / "t.xlsx")
    with pytest.raises(UsageError, match="reach to row 2,000 and column 16,384"):
        read_table(tmp_path / "t.xlsx", memory_gib=0.1)


def test_gap_marks_and_text_columns_work_on_typed_files(write):
    frame = pd.DataFrame({"a": np.float32([-9.9, 1]), "b": [-1, 2**60 + 1], "c": [7, 8]})
    table = read_table(write(frame), missing=["-9.9", "-1"], text_columns=["C"])
    assert table.iloc[0].isna().tolist() == [True, True, False]
    assert (table.b[1], table.c[1]) == (2**60 + 1, "8")


def test_every_option_is_a_parameter_of_both_studies(as_params):
    names = list(inspect.signature(Options).parameters)
    assert list(inspect.signature(read_table).parameters) == ["path", *names, "memory_gib"]
    settings = " ".join(f"{name}={'true' if name == 'keep_totals' else 1}" for name in names)
    assert list(as_params("layout", settings)) == list(as_params("cummax", settings)) == names


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a pickle was loaded",)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "it is empty"),
        ("a,b\n", {}, "no rows of data"),
        ("a;b\n0.5;0,5\n", {}, "'0.5' needs a decimal point, but line 2, column 'b': '0,5' needs a decimal comma"),
        ("a;b\n0.5;0,5\n", {"decimal": "."}, "'0,5' is not a number"),
        ("a,b\n13/01/2024,1\n01/13/2024,2\n", {}, "line 3, column 'a': '01/13/2024' is not a date"),
        ("a,b\n2024-01-31 10:00 Mars,1\n", {}, "is not a date"),
        ("a,b\n13/01/2024,1\n", {"date_order": "mdy"}, "'13/01/2024' is not a date"),
        ("a,b\nx,1,2\ny,3,4\n", {}, "line 2 has 3 fields where the header has 2"),
        ("a\né\n".encode("cp1252"), {"encoding": "utf-8"}, r"cannot be decoded at .*xe9"),
        (np.array([Trap()]), {}, "pickled objects"),
        (pickle.dumps(Trap()), {}, "a pickle"),
        (np.ones((2, 2, 2)), {}, r"shape \(2, 2, 2\)"),
        (np.ones((0, 2)), {}, "no rows"),
        (np.ones(2), {"sheet": "x"}, "sheet does not apply to npy"),
        (gzip.compress(CLEAN.encode())[:-9], {}, "damaged"),
        (b"PAR1\x15 cut short", {}, "damaged"),
        ({"s": [["a"], [1]]}, {"sheet": "t"}, "choose from: 'Sheet', 's'"),
        (CLEAN, {"header_line": 9}, "empty from line 9"),
        (CLEAN, {"skip_lines": [9]}, "the last is 5"),
        (CLEAN, {"text_columns": ["town"]}, "no column matches text_columns='town'"),
        (CLEAN, {"decimal": ";"}, "decimal must be"),
        (CLEAN, {"encoding": "hex"}, "unknown encoding"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_refusals(write, content, options, message):
    with pytest.raises(UsageError, match=message):
        read_table(write(content), **options)


def test_only_a_file_is_read(tmp_path):
    for path, message in {tmp_path: "a folder", tmp_path / "absent.csv": "no such file"}.items():
        with pytest.raises(UsageError, match=message):
            read_table(path)


def test_a_cell_may_hold_a_document(write):
    assert len(read_table(write("a,b\n1," + "x" * 200_000)).b[0]) == 200_000


def test_a_stray_far_below_the_sample_is_found(write):
    with pytest.raises(UsageError, match="line 120002, column 'b': '1O'"):
        read_table(write("a,b\n" + "1,2\n" * 120_000 + "3,1O\n"))


@pytest.mark.parametrize("seed", range(40))
def test_a_random_table_in_a_random_dialect_is_read_exactly_or_refused(write, seed):
    pick = random.Random(seed)
    delimiter, decimal = pick.choice([",.", ";,", ";.", "\t.", "\t,", ",,"])
    thousands = pick.choice(["", " ", ",."[decimal == ","]])
    places = [pick.choice([0, 2, 3]) for _ in range(pick.randint(1, 4))]
    rows = [
        [round(pick.uniform(-1, 1) * 10 ** pick.randint(1, 7), n) for n in places] for _ in range(pick.randint(1, 5))
    ]
    marks = str.maketrans({",": thousands, ".": decimal})
    cells = [[f"{value:,.{n}f}".translate(marks) for value, n in zip(row, places, strict=True)] for row in rows]
    text = pd.DataFrame(cells, columns=list("abcd")[: len(places)]).to_csv(sep=delimiter, index=False)
    path = write(pick.choice(["", "Title\n\n"]) + text)
    try:
        table = read_table(path)
    except UsageError as error:
        assert "decimals or thousands" in str(error)
        table = read_table(path, decimal=decimal)
    assert table.to_numpy().tolist() == rows


@pytest.mark.parametrize(("ending", "note"), [("\n", "x"), ("\r\n", '"x, y"')])
def test_no_cut_between_blocks_moves_a_row_or_a_line_number(write, monkeypatch, ending, note):
    lines = ["n,half,note", *(f"{n},{n + 0.5 if n % 11 else ''},{note}" if n % 7 else "" for n in range(1, 2000))]
    numbers = [n for n in range(2000) if n % 7]
    monkeypatch.setattr(_grid, "_BLOCK_CELLS", 1)
    table = read_table(write(ending.join(lines)))
    assert (list(table.n), set(table.note)) == (numbers, {note.strip('"')})
    assert list(table.half.fillna(0)) == [n + 0.5 if n % 11 else 0 for n in numbers]
    table.loc[0] = 0, 0.5, "written"
    with pytest.raises(UsageError, match="line 2001, column 'n': 'word'"):
        read_table(write(ending.join([*lines, f"word,1.5,{note}", ""])))


@pytest.mark.parametrize("kept_bytes", [0, 2**20 + 2])
def test_a_file_that_is_shortened_while_it_is_read_is_refused(write, monkeypatch, kept_bytes):
    path, require = write("a,b\n" + f"1,0.{'5' * 1000}\n" * 3000), Budget.require
    monkeypatch.setattr(
        Budget, "require", lambda *args, **kwargs: os.truncate(path, kept_bytes) or require(*args, **kwargs)
    )
    with pytest.raises(UsageError, match="it changed while it was read"):
        read_table(path)


def as_dated(days, form):
    return "day,p\n" + "".join(f"{day.strftime(form)},{price}\n" for price, day in enumerate(days, 1))


@pytest.mark.parametrize("form", ["%d/%m/%y", "%m/%d/%y", "%y/%m/%d", "%d-%b-%y", "%y-%b-%d"])
@pytest.mark.parametrize(
    ("start", "count", "step"),
    [
        ("1967-01-31", 4, "12ME"),
        ("1950-01-13", 90, "300D"),
        ("1926-07-31", 40, "24ME"),
        ("1955-03-01", 20, "D"),
        ("1998-12-01", 30, "MS"),
        ("2023-11-01", 20, "D"),
        ("2023-11-20", 60, "D"),
        ("2023-01-01", 24, "MS"),
        ("2024-06-30", 30, "12ME"),
    ],
)
def test_years_of_two_digits_are_right_or_refused(write, form, start, count, step):
    days = pd.date_range(start, periods=count, freq=step)
    order = "".join(re.findall("%(.)", form.replace("%b", "%m")))
    remedies = {"date_order": order, "first_year": days[0].year}
    rows = days[:: -1 if count == 20 else 1]
    path, options, found = write(as_dated(rows, form)), {}, None
    while found is None:
        try:
            found = read_table(path, **options)
        except UsageError as refusal:
            name = re.search("date_order|first_year", str(refusal))[0]
            options[name] = remedies.pop(name)
    assert found.day.tolist() == rows.tolist()


@pytest.mark.parametrize(
    ("days", "form"),
    [
        (pd.date_range("1967-01-31", periods=4, freq="12ME"), "%d/%m/%y"),
        (pd.date_range("1995-01-13", periods=12, freq="400D"), "%m/%d/%y"),
        (pd.date_range("2024-01-02", periods=9), "%d-%b-%y"),
        (pd.date_range("2022-01-01", periods=30, freq="MS"), "%d-%b-%y"),
        (pd.date_range("2019-12-31", periods=5, freq="12ME"), "%d-%b-%y"),
    ],
)
def test_rising_prices_with_years_of_two_digits_never_fall(write, days, form):
    path = write(as_dated(days, form))
    assert read_table(path).day.tolist() == days.tolist()
    assert "drawdown is 0.0000%" in prices(str(path), "", "", None, Options(), 2**30).private[-1]


@pytest.mark.parametrize("results", [None, [0, 4]])
def test_xlsxwriters_zeros_are_refused_and_its_given_results_are_read(tmp_path, results):
    with xlsxwriter.Workbook(tmp_path / "t.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_column(0, 0, ["a", 0, 2])
        sheet.write(0, 1, "b")
        for row in (1, 2):
            sheet.write_formula(row, 1, f"=A{row + 1}*2", value=results[row - 1] if results else 0)
    if results:
        assert read_table(tmp_path / "t.xlsx").b.tolist() == results
    else:
        with pytest.raises(UsageError, match="cell B2 has a formula that was never calculated"):
            read_table(tmp_path / "t.xlsx")


@pytest.mark.parametrize(
    ("rows", "lines"),
    [
        ("N,10|N,20|N Total,30|S,5|S,7|S Total,12|Grand Total,42", [4, 7, 8]),
        ("a,10|b,20|Subtotal,30|c,5|d,7|Subtotal,12", [4, 7]),
        ("a,10|b,20|,30|c,5|d,7|,12", [4, 7]),
        ("a,1|b,2|,3|,20|c,16", []),
        ("Total North,30|a,10|b,20|Total South,12|c,5|d,7", [2, 5]),
        ("N,10|N,20|N Average,15|S,12|S Average,12", [4, 6]),
        ("Alien,10|Heat,5|Total Recall,20|Dow Jones Industrial Average,7", []),
    ],
)
def test_one_refusal_names_every_subtotal(write, rows, lines):
    path = write("name,n\n" + rows.replace("|", "\n"))
    if lines:
        with pytest.raises(UsageError, match=re.escape(f"skip_lines={lines}".replace(" ", ""))):
            read_table(path)
    assert read_table(path, skip_lines=lines).n.sum() == 42


@pytest.mark.parametrize("as_sheet", [False, True])
@pytest.mark.parametrize(("months", "years"), [(360, 30), (5, 30)])
@pytest.mark.parametrize("between", [["", "Annual", ""], ["Annual"], [""]])
@pytest.mark.parametrize("names", ["when,gain", "year,gain", "year,low,high"])
def test_a_second_table_is_named_and_either_can_be_read(write, as_sheet, months, years, between, names):
    first = ["when,gain", *(f"{190001 + month},0.5" for month in range(months))]
    second = [names, *(f"{1900 + year}{',6.5' * names.count(',')}" for year in range(years))]
    lines = first + between + second
    path = write({"s": [line.split(",") for line in lines]} if as_sheet else "\n".join(lines))
    remedy = {"last_line": len(first), "header_line": len(first + between) + 1}
    with pytest.raises(
        UsageError, match="second table.*last_line={last_line} .*header_line={header_line} ".format(**remedy)
    ):
        read_table(path)
    assert [len(read_table(path, **{name: line})) for name, line in remedy.items()] == [months, years]


@pytest.mark.slow
def test_a_table_over_the_budget_is_refused_before_it_is_loaded(write, tmp_path):
    np.lib.format.open_memmap(tmp_path / "holes.npy", "w+", float, (6_000_000, 50))
    text = ("a,b\n" + "1.5,2\n" * 5_000_000).encode()
    paths = [
        tmp_path / "holes.npy",
        write(pd.DataFrame({"a": np.zeros(8_000_000)}), "zeros.parquet"),
        write(pd.DataFrame({"a": pd.Categorical(["x" * 1000] * 100_000).astype(str)}), "repeats.parquet"),
        write(text, "long.csv"),
    ]
    for path in paths:
        tracemalloc.start()
        with pytest.raises(UsageError, match=r"over the memory budget of 0.05 GiB.*memory_gib=[1-9]"):
            read_table(path, memory_gib=0.05)
        assert tracemalloc.get_traced_memory()[1] < 0.05 * 2**30
        tracemalloc.stop()
    for content in (gzip.compress(text[:10_000]), {"s": [["a"], *[[1]] * 1000]}):
        with pytest.raises(UsageError, match="over the memory budget"):
            read_table(write(content), memory_gib=1e-5)


@pytest.mark.parametrize(
    ("cells", "megabytes", "message"),
    [(b"1,", 200, "a line of over 16 MiB"), (b"x", 200, "a line of over 16 MiB"), (b"1,", 1, "limit is 100,000 col")],
)
def test_a_very_long_line_is_refused_before_it_fills_the_memory(write, cells, megabytes, message):
    path = write(gzip.compress(cells * (2**20 // len(cells))) * megabytes)
    tracemalloc.start()
    try:
        with pytest.raises(UsageError, match=message):
            read_table(path)
        assert tracemalloc.get_traced_memory()[1] < 64 * 2**20
    finally:
        tracemalloc.stop()


def test_the_files_for_workers_depend_only_on_the_data_and_the_options(write):
    def files(name):
        path = str(write("p,y\n4,0\n2,1\n3,1\n", name))
        prepared = [features(path, "y", Options(), 2**30), prices(path, "p", "", None, Options(), 2**30)]
        return {file.name: file.read_bytes() for each in prepared for file in each.folder.iterdir()}

    assert files("one") == files("other")
    assert sorted(files("one")) == ["labels.npy", "prices.npy", "table.npy"]
