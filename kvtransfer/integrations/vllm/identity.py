"""All that vLLM's KV depends on, as a model's fingerprint and a request's prompt."""

import hashlib
import json
from functools import lru_cache
from pathlib import Path
from typing import Any

from kvtransfer.errors import ConfigError
from kvtransfer.keys import Prompt
from kvtransfer.layout.checkpoint import Checkpoint, weights_digest


def fingerprint_of(config: Any) -> str:
    """The checkpoint's, and then what vLLM was told to change about it.

    It never equals another engine's, which may order a key's channels differently.
    """
    model = config.model_config
    rope = json.dumps(getattr(model.hf_text_config, "rope_parameters", None), default=str)
    changes = [
        getattr(model.hf_overrides, "__qualname__", model.hf_overrides),
        model.quantization,
        model.disable_sliding_window,
        model.model_weights,  # Set where `model` is only a copy of the config, as from S3.
        config.load_config.load_format == "dummy",
        getattr(model.multimodal_config, "mm_processor_kwargs", None) or None,
        model.max_model_len if "longrope" in rope else None,  # It chooses the frequencies.
    ]
    digest = hashlib.sha256(json.dumps(changes, sort_keys=True, default=str).encode())
    checkpoint = Checkpoint.open(model.model, model.revision)
    return f"{checkpoint.fingerprint}+vllm-{digest.hexdigest()[:8]}"


def prompt_of(request: Any) -> Prompt | None:
    """None if tokens do not determine its KV, or if it generates nothing."""
    if request.prompt_embeds is not None or request.resumable or not request.sampling_params:
        return None
    lora = request.lora_request
    adapter = _adapter(lora.lora_name, lora.lora_path, lora.lora_int_id) if lora else ""
    media = [
        f"{item.identifier}@{item.mm_position.offset}+{item.mm_position.length}"
        for item in request.mm_features
    ]
    return Prompt(request.prompt_token_ids, request.cache_salt or "", adapter, media)


@lru_cache(maxsize=4096)
def _adapter(name: str, path: str, loaded_as: int) -> str:
    """By its contents where they are at hand, since a store outlives a retraining in place."""
    try:
        config = Path(path, "adapter_config.json").read_bytes()
        return f"{name}@{hashlib.sha256(config).hexdigest()[:16]}-{weights_digest(Path(path))}"
    except (OSError, ConfigError):
        return f"{name}@{path}"
