"""Start the same studies on every host of a Dask cluster, and wait for their runs."""

import contextlib
import operator
import pkgutil
import re
import time
from collections.abc import Iterator
from concurrent.futures import CancelledError
from pathlib import Path
from typing import Any

from opstudy import store
from opstudy.cluster import shipping
from opstudy.cluster.receiving import LOST, Host, store_answer
from opstudy.diff import machines
from opstudy.errors import UsageError
from opstudy.run import notebooks, rendering, runs
from opstudy.system.progress import say

_ADDRESS = re.compile(r"(tcp://|tls://)?([\w.-]+|\[[0-9a-fA-F:]+\]):[0-9]{1,5}")
_POLL_SECONDS = 0.5
_FETCH_SECONDS = 120


def report(
    address: str, studies: list[str], preset: str, device: str, run: str | None, settings: list[str]
) -> tuple[Path, bool]:
    """Run studies on each host, and store one run for each.

    Return the page that sets the machines side by side, and whether every host finished every study.
    """
    run = runs.checked_name(run, preset, device)  # whether the device is there is for each host to say
    chosen = notebooks.choose(studies)
    study_names = [notebook.name for notebook in chosen.values()]
    assigned = notebooks.assign(list(chosen.values()), settings)
    is_private = any(notebook.private(assigned[notebook.name]) for notebook in chosen.values())
    user_files = shipping.files_of(notebook for study, notebook in chosen.items() if study.endswith(".ipynb"))
    arguments = _host_arguments(list(chosen), preset, device, settings)

    with _connect(address) as client:
        hosts = _hosts(client, run)
        for host in hosts:
            say(f"{host.folder.name}: on {host.name}")
            for study in study_names:  # written first, so that it stands however this process ends
                store.mark_failed(host.folder, study, LOST)
        for host, answer in _answers(client, hosts, arguments, user_files):
            store_answer(host, answer, study_names, is_private)

    folders = [host.folder for host in hosts]
    for folder in folders:
        rendering.render(str(folder))
    page = machines.render(folders)
    is_complete = not any(store.failures(folder) for folder in folders)
    return page, is_complete


def _host_arguments(studies: list[str], preset: str, device: str, settings: list[str]) -> list[str]:
    """Return the arguments of `opstudy report` on a host, where the user's notebooks lie in the working folder."""
    arguments = [f"--preset={preset}", f"--device={device}"]
    for setting in settings:
        arguments += ["-p", setting]
    return arguments + [Path(study).name for study in studies]


def _connect(address: str) -> Any:
    """Return a Dask client of the scheduler at this address. Raise UsageError if there is none."""
    if not _ADDRESS.fullmatch(address):
        raise UsageError(f"--cluster takes a Dask scheduler's address, such as tcp://head-node:8786, not {address!r}")
    try:
        from distributed import Client
    except ImportError:
        raise UsageError("--cluster needs Dask: install opstudy's cluster extra, or pip install distributed") from None
    try:
        return Client(address, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise UsageError(f"cannot reach a Dask scheduler at {address}: {error}") from None


def _hosts(client: Any, run: str) -> list[Host]:
    """Return the cluster's hosts, each with one of its Dask workers and a new run named after `run`."""
    from distributed.comm import get_address_host

    worker_of_host = {get_address_host(worker): worker for worker in sorted(client.nthreads())}
    if not worker_of_host:
        raise UsageError("the cluster has no Dask workers yet; start them, and wait until they have joined")
    hosts = []
    for number, (name, worker) in enumerate(worker_of_host.items(), 1):
        folder = store.folder_of(f"{run}-{number}")
        if folder.exists():
            raise UsageError(
                f"the run {folder.name} is already stored, and a cluster's runs are not resumed; use a new name"
            )
        hosts.append(Host(name, worker, folder))
    return hosts


def _answers(
    client: Any, hosts: list[Host], arguments: list[str], user_files: dict[str, bytes]
) -> Iterator[tuple[Host, Any]]:
    """Start every host, and yield each with what it returned or raised, as that comes. A lost host's answer is None."""
    waiting = {host: _submit(client, host, arguments, user_files) for host in hosts}
    while waiting:
        time.sleep(_POLL_SECONDS)
        lost = _lost_hosts(client, list(waiting))
        ended = [host for host, future in waiting.items() if future.done() or host in lost]
        for host in ended:
            future = waiting.pop(host)
            answer = _answer_of(future)
            future.release()
            yield host, answer


def _submit(client: Any, host: Host, arguments: list[str], user_files: dict[str, bytes]) -> Any:
    """Start `opstudy.host.report` on one host, and return its future."""
    on_this_host = {"workers": [host.dask_worker], "allow_other_workers": False, "pure": False, "retries": 0}
    # The function is named and not pickled, so the scheduler needs no opstudy, and a host without it can say so.
    function = client.submit(pkgutil.resolve_name, "opstudy.host:report", **on_this_host)
    return client.submit(operator.methodcaller("__call__", arguments, user_files), function, **on_this_host)


def _lost_hosts(client: Any, hosts: list[Host]) -> list[Host]:
    """Return the hosts whose Dask worker has left the cluster. Dask itself would wait for ever for it to come back."""
    if client.status == "running":  # a client that loses its scheduler cancels every task
        with contextlib.suppress(OSError, RuntimeError, CancelledError):
            workers = list(client.nthreads())
            return [host for host in hosts if host.dask_worker not in workers]
    return []


def _answer_of(future: Any) -> Any:
    """Return what a task returned, or the exception that it raised, or None if it never finished."""
    try:
        if not future.done() or future.cancelled():
            return None
        return future.result(_FETCH_SECONDS)
    except Exception as error:
        return error
