"""Special values, extreme values, Python numbers and bad indices, against eager mode."""

import math

import pytest

import ferrule
from torch_support import F, assert_as_eager, assert_close, compiled, exported, fresh_dynamo, torch  # noqa: F401

inf, nan = math.inf, math.nan


def with_one(value, shape, position, device):
    x = torch.rand(shape, device=device)
    x[position] = value
    return x


def test_attention_passes_nan_on_and_zeroes_only_masked_rows(device):
    def function(q, k, mask):
        return F.scaled_dot_product_attention(q, k, q), F.scaled_dot_product_attention(q, k, q, mask)

    q, k = torch.rand(1, 2, 4, 8, device=device), with_one(nan, (1, 2, 4, 8), (0, 0, 2, 3), device)
    mask = torch.ones(4, 4, dtype=torch.bool, device=device).tril(-1)
    plain, masked = compiled(function)(q, k, mask)
    assert plain[0, 0].isnan().all()
    assert not masked[0, 1, 0].any()
    # On the CPU, since a GPU's kernels differ among themselves on a NaN behind a mask.
    assert_close([plain.cpu(), masked.cpu()], list(function(q.cpu(), k.cpu(), mask.cpu())))


def test_causal_attention_does_not_see_a_later_nan(device):
    def function(q, k):
        return F.scaled_dot_product_attention(q, k, q, is_causal=True)

    q, k = torch.rand(1, 2, 4, 8), with_one(nan, (1, 2, 4, 8), (0, 0, 2, 3), "cpu")
    assert_close(compiled(function)(q.to(device), k.to(device)).cpu(), function(q, k))
    assert_close(exported(function, q, k, device=device)(q, k), function(q, k))


WINDOWS = {
    "adaptive pool": lambda x: [F.adaptive_avg_pool2d(x, size) for size in (2, 3, (5, 1))],
    "adaptive pool 3d": lambda x: F.adaptive_avg_pool3d(x, (1, 2, 3)),
    "bilinear": lambda x: F.interpolate(x, size=(7, 9), mode="bilinear"),
    "linear": lambda x: F.interpolate(x[0], scale_factor=2, mode="linear"),
    "transposed convolution": lambda x: F.conv_transpose2d(torch.ones_like(x[:, :1]), x[..., :3, :3], stride=2),
    "grid sample": lambda x: [
        F.grid_sample(x, torch.linspace(-1.7, 1.6, 24).to(x).view(1, 3, 4, 2), mode, padding, False)
        for mode, padding in (("bilinear", "zeros"), ("nearest", "zeros"), ("bilinear", "border"))
    ],
}


