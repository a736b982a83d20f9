"""A forward pass of our own for the Llama family, on transformers' weights: fewer and larger operations."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import rms_norm

from mera.models.attention import BlockAttention
from mera.models.prefixes import SlotPool
from mera.models.projections import Projection
from mera.models.tree import Pass

FAMILY = frozenset(("llama", "mistral", "qwen2", "qwen3"))


class FusedTrees:
    """Gradients reach a LoRA adapter, and nothing else."""

    batch_tokens = 4096

    def __init__(self, network: Any) -> None:
        self.device, self._body = network.device, network.model
        self._layers = [_Layer(layer, network.config.num_key_value_heads) for layer in self._body.layers]
        self._head = Projection([network.lm_head])
        self._group = network.config.num_attention_heads // network.config.num_key_value_heads

    def pack(self) -> None:
        """For decoding alone. The network that this was made from can't be run afterwards."""
        for projection in (self._head, *(p for layer in self._layers for p in layer.projections)):
            projection.pack()

    def __call__(self, work: Pass, pool: SlotPool | None = None) -> torch.Tensor:
        hidden: torch.Tensor = self._body.embed_tokens(torch.tensor(work.tokens, device=self.device)).detach()
        cos, sin = (part[0, :, None] for part in self._body.rotary_emb(hidden, work.depths[None].to(self.device)))
        first, second = sin.chunk(2, -1)
        rotation = cos, torch.cat([-first, second], -1)
        attention = BlockAttention(work.visible, work.read, self._group, hidden)
        written, wanted = work.written.to(self.device), torch.tensor(work.wanted, dtype=torch.long, device=self.device)
        for index, layer in enumerate(self._layers):
            queries, memory = layer.project(hidden, rotation)
            memory = memory if pool is None else pool.write(index, written, memory)
            if layer is self._layers[-1] and not work.wanted:  # It only reads on in a long prompt.
                return hidden[:0]
            attended = attention(queries, memory, layer.scale)
            if layer is self._layers[-1]:  # No later layer reads the other rows.
                hidden, attended = hidden[wanted], attended[wanted]
            hidden = layer.finish(hidden, attended)
        return self._head(_normed(hidden, self._body.norm))


class _Layer:
    def __init__(self, layer: Any, key_heads: int) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self._layer, self._key_heads, self._size, self.scale = layer, key_heads, attention.head_dim, attention.scaling
        self._head_norms = [getattr(attention, name) for name in ("q_norm", "k_norm") if hasattr(attention, name)]
        self.projections: Sequence[Projection] = (
            Projection([attention.q_proj, attention.k_proj, attention.v_proj]),
            Projection([attention.o_proj]),
            Projection([mlp.gate_proj, mlp.up_proj]),
            Projection([mlp.down_proj]),
        )

    def project(self, hidden: torch.Tensor, rotation: Sequence[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        """The queries and the memory, in the shapes that attention takes."""
        heads = self.projections[0](_normed(hidden, self._layer.input_layernorm)).unflatten(1, (-1, self._size))
        query_heads = heads.shape[1] - 2 * self._key_heads
        turned, values = heads.split([query_heads + self._key_heads, self._key_heads], 1)
        if self._head_norms:
            parts = turned.split([query_heads, self._key_heads], 1)
            turned = torch.cat([_normed(part, norm) for part, norm in zip(parts, self._head_norms, strict=True)], 1)
        turned = torch.addcmul(turned * rotation[0], turned.roll(self._size // 2, -1), rotation[1])
        queries, keys = turned.split([query_heads, self._key_heads], 1)
        return queries.unflatten(1, (self._key_heads, -1)), torch.stack([keys, values], 1)

    def finish(self, hidden: torch.Tensor, attended: torch.Tensor) -> torch.Tensor:
        _, out, widen, narrow = self.projections
        hidden = out(attended).add_(hidden)
        gate, up = widen(_normed(hidden, self._layer.post_attention_layernorm)).chunk(2, -1)
        return narrow(self._layer.mlp.act_fn(gate) * up).add_(hidden)


def _normed(hidden: torch.Tensor, norm: Any) -> torch.Tensor:
    return rms_norm(hidden, hidden.shape[-1:], norm.weight.detach(), norm.variance_epsilon)
