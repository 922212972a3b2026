"""Parquet in and out. The format is described in docs/format.md."""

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

from opstudy.errors import UsageError
from opstudy.spec import CONTROL
from opstudy.system import files
from opstudy.system.privacy import label, scrub

Tables = dict[str, pd.DataFrame]

FORMAT_VERSION = 1
RESULTS = Path("data/results")
LOCK = ".lock"
NOTEBOOK = "notebook.ipynb"
_EXAMPLE = "example"  # the one run that is tracked
_VERSION_KEY = b"opstudy_format"
_CONTENTS_KEY = b"opstudy_contents"  # the same in each file of a study: a random name, and the rows of each table
_FAILED_SUFFIX = ".failed"
_FINISHED = ".finished"  # experiments whose study is not stored yet
_LONGEST_MESSAGE = 1000
# Labels, which were scrubbed as they were given, and opstudy's own words, which match a private value only by chance.
_NOT_SCRUBBED = {
    *("study", "experiment", "case", "cases", "variant", "edge_case", "checked_against", "name", "explanatory"),
    "paste",
    *("key", "value", "status", "device", "preset", "cache", "check", "started", "digest", "digests", "used", "modes"),
}


def _schema(text: str, whole: str = "", real: str = "", flag: str = "") -> pa.Schema:
    kinds = {f"study experiment {text}": pa.string(), whole: pa.int64(), real: pa.float64(), flag: pa.bool_()}
    fields = [(name, kind) for names, kind in kinds.items() for name in names.split()]
    return pa.schema(fields, metadata={_VERSION_KEY: str(FORMAT_VERSION)})


SCHEMAS = {
    "samples": _schema(
        "case variant", "worker group round calls pass_number", "seconds page_faults device_seconds", "discarded"
    ),
    "outcomes": _schema(
        "case variant status message checked_against fallback traceback gpu_limits graph_break_reasons metrics",
        "worker group",
        "prepare_seconds first_call_seconds peak_bytes bytes copy_seconds other_cpu threads "
        "gpu_mhz other_gpu other_gpu_processes compile_seconds graph_breaks recompiles max_error",
        "busy gpu_busy gpu_throttled records_graph ran_eagerly",
    ),
    "checks": _schema("edge_case variant status message input checked_against fallback traceback expected actual"),
    "provenance": _schema("key value"),
    "profile": _schema("case variant operator", real="calls seconds share allocated_bytes"),
}
# Older runs lack these, and read as if they were blank.
_ADDED_COLUMNS = {
    *("traceback", "expected", "actual", "records_graph", "max_error", "metrics", "pass_number"),
    *("device_seconds", "gpu_limits", "gpu_mhz", "gpu_throttled", "gpu_busy", "other_gpu", "other_gpu_processes"),
    *("compile_seconds", "graph_breaks", "graph_break_reasons", "recompiles", "ran_eagerly"),
}
OPTIONAL_TABLES = ("profile",)  # stored only if they have rows
_BLANKS = {pa.string(): "", pa.bool_(): False}


def folder_of(run: str) -> Path:
    files.require_name("run", run)
    return RESULTS.parent / run if run == _EXAMPLE else RESULTS / run


def locate(run: str) -> Path:
    """The folder of a stored run, from its name or its path."""
    for folder in [folder_of(run), Path(run)] if files.is_name(run) else [Path(run)] * bool(run):
        if study_folders(folder) or failures(folder) or finished_experiments(folder):
            return folder
    names = [path.name for path in [*sorted(RESULTS.glob("[!.]*")), folder_of(_EXAMPLE)] if path.is_dir()]
    raise UsageError(f"no run is stored as {run!r}; choose from: {', '.join(names) or 'none yet'}")


