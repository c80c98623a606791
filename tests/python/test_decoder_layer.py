"""One Llama decoder layer with a symbolic length and a KV cache that is written in place."""

import numpy as np
import pytest

import ferrule
from ferrule import ops
from support import assert_close, normal

HEADS, KV_HEADS, HEAD_SIZE, HIDDEN, CAPACITY = 4, 2, 16, 96, 40
WIDTH, HALF = HEADS * HEAD_SIZE, HEAD_SIZE // 2
EPSILON = 1e-5
FREQUENCIES = (10000.0 ** (-np.arange(HALF) / HALF)).astype(np.float32)

MATRICES = {
    "query": (WIDTH, WIDTH),
    "key": (WIDTH, KV_HEADS * HEAD_SIZE),
    "value": (WIDTH, KV_HEADS * HEAD_SIZE),
    "out": (WIDTH, WIDTH),
    "gate": (WIDTH, HIDDEN),
    "up": (WIDTH, HIDDEN),
    "down": (HIDDEN, WIDTH),
}
WEIGHTS = {name: normal(*shape, seed=seed) / shape[0] ** 0.5 for seed, (name, shape) in enumerate(MATRICES.items())}
WEIGHTS |= {"attention_norm": 1 + normal(WIDTH, seed=10) / 10, "mlp_norm": 1 + normal(WIDTH, seed=11) / 10}


def decoder_layer():
    graph = ferrule.Graph("decoder_layer")
    weights = {name: graph.constant(array) for name, array in WEIGHTS.items()}
    x = graph.input("x", ["length", WIDTH])
    length = x.shape[0]
    position = graph.state("position", [], "i64")
    positions = position + graph.arange(length)
    graph.update(position, position + graph.size(length))
    angles = ops.cast(positions, "f32")[:, None] * graph.constant(FREQUENCIES)
    normed = ops.rms_norm(x, EPSILON) * weights["attention_norm"]

    def heads(name):
        return ops.transpose(ops.reshape(normed @ weights[name], [length, -1, HEAD_SIZE]), [1, 0, 2])

    def rotate(vectors):
        low, high, cos, sin = vectors[..., :HALF], vectors[..., HALF:], ops.cos(angles), ops.sin(angles)
        return ops.concat([low * cos - high * sin, high * cos + low * sin], -1)

    def cached(name, fresh):
        cache = graph.state(name, [KV_HEADS, CAPACITY, HEAD_SIZE])
        written = ops.update_slice(cache, fresh, position, axis=1)
        graph.update(cache, written)
        return written

    keys, values = cached("keys", rotate(heads("key"))), cached("values", heads("value"))
    mixed = ops.attention(rotate(heads("query")), keys, values, mask=graph.arange(CAPACITY) <= positions[:, None])
    x = x + ops.reshape(ops.transpose(mixed, [1, 0, 2]), [length, WIDTH]) @ weights["out"]
    hidden = ops.rms_norm(x, EPSILON) * weights["mlp_norm"]
    graph.output("y", x + (ops.silu(hidden @ weights["gate"]) * (hidden @ weights["up"])) @ weights["down"])
    return graph


def whole_sequence(x):
    """The same layer in NumPy, in f64 and with no cache. Rotations are products of complex numbers."""

    def norm(vectors, name):
        return vectors / np.sqrt((vectors**2).mean(-1, keepdims=True) + EPSILON) * WEIGHTS[name]

    def heads(name):
        split = (norm(x, "attention_norm") @ WEIGHTS[name]).reshape(len(x), -1, HEAD_SIZE).swapaxes(0, 1)
        return split.repeat(HEADS // len(split), axis=0)

    def rotate(vectors):
        return (vectors[..., :HALF] + 1j * vectors[..., HALF:]) * np.exp(1j * np.arange(len(x))[:, None] * FREQUENCIES)

    x = x.astype(np.float64)
    scores = (rotate(heads("query")) @ rotate(heads("key")).conj().swapaxes(1, 2)).real / HEAD_SIZE**0.5
    shares = np.tril(np.exp(scores))
    mixed = shares / shares.sum(-1, keepdims=True) @ heads("value")
    x = x + mixed.swapaxes(0, 1).reshape(len(x), WIDTH) @ WEIGHTS["out"]
    gate, up = (norm(x, "mlp_norm") @ WEIGHTS[name] for name in ("gate", "up"))
    return (x + (gate / (1 + np.exp(-gate)) * up) @ WEIGHTS["down"]).astype(np.float32)


def test_prefill_then_decode(device):
    graph = decoder_layer()
    model = ferrule.compile(graph, device=device)
    assert model.report.copied_states == ()
    misses = ferrule.cache_stats().misses

    x = normal(CAPACITY, WIDTH, seed=20)
    expected = whole_sequence(x)
    states = {info.name: np.zeros(info.shape, info.dtype) for info in model.manifest.states}
    start = 0
    for length in (19, 1, 1, 1, 5, 1, 12):
        step = slice(start, start + length)
        states = ferrule._interpret(graph, {"x": x[step], **states})
        interpreted = {"y": states.pop("y")}
        assert_close(interpreted, {"y": expected[step]}, tolerance=1e-4)
        assert_close(model(x[step]), interpreted, tolerance=1e-4)
        start += length
    assert states["position"] == CAPACITY
    assert ferrule.cache_stats().misses == misses


def test_a_full_cache_refuses_more_until_it_is_reset(device):
    session = ferrule.compile(decoder_layer(), device=device).session()
    x = normal(CAPACITY, WIDTH, seed=20)
    session(x)
    with pytest.raises(ferrule.InputError, match="update_slice"):
        session(x[:1])
    session.reset()
    assert_close(session(x[:3]), {"y": whole_sequence(x[:3])}, tolerance=1e-4)


@pytest.mark.parametrize("precision", ["f32", "f16", "bf16"])
def test_cuda_kernels_compile_without_a_gpu(precision):
    assert "__global__" in ferrule._inspect(decoder_layer(), "code", device="cuda", target="sm_90", precision=precision)
