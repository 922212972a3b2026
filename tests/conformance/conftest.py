import sys
from pathlib import Path

# Workers and repro scripts import the faulty back end by name.
sys.path.append(str(Path(__file__).parent / "back_end"))
