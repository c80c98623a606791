"""The ops of the domain com.microsoft, against ONNX Runtime, which defines them."""

import numpy as np
import pytest

from small_models import Weight, assert_matches_onnx_runtime, floats, single
from support import normal


@pytest.fixture
def check(device):
    def compare(op, *operands, **settings):
        assert_matches_onnx_runtime(
            *single("com.microsoft::" + op, *operands, **settings), tolerance=5e-5, device=device
        )

    return compare


def integers(values):
    return np.array(values, np.int32)


def codes(*shape, dtype=np.uint8, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape).astype(dtype)


def keys_kept(*lengths, keys):
    return integers(np.arange(keys) < np.array(lengths)[:, None])


@pytest.mark.parametrize(
    ("op", "biases"), [("Gelu", 0), ("QuickGelu", 0), ("FastGelu", 0), ("FastGelu", 1), ("BiasGelu", 1)]
)
def test_gelu(check, op, biases):
    check(op, 3 * normal(2, 3, 9), *[normal(9)] * biases)


@pytest.mark.parametrize(
    ("left", "right", "flags"),
    [
        ((2, 3, 5), (2, 7, 5), {"transB": 1}),
        ((5, 3), (5, 7), {"transA": 1}),
        ((3, 2, 5), (2, 5, 7), {"transBatchA": 1}),
    ],
)
def test_fused_matmul(check, left, right, flags):
    check("FusedMatMul", normal(*left), normal(*right, seed=1), alpha=0.5, **flags)


@pytest.mark.parametrize(("op", "vectors"), [("SkipLayerNormalization", 3), ("SkipSimplifiedLayerNormalization", 2)])
def test_skip_normalization(device, op, vectors):
    parameters = [normal(9, seed=seed) for seed in range(vectors)]
    model, feeds = single("com.microsoft::" + op, normal(2, 3, 9), normal(2, 3, 9, seed=1), *parameters, outputs=4)
    model.graph.node[0].output[1:3] = ["", ""]
    del model.graph.output[1:3]
    assert_matches_onnx_runtime(model, feeds, device=device)


def test_embedding_normalization(check):
    ids = integers([[1, 4, 2], [0, 3, 3]])
    tables = normal(5, 8), normal(6, 8, seed=1), normal(2, 8, seed=2)
    check(
        "EmbedLayerNormalization",
        ids,
        ids % 2,
        *tables,
        normal(8),
        normal(8, seed=1),
        keys_kept(3, 1, keys=3),
        outputs=3,
    )


@pytest.mark.parametrize("mask", [None, integers([5, 2]), integers([5, 4, 1, 2]), keys_kept(5, 2, keys=5)])
def test_attention_with_padding(check, mask):
    check("Attention", normal(2, 5, 12), normal(12, 24) / 3, normal(24), mask, num_heads=2)


def test_attention_with_a_past(check):
    past = normal(2, 2, 2, 4, 4)
    check(
        "Attention",
        normal(2, 3, 12),
        normal(12, 24) / 3,
        normal(24),
        None,
        past,
        num_heads=2,
        unidirectional=1,
        outputs=2,
    )


def test_attention_with_wider_values_and_a_bias(check):
    operands = normal(2, 5, 12), normal(12, 28) / 3, normal(28), None, None, normal(2, 2, 5, 5)
    check("Attention", *operands, num_heads=2, qkv_hidden_sizes=[8, 8, 12], scale=0.3)


def test_multi_head_attention(check):
    q, k, v = normal(2, 3, 8), normal(2, 5, 8, seed=1), normal(2, 5, 8, seed=2)
    check("MultiHeadAttention", q, k, v, normal(24), keys_kept(5, 2, keys=5), normal(1, 2, 3, 5), num_heads=2)
    check("MultiHeadAttention", q, normal(2, 2, 5, 4), normal(2, 2, 5, 4, seed=1), num_heads=2)
    past = normal(2, 2, 4, 4), normal(2, 2, 4, 4, seed=1)
    check(
        "MultiHeadAttention", q, k[:, :3], v[:, :3], None, None, None, *past, num_heads=2, unidirectional=1, outputs=3
    )


def rotations(pairs):
    return np.cos(normal(16, pairs)), np.sin(normal(16, pairs))


@pytest.mark.parametrize(("queries", "past"), [(5, 0), (1, 6), (3, 4)])
@pytest.mark.parametrize(
    "attributes",
    [{}, {"do_rotary": 1}, {"do_rotary": 1, "rotary_interleaved": 1, "softcap": 2.0}, {"local_window_size": 2}],
)
def test_group_query_attention(check, queries, past, attributes):
    fresh = normal(1, queries, 64), normal(1, queries, 32, seed=1), normal(1, queries, 32, seed=2)
    caches = normal(1, 2, past, 16), normal(1, 2, past, 16, seed=1)
    lengths = integers([past + queries - 1]), integers(past + queries)
    tables = rotations(8) if "do_rotary" in attributes else ()
    check(
        "GroupQueryAttention", *fresh, *caches, *lengths, *tables, num_heads=4, kv_num_heads=2, outputs=3, **attributes
    )


def test_group_query_attention_with_packed_rows_of_different_lengths(device):
    caches = normal(2, 2, 6, 16), normal(2, 2, 6, 16, seed=1)
    operands = normal(2, 1, 128), None, None, *caches, integers([6, 2]), integers(7), *rotations(8)
    model, feeds = single(
        "com.microsoft::GroupQueryAttention", *operands, num_heads=4, kv_num_heads=2, do_rotary=1, outputs=3
    )
    del model.graph.output[1:]  # A cache's content past a row's length is unspecified.
    assert_matches_onnx_runtime(model, feeds, device=device)


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding(check, interleaved):
    check("RotaryEmbedding", normal(2, 3, 16), [4], *rotations(4), interleaved=interleaved)
    settings = {"interleaved": interleaved, "rotary_embedding_dim": 4, "num_heads": 2}
    check("RotaryEmbedding", normal(2, 2, 3, 8), [[0, 5, 2], [9, 9, 1]], *rotations(2), **settings)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("has_zero_points", [False, True])
def test_matmul_with_block_quantized_weights(check, bits, has_zero_points):
    weights = Weight(codes(5, 3, 2 * bits)), Weight(normal(5, 3) / 2**bits)
    zero_points = [Weight(codes(5, (3 * bits + 7) // 8, seed=1))] * has_zero_points
    check("MatMulNBits", normal(2, 3, 41), *weights, *zero_points, K=41, N=5, bits=bits, block_size=16)


@pytest.mark.parametrize("code_book", [0, 1])
def test_matmul_with_a_code_book(check, code_book):
    check(
        "MatMulBnb4",
        normal(3, 32),
        Weight(codes(80)),
        Weight(normal(10)),
        K=32,
        N=5,
        block_size=16,
        quant_type=code_book,
    )


def test_dynamically_quantized_products(check):
    weights, scales, zero_points = Weight(codes(19, 5)), Weight(np.abs(normal(5)) / 100), Weight(codes(5, seed=1))
    check("DynamicQuantizeMatMul", normal(2, 3, 19), weights, scales, zero_points, normal(5))
    check("MatMulIntegerToFloat", codes(3, 19), weights, floats([0.01]), scales, codes(1), zero_points, normal(5))


def test_quantize_and_dequantize(check):
    check("QuantizeLinear", 50 * normal(2, 3), floats([0.5, 1, 2]), codes(3), axis=1)
    check("DequantizeLinear", codes(2, 3), floats([0.5, 1, 2]), codes(3, seed=1), axis=1)
