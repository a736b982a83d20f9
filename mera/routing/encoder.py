"""Sentence embeddings by mean pooling. Only a router that uses them imports this, and with it torch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModel, AutoTokenizer

from mera.models.threads import dismiss_helpers

MAX_TOKENS = 128
"""Stored routers were fitted on this many, so it can never change."""
_BATCH_TOKENS = 1024


class Encoder:
    """On the CPU in full precision wherever it runs, so that serving routes as the gate did."""

    def __init__(self, folder: Path) -> None:
        self._tokenizer: Any = AutoTokenizer.from_pretrained(folder)
        loaded: Any = AutoModel.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
        network, info = loaded
        if missing := [name for name in info["missing_keys"] if not name.startswith("pooler.")]:
            raise ValueError(f"{len(missing)} weights are missing")
        self._network = network.eval()
        self._max_tokens = min(MAX_TOKENS, self._tokenizer.model_max_length)
        self(["A model that loads may still be no text encoder."])

    def __call__(self, texts: Sequence[str], /) -> NDArray[np.float32]:
        """One row of unit length per text."""
        tokens = self._tokenizer(list(texts), truncation=True, max_length=self._max_tokens)["input_ids"]
        # Texts of one length need no padding, so a text's vector doesn't depend on its company.
        by_length: dict[int, list[int]] = {}
        for index, ids in enumerate(tokens):
            by_length.setdefault(len(ids), []).append(index)
        rows: dict[int, NDArray[np.float32]] = {}
        for length, indices in by_length.items():
            size = _BATCH_TOKENS // max(1, length)
            for batch in (indices[start : start + size] for start in range(0, len(indices), size)):
                rows.update(zip(batch, self._pooled([tokens[index] or [0] for index in batch]), strict=True))
        dismiss_helpers()
        return np.stack([rows[index] for index in range(len(texts))])

    @torch.inference_mode()
    def _pooled(self, tokens: list[list[int]]) -> NDArray[np.float32]:
        states = self._network(input_ids=torch.tensor(tokens)).last_hidden_state
        return torch.nn.functional.normalize(states.mean(1), dim=-1).numpy()
