"""Functions, division and rounding, whose Vulkan instructions are inexact, against NumPy in a wider type."""

import operator

import numpy as np
import pytest

import ferrule
from ferrule import ops
from support import has_vulkan
from test_functions import REFERENCES, TYPES, pairs, spread

pytestmark = pytest.mark.skipif(not has_vulkan(), reason="no Vulkan device")


def check(function, reference, dtype, most_ulps, *inputs):
    graph = ferrule.Graph()
    graph.output("y", function(*(graph.input(f"x{i}", ["n"], dtype) for i in range(len(inputs)))))
    with np.errstate(all="ignore"):
        # C leaves open what a signalling NaN gives.
        inputs = [x * 1 for x in inputs]
        exact = reference(*(x.astype(np.longdouble) for x in inputs))
        # A driver may flush subnormal numbers to zero.
        is_kept = np.all([(x == 0) | ~(np.abs(x) < 2 * np.finfo(TYPES[dtype]).tiny) for x in (*inputs, exact)], 0)
        inputs, exact = [x[is_kept] for x in inputs], exact[is_kept]
        actual, rounded = ferrule.compile(graph, device="vulkan")(*inputs)["y"], exact.astype(TYPES[dtype])
        is_plain = np.isfinite(rounded) & (exact != 0)
        np.testing.assert_array_equal(actual[~is_plain], rounded[~is_plain])
        assert np.array_equal(np.signbit(actual[rounded == 0]), np.signbit(rounded[rounded == 0]))
        ulps = np.where(is_plain, np.abs(actual - exact) / np.spacing(np.nextafter(np.abs(rounded), 0)), 0)
    worst = ulps.argmax()
    assert ulps[worst] <= most_ulps, f"at {[x[worst] for x in inputs]}: {actual[worst]} for {exact[worst]}"


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("name", REFERENCES)
def test_functions(name, dtype):
    check(getattr(ops, name), REFERENCES[name], dtype, 6, spread(TYPES[dtype], count=4000))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("name", "most_ulps"), [("sqrt", 1), ("round", 0), ("floor", 0), ("ceil", 0)])
def test_roots_and_rounding(name, most_ulps, dtype):
    check(getattr(ops, name), getattr(np, name), dtype, most_ulps, spread(TYPES[dtype], count=4000))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    ("function", "reference", "most_ulps"),
    [(operator.truediv, np.divide, 1), (ops.fmod, np.fmod, 0), (operator.pow, np.power, 3)],
)
def test_functions_of_two(function, reference, most_ulps, dtype):
    check(function, reference, dtype, most_ulps, *pairs(TYPES[dtype]))


@pytest.mark.parametrize("dtype", TYPES)
def test_whole_quotients_and_roots_are_exact(dtype):
    a, b = (grid.ravel().astype(TYPES[dtype]) for grid in np.meshgrid(np.arange(1, 300), np.arange(1, 300)))
    check(operator.truediv, np.divide, dtype, 0, a * b, b)
    check(ops.sqrt, np.sqrt, dtype, 0, a * a)
