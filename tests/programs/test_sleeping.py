"""The sleep stage on a real lake, with the model inducer behind a scripted teacher."""

import json

import pytest

from mera.core.errors import InputError
from mera.gate.programs import Slept
from mera.workload.folder import Workload
from mera.workload.plan import Plan
from mera.workload.sleeping import sleep
from tests.episodes.shop import calling
from tests.helpers import write_log
from tests.programs.nursery import play
from tests.teaching.rig import bodies, environment, in_turn

pytestmark = pytest.mark.slow
SETTINGS = """
[student]
model = '{model}'
[gate]
max_quality_drop = 0.5
[programs]
inducer = "model"
"""


def test_the_model_sees_only_the_train_split_and_its_cost_is_charged(tiny, teacher, tmp_path, monkeypatch):
    (tmp_path / "mera.toml").write_text(SETTINGS.format(model=tiny("llama")))
    log = write_log(tmp_path / "log.jsonl", [record for tape in play(range(100)) for record in tape.log_records()])
    Workload.open(tmp_path).ingest([str(log)])
    with pytest.raises(InputError, match=r"Set episodes\.environment"):
        sleep(Plan(Workload.open(tmp_path)))
    monkeypatch.setenv("MERA_EPISODES__ENVIRONMENT", "tests.programs.nursery:scenario")
    with pytest.raises(InputError, match="needs a teacher that a cycle may ask"):
        sleep(Plan(Workload.open(tmp_path)))

    for name, value in (environment(teacher) | {"OPENAI_API_KEY": "key", "MERA_TEACHER__MODEL": "big"}).items():
        monkeypatch.setenv(name, value)
    query = calling("sql", query="SELECT string_agg(tape, ' '), bool_and(playable) FROM tapes")
    teacher.script = in_turn(query, "```python\ndef idle():\n    'Do nothing.'\n```", "Done.")
    plan = Plan(Workload.open(tmp_path))
    with plan.underway():
        slept = plan.once("programs", Slept, lambda: sleep(plan))
        _, paid = plan.spent()

    ((seen, playable),) = json.loads(bodies(teacher)[1]["messages"][-1]["content"])["rows"]
    assert (set(seen.split()), playable) == ({slice.tape_id for slice in plan.data.splits["train"]}, "true")
    assert len(seen.split()) < 100
    assert [list(library.named) for library in slept.libraries] == [["idle"]]
    assert slept.dollars > paid == pytest.approx(3 * (100 * 2.5 + 10 * 10) / 1e6)
