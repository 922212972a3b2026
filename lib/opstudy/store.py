"""Parquet in and out. The format is described in docs/format.md, and its columns are declared in `schemas.py`."""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from opstudy import schemas
from opstudy.errors import UsageError
from opstudy.schemas import FORMAT_VERSION, OPTIONAL_TABLES, SCHEMAS
from opstudy.spec import CONTROL
from opstudy.system import files
from opstudy.system.privacy import hidden, label, scrub

Tables = dict[str, pd.DataFrame]

RESULTS = Path("data/results")
LOCK = ".lock"
NOTEBOOK = "notebook.ipynb"
_EXAMPLE = "example"  # the one run that is tracked
_CONTENTS_KEY = b"opstudy_contents"  # the same in each file of a study: a random name, and the rows of each table
_FAILED_SUFFIX = ".failed"
_FINISHED = ".finished"  # experiments whose study is not stored yet
_REPLACED = ".replaced"  # holds a study for the moment in which another takes its place
_WRITER = uuid.uuid4().hex[:16]  # starts the name of all that this process stores
_LONGEST_MESSAGE = 1000

# These columns and provenance keys are stored as they are. Some were scrubbed when they were given. The others hold
# opstudy's words, which match a private value only by chance.
_ALREADY_SCRUBBED = {
    "study",
    "experiment",
    "case",
    "cases",
    "variant",
    "edge_case",
    "checked_against",
    "name",
    "explanatory",
    "paste",
    "script",
    "key",
    "value",
}
_WRITTEN_BY_OPSTUDY = {
    "status",
    "kind",
    "variation",
    "device",
    "preset",
    "cache",
    "check",
    "started",
    "digest",
    "digests",
    "digest_key",
    "used",
    "modes",
}
_NOT_SCRUBBED = _ALREADY_SCRUBBED | _WRITTEN_BY_OPSTUDY
_WRITTEN_BY_USER = ("values", "parameters")  # in what a probe returned, and in parameters, even a key may be private


# Finding runs and studies


def folder_of(run: str) -> Path:
    """Return the folder in which a run of this name is stored."""
    files.require_name("run", run)
    if run == _EXAMPLE:
        return RESULTS.parent / run
    return RESULTS / run


def locate(run: str) -> Path:
    """Return the folder of a stored run, from its name or its path."""
    if files.is_name(run) and _holds_a_run(folder_of(run)):
        return folder_of(run)
    if run and _holds_a_run(Path(run)):
        return Path(run)
    folders = [*sorted(RESULTS.glob("[!.]*")), folder_of(_EXAMPLE)]
    names = [folder.name for folder in folders if folder.is_dir()]
    raise UsageError(f"no run is stored as {run!r}; choose from: {', '.join(names) or 'none yet'}")


def _holds_a_run(folder: Path) -> bool:
    return bool(study_folders(folder) or failures(folder) or finished_experiments(folder))


def study_folders(run: Path) -> list[Path]:
    """Return the folder of each study in a run. A study's folder may be given in place of a run's."""
    if _holds_a_study(run):
        return [run]
    # A study whose replacement was killed halfway still counts.
    by_name = {folder.name: folder for folder in [*run.glob(f"{_REPLACED}/*"), *run.glob("[!.]*")]}
    return [folder for _, folder in sorted(by_name.items()) if folder.is_dir() and _holds_a_study(folder)]


def _holds_a_study(folder: Path) -> bool:
    return (folder / NOTEBOOK).exists() or any(_file_of(folder, name).exists() for name in SCHEMAS)


def _file_of(folder: Path, table_name: str) -> Path:
    return folder / f"{table_name}.parquet"


def finished_folder(run: Path, study: str) -> Path:
    """Return the folder that keeps a study's finished experiments until the study itself is stored."""
    return run / _FINISHED / study


def finished_experiments(run: Path, study: str = "*") -> list[Path]:
    """Return the experiments whose study is not stored yet. Each is a folder like a study's, named by its digest."""
    return sorted((run / _FINISHED).glob(f"{study}/[!.]*"))


def mark_failed(run: Path, study: str, reason: str) -> None:
    files.write_text(run / f"{study}{_FAILED_SUFFIX}", scrub(reason))


def failures(run: Path) -> dict[str, str]:
    """Return, for each study that was asked for and is missing, the reason."""
    markers = [path for path in sorted(run.glob(f"*{_FAILED_SUFFIX}")) if path.is_file()]
    return {path.stem: path.read_text("utf-8", "replace") for path in markers if not (run / path.stem).is_dir()}


# Building tables


def build_tables(study: str, experiment: str, rows: Mapping[str, list[dict]], provenance: Mapping[str, Any]) -> Tables:
    """Return the tables as they are stored, with private details taken out. `rows` is by the name of the table."""
    facts = [{"key": key, "value": json.dumps(value)} for key, value in as_stored(provenance).items()]
    rows = {**rows, "provenance": facts}
    return {name: _build_table(schema, study, experiment, rows.get(name, [])) for name, schema in SCHEMAS.items()}


