"""Nodes from before opset 7, against what ONNX Runtime makes of their later forms."""

import numpy as np
import pytest

import ferrule
from small_models import Weight, assert_matches_onnx_runtime, floats, single
from support import assert_close, normal, reference

X = normal(2, 3, 4, 3)
V = normal(3, seed=1)
COLUMN = V.reshape(3, 1, 1)
RNN = normal(2, 1, 3), Weight(normal(1, 2, 3)), Weight(normal(1, 2, 2))


def integers(*values):
    return Weight(np.int64(values))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (single("Sub", X, V, opset=6, broadcast=1, axis=1), single("Sub", X, COLUMN)),
        (single("Less", X, V, opset=1, broadcast=1), single("Less", X, V)),
        (single("PRelu", X, V, opset=6), single("PRelu", X, COLUMN)),
        (single("Relu", X, opset=1, consumed_inputs=[0]), single("Relu", X)),
        (single("Selu", X, opset=1), single("Selu", X, alpha=1.6732, gamma=1.0507)),
        (single("Cast", X, opset=1, to="DOUBLE"), single("Cast", X, to=11)),
        (single("Concat", X, X, opset=1), single("Concat", X, X, axis=1)),
        (single("Reshape", X, opset=1, shape=[0, -1]), single("Reshape", X, integers(0, -1))),
        (single("Pad", V, opset=1, paddings=[1, 2]), single("Pad", V, integers(1, 2))),
        (single("Tile", X, Weight(floats(2)), Weight(floats(1)), opset=1), single("Tile", X, integers(1, 2, 1, 1))),
        (single("Split", V, Weight(floats([1, 2])), opset=1, outputs=2), single("Split", V, integers(1, 2), outputs=2)),
        (single("GlobalLpPool", X, opset=1, p=3.0), single("GlobalLpPool", X, p=3)),
        (single("Dropout", X, opset=6, is_test=1), single("Identity", X)),
        (single("Gemm", X[0, 0], X[0, :, 0], V, opset=6, broadcast=1), single("Gemm", X[0, 0], X[0, :, 0], V)),
        (single("RNN", *RNN, opset=1, hidden_size=2, output_sequence=1), single("RNN", *RNN, hidden_size=2)),
        (
            single("Upsample", X, opset=1, mode="bilinear", height_scale=2.0, width_scale=3.0),
            single("Upsample", X, opset=7, mode="linear", scales=[1.0, 1.0, 2.0, 3.0]),
        ),
    ],
    ids=lambda case: case[0].graph.node[0].op_type,
)
def test_an_old_form(old, new):
    assert_close(ferrule.compile(old[0]).run(old[1]), reference(*new))


def test_old_dropout_trains_unless_it_is_told_not_to():
    model, feeds = single("Dropout", np.ones(4000, np.float32), opset=6, ratio=0.75)
    y = ferrule.compile(model).run(feeds)["y0"]
    assert set(y) == {0, 4}
    assert y.mean() == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("Affine", {"alpha": 2.0, "beta": 3.0}),
        ("Crop", {"border": [1, 0, 0, 2]}),
        ("Crop", {"border": [0, 1, 0, 0], "scale": [2, 3]}),
        ("ImageScaler", {"scale": 0.5, "bias": [1.0, 2.0, 3.0]}),
        ("ParametricSoftplus", {"alpha": 2.0, "beta": 3.0}),
        ("Scale", {"scale": 3.0}),
        ("ScaledTanh", {"alpha": 2.0, "beta": 3.0}),
    ],
)
def test_an_op_that_was_experimental(op, attributes):
    assert_matches_onnx_runtime(*single(op, X, opset=8, **attributes))
