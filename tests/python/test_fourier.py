"""Fourier transforms against NumPy's, at lengths that take each algorithm."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ferrule
from support import CUDA, kernel_kinds, node, normal, onnx_model, tensor


def dft(shape, dtype=np.float32, **attributes):
    result = tensor("y", [None] * len(shape), dtype)
    return onnx_model([node("DFT", ["x"], "y", **attributes)], [tensor("x", shape, dtype)], [result], opset=17)


def stft(samples, size, hop):
    weights = {"hop": np.array(hop), "window": np.hanning(size).astype(np.float32)}
    nodes = [node("STFT", ["x", "hop", "window"], "y")]
    return onnx_model(nodes, [tensor("x", ["batch", samples, 1])], [tensor("y", [None] * 4)], weights)


def as_complex(x):
    return x[..., 0].astype(np.complex128) + (1j * x[..., 1].astype(np.float64) if x.shape[-1] == 2 else 0)


def assert_spectrum(actual, expected, tolerance=2e-6):
    """Rounding errors spread evenly over the bins, so the tolerance is relative to a typical one."""
    assert actual.shape == (*expected.shape, 2)
    typical = np.sqrt(np.mean(np.abs(expected) ** 2)) if expected.size else 0
    assert_allclose(as_complex(actual), expected, rtol=0, atol=tolerance * typical)


@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize(
    ("rows", "length"), [(3, 1), (35, 2), (17, 16), (9, 105), (9, 286), (19, 400), (9, 337), (1, 1024), (2, 9600)]
)
def test_fixed_lengths(rows, length, parts, device):
    x = normal(rows, length, parts)
    assert_spectrum(ferrule.compile(dft(x.shape), device=device)(x)["y"], np.fft.fft(as_complex(x)))


@pytest.mark.parametrize("length", [12, 15, 19, 512, 10_000])
def test_one_sided_and_inverse(length, device):
    x = normal(9, length, 1)
    half = ferrule.compile(dft(x.shape, onesided=1), device=device)(x)["y"]
    assert_spectrum(half, np.fft.rfft(x[..., 0].astype(np.float64)))
    x = normal(9, length, 2)
    assert_spectrum(ferrule.compile(dft(x.shape, inverse=1), device=device)(x)["y"], np.fft.ifft(as_complex(x)))
    assert kernel_kinds(dft(x.shape, inverse=1)) == kernel_kinds(dft(x.shape))


@pytest.mark.parametrize("shape", [(2, 24, 3, 2), (2, 24, 21, 2), (2, 24, 21, 1), (2, 23, 9, 2)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-6), (np.float64, 1e-14)])
def test_an_outer_axis(shape, dtype, tolerance, device):
    x = normal(*shape).astype(dtype)
    actual = ferrule.compile(dft(shape, dtype, axis=1), device=device)(x)["y"]
    assert_spectrum(actual, np.fft.fft(as_complex(x), axis=1), tolerance)


def test_a_real_signal_of_any_length(device):
    model = ferrule.compile(dft(["rows", "length", 1], onesided=1), device=device)
    for rows, length in [(0, 4), (1, 1), (5, 7), (3, 64), (2, 1000)]:
        x = normal(rows, length, 1)
        assert_spectrum(model(x)["y"], np.fft.rfft(x[..., 0].astype(np.float64)))


def test_frames_and_their_window_are_read_by_the_transform(compiled):
    source = stft("samples", 400, 160)
    assert kernel_kinds(source) == kernel_kinds(source, **CUDA) == ["fft"]
    model = compiled(source)
    for batch, samples in [(1, 400), (3, 3001)]:
        x = normal(batch, samples, 1)
        frames = np.lib.stride_tricks.sliding_window_view(x[..., 0], 400, 1)[:, ::160]
        assert_spectrum(model(x)["y"], np.fft.rfft(frames * np.hanning(400)))


def test_rows_do_not_disturb_each_other(device):
    x = normal(20, 64, 1)
    x[3], x[4], x[5, 9] = 0, 1e30, np.nan
    model = ferrule.compile(dft(["rows", 64, 1], onesided=1), device=device)
    y = model(x)["y"]
    assert not y[3].any()
    assert not y[6:, [0, -1], 1].any()
    assert_array_equal(y[6:7], model(x[6:7])["y"])


@pytest.mark.parametrize("source", [dft(["rows", "length", 2]), dft([2, 4099, 1], np.float64), dft([1, 4096, 2])])
def test_transforms_compile_for_a_gpu(source):
    assert "call " not in ferrule._inspect(source, "lir", **CUDA)
    assert "fft.cuh" in ferrule._inspect(source, "code", **CUDA)


@pytest.mark.parametrize("level", ["hir", "mir"])
@pytest.mark.parametrize("shape", [(1, 1024, 2), (2, 19, 9, 1)])
def test_the_interpreter_agrees_before_and_after_lowering(shape, level, tmp_path):
    (path := tmp_path / "graph.ferrule").write_text(ferrule._inspect(dft(shape, inverse=1), level))
    assert ferrule.verify(path, {"x": normal(*shape)})


def test_vmap_and_gradient_of_a_one_sided_transform(device):
    source, x = dft([2, 12, 3, 1], onesided=1), normal(4, 2, 12, 3, 1)
    mapped = ferrule.compile(ferrule.vmap(source, "x"), device=device)(x)["y"]
    assert_spectrum(mapped, np.fft.rfft(x[..., 0].astype(np.float64), axis=2))
    cotangent = normal(2, 7, 3, 2, seed=1)
    pulled = ferrule.compile(ferrule.grad(source, cotangents=True), device=device)(x[0], cotangent)["grad_x"]
    assert_allclose(pulled[..., 0], np.fft.ifft(as_complex(cotangent), 12, 1, "forward").real, rtol=0, atol=1e-5)
