"""StableHLO text, without JAX: the ops that JAX never emits, and text that is wrong."""

import re
from pathlib import Path

import numpy as np
import pytest

import ferrule
from support import cli, normal

SAMPLES = Path(__file__).parent / "samples"
X = normal(2, 3)


def module(body, arguments="%x: tensor<2x3xf32>", others=""):
    """`body` starts on line 3. T stands for the type of %x, and S for a scalar's."""
    text = f"module {{\nfunc.func @main({arguments}) {{\n{body}\n}}\n{others}}}"
    return re.sub(r"\bS\b", "tensor<f32>", re.sub(r"\bT\b", "tensor<2x3xf32>", text))


def run(text, *arrays):
    return list(ferrule.compile(text)(*arrays).values())


def test_text_its_bytes_and_its_path_are_sources(tmp_path):
    text = module("%y = stablehlo.negate %x : T\nreturn %y : T")
    (path := tmp_path / "model.mlir").write_text(text)
    for source in (text, text.encode(), path, str(path)):
        np.testing.assert_array_equal(ferrule.compile(source).run({"arg0": X})["result0"], -X)
    assert "op=neg" in cli("inspect", path).stdout


def test_if_map_dot_and_broadcast():
    body = """%y = "stablehlo.if"(%flag) ({
      %m = "stablehlo.map"(%x, %x) ({
      ^bb0(%a: S, %b: S):
        %e = stablehlo.exponential %a : S
        %s = stablehlo.subtract %e, %b : S
        stablehlo.return %s : S
      }) {dimensions = array<i64: 0, 1>} : (T, T) -> T
      stablehlo.return %m : T
    }, {
      stablehlo.return %x : T
    }) : (tensor<i1>) -> T
    %t = stablehlo.transpose %x, dims = [1, 0] : (T) -> tensor<3x2xf32>
    %p = stablehlo.dot %y, %t : (T, tensor<3x2xf32>) -> tensor<2x2xf32>
    %r = stablehlo.broadcast %p, sizes = [4] : (tensor<2x2xf32>) -> tensor<4x2x2xf32>
    return %r : tensor<4x2x2xf32>"""
    model = ferrule.compile(module(body, "%x: T, %flag: tensor<i1>"))
    for flag, y in ((True, np.exp(X) - X), (False, X)):
        np.testing.assert_allclose(model(X, np.array(flag))["result0"], np.tile(y @ X.T, (4, 1, 1)), rtol=1e-5)


def test_scans():
    text, start = (SAMPLES / "scans.mlir").read_text(), normal(2, seed=1)
    sums, total, most = run(text, X, start)
    np.testing.assert_allclose(sums, start[:, None] + X[:, ::-1].cumsum(1)[:, ::-1], atol=1e-6)
    np.testing.assert_allclose(total, start + X.sum(1), atol=1e-6)
    np.testing.assert_array_equal(most, np.maximum(np.maximum.accumulate(X, 1), start[:, None]))
    with pytest.raises(ferrule.ModelError, match=r"line 4, column \d+: chlo.scan: only a running sum"):
        ferrule.compile(text.replace("stablehlo.add", "stablehlo.subtract"))


def test_a_case_out_of_range_takes_the_last_branch():
    regions = ", ".join(f"{{ %c = stablehlo.constant dense<{i}.0> : S\nstablehlo.return %c : S }}" for i in range(3))
    body = f'%y = "stablehlo.case"(%i) ({regions}) : (tensor<i32>) -> S\nreturn %y : S'
    model = ferrule.compile(module(body, "%i: tensor<i32>"))
    assert [model(np.int32(i))["result0"] for i in (-1, 0, 1, 2, 3)] == [2, 0, 1, 2, 2]


