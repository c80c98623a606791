"""Models past a stated limit are refused by name, and those near one stay small."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal
from onnx import helper, numpy_helper

import ferrule
from small_models import floats, parse, run
from support import fresh_python, node, onnx_model, tensor


def with_functions(*bodies):
    header = '<domain: "local", opset_import: ["": 21, "local": 1]>'
    functions = (f"{header} F{i} (x) => (y) {{ {body} }}" for i, body in enumerate(bodies))
    return parse("\n".join(["g (float[1] x) => (y) { y = local.F0(x) }", *functions]))


def nested_functions(depth):
    return with_functions(*(f"y = local.F{i}(x)" for i in range(1, depth)), "y = Neg(x)")


def test_cycle():
    with pytest.raises(ferrule.ModelError, match="cycle through Add:y"):
        ferrule.compile(parse("g (float[2] x) => (y) { y = Add(x, z) z = Neg(y) }"))


def test_nesting():
    assert_array_equal(ferrule.compile(nested_functions(32))(floats([3]))["y"], [-3])
    for model in (nested_functions(33), with_functions("y = local.F0(x)")):
        with pytest.raises(ferrule.ModelError, match="nested more than 32 deep"):
            ferrule.compile(model)


def test_functions_that_expand_exponentially():
    model = with_functions(*(f"z = local.F{i}(x) y = local.F{i}(z)" for i in range(1, 30)), "y = Neg(x)")
    with pytest.raises(ferrule.ModelError, match="more than 1000000 nodes"):
        ferrule.compile(model)


def test_nested_loops_share_the_limit_on_unrolling():
    step = "y3 = Add(x3, x0)"
    for i in (3, 2, 1):
        body = f"each (int64 i{i}, bool go{i}, float[1] x{i}) => (go{i}, y{i}) {{ {step} }}"
        step = f'y{i - 1} = Loop(trips, "", x{i - 1}) <body = {body}>'
    model = ferrule.compile(parse(f"g (float[1] x0) => (y0) <int64 trips = {{9}}> {{ {step} }}"))
    assert_array_equal(model(floats([1]))["y0"], [1 + 9**3])
    assert [kernel.kind for kernel in model.report.kernels].count("host") == 2 * 9


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (f"g (float[{2**40}, {2**40}] x) => (y) {{ y = Neg(x) }}", "does not fit in 64 bits"),
        (f"g () => (y) <int64[1] n = {{{2**60}}}> {{ y = ConstantOfShape(n) }}", "too large to exist"),
        ("g () => (y) <int64[1] n = {-2}> { y = ConstantOfShape(n) }", "-2 cannot be a size"),
        (f"g (float[{', '.join('1' * 33)}] x) => (y) {{ y = Neg(x) }}", "33 axes, and the limit is 32"),
        (
            f"""g (float[2] x) => (y) <int64[1] n = {{{2**40}}}, int64 zero = {{0}}> {{
                zeros = Expand(zero, n) axes = ReduceMax(zeros) y = Unsqueeze(x, axes) }}""",
            "depends on a tensor that is too large",
        ),
    ],
    ids=["product", "size", "negative", "rank", "axes"],
)
def test_absurd_sizes(text, reason):
    with pytest.raises(ferrule.ModelError, match=reason):
        ferrule.compile(parse(text))


def test_sparse_tensors():
    values, offsets = numpy_helper.from_array(floats([5, 7])), numpy_helper.from_array(np.array([1, 2]))
    assert_array_equal(
        run("Constant", sparse_value=helper.make_sparse_tensor(values, offsets, [2, 2])), [[0, 5], [7, 0]]
    )
    with pytest.raises(ferrule.ModelError, match="a sparse tensor has 8589934592 elements"):
        run("Constant", sparse_value=helper.make_sparse_tensor(values, offsets, [2**33]))


GROWTH_OF_PEAK_MEMORY = """
import re, sys, ferrule
def peak():
    return 1024 * int(re.findall(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[0])
before = peak()
ferrule.compile(sys.argv[1])
print(peak() - before)
"""


@pytest.mark.unsanitized
def test_external_weights_are_not_resident_twice(tmp_path):
    layers, width = 16, 4096
    nodes = [node("MatMul", [f"y{i}", f"w{i}"], f"y{i + 1}") for i in range(layers)]
    model = onnx_model(nodes, [tensor("y0", [1, width])], [tensor(f"y{layers}", [1, width])])
    for i in range(layers):
        weights = model.graph.initializer.add(name=f"w{i}", data_type=onnx.TensorProto.FLOAT, dims=[width, width])
        weights.data_location = onnx.TensorProto.EXTERNAL
        weights.external_data.add(key="location", value="weights.bin")
        weights.external_data.add(key="offset", value=str(i * width * width * 4))
    size = layers * width * width * 4
    with (tmp_path / "weights.bin").open("wb") as file:
        file.truncate(size)
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    assert size < int(fresh_python(GROWTH_OF_PEAK_MEMORY, tmp_path / "model.onnx")) < 1.5 * size
