import time
from collections import Counter
from types import SimpleNamespace

import pytest

from mera.tiers.decoder.train.settings import GrpoSettings

pytestmark = pytest.mark.slow

ANSWERS = [
    ([9, 20, 21], [[30, 31, 2], [30, 31, 2], [30, 32, 33, 34, 2], [35, 2]], [1, 1, 0, 0]),
    ([9, 20, 22, 23], [[36, 2], [37, 38, 39, 40, 41, 42], [37, 38, 2], [2]], [0.5, 0, 1, 0]),
]


@pytest.fixture(scope="module")
def start(tiny, tmp_path_factory):
    """A base, and an adapter for it that is not blank."""
    from mera.tiers.decoder.train.lora import Learner

    root = tmp_path_factory.mktemp("starts")

    def make(kind="llama"):
        if not (root / kind).exists():
            shake(learner := Learner(tiny(kind), 4, seed=0)).save(root / kind)
            assert bool(learner.trees) == (kind != "windowed")
        return tiny(kind), root / kind

    return make


@pytest.fixture
def ticks(monkeypatch):
    """Each look at the clock takes a second, so that a run is the same on any machine."""
    from mera.tiers.decoder.train import grpo, rollouts

    clock = SimpleNamespace(monotonic=iter(range(10**6)).__next__)
    monkeypatch.setattr(grpo, "time", clock)
    monkeypatch.setattr(rollouts, "time", clock)


def shake(learner):
    for weight in learner.weights.values():
        weight.detach().add_(weight.new_empty(weight.shape).normal_(std=0.03))
    return learner


def groups():
    from mera.tiers.decoder.train.rollouts import Group

    return [Group(*group) for group in ANSWERS]


def weights_in(folder):
    from safetensors.torch import load_file

    return {name: weight.tolist() for name, weight in load_file(folder / "adapter_model.safetensors").items()}


def trl_loss(learner, samples, old, reference, settings, folder, base):
    import torch
    from datasets import Dataset
    from torch.nn.utils.rnn import pad_sequence
    from transformers import AutoTokenizer
    from trl import GRPOConfig, GRPOTrainer

    config = GRPOConfig(
        output_dir=folder,
        loss_type="dapo" if settings.token_level_loss else "grpo",
        epsilon=settings.clip_low,
        epsilon_high=settings.clip_high,
        beta=settings.kl,
        temperature=settings.temperature,
        bf16=False,
        gradient_checkpointing=False,
        use_cpu=True,
        report_to=[],
    )
    trainer = GRPOTrainer(
        learner.model,
        reward_funcs=lambda **_: [],
        args=config,
        train_dataset=Dataset.from_dict({"prompt": ["unused"]}),
        processing_class=AutoTokenizer.from_pretrained(base),
    )
    prompts = pad_sequence([torch.tensor(s.prompt) for s in samples], batch_first=True, padding_side="left")
    answers = pad_sequence([torch.tensor(s.answer) for s in samples], batch_first=True)
    mask = answers != 0
    advantages = {}
    for prompt, group, rewards in ANSWERS:
        rewards = torch.tensor(rewards, dtype=torch.float32)
        scaled = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
        advantages |= {(*prompt, *answer): value for answer, value in zip(group, scaled, strict=True)}
    batch = {
        "prompt_ids": prompts,
        "prompt_mask": (prompts != 0).long(),
        "completion_ids": answers,
        "completion_mask": mask.long(),
        "advantages": torch.stack([advantages[*s.prompt, *s.answer] for s in samples]),
        "old_per_token_logps": torch.zeros(mask.shape).masked_scatter(mask, old),
        "ref_per_token_logps": torch.zeros(mask.shape).masked_scatter(mask, reference),
        "num_items_in_batch": mask.sum(),
    }
    return trainer.compute_loss(learner.model.eval(), batch), trainer._metrics["eval"]


