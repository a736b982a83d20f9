"""The launcher, with shell scripts as its services."""

from infra.compose import Service
from infra.stack import Stack


def service(name, script, healthy_with, needs=()):
    return Service(name, ["sh", "-c", script], {}, None, ["test", "-e", healthy_with], list(needs), [], "SIGTERM")


def test_a_service_that_ends_while_another_is_still_starting_is_started_again(tmp_path, monkeypatch):
    head = "[ -e up ] && touch again && exec sleep 60; touch up; until [ -e asked ]; do sleep 0.05; done; exit 3"
    scripts = service("head", head, "up"), service("worker", "touch asked; exec sleep 60", "again", ["head"])
    replaced = {"PROGRAMS": {}, "_POLL_SECONDS": 0.05, "_START_SECONDS": 20}
    for name, value in (replaced | {"services": lambda _: {one.name: one for one in scripts}}).items():
        monkeypatch.setattr(f"infra.stack.{name}", value)
    said = []
    with Stack({"STACK_ROOT": str(tmp_path), "STACK_RAY_DIR": str(tmp_path / "ray")}, say=said.append):
        assert said == ["head is ready.", "head ended with code 3. Starting it again.", "worker is ready."]
