"""What the traffic costs and what could be saved, by the cycle's own rules but with no training and no download."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import TYPE_CHECKING

import orjson

from mera.core.chat import Reply
from mera.core.errors import InputError
from mera.core.slices import Slice, Usage
from mera.core.values import dumps
from mera.core.verdict import Verdict
from mera.cycle.bill import Bill
from mera.cycle.inputs import next_look
from mera.cycle.opportunity import (
    FREE_TEXT,
    NEVER_AGREES,
    OPEN_END,
    OPEN_START,
    TOO_LONG,
    Opportunity,
    Predictability,
    open_edge,
    opportunity_of,
    predictability_of,
    replayed,
)
from mera.cycle.predecessors import with_predecessors
from mera.gate.alpha_spending import Look
from mera.gate.pricing import Pricing
from mera.gate.sample_size import require_splits, shortfall
from mera.lake.dataset import Dataset
from mera.lake.manifest import Snapshot
from mera.lake.queries import connect
from mera.lake.splits import HELD_OUT
from mera.lake.traffic import count_by_reason
from mera.models.pinning import local_copy
from mera.models.protocol import Chat
from mera.providers.prices import cheaper_siblings
from mera.runtime.scope import MIN_JUDGED_TAPES
from mera.signatures.names import prompt_names
from mera.skills.mining import build_skillbook
from mera.tiers.decoder.train.examples import example_of
from mera.tiers.experiences.mining import mine
from mera.tiers.hosted.sources import logged_key
from mera.tiers.protocol import DECODER, EXPERIENCES, HOSTED
from mera.verify.agreement import shape_of
from mera.workload.folder import Workload
from mera.workload.hosted import hosted_pricing, logged_answers, require_hosted_prices
from mera.workload.prices import pricing_for, require_prices

if TYPE_CHECKING:
    from mera.models.tokens import ChatTokenizer

_SHAPES = {"tool": "tool call", "json": "JSON", "label": "label", "text": "free text"}
_FEW_GRADABLE = 0.01
_PROBED = 10
_TOTALS = """
SELECT s.signature, any_value(template), arg_max(tool_names, len(tool_names)), count(*), count(DISTINCT tape_id)
FROM _slices s JOIN _calls USING (id) JOIN signatures ON signatures.id = s.signature
WHERE s.served_by = 'teacher' GROUP BY s.signature
"""
_TOO_RARE = "the prompt has too few conversations to learn from and judge on"
_REPLACED = "an edit has replaced the prompt"
_HARD_TO_PREDICT = 0.15
QUICK_CYCLE, FULL_CYCLE = "cycle --quick", "cycle"
_WORTH_A_STEP = 0.5
"""Of a prompt's cost. An obstacle with this much behind it comes before a cycle."""


@dataclass
class SignatureFacts:
    signature: str
    template: str
    tools: list[str]
    calls: int
    tapes: int
    spend: float | None
    """In dollars, with each call at its model's prices. None where any of those is unknown."""
    name: str = ""
    dollars_a_month: float | None = None
    """At the pace of the log's last 30 days. None too where its calls span less than an hour."""
    shapes: dict[str, int] = field(default_factory=dict)
    tier: str | None = None
    """The one that could take most of its cost."""
    tiers: dict[str, float] = field(default_factory=dict)
    """`most_saved_share`, by the cheapest tier that could take each call."""
    most_saved_share: float = 0.0
    """Of its cost, if a student never erred and cost nothing."""
    most_saved_a_month: float | None = None
    obstacles: dict[str, float] = field(default_factory=dict)
    """The rest of its cost, by what keeps it with the teacher."""
    ignore_fields: list[str] = field(default_factory=list)
    predictability: Predictability | None = None
    next_step: str = ""
    command: str = ""
    """What to run after `mera`, where that step is a cycle."""
    gradable_share: float | None = None
    """Of the slices that a cycle would read. None where it would read none."""
    examples: int = 0
    gate_tapes: int = 0
    enough: bool = False
    lacks: str = ""
    no_example: dict[str, int] = field(default_factory=dict)


@dataclass
class Sibling:
    model: str
    input: float
    output: float
    """Both in dollars for a million tokens."""
    trial_dollars: float
    """About what a cycle would pay, at the teacher's counts of tokens."""


@dataclass
class Inspection:
    calls: int
    tapes: int
    spend: float | None
    signatures: list[SignatureFacts]
    """The costliest first."""
    quarantined: dict[str, int]
    notes: list[str]
    no_example: dict[str, int] = field(default_factory=dict)
    ready: bool = False
    """Whether a cycle could admit a state at the margin in the settings."""
    verdict: str = ""
    dollars_a_month: float | None = None
    input_share: float | None = None
    """Of the cost: reading prompts and histories, as against writing answers."""
    most_saved_share: float = 0.0
    obstacles: dict[str, float] = field(default_factory=dict)
    command: str = "ingest YOUR_TRACES"
    """What to run next, after `mera`."""
    siblings: list[Sibling] = field(default_factory=list)
    """The hosted models that are set up, or else the teacher's cheaper siblings."""
    first: str = ""
    """What to do before that, if anything."""


