"""The commands that run the gateway and the dashboard."""

import click

from mera.cli.session import Session, command


@command("serve --port 8000")
@click.option("--port", default=8000, type=click.IntRange(0, 65535), show_default=True, help="0 takes a free one.")
@click.option("--host", default="127.0.0.1", show_default=True, help="Beyond loopback, API keys are required.")
@click.option("--workers", type=click.IntRange(1, 64), help="Processes. The default is gateway.workers.")
def serve(session: Session, port: int, host: str, workers: int | None) -> None:
    """Serve the champion behind OpenAI's API, fall back to the teacher, and record every call."""
    from mera.gateway.supervisor import serve as run_gateway
    from mera.workload.folder import Workload

    def announce(url: str) -> None:
        session.show({"base_url": url}, f"Set your agent's base URL to {url}")

    workload = Workload.open(session.folder)
    click.echo("Starting the gateway.", err=True)
    run_gateway(workload, host, port, workers or workload.settings.gateway.workers, announce)


@command("ui --port 8080")
@click.option("--port", default=8080, type=click.IntRange(0, 65535), show_default=True, help="0 takes a free one.")
@click.option("--host", default="127.0.0.1", show_default=True, help="Beyond loopback, a password is required.")
def ui(session: Session, port: int, host: str) -> None:
    """Serve the dashboard: the saving, the evidence, the conversations and the rollback button."""
    from mera.dashboards.server import serve as run_dashboard

    run_dashboard(session.folder, host, port, lambda url: session.show({"url": url}, f"The dashboard is at {url}"))
