"""Damaged and unsupported files."""

import json

import gguf
import numpy as np
import pytest

import ferrule
from checkpoints import random_model, save_folder, save_gguf


def refused(path, message, **options):
    with pytest.raises(ferrule.ModelError, match=message):
        ferrule.llm.load(path, **options)


def setting(key, value):
    def change(writer):
        writer.kv_data[0][key].value = value

    return change


def adding(name, kind="F32"):
    stored = gguf.GGMLQuantizationType[kind]
    return lambda writer: writer.add_tensor(
        name, np.zeros((1, gguf.GGML_QUANT_SIZES[stored][1]), np.uint8), raw_dtype=stored
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (setting("general.architecture", "mamba"), "architecture 'mamba' is not supported"),
        (setting("qwen3.block_count", 3), "lacks the tensor .* 'blk.2.attn_norm.weight'"),
        (setting("qwen3.block_count", 1), "has the tensor 'blk.1"),
        (setting("qwen3.block_count", 2**31), "'qwen3.block_count' is 2147483648"),
        (setting("qwen3.embedding_length", 64), r"inconsistent: the tensor 'token_embd.weight' is \[101, 42\]"),
        (setting("qwen3.attention.head_count", 0), "head_count' is 0"),
        (lambda writer: writer.kv_data[0].pop("qwen3.context_length"), "lacks 'qwen3.context_length'"),
        (lambda writer: writer.add_expert_count(8), "lacks 'qwen3.expert_used_count'"),
        (adding("extra", "Q8_K"), "'extra' has the quantization type Q8_K"),
        (adding("blk.0.attn_sinks.weight"), "attn_sinks"),
    ],
)
def test_an_unsuitable_gguf(change, message, tmp_path):
    refused(save_gguf(random_model("qwen3"), tmp_path / "model.gguf", change=change), message)


@pytest.mark.parametrize("divisor", [0, -1, np.nan])
def test_a_rotary_frequency_cannot_be_divided_by(divisor, tmp_path):
    def change(writer):
        writer.tensors[0]["rope_freqs.weight"].tensor[1] = divisor

    refused(save_gguf(random_model("llama3"), tmp_path / "model.gguf", change=change), "'rope_freqs.weight' holds")


def test_a_damaged_gguf(tmp_path):
    path = save_gguf(random_model("qwen3"), tmp_path / "model.gguf")
    whole = path.read_bytes()
    for length in (5, 30, 500, 3000, len(whole) - 40):
        path.write_bytes(whole[:length])
        refused(path, "model.gguf: it is truncated")
    for start, message in (
        (b"", "not a GGUF"),
        (b"GGUF\x09\0\0\0", "version 9"),
        (b"GGUF\0\0\0\x03", "big-endian"),
        (b"version https://git-lfs", "LFS"),
    ):
        path.write_bytes(start + whole[8:])
        refused(path, message)
    refused(tmp_path / "absent.gguf", "cannot open")


def test_an_unsuitable_folder(tmp_path):
    folder = save_folder(random_model("qwen3"), tmp_path)
    for name, value in ("context", 301), ("sequences", 0):
        with pytest.raises(ferrule.OptionError, match=f"{name} is {value}"):
            ferrule.llm.load(folder, **{name: value})
    config = json.loads((folder / "config.json").read_text())
    for change, message in [
        ({"model_type": "mamba"}, "architecture 'mamba'"),
        ({"hidden_act": "mish"}, "hidden_act"),
        ({"hidden_size": "42"}, "hidden_size"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "long_factor"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quant_method"),
    ]:
        (folder / "config.json").write_text(json.dumps(config | change))
        refused(folder, message)
    (folder / "config.json").write_text("{")
    refused(folder, "config.json is not JSON")
    (folder / "config.json").write_text(json.dumps(config))
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1])
    refused(folder, "model.safetensors: it is truncated")
