"""An adapter's files, and the name that they go by on a server."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mera.core.values import digest, file_digest

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def hash_adapter(folder: Path) -> dict[str, str]:
    return {name: file_digest(folder / name) for name in (CONFIG, WEIGHTS) if (folder / name).exists()}


def adapter_name(hashes: Mapping[str, str]) -> str:
    """Servers are started with these names, so they can never change."""
    return f"mera-{digest(dict(hashes))}"


def read_weights(folder: Path) -> dict[str, Any]:
    """As NumPy arrays, so that it needs no torch."""
    from safetensors.numpy import load_file

    return load_file(folder / WEIGHTS)


def is_blank(folder: Path) -> bool:
    """Whether the adapter is still as LoRA starts, and so changes nothing."""
    return not any(array.any() for name, array in read_weights(folder).items() if ".lora_B." in name)
