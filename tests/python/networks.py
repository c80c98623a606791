"""Small networks with the structure of real ones."""

import itertools

import numpy as np

import ferrule
from ferrule import ops
from support import normal

BERT_FEEDS = {"x": normal(2, 9, 64), "keep": np.arange(18).reshape(2, 9) < 14}


def graph_of(function, **shapes):
    """y = function(inputs), for f32 inputs of these shapes."""
    graph = ferrule.Graph()
    graph.output("y", function(*(graph.input(name, shape) for name, shape in shapes.items())))
    return graph


def bert_layer(layers=1, heads=4, head_size=16):
    """x[batch, length, width] and keep[batch, length] give y."""
    graph = ferrule.Graph("bert")
    width, seeds = heads * head_size, itertools.count()
    x = graph.input("x", ["batch", "length", width])
    keep = graph.input("keep", ["batch", "length"], "bool")

    def weights(*shape):
        return graph.constant(normal(*shape, seed=next(seeds)) / shape[0] ** 0.5)

    def linear(value, outputs):
        return value @ weights(value.shape[-1], outputs) + weights(outputs)

    def norm(value):
        return ops.layer_norm(value) * (weights(width) + 1) + weights(width)

    def split(value):
        return ops.transpose(ops.reshape(value, ["batch", "length", heads, head_size]), [0, 2, 1, 3])

    for _ in range(layers):
        mixed = ops.attention(*(split(linear(x, width)) for _ in "qkv"), mask=keep[:, None, None, :])
        x = norm(x + linear(ops.reshape(ops.transpose(mixed, [0, 2, 1, 3]), x.shape), width))
        x = norm(x + linear(ops.gelu(linear(x, 4 * width)), width))
    graph.output("y", x)
    return graph


def residual_block(blocks=1, channels=16):
    """x[batch, channels, 8, 8] gives y."""
    graph = ferrule.Graph("residual")
    x = graph.input("x", ["batch", channels, 8, 8])
    for seed in range(blocks):
        weights = graph.constant(normal(channels, channels, 3, 3, seed=seed) / 12)
        x = ops.relu(ops.conv(x, weights, padding=[1, 1]) + graph.constant(normal(channels, 1, 1, seed=seed)) + x)
    graph.output("y", x)
    return graph
