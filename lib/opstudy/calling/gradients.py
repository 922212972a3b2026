"""Run the backward pass, for a function's inputs and for the parameters that it holds or is given."""

from typing import Any, NamedTuple

from opstudy.calling import arrays, trees
from opstudy.calling.failures import Mismatch
from opstudy.calling.trees import Path
from opstudy.spec import Function


class WithGradients(NamedTuple):
    output: Any
    gradients: tuple  # of the inputs
    parameters: dict[str, Any]  # their gradients by name; None for a parameter that no gradient reached


def require_gradients(arguments: tuple) -> tuple:
    """Return the arguments with each floating tensor made an input of the graph. Modules are left as they are."""

    def as_input(leaf: Any) -> Any:
        if arrays.is_tensor(leaf) and arrays.is_floating(leaf):
            return leaf.detach().requires_grad_()
        return leaf

    return trees.rebuilt(arguments, as_input, closed=callable)


def copied(arguments: tuple) -> tuple:
    """Return a copy that a call may change in place, which autograd forbids for a tensor that starts the graph."""

    def as_writable(leaf: Any) -> Any:
        return leaf.clone() if _is_in_graph(leaf) else leaf

    return trees.rebuilt(trees.copied(arguments), as_writable, closed=callable)


class Backward:
    """A function's forward pass and then its backward pass, from the same upstream gradient for every variant.

    `upstream` is that gradient, or None for a random one. `users_function` is the function or module that `function`
    may wrap, and in which the parameters are looked for. `layout` gives the upstream gradient other strides.
    """

    def __init__(
        self, function: Function, upstream: Any = None, users_function: Any = None, layout: trees.Change | None = None
    ) -> None:
        self._function = function
        self._chosen_upstream = upstream
        self._users_function = users_function
        self._layout = layout
        # The first call fills these in.
        self._upstream_gradients: list[Any] = []
        self._upstream_fingerprint: int | None = None
        self._modules: list[Any] | None = None  # those among the arguments
        self._parameters: dict[str, Any] = {}

    def __call__(self, *arguments: Any) -> WithGradients:
        import torch

        argument_leaves = trees.leaves(arguments, closed=callable)
        inputs = list(filter(_is_in_graph, argument_leaves))
        modules = list(filter(callable, argument_leaves))
        # A function that works in place gets copies, whose place in the graph it then overwrites.
        input_edges = [x if x.is_leaf else torch.autograd.graph.get_gradient_edge(x) for x in inputs]

        output = self._function(*arguments)
        outputs = list(filter(_is_in_graph, trees.leaves(output, closed=callable)))
        if not outputs:
            raise NotImplementedError("its output has no gradient")

        if not self._upstream_gradients:
            self._make_upstream_gradients(outputs)
        if modules != self._modules:  # walking a model takes too long to do in every timed call
            self._parameters = _trained_parameters((self._users_function, *modules), outputs)
            self._modules = modules
        sources = [*input_edges, *self._parameters.values()]
        if not sources:
            raise TypeError("nothing takes a gradient: it has no floating argument, and holds no parameter")

        gradients = torch.autograd.grad(outputs, sources, self._upstream_gradients, allow_unused=True)
        input_gradients = [
            torch.zeros_like(x) if gradient is None else gradient
            for x, gradient in zip(inputs, gradients, strict=False)
        ]
        parameter_gradients = dict(zip(self._parameters, gradients[len(inputs) :], strict=True))
        return WithGradients(output, tuple(input_gradients), parameter_gradients)

    def for_other_inputs(self) -> "Backward":
        """Return a twin with upstream gradients of its own, since other outputs may differ in shape or sparsity."""
        return Backward(self._function, self._chosen_upstream, self._users_function, self._layout)

    def require_upstream_intact(self) -> None:
        """Raise Mismatch if a call wrote to its upstream gradient, which autograd may hand to other branches too."""
        if trees.fingerprint(self._upstream_gradients) != self._upstream_fingerprint:
            raise Mismatch("its backward pass changed the gradient that flows in. It must work on a copy")

    def _make_upstream_gradients(self, outputs: list[Any]) -> None:
        import torch

        if self._chosen_upstream is None:
            generator = torch.Generator().manual_seed(0)
            self._upstream_gradients = [_random_gradient(output, generator) for output in outputs]
        else:
            chosen = self._chosen_upstream
            self._upstream_gradients = [chosen.to(output.dtype).to(output.device).clone() for output in outputs]
        if self._layout:
            self._upstream_gradients = list(map(self._layout, self._upstream_gradients))
        self._upstream_fingerprint = trees.fingerprint(self._upstream_gradients)


