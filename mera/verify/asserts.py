"""Tests as text: the asserts that a request shows, and hidden tests that could never do their job."""

import ast
import re
import sys
import tokenize
import warnings
from collections.abc import Sequence

# An indented assert is part of some code that the request quotes.
_START = re.compile(r"assert(?![\w.,:;!?]|\s*$)")
_PROSE = re.compile(r"assert\s+(?!(?:not|lambda)\b)\w+,? +(?!(?:in|is|not|and|or|if)\b)[A-Za-z]")
_RUNNERS = {"unittest", "pytest", "doctest"}


def shown_asserts(text: str) -> tuple[str, ...]:
    """Each to the end of its statement. One that never ends takes the rest of the text, and so can't be run."""
    lines, found, at = text.splitlines(keepends=True), [], 0
    while at < len(lines):
        length = 1
        if _START.match(lines[at]) and not _PROSE.match(lines[at]):
            length = _statement_lines(lines, at)
            found.append("".join(lines[at : at + length]))
        at += length
    return tuple(found)


def flaw_of(sources: Sequence[str]) -> str | None:
    """Why one task's tests can't grade anything."""
    try:
        with warnings.catch_warnings(action="ignore"):
            trees = [ast.parse(source) for source in sources]
            for source in sources:
                compile(source, "test", "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        return f"a test is not Python: {error}"
    statements = [statement for tree in trees for statement in tree.body]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    read = {node.id for node in nodes if isinstance(node, ast.Name)}
    if runners := _RUNNERS & (read | _imported(nodes)):
        return f"a test uses {min(runners)}, and only plain asserts can be run"
    if packages := _imported(statements) - sys.stdlib_module_names:
        return f"a test imports {min(packages)}, which is not in the standard library"
    if not (asserts := [node for node in nodes if isinstance(node, ast.Assert)]):
        return "the tests have no assert"
    if any(isinstance(node.test, ast.Tuple) for node in asserts):
        return "an assert is of a tuple, and so always holds"
    for node in statements:
        is_unused = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) and node.name not in read
        if is_unused and any(isinstance(child, ast.Assert) for child in ast.walk(node)):
            return f"nothing calls the asserts defined on line {node.lineno} of a test"
    return None


def _statement_lines(lines: list[str], start: int) -> int:
    rest = (lines[at] for at in range(start, len(lines)))
    try:
        return next(t.end[0] for t in tokenize.generate_tokens(rest.__next__) if t.type == tokenize.NEWLINE)
    except (tokenize.TokenError, SyntaxError, StopIteration):
        return len(lines) - start


def _imported(nodes: Sequence[ast.AST]) -> set[str]:
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module or "." for node in nodes if isinstance(node, ast.ImportFrom)]
    return {name.partition(".")[0] for name in names}
