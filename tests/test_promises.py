"""What the releases documented keeps working. The files in released/ were written by them."""

import importlib
import inspect
import json
import operator
import re
import shutil
import subprocess
import sys
from pathlib import Path
from pkgutil import resolve_name

import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import opstudy
from opstudy import cli
from opstudy.run import notebooks

ROOT = Path(__file__).parents[1]
RELEASED = ROOT / "tests/released"

# A default of ... stands for any default.
SIGNATURES = {
    "compare": "variants, *, setup=None, cases=None, op=None, reference=None, check=None, metrics=None, "
    "edge_cases=None, backward=False, inference=False, preset='quick', device='cpu', hpu_mode='eager', threads=None, "
    "budget=None, seed=0, timeout=60, memory_gib=None, cache='warm', profile=False, private=False, "
    "study='comparison', experiment=None",
    "compare_layouts": "function, *arguments, **options",
    "compiled": "function, *, paste='', **options",
    "grid": "**axes",
    "interval": "values",
    "load": "folder",
    "load_ipython_extension": "shell",
    "scratch_folder": "",
    "snippet": "*functions",
    "Variant": "function=None, *, prepare=None, mutates=False, autocast=None, tolerance=None, needs=(), devices=(), "
    "memory=None, isolated=False, env=..., python=None, revision=None, probe=None, paste='', advice=''",
    "EdgeCase": "arguments, *, backward=None, upstream=None, check=None",
    "Op": "name, *, setup, variants=..., reference=None, check='scaled', cases=({},), edge_cases=..., "
    "gradient_cases=..., footprint=None",
    "Results.select": "self, experiment=None, *, where=None, variants=None, study=None",
    "Results.against": "self, over, experiment=None, *, where=None, variants=None, mean=False, study=None",
    "Results.plot": "self, experiment=None, *, x=None, y='speedup', where=None, variants=None, title=None, "
    "study=None, col=None, ax=None",
    "Results.assert_correct": "self, *variants, experiment=None, where=None, study=None",
    "Results.assert_not_slower": "self, variant, *, over=None, tolerance=0.05, experiment=None, where=None, study=None",
    "Results.save": "self, folder",
    "Results.to_html": "self, path",
    "Results.to_markdown": "self",
    "Study": "name, run_dir='', preset='quick', device='cpu', threads=None, seed=0, *, hpu_mode='eager', "
    "memory_gib=None, cache='warm'",
    "Study.compare": "self, experiment, variants, **options",
    "Study.compare_layouts": "self, experiment, function, *arguments, **options",
    "Study.plot": "self, experiment, **options",
    "Study.caption": "self, figure, text",
    "Study.table": "self, frame, caption='', formats=None",
    "Study.contrast": "self, experiment, variant, over, /, **case",
    "Study.say": "self, *sentences",
    "Study.source": "self, *shown",
    "Study.claim": "self, claim, published, measured, *, holds=None, differs=''",
    "Study.conclude": "self, sentence, *more",
    "Study.pick": "self, *, smoke, quick, full",
    "Study.plan": "self, op, cases",
    "Study.save": "self, run_dir=None, *, replace=False",
    "environments.with_packages": "name, requirements, *, inherit=True",
    "environments.from_conda": "name, packages",
    "environments.unavailable": "reason",
    "environments.Environment.variant": "self, function=None, **options",
    "environments.Environment.call": "self, function, *arguments",
    "environments.Environment.run": "self, code, *arguments",
    "ops.cummax.only": "*names",
    # The arguments of an operation's setup are its case keys.
    "ops.safe_softmax.setup": "shape, dtype='float32', dim=-1, mask='no mask'",
    "ops.attention_softmax.setup": "shape, dtype='float32'",
    "ops.cummax.setup": "shape, dim=-1, dtype='float32', values='prices'",
    "ops.corner_pooling.setup": "shape, dim=-2, direction='forward'",
    "ops.drawdown.setup": "shape",
    "ops.take_rows.setup": "rows, cols=50, batch=1000",
    "tables.read_table": "path, *, sheet='', header_line=None, skip_lines=(), keep_totals=False, delimiter='', "
    "decimal='', encoding='', date_order='', missing=(), text_columns=(), last_line=None, first_year=None, "
    "memory_gib=None",
    "tables.rand_health": "",
    "tables.sp500": "",
    "tables.oil": "",
    "kernels.cummax": "x, dim, *, reverse=False, skip_nan=False",
    "kernels.cummax_values": "x, dim, *, reverse=False, skip_nan=False",
    "kernels.safe_softmax": "x, dim, dtype=None, *, mask=None, scale=None",
    "kernels.take_rows": "table, indices",
    "kernels.truncated_softmax": "logits, *, temperature=1.0, top_k=None, top_p=None, min_p=None",
    "kernels.sample": "logits, *, temperature=1.0, top_k=None, top_p=None, min_p=None, generator=None",
    "kernels.generate": "model, /, *args, **kwargs",
}

