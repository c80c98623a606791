"""A lost fusion fails a test here."""

import numpy as np
import pytest

import ferrule
from ferrule import ops
from networks import bert_layer, residual_block
from support import TARGETS, kernel_kinds, normal


@pytest.mark.parametrize("target", TARGETS)
def test_a_bert_layer_needs_at_most_eight_kernels(target):
    one, two = (kernel_kinds(bert_layer(layers), **TARGETS[target]) for layers in (1, 2))
    assert len(one) <= 8
    assert len(two) - len(one) <= 7
    assert one.count("attention") == 1


def test_equal_layers_share_their_kernels():
    assert (
        ferrule.compile(bert_layer(2)).report.distinct_kernels == ferrule.compile(bert_layer(4)).report.distinct_kernels
    )


@pytest.mark.parametrize("target", TARGETS)
def test_convolution_takes_its_bias_residual_and_relu(target):
    one, two = (kernel_kinds(residual_block(blocks), **TARGETS[target]) for blocks in (1, 2))
    assert len(two) - len(one) == 1
    assert one[-1] in ("contract", "winograd")


def test_a_reshaped_output_that_is_also_read_is_not_copied():
    graph, weights = ferrule.Graph(), normal(16, 16)
    y = graph.input("x", [6, 16]) @ graph.constant(weights)
    graph.output("kept", ops.reshape(y, [2, 3, 16]))
    graph.output("next", y @ graph.constant(weights))
    assert kernel_kinds(graph) == ["contract", "contract"]
    kept, following = ferrule.compile(graph)(x := normal(6, 16)).values()
    np.testing.assert_allclose(kept.reshape(6, 16), x @ weights, atol=1e-5)
    np.testing.assert_allclose(following, x @ weights @ weights, atol=1e-4)


def test_a_widened_copy_is_not_stored_for_several_readers():
    graph = ferrule.Graph()
    wide = ops.cast(graph.input("x", [40, 50]), "f64")
    for axis in (0, 1):
        graph.output(f"sums_{axis}", ops.sum(wide, axis))
    assert kernel_kinds(graph) == ["row", "row"]
