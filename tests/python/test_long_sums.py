"""Equal terms all round the same way, so a million of them show whether a sum is kept in plain f32."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ferrule
from ferrule import ops
from networks import graph_of

MILLION = 10**6


def tenths(*shape):
    return np.full(shape, 0.1, np.float32)


def result(device, function, fixed, **arrays):
    """Axes longer than 100 are symbolic, unless `fixed`."""
    shapes = {name: [n if fixed or n <= 100 else f"n{n}" for n in x.shape] for name, x in arrays.items()}
    return ferrule.compile(graph_of(function, **shapes), device=device).run(arrays)["y"]


def test_the_mean_of_a_large_image_of_symbolic_size(device):
    x = np.random.default_rng(0).uniform(0.69, 0.71, (1, 3000, 3000, 3)).astype(np.float32)
    model = ferrule.compile(graph_of(lambda x: ops.mean(x, [1, 2]), x=["b", "h", "w", "c"]), device=device)
    assert_allclose(model(x)["y"], x.mean((1, 2), np.float64), rtol=1e-5)


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize(("shape", "axis"), [([MILLION], 0), ([MILLION, 3], 0), ([2, MILLION], 1)], ids=str)
def test_a_running_sum(device, fixed, shape, axis):
    x = tenths(*shape)
    assert_allclose(result(device, lambda x: ops.cumsum(x, axis), fixed, x=x), x.cumsum(axis, np.float64), rtol=1e-5)


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize(
    ("shape", "axes"), [([50_000, 320], [0]), ([3, MILLION], [1]), ([2, 100_000, 5, 16], [1, 2])], ids=str
)
def test_a_sum(device, fixed, shape, axes):
    x = tenths(*shape)
    assert_allclose(result(device, lambda x: ops.sum(x, axes), fixed, x=x), x.sum(tuple(axes), np.float64), rtol=1e-5)


def test_a_long_sum_keeps_an_infinity(device):
    x = tenths(2, 100_000)
    x[0, 7] = np.inf
    assert_allclose(result(device, lambda x: ops.cumsum(x, 1), False, x=x), x.cumsum(1, np.float64), rtol=1e-5)


def test_softmax_and_a_norm(device):
    x = tenths(2, MILLION)
    x[:, 0] = 0.2
    assert_allclose(result(device, ops.softmax, False, x=x).sum(1, np.float64), 1, rtol=1e-5)
    normalized = result(device, lambda x: ops.rms_norm(x, epsilon=0), False, x=x)
    assert_allclose(np.square(normalized).mean(1, np.float64), 1, rtol=1e-5)


@pytest.mark.parametrize("fixed", [False, True])
def test_a_deep_product(device, fixed):
    y = result(device, lambda a, b: a @ b, fixed, a=tenths(7, MILLION), b=np.ones((MILLION, 5), np.float32))
    assert_allclose(y, MILLION / 10, rtol=2e-5)


def test_the_gradient_of_a_weight_over_many_rows(device):
    graph = ferrule.grad(graph_of(lambda x, w: ops.sum(x @ w), x=["rows", 8], w=[8, 8]), "w")
    gradient = ferrule.compile(graph, device=device)(tenths(MILLION, 8), tenths(8, 8))["grad_w"]
    assert_allclose(gradient, MILLION / 10, rtol=1e-4)


def test_attention_over_many_keys(device):
    keys, values = np.zeros((1, 200_000, 8), np.float32), tenths(1, 200_000, 8)
    assert_allclose(result(device, ops.attention, False, q=tenths(1, 2, 8), k=keys, v=values), 0.1, rtol=1e-4)


def test_the_interpreter_is_no_less_exact():
    y = ferrule._interpret(graph_of(ops.sum, x=[MILLION]), {"x": tenths(MILLION)})["y"]
    assert_allclose(y, MILLION / 10, rtol=1e-6)
