"""Gather what the measuring processes report."""

import linecache
import statistics
from dataclasses import dataclass, field
from pathlib import Path

from opstudy.job import Job, Row, is_timed
from opstudy.stages.usage import Usage

_MOST_FRAMES = 5


@dataclass
class Record:
    samples: list[Row] = field(default_factory=list)
    checks: list[Row] = field(default_factory=list)
    profile: list[Row] = field(default_factory=list)
    processes: dict[int, Row] = field(default_factory=dict)
    readings: list[Row] = field(default_factory=list)
    failed: dict[int, set[str]] = field(default_factory=dict)
    checked: dict[tuple[int, str], Row] = field(default_factory=dict)
    costs: dict[tuple[int, str], float] = field(default_factory=dict)  # the seconds that one more pass would take
    libraries: dict[str, None] = field(default_factory=dict)  # worth importing once, before the forks
    usage: Usage = field(default_factory=Usage)
    _by_pass: dict[tuple[str, str, int], list[Row]] = field(default_factory=dict)

    @property
    def outcomes(self) -> list[Row]:
        """A row for each case, variant and worker."""
        return [_merged(rows) for rows in self._by_pass.values()]

    def add(self, job: Job, group: int, report: Row) -> None:
        index, task = report["task"], job.tasks[report["task"]]
        self.usage.add(report)
        if job.only_profiles:  # a variant that cannot be profiled keeps its status
            self.profile += [{"case": task.name, **row} for row in report.get("profile", [])]
            self.failed.setdefault(index, set()).update(report["rows"] if report.get("unfinished") else [])
            return
        place = {"case": task.name, "worker": job.worker, "group": group}
        self.libraries |= dict.fromkeys(report.get("libraries", []))
        for variant, row in report["rows"].items():
            if row.get("frames"):
                row["traceback"] = _traceback(row["frames"])
            if "reading" in row:
                self.readings.append({**place, "variant": variant, "values": row.pop("reading")})
            if task.edge_case:
                self.checks.append({"edge_case": task.name, "variant": variant, **row})
            else:
                self._by_pass.setdefault((task.name, variant, job.worker), []).append(
                    place | {"variant": variant} | row
                )
            if not is_timed(row) or report.get("unfinished"):
                self.failed.setdefault(index, set()).add(variant)
            elif not task.edge_case:
                self._remember(index, variant, row)
        self.samples += [place | {"pass_number": report["pass"]} | sample for sample in report.get("samples", [])]
        if "process" in report:
            self.processes[group] = report["process"]

    def _remember(self, index: int, variant: str, row: Row) -> None:
        passed = {key: row.get(key) for key in ("fingerprint", "status", "message", "checked_against", "is_off")}
        known = self.checked.setdefault((index, variant), passed)
        if known["fingerprint"] != passed["fingerprint"]:  # its output varies, so each process must check it in full
            known["fingerprint"] = None
        known["call_seconds"] = row.get("call_seconds")
        self.costs[index, variant] = row.get("cost_seconds", 0.0)


def _merged(passes: list[Row]) -> Row:
    """One-off costs are the first pass's. A worker has any pass's failure, and the load that half of them met."""
    timed = [row for row in passes if "busy" in row]
    merged = dict(passes[0])
    worst = max(passes, key=lambda row: (not is_timed(row), row["status"] == "wrong", row["status"] != "ok"))
    merged |= {key: worst.get(key, "") for key in ("status", "message", "traceback")}
    if timed:
        merged["busy"] = 2 * sum(row["busy"] for row in timed) >= len(timed)
        merged["other_cpu"] = statistics.fmean(row["other_cpu"] for row in timed)
    return merged


def _traceback(frames: list[tuple[str, int, str]]) -> str:
    lines = []
    for file, number, function in frames[-_MOST_FRAMES:]:
        place = "a cell" if "ipykernel" in file else Path(file).name
        lines += [f"In {function}, line {number} of {place}:", f"    {linecache.getline(file, number).strip()}"]
    return "\n".join(line for line in lines if line.strip())
