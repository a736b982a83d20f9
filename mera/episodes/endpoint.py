"""A model behind an OpenAI-compatible address, such as the gateway's."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import orjson

from mera.core.chat import Request
from mera.core.errors import InputError, MeraError
from mera.core.values import Json
from mera.episodes.loop import current_tape
from mera.episodes.tape import Answered
from mera.providers.mending import Mender

if TYPE_CHECKING:
    from mera.providers.client import Client


def require_address(base_url: str) -> None:
    parts = urlsplit(base_url)
    if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc:
        raise InputError("An endpoint's address is an http or https URL with no login, as in http://HOST:PORT/v1.")


@dataclass(frozen=True)
class Endpoint:
    """It names the tape in `x-mera-tape`, and records who answered. It sends a call again only to mend it."""

    base_url: str
    model: str
    api_key: str | None = field(default=None, repr=False)
    options: Json = field(default_factory=dict)
    """More fields for each request, such as `temperature`."""
    timeout_seconds: float = 120

    def __post_init__(self) -> None:
        require_address(self.base_url)

    def __call__(self, request: Request, /) -> Answered:
        from mera.providers.client import CallError, blocking

        body, url = {"model": self.model, **self.options, **request.body}, self._client.address
        headers = [("x-mera-tape", tape)] if (tape := current_tape.get()) else []
        try:
            response = blocking(self._client.chat(body, headers))
        except CallError as error:
            raise MeraError(f"{url} gave no answer: it {error}. Check that the server is running.") from error
        if response.status >= 300:
            advice = " Check the model's name and the key." if response.status in (401, 403, 404) else ""
            raise MeraError(f"{url} answered HTTP {response.status}: {response.excerpt}.{advice}")
        try:
            answered = Answered.from_response(orjson.loads(response.content))
        except (ValueError, InputError) as error:
            raise MeraError(f"{url} did not answer with a chat completion. Check the address.") from error
        # A proxy may drop the header or rewrite the marks, so either is enough.
        served_by = response.headers.get("x-mera-served-by", "teacher")
        return answered if served_by == "teacher" else replace(answered, served_by=served_by)

    @cached_property
    def _client(self) -> "Client":
        from mera.providers.client import Client

        mender, seconds = Mender(self.base_url, is_rebuilt=True), self.timeout_seconds
        return Client(self.base_url, self.api_key or "", default_path="", silent_seconds=seconds, mender=mender)
