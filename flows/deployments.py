"""A workload's Prefect deployments, run from this process or by a work pool's workers."""

import asyncio
import signal
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

from prefect import Flow, get_client
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.client.schemas.objects import ConcurrencyLimitConfig, ConcurrencyLimitStrategy
from prefect.deployments.runner import RunnerDeployment
from prefect.exceptions import ObjectAlreadyExists
from prefect.runner import Runner
from prefect.schedules import Cron, Interval, Schedule
from prefect.server.schemas.schedules import CronSchedule
from prefect.types.entrypoint import EntrypointType
from prefect.workers.process import ProcessWorker

from mera.core.errors import InputError
from mera.flows.services import run_environment
from mera.workload.folder import Workload
from mera.workload.schedule import BEAT_SECONDS, NextCycle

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
    runner = Runner(f"mera-{workload.settings.workload.name}", query_seconds=_POLL_SECONDS, prefetch_seconds=0)
    deployments = await _deployments(workload, cron, timezone)
    for deployment in deployments:
        await runner.aadd_deployment(deployment)
    announce([deployment.full_name for deployment in deployments])
    signal.signal(signal.SIGINT, runner.handle_sigterm)
    beating = asyncio.create_task(_keep_timetable(workload, cron, timezone))
    try:
        await runner.start()
    finally:
        beating.cancel()


async def deploy(workload: Workload, cron: str, timezone: str, pool: str) -> list[str]:
    """Leave the runs to the pool's workers. A pool that does not exist is made, for process workers."""
    async with get_client() as client:
        template = ProcessWorker.get_default_base_job_template()
        with suppress(ObjectAlreadyExists):
            await client.create_work_pool(WorkPoolCreate(name=pool, type="process", base_job_template=template))
    variables = {"env": run_environment(workload)}
    deployments = await _deployments(workload, cron, timezone, work_pool_name=pool, job_variables=variables)
    for deployment in deployments:
        await deployment.aapply()
    await note_next_cycle(workload, cron, timezone, pool)
    return [deployment.full_name for deployment in deployments]


async def note_next_cycle(workload: Workload, cron: str, timezone: str, pool: str | None = None) -> None:
    beat = workload.settings.schedule.canary_minutes * 60 if pool else 0
    times = {"starts": await next_run(cron, timezone), "written": datetime.now(UTC)}
    note = NextCycle(cron=cron, timezone=timezone, pool=pool, beat_seconds=max(beat, BEAT_SECONDS), **times)
    await asyncio.to_thread(workload.timetable.write, note)


async def _deployments(workload: Workload, cron: str, timezone: str, **options: Any) -> list[RunnerDeployment]:
    from mera.flows.cycle import adaptation_cycle, scheduled_cycle
    from mera.flows.labels import judge
    from mera.flows.release import canary, rollback

    schedules: dict[Flow[..., Any], Schedule | None] = {
        scheduled_cycle: Cron(cron, timezone=timezone),
        canary: Interval(timedelta(minutes=workload.settings.schedule.canary_minutes)),
        rollback: None,
        adaptation_cycle: None,
        judge: None,
    }
    options |= {"parameters": {"folder": str(workload.root)}, "entrypoint_type": EntrypointType.MODULE_PATH}
    name = workload.settings.workload.name
    # A worker that returns would otherwise start every run that it missed, all at once.
    alone = ConcurrencyLimitConfig(limit=1, collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW)
    return [
        await flow.ato_deployment(
            name, schedule=schedule, concurrency_limit=alone if flow is canary else None, **options
        )
        for flow, schedule in schedules.items()
    ]


async def _keep_timetable(workload: Workload, cron: str, timezone: str) -> None:
    while True:
        with suppress(OSError):
            await note_next_cycle(workload, cron, timezone)
        await asyncio.sleep(BEAT_SECONDS)
