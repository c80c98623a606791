"""The fusion options and reports."""

import numpy as np
import pytest

import ferrule
from ferrule import nn, ops
from networks import BERT_FEEDS, bert_layer, graph_of, residual_block
from support import CUDA, TARGETS, assert_close, kernel_kinds, normal


def launches(graph, device="cpu", **options):
    """Checks the result too."""
    model = ferrule.compile(graph, device=device, **options)
    feeds = {
        info.name: normal(*(2 if size == "batch" else size for size in info.shape), seed=seed)
        for seed, info in enumerate(model.manifest.inputs)
    }
    assert_close(model.run(feeds), ferrule._interpret(graph, feeds), 1e-4)
    return len(model.report.kernels)


def chain():
    return graph_of(lambda a, b, c, d: ops.tanh(ops.sin(a * b) + c) - d, a=[9], b=[9], c=[9], d=[9])


@pytest.mark.parametrize(
    ("fields", "count"),
    [
        ({}, 1),
        ({"skip_fusion": True}, 5),
        ({"elementwise_regions": False}, 5),
        ({"max_steps": 2}, 3),
        ({"max_inputs": 3}, 2),
    ],
)
def test_fusion_opts(fields, count, device):
    assert launches(chain(), device, fusion_opts=fields) == count


def test_a_transformer_is_right_without_fusion(device):
    model = ferrule.compile(bert_layer(), device=device, fusion_opts={"skip_fusion": True})
    assert len(model.report.kernels) > 40
    assert_close(model.run(BERT_FEEDS), ferrule._interpret(bert_layer(), BERT_FEEDS), 1e-4)


def enlarged(x):
    return ops.repeat(ops.repeat(x, 2, 2), 2, 3)


def test_region_prologue(device):
    graph = graph_of(lambda x, skip: ops.silu(enlarged(x) + skip), x=[2, 3, 4, 5], skip=[2, 3, 8, 10])
    assert launches(graph, device) == 1
    assert launches(graph, device, fusion_opts={"region_prologue": False}) == 2


def batch_of(order, rows=2, factors=None, prologue=lambda x: x):
    def slices(x, bias):
        pieces = [prologue(x[rows * j : rows * (j + 1)]) for j in order]
        return ops.concat(
            [
                ops.tanh(piece * factor + bias)
                for piece, factor in zip(pieces, factors or [2] * len(order), strict=True)
            ],
            0,
        )

    return graph_of(slices, x=[rows * len(order), 3, 2, 2], bias=[3, 1, 1])


def test_batch_regions(device):
    assert launches(batch_of([0, 1, 2]), device) == launches(batch_of([2, 1, 0], rows=1), device) == 1
    assert launches(batch_of([0, 1, 2]), device, fusion_opts={"batch_single_kernel": False}) == 3
    # On a GPU, some of the six share a launch.
    assert launches(batch_of([0, 1, 2]), device, fusion_opts={"batch_regions": False}) == (6 if device == "cpu" else 4)
    assert launches(batch_of([0, 2, 1]), device) == 3
    assert launches(batch_of([0, 1, 2], factors=[2, 2, 3]), device) == 3
    assert launches(batch_of([0, 1, 2], prologue=enlarged), device) == 3
    assert [len(kernel_kinds(batch_of(range(count)))) for count in (64, 65)] == [1, 65]


def test_fusion_target():
    wide_head = graph_of(lambda x: nn.attention(x, x, x), x=[4, 320])
    assert "attention" in kernel_kinds(wide_head, fusion_target="cpu")
    assert "attention" not in kernel_kinds(wide_head, fusion_target="cuda") + kernel_kinds(wide_head, **CUDA)
    assert "attention" in kernel_kinds(bert_layer(), fusion_target="cuda")
    assert launches(residual_block(), fusion_target="cuda") > 0
    with pytest.raises(ferrule.OptionError, match="fusion_target"):
        ferrule.reflect(bert_layer(), "lir", **CUDA, fusion_target="cpu")


