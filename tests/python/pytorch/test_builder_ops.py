"""The builder's functions against PyTorch's: their values, on special values too, and their gradients."""

import math

import numpy as np
import pytest

import ferrule
from ferrule import ops
from torch_support import F, assert_as_eager, assert_close, fresh_dynamo, torch  # noqa: F401

SPECIAL = [-math.inf, -100, -3, -1, -1e-6, -0.0, 0, 1e-6, 0.5, 3, 100, math.inf, math.nan]
SHAPE = (2, 4, 6, 7)
RANDOM = torch.Generator().manual_seed(0)
INDICES = torch.randint(6, (2, 3, 5, 7), generator=RANDOM)
LABELS = torch.randint(4, (2, 6, 7), generator=RANDOM)
FILTERS = torch.randn(4, 3, 3, 2, generator=RANDOM)
VECTORS = torch.rand(4, 4, generator=RANDOM) + 0.5
ANGLES = torch.randn(6, 3, generator=RANDOM)
GRID = torch.randn(2, 3, 5, 2, generator=RANDOM)


def constant(beside, tensor):
    return beside.graph.constant(tensor.numpy())


def listed(results):
    return list(results) if isinstance(results, tuple) else [results]


def graph_of(function, x, first_only=False):
    graph = ferrule.Graph()
    results = listed(function(graph.input("x", x.shape, x.numpy().dtype)))
    for number, result in enumerate(results[:1] if first_only else results):
        graph.output(f"y{number}", result)
    return graph


def check_values(ours, theirs, x, device, **tolerances):
    results = ferrule.compile(graph_of(ours, x), device=device)(x.numpy())
    assert_close([torch.from_numpy(each) for each in results.values()], listed(theirs(x)), **tolerances)


def check_gradient(ours, theirs, x, device):
    leaf = x.clone().requires_grad_()
    y = listed(theirs(leaf))[0]
    if not y.requires_grad:
        return
    cotangent = torch.randn_like(y)
    model = ferrule.compile(ferrule.grad(graph_of(ours, x, first_only=True), "x", cotangents=True), device=device)
    gradient = model(x=x.numpy(), cotangent_y0=cotangent.numpy())["grad_x"]
    assert_close(torch.from_numpy(gradient), torch.autograd.grad(y, leaf, cotangent)[0])


ELEMENTWISE = {
    "expm1": (ops.expm1, torch.expm1),
    "log1p": (ops.log1p, torch.log1p),
    "sign": (ops.sign, lambda x: torch.where(x.isnan(), x, x.sign())),
    "remainder": (lambda x: ops.remainder(x, -2), lambda x: x % -2),
    "leaky_relu": (ops.leaky_relu, F.leaky_relu),
    "elu": (lambda x: ops.elu(x, alpha=2, input_scale=0.5), lambda x: F.celu(x, 2)),
    "hard_sigmoid": (ops.hard_sigmoid, F.hardsigmoid),
    "hard_swish": (ops.hard_swish, F.hardswish),
    "softplus": (ops.softplus, F.softplus),
    "softsign": (ops.softsign, F.softsign),
    "mish": (ops.mish, F.mish),
    "abs and pow": (lambda x: ops.pow(ops.abs(x), 3), lambda x: x.abs() ** 3),
    "comparisons": (
        lambda x: tuple(
            f(x, 0) for f in (ops.equal, ops.not_equal, ops.less, ops.less_equal, ops.greater, ops.greater_equal)
        ),
        lambda x: (x == 0, x != 0, x < 0, x <= 0, x > 0, x >= 0),
    ),
}


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_elementwise(name, device):
    check_values(*ELEMENTWISE[name], torch.tensor(SPECIAL), device, atol=1e-37, rtol=1e-5)
    check_gradient(*ELEMENTWISE[name], torch.tensor([-0.75, 0, 0.25, 5]), device)


