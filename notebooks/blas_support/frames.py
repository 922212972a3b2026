"""The BLAS study's DataFrames. A variant's name is its library and its setting, such as "MKL, 1 thread"."""

import itertools
from collections.abc import Sequence

import pandas as pd

from blas_support.kernels import AVX2, AVX512, NO_AVX
from blas_support.libraries import ALL_THREADS, ONE_THREAD, THREADS
from opstudy import Results, interval

FACTORS = ["gap", "threads", "kernel", "library"]
_ENDS = {"value": "", "low": "_low", "high": "_high"}


def with_libraries(rows: pd.DataFrame) -> pd.DataFrame:
    """Add the two halves of each variant's name as columns."""
    halves = [name.partition(", ") for name in rows.variant]
    return rows.assign(library=[half[0] for half in halves], setting=[half[2] for half in halves])


def as_read(results: Results, experiment: str) -> pd.DataFrame:
    """For each variant: the `kernel` that its workers read, and a `note` with the version and threads too.

    The note of a variant that never ran says why.
    """
    rows = results.select(experiment).drop_duplicates("variant").set_index("variant")
    readings = results.readings.query("experiment == @experiment")
    probed = readings.reindex(columns=["variant", "probe_kernel", "probe_note"]).dropna()
    read = probed.groupby("variant").agg(lambda texts: " or ".join(texts.unique())).reindex(rows.index).astype(object)
    notes = [message if pd.isna(note) else note for note, message in zip(read.probe_note, rows.message, strict=True)]
    return pd.DataFrame({"kernel": read.probe_kernel.dropna(), "note": pd.Series(notes, rows.index)}, rows.index)


def by_case(rows: pd.DataFrame, column: str) -> pd.DataFrame:
    """A row for each variant, and for each case a figure with its interval, or else the status."""
    table = pd.DataFrame(index=pd.Index(rows.variant.unique(), name="variant"))
    for label, own in rows.set_index("variant").groupby("label", sort=False):
        table[label] = own[column].astype(object).where(own.status == "ok", own.status)
        table[[f"{label}_low", f"{label}_high"]] = own[[f"{column}_low", f"{column}_high"]]
    return table.reset_index()


def gaps(results: Results, experiments: Sequence[str]) -> pd.DataFrame:
    """Each library against each other one, in every case in which both were right, on equal threads."""
    parts = []
    for experiment, setting in itertools.product(experiments, THREADS):
        rivals = [name for name in results.select(experiment).variant.unique() if name.endswith(f", {setting}")]
        parts += [results.against(over, experiment, variants=rivals).assign(experiment=experiment) for over in rivals]
    pairs = with_libraries(pd.concat(parts, ignore_index=True))
    pairs["over_library"] = [name.partition(", ")[0] for name in pairs.over]
    return pairs.query("status == 'ok' and over_status == 'ok' and variant != over")


def widest(pairs: pd.DataFrame) -> pd.Series:
    """The greatest speed-up. A case that has no verdict counts only if no case has one."""
    return pairs.sort_values(["is_evidence", "speedup"]).iloc[-1]


def best_case_for(published: float, pairs: pd.DataFrame) -> pd.Series:
    """The row that settles a claim about "some" case: one that bears it out, or one that might, or the widest."""
    bar = published**0.5  # what `Study.claim` asks of an interval
    bears_out = pairs[(pairs.verdict == "faster") & (pairs.speedup_low >= bar)]
    might = pairs[pairs.speedup_high >= bar]
    return widest(next(rows for rows in (bears_out, might, pairs) if len(rows)))


def split(results: Results, experiment: str) -> pd.DataFrame:
    """The fastest library's lead over each other one, as the product of three factors. The experiment has one case.

    Each factor is taken within a worker, so that it has an interval of its own.
    """
    rows = results.select(experiment).query("status == 'ok'")
    seconds = results.readings.query("experiment == @experiment").pivot(index="worker", columns="variant").seconds
    right = with_libraries(rows).groupby("library", sort=False).setting.agg(set)
    usable = [library for library, settings in right.items() if settings >= set(THREADS)]
    if len(usable) < 2:
        return pd.DataFrame()
    fastest = min(usable, key=lambda library: rows.set_index("variant").seconds[f"{library}, {ALL_THREADS}"])

    def steps(library: str) -> list[pd.Series]:
        held = AVX2 if AVX2 in right[library] else ONE_THREAD
        return [seconds[f"{library}, {setting}"] for setting in (ALL_THREADS, ONE_THREAD, held)]

    table = {}
    for library in (name for name in usable if name != fastest):
        whole, serial, level = (slow / fast for slow, fast in zip(steps(library), steps(fastest), strict=True))
        ratios = dict(zip(FACTORS, [whole, whole / serial, serial / level, level], strict=True))
        row = {name + _ENDS[end]: value for name in FACTORS for end, value in interval(ratios[name]).items()}
        unheld = " and ".join(name for name in (fastest, library) if AVX2 not in right[name])
        table[f"{fastest} over {library}"] = row | {"not held to AVX2": unheld or None}
    return pd.DataFrame.from_dict(table, orient="index").reset_index(names="libraries")


def width_gains(results: Results, experiments: dict[str, str]) -> pd.DataFrame:
    """What each step up in width gains, in each library. `experiments` gives each experiment's operation."""
    parts = []
    for experiment, operation in experiments.items():
        kernel = as_read(results, experiment).kernel
        for library in with_libraries(results.select(experiment)).library.unique():
            for narrow, wide in itertools.pairwise([NO_AVX, AVX2, AVX512]):
                over, variant = f"{library}, {narrow}", f"{library}, {wide}"
                pair = results.against(over, experiment, variants=[variant])
                about = {"operation": f"{operation} in {library}", "step": f"{wide} over {narrow}"}
                parts.append(pair.assign(**about, kernels=f"{kernel[variant]} over {kernel[over]}"))
    return pd.concat(parts, ignore_index=True)


def withheld(rows: pd.DataFrame) -> str:
    """For a caption: why some of these figures cannot be trusted. It is empty if all can."""
    timed = rows[rows.status == "ok"]
    reasons = timed.reason_withheld[timed.reason_withheld != ""]
    if reasons.empty:
        return ""
    return f"Do not rely on {'these' if len(reasons) == len(timed) else 'all of these'} figures ({reasons.iloc[0]})."


def cautions(results: Results, experiment: str) -> str:
    """For a caption: whether an experiment's times can be trusted, and which variants have none."""
    rows = results.select(experiment)
    untimed = rows.query("status != 'ok'").groupby("status").variant.unique()
    missing = [f"Not drawn, with the status {status}: {'; '.join(names)}." for status, names in untimed.items()]
    return " ".join([withheld(rows), *missing]).strip()
