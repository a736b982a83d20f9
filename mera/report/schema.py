"""The figures that a user reads: what a state saves, and at what risk."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from statistics import median
from typing import ClassVar

from mera.core.artifacts import Artifact
from mera.core.curves import Curve
from mera.core.slices import Slice, Split
from mera.core.stored import Document, Record
from mera.core.values import Json, counted, digest
from mera.gate.alpha_spending import Level
from mera.gate.cost import attempt_dollars, cost_ratio, cost_ratio_1_to_10, has_price, teacher_dollars, with_price
from mera.gate.cycles import CycleFacts, TrainingFacts, TrialFacts
from mera.gate.decide import Decision, GateSettings, Ruling
from mera.gate.episodes import EpisodeScores, EpisodeTest
from mera.gate.pricing import Pricing
from mera.gate.replay import Outcome, share, tier_shares
from mera.gate.speed import Speed
from mera.lake.dataset import Dataset
from mera.providers.prices import Prices
from mera.report.analysis import Analysis
from mera.report.artifacts import ChainReport, ProgramEvidence
from mera.report.upgrades import from_format_1
from mera.runtime.attempts import OperatingPoint
from mera.skills.revising import SkillChange
from mera.teacher.budget import Spend
from mera.teacher.replay import TeachingFacts


class TierScore(Record, frozen=True):
    share: float
    """Of all calls: those that it answered."""
    errors: float
    """Of all calls: those that it answered wrongly."""
    error_rate: float | None
    """Among its own answers."""
    tried: float
    """Of all calls: those on which its model ran, whether or not it answered."""
    cost: float | None
    """Of all its attempts, as a share of always asking the teacher. None where that is unknown."""
    speed: Speed | None = None
    fallback_seconds: float | None = None
    """The median time that a hosted attempt took before the teacher had to answer after all."""

    @classmethod
    def of(cls, tier: str, outcomes: Sequence[Outcome], priced: Sequence[Outcome], prices: Pricing) -> "TierScore":
        always = teacher_dollars(priced, prices)
        dropped = (attempt.usage for o in outcomes if not o.served and (attempt := o.attempt(tier)))
        delays = [usage.seconds for usage in dropped if usage and usage.seconds is not None]
        return cls(
            fallback_seconds=median(delays) if delays else None,
            share=share(outcomes, lambda o: o.tier == tier),
            errors=share(outcomes, lambda o: o.tier == tier and o.false_accept),
            error_rate=_error_rate([o for o in outcomes if o.tier == tier]),
            tried=share(outcomes, lambda o: any(a.tier == tier and a.usage for a in o.attempts)),
            cost=attempt_dollars(priced, prices, tier) / always if always else None,
            speed=prices.speeds.get(tier),
        )


class SignatureScore(Record, frozen=True):
    slices: int
    tiers: dict[str, float]
    """The share of its calls that each answered."""
    student_share: float
    false_accept_rate: float
    no_model_share: float = 0.0


class Scores(Record, frozen=True):
    """Rates are fractions of all slices unless their name says otherwise."""

    slices: int
    tapes: int
    quality: float
    teacher_quality: float
    served_share: float
    """Answered by any tier."""
    tiers: dict[str, TierScore]
    """In the cascade's order."""
    student_share: float
    """Answered by any tier that runs a model."""
    fallback_rate: float
    """A student was tried, and the teacher answered all the same."""
    false_accept_rate: float
    student_error_rate: float | None
    """Among the students' own answers."""
    tape_error_rate: float
    """Among tapes: those with any wrong answer from a tier."""
    ungradable_share: float
    estimated_usage_share: float
    cost_ratio: float | None
    """Among the calls whose price is known, as is the saving. None where no call's is."""
    cost_ratio_1_to_10: float
    saving_per_1000_calls: float | None
    """In dollars."""
    teacher_reasons: dict[str, int]
    signatures: dict[str, SignatureScore]
    no_model_share: float = 0.0
    """Answered by experiences. `student_share` leaves these out."""
    no_model_error_rate: float | None = None
    """Among their answers."""
    unpriced_share: float = 0.0
    labelled_share: float = 0.0
    accuracy: float | None = None
    """The quality, but only where every call has a label. Otherwise that is agreement, in whole or in part."""
    teacher_accuracy: float | None = None


