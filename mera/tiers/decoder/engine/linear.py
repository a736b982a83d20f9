"""Frozen linear layers in oneDNN's layout, run together where they read the same input, with their adapters.

A plain product lays the weights out anew at each call, which a few hundred rows can't pay for.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch.nn.functional import linear, rms_norm

Adapter = tuple[torch.Tensor, torch.Tensor, float]
"""LoRA's A and B, and its scale."""
_TYPICAL_ROWS = 32


def can_pack(weight: torch.Tensor) -> bool:
    return weight.device.type == "cpu" and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available()


class Packed:
    """`dtype` is that of the products and the outputs. The norm, and the adapters' own weights, stay in float32."""

    def __init__(
        self,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        norm: Any,
        adapters: Sequence[Adapter],
        dtype: torch.dtype,
    ) -> None:
        width = weight.shape[1]
        # RMSNorm is a division by the length, and then a gain for each input, which the weights can take on.
        self._floor = None if norm is None else torch.tensor(math.sqrt(width * norm.variance_epsilon))
        gain = torch.ones(width) if norm is None else norm.weight.detach() * math.sqrt(width)
        self._forward = _laid_out((weight if norm is None else weight * gain).to(dtype))
        self._bias = None if bias is None else bias.to(dtype)
        self._weights = [*(a for a, _, _ in adapters), *(b for _, b, _ in adapters)]
        self._ranks = _slices([len(a) for a, _, _ in adapters])
        self._columns = _slices([len(b) for _, b, _ in adapters])
        self._gains = torch.cat([scale * gain.expand_as(a) for a, _, scale in adapters] or [gain[None]])

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        if torch.is_grad_enabled() and (self._weights or inputs.requires_grad):
            outputs: torch.Tensor = _Differentiated.apply(self, inputs, *self._weights)  # type: ignore[no-untyped-call]
            return outputs
        return self.forward(inputs)[0]

    def forward(self, inputs: torch.Tensor) -> tuple[torch.Tensor, tuple[Any, ...]]:
        """With what `backward` needs."""
        length = down = up = low = None
        if self._floor is not None:
            length = torch.linalg.vector_norm(inputs, dim=1, keepdim=True).hypot_(self._floor)
            inputs = inputs / length
        rounded = inputs.to(dtype := self._forward.dtype)
        outputs = _product(rounded, self._forward, self._bias)
        if count := len(self._ranks):
            down = torch.cat(self._weights[:count]).mul_(self._gains).to(dtype)
            up = torch.block_diag(*self._weights[count:]).to(dtype)
            outputs.addmm_(low := rounded @ down.T, up.T)
        return outputs, (None if length is None else inputs, rounded, length, down, up, low)

    def backward(self, gradient: torch.Tensor, kept: Sequence[Any], to_inputs: bool) -> list[torch.Tensor | None]:
        """For the inputs, and then for the adapters' weights."""
        inputs, rounded, length, down, up, low = kept
        onward, own = _product(gradient, self._backward, None) if to_inputs else None, []
        if self._ranks:
            to_low = gradient @ up
            to_down, to_up = (to_low.T.contiguous() @ rounded) * self._gains, (low.T.contiguous() @ gradient).float()
            own = [to_down[ranks] for ranks in self._ranks]
            own += [to_up[ranks, columns].T for ranks, columns in zip(self._ranks, self._columns, strict=True)]
            onward = None if onward is None else onward.addmm_(to_low, down)
        if onward is not None and length is not None:
            onward = onward.float()
            onward.addcmul_(inputs, torch.linalg.vecdot(onward, inputs)[:, None], value=-1).div_(length)
        return [onward, *own]

    @cached_property
    def _backward(self) -> torch.Tensor:
        return _laid_out(self._forward.to_dense().T.contiguous())


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, packed: Packed, inputs: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
        outputs, kept = packed.forward(inputs)
        ctx.packed = packed
        ctx.save_for_backward(*kept)
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *ctx.packed.backward(gradient, ctx.saved_tensors, ctx.needs_input_grad[1])


def _slices(sizes: Sequence[int]) -> list[slice]:
    return [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]


def _laid_out(weight: torch.Tensor) -> torch.Tensor:
    packed: torch.Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
    return packed


def _product(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    outputs: torch.Tensor = torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")
    return outputs


class Projection:
    """The base weights are frozen. A trainable adapter's are read at each call, since they change in place."""

    def __init__(self, layers: Sequence[Any], norm: Any = None) -> None:
        """`norm` is the RMSNorm that comes before them."""
        self._norm = norm
        self._bases = bases = [getattr(layer, "base_layer", layer) for layer in layers]
        if any(type(base) is not torch.nn.Linear for base in bases):
            raise TypeError("not plain linear layers")
        self._weight: torch.Tensor | None = _joined([base.weight for base in bases])
        self._bias = None if bases[0].bias is None else _joined([base.bias for base in bases])
        self._adapters = [_adapter(layer) for layer in layers if hasattr(layer, "lora_A")]
        if self._adapters and len(self._adapters) < len(layers):
            raise TypeError("an adapter on only some of them")
        is_frozen = self._adapters and not any(a.requires_grad for a, _, _ in self._adapters)
        self._frozen = self._joined_adapters(self._weight.dtype) if is_frozen else None

    def pack(self, dtype: torch.dtype, *, keep_network: bool) -> None:
        """Where the device allows it. Without `keep_network`, the layers give up their own weights."""
        if self._weight is not None and can_pack(self._weight):
            self._packed, self._weight = Packed(self._weight, self._bias, self._norm, self._adapters, dtype), None
            for base in () if keep_network else self._bases:
                base.weight = None

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        if self._weight is None:
            return self._packed(inputs)
        inputs = inputs if self._norm is None else normed(inputs, self._norm)
        outputs = linear(inputs, self._weight, self._bias)
        if not self._adapters:
            return outputs
        down, up = self._frozen or self._joined_adapters(inputs.dtype)
        return outputs.addmm_(inputs @ down.T, up.T)

    def _joined_adapters(self, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
        down = torch.cat([a * scale for a, _, scale in self._adapters])
        return down.to(dtype), torch.block_diag(*(b for _, b, _ in self._adapters)).to(dtype)


def normed(hidden: torch.Tensor, norm: Any) -> torch.Tensor:
    return rms_norm(hidden, hidden.shape[-1:], norm.weight.detach().to(hidden.dtype), norm.variance_epsilon)


def _joined(weights: Sequence[torch.Tensor]) -> torch.Tensor:
    """The originals become views of the result, so that it takes no more memory."""
    if len(weights) == 1:
        return weights[0].detach()
    joined = torch.cat([weight.detach() for weight in weights])
    for weight, part in zip(weights, joined.split([len(weight) for weight in weights]), strict=True):
        weight.data = part
    return joined


def _adapter(layer: Any) -> Adapter:
    (name,) = layer.lora_A
    return layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name]
