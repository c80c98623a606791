"""The kernels that gradients need, and attention under masks. On a GPU, in Hopper's instructions and in Ampere's."""

import ml_dtypes
import numpy as np
import pytest

import ferrule
from ferrule import ops, optim
from networks import graph_of
from small_runs import classifier, samples
from support import CUDA, has_gpu, normal


@pytest.fixture(params=["host", "sm_80"])
def compiled(request, tmp_path):
    """Ampere's code reaches a newer GPU through an artifact. Without a GPU, the kernels are only compiled."""

    def compile_or_skip(source, precision="bf16"):
        target = "sm_90" if request.param == "host" and not has_gpu() else request.param
        options = {"device": "cuda", "target": target, "precision": precision}
        if not has_gpu():
            ferrule._inspect(source, "code", **options)
            pytest.skip("no CUDA device")
        ferrule.compile(source, **options).save(tmp_path / "model.bc")
        return ferrule.load(tmp_path / "model.bc")

    return compile_or_skip


def rounded(*shape, seed=0):
    return normal(*shape, seed=seed).astype(ml_dtypes.bfloat16).astype(np.float32)


def assert_near(actual, expected, tolerance):
    for (name, ours), theirs in zip(actual.items(), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * (np.abs(theirs).max() + 1), err_msg=name)


def attention_and_gradients(q, k, v, g, is_seen):
    scale = q.shape[-1] ** -0.5
    weights = np.exp(q @ k.mT * scale, dtype=np.float64) * is_seen
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-300)
    y = weights @ v
    slopes = weights * (g @ v.mT - (g * y).sum(-1, keepdims=True)) * scale
    return y, slopes @ k, slopes.mT @ q, weights.mT @ g


MASKS = {
    "none": lambda query, key: query >= 0,
    "causal": lambda query, key: key <= query,
    "window": lambda query, key: (key <= query) & (query - 70 < key),
    "future": lambda query, key: ~(key < query + 100),
}


def masked_attention(mask, key_width, value_width):
    graph = ferrule.Graph()
    q = graph.input("q", [35, "queries", key_width])
    k, v = graph.input("k", [35, "keys", key_width]), graph.input("v", [35, "keys", value_width])
    is_seen = MASKS[mask](ops.unsqueeze(graph.arange("queries"), 1), graph.arange("keys"))
    graph.output("y", ops.attention(q, k, v, mask=None if mask == "none" else is_seen))
    return ferrule.grad(graph, cotangents=True, keep_outputs=True)


def check_attention(model, mask, key_width, value_width, tolerance):
    for queries, keys in [(1, 1), (37, 300), (256, 256), (333, 130)]:
        shapes = [(queries, key_width), (keys, key_width), (keys, value_width), (queries, value_width)]
        arrays = [rounded(35, *shape, seed=seed) for seed, shape in enumerate(shapes)]
        is_seen = MASKS[mask](np.arange(queries)[:, None], np.arange(keys))
        assert_near(model(*arrays), attention_and_gradients(*arrays, is_seen), tolerance)


@pytest.mark.parametrize(
    ("mask", "key_width", "value_width"),
    [("none", 24, 72), ("causal", 64, 64), ("window", 128, 128), ("future", 32, 8)],
)
def test_attention(compiled, mask, key_width, value_width):
    model = compiled(masked_attention(mask, key_width, value_width))
    assert [kernel.kind for kernel in model.report.kernels].count("attention") == 5
    check_attention(model, mask, key_width, value_width, 1.5e-2)


@pytest.mark.parametrize("precision", ["f32", "bf16"])
@pytest.mark.parametrize("mask", ["causal", "window", "future"])
def test_attention_on_the_cpu(mask, precision):
    model = ferrule.compile(masked_attention(mask, 24, 40), precision=precision)
    check_attention(model, mask, 24, 40, 1e-5 if precision == "f32" else 1.5e-2)


@pytest.mark.parametrize(("mask", "tests"), [("none", 0), ("causal", 1), ("window", 2), ("future", 1)])
def test_every_kernel_of_attention_skips_what_positions_hide(mask, tests):
    code = ferrule._inspect(masked_attention(mask, 16, 16), "code", precision="bf16", effort=0, **CUDA)
    assert [part.partition("}")[0].count("return false") for part in code.split("shows_any")[1:]] == [tests] * 5


@pytest.mark.parametrize(("inputs", "outputs"), [(8, 24), (200, 328), (13, 64)])
def test_a_linear_layer(compiled, inputs, outputs):
    layer = graph_of(lambda x, w, b: x @ w + b, x=["batch", "length", inputs], w=[inputs, outputs], b=[outputs])
    model = compiled(ferrule.grad(layer, cotangents=True))
    w = rounded(inputs, outputs, seed=1)
    for rows in [(1, 1), (3, 45), (5, 1031)]:
        x, g = rounded(*rows, inputs), rounded(*rows, outputs, seed=2)
        assert_near(model(x, w, w[0], g), [g @ w.T, (x.mT @ g).sum(0), g.sum((0, 1))], 1e-5)


def test_a_convolution(compiled):
    layer = graph_of(lambda x, w: ops.conv(x, w, strides=[2, 1], padding=[1, 1]), x=["n", 24, 13, 9], w=[40, 24, 3, 3])
    gradient = ferrule.grad(layer, cotangents=True)
    arrays = rounded(3, 24, 13, 9), rounded(40, 24, 3, 3, seed=1), rounded(3, 40, 7, 9, seed=2)
    assert_near(compiled(gradient)(*arrays), ferrule.compile(gradient)(*arrays).values(), 5e-3)


@pytest.mark.parametrize(("rows", "width"), [(2, 300), (1000, 8)])
def test_an_embedding_adds_its_rows_alike_in_every_run(compiled, rows, width):
    graph = ferrule.Graph()
    graph.output("y", ops.gather(graph.input("table", [rows, width]), graph.input("ids", [3, "length"], "i64")))
    model = compiled(ferrule.grad(graph, cotangents=True), "f32")
    ids, g = np.random.default_rng(0).integers(-rows, rows, (3, 1001)), normal(3, 1001, width)
    in_order, exact = np.zeros((rows, width), np.float32), np.zeros((rows, width))
    np.add.at(in_order, ids, g)
    np.add.at(exact, ids, g)
    first, second = (model(in_order, ids, g)["grad_table"] for _ in range(2))
    np.testing.assert_array_equal(first, second)
    # Its order is not NumPy's, and must round no worse.
    assert np.linalg.norm(first - exact) <= 1.1 * np.linalg.norm(in_order - exact)


@pytest.mark.parametrize("optimizer", [optim.SGD(0.1, 0.9), optim.AdamW(0.1), optim.Adam(0.1, amsgrad=True)])
def test_an_optimizer_step_is_one_launch(optimizer, device):
    trainer = ferrule.Trainer(classifier(), optimizer=optimizer, compile_options={"device": device})
    trainer.step(*samples(8))
    report = trainer.reports()["optimizer"]
    assert (len(report.kernels), report.copied_states) == (1, ())
