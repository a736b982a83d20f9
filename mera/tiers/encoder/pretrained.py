"""Which pretrained encoder a log gets, and its export, which a workload makes once."""

import re
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tokenizers import Tokenizer

from mera.core.private import make_folders
from mera.core.values import digest, file_digest
from mera.models.pinning import BaseModelRef, pin_model
from mera.tiers.encoder.bert import export_bert
from mera.tiers.encoder.kind import EncoderSettings
from mera.tiers.encoder.vectors import TOKENIZER_FILE, frame_of, open_tokenizer

ENGLISH = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
FROZEN = "frozen.onnx"
_EXPORT = 1
"""Raise it when `Backbone`, and so `export_bert`, computes something else."""
_FOREIGN_SHARE = 0.15
_WORDS = re.compile(r"[^\W\d_]+")


def pin_encoder(settings: EncoderSettings, root: Path, texts: Sequence[str]) -> BaseModelRef:
    """`texts` are a sample of what users wrote."""
    if settings.model:
        return pin_model(settings.model, settings.revision, root, "encoder")
    english = pin_model(ENGLISH, "main", root, "encoder")
    tokenizer = open_tokenizer(english.folder())
    is_foreign = sum(not _is_english(text, tokenizer) for text in texts) > _FOREIGN_SHARE * len(texts)
    return pin_model(MULTILINGUAL, "main", root, "encoder") if is_foreign else english


def _is_english(text: str, tokenizer: Tokenizer) -> bool:
    """Whether half of its letters are in words that an English vocabulary has whole. Names and ids don't count."""
    words = [word for word in _WORDS.findall(text) if not (word.isascii() and word[0].isupper())]
    known = (word for word in words if word.isascii() and tokenizer.token_to_id(word.lower()) is not None)
    return 2 * sum(map(len, known)) >= sum(map(len, words))


def exported(base: BaseModelRef, cache: Path) -> Path:
    """A folder with the model in ONNX and its tokenizer. Its name ends in a hash of them."""
    name = f"encoder-{digest([base.model_dump(), _EXPORT])}"
    for folder in cache.glob(f"{name}-*"):
        if folder.name == f"{name}-{_hash(folder)}":
            return folder
        shutil.rmtree(folder)
    make_folders(cache)
    with tempfile.TemporaryDirectory(dir=cache, prefix=".") as scratch:
        (folder := Path(scratch, name)).mkdir(0o700)
        shutil.copyfile((source := base.folder()) / TOKENIZER_FILE, folder / TOKENIZER_FILE)
        frame_of(open_tokenizer(folder))
        if not export_bert(source, folder / FROZEN):
            from mera.tiers.encoder.network import Backbone  # It imports torch.

            Backbone(source).export(folder / FROZEN)
        return folder.rename(cache / f"{name}-{_hash(folder)}")


def _hash(folder: Path) -> str:
    return digest([file_digest(path) for path in sorted(folder.iterdir())])
