"""Run the backward pass, for a function's inputs and for the parameters that it holds or is given."""

from typing import Any, NamedTuple

from opstudy.calling import arrays, trees
from opstudy.calling.failures import Mismatch
from opstudy.spec import Function


class WithGradients(NamedTuple):
    output: Any
    gradients: tuple  # of the inputs
    parameters: dict[str, Any]  # by name; None where no gradient reached one


def require_gradients(arguments: tuple) -> tuple:
    def as_input(x: Any) -> Any:
        return x.detach().requires_grad_() if arrays.is_tensor(x) and arrays.is_floating(x) else x

    return trees.rebuilt(arguments, as_input, closed=callable)


def copied(arguments: tuple) -> tuple:
    """Autograd refuses to change in place a tensor that starts the graph."""
    return trees.rebuilt(trees.copied(arguments), lambda x: x.clone() if _is_in_graph(x) else x, closed=callable)


class Backward:
    """The forward pass and then the backward one, from the same upstream gradient for every variant."""

    def __init__(self, function: Function, upstream: Any = None, own: Any = None) -> None:
        self._function, self._upstream, self._own = function, upstream, own
        self._flowing_in: list[Any] = []
        self._modules: list[Any] | None = None
        self._trained: dict[str, Any] = {}

    def __call__(self, *arguments: Any) -> WithGradients:
        import torch

        given = trees.leaves(arguments, closed=callable)
        inputs, modules = list(filter(_is_in_graph, given)), list(filter(callable, given))
        # A function that works in place gets copies, whose place in the graph it then overwrites.
        sources = [x if x.is_leaf else torch.autograd.graph.get_gradient_edge(x) for x in inputs]
        output = self._function(*arguments)
        if not (outputs := list(filter(_is_in_graph, trees.leaves(output, closed=callable)))):
            raise NotImplementedError("its output has no gradient")
        if not self._flowing_in:
            generator = torch.Generator().manual_seed(0)
            self._flowing_in = [_upstream(leaf, self._upstream, generator) for leaf in outputs]
            self._as_drawn = trees.fingerprint(self._flowing_in)
        if modules != self._modules:  # walking a model takes too long to do in every timed call
            self._modules, self._trained = modules, _parameters((self._own, *modules), outputs)
        if not (sources := [*sources, *self._trained.values()]):
            raise TypeError("nothing takes a gradient: it has no floating argument, and holds no parameter")
        found = torch.autograd.grad(outputs, sources, self._flowing_in, allow_unused=True)
        of_inputs = [torch.zeros_like(x) if each is None else each for x, each in zip(inputs, found, strict=False)]
        return WithGradients(output, tuple(of_inputs), dict(zip(self._trained, found[len(inputs) :], strict=True)))

    def for_other_inputs(self) -> "Backward":
        """Their outputs may have another shape, or be sparse in other places."""
        return Backward(self._function, self._upstream, self._own)

    def require_upstream_intact(self) -> None:
        """Autograd may hand the same gradient to another branch of the graph."""
        if trees.fingerprint(self._flowing_in) != self._as_drawn:
            raise Mismatch("its backward pass changed the gradient that flows in. It must work on a copy")


def _is_in_graph(leaf: Any) -> bool:
    return arrays.is_tensor(leaf) and leaf.requires_grad


def _parameters(holders: tuple, outputs: list[Any]) -> dict[str, Any]:
    """Those of each module that the graph reaches, or of all if it reaches none, and bare ones, by name."""
    waiting, nodes = [leaf.grad_fn for leaf in outputs], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += [source for source, _ in node.next_functions]
    reached = {id(node.variable) for node in nodes if hasattr(node, "variable")}
    by_owner: dict[trees.Path, dict[trees.Path, Any]] = {}
    held = {path: leaf for path, leaf in trees.held_by(holders).items() if _is_in_graph(leaf) and leaf.is_leaf}
    first_paths = {id(leaf): path for path, leaf in reversed(held.items())}  # tied weights have several
    for path in (path for path in held if first_paths[id(held[path])] == path):
        start = next((place for place, key in enumerate(path) if key in trees.MODULE_KEYS), len(path) - 1)
        by_owner.setdefault(path[:start], {})[path[start:]] = held[path]
    owners = {owner: own for owner, own in by_owner.items() if reached & set(map(id, own.values()))} or by_owner
    prefixes = {owner: (owner[1:] or (f"module {owner[0]}",)) * (len(owners) > 1) for owner in owners}
    return {trees.name((*prefixes[owner], *path)): leaf for owner in owners for path, leaf in owners[owner].items()}


def _upstream(output: Any, given: Any, generator: Any) -> Any:
    import torch

    if given is not None:
        return given.to(output.dtype).to(output.device).clone()
    if arrays.is_sparse(output):
        pattern = output.detach().to_sparse_coo().coalesce()
        values = _upstream(pattern.values(), None, generator)
        noise = torch.sparse_coo_tensor(pattern.indices(), values, output.shape, check_invariants=False)
        return noise if output.is_sparse else noise.to_sparse(layout=output.layout)
    # Values that every floating type holds exactly, so that the reference gets the same ones.
    parts = [torch.randint(-128, 129, output.shape, generator=generator) / 64 for _ in range(1 + output.is_complex())]
    return (torch.complex(*parts) if output.is_complex() else parts[0]).to(output.dtype).to(output.device)
