"""The BLAS study's DataFrames. A variant's name is its library and its setting, such as "MKL, 1 thread"."""

import itertools
from collections.abc import Sequence

import pandas as pd

from blas_support.kernels import AVX2, AVX512, NO_AVX
from blas_support.libraries import ALL_THREADS, ONE_THREAD, THREADS
from opstudy import Results, interval

FACTORS = ["gap", "threads", "kernel", "library"]


def with_libraries(rows: pd.DataFrame) -> pd.DataFrame:
    """Add the two halves of each variant's name, as the columns `library` and `setting`."""
    libraries = [_library_of(name) for name in rows.variant]
    settings = [_setting_of(name) for name in rows.variant]
    return rows.assign(library=libraries, setting=settings)


def _library_of(variant: str) -> str:
    return variant.partition(", ")[0]


def _setting_of(variant: str) -> str:
    return variant.partition(", ")[2]


def as_read(results: Results, experiment: str) -> pd.DataFrame:
    """Return a row for each variant: the `kernel` that its workers reported, and a `note` with version and threads.

    The note of a variant that never ran says why.
    """
    messages = results.select(experiment).drop_duplicates("variant").set_index("variant").message
    variants = messages.index

    readings = results.readings.query("experiment == @experiment")
    probed = readings.reindex(columns=["variant", "probe_kernel", "probe_note"]).dropna()
    reported = probed.groupby("variant").agg(lambda texts: " or ".join(texts.unique()))
    reported = reported.reindex(variants).astype(object)

    notes = [message if pd.isna(note) else note for note, message in zip(reported.probe_note, messages, strict=True)]
    return pd.DataFrame({"kernel": reported.probe_kernel.dropna(), "note": pd.Series(notes, variants)}, variants)


def by_case(rows: pd.DataFrame, column: str) -> pd.DataFrame:
    """Return a row for each variant, which holds for each case a figure with its interval, or else the status."""
    table = pd.DataFrame(index=pd.Index(rows.variant.unique(), name="variant"))
    for label, case_rows in rows.set_index("variant").groupby("label", sort=False):
        table[label] = case_rows[column].astype(object).where(case_rows.status == "ok", case_rows.status)
        table[[f"{label}_low", f"{label}_high"]] = case_rows[[f"{column}_low", f"{column}_high"]]
    return table.reset_index()


def gaps(results: Results, experiments: Sequence[str]) -> pd.DataFrame:
    """Compare each library with each other one on equal threads, in every case in which both were right."""
    comparisons = []
    for experiment, setting in itertools.product(experiments, THREADS):
        rivals = [name for name in results.select(experiment).variant.unique() if _setting_of(name) == setting]
        for baseline in rivals:
            comparisons.append(results.against(baseline, experiment, variants=rivals).assign(experiment=experiment))
    pairs = with_libraries(pd.concat(comparisons, ignore_index=True))
    pairs["over_library"] = [_library_of(name) for name in pairs.over]
    return pairs.query("status == 'ok' and over_status == 'ok' and variant != over")


def widest(pairs: pd.DataFrame) -> pd.Series:
    """Return the row with the greatest speed-up. A case that has no verdict counts only if no case has one."""
    return pairs.sort_values(["is_evidence", "speedup"]).iloc[-1]


def best_case_for(published: float, pairs: pd.DataFrame) -> pd.Series:
    """Return the row that settles a claim about "some" case: one that bears it out, or that might, or the widest."""
    threshold = published**0.5  # what `Study.claim` asks of an interval
    bears_it_out = pairs[(pairs.verdict == "faster") & (pairs.speedup_low >= threshold)]
    if len(bears_it_out):
        return widest(bears_it_out)
    might_bear_it_out = pairs[pairs.speedup_high >= threshold]
    if len(might_bear_it_out):
        return widest(might_bear_it_out)
    return widest(pairs)


