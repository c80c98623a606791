"""Logits and greedy tokens, against transformers."""

import gguf
import numpy as np
import pytest

import ferrule
from checkpoints import (
    EVEN,
    IN_GGUF,
    VARIANTS,
    assert_among_the_best,
    greedy,
    logits_of,
    random_model,
    random_tokens,
    save_folder,
    save_gguf,
    torch,
)

# More than one chunk.
PROMPT = random_tokens(140)


def cache_bytes(llm):
    return sum(np.prod(state.shape) * state.dtype.itemsize for state in llm._model.manifest.states)


@pytest.mark.parametrize(
    ("variant", "container"), [*((name, "folder") for name in VARIANTS), *((name, "gguf") for name in IN_GGUF)]
)
def test_logits_and_decoding_match_transformers(variant, container, device, tmp_path):
    model = random_model(variant)
    path = save_folder(model, tmp_path) if container == "folder" else save_gguf(model, tmp_path / "model.gguf")
    llm = ferrule.llm.load(path, device=device, precision="f32")
    np.testing.assert_allclose(llm.logits(PROMPT), logits_of(model, PROMPT), atol=1e-3, rtol=0)
    # The others pass the end of a page, and that of LongRoPE's short context.
    prompts = PROMPT[:13], PROMPT[:61], PROMPT[-73:]
    expected = [greedy(model, prompt, 6) for prompt in prompts]
    assert list(llm.generate_tokens(prompts[0], max_tokens=6, stop_tokens=())) == expected[0]
    assert llm.generate_batch(prompts, max_tokens=6, stop_tokens=()) == expected
    assert not llm.report.copied_states


@pytest.mark.parametrize("kind", ["F16", "BF16", "Q8_0", "Q4_1"])
def test_narrow_weights_stay_narrow(kind, device, tmp_path):
    model = random_model("llama3", **EVEN)
    stored = gguf.GGMLQuantizationType[kind]
    path = save_gguf(model, tmp_path / "model.gguf", kind)
    for weight in model.parameters():
        if weight.ndim == 2:
            weight.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), stored), stored)))
    expected = logits_of(model, PROMPT)
    exact = ferrule.llm.load(path, ferrule.CompileOptions(precision="f32"), device=device)
    np.testing.assert_allclose(exact.logits(PROMPT), expected, atol=1e-3, rtol=0)

    usual = ferrule.llm.load(path, device=device)
    assert usual.report.weight_bytes < 1.35 * path.stat().st_size
    assert np.linalg.norm(usual.logits(PROMPT) - expected) < 0.05 * np.linalg.norm(expected)
    assert_among_the_best(model, PROMPT, list(usual.generate_tokens(PROMPT, max_tokens=40)))


@pytest.mark.parametrize("variant", ["qwen3", "gemma3", "deepseek_v3"])
@pytest.mark.parametrize(("kind", "tolerance"), [("f16", 3e-3), ("q8_0", 3e-2)])
def test_a_narrow_cache(variant, kind, tolerance, device, tmp_path):
    model = random_model(variant, **{"head_dim": 64} if variant == "qwen3" else {"first_k_dense_replace": 2})
    path = save_folder(model, tmp_path)
    wide, llm = (ferrule.llm.load(path, device=device, precision="f32", kv_cache_type=name) for name in ("f32", kind))
    assert cache_bytes(llm) <= cache_bytes(wide) * (0.5 if kind == "f16" else 0.31)
    assert not llm.report.copied_states
    expected = logits_of(model, PROMPT)
    assert np.linalg.norm(llm.logits(PROMPT) - expected) < tolerance * np.linalg.norm(expected)
    assert_among_the_best(model, PROMPT, list(llm.generate_tokens(PROMPT, max_tokens=40)))


def test_a_layer_with_a_window_holds_only_that(tmp_path):
    model = random_model("gemma3", max_position_embeddings=10000)
    llm = ferrule.llm.load(save_folder(model, tmp_path), context=10000, sequences=1)
    rows = {state.name: state.shape[0] for state in llm._model.manifest.states}
    assert rows["blk.0.keys"] < rows["blk.1.keys"] / 20
    prompt = random_tokens(900)
    assert list(llm.generate_tokens(prompt, max_tokens=3)) == greedy(model, prompt, 3)


def test_split_files(tmp_path):
    model = random_model("qwen3")
    save_gguf(model, tmp_path / "model.gguf", split_max_tensors=10)
    first, second, third = sorted(tmp_path.glob("*.gguf"))
    np.testing.assert_allclose(ferrule.llm.load(second).logits([1, 2]), logits_of(model, [1, 2]), atol=1e-3)
    third.unlink()
    with pytest.raises(ferrule.ModelError, match=third.name):
        ferrule.llm.load(first)


def test_a_sharded_folder_in_half_precision(tmp_path):
    model = random_model("qwen2").bfloat16()
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    config = tmp_path / "config.json"
    config.write_bytes(b"\xef\xbb\xbf" + config.read_bytes().replace(b"\n", b"\r\n"))
    expected = logits_of(
        type(model).from_pretrained(tmp_path, config=model.config, dtype=torch.float32).requires_grad_(False), PROMPT
    )
    np.testing.assert_allclose(ferrule.llm.load(tmp_path).logits(PROMPT), expected, atol=1e-3)


@pytest.mark.parametrize(("variant", "kind"), [("qwen3_moe", "Q8_0"), ("qwen3_5", "BF16")])
def test_a_model_compiles_for_a_gpu_without_one(variant, kind, tmp_path):
    path = save_gguf(random_model(variant, **EVEN, moe_intermediate_size=32), tmp_path / "model.gguf", kind)
    report = ferrule.llm.load(
        path, device="cuda", target="sm_90", effort=0, kv_cache_type="q8_0" if kind == "Q8_0" else None
    ).report
    assert "attention" in {kernel.kind for kernel in report.kernels}
    assert not report.copied_states
