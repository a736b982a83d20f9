"""Users' checks and grades, named as `module:function` and pinned by their module's source."""

import importlib
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mera.core.errors import BrokenStateError, InputError, brief
from mera.core.stored import Record
from mera.core.values import file_digest
from mera.core.verdict import PASS, Verdict


class PluginError(Exception):
    """A verifier raised, or returned something that is no verdict."""


class Plugin(Record, frozen=True):
    name: str
    source_hash: str

    def load(self) -> Callable[..., Verdict]:
        """The function, wrapped so that it gives a verdict or raises PluginError."""
        try:
            function, source = _find(self.name)
        except InputError as error:
            raise BrokenStateError(str(error)) from error
        if file_digest(source) != self.source_hash:
            raise BrokenStateError(
                f"{source} has changed since the gate judged this state with {self.name}. "
                "Restore it, or run `mera cycle` again."
            )

        def guarded(*arguments: Any) -> Verdict:
            try:
                result = function(*arguments)
            except Exception as error:
                raise PluginError(f"{self.name} raised {type(error).__name__}") from error
            if isinstance(result, bool):
                return PASS if result else Verdict("fail", f"{self.name} said no")
            if not isinstance(result, Verdict):
                raise PluginError(f"{self.name} returned {type(result).__name__}, not a Verdict or a bool")
            return result

        return guarded


def search_in(folder: Path) -> None:
    """Let plug-ins be found beside `mera.toml`. It comes last, so a file there can't shadow a library."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def pin_plugin(name: str, parameters: tuple[str, ...]) -> Plugin:
    function, source = _find(name)
    try:
        inspect.signature(function).bind(*parameters)
    except TypeError as error:
        raise InputError(f"{name} must be a function of ({', '.join(parameters)}): {error}.") from error
    return Plugin(name=name, source_hash=file_digest(source))


def _find(name: str) -> tuple[Any, Path]:
    module_name, _, attribute = name.partition(":")
    try:
        module = importlib.import_module(module_name)
        return getattr(module, attribute), Path(inspect.getfile(module))
    except Exception as error:  # Importing runs the user's code.
        raise InputError(
            f"The verifier {name!r} can't be loaded: {brief(error)}. "
            "Name it as module:function, with the module installed or beside mera.toml."
        ) from error