def _is_in_graph(leaf: Any) -> bool:
    return arrays.is_tensor(leaf) and leaf.requires_grad


def _random_gradient(output: Any, generator: Any) -> Any:
    """Return random values in an output's shape, dtype and layout."""
    import torch

    if arrays.is_sparse(output):
        pattern = output.detach().to_sparse_coo().coalesce()
        values = _random_gradient(pattern.values(), generator)
        gradient = torch.sparse_coo_tensor(pattern.indices(), values, output.shape, check_invariants=False)
        return gradient if output.is_sparse else gradient.to_sparse(layout=output.layout)

    def draw() -> Any:
        # Every floating type holds these values exactly, so the reference gets the same ones.
        return torch.randint(-128, 129, output.shape, generator=generator) / 64

    values = torch.complex(draw(), draw()) if output.is_complex() else draw()
    return values.to(output.dtype).to(output.device)


def _trained_parameters(holders: tuple, outputs: list[Any]) -> dict[str, Any]:
    """Return, by name, the parameters whose gradients a call computes.

    `holders` are the user's function and the modules among its arguments. A function may hold a model that this call
    does not use, as `lambda x: models["small"](x)` holds all of `models`. So a module counts only if the graph reaches
    one of its parameters. All of its parameters count then, so that a check can see which of them get no gradient.
    If the graph reaches no module, all of them count.
    """
    by_owner = _parameters_by_owner(holders)
    reached_ids = _ids_of_graph_inputs(outputs)
    used_by_owner = {}
    for owner, parameters in by_owner.items():
        if any(id(parameter) in reached_ids for parameter in parameters.values()):
            used_by_owner[owner] = parameters
    return _by_name(used_by_owner or by_owner)


def _parameters_by_owner(holders: tuple) -> dict[Path, dict[Path, Any]]:
    """Return the trainable tensors, by the path of their owner, and then by their path within it."""
    by_owner: dict[Path, dict[Path, Any]] = {}
    seen_ids = set()  # tied weights have several paths, of which the first counts
    for path, leaf in trees.arrays_held_by(holders).items():
        if _is_in_graph(leaf) and leaf.is_leaf and id(leaf) not in seen_ids:
            seen_ids.add(id(leaf))
            owner = _owner_of(path)
            by_owner.setdefault(owner, {})[path[len(owner) :]] = leaf
    return by_owner


def _owner_of(path: Path) -> Path:
    """Return the path of the outermost module around a parameter. For a bare one, it is that of its container."""
    for position, key in enumerate(path):
        if key in trees.MODULE_KEYS:
            return path[:position]
    return path[:-1]


def _ids_of_graph_inputs(outputs: list[Any]) -> set[int]:
    """Return the ids of the tensors at which the outputs' graph starts."""
    nodes = set()
    unvisited = [output.grad_fn for output in outputs]
    while unvisited:
        node = unvisited.pop()
        if node is not None and node not in nodes:
            nodes.add(node)
            unvisited += [source for source, _ in node.next_functions]
    return {id(node.variable) for node in nodes if hasattr(node, "variable")}


def _by_name(by_owner: dict[Path, dict[Path, Any]]) -> dict[str, Any]:
    """Name each parameter as its module does, after its owner's name if there are several: "encoder.weight"."""
    named = {}
    for owner, parameters in by_owner.items():
        prefix: Path = ()
        if len(by_owner) > 1:
            # A path starts with a position among the holders, which is all that a holder itself has for a name.
            prefix = owner[1:] or (f"module {owner[0]}",)
        for path, parameter in parameters.items():
            named[trees.name((*prefix, *path))] = parameter
    return named
