"""Real models that use many kinds of op: their ONNX files, and seeded inputs of several sizes."""

from __future__ import annotations

import json
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from models import DIRECTORY, VOCABULARY, Feeds

MINILM = "Xenova/all-MiniLM-L6-v2"
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
PIPER = "rhasspy/piper-voices"
PIPER_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"

# Quantized and speech models magnify rounding on inputs unlike those they were trained on, so they get real ones.
SENTENCES = (
    "A compiler turns a model into native code.",
    "The ferry left the harbour at dawn, and by noon the islands had come into view.",
    "How long should bread rest before it is cut?",
)
PHONEMES = ("həlˈoʊ wˈɜːld.", "ðə fˈɛɹi lˈɛft ðə hˈɑːɹbɚ æt dˈɔːn.", "ænd baɪ nˈuːn ðɪ ˈaɪləndz hæd kˈʌm ˌɪntʊ vjˈuː.")  # noqa: RUF001


@dataclass(frozen=True)
class Model:
    feeds: Callable[..., Feeds]
    sizes: tuple[tuple[int, ...], ...]  # Arguments of `feeds`. A model is exported at the first.
    axes: dict[str, dict[int, str]] = field(default_factory=dict)  # The symbolic axes of an exported model's inputs.
    hub_file: tuple[str, str] | None = None
    tolerance: float = 1e-4
    # Names of nodes that turn a last-bit difference of their input into a large one, in any engine.
    chaotic_nodes: str | None = None


def from_hub(repository: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, file, cache_dir=DIRECTORY / "hub"))


def padded(rows: list[list[int]]) -> NDArray[Any]:
    return np.array([row + [0] * (max(map(len, rows)) - len(row)) for row in rows])


def normal(*shape: int, seed: int = 0) -> NDArray[Any]:
    return np.random.default_rng([seed, *shape]).standard_normal(shape, dtype=np.float32)


def tokens(batch: int, length: int, vocabulary: int = VOCABULARY) -> NDArray[Any]:
    return np.random.default_rng([batch, length]).integers(3, vocabulary, (batch, length))


def mask(batch: int, length: int) -> NDArray[Any]:
    """Each row is shorter than the one before it."""
    return (np.arange(length) < np.maximum(length - 2 * np.arange(batch), 1)[:, None]).astype(np.int64)


def text(batch: int, length: int) -> Feeds:
    return {"input_ids": tokens(batch, length), "attention_mask": mask(batch, length)}


def sentences(*numbers: int) -> Feeds:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(from_hub(MINILM, "tokenizer.json")))
    tokenizer.no_padding()
    ids = padded([tokenizer.encode(SENTENCES[number]).ids for number in numbers])
    return {"input_ids": ids, "attention_mask": np.minimum(ids, 1), "token_type_ids": np.zeros_like(ids)}


def translation(batch: int, length: int, target: int) -> Feeds:
    return text(batch, length) | {"decoder_input_ids": tokens(batch, target)}


def continuation(batch: int, length: int, past: int) -> Feeds:
    cache = {f"past.{i}": normal(batch, 12, past, 64, seed=i) for i in range(12)}
    positions = np.tile(np.arange(past, past + length), (batch, 1))
    return text(batch, length) | {"attention_mask": mask(batch, past + length), "position_ids": positions} | cache


def transcription(batch: int, length: int, past: int) -> Feeds:
    frames = 1500
    cache = {
        f"past_key_values.{layer}.{side}.{role}": normal(batch, 6, size if past else 0, 64, seed=2 * layer + i)
        for layer in range(4)
        for side, size in (("decoder", past), ("encoder", frames))
        for i, role in enumerate(("key", "value"))
    }
    return cache | {
        "input_ids": tokens(batch, length),
        "encoder_hidden_states": normal(batch, frames, 384),
        "use_cache_branch": np.array([past > 0]),
    }


def piper_phonemes(*numbers: int) -> Feeds:
    """The scales are the noise, the pace, and the noise of durations."""
    codes = json.loads(from_hub(PIPER, PIPER_VOICE + ".json").read_bytes())["phoneme_id_map"]
    rows = [[codes[sign][0] for sign in "_".join(f"^{PHONEMES[number]}$")] for number in numbers]
    lengths = np.array([len(row) for row in rows])
    return {"input": padded(rows), "input_lengths": lengths, "scales": np.array([0, 1, 0], np.float32)}


