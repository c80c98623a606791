"""Random weights in GGUF's block formats."""

import gguf
import numpy as np

# Where each block keeps its half-precision scales. Any bits will do for the rest.
SCALES = {
    "Q8_0": [0], "Q4_0": [0], "Q4_1": [0, 2], "Q5_0": [0], "Q5_1": [0, 2], "Q2_K": [80, 82], "Q3_K": [108],
    "Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208], "IQ4_NL": [0],
}  # fmt: skip


def random_weights(name, rows, depth):
    """The blocks, and the floats that they stand for."""
    kind = gguf.GGMLQuantizationType[name]
    size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    random = np.random.default_rng(0)
    blocks = random.integers(256, size=(rows * depth // size, block_bytes), dtype=np.uint8)
    for at in SCALES[name]:
        blocks[:, at : at + 2] = random.uniform(-0.01, 0.01, (len(blocks), 1)).astype(np.float16).view(np.uint8)
    blocks = blocks.reshape(rows, -1)
    return blocks, gguf.dequantize(blocks, kind)
