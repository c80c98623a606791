"""grad, jvp and vmap, alone and composed. `onnx/gradient_cases.py` checks them on every op."""

import numpy as np
import pytest

import ferrule
from ferrule import ops
from networks import bert_layer, graph_of, residual_block
from support import TARGETS, assert_close, kernel_kinds, mlp, normal


def energy():
    return graph_of(lambda x, w: ops.sum(ops.tanh(x @ w) ** 2), x=["rows", 4], w=[4, 3])


def test_hessian_vector_products(device):
    torch = pytest.importorskip("torch")
    x, w, direction = normal(5, 4), normal(4, 3, seed=1), normal(4, 3, seed=2)
    gradient = ferrule.grad(energy(), "w")
    forward = ferrule.compile(ferrule.jvp(gradient, "w"), device=device)(x=x, w=w, tangent_w=direction)
    twice = ferrule.compile(ferrule.grad(gradient, "w", cotangents=True), device=device)(
        x=x, w=w, cotangent_grad_w=direction
    )
    _, expected = torch.autograd.functional.hvp(
        lambda w: (torch.tensor(x) @ w).tanh().square().sum(), torch.tensor(w), torch.tensor(direction)
    )
    for actual in (forward["tangent_grad_w"], twice["grad_w"]):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_a_gradient_for_each_sample(device):
    samples, w = normal(6, 5, 4), normal(4, 3, seed=1)
    one = ferrule.compile(ferrule.grad(energy(), "w"))
    each = ferrule.compile(ferrule.vmap(ferrule.grad(energy(), "w"), "x"), device=device)(samples, w)
    assert_close(each, {"grad_w": np.stack([one(x, w)["grad_w"] for x in samples])})
    total = ferrule.compile(ferrule.grad(ferrule.vmap(energy(), {"x": 1}), "w", cotangents=True), device=device)
    assert_close(
        total(x=samples.swapaxes(0, 1), w=w, cotangent_y=np.ones(6, np.float32)),
        {"grad_w": each["grad_w"].sum(0)},
        1e-4,
    )


def test_initializers_have_gradients(device):
    x, weights = normal(3, 8), normal(3, 16, seed=5)
    model = ferrule.compile(ferrule.grad(mlp(), "bias", of="hidden", cotangents=True, keep_outputs=True), device=device)
    results = model(x=x, cotangent_hidden=weights)
    np.testing.assert_allclose(results["grad_bias"], (weights * (results["hidden"] > 0)).sum(0), atol=1e-6)


@pytest.mark.parametrize("length", [0, 1, 70])
def test_a_scan_of_any_length(length, device):
    torch = pytest.importorskip("torch")

    def recurrence(xs, w, start):
        def body(carried, slices):
            state = ops.tanh(carried[0] @ w + slices[0])
            return [state], [state * state]

        [last], [all_states] = ops.scan(body, [start], [xs])
        return ops.sum(last) + ops.sum(all_states)

    arrays = [normal(length, 2, 3), normal(3, 3, seed=1) / 2, normal(2, 3, seed=2)]
    graph = graph_of(recurrence, xs=["length", 2, 3], w=[3, 3], start=[2, 3])
    xs, w, state = leaves = [torch.tensor(array, requires_grad=True) for array in arrays]
    total = 0
    for x in xs:
        state = torch.tanh(state @ w + x)
        total = total + state.square().sum()
    expected = torch.autograd.grad(total + state.sum(), leaves, materialize_grads=True)
    for actual, wanted in zip(
        ferrule.compile(ferrule.grad(graph), device=device)(*arrays).values(), expected, strict=True
    ):
        np.testing.assert_allclose(actual, wanted, atol=1e-4)


