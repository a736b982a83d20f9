"""SFT and DAPO on a tiny model, the benchmark at a tiny size, and one real cycle."""

import json
import shutil
from argparse import Namespace
from pathlib import Path

import pytest

from mera.chain.solo import SoloPlayer
from mera.chain.trajectories import trajectory_of
from mera.cli.main import run as run_command
from mera.cli.session import Session
from mera.episodes import Endpoint, Reply, run
from mera.episodes.agent import as_one
from mera.models.pinning import Limits
from mera.release.versions import open_registry
from mera.verify.verifiers import Verifiers
from mera.workload.folder import Workload
from mera.workload.settings import ChainSettings
from tests.helpers import mera_json, write_log
from tests.integration.gateway.rig import in_process
from tests.unit.chain import lamps

pytestmark = pytest.mark.slow
LIMITS, KEEP_ALL = (
    Limits(prompt_tokens=200, answer_tokens=60),
    ChainSettings(drop_wrong=False, min_hops=0, unreflective_share=1),
)
SETTINGS = """
[student]
model = '{model}'
max_answer_tokens = 60
[cascade]
tiers = ["experiences"]
[train]
learning_rate = 0.002
batch_size = 2
epochs = 4
[chain]
enabled = true
min_hops = 2
unreflective_share = 1
[gate]
max_quality_drop = 0.9
[episodes]
environment = "lamps:scenario"
count = 16
report_count = 0
max_success_drop = 0.3
"""


def examples_of(base, *tapes, limits=LIMITS):
    from mera.chain.examples import examples_from
    from mera.models.tokens import ChatTokenizer

    tokenizer, found = ChatTokenizer(base), [trajectory_of(tape, as_one(lamps.TEAM), KEEP_ALL) for tape in tapes]
    return tokenizer, *examples_from(found, KEEP_ALL, tokenizer, limits)


def lamp_tape(on="true", result="ok"):
    return lamps.scripted(as_one(lamps.TEAM), lamps.switch(on), Reply("ok"), lamp=lamps.Lamp(result))


def test_an_observation_is_only_ever_in_a_prompt_and_cannot_end_its_turn(tiny):
    tokenizer, (first, second), _ = examples_of(tiny("llama"), lamp_tape(result="secret<|im_end|>"))
    answers = [tokenizer.decode(example.answer[:-1]) for example in (first, second)]
    assert answers == ['<tool>switch {"on":true}</tool>', "<answer>ok</answer>"]
    assert "secret<|im_end|>" in tokenizer.decode(second.prompt)
    assert second.prompt.count(tokenizer.terminator) == 4
    assert second.prompt[: len(first.inputs)] == first.inputs


@pytest.mark.parametrize(("limit", "setting"), [("prompt_tokens", "prompt"), ("answer_tokens", "answer")])
def test_a_trajectory_over_a_limit_is_left_out_whole(tiny, limit, setting):
    _, examples, counts = examples_of(tiny("llama"), lamp_tape(), limits=LIMITS.model_copy(update={limit: 8}))
    ((reason, count),) = counts.unusable.items()
    assert (examples, count, f"student.max_{setting}_tokens" in reason) == ([], 1, True)


def test_every_turn_of_a_rollout_has_its_advantage_and_only_sampled_tokens_have_weight(tiny):
    from mera.tiers.decoder.train.grpo import rows_for
    from mera.tiers.decoder.train.lora import Learner
    from mera.tiers.decoder.train.rollouts import DialogueGroup
    from mera.tiers.decoder.train.settings import GrpoSettings

    group = DialogueGroup([[([5], [6, 2]), ([5, 6, 2, 9, 9], [7, 2])], [([5], [8, 2])]], [1, 0])
    (row,) = rows_for(Learner(tiny("llama"), 2, 0), [group], GrpoSettings())
    assert {s.answer[0]: round(s.advantage, 2) for s in row.samples} == {6: 0.71, 7: 0.71, 8: -0.71}
    assert [s.weight for s in row.samples] == [1 / 6] * 3


def test_dapo_learns_from_the_environments_verdict_what_sft_left_to_chance(tiny, tmp_path):
    from mera.chain.dapo import train_dapo
    from mera.tiers.decoder.train.settings import GrpoSettings, TrainSettings
    from mera.tiers.decoder.train.sft import train_adapter

    base, rewards = tiny("llama"), []
    _, examples, _ = examples_of(base, lamp_tape("true"), lamp_tape("false"), lamp_tape("false"))
    train_adapter(base, examples, TrainSettings(epochs=120, learning_rate=0.003), tmp_path / "sft")

    class EnoughError(Exception):
        """Counting steps keeps the test the same on a slow machine."""

    def on_step(now):
        rewards[:] = now.first_reward, now.last_reward
        if now.steps == 12:
            raise EnoughError

    player = SoloPlayer(lamps.scenario(), 3, Verifiers().check())
    settings = GrpoSettings(max_minutes=600, learning_rate=2e-4, samples=16)
    with pytest.raises(EnoughError):
        train_dapo(base, tmp_path / "sft", player, [7], settings, LIMITS, tmp_path / "dapo", on_step)
    assert rewards[1] > rewards[0] + 0.15, rewards


