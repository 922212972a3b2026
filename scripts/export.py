"""Copy the functions in the notebooks' cells tagged `export` to opstudy.ops, so that each is written once."""

import ast
import subprocess
import sys
from pathlib import Path

import nbformat

ROOT = Path(__file__).parents[1]
TARGETS = {study: ROOT / f"lib/opstudy/ops/_from_{study}.py" for study in ("softmax", "cummax", "layout")}


def exported(study: str) -> str:
    """Return a module with the cells' imports and functions. Whatever else they do stays in the notebook."""
    parts = [f'"""Written by `make export` from notebooks/{study}.ipynb. Edit the notebook, and not this file."""']
    for cell in nbformat.read(ROOT / f"notebooks/{study}.ipynb", as_version=4).cells:
        if "export" in cell.metadata.get("tags", []):
            lines = cell.source.splitlines()
            for node in ast.parse(cell.source).body:
                if isinstance(node, ast.Import | ast.ImportFrom | ast.FunctionDef):
                    parts.append("\n".join(lines[node.lineno - 1 : node.end_lineno]))
    code = "\n".join(parts) + "\n"
    for arguments in (["check", "--fix-only", "--select=F401,I"], ["format"]):
        command = [sys.executable, "-m", "ruff", *arguments, "--quiet", f"--stdin-filename={TARGETS[study]}"]
        code = subprocess.check_output(command, input=code, encoding="utf-8", cwd=ROOT)
    return code


if __name__ == "__main__":
    for study, target in TARGETS.items():
        target.write_text(exported(study), encoding="utf-8")
