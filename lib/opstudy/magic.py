"""`%%compare`: each line of a cell is a variant. `%load_ext opstudy` turns it on."""

import ast
import builtins
import dis
import inspect
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any

from IPython.core.error import UsageError as MagicError

from opstudy import comparison
from opstudy.calling import arrays, trees
from opstudy.checking.tolerances import RULES
from opstudy.errors import UsageError, require_choice
from opstudy.results import Results
from opstudy.spec import Variant

_OF_VARIANTS = {"mutates": False, "tolerance": None}
_OPTIONS = _OF_VARIANTS | {
    name: parameter.default
    for name, parameter in inspect.signature(comparison.compare).parameters.items()
    if name not in ("variants", "setup", "cases", "op")
}


@dataclass(frozen=True)
class _Line:
    text: str
    statements: list[ast.stmt]
    names: list[str]  # that it takes from the notebook
    written: set[str]


def load_ipython_extension(shell: Any) -> None:
    """What `%load_ext opstudy` calls."""

    @comparison.interruptible
    def compare(line: str, cell: str) -> Results:
        """Check and time each line of the cell against the first. Options are those of `opstudy.compare`.

        %%compare --threads 1 --preset full
        torch.softmax(x, -1)
        (e := x.exp()) / e.sum(-1, keepdim=True)
        """
        source = f"# %%compare {line}\n{cell}"  # so that lines have the numbers that the reader sees
        try:
            return _compare(source, shell.compile.cache(source), _options(line, shell.user_ns), shell.user_ns)
        except UsageError as error:
            raise MagicError(str(error)) from None  # IPython prints these without a traceback

    shell.register_magic_function(compare, "cell")


def _compare(source: str, file: str, options: dict[str, Any], notebook: dict[str, Any]) -> Results:
    lines = list(_lines(source, notebook))
    if not lines:
        raise UsageError("%%compare needs a line for each variant, below its own")
    names = _argument_names(lines, notebook, options.get("backward", False))
    arguments = tuple(notebook[name] for name in names)
    own = {name: options.pop(name) for name in _OF_VARIANTS if name in options}
    variants: dict[str, Variant] = {}
    for line in lines:
        name = " ".join(line.text.split())
        name += f" (line {line.statements[0].lineno})" * (name in variants)
        variants[name] = Variant(_function(line, names, file, notebook), paste=line.text, **own)
    return comparison.compare(variants, setup=lambda: arguments, **options)


def _options(line: str, notebook: dict[str, Any]) -> dict[str, Any]:
    """`--name value`, or `--name` alone for a flag. A value that is not plain text is a Python expression."""
    options = {}
    try:
        words = shlex.split(line, comments=True)
    except ValueError as error:
        raise UsageError(f"the options cannot be read: {error}") from None
    while words:
        given, equals, value = words.pop(0).partition("=")
        name = given.removeprefix("--").replace("-", "_")
        require_choice("option", f"--{name}" if given.startswith("--") else given, [f"--{each}" for each in _OPTIONS])
        if not equals and _OPTIONS[name] is not False and (not words or words[0].startswith("--")):
            raise UsageError(f"{given} needs a value")
        if not equals:
            value = "True" if _OPTIONS[name] is False else words.pop(0)
        is_text = isinstance(_OPTIONS[name], str) or name == "experiment" or (name == "check" and value in RULES)
        try:
            options[name] = value if is_text else eval(value, notebook)
        except Exception as error:
            raise UsageError(f"{given} {value}: {type(error).__name__}: {error}") from None
    return options


def _lines(source: str, notebook: dict[str, Any]) -> Iterator[_Line]:
    """Statements that share a line are one variant, and so is one that runs over several."""
    try:
        body = ast.parse(source).body
        compile(source, "<cell>", "exec")  # which alone refuses a stray return
    except SyntaxError as error:
        raise UsageError(f"line {error.lineno}: {error.msg}: {(error.text or '').strip()}") from None
    groups: list[list[ast.stmt]] = []
    for statement in body:
        if groups and statement.lineno == groups[-1][-1].end_lineno:
            groups[-1].append(statement)
        else:
            groups.append([statement])
    for statements in groups:
        text = "; ".join(ast.get_source_segment(source, statement) or "" for statement in statements)
        written: set[str] = set()
        read = list(dict.fromkeys(_names_read(compile(text, "<cell>", "exec"), written)))
        if unknown := [name for name in read if name not in notebook and not hasattr(builtins, name)]:
            raise UsageError(f"line {statements[0].lineno}: name {unknown[0]!r} is not defined")
        yield _Line(text, statements, [name for name in read if name in notebook], written)


def _names_read(code: CodeType, written: set[str]) -> Iterator[str]:
    """The names that the code reads before it assigns them. Bytecode has them in the order of evaluation."""
    for instruction in dis.get_instructions(code):
        if isinstance(instruction.argval, CodeType):
            yield from _names_read(instruction.argval, written)
        elif instruction.opname in ("STORE_NAME", "STORE_GLOBAL"):
            written.add(instruction.argval)
        elif instruction.opname in ("LOAD_NAME", "LOAD_GLOBAL") and instruction.argval not in written:
            yield instruction.argval


def _argument_names(lines: list[_Line], notebook: dict[str, Any], backward: bool) -> list[str]:
    """The names that hold arrays. They are given other values in the second check."""
    used = {name: notebook[name] for line in lines for name in line.names if not inspect.ismodule(notebook[name])}
    # A function that a line calls would go on seeing the old values of an array that it holds.
    held = {id(leaf) for value in used.values() if callable(value) for leaf in trees.held_by(value).values()}
    found = {name: set(map(id, filter(arrays.is_array, trees.leaves(value, callable)))) for name, value in used.items()}
    names = [name for name, own in found.items() if own and not own & held]
    # Gradients can be compared only for the arrays that every line uses.
    return [name for name in names if not backward or all(name in line.names for line in lines)]


def _function(line: _Line, arguments: list[str], file: str, notebook: dict[str, Any]) -> Any:
    """It returns the value of the line's last expression, or of the name that the line assigns last."""
    *body, last = line.statements
    value = last.targets[0] if isinstance(last, ast.Assign) else getattr(last, "target", None)
    if isinstance(last, ast.Expr):
        body.append(ast.copy_location(ast.Return(last.value), last))
    elif isinstance(value, ast.Name) and not isinstance(last, ast.For):
        body += [last, ast.copy_location(ast.Return(ast.Name(value.id, ast.Load())), last)]
    else:
        body.append(last)
    rebound = [f"{name}={name}" for name in line.names if name in line.written and name not in arguments]
    module = ast.parse(f"def variant({', '.join(arguments + rebound)}): pass")
    module.body[0].body = body  # type: ignore[attr-defined]
    defined: dict[str, Any] = {}
    exec(compile(ast.fix_missing_locations(module), file, "exec"), notebook, defined)
    return defined["variant"]
