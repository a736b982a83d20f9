"""Commands that run the cycle, by hand and on a schedule."""

import os
from contextlib import suppress
from pathlib import Path
from zoneinfo import available_timezones

import click

from mera.cli.session import Session, command
from mera.cli.versions import next_steps, show_verdict
from mera.core.artifacts import COMPANIONS
from mera.core.errors import InputError
from mera.core.terminal import working

_DEMO_TRAFFIC = "synthetic-help-desk.jsonl"
_DEMO_SETTINGS = """\
# The demo's workload. Its traffic is synthetic. The sizes are cut down to suit a laptop; the gate's claim is not.

[workload]
name = "synthetic-help-desk"
format_version = 1

[student]
model = "{student}"
max_prompt_tokens = 104
max_answer_tokens = 24

[skills]
effect_slices = 0
max_exemplars = 0
max_pitfalls = 0

[encoder]
max_minutes = 0.5

[train]
max_minutes = 1
batch_size = 4

[routing]
max_slices = 200
embedding_model = ""

[gate]
share = 0.1  # It reads only 600 calls, so a larger share would just take from training.
max_slices = 600
report_slices = 300
arm_slices = 0

[prices]
model = "gpt-4o"  # The scripted teacher costs nothing, so the demo supposes that it is this model.

[episodes]
environment = "help-desk-typos"
report_count = 50

[[safety.rules]]
name = "no refund before a confirmation"
tool = "refund"
must = "confirmed() and mentions(asked, args.amount) and mentions(asked, args.order)"

[[safety.rules]]
name = "at most the order's total"
tool = "refund"
let.order = 'result("find_order", order=args.order)'
let.refunded = 'total("refund", "amount", order=args.order)'
must = "0 < args.amount <= order.price * order.quantity - refunded"
"""


@command("cycle --quick")
@click.argument("paths", metavar="[PATH]...", nargs=-1)
@click.option(
    "--cycles", metavar="N", type=click.IntRange(1, 100), help="Learn for up to N cycles, and gate the best one."
)
@click.option("--quick", is_flag=True, help="Leave out the decoder, which takes most of a cycle's time.")
def cycle(session: Session, paths: tuple[str, ...], cycles: int | None, quick: bool) -> None:
    """Train, gate and register a candidate, after ingesting any PATH."""
    from mera.release.versions import open_registry
    from mera.workload.folder import Workload

    workload = Workload.open(session.folder)  # Now, since someone may be editing its settings when the cycle ends.
    done = session.cycle(*paths, quick=quick, cycles=cycles)
    version, report = done.version, done.figures
    with working(workload.log):
        steps = next_steps(session, workload, version, report)
        for artifact, part in zip(COMPANIONS, (report.programs, report.chain), strict=True):
            if part and part.verdict == "admitted" and (newest := open_registry(workload, artifact).latest()):
                steps.append(f"Next: {session.command(f'promote {newest.number} --of {artifact}')}")
    show_verdict(session, version, report, steps)


@command("demo")
@click.argument("folder", metavar="[DIR]", default="mera-demo", type=click.Path(path_type=Path))
def demo(session: Session, folder: Path) -> None:
    """Run one cycle on synthetic help-desk traffic, and promote the result if it is admitted."""
    from mera.demo.traffic import write_traffic
    from mera.models.pinning import CPU_STUDENT
    from mera.workload.folder import SETTINGS_FILE, create_workload

    session.folder /= folder
    traffic, settings = session.folder / _DEMO_TRAFFIC, session.folder / SETTINGS_FILE
    if settings.exists() and not traffic.exists():
        raise InputError(f"{session.folder} is a workload of yours. Give the demo a new folder: mera demo DIR")
    if not settings.exists():
        create_workload(session.folder, _DEMO_SETTINGS.format(student=CPU_STUDENT))
        write_traffic(traffic, 2800, typos=True)
    done, said = session.cycle(traffic), "The traffic was synthetic."
    if done.verdict == "admitted":
        session.promote(done.version)
        said += f" Version {done.version} is now the champion."
    show_verdict(session, done.version, done.figures, [said, f"Next: {session.command('report')}"])


@command('schedule --cron "0 3 * * *"')
@click.option("--cron", required=True, metavar="TEXT", help="When cycles start, such as '0 3 * * *'.")
@click.option("--timezone", default="UTC", show_default=True, help="Of --cron, such as Europe/Paris.")
@click.option("--port", default=0, type=click.IntRange(0, 65535), help="Of the embedded server. Unset: a free one.")
@click.option("--pool", metavar="NAME", help="Leave the runs to this Prefect work pool's workers, and exit.")
def schedule(session: Session, cron: str, timezone: str, port: int, pool: str | None) -> None:
    """Run cycles on a schedule until stopped. Judging and releasing become Prefect deployments too."""
    import asyncio

    from mera.flows.services import Services
    from mera.workload.folder import Workload

    if timezone != "UTC" and timezone not in available_timezones():
        raise InputError(f"--timezone {timezone!r} is unknown. Name one such as UTC or Europe/Paris.")
    workload = Workload.open(session.folder)
    if pool and not workload.settings.services.prefect_api_url:
        raise InputError("--pool needs a Prefect server that outlasts this command. Set services.prefect_api_url.")
    with suppress(KeyboardInterrupt), workload.lock("schedule", wait=False):
        click.echo("Starting Prefect.", err=True)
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
