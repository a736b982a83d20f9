"""One request at a time, against llama.cpp's server on the same merged weights, in float32 and at 8 bits."""

import asyncio
import json
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from statistics import fmean, median

import psutil
import torch

from benchmarks.running import free_port, serving
from benchmarks.speed_replay import LIMITS, merged
from benchmarks.speed_sides import as_a_gateway, isolated, share_equal
from benchmarks.speed_traffic import Prompts
from mera.core.values import Json
from mera.models.tokens import ChatTokenizer
from mera.models.weights import backend_name, is_native
from mera.tiers.decoder.backends.local import LocalModel
from tests.unit.tiers.decoder.llama import convert_base

_PROGRAM = "llama-server"
_WARM_UP, _TIMED = 6, 21
_SETTLE_SECONDS = 0.1
_INSTRUCTIONS = {"avx2": "AVX2", "avx512_f": "AVX512", "avx512_vnni": "AVX512_VNNI"}
_FLASH = ("--flash-attn on", "--flash-attn off")
# Its default n-grams are about as long as a whole answer, and would never match.
_SPECULATION = (
    "--spec-type ngram-simple --spec-ngram-simple-size-n 2 --spec-ngram-simple-size-m 4",
    "--spec-type ngram-mod --spec-ngram-mod-n-match 2 --spec-ngram-mod-n-min 1 --spec-ngram-mod-n-max 4",
    "--spec-type ngram-cache --spec-draft-n-max 4",
)


@dataclass(frozen=True)
class Server:
    process: psutil.Process
    port: int

    def complete(self, prompt: list[int]) -> tuple[Json | None, float]:
        """The reply and its seconds. It is asked for no log-probabilities, though mera works them out.

        The server gives no reply if the answer that it has decoded is not valid UTF-8.
        """
        body = {"prompt": prompt, "n_predict": LIMITS.answer_tokens, "cache_prompt": True, "return_tokens": True}
        body |= {"samplers": ["top_k"], "top_k": 1, "temperature": 0}
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            connection.connect()
            started = time.perf_counter()
            connection.request("POST", "/completion", json.dumps(body).encode(), {"Content-Type": "application/json"})
            response = connection.getresponse()
            text, seconds = response.read(), time.perf_counter() - started
        if response.status == 500 and b"Failed to parse input" in text:
            return None, seconds
        if response.status != 200:
            raise RuntimeError(f"{_PROGRAM} answered {response.status}: {text[:300]!r}")
        return json.loads(text), seconds

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Its idle threads spin. Telling them not to would slow it down."""
        self.process.suspend()
        try:
            yield
        finally:
            self.process.resume()


def compare(base: Path, adapter: Path, prompts: Prompts) -> Json:
    if not (program := shutil.which(_PROGRAM)):
        return {"serving": {"skipped": f"{_PROGRAM} is not on PATH. Build llama.cpp on this machine."}}
    prompts = prompts.first(_WARM_UP + _TIMED)
    with tempfile.TemporaryDirectory() as scratch:
        isolated(write_model, base, adapter, model := Path(scratch) / "merged.gguf")
        _require_native(model)
        ratio, figures = _compare_on(base, adapter, prompts, model, backend_name())
        found = {"serve_vs_llama_cpp": ratio, "serving": figures}
        if is_native(torch.int8):
            quantize, rounded = Path(program).resolve().with_name("llama-quantize"), model.with_name("q8.gguf")
            subprocess.run([quantize, model, rounded, "Q8_0"], check=True, capture_output=True)
            ratio, figures = _compare_on(base, adapter, prompts, rounded, backend_name(torch.int8))
            found |= {"serve_vs_llama_cpp_8_bits": ratio, "serving_8_bits": figures}
    return found


def _require_native(model: Path) -> None:
    """conda-forge's build uses only SSE3, and is several times slower than one that anybody would serve with."""
    log = model.with_suffix(".log")
    with started(model, f"--log-file {log}"):
        pass
    for ours, theirs in _INSTRUCTIONS.items():
        if torch.cpu.get_capabilities().get(ours) and f" {theirs} = 1" not in log.read_text(errors="replace"):
            raise RuntimeError(f"{_PROGRAM} was built without {theirs}. Build llama.cpp on this machine.")


