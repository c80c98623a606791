"""Logits and greedy tokens, against transformers."""

import gguf
import numpy as np
import pytest

import ferrule
from checkpoints import VARIANTS, greedy, logits_of, random_model, random_tokens, save_folder, save_gguf, torch

# More than one chunk.
PROMPT = random_tokens(140)
EVEN = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "num_attention_heads": 4}


@pytest.mark.parametrize("container", ["folder", "gguf"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_and_decoding_match_transformers(variant, container, device, tmp_path):
    model = random_model(variant)
    path = save_folder(model, tmp_path) if container == "folder" else save_gguf(model, tmp_path / "model.gguf")
    llm = ferrule.llm.load(path, device=device, precision="f32")
    np.testing.assert_allclose(llm.logits(PROMPT), logits_of(model, PROMPT), atol=1e-3, rtol=0)
    assert list(llm.generate_tokens(PROMPT[:13], max_tokens=6)) == greedy(model, PROMPT[:13], 6)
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
    # Decoding has kernels of its own. Its choices must be among the best of the reference.
    tokens = list(usual.generate_tokens(PROMPT, max_tokens=40))
    following = logits_of(model, PROMPT + tokens)[len(PROMPT) - 1 : -1]
    assert (following.max(-1) - following[np.arange(40), tokens]).max() < 0.2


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


@pytest.mark.parametrize(("variant", "kind"), [("qwen3", "Q8_0"), ("qwen3_5", "BF16")])
def test_a_model_compiles_for_a_gpu_without_one(variant, kind, tmp_path):
    path = save_gguf(random_model(variant, **EVEN), tmp_path / "model.gguf", kind)
    report = ferrule.llm.load(path, device="cuda", target="sm_90", effort=0).report
    assert "attention" in {kernel.kind for kernel in report.kernels}
    assert not report.copied_states