@pytest.mark.parametrize(("causal", "kv_heads", "masked"), [(True, 4, False), (False, 2, True)])
def test_attention_stores_no_scores(causal, kv_heads, masked):
    torch = pytest.importorskip("torch")
    graph = ferrule.Graph()
    q, k, v = (
        graph.input(name, [2, heads, "length", 16]) for name, heads in zip("qkv", (4, kv_heads, kv_heads), strict=True)
    )
    keep = graph.input("keep", [2, 1, 1, "length"], "bool")
    graph.output("y", ops.attention(q, k, v, causal=causal, mask=keep if masked else None))
    gradient = ferrule.grad(graph, cotangents=True)
    assert "length * length" not in ferrule._inspect(gradient, "lir").partition("buffer 0")[2]
    model = ferrule.compile(gradient)
    for length in (1, 37, 130):
        arrays = [normal(2, heads, length, 16, seed=seed) for seed, heads in enumerate((4, kv_heads, kv_heads, 4))]
        mask = np.arange(length) <= np.array([length, length // 2]).reshape(2, 1, 1, 1)
        leaves = [torch.tensor(array, requires_grad=True) for array in arrays[:3]]
        y = torch.nn.functional.scaled_dot_product_attention(
            *leaves, torch.tensor(mask) if masked else None, is_causal=causal, enable_gqa=True
        )
        expected = torch.autograd.grad(y, leaves, torch.tensor(arrays[3]))
        for actual, wanted in zip(model(*arrays[:3], mask, arrays[3]).values(), expected, strict=True):
            np.testing.assert_allclose(actual, wanted, atol=2e-5)


@pytest.mark.parametrize("seed", range(8))
def test_convolutions_in_f32(seed, device):
    torch = pytest.importorskip("torch")
    random = np.random.default_rng(seed)
    strides, dilations, kernel = random.integers(1, 4, (3, 2)).tolist()
    padding, groups = random.integers(0, 3, 2).tolist(), int(random.choice([1, 1, 2]))
    inputs, outputs = (groups * random.choice([1, 3, 16, 37], 2)).tolist()
    x, w = normal(3, inputs, 11, 14), normal(outputs, inputs // groups, *kernel, seed=1)
    graph = graph_of(
        lambda x, w: ops.conv(x, w, strides=strides, padding=padding, dilations=dilations, groups=groups),
        x=["batch", inputs, "height", 14],
        w=w.shape,
    )
    leaves = [torch.tensor(array, requires_grad=True) for array in (x, w)]
    y = torch.nn.functional.conv2d(*leaves, None, strides, padding, dilations, groups)
    weights = normal(*y.shape, seed=2)
    results = ferrule.compile(ferrule.grad(graph, cotangents=True), device=device)(x, w, weights)
    for actual, wanted in zip(results.values(), torch.autograd.grad(y, leaves, torch.tensor(weights)), strict=True):
        np.testing.assert_allclose(actual, wanted, atol=2e-4)


def test_cross_entropy_has_one_kernel_for_its_gradient():
    graph = ferrule.Graph()
    graph.output(
        "loss", ops.sum(ops.cross_entropy(graph.input("x", ["rows", 300]), graph.input("labels", ["rows"], "i64")))
    )
    assert kernel_kinds(ferrule.grad(graph)) == ["row"]


def test_a_side_that_was_not_taken_gives_no_nan(device):
    graph = graph_of(lambda x: ops.sum(ops.where(x > 0, ops.sqrt(x), 0) + ops.stop_gradient(x)), x=[3])
    assert ferrule.compile(ferrule.grad(graph), device=device)(np.float32([-1, 0, 4]))["grad_x"].tolist() == [
        0,
        0,
        0.25,
    ]


def written_product():
    graph = ferrule.Graph()
    x, w = graph.input("x", ["rows", 40]), graph.input("w", [40, 24])
    graph.output(
        "y",
        graph.kernel(
            ["rows", 24],
            lambda i, j: graph.sum_over(40, lambda k: ops.element_at(x, [i, k]) * ops.element_at(w, [k, j])),
        ),
    )
    return graph


def test_a_written_product_becomes_a_real_one_and_has_a_gradient(device):
    x, w, weights = normal(7, 40), normal(40, 24, seed=1), normal(7, 24, seed=2)
    for raises in (False, True):
        assert ("contract" in kernel_kinds(written_product(), raise_kernels=raises)) == raises
        assert_close(ferrule.compile(written_product(), device=device, raise_kernels=raises)(x, w), {"y": x @ w})
    with pytest.raises(ferrule.ModelError, match="raise_first"):
        ferrule.grad(written_product(), cotangents=True)
    gradient = ferrule.grad(written_product(), cotangents=True, raise_kernels=True, raise_first=True)
    assert_close(
        ferrule.compile(gradient, device=device)(x, w, weights), {"grad_x": weights @ w.T, "grad_w": x.T @ weights}
    )


@pytest.mark.parametrize("network", [bert_layer, residual_block])
def test_gradients_compile_for_cuda(network):
    assert "__global__" in ferrule._inspect(ferrule.grad(network(), cotangents=True), "code", **TARGETS["cuda"])


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda: ferrule.grad(energy(), "v"), "no 'v'"),
        (lambda: ferrule.grad(mlp()), "not one number"),
        (lambda: ferrule.grad(bert_layer(), "keep", cotangents=True), "no derivative"),
        (lambda: ferrule.vmap(energy(), "z"), "no 'z'"),
    ],
)
def test_mistakes(transform, message):
    with pytest.raises(ferrule.OptionError, match=message):
        transform()