def build_tables(study: str, experiment: str, rows: Mapping[str, list[dict]], provenance: Mapping[str, Any]) -> Tables:
    """Tables as they are stored, with private details taken out."""
    facts = [{"key": key, "value": json.dumps(value)} for key, value in as_stored(provenance).items()]
    tables = {}
    for name, schema in SCHEMAS.items():
        blank: dict[str, Any] = {field.name: _BLANKS.get(field.type) for field in schema}
        blank |= {"study": study, "experiment": experiment}
        filled = [blank | row for row in (facts if name == "provenance" else rows.get(name, []))]
        texts = {field.name for field in schema if field.type == pa.string()} - _NOT_SCRUBBED - {"metrics"}
        for row in filled:
            for column in texts:
                row[column] = row[column] and scrub(row[column])[:_LONGEST_MESSAGE]
            if row.get("metrics"):
                scores = as_stored(json.loads(row["metrics"]), is_users=True)
                row["metrics"] = json.dumps({key: None if isinstance(v, str) else v for key, v in scores.items()})
        tables[name] = pa.Table.from_pylist(filled, schema).to_pandas()
    return tables


def concatenate(parts: list[Tables]) -> Tables:
    parts = parts or [build_tables("", "", {}, {})]
    return {name: pd.concat([part[name] for part in parts], ignore_index=True) for name in SCHEMAS}


def write_study(
    run: Path, study: str, tables: Tables, texts: Mapping[str, str] | None = None, *, replace: bool = False
) -> None:
    """Commit a study by one rename, so that it is there whole or not at all."""
    if (run / study).exists() and not replace:
        raise UsageError(f"{run / study} is already stored and is never changed; use another folder or study name")
    own = {name: tables[name][tables[name].study == study] for name in SCHEMAS}
    contents = json.dumps({"name": uuid.uuid4().hex, "rows": {name: len(rows) for name, rows in own.items()}})
    with files.staging(run) as folder:
        for name, schema in SCHEMAS.items():
            if len(own[name]) or name not in OPTIONAL_TABLES:
                table = pa.Table.from_pandas(own[name], schema, preserve_index=False)
                table = table.replace_schema_metadata(schema.metadata | {_CONTENTS_KEY: contents})
                pq.write_table(table, folder / f"{name}.parquet", compression="zstd", write_page_checksum=True)
        for name, text in (texts or {}).items():
            (folder / name).write_text(text, encoding="utf-8")
        for path in folder.iterdir():
            with path.open("rb") as file:
                os.fsync(file.fileno())
        with files.staging(run) as discarded:
            if replace and (run / study).exists():
                (run / study).rename(discarded / study)
            folder.rename(run / study)
    (run / f"{study}{_FAILED_SUFFIX}").unlink(missing_ok=True)
    shutil.rmtree(finished_folder(run, study), ignore_errors=True)
    with contextlib.suppress(OSError):
        (run / _FINISHED).rmdir()


def finished_folder(run: Path, study: str) -> Path:
    return run / _FINISHED / study


def finished_experiments(run: Path, study: str = "*") -> list[Path]:
    """Each is a folder like a study's, named by its digest."""
    return sorted((run / _FINISHED).glob(f"{study}/[!.]*"))


def mark_failed(run: Path, study: str, reason: str) -> None:
    files.write_text(run / f"{study}{_FAILED_SUFFIX}", scrub(reason))


def failures(run: Path) -> dict[str, str]:
    """Why each study that was asked for is missing."""
    markers = [path for path in sorted(run.glob(f"*{_FAILED_SUFFIX}")) if path.is_file()]
    return {path.stem: path.read_text("utf-8", "replace") for path in markers if not (run / path.stem).is_dir()}


def study_folders(run: Path) -> list[Path]:
    def is_study(folder: Path) -> bool:
        return any((folder / name).exists() for name in [NOTEBOOK, *(f"{table}.parquet" for table in SCHEMAS)])

    if is_study(run):
        return [run]
    return sorted(folder for folder in run.glob("[!.]*") if folder.is_dir() and is_study(folder))


