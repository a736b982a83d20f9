"""The process that replays a version for the Review page, so that the dashboard never holds a model.

It reads one order from standard input, writes news to standard output, and ends when that input closes.
"""

import os
import sys
import threading
from functools import partial
from importlib import import_module

from mera.core import progress
from mera.core.cores import size_thread_pools
from mera.core.errors import MeraError
from mera.core.telemetry import turn_off_telemetry
from mera.dashboards.review_jobs import News, Order
from mera.workload.folder import Workload


def carry_out(order: Order) -> News:
    from mera.cycle.judging_again import judge_again
    from mera.cycle.review import prepare_review
    from mera.cycle.verdict import register_candidate
    from mera.dashboards.candidate import run_pages
    from mera.release.versions import open_registry

    for store in ("tracking", "model_registry"):  # Or they load under the registry's lock, which pages wait for.
        import_module(f"mlflow.store.{store}.sqlalchemy_store")
    workload = Workload.open(order.root)
    found = (registry := open_registry(workload)).version(str(order.version))
    if order.review:
        prepare_review(workload, registry, found, order.review)
        return News(version=order.version)
    with workload.lock("cycle", wait=False):
        progress.report("Reading the calls", 0)
        judged = judge_again(workload, registry, found, order.margin)
        number = register_candidate(workload, judged, {}, partial(run_pages, workload))
    return News(version=number, verdict=judged.verdict)


def _end_with_dashboard() -> None:
    os.read(0, 1)
    os._exit(1)


def main() -> None:
    turn_off_telemetry()
    size_thread_pools()
    order = Order.model_validate_json(sys.stdin.readline())
    threading.Thread(target=_end_with_dashboard, daemon=True).start()
    with os.fdopen(os.dup(1), "w", encoding="utf-8") as pipe:
        os.dup2(2, 1)  # Libraries and plug-ins print.

        def tell(news: News) -> None:
            print(news.model_dump_json(), file=pipe, flush=True)

        try:
            with progress.watching(lambda stage, done, _: tell(News(stage=stage, done=done))):
                tell(carry_out(order))
        except MeraError as error:
            tell(News(error=str(error)))
        except ModuleNotFoundError as error:
            tell(News(error=f"A replay needs the package {error.name}, which is not installed beside the dashboard."))


if __name__ == "__main__":
    main()