class _Estimate:
    """Stands in for a tokenizer that hasn't been downloaded."""

    context_tokens = 2**31

    def count(self, text: str) -> int:
        return Usage.estimate(len(text), 0).input_tokens

    def prompt(self, chat: Chat, /) -> list[int]:
        return [0] * sum(self.count(turn.text) + 5 for turn in chat)

    def answer(self, text: str, /) -> list[int]:
        return [0] * (self.count(text) + 1)


def inspect_workload(workload: Workload, snapshot: Snapshot | None = None) -> Inspection:
    snapshot = snapshot or workload.snapshot()
    found = _count(snapshot, pricing := pricing_for(workload, snapshot))
    if not found.calls:
        found.verdict = "The lake has no calls. Run `mera ingest PATH` first."
        return found
    data = workload.dataset(snapshot)
    _name(found, data)
    if find_spec("sklearn"):
        data = with_predecessors(data)
    else:
        found.notes.append(
            "Without scikit-learn, calls from before an edit are not counted as examples, and nothing tries how "
            "guessable an agent's calls are. `pip install 'mera-ops[all]'` adds it."
        )
    _judge(workload, data, look := next_look(workload, data), pricing, found)
    found.siblings = _siblings(workload, snapshot, data, found, pricing)
    _total(found)
    tiers = {facts.tier for facts in found.signatures if facts.tier}
    found.command = FULL_CYCLE if tiers == {DECODER} else QUICK_CYCLE
    try:
        require_splits(data, look, workload.settings.gate)
        require_prices(workload.settings, pricing, data, look)
        require_hosted_prices(workload.settings)
        short = shortfall(data, look, workload.settings.gate)
    except InputError as error:
        found.verdict = str(error)
        found.command = "ingest MORE_TRACES" if not all(data.splits.values()) else "inspect"
        for facts in found.signatures:
            facts.enough, facts.lacks = False, facts.lacks or "no cycle can run yet"
            if facts.command:
                facts.next_step, facts.command = "Mend what keeps a cycle from starting, and then run one.", ""
        return found
    for facts in found.signatures if short else ():
        facts.enough, facts.lacks = False, facts.lacks or "the gate needs more"
    found.ready = any(facts.enough for facts in found.signatures)
    if fields := list(dict.fromkeys(name for facts in found.signatures for name in facts.ignore_fields)):
        kept = dumps([*workload.settings.verify.ignore_fields, *fields])
        found.first = f"If nothing acts on these fields, add this under [verify] in mera.toml: ignore_fields = {kept}"
    if HOSTED in tiers and found.siblings and not (found.first or workload.settings.hosted.models):
        cap = max(1, math.ceil(2 * (sibling := found.siblings[0]).trial_dollars))
        lines = f"models = {dumps([sibling.model])} and max_dollars = {cap}"
        found.first = f"To try a hosted model, set teacher.base_url, and add {lines} under [hosted] in mera.toml."
    if not tiers:
        found.verdict, found.command = (
            "No tier could take any of these calls as they are sent and graded now.",
            "inspect",
        )
        found.first = found.first or found.signatures[0].next_step
    elif short:
        found.verdict = f"{short} A cycle says what margin it does prove, and live traffic can finish the proof."
    else:
        found.verdict = "There is enough for a cycle. A student that makes errors needs more than this least amount."
    return found


def _count(snapshot: Snapshot, pricing: Pricing) -> Inspection:
    shapes: dict[str, Counter[str]] = defaultdict(Counter)
    with connect(snapshot) as db:
        totals = db.sql(_TOTALS).fetchall()
        ((tapes,),) = db.sql("SELECT count(DISTINCT tape_id) FROM _slices WHERE served_by = 'teacher'").fetchall()
        db.execute("SELECT signature, output FROM _slices WHERE served_by = 'teacher'")
        while rows := db.fetchmany(10_000):
            for signature, output in rows:
                shapes[signature][_SHAPES[shape_of(Reply.from_message(orjson.loads(output)))]] += 1
    bill, facts = Bill.of(snapshot, pricing), []
    for id, text, tools, calls, its_tapes in totals:
        facts.append(one := SignatureFacts(id, text, tools, calls, its_tapes, bill.spend(id)))
        one.dollars_a_month, one.shapes = bill.a_month(id), dict(shapes[id].most_common())
    facts.sort(key=lambda one: (-(one.dollars_a_month or 0), -(one.spend or 0), -one.calls, one.signature))
    found = Inspection(
        sum(one.calls for one in facts), tapes, bill.total, facts, count_by_reason(snapshot), bill.notes(pricing)
    )
    found.input_share = bill.input / found.spend if found.spend else None
    return found