ATTRIBUTES = {
    "Results": "answer summary samples checks provenance profile readings",
    "Study": "results colors memory_budget",
    "environments.Environment": "python missing",
}

# These are not documented, but users hold copies of the studies' support code, which uses them.
USED_BY_SUPPORT_CODE = {
    "analysis.intervals": "BAND Estimate.of",
    "errors": "require_choice require_whole_number",
    "layouts": "Conversion conversions converted",
    "show.wording": "counted listed ratio",
    "system.devices": "compile_backend",
    "system.machine": "has_cpp_compiler identity",
}

SUMMARY_COLUMNS = (
    "study experiment case case_n variant status message checked_against max_error metric_error "
    "seconds seconds_low seconds_high speedup speedup_low speedup_high verdict advice "
    "workers threads control other_cpu busy prepare_seconds first_call_seconds "
    "peak_bytes page_faults bytes bytes_per_second copy_seconds records_graph fallback "
    "compile_seconds graph_breaks graph_break_reasons recompiles ran_eagerly "
    "device_seconds device_seconds_low device_seconds_high device_speedup device_speedup_low device_speedup_high "
    "device_verdict launch_bound sustained_seconds timing_note"
)
COLUMNS = {
    "summary": SUMMARY_COLUMNS,
    "samples": "study experiment case case_n variant worker group round pass_number calls seconds page_faults "
    "device_seconds lost_seconds discarded",
    "checks": "study experiment edge_case variant status message traceback checked_against fallback input expected "
    "actual",
    "provenance": "study experiment key value",
    "profile": "study experiment case case_n variant operator calls seconds share allocated_bytes",
    "readings": "study experiment case case_n variant worker status seconds prepare_seconds first_call_seconds "
    "threads versions probe_length",
}

# The keys that serve reuse are left out: a run that lacks them is only measured again.
EXPERIMENT_KEYS = (
    "operation variants cases has_reference check backward inference modes preset workers more_workers budget device "
    "cache threads seed timeout memory_budget isolated_for_thread_pools isolated_for_state started elapsed_seconds "
    "git_commit machine virtual_machine processes readings"
)
STUDY_KEYS = (
    "parameters command machine notebook_digest library_digest private_digest elapsed_seconds claims conclusion "
    "explanatory"
)


def missing(names, among):
    """Return those of the space-separated names that are absent."""
    return [name for name in names.split() if name not in among]


@pytest.fixture(scope="module")
def measured():
    """Results from today's code, with a row in every table."""
    doubled = opstudy.Variant(lambda x: x + x, probe=lambda function, x: {"length": len(x)})
    return opstudy.compare(
        {"multiply": lambda x: x * 2, "add": doubled},
        setup=lambda n: (torch.randn(n),),
        cases=opstudy.grid(n=[8]),
        edge_cases={"ones": (torch.ones(2),)},
        metrics={"error": lambda actual, expected: float((actual - expected).abs().max())},
        profile=True,
        preset="smoke",
        threads=1,
    )


