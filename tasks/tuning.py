"""Run trials on Ray Tune, and bring back what they made."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ray import tune

from mera.core import progress
from mera.core.errors import MeraError
from mera.core.processes import return_freed_memory
from mera.core.values import Json
from mera.storage.store import Place, files_in
from mera.tasks.cluster import Room, able_nodes, ray_cluster, room_for, worker_resources
from mera.workload.folder import Workload


class Trials:
    def __init__(self, workload: Workload, stage: str, scratch: Path, workers: int) -> None:
        self._store, self._stage, self._scratch = workload.store, stage, scratch
        nodes = able_nodes(workload.settings.services)
        self.resources, self.workers = worker_resources(nodes, workers)
        self.at_once = room_for(self.resources, nodes)

    def place(self, path: Path) -> Place:
        return Place(self._store, path)

    def run(self, trainable: Callable[..., None], data: Json, space: Json | None = None, **options: Any) -> list[Any]:
        """`data` are the trainable's arguments after its config. `options` go to `TuneConfig`."""
        watcher = _Progress(self._stage, options.get("num_samples", 1), Room(self.resources, self.workers))
        bundles = tune.PlacementGroupFactory([dict(self.resources)] * self.workers)
        tuner = tune.Tuner(
            tune.with_resources(tune.with_parameters(trainable, **data), bundles),
            param_space=space,
            tune_config=tune.TuneConfig(**options),
            run_config=tune.RunConfig(name="tune", storage_path=str(self._scratch), verbose=0, callbacks=[watcher]),
        )
        results = tuner.fit()
        if watcher.ended < options.get("num_samples", 1):
            raise KeyboardInterrupt  # Tune swallows one, and returns what it has.
        return [results[index] for index in range(len(results))]

    def keep(self, result: Any, folder: Path) -> Json:
        """Fetch the adapter that a finished trial stored as `folder`, and give its last metrics."""
        if result.error or "adapter_files" not in (result.metrics or {}):
            cause = getattr(result.error, "cause", result.error)
            if isinstance(cause, MeraError):
                raise cause
            raise MeraError(f"Training did not finish: {cause or 'it was stopped'}. Ray's logs are in {self._scratch}.")
        self._store.refresh(folder)
        if not files_in(folder):
            raise MeraError("The adapter stayed on the worker that trained it. Set services.store, to share it by S3.")
        return dict(result.metrics)


@contextmanager
def on_ray(workload: Workload, stage: str, workers: int = 1) -> Iterator[Trials]:
    """Each trial gets room for up to `workers`, itself included."""
    progress.report(stage, 0, "starting Ray")
    return_freed_memory()
    scratch = workload.local / "training"
    shutil.rmtree(scratch, ignore_errors=True)  # What the last trials made has been kept by now.
    with ray_cluster(workload.settings.services.ray_address, scratch / "ray"):
        yield Trials(workload, stage, scratch, workers)


class _Progress(tune.Callback):
    def __init__(self, stage: str, trials: int, room: Room) -> None:
        self._stage, self._trials, self._room = stage, trials, room
        self._done: dict[str, float] = {}
        self.ended = 0

    def on_step_end(self, iteration: int, trials: Any, **info: Any) -> None:
        self._room.require()

    def on_trial_result(self, iteration: int, trials: Any, trial: Any, result: Json, **info: Any) -> None:
        self._done[trial.trial_id] = result["share_done"]
        progress.report(self._stage, min(sum(self._done.values()) / self._trials, 0.999), result["detail"])

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self._done[trial.trial_id] = 1
        self.ended += 1

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self.on_trial_complete(iteration, trials, trial)
