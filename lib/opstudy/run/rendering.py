"""Write the pages of a stored run."""

from pathlib import Path

from opstudy import store
from opstudy.results import load_any
from opstudy.run import notebooks
from opstudy.show import pages
from opstudy.system import files

REPORTS = Path("reports")


def render(run: str) -> Path:
    """Write a run's pages from what is stored, executing nothing, and return the index. `run` is a name or a folder."""
    folder = store.locate(run)
    return write_pages(folder, study_views(folder))


def study_views(folder: Path) -> list[pages.StudyView]:
    """Return what the pages show of each study in a run's folder, or of the one study in a study's folder."""
    is_one_study = store.study_folders(folder) == [folder]
    views = []
    for name, study in load_any(folder).studies.items():
        study_folder = folder if is_one_study else folder / name
        path = study_folder / store.NOTEBOOK
        executed = notebooks.read(path) if path.exists() else None
        views.append(pages.study_view(study, executed))
    return views


def write_pages(folder: Path, views: list[pages.StudyView]) -> Path:
    """Write a page for each study, including those that failed, and the index. Return the index's path."""
    run = folder.resolve().name
    failures = store.failures(folder)
    target = REPORTS / run
    files.clear_staging(target)
    for view in views:
        files.require_name("study", view.name)
        files.write_text(target / f"{view.name}.html", pages.page(view.title, [view], {}, with_summary=False))
    for study, reason in failures.items():
        files.write_text(target / f"{study}.html", pages.page(study, [], {study: reason}, with_summary=False))
    index = pages.page(f"opstudy: {run}", views, failures, with_summary=True, published=notebooks.published())
    files.write_text(target / "index.html", index)
    return target / "index.html"
