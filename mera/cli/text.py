"""Results as a person reads them."""

import re
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

from mera.core.values import Json

if TYPE_CHECKING:
    from mera.gate.report import Report, Scores
    from mera.workload.forgetting import Forgetting
    from mera.workload.inspection import Inspection

_WIDTH, _CELL, _ROWS = 100, 80, 20


def printable(text: str) -> str:
    """Trace text must not be able to send the terminal commands."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def scores_text(scores: "Scores") -> str:
    own = "" if scores.student_error_rate is None else f", {scores.student_error_rate:.1%} of its own answers"
    reasons = ", ".join(f"{reason} {n / scores.slices:.0%}" for reason, n in list(scores.teacher_reasons.items())[:4])
    rows = {
        "Student answers": f"{scores.student_share:.1%} of calls",
        "Teacher answers": f"{1 - scores.student_share:.1%}" + (reasons and f" ({reasons})"),
        "Cost": f"{scores.cost_ratio:.2f} of the teacher's at token prices, {scores.cost_ratio_1_to_10:.2f} at 1:10",
        "Saving": f"${scores.saving_per_1000_calls:,.2f} per 1,000 calls",
        "Quality": f"{scores.quality:.1%}, against the teacher's {scores.teacher_quality:.1%}",
        "Student errors": f"{scores.false_accept_rate:.1%} of calls{own}, in {scores.tape_error_rate:.1%} of tapes",
        "Can't be graded": f"{scores.ungradable_share:.1%} of calls",
    }
    return "\n".join(f"  {name:<16} {value}" for name, value in rows.items())


def report_text(version: int, report: "Report") -> str:
    headline = f"Version {version}: {report.verdict.replace('_', ' ')}. {report.reason}"
    lines = [textwrap.fill(headline, _WIDTH), ""]
    lines += [
        f"On the report split ({report.slices:,} calls in {report.tapes:,} tapes):",
        scores_text(report),
    ]
    if report.break_even_calls is not None:
        lines.append(f"  {'Break-even':<16} training is paid for after {report.break_even_calls:,} calls")
    notes = (textwrap.fill(note, _WIDTH, initial_indent="- ", subsequent_indent="  ") for note in report.notes)
    return "\n".join([*lines, "", *notes])


def evidence_text(report: "Report") -> str:
    gate, tests = report.gate, report.gate.decision.tests
    shown = [*tests[:-2][:: max(1, len(tests) // 6)], *tests[-2:]]
    points = [
        {
            "student share": f"{test.student_share:.1%}",
            "drop": f"{test.drop:.2%}",
            "at most": f"{test.drop_limit:.2%}",
            "cost": f"{test.cost_ratio:.2f}",
            "result": "chosen" if test == gate.decision.chosen else "passed" if test.passed else "failed",
        }
        for test in shown
    ]
    signatures = [
        {
            "signature": id,
            "calls": s.slices,
            "student share": f"{s.student_share:.1%}",
            "errors": f"{s.false_accept_rate:.1%}",
        }
        for id, s in report.signatures.items()
    ]
    heading = (
        f"The gate tested {len(tests)} points on {gate.slices:,} slices (look {gate.look}, level {gate.alpha:.2g})."
    )
    return "\n\n".join([f"{heading}\n{table_text(points)}" if points else heading, table_text(signatures)])


def inspection_text(found: "Inspection") -> str:
    rows = [
        {
            "signature": s.signature,
            "calls": f"{s.calls:,}",
            "spend": f"${s.spend:,.2f}",
            "answers": ", ".join(f"{shape} {n / s.calls:.0%}" for shape, n in s.shapes.items()),
            "gradable": "?" if s.gradable_share is None else f"{s.gradable_share:.0%}",
            "examples": f"{s.examples:,}",
            "enough": "yes" if s.enough else f"no: {s.lacks}",
            "prompt": textwrap.shorten(s.template[:400], 40, placeholder="…") or f"({len(s.tools)} tools)",
        }
        for s in found.signatures[:_ROWS]
    ]
    lines = [f"{found.calls:,} calls in {found.tapes:,} tapes, costing ${found.spend:,.2f}.", "", table_text(rows)]
    if len(found.signatures) > _ROWS:
        lines.append(f"{len(found.signatures) - _ROWS:,} cheaper signatures are left out; --json lists them.")
    reasons = {"Calls of the train split that teach no answer": found.no_example, "In quarantine": found.quarantined}
    for title, counts in reasons.items():
        lines += ["", f"{title}:"] * bool(counts) + [f"  {n:>7,}  {why}" for why, n in [*counts.items()][:_ROWS]]
    return "\n".join([*lines, "", *(textwrap.fill(note, _WIDTH) for note in (*found.notes, found.verdict))])


def forgetting_text(result: "Forgetting") -> str:
    lines = [
        f"{'Would remove' if result.dry_run else 'Removed'} {result.slices:,} slices of {result.tapes:,} tapes, "
        f"{result.quarantined:,} quarantined records and {result.feedback:,} pieces of feedback."
    ]
    for state in result.states:
        name = f"Version {state.version}" if state.version else f"The unregistered state {state.content_hash[:12]}"
        live = f" ({', '.join(state.aliases)})" if state.aliases else ""
        lines.append(f"{name}{live} {'was' if state.certain else 'may have been'} trained on them.")
    advice = "Their weights and examples may still hold the data. Run `mera cycle` for a state without it."
    return "\n".join([*lines, advice if result.states else "No state was trained on them."])


def table_text(rows: Sequence[Json]) -> str:
    """Long cells are clipped. `--json` gives them whole."""
    if not rows:
        return "No rows."
    cells = [[_cell(value) for value in row] for row in (rows[0], *(row.values() for row in rows))]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _cell(value: object) -> str:
    text = "NULL" if value is None else printable(str(value)).replace("\n", "\\n")
    return text if len(text) <= _CELL else f"{text[: _CELL // 2]}…{text[1 - _CELL // 2 :]}"
