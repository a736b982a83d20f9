"""A forward pass of our own for the Llama family, on transformers' weights: fewer and larger operations."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import silu

from mera.tiers.decoder.engine.linear import Projection, can_pack, normed
from mera.tiers.decoder.engine.prefixes import SlotPool
from mera.tiers.decoder.engine.tree import BlockAttention, Pass, StackedAttention

FAMILY = frozenset(("llama", "mistral", "qwen2", "qwen3"))


class FusedTrees:
    """Gradients reach a LoRA adapter, and nothing else."""

    batch_tokens = 4096

    def __init__(self, network: Any) -> None:
        if network.config.hidden_act != "silu":
            raise TypeError("its activation is not SiLU")
        self.device, self._body = network.device, network.model
        self._layers = [_Layer(layer, network.config.num_key_value_heads) for layer in self._body.layers]
        self._head = Projection([network.lm_head], self._body.norm)
        self._products = network.dtype
        self._group = network.config.num_attention_heads // network.config.num_key_value_heads

    def pack(self, dtype: torch.dtype = torch.float32, *, keep_network: bool = False) -> None:
        """Faster on a CPU. Keeping the network that this was made from takes a second copy of the weights.

        `dtype` is that of the linear layers. The residual stream stays in float32.
        """
        self._products = dtype if can_pack(self._body.embed_tokens.weight) else self._products
        for projection in (self._head, *(p for layer in self._layers for p in layer.projections)):
            projection.pack(dtype, keep_network=keep_network)

    def __call__(self, work: Pass, pool: SlotPool | None = None) -> torch.Tensor:
        hidden: torch.Tensor = self._body.embed_tokens(torch.tensor(work.tokens, device=self.device)).detach()
        cos, sin = (part[0, :, None] for part in self._body.rotary_emb(hidden, work.depths[None].to(self.device)))
        first, second = sin.chunk(2, -1)
        attention: BlockAttention | StackedAttention
        if (dtype := self._products) != hidden.dtype and StackedAttention.suits(work.visible):
            attention = StackedAttention(work.visible, work.read, self._group, dtype)
        else:
            attention, dtype = BlockAttention(work.visible, work.read, self._group, hidden), hidden.dtype
        rotation = cos.to(dtype), torch.cat([-first, second], -1).to(dtype)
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
        return self._head(hidden)


class _Layer:
    def __init__(self, layer: Any, key_heads: int) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self._key_heads, self._size, self.scale = key_heads, attention.head_dim, attention.scaling
        self._head_norms = [getattr(attention, name) for name in ("q_norm", "k_norm") if hasattr(attention, name)]
        self.projections: Sequence[Projection] = (
            Projection([attention.q_proj, attention.k_proj, attention.v_proj], layer.input_layernorm),
            Projection([attention.o_proj]),
            Projection([mlp.gate_proj, mlp.up_proj], layer.post_attention_layernorm),
            Projection([mlp.down_proj]),
        )

    def project(self, hidden: torch.Tensor, rotation: Sequence[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        """The queries and the memory, in the shapes that attention takes."""
        heads = self.projections[0](hidden).to(rotation[0].dtype).view(len(hidden), -1, self._size)
        query_heads = heads.shape[1] - 2 * self._key_heads
        turned, values = heads.split_with_sizes([query_heads + self._key_heads, self._key_heads], 1)
        if self._head_norms:
            parts = turned.split([query_heads, self._key_heads], 1)
            turned = torch.cat([normed(part, norm) for part, norm in zip(parts, self._head_norms, strict=True)], 1)
        turned = torch.addcmul(turned * rotation[0], turned.roll(self._size // 2, -1), rotation[1])
        queries, keys = turned.split_with_sizes([query_heads, self._key_heads], 1)
        return queries.view(len(hidden), self._key_heads, -1, self._size), torch.stack([keys, values], 1)

    def finish(self, hidden: torch.Tensor, attended: torch.Tensor) -> torch.Tensor:
        _, out, widen, narrow = self.projections
        hidden = hidden + out(attended)
        if (both := widen(hidden)).requires_grad:
            return hidden + narrow(_Gated.apply(both))  # type: ignore[no-untyped-call]
        gate, up = both.chunk(2, -1)
        return hidden + narrow(silu(gate).mul_(up))


class _Gated(torch.autograd.Function):
    """SwiGLU. Its two gradients are written side by side, where autograd would make each and then join them."""

    @staticmethod
    def forward(ctx: Any, both: torch.Tensor) -> torch.Tensor:
        gate, up = both.chunk(2, -1)
        ctx.save_for_backward(both, opened := silu(gate))
        return opened * up

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        both, opened = ctx.saved_tensors
        (gate, up), (to_gate, to_up) = both.chunk(2, -1), (to_both := torch.empty_like(both)).chunk(2, -1)
        torch.mul(gradient, opened, out=to_up)
        torch.ops.aten.silu_backward.grad_input(torch.mul(gradient, up, out=to_gate), gate, grad_input=to_gate)
        return to_both
