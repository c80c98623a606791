"""For each family, the settings of a small model that differ from their defaults. `checkpoints.ODD` has its sizes."""

ABSENT = ...
OLD_CONTEXT = {"rope_theta": 500.0, "original_max_position_embeddings": 75}
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0} | OLD_CONTEXT
YARN = {"rope_type": "yarn", "factor": 4.0} | OLD_CONTEXT
LONGROPE = {
    "rope_type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 5.0, 9.0], "rope_theta": 500.0,
    "partial_rotary_factor": 0.75,
}  # fmt: skip
# For families whose heads divide their width.
WHOLE = {"hidden_size": 48, "head_dim": ABSENT}
ALTERNATING = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
FOUR = {"num_hidden_layers": 4}
BIASED = {"attention_bias": True}
GEMMA = {"query_pre_attn_scalar": 7, "sliding_window": 7, "final_logit_softcapping": 4.0}
GEMMA3_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    "full_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 700.0},
}
GEMMA4 = {"sliding_window": 7, "global_head_dim": 16, "vocab_size_per_layer_input": 101, "final_logit_softcapping": 4.0}
GRANITE = {"embedding_multiplier": 3.0, "logits_scaling": 2.0, "residual_multiplier": 0.7, "attention_multiplier": 0.2}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"], "head_dim": 16, "linear_num_key_heads": 2,
    "linear_num_value_heads": 4, "linear_key_head_dim": 6, "linear_value_head_dim": 10,
}  # fmt: skip
LOCAL_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 19}
SHARED = {"shared_expert_intermediate_size": 23}
ROUTED = {
    "n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 19, "n_shared_experts": 2, "n_group": 4,
    "topk_group": 2, "routed_scaling_factor": 1.5, "first_k_dense_replace": 1,
}  # fmt: skip
LATENT = {
    "num_key_value_heads": 6, "head_dim": ABSENT, "kv_lora_rank": 14, "q_lora_rank": 18, "qk_rope_head_dim": 6,
    "qk_nope_head_dim": 10, "v_head_dim": 12,
}  # fmt: skip
CONVOLVING = WHOLE | {"layer_types": ["conv", "full_attention"], "conv_L_cache": 4}

# Each has its model type and its settings.
VARIANTS = {
    "llama2": ("llama", {"num_key_value_heads": 6, "rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "llama3": ("llama", {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True}),
    "arcee": ("arcee", BIASED | {"mlp_bias": True}),
    "cwm": ("cwm", {"bos_token_id": 0, "eos_token_id": [100], "sliding_window": 7, "rope_parameters": LLAMA3_ROPE}),
    "deepseek_v2": (
        "deepseek_v2",
        WHOLE | ROUTED | LATENT | {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
    ),
    "deepseek_v3": (
        "deepseek_v3",
        ROUTED | LATENT | {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}},
    ),
    "dots1": ("dots1", ROUTED | {"sliding_window": 7, "max_window_layers": 1}),
    "ernie4_5": ("ernie4_5", {"use_bias": True}),
    "exaone4": ("exaone4", {"sliding_window": 7, "sliding_window_pattern": 2}),
    "flex_olmo": ("flex_olmo", WHOLE | EXPERTS | {"moe_intermediate_size": ABSENT}),
    "gemma": ("gemma", {}),
    "gemma2": ("gemma2", {"hidden_size": 48, "attn_logit_softcapping": 2.0} | GEMMA),
    "gemma3": ("gemma3_text", {"hidden_size": 48, "rope_parameters": GEMMA3_ROPE} | GEMMA | ALTERNATING),
    "gemma4": (
        "gemma4_text",
        GEMMA4
        | {"num_hidden_layers": 4, "layer_types": ALTERNATING["layer_types"] * 2, "hidden_size_per_layer_input": 6}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    ),
    "gemma4_moe": (
        "gemma4_text",
        GEMMA4
        | ALTERNATING
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 3}
        | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 19},
    ),
    "glm": ("glm", {"hidden_size": 72, "head_dim": 12}),
    "glm4": ("glm4", {"head_dim": 12}),
    "glm4_moe": ("glm4_moe", ROUTED | BIASED | {"head_dim": 12, "use_qk_norm": True}),
    "glm4_moe_lite": ("glm4_moe_lite", ROUTED | LATENT | {"first_k_dense_replace": ABSENT}),
    "gpt2": ("gpt2", {"head_dim": ABSENT, "num_key_value_heads": ABSENT, "intermediate_size": ABSENT, "n_inner": 75}),
    "gpt_oss": ("gpt_oss", LOCAL_EXPERTS | {"sliding_window": 7, "rope_parameters": YARN | {"truncate": False}}),
    "granite": ("granite", WHOLE | GRANITE | BIASED | {"mlp_bias": True}),
    "granitemoe": ("granitemoe", WHOLE | GRANITE | LOCAL_EXPERTS),
    "granitemoeshared": ("granitemoeshared", WHOLE | GRANITE | LOCAL_EXPERTS | {"shared_intermediate_size": 23}),
    "helium": ("helium", {"hidden_size": 60}),
    "lfm2": ("lfm2", CONVOLVING | {"block_multiple_of": 5}),
    "lfm2_moe": ("lfm2_moe", CONVOLVING | EXPERTS | {"num_dense_layers": 1}),
    "minimax_m2": ("minimax_m2", LOCAL_EXPERTS | {"rotary_dim": 4}),
    "ministral": ("ministral", ALTERNATING),
    "ministral3": (
        "ministral3",
        {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5}},
    ),
    "mistral": ("mistral", {"sliding_window": 7}),
    "mixtral": ("mixtral", LOCAL_EXPERTS),
    "olmo2": ("olmo2", WHOLE),
    "olmo3": (
        "olmo3",
        WHOLE
        | FOUR
        | {"sliding_window": 7}
        | {
            "rope_parameters": {
                "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
                "full_attention": YARN,
            }
        },
    ),
    "olmoe": ("olmoe", WHOLE | EXPERTS | {"moe_intermediate_size": ABSENT}),
    "phi3": ("phi3", WHOLE | {"rope_parameters": LONGROPE, "original_max_position_embeddings": 75}),
    "qwen2": ("qwen2", {"rope_parameters": YARN}),
    "qwen2_moe": ("qwen2_moe", EXPERTS | SHARED),
    "qwen3": ("qwen3", {}),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "qwen3_next": ("qwen3_next", DELTA_NET | EXPERTS | SHARED),
    "qwen3_5": ("qwen3_5_text", DELTA_NET),
    "qwen3_5_moe": ("qwen3_5_moe_text", DELTA_NET | EXPERTS | SHARED | {"intermediate_size": ABSENT}),
    "seed_oss": ("seed_oss", {}),
    "smollm3": ("smollm3", FOUR),
    "starcoder2": ("starcoder2", WHOLE),
    "vaultgemma": ("vaultgemma", {"hidden_size": 48, "attn_logit_softcapping": 2.0} | GEMMA),
}
