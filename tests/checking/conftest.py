import json
import tempfile

import pytest
import torch

import opstudy
from opstudy import comparison
from opstudy.job import Heartbeat
from opstudy.sending import bulk
from opstudy.stages import supervisor, worker
from opstudy.system.devices import Device


@pytest.fixture
def run(monkeypatch):
    """`compare`, with its one worker in this process. It gives the summary, by variant."""

    def reports(self, lane, job):
        bulk.reader.descriptor = self._data.fileno()
        with tempfile.TemporaryFile() as file:
            inside = worker.Worker(job, Device("cpu"), Heartbeat(file.fileno(), list(job.variants)))
            for step in job.todo:
                yield json.loads(json.dumps(inside.run(*step) | {"crowded": False, "is_last": False}))

    def compare(variants, setup=lambda: (torch.randn(4, 8),), **options):
        threads = torch.get_num_threads()
        compare.results = opstudy.compare(variants, setup=setup, preset="smoke", threads=threads, **options)
        return compare.results.summary.set_index("variant")

    monkeypatch.setattr(supervisor._Run, "_reports", reports)
    monkeypatch.setattr(comparison, "_digest", lambda *_: {})
    return compare