def read_study(folder: Path) -> Tables:
    """Its tables, unless one is damaged or they do not belong together."""
    read = {name: _read_table(folder / f"{name}.parquet", schema) for name, schema in SCHEMAS.items()}
    tables = {name: table.to_pandas() for name, table in read.items()}
    if problem := _mixed(folder, read) or _incomplete(tables):
        raise UsageError(f"{folder} is damaged: {problem}")
    return tables


def _mixed(folder: Path, tables: Mapping[str, pa.Table]) -> str:
    contents = tables["provenance"].schema.metadata.get(_CONTENTS_KEY)  # older runs have none
    for name, table in tables.items():
        if (folder / f"{name}.parquet").exists() and table.schema.metadata.get(_CONTENTS_KEY) != contents:
            return f"{name}.parquet and provenance.parquet come from different runs"
        if contents and len(table) != (due := json.loads(contents)["rows"].get(name, 0)):
            return f"{name}.parquet has {len(table):,} rows, and was stored with {due:,}"
    return ""


def _incomplete(tables: Tables) -> str:
    """What the tables' own rows show, which is all that there is to go by in an older run."""

    def keys(rows: pd.DataFrame, *columns: str) -> set[tuple]:
        return set(rows[["study", "experiment", *columns]].drop_duplicates().itertuples(index=False, name=None))

    samples, outcomes, provenance = tables["samples"], tables["outcomes"], tables["provenance"]
    listed = provenance[provenance.key == "cases"]
    cases = {(row.study, row.experiment, case) for row in listed.itertuples() for case in json.loads(row.value)}
    if provenance.empty:
        return "provenance.parquet has no rows"
    if keys(outcomes, "case") != cases:
        return "outcomes.parquet does not hold the cases that provenance.parquet lists"
    if not keys(listed[listed.value == "[]"]) <= keys(tables["checks"]) <= keys(listed):
        return "checks.parquet does not hold the experiments that provenance.parquet lists"
    row = ("case", "variant", "worker")
    timed = keys(samples[samples.variant != CONTROL], *row)
    if not keys(outcomes[outcomes.status == "ok"], *row) <= timed <= keys(outcomes, *row):
        return "samples.parquet does not hold the timings that outcomes.parquet lists"
    return ""


def _read_table(path: Path, schema: pa.Schema) -> pa.Table:
    if not path.exists() and path.stem in OPTIONAL_TABLES:
        return schema.empty_table()
    if not path.exists():
        raise UsageError(f"{path} is missing")
    try:
        table = pq.ParquetFile(path, page_checksum_verification=True).read()
        table.validate(full=True)
    except (OSError, ValueError, pa.ArrowException) as error:
        raise UsageError(f"{path} is damaged: {' '.join(str(error).split())}") from None
    version = (table.schema.metadata or {}).get(_VERSION_KEY, b"")
    if not version.isdigit():
        raise UsageError(f"{path} has no opstudy format version: it is damaged, or another program wrote it")
    if int(version) > FORMAT_VERSION:
        raise UsageError(f"{path} has format {int(version)} and this opstudy reads up to {FORMAT_VERSION}: upgrade it")
    absent = [field for field in schema if field.name not in table.column_names]
    if missing := [field.name for field in absent if field.name not in _ADDED_COLUMNS]:
        raise UsageError(f"{path} is damaged: it lacks the columns {', '.join(missing)}")
    for field in absent:
        table = table.append_column(field, pa.array([_BLANKS.get(field.type)] * len(table), field.type))
    return table


def as_stored(value: Any, is_users: bool = False) -> Any:
    """Provenance without private values. In what a probe returned, and in parameters, every part is the user's."""
    if isinstance(value, Mapping):
        return {
            label(key) if is_users else key: item
            if key in _NOT_SCRUBBED and not is_users
            else as_stored(item, is_users or key in ("values", "parameters"))
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [as_stored(item, is_users) for item in value]
    return scrub(value) if isinstance(value, str) else label(value) if is_users else value
