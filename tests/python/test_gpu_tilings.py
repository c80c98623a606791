"""Every tiling of products and of attention on a GPU, at sizes that leave tiles part full and blocks several each.

The tuner runs them all, and fails if two disagree. Without a GPU, the usual ones are only compiled.
"""

import ml_dtypes
import numpy as np
import pytest

import ferrule
from block_weights import random_weights
from ferrule import ops
from support import CUDA, has_gpu, kernel_kinds, node, normal, onnx_model, tensor

torch = pytest.importorskip("torch")
functional = torch.nn.functional


def compile_all_tilings(source, **options):
    if not has_gpu():
        ferrule._inspect(source, "code", **CUDA, **options)
        pytest.skip("code for cuda compiles, but cannot run here")
    return ferrule.compile(source, device="cuda", autotune_level=4, exhaustive_tiling_search=True, **options)


def half(*shape, seed=0):
    return normal(*shape, seed=seed).astype(np.float16)


def exact(array):
    return torch.from_numpy(array.astype(np.float64)).cuda()


def assert_near(actual, expected, tolerance=2e-3):
    assert actual.shape == expected.shape
    assert float((exact(actual) - expected).abs().max() / expected.abs().max()) <= tolerance


@pytest.mark.parametrize(("columns", "depth"), [(416, 200), (264, 64), (203, 520), (16, 72), (24, 8)])
def test_weights_with_an_epilogue(columns, depth):
    weights, bias = half(depth, columns, seed=1) / 8, half(columns, seed=2)
    graph = ferrule.Graph()
    product = graph.input("x", ["rows", depth], "f16") @ graph.constant(weights) + graph.constant(bias)
    graph.output("y", ops.relu(product) + graph.input("skip", ["rows", columns], "f16"))
    model = compile_all_tilings(graph)
    for rows in (19001, 130):
        x, skip = half(rows, depth), half(rows, columns, seed=3)
        assert_near(model(x, skip)["y"], (exact(x) @ exact(weights) + exact(bias)).relu() + exact(skip))


@pytest.mark.parametrize("rhs_is_turned", [False, True])
def test_batches_of_two_inputs_are_read_where_they_lie(rhs_is_turned):
    graph = ferrule.Graph()
    lhs = graph.input("a", ["batch", "rows", 136], "f16")
    rhs = graph.input("b", ["batch", 328, 136] if rhs_is_turned else ["batch", 136, 328], "f16")
    graph.output("y", lhs @ (ops.transpose(rhs, [0, 2, 1]) if rhs_is_turned else rhs))
    assert kernel_kinds(graph, **CUDA) == ["contract"]
    model = compile_all_tilings(graph)
    # The second run has other addresses, and the third replays a graph.
    for seed in range(3):
        a, b = half(37, 300, 136, seed=seed), half(37, 136, 328, seed=seed + 1)
        given = np.ascontiguousarray(b.transpose(0, 2, 1)) if rhs_is_turned else b
        assert_near(model(a, given)["y"], exact(a) @ exact(b))


@pytest.mark.parametrize(("dtype", "draw"), [("f16", half), ("f32", normal)])
def test_the_gradient_of_weights(dtype, draw):
    graph = ferrule.Graph()
    x, g = graph.input("x", ["rows", 1096], dtype), graph.input("g", ["rows", 2056], dtype)
    graph.output("y", ops.transpose(x, [1, 0]) @ g)
    assert kernel_kinds(graph, **CUDA) == ["contract"]
    x, g = draw(333, 1096), draw(333, 2056, seed=1)
    assert_near(compile_all_tilings(graph)(x, g)["y"], exact(x).T @ exact(g))


