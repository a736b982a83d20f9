"""A report as a person reads it."""

import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from mera.cli.chain import chain_text
from mera.cli.programs import programs_text
from mera.cli.text import WIDTH, table_text
from mera.core.values import Json, counted

if TYPE_CHECKING:
    from mera.gate.episodes import EpisodeScores
    from mera.report.analysis import Analysis, Policy
    from mera.report.intervals import Estimate
    from mera.report.schema import Report, Scores, TierScore


def scores_text(scores: "Scores") -> str:
    reasons = ", ".join(f"{reason} {n / scores.slices:.0%}" for reason, n in list(scores.teacher_reasons.items())[:4])
    ratio, saving = scores.cost_ratio, scores.saving_per_1000_calls
    cost = "unknown in dollars" if ratio is None else f"{ratio:.2f} of the teacher's in dollars"
    rows = {
        "mera answers": f"{scores.served_share:.1%} of calls",
        **{f"  {name}": _tier_text(tier) for name, tier in scores.tiers.items()},
        "Teacher answers": f"{max(0, 1 - scores.served_share):.1%}" + (reasons and f" ({reasons})"),
        "Cost": f"{cost}, {scores.cost_ratio_1_to_10:.2f} at 1:10",
        "Saving": "unknown" if saving is None else f"${saving:,.2f} per 1,000 calls",
        **({"Price unknown": f"{scores.unpriced_share:.1%} of calls"} if scores.unpriced_share else {}),
        "Quality" if scores.accuracy is None else "Accuracy": f"{scores.quality:.1%}, against the teacher's "
        f"{scores.teacher_quality:.1%}{_graded_by(scores)}",
        "Wrong answers": f"{scores.false_accept_rate:.1%} of calls, in {scores.tape_error_rate:.1%} of conversations",
        "Can't be graded": f"{scores.ungradable_share:.1%} of calls",
    }
    return "\n".join(f"  {name:<16} {value}" for name, value in rows.items())


def _graded_by(scores: "Scores") -> str:
    if scores.accuracy is not None:
        return ""
    return (
        f" (agreement, but for {scores.labelled_share:.0%} with a label)" if scores.labelled_share else " (agreement)"
    )


def _tier_text(tier: "TierScore") -> str:
    wrong = "" if tier.error_rate is None else f", {tier.error_rate:.1%} of them wrong"
    cost = f"; tried on {tier.tried:.1%}, for {tier.cost:.3f} of the teacher's cost" if tier.tried and tier.cost else ""
    delay = "" if tier.fallback_seconds is None else f"; a fallback waits {tier.fallback_seconds:.2g} s more"
    return f"{tier.share:.1%}{wrong}{cost}{delay}"


def _shares(tiers: Mapping[str, float], names: Iterable[str]) -> dict[str, str]:
    return {name: f"{tiers.get(name, 0):.1%}" for name in names}


def report_text(version: int, report: "Report") -> str:
    headline = f"Version {version}: {report.verdict.replace('_', ' ')}. {report.reason}"
    lines = [textwrap.fill(headline, WIDTH), ""]
    lines += [
        f"On the report split ({report.slices:,} calls in {report.tapes:,} conversations):",
        scores_text(report),
    ]
    if report.break_even_calls is not None:
        days = report.analysis and report.analysis.break_even.days
        when = counted(report.break_even_calls, "call") + (f", or {days:,.1f} days" if days and days >= 0.05 else "")
        lines.append(f"  {'Break-even':<16} learning is paid for after {when}")
    if curve := _curve_text(report):
        lines += ["", curve]
    if report.episodes:
        lines += ["", _episodes_text(report.episodes)]
    if report.programs:
        lines += ["", programs_text(report.programs)]
    if report.chain:
        lines += ["", chain_text(report.chain)]
    if len(report.cycles) > 1:
        lines += ["", _cycles_text(report)]
    notes = (textwrap.fill(note, WIDTH, initial_indent="- ", subsequent_indent="  ") for note in report.notes)
    return "\n".join([*lines, "", *notes])