@pytest.mark.parametrize("name", WINDOWS)
def test_an_infinity_stays_in_its_windows(name, device):
    x = with_one(inf, (1, 2, 4, 4), (0, 0, 0, 0), device)
    # In f64 on the CPU, eager mode computes directly. Its vendors' kernels may multiply by zeros of their own.
    assert_close(
        torch.utils._pytree.tree_map(lambda y: y.cpu().double(), compiled(WINDOWS[name])(x)),
        WINDOWS[name](x.cpu().double()),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_erfc_keeps_its_tail(dtype, device):
    x = torch.tensor([-inf, -3, 0, 1, 2.4, 2.6, 4, 7, 9, 26, 1e30, inf, nan], dtype=dtype, device=device)
    tolerance = 1e-6 if dtype == torch.float32 else 1e-12
    assert_as_eager(lambda x: [x.erfc(), x[7].erfc().log()], x, atol=0, rtol=tolerance)


def test_deviations_and_running_sums_do_not_overflow_on_a_cpu():
    def function(x, y):
        return x.std(), *torch.std_mean(x), (x * 1e-30 * 1e-30).std(), y.cumsum(0)

    x, y = torch.tensor([1e30, -1e30]), torch.tensor([3e38, 3e38, -3e38])
    assert_as_eager(function, x, y, atol=0)
    assert_close(exported(torch.std, x)(x), x.std())


def test_subnormal_results_roots_and_signed_zeros(device):
    def function(x):
        pairs = x[:, None], x
        return x.exp().log(), x**0.5, x**-0.5, 1 / torch.atan2(*pairs), 1 / (pairs[0] // pairs[1])

    assert_as_eager(function, torch.tensor([-inf, -95, -0.0, 0, 0.5, 3, inf], device=device))


def test_a_factor_scales_a_half_product_before_it_overflows(device):
    x = torch.full((2, 8), 100, dtype=torch.float16, device=device)
    assert_as_eager(lambda x: torch.addmm(x[:, :2], x, x.t(), alpha=0.125), x)


def test_losses_and_gradients_with_an_infinity():
    def function(x, labels):
        gradient = torch.ops.aten._softmax_backward_data(x, torch.full_like(x, 0.25), 1, x.dtype)
        return gradient, F.multi_margin_loss(x * 0, labels[:, 0], reduction="none"), F.multilabel_margin_loss(x, labels)

    assert_as_eager(function, with_one(inf, (2, 4), (0, 1), "cpu"), torch.tensor([[0, 2, -1, 1], [3, -1, 0, 0]]))


def outcome(function, *inputs):
    try:
        return function(*inputs).cpu().double()
    except (RuntimeError, ferrule.ModelError):
        return None


NUMBERS = {
    "clamp above": (torch.uint8, lambda x: x.clamp(0, 300)),
    "clamp below": (torch.int8, lambda x: x.clamp(min=-300)),
    "clamp outside": (torch.uint8, lambda x: x.clamp(300, 400)),
    "masked_fill": (torch.uint8, lambda x: x.masked_fill(x > 6, 300)),
    "masked_fill of a half": (torch.float16, lambda x: x.masked_fill(x > 6, -1e9)),
    "where": (torch.float16, lambda x: torch.where(x > 6, x, -1e9)),
    "pad": (torch.int64, lambda x: F.pad(x, (1, 0), value=2.7)),
    "wrapping": (torch.uint8, lambda x: torch.stack([x + 300, x * 300, x // 300, x % 300])),
    "halves": (torch.float16, lambda x: torch.stack([x * -200 + 70000, x / 1e5, x.sum() / 1e5 * 1e5 + x])),
    "linspace": (torch.int64, lambda x: torch.linspace(4.7, 1, 3, dtype=x.dtype, device=x.device) + x),
    "float8": (torch.float32, lambda x: (x * 2.5).to(torch.float8_e4m3fn)),
    "float8 with infinity": (torch.float32, lambda x: (x * 400).to(torch.float8_e5m2)),
}


@pytest.mark.parametrize("name", NUMBERS)
def test_a_number_meets_a_type_as_in_eager_mode(name, device):
    """Which of them are errors depends on PyTorch's version and on the device."""
    dtype, function = NUMBERS[name]
    x = torch.tensor([5, 200, 255], device=device).to(dtype)
    actual, expected = outcome(compiled(function), x), outcome(function, x)
    assert_close(actual, expected, atol=0, rtol=1e-3 if dtype == torch.float16 else 0)


def test_bytes_are_interpolated_in_fixed_point():
    image = torch.randint(256, (1, 3, 9, 9), dtype=torch.uint8)
    assert_as_eager(lambda x: F.interpolate(x, size=(13, 6), mode="bilinear"), image, atol=0, rtol=0)


INDEXED = {
    "index_select": lambda x, index: x.index_select(0, index),
    "index_add": lambda x, index: x.index_add(0, index, x[:2]),
    "index_copy": lambda x, index: x.index_copy(0, index, x[:2]),
    "gather": lambda x, index: x.gather(0, index[None]),
    "scatter": lambda x, index: x.scatter(0, index[None], 1.0),
    "embedding": lambda x, index: F.embedding(index, x),
}


@pytest.mark.parametrize("name", INDEXED)
def test_an_index_that_eager_mode_refuses_is_an_error(name):
    function, x = INDEXED[name], torch.randn(3, 2)
    assert_as_eager(function, x, torch.tensor([2, 0]))
    for bad in (-1, 3):
        with pytest.raises((IndexError, RuntimeError)):
            function(x, torch.tensor([bad, 0]))
        with pytest.raises(ferrule.InputError, match="out of range"):
            compiled(function)(x, torch.tensor([bad, 0]))


def test_indices_that_count_from_the_end(device):
    x, index = torch.randn(3, 2, device=device), torch.tensor([-1, 0], device=device)
    assert_as_eager(lambda x, index: [x[index], x.index_fill(0, index, 7), x.take(index)], x, index)


@pytest.mark.parametrize("function", [torch.floor_divide, torch.remainder, torch.fmod], ids=lambda each: each.__name__)
def test_integer_division_by_zero_is_an_error_on_a_cpu(function):
    x = torch.tensor([7, -7])
    assert_as_eager(function, x, torch.tensor([-2, 2]))
    with pytest.raises(ferrule.InputError, match="division by zero"):
        compiled(function)(x, torch.tensor([2, 0]))
