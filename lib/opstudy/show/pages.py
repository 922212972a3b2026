"""HTML pages from stored results. Each is one file, with no script and no request."""

import base64
import functools
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jinja2
from markupsafe import Markup
from nbconvert.filters.markdown_mistune import IPythonRenderer, MarkdownWithMath

from opstudy.analysis.experiment import Experiment, StudyRecord
from opstudy.measure.supervisor import PINNED_ALLOCATOR
from opstudy.show import claims, markup, plots, recommend, tabulate, wording
from opstudy.system.machine import pool_name


@dataclass(frozen=True)
class StudyView:
    """What a page shows of one study."""

    name: str
    title: str
    introduction: Markup
    record: StudyRecord
    blocks: list[dict[str, Any]]  # the notebook's text, code and outputs, or plain plots if there is no notebook

    @property
    def facts(self) -> dict[str, Any]:
        return self.record.facts

    @functools.cached_property
    def recommendations(self) -> list[recommend.Recommendation]:
        return recommend.recommendations(self.record)


def study_view(own: StudyRecord, notebook: Mapping[str, Any] | None = None) -> StudyView:
    study = own.name
    if notebook is None:
        styles = plots.styles(own.experiments)
        figures = [plots.plot(each, styles, list(each.times), each.variants) for each in own.experiments if each.times]
        return StudyView(study, study, Markup(), own, [_image("image/svg+xml", f.svg(), f.alt) for f in figures])
    cells = list(notebook["cells"])
    title, introduction = study, ""
    if cells and cells[0]["cell_type"] == "markdown" and cells[0]["source"].startswith("# "):
        title, _, introduction = cells.pop(0)["source"][2:].partition("\n")
    blocks = _fold_code([block for cell in cells for block in _blocks(cell)])
    return StudyView(study, title, _markdown(introduction), own, blocks)


def page(title: str, studies: list[StudyView], failures: Mapping[str, str], *, with_summary: bool) -> str:
    template = templates().get_template("page.html")
    cautions = list(dict.fromkeys(note for study in studies for note in tabulate.cautions(study.record.experiments)))
    grouped = claims.grouped({study.name: study.facts for study in studies}, failures)
    return template.render(
        title=title, studies=studies, failures=failures, with_summary=with_summary, cautions=cautions, claims=grouped
    )


def results_page(records: list[StudyRecord]) -> str:
    studies = [study_view(record) for record in records]
    return page(", ".join(study.name for study in studies), studies, {}, with_summary=len(studies) > 1)


def notebook_view(experiments: list[Experiment]) -> str:
    return templates().get_template("notebook.html").render(experiments=experiments)


def _blocks(cell: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    if cell["cell_type"] == "markdown":
        yield {"kind": "html", "html": _markdown(cell["source"])}
    elif cell["cell_type"] == "code":
        yield {"kind": "code", "text": cell["source"]}
    for output in cell.get("outputs", []):
        data = output.get("data", {})
        if image := next((kind for kind in ("image/svg+xml", "image/png", "image/jpeg") if kind in data), None):
            yield _image(image, data[image], output.get("metadata", {}).get(image, {}).get("alt", "A plot"))
        elif "text/html" in data:
            # Source is in view in JupyterLab, and folded away in a report.
            yield {"kind": "html", "html": Markup(data["text/html"].replace("<details open>", "<details>"))}
        elif "text/markdown" in data:
            yield {"kind": "html", "html": _markdown(data["text/markdown"])}
        elif text := data.get("text/plain") or output.get("text"):
            yield {"kind": "text", "text": text}


def _fold_code(blocks: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Gather each section's code into one fold at its end, so that plots and findings read without a break."""
    folded: list[dict[str, Any]] = []
    code: list[str] = []
    for block in [*blocks, None]:
        if code and (block is None or block.get("html", "").startswith("<h3")):
            folded.append({"kind": "code", "text": "\n\n".join(code)})
            code = []
        if block and block["kind"] == "code":
            code.append(block["text"])
        elif block:
            folded.append(block)
    return folded


def _image(kind: str, data: str, alt: str) -> dict[str, Any]:
    encoded = base64.b64encode(data.encode()).decode() if kind == "image/svg+xml" else "".join(data.split())
    return {"kind": "image", "source": f"data:{kind};base64,{encoded}", "alt": alt}


class _Renderer(IPythonRenderer):
    def heading(self, text: str, level: int, **_: Any) -> str:
        """One level down, under the study's title, and without ids, which would clash between studies."""
        return f"<h{min(level + 1, 6)}>{text}</h{min(level + 1, 6)}>\n"


def _markdown(text: str) -> Markup:
    return Markup(MarkdownWithMath(renderer=_Renderer(escape=True)).render(text))


def _machine(study: StudyView) -> dict[str, str]:
    experiments = study.record.experiments
    if not experiments:
        return {}
    facts, machine = experiments[0].facts, experiments[0].facts["machine"]
    processes = [process for experiment in experiments for process in experiment.facts["processes"].values()]
    pools = [
        pool_name(pool) + (" (in torch)" if pool["file"] == "torch" else "")
        for process in processes
        for pool in process["thread_pools"]
    ]
    variables = processes[0]["variables"] if processes else {}
    lines = {
        "CPU": f"{machine['cpu']}, {wording.counted(machine['cpus'], 'logical core')}",
        "CPU flags": " ".join(machine["cpu_flags"]),
        "Device": ", ".join(dict.fromkeys(p["device_name"] for p in processes if "device_name" in p)),
        "System": f"{machine['system']}, {machine['memory_gib']} GiB, huge pages: {machine['huge_pages']}",
        "Software": ", ".join(f"{name} {version}" for name, version in machine["versions"].items()),
        "BLAS and threads": ", ".join(dict.fromkeys(pools)),
        "Variables": " ".join(f"{name}={value}" for name, value in variables.items() if name not in PINNED_ALLOCATOR),
        "Allocator": "glibc’s mmap and trim thresholds were pinned in the workers, which steadies timings; a program "
        "that leaves them free can differ. " + " ".join(f"{k}={variables.get(k, 'unset')}" for k in PINNED_ALLOCATOR),
        "Run": f"{facts['started']}, preset {facts['preset']}, seed {facts['seed']}, "
        f"{sum(experiment.facts['elapsed_seconds'] for experiment in experiments):.0f} s of measuring",
        "Commit": facts["git_commit"],
        "Repeat it": shlex.join(study.facts.get("command", [])),
    }
    return {name: text for name, text in lines.items() if text}


@functools.cache
def templates() -> jinja2.Environment:
    environment = markup.templates("opstudy.show")
    environment.globals |= {"tabulate": tabulate, "wording": wording, "machine_of": _machine}
    return environment
