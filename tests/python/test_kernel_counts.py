"""A lost fusion fails a test here."""

import pytest

import ferrule
from networks import bert_layer, residual_block
from support import TARGETS, kernel_kinds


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
