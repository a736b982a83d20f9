"""Builders for requests, logs and a scripted student."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest

from mera.cli import main
from mera.cli.session import Session
from mera.core.chat import Reply, Request, ToolCall
from mera.ingest.pipeline import ingest
from mera.ingest.settings import IngestSettings
from mera.ingest.sources import find_sources
from mera.lake.dataset import load_dataset
from mera.lake.manifest import Lake
from mera.lake.queries import query
from mera.lake.splits import LEAST_SHARE
from mera.models.pinning import BaseModelRef, Limits
from mera.models.protocol import Completion
from mera.privacy.redaction import PrivacySettings
from mera.routing.router import Threshold
from mera.runtime.attempts import OperatingPoint
from mera.runtime.cascade import Cascade
from mera.runtime.exclusions import Exclusions
from mera.runtime.loader import Loader
from mera.runtime.scope import fit_scopes
from mera.runtime.state import State, StateFiles
from mera.skills.book import SkillSettings
from mera.skills.experiences import ExperienceSettings
from mera.skills.mining import build_skillbook
from mera.storage.store import Store
from mera.tiers.decoder.tier import Decoder, DecoderBackend, decoder_spec
from mera.tiers.experiences.mining import mine
from mera.tiers.experiences.tier import Experiences
from mera.tiers.protocol import DECODER, EXPERIENCES, TierSpec
from mera.verify.verifiers import Verifiers

ROOT = Path(__file__).parent.parent


def tool(name, required=(), **properties):
    schema = {"type": "object", "properties": {k: {"type": t} for k, t in properties.items()}, "required": [*required]}
    return {"type": "function", "function": {"name": name, "parameters": schema | {"additionalProperties": False}}}


TOOLS = [tool("find_order", ["order_id"], order_id="string"), tool("refund", order_id="string", amount="number")]


def request(*texts, system="Help the customer.", **fields):
    """The texts are the user's and the assistant's in turn."""
    turns = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
    return Request({"model": "big", "messages": [{"role": "system", "content": system}, *turns], **fields})


def calls(name, **arguments):
    return Reply(tool_calls=(ToolCall(name, json.dumps(arguments)),))


def record(asked, reply, id=None, finish_reason="stop", usage=None, **extra):
    message = (Reply(reply) if isinstance(reply, str) else reply).to_message()
    response = {"id": id, "choices": [{"message": message, "finish_reason": finish_reason}], "usage": usage}
    return {"request": asked.body, "response": response, **extra}


def order_log(count, start=0, **fields):
    """One-call tapes, each about another order."""
    return [
        record(
            request(f"Where is A{n}?", tools=TOOLS, **fields), calls("find_order", order_id=f"A{n}"), timestamp=n + 1
        )
        for n in range(start, start + count)
    ]


def write_log(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return path


class Traces:
    """A lake in a folder."""

    def __init__(self, folder, store=None):
        self.folder, self.lake, self.privacy = folder, Lake(store or Store(folder), LEAST_SHARE), PrivacySettings()

    def add(self, records):
        return self.add_file(write_log(self.folder / "log.jsonl", records))

    def add_file(self, *paths, **settings):
        return ingest(self.lake, find_sources(map(str, paths)), IngestSettings(**settings), self.privacy)

    def sql(self, text):
        return [tuple(row.values()) for row in query(self.lake.head(), text)]

    def dataset(self, limit=10_000):
        limits = dict.fromkeys(("train", "calibrate", "gate", "report"), limit)
        return load_dataset(self.lake.head(), limits, bad_score=0.5)


def judged_train(data, verifiers=Verifiers()):  # noqa: B008
    return verifiers.verify_recorded(data.splits["train"])


def skillbook(data, verifiers=Verifiers(), **settings):  # noqa: B008
    count_words = lambda text: len(text.split())  # noqa: E731
    return build_skillbook(judged_train(data, verifiers), data, SkillSettings(**settings), count_words)


def point(student=True, **threshold):
    """Experiences are on, and the decoder is at this threshold or off."""
    return OperatingPoint(
        thresholds={EXPERIENCES: Threshold()} | ({DECODER: Threshold(**threshold)} if student else {})
    )


def state_of(data, verifiers=Verifiers(), point=None, **spec):  # noqa: B008
    """With a decoder that only a scripted model can run. `spec` changes that tier."""
    decoder = decoder_spec(
        BaseModelRef(name="scripted", revision="0"), Limits(prompt_tokens=500, answer_tokens=30), "scripted", {}
    )
    tiers = TierSpec(name=EXPERIENCES, limits_novelty=False), decoder.model_copy(update=spec)
    return State(skillbook=skillbook(data, verifiers), verifiers=verifiers, tiers=tiers, point=point)


def with_decoder(state, **changes):
    return state.with_tier(state.decoder.model_copy(update=changes))


def files_of(state, adapter=Path()):
    return StateFiles(state, {spec.name: adapter for spec in state.tiers})


@dataclass
class Scripted(DecoderBackend):
    """Opens `model_for(spec)` as the decoder."""

    model_for: object = None

    async def connect(self, spec, adapter):
        return self.model_for(spec)


def loader_of(model, exclusions=Exclusions(), cache=None):  # noqa: B008
    """`model` is the decoder's, or a function from its spec to that."""
    model_for = model if callable(model) else lambda spec: model
    return Loader(exclusions).using(DECODER, Scripted(cache=cache, model_for=model_for))


