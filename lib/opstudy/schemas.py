"""The columns of the stored tables. docs/format.md says what each means.

To add a column, list it in its table's schema and in `ADDED_COLUMNS`.
"""

import pyarrow as pa

FORMAT_VERSION = 1
VERSION_KEY = b"opstudy_format"

TEXT, _INTEGER, _FLOAT, _FLAG = pa.string(), pa.int64(), pa.float64(), pa.bool_()


def _schema(**columns: pa.DataType) -> pa.Schema:
    """Return the schema of a table. Every table starts with `study` and `experiment`."""
    return pa.schema({"study": TEXT, "experiment": TEXT, **columns}, metadata={VERSION_KEY: str(FORMAT_VERSION)})


SCHEMAS = {
    "samples": _schema(
        case=TEXT,
        variant=TEXT,
        worker=_INTEGER,
        group=_INTEGER,
        round=_INTEGER,
        calls=_INTEGER,
        pass_number=_INTEGER,
        seconds=_FLOAT,
        page_faults=_FLOAT,
        device_seconds=_FLOAT,
        lost_seconds=_FLOAT,
        discarded=_FLAG,
    ),
    "outcomes": _schema(
        case=TEXT,
        variant=TEXT,
        status=TEXT,
        message=TEXT,
        checked_against=TEXT,
        fallback=TEXT,
        traceback=TEXT,
        gpu_limits=TEXT,
        graph_break_reasons=TEXT,
        metrics=TEXT,
        timing_note=TEXT,
        worker=_INTEGER,
        group=_INTEGER,
        prepare_seconds=_FLOAT,
        first_call_seconds=_FLOAT,
        peak_bytes=_FLOAT,
        bytes=_FLOAT,
        copy_seconds=_FLOAT,
        other_cpu=_FLOAT,
        threads=_FLOAT,
        threads_used=_FLOAT,
        sustained_seconds=_FLOAT,
        gpu_mhz=_FLOAT,
        other_gpu=_FLOAT,
        other_gpu_processes=_FLOAT,
        compile_seconds=_FLOAT,
        graph_breaks=_FLOAT,
        recompiles=_FLOAT,
        max_error=_FLOAT,
        busy=_FLAG,
        gpu_busy=_FLAG,
        gpu_throttled=_FLAG,
        records_graph=_FLAG,
        ran_eagerly=_FLAG,
        unsettled=_FLAG,
        lost_time_known=_FLAG,
        caches_emptied=_FLAG,
    ),
    "checks": _schema(
        edge_case=TEXT,
        variant=TEXT,
        status=TEXT,
        message=TEXT,
        input=TEXT,
        checked_against=TEXT,
        fallback=TEXT,
        traceback=TEXT,
        expected=TEXT,
        actual=TEXT,
        variation=TEXT,
        script=TEXT,
    ),
    "variations": _schema(
        case=TEXT,
        variant=TEXT,
        kind=TEXT,
        status=TEXT,
        count=_INTEGER,
        message=TEXT,
    ),
    "provenance": _schema(
        key=TEXT,
        value=TEXT,
    ),
    "profile": _schema(
        case=TEXT,
        variant=TEXT,
        operator=TEXT,
        calls=_FLOAT,
        seconds=_FLOAT,
        share=_FLOAT,
        allocated_bytes=_FLOAT,
    ),
}
OPTIONAL_TABLES = ("profile", "variations")  # stored only if they have rows

# Older runs lack these, and read as if they were blank.
ADDED_COLUMNS = {
    "samples": {"pass_number", "device_seconds", "lost_seconds"},
    "outcomes": {
        "traceback",
        "gpu_limits",
        "graph_break_reasons",
        "metrics",
        "gpu_mhz",
        "other_gpu",
        "other_gpu_processes",
        "compile_seconds",
        "graph_breaks",
        "recompiles",
        "max_error",
        "gpu_busy",
        "gpu_throttled",
        "records_graph",
        "ran_eagerly",
        "timing_note",
        "threads_used",
        "sustained_seconds",
        "unsettled",
        "lost_time_known",
        "caches_emptied",
    },
    "checks": {"traceback", "expected", "actual", "variation", "script"},
}


def blank(column: pa.Field) -> str | bool | None:
    """Return the value of a cell that was not filled in."""
    if column.type == TEXT:
        return ""
    if column.type == _FLAG:
        return False
    return None
