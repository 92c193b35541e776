"""Small random checkpoints, in the sizes that vLLM's kernels take."""

import json
import re
from functools import partial
from pathlib import Path

from safetensors.torch import load, save_file

from tests.checkpoints import FAMILIES, byte_tokenizer, write_checkpoint

WINDOW = 48
# With its own rotary kernel, vLLM's CPU build computes wrong RoPE keys for MLA.
MLA_OPTIONS = (
    *("--dtype", "float32", "-cc", '{"custom_ops":["all","-rotary_embedding"]}'),
    *("--attention-backend", "CPU_MLA"),  # With AMX, vLLM would take one that has no float32.
)


def write_llama(folder):
    return write_checkpoint("llama", folder, head_dim=32)


def write_hybrid(folder, **sizes):
    """Every second layer has a window. transformers calls such a Mistral a Ministral."""
    sizes = {"head_dim": 32, "num_hidden_layers": 4, "sliding_window": WINDOW} | sizes
    kinds = ["sliding_attention", "full_attention"] * 2
    write_checkpoint("mistral", folder, **sizes)
    return amend(folder, model_type="ministral", layer_types=kinds)


def amend(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return str(folder)


def write_mla(folder):
    """DeepSeek-V3's cache at its real width, without experts."""
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 32, "v_head_dim": 32}
    return write_checkpoint("deepseek_v3", folder, first_k_dense_replace=3, **sizes)


# For a GPU. These are narrow, but each layer's cache is that of Llama-3-8B or of DeepSeek-V3.
_NARROW = {
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "max_position_embeddings": 8192,
}
GQA = _NARROW | {"num_key_value_heads": 8, "head_dim": 128}
MLA = _NARROW | {
    "num_key_value_heads": 16,
    "q_lora_rank": 512,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "first_k_dense_replace": 99,
    "rope_parameters": FAMILIES["deepseek_v3"]["rope_parameters"]
    | {"original_max_position_embeddings": 512},
}
GRAPHS = "-cc", '{"mode":0,"cudagraph_mode":"FULL_DECODE_ONLY"}'
"""CUDA graphs for decode, without the minute that torch.compile takes."""
NGRAM = (
    "--speculative-config",
    '{"method":"ngram","num_speculative_tokens":3,"prompt_lookup_max":3}',
)


def write_sparse(folder):
    """DeepSeek-V3.2, with its indexer. vLLM's class for V3 runs it on plain CUDA kernels."""
    wider = {"q_lora_rank": 1536, "num_attention_heads": 64, "num_key_value_heads": 64}
    write_checkpoint("deepseek_v32", folder, **FAMILIES["deepseek_v3"] | MLA | wider)
    return amend(folder, architectures=["DeepseekV3ForCausalLM"])


_KDA = {"kda_layers": [1, 2, 3], "full_attn_layers": [4], "num_heads": 8, "head_dim": 128}
_DELTA = {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
RECURRENT = {
    "qwen3_5_text": _DELTA,
    "qwen3_next": _DELTA | {"num_experts": 2, "num_experts_per_tok": 2},
    "nemotron_h": {"mamba_num_heads": 16, "n_groups": 2, "hybrid_override_pattern": "M-M*"}
    | {"time_step_min": 1e-9},
    "kimi_linear": {"linear_attn_config": _KDA | {"short_conv_kernel_size": 4}}
    | {"mla_use_nope": True, "num_key_value_heads": 16, "first_k_dense_replace": 99}
    | {"pad_token_id": None},
}
"""A gated delta net and Mamba2 beside GQA, and KDA beside MLA."""
TRITON_GDN = "--gdn-prefill-backend", "triton"
"""For a host without FlashInfer, which has the default kernel."""


def write_recurrent(family, folder, **sizes):
    """A hybrid whose state remembers a whole prompt, so that a wrong one changes the answer."""
    sizes = _NARROW | {"num_key_value_heads": 2} | RECURRENT[family] | sizes
    write_checkpoint(family, folder, max_shard_size="10GB", **sizes)
    weights = load((path := Path(folder, "model.safetensors")).read_bytes())
    for name, weight in weights.items():
        weight += name.endswith("norm_f.weight")  # Nemotron's last norm has an unusual name.
        weight -= 5 * name.endswith("dt_bias")  # A small step makes the state decay slowly.
    # transformers saves Kimi's dense MLP under the name of its experts.
    weights = {name.replace("block_sparse_moe", "mlp"): each for name, each in weights.items()}
    save_file(weights, path, {"format": "pt"})
    return str(folder)


def write_8b(folder):
    """The config of Llama-3-8B, for `--load-format dummy`."""
    write_checkpoint("llama", folder)
    Path(folder, "model.safetensors").unlink()
    wide = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32}
    deep = {"num_hidden_layers": 32, "vocab_size": 128_256, "max_position_embeddings": 65_536}
    return amend(folder, **GQA | wide | deep, tie_word_embeddings=True)


def write_llava(folder):
    """A small vision model with random weights and bytes for tokens. An image is 16 tokens."""
    import torch
    import transformers as hf

    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "initializer_range": 0.2}
    words = {"vocab_size": len(tokenizer), "architectures": ["LlamaForCausalLM"]}
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(image_size=32, patch_size=8, **sizes),
        text_config=hf.LlamaConfig(**words, **sizes),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        image_seq_length=16,
    )
    torch.manual_seed(0)
    hf.LlavaForConditionalGeneration(config).save_pretrained(folder)
    weights = load((path := Path(folder, "model.safetensors")).read_bytes())
    # vLLM knows the names of published checkpoints, which transformers no longer writes.
    published = partial(re.sub, r"^vision_tower\.(?!vision_model)", "vision_tower.vision_model.")
    save_file({published(name): weight for name, weight in weights.items()}, path)
    hf.LlavaProcessor(
        hf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32),
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template="{% for each in messages %}{{ each.content }}\n{% endfor %}",
    ).save_pretrained(folder)
    return str(folder)
