"""What the tests of the JAX front end share. Importing it skips a test file where JAX is missing.

With `JAX_PLATFORMS=cuda,cpu`, JAX and so `ferrule.jax.jit` are on the GPU.
"""

import os

import numpy as np
import pytest

jax = pytest.importorskip("jax")
jax.config.update("jax_platforms", os.environ.get("JAX_PLATFORMS") or "cpu")
IS_ON_GPU = "cuda" in jax.config.jax_platforms
if IS_ON_GPU:
    # It would otherwise multiply in TF32.
    jax.config.update("jax_default_matmul_precision", "highest")

import ferrule.jax  # noqa: E402

jnp, lax = jax.numpy, jax.lax


def reference(function):
    """`jax.jit` on the CPU, without the optimizations that would take most of a test's time."""
    compiled = jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})
    host = jax.devices("cpu")[0]

    def on_host(*arguments):
        with jax.default_device(host):
            return compiled(*jax.device_put(arguments, host))

    return on_host if IS_ON_GPU else compiled


def assert_same(actual, expected, tolerance=1e-4):
    """Two pytrees have the same structure, types and values. Integers are equal, and NaN is where NaN is."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, ours), theirs in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        name = jax.tree_util.keystr(path)
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), name
        if jnp.issubdtype(ours.dtype, jnp.inexact):
            wide = np.result_type(np.float64, np.complex64 if jnp.iscomplexobj(ours) else np.float32)
            ours, theirs = np.asarray(ours).astype(wide), np.asarray(theirs).astype(wide)
            np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance, err_msg=name)
        else:
            np.testing.assert_array_equal(ours, theirs, err_msg=name)


def check(function, *arguments, tolerance=1e-4):
    assert_same(ferrule.jax.jit(function)(*arguments), reference(function)(*arguments), tolerance)


def printed(function, *arguments, generic=False):
    """The text that JAX gives before any export, which still has its CHLO ops."""
    lowered = jax.jit(function, keep_unused=True).lower(*arguments)
    return lowered.compiler_ir().operation.get_asm(print_generic_op_form=generic)
