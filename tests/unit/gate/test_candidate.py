"""Calibration, the gate and the report together, on a scripted student."""

import re
import zlib
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest

from mera.core.chat import Request
from mera.core.errors import InputError
from mera.core.verdict import Verdict
from mera.gate.alpha_spending import Level, Look
from mera.gate.bounds import Drop
from mera.gate.candidate import PricedState, judge, replay_state
from mera.gate.decide import GateSettings, slices_short
from mera.gate.replay import Grading
from mera.gate.sample_size import judged_skills, require_named_models, require_splits, shortfall
from mera.lake.splits import LakeSize
from mera.models.pinning import StudentSettings, pin_student
from mera.report.schema import score
from mera.runtime.exclusions import Exclusions
from mera.runtime.loader import Loader
from mera.tiers.decoder.adapter import WEIGHTS, hash_adapter
from mera.verify.judge import UNREACHED
from mera.verify.safety import SafetyRule
from tests.helpers import (
    TOOLS,
    ScriptedModel,
    Traces,
    files_of,
    loader_of,
    order_log,
    point,
    record,
    request,
    skillbook,
    state_of,
    with_decoder,
)
from tests.unit.gate.priced import PRICING, judged

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    traces = Traces(tmp_path_factory.mktemp("candidate"))
    chat = [record(request(f"Tell me story {n}", tools=TOOLS), "Once upon a time it rained.") for n in range(800)]
    traces.add(order_log(3200) + chat)
    return traces.dataset()


def student(text):
    """Wrong, in a way that passes the checks, on a tenth of the orders. It is less sure of those."""
    if not (order := re.search(r"A\d+", text)):
        return ""
    luck = zlib.crc32(text.encode()) % 1000 / 1000
    return f"{'refund' if luck > 0.9 else 'find order'}\norder id: {order[0]}", -luck


def run(data, script, champion=None, **excluded):
    return judged(
        data, state_of(data), loader_of(ScriptedModel(script), Exclusions(**excluded)), PRICING, champion=champion
    )


def replayed(state, slices, model, adapter=Path(), **options):
    return replay_state(
        files_of(state, adapter), loader_of(model, **options), Grading(state.verifiers.grade()), slices, ""
    )


def test_a_good_student_is_admitted_for_what_it_can_do_and_free_text_stays_with_the_teacher(data):
    result = run(data, student)
    scores = score(result.report_outcomes, PRICING)
    assert result.decision.verdict == "admitted"
    assert 0.85 < scores.student_share / (1 - scores.ungradable_share) < 0.95
    assert scores.false_accept_rate < 0.02
    assert scores.ungradable_share == sum(not s.output.tool_calls for s in data.splits["report"]) / scores.slices > 0
    assert scores.teacher_reasons["routed to the teacher"] == round(scores.ungradable_share * scores.slices)


def test_calls_for_a_model_that_the_student_may_not_stand_in_for_save_nothing(data):
    listed, barred = (run(data, student, models=[model]) for model in ("big", "another"))
    assert (listed.decision.verdict, barred.decision.verdict != "admitted") == ("admitted", True)
    assert {outcome.reason for outcome in barred.report_outcomes} == {"uses another model"}


def test_the_champion_is_replayed_under_the_rules_that_came_after_it(data):
    champion, slices = state_of(data, point=point()), data.splits["gate"]
    rule = SafetyRule(name="no look-ups", tool="find_order", must="false")
    before, after = (
        replayed(champion, slices, ScriptedModel(student), exclusions=Exclusions(rules=rules))
        for rules in ((), (rule,))
    )
    withheld = [new for old, new in zip(before, after, strict=True) if old.served and old.right]
    assert {(o.served, o.models_run, "no look-ups" in o.reason) for o in withheld} == {(False, 1, True)}


def test_the_champion_again_saves_nothing(data):
    first = run(data, student)
    again = run(data, student, champion=first.state)
    assert again.decision.verdict != "admitted"
    assert "the champion" in again.decision.reason


def test_a_champion_is_not_asked_what_it_has_answered_unless_its_weights_or_back_end_differ(data, tmp_path):
    state, slices, cache = state_of(data, point=point()), data.splits["gate"], tmp_path / "cache"

    def with_cache(state, slices):
        model = ScriptedModel(student, state.decoder.backend)
        return replayed(state, slices, model, tmp_path, cache=cache), model.chats

    first, _ = with_cache(state, slices[:30])
    again, asked = with_cache(state, slices[:40])
    assert (again[:30], len(asked)) == (first, 10)
    (tmp_path / WEIGHTS).write_text("other")
    for change in ({"backend": "other"}, {"files": hash_adapter(tmp_path)}):
        assert len(with_cache(with_decoder(state, **change), slices[:30])[1]) == 30
    for path in cache.iterdir():
        path.write_text("{")
    assert with_cache(state, slices[:30])[0] == first


def test_a_judge_that_is_down_is_no_verdict_on_the_student(data):
    candidate, grading = (
        PricedState(files_of(state_of(data)), PRICING),
        Grading(lambda *_: Verdict("unjudged", UNREACHED)),
    )
    loader, slices = loader_of(ScriptedModel(student)), data.splits["gate"]
    decision = judge(candidate, [point()], None, loader, Look(slices), slices[:5], GateSettings(), grading).decision
    assert (decision.verdict, "judge could not be asked" in decision.reason) == ("insufficient_evidence", True)


