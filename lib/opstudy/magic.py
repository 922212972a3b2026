"""`%%compare`: each line of a cell is a variant. `%load_ext opstudy` turns it on."""

import ast
import builtins
import dis
import inspect
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any

from IPython.core.error import UsageError as MagicError

from opstudy import comparison
from opstudy.calling import arrays, trees
from opstudy.errors import UsageError, require_choice
from opstudy.results import Results
from opstudy.spec import RULES, VARIATIONS, Variant

# The default of each option. The first go to every `Variant`, and the others to `compare`.
_VARIANT_OPTIONS = {"mutates": False, "tolerance": None}
_DEFAULTS = _VARIANT_OPTIONS | {
    name: parameter.default
    for name, parameter in inspect.signature(comparison.compare).parameters.items()
    if name not in ("variants", "setup", "cases", "op")
}


@dataclass(frozen=True)
class _Line:
    """The statements of one variant."""

    text: str
    statements: list[ast.stmt]
    notebook_names: list[str]  # the notebook's variables that it reads
    assigned_names: set[str]


def load_ipython_extension(shell: Any) -> None:
    """Register `%%compare` with an IPython shell. `%load_ext opstudy` calls this."""

    @comparison.interruptible
    def compare(line: str, cell: str) -> Results:
        """Check and time each line of the cell against the first. Options are those of `opstudy.compare`.

        %%compare --threads 1 --preset full
        torch.softmax(x, -1)
        (e := x.exp()) / e.sum(-1, keepdim=True)
        """
        source = f"# %%compare {line}\n{cell}"  # so that lines have the numbers that the reader sees
        try:
            file = shell.compile.cache(source)  # so that a traceback can quote the cell
            return _compare(source, file, _options(line, shell.user_ns), shell.user_ns)
        except UsageError as error:
            raise MagicError(str(error)) from None  # IPython prints these without a traceback

    shell.register_magic_function(compare, "cell")


def _compare(source: str, file: str, options: dict[str, Any], notebook: dict[str, Any]) -> Results:
    """Compare the lines of a cell. `notebook` holds the notebook's variables."""
    lines = [_read_line(source, statements, notebook) for statements in _statements_by_line(source)]
    if not lines:
        raise UsageError("%%compare needs a line for each variant, below the line with its options")
    variant_options = {name: value for name, value in options.items() if name in _VARIANT_OPTIONS}
    compare_options = {name: value for name, value in options.items() if name not in _VARIANT_OPTIONS}
    argument_names = _argument_names(lines, notebook, options.get("backward", False))
    arguments = tuple(notebook[name] for name in argument_names)
    variants: dict[str, Variant] = {}
    for line in lines:
        name = " ".join(line.text.split())
        if name in variants:
            name += f" (line {line.statements[0].lineno})"
        function = _as_function(line, argument_names, file, notebook)
        variants[name] = Variant(function, paste=line.text, **variant_options)
    return comparison.compare(variants, setup=lambda: arguments, **compare_options)


def _options(line: str, notebook: dict[str, Any]) -> dict[str, Any]:
    """Read the options on the magic's line: `--name value`, `--name=value`, or `--name` alone for a flag."""
    try:
        words = shlex.split(line, comments=True)
    except ValueError as error:
        raise UsageError(f"the options {line!r} cannot be read: {error}") from None
    options = {}
    while words:
        option, equals, text = words.pop(0).partition("=")
        name = _option_name(option)
        if not equals:
            text = _take_value(option, words, is_flag=_DEFAULTS[name] is False)
        try:
            options[name] = text if _is_plain_text(name, text) else eval(text, notebook)
        except Exception as error:
            raise UsageError(f"{option} {text}: {type(error).__name__}: {error}") from None
    return options


def _option_name(option: str) -> str:
    """Turn an option such as "--memory-gib" into its parameter's name. Raise UsageError if there is no such option."""
    name = option.removeprefix("--").replace("-", "_")
    spelling = f"--{name}" if option.startswith("--") else option
    require_choice("option", spelling, [f"--{known}" for known in _DEFAULTS])
    return name


def _take_value(option: str, words: list[str], is_flag: bool) -> str:
    """Return the text of an option's value. Unless it is a flag, that is the next word, which is taken from `words`."""
    if is_flag:
        return "True"
    if not words or words[0].startswith("--"):
        raise UsageError(f"{option} needs a value")
    return words.pop(0)


def _is_plain_text(name: str, text: str) -> bool:
    """Return whether an option's value is the text itself. Any other is a Python expression."""
    if name == "vary":
        return text.removeprefix("not ") in VARIATIONS
    return isinstance(_DEFAULTS[name], str) or name == "experiment" or (name == "check" and text in RULES)