SPECIAL_FUNCTIONS = {
    "erfc": (ops.erfc, torch.erfc, [-4, 0, 0.5, 1, 2, 5]),
    "erfcx": (ops.erfcx, torch.special.erfcx, [-2, 0, 1, 2, 30]),
    "erfinv": (ops.erfinv, torch.erfinv, [-0.99, -0.5, 0, 0.3, 0.75]),
    "ndtri": (ops.ndtri, torch.special.ndtri, [1e-30, 0.25, 0.5, 0.999]),
    "lgamma": (ops.lgamma, torch.lgamma, [-2.5, 0.1, 1, 2, 3, 10, 1e35]),
    "digamma": (ops.digamma, torch.digamma, [-2.5, 0.1, 1, 2, 30]),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", SPECIAL_FUNCTIONS)
def test_special_functions(name, dtype, device):
    ours, theirs, regular = SPECIAL_FUNCTIONS[name]
    check_values(ours, theirs, torch.tensor([*SPECIAL, 1, *regular], dtype=dtype), device, atol=1e-37, rtol=1e-5)
    check_gradient(ours, theirs, torch.tensor(regular, dtype=dtype), device)


@pytest.mark.parametrize("name", ["atan2", "hypot", "copysign", "nextafter"])
def test_special_functions_of_two_operands(name, device):
    ours, theirs = (lambda x: getattr(ops, name)(x[0], x[1])), (lambda x: getattr(torch, name)(x[0], x[1]))
    check_values(ours, theirs, torch.cartesian_prod(*[torch.tensor(SPECIAL)] * 2).T, device, atol=1e-37, rtol=1e-5)
    if name == "nextafter":
        # Only later versions of PyTorch have this derivative.
        def theirs(x):
            return torch.where(x[0] == x[1], 0, x[0])

    # On the axes and the diagonals too, where the formulas change.
    check_gradient(ours, theirs, torch.cartesian_prod(*[torch.tensor([0, -2, 0.5, 2])] * 2)[1:].T, device)


def factorization_cases(side):
    def both(ours, theirs):
        return (
            lambda x: ours(x @ ops.transpose(x, [0, 2, 1]) + constant(x, torch.eye(side)), x),
            lambda x: theirs(x @ x.mT + torch.eye(side), x),
        )

    def lu_factor(a, x):
        factors, pivots = torch.linalg.lu_factor(x)
        return factors, pivots.long() - 1

    return [
        both(lambda a, x: ops.cholesky(a), lambda a, x: torch.linalg.cholesky(a)),
        both(ops.solve_triangular, lambda a, x: torch.linalg.solve_triangular(a, x, upper=False)),
        both(lambda a, x: ops.lu_factor(x), lu_factor),
    ]


@pytest.mark.parametrize("side", [3, 7])
def test_factorizations(side, device):
    x = torch.randn(2, side, side, generator=torch.Generator().manual_seed(side))
    for ours, theirs in factorization_cases(side):
        check_values(ours, theirs, x, device)
        if side <= 4:
            check_gradient(ours, theirs, x, device)


def rotated_halves(x):
    first, second, rest = x.split([3, 3, 1], -1)
    cos, sin = ANGLES.cos(), ANGLES.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)


def scatter_mean_case(counts_data):
    return (
        lambda x: ops.scatter_mean(x, constant(x, INDICES), x[:, :3, :5], 2, counts_data),
        lambda x: x.scatter_reduce(2, INDICES, x[:, :3, :5], "mean", include_self=counts_data),
    )


def padding_case(ours, theirs):
    return lambda x: ops.pad_from_inside(x, -1, 2, 3, ours), lambda x: F.pad(x, (2, 3, 0, 0), theirs)


def grid_case(ours, theirs, padding, align_corners):
    return (
        lambda x: ops.grid_sample(x, constant(x, GRID), ours, padding, align_corners),
        lambda x: F.grid_sample(x, GRID, theirs, padding, align_corners),
    )


def loss_case(reduction):
    return (
        lambda x: ops.negative_log_likelihood(x, constant(x, LABELS), constant(x, VECTORS[0]), 1, reduction),
        lambda x: F.nll_loss(x, LABELS, VECTORS[0], ignore_index=1, reduction=reduction),
    )


