"""The layers and the labelled blocks, against references in PyTorch."""

import numpy as np
import pytest

import ferrule
from ferrule import nn
from support import CUDA, normal

torch = pytest.importorskip("torch")
functional = torch.nn.functional

WIDTH, HEADS, KV_HEADS, HEAD, HIDDEN, VOCABULARY = 48, 4, 2, 16, 80, 30
LLAMA = {
    "attention_norm": [WIDTH],
    "query": [WIDTH, HEADS * HEAD],
    "key": [WIDTH, KV_HEADS * HEAD],
    "value": [WIDTH, KV_HEADS * HEAD],
    "output": [HEADS * HEAD, WIDTH],
    "mlp_norm": [WIDTH],
    "gate": [WIDTH, HIDDEN],
    "up": [WIDTH, HIDDEN],
    "down": [HIDDEN, WIDTH],
}
MTP = LLAMA | {
    "query": [WIDTH, 2 * HEADS * HEAD],
    "embedding": [VOCABULARY, WIDTH],
    "embedding_norm": [WIDTH],
    "hidden_norm": [WIDTH],
    "projection": [2 * WIDTH, WIDTH],
    "query_norm": [HEAD],
    "key_norm": [HEAD],
    "final_norm": [WIDTH],
    "vocabulary": [WIDTH, VOCABULARY],
}


def weights_for(shapes):
    arrays = {name: normal(*shape, seed=seed) / shape[0] ** 0.5 for seed, (name, shape) in enumerate(shapes.items())}
    return {name: array + (array.ndim == 1) for name, array in arrays.items()}


def exact(array):
    return torch.from_numpy(array).double()


def check(actual, expected):
    np.testing.assert_allclose(actual, expected.numpy(), rtol=1e-4, atol=1e-4)


def rms(x, gain):
    return functional.rms_norm(x, gain.shape, gain, 1e-5)


def swiglu(x, w):
    return (functional.silu(x @ w["gate"]) * (x @ w["up"])) @ w["down"]


