import doctest

import pytest

import opstudy.kernels

pytestmark = pytest.mark.slow

NAMES = [pytest.param(name, marks=pytest.mark.extras if name == "generate" else ()) for name in opstudy.kernels.__all__]


@pytest.mark.parametrize("name", NAMES)
def test_the_example_in_the_docstring(name):
    if name == "generate":
        pytest.importorskip("transformers")
    (example,) = doctest.DocTestFinder().find(getattr(opstudy.kernels, name))
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted > 0
    assert failed == 0