def test_a_student_that_is_confidently_wrong_is_rejected(data):
    assert run(data, lambda _: "refund").decision.verdict == "rejected"


def test_an_answer_that_nothing_can_grade_is_never_counted_right(data):
    result = run(data, lambda text: "> rain" if "story" in text else "")
    assert result.decision.verdict == "rejected"


@pytest.mark.parametrize(
    ("damage", "reason"),
    [("flipped bytes", "corrupted"), ("wrong names", "weights don't load"), ("noise", "No operating point saves")],
)
def test_a_damaged_adapter_is_refused(data, tiny, tmp_path, damage, reason):
    import torch
    from safetensors.torch import load_file, save_file

    from mera.tiers.decoder.train.settings import TrainSettings
    from mera.tiers.decoder.train.sft import train_adapter
    from mera.tiers.decoder.train.tokenized import Example

    train_adapter(tiny("llama"), [Example("t", [5], [6])], TrainSettings(), tmp_path)
    trained, path = hash_adapter(tmp_path), tmp_path / "adapter_model.safetensors"
    torch.manual_seed(0)
    prefix = "x." if damage == "wrong names" else ""
    save_file({prefix + name: torch.randn_like(tensor) for name, tensor in load_file(path).items()}, path)
    base = pin_student(StudentSettings(model=str(tiny("llama"))), tmp_path)
    state = state_of(data, base=base, files=trained if damage == "flipped bytes" else hash_adapter(tmp_path))
    result = judged(data, state, Loader(), PRICING, adapter=tmp_path)
    assert (result.decision.verdict, result.state.point) == ("rejected", None)
    assert reason in result.decision.reason


def short(data, number=1):
    return shortfall(data, Look(data.splits["gate"], Level.of(number)), GateSettings())


def require_evidence(data):
    require_splits(data, Look(data.splits["gate"]), GateSettings())


def test_the_default_margin_takes_a_log_of_430_conversations_at_the_least():
    def lacking(conversations):
        return slices_short(Drop.of((str(n), 0, 1) for n in range(conversations)), Level.of(1), GateSettings())

    assert lacking(171) > 0 >= lacking(172)
    assert round(LakeSize().tapes_to_ingest(172, 1)) == 430


def test_too_little_traffic_is_told_the_number_that_would_do(traces):
    traces.lake = replace(traces.lake, gate_share=None)
    traces.add(order_log(200))
    more = int(re.search(r"points at best.*about (\d+) more conversations", short(traces.dataset()))[1])
    traces.add(order_log(round(more * 0.7), start=200))
    assert short(traces.dataset())
    traces.add(order_log(round(more * 1.3), start=200))
    assert not short(traces.dataset())


@pytest.mark.parametrize("named", [True, False])
def test_conversations_that_fell_into_pieces_are_refused(traces, named):
    """The agent keeps only the last exchange, so without an id its third call is on another tape than its first."""

    def call(n, turn):
        texts = [text for t in range(turn + 1) for text in (f"Question {t} on A{n}", f"Answer {t} on A{n}")]
        return record(request(*texts[-4:-1]), texts[-1], **{"tape_id": f"t{n}"} if named else {})

    traces.add([call(n, turn) for n in range(400) for turn in range(4)])
    with nullcontext() if named else pytest.raises(InputError, match=r"carry on a conversation.*conversation_id"):
        require_evidence(traces.dataset())


def test_a_whole_conversation_whose_opening_repeats_training_is_no_piece(traces):
    """That call is left out of the gate split, so the tape's first slice there has another tape's exchange."""

    def tape(n):
        texts = [f"Hello {n % 20}", f"Welcome {n % 20}", f"Question {n}", f"Answer {n}"]
        return [record(request(*texts[:end]), texts[end], tape_id=f"t{n}") for end in (1, 3)]

    traces.add([call for n in range(400) for call in tape(n)])
    data = traces.dataset()
    assert data.seen_in_train > 50
    require_evidence(data)


def test_calls_that_name_no_model_need_the_users_word_on_it(data):
    nameless = [
        replace(slice, request=Request({"messages": slice.request.messages}), model=None)
        for slice in data.splits["gate"]
    ]
    require_named_models(Look(nameless), ["mine"])
    with pytest.raises(InputError, match=r"name no model.*\[teacher\]"):
        require_named_models(Look(nameless), [])
    named = data.splits["gate"]
    require_named_models(Look([*named, nameless[0]]), [])
    with pytest.raises(InputError, match="name no model"):
        require_named_models(Look([named[0], *nameless]), [])


def test_a_spent_budget_is_known_before_training(data):
    assert not short(data)
    assert "looked at 20 times" in short(data, 21)


def test_a_signature_that_the_gate_did_not_see_is_not_served(traces):
    traces.add([*order_log(200), *order_log(200, start=200, system="Quite another job.")])
    data = traces.dataset()
    seen = [slice for slice in data.splits["gate"] if slice.request.instructions == "Help the customer."]
    assert len(skillbook(data).skills) == 2
    assert list(judged_skills(skillbook(data), Look(seen)).skills) == [seen[0].signature]
