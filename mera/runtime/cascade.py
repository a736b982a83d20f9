"""How a state answers. Replay and serving both run this, and differ only in their teacher."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

from mera.core.chat import Reply, Request
from mera.core.errors import brief
from mera.core.slices import Usage
from mera.core.values import Json
from mera.models.answers import read_answer
from mera.models.protocol import Chat, Completion, Model, PromptTooLongError
from mera.models.support import unsupported
from mera.routing.embedder import load_embedder
from mera.routing.router import OperatingPoint, features, latest_text
from mera.runtime.state import State
from mera.skills.book import Skill
from mera.verify.agreement import is_free_text
from mera.verify.grounding import check_grounding

logger = logging.getLogger(__name__)
NOT_CONFIDENT, UNKNOWN = "not confident", "unknown signature"
FAILED, TIMED_OUT = "student failed", "student timed out"


@dataclass(frozen=True)
class Attempt:
    """An answer, or the reason for declining."""

    by: str
    reply: Reply | None = None
    reason: str = ""
    usage: Usage | None = None
    """None where no model ran."""
    signature: str | None = None
    confidence: float | None = None
    verdicts: Json = field(default_factory=dict)
    """On the model's answer, whether or not it was served."""
    draft: Reply | None = None
    """That answer, if it was finished and readable. Only the report's baselines look at it."""
    experience: str | None = None
    """The id of the one that answered. `by` is then "skill"."""

    @property
    def was_tried(self) -> bool:
        """A router that fails runs no model, but is as much the state's fault."""
        return self.usage is not None or self.reason == FAILED


class Answerer(Protocol):
    async def __call__(self, request: Request, /) -> Attempt: ...


async def run_cascade(answerers: Sequence[Answerer], request: Request) -> list[Attempt]:
    """Every attempt, up to the first that answered."""
    attempts = []
    for answerer in answerers:
        attempts.append(await answerer(request))
        if attempts[-1].reply is not None:
            break
    return attempts


class Cascade:
    """All that a state tries before the teacher, lowest level first. It gives the last attempt."""

    def __init__(self, state: State, model: Model) -> None:
        self._answerers: list[Answerer] = [Student(state, model)]

    async def __call__(self, request: Request, /) -> Attempt:
        return (await run_cascade(self._answerers, request))[-1]


class Student:
    """Answers only what is known, routed to it, passes every check and is confident enough."""

    def __init__(self, state: State, model: Model) -> None:
        self._state = state
        self._model = model
        self._check = state.verifiers.check()
        self._embedder = load_embedder(state.router.embedder) if state.router.embedder else None

    async def __call__(self, request: Request, /) -> Attempt:
        state, point = self._state, self._state.point
        known = state.skillbook.prompt_for(request)
        if known is None:
            return Attempt("student", reason=UNKNOWN)
        skill, chat = known
        signature = skill.signature.id
        if needs := unsupported(request):
            return Attempt("student", reason=f"uses {needs}", signature=signature)
        try:
            if point is None or not await self._routed_here(request, signature, point):
                return Attempt("student", reason="routed to the teacher", signature=signature)
        except Exception as error:
            logger.error("The router failed: %s: %s", type(error).__name__, brief(error))
            return Attempt("student", reason=FAILED, signature=signature)
        try:
            completion = await self._model.complete(chat)
        except PromptTooLongError:
            return Attempt("student", reason="prompt too long", signature=signature)
        except Exception as error:
            logger.error("The student failed: %s: %s", type(error).__name__, brief(error))
            usage = Usage.estimate(sum(len(turn.text) for turn in chat), 0)
            return Attempt("student", reason=FAILED, usage=usage, signature=signature)

        usage = Usage(completion.input_tokens, completion.output_tokens)
        draft = read_answer(request, completion.text) if completion.finished else None
        checking = partial(self._checked, request, skill, chat, completion, draft)
        outcome = await asyncio.to_thread(checking) if state.verifiers.slow else checking()
        trusted = point.trusts(completion.confidence)
        verdicts = {
            "checks": "fail" if isinstance(outcome, str) else "pass",
            "confidence": "pass" if trusted else "fail",
            "log_probability": completion.confidence,
        }
        attempt = Attempt("student", usage=usage, signature=signature, verdicts=verdicts, draft=draft)
        if isinstance(outcome, str) or not trusted:
            return replace(attempt, reason=outcome if isinstance(outcome, str) else NOT_CONFIDENT)
        return replace(attempt, reply=outcome, confidence=completion.confidence)

    async def _routed_here(self, request: Request, signature: str, point: OperatingPoint) -> bool:
        if point.min_router_score <= 0:
            return True
        vector = await self._embedder.embed(latest_text(request)) if self._embedder else ()
        return self._state.router.score(features(request, signature), vector) >= point.min_router_score

    def _checked(
        self, request: Request, skill: Skill, chat: Chat, completion: Completion, reply: Reply | None
    ) -> Reply | str:
        """The reply, or why it may not be served."""
        limit = request.body.get("max_completion_tokens") or request.body.get("max_tokens")
        if not completion.finished or (isinstance(limit, int) and completion.output_tokens - 1 > limit):
            return "answer too long"
        if reply is None:
            return "answer unreadable"
        if not (reply.tool_calls or reply.content.strip()) or (is_free_text(reply) and not skill.free_text):
            return "free text"
        verdict = check_grounding(skill.grounded, request, reply)
        if verdict.outcome == "pass":
            verdict = self._state.skillbook.check_stand_ins(skill, chat, reply)
        if verdict.outcome == "pass":
            verdict = self._check(request, reply)
        return reply if verdict.outcome == "pass" else f"check failed: {verdict.reason}"
