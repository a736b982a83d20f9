"""Commands that inspect registered versions, and hand an adapter to a completions server."""

import json
import math
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mode
from typing import TYPE_CHECKING, Any

import click

from mera.cli.chain import chain_text
from mera.cli.programs import programs_text
from mera.cli.reports import analysis_text, evidence_text, report_text, scores_text
from mera.cli.session import Session, command, of_option
from mera.core.artifacts import Artifact, option_for
from mera.core.errors import InputError, MeraError, brief
from mera.core.stored import atomic
from mera.core.values import Json

if TYPE_CHECKING:
    from mera.core.slices import Slice
    from mera.report.schema import Report
    from mera.verify.verifiers import Verifiers
    from mera.workload.folder import Workload

_ROUNDING = 1e-9
_MOST_SUGGESTED, _MOST_AWAITED = 15, 20_000
"""Points of margin, and conversations in shadow. A person may still choose more."""


@command("report champion --html")
@click.argument("version", required=False)
@click.option("--html", is_flag=True, help="Write its page as one file, report-VERSION.html.")
@click.option("--out", type=click.Path(path_type=Path, dir_okay=False), help="Write that page to this file instead.")
@of_option
def report(session: Session, version: str | None, html: bool, out: Path | None, artifact: Artifact) -> None:
    """Show the gate's evidence for a version, by number or alias. The default is the newest."""
    from mera.release.versions import open_registry

    if html and version and version.endswith((".html", ".htm")):
        raise InputError(f"--html takes no file. To name one, use --out {version}.")
    if artifact != "cascade":
        if html or out:
            raise InputError("A cycle's page covers its library and its solo too. Name the cascade's version for it.")
        _companion_report(session, artifact, version)
        return
    if html or out:
        with session.workload() as workload:
            from mera.dashboards.candidate import report_page
            from mera.release.controller import Releases

            found = Releases(workload).version(version)
            page = report_page(workload, open_registry(workload), found, quotes_calls=True)
        _write_page(session, found.number, page, out or Path(f"report-{found.number}.html"))
        return
    read = session.report(version)
    parts = [report_text(read.version, stored := read.figures), evidence_text(stored), analysis_text(stored)]
    if not session.json:
        with session.workload() as workload:
            parts.append("\n".join(next_steps(session, workload, read.version, stored, otherwise="inspect")))
    session.show(stored.model_dump(mode="json"), "\n\n".join(filter(None, parts)))


def _companion_report(session: Session, artifact: Artifact, version: str | None) -> None:
    from mera.release.controller import Releases

    with session.workload() as workload:
        found = Releases(workload, artifact=artifact).version(version)
        stored = workload.report(found.report_id)
    if artifact == "programs" and stored.programs:
        value, text = stored.programs.model_dump(mode="json"), programs_text(stored.programs)
    else:
        assert stored.chain
        value, text = stored.chain.model_dump(mode="json"), chain_text(stored.chain)
    is_waiting = found.verdict == "admitted" and not _was_released(workload, artifact, found.number)
    then = f"promote {found.number}{option_for(artifact)}" if is_waiting else "status"
    session.show({"version": found.number} | value, f"Version {found.number}\n{text}", then)


def _was_released(workload: "Workload", artifact: Artifact, version: int) -> bool:
    from mera.release.live import LiveRecord

    with suppress(MeraError, OSError):  # A damaged record must not hide a report.
        live = LiveRecord.of(workload.store, artifact).read()
        return version in (*live.aliases.values(), *live.former_champions, *(one.version for one in live.rolled_back))
    return False


def _write_page(session: Session, version: int, page: str, path: Path) -> None:
    try:
        with atomic(path) as temporary:
            temporary.write_text(page, encoding="utf-8")
    except OSError as error:
        raise MeraError(f"{path} can't be written: {brief(error)}. Name another file with --out.") from error
    text = f"Wrote {path}. It quotes the calls that the version got wrong: read it before sharing."
    session.show({"version": version, "path": str(path.resolve())}, text)


