"""Small random checkpoints that transformers writes and runs: the reference for the engine."""

import copy
import json
import random
import shutil
import threading
from functools import cache, partial
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests import phi3_small

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Ids 0 to 255 are bytes, in the tokenizer's own order.
EOS = 256
VOCAB_SIZE = 258
# When two threads load a model at once, transformers leaves its tied weights random.
_LOADING = threading.Lock()

_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 1024,
    "bos_token_id": None,
    "eos_token_id": EOS,
}
_YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 64}
_DEEPSEEK = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 12,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 24,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
}
FAMILIES = {
    "llama": {"num_key_value_heads": 2},
    "mistral": {"num_key_value_heads": 2, "sliding_window": 11},
    # Only its last two layers have the window.
    "qwen2": {
        "num_key_value_heads": 2,
        "use_sliding_window": True,
        "sliding_window": 20,
        "max_window_layers": 1,
    },
    "qwen3": {"num_key_value_heads": 1, "head_dim": 32},
    "phi3small": phi3_small.CONFIG,
    "deepseek_v2": {
        **_DEEPSEEK,
        "q_lora_rank": None,
        "n_shared_experts": 2,
        "rope_parameters": {**_YARN, "mscale": 0.707, "mscale_all_dim": 0.707},
    },
    "deepseek_v3": {
        **_DEEPSEEK,
        "q_lora_rank": 24,
        "n_group": 4,
        "topk_group": 2,
        "rope_parameters": {**_YARN, "mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "kimi_k2": {
        **_DEEPSEEK,
        "q_lora_rank": 24,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 2.827,
        "rope_parameters": {
            **_YARN,
            "rope_theta": 50_000.0,
            "beta_fast": 1.0,
            "beta_slow": 1.0,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
        },
    },
}
_CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|start|>{{ message.role }}\n{{ message.content }}<|end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def write_checkpoint(family, folder, *, seed=0, max_shard_size="1GB", **overrides):
    """Write a model of a family that transformers knows, with a tokenizer. Returns its path."""
    fields = copy.deepcopy(_COMMON | FAMILIES.get(family, {}) | overrides)
    randomise = partial(_randomise, generator=torch.Generator().manual_seed(seed))
    if family == "phi3small":
        phi3_small.write(fields, folder, randomise)
    else:
        model = transformers.AutoModelForCausalLM.from_config(_config(family, fields))
        randomise(model.state_dict())
        model.save_pretrained(folder, max_shard_size=max_shard_size)
        path = Path(folder, "config.json")
        path.write_text(json.dumps(json.loads(path.read_text()) | {"model_type": family}))
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


def _config(family, fields):
    """Kimi-K2 is DeepSeek-V3's architecture under another name, which transformers lacks."""
    return transformers.AutoConfig.for_model(family.replace("kimi_k2", "deepseek_v3"), **fields)


def _randomise(tensors, generator):
    for name, weight in tensors.items():
        weight.normal_(generator=generator)
        if weight.ndim == 1:
            weight.mul_(0.1).add_(name.endswith("norm.weight"))
        else:
            # With the usual 0.02, attention is flat and wrong KV would change no token.
            weight.mul_(weight.shape[-1] ** -0.5)
    return tensors


def byte_tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {symbol: index for index, symbol in enumerate(alphabet)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>", "<|start|>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|end|>", chat_template=_CHAT_TEMPLATE
    )


def random_prompt(length, seed=0):
    """Token ids that every checkpoint here, and SmolLM2, can take."""
    return random.Random(f"{length}/{seed}").choices(range(EOS), k=length)


@cache
def _reference(model):
    fields, _ = transformers.PreTrainedConfig.get_config_dict(model)
    if (family := fields.pop("model_type")) == "phi3small":
        return phi3_small.Reference(model)
    config, load = _config(family, fields), transformers.AutoModelForCausalLM.from_pretrained
    with _LOADING:
        return load(model, config=config, dtype=torch.float32)


@torch.inference_mode()
def reference_logits(model, tokens):
    """transformers' float32 logits after each of the tokens, or for Phi-3-small our reference's."""
    return _reference(str(model))(torch.tensor([tokens])).logits[0]


@torch.inference_mode()
def reference_tokens(model, prompt, count):
    """The reference's next `count` greedy tokens in float32. They go on past EOS."""
    tokens, fed, past = [], list(prompt), None
    for _ in range(count):
        output = _reference(str(model))(torch.tensor([fed]), past_key_values=past, use_cache=True)
        fed, past = [int(output.logits[0, -1].argmax())], output.past_key_values
        tokens += fed
    return tokens


def retrained(model, folder, rows=range(10)):
    """A copy in which only those rows of the embedding differ. `folder` may be the model's own."""
    if Path(folder) != Path(model):
        shutil.copytree(model, folder, dirs_exist_ok=True)
    tensors = load_file(path := Path(folder, "model.safetensors"))
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}  # They map the file.
    tensors["model.embed_tokens.weight"][list(rows)] *= -1
    save_file(tensors, path, {"format": "pt"})
    return str(folder)
