"""The Llama family's forward pass as one ONNX graph with 8-bit products, for serving on a CPU.

A decoding step waits on memory for the weights, and on Python for each operation. This has a quarter of the bytes, and
one call. The graph is built as the model loads, so a state stores only its adapter.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from onnx import TensorProto, helper, numpy_helper

from mera.models.sessions import open_session
from mera.models.threads import dismiss_helpers
from mera.models.weights import is_native
from mera.tiers.decoder.engine.prefixes import SlotPool
from mera.tiers.decoder.engine.tree import Pass, attention_bias

_CONTRIB = "com.microsoft"
_MIXED_INPUTS = 64
_LEVELS = 127
MOST_PARAMETERS = 1_800_000_000
"""An ONNX model in memory holds under 2 GB."""


class Int8Trees:
    """`network` is in float32, with its adapter merged, and is one that `FusedTrees` runs."""

    device = torch.device("cpu")
    batch_tokens = 1024  # Its attention is dense.

    @torch.no_grad()
    def __init__(self, network: Any) -> None:
        config, body = network.config, network.model
        self._embeddings, self._rotary = body.embed_tokens.weight.detach(), body.rotary_emb
        self._group = config.num_attention_heads // config.num_key_value_heads
        self._no_rows = torch.empty(0, body.layers[0].self_attn.k_proj.out_features)
        self._memories = [f"{kind}{index}" for index in range(len(body.layers)) for kind in ("keys", "values")]
        graph, hidden = _Graph(), "embedded"
        for index, layer in enumerate(body.layers):
            attended = _attend(graph, hidden, layer, index, config.num_key_value_heads)
            if layer is body.layers[-1]:  # No later layer reads the other rows.
                hidden, attended = (graph.add("Gather", rows, "wanted", axis=1) for rows in (hidden, attended))
            hidden = _finish(graph, hidden, attended, layer, config.num_key_value_heads)
        logits = graph.project(hidden, network.lm_head.weight, norm=body.norm)
        floats = ["embedded", "cos", "sin", "bias", *(f"cached_{name}" for name in self._memories)]
        model = graph.serialized(floats, ["cached", "wanted"], [logits, *self._memories])
        self._session = open_session(model, torch.get_num_threads())

    def __call__(self, work: Pass, pool: SlotPool | None = None) -> torch.Tensor:
        pool = pool or SlotPool(len(work.read))
        embedded = self._embeddings[work.tokens][None]
        cos, sin = (part.chunk(2, -1)[0].contiguous() for part in self._rotary(embedded, work.depths[None]))
        # The graph attends to the cached slots, and then to those that it computes.
        (cached,) = torch.isin(work.read, work.written, invert=True).nonzero(as_tuple=True)
        visible = work.visible[:, torch.cat([cached, torch.searchsorted(work.read, work.written)])]
        inputs = {
            "embedded": embedded,
            "cos": cos,
            "sin": sin,
            "bias": attention_bias(visible.repeat_interleave(self._group, 0), torch.float32),
            "cached": work.read[cached],
            "wanted": torch.tensor(work.wanted or [0]),
        }
        feed = {name: tensor.numpy() for name, tensor in inputs.items()}
        memories = [pool.whole(index, self._no_rows).numpy() for index in range(len(self._memories))]
        feed |= {f"cached_{name}": memory[None] for name, memory in zip(self._memories, memories, strict=True)}
        dismiss_helpers()  # They would spin on the cores that ONNX Runtime's threads need.
        logits, *computed = self._session.run(None, feed)
        written = work.written.numpy()
        for memory, rows in zip(memories, computed, strict=True):
            memory[written] = rows[0]
        return torch.from_numpy(logits[0, : len(work.wanted)])


def _attend(graph: "_Graph", hidden: str, layer: Any, index: int, key_heads: int) -> str:
    """The query heads that share a key head become rows of one head, so that no key is copied for them."""
    attention = layer.self_attn
    size, width, wide = attention.head_dim, attention.k_proj.out_features, attention.q_proj.out_features

    def joined(name: str) -> torch.Tensor | None:
        query, *others = (getattr(part, name) for part in (attention.q_proj, attention.k_proj, attention.v_proj))
        return None if query is None else torch.cat([_by_group(query, key_heads, size), *others])

    projected = graph.project(hidden, joined("weight"), joined("bias"), layer.input_layernorm)
    turned, _ = graph.split(projected, [wide + width, width], second=f"values{index}")
    if hasattr(attention, "q_norm"):
        gains = [attention.q_norm.weight.repeat(wide // size), attention.k_norm.weight.repeat(key_heads)]
        heads = graph.normalized(graph.reshape(turned, size), size, attention.q_norm.variance_epsilon)
        turned = graph.add("Mul", graph.reshape(heads, wide + width), torch.cat(gains))
    turned = graph.add("RotaryEmbedding", turned, "cos", "sin", num_heads=(wide + width) // size)
    queries, _ = graph.split(turned, [wide, width], second=f"keys{index}")
    keys, values = (
        graph.add("Concat", graph.add("Gather", f"cached_{name}", "cached", axis=1), name, axis=1)
        for name in (f"keys{index}", f"values{index}")
    )
    operands = graph.reshape(queries, width), keys, values, "", "", "bias"
    attended = graph.add("MultiHeadAttention", *operands, domain=_CONTRIB, num_heads=key_heads, scale=attention.scaling)
    return graph.reshape(attended, wide)


def _finish(graph: "_Graph", hidden: str, attended: str, layer: Any, key_heads: int) -> str:
    out, mlp = layer.self_attn.o_proj, layer.mlp
    weight = _by_group(out.weight.T, key_heads, layer.self_attn.head_dim).T
    hidden = graph.add("Add", hidden, graph.project(attended, weight, out.bias))
    weight = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight])
    bias = None if mlp.up_proj.bias is None else torch.cat([mlp.gate_proj.bias, mlp.up_proj.bias])
    gate, up = graph.split(graph.project(hidden, weight, bias, layer.post_attention_layernorm), [len(weight) // 2] * 2)
    gated = graph.add("Mul", graph.add("QuickGelu", gate, domain=_CONTRIB, alpha=1.0), up)  # At 1, it is SiLU.
    return graph.add("Add", hidden, graph.project(gated, mlp.down_proj.weight, mlp.down_proj.bias))


def _by_group(rows: torch.Tensor, key_heads: int, size: int) -> torch.Tensor:
    """Rows that go by key head and then by the place in its group, the other way round."""
    return rows.reshape(key_heads, -1, size, *rows.shape[1:]).transpose(0, 1).flatten(0, 2)


class _Graph:
    """Values are named by strings, and have the shape [1, rows, width]. An operand may also be a constant."""

    def __init__(self) -> None:
        self._nodes: list[Any] = []
        self._constants: list[TensorProto] = []

    def add(self, operator: str, *operands: Any, outputs: Sequence[str] = (), **attributes: Any) -> str:
        names = [operand if isinstance(operand, str) else self._constant(operand) for operand in operands]
        self._nodes.append(helper.make_node(operator, names, outputs or [f"node{len(self._nodes)}"], **attributes))
        return str(self._nodes[-1].output[0])

    def reshape(self, value: str, width: int) -> str:
        return self.add("Reshape", value, np.array([1, -1, width]))

    def split(self, value: str, widths: list[int], second: str = "") -> tuple[str, str]:
        outputs = f"{value}.0", second or f"{value}.1"
        self.add("Split", value, np.array(widths), outputs=outputs, axis=2)
        return outputs

    def normalized(self, value: str, width: int, epsilon: float) -> str:
        return self.add("RMSNormalization", value, torch.ones(width), epsilon=epsilon)

    def project(self, value: str, weight: Any, bias: torch.Tensor | None = None, norm: Any = None) -> str:
        """A linear layer, after the RMSNorm `norm`. Each row is rounded by its own scale, whatever shares its batch.

        A few of a language model's activations are a hundred times the others, which 8 bits would round to nothing.
        A Hadamard rotation of both operands spreads them out, and leaves the product as it was.
        """
        width = weight.shape[1]
        if norm is not None:
            value, weight = self.normalized(value, width, norm.variance_epsilon), weight * norm.weight
        rotation = _hadamard(math.gcd(width, _MIXED_INPUTS))
        weight = (weight.unflatten(1, (-1, len(rotation))) @ rotation).flatten(1)
        steps = weight.abs().amax(1).clamp_min(torch.finfo().tiny) / _LEVELS
        value = self.reshape(self.add("MatMul", self.reshape(value, len(rotation)), rotation), width)
        largest = self.add("ReduceMax", self.add("Abs", value), np.array([2]))
        step, zero = np.float32(1 / _LEVELS), np.uint8(_LEVELS + 1)
        # A row of zeros is rounded to anything, and then multiplied by zero.
        rounded = self.add("QuantizeLinear", self.add("Div", value, largest), step, zero)
        levels = (weight / steps[:, None]).round().T
        if is_native(torch.int8):
            operands: tuple[Any, ...] = levels.to(torch.int8), step, steps, zero, np.int8(0)
        else:  # The same sums, more slowly. With signed weights they would overflow here.
            operands = (levels + int(zero)).to(torch.uint8), step, steps, zero, zero
        product = self.add("MatMulIntegerToFloat", rounded, *operands, domain=_CONTRIB)
        product = self.add("Mul", product, largest)
        return product if bias is None else self.add("Add", product, bias)

    def serialized(self, floats: Sequence[str], indices: Sequence[str], outputs: Sequence[str]) -> bytes:
        def typed(names: Sequence[str], kind: int) -> list[Any]:
            return [helper.make_tensor_value_info(name, kind, None) for name in names]

        inputs = typed(floats, TensorProto.FLOAT) + typed(indices, TensorProto.INT64)
        graph = helper.make_graph(self._nodes, "student", inputs, typed(outputs, TensorProto.FLOAT), self._constants)
        versions = [helper.make_opsetid("", 23), helper.make_opsetid(_CONTRIB, 1)]
        return bytes(helper.make_model(graph, opset_imports=versions, ir_version=11).SerializeToString())

    def _constant(self, value: Any) -> str:
        array = value.detach().numpy() if isinstance(value, torch.Tensor) else np.asarray(value)
        self._constants.append(numpy_helper.from_array(array, f"constant{len(self._constants)}"))
        return self._constants[-1].name


def _hadamard(size: int) -> torch.Tensor:
    """Orthonormal. `size` is a power of two."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix / math.sqrt(size)
