"""Small random checkpoints, in the sizes that vLLM's kernels take."""

import json
from pathlib import Path

from tests.checkpoints import FAMILIES, write_checkpoint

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


def write_sparse(folder):
    """DeepSeek-V3.2, with its indexer. vLLM's class for V3 runs it on plain CUDA kernels."""
    wider = {"q_lora_rank": 1536, "num_attention_heads": 64, "num_key_value_heads": 64}
    write_checkpoint("deepseek_v32", folder, **FAMILIES["deepseek_v3"] | MLA | wider)
    return amend(folder, architectures=["DeepseekV3ForCausalLM"])


def write_8b(folder):
    """The config of Llama-3-8B, for `--load-format dummy`."""
    write_checkpoint("llama", folder)
    Path(folder, "model.safetensors").unlink()
    wide = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32}
    deep = {"num_hidden_layers": 32, "vocab_size": 128_256, "max_position_embeddings": 65_536}
    return amend(folder, **GQA | wide | deep, tie_word_embeddings=True)
