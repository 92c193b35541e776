"""Small random checkpoints, in the sizes that vLLM's CPU kernels take."""

import json
from pathlib import Path

from tests.checkpoints import write_checkpoint

WINDOW = 48
# With its own rotary kernel, vLLM's CPU build computes wrong RoPE keys for MLA.
MLA_OPTIONS = "--dtype", "float32", "-cc", '{"custom_ops":["all","-rotary_embedding"]}'


def write_llama(folder):
    return write_checkpoint("llama", folder, head_dim=32)


def write_hybrid(folder):
    """Every second layer has a window. transformers calls such a Mistral a Ministral."""
    write_checkpoint("mistral", folder, head_dim=32, num_hidden_layers=4, sliding_window=WINDOW)
    path, kinds = Path(folder, "config.json"), ["sliding_attention", "full_attention"] * 2
    changes = {"model_type": "ministral", "layer_types": kinds}
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return str(folder)


def write_mla(folder):
    """DeepSeek-V3's cache at its real width, without experts."""
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 32, "v_head_dim": 32}
    return write_checkpoint("deepseek_v3", folder, first_k_dense_replace=3, **sizes)
