"""DequantizePacked. ONNX's node cases have only a few of its formats."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from onnx.reference.ops.op_dequantize_packed import GGUF_BLOCK_SIZES, GGUF_FORMATS

import ferrule
from small_models import Weight, single
from support import assert_close

WITH_CODE_BOOKS = ("gguf:iq1", "gguf:iq2", "gguf:iq3")


def case(name, as_operand=np.asarray):
    weights, size = GGUF_BLOCK_SIZES[GGUF_FORMATS[name]]
    blocks = np.random.default_rng(0).integers(0, 256, 6 * size, np.uint8)
    return single("DequantizePacked", as_operand(blocks), opset=29, format=name, shape=[3, 2 * weights])


def assert_matches_reference(model, feeds, device):
    with np.errstate(all="ignore"):
        expected = ReferenceEvaluator(model).run(None, feeds)[0]
    assert_close(ferrule.compile(model, device=device).run(feeds), {"y0": expected})


@pytest.mark.parametrize("name", [name for name in GGUF_FORMATS if not name.startswith(WITH_CODE_BOOKS)])
def test_random_blocks(name, device):
    assert_matches_reference(*case(name), device)


def test_blocks_that_are_weights(device):
    assert_matches_reference(*case("gguf:q6_k", Weight), device)


def test_a_format_with_a_code_book_is_refused():
    with pytest.raises(ferrule.ModelError, match="'gguf:iq2_s' is not supported"):
        ferrule.compile(case("gguf:iq2_s")[0])
