"""Strings, sequences and optionals as a model's inputs and outputs."""

import numpy as np
import pytest

import ferrule
from small_models import assert_matches_onnx_runtime, parse
from support import assert_close, normal, reference

SUMS = """
g (seq(float[n, 2]) xs) => (float[m, 2] joined, seq(float[2]) sums) {
    joined = ConcatFromSequence<axis = 0>(xs)
    sums = SequenceMap<body = each (float[n, 2] x) => (float[2] y) {
        axes = Constant<value_ints = [0]>()
        y = ReduceSum<keepdims = 0>(x, axes)
    }>(xs)
}"""
WORDS = """
g (string[n] a, string[n] b) => (string[m] kept, bool[n] same) {
    same = Equal(a, b)
    mark = Constant<value_strings = ["="]>()
    marked = Where(same, mark, b)
    kept = Concat<axis = 0>(marked, a)
}"""


def test_a_sequence_of_any_length_and_sizes(device):
    runs = [{"xs": [normal(rows, 2, seed=rows) for rows in sizes]} for sizes in ([3, 1], [2, 5], [4, 0, 1])]
    model = assert_matches_onnx_runtime(parse(SUMS), *runs, device=device)
    assert [info.onnx_type for info in model.manifest.outputs] == ["tensor(float)", "seq(tensor(float))"]
    assert list(model(runs[0]["xs"])) == ["joined", "sums"]


def test_a_sequence_of_a_bound_length_can_be_saved(tmp_path):
    ferrule.compile(parse(SUMS), dim_binding={"xs:length": 2}).save(tmp_path / "sums.so")
    loaded = ferrule.load(tmp_path / "sums.so")
    feeds = {"xs": [normal(3, 2), normal(7, 2)]}
    assert_close(loaded.run(feeds), reference(parse(SUMS), feeds))
    with pytest.raises(ferrule.InputError, match="2 axes"):
        loaded([normal(3), normal(1, 2, 2)])


def test_an_optional_may_be_none_or_left_out():
    model = parse("""
    g (float[2] x, optional(float[2]) bias) => (float[2] y, optional(float[2]) same) {
        same = Identity(bias)
        has = OptionalHasElement(bias)
        y = If(has)<
            then_branch = a () => (float[2] sum) { b = OptionalGetElement(bias) sum = Add(x, b) },
            else_branch = b () => (float[2] minus) { minus = Neg(x) }>
    }""")
    x = normal(2)
    compiled = assert_matches_onnx_runtime(model, {"x": x, "bias": x}, {"x": x, "bias": None}, {"x": x})
    assert (compiled.manifest.inputs[1].onnx_type, compiled.manifest.inputs[1].shape) == (
        "optional(tensor(float))",
        (2,),
    )


def test_strings_that_the_model_has_never_seen_pass_through(device):
    feeds = {"a": np.array(["x", "=", "日本", ""], object), "b": np.array(["x", "y", "日", ""], object)}
    model = assert_matches_onnx_runtime(parse(WORDS), feeds, device=device)
    assert_close(model(feeds["a"].astype(str), feeds["b"].tolist()), model.run(feeds))


@pytest.mark.parametrize(
    ("text", "feeds", "cause"),
    [
        (SUMS, {"xs": normal(2, 2)}, "input 'xs': it must be a list"),
        (SUMS, {"xs": [np.zeros((1, 2))]}, "must be float32, not float64"),
        (SUMS, {"xs": [normal(1, 3)]}, r"shape \[n, 2\]"),
        (SUMS, {}, "'xs' is missing"),
        (WORDS, {"a": np.int64([0]), "b": ["x"]}, "input 'a': it must hold strings"),
    ],
)
def test_a_value_of_the_wrong_kind_is_refused(text, feeds, cause):
    with pytest.raises(ferrule.InputError, match=cause):
        ferrule.compile(parse(text)).run(feeds)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("g (string[2] x) => (int64[2] y) { y = Cast<to = 7>(x) }", "text is not processed"),
        ("g (int64[2] x) => (string[2] y) { y = Cast<to = 8>(x) }", "text is not processed"),
        ("g (string[2] x) => (string[2] y) { y = Add(x, x) }", "text is not processed"),
        ("g (string[2] x, int64[2] i) => (bool[2] y) { y = Equal(x, i) }", "input 1 must hold strings"),
        ("g (string[2] x) => (int64[2] y) { y = Identity(x) }", "output 'y': it is declared without strings"),
        ("g (float[2] x) => (float[2] y) { y = SequenceConstruct(x) }", "output 'y': it is a sequence"),
        ("g (seq(seq(float[2])) x) => (float[2] y) { y = Identity(x) }", "input 'x': its type"),
    ],
)
def test_codes_never_pass_for_numbers(text, cause):
    with pytest.raises(ferrule.ModelError, match=cause):
        ferrule.compile(parse(text))