@pytest.mark.parametrize(("name", "released"), SIGNATURES.items(), ids=SIGNATURES)
def test_a_documented_signature_still_takes_the_same_calls(name, released):
    before = inspect.signature(eval(f"lambda {released}: None")).parameters
    now = inspect.signature(operator.attrgetter(name)(opstudy)).parameters
    for position, old in enumerate(before.values()):
        assert now[old.name].kind == old.kind
        if old.kind < old.KEYWORD_ONLY:
            assert list(now).index(old.name) == position
        if old.default is ...:
            assert now[old.name].default is not old.empty
        elif old.default is not old.empty:
            assert now[old.name].default == old.default
    added = [new for new in now.values() if new.name not in before]
    assert all(new.default is not new.empty or new.kind == new.VAR_POSITIONAL for new in added)


@pytest.mark.parametrize(("owner", "names"), ATTRIBUTES.items(), ids=ATTRIBUTES)
def test_a_documented_attribute_is_still_there(owner, names):
    assert missing(names, dir(operator.attrgetter(owner)(opstudy))) == []


@pytest.mark.parametrize(("module", "names"), USED_BY_SUPPORT_CODE.items(), ids=USED_BY_SUPPORT_CODE)
def test_what_copied_support_code_uses_is_still_there(module, names):
    for name in names.split():
        assert resolve_name(f"opstudy.{module}:{name}") is not None


def test_the_documented_classes_keep_their_bases():
    assert issubclass(opstudy.UsageError, ValueError)
    assert issubclass(opstudy.Inconclusive, Exception)
    assert not issubclass(opstudy.Inconclusive, AssertionError)
    assert list(opstudy.Pool([1, 2])) == [1, 2]


@pytest.mark.parametrize(
    ("name", "case", "argument_count"),
    [
        *(("safe_softmax", {"shape": "4x8", "mask": mask}, 2) for mask in ("no mask", "padded")),
        ("attention_softmax", {"shape": "1x2x8x8"}, 3),
        *(("cummax", {"shape": "4x8", "values": values}, 2) for values in ("prices", "signed", "falling")),
        *(("corner_pooling", {"shape": "1x2x4x4", "direction": way}, 3) for way in ("forward", "reversed")),
        ("drawdown", {"shape": "4x8"}, 1),
        ("take_rows", {"rows": 8, "cols": 2, "batch": 4}, 2),
    ],
)
def test_an_operation_still_takes_its_documented_cases(name, case, argument_count):
    op = getattr(opstudy.ops, name)
    assert opstudy.Study("study").plan(op, [case]) == [case]
    assert len(op.setup(**case)) == argument_count


@pytest.mark.parametrize(
    ("name", "released"), {"safe_softmax": "x dim mask scale", "cummax": "x dim reverse skip_nan"}.items()
)
def test_a_custom_op_keeps_its_arguments(name, released):
    importlib.import_module("opstudy.kernels")
    schema = getattr(torch.ops.opstudy, name).default._schema
    assert [argument.name for argument in schema.arguments] == released.split()


@pytest.mark.slow
@pytest.mark.parametrize(("frame", "released"), COLUMNS.items(), ids=COLUMNS)
def test_a_frame_keeps_its_documented_columns(measured, frame, released):
    assert missing(released, getattr(measured, frame).columns) == []


@pytest.mark.slow
def test_a_selection_keeps_its_documented_columns(measured):
    assert missing(f"label {SUMMARY_COLUMNS}", measured.select().columns) == []
    released = "variant over speedup speedup_low speedup_high verdict seconds over_seconds"
    assert missing(released, measured.against("add").columns) == []
    assert list(opstudy.interval([1, 2]).index) == ["value", "low", "high"]


@pytest.mark.slow
@pytest.mark.parametrize("table", ["samples", "outcomes", "checks", "provenance", "profile"])
def test_a_stored_table_keeps_its_columns_and_their_types(measured, table, tmp_path):
    before = pq.read_schema(RELEASED / f"68b63b3/softmax/{table}.parquet")
    now = pq.read_schema(measured.save(tmp_path) / f"comparison/{table}.parquet")
    assert {name: now.field(name).type for name in before.names} == {field.name: field.type for field in before}
    assert now.metadata[b"opstudy_format"] == before.metadata[b"opstudy_format"]
    assert json.loads(now.metadata[b"opstudy_contents"]).keys() >= {"name", "rows"}