def score(outcomes: Sequence[Outcome], prices: Pricing) -> Scores:
    ratio = saving = None
    if priced := with_price(outcomes, prices):
        ratio = cost_ratio(priced, prices)
        saving = (1 - ratio) * share(priced, lambda o: prices.teacher(o.teacher_usage, o.model)) * 1000
    groups: dict[str, list[Outcome]] = defaultdict(list)
    tapes: dict[str, float] = {}
    for outcome in outcomes:
        groups[outcome.signature].append(outcome)
        tapes[outcome.tape_id] = max(outcome.weight, tapes.get(outcome.tape_id, 0))
    names = dict.fromkeys([*(spec.name for spec in prices.specs), *(a.tier for o in outcomes for a in o.attempts)])
    quality, teachers = share(outcomes, lambda o: o.right), share(outcomes, lambda o: o.teacher_right)
    is_labelled = all(outcome.is_labelled for outcome in outcomes)
    return Scores(
        served_share=share(outcomes, lambda o: o.served),
        tiers={tier: TierScore.of(tier, outcomes, priced, prices) for tier in names},
        slices=len(outcomes),
        tapes=len(tapes),
        quality=quality,
        teacher_quality=teachers,
        labelled_share=share(outcomes, lambda o: o.is_labelled),
        accuracy=quality if is_labelled else None,
        teacher_accuracy=teachers if is_labelled else None,
        student_share=share(outcomes, lambda o: o.by == "student"),
        no_model_share=share(outcomes, lambda o: o.by == "skill"),
        fallback_rate=share(outcomes, lambda o: o.models_run > 0 and not o.served),
        false_accept_rate=share(outcomes, lambda o: o.false_accept),
        student_error_rate=_error_rate([o for o in outcomes if o.by == "student"]),
        no_model_error_rate=_error_rate([o for o in outcomes if o.by == "skill"]),
        tape_error_rate=sum(tapes[id] for id in {o.tape_id for o in outcomes if o.false_accept}) / sum(tapes.values()),
        ungradable_share=share(outcomes, lambda o: not o.gradable),
        estimated_usage_share=share(outcomes, lambda o: o.teacher_usage.estimated),
        cost_ratio=ratio,
        cost_ratio_1_to_10=cost_ratio_1_to_10(outcomes),
        saving_per_1000_calls=saving,
        unpriced_share=share(outcomes, lambda o: not has_price(o, prices)),
        teacher_reasons=dict(Counter(o.reason.partition(":")[0] for o in outcomes if not o.served).most_common()),
        signatures={
            id: SignatureScore(
                slices=len(group),
                tiers=tier_shares(group),
                student_share=share(group, lambda o: o.by == "student"),
                no_model_share=share(group, lambda o: o.by == "skill"),
                false_accept_rate=share(group, lambda o: o.false_accept),
            )
            for id, group in sorted(groups.items())
        },
    )


def _error_rate(served: Sequence[Outcome]) -> float | None:
    return share(served, lambda o: o.false_accept) if served else None


class GateEvidence(Record, frozen=True):
    settings: GateSettings
    slices: int
    look: int
    alpha: float
    decision: Decision
    episodes: tuple[EpisodeTest, ...] = ()
    labels: int = 0
    """How many of its slices had one."""
    level: Level | None = None
    """This and the rest let the same look be judged again. Release 0.1.0 stored none."""
    points: tuple[OperatingPoint, ...] = ()
    exclusions: str = ""
    """A digest of what the workload had ruled out."""
    planned_margin: float | None = None
    """The look's own, where the margin in `settings` was chosen from its curve."""


class TeacherFacts(Record, frozen=True):
    replay: TeachingFacts
    spend: Spend
    """Since the cycle last started or resumed."""
    asked_again: int
    """Slices of the gate and report splits on which its agreement with itself was measured."""


class SplitFacts(Record, frozen=True):
    digest: str
    """Of the ids of its calls."""
    calls: int
    conversations: int
    snapshot: str

    @classmethod
    def of(cls, slices: Sequence[Slice], snapshot: str) -> "SplitFacts":
        ids, tapes = sorted(slice.id for slice in slices), {slice.tape_id for slice in slices}
        return cls(digest=digest(ids)[:16], calls=len(ids), conversations=len(tapes), snapshot=snapshot)


class Report(Scores, Document, frozen=True):
    """The scores are on the report split, which chose nothing."""

    upgrades: ClassVar[Mapping[int, Callable[[Json], Json]]] = {1: from_format_1}

    format_version: int = 2
    cost_ratio: float
    saving_per_1000_calls: float
    verdict: Ruling
    reason: str
    proven_margin: float | None = None
    """The most that an admitted state loses, with the gate's confidence. For another, the least margin that saves."""
    more_conversations: int | None = None
    """With `insufficient_evidence`: about how many would prove the margin, at the same rates."""
    judged_again: int | None = None
    """The version whose look this is."""
    content_hash: str
    snapshot: str
    parent: int | None
    """The champion that it was judged against."""
    break_even_calls: int | None
    prices: Prices
    """As they were used. The teacher's are those of the model that answered most calls, for a short prompt."""
    gate: GateEvidence
    training: TrainingFacts | None = None
    """The decoder's."""
    notes: tuple[str, ...]
    cycles: tuple[CycleFacts, ...] = ()
    trials: tuple[TrialFacts, ...] = ()
    teacher: TeacherFacts | None = None
    hosted_spend: Spend | None = None
    """Since the cycle last started or resumed."""
    analysis: Analysis | None = None
    """Reports from before there was one have none."""
    episodes: EpisodeScores | None = None
    """On fresh seeds, where the workload names an environment and the state was admitted."""
    programs: ProgramEvidence | None = None
    """Where the cycle induced programs. Every other figure is of the state without its library."""
    chain: ChainReport | None = None
    """Where the cycle distilled a team. It has a verdict of its own."""
    splits: dict[Split, SplitFacts] = {}  # noqa: RUF012
    """The calls that were used from each."""
    curves: dict[str, Curve] = {}  # noqa: RUF012
    """Of training, by `TIER.NAME`. The decoder's are in `cycles`."""

    @property
    def speeds(self) -> dict[str, Speed | None]:
        return {name: tier.speed for name, tier in self.tiers.items()}

    def episodes_of(self, artifact: Artifact) -> EpisodeScores | None:
        """Those that gave the library or the solo its verdict."""
        if artifact == "solo":
            return self.chain.episodes if self.chain else None
        if not self.programs:
            return None
        judged = self.programs.candidate or self.programs.library
        return next((test.scores for test in self.programs.tests if test.library == judged), None)

    @property
    def has_placeholders(self) -> bool:
        """Whether its dollars rest on the teacher's prices that release 0.1.0 made up for an unknown model."""
        return any(note.startswith("Dollars use placeholder prices.") for note in self.notes)

    @property
    def skill_changes(self) -> list[tuple[int, SkillChange]]:
        """Each with its cycle, up to the one that was chosen."""
        chosen = next((facts.cycle for facts in self.cycles if facts.chosen), 0)
        return [(facts.cycle, one) for facts in self.cycles if facts.cycle <= chosen for one in facts.skill_changes]


