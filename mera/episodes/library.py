"""Documented Python functions over an environment's actions. Here they are only parsed, never run."""

import ast
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from typing import Literal, Self

from pydantic import ValidationError, model_validator

from mera.core.errors import InputError, brief
from mera.core.stored import Document, Record
from mera.core.values import Json, digest
from mera.sandbox.programs import ProgramLimits, is_free_name
from mera.skills.guards import ToolGuard
from mera.verify.plugins import Plugin
from mera.verify.safety import SafetyRule

Author = Literal["supplied", "templates", "model"]
USE_FOR = "Use for: "
"""Opens the line of a docstring that shows which requests the program is for, with `{parameter}` for what varies."""
_JSON_TYPES = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "list": "array",
    "dict": "object",
}
_MAX_CHARS, _MAX_PROGRAMS, _MAX_NAME = 200_000, 100, 64


class Program(Record, frozen=True):
    source: str
    """One function. It is public unless its name starts with an underscore."""
    author: Author = "supplied"

    @model_validator(mode="after")
    def _is_sound(self) -> Self:
        name, given = self.name, self.function.args
        if not is_free_name(name) or len(name) > _MAX_NAME:
            raise InputError(f"A program can't be named {name!r}: that is taken, too long or not ASCII. Rename it.")
        if self.is_public and not self.doc:
            raise InputError(f"The public program {name} has no docstring, which is what the actor reads. Write one.")
        is_plain = not (given.posonlyargs or given.vararg or given.kwarg or given.kwonlyargs)
        if self.is_public and not (is_plain and all(_type_of(parameter) for parameter in given.args)):
            raise InputError(
                f"The public program {name} has a parameter that no tool can take. Give it only plain ones, each "
                f"annotated as one of {', '.join(_JSON_TYPES)}."
            )
        return self

    @property
    def function(self) -> ast.FunctionDef:
        if len(functions := _functions(self.source)) != 1:
            raise InputError(f"A program is one function, and this has {len(functions)}. Use Library.of for several.")
        return functions[0]

    @cached_property
    def name(self) -> str:
        return self.function.name

    @property
    def is_public(self) -> bool:
        return not self.name.startswith("_")

    @property
    def doc(self) -> str:
        return ast.get_docstring(self.function) or ""

    @cached_property
    def mentions(self) -> frozenset[str]:
        return frozenset(node.id for node in ast.walk(self.function) if isinstance(node, ast.Name))

    @property
    def tool(self) -> Json:
        given = self.function.args
        properties = {parameter.arg: {"type": _type_of(parameter)} for parameter in given.args}
        required = [*properties][: len(properties) - len(given.defaults)]
        schema = {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
        return {"type": "function", "function": {"name": self.name, "description": self.doc, "parameters": schema}}


def programs_in(source: str, author: Author = "supplied") -> tuple[Program, ...]:
    segments = (ast.get_source_segment(source, function) or "" for function in _functions(source))
    return tuple(Program(source=segment, author=author) for segment in segments)


def _functions(source: str) -> list[ast.FunctionDef]:
    if len(source) > _MAX_CHARS:
        raise InputError(f"The programs have {len(source):,} characters, and may have {_MAX_CHARS:,}. Shorten them.")
    try:
        statements = ast.parse(source).body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise InputError(f"The programs are not valid Python: {brief(error)}. Correct that line.") from None
    for statement in statements:
        if not isinstance(statement, ast.FunctionDef) or statement.decorator_list:
            raise InputError(
                f"Line {statement.lineno} is not a plain `def`, and a library holds nothing else. Move imports and "
                "constants into the functions, and remove decorators."
            )
    return [statement for statement in statements if isinstance(statement, ast.FunctionDef)]


def _type_of(parameter: ast.arg) -> str | None:
    return _JSON_TYPES.get(parameter.annotation.id) if isinstance(parameter.annotation, ast.Name) else None


class Library(Document, frozen=True):
    """With all that bounds its programs, so that they run where they are deployed as they did in the gate."""

    programs: tuple[Program, ...] = ()
    limits: ProgramLimits = ProgramLimits()
    rules: tuple[SafetyRule, ...] = ()
    checks: tuple[Plugin, ...] = ()
    guards: dict[str, ToolGuard] | None = None
    """By tool. None where none were learned, and so none apply."""

    @classmethod
    def of(cls, source: str, *, rules: Sequence[Json] = (), limits: Json | None = None) -> Self:
        """From Python that holds only functions. `rules` and `limits` are written as in mera.toml."""
        try:
            return cls.model_validate({"programs": programs_in(source), "rules": rules, "limits": limits or {}})
        except ValidationError as error:
            problem = error.errors()[0]
            place = ".".join(map(str, problem["loc"]))
            raise InputError(
                f"The library's {place} is refused: {problem['msg']}. See docs/concepts/programs.md."
            ) from None

    @model_validator(mode="after")
    def _names_are_unambiguous(self) -> Self:
        if len(self.programs) > _MAX_PROGRAMS:
            raise InputError(f"The library has {len(self.programs)} programs, and may have {_MAX_PROGRAMS}. Drop some.")
        for name, count in Counter(program.name for program in self.programs).items():
            if count > 1:
                raise InputError(f"{count} programs are named {name}, and each needs its own name. Rename one.")
        if rule := next((rule for rule in self.rules if rule.tool in self.named), None):
            raise InputError(
                f"The safety rule {rule.name!r} is on the program {rule.tool}, which another program could call "
                "unchecked. Put the rule on the actions that it takes."
            )
        return self

    @property
    def version(self) -> str:
        """Its content hash. Defaults are left out, so that a field added by a later release renames nothing."""
        return digest(self.model_dump(mode="json", exclude_defaults=True))

    @property
    def named(self) -> dict[str, Program]:
        return {program.name: program for program in self.programs}

    @property
    def source(self) -> str:
        return "\n\n\n".join(program.source for program in self.programs)

    @property
    def tools(self) -> list[Json]:
        return [program.tool for program in self.programs if program.is_public]

    def edited(self, write: Iterable[Program] = (), delete: Iterable[str] = ()) -> "Library":
        """A program that is written replaces the one of its name."""
        gone = set(delete)
        programs = {name: p for name, p in self.named.items() if name not in gone} | {p.name: p for p in write}
        return Library(**dict(self) | {"programs": tuple(programs.values())})

    def under(self, rules: Iterable[SafetyRule]) -> "Library":
        """Bound by these rules as well as by its own."""
        return Library(**dict(self) | {"rules": tuple(dict.fromkeys([*self.rules, *rules]))})

    def is_among(self, versions: Collection[str]) -> bool:
        """Whether it is one of these, as it was judged or as `under` has since bound it."""
        earlier = (self.model_copy(update={"rules": self.rules[:count]}) for count in range(len(self.rules) + 1))
        return bool(versions) and any(library.version in versions for library in earlier)

    def behind(self, name: str) -> dict[str, str]:
        """The source of a program and of all that it may call, by name."""
        named, found, waiting = self.named, dict[str, str](), [name]
        while waiting:
            if (next_name := waiting.pop()) in named and next_name not in found:
                found[next_name] = named[next_name].source
                waiting += named[next_name].mentions
        return found


def note_on_rules(library: Library | None, rules: Sequence[SafetyRule], subject: str) -> str:
    """Empty unless the library lacks one of the rules, or holds another version of it."""
    if library is None or not (lacking := [f'"{rule.name}"' for rule in rules if rule not in library.rules]):
        return ""
    return (
        f"{subject} lacks safety rules of the workload's, so they don't bind its programs' actions: "
        f"{', '.join(lacking)}. Give them to Library.of, or deploy a library that a cycle has judged with them."
    )
