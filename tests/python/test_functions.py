"""The CPU's own formulas for transcendental functions, against NumPy in f64, over the whole range of f32."""

import math
import operator

import numpy as np
import pytest

import ferrule
from ferrule import ops

SPECIAL = np.float32([0, -0.0, 1, -1, 2, -2, 3, -3, 0.5, -0.5, 10, np.inf, -np.inf, np.nan, 1e-45, 3.4e38, 2**40])
COUNT = 50_001


def samples(seed):
    random = np.random.default_rng(seed)
    any_bits = random.integers(0, 2**32, COUNT, np.uint32).view(np.float32)
    near_zeros_of_sinusoids = np.float32(random.integers(-(10**6), 10**6, COUNT) * (np.pi / 2))
    return np.concatenate([SPECIAL, any_bits, np.float32(random.normal(0, 5, COUNT)), near_zeros_of_sinusoids])


def compiled(function, arity):
    graph = ferrule.Graph()
    graph.output("y", function(*(graph.input(f"x{i}", ["n"]) for i in range(arity))))
    model = ferrule.compile(graph, device="cpu")
    return lambda *inputs: model(*inputs)["y"]


def check(function, reference, *inputs, relative=1.2e-7, absolute=1.5e-45):
    run = compiled(function, len(inputs))
    actual = run(*inputs)
    with np.errstate(all="ignore"):
        expected = reference(*(x.astype(np.float64) for x in inputs)).astype(np.float32)
    np.testing.assert_allclose(actual, expected, rtol=relative, atol=absolute)
    assert np.array_equal(np.signbit(actual[expected == 0]), np.signbit(expected[expected == 0]))
    assert np.array_equal(run(*(x[5:] for x in inputs)), actual[5:], equal_nan=True), "a lane depends on the others"


@pytest.mark.parametrize(
    ("name", "reference"), [("exp", np.exp), ("log", np.log), ("tanh", np.tanh), ("erf", np.vectorize(math.erf))]
)
def test_formulas_in_f32(name, reference):
    check(getattr(ops, name), reference, samples(0), relative=4.6e-7, absolute=1.7e-38)


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_sinusoids_are_within_the_last_place(name):
    check(getattr(ops, name), getattr(np, name), samples(1))


def test_powers_are_within_the_last_place():
    random = np.random.default_rng(2)
    bases = samples(3)
    with np.errstate(all="ignore"):
        to_any_size = np.float32(random.uniform(-155, 130, bases.size) / np.log2(np.abs(bases)))
    special_bases, special_exponents = (grid.ravel() for grid in np.meshgrid(SPECIAL, SPECIAL))
    check(
        operator.pow,
        np.power,
        np.concatenate([special_bases, bases, np.abs(bases), np.abs(bases)]),
        np.concatenate([special_exponents, samples(4), np.float32(random.normal(0, 2, bases.size)), to_any_size]),
    )


def test_whole_powers_are_exact():
    bases, exponents = (grid.ravel() for grid in np.meshgrid(np.arange(1, 17), np.arange(7)))
    assert np.array_equal(compiled(operator.pow, 2)(np.float32(bases), np.float32(exponents)), bases**exponents)