def _name(found: Inspection, data: Dataset) -> None:
    examples = defaultdict(list)
    for slice in data.splits["train"]:
        examples[slice.signature].append(slice.request)
    names = prompt_names(data.signatures.values(), examples)
    for facts in found.signatures:
        facts.name = names[facts.signature]


def _siblings(
    workload: Workload, snapshot: Snapshot, data: Dataset, found: Inspection, teacher: Pricing
) -> list[Sibling]:
    settings, pricing = workload.settings, hosted_pricing(workload.settings)
    listed = cheaper_siblings(settings.prices.model or teacher.recorded or "", settings.teacher.base_url)
    open_to = {facts.signature for facts in found.signatures if facts.tier or facts.ignore_fields}
    trial = [
        s
        for id in open_to
        for s in [s for s in data.splits["train"] if s.signature == id][: settings.hosted.trial_calls]
    ]
    slices = [*trial, *(s for split in HELD_OUT for s in data.splits[split] if s.signature in open_to)]
    logged, siblings = logged_answers(snapshot).answers, []
    for model in settings.hosted.models or listed:
        if {"input", "output"} <= (rates := pricing.rates(model)).keys():
            unlogged = (slice.usage for slice in slices if not logged or logged_key(model, slice.as_sent) not in logged)
            dollars = (
                sum(one.input_tokens * rates["input"] + one.output_tokens * rates["output"] for one in unlogged) / 1e6
            )
            siblings.append(Sibling(model, rates["input"], rates["output"], dollars))
    return siblings


def _judge(workload: Workload, data: Dataset, look: Look, pricing: Pricing, found: Inspection) -> None:
    settings, verifiers, tokenizer = workload.settings, workload.unpaid_verifiers(), _tokenizer(workload)
    if settings.verify.judge_examples:
        found.notes.append("The judge is left out, since measuring it costs money. A cycle can grade more than this.")
    if isinstance(tokenizer, _Estimate):
        found.notes.append("Lengths in tokens are estimated, since the student has not been downloaded.")
    if len(data.splits["train"]) >= settings.train.max_slices:
        found.notes.append(f"Examples are counted in the newest {settings.train.max_slices:,} (train.max_slices).")
    data = verifiers.with_usable_labels(data)
    verdicts = {split: verifiers.verify_recorded(slices) for split, slices in data.splits.items()}
    book = build_skillbook(verdicts["train"], data, settings.skills, tokenizer.count)
    limits = settings.student.limits(tokenizer.context_tokens)
    outcomes: dict[str, Counter[str]] = defaultdict(Counter)
    train: dict[str, list[tuple[Slice, Verdict]]] = defaultdict(list)
    taught, experienced = set(), set[str]()
    if EXPERIENCES in settings.cascade.tiers and settings.experiences.enabled:
        rules = (settings.experiences, settings.gate.max_quality_drop, None, workload.disabled.read())
        mined = mine(verdicts["train"], verdicts["calibrate"], data, *rules)
        experienced = replayed(data.splits["train"], data.signatures, mined.experiences)
    for slice, verdict in verdicts["train"]:
        example = example_of(slice, verdict, book, tokenizer, limits)
        ungraded = f"can't be graded: {verdict.reason}" if verdict.outcome == "unjudged" else ""
        outcomes[slice.signature][example if isinstance(example, str) else ungraded] += 1
        train[slice.signature].append((slice, verdict))
        if not isinstance(example, str):
            taught.add(slice.id)
    graded: dict[str, list[bool]] = defaultdict(list)
    for slice, verdict in (pair for pairs in verdicts.values() for pair in pairs):
        graded[slice.signature].append(verdict.outcome != "unjudged" and not slice.defect)
    gate_tapes = Counter(signature for signature, _ in {(slice.signature, slice.tape_id) for slice in look.slices})

    def dollars(slice: Slice) -> float:
        """Without prices, tokens stand in for them."""
        tokens = slice.usage.input_tokens + slice.usage.output_tokens
        return (pricing.teacher(slice.usage, slice.model) if found.spend else tokens) or 1e-12

    for facts in found.signatures:
        id = facts.signature
        facts.examples, facts.gate_tapes = outcomes[id].pop("", 0), gate_tapes[id]
        facts.no_example = dict(outcomes[id].most_common())
        facts.gradable_share = sum(graded[id]) / len(graded[id]) if graded[id] else None
        if edge := open_edge(data.signatures[id].template):
            facts.lacks, facts.obstacles = "its passages need an edge", {edge: 1.0}
        elif id in data.retired:
            facts.lacks, facts.obstacles = "an edit replaced it", {_REPLACED: 1.0}
        elif facts.gradable_share is not None and facts.gradable_share < _FEW_GRADABLE and not facts.examples:
            facts.lacks = "needs a grade"
        elif id not in book.skills:
            facts.lacks, facts.obstacles = f"under {settings.skills.min_examples} examples", {_TOO_RARE: 1.0}
        elif facts.gate_tapes < MIN_JUDGED_TAPES:
            facts.lacks = f"{facts.gate_tapes} of {MIN_JUDGED_TAPES} gate conversations"
            facts.obstacles = {_TOO_RARE: 1.0}
        if not facts.obstacles:
            tiers, agreement = settings.cascade.tiers, verifiers.agreement
            _weigh(facts, opportunity_of(train[id], dollars, agreement, tiers, lambda s: s.id in taught, experienced))
        if facts.tier and facts in found.signatures[:_PROBED]:
            facts.predictability = predictability_of([slice for slice, _ in train[id]], settings.gate.max_quality_drop)
        facts.lacks = facts.lacks or ("" if facts.tier else "no tier can take it")
        facts.enough, (facts.next_step, facts.command) = not facts.lacks, _next_step(facts)
    found.no_example = dict(sum(outcomes.values(), Counter[str]()).most_common())


