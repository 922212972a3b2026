"""Time and peak memory of read_table, and of the whole layout study, against a table's size.

It needs about 11 GiB of memory and 7 GiB in the temporary folder. docs/tables.md explains the table.
"""

import argparse
import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

import opstudy
from opstudy.show import wording

COLUMNS = 50
LARGEST_CSV = 1_000_000
READ = """
import re, sys, time
from opstudy.tables import read_table
def status(key): return int(re.search(key + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
before, start = status("VmRSS"), time.process_time()
read_table(sys.argv[1])
print(time.process_time() - start, status("VmHWM") - before)
"""


def write_files(folder: Path, rows: int) -> list[Path]:
    """Write one random table in each format, and return the paths. Its last column is a target of zeros and ones."""
    columns = np.random.default_rng(0).random((COLUMNS, rows))
    columns[-1] = columns[-1].round()
    table = pa.table({f"x{position}": column for position, column in enumerate(columns)})
    paths = [folder / f"table.{suffix}" for suffix in ("npy", "parquet", "csv")]
    np.save(paths[0], columns.T)
    pyarrow.parquet.write_table(table, paths[1], use_dictionary=False)
    if rows > LARGEST_CSV:
        return paths[:2]
    pyarrow.csv.write_csv(table, paths[2])
    return paths


def time_reading(path: Path) -> tuple[float, float]:
    """Return the processor time and peak bytes of the median of three reads in fresh processes, without imports."""
    outputs = [subprocess.check_output([sys.executable, "-c", READ, path]).split() for _ in range(3)]
    return sorted((float(seconds), float(peak)) for seconds, peak in outputs)[1]


def describe(seconds: float, peak: float) -> str:
    return f"{wording.seconds(seconds)}, {wording.size(peak)}"


def time_study(path: Path, preset: str) -> str:
    """Time the whole command. Its memory is that of all its processes together, read five times a second."""
    command = [sys.executable, "-m", "opstudy", "report", "layout", "--run", "r", "--preset", preset]
    command += ["--params", f"table={path.name} target=-1 iterations=1 memory_gib=10"]
    start, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile() as log, psutil.Popen(command, cwd=path.parent, stdout=log, stderr=log) as child:
        while child.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                processes = [child, *child.children(recursive=True)]
                peak = max(peak, sum(process.memory_info().rss for process in processes))
            time.sleep(0.2)
        if child.returncode:
            log.seek(0)
            sys.exit(log.read().decode())
    seconds = time.perf_counter() - start
    failed = opstudy.load(path.parent / "data/results/r").summary.query("status != 'ok'")
    if len(failed):
        sys.exit(f"a study that drops variants is no measure of the whole: {set(failed.message)}")
    return describe(seconds, peak)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[60_000, 600_000, 6_000_000])
    parser.add_argument("--preset", default="smoke", help="of the layout study")
    parser.add_argument("--study-on", default="parquet", choices=["parquet", "npy"], help="the file that it reads")
    parser.add_argument("--no-study", action="store_true", help="time only the reading")
    arguments = parser.parse_args()
    print(f"| rows × {COLUMNS} | in memory | npy | parquet | CSV | layout study |")
    print("| --- " * 6 + "|")
    for rows in arguments.rows:
        with tempfile.TemporaryDirectory() as folder:
            paths = write_files(Path(folder), rows)
            cells = [describe(*time_reading(path)) for path in paths]
            if rows > LARGEST_CSV:
                cells.append(wording.MISSING)
            study_file = Path(folder, f"table.{arguments.study_on}")
            cells.append(wording.MISSING if arguments.no_study else time_study(study_file, arguments.preset))
        print(f"| {rows:,} | {wording.size(8 * COLUMNS * rows)} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
