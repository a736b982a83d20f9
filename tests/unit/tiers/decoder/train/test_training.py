import random

import pytest

from mera.core.errors import InputError
from mera.demo.traffic import generate
from mera.models.pinning import Limits
from tests.helpers import judged_train, order_log, record, request, skillbook

pytestmark = pytest.mark.slow


@pytest.fixture
def select(traces, tiny):
    def run(log, kind="llama", prompt_tokens=500, answer_tokens=50):
        from mera.models.tokens import ChatTokenizer
        from mera.tiers.decoder.train.examples import select_examples

        traces.add(log)
        data, tokenizer = traces.dataset(), ChatTokenizer(tiny(kind))
        limits = Limits(prompt_tokens=prompt_tokens, answer_tokens=answer_tokens)
        return select_examples(judged_train(data), skillbook(data), tokenizer, limits), tokenizer, data

    return run


def adapted(folder):
    """With an adapter that is not blank, so that every one of its matrices has a gradient."""
    import torch

    from mera.tiers.decoder.train.lora import Learner

    learner = Learner(folder, 4, seed=0)
    for weight in learner.weights.values():
        torch.nn.init.normal_(weight, std=0.05)
    return learner


def test_running_out_of_memory_gives_the_same_gradients_from_smaller_rows(select, tiny):
    import torch

    from mera.core.errors import InputError
    from mera.tiers.decoder.train.packing import score_rows

    examples, learner = select(list(generate(60)))[0].examples[:24], adapted(tiny("llama"))

    def gradients(room):
        def accumulate():
            for row in score_rows(learner.model, examples, learner.trees, learner.row_nodes):
                row.losses.sum().backward()
                if len(row.examples) > room:
                    raise torch.OutOfMemoryError

        learner.optimizer.zero_grad()
        learner.within_memory(accumulate)
        return [weight.grad.clone() for weight in learner.weights.values()]

    torch.testing.assert_close(gradients(24), gradients(5), rtol=1e-3, atol=1e-2)
    with pytest.raises(InputError, match="One example is too much"):
        gradients(0)


@pytest.mark.parametrize(
    ("kind", "in_bf16"), [("llama", False), ("qwen2", False), ("qwen3", False), ("gpt2", False), ("qwen3", True)]
)
def test_a_tree_has_the_loss_and_gradients_of_plain_rows_on_far_fewer_tokens(select, tiny, monkeypatch, kind, in_bf16):
    import torch

    from mera.tiers.decoder.engine.tree import PrefixTree
    from mera.tiers.decoder.train.packing import score_rows

    if in_bf16:  # As on a GPU: the base in bf16, and the adapter in float32.
        monkeypatch.setattr("mera.models.weights.best_device", lambda: (torch.device("cpu"), torch.bfloat16))
    examples, learner = select(list(generate(60)), kind)[0].examples[:12], adapted(tiny(kind))
    assert type(learner.trees).__name__ == ("MaskedTrees" if kind == "gpt2" else "FusedTrees")
    results = []
    for packed in (learner.trees, None):
        loss = sum(row.losses.sum() for row in score_rows(learner.model, examples, packed))
        gradients = torch.autograd.grad(loss, list(learner.weights.values()))
        results.append((loss.detach(), torch.cat([gradient.flatten() for gradient in gradients])))
    tolerance = 0.15 if learner.model.dtype == torch.bfloat16 else 1e-4
    for fast, plain in zip(*results, strict=True):
        assert (fast - plain).norm() < tolerance * plain.norm()
    tree = PrefixTree()
    for example in examples:
        tree.add(example.inputs)
    assert len(tree) < 0.4 * sum(len(example.inputs) for example in examples)


def test_the_loss_covers_answers_and_their_terminator_but_no_tool_output_or_free_text(select):
    selection, tokenizer, data = select(list(generate(60)))
    answers = [tokenizer.decode(example.answer) for example in selection.examples]
    assert all(answer.endswith("<|im_end|>") and "[tool]" not in answer and "{" not in answer for answer in answers)
    assert any('[tool] {"status"' in tokenizer.decode(example.prompt) for example in selection.examples)
    assert answers.count("<|im_end|>") == sum(not s.output.tool_calls for s in data.splits["train"]) > 0


