"""Quantizes trained models with `ferrule.quantize`, and measures their agreement on unseen data and their speed."""

from __future__ import annotations

import argparse
import functools
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import ferrule
from measure import Table, add_timing_arguments, clock_for, onnx_session, relative_l2, take_turns
from models import MODELS, Feeds, onnx_file
from samples import crops, sentences

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# The mean and the deviation of the pixels that each was trained on.
NORMALIZATIONS = {"resnet18": IMAGENET, "resnet50": IMAGENET, "vit": ((0.5,) * 3, (0.5,) * 3)}
TEXTS, IMAGES = 256, 64


def images(name: str, count: int, seed: int) -> list[Feeds]:
    mean, deviation = np.array(NORMALIZATIONS[name], np.float32)[..., None, None]
    return [{"pixel_values": image[None]} for image in (crops(count, seed) - mean) / deviation]


def same_top_class(paths: Sequence[Path], unseen: Sequence[Feeds]) -> str:
    models = map(ferrule.compile, paths)
    expected, actual = (np.array([model.run(feeds)["logits"].argmax() for feeds in unseen]) for model in models)
    return f"top class {np.mean(expected == actual):.1%}"


def mean_cosine(paths: Sequence[Path], unseen: Sequence[str]) -> str:
    expected, actual = (ferrule.Embedder(EMBEDDER, onnx=path).encode(unseen) for path in paths)
    return f"cosine {(expected * actual).sum(1).mean():.4f}"


def compare(name: str, arguments: argparse.Namespace, table: Table) -> None:
    model = MODELS[name]
    source = onnx_file(model, "hub" if model.is_text else "dynamo")
    paths = source, source.with_name(f"{name}-calibrated.onnx")
    if model.is_text:
        texts = sentences(TEXTS + arguments.unseen)
        data = list(ferrule.Embedder(EMBEDDER, onnx=source).feeds(texts[:TEXTS]))
        agreement = functools.partial(mean_cosine, paths, texts[TEXTS:])
    else:
        data = images(name, IMAGES, seed=0)
        agreement = functools.partial(same_top_class, paths, images(name, arguments.unseen, seed=1))
    start = time.perf_counter()
    result = ferrule.quantize(source, data, paths[1], max_error=arguments.max_error)
    seconds = time.perf_counter() - start
    exact, quantized = (ferrule.compile(path, threads=arguments.threads) for path in paths)
    session, feeds = onnx_session(paths[1], arguments.threads), model.feeds() if model.is_text else data[0]
    in_peer = relative_l2(session.run([model.output], data[0])[0], exact.run(data[0])[model.output])
    calls = {
        "f32": lambda: exact.run(feeds),
        "int8": lambda: quantized.run(feeds),
        "peer": lambda: session.run(None, feeds),
    }
    times = take_turns(calls, arguments.rounds, arguments.seconds, clock=clock_for(arguments))
    kept = f"{len(result.kept_in_float)} of {len(result.kept_in_float) + len(result.quantized)}"
    cells = (f"{each:.2f}" for each in (*times.values(), times["f32"] / times["int8"]))
    table.row(name, f"{seconds:.0f}", kept, f"{result.error:.3f}", f"{in_peer:.3f}", agreement(), *cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["minilm", "resnet50", "vit"])
    parser.add_argument("--max-error", type=float, default=0.05)
    parser.add_argument("--unseen", type=int, default=300, help="texts or crops")
    add_timing_arguments(parser, seconds=3, rounds=6)
    arguments = parser.parse_args()
    accuracy = "error", "in ONNX Runtime", "on unseen data"
    table = Table("model", "s to quantize", "in float", *accuracy, "f32 ms", "int8 ms", "ONNX Runtime ms", "speed-up")
    for name in arguments.models:
        compare(name, arguments, table)


if __name__ == "__main__":
    main()
