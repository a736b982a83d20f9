"""The demo's state on whole episodes, against illegal actions and near misses; and mining on a public log."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.episodes_illegal import illegal_figures
from benchmarks.episodes_near_misses import near_miss_figures
from benchmarks.running import run_mera
from mera.core.values import Json
from mera.cycle.arena import arena_for
from mera.gate.episodes import EpisodeScores
from mera.gate.pricing import Pricing
from mera.lake.splits import HELD_OUT
from mera.release.versions import open_version
from mera.skills.experiences import ExperienceSettings, Situation, replay
from mera.tiers.decoder.tier import DecoderBackend
from mera.tiers.experiences.mining import mine
from mera.tiers.protocol import DECODER
from mera.verify.agreement import agreement
from mera.verify.verifiers import Verifiers, grade_reply
from mera.workload.folder import Workload

EPISODES = 1000
PUBLIC_LOG = Path("traces/openai-finetune/foundry-zava-multiturn.jsonl")


def help_desk_figures(folder: Path) -> Json:
    """Seeds from 0 up are neither the traffic's nor the gate's."""
    workload = Workload.open(folder)
    _, state, report = open_version(workload, None)
    prices = Pricing(report.prices).of(state.tiers, report.speeds)
    arena = arena_for(workload.settings, None, prices, None)
    assert arena
    loader = workload.loader().using(DECODER, DecoderBackend(cache=workload.replays))
    with loader.opened(loader.read(workload.states / report.content_hash)) as cascade:
        own, teachers = (arena.play(who, range(EPISODES), "") for who in (cascade, None))
        near_misses = near_miss_figures(cascade)
    played = EpisodeScores.of(own, teachers, 0.05).model_dump()
    return {"verdict": report.verdict} | played | illegal_figures(state) | near_misses


def mining_figures(log: Path, folder: Path) -> Json:
    """On the gate and report splits. The calibrate split has vetted the experiences, so it is not held out."""
    run_mera("init", folder)
    run_mera("-C", folder, "ingest", log.resolve())
    workload = Workload.open(folder)
    data, verifiers = workload.dataset(workload.snapshot()), Verifiers()
    train, calibrate = (verifiers.verify_recorded(data.splits[split]) for split in ("train", "calibrate"))
    held_out = [slice for split in HELD_OUT[1:] for slice in data.splits[split]]

    def reached(settings: ExperienceSettings, margin: float) -> Json:
        mined, right = mine(train, calibrate, data, settings, margin).experiences, []
        for slice in held_out:
            situation = Situation.of(slice.request)
            if situation and (found := replay(mined.get(slice.signature, ()), situation)):
                right.append(grade_reply(agreement, slice.request, found[1], slice.output).outcome == "pass")
        return {
            "zava_experiences": [str(experience) for some in mined.values() for experience in some],
            "zava_share": len(right) / len(held_out),
            "zava_precision": sum(right) / len(right) if right else None,
        }

    return {
        "zava_train_tapes": len({slice.tape_id for slice, _ in train}),
        "zava_held_out_tapes": len({slice.tape_id for slice in held_out}),
        "zava_held_out_calls": len(held_out),
        **reached(ExperienceSettings(), workload.settings.gate.max_quality_drop),
        "at_the_loosest_settings": reached(ExperienceSettings(min_tapes=3, min_precision=0.51), 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--demo", type=Path, help="A folder that `mera demo` made. Unset: the demo is run first.")
    arguments = parser.parse_args()
    if not (log := arguments.data / PUBLIC_LOG).exists():
        sys.exit(f"{log} is missing. docs/concepts/experiences.md says where it is from; name its folder with --data.")
    with tempfile.TemporaryDirectory() as scratch:
        mined = mining_figures(log, Path(scratch) / "zava")
        if not arguments.demo:
            run_mera("demo", Path(scratch) / "demo")
        print(json.dumps(help_desk_figures(arguments.demo or Path(scratch) / "demo") | mined))


if __name__ == "__main__":
    main()
