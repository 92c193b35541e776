"""Allocates a model's weights, and fills them from safetensors files or with noise."""

import copy
import logging
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from kvtransfer import ConfigError, UnsupportedModelError
from kvtransfer.model.checkpoint import Checkpoint, read_json
from kvtransfer_services.engine.models.decoder import Decoder

log = logging.getLogger(__name__)

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_GENERATION = "generation_config.json"
_TOKENIZER = "tokenizer_config.json", "special_tokens_map.json", "tokenizer.json"
_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"


def eos_tokens(checkpoint: Checkpoint) -> tuple[int, ...]:
    """Return the tokens that end an answer. As in vLLM, the tokenizer's own is one of them."""
    folder = checkpoint.download([_GENERATION, *_TOKENIZER])
    eos = _optional_json(folder / _GENERATION).get("eos_token_id")
    if eos is None:
        eos = checkpoint.config.get("eos_token_id")
    listed = [eos] if isinstance(eos, int) else eos or []
    return tuple(dict.fromkeys([*listed, *_tokenizer_eos(folder)]))


def _tokenizer_eos(folder: Path) -> list[int]:
    """Read the files as transformers does, since to import it would add seconds to the start."""
    settings, legacy, tokenizer = (_optional_json(folder / name) for name in _TOKENIZER)
    named = (settings if "added_tokens_decoder" in settings else settings | legacy).get("eos_token")
    text = named.get("content") if isinstance(named, dict) else named
    return [each["id"] for each in tokenizer.get("added_tokens", ()) if each["content"] == text]


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def load_dummy(model: Decoder, dtype: torch.dtype, device: torch.device) -> None:
    """Fill the model with seeded noise, so that two workers on one kind of device agree."""
    generator = torch.Generator(device).manual_seed(0)
    for weight in _allocate(model, dtype, device).values():
        if weight.ndim == 1:
            weight.fill_(1)
        else:
            noise = torch.randn(weight.shape, generator=generator, device=device)
            weight.copy_(noise.mul_(weight.shape[-1] ** -0.5))


def load(model: Decoder, checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device) -> None:
    paths = _download(checkpoint)
    log.info("loading %s", checkpoint.name)
    sources = {name: tensor for path in paths for name, tensor in _map_file(path).items()}
    if model.lm_head is None and _HEAD in sources:
        # As in transformers, a head that the weights hold counts, though the config ties it.
        if torch.equal(sources.setdefault(_EMBEDDING, sources[_HEAD]), sources[_HEAD]):
            del sources[_HEAD]
        else:
            model.lm_head = copy.deepcopy(model.embed_tokens)
    _allocate(model, dtype, device)
    targets = _targets(model, stacked=any(name.endswith("gate_up_proj") for name in sources))
    missing = [name for name in targets if name not in sources]
    # Skipping a tensor that we do not know would run another model than the one published.
    unknown = [name for name in sources if name not in targets and not _is_unused(model, name)]
    if missing or unknown:
        problem = f"lacks tensor {missing[0]}" if missing else f"has an extra tensor {unknown[0]}"
        raise UnsupportedModelError(f"{checkpoint.name} {problem}, going by its config.json")
    for name, target in targets.items():
        _copy(name, sources[name], target)


def _map_file(path: Path) -> dict[str, Tensor]:
    """Map a file's tensors into memory, under our names. They are read only when copied."""
    try:
        return {_own_name(name): tensor for name, tensor in load_file(path).items()}
    except (OSError, SafetensorError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from error


def _own_name(name: str) -> str:
    """Return our name for a tensor. Phi-3-small has its own for two that every model has."""
    name = name.removeprefix("model.").replace(".self_attn.dense.", ".self_attn.o_proj.")
    return name.replace("final_layernorm.", "norm.")


def _download(checkpoint: Checkpoint) -> list[Path]:
    """Download only the safetensors files. A repository may hold weights in several formats."""
    if checkpoint.commit:
        log.info("downloading %s, unless it is cached", checkpoint.name)
    named = checkpoint.config.get("transformers_weights")  # A config may name another file.
    names = [Path(named).name] if isinstance(named, str) else [_SINGLE, _INDEX]
    folder = checkpoint.download(names)
    if not (path := next((folder / name for name in names if (folder / name).exists()), None)):
        raise ConfigError(
            f"{checkpoint.name} has {'neither' if names[1:] else 'no'} {' nor '.join(names)}; "
            "save it as safetensors, or pass --load-format dummy for random weights"
        )
    if path.suffix != ".json":
        return [path]
    shards = sorted(set(read_json(path).get("weight_map", {}).values()))
    folder = checkpoint.download(shards)
    return [folder / shard for shard in shards]


def _allocate(model: Decoder, dtype: torch.dtype, device: torch.device) -> dict[str, Tensor]:
    weights = {
        name: torch.empty(
            declared.shape, dtype=torch.float32 if ".gate." in name else dtype, device=device
        )
        for name, declared in model.named_parameters()
    }
    model.load_state_dict(weights, assign=True)
    return weights


def _targets(model: Decoder, stacked: bool) -> dict[str, Tensor]:
    """Return where each tensor of the checkpoint goes. Its experts may be stacked or separate."""
    targets = model.state_dict()
    for name in [name for name in targets if name.endswith(".gate_up_proj") and not stacked]:
        experts = name.removesuffix(".gate_up_proj")
        gates, ups = targets.pop(name).chunk(2, dim=1)
        downs = targets.pop(f"{experts}.down_proj")
        for part, stack in (("gate", gates), ("up", ups), ("down", downs)):
            targets |= {f"{experts}.{at}.{part}_proj.weight": each for at, each in enumerate(stack)}
    return targets


def _is_unused(model: Decoder, name: str) -> bool:
    """Whether this is a RoPE table, or DeepSeek-V3's drafting layer."""
    layer = re.match(r"layers\.(\d+)\.", name)
    drafting = layer is not None and int(layer[1]) >= model.config.num_hidden_layers
    return drafting or ".rotary_emb." in name


def _copy(name: str, source: Tensor, target: Tensor) -> None:
    if not source.is_floating_point() or source.itemsize == 1:
        raise UnsupportedModelError(
            f"tensor {name} is quantised to {source.dtype}; serve this model with vLLM"
        )
    if source.shape != target.shape:
        raise UnsupportedModelError(
            f"tensor {name} has shape {list(source.shape)}, "
            f"but config.json implies {list(target.shape)}"
        )
    target.copy_(source)
