"""ONNX-dialect MLIR text as a model."""

import numpy as np
import pytest

import ferrule
from support import assert_close, normal

WEIGHTS = normal(4, 3)
MODULE = f"""// A comment, before anything else.
#loc = loc("model.py":1:1)
module @model attributes {{llvm.data_layout = "e-m:e", "onnx-mlir.symbol-postfix" = "model"}} {{
  func.func @main_graph(%arg0: tensor<?x4xf32> {{onnx.name = "x", onnx.dim_params = "0:batch"}} loc(unknown))
      -> (tensor<?x3xf32> {{onnx.name = "y"}}, tensor<?x2xi64>) {{
    %none = "onnx.NoValue"() {{value}} : () -> none
    %w = onnx.Constant dense<"0x{WEIGHTS.tobytes().hex()}"> : tensor<4x3xf32>
    %b = "onnx.Constant"() <{{value = dense<[[1.0, -2.5e-01, 0x40000000]]> : tensor<1x3xf32>}}> : () -> tensor<1x3xf32>
    %0 = "onnx.Gemm"(%arg0, %w, %b) {{alpha = 2.000000e+00 : f32, transB = 0 : si64, onnx_node_name = "/dense"}}
      : (tensor<?x4xf32>, tensor<4x3xf32>, tensor<1x3xf32>) -> tensor<?x3xf32> loc(#loc)
    %top = onnx.Constant dense<1.5> : tensor<f32>
    %1 = "onnx.Clip"(%0, %none, %top) : (tensor<?x3xf32>, none, tensor<f32>) -> tensor<*xf32>
    %2:2 = "onnx.SplitV11"(%0) {{axis = 1 : si64, split = [1, 2]}}
        : (tensor<?x3xf32>) -> (tensor<?x1xf32>, tensor<?x2xf32>)
    %3 = "onnx.Cast"(%2#1) {{saturate = 1 : si64, to = i64}} : (tensor<?x2xf32>) -> tensor<?x2xi64>
    onnx.Return %1, %3 : tensor<*xf32>, tensor<?x2xi64>
  }}
  "onnx.EntryPoint"() {{func = @main_graph}} : () -> ()
}}
#loc1 = loc(fused["a", "b)"])
"""


def function(body, arguments="%x: tensor<3xf32>"):
    return f"func.func @main_graph({arguments}) -> tensor<*xf32> {{\n{body}\n  return %y : tensor<*xf32>\n}}".encode()


@pytest.mark.parametrize("text", [MODULE, "\ufeff" + MODULE.replace("\n", "\r\n")], ids=["clean", "windows"])
def test_a_module(text):
    model = ferrule.compile(text.encode())
    assert model.manifest.inputs[0].shape == ("batch", 4)
    assert "/dense" in model.report.kernels[0].nodes
    x = normal(5, 4)
    dense = 2 * x @ WEIGHTS + np.float32([1, -0.25, 2])
    assert_close(model(x), {"y": np.minimum(dense, 1.5), "output1": dense[:, 1:].astype(np.int64)})


def test_regions():
    body = """
    %y = "onnx.If"(%flag) ({
      %n = onnx.Constant dense<3> : tensor<i64>
      %none = "onnx.NoValue"() {value} : () -> none
      %0 = "onnx.Loop"(%n, %none, %x) ({
      ^bb0(%i: tensor<i64>, %go: tensor<i1>, %sum: tensor<3xf32>):
        %1 = "onnx.Add"(%sum, %x) : (tensor<3xf32>, tensor<3xf32>) -> tensor<3xf32>
        onnx.Yield %go, %1 : tensor<i1>, tensor<3xf32>
      }) {input_names = ["i", "go", "sum"]} : (tensor<i64>, none, tensor<3xf32>) -> tensor<3xf32>
      onnx.Yield %0 : tensor<3xf32>
    }, {
      %0 = "onnx.Custom"(%x) {function_name = "QuickGelu", domain_name = "com.microsoft", alpha = 0.0 : f32}
        : (tensor<3xf32>) -> tensor<3xf32>
      "onnx.Yield"(%0) : (tensor<3xf32>) -> ()
    }) : (tensor<i1>) -> tensor<3xf32>"""
    model, x = ferrule.compile(function(body, "%x: tensor<3xf32>, %flag: tensor<i1>")), normal(3)
    assert_close(model(x=x, flag=np.array(True)), {"output0": 4 * x})
    assert_close(model(x=x, flag=np.array(False)), {"output0": x / 2})


@pytest.mark.parametrize(
    ("constant", "expected"),
    [
        ("dense<[true, false, true]> : tensor<3xi1>", [1, 0, 1]),
        ('dense<"0x05"> : tensor<3xi1>', [1, 0, 1]),
        ("dense<0xFC00> : tensor<3xf16>", [-np.inf] * 3),
        ("dense<[-8, 7, 1]> : tensor<3xi4>", [-8, 7, 1]),
        ("dense<> : tensor<0xui8>", []),
        ("{value_ints = [4, 5]} : tensor<2xi64>", [4, 5]),
    ],
)
def test_constants(constant, expected):
    body = f'%c = onnx.Constant {constant}\n%y = "onnx.Cast"(%c) {{to = f32}} : (tensor<*xf32>) -> tensor<*xf32>'
    assert_close(ferrule.compile(function(body, ""))(), {"output0": np.float32(expected)})


def test_a_constant_in_a_file(tmp_path):
    (tmp_path / "weights.bin").write_bytes(b"pad" + WEIGHTS.tobytes())
    body = (
        '%y = "onnx.Constant"() {location = "weights.bin", offset = 3 : i64, size = 48 : i64} : () -> tensor<4x3xf32>'
    )
    (path := tmp_path / "model.mlir").write_bytes(function(body, ""))
    assert_close(ferrule.compile(path)(), {"output0": WEIGHTS})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (function('%y = "onnx.Relu"(%z) : (tensor<3xf32>) -> tensor<3xf32>'), "line 2, column 20: %z is not defined"),
        (function('%y = "onnx.Relu"(%x) (tensor<3xf32>) -> tensor<3xf32>'), "line 2, column 23: expected '{'"),
        (function("%y = arith.negf %x : tensor<3xf32>"), "line 2, column 6: 'arith.negf' is no op of the ONNX dialect"),
        (function('%y = "onnx.Fancy"(%x) : (tensor<3xf32>) -> tensor<3xf32>'), r"line 2 \(Fancy.*unknown op"),
        (function("%y = onnx.Constant dense<[1, 2]> : tensor<3xi8>"), r"line 2.*shape \[3\] has 2 elements"),
        (function("%y = onnx.Constant dense<300> : tensor<i8>"), "line 2.*'300' is no number of the type i8"),
        (function("%y = onnx.Constant dense<0> : tensor<99999x99999xi8>"), "limit"),
        (function("%y = onnx.Constant dense<" + "[" * 99999), "nest deeper"),
        (function('%y = "onnx.If"(%x) ({' * 99), "nest deeper"),
        (
            function('%y = "onnx.Constant"() {location = "*/_ORT_MEM_ADDR_/*"} : () -> tensor<1xf32>'),
            "address in memory",
        ),
        (b"ML\xefR\x01", "bytecode"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mistakes_are_located(text, message):
    with pytest.raises(ferrule.ModelError, match=message):
        ferrule.compile(text)


def test_every_truncation_is_an_error():
    whole = MODULE[: MODULE.rindex("}")].encode()
    for length in range(len(whole)):
        with pytest.raises(ferrule.ModelError):
            ferrule._inspect(whole[:length])
