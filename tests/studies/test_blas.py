"""The BLAS study: its checks, its reading of kernels, its arithmetic, and a run with the real libraries."""

import json
import os
import re
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import pytest
from nbclient import NotebookClient

import opstudy
from blas_support import frames, kernels, libraries, operations
from opstudy import Results, Study, UsageError, cli, environments, store
from opstudy.checking import tolerances
from opstudy.system import machine

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_one_wrong_element_of_a_product_is_found(dtype):
    np.random.seed(0)
    a, b = operations.two_matrices(300, dtype)
    product, expected = a @ b, operations.product_on_signs(a, b).astype(dtype)
    operations.is_the_product(product, expected)
    product[123, 45] += 0.01 * product.std()
    for wrong in (product, np.zeros_like(product), b @ a, (a @ b).astype("float16"), a @ b * np.nan, a[1:]):
        with pytest.raises(AssertionError):
            operations.is_the_product(wrong, expected)


def test_the_checks_have_the_tolerances_of_the_scaled_rule():
    assert {dtype: tolerances._PRECISIONS[dtype].scaled for dtype in ("float32", "float64")} == operations.TOLERANCES


@pytest.mark.parametrize("side", [7, 8.5, "64", True])
def test_a_bad_side_is_refused(side):
    with pytest.raises(UsageError, match="side must be a whole number of at least 8"):
        Study("blas").plan(operations.MATMUL, [{"n": side, "dtype": "float32"}])


def test_only_the_lower_factor_passes():
    np.random.seed(0)
    (a,) = operations.positive_definite(8, "float64")
    lower, expected = np.linalg.cholesky(a), operations.matrix_on_signs(a)
    operations.is_the_factor(lower, expected)
    for wrong in (lower.T, lower[:, ::-1], np.diag(np.diag(lower))):
        with pytest.raises(AssertionError):
            operations.is_the_factor(wrong, expected)


@pytest.mark.parametrize(
    ("width", "names"),
    [
        ("AVX-512", "SkylakeX Cooperlake SapphireRapids skx zen4 AVX512 X86_V4 AVX512_SKX avx512_core avx10_1_512"),
        ("AVX2", "Haswell Zen zen3 haswell AVX2 X86_V3 FMA3__AVX2 avx2_vnni"),
        ("no AVX", "Prescott Katmai generic DEFAULT baseline(X86_V2) sse41 SSE4.2"),
        ("", "default unnamed neoversen1 Sandybridge"),
    ],
)
def test_a_kernel_name_gives_its_width(width, names):
    assert {kernels.width_of(name) for name in names.split()} == {width}


def test_mkl_names_its_instructions():
    for processor, expected in {
        "Intel(R) Advanced Vector Extensions 512 (Intel(R) AVX-512) enabled processors": "AVX-512",
        "Intel(R) Advanced Vector Extensions 2 (Intel(R) AVX2) enabled processors": "AVX2",
        "Intel(R) Architecture processors": "default",
    }.items():
        assert kernels.mkl_instructions(processor) == expected


@pytest.fixture
def lopsided(made_up):
    """BLIS takes its generic kernel, which is 5 times as slow; OpenBLAS gains 2 from AVX-512; MKL ignores switches."""
    seconds = {
        "OpenBLAS": {"all threads": 1, "1 thread": 2, "AVX2": 4, "AVX-512": 2, "no AVX": 16},
        "MKL": {"all threads": 2.5, "1 thread": 5},
        "BLIS": {"all threads": 24, "1 thread": 24, "AVX2": 4.8, "AVX-512": 2.4, "no AVX": 24},
        "torch": {},
    }
    timings = {
        f"{library}, {setting}": [by_setting[setting]] * 2 if setting in by_setting else "unsupported"
        for library, by_setting in seconds.items()
        for setting in seconds["BLIS"]
    }
    tables = made_up({8: timings}).tables
    chosen = {"OpenBLAS": "SkylakeX", "MKL": "default", "BLIS": "generic"}
    readings = [
        {"case": json.dumps({"n": 8}), "variant": name, "worker": 0, "values": {"kernel": kernel, "note": kernel}}
        for name in timings
        if (kernel := chosen.get(name.partition(",")[0]))
    ]
    tables = store.concatenate([tables, store.build_tables("study", "experiment", {}, {"readings": readings})])
    return Results({name: rows.assign(experiment="matmul") for name, rows in tables.items()})


