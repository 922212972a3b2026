"""Pickle a validated request into the job that processes are sent."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import IO, Any

from opstudy.calling import settings
from opstudy.errors import UsageError
from opstudy.job import Job, PackedRevision, PackedVariant, Revision, Task
from opstudy.request import Request
from opstudy.sending import bulk, pickling
from opstudy.spec import PRESETS, Variant
from opstudy.system import devices
from opstudy.system.compiling import Compiler
from opstudy.workers import other_python

Send = Callable[..., bytes]  # takes a value, and what to call it if it cannot be pickled


def pack(request: Request, revisions: Sequence[Revision], data: IO[bytes]) -> Job:
    """Return the job. Large arrays are written to `data`."""
    options = request.options
    modes = settings.callers_modes()
    if options.backward and modes.get("no_grad"):
        raise UsageError("backward=True needs gradients, but they are turned off here, as by torch.no_grad()")
    writer = bulk.Writer(data)
    send = functools.partial(pickling.pack, data=writer)
    find_python = functools.cache(other_python.require)  # it starts that Python, so once for each will do

    variants = {}
    for name, variant in request.variants.items():
        python = find_python(os.fspath(variant.python)) if variant.python else ""
        send_variant = functools.partial(send, what=f"variant {name!r}")
        revision = next((revision for revision in revisions if name in revision.variants), None)
        if revision:
            send_variant = functools.partial(send_variant, reduce=revision.reduce)
            variants[name] = _pack_variant(revision.variants[name], python, revision.tree.commit, send_variant)
        else:
            variants[name] = _pack_variant(variant, python, "", send_variant)
    packed_revisions = {}
    for revision in revisions:
        shared_code = _pack_shared_code(request, functools.partial(send, reduce=revision.reduce))
        packed_revisions[revision.tree.commit] = PackedRevision(revision.tree, shared_code)
    return Job(
        variants=variants,
        **_pack_shared_code(request, send),
        revisions=packed_revisions,
        modes=modes,
        backward=bool(options.backward),
        reads_all_input=request.op.reads_all_input if request.op else True,
        preset=PRESETS[options.preset],
        device=options.device,
        device_variables=devices.environment(options.device, options.hpu_mode),
        seed=options.seed,
        timeout=options.timeout,
        memory_budget=request.memory_budget,
        budget=options.budget,
        cache=options.cache,
        inference=bool(options.inference),
        profile=bool(options.profile),
        vary=request.variations,
        shared_data=writer.shared_offsets,  # last, since it is known only once everything has been pickled
    )


def _pack_shared_code(request: Request, send: Send) -> dict[str, Any]:
    """Return the fields of the job that hold the user's code for all of the variants."""
    edge_tasks = [
        Task(name, max(request.thread_counts), edge_case=send(edge_case, f"edge case {name!r}"))
        for name, edge_case in request.edge_cases.items()
    ]
    return {
        "tasks": [*request.cases, *edge_tasks],
        "setup": send(request.setup, "setup"),
        "reference": send(request.reference, "the reference") if request.reference else None,
        "check": send(request.check, "the check"),
        "metrics": {name: send(metric, f"the metric {name!r}") for name, metric in request.metrics.items()},
    }


def _pack_variant(variant: Variant, python: str, commit: str, send: Send) -> PackedVariant:
    return PackedVariant(
        function=send(variant.function),
        prepare=send(variant.prepare) if variant.prepare else None,
        memory=send(variant.memory) if variant.memory else None,
        probe=send(variant.probe) if variant.probe else None,
        needs=tuple(variant.needs),
        devices=tuple(variant.devices),
        isolated=variant.isolated,
        env={name: None if value is None else str(value) for name, value in variant.env.items()},
        python=python,
        mutates=bool(variant.mutates),
        autocast=variant.autocast or "",
        tolerance=variant.tolerance or 0.0,
        compiles=isinstance(variant.prepare, Compiler),
        revision=commit,
        check=send(variant.check) if variant.check else None,
    )
