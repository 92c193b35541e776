"""The dtype in which an engine keeps a checkpoint's KV, unless it is told another."""

from pathlib import Path
from typing import Any

from kvtransfer.errors import ConfigError, UnsupportedModelError
from kvtransfer.model.checkpoint import Checkpoint, read_json

_MODELOPT_FILE = "hf_quant_config.json"


def served_dtype(checkpoint: Checkpoint) -> str:
    if checkpoint.config["model_type"] in ("deepseek_v4", "deepseek_ref"):
        return "fp8_ds_mla"  # The usual kernels of DeepSeek-V4 take no other.
    found = _quantisation(checkpoint)
    scheme = found.get("kv_cache_scheme") or found.get("kv_cache_quant_algo")
    if isinstance(scheme, dict):
        scheme = f"{scheme.get('type')}{scheme.get('num_bits')}"
    if not scheme or (name := str(scheme).lower()) == "none":
        named = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype")
        return "bfloat16" if found and not named else checkpoint.dtype
    if name not in ("fp8", "float8"):
        raise UnsupportedModelError(
            f"the quantisation of {checkpoint.name} names a KV cache of {scheme!r}, and only fp8 "
            "is known; give the engine another KV cache dtype, and name that as dtype="
        )
    return "fp8"


def _quantisation(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return how the checkpoint is quantised. An older ModelOpt says so in a file of its own."""
    config = checkpoint.config
    found = config.get("quantization_config") or config.get("compression_config")
    if not found and (path := _find(checkpoint, _MODELOPT_FILE)):
        found = read_json(path)
    if isinstance(found, dict):
        found = found.get("quantization", found)
    return found if isinstance(found, dict) else {}


def _find(checkpoint: Checkpoint, name: str) -> Path | None:
    if (path := checkpoint.folder / name).is_file():
        return path
    if not checkpoint.commit:
        return None
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(checkpoint.name, name, revision=checkpoint.commit))
    except errors.EntryNotFoundError:
        return None
    except OSError as error:
        raise ConfigError(f"cannot fetch {name} of {checkpoint.name}: {error}") from error
