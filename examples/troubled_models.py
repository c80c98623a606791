"""Writes the two models that docs/guide.md looks into."""

from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

SLOW = """
slow (float[tokens, 256] x) => (float[1, 4096] y) {
  ["/head/MatMul"] logits = MatMul(x, w)
  ["/last/Slice"] last = Slice(logits, start, stop)
  ["/last/Tanh"] y = Tanh(last)
}"""

UNSTABLE = """
unstable (float[rows, 16] x) => (float[rows, 16] y) {
  ["/scale/MatMul"] large = MatMul(x, w)
  ["/norm/LayerNormalization"] y = LayerNormalization(large, gain)
}"""


def save(text: str, **weights: NDArray[Any]) -> None:
    model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 21]>' + text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    onnx.save(model, f"{model.graph.name}.onnx")


if __name__ == "__main__":
    weights = np.random.default_rng(0).standard_normal((256, 4096), np.float32) / 16
    save(SLOW, w=weights, start=np.array([-1]), stop=np.array([2**62]))
    save(UNSTABLE, w=np.eye(16, dtype=np.float32) * 1e5, gain=np.ones(16, np.float32))
