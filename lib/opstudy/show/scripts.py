"""Write a script that repeats a failure. It carries the code that it needs, so that it can be sent to someone."""

import ast
from collections.abc import Iterable, Mapping
from typing import Any

from opstudy.records import Varied
from opstudy.request import Request
from opstudy.show.snippets import PASTING_ERRORS, SnippetBuilder
from opstudy.spec import VARIATIONS, Case, Function, Variant

_IMPORTS = {"np.": "import numpy as np", "pd.": "import pandas as pd", "torch.": "import torch"}


class Script:
    """A comment, the definitions of some functions, and then the lines that use them."""

    def __init__(self, header: str, imports: Iterable[str] = ()) -> None:
        self._header = header
        self._builder = SnippetBuilder(is_standalone=True)
        self._builder.add_imports(imports)

    def define(self, function: Function, default_name: str = "function") -> str:
        """Add a function with all that it calls, and return its name. Raise one of `PASTING_ERRORS` if that fails."""
        return self._builder.add(function, default_name)

    def text(self, body: str, preamble: str = "") -> str:
        """Return the script. `preamble` comes before any import."""
        self._builder.add_imports(line for prefix, line in _IMPORTS.items() if prefix in body)
        if "opstudy." in body:
            self._builder.add_imports(["import opstudy"])
        parts = [_comment(self._header), preamble, self._builder.code(), body.strip()]
        return "\n\n".join(filter(None, parts)) + "\n"


def _comment(text: str) -> str:
    """Whatever the text holds, none of it can run as code."""
    return "\n".join("# " + "".join(filter(str.isprintable, line)) for line in text.splitlines())


def for_variation(request: Request, case: Case, failure: Varied) -> str:
    """Return code that repeats a failure that the search found: on the input itself, or else by searching again."""
    finding = f"{failure.variant} fails for {failure.phrase}."
    try:
        script = Script(f"{finding}\nThis raises AssertionError until the fault is gone.")
        return script.text(_check_call(script, request, case, failure))
    except PASTING_ERRORS:
        advice = "Its functions cannot be copied here. The search is seeded, so your own call finds it again."
        return Script(f"{finding}\n{advice}").text(f"arguments = {failure.code}" if failure.code else "")


def _check_call(script: Script, request: Request, case: Case, failure: Varied) -> str:
    baseline = next(iter(request.variants))
    variants = {failure.variant: request.variants[failure.variant]}
    reference = request.reference
    if not reference and failure.code and failure.was_widened and not request.variants[baseline].prepare:
        reference = request.variants[baseline].function  # which is then run in float64 here too
    elif not reference:
        variants = {baseline: request.variants[baseline]} | variants

    options = {"reference": script.define(reference, "reference")} if reference else {}
    entries = [
        f"{name!r}: {_variant(script, variant, 'variant' if name == failure.variant else 'baseline')}"
        for name, variant in variants.items()
    ]
    options |= _input_options(script, request, case, failure) | _other_options(script, request)
    lines = ["{" + ", ".join(entries) + "}", *(f"{name}={value}" for name, value in options.items())]
    call = "opstudy.check(\n" + "".join(f"    {line},\n" for line in lines) + ").assert_correct()"
    ast.parse(call)  # a value of a case may have no literal
    return call


def _input_options(script: Script, request: Request, case: Case, failure: Varied) -> dict[str, str]:
    if failure.code:
        return {"edge_cases": f"{{{failure.phrase!r}: {failure.code}}}", "cases": "[]"}
    options = {"setup": script.define(request.setup, "setup"), "cases": repr([case])}
    if request.variations != tuple(VARIATIONS):
        options["vary"] = repr(request.options.vary)
    return options


def _other_options(script: Script, request: Request) -> dict[str, str]:
    usual = {"backward": False, "inference": False, "device": "cpu", "hpu_mode": "eager", "seed": 0}
    given = {name: getattr(request.options, name) for name in usual} | {"check": request.check}
    return _changed(script, given, usual | {"check": "scaled"}, "")


def _variant(script: Script, variant: Variant, name: str) -> str:
    if variant.revision or variant.python or variant.env:
        raise ValueError("its code or its environment is not the one that would be copied")
    usual = {"prepare": None, "mutates": False, "autocast": None, "tolerance": None, "check": None}
    options = _changed(script, {option: getattr(variant, option) for option in usual}, usual, f"_{name}")
    function = [script.define(variant.function, name)] if variant.function else []
    if not options:
        return function[0]
    return f"opstudy.Variant({', '.join([*function, *(f'{key}={value}' for key, value in options.items())])})"


def _changed(script: Script, given: Mapping[str, Any], usual: Mapping[str, Any], suffix: str) -> dict[str, str]:
    """Write the values that are not the usual ones. A function without a name gets its option's, and the suffix."""
    return {
        name: script.define(value, name + suffix) if callable(value) else repr(value)
        for name, value in given.items()
        if value != usual[name]
    }
