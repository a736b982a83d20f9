"""The built-in verifiers and the user's, put together."""

from collections.abc import Sequence
from typing import Literal

from pydantic import Field

from mera.core.chat import Reply, Request
from mera.core.slices import Slice
from mera.core.stored import Record
from mera.core.verdict import PASS, Check, Grade, Verdict
from mera.verify.agreement import agreement
from mera.verify.plugins import Plugin, PluginError, pin_plugin
from mera.verify.schema import schema_check


class VerifySettings(Record, frozen=True):
    checks: tuple[str, ...] = Field((), description="Your checks, as `module:function`. All must pass.")
    grades: tuple[str, ...] = Field((), description="Your grades. The first that judges a reply decides.")


class Verifiers(Record, frozen=True):
    built_in: Literal[1] = 1
    """Changes when a built-in check does, since that changes what a state serves."""
    checks: tuple[Plugin, ...] = ()
    grades: tuple[Plugin, ...] = ()

    @classmethod
    def pin(cls, settings: VerifySettings) -> "Verifiers":
        return cls(
            checks=tuple(pin_plugin(name, ("request", "reply")) for name in settings.checks),
            grades=tuple(pin_plugin(name, ("request", "reply", "key")) for name in settings.grades),
        )

    @property
    def slow(self) -> bool:
        """Whether a verifier may wait on a process or a server, and so must not run on an event loop."""
        return False

    def check(self) -> Check:
        checks: Sequence[Check] = [schema_check, *(plugin.load() for plugin in self.checks)]

        def all_pass(request: Request, reply: Reply, /) -> Verdict:
            verdicts = (check(request, reply) for check in checks)
            try:
                return next((verdict for verdict in verdicts if verdict.outcome != "pass"), PASS)
            except PluginError as error:
                return Verdict("fail", str(error))

        return all_pass

    def grade(self) -> Grade:
        grades: Sequence[Grade] = [plugin.load() for plugin in self.grades]

        def first_to_judge(request: Request, reply: Reply, key: Reply, /) -> Verdict:
            verdicts = (grade(request, reply, key) for grade in grades)
            try:
                return next((v for v in verdicts if v.outcome != "unjudged"), None) or agreement(request, reply, key)
            except PluginError as error:
                # Not a failure: that would count against the teacher too, and so excuse the student's errors.
                return Verdict("unjudged", str(error))

        return first_to_judge

    def verify_recorded(self, slices: Sequence[Slice]) -> list[tuple[Slice, Verdict]]:
        check, grade = self.check(), self.grade()
        return [(slice, verify_recorded(check, grade, slice)) for slice in slices]


def grade_slice(grade: Grade, slice: Slice, reply: Reply) -> Verdict:
    """A defective recording is no key, so nothing can be judged against it."""
    return Verdict("unjudged", slice.defect) if slice.defect else grade(slice.request, reply, slice.output)


def verify_recorded(check: Check, grade: Grade, slice: Slice) -> Verdict:
    """Whether the teacher's answer may be learned. `unjudged` is a sound answer that nothing can grade."""
    if slice.defect:
        return Verdict("fail", slice.defect)
    checked = check(slice.request, slice.output)
    if checked.outcome != "pass":
        return Verdict("fail", checked.reason)
    return grade(slice.request, slice.output, slice.output)
