"""Linear layers that read the same input, run as one, with their LoRA adapters."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import linear

_TYPICAL_ROWS = 32


class Projection:
    """The base weights are frozen. An adapter's are read at each call, so training changes them in place."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self._bases = bases = [getattr(layer, "base_layer", layer) for layer in layers]
        if any(type(base) is not torch.nn.Linear for base in bases):
            raise TypeError("not plain linear layers")
        self._weight = _joined([base.weight for base in bases])
        self._bias = None if bases[0].bias is None else _joined([base.bias for base in bases])
        self._adapters = [_adapter(layer) for layer in layers if hasattr(layer, "lora_A")]
        if self._adapters and len(self._adapters) < len(layers):
            raise TypeError("an adapter on only some of them")

    def pack(self) -> None:
        """Keep the weights in oneDNN's layout. A plain product lays them out anew, which few rows can't pay for."""
        weight = self._weight
        if weight.device.type == "cpu" and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available():
            self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
            for base in self._bases:
                base.weight = None

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        outputs: torch.Tensor
        if self._weight.is_mkldnn:
            outputs = torch.ops.mkldnn._linear_pointwise(inputs, self._weight, self._bias, "none", [], "")
        else:
            outputs = linear(inputs, self._weight, self._bias)
        if not self._adapters:
            return outputs
        down = torch.cat([a * scale for a, _, scale in self._adapters]).to(inputs.dtype)
        up = torch.block_diag(*(b for _, b, _ in self._adapters)).to(inputs.dtype)
        return outputs.addmm_(inputs @ down.T, up.T)


def _joined(weights: Sequence[torch.Tensor]) -> torch.Tensor:
    """The originals become views of the result, so that it takes no more memory."""
    if len(weights) == 1:
        return weights[0].detach()
    joined = torch.cat([weight.detach() for weight in weights])
    for weight, part in zip(weights, joined.split([len(weight) for weight in weights]), strict=True):
        weight.data = part
    return joined


def _adapter(layer: Any) -> tuple[torch.Tensor, torch.Tensor, float]:
    (name,) = layer.lora_A
    return layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name]
