"""`ferrule.jax.jit`, and `ferrule.compile` of an export."""

import gc
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import ferrule
from jax_support import IS_ON_GPU, assert_same, check, jax, jnp, lax, reference
from support import normal

random = jax.random


class Pair(NamedTuple):
    first: object
    second: object


def test_pytrees_keywords_scalars_and_unused_arguments():
    def function(tree, unused, *, scale):
        return {"sum": tree["a"] + tree["b"].first * scale, "rest": [None, tree["b"].second, scale + 1]}

    tree = {"b": Pair(normal(3).astype(np.float64), jnp.arange(4)), "a": jnp.ones(3, jnp.bfloat16)}
    results = ferrule.jax.jit(function)(tree, False, scale=2.5)
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(results))
    assert_same(results, jax.jit(function)(tree, False, scale=2.5))
    assert ferrule.jax.jit(lambda x: {"nothing": None})(1.0) == {"nothing": None}


def test_it_compiles_once_for_each_shape_type_and_static_value():
    traces = []

    def power(x, exponent):
        traces.append(exponent)
        return x**exponent

    compiled = ferrule.jax.jit(power, static_argnames="exponent")
    x = np.arange(3, dtype=np.int32)
    for argument, exponent in [(x, 2), (x + 1, 2), (x, 3), (x[:2], 2), (x.astype(np.float32), 2), (x, 2.0)]:
        assert_same(compiled(argument, exponent), jnp.asarray(argument) ** exponent)
    assert traces == [2, 3, 2, 2, 2.0]
    assert compiled(x, exponent=3).tolist() == [0, 1, 8]


def test_methods_and_options():
    class Scaler:
        factor = 3

        def scale(self, x):
            return x * self.factor

        scale = ferrule.jax.jit(scale, static_argnums=0, threads=1)

    assert Scaler().scale(2.0) == 6
    with pytest.raises(ferrule.OptionError, match="never change"):
        ferrule.jax.jit(jnp.sin, donated_args=["x"])


@pytest.mark.skipif(IS_ON_GPU, reason="on a GPU, XLA provides the arrays")
def test_arrays_pass_both_ways_without_copies(monkeypatch):
    x, double, outputs = jnp.ones((64, 64)), ferrule.jax.jit(lambda x: x * 2), []
    model, feeds = double.compiled(x)
    assert feeds["x"].ctypes.data == x.unsafe_buffer_pointer()
    assert model(x)["result"][0, 0] == 2
    run = model.run
    monkeypatch.setattr(model, "run", lambda feeds: outputs.append(run(feeds)) or outputs[0])
    assert double(x).unsafe_buffer_pointer() == outputs[0]["result"].ctypes.data


def test_a_call_inside_a_traced_function(device):
    if IS_ON_GPU and device != "cuda":
        pytest.skip("XLA's arrays are on the GPU")

    def function(x, key, z, flags, unused, scale):
        # The last results are an argument, a constant, an empty array and one that a loop writes.
        doubled = lax.while_loop(lambda y: y.sum() < 1e3, lambda y: 2 * y, abs(x))
        bits = random.bits(key, (3,))
        return x @ x.T * scale, bits, z * z, ~flags, scale + 1, x, jnp.ones(2), x[:0], doubled, random.split(key)

    def outer(inner):
        def traced(x, *rest):
            *results, keys = inner(x + 1, *rest, 1.0, 2.5)
            return jax.tree.map(lambda each: each * 2, results), random.key_data(keys)

        return jax.jit(traced)

    arguments = normal(5, 7), random.key(1), normal(4) * (1 + 2j), np.array([True, False])
    assert_same(outer(ferrule.jax.jit(function, device=device))(*arguments), outer(function)(*arguments))


