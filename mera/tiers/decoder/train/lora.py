"""A student with an adapter that is being trained."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
from peft import LoraConfig, get_peft_model

from mera.core.errors import InputError
from mera.models.tokens import ChatTokenizer
from mera.models.weights import backend_name, is_native, load_base
from mera.tiers.decoder.adapter import Probe, probe_prompts
from mera.tiers.decoder.engine.adapting import attach_adapter, read_probe
from mera.tiers.decoder.engine.fused import FusedTrees
from mera.tiers.decoder.engine.passes import trees_for
from mera.tiers.decoder.train.packing import ROW_NODES

R = TypeVar("R")

# LoRA+: B starts at zero and has further to go than A, and the adapter learns sooner when B moves faster.
_SPEEDS = {"lora_A": 1, "lora_B": 10}
_MOST_PACKED = 600_000_000
"""Parameters. Packing for both directions takes two more copies of them."""


class Learner:
    """`start` is the folder of an adapter to go on from, or the rank of a new one."""

    def __init__(self, base: Path, start: Path | int, seed: int, *, low_precision: bool = False) -> None:
        torch.manual_seed(seed)
        network = load_base(base)
        self.tokenizer = ChatTokenizer(base)
        self._prompts = probe_prompts(self.tokenizer)
        self._bare = read_probe(network, self._prompts)
        self.model: Any  # Left in eval mode: dropout would make shared prefixes differ.
        if isinstance(start, Path):
            self.model = attach_adapter(network, start)
        else:
            self.model = get_peft_model(network, LoraConfig(r=start, lora_alpha=2 * start, target_modules="all-linear"))
        self.trees, self.backend = trees_for(network), backend_name()
        if isinstance(self.trees, FusedTrees) and network.num_parameters() <= _MOST_PACKED:
            products = torch.bfloat16 if low_precision and is_native(torch.bfloat16) else network.dtype
            self.trees.pack(products, keep_network=True)
            self.backend = backend_name(products)
        self.row_nodes = ROW_NODES[network.device.type]
        self.weights = {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}
        groups = [
            {"params": [weight for name, weight in self.weights.items() if f".{matrix}." in name], "speed": speed}
            for matrix, speed in _SPEEDS.items()
        ]
        self.optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), weight_decay=0.0, fused=True)

    def within_memory(self, accumulate: Callable[[], R]) -> R:
        """If the GPU runs out of memory, a step's gradients are computed again, and from then on, in smaller rows."""
        while True:
            try:
                return accumulate()
            except torch.OutOfMemoryError:
                if not (self.trees and self.row_nodes):
                    raise InputError(
                        "One example is too much for the GPU's memory. Lower student.max_prompt_tokens, or choose a "
                        "smaller student.model."
                    ) from None
            # Outside the handler, whose traceback holds the failed pass's tensors.
            self.row_nodes = self.row_nodes // 2 if self.row_nodes > 64 else 0
            self.optimizer.zero_grad()
            torch.cuda.empty_cache()

    def step(self, learning_rate: float) -> bool:
        """Apply and clear the gradients. False where they were not finite, and so changed nothing."""
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate * group["speed"]
        if finite := bool(torch.nn.utils.clip_grad_norm_(self.weights.values(), 1.0).isfinite()):
            self.optimizer.step()
        self.optimizer.zero_grad()
        return finite

    def save(self, output: Path) -> Probe:
        """Write a PEFT adapter. The probe lets whoever loads it see that it answers as it did here."""
        self.model.save_pretrained(output, save_embedding_layers=False)
        return Probe(prompts=self._prompts, bare=self._bare, adapted=read_probe(self.model, self._prompts))