def _build_table(schema: pa.Schema, study: str, experiment: str, rows: list[dict]) -> pd.DataFrame:
    defaults = {column.name: schemas.blank(column) for column in schema} | {"study": study, "experiment": experiment}
    free_text_columns = {column.name for column in schema if column.type == schemas.TEXT} - _NOT_SCRUBBED - {"metrics"}
    full_rows: list[dict[str, Any]] = [defaults | row for row in rows]
    for row in full_rows:
        for name in free_text_columns:
            if row[name]:
                row[name] = scrub(row[name])[:_LONGEST_MESSAGE]
        if row.get("metrics"):
            row["metrics"] = _metrics_as_stored(row["metrics"])
    return pa.Table.from_pylist(full_rows, schema).to_pandas()


def _metrics_as_stored(metrics: str) -> str:
    """Return a JSON object of metrics, with null for any value that is private. Scrubbing makes such a value text."""
    scores = as_stored(json.loads(metrics), is_users=True)
    return json.dumps({name: None if isinstance(score, str) else score for name, score in scores.items()})


def as_stored(value: Any, is_users: bool = False) -> Any:
    """Return provenance without private values. With `is_users`, keys and numbers may be private too."""
    if isinstance(value, Mapping):
        return _mapping_as_stored(value, is_users)
    if isinstance(value, list | tuple):
        return [as_stored(item, is_users) for item in value]
    if isinstance(value, str):
        return scrub(value)
    if is_users:
        return hidden(value)
    return value


def _mapping_as_stored(mapping: Mapping[Any, Any], is_users: bool) -> dict[Any, Any]:
    if is_users:
        return {label(key): as_stored(item, is_users=True) for key, item in mapping.items()}
    stored = {}
    for key, item in mapping.items():
        if key in _NOT_SCRUBBED:
            stored[key] = item
        else:
            stored[key] = as_stored(item, is_users=key in _WRITTEN_BY_USER)
    return stored


def concatenate(parts: list[Tables]) -> Tables:
    """Join the tables of several experiments or studies. With no parts, the tables are empty."""
    if not parts:
        parts = [build_tables("", "", {}, {})]
    return {name: pd.concat([part[name] for part in parts], ignore_index=True) for name in SCHEMAS}


# Writing a study


def write_study(
    run: Path, study: str, tables: Tables, texts: Mapping[str, str] | None = None, *, replace: bool = False
) -> None:
    """Store a study's rows of the tables, and any `texts` by file name.

    The study is committed by one rename. An interrupt at any moment leaves it whole, or else the one that it replaces.
    """
    destination = run / study
    _settle_replacement(run, study)
    if not replace:
        require_unused(destination)
    with files.staging(run) as folder:
        _write_tables(folder, {name: tables[name][tables[name].study == study] for name in SCHEMAS})
        for name, text in (texts or {}).items():
            (folder / name).write_text(text, encoding="utf-8")
        _flush_to_disk(folder)
        try:
            if replace and destination.exists():
                (run / _REPLACED).mkdir(exist_ok=True)
                destination.rename(run / _REPLACED / study)
            folder.rename(destination)
        finally:
            _settle_replacement(run, study)
    _remove_earlier_attempts(run, study)


def require_unused(folder: Path) -> None:
    if folder.exists():
        raise UsageError(f"{folder} is already stored and is never changed; use another folder or study name")


def experiments_stored_by_this_process(run: Path, study: str) -> list[str] | None:
    """Return the names of a stored study's experiments, or None unless this process stored it."""
    _settle_replacement(run, study)
    try:
        provenance = _read_table(run / study, "provenance")
    except UsageError:
        return None
    contents = json.loads(provenance.schema.metadata.get(_CONTENTS_KEY, "{}"))
    if not contents.get("name", "").startswith(_WRITER):
        return None
    return [name for name in provenance["experiment"].unique().to_pylist() if name]


def _settle_replacement(run: Path, study: str) -> None:
    """Discard a study that was moved aside if another has taken its place, and otherwise put it back."""
    aside = run / _REPLACED / study
    if aside.exists() and not (run / study).exists():
        aside.rename(run / study)
    elif aside.exists():
        with files.staging(run) as discarded:  # so that no part of it is ever left to be put back
            aside.rename(discarded / study)
    with contextlib.suppress(OSError):
        aside.parent.rmdir()


def _write_tables(folder: Path, tables: Tables) -> None:
    row_counts = {name: len(rows) for name, rows in tables.items()}
    contents = json.dumps({"name": _WRITER + uuid.uuid4().hex[:16], "rows": row_counts})
    for name, schema in SCHEMAS.items():
        if name in OPTIONAL_TABLES and tables[name].empty:
            continue
        table = pa.Table.from_pandas(tables[name], schema, preserve_index=False)
        table = table.replace_schema_metadata(schema.metadata | {_CONTENTS_KEY: contents})
        pq.write_table(table, _file_of(folder, name), compression="zstd", write_page_checksum=True)


def _flush_to_disk(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())


