"""Which model the student is, pinned so that a state always runs on the weights that were judged."""

import shutil
import subprocess
import sys
from pathlib import Path

from pydantic import Field

from mera.core.errors import BrokenStateError, InputError, brief
from mera.core.stored import Record
from mera.core.values import digest, file_digest

CPU_STUDENT = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPU_STUDENT = "Qwen/Qwen3-1.7B"
_TOKENIZER_FILES = ("*.json", "*.jinja", "*.model", "*.txt")
_MODEL_FILES = (*_TOKENIZER_FILES, "*.safetensors")


class Limits(Record, frozen=True):
    prompt_tokens: int
    answer_tokens: int


class StudentSettings(Record, frozen=True):
    model: str = Field(
        CPU_STUDENT,
        min_length=1,
        description="A Hugging Face causal model with a chat template, or a local folder.",
    )
    revision: str = Field("main", description="The model's branch, tag or commit. A state pins the commit.")
    max_prompt_tokens: int = Field(1536, ge=16, description="Longer prompts go to the teacher.")
    max_answer_tokens: int = Field(192, ge=4, description="An answer that runs longer is dropped.")
    low_precision: bool = Field(
        True, description="Judge and serve a new decoder in int8, on a CPU that has instructions for it."
    )

    def limits(self, context_tokens: int) -> Limits:
        """The settings, brought within what the model can hold."""
        answer = min(self.max_answer_tokens, context_tokens // 2)
        return Limits(prompt_tokens=min(self.max_prompt_tokens, context_tokens - answer), answer_tokens=answer)


class BaseModelRef(Record, frozen=True):
    name: str
    revision: str
    """A commit on the Hub, or a hash of a local folder's files. Either covers the tokenizer."""
    local: bool = False

    def folder(self) -> Path:
        """Where the pinned files are, downloading them if need be."""
        if not self.local:
            return _download(self.name, self.revision)
        # A workload that was copied or moved has its own, under the folder where its plug-ins are found.
        parts = Path(self.name).parts
        moved = (Path(root, *parts[start:]) for root in reversed(sys.path) for start in range(1, len(parts)))
        for folder in (*filter(Path.is_dir, moved), Path(self.name)):
            if _folder_digest(folder) == self.revision:
                return folder
        raise BrokenStateError(
            f"The model in {self.name} has changed or gone since this state was judged. "
            "Restore it, or run `mera cycle` again."
        )

    def tokenizer_folder(self) -> Path:
        """As `folder`, but it downloads no weights."""
        return self.folder() if self.local else _download(self.name, self.revision, _TOKENIZER_FILES)


def pin_student(settings: StudentSettings, root: Path) -> BaseModelRef:
    return pin_model(settings.model, settings.revision, root, "student")


def pin_model(name: str, revision: str, root: Path, section: str) -> BaseModelRef:
    """Find the files of the model that a section of the settings names. A relative folder is taken from `root`."""
    local = root / Path(name).expanduser()
    if not local.is_dir() and name.startswith(("/", ".", "~")):
        raise InputError(f"The {section}'s folder {local} does not exist. Correct {section}.model in mera.toml.")
    folder = local.resolve() if local.is_dir() else _download(name, revision, section=section)
    if not (folder / "config.json").exists() or not any(folder.glob("*.safetensors")):
        raise InputError(
            f"The {section} {name} lacks config.json or safetensors weights. "
            f"Set {section}.model to a model that transformers' `save_pretrained` wrote."
        )
    if local.is_dir():
        return BaseModelRef(name=str(folder), revision=_folder_digest(folder), local=True)
    return BaseModelRef(name=name, revision=folder.name)


def local_copy(settings: StudentSettings, root: Path) -> Path | None:
    """The student's folder, if it is on this machine already."""
    if (local := root / Path(settings.model).expanduser()).is_dir():
        return local
    try:
        from huggingface_hub import try_to_load_from_cache

        config = try_to_load_from_cache(settings.model, "tokenizer_config.json", revision=settings.revision)
    except (ImportError, ValueError):
        return None
    return Path(config).parent if isinstance(config, str) else None


def default_student() -> str:
    # Asking the driver spares `mera init` the import of torch.
    if not (program := shutil.which("nvidia-smi")):
        return CPU_STUDENT
    listing = subprocess.run([program, "-L"], capture_output=True, text=True, check=False)
    return GPU_STUDENT if listing.returncode == 0 and "GPU" in listing.stdout else CPU_STUDENT


def _download(name: str, revision: str, files: tuple[str, ...] = _MODEL_FILES, section: str = "student") -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=[*files], ignore_patterns="*/*"))
    except Exception as error:  # The client raises its own, httpx's and the system's errors.
        raise InputError(
            f"The {section} model {name!r} can't be found: it is no local folder, and Hugging Face gave "
            f"“{brief(error)}”. Correct {section}.model in mera.toml, or set HF_TOKEN if the model is gated."
        ) from error


def _folder_digest(folder: Path) -> str:
    return digest({path.name: file_digest(path) for pattern in _MODEL_FILES for path in folder.glob(pattern)})
