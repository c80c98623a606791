"""Folders with quantized weights, quantizing on load, and models too large for the machine."""

import json

import gguf
import numpy as np
import pytest

import ferrule
from checkpoints import assert_among_the_best, logits_of, random_model, random_tokens, safetensors, save_folder, torch
from support import has_gpu

PROMPT = random_tokens(70)
SIZES = {
    "hidden_size": 256,
    "intermediate_size": 384,
    "moe_intermediate_size": 128,
    "head_dim": 32,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
}
GROUP = 64


def error_of(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def words(fields, bits):
    """Packs the last axis, from the lowest bits on."""
    stream = np.unpackbits(fields.numpy().astype(np.uint8)[..., None], axis=-1, count=bits, bitorder="little")
    return torch.from_numpy(np.packbits(stream.reshape(*fields.shape[:-1], -1), -1, "little").copy().view(np.int32))


def in_groups(weight, bits, groups):
    """Codes, scales, zero points, and the weights that they stand for."""
    shape = len(weight), weight.shape[1] // GROUP
    scales = (torch.rand(shape) * 0.1 + 0.3).half() / 2**bits
    zeros = torch.randint(-1, 2, shape) + 2 ** (bits - 1)
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2**bits - 1)
    return codes, scales, zeros, (codes - zeros[:, groups]) * scales[:, groups].float()


def awq(weight):
    codes, scales, zeros, exact = in_groups(weight, 4, torch.arange(weight.shape[1]) // GROUP)
    order = torch.arange(len(weight)).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].ravel()
    return {"qweight": words(codes.T[:, order], 4), "qzeros": words(zeros.T[:, order], 4), "scales": scales.T}, exact


def gptq(weight, bits=4, is_ordered=False):
    groups = (torch.randperm if is_ordered else torch.arange)(weight.shape[1]) // GROUP
    codes, scales, zeros, exact = in_groups(weight, bits, groups)
    return {
        "qweight": words(codes, bits).T,
        "qzeros": words(zeros.T - 1, bits),
        "scales": scales.T,
        "g_idx": groups.int(),
    }, exact


