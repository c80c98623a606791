"""`torch.compile(backend="ferrule")` and exported programs, against PyTorch's eager mode."""

import pytest

import ferrule
from support import kernels_asked_for
from torch_support import F, assert_close, fresh_dynamo, torch  # noqa: F401


def elementwise(x, y, n):
    unary = "abs neg exp expm1 log log1p log2 log10 sqrt rsqrt reciprocal erf sin cos tan asin acos atan sinh cosh tanh"
    unary += " asinh acosh atanh sigmoid relu sign floor ceil round trunc isnan isinf logical_not"
    binary = "add sub mul div fmod remainder floor_divide minimum maximum atan2 eq ne lt ge logical_xor"
    return [
        *(getattr(torch, name)(x) for name in unary.split()),
        *(getattr(torch, name)(*pair) for name in binary.split() for pair in ((x, y), (n - 2, n.flip(0) + 1))),
        *(f(x) for f in (F.gelu, F.silu, F.elu, F.leaky_relu, F.hardswish, F.softplus, F.relu6, F.mish)),
        *(
            x**2,
            2**x,
            n**2,
            x.clamp(min=y),
            n > 1.5,
            n & 1,
            ~n,
            torch.add(x, n, alpha=2),
            torch.where(x > 0, n, y),
            1 - n,
        ),
        *((x > 0) + (y > 0), x.half().float(), (x * 3).int(), x.masked_fill(y > 0, -torch.inf), x.bfloat16() + 1),
    ]


def movement(x, y, n):
    z = x.clone()
    z[1:, ::2] = y[1:, ::2]
    z[0] = 7
    z[z < 0] = 0
    return [
        *(
            z,
            x.t() + 1,
            x[1:, -3:] * 2,
            x[-1] + 1,
            x.flip(0, 1),
            x.repeat(2, 1, 3),
            x.roll(2, 1),
            x.tril(),
            x.diagonal(1) + 1,
        ),
        *(
            torch.cat([x, n], 1),
            torch.stack([x, y]),
            x.chunk(2, 1)[1] * 2,
            F.pad(x, (1, -1, 0, 2), value=3),
            x.unfold(1, 2, 2) + 1,
        ),
        *(
            torch.arange(1, x.shape[0] * 2, 2),
            torch.ones_like(x),
            torch.eye(3),
            torch.tensor([1.5, 2]) * 2,
            x.reshape(-1) * x.shape[0],
        ),
    ]


def indexing(x, y, n):
    rows = n[:, 0] % 3
    return [
        *(
            x[rows],
            x[:, n[0]],
            x[rows, n[:, 1]],
            x[None][:, rows][..., n[0] - 2],
            x.gather(1, n),
            F.embedding(n, x.t()),
            F.one_hot(n, 5),
        ),
        *(
            x.scatter_add(1, n, y),
            x.scatter(1, n[:, :1], 9.0),
            x.index_put((rows,), y, accumulate=True),
            x.index_select(1, n[0]),
        ),
        *(x.scatter_reduce(1, n, y, kind, include_self=False) for kind in ("amax", "mean", "prod")),
    ]


def reductions(x, y, n):
    return [
        *(
            x.sum(),
            n.sum(0),
            x.mean(1, True),
            x.prod(1),
            x.amax(0),
            x.min(),
            *x.max(1),
            *n.min(0),
            x.argmin(),
            x.var(1),
            x.std(),
        ),
        *(
            (x > 1).any(1),
            (x > -9).all(),
            (x > 0).sum(),
            x.cumsum(1),
            x.softmax(0),
            x.log_softmax(1),
            x.logsumexp(1),
            x.norm(dim=1),
        ),
        *(
            *x.topk(2),
            *x.sort(0, descending=True),
            F.normalize(x),
            F.cross_entropy(x, n[:, 0]),
            x @ y.t(),
            torch.einsum("ab,cb->b", x, y),
        ),
    ]


