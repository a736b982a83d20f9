"""The calls that a workload keeps from any state. A replay that ignored them would count savings that never come."""

from collections.abc import Collection
from dataclasses import dataclass

from mera.core.chat import Request
from mera.runtime.cascade import Answerer, Attempt

ANOTHER_MODEL, DISABLED = "another model", "experience disabled"


@dataclass(frozen=True)
class Exclusions:
    models: Collection[str] = ()
    """The only ones that a state may stand in for. Empty: any."""
    disabled: Collection[str] = ()
    """Experiences whose calls go to the teacher, since the gate never judged the student on them."""

    def bars(self, model: object) -> bool:
        """Some traces name no model. Every call through the gateway does."""
        return bool(self.models) and model is not None and model not in self.models

    def around(self, state: Answerer) -> Answerer:
        async def answer(request: Request, /) -> Attempt:
            if self.bars(request.body.get("model")):
                return Attempt("student", reason=f"uses {ANOTHER_MODEL}")
            attempt = await state(request)
            is_disabled = attempt.experience in self.disabled
            return Attempt("skill", reason=DISABLED, signature=attempt.signature) if is_disabled else attempt

        return answer
