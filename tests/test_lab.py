"""A notebook in a live kernel, as in JupyterLab: Run All, edit a function, and run the cell below."""

import nbformat
import pytest
from nbclient import NotebookClient

from opstudy.run import notebooks
from opstudy.run.execute import ThisInterpreter

EDIT = "def by_sigmoid(x):\n    return torch.nn.functional.gelu(x)"
STATUSES = "print(*study.results.select(where={'n': 10}).status)"


@pytest.mark.slow
def test_run_all_stores_nothing_and_an_edited_variant_is_what_gets_measured(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    notebook = notebooks.read(notebooks.built_in()["template"])
    (parameters,) = (cell for cell in notebook.cells if notebooks.tagged(cell, "parameters"))
    parameters.source += "\npreset, sizes = 'smoke', [10]"
    (comparing,) = (cell.source for cell in notebook.cells if "study.compare(" in cell.source)
    notebook.cells += map(nbformat.v4.new_code_cell, [STATUSES, EDIT, comparing, STATUSES])
    NotebookClient(notebook, kernel_manager_class=ThisInterpreter).execute()

    assert [notebook.cells[position].outputs[0].text for position in (-4, -1)] == ["ok ok wrong\n", "ok ok ok\n"]
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert not [output for output in outputs if output.get("name") == "stderr"]
    assert not list(tmp_path.iterdir())
