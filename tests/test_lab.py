"""A notebook in a live kernel, as in JupyterLab: Run All, edit the question's cell, and run on from there."""

import nbformat
import pytest
from nbclient import NotebookClient

from opstudy.run import notebooks
from opstudy.run.execute import ThisInterpreter

ANOTHER_QUESTION = """import numpy as np
results = study.compare("sorting", {"sort": np.sort, "reversed": np.flip}, setup=lambda: (np.random.rand(9),))"""
STATUSES = "print(*study.results.summary.status)"


@pytest.mark.slow
def test_run_all_stores_nothing_and_a_new_question_takes_one_cell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    notebook = notebooks.read(notebooks.built_in()["template"])
    (parameters,) = (cell for cell in notebook.cells if notebooks.tagged(cell, "parameters"))
    parameters.source += "\npreset, sizes = 'smoke', [10]"
    first = next(place for place, cell in enumerate(notebook.cells) if "study.compare(" in cell.source)
    rest = [cell.source for cell in notebook.cells[first + 1 :] if cell.cell_type == "code"]
    notebook.cells += map(
        nbformat.v4.new_code_cell, [STATUSES, ANOTHER_QUESTION, *rest, "print(*results.summary.status)"]
    )
    NotebookClient(notebook, kernel_manager_class=ThisInterpreter).execute()

    statuses = [notebook.cells[position].outputs[0].text for position in (-3 - len(rest), -1)]
    assert statuses == ["ok ok wrong\n", "ok wrong\n"]
    plot, *_, answer, _ = (str(cell.outputs) for cell in notebook.cells[-1 - len(rest) : -1])
    assert "reversed" in plot and "No advice on speed" in answer
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert not [output for output in outputs if output.get("name") == "stderr"]
    assert not list(tmp_path.iterdir())
