import numpy as np
import openpyxl
import pandas as pd
import pytest

from opstudy.run import notebooks
from opstudy.run.parameters import split_settings


@pytest.fixture
def clean():
    return pd.DataFrame(
        {
            "date": pd.to_datetime(["2024-01-02", "2024-01-15", "2024-02-01", "2024-03-31"]),
            "Größe": [1234.5, -0.125, np.nan, 1234567.75],
            "count": [1000, 2, -30, 4000000],
            "city": ["Zürich", "São Paulo", "Paris", "Paris"],
        }
    )


@pytest.fixture
def write(tmp_path):
    """A file from text, bytes, an array, a frame (as parquet), or a dict of sheets and their rows."""

    def save(content, name="mine"):
        path = tmp_path / name
        with path.open("wb") as file:
            if isinstance(content, np.ndarray):
                np.save(file, content)
            elif isinstance(content, pd.DataFrame):
                content.to_parquet(file)
            elif isinstance(content, dict):
                book = openpyxl.Workbook()  # its own first sheet stays, empty
                for title, rows in content.items():
                    sheet = book.create_sheet(title)
                    for row in rows:
                        sheet.append(row)
                book.save(file)
            else:
                file.write(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.fixture(scope="session")
def as_params():
    """The values that PARAMS gives a study."""
    found = {name: notebooks.find(name) for name in ("layout", "cummax")}
    return lambda study, text: notebooks.assign([found[study]], split_settings(text))[study]
