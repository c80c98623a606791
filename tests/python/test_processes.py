"""A model as one part of a long-lived process: pickles, forks, signals, memory and other libraries."""

import importlib.util
import multiprocessing
import os
import pickle
import signal
import threading
import time

import numpy as np
import pytest

import ferrule
from ferrule import ops
from networks import bert_layer, graph_of
from support import assert_close, fresh_python, mlp, node, normal, onnx_model, tensor

X = {"x": normal(3, 8)}


def test_a_model_pickles_without_compiling_again(device):
    model = ferrule.compile(mlp(), device=device, params=["bias"])
    model.set_param("bias", normal(16, seed=7))
    data = pickle.dumps(model)
    before = ferrule.cache_stats()
    assert_close((copy := pickle.loads(data)).run(X), model.run(X), 0)
    after = ferrule.cache_stats()
    # A Vulkan driver's pipelines are not in the pickle, and come from the cache.
    assert after.misses == before.misses
    assert after.hits == before.hits or device == "vulkan"
    for each in (model, copy):
        each.set_param("bias", normal(16, seed=8))
    assert_close(pickle.loads(pickle.dumps(copy)).run(X), model.run(X), 0)


@pytest.mark.parametrize("name", ["_pickling._restore", "_pickling._compile", "_options.CompileOptions"])
def test_what_earlier_pickles_name_keeps_its_place(name):
    module, _, attribute = name.partition(".")
    assert pickle.loads(f"cferrule.{module}\n{attribute}\n.".encode()).__name__ == attribute


def test_a_model_pickles_in_the_format_that_it_saves_in():
    model = ferrule.compile(mlp(), output_mode="LLVM_IR", constants_file="inner/weights.bin")
    assert_close(pickle.loads(pickle.dumps(model)).run(X), model.run(X), 0)


def test_a_model_whose_structure_depends_on_inputs_pickles():
    inputs = [tensor("x", [3, 8]), tensor("axes", [1], np.int64)]
    model = ferrule.compile(
        onnx_model([node("ReduceSum", ["x", "axes"], "y", keepdims=0)], inputs, [tensor("y", [None])])
    )
    assert_close(pickle.loads(pickle.dumps(model))(X["x"], np.array([1])), {"y": X["x"].sum(1)})


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_runs_and_compiles():
    model = ferrule.compile(bert_layer(), threads=2)
    feeds = {"x": normal(8, 90, 64), "keep": np.ones((8, 90), bool)}
    expected = model.run(feeds)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: (assert_close(model.run(feeds), expected, 0), ferrule.compile(mlp()).run(X))
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_an_idle_model_uses_no_cpu():
    def workers_seconds():
        return time.process_time() - time.thread_time()

    model = ferrule.compile(bert_layer(), threads=2)
    model.run({"x": normal(8, 90, 64), "keep": np.ones((8, 90), bool)})
    time.sleep(0.3)
    before = workers_seconds()
    time.sleep(0.5)
    assert workers_seconds() - before < 0.1


def endless_loop():
    body = onnx_model(
        [node("Identity", ["going"], "still"), node("Neg", ["value"], "next")],
        [tensor("i", [], np.int64), tensor("going", [], bool), tensor("value", [])],
        [tensor("still", [], bool), tensor("next", [])],
    ).graph
    return onnx_model(
        [node("Loop", ["trips", "", "x"], "y", body=body)],
        [tensor("trips", [], np.int64), tensor("x", [])],
        [tensor("y", [])],
    )


def interrupt(action):
    # A shell's background job starts with this signal ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        action()


def test_ctrl_c_ends_a_loop_and_leaves_the_model_usable():
    model = ferrule.compile(endless_loop())
    interrupt(lambda: model(np.array(2**60), np.float32(1)))
    assert model(np.array(3), np.float32(1))["y"] == -1


def test_ctrl_c_ends_a_compile():
    graph = graph_of(
        lambda x: sum(ops.sum(ops.softmax(x[:, :width]) ** 3, 1) for width in range(1, 500)), x=["rows", 500]
    )
    before = ferrule.cache_stats().entries
    interrupt(lambda: ferrule.compile(graph))
    assert ferrule.cache_stats().entries - before < 400


USES = {
    "ferrule": "assert ferrule.compile(sys.argv[1], cache_dir='').run(feeds)['hidden'].any()",
    "numba": "assert numba.njit(lambda x: x + 1)(1) == 2",
    "onnxruntime": "assert onnxruntime.InferenceSession(sys.argv[1]).run(['hidden'], feeds)[0].any()",
    "torch": "assert torch.ones(1) + 1 == 2",
    "triton": "import triton._C.libtriton as native; native.llvm.init_targets(); native.llvm.context()",
}


@pytest.mark.parametrize("step", [1, -1])
def test_other_compilers_share_the_process_in_either_order(step, mlp_file):
    """Between them, the two orders have every pair both ways round. Each is used before and after the later ones."""
    for name in USES:
        if not importlib.util.find_spec(name):
            pytest.skip(f"no {name}")
    uses = [f"import {name}; {USES[name]}" for name in list(USES)[::step]]
    fresh_python("\n".join(["import sys, numpy; feeds = {'x': numpy.ones((2, 8), 'f')}", *uses, *uses]), mlp_file)
