"""The router's features and fitting on RouteLLM's GSM8K and MMLU outcomes, by 5 folds of prompts."""

import argparse
import csv
import json
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from mera.core.chat import Request
from mera.core.errors import MeraError
from mera.core.values import digest
from mera.routing.embedder import load_embedder, pin_embedder
from mera.routing.fit import Examples, fit_router
from mera.routing.router import RoutingSettings, features, latest_text

STUDENT, TEACHER = "mistralai/Mixtral-8x7B-Instruct-v0.1", "gpt-4-1106-preview"
SETS = {"gsm8k": "gsm8k_responses.csv", "mmlu": "responses/*.csv"}
TARGETS = {"gsm8k": 0.65, "mmlu": 0.68}
HEADLINE = "embedding_and_lexical"
FOLDS, RESAMPLES, CHUNK = 5, 1000, 1000


def read_set(folder, pattern):
    """The prompts, and the gain on each: teacher right minus student right."""
    lines = (folder / "contaminated_prompts.jsonl").read_text(encoding="utf-8").splitlines()
    contaminated = {json.loads(line)["eval_prompt"] for line in lines}
    rows = []
    for path in sorted(folder.glob(pattern)):
        with path.open(newline="", encoding="utf-8") as file:
            rows += [row for row in csv.DictReader(file) if row["prompt"] not in contaminated]
    gains = [(row[TEACHER] == "True") - (row[STUDENT] == "True") for row in rows]
    return [row["prompt"] for row in rows], np.array(gains, dtype=float)


def embed(embedder, texts, cache):
    cache.parent.mkdir(parents=True, exist_ok=True)
    keys = {text: digest([embedder.revision, text]) for text in texts}
    with closing(sqlite3.connect(cache)) as db:
        db.execute("create table if not exists vectors (key text primary key, vector blob)")
        known = dict(db.execute("select key, vector from vectors"))
        new = sorted((text for text, key in keys.items() if key not in known), key=len)
        for start in range(0, len(new), CHUNK):
            print(f"Embedding: {start:,} of {len(new):,}", file=sys.stderr)
            chunk = new[start : start + CHUNK]
            vectors = load_embedder(embedder).embed_all(chunk)
            found = {keys[text]: vector.tobytes() for text, vector in zip(chunk, vectors, strict=True)}
            with db:
                db.executemany("insert or replace into vectors values (?, ?)", found.items())
            known |= found
    return [np.frombuffer(known[keys[text]], dtype=np.float32) for text in texts]


def needs_of(prompts, gains, embedder, cache):
    """By method, how much each prompt is thought to need the teacher. No method saw the fold that it scores."""
    requests = [Request({"messages": [{"role": "user", "content": prompt}]}) for prompt in prompts]
    found = [features(request, "") for request in requests]
    vectors = embed(embedder, [latest_text(request) for request in requests], cache)
    lexical = Examples.of(found, 1 - gains, np.ones(len(gains)), [digest(prompt) for prompt in prompts])
    both = lexical.with_embedding(embedder, vectors)
    routers = {"lexical": lexical, "embedding": both.without_features(), HEADLINE: both}

    needs = {name: np.zeros(len(gains)) for name in ("random", "length", "tfidf", *routers)}
    needs["length"][:] = [len(prompt) for prompt in prompts]
    texts = np.array(prompts, dtype=object)
    for fold in lexical.folds(FOLDS):
        tfidf = make_pipeline(TfidfVectorizer(ngram_range=(1, 2), min_df=2), LogisticRegression(max_iter=1000))
        needs["tfidf"][fold] = tfidf.fit(texts[~fold], gains[~fold] > 0).predict_proba(texts[fold])[:, 1]
        for name, examples in routers.items():
            router = fit_router(examples[~fold])
            needs[name][fold] = [-router.score(found[row], vectors[row].tolist()) for row in np.flatnonzero(fold)]
    return needs


def apgr(needs, gains, counts):
    """The area under the share of the gap recovered, against the share of calls to the teacher.

    Each row stands `counts` times. Ties are broken at random in expectation, so equal needs give 0.5.
    """
    level = np.unique(-needs, return_inverse=True)[1]
    calls, gained = np.bincount(level, counts), np.bincount(level, counts * gains)
    return float(calls @ (np.cumsum(gained) - gained / 2) / (calls.sum() * gained.sum()))


def figures_of(name, prompts, gains, needs):
    """Intervals are by a paired bootstrap over prompts."""
    rng, prompt = np.random.default_rng(0), np.unique([digest(text) for text in prompts], return_inverse=True)[1]
    count = prompt.max() + 1
    resampled = {method: np.zeros(RESAMPLES) for method in needs}
    for index in range(RESAMPLES):
        counts = np.bincount(rng.integers(count, size=count), minlength=count)[prompt]
        for method, values in resampled.items():
            values[index] = apgr(needs[method], gains, counts)

    def interval(values):
        return np.quantile(values, [0.025, 0.975]).round(4).tolist()

    figures = {f"prompts_{name}": len(prompts)}
    print(f"{name}: {len(prompts):,} prompts, target {TARGETS[name]}")
    for method, values in resampled.items():
        key = f"apgr_{name}" if method == HEADLINE else f"apgr_{name}_{method}"
        value, (low, high) = apgr(needs[method], gains, np.ones(len(gains))), interval(values)
        figures |= {key: round(value, 4), f"{key}_interval": [low, high]}
        print(f"  {method:<22} {value:.3f}  ({low:.3f} to {high:.3f})", flush=True)
    leads = {f"lead_{name}_over_{m}_interval": resampled[HEADLINE] - resampled[m] for m in ("tfidf", "lexical")}
    return figures | {key: interval(values) for key, values in leads.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--cache", type=Path, default=Path("build/router/embeddings.sqlite"))
    arguments = parser.parse_args()
    folder = arguments.data / "routellm"
    for name, pattern in SETS.items():
        if not any((folder / name).glob(pattern)) or not (folder / name / "contaminated_prompts.jsonl").exists():
            sys.exit(
                f"{folder / name} is incomplete. docs/concepts/router.md gives its source; name its folder with --data."
            )
    try:
        embedder = pin_embedder(RoutingSettings(), Path.cwd())
    except MeraError as error:
        sys.exit(str(error))
    figures = {}
    for name, pattern in SETS.items():
        prompts, gains = read_set(folder / name, pattern)
        figures |= figures_of(name, prompts, gains, needs_of(prompts, gains, embedder, arguments.cache))
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
