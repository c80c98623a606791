"""What a program does beside calling ops: falling back, drawing numbers, branching, and sizes that depend on data."""

import warnings

import pytest

import ferrule
from torch_support import F, Function, assert_close, compiled, fresh_dynamo, torch  # noqa: F401


@torch.library.custom_op("tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(2 * x.detach().cpu().numpy()).to(x.device)


twice.register_fake(torch.empty_like)
twice.register_autograd(lambda _, gradient: 2 * gradient)


class Lacking(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.inner = torch.nn.Linear(4, 4), Function(twice)

    def forward(self, x):
        y = self.inner(self.first(x).sin())[1:]
        return self.inner(y.t() @ y).cos() + torch.linalg.eigvals(y.t().detach() @ y.detach()).abs().sum()


def test_pytorch_runs_what_is_lacking_with_one_warning(device):
    module = Lacking().to(device)
    with warnings.catch_warnings(record=True, action="always") as caught:
        function = torch.compile(module, backend="ferrule", dynamic=True)
        for rows in (3, 6):
            x = torch.randn(rows, 4, device=device, requires_grad=True)
            results = [(y := each(x), torch.autograd.grad(y.sum(), x)) for each in (function, module)]
            assert_close(*results, atol=1e-3)
    (warning,) = (str(each.message) for each in caught if "Ferrule" in str(each.message))
    assert "tests.twice" in warning
    assert "linalg_eig" in warning


def test_refusals_name_every_op_and_its_module():
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=r"(?s)inner/twice.*tests.twice.*linalg_eig"):
        compiled(Lacking())(torch.randn(3, 4))
    with pytest.raises(ferrule.ModelError, match=r"(?s)inner/twice.*tests.twice.*linalg_eig"):
        ferrule.compile(Lacking(), example_inputs=(torch.randn(3, 4),))


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_modes(mode):
    assert_close(torch.compile(torch.sin, backend="ferrule", mode=mode)(torch.ones(2)), torch.ones(2).sin())


def test_autocast(device):
    layers = torch.nn.Conv1d(3, 8, 3), torch.nn.BatchNorm1d(8), torch.nn.Linear(7, 4), torch.nn.LayerNorm(4)
    module, x = torch.nn.Sequential(*layers).to(device), torch.randn(4, 3, 9, device=device, requires_grad=True)
    with torch.autocast(device, torch.bfloat16):
        outputs = compiled(module)(x), module(x)
    assert_close(*outputs, atol=0.1)
    assert_close(*(torch.autograd.grad(y[..., 0].sum(), x) for y in outputs), atol=0.1)


def test_random_numbers_follow_the_seed_and_dropout_has_one_mask(device):
    function = compiled(lambda x: (F.dropout(x, 0.25), torch.randn_like(x), torch.randn_like(x), torch.rand_like(x)))
    x = torch.ones(20_000, device=device, requires_grad=True)
    torch.manual_seed(1)
    first, second = function(x), function(x)
    torch.manual_seed(1)
    assert_close(function(x), first, 0, 0)
    assert not any(map(torch.equal, first, second))
    dropped, normal, other, uniform = first
    assert_close(torch.autograd.grad(dropped.sum(), x)[0], dropped)
    moments = [
        (dropped == 0).float().mean(),
        dropped.mean(),
        normal.mean(),
        normal.var(),
        (normal * other).mean(),
        uniform.mean(),
    ]
    assert_close(torch.stack(moments).cpu(), torch.tensor([0.25, 1, 0, 1, 0, 0.5]), atol=0.04)


def branching(x):
    y = torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x @ x.t() @ x, (x,))
    start = torch.zeros([], dtype=torch.int64, device=x.device)
    return torch.while_loop(lambda _, y: y.abs().max() < 50, lambda n, y: (n + 1, 2 * y + n), (start, y))[1]


def selecting(x):
    kept = x[x > 0.3]
    return torch.cat(
        [kept.sort()[0], x.nonzero().sum(0), torch.unique(x.round()), kept.sum()[None] / x.shape[0] ** 0.5]
    )


def spectral(x):
    return torch.fft.irfft(torch.fft.rfft(x).conj() * (1 + 2j), 4)


