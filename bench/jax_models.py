"""Three Flax models, each with its inputs and an Optax training step. The tests use them at small sizes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax


class Mlp(nn.Module):
    width: int
    classes: int = 10

    @nn.compact
    def __call__(self, x: Any) -> Any:
        for _ in range(3):
            x = nn.gelu(nn.Dense(self.width)(x))
        return nn.Dense(self.classes)(x)


class Cnn(nn.Module):
    channels: int
    classes: int = 10

    @nn.compact
    def __call__(self, x: Any) -> Any:
        x = nn.relu(nn.Conv(self.channels, (3, 3))(x))
        x = nn.max_pool(x, (2, 2), (2, 2))
        x = nn.relu(x + nn.GroupNorm(4)(nn.Conv(self.channels, (3, 3), use_bias=False)(x)))
        x = nn.relu(nn.Conv(2 * self.channels, (3, 3), strides=2)(x))
        x = nn.relu(nn.Conv(2 * self.channels, (3, 3))(x))
        x = nn.avg_pool(x, (2, 2), (2, 2))
        return nn.Dense(self.classes)(x.reshape(x.shape[0], -1))


class Transformer(nn.Module):
    """A causal language model."""

    width: int
    layers: int
    heads: int
    classes: int

    @nn.compact
    def __call__(self, tokens: Any) -> Any:
        positions = self.param("positions", nn.initializers.normal(0.02), (tokens.shape[1], self.width))
        x = nn.Embed(self.classes, self.width)(tokens) + positions
        mask = nn.make_causal_mask(tokens)
        for _ in range(self.layers):
            x += nn.MultiHeadDotProductAttention(self.heads, use_bias=False)(nn.LayerNorm()(x), mask=mask)
            x += nn.Dense(self.width)(nn.gelu(nn.Dense(4 * self.width)(nn.LayerNorm()(x))))
        return nn.Dense(self.classes)(nn.RMSNorm()(x))


@dataclass
class Task:
    """A model that classifies a batch of this shape."""

    model: Any
    shape: tuple[int, ...]

    def batch(self, seed: int = 0) -> tuple[Any, Any]:
        """Inputs and labels."""
        random = np.random.default_rng(seed)
        if isinstance(self.model, Transformer):
            tokens, labels = random.integers(self.model.classes, size=(2, *self.shape), dtype=np.int32)
            return tokens, labels
        inputs = random.standard_normal(self.shape, dtype=np.float32)
        return inputs, random.integers(self.model.classes, size=self.shape[0], dtype=np.int32)

    def parameters(self) -> Any:
        """Random, and at scales that keep the activations near 1. Flax's own initializers take long to compile."""
        random = np.random.default_rng(0)

        def draw(path: Any, leaf: Any) -> Any:
            name, parent = path[-1].key, path[-2].key
            inputs = leaf.shape[0] if parent in ("query", "key", "value") else np.prod(leaf.shape[:-1])
            values = random.standard_normal(leaf.shape) * (inputs**-0.5 if name == "kernel" else 0.2)
            return jax.device_put((values + (name == "scale")).astype(np.float32))

        return jax.tree.map_with_path(draw, jax.eval_shape(self.model.init, jax.random.key(0), self.batch()[0]))

    def training_step(self, optimizer: Any) -> Callable[..., Any]:
        def loss_of(parameters: Any, inputs: Any, labels: Any) -> Any:
            return optax.softmax_cross_entropy_with_integer_labels(self.model.apply(parameters, inputs), labels).mean()

        def step(parameters: Any, state: Any, inputs: Any, labels: Any) -> Any:
            loss, gradients = jax.value_and_grad(loss_of)(parameters, inputs, labels)
            updates, state = optimizer.update(gradients, state, parameters)
            return optax.apply_updates(parameters, updates), state, loss

        return step


TASKS = {
    "mlp": Task(Mlp(1024), (128, 784)),
    "cnn": Task(Cnn(32), (32, 32, 32, 3)),
    "transformer": Task(Transformer(width=256, layers=4, heads=4, classes=1024), (8, 128)),
}
