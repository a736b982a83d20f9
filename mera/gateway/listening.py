"""A server's socket."""

import os
import socket

from mera.core.errors import MeraError


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
        )
    except OSError as error:
        raise MeraError(
            f"Can't listen on {host}, port {port}: {os.strerror(error.errno or 0)}. Change --port."
        ) from error


def url_of(host: str, listener: socket.socket) -> str:
    return f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
