"""Load a causal model's weights, on the best device that there is."""

import ctypes
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from mera.core.errors import InputError, brief
from mera.core.processes import return_freed_memory

_INSTRUCTIONS = {torch.bfloat16: ("avx512_bf16", "amx_bf16"), torch.int8: ("avx512_vnni", "avx_vnni")}


def best_device() -> tuple[torch.device, torch.dtype]:
    if torch.cuda.is_available():
        # A card from before Ampere can only emulate bf16, which is slower than float32.
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.device("cuda"), torch.bfloat16 if has_bf16 else torch.float32
    return torch.device("cpu"), torch.float32


def backend_name(products: torch.dtype | None = None) -> str:
    """`products` is their precision, where it is not that of the loaded weights."""
    device, dtype = best_device()
    return f"{device.type}/{str(products or dtype).removeprefix('torch.')}"


def is_native(dtype: torch.dtype) -> bool:
    """Whether models run on the CPU, and it has instructions for products in `dtype`, without which they don't pay."""
    capabilities = torch.cpu.get_capabilities()
    return best_device() == (torch.device("cpu"), torch.float32) and any(map(capabilities.get, _INSTRUCTIONS[dtype]))


def serving_backend(low_precision: bool) -> str:
    """What a new decoder asks to be loaded as. Its state records what it got."""
    return backend_name(torch.int8 if low_precision and is_native(torch.int8) else None)


def load_base(folder: Path) -> Any:
    return_freed_memory()
    _keep_freed_memory()
    device, dtype = best_device()
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, output_loading_info=True)
        model, info = loaded
        if info["missing_keys"]:
            raise ValueError(f"{len(info['missing_keys'])} weights are missing")
    except Exception as error:
        raise InputError(
            f"The student in {folder} can't be loaded as a causal model: {brief(error)}. Change student.model."
        ) from error
    return model.to(device).eval()


def _keep_freed_memory() -> None:
    """glibc returns each large tensor's pages to the kernel, and the next step faults them all in again."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        trim_threshold, mmap_threshold = -1, -3
        libc.mallopt(trim_threshold, 2**30)
        libc.mallopt(mmap_threshold, 2**25)