WINDOW = {"kernel": [3, 3], "strides": [2, 2], "padding": [1, 1], "ceil_mode": True}
ON_IMAGES = {
    "slice": (lambda x: ops.slice(x, 2, 1, step=2), lambda x: x[:, :, 1::2]),
    "flip": (lambda x: ops.flip(x, -2), lambda x: x.flip(-2)),
    "pad_with": (
        lambda x: ops.pad_with(x, [0, 0, 1, -1], [0, 0, 0, 2], x.graph.scalar(3)),
        lambda x: F.pad(x, (-1, 2, 1, 0), value=3),
    ),
    "pad edge": padding_case("edge", "replicate"),
    "pad reflect": padding_case("reflect", "reflect"),
    "pad wrap": padding_case("wrap", "circular"),
    "tile": (lambda x: ops.tile(x, [1, 2, 1, 3]), lambda x: x.repeat(1, 2, 1, 3)),
    "unfold": (lambda x: ops.unfold(x, 2, 3, 2), lambda x: x.unfold(2, 3, 2)),
    "stack": (lambda x: ops.stack([x, -x], -1), lambda x: torch.stack([x, -x], -1)),
    "depth_to_space": (lambda x: ops.depth_to_space(x, 2), lambda x: F.pixel_shuffle(x, 2)),
    "space_to_depth": (lambda x: ops.space_to_depth(x[..., :6], 2), lambda x: F.pixel_unshuffle(x[..., :6], 2)),
    "triangles": (lambda x: (ops.triu(x, 1), ops.tril(x)), lambda x: (x.triu(1), x.tril())),
    "one_hot": (lambda x: ops.one_hot(ops.argmin(x, 1), 4), lambda x: F.one_hot(x.argmin(1), 4).bool()),
    "gather_along": (lambda x: ops.gather_along(x, constant(x, INDICES), 2), lambda x: x.gather(2, INDICES)),
    "scatter_along": (
        lambda x: ops.scatter_along(x, constant(x, INDICES), x[:, :3, :5], 2, "add"),
        lambda x: x.scatter_add(2, INDICES, x[:, :3, :5]),
    ),
    "scatter_mean": scatter_mean_case(counts_data=True),
    "scatter_mean of updates": scatter_mean_case(counts_data=False),
    "moments": (lambda x: ops.moments(x, [0, 2])[::-1], lambda x: torch.var_mean(x, (0, 2), correction=0)),
    "log_sum_exp": (lambda x: ops.log_sum_exp(x * 100, 1), lambda x: (x * 100).logsumexp(1)),
    "top_k": (lambda x: ops.top_k(x, 2, 1, largest=False), lambda x: tuple(x.topk(2, 1, largest=False))),
    "cumprod": (lambda x: ops.cumprod(x, 1), lambda x: x.cumprod(1)),
    "safe_softmax": (
        lambda x: ops.safe_softmax(ops.where(x > 1, x, -math.inf), 1),
        lambda x: torch._safe_softmax(torch.where(x > 1, x, -math.inf), 1),
    ),
    "group_norm": (lambda x: ops.group_norm(x, 2), lambda x: F.group_norm(x, 2)),
    "frozen_batch_norm": (
        lambda x: ops.frozen_batch_norm(x, *(constant(x, each[:, None, None]) for each in VECTORS)),
        lambda x: F.batch_norm(x, VECTORS[2], VECTORS[3], VECTORS[0], VECTORS[1]),
    ),
    "local_response_norm": (lambda x: ops.local_response_norm(x, 3, 0.5), lambda x: F.local_response_norm(x, 3, 0.5)),
    "matmul": (lambda x: ops.matmul(x[..., :6], x), lambda x: x[..., :6] @ x),
    "split_heads": (lambda x: ops.split_heads(x[..., 0], 3), lambda x: x[..., 0].unflatten(2, (3, 2)).transpose(1, 2)),
    "merge_heads": (ops.merge_heads, lambda x: x.transpose(1, 2).flatten(2)),
    "rotate_pairs": (
        lambda x: ops.rotate_pairs(x, constant(x, ANGLES.cos()), constant(x, ANGLES.sin())),
        rotated_halves,
    ),
    "conv_transpose": (
        lambda x: ops.conv_transpose(
            x, constant(x, FILTERS), strides=[2, 3], padding=[1, 0], output_padding=[1, 2], groups=2
        ),
        lambda x: F.conv_transpose2d(x, FILTERS, None, (2, 3), (1, 0), (1, 2), groups=2),
    ),
    "max_pool_with_indices": (
        lambda x: ops.max_pool_with_indices(x, **WINDOW, dilations=[1, 2]),
        lambda x: F.max_pool2d(x, 3, 2, 1, (1, 2), ceil_mode=True, return_indices=True),
    ),
    "sum_pool": (lambda x: ops.sum_pool(x, **WINDOW), lambda x: F.avg_pool2d(x, 3, 2, 1, True, divisor_override=1)),
    "average_pool": (lambda x: ops.average_pool(x, **WINDOW), lambda x: F.avg_pool2d(x, 3, 2, 1, True)),
    "average_pool_without_padding": (
        lambda x: ops.average_pool_without_padding(x, **WINDOW),
        lambda x: F.avg_pool2d(x, 3, 2, 1, True, count_include_pad=False),
    ),
    "adaptive_average_pool": (
        lambda x: ops.adaptive_average_pool(x, [3, 5]),
        lambda x: F.adaptive_avg_pool2d(x, (3, 5)),
    ),
    "linear grid": grid_case("linear", "bilinear", "reflection", align_corners=False),
    "nearest grid": grid_case("nearest", "nearest", "border", align_corners=True),
    "cubic grid": grid_case("cubic", "bicubic", "zeros", align_corners=False),
    "affine_grid": (
        lambda x: ops.affine_grid(x[:, 0, :2, :3], [2, 1, 4, 5]),
        lambda x: F.affine_grid(x[:, 0, :2, :3], [2, 1, 4, 5], align_corners=False),
    ),
    **{f"{reduction} loss": loss_case(reduction) for reduction in ("none", "sum", "mean")},
}


