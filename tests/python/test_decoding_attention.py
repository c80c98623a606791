"""Attention with few queries on the CPU, which streams each key once, against NumPy in f64."""

import platform

import numpy as np
import pytest

import ferrule
from ferrule import ops
from support import normal

TARGETS = ["host", "x86-64-v3"] if platform.machine() == "x86_64" else ["host"]


def reference(q, k, v, is_seen=True):
    k, v = (np.repeat(each.astype(np.float64), q.shape[1] // each.shape[1], 1) for each in (k, v))
    logits = np.where(is_seen, q @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1]), -np.inf)
    weights = np.exp(logits - logits.max(-1, keepdims=True, initial=-1e30))
    return weights @ v / np.maximum(weights.sum(-1, keepdims=True), 1e-300)


def graph_for(heads, kv_heads, queries, width, value_width, dtype="f32", mask=lambda graph: None, **options):
    graph = ferrule.Graph()
    q = graph.input("q", ["batch", heads, queries, width], dtype)
    k = graph.input("k", ["batch", kv_heads, "keys", width], dtype)
    v = graph.input("v", ["batch", kv_heads, "keys", value_width], dtype)
    graph.output("y", ops.attention(q, k, v, mask=mask(graph), **options))
    return graph


def operands(batch, heads, kv_heads, queries, keys, width, value_width):
    shapes = (heads, queries, width), (kv_heads, keys, width), (kv_heads, keys, value_width)
    return [normal(batch, *shape, seed=seed) for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "queries", "width", "value_width"),
    [(3, 3, 1, 64, 64), (6, 2, 1, 40, 24), (4, 2, 1, 5, 3), (7, 1, 2, 80, 200), (2, 2, 4, 256, 128), (8, 2, 3, 16, 16)],
)
def test_any_shape_gives_the_same_bits_at_any_thread_count(heads, kv_heads, queries, width, value_width, target):
    graph = graph_for(heads, kv_heads, queries, width, value_width)
    models = [ferrule.compile(graph, device="cpu", target=target, threads=threads) for threads in (1, 2, 5)]
    for batch, keys in (1, 0), (2, 1), (1, 16), (3, 37), (1, 1500):
        arrays = operands(batch, heads, kv_heads, queries, keys, width, value_width)
        first, *others = (model(*arrays)["y"] for model in models)
        np.testing.assert_allclose(first, reference(*arrays), atol=3e-6)
        assert all(np.array_equal(first, other) for other in others)


def test_one_kernel_serves_few_queries_and_many():
    model = ferrule.compile(graph_for(4, 2, "queries", 32, 32, causal=True), device="cpu")
    for queries in 0, 1, 2, 4, 5, 8, 9, 40:
        arrays = operands(2, 4, 2, queries, 50, 32, 32)
        is_seen = np.arange(50) <= np.arange(50 - queries, 50)[:, None]
        np.testing.assert_allclose(model(*arrays)["y"], reference(*arrays, is_seen), atol=3e-6)


def test_heads_of_one_group_may_see_different_keys():
    """The first sees none. Keys that no head sees are not read."""

    def window(graph):
        last, keys = graph.input("last", [4, 1, 1], "i64"), graph.arange("keys")
        return (keys <= last) & (keys > last - 40)

    model = ferrule.compile(graph_for(4, 1, 1, 32, 32, mask=window), device="cpu")
    q, k, v = operands(1, 4, 1, 1, 400, 32, 32)
    last = np.array([-1, 130, 255, 103]).reshape(4, 1, 1)
    expected = reference(q, k, v, (np.arange(400) <= last) & (np.arange(400) > last - 40))
    for cache in k, v:
        cache[:, :, :64] = cache[:, :, 256:] = np.nan
    np.testing.assert_allclose(model(q, k, v, last)["y"], expected, atol=3e-6)


@pytest.mark.parametrize("width", [6, 64])
def test_a_cache_in_f16_is_read_where_it_lies(width):
    model = ferrule.compile(graph_for(4, 2, "queries", width, width, "f16"), device="cpu")
    assert len(model.report.kernels) == 2, "only the queries are widened first"
    for queries in 1, 35:
        arrays = [each.astype(np.float16) for each in operands(2, 4, 2, queries, 77, width, width)]
        np.testing.assert_allclose(model(*arrays)["y"], reference(*arrays), atol=2e-3)