def cascade_of(state, model, exclusions=Exclusions()):  # noqa: B008
    """Every tier is loaded, whatever the state's point."""
    tiers = {EXPERIENCES: Experiences(state.skillbook), DECODER: Decoder(state.skillbook, model)}
    return Cascade(state, tiers, state.verifiers.check(), exclusions)


def decoder_of(state, model):
    """The decoder alone, at the state's threshold for it."""
    return cascade_of(state.at(OperatingPoint(thresholds={DECODER: state.point.thresholds[DECODER]})), model)


def mined(data, verifiers=Verifiers(), imported=None, disabled=(), **settings):  # noqa: B008
    train, calibrate = (verifiers.verify_recorded(data.splits[split]) for split in ("train", "calibrate"))
    return mine(train, calibrate, data, ExperienceSettings(**settings), 0.02, imported, disabled)


def experienced(state, data, **options):
    """The state, with the experiences and guards that a cycle would mine."""
    found, book = mined(data, state.verifiers, **options), state.skillbook
    skills = {id: found.added_to(skill) for id, skill in book.skills.items()}
    return state.model_copy(update={"skillbook": book.with_skills(skills)})


def scoped(state, data, **options):
    """The state, held to the models and the wording that a cycle would record."""
    splits = (data.splits[split] for split in ("train", "calibrate", "gate"))
    return state.model_copy(update={"scopes": fit_scopes(state.skillbook, *splits, **options)})


class ScriptedModel:
    """Answers with `script(last turn's text)`: a text, or a text and its confidence."""

    def __init__(self, script, backend="scripted"):
        self.script, self.backend, self.chats = script, backend, []

    async def close(self):
        pass

    async def complete(self, chat, /):
        self.chats.append(chat)
        answer = self.script(chat[-1].text)
        text, confidence = (answer, -0.01) if isinstance(answer, str) else answer
        return Completion(text, confidence, True, 20, len(text.split()) + 1)


def program(name, package, search=None):
    """Its path. Without it a test is skipped, or fails in CI."""
    if path := shutil.which(name, path=search):
        return path
    reason = f"{name} is not on PATH. It is in {package}."
    return pytest.fail(reason) if os.environ.get("CI_REQUIRE_PROGRAMS") else pytest.skip(reason)


@contextmanager
def forgetting_plugins():
    """Opening a workload puts its folder on the path, and a module of that name must not outlive the block."""
    path, modules = list(sys.path), set(sys.modules)

    def is_scratch(file):
        return str(file).startswith(tempfile.gettempdir()) and not str(file).startswith((str(ROOT), sys.prefix))

    try:
        yield
    finally:
        sys.path[:] = [entry for entry in sys.path if entry in path or not is_scratch(entry)]
        for name in set(sys.modules) - modules:
            if is_scratch(getattr(sys.modules[name], "__dict__", {}).get("__file__")):
                del sys.modules[name]


@contextmanager
def _captured(descriptor, redirect):
    """By its descriptor too, which is where progress goes. The list gets the text at the end."""
    said, saved = [], os.dup(descriptor)
    with tempfile.TemporaryFile() as file:
        os.dup2(file.fileno(), descriptor)
        try:
            with open(descriptor, "w", encoding="utf-8", closefd=False) as stream, redirect(stream):
                yield said
        finally:
            os.dup2(saved, descriptor)
            os.close(saved)
        file.seek(0)
        said.append(file.read().decode())


def mera(*arguments, cwd=".", env=None):
    """Run the command in this process, which spares it seconds of imports."""
    arguments, environment = [*map(str, arguments)], dict(os.environ if env is None else env)
    with (
        chdir(cwd),
        mock.patch.dict(os.environ, environment, clear=True),
        forgetting_plugins(),
        _captured(1, redirect_stdout) as out,
        _captured(2, redirect_stderr) as err,
    ):
        code = main.run(arguments, Session())
    return subprocess.CompletedProcess(arguments, code, *out, *err)


def stages_in(progress):
    """A line that only fills a silence depends on the machine's speed."""
    return {line.partition(":")[0] for line in progress.splitlines() if not line.endswith(" so far")}


def mera_process(*arguments, **options):
    """For what only a process of its own can show."""
    command = [sys.executable, "-m", "mera", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, check=False, **options)


def mera_json(*arguments, run=mera, **options):
    done = run("--json", *arguments, **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)