@pytest.mark.parametrize(
    ("kind", "token_level", "kl"),
    [("llama", True, 0), ("llama", True, 0.3), ("llama", False, 0), ("llama", False, 0.3), ("windowed", True, 0.3)],
)
def test_loss_and_gradients_equal_trls(start, tmp_path, kind, token_level, kl):
    import torch

    from mera.tiers.decoder.train.grpo import accumulate_gradients, log_probabilities, rows_for
    from mera.tiers.decoder.train.lora import Learner

    settings = GrpoSettings(token_level_loss=token_level, kl=kl, temperature=0.8)
    learner = Learner(*start(kind), seed=0)
    rows = rows_for(learner, groups(), settings)
    assert len(rows) == (1 if learner.trees else 8)
    first = {name: weight.detach().clone() for name, weight in learner.weights.items()}
    with torch.no_grad():
        reference = torch.cat([log_probabilities(learner, row.samples, 0.8) for row in rows])
        shake(learner)
        # Beyond each clip, inside both, and where only the wider upper clip lets a gradient through.
        ratios = iter([0.6, 1.5, 1.24, 0.76, 1.0] * 6)
        for row in rows:
            now = log_probabilities(learner, row.samples, 0.8)
            row.old = now - torch.tensor([next(ratios) for _ in now]).log()

    loss = accumulate_gradients(learner, rows, settings, first if kl else None)
    gradients = [weight.grad.clone() for weight in learner.weights.values()]
    samples, old = [s for row in rows for s in row.samples], torch.cat([row.old for row in rows])
    expected, metrics = trl_loss(learner, samples, old, reference, settings, tmp_path, start(kind)[0])

    assert metrics["clip_ratio/low_mean"][0] > 0
    assert metrics["clip_ratio/high_mean"][0] > 0
    assert loss == pytest.approx(expected.item(), abs=1e-5)
    wanted = torch.autograd.grad(expected, list(learner.weights.values()))
    assert all(gradient.any() for gradient in wanted)
    torch.testing.assert_close(gradients, list(wanted), atol=1e-5, rtol=1e-3)


def test_later_passes_are_clipped_against_the_adapter_that_sampled(start):
    from mera.tiers.decoder.train.grpo import accumulate_gradients, rows_for
    from mera.tiers.decoder.train.lora import Learner

    learner, settings = Learner(*start(), seed=0), GrpoSettings(token_level_loss=False)
    rows = rows_for(learner, groups(), settings)
    assert accumulate_gradients(learner, rows, settings, None) == pytest.approx(0, abs=1e-6)
    learner.step(1e-3)
    unclipped = settings.model_copy(update={"clip_low": 0.99, "clip_high": 99})
    assert (
        accumulate_gradients(learner, rows, unclipped, None) < accumulate_gradients(learner, rows, settings, None) < 0
    )


@pytest.mark.parametrize(
    ("temperature", "top_p", "expected"),
    [
        (1, 1, [0.15, 0.5, 0, 0.05, 0.3]),
        (1, 0.7, [0, 0.625, 0, 0, 0.375]),
        (1, 0.01, [0, 1, 0, 0, 0]),
        (0.5, 1, [0.062, 0.685, 0, 0.007, 0.247]),
        (0.5, 0.9, [0, 0.735, 0, 0, 0.265]),
    ],
)
def test_sampling_follows_temperature_and_top_p(temperature, top_p, expected):
    import torch

    from mera.tiers.decoder.engine.decoding import Sampler

    logits = torch.tensor([0.15, 0.5, 0, 0.05, 0.3]).log().expand(2000, -1)
    seen = Counter(token for token, _ in Sampler(temperature, top_p, torch.Generator().manual_seed(0))(logits))
    assert [seen[token] / 2000 for token in range(5)] == pytest.approx(expected, abs=0.03)
    assert set(seen) == {token for token, chance in enumerate(expected) if chance}


def test_helpers_sample_whole_groups_with_the_current_weights_and_a_lost_one_ends_the_step(start):
    from mera.models.protocol import Decoded
    from mera.tiers.decoder.train.lora import Learner
    from mera.tiers.decoder.train.rollouts import Rollouts

    learner, prompts, asked = Learner(*start(), seed=0), [[9, n] for n in range(20, 25)], []

    def helper(weights, share, seconds):
        asked.append((weights is learner.weights, share))
        return lambda: [Decoded([*prompt, 2]) for prompt in share] if len(asked) == 1 else None

    rollouts = Rollouts(learner, prompts, lambda pairs: [1] * len(pairs), GrpoSettings(samples=2), 3, [helper])
    assert [group.answers for group in rollouts.groups(range(5))[3:]] == [[[9, 23, 2]] * 2, [[9, 24, 2]] * 2]
    assert asked == [(True, [[9, 23]] * 2 + [[9, 24]] * 2)]
    assert rollouts.groups(range(5)) == []


@pytest.mark.parametrize("kind", ["llama", "windowed"])
def test_samples_come_from_the_adapter_as_it_is_now(start, kind):
    import torch

    from mera.tiers.decoder.engine.batching import batch_for
    from mera.tiers.decoder.engine.decoding import Sampler
    from mera.tiers.decoder.train.grpo import Sample, log_probabilities
    from mera.tiers.decoder.train.lora import Learner
    from mera.tiers.decoder.train.rollouts import decode_all

    learner, prompts = Learner(*start(kind), seed=0), [[9, 20, 21]] * 4 + [[9, 20, 22, 23]] * 4
    batch = batch_for(learner.model, learner.trees, choose=Sampler(0.5, 0.9, torch.Generator().manual_seed(0)))
    for _ in range(2):
        answers = decode_all(batch, prompts, terminator=2, max_tokens=4)
        assert len({tuple(answer.tokens) for answer in answers}) > 2
        for prompt, answer in zip(prompts, answers, strict=True):
            trained = log_probabilities(learner, [Sample("", prompt, answer.tokens, advantage=0, weight=0)], 0.5)
            assert answer.log_probability == pytest.approx(trained.sum().item(), abs=1e-3)
        shake(learner)


