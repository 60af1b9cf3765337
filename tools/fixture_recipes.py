"""The recipes of the checkpoints in tests/fixtures.

To add a fixture, add a row to FIXTURES and take its seed from `make_fixtures.py --find-seed NAME`.
"""

from random_checkpoints import (
    Config,
    Recipe,
    deepseek_v2_layout,
    granite_moe_layout,
    olmoe_layout,
    qwen3_5_layout,
    qwen3_5_text_layout,
    qwen3_layout,
)

TOKENIZER_SIZE = 300
# More rows than tokens, as in published models, and odd, so that no tile size divides it.
VOCAB_SIZE = 323
END_OF_TEXT_ID, END_OF_TURN_ID = TOKENIZER_SIZE - 2, TOKENIZER_SIZE - 1

COMMON_CONFIG: Config = {
    "attention_bias": False,
    "attention_dropout": 0.0,
    "bos_token_id": END_OF_TEXT_ID,
    # tokenizer_config.json names the other end token, so a loader has to read both files.
    "eos_token_id": END_OF_TEXT_ID,
    "hidden_act": "silu",
    "hidden_size": 64,
    "initializer_range": 0.02,
    "max_position_embeddings": 4096,
    "num_hidden_layers": 2,
    # Far above the usual 1e-6, which is too small to show in the logits.
    "rms_norm_eps": 0.001,
    "rope_scaling": None,
    "use_cache": True,
    "vocab_size": VOCAB_SIZE,
}
QWEN3_CONFIG: Config = COMMON_CONFIG | {"max_window_layers": 2, "sliding_window": None, "use_sliding_window": False}
QWEN3_5_CONFIG: Config = {
    key: value for key, value in COMMON_CONFIG.items() if key not in ("bos_token_id", "rope_scaling")
} | {
    "attn_output_gate": True,
    "dtype": "bfloat16",
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_value_head_dim": 16,
    "mamba_ssm_dtype": "float32",
    "mlp_only_layers": [],
}
QWEN3_5_ROPE: Config = {
    "mrope_interleaved": True,
    "mrope_section": [3, 3, 2],
    "rope_theta": 10000000,
    "rope_type": "default",
}
DEEPSEEK_V2_YARN: Config = {
    "beta_fast": 32,
    "beta_slow": 1,
    "factor": 40,
    "mscale": 0.707,
    "mscale_all_dim": 0.707,
    "original_max_position_embeddings": 4096,
    "type": "yarn",
}
DEEPSEEK_V2_LITE_CONFIG: Config = COMMON_CONFIG | {
    "architectures": ["DeepseekV2ForCausalLM"],
    "model_type": "deepseek_v2",
    "aux_loss_alpha": 0.001,
    "first_k_dense_replace": 1,
    "intermediate_size": 96,
    "kv_lora_rank": 64,
    "max_position_embeddings": 163840,
    "moe_intermediate_size": 32,
    "moe_layer_freq": 1,
    "n_group": 1,
    "n_routed_experts": 8,
    "n_shared_experts": 2,
    "norm_topk_prob": False,
    "num_attention_heads": 4,
    "num_experts_per_tok": 3,
    "num_key_value_heads": 4,
    "pretraining_tp": 1,
    "q_lora_rank": None,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    # transformers fixes the epsilon of the two latent norms at 1e-6, whatever the config says.
    "rms_norm_eps": 1e-6,
    "rope_scaling": DEEPSEEK_V2_YARN,
    "rope_theta": 10000,
    "routed_scaling_factor": 1.0,
    "scoring_func": "softmax",
    "seq_aux": True,
    "tie_word_embeddings": False,
    "topk_group": 1,
    "topk_method": "greedy",
    "torch_dtype": "bfloat16",
    "v_head_dim": 32,
}
UNTIED_MOE_GAINS = {"embed_tokens.weight": 4.0, "mlp.gate.weight": 2.0, "lm_head.weight": 2.0}

