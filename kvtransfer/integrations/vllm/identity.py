"""All that vLLM's KV depends on, as a model's fingerprint and a request's prompt."""

import hashlib
import json
import logging
from pathlib import Path
from typing import Any

from kvtransfer.errors import ConfigError, InvalidRequestError
from kvtransfer.keys import Prompt
from kvtransfer.layout.checkpoint import Checkpoint, weights_digest

log = logging.getLogger(__name__)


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


class Prompts:
    """A request without a prompt is computed here, and its KV goes nowhere."""

    def __init__(self, config: Any) -> None:
        media = config.model_config.multimodal_config
        # With no cache of its own that needs hashes, vLLM only numbers the images.
        cached = config.cache_config.enable_prefix_caching
        self._hashes_media = not media or cached or media.mm_processor_cache_gb > 0
        self._adapters: dict[int, tuple[object, str | None]] = {}
        if not self._hashes_media:
            log.warning(
                "requests with images or audio will be computed here, since vLLM does not hash "
                "them; turn on prefix caching, or raise --mm-processor-cache-gb above 0"
            )

    def of(self, request: Any) -> Prompt | None:
        """None unless we can name all that its KV depends on, and it generates something."""
        if request.prompt_embeds is not None or request.resumable or not request.sampling_params:
            return None
        adapter = self.adapter(request)
        if adapter is None or (request.mm_features and not self._hashes_media):
            return None
        media = [
            f"{item.identifier}@{item.mm_position.offset}+{item.mm_position.length}"
            for item in request.mm_features
        ]
        prompt = Prompt(
            request.prompt_token_ids, salt=request.cache_salt or "", adapter=adapter, media=media
        )
        try:
            return prompt if prompt.digest else None
        except InvalidRequestError:  # Raised in vLLM's scheduler, it would stop the engine.
            return None

    def adapter(self, request: Any) -> str | None:
        """None once its files have changed: nothing tells us which weights the ranks then hold."""
        if (lora := request.lora_request) is None:
            return ""
        stamp, number = _stamp(Path(lora.lora_path)), lora.lora_int_id
        if number not in self._adapters:
            self._adapters[number] = stamp, f"{lora.lora_name}@{_contents(Path(lora.lora_path))}"
        elif self._adapters[number][0] != stamp:
            log.warning("adapter %s has changed, so its KV will stay here", lora.lora_name)
            self._adapters[number] = stamp, None
        return self._adapters[number][1]


def _stamp(folder: Path) -> object:
    try:
        files = [path.stat() for path in sorted(folder.glob("adapter_*"))]
    except OSError:
        files = []
    return folder, [(each.st_size, each.st_mtime_ns) for each in files]


def _contents(folder: Path) -> str:
    """A store outlives a retraining in place. But the ranks alone may see the folder."""
    try:
        config = (folder / "adapter_config.json").read_bytes()
        return f"{hashlib.sha256(config).hexdigest()[:16]}-{weights_digest(folder)}"
    except (OSError, ConfigError):
        return str(folder)
