"""Branches, loops and sequences, and models whose structure depends on their inputs."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ferrule
from random_control import random_model
from small_models import assert_matches_onnx_runtime, floats, parse, single
from support import assert_close, kernels_asked_for, normal, reference

DOUBLING = """
g (float[n] x, float limit, bool start) => (last, sums) {
    last, sums = Loop("", start, x) <body = each (int64 i, bool go, float[?] before) => (again, after, sum) {
        after = Concat<axis = 0>(before, before)
        sum = ReduceSum<keepdims = 0>(after)
        again = Less(sum, limit)
    }>
}"""


def test_while_loop_whose_value_grows(device):
    runs = [{"x": floats([1, 2]), "limit": floats(limit), "start": np.array(True)} for limit in (0, 100)]
    assert_matches_onnx_runtime(parse(DOUBLING), *runs, runs[0] | {"start": np.array(False)}, device=device)


BRANCH_IN_LOOP = """
g (float[n] x, int64 trips) => (y) <int64 two = {2}, bool always = {1}> {
    y = Loop(trips, always, x) <body = each (int64 i, bool go, float[n] before) => (again, after) {
        again = Identity(go)
        parity = Mod(i, two)
        is_odd = Cast<to = 9>(parity)
        after = If(is_odd) <
            then_branch = odd () => (product) { product = Mul(before, x) },
            else_branch = even () => (sum) { sum = Add(before, x) }>
    }>
}"""


def test_branch_in_a_loop_reads_the_outermost_graph(device):
    runs = [{"x": normal(3 + trips), "trips": np.array(trips)} for trips in (0, 1, 5)]
    assert_matches_onnx_runtime(parse(BRANCH_IN_LOOP), *runs, device=device)


SCAN = """
g (float[2] start, float[2, LENGTH] x) => (total, totals) {
    total, totals = Scan(start, x) <
        num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1], scan_output_axes = [-1],
        body = each (float[2] before, float[2] column) => (after, shown) {
            after = Add(before, column)
            shown = Neg(after)
        }>
}"""


@pytest.mark.parametrize(("length", "limit", "host_ops"), [("5", 5, 0), ("5", 4, 1), ("length", 64, 1)])
def test_scan_gives_one_result_unrolled_or_not(device, length, limit, host_ops):
    feeds = {"start": normal(2), "x": normal(2, 5)}
    model = assert_matches_onnx_runtime(
        parse(SCAN.replace("LENGTH", length)), feeds, scan_unroll_max_length=limit, device=device
    )
    assert [kernel.kind for kernel in model.report.kernels].count("host") == host_ops


SEQUENCE = """
g (float[n, 3] x) => (y) <int64 first = {0}> {
    rows = SplitToSequence<keepdims = 0>(x)
    head = SequenceAt(rows, first)
    rest = SequenceErase(rows, first)
    rotated = SequenceInsert(rest, head)
    y = ConcatFromSequence<axis = 1, new_axis = 1>(rotated)
}"""


def test_size_that_decides_a_sequences_length_is_reported(device):
    model = assert_matches_onnx_runtime(parse(SEQUENCE), {"x": normal(2, 3)}, {"x": normal(4, 3)}, device=device)
    assert model.report.specialized_on == ("n",)
    assert ferrule.compile(parse(SEQUENCE), dim_binding={"n": 2}).report.specialized_on == ()


def test_input_that_decides_structure_compiles_once_for_each_value(device):
    x = normal(2, 3, 4)
    model = ferrule.compile(single("ReduceSum", x, [0], keepdims=0)[0], device=device, cache_dir="")
    assert model.report.specialized_on == ("x1",)
    for axis in (0, 2):
        assert_allclose(model(x, np.array([axis]))["y0"], x.sum(axis), atol=1e-6)
    before = kernels_asked_for()
    assert_allclose(model(2 * x, np.array([0]))["y0"], 2 * x.sum(0), atol=1e-6)
    assert kernels_asked_for() == before
    with pytest.raises(ferrule.ModelError, match=r"the_node .* axis 7"):
        model(x, np.array([7]))


def test_input_that_decides_only_sizes_compiles_nothing(device):
    x = normal(12)
    model = ferrule.compile(single("Reshape", x, [3, 4])[0], device=device)
    assert model.report.specialized_on == ()
    assert_array_equal(model(x, np.array([-1, 6]))["y0"], x.reshape(2, 6))
    with pytest.raises(ferrule.InputError, match="the_node: cannot reshape"):
        model(x, np.array([5, 5]))


def test_structure_that_depends_on_computed_data_is_refused():
    text = "g (float[9, 99] x) => (y) { axes = ArgMax<keepdims = 0, axis = 1>(x) y = Unsqueeze(x, axes) }"
    with pytest.raises(ferrule.ModelError, match="its structure depends on data"):
        ferrule.compile(parse(text))


@pytest.mark.parametrize("seed", range(30))
def test_random_nests_of_loops_branches_and_calls(seed, device):
    model, runs = random_model(seed)
    options = {"scan_unroll_max_length": 0, "donated_args": ["x"] if seed % 2 else ["auto"]}
    compiled = ferrule.compile(model, device=device, **options)
    for feeds in runs:
        assert_close(compiled.run({name: array.copy() for name, array in feeds.items()}), reference(model, feeds), 0)


FIBONACCI = """
g (float[n] x, int64 trips) => (older, newer, history, flags) <float modulus = {1000}, float half = {500}> {
    older, newer, history, flags = Loop(trips, "", x, x)
        <body = each (int64 i, bool go, float[n] a, float[n] b) => (again, kept, next, shown, is_large) {
            again = Identity(go)
            kept = Identity(b)
            count = Cast<to = 1>(i)
            sum = Sum(a, b, count)
            next = Mod<fmod = 1>(sum, modulus)
            shown = Identity(next)
            is_large = Greater(next, half)
        }>
}"""


def test_a_loop_of_every_length_with_pieces_of_odd_sizes(device):
    runs = [
        {"x": np.arange(width, dtype=np.float32), "trips": np.array(trips)}
        for width in (1, 7, 100_003)
        for trips in (1, 2, 3, 63, 64, 65, 129, 2)
    ]
    assert_matches_onnx_runtime(parse(FIBONACCI), *runs, device=device, tolerance=0)


LOOKUPS = """
g (float[n] x, int64 trips) => (total) <float zero = {0}> {
    total = Loop(trips, "", zero) <body = each (int64 i, bool go, float before) => (again, after) {
        again = Identity(go)
        [lookup] element = Gather(x, i)
        after = Add(before, element)
    }>
}"""


def test_a_bad_index_in_a_loop_is_named_and_spoils_no_later_run(device):
    model = ferrule.compile(parse(LOOKUPS), device=device)
    with pytest.raises(ferrule.InputError, match=r"lookup.*index 5 is out of range for an axis of size 5"):
        model(np.ones(5, np.float32), np.array(6))
    assert model(np.ones(5, np.float32), np.array(5))["total"] == 5


SMALL_OR_LARGE = """
g (float[n, 1] x, bool is_small) => (y) {
    y = If(is_small) <
        then_branch = small () => (mixed) {
            across = Transpose(x)
            square = MatMul(x, across)
            twice = MatMul(square, square)
            mixed = MatMul(twice, x)
        },
        else_branch = large () => (negated) { negated = Neg(x) }>
}"""


def test_a_side_that_is_not_taken_needs_no_memory(device):
    runs = [{"x": normal(rows, 1), "is_small": np.array(rows < 10)} for rows in (3, 3_000_000)]
    assert_matches_onnx_runtime(parse(SMALL_OR_LARGE), *runs, device=device)
