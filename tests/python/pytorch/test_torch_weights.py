"""Weights under `torch.compile`: inputs by default, and compiled in with `freeze`."""

import copy
import gc

import pytest

from support import kernels_asked_for
from torch_support import F, assert_close, compiled, exported, fresh_dynamo, torch  # noqa: F401

nn = torch.nn
FREEZING = pytest.mark.parametrize("options", [{}, {"freeze": True}], ids=["default", "freeze"])


def mlp(device):
    return nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 8)).to(device)


def losses(module, forward, optimizer, x, target):
    """Each step's loss, and then the same without gradients, which is another graph."""
    seen = []
    for _ in range(4):
        module.zero_grad()
        loss = F.mse_loss(forward(x), target)
        loss.backward()
        optimizer.step()
        with torch.no_grad():
            seen += [loss.item(), F.mse_loss(forward(x), target).item()]
    return seen


@FREEZING
@pytest.mark.parametrize("kind", ["mlp", "embedding"])
def test_a_fused_optimizer_trains_as_in_eager_mode(kind, options, device):
    module = mlp(device) if kind == "mlp" else nn.Embedding(50, 8).to(device)
    x = torch.randn(6, 8, device=device) if kind == "mlp" else torch.arange(20, 26, device=device)
    twin, target = copy.deepcopy(module), torch.randn(6, 8, device=device)
    with torch.no_grad():
        compiled(module, **options)(x)

    def train(each, forward):
        return losses(each, forward, torch.optim.AdamW(each.parameters(), 0.03, weight_decay=0, fused=True), x, target)

    assert_close(train(module, compiled(module, **options)), train(twin, twin))


class Marking(nn.Module):
    def __init__(self, breaks_graph):
        super().__init__()
        self.register_buffer("marks", torch.zeros(16))
        self.breaks_graph = breaks_graph

    def forward(self, position):
        before = self.marks.sum()
        if self.breaks_graph:
            torch._dynamo.graph_break()
        self.marks.index_fill_(0, position, 1)
        return before + 1


@FREEZING
@pytest.mark.parametrize("breaks_graph", [False, True])
@torch.inference_mode()
def test_a_buffer_that_is_written_in_inference_mode(breaks_graph, options, device):
    module = torch.compile(Marking(breaks_graph).to(device), backend="ferrule", options=options or None)
    assert [module(torch.tensor([6 + step], device=device)).item() for step in range(4)] == [1, 2, 3, 4]


@FREEZING
@torch.inference_mode()
def test_a_llama_with_a_static_cache(options, device):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, initializer_range=0.3, **sizes)
    module = transformers.LlamaForCausalLM(config).eval().to(device)
    tokens = torch.randint(50, (1, 7), device=device)

    def decode(forward):
        cache = transformers.StaticCache(config=config, max_cache_len=16)
        module(tokens[:, :3], past_key_values=cache)
        return [forward(tokens[:, step : step + 1].clone(), past_key_values=cache).logits for step in range(3, 7)]

    assert_close(decode(compiled(module, **options)), decode(module))


def load_middle(module):
    state = copy.deepcopy(module.state_dict())
    state["0.weight"][16] += 1
    module.load_state_dict(state)


WRITES = {
    "data": lambda module: module[0].weight.data[16].add_(1),
    "numpy": lambda module: module[0].weight.detach().numpy()[16].fill(1),
    "load_state_dict": load_middle,
}


@pytest.mark.parametrize("write", WRITES)
@torch.inference_mode()
def test_a_write_to_the_middle_of_a_weight_is_seen(write, device):
    if write == "numpy" and device == "cuda":
        pytest.skip("NumPy cannot reach a GPU's memory")
    module, x = mlp(device), torch.rand(3, 8, device=device)
    before = compiled(module)(x)
    WRITES[write](module)
    assert not torch.allclose(module(x), before)
    assert_close(compiled(module)(x), module(x))


@torch.no_grad()
def test_frozen_weights_are_read_once_for_all_sizes_until_a_reset(device):
    module = mlp(device)
    original, frozen = copy.deepcopy(module), compiled(module, freeze=True)
    small, large = torch.randn(3, 8, device=device), torch.randn(5, 8, device=device)
    frozen(small)
    for _ in range(2):
        for weight in module.parameters():
            weight.add_(1)
        assert_close([frozen(small), frozen(large)], [original(small), original(large)])
        torch.compiler.reset()
        assert_close(frozen(small), module(small))
        original = copy.deepcopy(module)


@torch.no_grad()
def test_modules_of_one_class_share_no_frozen_weights(device):
    x, kept = torch.randn(3, 8, device=device), mlp(device)
    for _ in range(4):  # Each may get the addresses of the one before.
        module = mlp(device)
        for each in (module, kept):
            assert_close(compiled(each, freeze=True)(x), each(x))
        del module
        gc.collect()
    kept[0].weight.data = kept[0].weight + 1
    assert_close(compiled(kept, freeze=True)(x), kept(x))


class Accumulating(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))
        self.scratch = torch.zeros(3)

    def forward(self, x):
        self.total = self.total + x + self.scratch
        return self.total * 2


@torch.no_grad()
def test_a_plain_attribute_and_a_reassigned_buffer_are_not_frozen():
    module, x = Accumulating(), torch.ones(3)
    frozen, seen = compiled(module, freeze=True), []
    for step in range(5):
        module.scratch.fill_(step)
        seen.append(frozen(x)[0].item())
        if step == 2:
            before = kernels_asked_for()
    assert seen == [2, 6, 12, 20, 30]
    assert kernels_asked_for() == before


@torch.no_grad()
def test_an_exported_model_keeps_all_its_weights(device):
    module, x = mlp(device), torch.randn(3, 8, device=device)
    model, expected = exported(module, x, device=device), module(x).cpu()
    for weight in module.parameters():
        weight.add_(1)
    assert_close(model(x), expected)


class Stepping(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4), requires_grad=False)

    def forward(self, x):
        self.weight.add_(x)
        return self.weight[:2] * 2


def test_a_parameter_that_an_exported_program_changes_is_state():
    module, x = Stepping(), torch.ones(4)
    model = exported(copy.deepcopy(module), x)
    assert_close([model(x), model(x)], [module(x), module(x)])
