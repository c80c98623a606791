"""Random weights in GGUF's block formats."""

import gguf
import numpy as np

# Where each block keeps its half-precision scales. Any bits will do for the rest.
SCALES = {
    "Q8_0": [0], "Q4_0": [0], "Q4_1": [0, 2], "Q5_0": [0], "Q5_1": [0, 2], "Q2_K": [80, 82], "Q3_K": [108],
    "Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208], "IQ4_NL": [0], "IQ4_XS": [0], "IQ3_S": [0], "IQ3_XXS": [0],
    "IQ2_S": [0], "IQ2_XS": [0], "IQ2_XXS": [0], "IQ1_S": [0], "TQ2_0": [64], "TQ1_0": [52],
    "IQ1_M": [], "MXFP4": [], "NVFP4": [],
}  # fmt: skip


def block_size(name):
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]][0]


def random_weights(name, rows, depth):
    """The blocks, and the floats that they stand for."""
    kind = gguf.GGMLQuantizationType[name]
    size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    random = np.random.default_rng(0)
    blocks = random.integers(256, size=(rows * depth // size, block_bytes), dtype=np.uint8)
    for at in SCALES[name]:
        blocks[:, at : at + 2] = random.uniform(-0.01, 0.01, (len(blocks), 1)).astype(np.float16).view(np.uint8)
    if name == "IQ1_M":
        # The nibble with its scale's exponent.
        blocks[:, -1] = blocks[:, -1] & 0x8F | 0x20
    elif name == "MXFP4":
        blocks[:, 0] = 120 + blocks[:, 0] % 5
    elif name == "NVFP4":
        blocks[:, :4] &= 0x3F
    blocks = blocks.reshape(rows, -1)
    return blocks, gguf.dequantize(blocks, kind)