def _weigh(facts: SignatureFacts, found: Opportunity) -> None:
    whole = sum(found.tiers.values()) + sum(found.obstacles.values()) or 1
    facts.tier = max(found.tiers, key=found.tiers.__getitem__, default=None)
    facts.most_saved_share, facts.ignore_fields = sum(found.tiers.values()) / whole, found.ignorable
    facts.tiers, facts.obstacles = (
        {name: dollars / whole for name, dollars in sorted(some.items(), key=lambda pair: -pair[1])}
        for some in (found.tiers, found.obstacles)
    )


def _next_step(facts: SignatureFacts) -> tuple[str, str]:
    """In words, and as a command where it is a cycle."""
    obstacle, share = next(iter(facts.obstacles.items()), ("", 0))
    if facts.ignore_fields:
        return f"Put {', '.join(facts.ignore_fields)} in verify.ignore_fields, if nothing acts on it.", ""
    if facts.predictability and facts.predictability.sure < _HARD_TO_PREDICT and facts.tier != HOSTED:
        text = (
            "Run a quick cycle, but expect little of a local student. "
            "A hosted one may do better (docs/how-to/use-a-hosted-model.md)."
        )
        return text, QUICK_CYCLE
    if facts.tier and share < _WORTH_A_STEP:
        others = {
            DECODER: ("Run a cycle.", FULL_CYCLE),
            HOSTED: ("Try a hosted model (docs/how-to/use-a-hosted-model.md).", ""),
        }
        return others.get(facts.tier, ("Run a quick cycle.", QUICK_CYCLE))
    steps = {
        FREE_TEXT: "Add a grade or a judge for its free text (docs/how-to/check-and-grade.md).",
        NEVER_AGREES: "Add a grade that can compare its prose (docs/how-to/check-and-grade.md).",
        TOO_LONG: "Raise student.max_prompt_tokens and student.max_answer_tokens, and run a full cycle.",
        OPEN_END: "Close the passages with a tag on its own line, or put fixed text after them.",
        OPEN_START: "Open the passages with a tag on its own line, or put fixed text before them.",
        _REPLACED: "Look at the edit that replaced it, which has its calls now.",
        _TOO_RARE: f"Log more of its conversations: it has {facts.lacks}.",
    }
    return steps.get(obstacle, f"Leave it with the teacher, since {obstacle}."), ""


def _total(found: Inspection) -> None:
    weights = [(facts.spend if found.spend else facts.calls) or 0 for facts in found.signatures]
    obstacles: dict[str, float] = defaultdict(float)
    for facts, weight in zip(found.signatures, weights, strict=True):
        found.most_saved_share += facts.most_saved_share * weight / sum(weights)
        for why, share in facts.obstacles.items():
            obstacles[why] += share * weight / sum(weights)
        if facts.dollars_a_month is not None:
            facts.most_saved_a_month = facts.dollars_a_month * facts.most_saved_share
    found.obstacles = dict(sorted(obstacles.items(), key=lambda pair: -pair[1]))
    if found.spend is not None and found.signatures[0].dollars_a_month is not None:
        found.dollars_a_month = sum(facts.dollars_a_month or 0 for facts in found.signatures)


def _tokenizer(workload: Workload) -> "ChatTokenizer | _Estimate":
    if (folder := local_copy(workload.settings.student, workload.root)) is None:
        return _Estimate()
    try:
        from mera.models.tokens import ChatTokenizer
    except ModuleNotFoundError:
        return _Estimate()
    return ChatTokenizer(folder)
