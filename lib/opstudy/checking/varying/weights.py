"""Give other values to the weights and buffers that hold one value throughout, as those of a new module do.

Any other weight is arbitrary already. Each variant has its own copy of a weight, so they are matched by their values.
"""

import pickle
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from opstudy.calling import arrays, trees
from opstudy.checking import perturbing
from opstudy.checking.varying.values import uneven
from opstudy.sending import pickling

Key = tuple[tuple[int, ...], bytes]  # a weight's shape, and some of its values

_VALUES_IN_A_KEY = 32


@dataclass(frozen=True)
class Held:
    """The floating arrays that a variant holds, or that the modules among its arguments do."""

    keys: frozenset[Key]
    constants: frozenset[Key]
    constants_of_modules: frozenset[Key]
    has_numpy_arrays: bool  # which cannot be replaced where they are
    byte_count: int

    @classmethod
    def by(cls, functions: Iterable[Any], arguments: tuple) -> "Held":
        leaves = trees.arrays_held_by((*functions, *_modules_in(arguments)))
        floats = {path: leaf for path, leaf in leaves.items() if arrays.is_dense(leaf) and arrays.is_floating(leaf)}
        tensors = {path: leaf for path, leaf in floats.items() if arrays.is_tensor(leaf)}
        constants = {path: leaf for path, leaf in tensors.items() if _is_constant(leaf)}
        of_modules = [leaf for path, leaf in constants.items() if arrays.is_parameter(leaf) or "_buffers" in path]
        return cls(
            keys=_keys(tensors.values()),
            constants=_keys([*of_modules, *(leaf for leaf in constants.values() if leaf.numel() > 1)]),
            constants_of_modules=_keys(of_modules),
            has_numpy_arrays=len(floats) > len(tensors),
            byte_count=sum(leaf.nbytes for leaf in trees.distinct(floats.values())),
        )

    def can_change_with(self, standard: "Held") -> bool:
        """Return whether these are the standard's own weights, and not some that were made from them, as by fusing."""
        lacks_only_constants = standard.keys - self.keys <= standard.constants_of_modules
        return self.keys <= standard.keys and lacks_only_constants and not self.has_numpy_arrays


def reweighted(pickled: bytes, keys: frozenset[Key], seed: int) -> bytes:
    """Return a pickle that loads the same function with other values in these weights."""
    return pickle.dumps(_Reweighted(pickled, keys, seed))


def in_arguments(arguments: tuple, keys: frozenset[Key], seed: int) -> tuple:
    """Return the arguments with other values in these weights of the modules among them."""
    held_ids = set(map(id, trees.leaves(_modules_in(arguments))))
    return trees.rebuilt(arguments, lambda leaf: _changed(leaf, keys, seed) if id(leaf) in held_ids else leaf)


@dataclass(frozen=True)
class _Reweighted:
    pickled: bytes
    keys: frozenset[Key]
    seed: int

    def __reduce__(self) -> tuple:
        return _load, (self.pickled, self.keys, self.seed)


def _load(pickled: bytes, keys: frozenset[Key], seed: int) -> Any:
    function = pickling.unpack(pickled)
    for leaf in trees.distinct(trees.arrays_held_by(function).values()):
        changed = _changed(leaf, keys, seed)
        if changed is not leaf:
            leaf.data = changed.detach()
    return function


def _changed(leaf: Any, keys: frozenset[Key], seed: int) -> Any:
    is_weight = arrays.is_tensor(leaf) and arrays.is_dense(leaf) and arrays.is_floating(leaf)
    if is_weight and _key(leaf) in keys and _is_constant(leaf):
        return perturbing.copy_with_values(leaf, np.asarray(uneven(arrays.to_numpy(leaf).real, seed)))
    return leaf


def _modules_in(arguments: tuple) -> tuple:
    return tuple(filter(arrays.is_module, trees.leaves(arguments, closed=callable)))


def _keys(tensors: Iterable[Any]) -> frozenset[Key]:
    return frozenset(map(_key, tensors))


def _key(tensor: Any) -> Key:
    return tuple(tensor.shape), _first_values(tensor).astype(np.complex128).tobytes()


def _first_values(tensor: Any) -> np.ndarray:
    return arrays.to_numpy(tensor.detach().reshape(-1)[:_VALUES_IN_A_KEY])


def _is_constant(tensor: Any) -> bool:
    first = _first_values(tensor)
    return len(set(first)) == 1 and bool(np.isfinite(first[0])) and bool((tensor == first[0]).all())
