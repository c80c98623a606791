"""Faults that are common among ONNX importers. The expected values follow from the specification."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import TensorProto, helper

import ferrule
from small_models import Weight, assert_matches_onnx_runtime, floats, parse, run, single
from support import node, normal, onnx_model, reference, tensor

INT64 = np.iinfo(np.int64)


@pytest.mark.parametrize(("opset", "share"), [(11, 1 / 12), (13, 1 / 4)])
def test_softmax_follows_its_opset(device, opset, share):
    y = run("Softmax", np.zeros((2, 3, 4), np.float32), opset=opset, device=device)
    assert_allclose(y, np.full((2, 3, 4), share), rtol=1e-6)


def test_initializer_that_is_also_an_input_is_folded():
    text = "g (float[2] x, float[2] w) => (float[2] y) <float[2] w = {4, 9}> { root = Sqrt(w) y = Add(x, root) }"
    model = ferrule.compile(parse(text))
    assert [info.name for info in model.manifest.inputs] == ["x"]
    assert_array_equal(model(floats([1, 1]))["y"], [3, 4])
    assert [kernel.nodes for kernel in model.report.kernels] == [("Add:y",)]


def adding(weights):
    """y = x + w, for a TensorProto named w."""
    x, y = (helper.make_tensor_value_info(name, weights.data_type, weights.dims) for name in "xy")
    model = onnx_model([node("Add", ["x", "w"], "y")], [x], [y])
    model.graph.initializer.append(weights)
    return model


def with_external_data(location, offset=0):
    weights = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[64], data_location=TensorProto.EXTERNAL)
    weights.external_data.add(key="location", value=str(location))
    weights.external_data.add(key="offset", value=str(offset))
    return adding(weights).SerializeToString()


def test_model_and_data_may_be_links_into_another_folder(tmp_path):
    for folder in ("blobs", "snapshot"):
        (tmp_path / folder).mkdir()
    files = {"model.onnx": with_external_data("weights.bin"), "weights.bin": normal(64).tobytes()}
    for blob, (name, content) in enumerate(files.items()):
        (tmp_path / "blobs" / str(blob)).write_bytes(content)
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{blob}")
    assert_array_equal(ferrule.compile(tmp_path / "snapshot" / "model.onnx")(normal(64))["y"], 2 * normal(64))


@pytest.mark.parametrize("location", ["{root}/weights.bin", "../weights.bin", "inner/../../weights.bin"])
def test_data_outside_the_models_folder_is_refused(tmp_path, location):
    (tmp_path / "weights.bin").write_bytes(normal(64).tobytes())
    (tmp_path / "model").mkdir()
    path = tmp_path / "model" / "model.onnx"
    path.write_bytes(with_external_data(location.format(root=tmp_path)))
    with pytest.raises(ferrule.ModelError, match="not inside the model's folder"):
        ferrule.compile(path)


def test_half_precision_in_int32_data_is_bits():
    weights = TensorProto(name="w", data_type=TensorProto.FLOAT16, dims=[1], int32_data=[15360])
    assert_array_equal(ferrule.compile(adding(weights))(np.zeros(1, np.float16))["y"], [1])


def test_data_at_an_odd_offset(tmp_path, device):
    data = normal(64).tobytes()
    (tmp_path / "weights.bin").write_bytes(b"\0" + data)
    inline = adding(onnx.numpy_helper.from_array(normal(64), "w"))
    contents = [with_external_data("weights.bin", 1)]
    for padding in range(1, 5):
        inline.producer_name = "x" * padding
        contents.append(inline.SerializeToString())
    assert {content.index(data) % 4 for content in contents[1:]} == {0, 1, 2, 3}
    for content in contents:
        (tmp_path / "model.onnx").write_bytes(content)
        assert_array_equal(ferrule.compile(tmp_path / "model.onnx", device=device)(normal(64))["y"], 2 * normal(64))


def test_empty_input_name_keeps_its_position(device):
    assert_array_equal(run("Clip", floats([-9, 9]), None, floats(6), device=device), [-9, 6])


@pytest.mark.parametrize("given", [Weight, np.array])
def test_zero_in_a_reshape(device, given):
    assert run("Reshape", normal(4, 2, 0), given([0, 0, 4]), allowzero=1, device=device).shape == (0, 0, 4)
    assert run("Reshape", normal(4, 2, 6), given([0, 0, 2, 3]), device=device).shape == (4, 2, 2, 3)


def test_each_unknown_size_is_its_own_and_declared_shapes_are_not_trusted():
    nodes = [node("Transpose", ["x"], "turned"), node("Neg", ["turned"], "y")]
    model = onnx_model(nodes, [tensor("x", [-1, -1, None, None])], [tensor("y", [7])])
    model.graph.value_info.append(tensor("turned", [1, 1, 1, 1]))
    x = normal(2, 3, 4, 5)
    assert_array_equal(ferrule.compile(model)(x)["y"], -x.T)


def test_resize_sees_an_exact_half(device):
    x = np.arange(20, dtype=np.float32)
    y = run("Resize", x, None, None, Weight([6]), nearest_mode="round_prefer_ceil", device=device)
    assert_array_equal(y, [1, 5, 8, 11, 15, 18])


@pytest.mark.parametrize(("mode", "expected"), [("SAME_UPPER", [1, 1, 3, 2]), ("SAME_LOWER", [1, 3, 2, 2])])
def test_transposed_convolution_with_same_padding(device, mode, expected):
    y = run("ConvTranspose", floats([[[1, 2]]]), floats([[[1, 1, 1]]]), strides=[2], auto_pad=mode, device=device)
    assert_array_equal(y, [[expected]])


@pytest.mark.parametrize(("op", "expected"), [("MaxPool", 4), ("AveragePool", 2.5)])
def test_window_that_starts_in_the_end_padding_is_dropped(device, op, expected):
    y = run(
        op, floats([[[[1, 2], [3, 4]]]]), kernel_shape=[3, 3], strides=[3, 3], pads=[1] * 4, ceil_mode=1, device=device
    )
    assert_array_equal(y, floats([[[[expected]]]]), strict=True)


@pytest.mark.parametrize("given", [Weight, np.array])
@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
def test_integer_division(device, dtype, given):
    lowest = np.iinfo(dtype).min
    operands = given(np.array([-11, -8, 5, lowest], dtype)), given(np.array([3, 3, 0, -1], dtype))
    assert_array_equal(run("Div", *operands, device=device), [-3, -2, 0, lowest])
    assert_array_equal(run("Mod", *operands, device=device), [1, 1, 0, 0])
    assert_array_equal(run("Mod", *operands, fmod=1, device=device), [-2, -2, 0, 0])


@pytest.mark.parametrize("given", [Weight, np.array])
@pytest.mark.parametrize("length", [5, "length"])
@pytest.mark.parametrize(("start", "end", "step"), [(1, INT64.max, 1), (-1, INT64.min, -1)])
def test_slice_to_the_ends_of_int64(device, given, length, start, end, step):
    model, feeds = single("Slice", normal(5), given([start]), given([end]), Weight([0]), Weight([step]))
    model.graph.input[0].CopyFrom(tensor("x0", [length]))
    compiled = ferrule.compile(model, device=device)
    for x in map(normal, [5] if length == 5 else [5, 1, 0]):
        assert_array_equal(compiled.run(feeds | {"x0": x})["y0"], x[start::step])


@pytest.mark.parametrize(
    ("op", "shape", "updates", "expected"),
    [
        ("Gather", [1], [], [30]),
        ("GatherElements", [1], [], [30]),
        ("GatherND", [1, 1], [], [30]),
        ("ScatterElements", [1], [floats([7])], [10, 20, 7]),
        ("ScatterND", [1, 1], [floats([7])], [10, 20, 7]),
    ],
)
def test_negative_index_counts_from_the_end_and_a_wild_one_is_an_error(device, op, shape, updates, expected):
    model, feeds = single(op, floats([10, 20, 30]), np.full(shape, -1), *updates)
    compiled = ferrule.compile(model, device=device)
    for wild in (3, -4, 2**40, INT64.min):
        with pytest.raises(ferrule.InputError, match=f"the_node: index {wild} is out of range"):
            compiled.run(feeds | {"x1": np.full(shape, wild)})
    assert_array_equal(compiled.run(feeds)["y0"], expected)


TABLES_OF_EQUAL_ROWS = {
    "uniform": "shape = Constant<value_ints = [3, 32]>() table = ConstantOfShape<value = float[1] {2}>(shape)",
    "repeated": "shape = Constant<value_ints = [3, 32]>() table = Expand(row, shape)",
    "single": "table = Relu(row)",
}
LOOK_UPS = {
    "alone": "y = Gather(table, ids)",
    "elements": "axis = Constant<value_ints = [1]>() at = Unsqueeze(ids, axis) y = GatherElements(table, at)",
    "reduced": "rows = Gather(table, ids) y = ReduceSum(rows)",
    "epilogue": "rows = Gather(table, ids) product = MatMul(x, w) y = Add(product, rows)",
}


@pytest.mark.parametrize("table", TABLES_OF_EQUAL_ROWS)
@pytest.mark.parametrize("look_up", LOOK_UPS)
def test_wild_index_is_an_error_though_every_row_is_the_same(device, table, look_up):
    model = parse(f"""g (float[1, 32] row, int64[n] ids, float[n, 32] x, float[32, 32] w) => (float[a, b] y) {{
        {TABLES_OF_EQUAL_ROWS[table]} {LOOK_UPS[look_up]} }}""")
    compiled = ferrule.compile(model, device=device)
    for n in (1, 5, 40):
        feeds = {"row": normal(1, 32), "ids": np.full(n, -1), "x": normal(n, 32), "w": normal(32, 32)}
        assert_allclose(compiled.run(feeds)["y"], reference(model, feeds)["y"], rtol=1e-4, atol=1e-4)
        feeds["ids"][-1] = 3
        with pytest.raises(ferrule.InputError, match="index 3 is out of range"):
            compiled.run(feeds)


def test_one_hot_counts_from_the_end_and_leaves_a_wild_index_cold(device):
    y = run("OneHot", [-1, 3, -4], Weight(3), floats([0, 1]), device=device)
    assert_array_equal(y, [[0, 0, 1], [0, 0, 0], [0, 0, 0]])


MASKED_ATTENTION = """
g (float[2, 24, 16] q, float[2, 16, 24] k, float[2, 24, 16] v, int64[2, 1, 24] mask) => (float[2, 24, 16] y)
<float one = {1}, float lowest = {-3.4028234e38}> {
    keep = Cast<to = 1>(mask)
    hide = Sub(one, keep)
    penalty = Mul(hide, lowest)
    scores = MatMul(q, k)
    logits = Add(scores, penalty)
    weights = Softmax(logits)
    y = MatMul(weights, v)
}"""


def test_row_that_is_masked_entirely_stays_finite_in_half_precision(device):
    model = parse(MASKED_ATTENTION)
    mask = (np.arange(24) < np.array([9, 0])[:, None, None]).astype(np.int64)
    feeds = {"q": normal(2, 24, 16) - 1, "k": normal(2, 16, 24) + 1, "v": normal(2, 24, 16, seed=1), "mask": mask}
    y = ferrule.compile(model, device=device, precision="f16").run(feeds)["y"]
    assert_allclose(y, reference(model, feeds)["y"], atol=2e-2)


CONTROL_FLOW = {
    "If": """If(go) <then_branch = yes () => (float[n, 4] a) { a = Relu(x) },
                     else_branch = no () => (float[n, 4] b) { b = Neg(x) }>""",
    "Loop": """Loop(count, go, x) <body = step (int64 i, bool on, float[n, 4] a) => (still_on, sum) {
                   still_on = Identity(on)
                   sum = Add(a, x)
               }>""",
}


@pytest.mark.parametrize("precision", ["f16", "bf16"])
@pytest.mark.parametrize("op", CONTROL_FLOW)
def test_result_of_control_flow_is_concatenated_in_half_precision(device, op, precision):
    model = parse(f"""
    g (float[n, 4] x, int64 count, bool go) => (float[m, 4] y) {{
        result = {CONTROL_FLOW[op]}
        both = Concat<axis = 0>(x, result)
        y = Softmax(both)
    }}""")
    feeds = {"x": normal(3, 4), "count": np.array(2), "go": np.array(True)}
    y = ferrule.compile(model, device=device, precision=precision).run(feeds)["y"]
    assert_allclose(y, reference(model, feeds)["y"], atol=1e-2)


def test_simplified_layer_normalization_in_the_default_domain(device):
    x, gain = normal(3, 8), normal(8, seed=1)
    y = run("SimplifiedLayerNormalization", x, gain, epsilon=1e-3, device=device)
    assert_allclose(y, x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-3) * gain, rtol=1e-5)


def test_default_zero_point_of_four_bits_is_eight(device):
    codes, scales = Weight(np.full((3, 2, 8), 0x88, np.uint8)), Weight(normal(6))
    y = run("com.microsoft::MatMulNBits", normal(2, 21), codes, scales, K=21, N=3, bits=4, block_size=16, device=device)
    assert_array_equal(y, np.zeros((2, 3)))


MERGED_DECODER = """
g (float[length, 96] x, float[cached, 96] past, int64 row, bool[1] use_cache_branch) => (y) {
    y = If(use_cache_branch) <
        then_branch = with_past () => (all) {
            fresh = MatMul(x, w)
            chosen = Gather(past, row)
            shifted = Add(fresh, chosen)
            all = Concat<axis = 0>(past, shifted)
        },
        else_branch = without_past () => (first) { first = MatMul(x, w) }>
}"""


def test_merged_decoder_runs_one_branch_and_shares_weights(device):
    model = parse(MERGED_DECODER)
    weights = normal(96, 96) / 10
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    # Without a past, the other branch would read a row that does not exist.
    first = {"x": normal(5, 96), "past": normal(0, 96), "row": np.array(2), "use_cache_branch": np.array([False])}
    later = {"x": normal(1, 96), "past": normal(5, 96), "row": np.array(2), "use_cache_branch": np.array([True])}
    compiled = assert_matches_onnx_runtime(model, first, later, device=device)
    assert weights.nbytes <= compiled.report.weight_bytes < 2 * weights.nbytes


def test_quantization_rounds_ties_to_even(device):
    assert_array_equal(
        run("QuantizeLinear", floats([0.25, 0.75, 1.25, 1.75]), floats(0.5), device=device), [0, 2, 2, 4]
    )


def test_dynamic_quantization_of_zeros(device):
    model, feeds = single("DynamicQuantizeLinear", floats([0, 0, 0]), outputs=3)
    codes, scale, zero_point = ferrule.compile(model, device=device).run(feeds).values()
    assert_array_equal(codes, [0, 0, 0])
    assert zero_point == 0
    assert 0 < scale < np.inf


NESTED_FUNCTIONS = """
g (float[2] x) => (float[2] y) { y = local.Outer<slope = 0.25>(x) }
<domain: "local", opset_import: ["local": 1]>
Outer <slope> (x) => (y) { y = local.Inner<leak: float = @slope>(x) }
<domain: "local", opset_import: ["": 21]>
Inner <leak> (x) => (y) { y = LeakyRelu<alpha: float = @leak>(x) }
"""


def test_attribute_passes_through_nested_functions():
    assert_array_equal(ferrule.compile(parse(NESTED_FUNCTIONS))(floats([-8, 8]))["y"], [-2, 8])


def test_unknown_attribute_is_refused_by_name():
    with pytest.raises(ferrule.ModelError, match=r"the_node .* the attribute 'steepness' is not supported"):
        run("Relu", normal(2), steepness=2.0)


def test_a_computed_zero_in_a_reshape_is_not_taken_for_a_size(device):
    """ONNX would copy the 2 of the input, and give [0, 2, 3]."""
    nodes = [node("Shape", ["like"], "sizes"), node("Reshape", ["x", "sizes"], "y")]
    inputs = [tensor("x", ["n", 2, 3]), tensor("like", ["n", "m", 3])]
    model = ferrule.compile(onnx_model(nodes, inputs, [tensor("y", None)]), device=device)
    assert model(normal(0, 2, 3), normal(0, 5, 3))["y"].shape == (0, 5, 3)
    with pytest.raises(ferrule.InputError, match="allowzero"):
        model(normal(0, 2, 3), normal(0, 0, 3))


def test_the_cotangent_of_an_output_whose_size_depends_on_data(device):
    nodes = [node("Compress", ["x", "keep"], "kept"), node("Concat", ["kept", "kept"], "y", axis=0)]
    model = onnx_model(nodes, [tensor("x", [3]), tensor("keep", [3], np.bool_)], [tensor("y", None)])
    gradient = ferrule.compile(ferrule.grad(model, cotangents=True), device=device)
    x, keep = floats([1, 2, 3]), np.array([True, False, True])
    assert_array_equal(gradient(x, keep, floats([1, 2, 3, 4]))["grad_x"], [4, 0, 6])
    with pytest.raises(ferrule.InputError, match="shape of its output"):
        gradient(x, keep, floats([1, 2]))


def test_integers_keep_their_range_and_their_digits(device):
    def result(op, *operands, **settings):
        return run(op, *operands, device=device, **settings).tolist()

    assert result("ReduceMean", np.full(2, 2_000_000_000, np.int32)) == [2_000_000_000]
    assert result("Range", *np.array([-20_000, 20_000, 1000], np.int16)) == list(range(-20_000, 20_000, 1000))
    assert result("Pow", np.array([3, -1, 2, 0]), np.array([39, -3, -1, 0], np.int32)) == [3**39, -1, 0, 1]
    ends = np.iinfo(np.int32)
    assert result("QuantizeLinear", np.array([3e9, -3e9], np.float32), np.float32(1), np.int32(0)) == [
        ends.max,
        ends.min,
    ]


def test_degenerate_operands_are_refused_by_name():
    with pytest.raises(ferrule.ModelError, match="the_node"):
        run("ai.onnx.ml::LinearClassifier", np.float32(1), outputs=2, coefficients=[1.0], classlabels_ints=[0, 1])
    codes, scales = Weight(np.zeros((2, 4, 0), np.uint8)), Weight(normal(2, 4))
    second = Weight(np.zeros((2, 0, 4), np.uint8)), Weight(normal(2, 0))
    with pytest.raises(ferrule.ModelError, match="do not suit 0 inputs"):
        run("com.microsoft::QMoE", normal(3, 0), normal(3, 2), codes, scales, None, *second, expert_weight_bits=8, k=1)
