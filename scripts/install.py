"""Install opstudy into the Python that runs this, unless that is done. It keeps that Python's torch and NumPy."""

import hashlib
import importlib.metadata
import importlib.util
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
OWN_ENVIRONMENT = ROOT / ".venv"


def constraints() -> list[str]:
    pins = (ROOT / "constraints.txt").read_text().splitlines()
    if Path(sys.prefix).resolve() == OWN_ENVIRONMENT.resolve():
        return pins
    # Someone else's environment: a vendor's torch works only with the versions that it came with.
    kept = []
    for name in ("torch", "numpy"):
        try:
            kept.append(f"{name}=={importlib.metadata.version(name)}")
        except importlib.metadata.PackageNotFoundError:
            kept += [pin for pin in pins if pin.startswith(f"{name}==")]
    return kept


def is_this_checkout() -> bool:
    spec = importlib.util.find_spec("opstudy")
    return bool(spec and spec.origin and Path(spec.origin).is_relative_to(ROOT))


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036 - this script is how an older Python is told
        sys.exit(f"opstudy needs Python 3.11 or newer, and {sys.executable} is {sys.version.split()[0]}")
    wanted = [(ROOT / name).read_bytes() for name in ("pyproject.toml", "constraints.txt")]
    stamp = ROOT / "build" / f"installed-{hashlib.sha256(b''.join([sys.prefix.encode(), *wanted])).hexdigest()[:16]}"
    if stamp.exists() and is_this_checkout():
        return
    print(f"Installing opstudy into {sys.prefix}. This takes a few minutes, once.", file=sys.stderr)
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as file:
        file.write("\n".join(constraints()))
        file.flush()
        command = [sys.executable, "-m", "pip", "install", "--quiet", "-c", file.name, "-e", ".[lab,dev]"]
        if subprocess.run(command, cwd=ROOT, stdout=sys.stderr).returncode:
            sys.exit("pip failed; its reason is above")
    stamp.parent.mkdir(exist_ok=True)
    stamp.touch()


if __name__ == "__main__":
    main()
