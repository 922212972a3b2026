"""Read and pickle annotations that name what is not defined.

From Python 3.14 on, an annotation is evaluated only when it is read. So code that runs well may have one that raises
NameError, such as a class that is imported under `if TYPE_CHECKING`. Such a name is kept as a ForwardRef.
"""

import contextlib
import inspect
import sys
import typing
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

if sys.version_info >= (3, 14):
    import annotationlib


def signature(function: Callable) -> inspect.Signature:
    """Return `inspect.signature(function)`, whatever its annotations name."""
    if sys.version_info >= (3, 14):
        return inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)
    return inspect.signature(function)


@contextlib.contextmanager
def made_readable(function: FunctionType) -> Iterator[None]:
    """Let cloudpickle read a function's `__annotations__`, and then leave the function as it was."""
    with contextlib.ExitStack() as undo:
        if sys.version_info >= (3, 14) and function.__annotate__:
            undo.callback(setattr, function, "__annotate__", function.__annotate__)
            function.__annotations__ = annotationlib.get_annotations(function, format=annotationlib.Format.FORWARDREF)
        yield


def reduce_to_name(value: Any) -> tuple | None:
    """Return how to pickle a ForwardRef, a `type` alias or a type parameter, which are evaluated lazily too."""
    if isinstance(value, typing.ForwardRef):  # it holds the whole namespace in which the name was not found
        return typing.ForwardRef, (value.__forward_arg__,)
    if type(value).__name__ == "TypeAliasType" and value.__module__ == "__main__":  # pickle would look for it there
        return typing.ForwardRef, (value.__name__,)
    if isinstance(value, typing.TypeVar) and getattr(value, "__infer_variance__", False):  # as in `def f[T: Tensor]`
        return typing.TypeVar, (value.__name__,)
    return None
