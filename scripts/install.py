"""Install opstudy into the Python that runs this, unless that is done. It keeps that Python's torch and NumPy."""

from __future__ import annotations

import argparse
import hashlib
import importlib.metadata
import importlib.util
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROJECT_VENV = ROOT / ".venv"
PYTHON = f"{sys.executable} is {sys.version.split()[0]}"
NEWEST_PYTHON = (3, 14)  # that torch, Numba and pyarrow all have wheels for
COMPILED = "llvmlite,numba,pyarrow,scipy"  # pip would try to build these, and fail after pages of output


def constraints() -> list[str]:
    """Return the versions that pip must keep to in this environment."""
    pins = (ROOT / "constraints.txt").read_text().splitlines()
    can_use_pins = sys.version_info >= (3, 11)
    if can_use_pins and Path(sys.prefix).resolve() == PROJECT_VENV.resolve():
        return pins
    # Someone else's environment: a vendor's torch works only with the versions that it came with.
    versions = []
    for name in ("torch", "numpy"):
        try:
            versions.append(f"{name}=={importlib.metadata.version(name)}")
        except importlib.metadata.PackageNotFoundError:
            if can_use_pins:
                versions += [pin for pin in pins if pin.startswith(f"{name}==")]
    if any(pin.startswith("numpy==1.") for pin in versions):
        versions.append("pyarrow<26")  # later ones cannot be imported beside NumPy 1, and do not tell pip so
    return versions


def would_download_unused_cuda() -> bool:
    return sys.platform == "linux" and not importlib.util.find_spec("torch") and not shutil.which("nvidia-smi")


def is_this_checkout() -> bool:
    spec = importlib.util.find_spec("opstudy")
    return bool(spec and spec.origin and Path(spec.origin).is_relative_to(ROOT))


def requirements(without: Sequence[str]) -> list[str]:
    """Return what pyproject.toml requires, as the installed opstudy states it. Python 3.10 cannot read TOML."""
    code = "import importlib.metadata; print(*importlib.metadata.requires('opstudy'), sep='\\n')"
    stated = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    by_name = {re.split(r"[^\w.-]", line)[0]: line for line in stated if "extra ==" not in line}
    if unknown := set(without) - by_name.keys():
        sys.exit(f"opstudy does not need {', '.join(sorted(unknown))}; choose from: {', '.join(by_name)}")
    return [line for name, line in by_name.items() if name not in without]


def pip_install(*arguments: str) -> None:
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as file:
        file.write("\n".join(constraints()))
        file.flush()
        command = [sys.executable, "-m", "pip", "install", "--quiet", "-c", file.name, f"--only-binary={COMPILED}"]
        if subprocess.run([*command, *arguments], cwd=ROOT, stdout=sys.stderr).returncode:
            if sys.version_info[:2] > NEWEST_PYTHON:
                newest = ".".join(map(str, NEWEST_PYTHON))
                sys.exit(f"{PYTHON}, which torch or Numba may have no wheels for yet: use Python {newest} or older")
            sys.exit("pip failed; its reason is above")


def stamp_file() -> Path:
    """Return the file whose presence says that this Python has today's requirements."""
    digest = hashlib.sha256(sys.prefix.encode())
    for name in ("pyproject.toml", "constraints.txt"):
        digest.update((ROOT / name).read_bytes())
    return ROOT / "build" / f"installed-{digest.hexdigest()[:16]}"


def main(without: Sequence[str] = ()) -> None:
    if sys.platform == "win32":
        sys.exit("opstudy cannot measure on Windows itself: run it in WSL")
    if sys.version_info < (3, 10):  # noqa: UP036 - this script is how an older Python is told
        sys.exit(f"opstudy needs Python 3.10 or newer, and {PYTHON}")
    stamp = stamp_file()
    if stamp.exists() and is_this_checkout():
        return
    print(f"Installing opstudy into {sys.prefix}. This takes a few minutes, once.", file=sys.stderr)
    if would_download_unused_cuda():
        print(
            "There is no NVIDIA driver here. To avoid torch's 3 GB of CUDA libraries, stop this and set "
            "PIP_EXTRA_INDEX_URL=https://download.pytorch.org/whl/cpu",
            file=sys.stderr,
        )
    if without:
        pip_install("--no-deps", "-e", ".")
        pip_install(*requirements(without))
    else:
        pip_install("-e", ".[lab,dev]")
    stamp.parent.mkdir(exist_ok=True)
    stamp.touch()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--without", nargs="+", default=[], metavar="PACKAGE", help="leave these out, and the extras")
    main(parser.parse_args().without)
