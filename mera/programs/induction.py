"""A cycle's induction of programs: an inducer edits the champion's library, from the train split alone."""

import time
from collections.abc import Sequence
from contextlib import suppress

from mera.core import progress
from mera.core.chat import Request
from mera.core.errors import BrokenStateError, InputError
from mera.cycle.inputs import Plan
from mera.episodes import Agent
from mera.episodes.library import Library
from mera.gate.episodes import repinned
from mera.lake.dataset import commonest_teacher
from mera.lake.queries import connect
from mera.programs.demonstrations import Demonstration
from mera.programs.editor import Inducer, LibraryEditor, TapeReplayer
from mera.programs.gate import InducedLibraries
from mera.programs.model_inducer import ModelInducer
from mera.programs.template_inducer import induce_from_templates
from mera.release.artifacts import open_library, version_folder
from mera.release.controller import Releases
from mera.release.live import LiveRecord
from mera.sandbox.programs import ProgramLimits, require_performer
from mera.skills.guards import ToolGuard, learn_guards
from mera.workload.teachers import tariff_for

_STAGE = "Inducing programs"
# What a student or a skill did must not teach, and the dataset may lack the rest of such a tape.
_TEACHERS_TAPES = """
SELECT tape_id, min(seed) FROM _slices WHERE split = 'train' GROUP BY tape_id HAVING bool_and(served_by = 'teacher')
"""


def induce_programs(plan: Plan) -> InducedLibraries | None:
    if plan.workload.settings.programs.inducer == "off":
        return None
    return plan.once("programs", InducedLibraries, lambda: induce_libraries(plan))


def induce_libraries(plan: Plan) -> InducedLibraries:
    settings, started = plan.workload.settings.programs, time.monotonic()
    if not plan.arena:
        raise InputError(
            f"programs.inducer is {settings.inducer!r}, and programs can be judged only on whole episodes. Set "
            "episodes.environment, or turn it off."
        )
    scenario = plan.arena.scenario
    agents = scenario.agent.library
    own = _bound(agents or Library(), plan)
    require_performer(own.limits)
    inducer = _inducer(plan)
    progress.report(_STAGE, 0)
    train = _demonstrations(plan, scenario.agent)
    start = _starting_library(plan, own, train, learns_guards=agents is None)
    editor = LibraryEditor(start, train, TapeReplayer(scenario), settings, plan.data.redacted)
    inducer(editor)
    # The agent's own is judged too, so that a new rule reaches it even where every new program is refused.
    distinct = {library.version: library for library in (own, start, editor.library) if library.programs}
    induced = sum(program.author != "supplied" for program in editor.library.programs)
    progress.report(_STAGE, 1, f"{induced:,} programs, from {len(train):,} conversations")
    return InducedLibraries(
        libraries=tuple(one for version, one in distinct.items() if agents is None or version != agents.version),
        inherited=(own.version, start.version),
        dollars=editor.dollars + (time.monotonic() - started) / 3600 * plan.pricing.training_per_hour,
        notes=tuple(editor.notes),
    )


def _inducer(plan: Plan) -> Inducer:
    if plan.workload.settings.programs.inducer == "templates":
        return induce_from_templates
    if (teacher := plan.teacher) is None:
        raise InputError(
            "programs.inducer is 'model', which needs a teacher that a cycle may ask. Set teacher.base_url and "
            "teacher.max_dollars, or use 'templates'."
        )
    settings = teacher.settings
    model = settings.ask_model or settings.model or commonest_teacher(plan.snapshot)
    return ModelInducer(
        lambda request: teacher.ask(Request({"model": model} | request.body)),
        (lambda usage: 0.0) if settings.local_model else tariff_for(plan.workload).of(model),
        settings.max_answer_tokens,
        lambda: teacher.spend.dollars + teacher.spend.cached_dollars,
        settings.retries,
    )


def _demonstrations(plan: Plan, agent: Agent) -> list[Demonstration]:
    with connect(plan.snapshot) as db:
        seeds = dict(db.sql(_TEACHERS_TAPES).fetchall())
    tools = Request({"tools": agent.tools}).tools.keys()
    failed = plan.data.failed_tapes | {slice.tape_id for slice, verdict in plan.train if verdict.outcome == "fail"}
    last = {s.tape_id: s for s in plan.data.splits["train"] if s.tape_id in seeds and tools <= s.request.tools.keys()}
    return [Demonstration(id, s.request, s.output, id not in failed, seeds[id]) for id, s in last.items()]


def _bound(library: Library, plan: Plan) -> Library:
    """Under the workload's rules and checks, which replace its own of the same names, and the limits that are set."""
    settings, rules = plan.workload.settings.programs, plan.verifiers.rules
    limits = {name: getattr(settings, name) for name in ProgramLimits.model_fields if name in settings.model_fields_set}
    replaced = {rule.name for rule in rules}
    checks = {check.name: check for check in (*repinned(library).checks, *plan.verifiers.checks)}
    return Library(
        programs=library.programs,
        limits=library.limits.model_copy(update=limits),
        rules=(*(rule for rule in library.rules if rule.name not in replaced), *rules),
        checks=tuple(checks.values()),
        guards=library.guards,
    )


def _starting_library(plan: Plan, own: Library, train: Sequence[Demonstration], learns_guards: bool) -> Library:
    """The agent's own programs and the champion's induced ones."""
    inherited = _champions_library(plan)
    start = own.edited(p for p in inherited.programs if p.author != "supplied" and p.name not in own.named)
    return start.model_copy(update={"guards": _guards(plan, train, inherited)}) if learns_guards else start


def _champions_library(plan: Plan) -> Library:
    Releases(plan.workload, artifact="programs").catch_up()  # So that an alias just moved in MLflow counts.
    if champion := LiveRecord.of(plan.workload.store, "programs").read().champion:
        with suppress(BrokenStateError):
            return open_library(version_folder(plan.workload, "programs", champion.content_hash))
    return Library()


def _guards(plan: Plan, train: Sequence[Demonstration], inherited: Library) -> dict[str, ToolGuard] | None:
    """Guards are learned from the actor's own calls, and so only while most tapes go step by step."""
    settings = plan.workload.settings.experiences
    if not settings.enabled:
        return None
    stepwise = {one.tape for one in train if one.success and one.called.isdisjoint(inherited.named)}
    if 2 * len(stepwise) <= sum(one.success for one in train):
        return inherited.guards
    return learn_guards((slice for slice in plan.data.splits["train"] if slice.tape_id in stepwise), settings.min_tapes)
