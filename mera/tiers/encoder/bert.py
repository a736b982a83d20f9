"""A plain BERT's `Backbone`, written straight to ONNX. Importing torch to trace it takes longer than most fits."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file

_PLAIN = {"hidden_act": "gelu", "position_embedding_type": "absolute", "is_decoder": False}
_OPSET, _IR_VERSION = 20, 9


def save_model(model: onnx.ModelProto, path: Path) -> None:
    """The weights go into a file of their own, which ONNX Runtime maps instead of reading."""
    onnx.save(model, path, save_as_external_data=True, location=f"{path.stem}.weights")


def export_bert(folder: Path, path: Path) -> bool:
    """False, with nothing written, for any other model, and for weights that only transformers can read."""
    config, file = json.loads((folder / "config.json").read_bytes()), folder / "model.safetensors"
    if config.get("model_type") != "bert" or any(config.get(key, usual) != usual for key, usual in _PLAIN.items()):
        return False
    try:
        model = _Bert(config, load_file(file)).model()
    except (FileNotFoundError, KeyError, TypeError):  # They are in shards, under other names, or in bfloat16.
        return False
    save_model(model, path)
    return True


class _Bert:
    """Each step adds nodes, and gives the name of their output."""

    def __init__(self, config: dict[str, Any], weights: dict[str, NDArray[Any]]) -> None:
        self._config, self._weights = config, weights
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[TensorProto] = []

    def model(self) -> onnx.ModelProto:
        layers = [self._embedded("tokens")]
        for number in range(self._config["num_hidden_layers"]):
            layers.append(self._layer(layers[-1], f"encoder.layer.{number}"))
        whole = self._node("ReduceMean", layers[-1], np.array([1]))
        by_token = self._node("Mul", self._node("Add", layers[-1], layers[len(layers) // 2]), np.array(0.5, np.float32))
        rest = self._node("Slice", by_token, np.array([1]), np.array([2**62]), np.array([1]))
        self._nodes.append(helper.make_node("Concat", [whole, rest], ["vectors"], axis=1))
        axes = ["texts", "length"]
        tokens = helper.make_tensor_value_info("tokens", TensorProto.INT64, axes)
        vectors = helper.make_tensor_value_info("vectors", TensorProto.FLOAT, [*axes, self._config["hidden_size"]])
        graph = helper.make_graph(self._nodes, "bert", [tokens], [vectors], self._constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=_IR_VERSION)

    def _embedded(self, tokens: str) -> str:
        table = self._weight("embeddings.word_embeddings.weight").astype(np.float16)
        words = self._node("Cast", self._node("Gather", table, self._node("Abs", tokens)), to=TensorProto.FLOAT)
        places = self._weight("embeddings.position_embeddings.weight")
        places = places + self._weight("embeddings.token_type_embeddings.weight")[0]
        used = self._node("Slice", places, np.array([0]), self._node("Shape", tokens, start=1))
        return self._normed(self._node("Add", words, used), "embeddings")

    def _layer(self, states: str, name: str) -> str:
        heads = self._config["num_attention_heads"]

        def by_head(part: str, order: list[int]) -> str:
            projected = self._linear(states, f"{name}.attention.self.{part}")
            return self._node("Transpose", self._node("Reshape", projected, np.array([0, 0, heads, -1])), perm=order)

        scores = self._node("MatMul", by_head("query", [0, 2, 1, 3]), by_head("key", [0, 2, 3, 1]))
        scores = self._node("Mul", scores, np.array((self._config["hidden_size"] / heads) ** -0.5, np.float32))
        seen = self._node("MatMul", self._node("Softmax", scores), by_head("value", [0, 2, 1, 3]))
        seen = self._node("Reshape", self._node("Transpose", seen, perm=[0, 2, 1, 3]), np.array([0, 0, -1]))
        states = self._added(states, seen, f"{name}.attention.output")
        wide = self._node("Gelu", self._linear(states, f"{name}.intermediate.dense"))
        return self._added(states, wide, f"{name}.output")

    def _added(self, states: str, found: str, name: str) -> str:
        return self._normed(self._node("Add", self._linear(found, f"{name}.dense"), states), name)

    def _linear(self, states: str, name: str) -> str:
        return self._node(
            "Add", self._node("MatMul", states, self._weight(f"{name}.weight").T), self._weight(f"{name}.bias")
        )

    def _normed(self, states: str, name: str) -> str:
        scale, shift = (self._weight(f"{name}.LayerNorm.{part}") for part in ("weight", "bias"))
        return self._node("LayerNormalization", states, scale, shift, epsilon=self._config["layer_norm_eps"])

    def _weight(self, name: str) -> NDArray[np.float32]:
        return self._weights[name].astype(np.float32, copy=False)

    def _node(self, kind: str, *inputs: str | NDArray[Any], **attributes: Any) -> str:
        names = [one if isinstance(one, str) else self._constant(one) for one in inputs]
        self._nodes.append(helper.make_node(kind, names, [output := f"{kind} {len(self._nodes)}"], **attributes))
        return output

    def _constant(self, value: NDArray[Any]) -> str:
        self._constants.append(numpy_helper.from_array(value, name := f"constant {len(self._constants)}"))
        return name
