"""Run the backward pass, for a function's inputs and a module's parameters."""

from typing import Any, NamedTuple

from opstudy.measure import arrays, trees
from opstudy.spec import Function


class WithGradients(NamedTuple):
    output: Any
    gradients: tuple  # of the inputs
    parameters: tuple = ()  # a (name, size, gradient) for each; the gradient is None if none reached it


def require_gradients(arguments: tuple) -> tuple:
    return arrays.map_tensors(lambda x: x.detach().requires_grad_() if x.is_floating_point() else x, arguments)


def with_backward(function: Function, upstream: Any = None, module: Any = None) -> Function:
    """The forward pass and then the backward one, from the same upstream gradient for every variant.

    It takes the gradients of the floating arguments, and of the parameters of `module` and of modules among them.
    """
    import torch

    flowing_in: list[Any] = []
    modules: list[Any] | None = None
    trained: list[tuple[str, Any]] = []

    def forward_and_backward(*arguments: Any) -> WithGradients:
        nonlocal modules, trained
        inputs, given_modules = [], [] if module is None else [module]
        for leaf in trees.leaves(arguments):
            if getattr(leaf, "requires_grad", False):
                inputs.append(leaf)
            elif isinstance(leaf, torch.nn.Module):
                given_modules.append(leaf)
        # A function that works in place gets copies, whose place in the graph it then overwrites.
        sources = [x if x.is_leaf else torch.autograd.graph.get_gradient_edge(x) for x in inputs]
        output = function(*arguments)
        outputs = [leaf for leaf in trees.leaves(output) if getattr(leaf, "requires_grad", False)]
        if not outputs:
            raise NotImplementedError("its output has no gradient")
        if not flowing_in:
            generator = torch.Generator().manual_seed(0)
            flowing_in.extend(_upstream(leaf, upstream, generator) for leaf in outputs)
        if given_modules != modules:  # walking a model takes too long to do in every timed call
            modules, trained = given_modules, _trained_parameters(given_modules)
        if not sources and not trained:
            raise TypeError("nothing takes a gradient: give the module itself as the variant, or return it from setup")
        found = torch.autograd.grad(outputs, sources + [each for _, each in trained], flowing_in, allow_unused=True)
        of_inputs = [torch.zeros_like(x) if each is None else each for x, each in zip(inputs, found, strict=False)]
        of_parameters = [(name, x.numel(), each) for (name, x), each in zip(trained, found[len(inputs) :], strict=True)]
        return WithGradients(output, tuple(of_inputs), tuple(of_parameters))

    return forward_and_backward


def leaves_out_parameters(result: WithGradients) -> bool:
    """Whether the graph reaches parameters that got no gradient, as those of a module that a function closes over."""
    waiting = [leaf.grad_fn for leaf in trees.leaves(result.output) if arrays.is_tensor(leaf)]
    nodes = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += [source for source, _ in node.next_functions]
    reached = sum(arrays.is_parameter(getattr(node, "variable", None)) for node in nodes)
    return reached > sum(gradient is not None for _, _, gradient in result.parameters)


def _trained_parameters(modules: list[Any]) -> list[tuple[str, Any]]:
    found = {}
    for number, module in enumerate(modules, 1):
        suffix = f" of module {number}" if len(modules) > 1 else ""
        for name, parameter in module.named_parameters():
            if parameter.requires_grad:
                found[id(parameter)] = (name.replace("_orig_mod.", "") + suffix, parameter)  # torch.compile's prefix
    return list(found.values())


def _upstream(output: Any, given: Any, generator: Any) -> Any:
    import torch

    if given is not None:
        return given.to(output.dtype).to(output.device)
    if arrays.is_sparse(output):
        pattern = output.detach().to_sparse_coo().coalesce()
        values = _upstream(pattern.values(), None, generator)
        noise = torch.sparse_coo_tensor(pattern.indices(), values, output.shape, check_invariants=False)
        return noise if output.is_sparse else noise.to_sparse(layout=output.layout)
    # Values that every floating type holds exactly, so that the reference gets the same ones.
    return (torch.randint(-128, 129, output.shape, generator=generator) / 64).to(output.dtype).to(output.device)
