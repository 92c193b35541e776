"""All that vLLM's KV depends on, as a model's fingerprint and a request's prompt."""

import hashlib
import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from vllm.config.quantization import resolve_quantization_config
from vllm.transformers_utils.config import get_config

from kvtransfer.errors import ConfigError, InvalidRequestError
from kvtransfer.keys import Prompt
from kvtransfer.model.checkpoint import CONFIGS, Checkpoint, find_folder, loaded_files
from kvtransfer.model.conventions import options_tag
from kvtransfer.model.fingerprint import DRAFTER, UNSET, Fields, digest, fields_of
from kvtransfer.model.weights import check_older, hash_weights, stamp_weights

_PLAIN_FORMATS = {
    *("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer", "dummy")
}
"""Loaders that all read the same files. `dummy` reads none, and is marked apart."""
_SPEED_OPTIONS = {
    *("enable_multithread_load", "num_threads", "enable_weights_track"),
    *("concurrency", "memory_limit", "distributed"),
}
"""Options of a loader that do not change what it loads."""
_NO_KV = ("ngram", "ngram_gpu", "suffix", "medusa", "mlp_speculator", "custom_class")
"""Ways to draft that keep no KV."""
_LORA_CONFIG = "adapter_config.json"

log = logging.getLogger(__name__)


def identify(config: Any, weights_id: str | None = None) -> tuple[str, Fields]:
    """Return the fingerprint of the model as vLLM loaded it, and the fields behind it.

    It is the checkpoint's, with a tag for what vLLM was told to change, and one for a drafter.
    """
    model = config.model_config
    checkpoint = Checkpoint.open(model.model, model.revision, weights_id)
    basic, further = _basic_options(config), _further_options(config)
    name = f"{checkpoint.fingerprint}+{options_tag(basic, further)}"
    if not checkpoint.commit:
        _check_loaded(checkpoint.folder, config, weights=not weights_id)
    if model.hf_config_path:
        _check_loaded(Path(model.hf_config_path), config, weights=False)
    if model.model_weights and not weights_id:
        log.warning(
            "only their URL identifies these weights; never write others there, or set the "
            'option "weights_id"'
        )
    fields = fields_of(checkpoint.config) | fields_of({k: v for k, v in basic.items() if v})
    fields |= further
    if drafter := _drafter(config, weights_id):
        fields[DRAFTER], own_weights = drafter
        name += f"+{DRAFTER}-{digest(fields[DRAFTER])}" * own_weights
    return name, fields


def _basic_options(config: Any) -> dict[str, object]:
    model = config.model_config
    rope = json.dumps(getattr(model.hf_text_config, "rope_parameters", None), default=str)
    return {
        "--hf-overrides": getattr(model.hf_overrides, "__qualname__", model.hf_overrides),
        "--quantization": model.quantization,
        "--disable-sliding-window": model.disable_sliding_window,
        "--model": model.model_weights,  # Set where `model` is a copy of the config, as from S3.
        "--load-format=dummy": config.load_config.load_format == "dummy",
        "--mm-processor-kwargs": getattr(model.multimodal_config, "mm_processor_kwargs", 0) or None,
        # It chooses the frequencies.
        "--max-model-len": model.max_model_len if "longrope" in rope else None,
    }


def _further_options(config: Any) -> dict[str, str]:
    """Return the rarer options that are in use, and the config's fields that they change."""
    model, loader = config.model_config, config.load_config
    extra = loader.model_loader_extra_config
    extra = {key: extra[key] for key in dict(extra) if key not in _SPEED_OPTIONS}
    has_state, device = model.is_hybrid or model.is_attention_free, config.device_config.device_type
    implied = resolve_quantization_config(model.quantization, None)
    options = {
        "--load-format": loader.load_format not in _PLAIN_FORMATS and loader.load_format,
        "--model-loader-extra-config": extra and digest(extra),  # It may hold secrets.
        "--ignore-patterns": loader.ignore_patterns != ["original/**/*"] and loader.ignore_patterns,
        "--quantization-config": model.quantization_config != implied and model.quantization_config,
        "--model-class-overrides": getattr(model, "model_class_overrides", None),
        "--model-impl": model.model_impl not in ("auto", "vllm") and model.model_impl,
        "--code-revision": model.code_revision,
        # Other devices' kernels may keep a state in another order: the CPU's transpose some.
        "--device": has_state and device != "cuda" and device,
    }
    return fields_of({name: value for name, value in options.items() if value}) | _changes(model)


def _changes(model: Any) -> dict[str, str]:
    """Return the fields in which the config that vLLM resolved differs from the checkpoint's.

    Both are resolved anew, since vLLM's models write to their config as they are built.
    """
    function = model.hf_overrides if callable(model.hf_overrides) else None
    if not (model.hf_config_path or function or model.config_format != "auto"):
        return {}
    trusted, code, token = model.trust_remote_code, model.code_revision, model.hf_token
    plain = get_config(model.model, trusted, model.revision, code, token=token)
    source = model.hf_config_path or model.model, trusted
    revision = model._hf_config_revision or model.revision
    resolved = get_config(
        *source, revision, code, model.config_format, hf_overrides_fn=function, token=token
    )
    before, after = fields_of(plain.to_dict()), fields_of(resolved.to_dict())
    return {name: after.get(name, UNSET) for name, _ in before.items() ^ after.items()}


