"""Run the dashboard until a signal stops it."""

import asyncio
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from aiohttp import web

from mera.dashboards.access import Login
from mera.dashboards.app import Dashboard
from mera.dashboards.catalogue import Catalogue
from mera.gateway.listening import listen, url_of
from mera.gateway.worker import log_to_stderr
from mera.release.patience import give_up_on_mlflow_soon
from mera.release.registry import Registry
from mera.workload.folder import Workload

_FIRST_SECONDS, _STOP_SECONDS = 30, 10


def serve(folder: Path, host: str, port: int, announce: Callable[[str], None]) -> None:
    workload = Workload.open_in_emergency(folder)
    login, catalogue = Login(host), Catalogue()
    log_to_stderr()
    give_up_on_mlflow_soon()
    with listen(host, port) as listener:
        # The first question loads MLflow's store, which takes seconds. Pages report any fault.
        with suppress(Exception):
            catalogue.ask(workload, Registry.latest, _FIRST_SECONDS)
        app = Dashboard(workload.root, login, catalogue).application()
        asyncio.run(_run(app, listener, lambda: announce(url_of(host, listener))))


async def _run(app: web.Application, listener: socket.socket, announce: Callable[[], None]) -> None:
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=_STOP_SECONDS)
    await runner.setup()
    await web.SockSite(runner, listener).start()
    announce()
    await stopping.wait()
    await runner.cleanup()
