"""Embeds sentences with all-MiniLM-L6-v2, and prints their similarities and Ferrule's latency beside ONNX Runtime's."""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Tokenizer

import ferrule

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MOST_TOKENS = 256  # The model was trained on no more.
TOLERANCE = 1e-4
SENTENCES = [
    "A cat is sleeping on the sofa.",
    "The kitten naps on the couch.",
    "Compilers turn programs into machine code.",
    "LLVM generates native instructions from source.",
]


def tokenize(sentences: list[str]) -> dict[str, NDArray[np.int64]]:
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(MOST_TOKENS)
    rows = tokenizer.encode_batch(sentences)
    return {
        "input_ids": np.array([row.ids for row in rows]),
        "attention_mask": np.array([row.attention_mask for row in rows]),
        "token_type_ids": np.array([row.type_ids for row in rows]),
    }


def pool(tokens: NDArray[Any], mask: NDArray[Any]) -> NDArray[Any]:
    """The direction of each sentence's mean token."""
    total = (tokens * mask[..., None]).sum(axis=1)
    return np.asarray(total / np.linalg.norm(total, axis=1, keepdims=True))


def median_milliseconds(engines: dict[str, Callable[[], object]]) -> dict[str, float]:
    """The engines take turns, so that a busy machine slows them alike."""
    times: dict[str, list[float]] = {name: [] for name in engines}
    for _ in range(5):
        for name, run in engines.items():
            time.sleep(0.1)  # The other engine's threads spin for a while after a run.
            for _ in range(20):
                start = time.perf_counter()
                run()
                times[name].append(1e3 * (time.perf_counter() - start))
    return {name: statistics.median(samples) for name, samples in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    sentences = parser.parse_args().sentences
    path = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    feeds = tokenize(sentences)
    threads = len(os.sched_getaffinity(0))

    model = ferrule.compile(path, threads=threads)
    tokens = model.run(feeds)["last_hidden_state"]
    print(f"Compiled {REPOSITORY} for {model.report.target} in {model.report.compile_seconds:.2f} s.\n")

    embeddings = pool(tokens, feeds["attention_mask"])
    print("Cosine similarity")
    for row, sentence in zip(embeddings @ embeddings.T, sentences, strict=True):
        print(*(f"{similarity:6.2f}" for similarity in row), " ", sentence)

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    peer = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
    (expected,) = peer.run(["last_hidden_state"], feeds)
    error = np.linalg.norm(tokens - expected) / np.linalg.norm(expected)

    print(f"\nMedian latency for {tokens.shape[0]} x {tokens.shape[1]} tokens on {threads} threads")
    engines: dict[str, Callable[[], object]] = {
        "Ferrule": lambda: model.run(feeds),
        "ONNX Runtime": lambda: peer.run(None, feeds),
    }
    for name, milliseconds in median_milliseconds(engines).items():
        print(f"  {name:<13}{milliseconds:7.2f} ms")
    print(f"\nRelative L2 difference between their outputs: {error:.1e}")
    if not error <= TOLERANCE:
        sys.exit(f"error: that is more than {TOLERANCE}")


if __name__ == "__main__":
    main()
