import asyncio

import pytest

from tests.unit.tiers.decoder.students import ANSWERS, CHATS, complete, student

pytestmark = pytest.mark.slow


def having(monkeypatch, *instructions):
    monkeypatch.setattr("torch.cpu.get_capabilities", lambda: dict.fromkeys(instructions, True))


def native(precision):
    import torch

    from mera.models.weights import is_native

    if not is_native(getattr(torch, precision)):
        pytest.skip(f"this CPU has no instructions for {precision}")


def off_by(got, wanted):
    return float((got.float() - wanted).norm() / wanted.norm())


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3"])
def test_bf16_products_give_the_gradients_of_plain_float32_rows(tiny, kind):
    import torch

    from mera.tiers.decoder.train.lora import Learner
    from mera.tiers.decoder.train.packing import score_rows
    from mera.tiers.decoder.train.tokenized import Example

    native("bfloat16")
    learner = Learner(tiny(kind), 4, seed=0, low_precision=True)
    for weight in learner.weights.values():
        torch.nn.init.normal_(weight, std=0.05)
    examples = [Example("t", [5, 6, 7, 20 + n], [30 + n, 31, 2]) for n in range(8)]

    def gradients(trees):
        learner.optimizer.zero_grad()
        for row in score_rows(learner.model, examples, trees):
            row.losses.sum().backward()
        return [weight.grad.clone() for weight in learner.weights.values()]

    assert learner.backend == "cpu/bfloat16"
    assert 1e-4 < max(map(off_by, gradients(learner.trees), gradients(None))) < 0.1


@pytest.mark.parametrize(("instructions", "low_precision"), [(["avx2"], True), (["avx512_bf16"], False)])
def test_training_stays_in_float32_without_the_instructions_or_the_setting(
    tiny, tmp_path, monkeypatch, instructions, low_precision
):
    from mera.tiers.decoder.train.settings import TrainSettings
    from mera.tiers.decoder.train.sft import train_adapter
    from mera.tiers.decoder.train.tokenized import Example

    having(monkeypatch, *instructions)
    settings = TrainSettings(low_precision=low_precision)
    assert "bfloat16" not in train_adapter(tiny("llama"), [Example("t", [5], [2])], settings, tmp_path).backend


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3"])
def test_int8_follows_plain_rows_past_a_huge_activation_whatever_shares_the_batch(tiny, kind):
    import torch

    from mera.models.weights import load_base
    from mera.tiers.decoder.engine.passes import in_int8
    from mera.tiers.decoder.engine.tree import PrefixTree

    network, row = load_base(tiny(kind)).requires_grad_(False), list(range(20, 40))
    for name, weight in network.named_parameters():
        if name.endswith(("bias", "norm.weight")):  # They start as zeros and ones, which would hide their loss.
            weight += 0.2 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(len(name)))
    network.model.embed_tokens.weight[50, 3] = 100
    trees = in_int8(network, row)

    def logits(*others):
        tree = PrefixTree()
        for other in others:
            tree.add(other)
        return trees(tree.as_pass(tree.add(row)))

    assert 1e-4 < off_by(logits(), network(input_ids=torch.tensor([row])).logits[0]) < 0.08
    assert off_by(logits([20, 21, 50, 50], [50, 9]), logits()) < 0.01


def test_a_graph_that_differs_from_its_network_is_not_served(tiny, monkeypatch, caplog):
    monkeypatch.setattr("mera.tiers.decoder.engine.int8._by_group", lambda rows, *_: rows.flip(0))
    assert student(tiny("llama")).changed(backend="cpu/int8").connect().backend == "cpu/float32"
    assert "differ too much in int8" in caplog.text


def test_a_state_runs_in_the_precision_that_was_judged(tiny):
    for backend in ("cpu/float32", "cpu/int8"):
        model = student(tiny("llama")).changed(backend=backend).connect()
        for _ in range(2):  # The second time, from its prefix cache.
            assert [answer.text for answer in complete(model, CHATS[:3])] == list(ANSWERS.values())[:3]
        assert model.backend == backend
        asyncio.run(model.close())


def test_a_cpu_without_the_instructions_chooses_float32_and_runs_a_state_from_int8_as_judged(tiny, monkeypatch):
    from mera.models.weights import backend_name, serving_backend

    judged = student(tiny("llama")).changed(backend="cpu/int8")
    here = judged.answers()
    having(monkeypatch, "avx2")
    assert serving_backend(True) == backend_name()
    assert judged.connect().backend == "cpu/int8"
    assert [(one.text, pytest.approx(one.confidence, abs=1e-3)) for one in judged.answers()] == [
        (one.text, one.confidence) for one in here
    ]


def test_training_gives_up_the_threads_that_wait_for_a_core_and_takes_them_back(monkeypatch):
    from types import SimpleNamespace

    from mera.models import threads

    now = SimpleNamespace(seconds=0, waited=0, threads=4)
    pool = SimpleNamespace(get_num_threads=lambda: now.threads, set_num_threads=lambda n: setattr(now, "threads", n))
    monkeypatch.setattr(threads, "torch", pool)
    monkeypatch.setattr(threads, "time", SimpleNamespace(monotonic=lambda: now.seconds))
    monkeypatch.setattr(threads, "_seconds_waited", lambda: now.waited)
    used = []
    for seconds, waited in threads.giving_way([(2, 0.1), (2, 3), (2, 0), (20, 0), (2, 9), (2, 0)]):
        used.append(now.threads)
        now.seconds, now.waited = now.seconds + seconds, now.waited + waited
    assert (used, now.threads) == ([4, 4, 2, 2, 4, 1], 4)
