import pickle
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import opstudy
from opstudy.calling.inputs import Context
from opstudy.sending import bulk
from opstudy.stages import check_stage, in_process
from opstudy.stages.messages import Imports, TimingReport
from opstudy.system.devices import Device
from opstudy.workers import pool, process


@pytest.fixture
def run(monkeypatch):
    """`compare`, with the work of its processes done in this one. It gives the summary, by variant."""

    def start(assignment, announce, data_descriptor):
        bulk.reader.descriptor = data_descriptor
        return Context(assignment.job, Device("cpu"), announce)

    def run_here(work, interpreter, data, poll_seconds):
        for report in work.function(lambda *_: None, data.fileno()):
            if isinstance(report, TimingReport):  # this process has thread pools that a worker would not
                report = replace(report, thread_pools_compete=False)
            if not isinstance(report, Imports):
                yield [pickle.loads(pickle.dumps(report))]

    def compare(variants, setup=lambda: (torch.randn(4, 8),), **options):
        threads = torch.get_num_threads()
        compare.results = opstudy.compare(variants, setup=setup, preset="smoke", threads=threads, **options)
        return compare.results.summary.set_index("variant")

    monkeypatch.setattr(pool.InterpreterPool, "start", lambda *_: None)
    monkeypatch.setattr(pool.InterpreterPool, "ready", lambda *_: SimpleNamespace(can_fork=False))
    monkeypatch.setattr(in_process, "start", start)
    monkeypatch.setattr(in_process, "describe", lambda *_: {})
    monkeypatch.setattr(process, "run", run_here)
    monkeypatch.setattr(check_stage, "_process_count", lambda job: 1)
    return compare


@pytest.fixture
def search(run):
    """`check`, with the work of its processes done in this one."""

    def check(variants, setup, **options):
        return opstudy.check(variants, setup=setup, threads=torch.get_num_threads(), **options)

    return check
