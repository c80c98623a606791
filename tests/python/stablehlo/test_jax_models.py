"""Flax models: their results, their training, their kernels and their artifacts."""

import sys
from pathlib import Path

import numpy as np
import pytest

import ferrule
from c_interface import Native
from jax_support import assert_same, check, jax, jnp, printed, reference
from support import kernel_kinds, normal
from test_artifacts import example_program, first_values

nn = pytest.importorskip("flax.linen")
optax = pytest.importorskip("optax")
sys.path.append(str(Path(__file__).parents[3] / "bench"))

from jax_models import Cnn, Mlp, Task, Transformer  # noqa: E402

TASKS = {
    "mlp": Task(Mlp(48), (12, 20)),
    "cnn": Task(Cnn(8), (4, 16, 16, 3)),
    "transformer": Task(Transformer(width=32, layers=1, heads=2, classes=50), (3, 10)),
}


@pytest.mark.parametrize("name", TASKS)
def test_the_forward_pass(name, device):
    task = TASKS[name]
    arguments = task.parameters(), task.batch()[0]
    assert_same(ferrule.jax.jit(task.model.apply, device=device)(*arguments), reference(task.model.apply)(*arguments))


@pytest.mark.parametrize("name", TASKS)
@pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True)
def test_twenty_steps_of_training(name, device):
    task, optimizer = TASKS[name], optax.chain(optax.clip_by_global_norm(1), optax.adamw(1e-3))
    step, histories = task.training_step(optimizer), []
    for engine in (ferrule.jax.jit(step, device=device), reference(step)):
        parameters, losses = task.parameters(), []
        state = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(optimizer.init, parameters))
        for number in range(20):
            parameters, state, loss = engine(parameters, state, *task.batch(number % 2))
            losses.append(loss)
        histories.append((losses, parameters, state))
    assert_same(*histories)
    assert losses[18] < losses[0]


def kinds_of(function, *arguments):
    """Without the elementwise kernels, which pack weights."""
    return [kind for kind in kernel_kinds(printed(function, *arguments)) if kind != "loop"]


def layer(module, x):
    return module.apply, jax.eval_shape(module.init, jax.random.key(0), x), x


