"""Allocates a model's weights, and fills them from safetensors files or with noise."""

import logging
import re
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from kvtransfer import ConfigError, UnsupportedModelError
from kvtransfer.model.checkpoint import Checkpoint, read_json
from kvtransfer_services.engine.models.decoder import Decoder

log = logging.getLogger(__name__)

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


def eos_tokens(checkpoint: Checkpoint) -> tuple[int, ...]:
    path = checkpoint.download(["generation_config.json"]) / "generation_config.json"
    eos = read_json(path).get("eos_token_id") if path.exists() else None
    if eos is None:
        eos = checkpoint.config.get("eos_token_id")
    return (eos,) if isinstance(eos, int) else tuple(eos or ())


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
    folder = checkpoint.download([_SINGLE, _INDEX])
    if (folder / _SINGLE).exists():
        return [folder / _SINGLE]
    if not (folder / _INDEX).exists():
        raise ConfigError(
            f"{checkpoint.name} has neither {_SINGLE} nor {_INDEX}; save it as safetensors, "
            "or pass --load-format dummy for random weights"
        )
    shards = sorted(set(read_json(folder / _INDEX).get("weight_map", {}).values()))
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
    """Whether this is a RoPE table, a copy of tied embeddings, or DeepSeek-V3's drafting layer."""
    layer = re.match(r"layers\.(\d+)\.", name)
    drafting = layer is not None and int(layer[1]) >= model.config.num_hidden_layers
    return drafting or ".rotary_emb." in name or name == "lm_head.weight"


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