@pytest.mark.parametrize("layout", ["weights", "inputs", "transposed"])
def test_f32_with_a_depth_that_no_split_divides(layout):
    """It is 19 stages, and the blocks of a cluster of three or six also have unequal shares of the rows."""
    graph, w = ferrule.Graph(), normal(584, 200, seed=1)
    is_transposed = layout == "transposed"
    lhs = ops.transpose(graph.input("x", [584, 132]), [1, 0]) if is_transposed else graph.input("x", ["rows", 584])
    graph.output("y", lhs @ (graph.constant(w) if layout == "weights" else graph.input("w", w.shape)))
    model = compile_all_tilings(graph)
    for rows in [132] if is_transposed else [132, 23, 64]:
        x = normal(rows, 584)
        feeds = {"x": x.T.copy() if is_transposed else x} | ({} if layout == "weights" else {"w": w})
        assert_near(model.run(feeds)["y"], exact(x) @ exact(w), 2e-6)


@pytest.mark.parametrize(
    ("channels", "outputs", "kernel", "strides", "dilations", "pads", "feed"),
    [
        (24, 288, (3, 3), (1, 1), (1, 1), (1, 1), "gathered"),
        (128, 288, (3, 3), (1, 1), (1, 1), (1, 1), "windows"),
        (64, 160, (3, 3), (1, 1), (1, 1), (1, 1), "windows"),
        (64, 56, (5, 3), (2, 3), (1, 2), (2, 1), "windows"),
        (64, 96, (1, 7), (1, 1), (1, 1), (0, 3), "windows"),
        (64, 96, (7, 1), (1, 1), (1, 1), (3, 0), "windows"),
        (8, 64, (7, 7), (2, 2), (1, 1), (3, 3), "gathered"),
        (24, 3, (3, 3), (1, 1), (1, 1), (1, 1), "gathered"),
    ],
)
def test_convolution(channels, outputs, kernel, strides, dilations, pads, feed):
    weights = half(outputs, channels, *kernel, seed=1)
    conv = node("Conv", ["x", "w"], "y", pads=2 * pads, strides=strides, dilations=dilations)
    ports = [tensor("x", ["batch", channels, 53, 47], np.float16)], [tensor("y", None, np.float16)]
    source = onnx_model([conv], *ports, {"w": weights})
    assert f"lhs_feed = Feed::{feed}" in ferrule._inspect(source, "code", **CUDA)
    model, x = compile_all_tilings(source), half(15, channels, 53, 47)
    assert_near(model(x)["y"], functional.conv2d(exact(x), exact(weights), None, strides, pads, dilations))


@pytest.mark.parametrize(("rows", "width", "share_of_one"), [(5000, 64, 0), (7, 136, 0), (5000, 24, 0.5)])
def test_rows_are_added_to_the_same_bits_however_they_crowd(rows, width, share_of_one):
    add = node("ScatterND", ["table", "at", "terms"], "y", reduction="add")
    inputs = [tensor("table", ["rows", width]), tensor("at", ["n", 1], np.int64), tensor("terms", ["n", width])]
    model, random = compile_all_tilings(onnx_model([add], inputs, [tensor("y", None)])), np.random.default_rng(0)
    for count in (0, 33, 600_001):
        at = np.where(random.random(count) < share_of_one, 3, random.integers(rows, size=count))
        table, terms = normal(rows, width), normal(count, width, seed=1)
        first, second = (model(table, at[:, None], terms)["y"] for _ in range(2))
        np.testing.assert_array_equal(first, second)
        assert_near(first, exact(table).index_add(0, torch.from_numpy(at).cuda(), exact(terms)), 1e-4)


def test_bytes():
    random = np.random.default_rng(0)
    x, weights = random.integers(256, size=(9001, 400), dtype=np.uint8), random.integers(-128, 128, (400, 288), np.int8)
    ports = [tensor("x", ["rows", 400], np.uint8)], [tensor("y", None, np.int32)]
    model = compile_all_tilings(onnx_model([node("MatMulInteger", ["x", "w"], "y")], *ports, {"w": weights}))
    assert_near(model(x)["y"], exact(x) @ exact(weights), 0)


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, np.float32])
def test_fp8_and_tf32(dtype):
    x, weights = normal(9001, 400).astype(dtype), normal(400, 288, seed=1).astype(dtype)
    graph = ferrule.Graph()
    graph.output(
        "y", ops.cast(graph.input("x", ["rows", 400], dtype), "f32") @ ops.cast(graph.constant(weights), "f32")
    )
    assert_near(compile_all_tilings(graph, precision="tf32")(x)["y"], exact(x) @ exact(weights))