def layers(x, y, n):
    image = (x[:, None, :, None] * y[0].repeat(2)[:7] + x[0, :4, None, None]).sin()
    kernel = y[:3, :3].expand(4, 2, 3, 3) * y[0, :4, None, None, None]
    return [
        F.conv2d(image, kernel, y[1, :4], stride=2, padding=1, groups=2),
        F.conv_transpose2d(image, kernel, stride=2, padding=1, output_padding=1, groups=2),
        F.conv1d(image[..., 0], kernel[..., 0], dilation=2, groups=2),
        *(F.max_pool2d(image, 3, 2, 1, ceil_mode=ceil) for ceil in (False, True)),
        *(F.avg_pool2d(image, 3, 2, 1, ceil, counts) for ceil in (False, True) for counts in (False, True)),
        *(F.adaptive_avg_pool2d(image, size) for size in (1, (4, 3))),
        *(F.interpolate(image, scale_factor=2, mode=mode) for mode in ("nearest", "bilinear")),
        *(
            F.layer_norm(image, (6, 7)),
            F.group_norm(image, 2, y[0, :4]),
            F.batch_norm(image, y[0, :4], y[1, :4].abs()),
            F.rms_norm(x, (6,)),
        ),
        F.pad(image, (1, 2, 1, 0), "reflect"),
        F.scaled_dot_product_attention(image, image, image, is_causal=True),
    ]


@pytest.mark.parametrize("function", [elementwise, movement, indexing, reductions, layers])
def test_ops_with_a_dynamic_size(function, device):
    compiled = torch.compile(function, backend="ferrule", fullgraph=True)
    for rows in (8, 11):
        inputs = [each.to(device) for each in (torch.randn(rows, 6), torch.randn(rows, 6), torch.randint(5, (rows, 6)))]
        for each in inputs:
            torch._dynamo.maybe_mark_dynamic(each, 0)
        assert_close(compiled(*inputs), function(*inputs))


def test_edges_of_the_ops():
    def function(powers, special, n):
        pairs = special[:, None], special
        return [
            *(powers.log2().floor(), powers.log2().ceil(), (n / 2).erfc().log(), n**5),
            *(torch.atan2(*pairs), torch.div(*pairs, rounding_mode="floor")),
            *((n > 2).any(dim=()), torch.add(n > 2, n < 2, alpha=False)),
        ]

    inputs = 2.0 ** torch.arange(-30, 40), torch.tensor([torch.inf, -torch.inf, 1, -2.5, 0]), torch.arange(9)
    assert_close(torch.compile(function, backend="ferrule", fullgraph=True)(*inputs), function(*inputs))


def test_a_transposed_convolution_with_a_dynamic_kernel(device):
    def function(x, weights):
        return F.conv_transpose2d(x, weights, stride=(2, 3), padding=1, dilation=(1, 2))

    inputs = torch.randn(2, 3, 7, 9, device=device), torch.randn(3, 6, 4, 5, device=device)
    assert_close(torch.compile(function, backend="ferrule", dynamic=True)(*inputs), function(*inputs))


def transformer(name):
    transformers = pytest.importorskip("transformers")
    if name == "bert":
        sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
        return transformers.BertModel(transformers.BertConfig(vocab_size=50, **sizes)).eval()
    config = transformers.GPT2Config(vocab_size=50, n_embd=32, n_layer=1, n_head=2, use_cache=False)
    return transformers.GPT2LMHeadModel(config).eval()


def tokens(batch, length):
    return {
        "input_ids": torch.randint(50, (batch, length)),
        "attention_mask": (torch.arange(length) < torch.arange(batch)[:, None] + 4).long(),
    }


