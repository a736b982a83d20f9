"""The snippets in docs/how-to/connect-your-agent.md, run as they are written but for the gateway's port."""

import asyncio
import re

import pytest

from tests.e2e.clients.teachers.model import GREETING
from tests.helpers import ROOT
from tests.integration.gateway.rig import in_process

pytestmark = pytest.mark.slow
ADDRESS = "http://127.0.0.1:8000"
PAGE = (ROOT / "docs/how-to/connect-your-agent.md").read_text(encoding="utf-8")
SNIPPETS = dict(re.findall(r"(?m)^## (.*)\n(?:(?!## ).*\n)*?```python\n([^`]*)```", PAGE))
APIS = {
    "OpenAI chat completions": "chat",
    "OpenAI Responses": "responses",
    "Azure OpenAI": "chat",
    "Anthropic": "messages",
    "OpenAI Agents SDK": "responses",
    "Pydantic AI": "responses",
    "LangChain": "chat",
}


@pytest.fixture
def _own_event_loop():
    """The frameworks' `run_sync` would otherwise leave one behind in this thread."""
    with asyncio.Runner():
        yield


def test_the_page_has_no_snippet_that_is_not_run():
    assert (list(SNIPPETS), PAGE.count("```python")) == (list(APIS), len(APIS))


@pytest.mark.usefixtures("_own_event_loop")
@pytest.mark.parametrize("title", APIS)
def test_a_snippet_reaches_the_teacher_through_the_gateway_by_one_url(providers, loop, tmp_path, capsys, title):
    assert SNIPPETS[title].count(ADDRESS) == 1
    with in_process(loop, tmp_path, providers.url + ("/openai" if "Azure" in title else "/v1")) as gateway:
        exec(SNIPPETS[title].replace(ADDRESS, gateway.url), {})
        assert capsys.readouterr().out == f"{GREETING}\n"
        assert gateway.sql("SELECT api, defect FROM slices") == [(APIS[title], None)]