def test_a_gap_is_split_into_its_factors(lopsided):
    split = frames.split(lopsided, "matmul")
    assert list(split.libraries) == ["OpenBLAS over MKL", "OpenBLAS over BLIS"]
    np.testing.assert_allclose(split[frames.FACTORS], [[2.5, 1, 2, 1.25], [24, 2, 10, 1.2]])
    assert split["not held to AVX2"].fillna("").tolist() == ["MKL", ""]


def test_the_frames_follow_the_figures(lopsided):
    kernel = frames.as_read(lopsided, "matmul").kernel.dropna()
    assert {name.partition(",")[0] for name in kernel[kernel.map(kernels.is_generic)].index} == {"MKL", "BLIS"}
    gaps = frames.gaps(lopsided, ["matmul"])
    widest = frames.widest(gaps)
    assert (widest.variant, widest.over) == ("OpenBLAS, all threads", "BLIS, all threads")
    assert gaps.query("library == 'MKL' and over_library == 'OpenBLAS'").speedup.tolist() == pytest.approx([0.4, 0.4])
    gains = frames.width_gains(lopsided, {"matmul": "matmul"}).dropna(subset="speedup")
    assert gains.operation.tolist() == ["matmul in OpenBLAS"] * 2 + ["matmul in BLIS"] * 2
    assert gains.speedup.tolist() == pytest.approx([4, 2, 5, 2])
    assert frames.cautions(lopsided, "matmul").startswith("Not drawn, with the status unsupported: MKL, AVX2;")


def test_a_disturbed_run_is_named_in_captions_even_without_its_baseline(made_up):
    results = made_up({8: {"OpenBLAS, 1 thread": "unsupported", "torch, 1 thread": [1, 1]}}, busy_workers=[0, 1])
    assert frames.cautions(results, "experiment").startswith("Do not rely on these figures (other processes used")
    assert frames.split(results, "experiment").empty


def test_the_claim_is_judged_on_the_case_that_could_bear_it_out():
    cases = {
        "bears it out": (5, 4, 6, "faster", True),
        "too wide": (9, 0.5, 160, "unclear", True),
        "large but disturbed": (12, 11, 13, "unclear", False),
        "widest lead": (1.5, 1.4, 1.6, "faster", True),
        "slower": (0.5, 0.4, 0.6, "slower", True),
        "small and disturbed": (2, 1.9, 2.1, "unclear", False),
    }
    pairs = pd.DataFrame(cases, ["speedup", "speedup_low", "speedup_high", "verdict", "is_evidence"]).T.infer_objects()
    assert [frames.best_case_for(10, pairs.iloc[start:]).name for start in range(len(cases))] == list(cases)


def test_a_width_is_timed_only_if_the_cpu_has_it_and_the_library_confirms_it(monkeypatch):
    monkeypatch.setattr(libraries, "cpu_flags", lambda: {"sse4_2", "avx2", "fma"})
    reading = {"library": "OpenBLAS", "kernel": "Haswell", "note": "as read"}

    def prepare(name, setting):
        library = libraries.Library(name, lambda *_: reading, environments.Environment("python"))
        return library.variant(abs, setting).prepare(1)

    assert prepare("OpenBLAS", "AVX2") == (1,)
    for name, setting, reason in [
        ("OpenBLAS", "AVX-512", "this CPU has no AVX-512"),
        ("OpenBLAS", "no AVX", "the switch to no AVX was not confirmed"),
        ("MKL", "1 thread", "NumPy loaded OpenBLAS in place of MKL"),
    ]:
        with pytest.raises(NotImplementedError, match=reason):
            prepare(name, setting)


