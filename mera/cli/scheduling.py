"""The command that runs cycles and the canary on a schedule."""

import os
from contextlib import suppress
from zoneinfo import available_timezones

import click

from mera.cli.session import Session, command
from mera.core.errors import InputError


@command
@click.option("--cron", required=True, metavar="TEXT", help="When cycles start, such as '0 3 * * *'.")
@click.option("--timezone", default="UTC", show_default=True, help="Of --cron, such as Europe/Paris.")
@click.option("--port", default=0, type=click.IntRange(0, 65535), help="Of the embedded server. Unset: a free one.")
def schedule(session: Session, cron: str, timezone: str, port: int) -> None:
    """Deploy the cycle, the canary and the rollback to Prefect, and run them until stopped."""
    import asyncio

    from mera.flows.services import Services
    from mera.workload.folder import Workload

    if timezone != "UTC" and timezone not in available_timezones():
        raise InputError(f"--timezone {timezone!r} is unknown. Name one such as UTC or Europe/Paris.")
    workload = Workload.open(session.folder)
    with suppress(KeyboardInterrupt), workload.lock("schedule", wait=False):
        services = Services(workload, port)
        from mera.flows.deployments import next_run, serve

        first = asyncio.run(next_run(cron, timezone)).isoformat()

        def announce(deployments: list[str]) -> None:
            session.show(
                {"prefect_api_url": services.api_url, "deployments": deployments, "next_cycle": first},
                f"Serving {', '.join(deployments)} at {services.api_url}\nThe next cycle starts at {first}.",
            )
            os.dup2(2, 1)  # What the runs print is a log, and no part of the result.

        services.start(scheduler=True)
        services.wait()
        asyncio.run(serve(workload, cron, timezone, announce))