def test_a_distinct_finished_answer_is_rewarded_once_and_an_unfinished_one_earns_nothing(start, monkeypatch):
    from mera.models.protocol import Decoded
    from mera.tiers.decoder.train import rollouts
    from mera.tiers.decoder.train.lora import Learner

    learner, asked = Learner(*start(), seed=0), []
    yes, no = learner.tokenizer.answer("yes"), learner.tokenizer.answer("no")
    monkeypatch.setattr(rollouts, "decode_all", lambda *_: [Decoded(answer) for answer in [yes, no, yes, yes[:-1]] * 2])

    def reward(pairs):
        asked.append(list(pairs))
        return [index + (text == "yes") for index, text in pairs]

    sampled = rollouts.Rollouts(learner, [[5], [6], [7]], reward, GrpoSettings(samples=4), 8).groups([2, 0])
    assert asked == [[(2, "yes"), (2, "no"), (0, "yes"), (0, "no")]]
    assert [(group.prompt, group.rewards) for group in sampled] == [([7], [3, 2, 3, 0]), ([5], [1, 0, 1, 0])]


@pytest.mark.usefixtures("ticks")
@pytest.mark.parametrize("drop", [True, False])
def test_groups_with_equal_rewards_teach_nothing(start, tmp_path, drop):
    from mera.tiers.decoder.train.grpo import reinforce

    settings = GrpoSettings(max_minutes=0.5, drop_equal_groups=drop)
    result = reinforce(*start(), [[9, 20], [9, 21]], lambda pairs: [0] * len(pairs), settings, 2, tmp_path)
    assert result.groups == 2 * result.steps > 0
    assert (result.groups_dropped, result.updates > 0) == (result.groups * drop, not drop)
    assert (result.done, result.first_reward, result.last_reward) == (1, 0, 0)
    assert result.curve[-1] == (result.steps, 0)
    assert weights_in(tmp_path) == weights_in(start()[1])


@pytest.mark.parametrize(("prompts", "minutes"), [([], 10), ([[9, 20]], 0), ([[9, 20]], 0.005)])
def test_an_adapter_is_written_with_no_prompts_or_no_time_for_a_step(start, tmp_path, prompts, minutes):
    from mera.tiers.decoder.train.grpo import reinforce

    began, settings = time.monotonic(), GrpoSettings(max_minutes=minutes, samples=64)
    result = reinforce(*start("windowed"), prompts, lambda pairs: [1] * len(pairs), settings, 1000, tmp_path)
    assert time.monotonic() - began < 10
    assert (result.steps, result.first_reward) == (0, None)
    assert result.probe.effect > 0
    assert weights_in(tmp_path) == weights_in(start("windowed")[1])


@pytest.mark.usefixtures("ticks")
def test_a_tiny_model_learns_which_answer_each_prompt_is_rewarded_for(tiny, tmp_path):
    from mera.models.tokens import ChatTokenizer
    from mera.models.weights import load_base
    from mera.tiers.decoder.engine.adapting import merge_adapter
    from mera.tiers.decoder.engine.decoding import decode_plain
    from mera.tiers.decoder.train.grpo import reinforce
    from mera.tiers.decoder.train.settings import TrainSettings
    from mera.tiers.decoder.train.sft import train_adapter
    from mera.tiers.decoder.train.tokenized import Example

    base, right = tiny("llama"), "adeh"
    tokenizer = ChatTokenizer(base)
    prompts = [[9, 20 + i] for i in range(4)]
    options = zip(prompts, ["ab", "cd", "ef", "gh"], strict=True)
    guesses = [Example("", prompt, tokenizer.answer(text)) for prompt, texts in options for text in texts]
    train_adapter(base, guesses, TrainSettings(epochs=40, learning_rate=2e-3), tmp_path / "sft")

    def reward(pairs):
        return [float(text == right[index]) for index, text in pairs]

    settings, seen = GrpoSettings(max_minutes=5, learning_rate=3e-4, updates_per_step=2, kl=0.001), []
    result = reinforce(base, tmp_path / "sft", prompts, reward, settings, 3, tmp_path / "grpo", seen.append)

    assert seen[0].last_reward < 0.75 < 0.9 < result.last_reward
    assert 0 < result.groups_dropped < result.groups
    assert result.seconds <= 5 * 60 + 2
    assert [(step.steps, step.probe) for step in seen] == [(i + 1, None) for i in range(result.steps)]
    network = merge_adapter(load_base(base), tmp_path / "grpo")
    answers = [decode_plain(network, prompt, tokenizer.terminator, 3).tokens for prompt in prompts]
    assert answers == [tokenizer.answer(text) for text in right]
