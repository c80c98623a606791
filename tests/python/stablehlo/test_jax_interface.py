"""`ferrule.jax.jit`, and `ferrule.compile` of an export."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import ferrule
from jax_support import assert_same, check, jax, jnp, lax, reference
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


def test_arrays_pass_both_ways_without_copies(monkeypatch):
    x, double, outputs = jnp.ones((64, 64)), ferrule.jax.jit(lambda x: x * 2), []
    model, feeds = double.compiled(x)
    assert feeds["x"].ctypes.data == x.unsafe_buffer_pointer()
    assert model(x)["result"][0, 0] == 2
    run = model.run
    monkeypatch.setattr(model, "run", lambda feeds: outputs.append(run(feeds)) or outputs[0])
    assert double(x).unsafe_buffer_pointer() == outputs[0]["result"].ctypes.data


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
    check(lambda x: lax.with_sharding_constraint(x * 2, jax.sharding.NamedSharding(mesh, split)), normal(4))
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


def test_the_examples_of_the_manual(tmp_path, monkeypatch):
    pytest.importorskip("flax")
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[3] / "docs/jax.md").read_text(), re.DOTALL)
    exec("\n".join(blocks), {})
    assert (tmp_path / "classifier.so").exists()
