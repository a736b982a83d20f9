"""What changes who is served. None of it is cached: each acts on the live record as it stands."""

from mera.core.artifacts import Artifact
from mera.release.controller import Releases
from mera.release.monitor import watch
from mera.release.patience import give_up_on_mlflow_soon
from mera.tasks.task import task
from mera.workload.folder import Workload


@task
def step_canary(workload: Workload) -> str:
    give_up_on_mlflow_soon()
    return watch(workload)


@task  # Never retried: a second try could take away a second version.
def roll_back(workload: Workload, reason: str, to_teacher: bool, version: int | None, artifact: Artifact) -> str:
    give_up_on_mlflow_soon()
    return Releases(workload, artifact=artifact).rollback(reason, to_teacher=to_teacher, version=version).text
