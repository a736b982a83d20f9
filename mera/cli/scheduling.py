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
@click.option("--pool", metavar="NAME", help="Leave the runs to this Prefect work pool's workers, and exit.")
def schedule(session: Session, cron: str, timezone: str, port: int, pool: str | None) -> None:
    """Deploy the cycle, the canary and the rollback to Prefect, and run them until stopped."""
    import asyncio

    from mera.flows.services import Services
    from mera.workload.folder import Workload

    if timezone != "UTC" and timezone not in available_timezones():
        raise InputError(f"--timezone {timezone!r} is unknown. Name one such as UTC or Europe/Paris.")
    workload = Workload.open(session.folder)
    if pool and not workload.settings.services.prefect_api_url:
        raise InputError("--pool needs a Prefect server that outlasts this command. Set services.prefect_api_url.")
    with suppress(KeyboardInterrupt), workload.lock("schedule", wait=False):
        services = Services(workload, port)
        from mera.flows.deployments import deploy, next_run, serve

        first = asyncio.run(next_run(cron, timezone)).isoformat()

        def announce(deployments: list[str]) -> None:
            session.show(
                {"prefect_api_url": services.api_url, "deployments": deployments, "next_cycle": first},
                f"{'Deployed' if pool else 'Serving'} {', '.join(deployments)} at {services.api_url}\n"
                f"The next cycle starts at {first}.",
            )
            os.dup2(2, 1)  # What the runs print is a log, and no part of the result.

        services.start(scheduler=True)
        services.wait()
        if pool:
            announce(asyncio.run(deploy(workload, cron, timezone, pool)))
        else:
            asyncio.run(serve(workload, cron, timezone, announce))