class _Fraction(click.FloatRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        if math.isnan(number := float(click.FLOAT.convert(value, param, ctx))) or number > 1:
            self.fail(f"{value} is not a fraction. Write 2% or 2 points as 0.02.", param, ctx)
        return float(super().convert(number, param, ctx))


@command("judge 1 --margin 0.05")
@click.argument("version", required=False)
@click.option(
    "--margin",
    type=_Fraction(0, min_open=True),
    metavar="X",
    help="Such as 0.05. Unset: its own, or gate.max_quality_drop.",
)
def judge(session: Session, version: str | None, margin: float | None) -> None:
    """Judge a version again, with today's labels or at a margin from its curve. The result is a new version."""
    from mera.cycle.judging_again import judge_again
    from mera.cycle.verdict import register_candidate
    from mera.dashboards.candidate import run_pages
    from mera.release.versions import open_registry

    with session.workload() as workload, workload.lock("cycle", wait=False):
        found = (registry := open_registry(workload)).version(version)
        judged = judge_again(workload, registry, found, margin)
        number = register_candidate(workload, judged, {}, partial(run_pages, workload))
    show_verdict(session, number, judged, next_steps(session, workload, number, judged))


def show_verdict(session: Session, version: int, report: "Report", closing: Sequence[str]) -> None:
    value: Json = {"version": version, "verdict": report.verdict, "reason": report.reason}
    value |= {"proven_margin": report.proven_margin, "report": report.model_dump(mode="json")}
    session.show(value, "\n".join(["", report_text(version, report), "", *closing]))


def next_steps(
    session: Session, workload: "Workload", version: int, report: "Report", otherwise: str = ""
) -> list[str]:
    from mera.gate.decide import points_text
    from mera.release.shadow_proof import may_be_proven

    steps = {"": f"promote {version}"} if report.verdict == "admitted" else {}
    if _was_released(workload, "cascade", version):
        steps = {"": "status"}
    if not (steps or workload.settings.episodes.environment) and (curve := report.gate.decision.curve):
        if may_be_proven(report) and (report.more_conversations or 0) <= _MOST_AWAITED:
            steps["to prove it in shadow, on live traffic"] = f"canary start {version}"
        if (least := float(points_text(curve[0].margin))) <= _MOST_SUGGESTED:
            steps[f"to accept {least:g} points"] = f"judge {version} --margin {least / 100:g}"
        if curve[-1].test.drop > 0:
            steps["to find where it was the teacher that erred"] = f"labels todo --version {version}"
    steps = steps or {"": otherwise or f"report {version}"}
    return [
        f"{'Or' if n else 'Next'}{why and f', {why}'}: {session.command(step)}"
        for n, (why, step) in enumerate(steps.items())
    ]


@command("replay champion last-week.jsonl --max-drop 0.02")
@click.argument("version")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@click.option("--min-served", type=_Fraction(0), metavar="X", help="Exit 1 if it answers a smaller share of the calls.")
@click.option("--max-drop", type=_Fraction(-1), metavar="Y", help="Exit 1 if quality is further below the teacher's.")
def replay(
    session: Session, version: str, paths: tuple[str, ...], min_served: float | None, max_drop: float | None
) -> None:
    """Score a version on recorded calls, without storing them."""
    from mera.gate.candidate import priced
    from mera.gate.replay import Grading
    from mera.ingest.pipeline import read_slices
    from mera.lake.dataset import count_in_train
    from mera.release.versions import fetch_state, open_registry
    from mera.report.schema import score
    from mera.workload.prices import speeds_of
    from mera.workload.teachers import replay_grade, teacher_for

    with session.workload() as workload:
        found = (registry := open_registry(workload)).version(version)
        files = (loader := workload.loader()).read(fetch_state(workload, registry, found))
        slices, rejected = read_slices(workload.sources(session.locate(paths)), workload.settings.ingest)
        first = f" The first: {rejected[0]}." if rejected else ""
        skipped = f"{len(rejected):,} bad records were skipped.{first}" if rejected else ""
        if not slices:
            raise InputError(f"There are no calls to replay in {', '.join(paths)}. {skipped}".strip())
        in_train = count_in_train(workload.lake.head(), slices)
        slices = _with_labels(workload, files.state.verifiers, slices)
        with (
            replay_grade(files.state.verifiers, lambda: teacher_for(workload)) as grade,
            loader.opened(files) as cascade,
        ):
            outcomes = Grading(grade).replay(cascade, slices, "Replaying")
        prices, speeds = workload.priced(mode(slice.model for slice in slices)), workload.report(found.report_id).speeds
        if any(speeds.values()):
            prices = prices.of(files.state.tiers_on, speeds)
        else:  # Release 0.1.0 timed nothing.
            prices = priced(files, loader, prices, slices, speeds_of(workload)).prices
        scores = score(outcomes, prices)
    text = f"Version {found.number} on {scores.slices:,} calls:\n{scores_text(scores)}\n{skipped}".strip()
    if question := prices.question((slice.model, slice.usage) for slice in slices):
        text += f"\n{question}"
    if unasked := [outcome.reason for outcome in outcomes if outcome.is_unasked]:
        text += f"\n{len(unasked):,} calls count as lost, since a hosted model {unasked[0].rstrip('.')}."
    if in_train:
        text += f"\n{in_train:,} of these calls are in the train split, so the figures flatter the student."
    drop, missed = scores.teacher_quality - scores.quality, []
    if min_served is not None and scores.served_share < min_served - _ROUNDING:
        missed.append(f"It answers {scores.served_share:.2%} of the calls, under --min-served {min_served:g}.")
    if max_drop is not None and drop > max_drop + _ROUNDING:
        missed.append(f"Its quality is {drop:.2%} below the teacher's, over --max-drop {max_drop:g}.")
    value = scores.model_dump(mode="json") | {"skipped": len(rejected), "in_train": in_train}
    session.show(value | {"drop": drop, "missed": missed}, "\n".join([text, *missed]), f"report {found.number}")
    if missed:
        raise click.exceptions.Exit(1)


def _with_labels(workload: "Workload", verifiers: "Verifiers", slices: "list[Slice]") -> "list[Slice]":
    """Those that the lake has for the same calls."""
    from mera.lake.labels import labels_in

    if not labels_in(head := workload.lake.head()):
        return slices
    splits = verifiers.with_usable_labels(workload.dataset(head)).splits
    stored = {one.id: one for some in splits.values() for one in some if one.label}
    # A label has stand-ins where the lake's copy of its call does, and these calls have none.
    same = {one.id for one in slices if one.id in stored and stored[one.id].request.messages == one.request.messages}
    return [replace(one, label=stored[one.id].label) if one.id in same else one for one in slices]


_VLLM_RANKS = (8, 16, 32, 64, 128, 256)


@command("adapter champion adapters/")
@click.argument("version")
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
def adapter(session: Session, version: str, folder: Path) -> None:
    """Write a version's adapter for vLLM and llama.cpp, named by its content hash."""
    from mera.release.versions import fetch_state, open_registry

    with session.workload() as workload:
        found = (registry := open_registry(workload)).version(version)
        written, text = write_adapter(fetch_state(workload, registry, found), folder.resolve())
    session.show({"version": found.number} | written, f"Version {found.number}'s adapter is {text}")


def write_adapter(state_folder: Path, folder: Path) -> tuple[Json, str]:
    """What was written, and how to serve it."""
    from mera.runtime.state import open_state
    from mera.tiers.decoder.adapter import CONFIG, adapter_name
    from mera.tiers.decoder.backends.export import write_gguf, write_peft
    from mera.tiers.decoder.tier import unpack

    spec = open_state(state_folder).decoder
    source, (base, _) = state_folder / spec.folder, unpack(spec)
    name, config = adapter_name(spec.files), base.tokenizer_folder()
    peft, gguf, refusal = folder / name, folder / f"{name}.gguf", None
    try:
        write_peft(source, peft)
        write_gguf(source, config, gguf)
    except InputError as error:
        refusal = str(error)
    except OSError as error:
        raise InputError(f"{folder} can't be written: {brief(error)}. Name another folder.") from error

    rank = json.loads((source / CONFIG).read_bytes())["r"]
    pinned = [] if base.local else ["--revision", base.revision]
    max_rank = str(next((size for size in _VLLM_RANKS if size >= rank), rank))
    vllm = ["vllm", "serve", base.name, *pinned, "--host", "127.0.0.1", "--enable-lora", "--max-lora-rank", max_rank]
    vllm += ["--max-loras", "2"]  # So that a champion and a canary share a batch.
    llama = ["llama-server", "--model", "BASE.gguf", "--lora", str(gguf), "--cache-ram", "0"]
    for_llama = (
        f"No GGUF file was written. {refusal} llama.cpp must get it as {gguf.name}."
        if refusal
        else f"llama.cpp, where BASE.gguf is {base.name} through its convert_hf_to_gguf.py:\n  {shlex.join(llama)}\n"
        '  In mera.toml, under [remote]: url = "http://127.0.0.1:8080" and reuse_prompts = true'
    )
    text = (
        f"{name}, in {folder}.\n\n{for_llama}\n\n"
        f"vLLM:\n  VLLM_ALLOW_RUNTIME_LORA_UPDATING=True {shlex.join(vllm)}\n"
        f'  In mera.toml, under [remote]: url = "http://127.0.0.1:8000" and adapters_dir = {json.dumps(str(folder))}'
    )
    return {"name": name, "peft": peft, "gguf": None if refusal else gguf, "gguf_refused": refusal}, text