@pytest.mark.parametrize("name", ON_IMAGES)
def test_on_images(name, device):
    x = torch.randn(SHAPE)
    check_values(*ON_IMAGES[name], x, device)
    check_gradient(*ON_IMAGES[name], x, device)


def test_a_max_pool_names_the_first_maximum_or_the_last_nan(device):
    x = torch.randint(3, SHAPE).float()
    x[0, 0, 1, 1:3], x[1, 1] = math.nan, -math.inf
    check_values(*ON_IMAGES["max_pool_with_indices"], x, device)
    assert_as_eager(lambda x: F.max_pool2d(x[0], 3, 1, 1, return_indices=True), x)


def test_pools_of_integers_and_of_an_empty_batch():
    def function(x):
        return F.avg_pool2d(x, 3, 2, 1, True, False), F.avg_pool2d(x, 2, divisor_override=3), F.max_pool2d(x, 2)

    assert_as_eager(function, torch.randint(-9, 9, SHAPE))
    assert_as_eager(lambda x: (*function(x), F.adaptive_avg_pool2d(x, 4)), torch.randn(0, *SHAPE[1:]))


@pytest.mark.parametrize("padding", ["zeros", "border"])
def test_a_grid_with_positions_that_are_not_finite(padding):
    grid = torch.tensor([[[[math.nan, 0], [0.3, math.inf], [9, -math.inf], [0.5, 0.5]]]])
    assert_as_eager(lambda x, grid: F.grid_sample(x, grid, "bilinear", padding, False), torch.randn(1, 2, 3, 4), grid)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: ops.pad_from_inside(x, 0, 1, 1, "mirror"), "'mirror' is not one of edge, reflect, wrap"),
        (lambda x: ops.leaky_relu(ops.cast(x, np.int32)), "leaky_relu: expected floats"),
        (lambda x: ops.atan2(ops.cast(x, np.int32), 1), "atan2: expected floats"),
        (lambda x: ops.cholesky(x), "is not square"),
        (lambda x: ops.stack([], 0), "stack: at least one operand must be a value"),
        (lambda x: ops.unfold(x, 0, 5), "has no windows of 5"),
        (lambda x: ops.sum_pool(x, [2]), r"a kernel of \[2\] cannot slide over"),
        (lambda x: ops.conv_transpose(x, x[0]), "cannot convolve"),
        (lambda x: ops.group_norm(x, 3), "group_norm: cannot reshape"),
        (lambda x: ops.top_k(x, 8), "top_k: cannot take 8 elements"),
    ],
)
def test_a_mistake_is_refused_at_once(mistake, message):
    with pytest.raises(ferrule.ModelError, match=message):
        mistake(ferrule.Graph().input("x", SHAPE))
