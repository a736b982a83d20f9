"""The gateway's own errors, in the shape that the caller's client expects."""

from collections.abc import Mapping

import orjson
from aiohttp import web

from mera.core.values import Json

_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}


class RequestError(Exception):
    code: str | None = None

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param = status, param

    @property
    def body(self) -> Json:
        """OpenAI's shape. With `type` at the top it is Anthropic's too."""
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "api_error")
        return {"type": "error", "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self, headers: Mapping[str, str] | None = None) -> web.Response:
        response = json_response(self.body, self.status)
        response.headers.update(headers or {})
        if self.status == 429:
            response.headers["Retry-After"] = "1"
        return response


class BlockedError(RequestError):
    """A 400, which clients don't retry: asking until the teacher gets past a rule would be no protection."""

    code = "blocked_by_safety_rule"

    def __init__(self, reason: str) -> None:
        super().__init__(400, f"The model's answer was blocked: {reason}. None of its tool calls was sent.")


def json_response(value: object, status: int = 200) -> web.Response:
    return web.Response(body=orjson.dumps(value), status=status, content_type="application/json")
