"""Small random language models from transformers, saved as folders or converted to GGUF."""

import copy

import gguf
import numpy as np
import pytest

from variants import ABSENT, OLD_CONTEXT, VARIANTS

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

ODD = {
    "vocab_size": 101, "hidden_size": 42, "intermediate_size": 75, "num_hidden_layers": 2, "num_attention_heads": 6,
    "num_key_value_heads": 2, "head_dim": 10, "max_position_embeddings": 300, "eos_token_id": None,
    "bos_token_id": None, "pad_token_id": None,
}  # fmt: skip
EVEN = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "num_attention_heads": 4}
# Those that `save_gguf` can convert. `test_converted.py` checks the others with llama.cpp's own converter.
IN_GGUF = ["llama2", "llama3", "mistral", "mixtral", "olmo2", "qwen2", "qwen3", "qwen3_5", "qwen3_moe"]
ARCHITECTURES = {"mistral": "llama", "mixtral": "llama", "qwen3_5_text": "qwen35", "qwen3_moe": "qwen3moe"}


def random_model(variant, **sizes):
    model_type, settings = VARIANTS[variant]
    merged = copy.deepcopy(ODD | settings | sizes)
    config = transformers.CONFIG_MAPPING[model_type](
        **{key: value for key, value in merged.items() if value is not ABSENT}
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    randomize(model.eval().requires_grad_(False))
    return model


def randomize(module):
    """The usual initial weights are so small, and gains so even, that mistakes would hide."""
    for weight in {weight.data_ptr(): weight for weight in module.state_dict().values()}.values():
        weight.copy_(
            torch.randn_like(weight) / weight.shape[-1] ** 0.5
            if weight.ndim > 1
            else weight + 0.3 * torch.randn_like(weight)
        )


def logits_of(model, tokens):
    return model(torch.tensor([list(tokens)])).logits[0].numpy()


def greedy(model, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(logits_of(model, tokens)[-1].argmax()))
    return tokens[len(prompt) :]


def assert_among_the_best(model, prompt, tokens, margin=0.2):
    """Decoding has kernels of its own. With rounding, its choices must still be near the reference's."""
    following = logits_of(model, prompt + tokens)[len(prompt) - 1 : -1]
    assert (following.max(-1) - following[np.arange(len(tokens)), tokens]).max() < margin


def random_tokens(count, vocabulary=101, seed=0):
    return np.random.default_rng(seed).integers(vocabulary, size=count).tolist()


def save_folder(model, folder, extra=None):
    model.save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    if extra:
        tensors = {name: each.clone() for name, each in safetensors.load_file(folder / "model.safetensors").items()}
        safetensors.save_file(tensors | extra, folder / "model.safetensors")
    return folder


def tiled(array, axis, start, config):
    """GGUF orders value heads by their place in a group first, and by their key head second."""
    before, heads = np.split(np.moveaxis(array, axis, 0), [start])
    groups = config.linear_num_key_heads, config.linear_num_value_heads // config.linear_num_key_heads
    heads = heads.reshape(*groups, -1, *heads.shape[1:]).swapaxes(0, 1).reshape(heads.shape)
    return np.moveaxis(np.concatenate([before, heads]), 0, axis)


def converted(name, array, config, architecture):
    if architecture == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
        return array.reshape(-1, 2, config.head_dim // 2, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
    if architecture != "qwen35" or name.endswith("linear_attn.norm.weight"):
        return array
    if "linear_attn" not in name:
        return array + name.endswith("norm.weight")
    keys = 2 * config.linear_num_key_heads * config.linear_key_head_dim
    array = tiled(array, int("out_proj" in name), keys * ("qkv" in name or "conv1d" in name), config)
    return -np.exp(array) if name.endswith("A_log") else array.squeeze()


def with_experts_apart(parameters):
    for name, weight in parameters:
        if name.endswith("experts.gate_up_proj"):
            for part, half in zip(("gate", "up"), weight.chunk(2, 1), strict=True):
                yield name.replace("gate_up_proj", f"{part}_proj.weight"), half
        else:
            yield name + ".weight" * name.endswith("experts.down_proj"), weight


def save_gguf(model, path, kind="F32", change=None, **splitting):
    """`change` may alter the writer before anything is written."""
    config, rope = model.config, model.config.rope_parameters
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    writer = gguf.GGUFWriter(path, architecture, **splitting)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(getattr(config, "head_dim", config.hidden_size // config.num_attention_heads))
    if hasattr(config, "num_experts_per_tok"):
        writer.add_expert_count(config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(rope["rope_theta"])
    if config.model_type == "mistral":
        writer.add_sliding_window(config.sliding_window)
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
        writer.add_tensor("rope_freqs.weight", (plain / model.model.rotary_emb.inv_freq.numpy()).astype(np.float32))
    elif rope["rope_type"] != "default":
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
        writer.add_rope_scaling_orig_ctx_len(OLD_CONTEXT["original_max_position_embeddings"])
    if architecture == "qwen35":
        writer.add_rope_dimension_count(config.head_dim // 4)
        writer.add_full_attention_interval(2)
        writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
        writer.add_ssm_state_size(config.linear_key_head_dim)
        writer.add_ssm_group_count(config.linear_num_key_heads)
        writer.add_ssm_time_step_rank(config.linear_num_value_heads)
        writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers)
    for name, weight in with_experts_apart(model.named_parameters()):
        array = np.ascontiguousarray(converted(name, weight.numpy(), config, architecture), np.float32)
        stored = gguf.GGMLQuantizationType[
            kind if array.ndim > 1 and not name.endswith(("conv1d.weight", "gate.weight")) else "F32"
        ]
        new_name = names.get_name(name.replace("dt_bias", "dt_proj.bias"), try_suffixes=(".weight", ".bias"))
        writer.add_tensor(new_name, gguf.quantize(array, stored), raw_dtype=stored)
    if change:
        change(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