@pytest.mark.parametrize("is_traced", [False, True])
def test_gradients_of_integers_pass_in_and_out_as_float0(is_traced):
    def function(given, x, counts):
        return given, *jax.grad(lambda x, counts: (x * counts).sum(), (0, 1), allow_int=True)(x, counts)

    ours = jax.jit(ferrule.jax.jit(function)) if is_traced else ferrule.jax.jit(function)
    given, of_x, of_counts = ours(np.zeros(2, jax.dtypes.float0), normal(3), jnp.arange(3))
    np.testing.assert_array_equal(of_x, [0, 1, 2])
    assert (given.shape, of_counts.shape) == ((2,), (3,))
    assert given.dtype == of_counts.dtype == jax.dtypes.float0


def test_scans_and_vmap_call_it_for_each_step():
    def cell(state, x):
        return jnp.tanh(state + x), state.sum()

    ours, xs = ferrule.jax.jit(cell), normal(6, 4)
    assert_same(lax.scan(ours, xs[0], xs), lax.scan(cell, xs[0], xs))
    assert_same(jax.vmap(ours, (None, 0))(xs[0], xs), jax.vmap(cell, (None, 0))(xs[0], xs))
    with pytest.raises(ferrule.InputError, match="XLA packs arrays of int4"):
        jax.jit(ferrule.jax.jit(lambda x: x.astype(jnp.int4)))(xs)


def test_a_traced_call_outlives_its_function_and_keeps_subnormal_numbers():
    tiny, halve = np.full(99_999, 2e-38, np.float32), ferrule.jax.jit(lambda y: y / 2)
    executable = jax.jit(halve).lower(tiny).compile()
    del halve
    jax.clear_caches()
    gc.collect()
    assert_same(np.asarray(executable(tiny)), tiny / 2, 0)
    assert_same(np.asarray(jax.jit(lambda x: ferrule.jax.jit(lambda y: y / 2)(x))(tiny)), tiny / 2, 0)


def test_results_stay_right_when_calls_overlap_with_those_of_jax():
    """Neither side waits for the other, and both drop their arrays at once."""
    ours, theirs = ferrule.jax.jit(lambda x: x + 1), jax.jit(lambda x: jnp.cumsum(x, 0)[-1] / x.shape[0] + x * 0)
    x, totals = jnp.zeros((512, 512)), []
    for _ in range(50):
        x = theirs(ours(x))
        totals.append(ours(x)[0, 0])
    assert np.array(totals).tolist() == list(range(2, 52))


def test_random_streams_are_equal_bit_for_bit():
    def draw(key):
        first, second = random.split(random.fold_in(key, 7))
        integers = random.bits(first, (3, 5), jnp.uint8), random.randint(second, (9,), -5, 1000)
        return (
            key,
            integers,
            random.uniform(first, (70,)),
            random.bernoulli(second, 0.3, (9,)),
            random.permutation(key, 40),
        )

    def as_bits(tree):
        return [np.asarray(random.key_data(tree[0])), *map(np.asarray, jax.tree.leaves(tree[1:]))]

    actual, expected = ferrule.jax.jit(draw)(random.key(42)), reference(draw)(random.key(42))
    assert actual[0].dtype == expected[0].dtype
    assert_same(as_bits(actual), as_bits(expected), 0)
    check(lambda key: random.normal(key, (999,)), random.PRNGKey(3), tolerance=1e-6)


def exported(function, *shapes, **settings):
    scope = jax.export.SymbolicScope()
    types = [jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape, scope=scope), np.float32) for shape in shapes]
    return jax.export.export(jax.jit(function), **settings)(*types)


