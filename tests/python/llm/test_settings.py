"""A setting that changes results in transformers or llama.cpp is honoured or refused. The others are accepted."""

import json

import gguf
import numpy as np
import pytest

import ferrule
from checkpoints import logits_of, random_model, random_tokens, safetensors, save_folder, save_gguf, torch, transformers

PROMPT = random_tokens(24)
ABSENT = object()
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 500.0}
PLAIN = {"rope_parameters": {"rope_type": "default"}}


def edit(path, changes):
    settings = (json.loads(path.read_text()) if path.exists() else {}) | changes
    path.write_text(json.dumps({key: value for key, value in settings.items() if value is not ABSENT}))


def folder_with(path, variant, changes, **sizes):
    save_folder(random_model(variant, **sizes), path)
    edit(path / "config.json", changes)
    return path


def in_transformers(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def assert_as_transformers(folder):
    expected = logits_of(in_transformers(folder), PROMPT)
    np.testing.assert_allclose(ferrule.llm.load(folder).logits(PROMPT), expected, atol=1e-3, rtol=0)


SLIDING = {"use_sliding_window": True, "sliding_window": 4, "layer_types": ABSENT}
HONOURED = {
    "sliding from layer 28": ("qwen3", SLIDING | {"max_window_layers": ABSENT}),
    "sliding from layer 1": ("qwen3", SLIDING | {"max_window_layers": 1}),
    "yarn's context at the top": ("qwen3", {"rope_parameters": YARN, "original_max_position_embeddings": 20}),
    "llama3's context at the top": ("llama3", {"original_max_position_embeddings": 20}),
    "yarn's mscale": ("qwen3", {"rope_parameters": YARN | {"mscale": 2, "mscale_all_dim": 0.5, "beta_fast": None}}),
    "empty rope_scaling": ("llama2", {"rope_scaling": {}}),
    "null rotary factor": ("qwen3_5", PLAIN | {"partial_rotary_factor": None}),
    "notes of other tools": (
        "llama3",
        {"unsloth_version": "2025.1", "pretraining_tp": 2, "rope_interleaved": False, "_flash_attn_2_enabled": True}
        | {"attention_dropout": 0.1, "is_llama_config": True, "transformers.js_config": {"kv_cache_dtype": "float16"}},
    ),
}


@pytest.mark.parametrize("case", HONOURED)
def test_a_setting_is_honoured(case, tmp_path):
    assert_as_transformers(folder_with(tmp_path, *HONOURED[case]))


def test_mistral_slides_unless_its_window_is_null(tmp_path):
    sizes = {"num_hidden_layers": 1, "max_position_embeddings": 4200}
    folder = folder_with(tmp_path, "mistral", {"sliding_window": ABSENT}, **sizes)
    prompt = random_tokens(4200)
    expected = logits_of(in_transformers(folder), prompt)
    np.testing.assert_allclose(ferrule.llm.load(folder, context=4200).logits(prompt), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("variant", "changes", "named"),
    [
        ("qwen3", {"is_causal": False}, "is_causal"),
        ("llama2", PLAIN | {"partial_rotary_factor": 0.4}, "partial_rotary_factor"),
        ("qwen3", {"rms_norm_eps": None}, "'rms_norm_eps' is null"),
        ("qwen3", {"rope_parameters": {"rope_theta": None}}, "'rope_theta' is null"),
        ("qwen3", {"rope_parameters": YARN | {"truncate": None}}, "'truncate' is null"),
        ("qwen3", SLIDING | {"max_window_layers": None}, "'max_window_layers' is null"),
        ("qwen3", {"rope_parameters": {"full_attention": YARN}}, "full_attention"),
        ("qwen3", {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ("qwen3", {"layer_types": ["chunked_attention"] * 2}, "chunked_attention"),
        ("qwen3", {"per_layer_config": {"1": {"rms_norm_eps": 1}}}, "per_layer_config"),
        ("qwen3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("qwen3", {"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ("llama2", {"sliding_window": 4}, "sliding_window"),
        ("llama2", {"no_repeat_ngram_size": 2}, "no_repeat_ngram_size"),
        ("qwen2", {"model_type": "llama", "layer_types": ABSENT}, "has no bias"),
        ("qwen3", {"model_type": "llama"}, "attn_k_norm"),
        ("llama2", {"model_type": "qwen3"}, "attn_k_norm"),
    ],
)
def test_a_setting_is_refused_by_name(variant, changes, named, tmp_path):
    with pytest.raises(ferrule.ModelError, match=named):
        ferrule.llm.load(folder_with(tmp_path, variant, changes))


def test_an_adapter_is_refused(tmp_path):
    edit(folder_with(tmp_path, "qwen3", {}) / "adapter_config.json", {"peft_type": "LORA"})
    with pytest.raises(ferrule.ModelError, match="adapter"):
        ferrule.llm.load(tmp_path)


def test_a_single_file_wins_over_an_old_index(tmp_path):
    model = random_model("qwen3")
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    safetensors.save_file({name: -weight for name, weight in model.named_parameters()}, tmp_path / "model.safetensors")
    assert_as_transformers(tmp_path)


@pytest.mark.parametrize(
    "setting",
    [
        {"num_beams": 4},
        {"suppress_tokens": [3]},
        {"min_new_tokens": 5},
        {"forced_bos_token_id": 0},
        {"stop_strings": ["."]},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_another_way_of_decoding_is_refused(setting, tmp_path):
    edit(folder_with(tmp_path, "qwen3", {}) / "generation_config.json", setting)
    with pytest.raises(ferrule.ModelError, match=next(iter(setting))):
        ferrule.llm.load(tmp_path)


def test_the_generation_config_gives_the_penalty_and_the_stop_tokens(device, tmp_path):
    folder = folder_with(tmp_path, "qwen3", {"eos_token_id": 7})
    suggestions = {"do_sample": True, "temperature": 0.7, "top_k": 20, "min_length": 0, "num_beams": 1}
    edit(folder / "generation_config.json", suggestions | {"repetition_penalty": 1.5, "eos_token_id": [100]})
    model = in_transformers(folder)

    def continued(prompt, **settings):
        whole = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=30, **settings)[0].tolist()
        return [token for token in whole[len(prompt) :] if token != 100]

    llm = ferrule.llm.load(folder, device=device, precision="f32", sequences=2)
    assert llm.stop_tokens == (100,)
    prompts = [PROMPT, PROMPT[:5], [1]]
    expected = [continued(prompt) for prompt in prompts]
    assert llm.generate_batch(prompts, max_tokens=30) == expected
    assert list(llm.generate_tokens(PROMPT, max_tokens=30, temperature=1, top_k=1)) == expected[0]
    np.testing.assert_allclose(llm.logits(PROMPT), logits_of(model, PROMPT), atol=1e-3, rtol=0)

    llm.save(artifact := tmp_path / "model.so")
    assert list(ferrule.llm.load(artifact).generate_tokens(PROMPT, max_tokens=30)) == expected[0]
    plain = ferrule.llm.load(artifact, repetition_penalty=1)
    assert (
        list(plain.generate_tokens(PROMPT, max_tokens=30)) == continued(PROMPT, repetition_penalty=1.0) != expected[0]
    )


def with_keys(keys):
    def change(writer):
        for key, value in keys.items():
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    return change


def test_a_gguf_penalizes_its_latest_tokens(tmp_path):
    model = random_model("qwen3")
    keys = {"general.sampling.penalty_repeat": 3.0, "general.sampling.penalty_last_n": 6}
    tokens = list(PROMPT)
    for _ in range(30):
        logits = torch.from_numpy(logits_of(model, tokens)[-1:])
        tokens.append(
            int(transformers.RepetitionPenaltyLogitsProcessor(3.0)(torch.tensor([tokens[-6:]]), logits).argmax())
        )
    llm = ferrule.llm.load(save_gguf(model, tmp_path / "model.gguf", change=with_keys(keys)))
    assert PROMPT + list(llm.generate_tokens(PROMPT, max_tokens=30)) == tokens


@pytest.mark.parametrize(
    ("variant", "key", "value"),
    [
        ("qwen3", "prism.hadamard.version", 1),
        ("qwen3", "prism.hadamard.transform", "normalized-sylvester-walsh-hadamard"),
        ("qwen3", "qwen3.attention.causal", False),
        ("qwen3", "qwen3.final_logit_softcapping", 30.0),
        ("qwen2", "qwen2.rope.scaling.yarn_attn_factor", 2.0),
        ("qwen3", "tokenizer.ggml.suppress_tokens", [3]),
        ("qwen3_5", "qwen35.rope.dimension_sections", [1, 0, 0, 1]),
    ],
)
def test_a_key_of_a_gguf_is_refused_by_name(variant, key, value, tmp_path):
    with pytest.raises(ferrule.ModelError, match=key):
        ferrule.llm.load(save_gguf(random_model(variant), tmp_path / "model.gguf", change=with_keys({key: value})))


def test_a_tensor_outside_the_layers_is_not_ignored(tmp_path):
    def change(writer):
        writer.add_tensor("output.gain", np.float32([2]))

    with pytest.raises(ferrule.ModelError, match=r"output\.gain"):
        ferrule.llm.load(save_gguf(random_model("qwen3"), tmp_path / "model.gguf", change=change))


def test_the_keys_that_converters_write_are_accepted(tmp_path):
    keys = {
        "general.name": "Small", "general.tags": ["chat"], "general.sampling.temp": 0.7, "general.file_type": 1,
        "quantize.imatrix.entries_count": 5, "someone.quantized_at": "2025", "qwen35.feed_forward_length": 75,
        "qwen35.vocab_size": 101, "qwen35.attention.value_length": 16, "qwen35.attention.causal": True,
        "qwen35.expert_used_count": 0, "qwen35.rope.dimension_sections": [1, 1, 0, 0],
        "qwen35.attention.recurrent_layers": [1, 0],
    }  # fmt: skip
    model = random_model("qwen3_5")
    llm = ferrule.llm.load(save_gguf(model, tmp_path / "model.gguf", change=with_keys(keys)))
    np.testing.assert_allclose(llm.logits(PROMPT), logits_of(model, PROMPT), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("stopping", "others", "keys"),
    [
        (["<end_of_turn>", "<|end|>", "<|fim_pad|>", "<|file_sep|>", "<|repo_name|>", "<EOT>"], ["<|fim_prefix|>"], {}),
        (["<|return|>", "<|call|>"], ["<|end|>"], {}),
        (["<pad>"], ["<|fim_pad|>"], {"tokenizer.ggml.fim_pad_token_id": 3}),
    ],
    ids=["by spelling", "harmony", "by key"],
)
def test_a_gguf_stops_where_llama_cpp_does(stopping, others, keys, tmp_path):
    tokens = ["<unk>", "<s>", "the end", *stopping, *others]
    tokens += [f"t{i}" for i in range(101 - len(tokens))]
    keys = keys | {"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": tokens}
    llm = ferrule.llm.load(save_gguf(random_model("qwen3"), tmp_path / "model.gguf", change=with_keys(keys)))
    # With SentencePiece, token 2 ends the text unless the file names another.
    assert [tokens[token] for token in llm.stop_tokens] == ["the end", *stopping]
    if "<EOT>" in stopping:
        assert llm.encode("<EOT><|fim_prefix|>") == [1, tokens.index("<EOT>"), tokens.index("<|fim_prefix|>")]