def test_block_specialization():
    def block(width):
        return graph_of(lambda x: nn.attention(x, x, x), x=[4, width])

    assert kernel_kinds(block(16), block_specialization="fused_transformer_layer") == ["attention"]
    assert launches(block(16), block_specialization="unfused_primitives") > 2
    assert launches(block(1024)) > 2
    with pytest.raises(ferrule.ModelError, match=r"fused_transformer_layer(.|\n)*attention/attention"):
        ferrule.compile(block(1024), block_specialization="fused_transformer_layer")


def test_disable_conv_bias_act_fusion(device):
    assert (
        launches(residual_block(2), device, disable_conv_bias_act_fusion=True)
        == launches(residual_block(2), device) + 2
    )


def test_library_fusion():
    graph = graph_of(lambda x: ops.relu(x @ x.graph.constant(normal(8, 8))), x=[4, 8])
    assert kernel_kinds(graph, **CUDA) == ["contract"]
    assert kernel_kinds(graph, **CUDA, library_fusion=False) == ["contract", "loop"]


def sliced_product():
    return graph_of(lambda x: ops.relu((x @ x.graph.constant(normal(8, 8)))[-1]), x=[6, 8])


def test_fusion_report(capfd):
    assert ferrule.compile(chain()).report.fusion is None
    report = ferrule.compile(chain(), fusion_report=True).report.fusion
    assert (report.kernels_before, report.kernels_after, report.missed) == (5, 1, ())
    assert (report.bytes_before, report.bytes_after) == (13 * 36, 5 * 36)
    (missed,) = ferrule.compile(sliced_product(), fusion_report=True).report.fusion.missed
    assert missed.node.startswith("matmul")
    assert f"{missed.node}: {missed.reason}. Hint: slice the operands" in capfd.readouterr().err


def test_assert_fusion_clean():
    with pytest.raises(ferrule.ModelError, match=r"1 missed fusion\n  matmul"):
        ferrule.compile(sliced_product(), assert_fusion_clean=True)
    with pytest.raises(ferrule.ModelError, match="max_steps"):
        ferrule.compile(chain(), assert_fusion_clean=True, fusion_opts={"max_steps": 2})
    for graph in (bert_layer(2), residual_block(2)):
        ferrule.compile(graph, assert_fusion_clean=True)
        assert ferrule.reflect(graph, "lir", **TARGETS["cuda"]).fusion.missed == ()


def peaks(shape, count=4, keeps_spectrum=False):
    graph = ferrule.Graph()
    spectrum = ops.fft(graph.input("x", shape))
    for name, value in zip(("bins", "powers"), ops.welch_peaks(spectrum, count), strict=True):
        graph.output(name, value)
    if keeps_spectrum:
        graph.output("spectrum", spectrum)
    return graph


def fuses_fft(graph, **options):
    """Unfused, the sum over the segments is a compiled reduction."""
    return "row" not in kernel_kinds(graph, **options)


def test_no_io_peaks_output():
    assert fuses_fft(peaks([16, 256]))
    assert not fuses_fft(peaks([16, 256]), no_io_peaks_output=True)
    assert not fuses_fft(peaks([16, 256], keeps_spectrum=True))
    assert not fuses_fft(peaks([2, 16]))


@pytest.mark.parametrize("apart", [False, True])
@pytest.mark.parametrize("length", [256, 100])
def test_welch_peaks(length, apart, device):
    x = normal(3, 9, length) + np.cos(np.arange(length) * 2 * np.pi * 7 / length, dtype=np.float32) + 0.5
    x[2] = 0
    powers = (np.abs(np.fft.rfft(x.astype(np.float64))) ** 2).mean(1)
    powers[:, 1:-1] *= 2
    bins = np.argsort(-powers, kind="stable")[:, :4]
    model = ferrule.compile(peaks(["batch", "segments", length]), device=device, no_io_peaks_output=apart)
    assert_close(model(x), {"bins": bins, "powers": np.take_along_axis(powers, bins, 1).astype(np.float32)})
