import pytest
import torch

import opstudy


@pytest.fixture
def run(in_this_process):
    """`compare`, with the work of its processes done in this one. It gives the summary, by variant."""

    def compare(variants, setup=lambda: (torch.randn(4, 8),), **options):
        threads = torch.get_num_threads()
        compare.results = opstudy.compare(variants, setup=setup, preset="smoke", threads=threads, **options)
        return compare.results.summary.set_index("variant")

    return compare


@pytest.fixture
def search(run):
    """`check`, with the work of its processes done in this one."""

    def check(variants, setup, **options):
        return opstudy.check(variants, setup=setup, threads=torch.get_num_threads(), **options)

    return check
