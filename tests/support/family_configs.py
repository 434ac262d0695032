"""Tiny transformers configs of each family, over its options, with all dimensions different."""

SHARED = {
    "vocab_size": 67,
    "hidden_size": 48,
    "intermediate_size": 28,
    "num_hidden_layers": 4,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-2,
}
JAMBA = SHARED | {
    "model_type": "jamba",
    "num_experts": 5,
    "attn_layer_period": 3,
    "attn_layer_offset": 1,
    "mamba_d_state": 7,
    "mamba_d_conv": 3,
    "mamba_dt_rank": 9,
    "router_aux_loss_coef": 0.3,
}
LLAMA = SHARED | {"model_type": "llama"}
LLAMA3 = {"factor": 4.0, "low_freq_factor": 1.5, "high_freq_factor": 3.0, "original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
MISTRAL = SHARED | {"model_type": "mistral", "sliding_window": 5}
MIXTRAL = SHARED | {"model_type": "mixtral", "num_local_experts": 5, "router_aux_loss_coef": 0.3}
QWEN3 = SHARED | {"model_type": "qwen3", "head_dim": 10}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 20, "router_aux_loss_coef": 0.3}
QWEN3_MOE = SHARED | EXPERTS | {"model_type": "qwen3_moe"}
QWEN3_NEXT = SHARED | EXPERTS | {"model_type": "qwen3_next", "head_dim": 16, "shared_expert_intermediate_size": 19}
QWEN3_NEXT |= {"linear_num_key_heads": 3, "linear_num_value_heads": 12, "linear_conv_kernel_dim": 5}
QWEN3_NEXT |= {"linear_key_head_dim": 7, "linear_value_head_dim": 9}
GPT2 = {"model_type": "gpt2", "vocab_size": 67, "n_embd": 48, "n_layer": 3, "n_head": 6, "n_positions": 17}
GPT2 |= {"layer_norm_epsilon": 1e-2, "bos_token_id": 1, "eos_token_id": 2}
BACKBONE = {"vocab_size": 67, "hidden_size": 48, "layer_norm_epsilon": 1e-2, "conv_kernel": 5}
MAMBA = BACKBONE | {"model_type": "mamba", "num_hidden_layers": 2, "state_size": 7}
MAMBA2 = MAMBA | {"model_type": "mamba2", "num_heads": 8, "head_dim": 12, "n_groups": 4, "chunk_size": 4}
PLAIN_OPTIONS = {"use_bias": True, "use_conv_bias": False}
SSM = {"mamba_n_heads": 8, "mamba_d_state": 7, "mamba_d_conv": 3, "mamba_chunk_size": 4}
SSM_OPTIONS = {"mamba_expand": 3, "mamba_n_groups": 4, "mamba_conv_bias": False, "mamba_proj_bias": True}
SSM_OPTIONS |= {"time_step_limit": [0.4, 0.9], "hidden_act": "gelu", "attention_bias": True, "head_dim": 20}
BAMBA = SHARED | SSM | {"model_type": "bamba", "attn_layer_indices": [1, 2]}
GRANITE = SHARED | SSM | {"model_type": "granitemoehybrid", "layer_types": ["mamba", "attention", "attention", "mamba"]}
GRANITE |= {"num_local_experts": 5, "shared_intermediate_size": 19, "router_aux_loss_coef": 0.3}
GRANITE |= {"embedding_multiplier": 3, "attention_multiplier": 0.2, "residual_multiplier": 0.6, "logits_scaling": 7}
NEMOTRON = BACKBONE | {"model_type": "nemotron_h", "hybrid_override_pattern": "M-*EM", "intermediate_size": 28}
NEMOTRON |= {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 10, "chunk_size": 4, "n_groups": 3}
NEMOTRON |= {"mamba_num_heads": 9, "mamba_head_dim": 14, "ssm_state_size": 7, "n_routed_experts": 12}
NEMOTRON |= {"moe_intermediate_size": 20, "moe_shared_expert_intermediate_size": 19}
LFM2 = SHARED | {"model_type": "lfm2", "norm_eps": 1e-2, "full_attn_idxs": [1, 2], "block_multiple_of": 5}
LFM2_MOE = SHARED | {"model_type": "lfm2_moe", "norm_eps": 1e-2, "num_experts": 5, "moe_intermediate_size": 20}
LFM2_MOE |= {"layer_types": ["conv", "full_attention", "conv", "full_attention"]}
DELTA = {key: value for key, value in QWEN3_NEXT.items() if key.startswith("linear_")}
QWEN3_5 = SHARED | DELTA | {"model_type": "qwen3_5_text", "head_dim": 16}
QWEN3_5_MOE = QWEN3_5 | EXPERTS | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 19}
QWEN2 = SHARED | {"model_type": "qwen2"}
WINDOWS = {"sliding_window": 5, "layer_types": ["full_attention"] + ["sliding_attention"] * 3}
SMOLLM3 = SHARED | {"model_type": "smollm3", "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GEMMA3 = SHARED | {"model_type": "gemma3_text", "head_dim": 10, "sliding_window": 5, "sliding_window_pattern": 3}
GEMMA3 |= {"query_pre_attn_scalar": 7, "rope_theta": 500.0, "rope_local_base_freq": 20.0}
GPT_OSS = SHARED | {"model_type": "gpt_oss", "head_dim": 10, "sliding_window": 5, "num_local_experts": 5}
GPT_OSS |= {"num_experts_per_tok": 3, "swiglu_limit": 0.7, "router_aux_loss_coef": 0.3}
OLMO = SHARED | {"model_type": "olmo_hybrid", "pad_token_id": 0, "eos_token_id": 2}
FALCON = SHARED | SSM | {"model_type": "falcon_h1", "mamba_d_ssm": 72}
FALCON |= {"embedding_multiplier": 3.0, "lm_head_multiplier": 0.3, "key_multiplier": 0.6, "mlp_multipliers": [1.4, 0.7]}
FALCON |= {"attention_in_multiplier": 1.2, "attention_out_multiplier": 0.8, "ssm_in_multiplier": 1.3}
FALCON |= {"ssm_out_multiplier": 0.4, "ssm_multipliers": [0.5, 0.9, 1.5, 0.75, 1.1]}
LATENT = SHARED | {"num_key_value_heads": 6, "kv_lora_rank": 13, "qk_nope_head_dim": 7, "qk_rope_head_dim": 10}
LATENT |= {"v_head_dim": 9, "moe_intermediate_size": 20, "num_experts_per_tok": 3}
DEEPSEEK = LATENT | {"model_type": "deepseek_v3", "q_lora_rank": 17, "first_k_dense_replace": 1}
DEEPSEEK |= {"n_routed_experts": 12, "n_group": 4, "topk_group": 2}
KIMI = LATENT | {"model_type": "kimi_linear", "num_experts": 5, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
KDA = {"num_heads": 3, "head_dim": 14, "short_conv_kernel_size": 5, "full_attn_layers": [2, 4], "kda_layers": [1, 3]}
CONFIGS = {
    "jamba": JAMBA,
    "jamba-dense": JAMBA | {"num_experts": 1, "tie_word_embeddings": True, "mamba_dt_rank": "auto", "head_dim": 10},
    "jamba-options": JAMBA
    | {"hidden_act": "gelu", "mamba_conv_bias": False, "mamba_proj_bias": True, "mamba_expand": 3}
    | {"num_experts_per_tok": 3, "expert_layer_period": 3, "expert_layer_offset": 0},
    "llama": LLAMA,
    "llama-options": LLAMA
    | {"attention_bias": True, "mlp_bias": True, "head_dim": 10, "tie_word_embeddings": True, "hidden_act": "gelu_new"},
    "llama-linear": LLAMA | {"rope_theta": 50.0, "rope_scaling": {"type": "linear", "factor": 3.0}},
    "llama-llama3": LLAMA | {"rope_parameters": {"rope_type": "llama3", "rope_theta": 200.0, **LLAMA3}},
    "llama-yarn": LLAMA | {"rope_theta": 50.0, "rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}},
    "mistral": MISTRAL,
    "mistral-options": MISTRAL
    | {"head_dim": 10, "tie_word_embeddings": True, "hidden_act": "relu", "rope_theta": 50.0},
    "mixtral": MIXTRAL,
    "mixtral-options": MIXTRAL | {"sliding_window": 7, "num_experts_per_tok": 3, "head_dim": 10, "hidden_act": "gelu"},
    "qwen3": QWEN3 | {"sliding_window": 3, "max_window_layers": 1},
    "qwen3-options": QWEN3
    | {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1, "attention_bias": True}
    | {"rope_scaling": YARN | {"beta_fast": 8, "beta_slow": 2, "truncate": False, "attention_factor": 1.5}},
    "qwen3_moe": QWEN3_MOE,
    "qwen3_moe-options": QWEN3_MOE
    | {"norm_topk_prob": True, "decoder_sparse_step": 2, "mlp_only_layers": [3], "head_dim": 10, "attention_bias": True}
    | {"use_sliding_window": True, "sliding_window": 7, "rope_scaling": YARN, "hidden_act": "gelu"},
    "qwen3_next": QWEN3_NEXT,
    "qwen3_next-options": QWEN3_NEXT
    | {"full_attention_interval": 2, "mlp_only_layers": [1], "norm_topk_prob": False, "attention_bias": True}
    | {"partial_rotary_factor": 0.5, "rope_scaling": YARN, "hidden_act": "gelu", "tie_word_embeddings": True},
    "gpt2": GPT2,
    "gpt2-unscaled": GPT2 | {"scale_attn_weights": False, "n_inner": 28, "tie_word_embeddings": False},
    "gpt2-options": GPT2
    | {"scale_attn_by_inverse_layer_idx": True, "reorder_and_upcast_attn": True, "activation_function": "relu"},
    "mamba": MAMBA,
    "mamba-options": MAMBA
    | PLAIN_OPTIONS
    | {"expand": 3, "time_step_rank": 9, "tie_word_embeddings": False, "hidden_act": "gelu"},
    "mamba2": MAMBA2,
    "mamba2-options": MAMBA2
    | PLAIN_OPTIONS
    | {"expand": 3, "head_dim": 18, "n_groups": 1, "time_step_limit": [0.6, float("inf")], "hidden_act": "gelu"},
    "bamba": BAMBA,
    "bamba-options": BAMBA
    | SSM_OPTIONS
    | {"mlp_bias": True, "rope_parameters": {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 0.7}},
    "bamba-recurrent": BAMBA | {"attn_layer_indices": None},
    "granitemoehybrid": GRANITE,
    "granitemoehybrid-dense": GRANITE
    | SSM_OPTIONS
    | {
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "position_embedding_type": "rope",
        "tie_word_embeddings": True,
    },
    "granitemoehybrid-attention": GRANITE | {"layer_types": ["attention"] * 4, "num_experts_per_tok": 3},
    "nemotron_h": NEMOTRON,
    "nemotron_h-options": NEMOTRON
    | PLAIN_OPTIONS
    | {"n_group": 4, "topk_group": 2, "num_experts_per_tok": 5, "norm_topk_prob": False, "routed_scaling_factor": 2.5}
    | {"moe_latent_size": 32, "mlp_bias": True, "attention_bias": True, "time_step_limit": [0.4, 0.9]}
    | {"mlp_hidden_act": "silu", "mamba_hidden_act": "gelu"},
    "lfm2": LFM2 | {"block_ffn_dim_multiplier": 1.5},
    "lfm2-options": LFM2
    | {"conv_bias": True, "conv_L_cache": 5, "block_auto_adjust_ff_dim": False, "block_ff_dim": 19}
    | {"tie_embedding": False, "head_dim": 10, "rope_theta": 50.0},
    "lfm2_moe": LFM2_MOE,
    "lfm2_moe-options": LFM2_MOE
    | {"num_dense_layers": 1, "use_expert_bias": False, "norm_topk_prob": False, "routed_scaling_factor": 2.5}
    | {"conv_bias": True, "num_experts_per_tok": 2, "tie_embedding": False},
    "qwen3_5_text": QWEN3_5,
    "qwen3_5_text-options": QWEN3_5
    | {"full_attention_interval": 2, "attention_bias": True, "hidden_act": "gelu", "tie_word_embeddings": True}
    | {"rope_parameters": YARN | {"rope_theta": 50.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}},
    "qwen3_5_moe_text": QWEN3_5_MOE,
    "qwen2": QWEN2,
    "qwen2-options": QWEN2
    | {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 2, "rope_scaling": YARN, "head_dim": 10},
    "ministral": SHARED | WINDOWS | {"model_type": "ministral", "head_dim": 10},
    "smollm3": SMOLLM3,
    "smollm3-options": SMOLLM3
    | WINDOWS
    | {"use_sliding_window": True, "no_rope_layers": [0, 1, 0, 1], "attention_bias": True, "mlp_bias": True},
    "gemma3_text": GEMMA3 | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gemma3_text-options": GEMMA3
    | WINDOWS
    | {"final_logit_softcapping": 3.0, "attn_logit_softcapping": 0.5, "attention_bias": True}
    | {"tie_word_embeddings": False, "hidden_activation": "silu"},
    "gpt_oss": GPT_OSS,
    "gpt_oss-options": GPT_OSS | WINDOWS | {"attention_bias": False, "rope_scaling": {"rope_type": "default"}},
    "olmo_hybrid": OLMO | {"rope_parameters": {"rope_type": "default", "rope_theta": None}},
    "olmo_hybrid-options": OLMO
    | DELTA
    | {"layer_types": ["full_attention", "linear_attention"] * 2, "linear_allow_neg_eigval": False}
    | {"attention_bias": True, "rope_theta": 50.0, "head_dim": 10, "hidden_act": "gelu"},
    "falcon_h1": FALCON,
    "falcon_h1-norm": FALCON | {"mamba_rms_norm": True, "mamba_norm_before_gate": False, "mamba_n_groups": 2},
    "falcon_h1-options": FALCON
    | SSM_OPTIONS
    | {"mamba_rms_norm": True, "mamba_d_ssm": None, "projectors_bias": True, "mlp_bias": True},
    "deepseek_v3": DEEPSEEK | {"rope_scaling": YARN | {"mscale": 0.7, "mscale_all_dim": 1.5}},
    "deepseek_v3-options": DEEPSEEK
    | {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True, "n_shared_experts": 2}
    | {"norm_topk_prob": False, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0, "hidden_act": "gelu"},
    "kimi_linear": KIMI | {"linear_attn_config": KDA},
    "kimi_linear-options": KIMI
    | {"linear_num_heads": 4, "linear_head_dim": 11, "layer_types": ["full_attention"] + ["linear_attention"] * 3}
    | {"mlp_layer_types": ["sparse", "dense"] * 2, "q_lora_rank": 17, "n_shared_experts": 2, "norm_topk_prob": False},
}
