"""Call a variant, or the standard that it is judged by, on a variation. Each call starts from scratch."""

import contextlib
import functools
import pickle
from dataclasses import replace
from typing import Any

from opstudy.calling import arrays, calls, effects, inputs, trees
from opstudy.calling.case import BuiltCase
from opstudy.calling.effects import Result
from opstudy.calling.inputs import Context, Style
from opstudy.calling.trees import Change
from opstudy.checking.judge import REFERENCE
from opstudy.checking.perturbing import with_changed_weights
from opstudy.checking.varying import strides, weights
from opstudy.checking.varying.data import Data
from opstudy.checking.varying.loading import Loader
from opstudy.checking.varying.variation import Variation
from opstudy.job import Activity, PackedVariant, Task
from opstudy.spec import Case
from opstudy.system import clock
from opstudy.system.devices import HOST, Device


class Caller:
    """The standard is the reference, or else the baseline. Making a caller runs the user's setup."""

    def __init__(self, context: Context, task: Task) -> None:
        self.job = job = context.job
        self.device = context.device
        self.source = REFERENCE if job.reference else job.baseline
        self.prepared_functions: set[str] = set()  # the variants whose function came from their prepare step
        self.case = task.case or {}
        self._context = context
        self._task = task
        self._loader = Loader()
        if job.reference:  # if one of the variants works in place, the reference may too
            mutates = any(variant.mutates for variant in job.variants.values())
            self._standard = PackedVariant(job.reference, mutates=mutates)
        else:
            self._standard = _uncompiled(job.variants[job.baseline])
        device = Device(HOST) if job.reference else context.device
        self._standards_tree = None  # if it is another than this process runs against
        if not job.reference and job.tree_of(job.baseline) is not context.tree:
            self._standards_tree = job.tree_of(job.baseline)
            job = job.seen_by(job.baseline)
        self._standards_context = Context(job, device, self._announce_standard)
        self._standards_models: dict[int, tuple[Any, Any]] = {}  # each with the variants' model, by whose id it is

        start = clock.now()
        self._from_setup = self._set_up(task)
        self.setup_seconds = clock.now() - start
        arguments = calls.first_arguments(self._from_setup)
        functions = map(self._load, [self._standard, *job.variants.values()])
        self.original = Data(arguments, _argument_names(functions, len(arguments)))

    def set_up(self, case: Case) -> Data:
        """Return what the user's setup gives for another case."""
        arguments = self._set_up(replace(self._task, case=case))
        return replace(self.original, arguments=calls.first_arguments(arguments))

    @functools.cached_property
    def standards_weights(self) -> weights.Held:
        with self._in_standards_tree():
            return weights.Held.by(self._functions_of(self._standard), self._for_standard(self.original).arguments)

    def weights_of(self, name: str) -> weights.Held:
        return weights.Held.by(self._functions_of(self.job.variants[name]), self.original.arguments)

    def held_by(self, name: str) -> list[Any]:
        """Return the leaves that a variant closes over."""
        return list(trees.held_by(self._load(self.job.variants[name])).values())

    @functools.cached_property
    def weights_by_dtype(self) -> list[Any]:
        """One tensor of each dtype that the standard holds."""
        with self._in_standards_tree():
            held = trees.arrays_held_by(self._load(self._standard)).values()
        return list({leaf.dtype: leaf for leaf in held if arrays.is_tensor(leaf)}.values())

    def is_left_uncompiled(self, name: str, variation: Variation) -> bool:
        """Each shape would take seconds to compile. But stale state, in a row of calls, is the compiler's own fault."""
        return self.job.variants[name].compiles and variation.calls == 1

    def call_variant(self, name: str, variation: Variation) -> Result:
        variant = self.job.variants[name]
        if self.is_left_uncompiled(name, variation):
            variant = _uncompiled(variant)
        return self._call(self._context, name, variant, variation, None, self.job.seed)

    def call_standard(self, variation: Variation, change: Change | None = None, seed: int | None = None) -> Result:
        """The standard gets the usual strides. `change` is applied to its inputs and to its weights."""
        layout = variation.upstream_layout
        plain_layout = (lambda gradient: strides.contiguous(layout(gradient))) if layout else None
        variation = replace(
            variation, data=self._for_standard(variation.data), layouts={}, upstream_layout=plain_layout
        )
        seed = self.job.seed if seed is None else seed
        with self._in_standards_tree():
            result = self._call(self._standards_context, self.source, self._standard, variation, change, seed)
        return replace(result, mutates=False) if self.job.reference else result

    def _in_standards_tree(self) -> contextlib.AbstractContextManager:
        return self._standards_tree.visiting() if self._standards_tree else contextlib.nullcontext()

    def _set_up(self, task: Task) -> tuple:
        """Run the user's setup. A baseline of another revision shares its data, but must have its own models."""
        arguments = inputs.set_up(self._context, task, None, self.job.seed)
        tree = self._standards_tree
        if not tree:
            return arguments
        leaves = Data(calls.first_arguments(arguments), ()).leaves
        models = {
            place: leaf for place, leaf in leaves.items() if callable(leaf) or tree.defines(type(leaf).__module__)
        }
        if models:
            with tree.visiting():
                its_arguments = inputs.set_up(self._standards_context, task, None, self.job.seed)
            its_leaves = Data(calls.first_arguments(its_arguments), ()).leaves
            self._standards_models |= {id(model): (its_leaves[place], model) for place, model in models.items()}
        return arguments

    def _for_standard(self, data: Data) -> Data:
        models = self._standards_models
        if not models:
            return data
        return data.with_leaves(
            {place: models[id(leaf)][0] for place, leaf in data.leaves.items() if id(leaf) in models}
        )

    def _call(
        self,
        context: Context,
        name: str,
        variant: PackedVariant,
        variation: Variation,
        change: Change | None,
        seed: int,
    ) -> Result:
        arguments = variation.data.copied().arguments
        if variation.other_weights:
            variant = _reweighted(variant, variation.other_weights, self.job.seed)
            arguments = weights.in_arguments(arguments, variation.other_weights, self.job.seed)
        if change:
            arguments = trees.rebuilt(arguments, change)
        context = replace(context, job=replace(self.job, variants={name: variant}))
        style = replace(
            Style.of(self.job, None),
            lay_out=functools.partial(_laid_out, variation),
            upstream_layout=variation.upstream_layout,
        )
        case = BuiltCase(
            context, self._task, calls.with_pools(arguments, like=self._from_setup), style, self._loader.load
        )
        case.require_runnable(name)
        case.build(name)
        call = case.calls[name]
        if call.was_prepared:
            self.prepared_functions.add(name)

        def run(call_arguments: tuple) -> Any:
            with self._loader.calling(call.users_function):
                for _ in range(variation.calls):
                    output = calls.wait_for(case.call(name, call_arguments, seed))
            return output

        with with_changed_weights(call.users_function, change) if change else contextlib.nullcontext():
            return effects.observe(call, call.argument_sets[0], run)

    def _announce_standard(self, activity: Activity, variant: str | None = None) -> None:
        self._context.announce(activity)  # so that no variant is blamed

    def _load(self, variant: PackedVariant) -> Any:
        with contextlib.suppress(Exception):  # it may be meant for another interpreter
            return self._loader.load(_uncompiled(variant).function)
        return None

    def _functions_of(self, variant: PackedVariant) -> list[Any]:
        return [self._loader.load(pickled) for pickled in (variant.function, variant.prepare) if pickled]