def _drafter(config: Any, weights_id: str | None) -> tuple[str, bool] | None:
    """Name the drafter if it keeps KV, and say whether it has weights outside the checkpoint."""
    speculation = config.speculative_config
    if not (speculation and speculation.draft_model_config) or speculation.method in _NO_KV:
        return None
    draft, subfolder = speculation.draft_model_config, getattr(speculation, "subfolder", None) or ""
    if draft.model == config.model_config.model and not subfolder:
        return str(speculation.method), False
    folder, revision = find_folder(draft.model, draft.revision, CONFIGS)
    if not revision:
        folder /= subfolder
        files = [path.read_bytes() for path in folder.glob("config.json")]
        weights = "named" if weights_id else hash_weights(folder)
        revision = f"local-{weights}-{hashlib.sha256(b''.join(files)).hexdigest()[:16]}"
        _check_loaded(folder, config, weights=not weights_id)
    options = filter(None, [subfolder, draft.quantization])
    return " ".join([f"{speculation.method}@{revision}", *options]), True


def _check_loaded(folder: Path, config: Any, *, weights: bool) -> None:
    """Refuse files newer than vLLM's start. It loads them minutes before we can read them."""
    started = int(config.instance_id.partition("_")[0])  # When vLLM made its config, in ns.
    check_older(loaded_files(folder, weights=weights), started)


@dataclass
class _Lora:
    """One LoRA adapter, as it was last seen."""

    files: object
    """The stamps of its weights, and its config."""
    revision: str | None
    """None if the ranks may hold other weights than the files do, or those cannot be read."""


class LoraNames:
    """Names each LoRA adapter by its contents, since a store outlives a retraining in place.

    `vouched` gives revisions by adapter name, each for the first files seen under that name.
    """

    def __init__(self, vouched: Mapping[str, str]) -> None:
        self._vouched = dict(vouched)
        # vLLM's prefix cache tells adapters apart by name and path, and its ranks by number.
        self._known: dict[tuple[str, str], _Lora] = {}
        self._numbers: dict[int, tuple[str, str]] = {}

    def name(self, lora: Any) -> str | None:
        """Return the adapter's part of a prompt's key. None keeps the request's KV here."""
        if lora is None:
            return ""
        key, files = (lora.lora_name, lora.lora_path), _lora_files(lora)
        if key not in self._known:
            self._known[key] = _Lora(files, self._revision(lora))
        adapter = self._known[key]
        if adapter.revision and (
            self._numbers.setdefault(lora.lora_int_id, key) != key
            or (files != adapter.files and self._revision(lora) != adapter.revision)
        ):
            log.warning("adapter %r has changed, so its KV stays here until it is reloaded", key[0])
            adapter.revision = None
        adapter.files = files
        return adapter.revision and f"{lora.lora_name}@{adapter.revision}"

    def on_load(self, lora: Any) -> bool:
        """Note that the ranks have read it. Returns whether cached KV may be of older weights."""
        key = self._numbers[lora.lora_int_id] = lora.lora_name, lora.lora_path
        if stale := key in self._known and not (self.name(lora) and self._known[key].files):
            del self._known[key]
        self.name(lora)
        return stale

    def _revision(self, lora: Any) -> str | None:
        if vouched := self._vouched.pop(lora.lora_name, None):
            return vouched
        with suppress(OSError, ValueError, ConfigError):
            if weights := hash_weights(folder := _lora_folder(lora)):
                return f"{digest((folder / _LORA_CONFIG).read_text('latin-1'))}-{weights}"
        log.warning(
            "the scheduler cannot read adapter %r, so its KV stays here; mount its folder, or name "
            'its weights in the option "adapter_ids"',
            lora.lora_name,
        )
        return None


def _lora_folder(lora: Any) -> Path:
    """Return the path itself, or where the hub's client keeps that name."""
    if (path := Path(lora.lora_path).expanduser()).exists() or path.is_absolute():
        return path
    cached = try_to_load_from_cache(lora.lora_path, _LORA_CONFIG)
    return Path(cached).parent if isinstance(cached, str) else path


def _lora_files(lora: Any) -> object:
    with suppress(OSError, ValueError, ConfigError):
        return stamp_weights(folder := _lora_folder(lora)), (folder / _LORA_CONFIG).read_bytes()
    return None


class PromptBuilder:
    """Builds the cache identity of requests. One that has none is never transferred or stored."""

    def __init__(self, config: Any, loras: LoraNames) -> None:
        media = config.model_config.multimodal_config
        # With no cache of its own that needs hashes, vLLM only numbers the images.
        cached = config.cache_config.enable_prefix_caching
        self._hashes_media = not media or cached or media.mm_processor_cache_gb > 0
        self._loras = loras
        if not self._hashes_media:
            log.warning(
                "requests with images or audio will be computed here, since vLLM does not hash "
                "them; turn on prefix caching, or raise --mm-processor-cache-gb above 0"
            )

    def build(self, request: Any) -> Prompt | None:
        """Return None unless the request generates, and we can name all that its KV depends on."""
        if request.prompt_embeds is not None or request.resumable or not request.sampling_params:
            return None
        adapter = self._loras.name(request.lora_request)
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
