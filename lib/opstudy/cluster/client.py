"""`opstudy report --cluster`: the same studies on every host of a Dask cluster, each stored as a run of its own."""

import contextlib
import operator
import pkgutil
import re
import time
from collections.abc import Iterator
from concurrent.futures import CancelledError
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opstudy import store
from opstudy.cluster import shipping
from opstudy.diff import machines
from opstudy.errors import UsageError
from opstudy.run import notebooks, runs
from opstudy.system.files import staging
from opstudy.system.progress import say

_LOST = "The host was lost, or the command was stopped, before the run came back."
_STUDY_FILES = [store.NOTEBOOK, *(f"{table}.parquet" for table in store.SCHEMAS)]
_POLL_SECONDS = 0.5
_FETCH_SECONDS = 120


@dataclass(frozen=True)
class _Host:
    name: str  # for the terminal only
    worker: str
    folder: Path


def report(
    address: str, studies: list[str], preset: str, device: str, run: str | None, settings: list[str]
) -> tuple[Path, bool]:
    """The page of machines, and whether every host finished every study."""
    run = runs.checked_name(run, preset, device)  # whether the device is there is for each host to say
    chosen = notebooks.choose(studies)
    names = [notebook.name for notebook in chosen.values()]
    assigned = notebooks.assign(list(chosen.values()), settings)
    private = any(notebook.private(assigned[notebook.name]) for notebook in chosen.values())
    own = shipping.files_of(notebook for study, notebook in chosen.items() if study.endswith(".ipynb"))
    arguments = [f"--preset={preset}", f"--device={device}", *(word for each in settings for word in ("-p", each))]
    arguments += [Path(study).name for study in chosen]

    with _connect(address) as client:
        hosts = _hosts(client, run)
        for host in hosts:
            say(f"{host.folder.name}: on {host.name}")
            for study in names:  # written first, so that it stands however this process ends
                store.mark_failed(host.folder, study, _LOST)
        for host, answer in _answers(client, hosts, arguments, own):
            _keep(host, answer, names, private)
    folders = [host.folder for host in hosts]
    for folder in folders:
        runs.render(str(folder))
    return machines.render(folders), not any(map(store.failures, folders))


def _connect(address: str) -> Any:
    if not re.fullmatch(r"(tcp://|tls://)?([\w.-]+|\[[0-9a-fA-F:]+\]):[0-9]{1,5}", address):
        raise UsageError(f"--cluster takes a Dask scheduler's address, such as tcp://head-node:8786, not {address!r}")
    try:
        from distributed import Client
    except ImportError:
        raise UsageError("--cluster needs Dask: install opstudy's cluster extra, or pip install distributed") from None
    try:
        return Client(address, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise UsageError(f"cannot reach a Dask scheduler at {address}: {error}") from None


def _hosts(client: Any, run: str) -> list[_Host]:
    from distributed.comm import get_address_host

    workers = {get_address_host(worker): worker for worker in sorted(client.nthreads())}  # one of each host's
    if not workers:
        raise UsageError("the cluster has no workers yet; start them, and wait until they have joined")
    hosts = [_Host(*pair, store.folder_of(f"{run}-{number}")) for number, pair in enumerate(workers.items(), 1)]
    if taken := [host.folder.name for host in hosts if host.folder.exists()]:
        raise UsageError(f"the run {taken[0]} is already stored, and a cluster's runs are not resumed; use a new name")
    return hosts


def _answers(
    client: Any, hosts: list[_Host], arguments: list[str], own: dict[str, bytes]
) -> Iterator[tuple[_Host, Any]]:
    """What each host returned or raised, as it comes. None stands for a host that was lost."""
    waiting = {}
    for host in hosts:
        pinned = {"workers": [host.worker], "allow_other_workers": False, "pure": False, "retries": 0}
        # Named, not pickled: the scheduler needs no opstudy, and a host without it can say so.
        task = client.submit(pkgutil.resolve_name, "opstudy.host:report", **pinned)
        waiting[host] = client.submit(operator.methodcaller("__call__", arguments, own), task, **pinned)
    while waiting:
        time.sleep(_POLL_SECONDS)
        present = [host.worker for host in waiting]
        if client.status == "running":  # a client that loses its scheduler cancels every task
            with contextlib.suppress(OSError, RuntimeError, CancelledError):
                present = list(client.nthreads())
        # Dask itself would wait for ever for a lost worker to come back.
        for host in [host for host, future in waiting.items() if future.done() or host.worker not in present]:
            future, answer = waiting.pop(host), None
            try:
                answer = future.result(_FETCH_SECONDS) if future.done() and not future.cancelled() else None
            except Exception as error:
                answer = error
            future.release()
            yield host, answer


def _keep(host: _Host, answer: Any, studies: list[str], private: bool) -> None:
    """Store what a host sent. Only the files expected are looked up, so no name of the host's becomes a path."""
    files: Any = {}
    stored = shown = _LOST
    if isinstance(answer, ImportError):
        stored = shown = "The host's Dask worker cannot import opstudy. Install this version in its environment."
    elif isinstance(answer, Exception):  # its text may hold addresses
        stored = f"The run did not come back, because of {type(answer).__name__}."
        shown = f"{stored} {answer}"
    elif isinstance(answer, dict) and isinstance(answer.get("files"), dict):
        files, shown = answer["files"], f"On the host, opstudy {answer.get('ending')}"
        stored = "The host refused. Its reason may quote private data, so only the terminal has it."
        stored = stored if private else shown
    elif answer is not None:
        stored = shown = "The host's answer is not a run."

    for study in studies:
        contents = {name: files.get(f"{study}/{name}") for name in _STUDY_FILES}
        reason, said = stored, shown
        # If the command was killed, its ending says more than the marker that it left.
        if isinstance(marker := files.get(f"{study}.failed"), bytes) and answer.get("code") == 1:
            reason = said = marker.decode(errors="replace")
        elif any(content is not None for content in contents.values()):
            reason = said = _store_study(host.folder, study, contents)
        if reason:
            anonymous = re.sub(rf"(?<![\w.-]){re.escape(host.name)}(?![\w-])", "HOST", reason)
            store.mark_failed(host.folder, study, anonymous)
        say(f"{host.folder.name}: {study}: " + (f"failed: {said.partition(chr(10))[0]}" if reason else "done"))


def _store_study(run: Path, study: str, contents: dict[str, Any]) -> str:
    """Returns why not, if it is not a whole study."""
    with staging(run) as folder:
        for name, content in contents.items():
            if isinstance(content, bytes):
                (folder / name).write_bytes(content)
        try:
            tables = store.read_study(folder)
            notebooks.read(folder / store.NOTEBOOK)
        except UsageError as error:
            return f"What came back cannot be read: {str(error).replace(f'{folder}/', '')}"
        if set(tables["provenance"].study) != {study}:
            return "What came back is another study."
        folder.rename(run / study)
    (run / f"{study}.failed").unlink(missing_ok=True)
    return ""
