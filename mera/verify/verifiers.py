"""The built-in verifiers and the user's, put together."""

from collections import Counter
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from mera.core.chat import Reply, Request
from mera.core.cores import CORES
from mera.core.slices import Slice
from mera.core.stored import Record
from mera.core.verdict import PASS, Check, Grade, Verdict
from mera.verify.agreement import Agreement, is_free_text, opening_fence
from mera.verify.judge import Judge, JudgeModel
from mera.verify.judge_trial import pin_judge
from mera.verify.labels import target_of, unusable_labels
from mera.verify.numbers import Numbers
from mera.verify.plugins import Plugin, PluginError, pin_plugin
from mera.verify.python_code import PythonCode
from mera.verify.safety import SafetyRule, safety_check
from mera.verify.schema import schema_check
from mera.verify.settings import VerifySettings as VerifySettings
from mera.verify.sql import Sql, is_sql
from mera.verify.texts import is_code

if TYPE_CHECKING:
    from mera.lake.dataset import Dataset


class Verifiers(Record, frozen=True):
    """Any thread may call the check and the grade. They raise MeraError if the sandbox or the database breaks."""

    built_in: Literal[1, 2] = 2
    """Changes when a built-in check does, since that changes what a state serves. At 1, fenced JSON is free text."""
    ignore_fields: tuple[str, ...] = ()
    checks: tuple[Plugin, ...] = ()
    grades: tuple[Plugin, ...] = ()
    python: PythonCode | None = None
    sql: Sql | None = None
    numbers: Numbers | None = None
    judge: Judge | None = None
    rules: tuple[SafetyRule, ...] = ()

    @classmethod
    def pin(
        cls,
        settings: VerifySettings,
        root: Path = Path(),
        teacher: JudgeModel | None = None,
        *,
        rules: Sequence[SafetyRule] = (),
    ) -> "Verifiers":
        """Files are named from `root`. The judge comes last, since measuring it through `teacher` costs money."""
        return cls(
            ignore_fields=settings.ignore_fields,
            checks=tuple(pin_plugin(name, ("request", "reply")) for name in settings.checks),
            grades=tuple(pin_plugin(name, ("request", "reply", "key")) for name in settings.grades),
            python=PythonCode.pin(settings, root),
            sql=Sql.pin(settings, root),
            numbers=Numbers.pin(settings),
            rules=tuple(rules),
            judge=pin_judge(settings, root, teacher),
        )

    @property
    def slow(self) -> bool:
        """Whether a verifier may wait on a process or a server, and so must not run on an event loop."""
        return bool(self.python or self.sql or self.judge)

    def notes(self) -> tuple[str, ...]:
        """What the reader of a report must know about how answers were graded."""
        notes = [f"Grading passed over these fields: {', '.join(self.ignore_fields)}."] * bool(self.ignore_fields)
        if judge := self.judge:
            notes.append(f"Free text was graded by {judge.model}, measured on labelled examples. {judge.measured}")
        return tuple(notes)

    @property
    def agreement(self) -> Agreement:
        return Agreement(self.ignore_fields)

    def is_free_text(self, reply: Reply) -> bool:
        return is_free_text(reply) or (
            self.built_in == 1 and not reply.tool_calls and bool(opening_fence(reply.content))
        )

    def check(self) -> Check:
        checks: list[Check] = [schema_check]
        checks += [safety_check(self.rules)] if self.rules else []
        checks += [self.python.check()] if self.python else []
        checks += [self.sql.open().check] if self.sql else []
        checks += [plugin.load() for plugin in self.checks]

        def all_pass(request: Request, reply: Reply, /) -> Verdict:
            verdicts = (check(request, reply) for check in checks)
            try:
                return next((verdict for verdict in verdicts if verdict.outcome != "pass"), PASS)
            except PluginError as error:
                return Verdict("fail", str(error))

        return all_pass

    def grade(self, teacher: JudgeModel | None = None) -> Grade:
        """A judge is asked through `teacher`. Without one, the free text that it would grade is unjudged."""
        own: list[Grade] = [plugin.load() for plugin in self.grades]
        hidden = self.python.grade() if self.python else None
        database = self.sql.open() if self.sql else None
        others: list[Grade] = [self.numbers, self.agreement] if self.numbers else [self.agreement]
        judges = [self.judge.grade(teacher)] if self.judge else []

        def built_in(request: Request, key: Reply) -> list[Grade]:
            """Code or a query that its run leaves unsettled must not be graded by its last number, or its spelling."""
            if hidden and hidden.covers(request, key):
                return [hidden]
            if database and is_sql(key):
                return [database.grade]
            if hidden and is_code(key) and not judges:
                return [hidden]
            return [*others, *judges]

        def first_to_judge(request: Request, reply: Reply, key: Reply, /) -> Verdict:
            try:
                for grade in (*own, *built_in(request, key)):
                    if (verdict := grade(request, reply, key)).outcome != "unjudged":
                        break
                return verdict
            except PluginError as error:
                # Not a failure: that would count against the teacher too, and so excuse the student's errors.
                return Verdict("unjudged", str(error))

        return first_to_judge

    def verify_recorded(self, slices: Sequence[Slice]) -> list[tuple[Slice, Verdict]]:
        """Each as a training target: with its label in place of an answer that fails against it.

        The judge is never asked, since each reply is its own key.
        """
        check, grade = self.check(), self.grade()

        def verified(slice: Slice) -> tuple[Slice, Verdict]:
            if (label := slice.label) and (slice.defect or grade(slice.request, slice.output, label).outcome == "fail"):
                target = target_of(label, slice.output, self.agreement)
                slice = replace(slice, output=target or label, defect=None)
                if target is None:
                    return slice, Verdict("fail", "its label lacks a field of prose")
            return slice, verify_recorded(check, grade, slice)

        if not self.slow:
            return list(map(verified, slices))
        with ThreadPoolExecutor(CORES) as pool:
            return list(pool.map(verified, slices))

    def vetted(self, slices: list[Slice]) -> list[Slice]:
        """Without the labels that can't be keys, going by these slices alone."""
        return _without_labels(slices, self.label_flaws(slices))

    def with_usable_labels(self, data: "Dataset") -> "Dataset":
        flaws = self.label_flaws([*chain(*data.splits.values())])
        splits = {name: _without_labels(slices, flaws) for name, slices in data.splits.items()}
        return replace(data, splits=splits, unusable_labels=Counter(flaws.values()))

    def label_flaws(self, slices: Sequence[Slice]) -> dict[str, str]:
        """Why each label that can't be a key can't, by its call's id."""
        return unusable_labels(slices, self.agreement, self.grade()) if any(one.label for one in slices) else {}


def _without_labels(slices: list[Slice], ids: Collection[str]) -> list[Slice]:
    return [replace(slice, label=None) if slice.id in ids else slice for slice in slices]


def grade_reply(grade: Grade, request: Request, reply: Reply, key: Reply) -> Verdict:
    """Free text that nothing can grade still passes where it is the key's, word for word, as a template's may be."""
    verdict = grade(request, reply, key)
    return PASS if verdict.outcome == "unjudged" and is_free_text(key) and reply == key else verdict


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
