"""Find the cases that extra workers would help. This is the only look at the results before a comparison ends."""

from opstudy import store
from opstudy.analysis.experiment import read_studies
from opstudy.analysis.frame import machine_is_the_limit
from opstudy.records import Checked
from opstudy.stages import rows
from opstudy.stages.timing_log import TimingLog
from opstudy.system.progress import say


def find(checked: Checked, log: TimingLog) -> set[int]:
    """Return the cases whose verdict is still open. With a budget, any interval that can be narrowed counts."""
    job = log.job
    measurement = rows.measurement(checked, log)
    provenance = measurement.provenance | {"variants": [{"name": name} for name in job.variants]}
    so_far = {"samples": measurement.samples, "outcomes": measurement.outcomes}
    (experiment,) = read_studies(store.build_tables("study", "so far", so_far, provenance))["study"].experiments
    frame = experiment.rows
    names = set(frame.case[frame.can_narrow if job.budget else frame.is_open])
    has_intervals = frame.speedup_low.lt(frame.speedup_high).any()
    if job.budget and has_intervals and not names:
        reason = frame.reason_withheld.max() or machine_is_the_limit(int(frame.threads.max()))
        say(f"The budget was not spent: {reason}.")
    return {index for index, task in enumerate(job.tasks) if task.name in names and not task.edge_case}
