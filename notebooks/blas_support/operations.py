"""Inputs, and references that use no BLAS. Workers that have only NumPy import this."""

from typing import Any

import numpy as np

from opstudy import Op
from opstudy.errors import require_choice, require_whole_number

# These repeat opstudy's `scaled` check, which does not apply where the check is a function.
TOLERANCES = {"float32": 2.0**-15, "float64": 2.0**-40}


def noise(*shape: int, dtype: str) -> np.ndarray:
    """Return uniform noise with mean 0 and variance 1."""
    return ((np.random.random_sample(shape) - 0.5) * 12**0.5).astype(dtype)


def two_matrices(n: int, dtype: str) -> tuple[np.ndarray, np.ndarray]:
    return noise(n, n, dtype=dtype), noise(n, n, dtype=dtype)


def matrix_and_vector(n: int, dtype: str) -> tuple[np.ndarray, np.ndarray]:
    return noise(n, n, dtype=dtype), noise(n, dtype=dtype)


def positive_definite(n: int, dtype: str) -> tuple[np.ndarray]:
    """Return symmetric noise, whose eigenvalues lie within 2√(2n) of zero, with twice that added to its diagonal."""
    half = noise(n, n, dtype=dtype)
    return (half + half.T + 4 * (2 * n) ** 0.5 * np.eye(n, dtype=dtype),)


def scores(rows: int, cols: int) -> tuple[np.ndarray]:
    return (noise(rows, cols, dtype="float32"),)


def softmax_by_definition(x: np.ndarray) -> np.ndarray:
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def times(matrix: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Multiply each vector by the matrix, in float64. einsum does that in a loop, and calls no BLAS."""
    return np.einsum("ij,...j->...i", matrix.astype(np.float64, copy=False), vectors)


# Without a BLAS, a large product would take seconds in every worker. Freivalds' check reads every element too, but
# compares what the two sides do to a few vectors of signs.
def _signs(n: int) -> np.ndarray:
    return np.random.default_rng(0).choice([-1.0, 1.0], (4, n))


def product_on_signs(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return times(a, times(b, _signs(len(b))))


def matrix_on_signs(a: np.ndarray) -> np.ndarray:
    return times(a, _signs(len(a)))


def is_the_product(output: Any, expected: np.ndarray) -> None:
    """Raise AssertionError unless the output does to the signs what the true product does."""
    _require_close(matrix_on_signs(_square_matrix(output, expected)), expected)


def is_the_factor(output: Any, expected: np.ndarray) -> None:
    """Raise AssertionError unless the output is lower triangular, and gives the matrix when multiplied out."""
    lower = _square_matrix(output, expected)
    if np.triu(lower, 1).any():
        raise AssertionError("the factor is not lower triangular")
    _require_close(product_on_signs(lower, lower.T), expected)


def _square_matrix(output: Any, expected: np.ndarray) -> np.ndarray:
    """Return the output as an array. Raise AssertionError if its dtype or its shape is wrong."""
    matrix = np.asarray(output)
    side = expected.shape[-1]
    shape = (side, side)
    if (matrix.dtype, matrix.shape) != (expected.dtype, shape):
        raise AssertionError(f"got {matrix.dtype} {matrix.shape}, expected {expected.dtype} {shape}")
    return matrix


def _require_close(actual: np.ndarray, expected: np.ndarray) -> None:
    tolerance = TOLERANCES[expected.dtype.name]
    floor = tolerance * np.sqrt(np.mean(expected**2))
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=floor, err_msg="applied to random signs")


def _footprint(n: int, dtype: str) -> float:
    """Return the bytes that a case needs. Raise UsageError if the case is not valid."""
    require_whole_number("a matrix's side", n, least=8)
    require_choice("dtype", dtype, TOLERANCES)
    return 64 * n**2


MATMUL = Op("matmul", setup=two_matrices, reference=product_on_signs, check=is_the_product, footprint=_footprint)
MATRIX_VECTOR = Op("matrix-vector", setup=matrix_and_vector, reference=times, footprint=_footprint)
CHOLESKY = Op("Cholesky", setup=positive_definite, reference=matrix_on_signs, check=is_the_factor, footprint=_footprint)
SOFTMAX = Op("softmax", setup=scores, reference=softmax_by_definition, check="relative")