def test_batch_norms():
    settings = "{epsilon = 0.01 : f32, feature_index = 1 : i64}"
    body = f"""%t:3 = "stablehlo.batch_norm_training"(%x, %v, %v) {settings} : (T, V, V) -> (T, V, V)
    %y = "stablehlo.batch_norm_inference"(%x, %v, %v, %t#1, %t#2) {settings} : (T, V, V, V, V) -> T
    %g:3 = "stablehlo.batch_norm_grad"(%x, %v, %t#1, %t#2, %c) {settings} : (T, V, V, V, T) -> (T, V, V)
    return %t#0, %y, %g#0, %g#1, %g#2 : T, T, T, V, V"""
    v, cotangent = normal(3, seed=1), normal(2, 3, seed=2)
    results = run(module(body, "%x: T, %v: V, %c: T").replace("V", "tensor<3xf32>"), X, v, cotangent)

    def standard(x):
        return (x - x.mean(0)) / np.sqrt(x.var(0) + 0.01)

    step, x = 1e-6, X.astype(np.float64)
    nudges = step * np.eye(6).reshape(6, 2, 3)
    slopes = [((standard(x + each) - standard(x - each)) * v * cotangent).sum() / (2 * step) for each in nudges]
    y = standard(x) * v + v
    expected = [y, y, np.reshape(slopes, (2, 3)), (standard(x) * cotangent).sum(0), cotangent.sum(0)]
    for actual, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-5)


def test_integer_powers():
    text = module("%y = stablehlo.power %a, %b : I\nreturn %y : I", "%a: I, %b: I").replace("I", "tensor<6xi32>")
    bases, exponents = np.array([[3, -2, 0, 5, -1, 1], [4, 5, 0, -1, -3, -2]], np.int32)
    assert run(text, bases, exponents)[0].tolist() == [81, -32, 1, 0, -1, 1]


def test_a_reversed_window():
    body = """%y = stablehlo.convolution(%x, %k) dim_numbers = [b, f, 0]x[o, i, 0]->[b, f, 0],
      window = {reverse = [true]} {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
      : (tensor<1x1x5xf32>, tensor<1x1x3xf32>) -> tensor<1x1x3xf32>
    return %y : tensor<1x1x3xf32>"""
    x, kernel = normal(1, 1, 5), normal(1, 1, 3)
    (y,) = run(module(body, "%x: tensor<1x1x5xf32>, %k: tensor<1x1x3xf32>"), x, kernel)
    np.testing.assert_allclose(y.ravel(), np.convolve(x.ravel(), kernel.ravel(), "valid"), rtol=1e-5)


def test_sizes_that_are_data():
    body = """%y = stablehlo.dynamic_reshape %x, %shape : (T, tensor<2xi32>) -> tensor<?x?xf32>
    return %y : tensor<?x?xf32>"""
    model = ferrule.compile(module(body, "%x: T, %shape: tensor<2xi32>"))
    for shape in ((6, 1), (3, 2)):
        np.testing.assert_array_equal(model(X, np.array(shape, np.int32))["result0"], X.reshape(shape), strict=True)
    with pytest.raises(ferrule.InputError, match="cannot reshape"):
        model(X, np.array([4, 2], np.int32))


def test_all_blockers_are_listed_at_once():
    body = """%a = "stablehlo.all_gather"(%x) {all_gather_dim = 0 : i64} : (T) -> T
%b = call @inner(%a) : (T) -> T
%c = stablehlo.dot_general %x, %x, contracting_dims = [1] x [0] : (T, T) -> T
%d = other.thing %x [with] {its = own} syntax
return %b : T"""
    inner = "func.func private @inner(%x: T) -> T {\n  %y = stablehlo.custom_call @mine(%x) : (T) -> T\nreturn %y : T }"
    with pytest.raises(ferrule.ModelError) as caught:
        ferrule.compile(module(body, others=inner))
    assert str(caught.value).splitlines() == [
        "4 ops cannot be compiled",
        "  line 3, column 6: stablehlo.all_gather: it is a collective, and Ferrule compiles for one device.",
        "  line 5, column 6: stablehlo.dot_general: cannot multiply f32[2, 3] by f32[2, 3]: 3 is not 2.",
        "  line 6, column 6: other.thing: unknown op.",
        "  line 10, column 8: custom call @mine: Ferrule does not have the code that it calls.",
    ]


def doubling_calls(count):
    call = "%{} = call @f{}(%{}) : (T) -> T\n"
    functions = [
        f"func.func @f{i}(%x: T) {{\n{call.format('a', i + 1, 'x')}{call.format('b', i + 1, 'a')}return %b : T }}\n"
        for i in range(count)
    ]
    last = f"func.func @f{count}(%x: T) {{ %y = stablehlo.abs %x : T\nreturn %y : T }}"
    return module(call.format("y", 0, "x") + "return %y : T", others="".join(functions) + last)


def one_op(text):
    return module(f"%y = {text}\nreturn %y : T")


