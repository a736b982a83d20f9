"""What a version's run in MLflow shows of its cycle: training curves, the splits, and a child for each attempt."""

import json
import re
from collections.abc import Mapping

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, RunInfo

from mera.core.curves import Curve
from mera.gate.cycles import CycleFacts
from mera.report.schema import Report

_STATUSES = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_CONTEXTS = {"train": "training", "calibrate": "validation", "gate": "evaluation", "report": "testing"}


def log_cycle(client: MlflowClient, run: RunInfo, report: Report, lake: str) -> None:
    """`lake` is the address of the calls."""
    curves = dict(report.curves)
    for facts in (facts for facts in report.cycles if facts.chosen):
        curves |= _decoder_curves(facts)
    client.log_batch(run.run_id, metrics=_metrics(run, curves))
    if report.splits:
        client.log_inputs(run.run_id, _datasets(report, lake))
    _log_children(client, run, report)


def _decoder_curves(facts: CycleFacts) -> dict[str, Curve]:
    return {"decoder.train_loss": facts.training.curve, "decoder.grpo_reward": facts.grpo.curve if facts.grpo else ()}


def _metrics(run: RunInfo, curves: Mapping[str, Curve]) -> list[Metric]:
    """A user's tier names its own curves, and MLflow refuses most punctuation."""
    named = ((re.sub(r"[^\w. -]", "_", key), curve) for key, curve in curves.items())
    return [Metric(key, value, run.start_time, step) for key, curve in named for step, value in curve]


def _datasets(report: Report, lake: str) -> list[DatasetInput]:
    """They name the calls and hold none."""
    return [
        DatasetInput(
            Dataset(
                name=name,
                digest=split.digest,
                source_type="s3" if lake.startswith("s3://") else "local",
                source=json.dumps({"uri": lake}),
                profile=json.dumps({"num_rows": split.calls, "conversations": split.conversations}),
            ),
            [InputTag("mlflow.data.context", _CONTEXTS[name]), InputTag("data_snapshot", split.snapshot)],
        )
        for name, split in report.splits.items()
    ]


def _log_children(client: MlflowClient, parent: RunInfo, report: Report) -> None:
    def log(name: str, chosen: bool, params: Mapping[str, object], curves: Mapping[str, Curve], status: str) -> None:
        tags = {"mlflow.parentRunId": parent.run_id, "chosen": str(chosen).lower()}
        run = client.create_run(parent.experiment_id, tags=tags, run_name=name).info
        client.log_batch(run.run_id, _metrics(run, curves), [Param(key, str(value)) for key, value in params.items()])
        client.set_terminated(run.run_id, _STATUSES[status])

    for number, trial in enumerate(report.trials, 1):
        params = trial.model_dump(include={"rank", "learning_rate", "batch_size"})
        log(f"trial {number}", trial.chosen, params, {"calibrate_loss": tuple(enumerate(trial.losses))}, trial.status)
    for facts in report.cycles:
        figures = {
            "calibrate_accuracy": facts.accuracy,
            "calibrate_cost": facts.cost,
            "forgotten": facts.forgotten,
            "examples_seen": facts.training.examples_seen,
            "loss": facts.training.loss,
            "reward": facts.grpo.last_reward if facts.grpo else None,
        }
        single: dict[str, Curve] = {name: ((0, value),) for name, value in figures.items() if value is not None}
        log(f"cycle {facts.cycle} {facts.after}", facts.chosen, {}, single | _decoder_curves(facts), "finished")
