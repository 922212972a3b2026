import shutil
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest

import opstudy
from opstudy import cli, store
from opstudy.errors import UsageError


@pytest.fixture
def results(made_up):
    checks = [{"variant": "ü", "edge_case": "NaN", "status": "wrong", "message": "no"}]
    return made_up({n: {"base": [1.0, 1.1], "ü": [0.5, 0.6], "bad": "error"} for n in (1, "two", None)}, checks=checks)


@pytest.fixture
def samples_file(results, tmp_path):
    return results.save(tmp_path) / "study" / "samples.parquet"


def test_results_come_back_whole(results, tmp_path):
    results.save(tmp_path)
    for loaded in (opstudy.load(tmp_path), opstudy.load(str(tmp_path / "study"))):
        for table in ("summary", "samples", "checks", "provenance"):
            pd.testing.assert_frame_equal(getattr(loaded, table), getattr(results, table))


def test_files_are_plain_parquet_with_a_version(samples_file):
    assert pd.read_parquet(samples_file).seconds.max() == 1.1
    assert {pq.read_schema(path).metadata[b"opstudy_format"] for path in samples_file.parent.iterdir()} == {b"1"}


def test_a_run_loads_as_one_results(made_up, tmp_path):
    for study in ("a", "b"):
        made_up({1: {"base": [1.0]}}, study=study).save(tmp_path)
    assert list(opstudy.load(tmp_path).summary.study) == ["a", "b"]


def test_a_stored_study_is_never_changed(results, samples_file, tmp_path):
    with pytest.raises(UsageError, match="already stored"):
        results.save(tmp_path)


def test_a_failed_write_leaves_nothing(results, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("disk full")

    monkeypatch.setattr(store.os, "fsync", fail)
    with pytest.raises(OSError, match="disk full"):
        results.save(tmp_path)
    assert list(tmp_path.iterdir()) == []


def rewritten(change):
    return lambda path: pq.write_table(change(pq.read_table(path)), path)


def flip_a_data_bit(path):
    column = pq.read_metadata(path).row_group(0).column(0)
    data = bytearray(path.read_bytes())
    data[4 + column.total_compressed_size - 1] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (Path.unlink, "is missing"),
        (lambda path: path.write_bytes(b""), "is damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:-20]), "is damaged"),
        (flip_a_data_bit, "is damaged"),
        (rewritten(lambda table: table.drop_columns("seconds")), "is damaged: it lacks the columns seconds"),
        (rewritten(lambda table: table.replace_schema_metadata({})), "has no opstudy format version"),
        (rewritten(lambda table: table.replace_schema_metadata({"opstudy_format": "2"})), "has format 2"),
    ],
)
def test_a_bad_file_is_named(samples_file, tmp_path, damage, message):
    damage(samples_file)
    with pytest.raises(UsageError, match=f"samples.parquet {message}"):
        opstudy.load(tmp_path)


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize("table", ["samples", "outcomes", "provenance"])
@pytest.mark.parametrize("damage", ["emptied", "from another run"])
def test_tables_that_do_not_belong_together_are_refused(results, made_up, tmp_path, monkeypatch, table, damage, is_old):
    monkeypatch.chdir(tmp_path)
    results.save("run")
    # An older run has only its rows to go by. A new one refuses even a table with the very same rows.
    (made_up({7: {"base": [1.0, 1.1]}}) if is_old else results).save("other")
    if is_old:
        for path in Path().glob("*/study/*"):
            rewritten(lambda rows: rows.replace_schema_metadata({"opstudy_format": "1"}))(path)
    path = Path(f"run/study/{table}.parquet")
    if damage == "emptied":
        rewritten(lambda rows: rows.slice(0, 0))(path)
    else:
        shutil.copy(Path("other/study", path.name), path)
    with pytest.raises(UsageError, match=f"is damaged: .*{table}.parquet"):
        opstudy.load("run")
    assert cli.main(["render", "./run"]) == cli.main(["diff", "./other", "./run"]) == 2
    assert cli.main(["diff", "./other", "./run", "--fail-on", "wrong"]) == cli.DIFF_CODES["broken"]


def test_a_folder_without_results_is_named(tmp_path):
    with pytest.raises(UsageError, match="holds no stored study"):
        opstudy.load(tmp_path)


def test_two_copies_of_a_study_are_not_pooled(samples_file, tmp_path):
    shutil.copytree(tmp_path / "study", tmp_path / "copy")
    with pytest.raises(UsageError, match="two folders"):
        opstudy.load(tmp_path)


@pytest.mark.parametrize("version", range(1, store.FORMAT_VERSION + 1))
def test_a_run_of_each_format_opens_whole(version, tmp_path, monkeypatch):
    """Each was written by the code of its day, and is never written again."""
    folder = Path(__file__).parent / "formats" / str(version)
    rows = {1: [6904, 76, 259, 83]}[version]
    results = opstudy.load(folder)
    assert [len(table) for table in (results.samples, results.summary, results.checks, results.provenance)] == rows
    speedup = list(results.summary.loc[1, ["speedup", "speedup_low"]])
    monkeypatch.chdir(tmp_path)
    assert cli.main(["render", str(folder)]) == 0
    assert f"{speedup[0]:.2f}× ({speedup[1]:.2f}–" in Path(f"reports/{version}/index.html").read_text()