def _curve_text(report: "Report") -> str:
    from mera.gate.decide import points_text

    decision = report.gate.decision
    rows = [
        {
            "margin": f"{points_text(one.margin)} points",
            "served": f"{one.served_share:.1%}",
            "cost": f"{one.cost_ratio:.2f}",
            "seen to lose": f"{one.test.drop * 100:.1f}",
            "": "this version" * bool(decision.chosen and decision.chosen.point == one.test.point),
        }
        for one in decision.curve
    ]
    labels = f", {report.gate.labels:,} of them with a label" * bool(report.gate.labels)
    return _titled(f"What each margin would allow, on the gate's {report.gate.slices:,} calls{labels}:", rows)


def _episodes_text(scores: "EpisodeScores") -> str:
    own, teachers = scores.cost_per_completed_task, scores.teacher_cost_per_completed_task
    rows = {
        "Tasks completed": f"{scores.success:.1%}, against the teacher's {scores.teacher_success:.1%}",
        "Calls answered": ", ".join(f"{part:.1%} by {tier}" for tier, part in scores.tiers.items()) or "none",
        **({"Cost of each": f"${own:.5f}, against ${teachers:.5f}"} if own is not None and teachers else {}),
        **({"Seeds lost": ", ".join(map(str, scores.lost_seeds[:5]))} if scores.lost_seeds else {}),
    }
    return "\n".join([f"On {scores.episodes:,} fresh episodes:", *(f"  {k:<16} {value}" for k, value in rows.items())])


