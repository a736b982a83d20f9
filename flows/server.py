"""The embedded Prefect server's process. It ends when its input closes, and so with its parent, even a killed one."""

import os
import socket
import sys
import threading
import time

import uvicorn

_STOP_SECONDS = 5


def main(descriptor: int, *, scheduler: bool) -> None:
    def create_app() -> object:
        from prefect.server.api.server import create_app

        return create_app(ephemeral=not scheduler, final=True)

    server = uvicorn.Server(uvicorn.Config(create_app, factory=True, log_level="error", lifespan="on"))

    def stop_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        server.should_exit = True
        time.sleep(_STOP_SECONDS)
        os._exit(0)

    threading.Thread(target=stop_with_parent, daemon=True).start()
    server.run([socket.socket(fileno=descriptor)])


if __name__ == "__main__":
    main(int(sys.argv[1]), scheduler="--scheduler" in sys.argv)