def split(results: Results, experiment: str) -> pd.DataFrame:
    """Split the fastest library's lead over each other one into three factors. The experiment has one case.

    Each factor is taken within a worker, so that it has an interval too.
    """
    right_rows = results.select(experiment).query("status == 'ok'")
    right_settings = with_libraries(right_rows).groupby("library", sort=False).setting.agg(set)
    libraries = [library for library, settings in right_settings.items() if settings >= set(THREADS)]
    if len(libraries) < 2:
        return pd.DataFrame()
    seconds = right_rows.set_index("variant").seconds
    fastest = min(libraries, key=lambda library: seconds[f"{library}, {ALL_THREADS}"])
    by_worker = results.readings.query("experiment == @experiment").pivot(index="worker", columns="variant").seconds

    def worker_seconds(library: str) -> pd.DataFrame:
        """Return its times as the differences between libraries are taken away, one after the other."""
        same_kernel = AVX2 if AVX2 in right_settings[library] else ONE_THREAD
        settings = {"as_is": ALL_THREADS, "same_threads": ONE_THREAD, "same_kernel": same_kernel}
        return pd.DataFrame({step: by_worker[f"{library}, {setting}"] for step, setting in settings.items()})

    rows = []
    for library in libraries:
        if library == fastest:
            continue
        factors = _factors(worker_seconds(library) / worker_seconds(fastest))
        not_held = " and ".join(name for name in (fastest, library) if AVX2 not in right_settings[name])
        rows.append({"libraries": f"{fastest} over {library}", **factors, "not held to AVX2": not_held or None})
    return pd.DataFrame(rows)


def _factors(leads: pd.DataFrame) -> dict[str, float]:
    """Return the gap and its three factors, each with its interval, from one library's leads in each worker."""
    ratios_by_factor = {
        "gap": leads.as_is,
        "threads": leads.as_is / leads.same_threads,
        "kernel": leads.same_threads / leads.same_kernel,
        "library": leads.same_kernel,
    }
    columns: dict[str, float] = {}
    for factor, ratios in ratios_by_factor.items():
        value, low, high = interval(ratios)
        columns |= {factor: value, f"{factor}_low": low, f"{factor}_high": high}
    return columns


def width_gains(results: Results, experiments: dict[str, str]) -> pd.DataFrame:
    """Return what each step up in vector width gains, in each library. `experiments` names each one's operation."""
    comparisons = []
    for experiment, operation in experiments.items():
        kernel_of = as_read(results, experiment).kernel
        for library in with_libraries(results.select(experiment)).library.unique():
            for narrow, wide in itertools.pairwise([NO_AVX, AVX2, AVX512]):
                baseline, variant = f"{library}, {narrow}", f"{library}, {wide}"
                comparison = results.against(baseline, experiment, variants=[variant]).assign(
                    operation=f"{operation} in {library}",
                    step=f"{wide} over {narrow}",
                    kernels=f"{kernel_of[variant]} over {kernel_of[baseline]}",
                )
                comparisons.append(comparison)
    return pd.concat(comparisons, ignore_index=True)


def withheld(rows: pd.DataFrame) -> str:
    """Return a caption's sentence on why some of these figures cannot be trusted. It is empty if all can."""
    timed = rows[rows.status == "ok"]
    reasons = timed.reason_withheld[timed.reason_withheld != ""]
    if reasons.empty:
        return ""
    which = "these" if len(reasons) == len(timed) else "all of these"
    return f"Do not rely on {which} figures ({reasons.iloc[0]})."


def cautions(results: Results, experiment: str) -> str:
    """Return a caption's sentences on whether an experiment's times can be trusted, and which variants have none."""
    rows = results.select(experiment)
    untimed = rows.query("status != 'ok'").groupby("status").variant.unique()
    not_drawn = [f"Not drawn, with the status {status}: {'; '.join(names)}." for status, names in untimed.items()]
    return " ".join([withheld(rows), *not_drawn]).strip()
