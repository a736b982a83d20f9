"""What low precision costs: the same held-out answers, scored in each pair of training's and serving's precisions."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import torch

from benchmarks.speed_sides import isolated
from benchmarks.speed_train import precisions
from mera.core.values import Json
from mera.models.weights import is_native, load_base
from mera.tiers.decoder.engine.adapting import merge_adapter
from mera.tiers.decoder.engine.passes import in_int8, trees_for
from mera.tiers.decoder.train.packing import score_rows
from mera.tiers.decoder.train.tokenized import Example

_EXAMPLES, _ROW_NODES = 400, 300


def compare(base: Path, adapters: Path, unseen: Sequence[Example]) -> Json:
    """`won` and `lost` count answers against float32 throughout. Chance alone makes them about equal."""
    pairs = [(trained, "float32") for trained in precisions()] + [(precisions()[-1], "int8")] * is_native(torch.int8)
    figures: Json = {}
    reference: list[bool] = []
    for trained, served in pairs:
        (exact, loss), _ = isolated(_score, base, adapters / trained, unseen[:_EXAMPLES], served == "int8")
        reference = reference or exact
        changes = [now - before for now, before in zip(exact, reference, strict=True)]
        figures[f"{trained} then {served}"] = {
            "right": fmean(exact),
            "loss": loss,
            "won": changes.count(1),
            "lost": changes.count(-1),
        }
    return {"held_out": figures | {"answers": len(reference)}}


@torch.inference_mode()
def _score(base: Path, adapter: Path, examples: Sequence[Example], is_int8: bool) -> tuple[list[bool], float]:
    network = merge_adapter(load_base(base), adapter)
    if not (trees := in_int8(network, examples[0].inputs) if is_int8 else trees_for(network)):
        raise RuntimeError("This student does not run in that precision.")
    rows = list(score_rows(network, examples, trees, _ROW_NODES))
    return [hit for row in rows for hit in row.exact], fmean(loss for row in rows for loss in row.losses.tolist())
