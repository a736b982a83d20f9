"""The `[teacher]` section."""

from pydantic import Field

from mera.core.stored import Record

_URL = r"^https?://[^\s/]+"


class TeacherSettings(Record, frozen=True):
    base_url: str | None = Field(None, pattern=_URL, description="Where your agent sends its calls now, with the /v1.")
    model: str | None = Field(None, description="Listed by `/v1/models` if the teacher lists none.")
    api_key_env: str = Field("OPENAI_API_KEY", description="The variable that holds its key.")
    anthropic_base_url: str | None = Field(None, pattern=_URL, description="For `/v1/messages`. Unset: `base_url`.")
    anthropic_api_key_env: str = Field("ANTHROPIC_API_KEY", description="Used only with `anthropic_base_url`.")
    timeout_seconds: float = Field(600, gt=0, description="The longest that it may be silent.")