@pytest.mark.parametrize("name", ["bert", "gpt2"])
def test_transformers_compile_once_for_all_sizes(name):
    module = transformer(name)
    compiled = torch.compile(module, backend="ferrule", dynamic=True)
    sizes = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    exported = ferrule.compile(
        torch.export.export(module, (), tokens(3, 9), dynamic_shapes=dict.fromkeys(tokens(1, 1), sizes))
    )
    assert "attention" in [kernel.kind for kernel in exported.report.kernels]
    with torch.no_grad():
        compiled(**tokens(3, 9))
        before = kernels_asked_for()
        for feeds in (tokens(2, 17), tokens(5, 6)):
            expected = dict(module(**feeds))
            assert_close(dict(compiled(**feeds)), expected)
            assert_close({key: torch.from_numpy(array) for key, array in exported.run(feeds).items()}, expected)
        assert_close(torch.from_numpy(exported(**(one := tokens(1, 1)))[next(iter(expected))]), module(**one)[0])
    assert kernels_asked_for() == before


@pytest.mark.parametrize("norm_first", [False, True])
@torch.no_grad()
def test_the_fused_encoder_layer(norm_first):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, norm_first=norm_first).eval()
    x, padding = torch.randn(2, 5, 16), torch.arange(10).view(2, 5) > 7
    for masks in ({"src_key_padding_mask": padding}, {"src_mask": torch.ones(5, 5, dtype=torch.bool).triu(1)}):
        assert_close(torch.compile(layer, backend="ferrule")(x, **masks), layer(x, **masks))


def test_gradients_flow_through():
    module = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.LayerNorm(8), torch.nn.GELU(), torch.nn.Linear(8, 1))
    compiled, optimizer = torch.compile(module, backend="ferrule"), torch.optim.SGD(module.parameters(), 0.1)
    for _ in range(4):
        x = torch.randn(3, 4)
        expected = torch.autograd.grad(module(x).sum(), list(module.parameters()))
        optimizer.zero_grad()
        compiled(x).sum().backward()
        assert_close([each.grad for each in module.parameters()], list(expected))
        optimizer.step()


class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(2))

    def forward(self, x):
        self.total += x
        return self.total * 2, x + 1


def test_a_buffer_that_an_exported_program_changes_is_state():
    model = ferrule.compile(torch.export.export(Counting(), (torch.ones(2),)))
    assert [model(torch.ones(2))["output_0"].tolist() for _ in range(2)] == [[4, 4], [6, 6]]


class Choosing(torch.nn.Module):
    def __init__(self, holds):
        super().__init__()
        self.holds = holds

    def forward(self, x):
        return x + 1 if self.holds(x.shape[0]) else x - 1


@pytest.mark.parametrize(
    ("holds", "size", "other"),
    [
        (lambda n: n <= 10, torch.export.Dim("n", max=10), 11),
        (lambda n: n % 2 == 0, torch.export.Dim.AUTO, 11),
        (lambda n: n > 3, torch.export.Dim.AUTO, 1),
        (lambda n: n % 2 == 0, torch.export.Dim.AUTO, 1),
        (lambda n: n / 2 > 1.75, torch.export.Dim.AUTO, 3),
    ],
)
@pytest.mark.parametrize("is_saved", [False, True])
def test_an_exported_program_refuses_sizes_that_its_trace_does_not_hold_for(holds, size, other, is_saved, tmp_path):
    program = torch.export.export(Choosing(holds), (torch.zeros(4),), dynamic_shapes=[{0: size}])
    if is_saved:
        torch.export.save(program, tmp_path / "program.pt2")
        program = torch.export.load(tmp_path / "program.pt2")
    model = ferrule.compile(program)
    assert model(torch.zeros(6))["output"].tolist() == [1] * 6
    with pytest.raises(ferrule.InputError, match="exported for"):
        model(torch.zeros(other))


def test_an_assertion_on_values_fails_the_run():
    def checked(n):
        torch._assert_async((n < 3).all(), "too large")
        return n + 1

    with pytest.raises(ferrule.InputError, match="too large"):
        torch.compile(checked, backend="ferrule")(torch.tensor([1, 3]))


def test_bad_options_are_named():
    for options, message in [
        ({"freeze": "no"}, "True or False"),
        ({"precison": "f16"}, "Did you mean 'precision'"),
        ({"device": "cuda"}, "where the tensors are"),
    ]:
        with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=message):
            torch.compile(torch.sin, backend="ferrule", options=options)(torch.ones(2))
