"""GGUF files for timing: real sizes and each type's real mix of tensors, filled with random valid blocks."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

FOLDER = Path(__file__).parent.parent / ".models"


@dataclass(frozen=True)
class Sizes:
    architecture: str
    vocabulary: int
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    head_width: int
    is_tied: bool = False
    experts: int = 0
    chosen_experts: int = 0


# Those of Llama 3.2 1B, Llama 3.1 8B and Qwen3-30B-A3B.
SIZES = {
    "1b": Sizes("llama", 128256, 16, 2048, 8192, 32, 8, 64, is_tied=True),
    "8b": Sizes("llama", 128256, 32, 4096, 14336, 32, 8, 128),
    "30b-a3b": Sizes("qwen3moe", 151936, 48, 2048, 768, 32, 4, 128, experts=128, chosen_experts=8),
}
MIXES = ("Q4_K_M", "Q8_0", "IQ4_XS", "BF16")
# Each scale's place in its block, and a value that gives weights of about 0.02 around 0.
_SCALES = {
    "Q8_0": {0: 3e-4}, "Q4_K": {0: 1e-4, 2: 7.5e-4}, "Q5_K": {0: 5e-5, 2: 7.75e-4}, "Q6_K": {208: 1.5e-5},
    "IQ4_XS": {0: 1.5e-5},
}  # fmt: skip
# Embeddings this much larger outweigh what tokens have in common, so that they spread over the experts.
_ROUTED_EMBEDDING = 50


def _tensors(sizes: Sizes, mix: str) -> Iterator[tuple[str, tuple[int, ...], str]]:
    """Q4_K_M gives six bits to the output, and to the values and the way down in half of the layers."""
    usual, finer = {"Q4_K_M": ("Q4_K", "Q6_K"), "IQ4_XS": ("IQ4_XS", "Q6_K")}.get(mix, (mix, mix))
    width, eighth = sizes.width, sizes.layers // 8
    queries, keys = sizes.heads * sizes.head_width, sizes.kv_heads * sizes.head_width
    stack, suffix = ((sizes.experts,), "_exps") if sizes.experts else ((), "")
    yield "token_embd", (sizes.vocabulary, width), finer if sizes.is_tied else usual
    yield "output_norm", (width,), "F32"
    if not sizes.is_tied:
        yield "output", (sizes.vocabulary, width), finer
    for layer in range(sizes.layers):
        values = down = finer if layer < eighth or layer >= 7 * eighth or (layer - eighth) % 3 == 2 else usual
        if mix == "IQ4_XS":
            values, down = "Q5_K", "Q5_K" if layer < eighth else usual
        tensors = [
            ("attn_norm", (width,), "F32"),
            ("attn_q", (queries, width), usual),
            ("attn_k", (keys, width), usual),
            ("attn_v", (keys, width), values),
            ("attn_output", (width, queries), usual),
            ("ffn_norm", (width,), "F32"),
            (f"ffn_gate{suffix}", (*stack, sizes.hidden, width), usual),
            (f"ffn_up{suffix}", (*stack, sizes.hidden, width), usual),
            (f"ffn_down{suffix}", (*stack, width, sizes.hidden), down),
        ]
        if sizes.experts:
            tensors += [(name, (sizes.head_width,), "F32") for name in ("attn_q_norm", "attn_k_norm")]
            tensors.append(("ffn_gate_inp", (sizes.experts, width), "F32"))
        yield from ((f"blk.{layer}.{name}", shape, kind) for name, shape, kind in tensors)


def random_bytes(random: np.random.Generator, shape: tuple[int, ...], kind: str, gain: float = 1) -> NDArray[Any]:
    if kind == "F32":
        return np.ones(shape, np.float32) if len(shape) == 1 else random.standard_normal(shape, np.float32) / 50
    size, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    data = random.bit_generator.random_raw(math.prod(shape) // size * block_bytes // 8).view(np.uint8)
    if kind == "BF16":
        data.view(np.uint16)[:] = data.view(np.uint16) & 0x80FF | 0x3C00
    for place, scale in _SCALES.get(kind, {}).items():
        data.view(np.float16)[place // 2 :: block_bytes // 2] = scale * gain
    # A quantizer never writes -128.
    if kind == "Q8_0":
        codes = data.reshape(-1, block_bytes)[:, 2:]
        codes[codes == 128] = 0
    return np.asarray(data.reshape(*shape[:-1], -1))


def random_file(size: str, mix: str) -> Path:
    path = FOLDER / f"random-{size}-{mix}.gguf"
    if path.exists():
        return path
    FOLDER.mkdir(exist_ok=True)
    sizes, random = SIZES[size], np.random.default_rng(0)
    writer = gguf.GGUFWriter(path.with_suffix(".partial"), sizes.architecture)
    writer.add_block_count(sizes.layers)
    writer.add_context_length(131072)
    writer.add_embedding_length(sizes.width)
    writer.add_feed_forward_length(sizes.hidden)
    writer.add_head_count(sizes.heads)
    writer.add_head_count_kv(sizes.kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(500000)
    writer.add_key_length(sizes.head_width)
    writer.add_value_length(sizes.head_width)
    if sizes.experts:
        writer.add_expert_count(sizes.experts)
        writer.add_expert_used_count(sizes.chosen_experts)
    writer.add_vocab_size(sizes.vocabulary)
    writer.add_tokenizer_model("no_vocab")
    for name, shape, kind in _tensors(sizes, mix):
        data = random_bytes(random, shape, kind, _ROUTED_EMBEDDING if sizes.experts and name == "token_embd" else 1)
        writer.add_tensor(f"{name}.weight", data, raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path.with_suffix(".partial").rename(path)