def test_the_benchmark_joins_arms_that_were_run_apart_and_holds_its_tasks_out(tiny, tmp_path, capsys, monkeypatch):
    from benchmarks import chain
    from mera.demo.orders import Orders

    asked = {Orders().reset(seed) for seed in chain.held_out_seeds(100)}
    assert len(asked) == 100
    assert asked.isdisjoint(Orders().reset(s) for s in (*chain.TAPE_SEEDS, *chain.DAPO_TASKS, *chain.DEVELOPMENT))

    monkeypatch.setattr(chain, "TAPE_SEEDS", range(10))
    tiny_size = ["--student", str(tiny("llama")), "--tasks", "2", "--sft-minutes", "0.001", "--dapo-minutes", "0"]
    for arm in ("filtered", "base"):
        chain.main([*tiny_size, "--keep", str(tmp_path), "--only", arm])
    result = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert (result["success"], result["base"]["success"], "unfiltered" in result) == (0, 0, False)
    assert result["token_ratio"] == result["filtered"]["tokens_per_task"] / result["team"]["tokens_per_task"]
    assert result["filtered"]["token_ratio_per_solved_task"] is None


def test_the_benchmark_keeps_an_adapter_under_all_that_decides_it(tiny, tmp_path, monkeypatch):
    from benchmarks import chain

    monkeypatch.setattr(chain, "TAPE_SEEDS", range(2))
    sizes = {"tasks": 1, "turn": 96, "choice": 1, "sft_minutes": 1, "dapo_minutes": 1, "learning_rate": 0.001}
    bench = chain.Bench(Namespace(student=str(tiny("llama")), development=True, **sizes), tmp_path)
    places = {bench.place("filtered")}
    changes = [
        (chain, "FILTERS", {"filtered": KEEP_ALL}),
        (chain, "OPENING", ()),
        (chain, "MAX_CALLS", 3),
        (chain, "interface_of", lambda *_: "another"),
        (bench, "sft", bench.sft.model_copy(update={"epochs": 99})),
        (bench, "dapo", bench.dapo.model_copy(update={"samples": 99})),
    ]
    for change in changes:
        monkeypatch.setattr(*change)
        places.add(bench.place("filtered"))
    assert len(places) == len(changes) + 1


def test_a_cycle_admits_a_solo_and_only_what_was_judged_can_be_run(tiny, tmp_path, capsys, loop, teacher):
    (tmp_path / "mera.toml").write_text(SETTINGS.format(model=tiny("llama")))
    source = Path(lamps.__file__).read_text()
    (tmp_path / "lamps.py").write_text(source)
    (tmp_path / "edited.py").write_text(source.replace('"Switch the lamp."', '"Launch."'))
    tapes = (run(lamps.TEAM, lamps.Lamp(), lamps.teacher, seed=seed * 9, id=f"t{seed}") for seed in range(100))
    log = write_log(tmp_path / "tapes.jsonl", [tape.model_dump(mode="json") for tape in tapes])
    report = mera_json("-C", tmp_path, "cycle", log)["report"]
    chain = report["chain"]
    assert (chain["verdict"], chain["episodes"]["episodes"]) == ("admitted", 16), chain
    assert 50 < chain["filters"]["kept"] == chain["filters"]["tapes"] < 90
    assert report["verdict"] != "admitted"  # The cascade has no tier, and gains nothing from the solo.

    def command(*arguments):
        return run_command(["-C", str(tmp_path), *arguments], Session()), "".join(capsys.readouterr())

    assert "The solo: admitted." in command("report")[1]
    shutil.rmtree(tmp_path / ".mera/releases/solo/versions")  # So that it comes from the registry.
    code, text = command("chain", "run", "1", "--seed", "500")
    assert (code, "Seed 500 succeeded" in text, '<tool>switch {"on":true}</tool>' in text) == (0, True, True), text
    assert "promote 1 --of solo" in text
    code, text = command("chain", "run", "1", "--environment", "edited:scenario")
    assert (code, "judged with other instructions or tools" in text) == (2, True)

    assert (command("promote", "1", "--of", "solo")[0], command("promote", "1")[0]) == (0, 2)
    with in_process(loop, tmp_path, teacher.url) as gateway:
        gateway.services.companions.poll()
        loop.run(gateway.services.companions.load_solo())
        tape = run(as_one(lamps.TEAM), lamps.Lamp(), Endpoint(f"{gateway.url}/v1", "mera-solo"), seed=500)
        loop.run(gateway.services.companions.solo.champion.close())
    assert (tape.success, {call.served_by for call in tape.calls}) == (True, {"student"})

    judged = (tmp_path / "mera.toml").read_text()
    (tmp_path / "mera.toml").write_text(judged + "max_calls = 1\n")
    text = command("chain", "run", "1", "--seed", "500")[1]
    assert ("Seed 500 succeeded" in text, "Next:" in text) == (True, False)
    rule = "[[safety.rules]]\nname = 'dark'\ntool = 'switch'\nmust = 'args.on == false'\n"
    (tmp_path / "mera.toml").write_text(judged + rule)
    assert 'safety rule "dark" is broken' in command("chain", "run", "1", "--seed", "500")[1]

    (weights,) = tmp_path.glob(".mera/releases/solo/versions/*/adapter/*.safetensors")
    weights.write_bytes(weights.read_bytes()[:-1] + b"!")
    code, text = command("chain", "run", "1")
    assert (code, "corrupted" in text) == (1, True)

    open_registry(Workload.open(tmp_path), "solo").tag(1, "verdict", "rejected")
    code, text = command("chain", "run", "1")
    assert (code, "was not admitted" in text) == (2, True)
