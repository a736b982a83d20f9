"""GRPO on the hard slices, from the adapter that SFT made."""

from mera.core import progress
from mera.core.stored import Record
from mera.core.values import Json
from mera.tasks.stage import stage
from mera.tasks.trial import grpo_trial
from mera.tasks.tuning import on_ray
from mera.train.grpo_settings import Reinforced
from mera.workload.course import Course, Trained
from mera.workload.lessons import practice_for

_STAGE = "Reinforcing the adapter"


class _Result(Record, frozen=True):
    trained: Trained | None = None


@stage()
def reinforce_adapter(course: Course, trained: Trained) -> Trained | None:
    """None where there was nothing to learn from."""
    return course.once("GRPO", _Result, lambda: _reinforce(course, trained)).trained


def _reinforce(course: Course, trained: Trained) -> _Result:
    workload, adapter = course.plan.workload, course.named("reinforced")
    state, slices, prompts = practice_for(course, trained)
    if not slices:
        progress.report(_STAGE, 1, "No slice is both hard and gradable.")
        return _Result()
    settings = course.settings.grpo.model_dump() | {"seed": course.settings.grpo.seed + course.number - 1}
    data: Json = {"state": state, "slices": slices, "prompts": prompts}
    with on_ray(workload, _STAGE, course.settings.services.workers) as trials:
        data |= {"start": trials.place(course.folder(trained.adapter)), "output": trials.place(course.folder(adapter))}
        data |= {"plugins": workload.root, "helpers": (trials.workers - 1, trials.resources)}
        (result,) = trials.run(grpo_trial, data, settings)
        metrics = trials.keep(result, course.folder(adapter))
    done = Reinforced.model_validate_json(metrics["result"])
    progress.report(_STAGE, 1, f"{done.groups:,} prompts, of which {done.groups_dropped:,} gave nothing to learn")
    if not done.updates:
        return _Result()
    state = trained.state.model_copy(update={"adapter_files": metrics["adapter_files"], "probe": done.probe})
    changes = {"state": state, "adapter": adapter, "grpo": done.model_copy(update={"probe": None})}
    return _Result(trained=trained.model_copy(update=changes))
