"""Writing over a state, a donated input or a spent buffer changes no result."""

import numpy as np
import pytest

import ferrule
from ferrule import ops
from support import normal


def test_a_state_takes_the_old_value_of_another(device):
    graph = ferrule.Graph()
    first, second = graph.state("first", [3]), graph.state("second", [3])
    graph.update(first, graph.input("x", [3]))
    graph.update(second, first)
    graph.output("y", second * 2)
    model = ferrule.compile(graph, device=device)
    assert [model(np.full(3, step, np.float32))["y"][0] for step in (1, 2, 3, 4)] == [0, 0, 2, 4]


@pytest.mark.parametrize("width", [11, 13, 14])
def test_a_window_adds_to_each_pixel_once(width, device):
    graph = ferrule.Graph()
    x, total = graph.input("x", [1, 4, width, 32]), graph.input("total", [1, 4, width, 32])
    pooled = ops.max_pool(ops.transpose(x, [0, 3, 1, 2]), [3, 3], strides=[1, 1], padding=[1, 1])
    graph.output("y", total + ops.transpose(pooled, [0, 2, 3, 1]))
    model = ferrule.compile(graph, device=device, donated_args=["total"])
    assert model.report.donated_inputs == ("total",)
    ones = np.ones((1, 4, width, 32), np.float32)
    np.testing.assert_array_equal(model(ones, ones * 0)["y"], ones)


@pytest.mark.parametrize("width", [5, 100, 40_000])
def test_a_row_is_written_over_its_spent_operand(width, device):
    graph = ferrule.Graph()
    logits = graph.input("x", ["rows", 8]) @ graph.constant(normal(8, width, seed=1))
    graph.output("y", ops.softmax(logits) @ graph.constant(normal(width, 8, seed=2)))
    assert ferrule.reflect(graph, "lir", dim_binding={"rows": 64}).arena_bytes < 1.5 * 64 * width * 4
    weights = np.exp(normal(67, 8) @ normal(8, width, seed=1), dtype=np.float64)
    expected = weights / weights.sum(-1, keepdims=True) @ normal(width, 8, seed=2)
    np.testing.assert_allclose(ferrule.compile(graph, device=device)(normal(67, 8))["y"], expected, atol=1e-4)


def test_a_model_with_state_a_loop_and_a_sort_copies_no_state_and_keeps_its_donation(device):
    weights = normal(8, 8, seed=1) / 3
    graph = ferrule.Graph()
    x, total = graph.input("x", ["length", 8]), graph.input("total", [8])
    hidden, cache = graph.state("hidden", [1, 8]), graph.state("cache", [100, 8])

    def step(carried, rows):
        after = ops.tanh(carried[0] @ graph.constant(weights) + rows[0])
        return [after, ops.scatter(carried[1], ops.reshape(rows[1], [1]), after)], []

    (last, written), _ = ops.scan(step, [hidden, cache], [x, graph.arange(x.shape[0])])
    graph.update(hidden, last)
    graph.update(cache, written)
    graph.output("best", ops.argsort(ops.sum(written, 0), descending=True)[:3])
    graph.output("sum", total + ops.sum(written, 0))
    model = ferrule.compile(graph, device=device, donated_args=["total"])
    assert (model.report.copied_states, model.report.donated_inputs) == ((), ("total",))
    # No launch so much as walks the cache, but for the sums.
    assert ferrule._inspect(graph, "lir").count("loop [800 | ]") == 0

    expected_hidden, expected_cache = np.zeros((1, 8)), np.zeros((100, 8))
    for length in (5, 2, 70):
        for row, each in enumerate(x := normal(length, 8, seed=length)):
            expected_cache[row] = expected_hidden = np.tanh(expected_hidden @ weights + each)
        outputs = model(x, np.ones(8, np.float32))
        np.testing.assert_allclose(outputs["sum"], 1 + expected_cache.sum(0), atol=1e-4)
        np.testing.assert_array_equal(outputs["best"], np.argsort(-expected_cache.sum(0))[:3])


def test_a_run_that_fails_midway_leaves_the_state_whole_or_says_that_it_has_not(device):
    graph = ferrule.Graph()
    ids, early = graph.input("ids", ["length"], "i64"), graph.input("early", ["few"], "i64")
    table, count, total = (
        graph.constant(np.arange(5, dtype=np.float32)),
        graph.state("count", []),
        graph.state("total", []),
    )
    graph.update(count, count + 1)
    (zero,), _ = ops.scan(lambda carried, rows: ([carried[0] * rows[0]], []), [table[0]], [ops.gather(table, early)])
    (last,), _ = ops.scan(lambda carried, rows: ([carried[0] + ops.gather(table, rows[0])], []), [total], [ids])
    graph.update(total, last)
    graph.output("y", last + count * 100 + zero)
    model, good = ferrule.compile(graph, device=device), np.array([1, 2])
    assert model(good, good)["y"] == 3
    with pytest.raises(ferrule.InputError, match="index 9"):
        model(good, np.array([9, 0]))
    # A GPU reports a bad index only at the next wait, and has run on until then.
    if device != "cpu":
        model.reset()
        model(good, good)
    assert model(good, good)["y"] == 106
    with pytest.raises(ferrule.InputError, match="index 9"):
        model(np.array([1, 9]), good)
    with pytest.raises(ferrule.InputError, match="part of the state"):
        model(good, good)
    model.reset()
    assert model(good, good)["y"] == 3