def resizing(x):
    return F.interpolate(x[None, None], scale_factor=0.7, mode="bicubic", antialias=True)


@pytest.mark.parametrize("function", [branching, selecting, spectral, resizing])
@torch.no_grad()
def test_both_routes_with_dynamic_sizes(function, device):
    model = ferrule.compile(Function(function), example_inputs=(torch.randn(5, 4),), device=device)
    traced = torch.compile(function, backend="ferrule", fullgraph=True, dynamic=True, options={"fallback": False})
    for x in (torch.rand(6, 4), -torch.rand(9, 4), torch.randn(7, 4)):
        assert_close(torch.from_numpy(model(x)["output"]), function(x))
        assert_close(traced(x.to(device)).cpu(), function(x))


def test_a_module_and_a_saved_program_keep_the_users_names(tmp_path):
    module = torch.nn.Sequential()
    module.encoder = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU())
    program = torch.export.export(module, (torch.ones(2, 4),), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    torch.export.save(program, tmp_path / "model.pt2")
    x = torch.randn(5, 4)
    models = (
        ferrule.compile(program),
        ferrule.compile(tmp_path / "model.pt2"),
        ferrule.compile(module, example_inputs=x[:1]),
    )
    for model in models:
        assert_close(torch.from_numpy(model(x)["output"]), module(x))
        assert "encoder.0/linear" in model.report.kernels[0].nodes
    assert [model.manifest.inputs[0].shape for model in models[::2]] == [("batch", 4), ("input:0", 4)]
    (tmp_path / "bad.pt2").write_text("text")
    for source, settings, text in [
        (module, {}, "example_inputs"),
        (tmp_path / "bad.pt2", {}, "torch.export.save"),
        (program, {"example_inputs": x}, "own inputs"),
    ]:
        with pytest.raises(ferrule.Error, match=text):
            ferrule.compile(source, **settings)


def test_the_gradient_of_a_determinant_in_either_layout(device):
    for x in (a := torch.randn(2, 4, 4, device=device), a.mT.contiguous().mT):
        x.requires_grad_()
        assert_close(*(torch.autograd.grad(each(x).sum(), x) for each in (compiled(torch.det), torch.det)), atol=1e-4)


def test_a_complex_number_fills_an_axis_of_two(device):
    def function(x):
        return torch.full([2], 1 + 2j, device=x.device) * x

    assert_close(compiled(function)(x := torch.randn(2, device=device)), function(x))


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_cross_entropy_with_weights_and_ignored_targets(device, reduction):
    def loss(x, target):
        return torch.nn.functional.cross_entropy(x, target, weights, reduction=reduction)

    weights, target = torch.rand(7, device=device), torch.tensor([3, -100, 0, 6], device=device)
    x = torch.randn(4, 7, device=device)
    x[0, 1] = -torch.inf
    compiled = torch.compile(loss, backend="ferrule", options={"fallback": False})
    ours, theirs = (each(x.requires_grad_(), target) for each in (compiled, loss))
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in (ours, theirs)))
    with pytest.raises(ferrule.InputError, match="out of range"):
        compiled(x, torch.tensor([3, 7, 0, 6], device=device))


def test_the_result_of_attention_may_be_overwritten_in_training(device):
    def function(x):
        return torch.nn.functional.scaled_dot_product_attention(x, x, x[..., :4]).mul_(0.5)

    x = torch.randn(2, 5, 8, device=device, requires_grad=True)
    compiled = torch.compile(function, backend="ferrule", options={"fallback": False})
    torch.testing.assert_close(*(torch.autograd.grad(each(x).sum(), x) for each in (compiled, function)))


def test_exported_attention_keeps_a_width_that_is_dynamic():
    class Attend(torch.nn.Module):
        def forward(self, x):
            return torch.nn.functional.scaled_dot_product_attention(x, x, x)

    exported = torch.export.export(Attend(), (torch.randn(2, 5, 8),), dynamic_shapes=[{2: torch.export.Dim.AUTO}])
    x = torch.randn(2, 5, 12)
    [result] = ferrule.compile(exported)(x).values()
    torch.testing.assert_close(torch.as_tensor(result), Attend()(x))
