"""The command that hands a version's adapter to a completions server."""

import json
import shlex
from pathlib import Path

import click

from mera.cli.session import Session, command
from mera.core.errors import InputError, brief
from mera.core.values import Json

_VLLM_RANKS = (8, 16, 32, 64, 128, 256)


@command
@click.argument("version")
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
def adapter(session: Session, version: str, folder: Path) -> None:
    """Write a version's adapter for vLLM and llama.cpp, named by its content hash."""
    with session.workload() as workload:
        found = (registry := workload.registry()).version(version)
        written, text = write_adapter(workload.fetch(registry, found), folder.resolve())
    session.show({"version": found.number} | written, f"Version {found.number}'s adapter is {text}")


def write_adapter(state_folder: Path, folder: Path) -> tuple[Json, str]:
    """What was written, and how to serve it."""
    from mera.models.adapters import CONFIG, adapter_name
    from mera.models.export import write_gguf, write_peft
    from mera.runtime.state import adapter_of, open_state

    state, source = open_state(state_folder), adapter_of(state_folder)
    name, base, config = adapter_name(state.adapter_files), state.base, state.base.tokenizer_folder()
    peft, gguf, refusal = folder / name, folder / f"{name}.gguf", None
    try:
        write_peft(source, peft)
        write_gguf(source, config, gguf)
    except InputError as error:
        refusal = str(error)
    except OSError as error:
        raise InputError(f"{folder} can't be written: {brief(error)}. Name another folder.") from error

    rank = json.loads((source / CONFIG).read_bytes())["r"]
    pinned = [] if base.local else ["--revision", base.revision]
    max_rank = str(next((size for size in _VLLM_RANKS if size >= rank), rank))
    vllm = ["vllm", "serve", base.name, *pinned, "--host", "127.0.0.1", "--enable-lora", "--max-lora-rank", max_rank]
    llama = ["llama-server", "--model", "BASE.gguf", "--lora", str(gguf), "--cache-ram", "0"]
    for_llama = (
        f"No GGUF file was written. {refusal} llama.cpp must get it as {gguf.name}."
        if refusal
        else f"llama.cpp, where BASE.gguf is {base.name} through its convert_hf_to_gguf.py:\n  {shlex.join(llama)}\n"
        '  In mera.toml, under [remote]: url = "http://127.0.0.1:8080" and reuse_prompts = true'
    )
    text = (
        f"{name}, in {folder}.\n\n{for_llama}\n\n"
        f"vLLM:\n  VLLM_ALLOW_RUNTIME_LORA_UPDATING=True {shlex.join(vllm)}\n"
        f'  In mera.toml, under [remote]: url = "http://127.0.0.1:8000" and adapters_dir = {json.dumps(str(folder))}'
    )
    return {"name": name, "peft": peft, "gguf": None if refusal else gguf, "gguf_refused": refusal}, text
