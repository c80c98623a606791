"""What a tensor's memory does not say, and where its layout shows: lazy bits, strides, offsets and aliases."""

import pytest

import ferrule
from support import difference
from torch_support import F, assert_as_eager, assert_close, compiled, exported, fresh_dynamo, torch  # noqa: F401


def channels_last(device):
    return torch.randn(2, 4, 3, 5, device=device).contiguous(memory_format=torch.channels_last)


def test_a_lazy_negation_counts(device):
    x = torch.tensor([[1 + 2j, 3 - 4j]], device=device).conj().imag
    zeros = torch._efficientzerotensor((1, 2), device=device)
    assert torch.from_dlpack(ferrule.compile(difference(), device=device)(x, zeros)["y"]).tolist() == [[-2, 4]]
    assert_close(exported(lambda x: x + 1, x.resolve_neg(), device=device)(x), x.cpu() + 1)
    assert_close(exported(lambda x: x + 1, x, device=device)(x), x.cpu() + 1)
    assert_as_eager(lambda x: [x + 1, x[0], x.clone()], x)


def test_a_lazily_negated_weight(device):
    module = torch.nn.Linear(2, 1, bias=False, device=device).requires_grad_(False)
    module.weight.data = torch.tensor([[1 + 2j, 3 - 4j]], device=device).conj().imag
    x = torch.ones(1, 2, device=device)
    assert_close([compiled(module, freeze=freezes)(x) for freezes in (False, True)], [module(x)] * 2)
    assert_close(exported(module, x, device=device)(x), module(x).cpu())


def test_misaligned_weights():
    module, x = torch.nn.Linear(40, 24).requires_grad_(False), torch.randn(3, 40)
    module.weight.data = torch.frombuffer(bytearray(1 + 4 * 24 * 40), dtype=torch.float32, offset=1).view(24, 40)
    module.weight.copy_(torch.randn(24, 40))
    assert_as_eager(module, x)


def test_a_tensor_without_dense_elements_is_refused():
    model, x = ferrule.compile(difference()), torch.ones(2, 2)
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(2, 2)
    for odd in (x.to_sparse(), x.to("meta"), x.to_mkldnn(), fake, torch.nested.nested_tensor([x], layout=torch.jagged)):
        with pytest.raises(ferrule.InputError, match="input 'a'"):
            model(odd, x)


def test_views_strides_and_writes_behave_as_in_eager_mode(device):
    def function(x, total):
        total += x.sum()
        y = x.t() * 2
        return x[1:], y, y[0]

    x, total = torch.randn(4, 5, device=device), torch.zeros((), device=device)
    view, y, row = compiled(function)(x, total)
    assert_close(total, x.sum())
    assert (view.data_ptr(), row.data_ptr(), y.stride()) == (x[1:].data_ptr(), y.data_ptr(), (1, 5))
    assert_close(y, x.t() * 2)


def test_results_have_the_strides_of_eager_mode(device):
    def function(x):
        results = [x.roll(1, 2), x.roll(1), x * 2, F.adaptive_avg_pool2d(x, 1) * 2, F.interpolate(x, scale_factor=2)]
        if x.is_cpu:
            results += [F.logsigmoid(x), F.channel_shuffle(x, 2), F.batch_norm(x.mT, x[0, :, 0, 0], x[0, :, 0, 0] ** 2)]
        return results

    x = channels_last(device)
    torch.testing.assert_close(compiled(function)(x), function(x), check_stride=True, atol=1e-4, rtol=1e-4)


def test_as_strided_where_the_layout_is_known(device):
    def function(x):
        sources = x, x * 2, (x * 2)[1], x.roll(1, 2).clone(memory_format=torch.contiguous_format)
        return [each.as_strided((3, 4), (5, 2)) + 1 for each in sources] + [(x * 2)[1].as_strided((3,), (2,), 1) + 1]

    assert_as_eager(function, channels_last(device))


@pytest.mark.parametrize("is_last", [False, True])
@pytest.mark.parametrize(
    "op",
    [lambda x: x.roll(1, 2), lambda x: F.scaled_dot_product_attention(*[x.contiguous()] * 3)],
    ids=["roll", "sdpa"],
)
def test_as_strided_after_a_decomposition_is_refused(op, is_last, device):
    def function(x):
        view = op(x).as_strided((3, 4), (5, 2))
        return view if is_last else view + 1

    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="layout is not known"):
        compiled(function)(channels_last(device))


def test_as_strided_of_an_exported_input_is_refused():
    with pytest.raises(ferrule.ModelError, match="layout is not known"):
        exported(lambda x: x.as_strided((2, 2), (1, 2)) + 1, torch.ones(3, 3))


def test_as_strided_notices_another_storage_offset(device):
    def function(x):
        return x.as_strided((2,), (1,), 2) + 1

    storage = torch.arange(8.0, device=device)
    assert_as_eager(function, storage[:4])
    with pytest.raises(ferrule.InputError, match="storage offset"):
        compiled(function)(storage[1:5])


def test_a_written_input_may_not_overlap_another(device):
    def function(a, b):
        a.add_(1)
        return b * 2

    storage = torch.zeros(8, device=device)
    compiled(function)(torch.zeros(4, device=device), torch.zeros(4, device=device))
    assert compiled(function)(storage[:4], storage[4:]).tolist() == [0] * 4
    with pytest.raises(ferrule.InputError, match="shares memory"):
        compiled(function)(storage[:4], storage[2:6])


def test_the_gradient_of_a_result_that_overlaps_itself(device):
    def function(x):
        return (x * 2).unfold(1, 2, 1)

    x, seed = torch.randn(2, 5, device=device, requires_grad=True), torch.randn(2, 4, 2, device=device)
    assert_close(*(torch.autograd.grad(each(x), x, seed) for each in (compiled(function), function)))
