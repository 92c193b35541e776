"""Phi-3-small, which transformers lacks: random checkpoints, and a reference that runs them.

The reference shares no code with the engine. It has no cache, and spells out the whole mask.
"""

import json
import math
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

CONFIG = {
    "model_type": "phi3small",
    "hidden_act": "gegelu",
    "attention_bias": False,
    "num_key_value_heads": 2,
    "ff_intermediate_size": 96,
    "layer_norm_epsilon": 1e-5,
    "gegelu_limit": 1.5,
    "blocksparse_block_size": 4,
    "blocksparse_num_local_blocks": 2,
    "blocksparse_vert_stride": 3,
    "blocksparse_homo_head_pattern": False,
    "dense_attention_every_n_layers": 2,
    "mup_use_scaling": True,
    "mup_attn_multiplier": 5.0,
    "mup_embedding_multiplier": 1.5,
    "mup_width_multiplier": 0.5,
    "rope_embedding_base": 5000,
    "rope_position_scale": 1.0,
    "dummy_token_indices": [257],
    "rope_scaling": {
        "type": "su",
        "original_max_position_embeddings": 256,
        "short_factor": [1.0, 1.0, 1.1, 1.1, 1.2, 1.2, 1.3, 1.3],
        "long_factor": [1.0, 1.3, 1.7, 2.0, 2.5, 3.0, 3.5, 4.0],
        "short_mscale": 1.0,
        "long_mscale": 1.19,
    },
}


def write(config, folder, randomise):
    size, width = config["hidden_size"], config["ff_intermediate_size"]
    heads = config["num_attention_heads"]
    packed = (heads + 2 * config["num_key_value_heads"]) * size // heads
    layer = {
        "input_layernorm": (size,),
        "self_attn.query_key_value": (packed, size),
        "self_attn.dense": (size, size),
        "post_attention_layernorm": (size,),
        "mlp.up_proj": (2 * width, size),
        "mlp.down_proj": (size, width),
    }
    shapes = {"final_layernorm": (size,)}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
    tensors = {"model.embed_tokens.weight": torch.empty(config["vocab_size"], size)}
    for name, shape in shapes.items():
        tensors[f"model.{name}.weight"] = torch.empty(shape)
        tensors[f"model.{name}.bias"] = torch.empty(shape[0])
    Path(folder).mkdir(exist_ok=True)
    save_file(randomise(tensors), Path(folder, "model.safetensors"))
    Path(folder, "config.json").write_text(json.dumps(config))


class Reference:
    """In float64. With LongRoPE it takes the factors that `length` names, "long" or "short"."""

    def __init__(self, folder, length="long"):
        self.config, self.length = json.loads(Path(folder, "config.json").read_text()), length
        tensors = load_file(Path(folder, "model.safetensors"))
        self.tensors = {name.removeprefix("model."): x.double() for name, x in tensors.items()}

    def __call__(self, batch, past_key_values=None, use_cache=False):
        """As transformers' models are called. What it passes for a cache is just the tokens."""
        tokens = [*(past_key_values or ()), *batch[0].tolist()]
        return SimpleNamespace(logits=self.logits(tokens)[None], past_key_values=tokens)

    def logits(self, tokens):
        config, embeddings = self.config, self.tensors["embed_tokens.weight"]
        x = embeddings[tokens] * config["mup_embedding_multiplier"]
        for index in range(config["num_hidden_layers"]):
            at, limit = f"layers.{index}", config["gegelu_limit"]
            x = x + self.attention(self.norm(x, f"{at}.input_layernorm"), index)
            both = self.linear(self.norm(x, f"{at}.post_attention_layernorm"), f"{at}.mlp.up_proj")
            gate, up = both[:, 0::2].clamp(max=limit), both[:, 1::2].clamp(-limit, limit)
            x = x + self.linear(
                gate / (1 + (-1.702 * gate).exp()) * (up + 1), f"{at}.mlp.down_proj"
            )
        logits = self.norm(x, "final_layernorm") @ embeddings.T / config["mup_width_multiplier"]
        logits[:, config["dummy_token_indices"]] = -1e30
        return logits.float()

    def linear(self, x, name):
        return x @ self.tensors[f"{name}.weight"].T + self.tensors[f"{name}.bias"]

    def norm(self, x, name):
        plain = functional.layer_norm(x, x.shape[1:], eps=self.config["layer_norm_epsilon"])
        return plain * self.tensors[f"{name}.weight"] + self.tensors[f"{name}.bias"]

    def attention(self, x, layer):
        config, heads = self.config, self.config["num_attention_heads"]
        dim, group = x.shape[1] // heads, heads // config["num_key_value_heads"]
        scale = config["mup_attn_multiplier"] / dim if config["mup_use_scaling"] else dim**-0.5
        packed = self.linear(x, f"layers.{layer}.self_attn.query_key_value").split(dim, dim=1)
        mixed = []
        for head in range(heads):
            *queries, key, value = packed[head // group * (group + 2) :][: group + 2]
            scores = self.rotate(queries[head % group]) @ self.rotate(key).T * scale
            mask = self.mask(len(x), layer, head)
            mixed.append(scores.masked_fill(~mask, -math.inf).softmax(dim=1) @ value)
        return self.linear(torch.cat(mixed, dim=1), f"layers.{layer}.self_attn.dense")

    def rotate(self, x):
        count, half = len(x), x.shape[1] // 2
        speeds = self.config["rope_embedding_base"] ** -(torch.arange(half).double() / half)
        if scaling := self.config["rope_scaling"]:
            speeds /= torch.tensor(scaling[f"{self.length}_factor"])
            x = x * scaling[f"{self.length}_mscale"]
        else:
            speeds *= self.config["rope_position_scale"]
        turns = (1j * torch.arange(count)[:, None] * speeds).exp()
        turned = torch.complex(x[:, :half], x[:, half:]) * turns
        return torch.cat([turned.real, turned.imag], dim=1)

    def mask(self, count, layer, head):
        config, causal = self.config, torch.ones(count, count, dtype=torch.bool).tril()
        if (layer + 1) % config["dense_attention_every_n_layers"] == 0:
            return causal
        size, stride = config["blocksparse_block_size"], config["blocksparse_vert_stride"]
        shift = head * max(1, stride // config["num_attention_heads"])
        shift *= not config["blocksparse_homo_head_pattern"]
        blocks = range(math.ceil(count / size))
        local = config["blocksparse_num_local_blocks"]
        grid = [[q - k < local or (k + shift + 1) % stride == 0 for k in blocks] for q in blocks]
        tokens = torch.tensor(grid).repeat_interleave(size, 0).repeat_interleave(size, 1)
        return causal & tokens[:count, :count]
