"""The ops of the domain com.microsoft, against ONNX Runtime, which defines them."""

import numpy as np
import pytest

import ferrule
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


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((3,), ()),
        ((3,), (1,)),
        ((3,), (3,)),
        ((3, 1), (3,)),
        ((), (3, 1)),
        ((2, 3, 1), ()),
        ((), (1, 3)),
        ((1,), (2, 1, 3)),
    ],
)
def test_the_scales_of_an_integer_product_broadcast_against_its_result(check, left, right, has_bias):
    scales = [np.asarray(normal(*shape, seed=seed) / 100) for seed, shape in enumerate((left, right))]
    weights = codes(2, 4, 3, seed=1) if len(right) == 3 else codes(4, 3, seed=1)
    check("MatMulIntegerToFloat", codes(2, 3, 4), weights, *scales, codes(1), None, normal(3) if has_bias else None)


@pytest.mark.parametrize(
    ("queries", "keys", "past"), [(2, 4, 0), (3, 5, 0), (1, 4, 0), (4, 2, 0), (3, 5, 2), (3, 3, 2)]
)
@pytest.mark.parametrize("is_symbolic", [False, True])
def test_unidirectional_attention_over_any_number_of_keys(device, queries, keys, past, is_symbolic):
    operands = normal(2, queries, 8), normal(2, keys, 8, seed=1), normal(2, keys, 8, seed=2), None
    caches = [normal(2, 2, past, 4), normal(2, 2, past, 4, seed=1)] if past else []
    masks = keys_kept(past + keys, 2, keys=past + keys), normal(1, 2, queries, past + keys)
    model, feeds = single(
        "com.microsoft::MultiHeadAttention", *operands, *masks, *caches, num_heads=2, unidirectional=1, outputs=3
    )
    for info, name in zip(model.graph.input, ["queries", "keys", "keys"] * is_symbolic, strict=False):
        info.type.tensor_type.shape.dim[1].dim_param = name
    assert_matches_onnx_runtime(model, feeds, tolerance=5e-5, device=device)


@pytest.mark.parametrize(
    ("ids", "queries", "lengths", "attributes"),
    [
        ([[0, 1, 0, 1]], 4, [4], {}),
        ([[3, 1, 0, 1], [7, 7, 7, 7]], 4, [4, 4], {}),
        ([[3, 1, 0, 1, 9, 9]], 4, [6], {}),
        ([[5, 6], [7, 8]], 1, [3, 2], {}),
        (None, 4, [4, 2], {"local_window_size": 2}),
        (None, 4, [4], {"softcap": -1.0, "smooth_softmax": -1}),
    ],
    ids=["first prompt", "first prompts", "later prompt", "decoding", "padded window", "off"],
)
def test_the_positions_of_group_query_attention(device, ids, queries, lengths, attributes):
    batch, past = len(lengths), max(lengths) - queries
    fresh = normal(batch, queries, 32), normal(batch, queries, 16, seed=1), normal(batch, queries, 16, seed=2)
    caches = normal(batch, 1, past, 16), normal(batch, 1, past, 16, seed=1)
    operands = *fresh, *caches, integers(lengths) - 1, integers(max(lengths)), *rotations(8), ids
    model, feeds = single(
        "com.microsoft::GroupQueryAttention",
        *operands,
        num_heads=2,
        kv_num_heads=1,
        do_rotary=1,
        outputs=3,
        **attributes,
    )
    del model.graph.output[1:]
    assert_matches_onnx_runtime(model, feeds, tolerance=5e-5, device=device)


@pytest.mark.parametrize("flags", [{}, {"across_channels": 1}, {"normalize_variance": 0}])
def test_the_normalization_that_onnx_runtime_had_before_onnx(device, flags):
    assert_matches_onnx_runtime(
        *single("MeanVarianceNormalization", normal(2, 3, 4, 5), opset=8, **flags), device=device
    )


def test_a_quantized_gemm_without_a_zero_point_stays_real(check):
    operands = codes(2, 4), floats(0.1), codes(), codes(4, 3, seed=1), floats([0.1, 0.2, 0.3]), codes(3)
    check("QGemm", *operands, integers([1, 20, 300]), floats(3))


def test_forms_that_onnx_runtime_computes_against_its_schema_are_refused():
    settings = {"K": 8, "N": 8, "block_size": 16, "quant_type": 1, "transB": 0}
    with pytest.raises(ferrule.ModelError, match="transB"):
        ferrule.compile(single("com.microsoft::MatMulBnb4", normal(3, 8), codes(32), normal(4), **settings)[0])
    settings = {"num_heads": 2, "rotary_embedding_dim": 4}
    with pytest.raises(ferrule.ModelError, match="half as wide"):
        ferrule.compile(single("com.microsoft::RotaryEmbedding", normal(2, 3, 16), [4], *rotations(4), **settings)[0])