FIXTURES = {
    "qwen3_moe": Recipe(
        seed=100,
        config=QWEN3_CONFIG
        | {
            "architectures": ["Qwen3MoeForCausalLM"],
            "model_type": "qwen3_moe",
            "decoder_sparse_step": 1,
            "head_dim": 64,
            "intermediate_size": 128,
            "mlp_only_layers": [0],
            "moe_intermediate_size": 32,
            "norm_topk_prob": True,
            "num_attention_heads": 4,
            "num_experts": 16,
            "num_experts_per_tok": 2,
            "num_key_value_heads": 2,
            "output_router_logits": False,
            "rope_theta": 1000000.0,
            "router_aux_loss_coef": 0.001,
            "tie_word_embeddings": False,
            "torch_dtype": "bfloat16",
        },
        layout=qwen3_layout,
        gains=UNTIED_MOE_GAINS,
        shards=2,
    ),
    "qwen3": Recipe(
        seed=231,
        config=QWEN3_CONFIG
        | {
            "architectures": ["Qwen3ForCausalLM"],
            "model_type": "qwen3",
            "head_dim": 32,
            "intermediate_size": 96,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "rope_theta": 1000000,
            "tie_word_embeddings": True,
            "torch_dtype": "float16",
        },
        layout=qwen3_layout,
        gains={"embed_tokens.weight": 2.0},
    ),
    "granite_moe": Recipe(
        seed=994,
        config=COMMON_CONFIG
        | {
            "architectures": ["GraniteMoeForCausalLM"],
            "model_type": "granitemoe",
            "attention_multiplier": 0.4,
            "embedding_multiplier": 3.0,
            "intermediate_size": 32,
            "logits_scaling": 1.5,
            "num_attention_heads": 4,
            "num_experts_per_tok": 3,
            "num_key_value_heads": 2,
            "num_local_experts": 8,
            "output_router_logits": False,
            "pad_token_id": END_OF_TEXT_ID,
            "residual_multiplier": 0.6,
            "rope_theta": 1500000.0,
            "router_aux_loss_coef": 0.0,
            "tie_word_embeddings": True,
            "torch_dtype": "bfloat16",
        },
        layout=granite_moe_layout,
        # The branches must outweigh the scaled embedding, or the tied output only predicts the input token.
        gains={
            "embed_tokens.weight": 3.0,
            "o_proj.weight": 5.0,
            "output_linear.weight": 10.0,
            "router.layer.weight": 2.0,
        },
    ),
    "qwen3_5_moe": Recipe(
        seed=496,
        config={
            "architectures": ["Qwen3_5MoeForConditionalGeneration"],
            "model_type": "qwen3_5_moe",
            "text_config": QWEN3_5_CONFIG
            | {
                "model_type": "qwen3_5_moe_text",
                "full_attention_interval": 3,
                "head_dim": 64,
                "layer_types": ["linear_attention", "linear_attention", "full_attention"],
                "linear_key_head_dim": 32,
                "linear_num_value_heads": 4,
                "moe_intermediate_size": 32,
                "mtp_num_hidden_layers": 1,
                "mtp_use_dedicated_embeddings": False,
                "num_attention_heads": 4,
                "num_experts": 8,
                "num_experts_per_tok": 2,
                "num_hidden_layers": 3,
                "num_key_value_heads": 2,
                "rope_parameters": QWEN3_5_ROPE | {"partial_rotary_factor": 0.25},
                "router_aux_loss_coef": 0.001,
                "shared_expert_intermediate_size": 48,
            },
            "tie_word_embeddings": False,
            "vision_config": {
                "model_type": "qwen3_5_moe",
                "depth": 1,
                "hidden_size": 16,
                "intermediate_size": 16,
                "num_heads": 2,
                "out_hidden_size": 64,
            },
        },
        layout=qwen3_5_layout,
        # Wider router logits make a seed without near ties in three sparse layers less rare.
        gains=UNTIED_MOE_GAINS | {"mlp.gate.weight": 3.0},
    ),
    "qwen3_5": Recipe(
        seed=6,
        config=QWEN3_5_CONFIG
        | {
            "architectures": ["Qwen3_5ForCausalLM"],
            "model_type": "qwen3_5_text",
            "full_attention_interval": 2,
            "head_dim": 32,
            "intermediate_size": 96,
            "layer_types": ["linear_attention", "full_attention"],
            "linear_key_head_dim": 16,
            "linear_num_value_heads": 2,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "rope_parameters": QWEN3_5_ROPE | {"partial_rotary_factor": 0.5},
            "tie_word_embeddings": True,
        },
        layout=qwen3_5_text_layout,
        # The gates weaken both mixers, which must outweigh the embedding or the tied output repeats its input.
        gains={"embed_tokens.weight": 2.0, "out_proj.weight": 2.0, "o_proj.weight": 3.0},
    ),
    "deepseek_v2_lite": Recipe(
        seed=25,
        config=DEEPSEEK_V2_LITE_CONFIG,
        layout=deepseek_v2_layout,
        gains=UNTIED_MOE_GAINS,
    ),
    "deepseek_v2": Recipe(
        seed=345,
        config=DEEPSEEK_V2_LITE_CONFIG
        | {
            "kv_lora_rank": 32,
            "n_group": 4,
            "n_routed_experts": 16,
            "num_experts_per_tok": 4,
            "q_lora_rank": 48,
            # Unequal scales, so that the factor on cosines and sines is not 1.
            "rope_scaling": DEEPSEEK_V2_YARN | {"mscale": 1.0},
            "routed_scaling_factor": 2.5,
            "topk_group": 2,
            "topk_method": "group_limited_greedy",
        },
        layout=deepseek_v2_layout,
        gains=UNTIED_MOE_GAINS,
    ),
    "olmoe": Recipe(
        seed=52,
        config=COMMON_CONFIG
        | {
            "architectures": ["OlmoeForCausalLM"],
            "model_type": "olmoe",
            "clip_qkv": None,
            "intermediate_size": 32,
            "norm_topk_prob": False,
            "num_attention_heads": 4,
            "num_experts": 8,
            "num_experts_per_tok": 2,
            "num_key_value_heads": 2,
            "output_router_logits": False,
            "pad_token_id": END_OF_TEXT_ID,
            "rope_theta": 10000.0,
            "router_aux_loss_coef": 0.01,
            "tie_word_embeddings": False,
            "torch_dtype": "bfloat16",
        },
        layout=olmoe_layout,
        gains=UNTIED_MOE_GAINS,
        intermediates=True,
    ),
}