def test_what_is_left_out_is_counted_never_cut(select):
    log = order_log(100)
    for item in log[:20]:
        item["request"]["messages"][1]["content"] += " padding" * 300
    for item in log[20:40]:
        item["response"]["choices"][0]["finish_reason"] = "length"
    selection, _, data = select(log)
    train = data.splits["train"]
    assert selection.left_out == {
        "prompt over student.max_prompt_tokens": sum("padding" in str(s.request.messages) for s in train),
        "recorded answer failed: cut off at the token limit": sum(bool(s.defect) for s in train),
    }
    assert len(selection.examples) + sum(selection.left_out.values()) == len(train)


def test_traffic_that_is_all_free_text_is_refused_before_training(select):
    selection, *_ = select([record(request(f"q{n}"), "Here is a long and friendly answer.") for n in range(50)])
    with pytest.raises(InputError, match=r"can't be graded: free text.*add a grade"):
        selection.require_answers()


def test_steps_and_rows_keep_every_example_whole(select):
    from mera.tiers.decoder.train.packing import rows_of, shuffled_steps

    examples = select(list(generate(60)))[0].examples
    rows = [row for step in shuffled_steps(examples, 8, random.Random(0)) for row in rows_of(step, 150)]
    assert sorted(id(example) for row in rows for example in row) == sorted(map(id, examples))


@pytest.mark.parametrize("kind", ["llama", "gpt2", "windowed"])
def test_training_lowers_the_loss(select, tiny, tmp_path, kind):
    from mera.tiers.decoder.train.settings import TrainSettings
    from mera.tiers.decoder.train.sft import train_adapter

    examples, history = select(list(generate(60)), kind)[0].examples, []
    done = train_adapter(tiny(kind), examples, TrainSettings(learning_rate=2e-3, epochs=4), tmp_path, history.append)
    assert done.loss < 0.7 * history[0].loss
    assert (done.curve[0], len(done.curve)) == ((1, history[0].loss), done.steps)
    assert (done.examples, done.done, done.packed) == (4 * len(examples), 1, kind != "windowed")


def test_training_ends_within_its_minutes_with_the_schedule_run_down(select, tiny, tmp_path, monkeypatch):
    import itertools
    import types

    from mera.tiers.decoder.train import sft
    from mera.tiers.decoder.train.settings import TrainSettings

    monkeypatch.setattr(sft, "time", types.SimpleNamespace(monotonic=itertools.count().__next__))
    examples = select(list(generate(60)))[0].examples
    done = sft.train_adapter(tiny("llama"), examples, TrainSettings(max_minutes=1, epochs=100), tmp_path)
    assert 50 < done.seconds <= 60
    assert done.done > 0.95
    assert (tmp_path / "adapter_model.safetensors").exists()


def test_training_that_is_killed_and_resumed_equals_one_that_ran_through(select, tiny, tmp_path):
    from mera.tiers.decoder.adapter import WEIGHTS
    from mera.tiers.decoder.train.checkpoint import Checkpoint
    from mera.tiers.decoder.train.settings import TrainSettings
    from mera.tiers.decoder.train.sft import train_adapter

    def kill(now):
        if now.steps == 5:
            raise KeyboardInterrupt

    checkpoint, rest = Checkpoint(tmp_path / "checkpoint"), []
    checkpoint.path.write_text("damaged, and so passed over")
    job = tiny("llama"), select(list(generate(60)))[0].examples, TrainSettings(epochs=2, checkpoint_seconds=0)
    whole = train_adapter(*job, tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        train_adapter(*job, tmp_path / "resumed", kill, checkpoint)
    before = checkpoint.position()
    resumed = train_adapter(*job, tmp_path / "resumed", rest.append, checkpoint)
    assert (rest[0].steps, resumed.examples, resumed.loss) == (5, whole.examples, whole.loss)
    assert rest[0].seconds > before.seconds
    assert (tmp_path / "resumed" / WEIGHTS).read_bytes() == (tmp_path / "whole" / WEIGHTS).read_bytes()
