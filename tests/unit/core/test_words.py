"""A slice is a row of the lake. People are told of calls."""

import ast
import re

from mera.workload.settings import all_fields
from tests.helpers import ROOT

# Not as part of a name, such as gate.max_slices, nor in backticks, as the table's name.
SLICE = re.compile(r"(?<![\w.`-])slices?(?![\w`])", re.IGNORECASE)


def error_texts():
    """The literal text in each construction of a mera error, or of any class that derives from one."""
    paths = [path for folder in ("mera", "flows", "tasks", "dashboards") for path in (ROOT / folder).rglob("*.py")]
    nodes = [(path, node) for path in paths for node in ast.walk(ast.parse(path.read_text()))]
    bases = [(node.name, set(map(name_of, node.bases))) for _, node in nodes if isinstance(node, ast.ClassDef)]
    errors = {"MeraError"}
    while derived := {name for name, parents in bases if parents & errors} - errors:
        errors |= derived
    for path, node in nodes:
        if isinstance(node, ast.Call) and name_of(node.func) in errors:
            for part in ast.walk(node):
                if isinstance(part, ast.Constant) and isinstance(part.value, str):
                    yield f"{path.relative_to(ROOT)}:{part.lineno}", part.value


def name_of(node):
    return getattr(node, "id", None) or getattr(node, "attr", None)


def test_no_error_or_setting_says_slice():
    texts = [*error_texts(), *((name, field.description) for name, field in all_fields())]
    assert any(text.startswith("The teacher has answered") for _, text in texts)  # Two classes below MeraError.
    assert [(where, text) for where, text in texts if SLICE.search(text)] == []
