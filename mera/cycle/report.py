"""Put a judged candidate's report together. Nothing here can change the verdict or the state."""

from mera.core.errors import brief
from mera.core.stored import Record
from mera.core.values import counted
from mera.cycle.arms import arm_sample, replay_arms, untrained_limits
from mera.cycle.draft import Draft
from mera.cycle.inputs import Plan
from mera.cycle.rounds import Rounds
from mera.cycle.teacher_consistency import SecondAnswers, second_answers
from mera.episodes.library import note_on_rules
from mera.gate.candidate import Judgement
from mera.gate.cost import cost_ratio_1_to_10, with_price
from mera.gate.replay import Outcome
from mera.models.prompts import write_answer
from mera.report.analysis import Analysis, analyse, curve_along
from mera.report.baselines import baselines, exact_cache, with_hindsight
from mera.report.break_even import Upkeep, break_even
from mera.report.schema import GateEvidence, Report, SplitFacts, TeacherFacts, notes_on, score, with_second_answers
from mera.tiers.decoder.tier import DecoderBackend
from mera.tiers.protocol import DECODER, EXPERIENCES
from mera.workload.hosted import hosted_pricing

Arms = dict[str, list[Outcome]]


class GateResult(Record, frozen=True):
    judgement: Judgement
    content_hash: str
    parent: int | None
    again: SecondAnswers


def build_report(rounds: Rounds, judged: GateResult) -> Report:
    plan, best, settings = rounds.plan, rounds.best, rounds.settings.gate
    slices, decision, prices = plan.data.splits["report"], judged.judgement.decision, rounds.draft.pricing
    outcomes = dict(zip((slice.id for slice in slices), judged.judgement.report_outcomes, strict=True))
    training = best.trained.facts if best else None
    arms, arms_note = _arms(rounds, judged.judgement)
    again = second_answers(slices, plan.teacher, plan.verifiers.check(), plan.grading.grade)
    scores = with_second_answers(score(list(outcomes.values()), prices), outcomes, again.passed)
    analysis = _analyse(rounds, judged.judgement, outcomes, arms)
    plan.workload.mistakes.record(judged.content_hash, slices, outcomes, analysis.false_accepts)
    teacher, asked = None, len(judged.again.passed) + len(again.passed)
    if plan.teacher:
        teacher = TeacherFacts(replay=rounds.taught.facts, spend=plan.teacher.spend, asked_again=asked)
    unreached = sum(bool(outcome.answer and outcome.answer.unreached) for outcome in outcomes.values())
    library = plan.arena.scenario.agent.library if plan.arena else None
    notes = (
        *notes_on(scores, plan.data, training, teacher),
        f"The judge could not be asked about {unreached:,} answers, which count as wrong." if unreached else "",
        judged.again.note or again.note,
        arms_note,
        *_tier_notes(rounds.draft, judged.judgement),
        note_on_rules(library, plan.verifiers.rules, "The agent's library"),
        *prices.notes(slice.model for slice in (*plan.look.slices, *slices)),
        *_hosted_notes(plan, list(outcomes.values())),
        *plan.verifiers.notes(),
        plan.embedder[1] if best else "",
    )
    splits = plan.data.splits | {"gate": plan.look.slices}
    return Report(
        **dict(scores),
        verdict=decision.verdict,
        reason=decision.reason,
        proven_margin=decision.proven_margin,
        more_conversations=decision.more_conversations,
        content_hash=judged.content_hash,
        snapshot=plan.data.snapshot,
        parent=judged.parent,
        break_even_calls=analysis.break_even.calls,
        prices=prices.as_used(),
        gate=GateEvidence(
            settings=settings,
            slices=len(plan.look.slices),
            look=plan.look.level.number,
            alpha=plan.look.level.deciding_alpha(settings.budget),
            decision=decision,
            episodes=judged.judgement.episode_tests,
            labels=sum(slice.label is not None for slice in plan.look.slices),
            level=plan.look.level,
            points=judged.judgement.points,
            exclusions=plan.exclusions.digest,
        ),
        training=training,
        notes=tuple(filter(None, notes)),
        cycles=tuple(facts.model_copy(update={"chosen": best and facts is best.facts}) for facts in rounds.facts),
        trials=rounds.trials,
        teacher=teacher,
        hosted_spend=plan.hosted_spend,
        analysis=analysis,
        episodes=judged.judgement.episodes,
        splits={name: SplitFacts.of(some, plan.data.snapshot) for name, some in splits.items()},
        curves=rounds.draft.curves,
    )


