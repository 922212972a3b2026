"""Parquet in and out. The format is described in docs/format.md."""

import contextlib
import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from opstudy.errors import UsageError
from opstudy.system import files
from opstudy.system.privacy import scrub

Tables = dict[str, pd.DataFrame]

FORMAT_VERSION = 1
RESULTS = Path("data/results")
LOCK = ".lock"
NOTEBOOK = "notebook.ipynb"
_EXAMPLE = "example"  # the one run that is tracked
_VERSION_KEY = b"opstudy_format"
_FAILED_SUFFIX = ".failed"
_FINISHED = ".finished"  # experiments whose study is not stored yet
_LONGEST_MESSAGE = 1000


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
        for row in filled:
            for column in {"message", "input", "traceback", "expected", "actual", "graph_break_reasons"} & row.keys():
                row[column] = scrub(row[column].encode(errors="replace").decode())[:_LONGEST_MESSAGE]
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
    with files.staging(run) as folder:
        for name, schema in SCHEMAS.items():
            rows = tables[name][tables[name].study == study]
            if rows.empty and name in OPTIONAL_TABLES:
                continue
            table = pa.Table.from_pandas(rows, schema, preserve_index=False).replace_schema_metadata(schema.metadata)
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
    return {name: _read_table(folder / f"{name}.parquet", schema) for name, schema in SCHEMAS.items()}


def _read_table(path: Path, schema: pa.Schema) -> pd.DataFrame:
    if not path.exists() and path.stem in OPTIONAL_TABLES:
        return schema.empty_table().to_pandas()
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
    return table.to_pandas()


def as_stored(value: Any) -> Any:
    """Provenance without private details. The user's own labels stay, since they must match the other tables."""
    if isinstance(value, Mapping):
        return {
            key: item if key in ("variants", "cases", "variant", "case") else as_stored(item)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [as_stored(item) for item in value]
    return scrub(value) if isinstance(value, str) else value