def evidence_text(report: "Report") -> str:
    gate, tests = report.gate, report.gate.decision.tests
    shown = [*tests[:-2][:: max(1, len(tests) // 6)], *tests[-2:]]
    points = [
        {
            **_shares(test.tiers, report.tiers),
            "drop": f"{test.drop:.2%}",
            "at most": f"{test.drop_limit:.2%}",
            "cost": f"{test.cost_ratio:.2f}",
            "result": "chosen" if test == gate.decision.chosen else "passed" if test.passed else "failed",
        }
        for test in shown
    ]
    heading = (
        f"The gate tested {len(tests)} points on {gate.slices:,} calls (look {gate.look}, level {gate.alpha:.2g})."
    )
    episodes = [
        {
            **_shares(test.scores.tiers, report.tiers),
            "success": f"{test.scores.success:.1%}",
            "drop": f"{test.scores.success_drop:.2%}",
            "at most": f"{test.scores.drop_limit:.2%}",
            "result": "passed" if test.passed else "failed",
            "a seed lost": next(iter(test.scores.lost_seeds), ""),
        }
        for test in gate.episodes
    ]
    played = _titled("Then, on whole episodes paired with the teacher's:", episodes)
    return "\n\n".join(filter(None, [_titled(heading, points) or heading, played, _signatures_text(report)]))


def analysis_text(report: "Report") -> str:
    if (analysis := report.analysis) is None:
        return ""
    policies = {"this state": analysis.cascade, **analysis.baselines}
    curve = [
        {
            "served": f"{point.served_share:.1%}",
            "quality": f"{point.quality:.1%}",
            "cost": f"{point.cost_ratio:.2f}",
            "at 1:10": f"{point.cost_ratio_1_to_10:.2f}",
        }
        for point in analysis.curve[::-2][::-1]
    ]
    parts = [
        _titled(
            "Against simpler policies, with 95% intervals:",
            [{"policy": name.replace("_", " ")} | _policy_cells(policy) for name, policy in policies.items()],
        ),
        _arms_text(analysis),
        _titled("Quality against cost, as the thresholds fall:", curve),
        _titled("Cost by price ratio:", [{name: f"{cost:.2f}" for name, cost in analysis.price_ratios.items()}]),
        _money_text(analysis),
        _learning_text(report),
        f"Calls that it got wrong: {', '.join(analysis.false_accepts[:3])}" if analysis.false_accepts else "",
    ]
    return "\n\n".join(filter(None, parts))


def _titled(title: str, rows: Sequence[Json]) -> str:
    return f"{title}\n{table_text(rows)}" if rows else ""


def _percent(estimate: "Estimate") -> str:
    return f"{estimate.value:.1%} ({estimate.low * 100:.1f} to {estimate.high * 100:.1f})"


def _policy_cells(policy: "Policy") -> Json:
    cost = policy.cost_ratio_1_to_10
    return {
        "calls": policy.slices,
        "quality": _percent(policy.quality),
        "cost at 1:10": f"{cost.value:.2f} ({cost.low:.2f} to {cost.high:.2f})",
        "served": f"{policy.student_share.value + (policy.no_model_share.value if policy.no_model_share else 0):.1%}",
        "false accepts": _percent(policy.false_accept_rate),
    }


def _signatures_text(report: "Report") -> str:
    if report.analysis:
        return table_text([{"signature": id} | _policy_cells(p) for id, p in report.analysis.signatures.items()])
    rows = [
        {
            "signature": id,
            "calls": s.slices,
            **_shares(s.tiers, report.tiers),
            "errors": f"{s.false_accept_rate:.1%}",
        }
        for id, s in report.signatures.items()
    ]
    return table_text(rows)


def _cycles_text(report: "Report") -> str:
    rows = [
        {
            "cycle": f"{facts.cycle} {facts.after.upper()}",
            "learned from": f"{facts.grpo.groups:,} prompts"
            if facts.grpo
            else f"{facts.training.examples_seen:,} examples",
            "right": f"{facts.accuracy:.1%}",
            "forgotten": "" if facts.forgotten is None else f"{facts.forgotten:.1%}",
            "cost": f"{facts.cost:.3f}",
            "router": facts.routers.kept.replace("_", " ") if facts.routers else "",
            "": "chosen" * facts.chosen,
        }
        for facts in report.cycles
    ]
    return _titled("On the calibrate split:", rows)


def _arms_text(analysis: "Analysis") -> str:
    if (arms := analysis.arms) is None:
        return ""
    cells = [(name, estimate, f"{arms.unreadable[name]:.0%}") for name, estimate in arms.accuracy.items()]
    cells += [(f"gain from {name.replace('_', ' ')}", estimate, "") for name, estimate in arms.gains.items()]
    rows = [{"arm": name, "right": _percent(right), "unfinished or unreadable": rest} for name, right, rest in cells]
    return _titled(f"The decoder's own answers to {arms.slices:,} calls, with no check or fallback:", rows)


def _money_text(analysis: "Analysis") -> str:
    solved, even = analysis.cost_per_solved_task, analysis.break_even
    ours, theirs = (
        "none solved" if cost is None else f"${cost * 1000:,.2f}" for cost in (solved.cascade, solved.teacher)
    )
    net = even.net_saving_per_1000_calls
    rows = {
        "1,000 solved tasks": f"{ours}, against the teacher's {theirs}",
        "Learning": f"${even.compute_dollars:,.2f} of compute and ${even.teacher_dollars:,.2f} of calls to models",
        "Hosting": f"${even.hosting_dollars_per_day:,.2f} a day, beyond the price of the student's calls",
        "Net saving": "unknown: hosting is by the day, and the calls span less than one"
        if net is None
        else f"${net:,.2f} per 1,000 calls, after the holdout, audits and hosting",
    }
    return "\n".join(f"{name:<19} {value}" for name, value in rows.items())


def _learning_text(report: "Report") -> str:
    trials = [
        {
            "rank": trial.rank,
            "learning rate": f"{trial.learning_rate:.2g}",
            "batch size": trial.batch_size,
            "losses": " ".join(f"{loss:.3g}" for loss in trial.losses),
            "result": "chosen" if trial.chosen else trial.status,
        }
        for trial in report.trials
    ]
    parts = [_titled("Trials, on the calibrate split:", trials)]
    if report.teacher:
        replay = report.teacher.replay
        rest = "".join(f"\n  {count:>7,}  {why}" for why, count in replay.unverified.items())
        how = f"{replay.repaired:,} after a repair, {replay.by_agreement:,} only by a second sample"
        parts.append(f"Teacher replay verified {replay.verified:,} answers ({how}).{rest}")
    return "\n\n".join(filter(None, parts))