def _tier_notes(draft: Draft, judgement: Judgement) -> list[str]:
    plan, state, imports = draft.plan, judgement.state, draft.mined.imports_left_out
    notes: dict[str, object] = {
        f"The state has no {tier} tier: {why}.": tier != EXPERIENCES or plan.workload.settings.experiences.enabled
        for tier, why in draft.left_out.items()
    }
    for spec in state.tiers if state.point else ():
        notes[f"The {spec.name} tier is off, since it saves nothing within the margin."] = spec not in state.tiers_on
    notes |= {
        f"{imports:,} imported experiences were left out: this workload's calls don't bear them out.": imports,
        f"The baselines use the {judgement.lead} tier alone.": judgement.lead and len(state.tiers) > 1,
        "The episodes' teacher was the environment's script.": plan.arena and not plan.teacher,
    }
    return [*draft.notes, *(note for note, applies in notes.items() if applies)]


def _hosted_notes(plan: Plan, outcomes: list[Outcome]) -> list[str]:
    if not (spend := plan.hosted_spend):
        return []
    settings, unasked = plan.workload.settings, sum(outcome.is_unasked for outcome in outcomes)
    return [
        f"Hosted models were paid ${spend.dollars:,.2f} for {counted(spend.calls, 'answer')}, under a cap of "
        f"${settings.hosted.max_dollars:g}. The lake gave {len(plan.hosted.from_log):,} more.",
        f"A hosted model could not be asked about {counted(unasked, 'call')}, and each counts as lost." * bool(unasked),
        "The gateway asks no hosted model until hosted.max_dollars is set." * (not settings.hosted.max_dollars),
        *hosted_pricing(settings).notes(settings.hosted.models),
    ]


def _analyse(rounds: Rounds, judgement: Judgement, outcomes: dict[str, Outcome], arms: Arms) -> Analysis:
    plan, settings, own = rounds.plan, rounds.settings, list(outcomes.values())
    slices, prices = plan.data.splits["report"], rounds.draft.pricing
    others = {"always_teacher": [outcome.at(None) for outcome in own]}
    if judgement.lead:
        calibrated = zip(
            plan.data.splits["calibrate"], rounds.draft.calibrations[judgement.lead].outcomes, strict=False
        )
        calibrate = [(slice, outcome) for slice, outcome in calibrated if outcome.by != "skill"]
        others |= baselines(list(zip(slices, judgement.open_outcomes, strict=True)), calibrate, cost_ratio_1_to_10(own))
    others["exact_cache"] = exact_cache(slices, plan.data.repeats, plan.grading)
    if arms:
        others["untrained_student"] = with_hindsight(arms["skills"], settings.gate.max_quality_drop)
    upkeep = Upkeep(
        holdout=settings.gateway.holdout,
        audit_share=settings.release.audit_share,
        calls_per_day=plan.data.calls_per_day,
    )
    paid_for = break_even(with_price(own, prices), prices, *plan.spent(), upkeep)
    return analyse(outcomes, curve_along(judgement.points, judgement.explored, prices), others, arms, prices, paid_for)


def _arms(rounds: Rounds, judgement: Judgement) -> tuple[Arms, str]:
    """With a note, where they could not be had. That must not keep a judged state from being registered."""
    plan, files = rounds.plan, rounds.draft.files
    sample = arm_sample(plan.data.splits["report"], judgement.explored, rounds.settings.gate.arm_slices)
    if not (rounds.best and sample):
        return {}, ""
    from mera.tiers.decoder.backends.local import LocalModel

    longest = max(plan.tokenizer.count(write_answer(slice.request, slice.output)) for slice in sample)
    limits = untrained_limits(longest, plan.limits, plan.tokenizer.context_tokens)
    loader = plan.loader.using(DECODER, DecoderBackend(cache=plan.workload.replays))

    def untrained() -> LocalModel:
        return LocalModel(plan.base.folder(), None, limits, backend=files.state.decoder.backend)

    try:
        arms = replay_arms(files, loader, untrained, sample, plan.grading)
    except Exception as error:
        return {}, f"The four arms could not be replayed: {brief(error)}."
    lost = len(sample) - len(arms["both"])
    note = f"The arms leave out {lost:,} calls that one of them could not be asked or graded on." if lost else ""
    return arms if arms["both"] else {}, note