def run_all(*, before, after):
    """As JupyterLab would, with a cell added after the parameters and one at the end."""
    notebook = nbformat.read(ROOT / "notebooks/blas.ipynb", as_version=4)
    notebook.cells.insert(2, nbformat.v4.new_code_cell(before))
    notebook.cells.append(nbformat.v4.new_code_cell(after))
    NotebookClient(notebook, resources={"metadata": {"path": ROOT / "notebooks"}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []
    return json.loads(outputs[-1].text)


NO_INSTALLER = """
from opstudy import environments
environments.from_conda = lambda *_: environments.Environment(missing="there is no installer")
"""
PRINT_FACTS = """
facts = study.results.provenance.query("experiment == ''").set_index("key").value.map(json.loads).to_dict()
print(json.dumps(facts | {"rates": rates("matmul").rate.tolist()}))
"""


@pytest.mark.slow
@pytest.mark.extras
def test_the_released_timings_give_the_released_findings():
    replay = f"""
import opstudy.comparison
stored = opstudy.load({str(ROOT / "tests/released/a554f1f/blas")!r}).tables
opstudy.comparison.compare = lambda variants, experiment, **_: opstudy.Results(
    {{name: rows[rows.experiment == experiment] for name, rows in stored.items()}}
)
"""
    facts = run_all(before=NO_INSTALLER + replay, after=PRINT_FACTS)
    tenfold, avx512 = facts["claims"]
    # The figures are the release's. Today's estimator moves them a little.
    assert tenfold["outcome"] == "not reproduced"
    assert float(tenfold["measured"].partition("×")[0]) == pytest.approx(1.15, rel=0.1)
    assert (avx512["outcome"], avx512["measured"]) == ("not measured", "not measured: this CPU has no AVX-512")
    assert facts["conclusion"].startswith("Yes. ")
    widest = re.search(r"“torch, all threads” is (\S+)× \S+ as fast as “BLIS, all threads”", facts["conclusion"])
    assert [float(widest[1]), facts["rates"][0]] == pytest.approx([58.4, 10.9], rel=0.1)


@pytest.mark.slow
@pytest.mark.extras
def test_without_an_installer_torch_is_still_measured():
    facts = run_all(before=NO_INSTALLER + "preset, sides = 'smoke', [16]", after=PRINT_FACTS)
    assert facts["claims"][0]["outcome"] == "not measured"
    assert "there is no installer" in facts["claims"][0]["measured"]
    assert "fewer than two libraries ran" in facts["conclusion"]
    assert np.isfinite(facts["rates"]).tolist() == ([False] * 6 + [True] * 2) * 2


@pytest.mark.slow
@pytest.mark.extras
def test_with_the_real_libraries(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BLIS_ARCH_TYPE", "penryn")
    assert cli.main(["report", "blas", "--preset", "smoke", "--run", "r"]) == 0
    results, page = opstudy.load("data/results/r"), Path("reports/r/blas.html").read_text()
    if "needs micromamba" in page and not os.environ.get("CI"):
        pytest.skip("needs micromamba, mamba or conda")
    assert set(results.summary.status) <= {"ok", "unsupported"}
    assert "This shell sets BLIS_ARCH_TYPE=penryn" in page
    readings = frames.with_libraries(results.readings.query("experiment in ['matmul', 'matrix-vector', 'Cholesky']"))
    assert (len(readings), set(readings.status)) == (8 * (4 + 2 + 2), {"ok"})
    for row in readings.itertuples():
        assert row.probe_library == row.library or row.library == "torch"
        assert row.probe_threads == (1 if row.setting == "1 thread" else machine.default_threads())
        assert row.probe_kernel not in ("penryn", "unnamed")
        assert row.probe_note in page
    released = opstudy.load(ROOT / "tests/released/a554f1f/blas").summary
    names = [set(zip(rows.experiment, rows.variant, strict=True)) for rows in (results.summary, released)]
    assert names[0] == names[1]

    flags, status = machine.identity()["cpu_flags"], results.summary.set_index(["experiment", "variant"]).status
    held = {"matmul kernels": ["OpenBLAS", "BLIS"], "softmax": ["torch", "NumPy"], "inference": ["oneDNN"]}
    for width, flag in {"no AVX": "sse4_2", "AVX2": "avx2", "AVX-512": "avx512vl"}.items():
        found = {status.to_dict()[name, f"{library}, {width}"] for name in held for library in held[name]}
        assert found == {"ok" if flag in flags else "unsupported"}, width
    assert ("this CPU has no AVX-512" in page) == ("avx512vl" not in flags)
