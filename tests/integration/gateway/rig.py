"""A scripted teacher on loopback, and the gateway before it: in this process, or as the real command."""

import asyncio
import json
import sys
import threading
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from types import SimpleNamespace

import openai
from aiohttp import web

from benchmarks.running import free_port, serving
from mera.gateway.access import Access
from mera.gateway.app import App
from mera.gateway.audits import Auditor
from mera.gateway.companions import Companions
from mera.gateway.draws import Draws
from mera.gateway.metrics import Metrics
from mera.gateway.recorder import Recorder
from mera.gateway.services import Services
from mera.gateway.students import Serving, Students
from mera.gateway.teacher import Teacher
from mera.lake.queries import query
from mera.lake.response_store import ResponseStore
from mera.release.live import Released
from mera.workload.folder import Workload
from mera.workload.settings import Settings
from tests.helpers import cascade_of
from tests.unit.gate.priced import PRICING
from tests.unit.ingest import producers as p

CHAT = "/v1/chat/completions"


class Loop:
    """An event loop in a thread, so that tests can use the official clients as they are."""

    def __init__(self):
        self.loop = asyncio.new_event_loop()
        threading.Thread(target=self.loop.run_forever, daemon=True).start()

    def run(self, work):
        return asyncio.run_coroutine_threadsafe(work, self.loop).result(300)

    @contextmanager
    def serving(self, handler):
        async def start():
            runner = web.ServerRunner(web.Server(handler, handler_cancellation=True), shutdown_timeout=0.01)
            await runner.setup()
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            return runner

        runner = self.run(start())
        try:
            yield runner.addresses[0][1]
        finally:
            self.run(runner.cleanup())


class ScriptedTeacher:
    """`script(body)` gives a JSON body, a response, or a stream's pieces. None hangs, and ... breaks the connection."""

    def __init__(self):
        self.script, self.seen, self.cancelled = lambda body: p.chat_response(4), [], threading.Event()

    async def __call__(self, request):
        raw = await request.read()
        self.seen.append(SimpleNamespace(path=request.path_qs, headers=request.headers, raw=raw))
        answer = self.script(json.loads(raw or b"null"))
        if isinstance(answer, dict):
            return web.json_response(answer)
        if isinstance(answer, web.Response):
            return answer
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        for piece in answer:
            if piece is None:
                with suppress(asyncio.CancelledError):
                    await asyncio.sleep(60)
                self.cancelled.set()
            elif piece is ...:
                await asyncio.sleep(0.05)
                request.transport.abort()
            else:
                await response.prepare(request)
                await response.write(piece.encode())
                await asyncio.sleep(0.001)
        return response


class Client:
    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"

    @property
    def openai(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="the-clients-own-key", max_retries=0)

    def open(self, body, path=CHAT, **headers):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=60)
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        named = {"content-type": "application/json"} | {k.replace("_", "-"): v for k, v in headers.items()}
        connection.request("GET" if body is None else "POST", path, data, named)
        return connection

    def send(self, body, path=CHAT, **headers):
        connection = self.open(body, path, **headers)
        response = connection.getresponse()
        text = response.read().decode()
        connection.close()
        value = json.loads(text) if text.startswith("{") else None
        by = response.headers["x-mera-served-by"]
        why = response.headers["x-mera-reason"]
        fields = {"status": response.status, "headers": response.headers, "text": text, "json": value, "by": by}
        return SimpleNamespace(**fields, reason=why and why.partition(":")[0])


class Gateway(Client):
    def __init__(self, port, workload, services):
        super().__init__(port)
        self.workload, self.services = workload, services

    def champion(self, state, model, version=1):
        released = Released(version=version, content_hash=f"hash{version}", report_id="")
        students = self.services.students
        cascade = cascade_of(state, model, students.exclusions)
        students.loaded[released] = Serving(released, cascade, self.workload.settings.gateway, PRICING)
        students.live = students.live.model_copy(update={"champion": released})

    def sql(self, text):
        return [tuple(row.values()) for row in query(self.workload.snapshot("if needed"), text)]


@contextmanager
def in_process(loop, folder, teacher_url, **sections):
    sections["teacher"] = {"base_url": teacher_url} | sections.get("teacher", {})
    sections.setdefault("release", {"audit_share": 0})
    sections.setdefault("prices", PRICING.prices.model_dump())
    workload = Workload(folder, Settings.model_validate(sections))

    async def build():
        metrics, access = Metrics.unshared(), Access("MERA_API_KEYS")
        teacher = Teacher(workload.settings.teacher, passes_keys=not access.keys)
        recorder = Recorder(workload, [*access.keys, *teacher.keys], metrics)
        students, draws = Students(workload, metrics), Draws(folder / "draws.sqlite")
        auditor = Auditor(workload, teacher, recorder, 1)
        companions = Companions(workload, metrics)
        shared = (teacher, students, draws, recorder, metrics, auditor, companions, ResponseStore(workload.local))
        return Services(workload.settings, *shared), access

    services, access = loop.run(build())
    with loop.serving(App(services, access, 0)) as port:
        yield Gateway(port, workload, services)
    loop.run(services.auditor.close(0))
    services.recorder.rotate()
    services.responses.close()


@contextmanager
def command(folder, teacher_url, *options, port=None, program=(sys.executable, "-m", "mera"), **environment):
    client = Client(port or free_port())
    arguments = [*program, "-C", folder, "serve", "--port", client.port, *options]
    with serving(arguments, client.port, "/healthz", {"MERA_TEACHER__BASE_URL": teacher_url} | environment) as process:
        client.process = process
        yield client
