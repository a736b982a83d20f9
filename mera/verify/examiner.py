"""In a sandbox of its own: runs the tests, and alone says how they went. The reply's code never enters this process."""

from __future__ import annotations

import ast
import builtins
import os
import sys

from mera.verify.wire import Wire, pack, restrict, unpack

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn


class Remote:
    """An object of the reply's. It equals only itself, whatever its own `__eq__` says."""

    def __init__(self, exam: Exam, handle: int) -> None:
        vars(self).update(_exam=exam, _handle=handle)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        result, afterwards = self._exam.ask("call", self, arguments, keywords)
        for argument, changed in zip(arguments, afterwards, strict=True):
            if isinstance(argument, list):
                argument[:] = changed
            elif isinstance(argument, dict | set) and argument != changed:
                argument.clear()
                argument.update(changed)
        return result

    def __getattr__(self, name: str) -> Any:
        return self._exam.ask("getattr", self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._exam.ask("setattr", self, name, value)

    def __getitem__(self, key: Any) -> Any:
        return self._exam.ask("getitem", self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._exam.ask("setitem", self, key, value)

    def __bool__(self) -> bool:
        return bool(self._exam.ask("bool", self))

    def __len__(self) -> int:
        return int(self._exam.ask("len", self))

    def __iter__(self) -> Any:
        return self._exam.ask("iter", self)

    def __next__(self) -> Any:
        return self._exam.ask("next", self)

    def __str__(self) -> str:
        return str(self._exam.ask("str", self))


class Exam:
    def __init__(self, host: Wire, examinee: Wire) -> None:
        self._host, self._examinee = host, examinee
        self._remotes: dict[int, Remote] = {}
        self._raised: tuple[BaseException, int] | None = None
        self._stage, self._is_used = "load", False

    def run(self, code: str, sources: list[str]) -> NoReturn:
        trees = [tree for source in sources if (tree := _parsed(source))]
        if not trees:
            self.end("untested")
        try:
            defined = self.ask("load", code)
            self._stage = "test"
            names, modules = _free_names(trees)
            scope: dict[str, Any] = {"__name__": "tests"}
            for name in names:
                if name in defined:
                    scope[name] = self.ask("name", name)
                elif not hasattr(builtins, name):
                    self.end("missing", message=name)
            scope |= {name: __import__(name) for name in modules}
            self._is_used = any(name in scope and not isinstance(scope[name], Remote) for name in names)
            for tree in trees:
                exec(compile(tree, "tests", "exec", dont_inherit=True), scope)
        except SystemExit as error:  # Of the tests' own, as `unittest.main` ends.
            if error.code:
                self.end("false")
        except Exception as error:
            if self._raised and self._raised[0] is error:
                self.end("raised", type(error).__name__, str(error), self._raised[1])
            if isinstance(error, ImportError):
                self.end("unimportable")
            self.end("false" if isinstance(error, AssertionError) else "misfit", type(error).__name__)
        self.end("passed" if self._is_used else "unused")

    def ask(self, operation: str, *arguments: Any) -> Any:
        self._is_used = True
        packed = pack(arguments, self._handle_of)
        try:
            self._examinee.send(operation, packed)
            status, *answer = self._examinee.receive()
            if status == "value":
                return unpack(answer[0], self._remote_of)
            self._raised = _rebuilt(answer[0], str(answer[1])[:200]), int(answer[2]) % 100_000
        except (EOFError, OSError):
            self.end("ended")
        except Exception:
            self.end("garbled")
        raise self._raised[0]

    def end(self, result: str, error: str = "", message: str = "", line: int = 0) -> NoReturn:
        """At once, so that no `except` in a test can overlook it."""
        self._host.send(result, self._stage, error, message, line)
        os._exit(0)

    def _handle_of(self, value: Any) -> int:
        if not isinstance(value, Remote):
            self.end("unsendable")
        return int(value._handle)

    def _remote_of(self, handle: int) -> Remote:
        return self._remotes.setdefault(handle, Remote(self, handle))


def main(seconds: float, memory_mb: int, incoming: int, outgoing: int) -> None:
    host, examinee = Wire(os.dup(0), os.dup(1)), Wire(incoming, outgoing)
    code, sources = host.receive()
    restrict(seconds, memory_mb)
    examinee.receive()
    host.send("started")
    Exam(host, examinee).run(code, sources)


def _parsed(source: str) -> ast.Module | None:
    """A line of a request may start with `assert` and be prose."""
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _free_names(trees: list[ast.Module]) -> tuple[list[str], set[str]]:
    """What the reply must define, and the standard modules that the tests use without importing them.

    The tests alone decide, or a reply could pass by defining `abs` or `math`.
    """
    read, bound, dotted = set(), {"__name__"}, set()
    for node in (node for tree in trees for node in ast.walk(tree)):
        match node:
            case ast.Name(name, ast.Load()):
                read.add(name)
            case ast.Attribute(ast.Name(name)):
                dotted.add(name)
            case ast.ImportFrom(str(module), [ast.alias("*")]) if module in sys.stdlib_module_names:
                bound |= set(dir(__import__(module)))
            case ast.alias(name, renamed):
                bound.add(renamed or name.partition(".")[0])
            case ast.Name(name) | ast.arg(name) | ast.FunctionDef(name) | ast.ClassDef(name):
                bound.add(name)
            case ast.ExceptHandler(name=str(name)):
                bound.add(name)
    modules = (dotted - bound) & sys.stdlib_module_names
    free = read - bound - modules
    # Tests that name nothing else are of a function that is called like a built-in, such as `sum`.
    return sorted(free - vars(builtins).keys() or free), modules


def _rebuilt(name: str, message: str) -> Exception:
    """The built-in exception, so that a test can expect it."""
    kind = getattr(builtins, name)
    if not issubclass(kind, Exception):
        raise TypeError(name)
    error: Exception = kind.__new__(kind)
    error.args = (message,)
    if isinstance(error, SyntaxError):
        error.msg = message
    return error
