"""GGUF files for timing: real sizes and each type's real mix of tensors, filled with random valid blocks."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

FOLDER = Path(__file__).parent.parent / ".models"
VOCABULARY = 128256


@dataclass(frozen=True)
class Sizes:
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    is_tied: bool


# Those of Llama 3.2 1B and Llama 3.1 8B.
SIZES = {"1b": Sizes(16, 2048, 8192, 32, 8, is_tied=True), "8b": Sizes(32, 4096, 14336, 32, 8, is_tied=False)}
MIXES = ("Q4_K_M", "Q8_0", "BF16")
# Each scale's place in its block, and a value that gives weights of about 0.02 around 0.
_SCALES = {"Q8_0": {0: 3e-4}, "Q4_K": {0: 1e-4, 2: 7.5e-4}, "Q6_K": {208: 1.5e-5}}


def _tensors(sizes: Sizes, mix: str) -> Iterator[tuple[str, tuple[int, ...], str]]:
    """Q4_K_M gives six bits to the output, and to the values and the way down in half of the layers."""
    usual, finer = ("Q4_K", "Q6_K") if mix == "Q4_K_M" else (mix, mix)
    width, keys, eighth = sizes.width, sizes.width // sizes.heads * sizes.kv_heads, sizes.layers // 8
    yield "token_embd", (VOCABULARY, width), finer if sizes.is_tied else usual
    yield "output_norm", (width,), "F32"
    if not sizes.is_tied:
        yield "output", (VOCABULARY, width), finer
    for layer in range(sizes.layers):
        sensitive = finer if layer < eighth or layer >= 7 * eighth or (layer - eighth) % 3 == 2 else usual
        for name, shape, kind in (
            ("attn_norm", (width,), "F32"),
            ("attn_q", (width, width), usual),
            ("attn_k", (keys, width), usual),
            ("attn_v", (keys, width), sensitive),
            ("attn_output", (width, width), usual),
            ("ffn_norm", (width,), "F32"),
            ("ffn_gate", (sizes.hidden, width), usual),
            ("ffn_up", (sizes.hidden, width), usual),
            ("ffn_down", (width, sizes.hidden), sensitive),
        ):
            yield f"blk.{layer}.{name}", shape, kind


def random_bytes(random: np.random.Generator, shape: tuple[int, ...], kind: str) -> NDArray[Any]:
    if kind == "F32":
        return np.ones(shape, np.float32)
    size, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    rows, depth = shape
    data = random.bit_generator.random_raw(rows * depth // size * block_bytes // 8).view(np.uint8)
    if kind == "BF16":
        data.view(np.uint16)[:] = data.view(np.uint16) & 0x80FF | 0x3C00
    for place, scale in _SCALES.get(kind, {}).items():
        data.view(np.float16)[place // 2 :: block_bytes // 2] = scale
    # A quantizer never writes -128.
    if kind == "Q8_0":
        codes = data.reshape(-1, block_bytes)[:, 2:]
        codes[codes == 128] = 0
    return np.asarray(data.reshape(rows, -1))


def random_file(size: str, mix: str) -> Path:
    path = FOLDER / f"llama-{size}-{mix}.gguf"
    if path.exists():
        return path
    FOLDER.mkdir(exist_ok=True)
    sizes, random = SIZES[size], np.random.default_rng(0)
    writer = gguf.GGUFWriter(path.with_suffix(".partial"), "llama")
    writer.add_block_count(sizes.layers)
    writer.add_context_length(8192)
    writer.add_embedding_length(sizes.width)
    writer.add_feed_forward_length(sizes.hidden)
    writer.add_head_count(sizes.heads)
    writer.add_head_count_kv(sizes.kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(500000)
    writer.add_vocab_size(VOCABULARY)
    writer.add_tokenizer_model("no_vocab")
    for name, shape, kind in _tensors(sizes, mix):
        writer.add_tensor(
            f"{name}.weight", random_bytes(random, shape, kind), raw_dtype=gguf.GGMLQuantizationType[kind]
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path.with_suffix(".partial").rename(path)
