"""Times `Embedder` and `Reranker` beside sentence-transformers on texts of mixed length, from strings to results."""

from __future__ import annotations

import argparse
import os
import sys
from typing import Any

import numpy as np
import sentence_transformers
import torch

import ferrule
from measure import Call, Table, add_timing_arguments, clock_for, speed_up, take_turns
from samples import sentences

MODELS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "intfloat/e5-small-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
)
QUERY = "How is an exception handled?"
# Empty, long and not English.
HARD_TEXTS = ["", "a long text " * 400, "Grüße aus Köln", "東京は日本の首都です。", "Привет, мир 🙂"]
TOLERANCE = 1e-4


def engines(name: str, texts: list[str], threads: int) -> dict[str, Call]:
    """The peer has its defaults: it sorts by length too, and takes 32 texts at a time."""
    peer: Any
    if "cross-encoder" in name:
        reranker, peer = ferrule.Reranker(name, threads=threads), sentence_transformers.CrossEncoder(name, device="cpu")
        pairs = [(QUERY, text) for text in texts]
        return {"Ferrule": lambda: reranker.score(QUERY, texts), "peer": lambda: peer.predict(pairs)}
    embedder, peer = (
        ferrule.Embedder(name, threads=threads),
        sentence_transformers.SentenceTransformer(name, device="cpu"),
    )
    return {"Ferrule": lambda: embedder.encode(texts), "peer": lambda: peer.encode(texts)}


def difference(calls: dict[str, Call]) -> float:
    return float(np.abs(calls["Ferrule"]() - calls["peer"]()).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help="hub names. A reranker's has cross-encoder in it")
    parser.add_argument("--texts", type=int, default=1000)
    add_timing_arguments(parser, seconds=0, rounds=2)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    os.environ["RAYON_NUM_THREADS"] = str(arguments.threads)  # Both sides' tokenizer.
    table = Table("Model", "Ferrule, s", "sentence-transformers, s", "Speed-up", "Largest difference", first_width=40)
    for name in arguments.models:
        calls = engines(name, sentences(arguments.texts), arguments.threads)
        # The long text is checked apart, since the peer would pad 31 others to its length.
        error = max(difference(calls), difference(engines(name, HARD_TEXTS, arguments.threads)))
        times = take_turns(calls, arguments.rounds, arguments.seconds, clock=clock_for(arguments))
        table.row(name, *(f"{time / 1e3:.2f}" for time in times.values()), f"{speed_up(times):.2f}x", f"{error:.1e}")
        if not error <= TOLERANCE:
            sys.exit(f"error: that difference is more than {TOLERANCE}")


if __name__ == "__main__":
    main()