def _remove_earlier_attempts(run: Path, study: str) -> None:
    (run / f"{study}{_FAILED_SUFFIX}").unlink(missing_ok=True)
    shutil.rmtree(finished_folder(run, study), ignore_errors=True)
    with contextlib.suppress(OSError):  # another study may still have experiments there
        (run / _FINISHED).rmdir()


# Reading a study


def read_study(folder: Path) -> Tables:
    """Return a study's tables. Raise UsageError if one is damaged, or if they do not belong together."""
    arrow_tables = {name: _read_table(folder, name) for name in SCHEMAS}
    tables = {name: table.to_pandas() for name, table in arrow_tables.items()}
    problem = _problem_in_metadata(folder, arrow_tables) or _problem_in_rows(tables)
    if problem:
        raise UsageError(f"{folder} is damaged: {problem}")
    return tables


def _read_table(folder: Path, name: str) -> pa.Table:
    path = _file_of(folder, name)
    if not path.exists():
        if name in OPTIONAL_TABLES:
            return SCHEMAS[name].empty_table()
        raise UsageError(f"{path} is missing")
    try:
        table = pq.ParquetFile(path, page_checksum_verification=True).read()
        table.validate(full=True)
    except (OSError, ValueError, pa.ArrowException) as error:
        raise UsageError(f"{path} is damaged: {' '.join(str(error).split())}") from None
    _require_known_format(path, table)
    return _with_added_columns(path, name, table)


def _require_known_format(path: Path, table: pa.Table) -> None:
    version = (table.schema.metadata or {}).get(schemas.VERSION_KEY, b"")
    if not version.isdigit():
        raise UsageError(f"{path} has no opstudy format version: it is damaged, or another program wrote it")
    if int(version) > FORMAT_VERSION:
        raise UsageError(f"{path} has format {int(version)} and this opstudy reads up to {FORMAT_VERSION}: upgrade it")


def _with_added_columns(path: Path, name: str, table: pa.Table) -> pa.Table:
    """Fill the columns that an older run lacks with blanks. Raise UsageError if any other column is absent."""
    absent = [column for column in SCHEMAS[name] if column.name not in table.column_names]
    required = [column.name for column in absent if column.name not in schemas.ADDED_COLUMNS.get(name, ())]
    if required:
        raise UsageError(f"{path} is damaged: it lacks the columns {', '.join(required)}")
    for column in absent:
        table = table.append_column(column, pa.array([schemas.blank(column)] * len(table), column.type))
    return table


def _problem_in_metadata(folder: Path, tables: Mapping[str, pa.Table]) -> str:
    """Return what shows that the files were not stored together, or "". Older runs have no such metadata."""
    contents = tables["provenance"].schema.metadata.get(_CONTENTS_KEY)
    for name, table in tables.items():
        if _file_of(folder, name).exists() and table.schema.metadata.get(_CONTENTS_KEY) != contents:
            return f"{name}.parquet and provenance.parquet come from different runs"
        if contents:
            stored_count = json.loads(contents)["rows"].get(name, 0)
            if len(table) != stored_count:
                return f"{name}.parquet has {len(table):,} rows, and was stored with {stored_count:,}"
    return ""


def _problem_in_rows(tables: Tables) -> str:
    """Return how the tables' rows disagree, or "". In an older run, that is all that there is to go by."""
    provenance = tables["provenance"]
    if provenance.empty:
        return "provenance.parquet has no rows"

    case_lists = provenance[provenance.key == "cases"]  # a row for each experiment
    cases = {(row.study, row.experiment, case) for row in case_lists.itertuples() for case in json.loads(row.value)}
    if _keys(tables["outcomes"], "case") != cases:
        return "outcomes.parquet does not hold the cases that provenance.parquet lists"

    with_only_edge_cases = _keys(case_lists[case_lists.value == "[]"])
    if not with_only_edge_cases <= _keys(tables["checks"]) <= _keys(case_lists):
        return "checks.parquet does not hold the experiments that provenance.parquet lists"

    if not _samples_match_outcomes(tables):
        return "samples.parquet does not hold the timings that outcomes.parquet lists"
    return ""


def _samples_match_outcomes(tables: Tables) -> bool:
    """Return whether every sample has an outcome, and every `ok` outcome of a timed experiment has samples."""
    samples, outcomes, provenance = tables["samples"], tables["outcomes"], tables["provenance"]
    untimed_experiments = _keys(provenance[(provenance.key == "timed") & (provenance.value == "false")])
    columns = ("case", "variant", "worker")
    passed = _keys(outcomes[outcomes.status == "ok"], *columns)
    need_samples = {(study, name, *rest) for study, name, *rest in passed if (study, name) not in untimed_experiments}
    have_samples = _keys(samples[samples.variant != CONTROL], *columns)
    return need_samples <= have_samples <= _keys(outcomes, *columns)


def _keys(rows: pd.DataFrame, *columns: str) -> set[tuple]:
    """Return the distinct values of `study`, `experiment` and these columns."""
    return set(rows[["study", "experiment", *columns]].drop_duplicates().itertuples(index=False, name=None))
