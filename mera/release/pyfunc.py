"""What `mlflow.pyfunc.load_model` runs. Stored models name this module, so it must not move."""

import asyncio
import logging
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from mera.core.chat import STUDENT_MARK, MalformedError
from mera.core.errors import InputError
from mera.core.values import Json
from mera.runtime.cascade import FAILED, Cascade
from mera.runtime.state import adapter_of, open_state
from mera.traces.dialects.requests import request_of
from mera.traces.loose import as_object

logger = logging.getLogger(__name__)


class StateModel:
    def __init__(self, folder: Path) -> None:
        state = open_state(folder)
        self._cascade = Cascade(state, state.load_model(adapter_of(folder)))
        # One thread of its own: callers may be concurrent, or inside an event loop as in a notebook.
        self._thread = ThreadPoolExecutor(1)

    def predict(self, model_input: Any, params: Json | None = None) -> list[Json]:
        """One result per chat request. `message` is None where the caller should ask the teacher."""
        if hasattr(model_input, "to_dict"):
            rows = model_input.to_dict("records")  # A DataFrame fills the fields that a row lacks with NaN.
            model_input = [{key: value for key, value in row.items() if value == value} for row in rows]
        bodies = model_input if isinstance(model_input, list) else [model_input]
        return self._thread.submit(asyncio.run, self._answer_all(bodies)).result()

    async def _answer_all(self, bodies: list[Any]) -> list[Json]:
        return await asyncio.gather(*map(self._answer, bodies))

    async def _answer(self, body: Any) -> Json:
        body = body.get("request", body) if isinstance(body, dict) else body
        try:
            request = request_of(as_object(body))
        except MalformedError as error:
            raise InputError(f"Not a chat completion request: {error}.") from error
        try:
            attempt = await self._cascade(request)
        except Exception as error:
            logger.error("The student failed: %s", type(error).__name__)
            return {"served_by": "teacher", "reason": FAILED, "message": None}
        if attempt.reply is None:
            return {"served_by": "teacher", "reason": attempt.reason, "message": None}
        message = attempt.reply.to_message(f"call_{STUDENT_MARK}{uuid.uuid4().hex[:20]}")
        return {"served_by": attempt.by, "reason": "", "message": message}


def _load_pyfunc(path: str) -> StateModel:
    return StateModel(Path(path))
