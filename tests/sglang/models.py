"""What SGLang needs beyond the checkpoints of tests/vllm/models.py."""

from pathlib import Path

from safetensors.torch import load, save_file

from tests.checkpoints import write_checkpoint

WINDOW = 48
DEEPSEEK_KEYS = {"moe_layer_freq": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
"""DeepSeek's own config has these, and SGLang reads them."""


def write_windowed(folder, **sizes):
    """A Gemma 3 in which every second layer has a window, and so a pool of its own."""
    ours = {"head_dim": 32, "num_hidden_layers": 4, "num_key_value_heads": 2}
    ours |= {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"] * 2}
    ours |= {"query_pre_attn_scalar": 1024, "pad_token_id": None}
    write_checkpoint("gemma3_text", folder, **ours | sizes)
    weights = load((path := Path(folder, "model.safetensors")).read_bytes())
    # SGLang ties its head to the embedding. A large one would only ever repeat the last token.
    weights["model.embed_tokens.weight"] /= 8
    weights["model.norm.weight"] *= 16
    save_file(weights, path, {"format": "pt"})
    return str(folder)
