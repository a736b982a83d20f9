"""A state: everything that decides an answer, immutable and named by its content."""

import shutil
import tempfile
from pathlib import Path
from typing import Literal

from mera.core.errors import BrokenStateError, MeraError
from mera.core.stored import Document
from mera.core.values import digest, file_digest
from mera.models.protocol import Model
from mera.models.render import RENDERING
from mera.models.student import BaseModelRef, Limits
from mera.routing.router import OperatingPoint, Router
from mera.skills.book import SkillBook
from mera.verify.verifiers import Verifiers

_FILE, _ADAPTER = "state.json", "adapter"
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")


class State(Document, frozen=True):
    base: BaseModelRef
    adapter_files: dict[str, str]
    """The SHA-256 of each."""
    limits: Limits
    backend: str
    """The device and precision that the gate judged."""
    rendering: int = RENDERING
    decoding: Literal["greedy"] = "greedy"
    skillbook: SkillBook
    verifiers: Verifiers = Verifiers()
    router: Router = Router()
    point: OperatingPoint | None = None
    """None: the student is never tried."""

    def at(self, point: OperatingPoint | None) -> "State":
        return self.model_copy(update={"point": point})

    def load_model(self, adapter: Path) -> Model:
        from mera.models.local import LocalModel

        self.verify(adapter)
        return LocalModel(self.base.folder(), adapter, self.limits)

    def verify(self, adapter: Path) -> None:
        if self.rendering != RENDERING:
            raise BrokenStateError(f"The state renders prompts in form {self.rendering}. Upgrade mera-ops.")
        if hash_adapter(adapter) != self.adapter_files:
            raise BrokenStateError("The adapter is corrupted: its files are not the ones that training wrote.")


def hash_adapter(folder: Path) -> dict[str, str]:
    return {name: file_digest(folder / name) for name in _ADAPTER_FILES if (folder / name).exists()}


def save_state(state: State, adapter: Path, states: Path) -> Path:
    """Write the state to a folder under `states` that is named by its content hash."""
    states.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=states, prefix=".") as scratch:
        draft = Path(scratch) / "state"
        state.save(draft / _FILE)
        adapter_of(draft).mkdir()
        for name in hash_adapter(adapter):
            shutil.copyfile(adapter / name, adapter_of(draft) / name)
        folder = states / _content_hash(draft)
        if folder.exists():  # The same state again. Its files may have been damaged since.
            shutil.rmtree(folder)
        return draft.rename(folder)


def open_state(folder: Path) -> State:
    """Refuses a state whose files no longer match its name."""
    try:
        state = State.load(folder / _FILE)
    except MeraError as error:
        raise BrokenStateError(str(error)) from error
    if _content_hash(folder) != folder.name:
        raise BrokenStateError(f"The state in {folder} was edited after it was judged. Run `mera cycle` again.")
    state.verify(adapter_of(folder))
    return state


def adapter_of(folder: Path) -> Path:
    return folder / _ADAPTER


def _content_hash(folder: Path) -> str:
    # Of the file rather than the object, so that a field added by a later release renames nothing.
    return digest(file_digest(folder / _FILE))
