"""The CPU's own formulas for transcendental functions, against NumPy in a wider type, over the whole range."""

import math
import operator
import platform
from fractions import Fraction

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


def compiled(function, arity, dtype="f32", target="host"):
    graph = ferrule.Graph()
    graph.output("y", function(*(graph.input(f"x{i}", ["n"], dtype) for i in range(arity))))
    model = ferrule.compile(graph, device="cpu", target=target)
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


TYPES = {"f32": np.float32, "f64": np.float64}
TARGETS = ["host", "x86-64-v3"] if platform.machine() == "x86_64" else ["host"]
MAX_ULPS = 4


def specials(dtype):
    """With the neighbours of each point where a formula changes its case, or its result leaves the type's range."""
    limits = np.finfo(dtype)
    edges = [
        0,
        0.5,
        1,
        2,
        3,
        6,
        20,
        2**0.5 - 1,
        2**0.5 + 1,
        2**0.5,
        np.pi / 2,
        np.pi,
        2**40,
        1 / limits.eps,
        limits.eps,
    ]
    edges += [limits.max, limits.tiny, np.log(limits.max), np.log(limits.max) + np.log(2), np.log(limits.tiny)]
    points = np.array([*edges, np.log(limits.smallest_subnormal), np.inf, np.nan], dtype)
    with np.errstate(all="ignore"):
        points = np.concatenate([points, np.nextafter(points, dtype(np.inf)), np.nextafter(points, dtype(0))])
    return np.concatenate([points, -points])


def spread(dtype, seed=0, count=20_000):
    random = np.random.default_rng(seed)
    any_bits = np.frombuffer(random.bytes(count * np.dtype(dtype).itemsize), dtype)
    signs = random.choice([-1, 1], count)
    ordinary = (
        random.uniform(-1, 1, count),
        random.normal(0, 3, count),
        random.uniform(-1.06, 1.06, count) * np.log(np.finfo(dtype).max),
        signs * 2 ** random.uniform(-60, 60, count),
        signs * (1 + random.normal(0, 1, count) * 2 ** random.uniform(-53, 0, count)),
        np.floor(2 ** random.uniform(0, 40, count)) * (np.pi / 2),
    )
    return np.concatenate([specials(dtype), any_bits, *map(dtype, ordinary)])


def check_ulps(function, reference, dtype, *inputs, target="host", most=MAX_ULPS):
    run = compiled(function, len(inputs), dtype, target)
    actual = run(*inputs)
    with np.errstate(all="ignore"):
        exact = reference(*(x.astype(np.longdouble) for x in inputs))
        rounded = exact.astype(actual.dtype)
        is_plain = np.isfinite(rounded) & (exact != 0)
        np.testing.assert_array_equal(actual[~is_plain], rounded[~is_plain])
        assert np.array_equal(np.signbit(actual[rounded == 0]), np.signbit(rounded[rounded == 0]))
        last_place = np.spacing(np.nextafter(np.abs(rounded), actual.dtype.type(0)))
        ulps = np.where(is_plain, np.abs(actual - exact) / last_place, 0)
    worst = ulps.argmax()
    assert ulps[worst] <= most, f"at {[x[worst] for x in inputs]}: {actual[worst]} for {exact[worst]}"
    assert np.array_equal(run(*(x[5:] for x in inputs)), actual[5:], equal_nan=True), "a lane depends on the others"


REFERENCES = {name: getattr(np, name) for name in ("exp", "log", "sin", "cos", "tan", "sinh", "cosh", "tanh")}
REFERENCES |= {f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")}
# In f32 these two give up a little accuracy for speed, and are tested above.
CASES = [(name, dtype) for name in REFERENCES for dtype in TYPES if dtype == "f64" or name not in ("exp", "tanh")]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_functions_are_within_a_few_last_places(name, dtype, target):
    check_ulps(getattr(ops, name), REFERENCES[name], dtype, spread(TYPES[dtype]), target=target)


def test_the_error_function_in_f64():
    """NumPy has none, and the C library's is within one last place."""
    check_ulps(ops.erf, lambda x: np.vectorize(math.erf)(x.astype(np.float64)), "f64", spread(np.float64), most=3)


def pairs(dtype):
    grids = (grid.ravel() for grid in np.meshgrid(specials(dtype), specials(dtype)))
    random = np.random.default_rng(5)
    x = spread(dtype, 1)
    others = [random.permutation(x), dtype(random.normal(0, 2, x.size)), dtype(random.integers(-9, 9, x.size))]
    with np.errstate(all="ignore"):
        to_any_size = dtype(random.uniform(-1.06, 1.06, x.size) * np.log(np.finfo(dtype).max) / np.log(np.abs(x)))
    return np.concatenate([next(grids), x, x, x, np.abs(x)]), np.concatenate([next(grids), *others, to_any_size])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", TYPES)
def test_powers_of_any_sign_and_size(dtype, target):
    x, y = pairs(TYPES[dtype])
    with np.errstate(invalid="ignore"):
        # C leaves open what a signalling NaN gives.
        x, y = x * 1, y * 1
    check_ulps(operator.pow, np.power, dtype, x, y, target=target, most=2)


def test_whole_powers_are_exact_in_f64():
    cases = [(base, power) for base in range(-20, 21) for power in range(-30, 54) if base != 0]
    exact = [(base, power, Fraction(base) ** power) for base, power in cases]
    x, y, expected = np.float64([case for case in exact if Fraction(float(case[2])) == case[2]]).T.copy()
    assert np.array_equal(compiled(operator.pow, 2, "f64")(x, y), expected)


@pytest.mark.parametrize("dtype", TYPES)
def test_remainders_are_exact(dtype):
    x, y = pairs(TYPES[dtype])
    with np.errstate(all="ignore"):
        multiples = y * TYPES[dtype](np.floor(2 ** np.random.default_rng(6).uniform(0, 56, y.size)))
    check_ulps(ops.fmod, np.fmod, dtype, np.concatenate([x, multiples]), np.concatenate([y, y]), most=0)
