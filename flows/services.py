"""Point Prefect and Ray at a workload. Both read their settings when they are imported, so do this first."""

import atexit
import os
import secrets
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection, HTTPException

from mera.core import peers, telemetry
from mera.core.errors import MeraError, brief
from mera.gateway.listening import listen
from mera.workload.folder import Workload

_START_SECONDS = 180


def run_environment(workload: Workload) -> dict[str, str]:
    """What the process of a flow needs, wherever it runs."""
    tune = {
        "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
        "TUNE_DISABLE_SIGINT_HANDLER": "1",  # Tune would swallow the first Ctrl-C.
    }
    # On every system, this keeps Ray on loopback.
    local = {} if workload.settings.services.ray_address else {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    return telemetry.OFF | tune | local


def set_environment(workload: Workload) -> None:
    # An address left in the shell for other work must not receive this workload's runs.
    for name in ("PREFECT_PROFILE", "PREFECT_API_URL"):
        os.environ.pop(name, None)
    os.environ.update(run_environment(workload), PREFECT_HOME=str(workload.local / "prefect"))


class Services:
    """Making one sets the environment and reserves the embedded server's port. It starts nothing."""

    def __init__(self, workload: Workload, port: int = 0) -> None:
        settings = workload.settings.services
        self._server: subprocess.Popen[bytes] | None = None
        self._listener = None if settings.prefect_api_url else listen("127.0.0.1", port)
        self._port = self._listener.getsockname()[1] if self._listener else 0
        self.api_url = settings.prefect_api_url or f"http://127.0.0.1:{self._port}/api"
        self._home = workload.local / "prefect"
        set_environment(workload)
        os.environ["PREFECT_API_URL"] = self.api_url
        self._login: dict[str, str] = {}
        if self._listener and not peers.NAMES_PEERS:
            login = os.environ.get("PREFECT_API_AUTH_STRING") or f"mera:{secrets.token_urlsafe()}"
            os.environ["PREFECT_API_AUTH_STRING"] = self._login["PREFECT_SERVER_API_AUTH_STRING"] = login
        # Prefect sends its last logs as the process exits. Registered before it is imported, this runs after that.
        atexit.register(self._stop)

    def start(self, *, scheduler: bool) -> None:
        """Start the embedded server, unless a server is configured."""
        if self._listener is None:
            return
        self._home.mkdir(parents=True, exist_ok=True)
        with self._listener as listener:
            arguments = [str(listener.fileno()), *(["--scheduler"] if scheduler else [])]
            # The API decides what the runner executes, so no web page may call it.
            closed = {"PREFECT_UI_ENABLED": "0", "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": self.api_url}
            # A cycle uses no block, so their types need not be stored.
            spared = {} if scheduler else {"PREFECT_API_BLOCKS_REGISTER_ON_START": "0"}
            self._server = subprocess.Popen(
                [sys.executable, "-P", "-m", "mera.flows.server", *arguments],
                stdin=subprocess.PIPE,
                stdout=sys.stderr.fileno(),
                env=os.environ | closed | spared | self._login,
                pass_fds=[listener.fileno()],
                start_new_session=True,  # It outlasts a Ctrl-C, to record how the runs ended.
            )

    def wait(self) -> None:
        """Until Prefect answers."""
        import httpx
        from prefect import get_client

        if self._server:
            try:
                with closing(HTTPConnection("127.0.0.1", self._port, timeout=_START_SECONDS)) as connection:
                    connection.request("GET", "/api/health")
                    connection.getresponse()
            except (OSError, HTTPException) as error:
                raise MeraError(
                    f"Prefect's server did not start: {brief(error)}. If its history is damaged, delete {self._home}."
                ) from error
        with get_client(sync_client=True) as client:
            try:
                client.read_deployments(limit=1)  # Unlike its health check, this needs the login and the database.
            except httpx.HTTPError as error:
                raise MeraError(
                    f"Prefect can't be reached: {brief(error)}. Check services.prefect_api_url, and "
                    "PREFECT_API_AUTH_STRING if it has a login."
                ) from error

    def _stop(self) -> None:
        if self._server:
            self._server.communicate()
