"""The embedded Prefect server's process. It ends when its input closes, and so with its parent, even a killed one."""

import os
import socket
import sys
import threading
import time

import uvicorn
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from mera.core import peers
from mera.core.processes import collect_garbage_rarely

_STOP_SECONDS = 5


def for_own_user(app: ASGIApp) -> ASGIApp:
    """The API decides what the runner executes, so no other user of the machine, and no web page, may call it."""

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or (scope["client"] and peers.is_own_user(scope["client"], scope["server"])):
            await app(scope, receive, send)
        else:
            await PlainTextResponse("Only the user who started this server may call it.", 403)(scope, receive, send)

    # Any site can point a name of its own at loopback.
    return TrustedHostMiddleware(guarded if peers.NAMES_PEERS else app, ["127.0.0.1", "localhost"])


def main(descriptor: int, *, scheduler: bool) -> None:
    def create_app() -> ASGIApp:
        from prefect.server.api.server import create_app

        return for_own_user(create_app(ephemeral=not scheduler, final=True))

    # With proxy headers, a client could name another's address as its own.
    config = uvicorn.Config(create_app, factory=True, log_level="error", lifespan="on", proxy_headers=False)
    server = uvicorn.Server(config)

    def stop_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        server.should_exit = True
        time.sleep(_STOP_SECONDS)
        os._exit(0)

    threading.Thread(target=stop_with_parent, daemon=True).start()
    server.run([socket.socket(fileno=descriptor)])


if __name__ == "__main__":
    collect_garbage_rarely()
    main(int(sys.argv[1]), scheduler="--scheduler" in sys.argv)
