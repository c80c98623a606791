"""Params, the options that bind and hoist them, and scans."""

import json

import gguf
import numpy as np
import onnx
import pytest

import ferrule
from ferrule import ops
from support import assert_close, cli, mlp, node, normal, onnx_model, reference, tensor

FEEDS = {"x": normal(5, 8)}


def mlp_with(**weights):
    model = mlp()
    for initializer in model.graph.initializer:
        if initializer.name in weights:
            initializer.CopyFrom(onnx.numpy_helper.from_array(weights[initializer.name], initializer.name))
    return model


def test_params(device):
    model = ferrule.compile(mlp(), device=device, params=["w1", "bias"])
    session = model.session()
    assert [(info.name, info.shape) for info in model.manifest.params] == [("w1", (8, 16)), ("bias", (16,))]
    assert_close(model.run(FEEDS), reference(mlp(), FEEDS))
    fresh = normal(8, 16, seed=9)
    expected = reference(mlp_with(w1=fresh), FEEDS)
    model.set_param("w1", fresh)
    fresh[:] = 0
    assert_close(session.run(FEEDS), expected)
    assert ferrule.verify(mlp(), FEEDS, params=["w1"], device=device)


def test_mistakes_with_params():
    with pytest.raises(ferrule.OptionError, match=r"'bais'.*Did you mean 'bias'"):
        ferrule.compile(mlp(), params=["bais"])
    model = ferrule.compile(mlp(), params=["w1"])
    with pytest.raises(ferrule.InputError, match=r"no param 'w2'.*option 'params'"):
        model.set_param("w2", normal(16, 4))
    with pytest.raises(ferrule.InputError, match=r"f32\[8, 16\], not f32\[16, 8\]"):
        model.set_param("w1", normal(16, 8))
    with pytest.raises(ferrule.ModelError, match="fixed shape"):
        ferrule.Graph().param("w", ["rows"])
    reshape = onnx_model(
        [node("Squeeze", ["x", "axes"], "y")], [tensor("x", [1, 3])], [tensor("y", [3])], {"axes": np.array([0])}
    )
    with pytest.raises(ferrule.ModelError, match=r"'axes' decides the structure"):
        ferrule.compile(reshape, params=["axes"])


def scaled_product():
    graph = ferrule.Graph()
    weights = ops.exp(graph.param("w", [64, 32])) * graph.constant(normal(32))
    graph.output("y", graph.input("x", ["rows", 64]) @ weights + graph.param("bias", normal(32, seed=1)))
    return graph


def check_scaled_product(model, w):
    x = normal(3, 64, seed=2)
    assert_close(model(x), {"y": x @ (np.exp(w) * normal(32)) + normal(32, seed=1)}, 1e-4)


def test_a_param_with_no_value_is_named():
    with pytest.raises(ferrule.InputError, match=r"set_param: w$"):
        ferrule.compile(scaled_product())(normal(3, 64))


def test_params_survive_the_text_form():
    model = ferrule.compile(ferrule._inspect(scaled_product()).encode())
    model.set_param("w", normal(64, 32))
    check_scaled_product(model, normal(64, 32))


def test_cache_param_invariant(device):
    each_run, hoisted = (
        ferrule.compile(scaled_product(), device=device, cache_param_invariant=on) for on in (False, True)
    )
    assert (len(each_run.report.kernels) > 1, len(hoisted.report.kernels)) == (True, 1)
    for seed in (3, 4):
        for model in (each_run, hoisted):
            model.set_param("w", normal(64, 32, seed=seed))
            check_scaled_product(model, normal(64, 32, seed=seed))


def test_param_bindings(device):
    model = ferrule.compile(scaled_product(), device=device, param_bindings={"w": normal(64, 32)})
    assert [info.name for info in model.manifest.params] == ["bias"]
    assert len(model.report.kernels) == 1
    check_scaled_product(model, normal(64, 32))
    bound = ferrule.compile(mlp(), device=device, param_bindings={"bias": np.arange(16)})
    assert_close(bound.run(FEEDS), reference(mlp_with(bias=np.arange(16, dtype=np.float32)), FEEDS))
    with pytest.raises(ferrule.OptionError, match=r"f32\[32, 64\] for 'w', which is f32\[64, 32\]"):
        ferrule.compile(scaled_product(), param_bindings={"w": normal(32, 64)})


