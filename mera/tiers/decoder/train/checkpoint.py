"""Training in mid-course, as one safetensors file: the adapter, the optimizer's state, and how far it has got."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from mera.core.curves import Curve
from mera.core.stored import Record, atomic
from mera.tiers.decoder.adapter import Probe

_FORMAT = "1"


class Training(Record, frozen=True):
    """How far training has got."""

    done: float
    steps: int
    examples: int
    loss: float
    """Per answer token, averaged over recent steps."""
    seconds: float
    backend: str
    packed: bool
    held_out_losses: tuple[float, ...] = ()
    """Per answer, at each rung so far."""
    curve: Curve = ()
    """The loss of each step that was taken."""
    knew: dict[str, bool] = {}  # noqa: RUF012
    """Whether it gave a slice's answer when it last met it, least recent first. Left out of each step's report."""
    probe: Probe | None = None
    """Set once training has ended."""

    @property
    def summary(self) -> str:
        return f"{self.examples:,} examples, loss {self.loss:.3f}"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    on_save: Callable[[Path], None] = lambda _: None

    def position(self) -> Training | None:
        """None with no file, or a damaged one: training can always start over."""
        try:
            with safe_open(self.path, "pt") as file:
                noted = file.metadata()
            return Training.model_validate_json(noted["training"]) if noted["format_version"] == _FORMAT else None
        except (OSError, SafetensorError, KeyError, ValueError):
            return None

    def save(self, weights: Mapping[str, torch.Tensor], optimizer: torch.optim.Optimizer, now: Training) -> None:
        tensors = {f"weight/{name}": weight.detach() for name, weight in weights.items()}
        for index, moments in optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer/{index}/{name}": value for name, value in moments.items()}
        with atomic(self.path) as temporary:
            save_file(tensors, temporary, {"format_version": _FORMAT, "training": now.model_dump_json()})
        self.on_save(self.path)

    def restore(self, weights: Mapping[str, torch.Tensor], optimizer: torch.optim.Optimizer) -> Training | None:
        if (position := self.position()) is None:
            return None
        moments: dict[int, dict[str, torch.Tensor]] = {}
        for key, tensor in load_file(self.path).items():
            kind, _, name = key.partition("/")
            if kind == "weight":
                weights[name].detach().copy_(tensor)
            else:
                index, _, moment = name.partition("/")
                moments.setdefault(int(index), {})[moment] = tensor.clone()
        optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
        return position
