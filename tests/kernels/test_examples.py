import doctest

import pytest

import opstudy.kernels

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", opstudy.kernels.__all__)
def test_the_example_in_the_docstring(name):
    (example,) = doctest.DocTestFinder().find(getattr(opstudy.kernels, name))
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted > 0
    assert failed == 0