def test_param_bindings_from_a_file(mlp_file, tmp_path):
    (tmp_path / "options.json").write_text(json.dumps({"param_bindings": {"w1": [[0] * 16] * 8, "bias": [0.5] * 16}}))
    cli("run", mlp_file, "--options", tmp_path / "options.json", "-o", tmp_path)
    assert np.load(tmp_path / "hidden.npy").tolist() == [[0.5] * 16]


@pytest.mark.parametrize("name", ["Q8_0", "Q4_0"])
def test_quant_param_bindings(name, device):
    packed = gguf.quantize(normal(64, 32), gguf.GGMLQuantizationType[name])
    for binding in ((name, packed), {"format": name, "data": packed.tobytes()}):
        model = ferrule.compile(scaled_product(), device=device, quant_param_bindings={"w": binding})
        check_scaled_product(model, gguf.dequantize(packed, gguf.GGMLQuantizationType[name]))
    with pytest.raises(ferrule.OptionError, match=rf"'w'.* {packed.size - 1} bytes are not 64 rows"):
        ferrule.compile(scaled_product(), quant_param_bindings={"w": (name, packed.tobytes()[1:])})


def recurrence(length):
    graph = ferrule.Graph()
    x, start, weights = graph.input("x", [length, 4]), graph.input("start", [4]), graph.param("w", normal(4, 4))

    def step(carried, slices):
        state = ops.tanh(carried[0] @ weights + slices[0] + start)
        return [state], [state * 2]

    (last,), (each,) = ops.scan(step, [start], [x])
    graph.output("last", last)
    graph.output("each", each)
    return graph


def check_recurrence(model, length):
    x, start = normal(length, 4, seed=1), normal(4, seed=2)
    states = [start]
    for row in x:
        states.append(np.tanh(states[-1] @ normal(4, 4) + row + start))
    assert_close(model(x, start), {"last": states[-1], "each": 2 * np.stack(states)[1:]})


@pytest.mark.parametrize(("limit", "has_loop"), [(0, True), (4, True), (5, False), (2**32 - 1, False)])
def test_scan_unroll_max_length(limit, has_loop, device):
    model = ferrule.compile(
        recurrence("length"), device=device, dim_binding={"length": 5}, scan_unroll_max_length=limit
    )
    assert ("host" in [kernel.kind for kernel in model.report.kernels]) == has_loop
    check_recurrence(model, 5)


@pytest.mark.parametrize("hoists", [False, True])
def test_scan_of_any_length(hoists, device):
    model = ferrule.compile(recurrence("length"), device=device, cache_param_invariant=hoists)
    for length in (0, 1, 7):
        check_recurrence(model, length)


@pytest.mark.parametrize("limit", [0, 3, 64])
def test_nested_scans(limit):
    graph = ferrule.Graph()

    def add_row(total, rows):
        return ops.scan(lambda inner, items: ([inner[0] + items[0]], [inner[0]]), total, rows)

    graph.output("before", ops.scan(add_row, [graph.scalar(0)], [graph.input("x", [4, 3])])[1][0])
    x = normal(4, 3)
    assert_close(ferrule.compile(graph, scan_unroll_max_length=limit)(x), {"before": x.cumsum().reshape(4, 3) - x})


def test_mistakes_with_scans():
    graph, leaked = ferrule.Graph(), []
    x = graph.input("x", [3, 2])
    ops.scan(lambda carried, slices: (leaked.extend(slices) or carried, []), [x], [x])
    with pytest.raises(ferrule.ModelError, match="outside it"):
        graph.output("y", leaked[0])
    with pytest.raises(ferrule.ModelError, match=r"carried value 0 is f32\[3, 2\].*f32\[2\]"):
        ops.scan(lambda carried, slices: (slices, []), [x], [x])
    with pytest.raises(ferrule.ModelError, match="two lists"):
        ops.scan(lambda carried, slices: carried[0], [x], [x])
    with pytest.raises(ferrule.ModelError, match="one length"):
        ops.scan(lambda carried, slices: ([], slices), [], [x, x[:2]])