@pytest.mark.parametrize(
    ("name", "depth", "precision"),
    [("Q4_K", 1280, "bf16"), ("Q6_K", 512, "f16"), ("Q8_0", 352, "bf16"), ("IQ4_NL", 96, "f16")],
)
def test_quantized_weights_for_any_number_of_rows(name, depth, precision):
    blocks, weights = random_weights(name, 328, depth)
    graph = ferrule.Graph()
    turned = ops.transpose(graph.weights(blocks, weights.shape, name), [1, 0])
    for number, rows in enumerate(["rows", 7]):
        graph.output(f"y{number}", graph.input(f"x{number}", [rows, depth]) @ turned)
    model = compile_all_tilings(graph, precision=precision)
    for rows in (13001, 50, 5):
        xs = normal(rows, depth), normal(7, depth, seed=1)
        for x, y in zip(xs, model(*xs).values(), strict=True):
            assert_near(y, exact(x) @ exact(weights).T, 2e-3 if precision == "f16" else 1e-2)


def attention_graph(width, dtype, queries="queries", **settings):
    graph = ferrule.Graph()
    q = graph.input("q", ["batch", 6, queries, width], dtype)
    k, v = (graph.input(name, ["batch", 2, "keys", width], dtype) for name in "kv")
    if "mask" in settings:
        settings["mask"] = graph.input("bias", [6, "queries", "keys"], dtype)
    graph.output("y", ops.attention(q, k, v, **settings))
    return graph


def attended(q, k, v, bias=None, causal=False, window=0, mask=None):
    q, k, v = exact(q), exact(k).repeat_interleave(3, 1), exact(v).repeat_interleave(3, 1)
    logits = q @ k.transpose(2, 3) / q.shape[-1] ** 0.5 + (exact(bias) if mask else 0)
    behind = (torch.arange(q.shape[2])[:, None] + k.shape[2] - q.shape[2] - torch.arange(k.shape[2])).cuda()
    is_hidden = (behind < 0) & causal | (behind >= window) & (window > 0)
    return logits.masked_fill(is_hidden, -torch.inf).softmax(-1).nan_to_num() @ v


@pytest.mark.parametrize(
    ("width", "dtype", "precision", "settings"),
    [
        (40, "f16", "f32", {}),
        (64, "f16", "f32", {"causal": True}),
        (72, "f16", "f32", {"mask": True}),
        (128, "f16", "f32", {"causal": True, "window": 200}),
        (256, "f16", "f32", {"causal": True}),
        (20, "f16", "f32", {}),
        (36, "f32", "f32", {"causal": True}),
        (256, "f32", "f32", {}),
        (64, "f32", "tf32", {"causal": True}),
    ],
)
def test_attention_never_stores_scores(width, dtype, precision, settings):
    graph = attention_graph(width, dtype, **settings)
    assert "contract" not in kernel_kinds(graph, **CUDA, precision=precision)
    model, draw = compile_all_tilings(graph, precision=precision), half if dtype == "f16" else normal
    for batch, queries, keys in [(7, 601, 601), (1, 300, 1000), (2, 450, 70)]:
        arrays = [draw(batch, 6, queries, width), *(draw(batch, 2, keys, width, seed=seed) for seed in (1, 2))]
        arrays += [draw(6, queries, keys, seed=3)] if "mask" in settings else []
        assert_near(model(*arrays)["y"], attended(*arrays, **settings), 1e-5 if dtype == precision else 4e-3)


@pytest.mark.parametrize(
    ("width", "queries", "dtype"), [(128, 4, "f16"), (40, 7, "f16"), (256, 1, "f16"), (64, 3, "f32")]
)
def test_attention_of_a_few_queries(width, queries, dtype):
    model = compile_all_tilings(attention_graph(width, dtype, queries, causal=True, window=300))
    draw = half if dtype == "f16" else normal
    for batch, keys in [(1, 2001), (40, 777), (2, 9)]:
        arrays = [draw(batch, 6, queries, width), *(draw(batch, 2, keys, width, seed=seed) for seed in (1, 2))]
        assert_near(model(*arrays)["y"], attended(*arrays, causal=True, window=300), 1e-5 if dtype == "f32" else 4e-3)


