"""Products whose rows each choose a matrix, and ONNX Runtime's layers of experts."""

import numpy as np
import pytest

import ferrule
from block_weights import random_weights
from ferrule import ops
from support import TARGETS, assert_close, node, normal, onnx_model, reference, tensor

EXPERTS, OUTPUTS, DEPTH, CHOSEN = 7, 45, 512, 3


def choosing(stored, rounds=False):
    """With one token, and with any number."""
    graph = ferrule.Graph()
    if stored in ("f32", "f16"):
        weights = normal(EXPERTS, OUTPUTS, DEPTH).astype({"f32": np.float32, "f16": np.float16}[stored])
        value = ops.cast(graph.constant(weights), "f32")
    else:
        blocks, weights = random_weights(stored, EXPERTS * OUTPUTS, DEPTH)
        value = graph.weights(blocks, (EXPERTS, OUTPUTS, DEPTH), stored, rounds_activations=rounds)
    for name, rows in ("many", "n"), ("one", 1):
        x, choices = graph.input(f"{name}_x", [rows, 1, DEPTH]), graph.input(f"{name}_choices", [rows, CHOSEN], "i64")
        graph.output(name, ops.relu(ops.expert_matmul(x, ops.transpose(value, [0, 2, 1]), choices)))
    return graph, weights.reshape(EXPERTS, OUTPUTS, DEPTH).astype(np.float32)


def feeds_for(rows, experts=EXPERTS):
    choices = np.random.default_rng(rows).integers(experts, size=(rows + 1, CHOSEN))
    x = normal(rows + 1, 1, DEPTH)
    return {"many_x": x[1:], "many_choices": choices[1:], "one_x": x[:1], "one_choices": choices[:1]}


@pytest.mark.parametrize(
    ("stored", "rounds"),
    [("f32", False), ("f16", False), ("Q4_K", False), ("Q4_K", True), ("Q6_K", True), ("MXFP4", True)],
)
def test_each_row_meets_its_own_matrix(stored, rounds, device):
    graph, weights = choosing(stored, rounds)
    model = ferrule.compile(graph, device=device)
    assert model.report.weight_bytes < weights.nbytes * (1.5 if stored[0] == "f" else 0.35)
    # The last leaves most experts idle.
    for rows, experts in (0, EXPERTS), (1, EXPERTS), (9, EXPERTS), (300, EXPERTS), (200, 2):
        feeds = feeds_for(rows, experts)
        for name, actual in model.run(feeds).items():
            chosen = weights[feeds[f"{name}_choices"]]
            expected = np.maximum(chosen @ feeds[f"{name}_x"][..., None], 0)[..., 0]
            assert actual.shape == expected.shape
            assert np.linalg.norm(actual - expected) <= (1.5e-2 if rounds else 1e-5) * np.linalg.norm(expected)


@pytest.mark.parametrize("name", ["one_choices", "many_choices"])
def test_a_choice_out_of_range_fails_the_run(name, device):
    model, feeds = ferrule.compile(choosing("Q4_K")[0], device=device), feeds_for(20)
    feeds[name][0, 1] = EXPERTS
    with pytest.raises(ferrule.InputError, match="7"):
        model.run(feeds)


@pytest.mark.parametrize("target", ["x86-64-v3", "aarch64", "sm_80", "sm_90"])
@pytest.mark.parametrize("stored", ["f16", "Q4_K"])
def test_kernels_compile_for_every_target(stored, target):
    options = TARGETS["cuda" if target.startswith("sm") else "cpu"] | {"target": target}
    assert ferrule._inspect(choosing(stored, True)[0], "code", **options).count(": contract") >= 2


def check_layer(op, stored, device, tolerance=1e-4, **attributes):
    names = [name if weights is not None else "" for name, weights in stored.items()]
    layer = node(op, ["x", "logits", *names], "y", domain="com.microsoft", k=2, **attributes)
    inputs = [tensor("x", [2, "n", 64]), tensor("logits", ["rows", 5])]
    model = onnx_model([layer], inputs, [tensor("y", [2, "n", 64])], {name: stored[name] for name in names if name})
    feeds = {"x": normal(2, 13, 64), "logits": normal(26, 5, seed=1)}
    compiled = ferrule.compile(model, device=device)
    assert_close(compiled.run(feeds), reference(model, feeds), tolerance)
    return compiled


SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1, "activation_alpha": 1.7, "activation_beta": 1.0}


@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"activation_type": "gelu"},
        {"activation_type": "silu", "normalize_routing_weights": 1},
        SWIGLU | {"swiglu_limit": 1.0},
    ],
)
def test_moe_matches_onnx_runtime(attributes, device):
    rows = 64 if "swiglu_fusion" in attributes else 32
    stored = {"w1": normal(5, rows, 64) / 8, "b1": normal(5, rows), "w2": normal(5, 64, 32) / 6, "b2": normal(5, 64)}
    check_layer("MoE", stored, device, **attributes)


@pytest.mark.parametrize(
    ("bits", "block", "has_zeros"),
    [(4, 0, False), (8, 0, True), (4, 32, True), (4, 16, False), (4, 0, True), (2, 32, False)],
)
def test_qmoe_matches_onnx_runtime(bits, block, has_zeros, device):
    random, stored, zeros = np.random.default_rng(0), {}, {}
    for number, rows, depth in (1, 192, 64), (2, 64, 96):
        groups = (5, rows, depth // block) if block else (5, rows)
        stored[f"w{number}"] = random.integers(256, size=(5, rows, depth * bits // 8), dtype=np.uint8)
        stored[f"s{number}"] = random.uniform(0.1, 0.4, groups).astype(np.float32) / 2**bits
        stored[f"b{number}"] = normal(5, rows)
        packed = (*groups[:-1], (groups[-1] * bits + 7) // 8)
        zeros[f"z{number}"] = random.integers(256, size=packed, dtype=np.uint8) if has_zeros else None
    stored |= dict.fromkeys(("w3", "s3", "b3")) | zeros
    # Its CPU kernel normalizes whatever the attribute says.
    attributes = SWIGLU | {"expert_weight_bits": bits, "normalize_routing_weights": 1}
    compiled = check_layer("QMoE", stored, device, **attributes, **{"block_size": block} if block else {})
    assert block == 16 or compiled.report.weight_bytes < 0.5 * 4 * 5 * (192 * 64 + 64 * 96)
