"""Results as a person reads them."""

import re
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

from mera.core.values import Json, counted

if TYPE_CHECKING:
    from mera.cycle.inspection import Inspection, SignatureFacts
    from mera.maintenance.forgetting import Forgetting

WIDTH, _CELL, _ROWS, _PROMPTS = 100, 80, 20, 6


def printable(text: str) -> str:
    """Trace text must not be able to send the terminal commands."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def inspection_text(found: "Inspection") -> str:
    if not found.calls:
        return found.verdict
    cost = "at an unknown cost" if found.spend is None else f"costing {_dollars(found.spend)}"
    pace = "" if found.dollars_a_month is None else f", or {_dollars(found.dollars_a_month)} a month at the latest pace"
    lines = [f"{counted(found.calls, 'call')} in {counted(found.tapes, 'conversation')}, {cost}{pace}."]
    if found.input_share is not None:
        lines.append(f"{found.input_share:.0%} of that is for reading prompts and histories, and the rest for answers.")
    for facts in found.signatures[:_PROMPTS]:
        lines += ["", f"{facts.name}  [{facts.signature}]", *_prompt_lines(facts)]
    if len(found.signatures) > _PROMPTS:
        lines += ["", f"{counted(len(found.signatures) - _PROMPTS, 'cheaper prompt')} left out; --json lists all."]
    lines += ["", f"At most {found.most_saved_share:.0%} could be saved in all, by a student that never erred."]
    if obstacles := [f"  {share:>4.0%}  {why}" for why, share in found.obstacles.items() if share >= 0.005]:
        lines += ["The rest of the cost stays with the teacher:", *obstacles[:_ROWS]]
    rows = [
        {
            "hosted model": one.model,
            "in, per million": _dollars(one.input),
            "out": _dollars(one.output),
            "a trial": f"about {_dollars(one.trial_dollars)}",
        }
        for one in found.siblings
    ]
    lines += ["", table_text(rows)] * bool(rows)
    reasons = {"Calls of the train split that teach the decoder nothing": found.no_example}
    for title, counts in (reasons | {"In quarantine": found.quarantined}).items():
        lines += ["", f"{title}:"] * bool(counts) + [f"  {n:>7,}  {why}" for why, n in [*counts.items()][:_ROWS]]
    notes = (*found.notes, *found.verdict.splitlines())
    return "\n".join(
        [*lines, "", *(textwrap.fill(printable(note), WIDTH) for note in notes), *filter(None, [found.first])]
    )


def _prompt_lines(facts: "SignatureFacts") -> list[str]:
    monthly = facts.dollars_a_month is not None
    cost, unit = (facts.dollars_a_month, " a month") if monthly else (facts.spend, " in this log")
    saved = "" if cost is None else f", or {_dollars(cost * facts.most_saved_share)}{unit}"
    spent = "An unknown sum" if cost is None else _dollars(cost) + unit
    rows = {
        "Costs": f"{spent}; {counted(facts.calls, 'call')} logged",
        "Answers": ", ".join(
            f"{shape} {n / facts.calls:.0%}" for shape, n in facts.shapes.items() if n >= facts.calls / 200
        ),
        "Could save": f"At most {facts.most_saved_share:.0%}{saved}, by the {facts.tier} tier"
        if facts.tier
        else f"Nothing, since {next(iter(facts.obstacles), facts.lacks)}",
    }
    if probe := facts.predictability:
        right = f"Word counts pick the tool for {probe.right:.0%} of tool calls"
        rows["Guessable"] = f"{right}, and are sure of {probe.sure:.0%} of all calls"
    rows["Next step"] = facts.next_step
    return [f"  {name:<11} {value}" for name, value in rows.items()]


def _dollars(amount: float) -> str:
    return f"${amount:,.2f}"


def forgetting_text(result: "Forgetting") -> str:
    lines = [
        f"{'Would remove' if result.dry_run else 'Removed'} {counted(result.slices, 'call')} of "
        f"{counted(result.tapes, 'conversation')}, {counted(result.quarantined, 'quarantined record')} and "
        f"{counted(result.feedback, 'piece')} of feedback."
    ]
    for state in result.states:
        name = f"Version {state.version}" if state.version else f"The unregistered state {state.content_hash[:12]}"
        name += "" if state.of == "cascade" else f" of the {state.of}"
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
