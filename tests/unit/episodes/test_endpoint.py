import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from mera.core.errors import InputError, MeraError
from mera.episodes import Answered, Endpoint, Usage, run
from mera.gateway.replies import completion
from tests.unit.episodes.shop import CLERK, Till, calling


@pytest.fixture
def server():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.seen = self.path, self.headers, json.loads(self.rfile.read(int(self.headers["content-length"])))
            self.send_response(server.status)
            if server.by:
                self.send_header("x-mera-served-by", server.by)
            self.end_headers()
            self.wfile.write(json.dumps(server.answer).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.by = f"http://127.0.0.1:{server.server_port}/v1", "skill"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_it_names_the_tape_and_records_who_answered(server):
    usage = {"prompt_tokens": 7, "completion_tokens": 2}
    server.status, server.answer = 200, {"choices": [{"message": {"content": "done"}}], "usage": usage}
    endpoint = Endpoint(server.url, "big", "sk-made-up", {"temperature": 0})
    tape = run(CLERK, Till(), endpoint)
    path, headers, body = server.seen
    assert (path, headers["x-mera-tape"]) == ("/v1/chat/completions", tape.id)
    assert body == tape.calls[0].request.body | {"model": "big", "temperature": 0}
    assert (tape.calls[0].served_by, tape.calls[0].usage) == ("skill", Usage(7, 2))
    assert headers["authorization"] == "Bearer sk-made-up"
    assert "sk-made-up" not in repr(endpoint) + tape.model_dump_json()


@pytest.mark.parametrize(
    ("status", "error"), [(429, 'HTTP 429: .*busy"}.$'), (401, "and the key"), (200, "did not answer with a chat")]
)
def test_a_bad_answer_is_an_error_and_no_step(server, status, error):
    server.status, server.answer = status, {"error": "busy"}
    with pytest.raises(MeraError, match=error):
        run(CLERK, Till(), Endpoint(server.url, "big"))


@pytest.mark.parametrize(
    ("by", "rewritten", "expected"),
    [
        ("skill", {}, "skill"),
        ("student", {"id": "1"}, "student"),
        ("skill", {"id": "1", "model": "big"}, "student"),
        ("student", {"model": "big", "choices": [{"message": {"content": "done"}}]}, "student"),
    ],
)
def test_any_one_mark_that_a_proxy_leaves_is_enough(server, traces, by, rewritten, expected):
    server.status, server.by = 200, None
    model = "mera-student-v1" + "-skill" * (by == "skill")
    server.answer = completion(calling("add", n=101), Usage(7, 2), "a" * 32, model) | rewritten
    tape = run(CLERK, Till(), Endpoint(server.url, "big"))
    traces.add(tape.log_records())
    assert (tape.calls[0].served_by, traces.sql("SELECT served_by FROM slices")) == (expected, [("student",)])


def test_a_bare_message_is_refused_since_it_has_lost_the_marks():
    with pytest.raises(InputError, match="the whole response"):
        Answered.from_response({"role": "assistant", "content": "done"})


def test_an_address_must_be_http():
    with pytest.raises(InputError, match="http or https"):
        Endpoint("gateway/v1", "big")
