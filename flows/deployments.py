"""A workload's Prefect deployments, and the runner that gives each of their runs a process."""

import asyncio
import signal
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any

from prefect import Flow
from prefect.runner import Runner
from prefect.schedules import Cron, Interval, Schedule
from prefect.server.schemas.schedules import CronSchedule
from prefect.types.entrypoint import EntrypointType

from mera.core.errors import InputError
from mera.workload.folder import Workload
from mera.workload.schedule import BEAT_SECONDS

_POLL_SECONDS = 3


async def next_run(cron: str, timezone: str) -> datetime:
    try:
        return (await CronSchedule(cron=cron, timezone=timezone).get_dates(n=1))[0]
    except (ValueError, IndexError):
        raise InputError(
            f"--cron {cron!r} never fires. Give minute, hour, day, month and weekday, in quotes: '0 3 * * *'."
        ) from None


async def serve(workload: Workload, cron: str, timezone: str, announce: Callable[[list[str]], None]) -> None:
    """Returns after a signal to stop, with the runs cancelled and the schedules paused."""
    from mera.flows.cycle import scheduled_cycle
    from mera.flows.release import canary, rollback

    name = workload.settings.workload.name
    schedules: dict[Flow[..., Any], Schedule | None] = {
        scheduled_cycle: Cron(cron, timezone=timezone),
        canary: Interval(timedelta(minutes=workload.settings.schedule.canary_minutes)),
        rollback: None,
    }
    runner = Runner(f"mera-{name}", query_seconds=_POLL_SECONDS, prefetch_seconds=0)
    for flow, schedule in schedules.items():
        deployment = await flow.ato_deployment(
            name,
            schedule=schedule,
            parameters={"folder": str(workload.root)},
            entrypoint_type=EntrypointType.MODULE_PATH,
        )
        await runner.aadd_deployment(deployment)
    announce([f"{flow.name}/{name}" for flow in schedules])
    signal.signal(signal.SIGINT, runner.handle_sigterm)
    beating = asyncio.create_task(_keep_timetable(workload, cron, timezone))
    try:
        await runner.start()
    finally:
        beating.cancel()


async def _keep_timetable(workload: Workload, cron: str, timezone: str) -> None:
    while True:
        with suppress(OSError):
            workload.timetable.write(cron, timezone, await next_run(cron, timezone))
        await asyncio.sleep(BEAT_SECONDS)
