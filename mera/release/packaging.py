"""A state as an MLflow model: its signature, its input example and its requirements."""

import re
from importlib import metadata
from pathlib import Path

import mlflow.pyfunc
from mlflow.models import Model, ModelSignature
from mlflow.types.schema import AnyType, Array, ColSpec, Schema

from mera.runtime.state import State, open_state
from mera.tiers.protocol import DECODER, ENCODER

HOW_TO_INSTALL = (
    "mera-ops is not on PyPI. Before the model's other requirements, install it from a clone of mera's repository "
    "with `pip install .`"
)
_EXAMPLE = {"model": "example-model", "messages": [{"role": "user", "content": "Where is my order?"}]}
"""Made up, since `mera forget` does not reach MLflow."""
_ALWAYS = ("httpx", "huggingface-hub", "mlflow", "numpy", "safetensors", "scipy", "tokenizers")
_TORCH = ("torch", "transformers")
_BY_TIER = {ENCODER: ("onnxruntime",), DECODER: (*_TORCH, "jinja2", "onnx", "onnxruntime", "peft")}


def save_model(folder: Path, state: Path, plugin_paths: list[Path]) -> None:
    """Everything is stated, so that MLflow neither loads the model nor infers anything."""
    mlflow.pyfunc.save_model(
        str(folder),
        loader_module="mera.release.pyfunc",
        data_path=str(state),
        code_paths=[str(path) for path in plugin_paths] or None,
        mlflow_model=Model(signature=_signature()),
        input_example=[_EXAMPLE],
        pip_requirements=requirements_of(open_state(state)),
    )
    listed = folder / "requirements.txt"
    listed.write_text(f"# {HOW_TO_INSTALL}\n{listed.read_text(encoding='utf-8')}\n", encoding="utf-8")


def _signature() -> ModelSignature:
    inputs = [
        ColSpec(Array(AnyType()), "messages"),
        ColSpec("string", "model", required=False),
        ColSpec(Array(AnyType()), "tools", required=False),
        ColSpec(AnyType(), "tool_choice", required=False),
        ColSpec(AnyType(), "response_format", required=False),
    ]
    outputs = [
        ColSpec("string", "served_by"),
        ColSpec("string", "tier", required=False),
        ColSpec("string", "reason", required=False),
        ColSpec(AnyType(), "message", required=False),
    ]
    signature = ModelSignature(Schema([*inputs]), Schema([*outputs]))
    # MLflow drops every field that a signature does not name, and a state must see one to decline it. This mark, which
    # is stored in MLmodel, is how MLflow knows a model that checks its own input.
    signature._is_signature_from_type_hint = True
    return signature


def requirements_of(state: State) -> list[str]:
    """mera, its own dependencies, and what the tiers that are on import."""
    own = (re.split(r"[^\w.-]", one)[0] for one in metadata.requires("mera-ops") or () if "extra ==" not in one)
    names = {"mera-ops", *own, *_ALWAYS}
    for spec in state.tiers_on:
        names.update(_BY_TIER.get(spec.name, ()), _TORCH if spec.router.embedder else ())
    return [_pinned(name) for name in sorted(names)]


def _pinned(name: str) -> str:
    """Without a build's own suffix, such as `+cpu`, which an index would not have."""
    try:
        return f"{name}=={metadata.version(name).partition('+')[0]}"
    except metadata.PackageNotFoundError:  # A gateway with a remote decoder registers an edited prompt's version.
        return name