def _uncompiled(variant: PackedVariant) -> PackedVariant:
    if not variant.compiles:
        return variant
    return replace(variant, function=pickle.dumps(_Uncompiled(variant.prepare or b"")), prepare=None, compiles=False)


class _Uncompiled:
    """Loads as the function that a pickled `Compiler` would compile."""

    def __init__(self, pickled: bytes) -> None:
        self._pickled = pickled

    def __reduce__(self) -> tuple:
        return _load_uncompiled, (self._pickled,)


def _load_uncompiled(pickled: bytes) -> Any:
    return pickle.loads(pickled).compiles


def _reweighted(variant: PackedVariant, keys: frozenset, seed: int) -> PackedVariant:
    prepare = weights.reweighted(variant.prepare, keys, seed) if variant.prepare else None
    return replace(variant, function=weights.reweighted(variant.function, keys, seed), prepare=prepare)


def _laid_out(variation: Variation, arguments: tuple) -> tuple:
    """Give the arguments, once they are on the device, the variation's strides."""
    if not variation.layouts:
        return arguments
    data = replace(variation.data, arguments=calls.first_arguments(arguments))
    laid_out = data.with_leaves({place: layout(data.leaves[place]) for place, layout in variation.layouts.items()})
    return calls.with_pools(laid_out.arguments, like=arguments)


def _argument_names(functions: Any, count: int) -> tuple[str, ...]:
    """Name each argument as the first function with a name for it does."""
    names = [calls.argument_name(None, position) for position in range(count)]
    for function in functions:
        given = [calls.argument_name(function, position) for position in range(count)]
        if all(name.isidentifier() for name in given):
            return tuple(given)
    return tuple(names)
