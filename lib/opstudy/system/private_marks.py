"""Find the values that a cell marks with `# private`, and the marks that cannot take effect."""

import ast
import functools
import io
import re
import tokenize
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

_STARTS_WITH_MARK = re.compile(r"#\W*private\b", re.IGNORECASE)
_ENDS_WITH_MARK = re.compile(r"#.*(?<!not )(?<!non-)\bprivate\W*$", re.IGNORECASE)
_CAN_ONLY_BE_MARK = re.compile(r"#\W*private\s*($|[^\w\s])", re.IGNORECASE)  # unlike "# private helpers"
_MAGIC_LINE = re.compile(r"(?m)^([ \t]*)(?:\w+ *= *)?[%!].*?((?:#.*)?)$")


@dataclass(frozen=True)
class Literal:
    """An assignment of a literal, such as `wage = 85000  # private`."""

    name: str  # its target, as it is written
    value: Any
    node: ast.expr  # the right-hand side
    is_marked: bool


@dataclass(frozen=True)
class Marks:
    literals: list[Literal]  # those that are marked, and those at the top level
    ineffective_lines: list[int]  # counted from 1


@functools.cache
def read(source: str) -> Marks:
    parsed = _parsed(source) or _parsed(_MAGIC_LINE.sub(r"\1print('magic')  \2", source))
    if not parsed:
        lines = enumerate(source.splitlines(), 1)
        return Marks([], [number for number, line in lines if _CAN_ONLY_BE_MARK.search(line)])
    tree, comments = parsed
    marks = [line for line, text in comments.items() if _STARTS_WITH_MARK.search(text) or _ENDS_WITH_MARK.search(text)]
    ineffective = {line for line in marks if _CAN_ONLY_BE_MARK.search(comments[line])}
    effective: set[int] = set()
    literals = []
    for statement in _simple_statements(tree):
        marked_lines = {line for line in marks if statement.lineno <= line <= (statement.end_lineno or 0)}
        literal = _as_literal(statement, bool(marked_lines))
        if literal:
            effective |= marked_lines
            if marked_lines or statement in tree.body:
                literals.append(literal)
        elif any(isinstance(node, ast.Constant) for node in ast.walk(statement)):
            ineffective |= marked_lines
    literals.sort(key=lambda literal: (literal.node.lineno, literal.node.col_offset))
    return Marks(literals, sorted(ineffective - effective))


def refusal(source: str) -> str:
    """Say why one of a cell's marks cannot take effect. Return "" if they all do."""
    numbers = read(source).ineffective_lines
    if not numbers:
        return ""
    return (
        f"the comment in the line {source.splitlines()[numbers[0] - 1].strip()!r} cannot make anything private. Assign "
        "the plain number or text in a line of its own, as in `wage = 85000  # private`, or reword the comment"
    )


def private_names(sources: Iterable[str]) -> set[str]:
    """Return the names that any of these cells marks."""
    return {literal.name for source in sources for literal in read(source).literals if literal.is_marked}


def with_values_replaced(source: str, names: Collection[str], replacement: str) -> str:
    """Replace the values that are marked, or assigned to these names. An empty one stays, since it reveals nothing."""
    lines = source.encode().splitlines(keepends=True)  # `ast` counts columns in bytes
    for literal in reversed(read(source).literals):  # from the end, so that the other positions stay true
        if (literal.is_marked or literal.name in names) and literal.value not in ("", [], None):
            node = literal.node
            first, last = node.lineno - 1, (node.end_lineno or 1) - 1
            before, after = lines[first][: node.col_offset], lines[last][node.end_col_offset :]
            lines[first : last + 1] = [before + replacement.encode() + after]
    return b"".join(lines).decode()


def _parsed(source: str) -> tuple[ast.Module, dict[int, str]] | None:
    """Return a cell's syntax tree and its comments by line, or None if it is not Python."""
    try:
        tree = ast.parse(source)
        tokens = list(tokenize.generate_tokens(io.StringIO(source).readline))
    except (SyntaxError, ValueError, tokenize.TokenError):
        return None
    return tree, {token.start[0]: token.string for token in tokens if token.type == tokenize.COMMENT}


def _simple_statements(tree: ast.Module) -> Iterator[ast.stmt]:
    for node in ast.walk(tree):
        if isinstance(node, ast.stmt) and not hasattr(node, "body") and not isinstance(node, ast.Match):
            yield node


def _as_literal(statement: ast.stmt, is_marked: bool) -> Literal | None:
    match statement:
        case ast.Assign(targets=[target, *_], value=node) | ast.AnnAssign(target=target, value=ast.expr() as node):
            try:
                return Literal(ast.unparse(target), ast.literal_eval(node), node, is_marked)
            except (ValueError, TypeError):
                return None
    return None
