"""The models that the training benchmark steps, each in PyTorch and in Ferrule's builder with the same weights."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import ferrule
from ferrule import ops


@dataclass(frozen=True)
class Case:
    module: torch.nn.Module
    graph: ferrule.Graph
    inputs: NDArray[Any]
    labels: NDArray[Any]


class Weights:
    """Declares a module's tensors as params."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.graph = ferrule.Graph()
        self._tensors = module.state_dict()

    def __getitem__(self, name: str) -> ferrule.Value:
        return self.graph.param(name, self._tensors[name].numpy())


class Block(torch.nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = torch.nn.LayerNorm(width), torch.nn.LayerNorm(width)
        self.qkv, self.output = torch.nn.Linear(width, 3 * width), torch.nn.Linear(width, width)
        self.up, self.down = torch.nn.Linear(width, 4 * width), torch.nn.Linear(4 * width, width)

    def forward(self, x: Any) -> Any:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.output(mixed.transpose(1, 2).flatten(2))
        return x + self.down(torch.nn.functional.gelu(self.up(self.mlp_norm(x)), approximate="tanh"))


class Gpt(torch.nn.Module):
    def __init__(self, layers: int, width: int, heads: int, vocabulary: int, length: int) -> None:
        super().__init__()
        self.tokens = torch.nn.Parameter(0.02 * torch.randn(vocabulary, width))
        self.positions = torch.nn.Parameter(0.02 * torch.randn(length, width))
        self.blocks = torch.nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm = torch.nn.LayerNorm(width)

    def forward(self, ids: Any) -> Any:
        x = torch.nn.functional.embedding(ids, self.tokens) + self.positions[: ids.shape[1]]
        return self.norm(self.blocks(x)) @ self.tokens.T


def gpt(layers: int, width: int, heads: int, vocabulary: int, batch: int, length: int) -> Case:
    module = Gpt(layers, width, heads, vocabulary, length)
    weights = Weights(module)

    def linear(x: ferrule.Value, name: str) -> ferrule.Value:
        return x @ ops.transpose(weights[f"{name}.weight"], [1, 0]) + weights[f"{name}.bias"]

    def norm(x: ferrule.Value, name: str) -> ferrule.Value:
        return ops.layer_norm(x) * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    tokens = weights["tokens"]
    x = ops.gather(tokens, weights.graph.input("ids", ["batch", "length"], "i64"))
    x = x + ops.narrow(weights["positions"], 0, 0, "length")
    for block in (f"blocks.{number}" for number in range(layers)):
        qkv = linear(norm(x, f"{block}.attention_norm"), f"{block}.qkv")
        split = ops.transpose(ops.reshape(qkv, ["batch", "length", 3, heads, width // heads]), [2, 0, 3, 1, 4])
        mixed = ops.attention(split[0], split[1], split[2], causal=True)
        x = x + linear(ops.reshape(ops.transpose(mixed, [0, 2, 1, 3]), x.shape), f"{block}.output")
        hidden = ops.gelu(linear(norm(x, f"{block}.mlp_norm"), f"{block}.up"), tanh_approximation=True)
        x = x + linear(hidden, f"{block}.down")
    weights.graph.output("logits", norm(x, "norm") @ ops.transpose(tokens, [1, 0]))
    text = np.random.default_rng(0).integers(0, vocabulary, (batch, length + 1))
    return Case(module, weights.graph, text[:, :-1].copy(), text[:, 1:].copy())


def resnet18(batch: int, size: int) -> Case:
    import torchvision

    module = torchvision.models.resnet18()
    weights = Weights(module)

    def convolve(x: ferrule.Value, conv: str, norm: str) -> ferrule.Value:
        layer = module.get_submodule(conv)
        x = ops.conv(x, weights[f"{conv}.weight"], strides=layer.stride, padding=layer.padding)
        gain, bias, mean, variance = (
            weights[f"{norm}.{part}"] for part in ("weight", "bias", "running_mean", "running_var")
        )
        return ops.batch_norm(x, gain, bias, mean, variance)

    x = ops.relu(convolve(weights.graph.input("images", ["batch", 3, size, size]), "conv1", "bn1"))
    x = ops.max_pool(x, [3, 3], strides=[2, 2], padding=[1, 1])
    for block in (f"layer{stage}.{number}" for stage in range(1, 5) for number in range(2)):
        branch = convolve(ops.relu(convolve(x, f"{block}.conv1", f"{block}.bn1")), f"{block}.conv2", f"{block}.bn2")
        if module.get_submodule(block).downsample is not None:
            x = convolve(x, f"{block}.downsample.0", f"{block}.downsample.1")
        x = ops.relu(branch + x)
    weights.graph.output(
        "logits", ops.mean(x, [2, 3]) @ ops.transpose(weights["fc.weight"], [1, 0]) + weights["fc.bias"]
    )
    random = np.random.default_rng(0)
    return Case(
        module,
        weights.graph,
        random.standard_normal((batch, 3, size, size), np.float32),
        random.integers(0, 1000, batch),
    )


CASES = {
    "gpt": lambda: gpt(layers=4, width=256, heads=4, vocabulary=8192, batch=8, length=128),
    "resnet18": lambda: resnet18(batch=8, size=224),
    "gpt2": lambda: gpt(layers=12, width=768, heads=12, vocabulary=50304, batch=8, length=1024),
}
