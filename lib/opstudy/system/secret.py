"""Digests that can be stored and shared: without this machine's secret, none confirms a guess at a private value."""

import contextlib
import functools
import hmac
import os
import secrets
import tempfile
from pathlib import Path

from opstudy.system import files

_SECRET_FILE = "secret"
_SECRET_BYTES = 32


def keyed_digest(value: object) -> str:
    """Return an HMAC of a value, which must have the same `repr` in every process."""
    return hmac.new(_secret(), ascii(value).encode(), "sha256").hexdigest()[:16]


def key_name() -> str:
    """Return a short name for the secret. Two keyed digests can be compared only if they were stored with one name."""
    return keyed_digest("the name of this secret")[:8]


def _secret() -> bytes:
    try:
        return _stored_secret(files.cache_folder())
    except RuntimeError:  # the user has no home folder
        return _secret_of_this_process()


@functools.cache
def _stored_secret(folder: Path) -> bytes:
    path = folder / _SECRET_FILE
    with contextlib.suppress(OSError):
        if not path.exists():
            _create_secret(path)
        secret = path.read_bytes()
        if len(secret) == _SECRET_BYTES:
            return secret
    return _secret_of_this_process()


def _create_secret(path: Path) -> None:
    """Create the file whole or not at all, and readable by its owner alone, as every temporary file is."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent) as file:
        file.write(secrets.token_bytes(_SECRET_BYTES))
        file.flush()
        os.fsync(file.fileno())
        with contextlib.suppress(FileExistsError):  # unlike a rename, a link leaves another process's secret in place
            os.link(file.name, path)


@functools.cache
def _secret_of_this_process() -> bytes:
    """Return a secret that no other process has. Nothing that is stored under it can be reused."""
    return secrets.token_bytes(_SECRET_BYTES)