@pytest.mark.parametrize("function", ["erf", "tanh"])
def test_quick_functions_are_right_to_the_last_place_of_f16(function):
    graph = ferrule.Graph()
    graph.output("y", getattr(ops, function)(graph.input("x", ["n"], "f16")))
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    y = compile_all_tilings(graph)(x)["y"]
    np.testing.assert_allclose(y, getattr(exact(x), function)().cpu(), rtol=2**-10, atol=2**-24)


def test_attention_with_huge_logits():
    q, k, v = half(9, 6, 500, 64) * 4000, half(9, 2, 500, 64, seed=1) * 4000, half(9, 2, 500, 64, seed=2)
    assert_near(compile_all_tilings(attention_graph(64, "f16"))(q, k, v)["y"], attended(q, k, v))


@pytest.mark.skipif(not has_gpu(), reason="no CUDA device")
@pytest.mark.parametrize(
    ("width", "dtype"), [(64, torch.bfloat16), (128, torch.float16), (256, torch.float16), (48, torch.float32)]
)
def test_the_gradient_of_attention(width, dtype):
    def attend(q, k, v):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    options = {"autotune_level": 4, "exhaustive_tiling_search": True, "fallback": False}
    torch.manual_seed(0)
    *operands, g = (torch.randn(5, 6, 555, width, device="cuda", dtype=dtype, requires_grad=True) for _ in range(4))
    torch.compiler.reset()
    ours = torch.autograd.grad(torch.compile(attend, backend="ferrule", options=options)(*operands), operands, g)
    theirs = torch.autograd.grad(attend(*(each.double() for each in operands)), operands, g.double())
    for actual, expected in zip(ours, theirs, strict=True):
        assert (actual - expected).double().norm() / expected.double().norm() < max(2 * torch.finfo(dtype).eps, 1e-5)


@pytest.mark.skipif(not has_gpu(), reason="no CUDA device")
@pytest.mark.unsanitized
def test_past_2_to_the_31_elements():
    graph = ferrule.Graph()
    x = graph.input("x", ["batch", 1024, 128], "f16")
    weights = half(128, 128) / 8
    graph.output("attended", ops.attention(x, x, x))
    graph.output("product", x @ graph.constant(weights))
    x = torch.randn(2**14 + 3, 1024, 128, device="cuda", dtype=torch.float16)
    attended, product = map(torch.from_dlpack, ferrule.compile(graph, device="cuda")(x).values())
    last = x[-5:]
    torch.testing.assert_close(
        attended[-5:], functional.scaled_dot_product_attention(*[last] * 3), atol=1e-2, rtol=1e-2
    )
    torch.testing.assert_close(product[-5:], last @ torch.from_numpy(weights).cuda(), atol=1e-2, rtol=1e-2)


def test_an_odd_vocabulary_is_padded_for_all_three_products():
    graph = ferrule.Graph()
    x, w = graph.input("x", [520, 512], "f16"), graph.input("w", [1027, 512], "f16")
    g = graph.input("g", [520, 1027], "f16")
    for name, product in {"y": x @ ops.transpose(w, [1, 0]), "dx": g @ w, "dw": ops.transpose(g, [1, 0]) @ x}.items():
        graph.output(name, product)
    # One copy each for w and g, and one for each result that has to be cut.
    assert kernel_kinds(graph, **CUDA).count("loop") == 4
    x, w, g = half(520, 512), half(1027, 512, seed=1), half(520, 1027, seed=2)
    outputs = compile_all_tilings(graph)(x, w, g)
    for y, expected in zip(
        outputs.values(), [exact(x) @ exact(w).T, exact(g) @ exact(w), exact(g).T @ exact(x)], strict=True
    ):
        assert_near(y, expected)
