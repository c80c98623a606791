"""A model whose structure depends on its inputs keeps a program for each of their recent values."""

import os
import threading

import numpy as np
import pytest

import ferrule
from support import node, onnx_model, tensor


@pytest.fixture
def specialised():
    """A model that is compiled for each axis, and a list that each compile appends to. That waits for `may_compile`."""
    compiles, may_compile = [], threading.Event()
    may_compile.set()

    @ferrule.register_op("test::Slow")
    def slow(graph, x):
        compiles.append(x.shape)
        assert may_compile.wait(20)
        return x

    nodes = [node("Unsqueeze", ["x", "axes"], "raised"), node("Slow", ["raised"], "y", domain="test")]
    model = ferrule.compile(
        onnx_model(nodes, [tensor("x", [1] * 19), tensor("axes", [1], np.int64)], [tensor("y", None)])
    )
    yield lambda axis: model(np.ones([1] * 19, np.float32), np.int64([axis])), compiles, may_compile
    ferrule.unregister_op("test::Slow")


def test_the_least_recently_used_specialisation_goes(specialised):
    run, compiles, _ = specialised
    for axis in range(20):
        run(axis)
        run(0)
    assert len(compiles) == 20
    run(5)
    assert len(compiles) == 20
    run(4)
    assert len(compiles) == 21


def test_other_runs_go_on_while_a_specialisation_compiles(specialised):
    run, compiles, may_compile = specialised
    run(0)
    may_compile.clear()
    waiting = [threading.Thread(target=run, args=(1,)) for _ in range(3)]
    for thread in waiting:
        thread.start()
    while len(compiles) < 2:
        os.sched_yield()
    run(0)
    assert all(thread.is_alive() for thread in waiting)
    may_compile.set()
    for thread in waiting:
        thread.join()
    assert len(compiles) == 2