def _statements_by_line(source: str) -> list[list[ast.stmt]]:
    """Group a cell's statements into variants. Those that share a line are one, and a statement may span several."""
    try:
        statements = ast.parse(source).body
        compile(source, "<cell>", "exec")  # only compiling refuses a stray return
    except SyntaxError as error:
        raise UsageError(f"line {error.lineno}: {error.msg}: {(error.text or '').strip()}") from None
    groups: list[list[ast.stmt]] = []
    last_line = None
    for statement in statements:
        if statement.lineno == last_line:
            groups[-1].append(statement)
        else:
            groups.append([statement])
        last_line = statement.end_lineno
    return groups


def _read_line(source: str, statements: list[ast.stmt], notebook: dict[str, Any]) -> _Line:
    """Find the names that a variant's statements read and assign. Raise UsageError if one is not defined."""
    text = "; ".join(ast.get_source_segment(source, statement) or "" for statement in statements)
    statements = [_without_annotation(statement) for statement in statements]
    code = compile(ast.Module(statements, []), "<cell>", "exec")
    assigned_names: set[str] = set()
    notebook_names = []
    for name in dict.fromkeys(_names_read(code, assigned_names)):
        if name in notebook:
            notebook_names.append(name)
        elif not hasattr(builtins, name):
            raise UsageError(f"line {statements[0].lineno}: name {name!r} is not defined")
    return _Line(text, statements, notebook_names, assigned_names)


def _without_annotation(statement: ast.stmt) -> ast.stmt:
    """Turn `y: Tensor = x` into `y = x`. The line becomes a function's body, where no annotation is evaluated."""
    if isinstance(statement, ast.AnnAssign) and statement.value:
        return ast.copy_location(ast.Assign([statement.target], statement.value), statement)
    return statement


def _names_read(code: CodeType, assigned: set[str]) -> Iterator[str]:
    """Yield the names that code reads before it assigns them, and add those that it assigns to `assigned`.

    It reads the bytecode, which has them in the order of evaluation.
    """
    for instruction in dis.get_instructions(code):
        if isinstance(instruction.argval, CodeType):
            yield from _names_read(instruction.argval, assigned)
        elif instruction.opname in ("STORE_NAME", "STORE_GLOBAL"):
            assigned.add(instruction.argval)
        elif instruction.opname in ("LOAD_NAME", "LOAD_GLOBAL") and instruction.argval not in assigned:
            yield instruction.argval


def _argument_names(lines: list[_Line], notebook: dict[str, Any], backward: bool) -> list[str]:
    """Return the variables that become the variants' arguments, so that the checks can give them other values.

    They are those that hold arrays.
    """
    variables = {name: notebook[name] for line in lines for name in line.notebook_names}
    variables = {name: value for name, value in variables.items() if not inspect.ismodule(value)}
    # A function that a line calls would go on seeing the old values of an array that it holds.
    held_by_functions = _ids_held_by_functions(variables.values())
    names = []
    for name, value in variables.items():
        array_ids = {id(leaf) for leaf in trees.leaves(value, callable) if arrays.is_array(leaf)}
        if array_ids and array_ids.isdisjoint(held_by_functions):
            names.append(name)
    if backward:  # gradients can be compared only for the arrays that every line uses
        return [name for name in names if all(name in line.notebook_names for line in lines)]
    return names


def _ids_held_by_functions(values: Iterable[Any]) -> set[int]:
    ids: set[int] = set()
    for function in filter(callable, values):
        ids.update(map(id, trees.held_by(function).values()))
    return ids


def _as_function(line: _Line, argument_names: list[str], file: str, notebook: dict[str, Any]) -> Any:
    """Compile a line into a function of these arguments, whose globals are the notebook's variables."""
    # A variable that the line reads and then assigns is local, so it starts from the notebook's value.
    reassigned = [name for name in line.notebook_names if name in line.assigned_names and name not in argument_names]
    parameters = argument_names + [f"{name}={name}" for name in reassigned]
    module = ast.parse(f"def variant({', '.join(parameters)}): pass")
    module.body[0].body = _with_return(line.statements)  # type: ignore[attr-defined]
    defined: dict[str, Any] = {}
    exec(compile(ast.fix_missing_locations(module), file, "exec"), notebook, defined)
    defined["variant"].syntax_tree = module.body[0]  # for the script that repeats a failure
    return defined["variant"]


def _with_return(statements: list[ast.stmt]) -> list[ast.stmt]:
    """Make statements return the value of the last one, if it is an expression or assigns to a name."""
    *earlier, last = statements
    match last:
        case ast.Expr(value=value):
            return [*earlier, ast.copy_location(ast.Return(value), last)]
        case ast.Assign(targets=[ast.Name(name), *_]) | ast.AugAssign(target=ast.Name(name)):
            return [*statements, ast.copy_location(ast.Return(ast.Name(name, ast.Load())), last)]
        case _:
            return statements