UNORDERED = "{ ^bb0(%a: S, %b: S): %c = stablehlo.compare NE, %a, %b : (S, S) -> tensor<i1> stablehlo.return %c : S }"
BAD_TEXTS = {
    "line 3, column 24: %z is not defined": one_op("stablehlo.add %x, %z : T"),
    "line 3, column 1: %x is defined twice": module("%x = stablehlo.abs %x : T"),
    "line 4, column 1: a region ends without a return": module("%y = stablehlo.abs %x : T"),
    "line 3, column 37: expected '>'": one_op("stablehlo.abs %x : tensor<2xf32]"),
    "line 3, column 6: stablehlo.abs: it has f32 where i32 is declared": one_op("stablehlo.abs %x : tensor<2x3xi32>"),
    "must have the shape [3, 3]": one_op("stablehlo.abs %x : tensor<3x3xf32>"),
    "different axes below 2": one_op("stablehlo.reverse %x, dims = [1, 1] : T"),
    "the type 'f8E3M4' is not supported": one_op("stablehlo.convert %x : (T) -> tensor<2x3xf8E3M4>"),
    "has 2 elements": one_op("stablehlo.constant dense<[1.0, 2.0]> : T"),
    "its comparator must compare": one_op(f'"stablehlo.sort"(%x) ({UNORDERED}) : (T) -> T'),
    "a constant is too large": one_op("stablehlo.constant dense<0.0> : tensor<9999999999x9999999999xf32>"),
    "the limit of 32 axes": one_op(f"stablehlo.abs %x : tensor<{'1x' * 99}f32>"),
    "attributes nest deeper than the limit of 64": one_op("stablehlo.reverse %x, dims = " + "[" * 99999),
    "regions nest deeper than the limit of 64": module('"stablehlo.if"(%x) ({' * 9999),
    "the limit of 4194304 values": module("%y:999999999 = stablehlo.abs %x : T"),
    "are recursive": module("%y = call @main(%x) : (T) -> T\n%z = stablehlo.abs %y : T\nreturn %z : T"),
    "the limit of 1000000 ops": doubling_calls(40),
}


@pytest.mark.parametrize("message", BAD_TEXTS)
def test_bad_text_gets_its_line_and_column(message):
    with pytest.raises(ferrule.ModelError, match=re.escape(message)) as caught:
        ferrule.compile(BAD_TEXTS[message])
    assert re.search(r"line \d+, column \d+", str(caught.value))


NUMBERS = ["0", "1", "2", "3", "-1", "7", "2147483647", "99999999999"]
TYPES = ["i1", "i8", "ui32", "i64", "bf16", "f32", "f64", "i4", "f8E5M2", "complex<f32>"]


def mutated(text, random):
    """A token is replaced, once or everywhere: mostly by another of its kind, which gets past the parser."""
    tokens = re.split(r"(%\w+|stablehlo\.\w+|(?<![A-Za-wyz_#\d])-?\d+|[fi]\d+(?=>)|[][(){}<>,:])", text)
    kinds = {"%": "value", "s": "op", "f": "type", "i": "type"} | dict.fromkeys("-0123456789", "number")
    places = {}
    for place in range(1, len(tokens), 2):
        places.setdefault(kinds.get(tokens[place][0], "punctuation"), []).append(place)
    for _ in range(random.integers(1, 3)):
        kind = random.choice(sorted(places))
        choices = {"number": NUMBERS, "type": TYPES}.get(kind) or ["", *(tokens[each] for each in places[kind])]
        place, new = random.choice(places[kind]), str(random.choice(choices))
        everywhere = kind in ("number", "type") and random.random() < 0.5
        for each in [other for other in places[kind] if tokens[other] == tokens[place]] if everywhere else [place]:
            tokens[each] = new
    return "".join(tokens)


@pytest.mark.parametrize("sample", sorted(SAMPLES.glob("*.mlir")), ids=lambda path: path.stem)
def test_damaged_text_is_read_or_refused(sample):
    text, random, refused = sample.read_text(), np.random.default_rng(0), 0
    assert "output" in ferrule._inspect(text)
    for _ in range(300):
        try:
            ferrule._inspect(mutated(text, random).encode())
        except (ferrule.ModelError, ferrule.InputError):
            refused += 1
    assert 100 < refused < 300
