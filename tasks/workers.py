"""What runs on Ray's workers: training, a replay or GRPO's sampling. It imports no Prefect, so a worker needs none."""

import asyncio
import tempfile
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import ray
import torch
from ray import tune

from mera.core.errors import BrokenStateError, MeraError, brief
from mera.core.machines import Machine
from mera.core.values import Json
from mera.models.pinning import BaseModelRef
from mera.models.protocol import Chat, Completion, Decoded, ServingModel
from mera.models.weights import backend_name
from mera.storage.store import Place, Store
from mera.tasks.cluster import node_name
from mera.tiers.decoder.tier import DecoderBackend, load_model
from mera.tiers.decoder.train.lora import Learner
from mera.tiers.decoder.train.rollouts import Helper, Sampling
from mera.tiers.decoder.train.settings import GrpoSettings
from mera.tiers.protocol import TierSpec

_START_SECONDS = 600
_MOST_AHEAD = 32


def run_job(config: Json, job: Callable[..., Json | None], **data: Any) -> None:
    """As a trial of Ray Tune's."""
    torch.set_num_threads(max(1, int(tune.get_context().get_trial_resources().head_cpus)))
    if metrics := job(config, tune.report, **data):
        tune.report(metrics | {"worker": node_name()})


class Replayers:
    """Loading one decoder on them unloads the one before it."""

    def __init__(self, store: Store, resources: Mapping[str, float], count: int) -> None:
        self._actors = [_actor(_Replayer, resources).remote(resources["CPU"]) for _ in range(count)]
        try:
            self.backend = _OnWorkers(spread=_Spread(self._actors), store=store, copies=count)
        except BaseException:
            self.stop()
            raise

    def require_all(self) -> None:
        if lost := self.backend.spread.lost:  # Its calls would count as the student's failures.
            raise MeraError(f"A Ray worker was lost during replay: {brief(lost)}. Run `mera cycle` again.")

    def stop(self) -> None:
        for actor in self._actors:
            ray.kill(actor)


def samplers(
    count: int,
    resources: Mapping[str, float],
    base: BaseModelRef,
    start: Place,
    settings: GrpoSettings,
    answer_tokens: int,
) -> list[Helper]:
    """It waits for them to load, so that their start takes none of GRPO's time."""
    starting: list[Any] = []

    def helper(number: int) -> Helper:
        own = settings.model_copy(update={"seed": zlib.crc32(f"{settings.seed} {number}".encode())})
        actor = _actor(_Sampler, resources).remote(resources["CPU"], base, start, own, answer_tokens)
        starting.append(actor.__ray_ready__.remote())

        def begin(weights: Mapping[str, torch.Tensor], prompts: Sequence[list[int]], seconds: float) -> Any:
            pending = actor.sample.remote({name: w.detach().cpu() for name, w in weights.items()}, prompts, seconds)
            return partial(_sampled, pending)

        return begin

    helpers = [helper(number) for number in range(count)]
    if starting:
        ray.wait(starting, num_returns=len(starting), timeout=_START_SECONDS)
    return helpers


def _sampled(pending: Any) -> list[Decoded] | None:
    """None ends GRPO with what it has learned so far."""
    try:
        answers: list[Decoded] | None = ray.get(pending, timeout=_START_SECONDS)
    except ray.exceptions.RayError:
        return None
    return answers


def _actor(kind: type, resources: Mapping[str, float]) -> Any:
    return ray.remote(num_cpus=resources["CPU"], num_gpus=resources.get("GPU", 0))(kind)


@dataclass(kw_only=True)
class _OnWorkers(DecoderBackend):
    spread: "_Spread"
    store: Store
    copies: int

    async def connect(self, spec: TierSpec, adapter: Path) -> ServingModel:
        return await asyncio.to_thread(self.spread.load, spec, Place(self.store, adapter))

    def machine(self, spec: TierSpec) -> Machine:
        return self.spread.machine


class _Spread:
    backend: str

    def __init__(self, actors: Sequence[Any]) -> None:
        self._actors, self._sent = actors, [0] * len(actors)
        self.lost: Exception | None = None
        try:
            machines: list[Machine] = ray.get([actor.machine.remote() for actor in actors], timeout=_START_SECONDS)
        except ray.exceptions.GetTimeoutError:
            raise MeraError(f"Ray has no room for {len(actors)} workers now. Lower services.workers.") from None
        self.machine = max(machines, key=lambda machine: machine.dollars_per_hour)

    def load(self, spec: TierSpec, adapter: Place) -> "_Spread":
        if damage := next(filter(None, ray.get([actor.load.remote(spec, adapter) for actor in self._actors])), None):
            raise BrokenStateError(damage)
        if len(backends := set(ray.get([actor.backend.remote() for actor in self._actors]))) > 1:
            raise MeraError(
                f"Ray's workers run on {' and '.join(sorted(backends))}, and a state is judged on one. "
                "Use workers of one kind, or on CPUs set student.low_precision = false."
            )
        (self.backend,) = backends
        return self

    async def complete(self, chat: Chat, /) -> Completion:
        # A tape's calls open alike, and share a prefix on the worker that gets them all.
        index = zlib.crc32(chat[1].text.encode()) % len(self._actors)
        if self._sent[index] > min(self._sent) + _MOST_AHEAD:
            index = self._sent.index(min(self._sent))
        self._sent[index] += 1
        try:
            completion: Completion = await self._actors[index].complete.remote(chat)
        except ray.exceptions.RayError as error:
            if not isinstance(error, ray.exceptions.RayTaskError):  # That is the student's own error.
                self.lost = error
            raise
        return completion

    async def close(self) -> None:
        """The workers hold the model until they load another, or end."""


class _Replayer:
    _model: ServingModel

    def __init__(self, threads: float) -> None:
        self._cores = int(threads)
        torch.set_num_threads(self._cores)

    async def backend(self) -> str:
        return self._model.backend

    async def machine(self) -> Machine:
        return Machine.here(backend_name(), self._cores)

    async def load(self, spec: TierSpec, adapter: Place) -> str | None:
        """What is wrong with the decoder, if anything."""
        if previous := self.__dict__.pop("_model", None):
            await previous.close()
            del previous
        try:
            with tempfile.TemporaryDirectory() as folder:
                self._model = load_model(spec, adapter.copy_to(Path(folder)))
        except BrokenStateError as error:
            return str(error)
        return None

    async def complete(self, chat: Chat) -> Completion:
        return await self._model.complete(chat)


class _Sampler:
    def __init__(
        self, threads: float, base: BaseModelRef, start: Place, settings: GrpoSettings, answer_tokens: int
    ) -> None:
        torch.set_num_threads(int(threads))
        with tempfile.TemporaryDirectory() as folder:
            self._learner = Learner(base.folder(), start.copy_to(Path(folder)), settings.seed)
        self._sampling = Sampling(self._learner, settings, answer_tokens)

    @torch.no_grad()
    def sample(
        self, weights: Mapping[str, torch.Tensor], prompts: Sequence[list[int]], seconds: float
    ) -> list[Decoded] | None:
        for name, weight in self._learner.weights.items():
            weight.copy_(weights[name])
        return self._sampling(prompts, time.monotonic() + seconds)
