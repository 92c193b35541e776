"""The fields of some published models' config.json that decide their caches."""

import json

DEEPSEEK_V3 = {
    "model_type": "deepseek_v3",
    "num_hidden_layers": 61,
    "hidden_size": 7168,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "torch_dtype": "bfloat16",
}
DEEPSEEK_V32 = DEEPSEEK_V3 | {"model_type": "deepseek_v32", "index_head_dim": 128}
DEEPSEEK_V2_LITE = DEEPSEEK_V3 | {
    "model_type": "deepseek_v2",
    "num_hidden_layers": 27,
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
}
KIMI_K2 = DEEPSEEK_V3 | {
    "model_type": "kimi_k2",
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"},
}
PHI3_SMALL = {
    "model_type": "phi3small",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "torch_dtype": "bfloat16",
}


def _gqa(kind, layers, heads, kv_heads, head_dim, **more):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim}
    return {"model_type": kind, "num_hidden_layers": layers, **sizes, **more}


def _nested(kind, text, **more):
    return {"model_type": kind, "dtype": "bfloat16", "text_config": text, **more}


DEEPSEEK_V4_FLASH = _gqa("deepseek_v4", 43, 64, 1, 512, torch_dtype="bfloat16") | {
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
    "index_head_dim": 128,
    "sliding_window": 128,
}
GLM_5 = DEEPSEEK_V32 | _gqa("glm_moe_dsa", 78, 64, 64, 64)
KIMI_K25_NVFP4 = _nested(
    "kimi_k25",
    KIMI_K2,
    quantization_config={
        "quant_method": "modelopt",
        "kv_cache_scheme": {"dynamic": False, "num_bits": 8, "type": "float"},
    },
)
KIMI_K3 = _nested(
    "kimi_k3",
    DEEPSEEK_V3
    | _gqa("kimi_linear", 93, 96, 96, None)
    | {
        "linear_attn_config": {
            "kda_layers": [number for number in range(1, 92) if number % 4],
            "num_heads": 96,
            "head_dim": 128,
            "short_conv_kernel_size": 4,
        },
        "quantization_config": {"quant_method": "compressed-tensors", "kv_cache_scheme": None},
    },
)
LLAMA_4_SCOUT = _nested("llama4", _gqa("llama4_text", 48, 40, 8, 128, attention_chunk_size=8192))
MINIMAX_M25 = _gqa("minimax_m2", 62, 48, 8, 128, quantization_config={"quant_method": "fp8"})
NEMOTRON_3_NANO = _gqa("nemotron_h", 52, 32, 2, 128, torch_dtype="bfloat16") | {
    "hybrid_override_pattern": "MEMEM*E" * 5 + "MEMEMEM*E" + "ME" * 4,
    "mamba_num_heads": 64,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 8,
    "conv_kernel": 4,
}
QWEN_35 = _nested(
    "qwen3_5_moe",
    _gqa("qwen3_5_moe_text", 40, 16, 2, 256, full_attention_interval=4, mamba_ssm_dtype="float32"),
)
GPT_OSS_20B = _gqa("gpt_oss", 24, 64, 8, 64, sliding_window=128) | {
    "layer_types": ["sliding_attention", "full_attention"] * 12,
    "quantization_config": {"quant_method": "mxfp4"},
}


def saved(folder, config, **changes):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | changes, indent=2))
    return str(folder)