def _compare_on(base: Path, adapter: Path, prompts: Prompts, model: Path, backend: str) -> tuple[float, Json]:
    tokenizer = ChatTokenizer(base)
    probed = _probe(model, [tokenizer.prompt(chat) for chat in prompts.first(_WARM_UP).chats()])
    flags = min(probed, key=probed.__getitem__)
    figures, our_mb = as_a_gateway(_alternate, base, adapter, prompts, model, flags, backend)
    ours, theirs = figures["mera"], figures["llama_cpp"]
    ours["peak_mb"] = our_mb
    theirs |= {"flags": flags, "probed_mean_seconds": probed}
    return theirs["median_seconds"] / ours["median_seconds"], figures


def write_model(base: Path, adapter: Path, path: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        merged(base, adapter).save_pretrained(folder)
        shutil.copy(base / "tokenizer.json", folder)
        convert_base(Path(folder), path)


@contextmanager
def started(model: Path, flags: str) -> Iterator[Server]:
    # One slot keeps the last prompt, which is the best match here. The cache in RAM would only add copying.
    command = [_PROGRAM, "--model", model, "--host", "127.0.0.1", "--port", port := free_port(), "--offline"]
    command += ["--threads", torch.get_num_threads(), "--ctx-size", 2048, "--parallel", 1, "--cache-ram", 0]
    with serving([*command, *flags.split()], port, "/health", quiet=True) as process:
        yield Server(process, port)


def _probe(model: Path, rows: Sequence[list[int]]) -> dict[str, float]:
    """Mean seconds with flash attention and without, then with each kind of speculation on top of the better."""

    def mean_seconds(flags: str) -> float:
        with started(model, flags) as server:
            return fmean([server.complete(row)[1] for row in rows][1:])

    probed = {flags: mean_seconds(flags) for flags in _FLASH}
    flash = min(probed, key=probed.__getitem__)
    offered = subprocess.run([_PROGRAM, "--help"], capture_output=True, text=True, check=True).stdout
    for flags in _SPECULATION:
        if all(word in offered for word in flags.split()):
            try:
                probed[f"{flash} {flags}"] = mean_seconds(f"{flash} {flags}")
            except (RuntimeError, OSError) as error:
                print(f"  {_PROGRAM} failed with {flags}: {error}", flush=True)
    return probed


def _alternate(base: Path, adapter: Path, prompts: Prompts, model: Path, flags: str, backend: str) -> Json:
    tokenizer, student = ChatTokenizer(base), LocalModel(base, adapter, LIMITS, backend=backend)
    if student.backend != backend:
        raise RuntimeError(f"The student runs on {student.backend}, and not on {backend}.")
    ours, theirs, their_mb, our_mb = [], [], 0.0, 0.0

    async def run(server: Server) -> None:
        nonlocal their_mb, our_mb
        try:
            for chat in prompts.chats():
                with server.frozen():
                    began = time.perf_counter()
                    ours.append((await student.complete(chat), time.perf_counter() - began))
                    await asyncio.sleep(_SETTLE_SECONDS)  # For our own threads to stop spinning.
                theirs.append(server.complete(tokenizer.prompt(chat)))
                their_mb = max(their_mb, server.process.memory_info().rss / 1e6)
                our_mb = max(our_mb, psutil.Process().memory_info().rss / 1e6)
        finally:
            await student.close()

    with started(model, flags) as server:
        asyncio.run(run(server))
    timed = [(*our, *their) for our, their in zip(ours, theirs, strict=True)][_WARM_UP:]
    answers, our_seconds, replies, their_seconds = zip(*(row for row in timed if row[2]), strict=True)
    texts = [tokenizer.decode([t for t in reply["tokens"] if t != tokenizer.terminator]) for reply in replies]
    timings = [reply["timings"] for reply in replies]
    return {
        "requests": len(answers),
        "dropped_as_invalid_utf8": len(timed) - len(answers),
        "identical_answers": share_equal([answer.text for answer in answers], texts),
        "finished_answers": fmean(answer.finished for answer in answers),
        "prompt_tokens": fmean(answer.input_tokens for answer in answers),
        "answer_tokens": fmean(answer.output_tokens for answer in answers),
        "mera": {"median_seconds": median(our_seconds), "mean_seconds": fmean(our_seconds), "resident_mb": our_mb},
        "llama_cpp": {
            "median_seconds": median(their_seconds),
            "mean_seconds": fmean(their_seconds),
            "median_seconds_without_http": median(t["prompt_ms"] + t["predicted_ms"] for t in timings) / 1000,
            "cached_prompt_tokens": fmean(t.get("cache_n", 0) for t in timings),
            "accepted_draft_tokens": fmean(t.get("draft_n_accepted", 0) for t in timings),
            "peak_mb": their_mb,
        },
    }