def packed_rows(weight):
    codes, scales, zeros, exact = in_groups(weight, 4, torch.arange(weight.shape[1]) // GROUP)
    tensors = {"weight_packed": words(codes, 4), "weight_scale": scales, "weight_zero_point": words(zeros.T, 4).T}
    return tensors | {"weight_shape": torch.tensor(weight.shape)}, exact


def float8(weight, sides, leaf):
    scales = torch.rand(-(-len(weight) // sides[0]), -(-weight.shape[1] // sides[1])) / 100 + 0.002
    spread = scales.repeat_interleave(sides[0], 0).repeat_interleave(sides[1], 1)[: len(weight), : weight.shape[1]]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return {"weight": codes, leaf: scales}, codes.float() * spread


METHODS = {
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm"}, awq),
    "gptq": ({"quant_method": "gptq", "bits": 4, "group_size": GROUP}, lambda weight: gptq(weight, 4, True)),
    "gptq3": ({"quant_method": "gptq", "bits": 3, "group_size": GROUP}, lambda weight: gptq(weight, 3)),
    "packed": ({"quant_method": "compressed-tensors", "format": "pack-quantized"}, packed_rows),
    "fp8_squares": (
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
        lambda weight: float8(weight, (128, 128), "weight_scale_inv"),
    ),
    "fp8_rows": (
        {"quant_method": "compressed-tensors", "format": "float-quantized"},
        lambda weight: float8(weight, (1, 1024), "weight_scale"),
    ),
}


def change_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def quantized_folder(variant, method, folder, **sizes):
    """Also gives transformers' model with the weights that the folder stands for."""
    model, (settings, quantize) = random_model(variant, **SIZES | sizes), METHODS[method]
    file, stored, plain = save_folder(model, folder) / "model.safetensors", {}, {}
    for name, weight in safetensors.load_file(file).items():
        tensors, plain[name] = (
            quantize(weight) if "_proj.weight" in name else ({"weight": weight.clone()}, weight.clone())
        )
        stored |= {name.replace("weight", leaf): each.contiguous() for leaf, each in tensors.items()}
    safetensors.save_file(plain, file)
    model = type(model).from_pretrained(folder, experts_implementation="eager").requires_grad_(False)
    file.unlink()
    safetensors.save_file(stored, file)
    change_config(folder, quantization_config=settings)
    return model


@pytest.mark.parametrize(
    ("variant", "method"), [*(("qwen3", name) for name in METHODS), ("qwen3_moe", "gptq"), ("qwen3_moe", "fp8_squares")]
)
def test_a_quantized_folder_stays_packed(variant, method, device, tmp_path):
    # Activations in FP8 flip a random router's close choices, which would swamp the error that is measured.
    is_sparse = "moe" in variant and "fp8" not in method
    every_expert = {"num_experts": 3, "num_experts_per_tok": 3} if "moe" in variant and not is_sparse else {}
    model = quantized_folder(variant, method, tmp_path, **every_expert)
    expected = logits_of(model, PROMPT)
    np.testing.assert_allclose(
        ferrule.llm.load(tmp_path, device=device, precision="f32").logits(PROMPT), expected, atol=1e-3
    )
    llm = ferrule.llm.load(tmp_path, device=device)
    assert llm.report.weight_bytes < 1.5 * (tmp_path / "model.safetensors").stat().st_size
    assert error_of(llm.logits(PROMPT), expected) < (0.15 if is_sparse else 0.1)
    assert_among_the_best(model, PROMPT, list(llm.generate_tokens(PROMPT, max_tokens=10)), 0.5)


def test_experts_in_mxfp4(device, tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model, packed = random_model("gpt_oss", hidden_size=64, intermediate_size=96), {}
    for name, weight in model.named_parameters():
        if name.endswith(("gate_up_proj", "down_proj")):
            shape = len(weight), weight.shape[2], weight.shape[1] // 32
            blocks, scales = (
                torch.randint(256, (*shape, 16), dtype=torch.uint8),
                torch.randint(121, 124, shape, dtype=torch.uint8),
            )
            weight.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
            packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    file = save_folder(model, tmp_path) / "model.safetensors"
    kept = {name: each.clone() for name, each in safetensors.load_file(file).items() if not name.endswith("_proj")}
    safetensors.save_file(kept | packed, file)
    change_config(tmp_path, quantization_config={"quant_method": "mxfp4"})
    llm = ferrule.llm.load(tmp_path, device=device, precision="f32")
    np.testing.assert_allclose(llm.logits(PROMPT), logits_of(model, PROMPT), atol=1e-3)


@pytest.mark.parametrize("source", ["fp8_squares", "fp8_rows", "floats"])
def test_fp8_weights_use_fp8_tensor_cores(source, tmp_path):
    is_plain = source == "floats"
    model = random_model("qwen3", **SIZES) if is_plain else quantized_folder("qwen3", source, tmp_path)
    path = save_folder(model, tmp_path) if is_plain else tmp_path
    options = {"device": "cuda", "quantize": "fp8" if is_plain else None} | (
        {} if has_gpu() else {"target": "sm_90", "effort": 0}
    )
    llm = ferrule.llm.load(path, **options)
    assert llm.report.weight_bytes < 1.2 * sum(weight.numel() for weight in model.parameters())
    if has_gpu():
        assert 0.02 < error_of(llm.logits(PROMPT), logits_of(model, PROMPT)) < 0.15
        assert_among_the_best(model, PROMPT, list(llm.generate_tokens(PROMPT, max_tokens=10)), 0.7)


@pytest.mark.parametrize(
    ("variant", "mix", "bits", "rival"),
    [
        ("llama3", "Q8_0", 9, "Q8_0"),
        ("gpt2", "q6_k", 9, "Q5_0"),
        ("llama3", "Q4_K_M", 6, "Q4_0"),
        ("mixtral", "IQ4_XS", 5.2, "Q4_0"),
    ],
)
def test_quantizing_on_load_is_as_good_as_gguf_rounding(variant, mix, bits, rival, device, tmp_path):
    model = random_model(
        variant, **{"hidden_size": 256, "num_attention_heads": 4, "n_inner": 512} if variant == "gpt2" else SIZES
    )
    llm = ferrule.llm.load(save_folder(model, tmp_path), device=device, quantize=mix, precision="f32")
    assert llm.report.weight_bytes * 8 < bits * sum(weight.numel() for weight in model.parameters())
    expected, kind = logits_of(model, PROMPT), gguf.GGMLQuantizationType[rival]
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and not name.endswith("gate.weight"):
            weight.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind)))
    assert error_of(llm.logits(PROMPT), expected) < 1.15 * error_of(logits_of(model, PROMPT), expected)


def test_mistakes_are_named(tmp_path):
    path = save_folder(random_model("qwen3", **SIZES), tmp_path)
    for options, message in (
        ({"quantize": "Q9"}, "must be one of FP8, Q8_0"),
        ({"quantize": "FP8"}, "needs a GPU"),
        ({"kv_cache_type": "q4_0"}, "kv_cache_type is 'q4_0'"),
        ({"cache_tokens": 10}, "at least the context"),
    ):
        with pytest.raises(ferrule.OptionError, match=message):
            ferrule.llm.load(path, **options)
    change_config(path, quantization_config={"quant_method": "bitsandbytes"})
    with pytest.raises(ferrule.ModelError, match="quant_method"):
        ferrule.llm.load(path)


def test_a_model_that_cannot_fit_is_refused_with_its_sizes(device, tmp_path):
    path = save_folder(
        random_model("qwen3", head_dim=4096, num_key_value_heads=6, max_position_embeddings=2**24), tmp_path
    )
    sizes = r"needs [\d.]+ MB for its weights, 6597\.\d GB for its cache .* free\. It would fit with context=\d+, or"
    with pytest.raises(ferrule.ModelError, match=sizes):
        ferrule.llm.load(path, device=device, precision="f32", context=2**24)