@pytest.mark.slow
def test_an_experiment_keeps_its_documented_provenance(measured):
    facts = measured.provenance.set_index("key").value.map(json.loads)
    assert missing(EXPERIMENT_KEYS, facts.index) == []
    assert missing("name paste advice tolerance revision", facts["variants"][0]) == []
    assert set(measured.samples.variant) == {"multiply", "add", "(control)"}


@pytest.mark.slow
@pytest.mark.parametrize("options", ["--reference double --mutates --tolerance 0.01", "--backward"])
def test_the_magic_still_takes_its_documented_options(options, monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # a shell replaces it
    names = {"x": torch.randn(8), "double": lambda x: x * 2}
    shell = InteractiveShell(config=Config(HistoryManager={"enabled": False}), user_ns=names)
    shell.run_line_magic("load_ext", "opstudy")
    results = shell.run_cell_magic("compare", f"--threads 1 --preset smoke {options}", "x * 2\nx + x")
    assert list(results.summary.status) == ["ok", "ok"]


@pytest.mark.parametrize(
    "command",
    [
        "report softmax a.ipynb --preset smoke --device cuda:1 --run r -p a=1 -p b=2 --params c=3 --cluster h:1",
        "report mine.ipynb --run b --reuse a",
        "report",
        "render a",
        "render a b",
        "diff a b",
        "diff a b --json --fail-on wrong,slower:10%",
        "new mine",
        "new mine --from softmax",
        "doctor",
    ],
)
def test_a_documented_command_is_still_accepted(command, monkeypatch):
    monkeypatch.setattr(cli, f"_{command.split()[0]}", lambda arguments: 42)
    assert cli.main(command.split()) == 42


@pytest.mark.slow
def test_diff_keeps_its_exit_codes_and_its_json(made_up, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    steady = {"base": [1.0] * 4, "mine": [1.0] * 4}
    made_up({1: steady}).save("before")
    made_up({1: steady | {"mine": [1.01] * 4}}).save("passed")
    made_up({1: steady | {"mine": "wrong"}}, seed=1).save("regression")
    made_up({1: {"base": [2.0] * 4, "mine": [2.0] * 4}}).save("too noisy")
    made_up({1: steady}, study="another").save("broken")
    printed = {}
    for outcome, exit_code in {"passed": 0, "regression": 3, "too noisy": 4, "broken": 5}.items():
        assert cli.main(["diff", "./before", f"./{outcome}", "--json", "--fail-on", "wrong,slower:10%"]) == exit_code
        printed[outcome] = json.loads(capsys.readouterr().out)
        assert printed[outcome]["outcome"] == outcome
    assert cli.main(["diff", "./before", "./absent"]) == 2

    document = printed["regression"]
    assert missing("runs page outcome reasons notes conditions statuses ratios", document) == []
    assert Path(document["page"]).resolve() == Path("reports/diff-before-to-regression.html").resolve()
    assert missing("kind name before after studies", document["conditions"][0]) == []
    released = "study experiment variant case edge_case before after message newly_wrong"
    assert missing(released, document["statuses"][0]) == []
    ratio = document["ratios"][0]
    released = "study experiment variant case baseline before after seconds relative verdict step rival note"
    assert missing(released, ratio) == []
    assert missing("value low high", ratio["seconds"]) == missing("value low high", ratio["relative"]) == []


@pytest.mark.parametrize("extra", ["lab", "cluster"])
def test_a_documented_extra_can_still_be_installed(extra):
    extras = (ROOT / "pyproject.toml").read_text().partition("[project.optional-dependencies]")[2]
    assert f"\n{extra} = [" in extras.partition("\n[")[0]


def test_the_entry_points_stay_where_installers_and_clusters_look():
    assert resolve_name("opstudy.cli:main") is cli.main
    assert 'opstudy = "opstudy.cli:main"' in (ROOT / "pyproject.toml").read_text()
    pytest.importorskip("distributed")
    assert list(inspect.signature(resolve_name("opstudy.host:report")).parameters) == ["arguments", "notebooks"]


@pytest.mark.parametrize(
    ("target", "runs"),
    {
        "report": "opstudy report",
        "render": "opstudy render",
        "doctor": "opstudy doctor",
        "lab": "jupyterlab",
        "test": "pytest",
        "test-fast": "not slow and not extras",
        "test-device": "tests/devices/test_hardware.py",
        "test-extras": "-m extras",
        "lint": "mypy",
        "export": "scripts/export.py",
        "bench": "benchmarks/kernels.py",
        "calibrate": "benchmarks/calibration.py",
    }.items(),
)
def test_a_documented_make_target_still_exists(target, runs):
    assert runs in subprocess.check_output(["make", "--dry-run", "-C", ROOT, target], text=True)


@pytest.mark.parametrize("variable", ["STUDY", "PRESET", "DEVICE", "RUN", "REUSE", "PARAMS", "PYTHON"])
def test_make_report_still_reads_a_documented_variable(variable):
    commands = subprocess.check_output(["make", "--dry-run", "-C", ROOT, "report"], text=True)
    (report,) = re.findall(r".*opstudy report(?:.*\\\n)*.*", commands)
    assert re.search(rf"\$\{{?{variable}\b", report)


def test_a_report_keeps_its_default_studies():
    assert list(notebooks.choose([])) == ["softmax", "cummax", "layout", "conformance"]


@pytest.mark.parametrize(("study", "released"), json.loads((RELEASED / "parameters.json").read_text()).items())
def test_a_study_keeps_its_parameters(study, released):
    def annotation(kind):
        return kind.name + "".join(f"[{annotation(item)}]" for item in kind.items)

    now = notebooks.find(study).parameters
    assert {name: [now[name].default, annotation(now[name].kind), now[name].private] for name in released} == released


@pytest.mark.slow
@pytest.mark.parametrize("release", ["a554f1f", "d323d49", "68b63b3"])
def test_a_released_run_opens_whole_and_renders(release, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results, studies = opstudy.load(RELEASED / release), list((RELEASED / release).iterdir())
    for table in ("samples", "checks", "provenance"):
        assert len(getattr(results, table)) == sum(len(pd.read_parquet(each / f"{table}.parquet")) for each in studies)
    profiles = (RELEASED / release).glob("*/profile.parquet")
    assert len(results.profile) == sum(len(pd.read_parquet(file)) for file in profiles)
    assert results.summary.query("status == 'ok'").seconds_low.gt(0).all()
    assert cli.main(["render", str(RELEASED / release)]) == 0
    pages = {page.stem for page in Path("reports", release).glob("*.html")}
    assert pages == {"index", *(each.name for each in studies)}


@pytest.mark.slow
@pytest.mark.parametrize("stored", ["a554f1f/layout", "68b63b3/layout", "68b63b3/softmax"])
def test_a_released_run_can_be_compared_with_todays_example(stored, tmp_path, monkeypatch, capsys):
    """Rows are matched by name, so a renamed one would be absent from the later run."""
    monkeypatch.chdir(tmp_path)
    example = ROOT / "data/example" / Path(stored).name
    assert cli.main(["diff", str(RELEASED / stored), str(example), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert [row for row in found["statuses"] if row["after"] is None] == []
    assert found["ratios"]


@pytest.mark.slow
def test_a_notebook_that_the_release_wrote_still_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(RELEASED / "mine.ipynb", tmp_path)
    assert cli.main(["report", "mine.ipynb", "--preset", "smoke", "--run", "r"]) == 0
    results = opstudy.load("data/results/r")
    assert list(results.summary.status) == ["ok", "ok", "wrong"] * 3
    assert missing(STUDY_KEYS, set(results.provenance.query("experiment == ''").key)) == []
    assert "<img" in Path("reports/r/mine.html").read_text()
