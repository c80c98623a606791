"""The benchmark models: their ONNX files, exported or downloaded on first use, and seeded inputs for them."""

from __future__ import annotations

import argparse
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Feeds = dict[str, NDArray[Any]]

DIRECTORY = Path(__file__).resolve().parent.parent / ".models"
EXPORTERS = ("dynamo", "script")
VOCABULARY = 30000  # Every text model here has at least this many tokens.


@dataclass(frozen=True)
class Model:
    name: str
    inputs: tuple[str, ...]
    output: str
    sample_shape: tuple[int, ...] | None = None  # One image or spectrogram. Text models have a length instead.
    hub_onnx: str | None = None  # A Hugging Face repository that publishes an ONNX file of it.

    @property
    def is_text(self) -> bool:
        return self.sample_shape is None

    def feeds(self, batch: int = 1, length: int = 128, *, padded: bool = False, seed: int = 0) -> Feeds:
        """With `padded`, every row of the mask ends in zeros, unless it has only one token."""
        random = np.random.default_rng(seed)
        if self.sample_shape is not None:
            return {self.inputs[0]: random.standard_normal((batch, *self.sample_shape), dtype=np.float32)}
        lengths = random.integers(1, max(length, 2), (batch, 1)) if padded else np.full((batch, 1), length)
        text = {
            "input_ids": random.integers(0, VOCABULARY, (batch, length)),
            "attention_mask": (np.arange(length) < lengths).astype(np.int64),
            "token_type_ids": random.integers(0, 2, (batch, length)),
        }
        return {name: text[name] for name in self.inputs}


_BERT_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
_IMAGE = (3, 224, 224)

MODELS = {
    model.name: model
    for model in (
        Model("minilm", _BERT_INPUTS, "last_hidden_state", hub_onnx="Xenova/all-MiniLM-L6-v2"),
        Model("bert", _BERT_INPUTS, "last_hidden_state"),
        Model("gpt2", ("input_ids", "attention_mask"), "last_hidden_state"),
        Model("vit", ("pixel_values",), "logits", _IMAGE),
        Model("resnet18", ("pixel_values",), "logits", _IMAGE),
        Model("resnet50", ("pixel_values",), "logits", _IMAGE),
        Model("whisper", ("input_features",), "last_hidden_state", (80, 3000)),
        Model("mobilenetv2", ("pixel_values",), "logits", _IMAGE),
        Model("convnext", ("pixel_values",), "logits", _IMAGE),
        # No kernel was tuned for these.
        Model("distilbert", ("input_ids", "attention_mask"), "last_hidden_state"),
        Model("mpnet", ("input_ids", "attention_mask"), "last_hidden_state"),
        Model("dinov2", ("pixel_values",), "last_hidden_state", _IMAGE),
        Model("efficientnet", ("pixel_values",), "logits", _IMAGE),
        Model("regnet", ("pixel_values",), "logits", _IMAGE),
        Model("densenet", ("pixel_values",), "logits", _IMAGE),
    )
}


def onnx_file(model: Model, origin: str, *, random_weights: bool = False) -> Path:
    """The file from `origin`, which is an exporter or "hub". Random weights need no network."""
    path = (DIRECTORY / "random" if random_weights else DIRECTORY) / f"{model.name}.{origin}.onnx"
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    if origin == "hub":
        from huggingface_hub import hf_hub_download

        assert model.hub_onnx is not None
        shutil.copyfile(hf_hub_download(model.hub_onnx, "onnx/model.onnx"), path)
    else:
        # A process of its own keeps PyTorch's threads and memory out of the one that measures.
        print(f"exporting {path.name}", file=sys.stderr)
        command = [sys.executable, str(Path(__file__).with_name("export.py")), model.name, origin, str(path)]
        subprocess.run([*command, *(["--random-weights"] if random_weights else [])], check=True)
    return path


def quantized_file(model: Model, path: Path) -> Path:
    """ONNX Runtime's own quantization: dynamic for text, and QDQ for images.

    Weights get 7 bits, since without VNNI both peers would otherwise saturate and give other results.
    """
    from onnxruntime import quantization

    class Samples(quantization.CalibrationDataReader):  # type: ignore[misc]
        remaining = iter([model.feeds(2, seed=seed) for seed in range(2)])

        def get_next(self) -> Feeds | None:
            return next(self.remaining, None)

    target = path.with_name(f"{path.stem}-int8.onnx")
    settings = {"per_channel": True, "reduce_range": True, "weight_type": quantization.QuantType.QInt8}
    if not target.exists() and model.is_text:
        quantization.quantize_dynamic(path, target, op_types_to_quantize=["MatMul"], **settings)
    elif not target.exists():
        quantization.quantize_static(path, target, Samples(), activation_type=quantization.QuantType.QUInt8, **settings)
    return target


def onnx_files(
    names: Iterable[str], origins: Iterable[str], *, random_weights: bool = False
) -> Iterator[tuple[Model, Path]]:
    """Every file that exists for these models and origins."""
    for name in names:
        model = MODELS[name]
        for origin in origins:
            if origin != "hub" or (model.hub_onnx and not random_weights):
                yield model, onnx_file(model, origin, random_weights=random_weights)


def add_selection_arguments(parser: argparse.ArgumentParser, *, origins: Iterable[str]) -> None:
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS), help="default: all")
    parser.add_argument(
        "--origins",
        nargs="+",
        choices=(*EXPORTERS, "hub"),
        default=list(origins),
        help="PyTorch's exporters, or the file on Hugging Face where there is one (default: %(default)s)",
    )
    parser.add_argument("--random-weights", action="store_true", help="download nothing")


def selected_files(arguments: argparse.Namespace) -> Iterator[tuple[Model, Path]]:
    return onnx_files(arguments.models, arguments.origins, random_weights=arguments.random_weights)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_selection_arguments(parser, origins=(*EXPORTERS, "hub"))
    for _, path in selected_files(parser.parse_args()):
        print(path, flush=True)


if __name__ == "__main__":
    main()
