"""JAX's functions and their gradients, compared with JAX. A family is one program, which keeps the tests quick."""

import numpy as np
import pytest

import ferrule
from jax_functions import DIFFERENTIABLE, INPUTS, PLAIN
from jax_support import assert_same, check, jax, jnp, printed, reference
from support import normal


def with_gradients(function, names):
    """Gives the results, and the cotangents of the float arguments for random cotangents of those."""
    varied = [name for name in names if jnp.issubdtype(INPUTS[name].dtype, jnp.inexact)]

    def both(inputs):
        results, pull_back = jax.vjp(
            lambda chosen: function(*((inputs | chosen)[name] for name in names)),
            {name: inputs[name] for name in varied},
        )
        return results, pull_back(jax.tree.map(lambda y: normal(*y.shape).astype(y.dtype), results))

    return both


def program_of(cases, *, gradients=False):
    def run(inputs):
        return {
            case: with_gradients(function, names)(inputs) if gradients else function(*(inputs[name] for name in names))
            for case, (function, names) in cases.items()
        }

    return run


def test_at_least_150_functions_are_compared_with_their_gradients():
    assert len({case for cases in DIFFERENTIABLE.values() for case in cases}) >= 150


@pytest.mark.parametrize("family", DIFFERENTIABLE)
def test_values_and_gradients(family):
    check(program_of(DIFFERENTIABLE[family], gradients=True), INPUTS)


@pytest.mark.parametrize("family", PLAIN)
def test_values(family):
    check(program_of(PLAIN[family]), INPUTS)


@pytest.mark.parametrize("generic", [False, True], ids=["custom form", "generic form"])
def test_text_as_jax_prints_it(generic):
    """An export has decomposed the CHLO ops, which this text still has."""
    every = {case: call for cases in (*DIFFERENTIABLE.values(), *PLAIN.values()) for case, call in cases.items()}
    chosen = "erf erfc erf_inv lgamma digamma sinh arccos square nextafter top_k argmax lexsort reduce_precision slice"
    chosen += " pad_between conv_spread einsum take_fill scatter_add max_pool cummin switch scan odd_irfft"
    program = program_of({case: every[case] for case in chosen.split()})
    arrays = [np.stack([x.real, x.imag], -1) if np.iscomplexobj(x) else x for x in jax.tree.leaves(INPUTS)]
    outputs = ferrule.compile(printed(program, INPUTS, generic=generic))(*arrays)
    expected = reference(program)(INPUTS)
    assert_same(jax.tree.structure(expected).unflatten(outputs.values()), expected)


def test_special_functions_in_double_precision():
    def special(x, unit):
        return jax.lax.erfc(x) * jnp.exp(x * x), jax.lax.erf_inv(unit), jax.lax.lgamma(x), jax.lax.digamma(x)

    with jax.enable_x64():
        arguments = np.linspace(-2.45, 9.1, 30), np.tanh(np.linspace(-9, 9, 31))
        outputs = ferrule.compile(printed(special, *arguments))(*arguments)
        assert_same(tuple(outputs.values()), reference(special)(*arguments), 1e-9)


def test_the_ops_of_linear_algebra_that_other_platforms_get():
    def solves(a, b):
        solve = jax.lax.linalg.triangular_solve
        return (
            jax.lax.linalg.cholesky(a @ a.mT),
            solve(a, b, left_side=True, lower=True, unit_diagonal=True),
            solve(a, b.mT, transpose_a=True),
        )

    arguments = normal(2, 9, 9) + 4 * np.eye(9, dtype=np.float32), normal(2, 9, 3)
    exported = jax.export.export(jax.jit(solves), platforms=["tpu"])(*arguments)
    assert "stablehlo.cholesky" in exported.mlir_module()
    assert_same(tuple(ferrule.compile(exported)(*arguments).values()), reference(solves)(*arguments))


def test_a_scatter_that_covers_its_whole_operand():
    def overwrite(x, y, start):
        whole = jax.lax.ScatterDimensionNumbers((0,), (), (0,))
        return [scatter(x, start, y, whole) for scatter in (jax.lax.scatter, jax.lax.scatter_add)]

    for start in (0, 1):
        check(overwrite, normal(3), normal(3, seed=1), np.array([start], np.int32))


def test_empty_arrays():
    def of_nothing(empty, image):
        too_wide = jax.lax.conv(image, jnp.ones((1, 1, 9)), (1,), "VALID")
        return empty.sum(0), empty.T @ empty, jnp.sort(empty, 0), jnp.cumsum(empty, 0), too_wide

    check(of_nothing, normal(0, 3), normal(1, 1, 4))
