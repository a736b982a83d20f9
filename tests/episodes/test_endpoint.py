import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from mera.core.errors import InputError, MeraError
from mera.episodes import Endpoint, Usage, run
from tests.episodes.shop import CLERK, Till


@pytest.fixture
def server():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.seen = self.path, self.headers, json.loads(self.rfile.read(int(self.headers["content-length"])))
            self.send_response(server.status)
            self.send_header("x-mera-served-by", "skill")
            self.end_headers()
            self.wfile.write(json.dumps(server.answer).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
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


@pytest.mark.parametrize(("status", "error"), [(429, "HTTP 429: .*busy"), (200, "did not answer with a chat")])
def test_a_bad_answer_is_an_error_and_no_step(server, status, error):
    server.status, server.answer = status, {"error": "busy"}
    with pytest.raises(MeraError, match=error):
        run(CLERK, Till(), Endpoint(server.url, "big"))


def test_an_address_must_be_http():
    with pytest.raises(InputError, match="http or https"):
        Endpoint("gateway/v1", "big")
