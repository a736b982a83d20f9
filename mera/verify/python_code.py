"""Python code, checked against the asserts that the request shows and graded against hidden tests."""

import re
import warnings
from functools import lru_cache
from pathlib import Path
from typing import Self

from pydantic import BaseModel, Field

from mera.core.chat import Reply, Request
from mera.core.errors import InputError
from mera.core.stored import Record
from mera.core.verdict import PASS, Check, Grade, Verdict
from mera.verify.exams import CodeLimits, examine, require_sandbox
from mera.verify.files import PinnedFile, read_lines
from mera.verify.findings import verdict_of
from mera.verify.settings import VerifySettings
from mera.verify.texts import code_in, last_user_text

_LANGUAGES = ("python", "python3", "py")
# An indented assert is part of some code that the request quotes. One may go on after a bracket or a comma.
_ASSERT = re.compile(r"^assert\b.*(?:(?<=[(\[{,\\])\n[ \t].*|\n[)\]}].*)*", re.MULTILINE)
_ran = lru_cache(maxsize=16384)(examine)


class _Task(BaseModel):
    prompt: str
    tests: list[str] = Field(min_length=1)
    setup: str | None = None


class PythonCode(Record, frozen=True):
    limits: CodeLimits
    tests: PinnedFile | None = None

    @classmethod
    def pin(cls, settings: VerifySettings, root: Path) -> Self | None:
        if not (settings.python or settings.python_tests):
            return None
        limits = CodeLimits(seconds=settings.python_seconds, memory_mb=settings.python_memory_mb)
        tests = PinnedFile.pin(settings.python_tests, root, "verify.python_tests") if settings.python_tests else None
        if tests:
            _read_tests(tests.find(), tests.sha256)
        require_sandbox(limits)
        return cls(limits=limits, tests=tests)

    def check(self) -> Check:
        require_sandbox(self.limits)

        def shown_tests(request: Request, reply: Reply, /) -> Verdict:
            asserts = tuple(_ASSERT.findall(_normal(last_user_text(request))))
            if not asserts or reply.tool_calls:
                return PASS
            return _verdict(reply, asserts, self.limits, "an assert of the request")

        return shown_tests

    def grade(self) -> Grade:
        require_sandbox(self.limits)
        by_prompt = _read_tests(self.tests.find(), self.tests.sha256) if self.tests else {}

        def hidden_tests(request: Request, reply: Reply, key: Reply, /) -> Verdict:
            tests = by_prompt.get(_normal(last_user_text(request)))
            if tests is None or key.tool_calls:
                return Verdict("unjudged", "no hidden tests for this request")
            return _verdict(reply, tests, self.limits, "a hidden test")

        return hidden_tests


def _verdict(reply: Reply, tests: tuple[str, ...], limits: CodeLimits, test_name: str) -> Verdict:
    code = code_in(reply.content, _LANGUAGES)
    return verdict_of(_ran(code, tests, limits), code, test_name)


def _normal(prompt: str) -> str:
    return prompt.replace("\r\n", "\n").strip()


@lru_cache(maxsize=4)
def _read_tests(path: Path, sha256: str) -> dict[str, tuple[str, ...]]:
    """Records with the same prompt are one task, so a reply must pass them all."""
    tests: dict[str, tuple[str, ...]] = {}
    for number, task in read_lines(path, _Task):
        sources = (task.setup, *task.tests) if task.setup else tuple(task.tests)
        try:
            with warnings.catch_warnings(action="ignore"):
                for source in sources:
                    compile(source, "test", "exec", dont_inherit=True)
        except (SyntaxError, ValueError) as error:
            raise InputError(f"{path} line {number}: a test is not Python: {error}. Correct or remove it.") from error
        tests[_normal(task.prompt)] = tests.get(_normal(task.prompt), ()) + sources
    if not tests:
        raise InputError(f"{path} has no tests. Add some, or unset verify.python_tests.")
    return tests