def with_second_answers(scores: Scores, outcomes: Mapping[str, Outcome], again: Mapping[str, bool]) -> Scores:
    """The teacher's quality becomes that of its fresh answers on a sample, for the calls that it keeps as well.

    Those are the hard calls, so they are estimated apart from the student's.
    """
    total = sum(outcome.weight for outcome in outcomes.values())
    quality, teacher_quality = scores.quality, scores.teacher_quality
    for served in (True, False):
        group = {id: o for id, o in outcomes.items() if o.gradable and o.served == served}
        if sample := {id: o for id, o in group.items() if id in again}:
            lost = sum(o.weight * (o.teacher_right - again[id]) for id, o in sample.items())
            change = lost / sum(o.weight for o in sample.values()) * sum(o.weight for o in group.values()) / total
            teacher_quality, quality = teacher_quality - change, quality - change * (not served)
    return scores.model_copy(update={"quality": quality, "teacher_quality": teacher_quality})


def notes_on(
    scores: Scores, data: Dataset, training: TrainingFacts | None, teacher: TeacherFacts | None
) -> tuple[str, ...]:
    """What a reader needs in order not to over-read the figures."""
    unused = training.left_out if training else {}
    left_out = "; ".join(f"{n:,} {reason}" for reason, n in list(unused.items())[:3])
    again, stopped = (teacher.asked_again, teacher.replay.stopped) if teacher else (0, None)
    seen, offered = (training.examples_seen, training.examples) if training else (0, 0)
    pace = seen / max(training.seconds, 1e-9) if training else 0
    is_partly_labelled = scores.labelled_share and scores.accuracy is None
    notes = {
        "Where the recorded answer is the only key, quality is agreement, not accuracy. The teacher is taken "
        "to agree with itself every time, so the verdict is conservative.": not (again or scores.labelled_share),
        f"{scores.labelled_share:.0%} of calls have a label. On the others the teacher's answer is the key, so quality "
        "is not accuracy, and more labels could only narrow the drop.": is_partly_labelled,
        **{f"{counted(n, 'label')} did not count, since {why}.": n for why, n in data.unusable_labels.items()},
        f"Where the recorded answer is the only key, quality is agreement, not accuracy. The teacher was asked again "
        f"on {again:,} calls, which gives the two quality figures. The gate takes it to agree with itself on the "
        "other calls, and the intervals and baselines on all.": again,
        f"Teacher replay stopped early. {stopped}": stopped,
        f"{scores.ungradable_share:.0%} of calls can't be graded (free text or a cut-off answer). An answer to "
        "one counts as an error, unless it is the teacher's word for word.": scores.ungradable_share,
        "Calls that the champion could have taken are judged on the gateway's holdout, each weighted by one over its "
        "chance of being held out. Only such calls add evidence.": data.sampled,
        f"{data.other_api:,} calls came through an API that the gateway does not serve, so they save "
        "nothing here.": data.other_api,
        f"Token counts are estimated for {scores.estimated_usage_share:.0%} of calls.": scores.estimated_usage_share,
        f"The figures leave out {counted(data.seen_in_train, 'held-out call')} whose request was also in "
        "training.": data.seen_in_train,
        f"{data.superseded:,} held-out calls have a prompt that was since edited, and were left out.": data.superseded,
        f"Training took {data.inherited:,} calls from before an edit of their prompt, where the calls since agree "
        "with them.": data.inherited,
        f"The clock ended the decoder's training after {seen:,} of its {offered:,} examples, at {pace:.1f} a second. "
        "Raise train.max_minutes, or run it on a quieter machine.": seen < offered,
        f"Training left out {sum(unused.values()):,} calls: {left_out}.": left_out,
        "This architecture can't share prefixes, so it ran row by row, which is slower.": training
        and not training.packed,
    }
    return tuple(note for note, applies in notes.items() if applies)