def kokoro_phonemes(number: int) -> Feeds:
    codes = json.loads(from_hub(KOKORO, "tokenizer.json").read_bytes())["model"]["vocab"]
    ids = np.array([[codes[sign] for sign in f"${PHONEMES[number]}$"]])
    return {"input_ids": ids, "style": normal(1, 256) / 10, "speed": np.ones(1, np.float32)}


def images(batch: int, height: int, width: int) -> Feeds:
    return {"pixel_values": normal(batch, 3, height, width)}


TEXT_AXES = {"input_ids": {0: "batch", 1: "length"}, "attention_mask": {0: "batch", 1: "length"}}
IMAGE_AXES = {"pixel_values": {0: "batch", 2: "height", 3: "width"}}

MODELS = {
    "whisper-encoder": Model(
        lambda batch: {"input_features": normal(batch, 80, 3000)},
        ((1,), (2,)),
        hub_file=("Xenova/whisper-tiny", "onnx/encoder_model.onnx"),
    ),
    "whisper-decoder": Model(
        transcription,
        ((1, 4, 0), (1, 1, 4), (2, 7, 0), (2, 1, 37)),
        hub_file=("Xenova/whisper-tiny", "onnx/decoder_model_merged.onnx"),
    ),
    "t5": Model(
        translation,
        ((2, 9, 5), (1, 1, 1), (1, 100, 31), (3, 17, 20)),
        TEXT_AXES | {"decoder_input_ids": {0: "batch", 1: "target"}},
    ),
    "distilgpt2": Model(
        continuation,
        ((2, 3, 5), (1, 17, 0), (1, 1, 17), (3, 1, 100)),
        TEXT_AXES
        | {
            "attention_mask": {0: "batch", 1: "total"},
            "position_ids": {0: "batch", 1: "length"},
            "past": {0: "batch", 2: "past"},
        },
    ),
    "detr": Model(images, ((2, 224, 256), (1, 320, 427), (1, 97, 130)), IMAGE_AXES),
    "roberta": Model(text, ((2, 9), (1, 1), (1, 128), (3, 33)), TEXT_AXES),
    "piper": Model(piper_phonemes, ((0,), (2,), (1, 0)), hub_file=(PIPER, PIPER_VOICE)),
    "kokoro": Model(
        kokoro_phonemes,
        ((0,), (1,), (2,)),
        hub_file=(KOKORO, "onnx/model.onnx"),
        # A phase that grows without bound, and the angles of spectral bins that hold only rounding noise.
        chaotic_nodes=r".*/(l_sin_gen/Sin|generator/Transpose_3)",
    ),
    "minilm-quantized": Model(
        sentences,
        ((0,), (1,), (2,), (0, 1, 2)),
        hub_file=(MINILM, "onnx/model_quantized.onnx"),
        tolerance=2e-2,
        # One code that rounds the other way changes all those after it.
        chaotic_nodes=".*QuantizeLinear",
    ),
    "mobilenetv3": Model(images, ((4, 224, 224), (1, 224, 224), (2, 161, 193)), IMAGE_AXES),
    "convnext": Model(images, ((2, 224, 224), (1, 224, 224), (3, 97, 130)), IMAGE_AXES),
    # Tracing fixes the padding and shifting of Swin's windows, and the detector's batch.
    "swin": Model(images, ((2, 224, 224), (1, 224, 224), (3, 224, 224)), {"pixel_values": {0: "batch"}}),
    "fasterrcnn": Model(
        images, ((1, 320, 320), (1, 240, 400), (1, 333, 250)), {"pixel_values": {2: "height", 3: "width"}}
    ),
}


def onnx_file(name: str, *, random_weights: bool) -> Path:
    """Downloaded or exported on first use."""
    if hub_file := MODELS[name].hub_file:
        return from_hub(*hub_file)
    path = DIRECTORY / "coverage" / f"{name}{'.random' if random_weights else ''}.onnx"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, str(Path(__file__).with_name("coverage_export.py")), name, str(path)]
        subprocess.run([*command, *(["--random-weights"] if random_weights else [])], check=True)
    return path
