"""The study's sentences and tables. zentorch is always held against stock in the same mode and dtype."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from opstudy.analysis.experiment import Experiment
from opstudy.analysis.intervals import BAND, Estimate
from opstudy.results import Results
from opstudy.show import markup, wording
from opstudy.study import Study

_STOCK, _UNFUSED, _OURS = "stock, float32", "unfused, float32", "opstudy, float32"
_KINDS = {"bmm": ["bmm"], "attention": ["attention", "causal attention"]}
_MODE_NAMES = {"": "eager", "compile": "torch.compile", "export": "torch.export"}
_ANALOGUE = "the zentorch plug-in on a few small models; the published figures are for code inside PyTorch, on suites"


@dataclass(frozen=True)
class Tally:
    """One variant against another, over several cases."""

    experiment: Experiment
    variant: str
    over: str
    cases: list[str]

    @property
    def measured(self) -> list[str]:
        return [case for case in self.cases if not self._obstacle(case)]

    @property
    def doubt(self) -> str:
        return next(filter(None, (self.experiment.times[case].reason_withheld for case in self.measured)), "")

    @property
    def obstacles(self) -> str:
        return "; ".join(dict.fromkeys(filter(None, map(self._obstacle, self.cases))))

    def speedup(self, case: str) -> Estimate:
        return self.experiment.times[case].speedup(self.variant, self.over)

    def verdict(self, case: str) -> str:
        return self.experiment.times[case].verdict(self.variant, self.over)

    def mean(self) -> str:
        mean = self.experiment.mean_speedup(self.variant, self.over, self.cases)
        count = wording.counted(len(self.cases), "case")
        count = count if self.measured == self.cases else f"{len(self.measured)} of {count}"
        return f"geometric mean {wording.ratio(mean)} over {count}"

    def best(self) -> str:
        return f"best {self._at(max(self.measured, key=lambda case: self.speedup(case).value))}"

    def regressions(self) -> str:
        """Every one is named. A wrong answer is one too, and a wide interval does not pass for none."""
        slower = [case for case in self.measured if self.verdict(case) == "slower"]
        unsure = [case for case in self.measured if case not in slower and not self._clears(case)]
        rows = [self.experiment.row(case, self.variant) for case in self.cases]
        failed = [row for row in rows if row.status not in ("ok", "unsupported", "skipped")]
        parts = {
            "regressions": [self._at(case) for case in slower],
            "failures": [f"{row.status} at {label(row.case)}" for row in failed],
            "a regression is not ruled out": [self._at(case) for case in unsure],
        }
        found = [f"{kind}: {'; '.join(items)}" for kind, items in parts.items() if items]
        none = "no regression in what was measured" if self.obstacles else "no regression of over 5%"
        return _sentences(*found or [none], self.obstacles and f"left out: {self.obstacles}")

    def __str__(self) -> str:
        if not self.measured:
            return f"not measured: {self.obstacles}."
        if len(self.cases) == 1:
            return _sentences(f"{self._at(self.cases[0])}, {self.verdict(self.cases[0])}", self.doubt)
        return f"{self.mean()}; {self.best()}. {_sentences(self.regressions(), self.doubt)}"

    def _clears(self, case: str) -> bool:
        times, speedup = self.experiment.times[case], self.speedup(case)
        bias = max(times.control.value, 1 / times.control.value)  # a control that leans could hide as much
        return not times.reason_withheld and speedup.low >= (bias if bias > BAND else 1) / BAND

    def _at(self, case: str) -> str:
        return f"{wording.ratio(self.speedup(case))} at {label(case)}"

    def _obstacle(self, case: str) -> str:
        for row in (self.experiment.row(case, name) for name in (self.variant, self.over)):
            if row.status == "unsupported":
                return row.message.removeprefix("not measured: ").rstrip(".")
            if row.status != "ok":
                return f"{wording.quoted(row.variant)} at {label(case)}: {row.status}"
        return ""


def label(case: str) -> str:
    values = json.loads(case)
    if "model" in values:
        return f"{values['model']} {values['batch']}×{values['tokens']}"
    strided = " strided" * (values["layout"] == "strided")
    return f"{values['op']} {wording.setting('shape', values['shape'])}{strided} {values['dtype']}"


def machine(version: str, cpu_support: Mapping[str, bool], missing: str) -> list[str]:
    if missing:
        return [f"ZenDNN is not measured: {missing}. Every figure below is for stock PyTorch or opstudy's kernel."]
    checks = ", ".join(f"{name}: {'yes' if found else 'no'}" for name, found in cpu_support.items())
    consequence = (
        "Its bfloat16 code, its attention and its compile back end can run here."
        if all(cpu_support.values())
        else "The published claim is about CPUs that pass both, such as AMD Zen 4 and later. What cannot run here is "
        "marked unsupported, and is not timed."
    )
    return [f"zentorch {version} checked this CPU. {checks}.", consequence]


def operation_sentences(results: Results) -> list[str]:
    (experiment,) = results.experiments
    sentences = []
    for variant in _zentorch_variants(experiment):
        for dtype in ("bfloat16", "float32"):
            for kind, ops in _KINDS.items():
                if cases := experiment.find(op=ops, dtype=dtype):
                    sentences.append(_against_stock(experiment, variant, cases, f"{dtype} {kind}"))
    # One line for each reason, where it would be repeated for every op and dtype.
    merged: dict[str, list[str]] = {}
    for subject, finding in sentences:
        merged.setdefault(finding, []).append(subject)
    return [f"zentorch over stock, {wording.listed(subjects, most=99)}: {text}" for text, subjects in merged.items()]


def operation_table(results: Results) -> markup.Shown:
    """A row for each input and mode, with float32 and bfloat16 side by side."""
    (experiment,) = results.experiments
    rows: dict[tuple[str, str], dict[str, str]] = {}
    for case in experiment.times:
        shown, _, dtype = label(case).rpartition(" ")
        for variant in _zentorch_variants(experiment):
            tally = Tally(experiment, variant, _stock_twin(variant), [case])
            row = rows.setdefault((shown, variant), {"input": shown, "mode": _mode(variant)})
            row[f"stock {dtype}"] = _time(experiment, case, tally.over)
            row[f"zentorch {dtype}"] = _time(experiment, case, variant)
            if tally.measured:
                row[f"zentorch {dtype}"] += f": {wording.ratio(tally.speedup(case))}, {tally.verdict(case)}"
    caption = "The time of one call, and zentorch's speed-up over stock in the same mode and dtype (95% interval)."
    return markup.table(caption, list(rows.values()))


def model_table(results: Results) -> markup.Shown:
    (experiment,) = results.experiments
    rows = []
    for row in experiment.rows[experiment.rows.status != "unsupported"].itertuples():
        readings = experiment.readings(row.case, row.variant) if row.status == "ok" else []
        worst = max(readings, key=lambda reading: reading["error"], default={})
        rows.append(
            {
                "model": label(row.case),
                "variant": row.variant,
                "time": _time(experiment, row.case, row.variant),
                "speed-up": wording.ratio(Estimate(row.speedup, row.speedup_low, row.speedup_high))
                if row.variant != _STOCK
                else "baseline",
                "error": _error(worst["error"]) if worst else wording.MISSING,
                "same prediction": f"{worst['same_predictions']} of {worst['predictions']}"
                if "predictions" in worst
                else wording.MISSING,
                "zentorch ops": str(sum(worst["zentorch_ops"].values())) if worst else wording.MISSING,
            }
        )
    caption = (
        "Speed-ups are over stock float32, with 95% intervals. Error and predictions are against the same model in "
        "float64. zentorch ops are those of one call."
    )
    return markup.table(caption, rows)


def model_sentences(results: Results | None, missing: Mapping[str, str]) -> list[str]:
    sentences = [f"{name} is not measured: {reason}" for name, reason in missing.items()]
    if results is None:
        return sentences
    (experiment,) = results.experiments
    for variant in _zentorch_variants(experiment):
        subject, finding = _against_stock(experiment, variant, list(experiment.times), variant.rpartition(" ")[2])
        sentences.append(f"zentorch over stock, {subject}: {finding}")
    version = experiment.process(_STOCK).get("versions", {}).get("transformers")
    return [*sentences, _stock_bfloat16(experiment), version and f"The models ran through transformers {version}."]


def softmax_table(results: Results) -> markup.Shown:
    (experiment,) = results.experiments
    rows = []
    for case in _longest_cases(experiment):
        row = {"model": label(case), "softmax's share": _percent(_softmax_share(experiment, case))}
        for rival, name in {_UNFUSED: "unfused", _STOCK: "fused"}.items():
            tally = Tally(experiment, _OURS, rival, [case])
            figure = f"{wording.ratio(tally.speedup(case))}, {tally.verdict(case)}" if tally.measured else ""
            row[f"opstudy over {name} stock"] = figure or f"not measured: {tally.obstacles}"
        calls = [reading["kernel_calls"] for reading in experiment.readings(case, _OURS)]
        rows.append(row | {"kernel calls": str(min(calls)) if calls else wording.MISSING})
    caption = (
        "Whole models in float32, with 95% intervals. The share is that of aten::_softmax in a profiled call of the "
        "unfused model, once in each worker."
    )
    return markup.table(caption, rows)


def softmax_sentence(results: Results | None) -> str:
    """Our kernel is held against whichever stock attention is the faster."""
    if results is None:
        return ""
    (experiment,) = results.experiments
    cases = _longest_cases(experiment)
    rival = _UNFUSED if experiment.mean_speedup(_UNFUSED, _STOCK, cases).value > 1 else _STOCK
    tally = Tally(experiment, _OURS, rival, cases)
    shares = [share for case in cases if math.isfinite(share := _softmax_share(experiment, case).value)]
    span = " to ".join(dict.fromkeys(f"{share:.1%}" for share in (min(shares), max(shares)))) if shares else ""
    opening = span and f"softmax takes {span} of a model's run time with unfused attention"
    if not tally.measured:
        return _sentences(opening, f"Our fused kernel is not measured: {tally.obstacles}")
    verdict = "unclear" if tally.doubt else experiment.mean_speedup(_OURS, rival, cases).verdict
    effect = {
        "faster": "is faster than",
        "slower": "is slower than",
        "same": "is within 5% of",
        "unclear": "gets no verdict against",
    }[verdict]
    best = "unfused" if rival == _UNFUSED else "fused"
    finding = f"End to end, our fused kernel {effect} stock's best attention, the {best} one: {tally.mean()}"
    return _sentences(opening, finding, tally.doubt)


def conclude(study: Study, eager: Results, models: Results | None, missing: Mapping[str, str]) -> None:
    """Give the study its claims and its headline."""
    tallies = {}
    if models:
        (experiment,) = models.experiments
        for variant in _zentorch_variants(experiment):
            if variant.endswith("bfloat16"):
                tallies[_mode(variant)] = Tally(experiment, variant, _stock_twin(variant), list(experiment.times))
    measured = {mode: tally for mode, tally in tallies.items() if tally.measured}
    gaps = [f"{mode} not measured: {tally.obstacles}" for mode, tally in tallies.items() if mode not in measured]
    if measured:
        doubt = next(filter(None, (tally.doubt for tally in measured.values())), "")
        notes = [*gaps, *(f"{name} could not be loaded" for name in missing), doubt]
        means = _sentences(*(f"In {mode} mode: {t.mean()}; {t.best()}" for mode, t in measured.items()), *notes)
        regressions = _sentences(*(f"In {mode} mode: {t.regressions()}" for mode, t in measured.items()), *notes)
        headline = f"ZenDNN over stock, on whole bfloat16 models. {means}"
    else:
        reasons = [tally.obstacles for tally in tallies.values()][:1] or [
            f"no model could be loaded: {_first(missing)}"
        ]
        doubt = means = regressions = _sentences(*reasons)
        headline = f"ZenDNN's bfloat16 claim is not measured: {reasons[0].rstrip('.')}."
    # On a plug-in the outcome is "analogue only" whichever way it went, so `holds` only says that there is evidence.
    judged: dict[str, Any] = {"holds": None if doubt else True, "differs": _ANALOGUE}
    published = "1.08× on Hugging Face models, and up to 1.25× (1.02× on TIMM and 1.01× on TorchBench, not run here)"
    study.claim("ZenDNN in PyTorch: bf16 bmm and attention speed up whole models", published, means, **judged)
    study.claim("ZenDNN in PyTorch: no model gets slower", "no regressions", regressions, **judged)
    said = _sentences(headline, _operations_headline(eager), softmax_sentence(models)).rstrip(".").split(". ")
    # A warning that several parts share is given once, after the last.
    study.conclude(". ".join(reversed(dict.fromkeys(reversed(said)))) + ".")


def _operations_headline(eager: Results) -> str:
    (experiment,) = eager.experiments
    for dtype in ("bfloat16", "float32"):
        tallies = {
            k: Tally(experiment, "zentorch", "stock", experiment.find(op=v, dtype=dtype)) for k, v in _KINDS.items()
        }
        if ran := {kind: tally for kind, tally in tallies.items() if tally.measured}:
            figures = "; ".join(f"{kind}, {tally.mean()}" for kind, tally in ran.items())
            return _sentences(f"Its eager {dtype} ops over stock's: {figures}", *(t.doubt for t in ran.values()))
    return ""


def _stock_bfloat16(experiment: Experiment) -> str:
    tally = Tally(experiment, "stock, bfloat16", _STOCK, list(experiment.times))
    if not tally.measured:
        return f"Stock bfloat16 is not measured: {tally.obstacles}."
    errors = [reading["error"] for case in tally.measured for reading in experiment.readings(case, tally.variant)]
    cost = f", with errors of up to {_error(max(errors))}" if errors else ""
    return _sentences(f"Stock bfloat16's speed over float32's: {tally.mean()}{cost}", tally.doubt)


def _against_stock(experiment: Experiment, variant: str, cases: list[str], subject: str) -> tuple[str, str]:
    return f"{_mode(variant)} {subject}", str(Tally(experiment, variant, _stock_twin(variant), cases))


def _zentorch_variants(experiment: Experiment) -> list[str]:
    return [name for name in experiment.variants if name.startswith("zentorch")]


def _stock_twin(variant: str) -> str:
    return variant.replace("zentorch", "stock")


def _mode(variant: str) -> str:
    return _MODE_NAMES[variant.partition(",")[0].partition(" ")[2]]


def _longest_cases(experiment: Experiment) -> list[str]:
    """One for each model: a short case that follows it is there for emulated bfloat16 alone."""
    first: dict[str, str] = {}
    for case in experiment.times:
        first.setdefault(json.loads(case)["model"], case)
    return list(first.values())


def _softmax_share(experiment: Experiment, case: str) -> Estimate:
    shares = [reading["softmax_share"] for reading in experiment.readings(case, _UNFUSED)]
    return Estimate.from_logs(np.log(shares)) if all(shares) else Estimate()


def _time(experiment: Experiment, case: str, variant: str) -> str:
    row = experiment.row(case, variant)
    return {"ok": wording.seconds(row.seconds), "unsupported": "not measured"}.get(row.status, row.status)


def _percent(share: Estimate) -> str:
    return wording.estimate(Estimate(100 * share.value, 100 * share.low, 100 * share.high), "%")


def _error(error: float) -> str:
    return f"{100 * error:.2g}%" if error >= 1e-5 else "under 0.001%"


def _first(reasons: Mapping[str, str]) -> str:
    return next(iter(reasons.values()), "none was asked for")


def _sentences(*parts: str) -> str:
    """Each part once, as a sentence. zentorch's name keeps its small letter."""
    texts = [part.rstrip(".") + "." for part in dict.fromkeys(parts) if part]
    return " ".join(text if text.startswith(("zentorch", "torch.")) else text[0].upper() + text[1:] for text in texts)
