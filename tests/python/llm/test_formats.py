"""Quantized weights, against the `gguf` package."""

import gguf
import numpy as np
import pytest

import ferrule
from block_weights import SCALES, block_size, random_weights
from ferrule import ops
from support import TARGETS, node, normal, onnx_model, reference, tensor


def using_weights(name, blocks, shape, rows, rounds=False):
    graph = ferrule.Graph()
    weights = graph.weights(blocks, shape, name, rounds_activations=rounds)
    graph.output("rows", ops.gather(weights, graph.input("ids", ["count"], "i64")))
    for i, count in enumerate(rows):
        graph.output(f"y{i}", graph.input(f"x{i}", [count, shape[1]]) @ ops.transpose(weights, [1, 0]) + 1)
    return graph


def error_of(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("rounds", [False, True], ids=["exact", "rounded"])
@pytest.mark.parametrize("name", SCALES)
def test_weights_stay_packed_and_decode_as_gguf_does(name, rounds, device):
    shape = (77, 3 * block_size(name))
    blocks, weights = random_weights(name, *shape)
    model = ferrule.compile(using_weights(name, blocks, shape, ["n", 1, 3], rounds), device=device)
    # Kernels take no codes from a book, so those become the few bits that their values need.
    growth = 2.2 if name.startswith(("IQ1", "IQ2")) else 1.55 if name == "IQ3_XXS" else 1.35
    assert model.report.weight_bytes < growth * blocks.nbytes + 1024
    for count in (0, 1, 150):
        xs = {f"x{i}": normal(rows, shape[1], seed=i) for i, rows in enumerate((count, 1, 3))}
        outputs = model.run({"ids": np.arange(77)} | xs)
        np.testing.assert_allclose(outputs["rows"], weights, rtol=1e-6, atol=1e-7)
        for i, x in enumerate(xs.values()):
            assert outputs[f"y{i}"].shape == (len(x), 77)
            assert not len(x) or error_of(outputs[f"y{i}"], x @ weights.T + 1) < (1.5e-2 if rounds else 1e-5)


@pytest.mark.parametrize("name", [name for name, scales in SCALES.items() if scales])
def test_rounded_products_are_exact_for_rows_that_are_bytes(name, device):
    blocks, weights = random_weights(name, 20, 256)
    # The ends of the range, where sums in 16 bits would overflow first.
    blocks[:4] = np.where(
        np.isin(
            np.arange(blocks.shape[1]) % gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]][1],
            [at + i for at in SCALES[name] for i in (0, 1)],
        ),
        blocks[:4],
        [[255], [128], [127], [0]],
    )
    weights = gguf.dequantize(blocks, gguf.GGMLQuantizationType[name])
    x = np.stack([np.full(256, 127), np.full(256, -127), np.arange(256) % 32 * 8 - 127]).astype(np.float32)
    model = ferrule.compile(using_weights(name, blocks, (20, 256), [3], rounds=True), device=device)
    assert error_of(model(ids=np.arange(1), x0=x)["y0"], x @ weights.T + 1) < 1e-5


@pytest.mark.parametrize("target", ["x86-64-v3", "x86-64-v4", "znver4", "aarch64", "sm_80", "sm_90"])
@pytest.mark.parametrize("name", ["Q8_0", "Q3_K", "IQ4_NL", "IQ2_XS", "NVFP4"])
def test_kernels_compile_for_every_target(name, target):
    graph = using_weights(name, random_weights(name, 40, 256)[0], (40, 256), ["n", 1], rounds=True)
    options = TARGETS["cuda" if target.startswith("sm") else "cpu"] | {"target": target}
    assert ferrule._inspect(graph, "code", **options).count(": contract") >= 2


@pytest.mark.parametrize(("name", "size", "values"), [("q1_0", 128, [-1, 1]), ("q2_0", 64, [-1, 0, 1, 2])])
def test_formats_that_gguf_cannot_decode(name, size, values, device):
    codes = np.random.default_rng(0).integers(len(values), size=(20, 256 // size, size))
    scales = normal(20, 256 // size, 1).astype(np.float16)
    bits = np.unpackbits(codes.astype(np.uint8)[..., None], axis=-1, count=128 // size, bitorder="little")
    blocks = np.concatenate([scales.view(np.uint8), np.packbits(bits.reshape(20, -1, 128), -1, "little")], -1)
    weights = (np.take(values, codes) * scales).reshape(20, 256)
    model = ferrule.compile(using_weights(name, blocks, (20, 256), ["n", 1]), device=device)
    outputs = model(ids=np.arange(20), x0=normal(40, 256), x1=normal(1, 256))
    np.testing.assert_array_equal(outputs["rows"], weights)
    for name_of_output, rows in ("y0", 40), ("y1", 1):
        assert error_of(outputs[name_of_output], normal(rows, 256) @ weights.T + 1) < 1e-5


def test_any_other_use_decodes_the_weights():
    blocks, weights = random_weights("Q5_K", 3, 256)
    graph = ferrule.Graph()
    graph.output("y", graph.weights(blocks, (3, 256), "q5_k") * graph.input("x", [256]))
    x = normal(256)
    for outputs in ferrule.compile(graph)(x), ferrule._interpret(graph, {"x": x}):
        np.testing.assert_allclose(outputs["y"], weights * x, rtol=1e-5, atol=1e-7)


def test_the_text_of_a_packed_product_compiles_again():
    blocks, weights = random_weights("Q4_K", 9, 256)
    text = ferrule._inspect(using_weights("Q4_K", blocks, (9, 256), ["n"]), "mir")
    assert "linear" in text
    x = normal(2, 256)
    assert error_of(ferrule.compile(text.encode())(ids=np.arange(1), x0=x)["y0"], x @ weights.T + 1) < 1e-5


def test_blocks_must_fill_their_shape():
    with pytest.raises(ferrule.ModelError, match="35 bytes are not 1 rows of 32 weights in q8_0"):
        ferrule.Graph().weights(np.zeros(35, np.uint8), (1, 32), "q8_0")


@pytest.mark.parametrize(("bits", "size", "has_zeros"), [(4, 32, False), (4, 128, True), (8, 64, True)])
def test_matmul_nbits_stays_packed(bits, size, has_zeros, device):
    columns, depth, random = 62, 384, np.random.default_rng(0)
    stored = {"codes": random.integers(256, size=(columns, depth // size, size * bits // 8), dtype=np.uint8)}
    stored["scales"] = normal(columns, depth // size) / 50
    if has_zeros:
        stored["zeros"] = random.integers(256, size=(columns, (depth // size * bits + 7) // 8), dtype=np.uint8)
    attributes = {"K": depth, "N": columns, "bits": bits, "block_size": size, "domain": "com.microsoft"}
    nodes = [node("MatMulNBits", ["x", *stored], "y", **attributes)]
    model = onnx_model(nodes, [tensor("x", ["n", depth])], [tensor("y", ["n", columns])], stored)
    compiled, feeds = ferrule.compile(model, device=device), {"x": normal(5, depth)}
    assert compiled.report.weight_bytes < 1.5 * stored["codes"].nbytes
    assert error_of(compiled.run(feeds)["y"], reference(model, feeds)["y"]) < 1e-5