QUERIES, KEYS = normal(2, 24, 4, 16), normal(2, 24, 2, 16)
ATTENTIONS = {
    "jax.nn": (jax.nn.dot_product_attention, QUERIES, QUERIES, QUERIES),
    "grouped and causal": (lambda q, k, v: jax.nn.dot_product_attention(q, k, v, is_causal=True), QUERIES, KEYS, KEYS),
    "flax": (nn.dot_product_attention, QUERIES, QUERIES, QUERIES),
    "flax in bf16": (nn.dot_product_attention, *[QUERIES.astype(jnp.bfloat16)] * 3),
    "by hand": (lambda q, k, v: jax.nn.softmax(q @ k.T / 4) @ v, *[normal(24, 16)] * 3),
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_is_one_kernel(name):
    assert kinds_of(*ATTENTIONS[name]) == ["attention"]


@pytest.mark.parametrize("queries", [1, 150])
def test_a_query_that_sees_no_key_averages_them_all(queries):
    """JAX masks with a large finite number, and not with minus infinity."""

    def padded(q, k, lengths):
        mask = nn.make_attention_mask(jnp.arange(queries) < lengths[:, None], jnp.arange(150) < lengths[:, None])
        late = jnp.arange(150) < jnp.arange(queries)[:, None] - 70
        return nn.dot_product_attention(q, k, k, mask=mask), jax.nn.dot_product_attention(q, k, k, mask=late)

    arguments = normal(2, queries, 2, 16), normal(2, 150, 2, 16, seed=1), np.array([0, 40], np.int32)
    assert kinds_of(padded, *arguments) == ["attention"] * 2
    check(padded, *arguments)


def test_a_transformer_has_a_kernel_for_each_product_and_norm():
    task = TASKS["transformer"]
    kinds = kinds_of(task.model.apply, task.parameters(), task.batch()[0])
    assert sorted(kinds) == ["attention"] + ["contract"] * 7 + ["row"] * 3


@pytest.mark.parametrize("norm", [nn.LayerNorm(), nn.LayerNorm(use_fast_variance=False), nn.RMSNorm()], ids=repr)
def test_a_norm_is_one_kernel(norm):
    assert kernel_kinds(printed(*layer(norm, normal(6, 5, 64)))) == ["row"]


@pytest.mark.parametrize("function", [jax.nn.softmax, jax.nn.log_softmax, lambda x: x.argmax(1), lambda x: x.cumsum(1)])
def test_an_op_along_rows_is_one_kernel(function):
    assert kernel_kinds(printed(function, normal(6, 100))) == ["row"]


def test_convolutions_and_pools_get_their_schedules():
    image = normal(8, 28, 28, 64)
    assert kinds_of(*layer(nn.Conv(64, (3, 3)), image)) == ["winograd"]
    assert kinds_of(*layer(nn.Conv(64, (3, 3), strides=2), image)) == ["contract"]
    assert kinds_of(*layer(nn.Conv(64, (3, 3), feature_group_count=64), image)) == ["row"]
    assert kernel_kinds(printed(lambda x: nn.max_pool(x, (3, 3), (2, 2), "SAME"), image)) == ["row"]


def test_a_symbolic_batch_runs_as_a_native_artifact_from_c(tmp_path):
    task = TASKS["cnn"]
    parameters = task.parameters()
    predict = jax.jit(lambda images: task.model.apply(parameters, images))
    exported = jax.export.export(predict)(jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 16, 16, 3"), "f4"))
    model = ferrule.compile(exported)
    assert [(info.name, info.shape) for info in model.manifest.inputs] == [("images", ("batch", 16, 16, 3))]
    assert [(info.name, info.shape) for info in model.manifest.outputs] == [("result", ("batch", 10))]
    model.save(artifact := tmp_path / "model.so")

    images = np.concatenate([np.ones((1, 16, 16, 3), np.float32), normal(4, 16, 16, 3)])
    expected = np.asarray(predict(images))
    for batch in (5, 2):
        assert_same(Native(artifact)(images[:batch]), [expected[:batch]])
    assert_same(first_values(example_program(artifact, "cc"), "f32:1x16x16x3")[:4], expected[0, :4])


def test_an_optimizer_reads_each_gradient_once():
    optimizer, parameters = optax.adamw(1e-3), [normal(40, 50), normal(30, 7), normal(90)]

    def step(parameters, state, gradients):
        updates, state = optimizer.update(gradients, state, parameters)
        return optax.apply_updates(parameters, updates), state

    arguments = parameters, optimizer.init(parameters), [normal(*each.shape, seed=1) for each in parameters]
    check(step, *arguments)
    # The one more counts the steps.
    assert len(kernel_kinds(printed(step, *arguments))) == len(parameters) + 1


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_the_gradient_of_one_element_in_each_row_needs_no_scatter(axis, device):
    x = normal(5, 6, 7)
    # Some are negative, and some out of range.
    labels = np.random.default_rng(0).integers(-9, 9, x.shape, np.int32).take([0], axis)
    gradient = jax.grad(lambda x, labels: (jnp.take_along_axis(x, labels, axis, fill_value=0) * (1 + labels)).sum())
    assert_same(ferrule.jax.jit(gradient, device=device)(x, labels), reference(gradient)(x, labels))
    assert len(kernel_kinds(printed(gradient, x, labels))) <= 2


def test_the_gradient_of_a_narrow_convolutions_weights(device):
    def loss(weights, images):
        y = jax.lax.conv_general_dilated(images, weights, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        return (y**2).mean()

    arguments = normal(3, 3, 3, 8), normal(16, 32, 20, 3)
    assert_same(ferrule.jax.jit(jax.grad(loss), device=device)(*arguments), reference(jax.grad(loss))(*arguments))