def rotate(x, rope):
    count = rope.rotated or x.shape[-1]
    angles = torch.arange(x.shape[-2])[:, None] * rope.base ** (-torch.arange(0, count, 2).double() / count)
    first, second = (
        (slice(0, count, 2), slice(1, count, 2)) if rope.interleaved else (slice(count // 2), slice(count // 2, count))
    )
    turned = torch.complex(x[..., first], x[..., second]) * torch.exp(1j * angles)
    result = x.clone()
    result[..., first], result[..., second] = turned.real, turned.imag
    return result


def heads(x, count):
    return x.unflatten(-1, (count, -1)).transpose(1, 2)


def causal(q, k, v, rope):
    return functional.scaled_dot_product_attention(rotate(q, rope), rotate(k, rope), v, is_causal=True, enable_gqa=True)


def llama(x, w, rope):
    n = rms(x, w["attention_norm"])
    mixed = causal(heads(n @ w["query"], HEADS), heads(n @ w["key"], KV_HEADS), heads(n @ w["value"], KV_HEADS), rope)
    h = x + mixed.transpose(1, 2).flatten(2) @ w["output"]
    return h + swiglu(rms(h, w["mlp_norm"]), w)


def llama_graph(options, batch="batch"):
    graph, arrays = ferrule.Graph(), weights_for(LLAMA)
    x = graph.input("x", [batch, "length", WIDTH])
    graph.output("y", nn.llama_block(x, {name: graph.constant(array) for name, array in arrays.items()}, options))
    return graph, {name: exact(array) for name, array in arrays.items()}


def test_swiglu(device):
    graph, arrays, x = ferrule.Graph(), weights_for(LLAMA), normal(7, WIDTH)
    weights = (graph.param(name, arrays[name]) for name in ("gate", "up", "down"))
    graph.output("y", nn.swiglu(graph.input("x", ["rows", WIDTH]), *weights))
    check(
        ferrule.compile(graph, device=device)(x)["y"],
        swiglu(exact(x), {name: exact(array) for name, array in arrays.items()}),
    )


@pytest.mark.parametrize("masks", ["", "causal", "window", "padding", "bias", "cap", "window padding bias cap"])
def test_attention(masks, device):
    arrays = {
        "q": normal(2, HEADS, 5, HEAD),
        "k": normal(2, KV_HEADS, 9, HEAD, seed=1),
        "v": normal(2, KV_HEADS, 9, HEAD, seed=2),
    }
    bias, keeps = normal(HEADS, 5, 9, seed=3), np.arange(9) != np.array([[3], [8]])
    graph = ferrule.Graph()
    result = nn.attention(
        *(
            graph.input(name, [2, array.shape[1], "queries" if name == "q" else "keys", HEAD])
            for name, array in arrays.items()
        ),
        scale=0.3,
        causal="causal" in masks,
        window=3 * ("window" in masks),
        soft_cap=2.0 * ("cap" in masks),
        mask=graph.constant(bias) if "bias" in masks else None,
        key_padding=graph.constant(keeps) if "padding" in masks else None,
    )
    graph.output("y", result)

    q, k, v = (exact(array).repeat_interleave(HEADS // array.shape[1], 1) for array in arrays.values())
    scores = 0.3 * q @ k.mT
    scores = (2 * torch.tanh(scores / 2) if "cap" in masks else scores) + exact(bias) * ("bias" in masks)
    age = torch.arange(4, 9)[:, None] - torch.arange(9)
    for name, kept in {
        "causal": age >= 0,
        "window": (age >= 0) & (age < 3),
        "padding": torch.from_numpy(keeps)[:, None, None],
    }.items():
        scores = scores.masked_fill(~kept, -torch.inf) if name in masks else scores
    check(ferrule.compile(graph, device=device).run(arrays)["y"], scores.softmax(-1) @ v)


@pytest.mark.parametrize(
    "rope", [nn.Rope(), nn.Rope(500.0, 8), nn.Rope(interleaved=True), nn.Rope(rotated=6, interleaved=True)]
)
def test_llama_block(rope, device):
    graph, weights = llama_graph(nn.Decoder(HEADS, KV_HEADS, rope=rope))
    model = ferrule.compile(graph, device=device)
    for x in (normal(2, 11, WIDTH), normal(1, 1, WIDTH)):
        check(model(x)["y"], llama(exact(x), weights, rope))


def test_llama_block_with_a_cache(device):
    graph, weights = llama_graph(nn.Decoder(HEADS, KV_HEADS, cache_capacity=16), batch=2)
    model, x = ferrule.compile(graph, device=device), normal(2, 12, WIDTH)
    assert model.report.copied_states == ()
    steps = [model(piece)["y"] for piece in np.split(x, [7, 8, 9], axis=1)]
    check(np.concatenate(steps, axis=1), llama(exact(x), weights, nn.Rope()))


@pytest.mark.parametrize("capacity", [0, 16])
def test_llama_fuses_cleanly(capacity):
    graph, _ = llama_graph(nn.Decoder(HEADS, KV_HEADS, cache_capacity=capacity), batch=1)
    assert len(ferrule.compile(graph, assert_fusion_clean=True).report.kernels) <= (16 if capacity else 12)
    assert ferrule.reflect(graph, "lir", **CUDA, precision="bf16").fusion.missed == ()


def test_mtp_head(device):
    graph, arrays, rope = ferrule.Graph(), weights_for(MTP), nn.Rope(rotated=4)
    inputs = graph.input("ids", ["batch", "length"], "i64"), graph.input("hidden", ["batch", "length", WIDTH])
    weights = {name: graph.constant(array) for name, array in arrays.items()}
    graph.output("logits", nn.mtp_head(*inputs, weights, nn.Decoder(HEADS, KV_HEADS, rope=rope)))

    ids, hidden, w = (
        np.arange(12).reshape(2, 6) * 2,
        normal(2, 6, WIDTH),
        {name: exact(array) for name, array in arrays.items()},
    )
    c = (
        torch.cat([rms(w["embedding"][ids], w["embedding_norm"]), rms(exact(hidden), w["hidden_norm"])], -1)
        @ w["projection"]
    )
    x = rms(c, w["attention_norm"])
    q, gate = heads(x @ w["query"], HEADS).chunk(2, -1)
    mixed = causal(
        rms(q, w["query_norm"]),
        rms(heads(x @ w["key"], KV_HEADS), w["key_norm"]),
        heads(x @ w["value"], KV_HEADS),
        rope,
    )
    h = c + (mixed * gate.sigmoid()).transpose(1, 2).flatten(2) @ w["output"]
    h = h + swiglu(rms(h, w["mlp_norm"]), w)
    check(
        ferrule.compile(graph, device=device)(ids, hidden)["logits"], rms(h[:, -1], w["final_norm"]) @ w["vocabulary"]
    )


def delta_net(q, k, v, decay, beta, state):
    outputs = []
    for t in range(q.shape[2]):
        state = state * decay[:, :, t].exp().reshape(*q.shape[:2], -1, 1)
        d = beta[:, :, t, None] * (v[:, :, t] - torch.einsum("bhkv,bhk->bhv", state, k[:, :, t]))
        state = state + k[:, :, t, :, None] * d[:, :, None]
        outputs.append(torch.einsum("bhkv,bhk->bhv", state, q[:, :, t]) / q.shape[-1] ** 0.5)
    return torch.stack(outputs, 2), state


@pytest.mark.parametrize("row_decay", [False, True])
@pytest.mark.parametrize(("length", "tried"), [(1, [1]), (40, [40]), ("length", [1, 32, 70])])
def test_gated_delta_net(length, tried, row_decay, device):
    def shapes(size):
        rows = [2, 3, size]
        return {
            "q": [*rows, 8],
            "k": [*rows, 8],
            "v": [*rows, 8],
            "decay": rows + [8] * row_decay,
            "beta": rows,
            "state": [2, 3, 8, 8],
        }

    graph = ferrule.Graph()
    results = nn.gated_delta_net(*(graph.input(name, shape) for name, shape in shapes(length).items()))
    graph.output("y", results[0])
    graph.output("last", results[1])
    model = ferrule.compile(graph, device=device)
    for size in tried:
        feeds = {name: normal(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes(size).items())}
        # Keys that are nearly equal make the solve hard, and one head forgets so fast that exp(-decay) overflows.
        feeds["k"] = (feeds["k"] + 3) / np.linalg.norm(feeds["k"] + 3, axis=-1, keepdims=True)
        feeds["decay"] = -np.abs(feeds["decay"]) / 20
        feeds["decay"][:, 0] *= 200
        feeds["beta"] = 1 / (1 + np.exp(-feeds["beta"] - 2))
        for actual, expected in zip(model.run(feeds).values(), delta_net(*map(exact, feeds.values())), strict=True):
            check(actual, expected)


def test_layers_take_the_weights_of_pytorch_modules(device):
    graph = ferrule.Graph()
    image = nn.conv(graph.input("image", ["batch", 4, 6, 6]), "conv", 6, [3, 3], padding=[1, 1], groups=2)
    tokens = nn.embedding(graph.input("ids", ["batch"], "i64"), "embedding", 9, 6)
    graph.output("y", nn.rms_norm(nn.linear(nn.layer_norm(image + tokens[:, None, None], "norm"), "linear", 5), "rms"))
    model = ferrule.compile(graph, device=device)
    image, ids = normal(2, 4, 6, 6), np.array([8, 1])
    assert model(image, ids)["y"].std() > 0.5

    modules = torch.nn.ModuleDict(
        {
            "conv": torch.nn.Conv2d(4, 6, 3, padding=1, groups=2),
            "embedding": torch.nn.Embedding(9, 6),
            "norm": torch.nn.LayerNorm(6),
            "linear": torch.nn.Linear(6, 5),
            "rms": torch.nn.RMSNorm(5, 1e-5),
        }
    )
    for seed, (name, weight) in enumerate(modules.state_dict().items()):
        weight.copy_(torch.from_numpy(normal(*weight.shape, seed=seed)))
        model.set_param(name, weight.T if name == "linear.weight" else weight)
    mixed = modules.conv(torch.from_numpy(image)) + modules.embedding(torch.from_numpy(ids))[:, None, None]
    check(model(image, ids)["y"], modules.rms(modules.linear(modules.norm(mixed))).detach())


def test_mistakes_name_the_block():
    graph = ferrule.Graph()
    x, matrix = graph.input("x", [2, 4]), graph.param("w", [5, 5])
    with pytest.raises(ferrule.ModelError, match=r"mlp/matmul: cannot multiply f32\[2, 4\]"):
        nn.swiglu(x, matrix, matrix, matrix, label="mlp")
    with pytest.raises(ferrule.ModelError, match="mine: a block must give one value"):
        graph.block("mine", "custom", lambda: 3)
    with pytest.raises(ferrule.ModelError, match=r"missing or unknown weights: attention_norm"):
        nn.llama_block(x, {}, nn.Decoder(2))
