import importlib.util
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch  # noqa: F401 - imported first, so that this process never loads the stand-in

from opstudy.system import devices

STAND_IN = Path(__file__).parent / "stand_in"


@dataclass(frozen=True)
class Gaudi:
    folder: Path

    def events(self):
        path = self.folder / "events"
        return path.read_text().splitlines() if path.exists() else []

    def forget(self):
        (self.folder / "events").unlink(missing_ok=True)


@pytest.fixture(scope="module")
def gaudi(tmp_path_factory):
    """Install the stand-in for every child process, as a plug-in that torch loads by itself."""
    if importlib.util.find_spec("habana_frameworks"):
        pytest.skip("the real plug-in is installed")
    folder = tmp_path_factory.mktemp("gaudi")
    metadata = folder / "stand_in-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: stand-in\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text("[torch.backends]\nhpu = habana_frameworks:autoload\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(STAND_IN)
        patch.syspath_prepend(folder)
        patch.setenv("STAND_IN_FOLDER", str(folder))
        devices.require.cache_clear()
        yield Gaudi(folder)
    devices.require.cache_clear()
