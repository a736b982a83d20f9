"""Commands for a team's trajectories, and for the one model that is distilled from them."""

import shlex
import textwrap
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

import click

from mera.cli.session import Session, command
from mera.cli.text import WIDTH
from mera.core.errors import InputError

if TYPE_CHECKING:
    from mera.report.artifacts import ChainReport

_environment = click.option("--environment", metavar="NAME", help="The team's. The default is episodes.environment.")


@command("chain export trajectories.jsonl")
@click.argument("file", type=click.Path(path_type=Path, dir_okay=False))
@click.argument("tapes", metavar="[TAPE_FILE]...", nargs=-1)
@_environment
def export(session: Session, file: Path, tapes: tuple[str, ...], environment: str | None) -> None:
    """Write the train split's conversations, or these tape files, as tagged trajectories. None is filtered."""
    from mera.chain.trajectories import UNSAFE, breaks_a_rule, named_for_ingest, train_trajectories, trajectory_of
    from mera.cli.playing import scenario_for
    from mera.cli.tapes import _files, _load
    from mera.core.stored import atomic
    from mera.core.values import dumps

    with session.workload() as workload:
        team, settings = scenario_for(workload, environment)[1].agent, workload.settings.chain
        rules = workload.settings.safety.rules
        if tapes:
            loaded = map(_load, _files(session, tapes))
            found = [UNSAFE if breaks_a_rule(tape, rules) else trajectory_of(tape, team, settings) for tape in loaded]
        else:
            snapshot = workload.snapshot()
            stored = train_trajectories(snapshot, workload.dataset(snapshot), team, settings, rules=rules)
            found = [one if isinstance(one, str) else named_for_ingest(one) for one in stored]
    lines = [dumps(one.as_record(team)) + "\n" for one in found if not isinstance(one, str)]
    left_out = Counter(one for one in found if isinstance(one, str))
    reasons = "".join(f" Left out {count:,}: the conversation {why}." for why, count in left_out.items())
    if not lines:
        raise InputError(f"No conversation gives a trajectory.{reasons} `mera tape record` writes some of this team's.")
    with atomic(file) as temporary:
        temporary.write_text("".join(lines), encoding="utf-8")
    value = {"path": str(file), "trajectories": len(lines), "left_out": left_out}
    then = f"Next, to train another workload on them: mera -C OTHER_WORKLOAD ingest {shlex.quote(str(file))}"
    session.show(value, f"Wrote {len(lines):,} trajectories to {file}.{reasons}\n{then}")


@command("chain run champion --episodes 5")
@click.argument("version")
@click.option("--episodes", type=click.IntRange(1, 10**6), default=1, help="How many. The default is 1.")
@click.option("--seed", type=click.IntRange(0, 2**62), default=0, help="Of the first episode. The rest count up.")
@_environment
def run(session: Session, version: str, episodes: int, seed: int, environment: str | None) -> None:
    """Play episodes with a version of the solo, by its own number or alias, and no team or teacher."""
    from mera.chain.gate import require_interface
    from mera.chain.solo import play_solo, read_solo
    from mera.cli.playing import scenario_for
    from mera.ingest.trajectory_tags import write_steps
    from mera.release.controller import Releases
    from mera.release.live import LiveRecord

    with session.workload() as workload:
        _, scenario = scenario_for(workload, environment)
        named, folder = Releases(workload, artifact="solo").hand_over(version)
        report, files = workload.report(named.report_id).chain, read_solo(folder)
        assert report
        require_interface(report, scenario)
        from mera.models.weights import backend_name

        if (judged := files.state.decoder.backend) != backend_name():
            raise InputError(
                f"Version {named.number} of the solo was judged on {judged}, and this machine has {backend_name()}. "
                "Run it where it was judged, or run `mera cycle` here."
            )
        seeds = range(seed, seed + episodes)
        solos = play_solo(files, workload.loader(), scenario, report.max_calls, seeds, "Playing the solo's episodes")
        champion = LiveRecord.of(workload.store, "solo").read().champion
    rows = [
        {
            "seed": solo.seed,
            "task": solo.task,
            "steps": [{"tag": step.tag, "text": step.text} for step in solo.steps],
            "success": solo.success,
            "stopped": solo.stopped or None,
            "input_tokens": sum(usage.input_tokens for usage in solo.usage),
            "output_tokens": sum(usage.output_tokens for usage in solo.usage),
        }
        for solo in solos
    ]
    lines = []
    for solo in solos:
        outcome = "succeeded" if solo.success else f"failed ({solo.stopped})" if solo.stopped else "failed"
        lines += [f"Seed {solo.seed} {outcome}: {solo.task}", *(f"  {write_steps([step])}" for step in solo.steps)]
    lines.append(f"{sum(s.success for s in solos):,} of {episodes:,} episodes succeeded.")
    is_promoted = champion is not None and champion.content_hash == named.content_hash
    session.show(rows, "\n".join(lines), "" if is_promoted else f"promote {named.number} --of solo")


chain = click.Group("chain", [export, run], help="Export a team's trajectories, and run the model distilled from them.")


def chain_text(report: "ChainReport") -> str:
    counts, training = report.filters, report.training
    rows = {
        "Conversations": f"{counts.tapes:,}"
        + "".join(f"; unusable, {n:,}: {why}" for why, n in counts.unusable.items()),
        "Dropped": f"{counts.wrong:,} wrong, {counts.unjudged:,} not judged, {counts.redundant:,} redundant, "
        f"{counts.too_few_hops:,} with too few hops, {counts.unreflective:,} with no reflection",
        "Kept": f"{counts.kept:,}, and {counts.copies_added:,} copies of the {counts.corrections:,} that self-correct",
    }
    if training:
        rows["SFT"] = f"{training.turns_seen:,} turns, loss {training.loss:.3f}"
    if training and (dapo := training.dapo):
        kept = "kept" if training.chosen == "dapo" else "not kept"
        rows["DAPO"] = f"{dapo.groups:,} tasks, of which {dapo.groups_dropped:,} gave nothing to learn; {kept}"
    if report.stopped:
        shown = Counter(report.stopped).most_common(5)  # An environment's errors may all differ.
        rest = sum(report.stopped.values()) - sum(count for _, count in shown)
        rows["Cut short"] = ", ".join(f"{count:,} {why}" for why, count in [*shown, ("others", rest)] if count)
    headline = textwrap.fill(f"The solo: {report.verdict.replace('_', ' ')}. {report.reason}", WIDTH)
    return "\n".join([headline, *(f"  {name:<16} {value}" for name, value in rows.items())])
