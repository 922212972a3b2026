"""The BLAS study: its checks, its reading of kernels, its arithmetic, and a run with the real libraries."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import opstudy
from opstudy import cli, store
from opstudy.results import Results
from opstudy.studies.blas import findings, kernels, variants, work
from opstudy.system import machine


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_one_wrong_element_of_a_product_is_found(dtype):
    np.random.seed(0)
    a, b = work.two_matrices(300, dtype)
    product, expected = a @ b, work.product_on_signs(a, b).astype(dtype)
    work.is_the_product(product, expected)
    product[123, 45] += 0.01 * product.std()
    for wrong in (product, np.zeros_like(product), b @ a, (a @ b).astype("float16")):
        with pytest.raises(AssertionError):
            work.is_the_product(wrong, expected)


def test_only_the_lower_factor_passes():
    np.random.seed(0)
    (a,) = work.positive_definite(8, "float64")
    lower, expected = work.cholesky(a), work.matrix_on_signs(a)
    work.is_the_factor(lower, expected)
    for wrong in (lower.T, lower[:, ::-1], np.diag(np.diag(lower))):
        with pytest.raises(AssertionError):
            work.is_the_factor(wrong, expected)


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
        f"{library}, {setting}": [own[setting]] * 2 if setting in own else "unsupported"
        for library, own in seconds.items()
        for setting in seconds["BLIS"]
    }
    tables = made_up({8: timings}).tables
    chosen = {"OpenBLAS": "SkylakeX", "MKL": "default", "BLIS": "generic"}
    readings = [
        {"case": json.dumps({"n": 8}), "variant": name, "values": {"kernel": kernel, "note": kernel}}
        for name in timings
        if (kernel := chosen.get(name.partition(",")[0]))
    ]
    tables = store.concatenate([tables, store.build_tables("study", "experiment", {}, {"readings": readings})])
    return Results({name: rows.assign(experiment="matmul") for name, rows in tables.items()})


def test_a_gap_is_split_into_its_factors(lopsided):
    _, _, mkl, blis = findings.split(lopsided).text.splitlines()
    assert [word for word in blis.split() if "×" in word] == ["24.0×", "2.00×", "10.0×", "1.20×"]
    assert [word for word in mkl.split() if "×" in word] == ["2.50×", "1.00×", "2.00×", "1.25×"]
    assert "with the kernel of MKL, which could not be held" in mkl


def test_findings_follow_the_figures(lopsided):
    flagged = [note.partition(" (")[0] for note in findings.warnings(lopsided) if note.startswith("Generic")]
    assert flagged == ["Generic kernel in MKL", "Generic kernel in BLIS"]
    assert "“OpenBLAS, AVX-512” is 2.00× (2.00–2.00) as fast as “OpenBLAS, AVX2”" in findings.widths(lopsided)[1]
    assert "24.0× (24.0–24.0): OpenBLAS (SkylakeX) over BLIS (generic)" in findings.widest_gap(lopsided)
    claim = findings.tenfold(lopsided)
    assert (claim["measured"][:14], claim["holds"]) == ("At most 0.400×", False)
    gains = findings.gain_of_avx512(lopsided)["measured"]
    assert gains == "operation in OpenBLAS 2.00× (2.00–2.00); operation in BLIS 2.00× (2.00–2.00)"
    assert variants.GIGAFLOPS["matmul"](n=1000) == 2


@pytest.mark.extras
def test_with_the_real_libraries(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BLIS_ARCH_TYPE", "penryn")
    assert cli.main(["report", "blas", "--preset", "smoke", "--run", "r"]) == 0
    results, page = opstudy.load("data/results/r"), Path("reports/r/index.html").read_text()
    if "needs micromamba" in page and not os.environ.get("CI"):
        pytest.skip("needs micromamba, mamba or conda")
    assert set(results.summary.status) <= {"ok", "unsupported"}
    assert "This shell sets BLIS_ARCH_TYPE=penryn" in page
    for name in variants.GIGAFLOPS:
        experiment = results._experiment(name, None)
        assert set(experiment.rows.status) == {"ok"}
        for row in experiment.rows.itertuples():
            (reading,), (library, setting) = experiment.readings(row.case, row.variant), row.variant.split(", ")
            assert reading["library"] == library or library == "torch"
            assert reading["threads"] == (1 if setting == "1 thread" else machine.default_threads())
            assert reading["kernel"] not in ("penryn", "unnamed")
            assert reading["note"] in page

    flags, status = machine.identity()["cpu_flags"], results.summary.set_index(["experiment", "variant"]).status
    held = {"matmul kernels": ["OpenBLAS", "BLIS"], "softmax": ["torch", "NumPy"], "inference": ["oneDNN"]}
    for width, flag in {"no AVX": "sse4_2", "AVX2": "avx2", "AVX-512": "avx512vl"}.items():
        found = {status.to_dict()[name, f"{library}, {width}"] for name in held for library in held[name]}
        assert found == {"ok" if flag in flags else "unsupported"}, width
    assert ("this CPU has no AVX-512" in page) == ("avx512vl" not in flags)