def test_symbolic_sizes_keep_their_names_and_their_formulas():
    def function(x, pairs):
        pooled = lax.conv(x[None], jnp.ones((1, x.shape[0], 3)), (2,), "SAME")[0]
        last, steps = lax.scan(lambda h, row: (jnp.tanh(h + row), h), x[0], x)
        return {
            "pooled": pooled,
            "flat": jnp.roll(x, 1, 0).reshape(-1)[1:],
            "steps": steps + last,
            "rows": pairs.reshape(-1, 2).mean(1) + jnp.cumsum(x, 0).argmax(1),
            "best": lax.top_k(pairs, x.shape[0])[0] + lax.reduce(x, 0.0, jnp.hypot, (1,)),
        }

    model = ferrule.compile(exported(function, "rows, width", "2 * rows").mlir_module())
    assert [(info.name, info.shape) for info in model.manifest.inputs] == [
        ("x", ("rows", "width")),
        ("pairs", ("2*rows",)),
    ]
    shapes = {info.name: info.shape for info in model.manifest.outputs}
    assert shapes["result['steps']"] == ("rows", "width")
    assert shapes["result['flat']"] == ("rows*width - 1",)
    for rows, width in [(3, 7), (1, 4)]:
        arguments = normal(rows, width), normal(2 * rows)
        assert_same(list(model(*arguments).values()), jax.tree.leaves(reference(function)(*arguments)))
    with pytest.raises(ferrule.InputError, match=r"'pairs' must be f32\[2\*rows\]"):
        model(normal(3, 7), normal(5))
    with pytest.raises(ferrule.InputError, match="Expected value >= 1 for dimension variable 'width'"):
        model(normal(3, 0), normal(6))


def test_a_symbolic_size_can_be_bound():
    model = ferrule.compile(exported(lambda x: x.mean(0), "batch, 2"), dim_binding={"batch": 4})
    assert model.manifest.inputs[0].shape == (4, 2)
    assert model(np.arange(8, dtype=np.float32).reshape(4, 2))["result"].tolist() == [3, 4]


def test_indices_that_are_meant_to_wrap_are_not_taken_for_sizes():
    def hashed(x):
        return lax.dynamic_slice(x, ((jnp.int32(x.shape[0]) * 1_500_000_001) % 5,), (1,))

    x = np.arange(9, dtype=np.float32)
    constrained = jax.export.symbolic_shape("n", constraints=["n >= 5"])
    model = ferrule.compile(jax.export.export(jax.jit(hashed))(jax.ShapeDtypeStruct(constrained, np.float32)))
    assert_same(model(x)["result"], hashed(x))


def test_sharding_annotations_are_dropped_and_collectives_refused():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), ("devices",))
    split = jax.sharding.PartitionSpec("devices")
    doubled = ferrule.jax.jit(lambda x: lax.with_sharding_constraint(x * 2, jax.sharding.NamedSharding(mesh, split)))
    assert_same(np.asarray(doubled(normal(4))), normal(4) * 2)
    summed = jax.shard_map(lambda x: lax.psum(x, "devices"), mesh=mesh, in_specs=split, out_specs=jax.P())
    with pytest.raises(ferrule.ModelError, match=r"line \d+, column \d+: .*it is a collective"):
        ferrule.jax.jit(summed)(normal(4))


def test_what_cannot_be_compiled_says_why():
    with pytest.raises(ferrule.ModelError, match=r"(?s)3 ops.*custom call @lapack_sgeqrf_ffi.*@lapack_ssyevd_ffi"):
        ferrule.jax.jit(lambda a: jnp.linalg.eigh(jnp.linalg.qr(a)[0]))(normal(3, 3))
    with pytest.raises(ferrule.ModelError, match=r"rng_bit_generator.*threefry"):
        ferrule.jax.jit(random.bits)(random.key(0, impl="rbg"))
    with pytest.raises(ferrule.ModelError, match="callbacks"):
        ferrule.jax.jit(lambda x: jax.pure_callback(np.sin, x, x))(normal(2))
    with pytest.raises(ferrule.ModelError, match="Export it for one platform"):
        ferrule.compile(exported(jnp.sin, "2", platforms=["cpu", "tpu"]))
    with pytest.raises(ferrule.InputError, match=r"Apply ferrule\.jax\.jit last"):
        jax.grad(ferrule.jax.jit(jnp.sin))(1.0)
    with pytest.raises(ferrule.ModelError, match="closes over a value"):
        jax.jit(lambda w: ferrule.jax.jit(lambda x: x * w)(normal(2)))(2.0)


def test_the_examples_of_the_manual(tmp_path, monkeypatch):
    pytest.importorskip("flax")
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[3] / "docs/jax.md").read_text(), re.DOTALL)
    exec("\n".join(blocks), {})
    assert (tmp_path / "classifier.so").exists()
