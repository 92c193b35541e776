"""All that SGLang's KV depends on, as a model's fingerprint and a request's prompt."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from huggingface_hub import constants
from sglang.srt.managers.req_types import MM_PAD_SHIFT_VALUE
from sglang.srt.runtime_context import get_device, get_model

from kvtransfer.client.values import SGLANG
from kvtransfer.errors import InvalidRequestError
from kvtransfer.integrations.sglang.plugin import STARTED
from kvtransfer.keys import Prompt
from kvtransfer.model import conventions
from kvtransfer.model.checkpoint import Checkpoint, loaded_files
from kvtransfer.model.fingerprint import Fields, digest, fields_of
from kvtransfer.model.weights import check_older

_PLAIN = {"auto", "sglang", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer"}
"""The values of an option that make no difference to the KV."""
_OPTIONS = (
    *("load_format", "model_impl", "model_config_parser", "decrypted_config_file"),
    *("modelopt_quant", "modelopt_checkpoint_restore_path", "quantize_and_serve"),
    *("rl_quant_profile", "custom_weight_loader", "training_free_loop", "inkling2_loop_num_passes"),
)
_SPEED_OPTIONS = {"enable_multithread_load", "num_threads"}


def identify(
    config: Any, model: Any, weights_id: str | None, has_state: bool
) -> tuple[str, Fields]:
    """Return the fingerprint of the model as SGLang loaded it, and the fields behind it."""
    args = get_model()
    checkpoint = Checkpoint.open(args.model_path, args.revision, weights_id)
    if constants.HF_HUB_OFFLINE:  # vLLM then takes a hub's name for its folder in the cache.
        checkpoint = replace(checkpoint, commit=None)
    basic = {**conventions.DEFAULT_OPTIONS, "--quantization": config.quantization}
    further = _further_options(config, has_state)
    modules = dict(model.named_modules(remove_duplicate=False))
    departures = conventions.departures(
        checkpoint.config["model_type"],
        SGLANG,
        rope_order=_rope_order(modules),
        rotates_indexer=any(map(_rotates_keys, modules.values())),
        has_state=has_state,
    )
    name = "+".join([checkpoint.fingerprint, conventions.options_tag(basic, further), *departures])
    if not checkpoint.commit:
        check_older(loaded_files(checkpoint.folder, weights=not weights_id), STARTED)
    used = fields_of({option: value for option, value in basic.items() if value})
    return name, fields_of(checkpoint.config) | used | further


def _further_options(config: Any, has_state: bool) -> dict[str, str]:
    """Return SGLang's own options that are in use. With any, it shares KV only with its like."""
    args, device = get_model(), get_device().device
    options = {name: getattr(args, name) for name in _OPTIONS}
    loader = args.model_loader_extra_config
    loader = json.loads(loader) if isinstance(loader, str) else loader or {}
    loader = {key: value for key, value in loader.items() if key not in _SPEED_OPTIONS}
    options |= {
        "json_model_override_args": json.loads(args.json_model_override_args),
        "model_loader_extra_config": loader and digest(loader),  # It may hold secrets.
        "context_length": "longrope" in config.hf_text_config.to_json_string()
        and config.context_len,
        "device": has_state and device != "cuda" and device,  # Its kernels may transpose a state.
    }
    used = {name: value for name, value in options.items() if value and str(value) not in _PLAIN}
    return fields_of({f"--{name.replace('_', '-')}": value for name, value in used.items()})


def _rope_order(modules: dict[str, Any]) -> str:
    """Return the order of the keys' RoPE channels. Both engines give an indexer the config's."""
    styles = {
        module.is_neox_style
        for name, module in modules.items()
        if name.endswith("self_attn.rotary_emb") and hasattr(module, "is_neox_style")
    }
    if len(styles) != 1:
        return "unknown"
    return conventions.HALVES if styles.pop() else conventions.INTERLEAVED


def _rotates_keys(module: Any) -> bool:
    """Whether it is an indexer that caches its keys after a Hadamard transform."""
    if not getattr(module, "apply_hadamard", False):
        return False
    return bool(module.fused_indexer_hadamard or not module.use_dsa_indexer_fusion)


def prompt_of(req: Any) -> Prompt | None:
    """Return what a request's ticket is bound to, or None if its KV depends on more.

    SGLang writes media into the tokens as 62-bit numbers. Here they are all one token.
    """
    if req.input_embeds is not None or req.positional_embed_overrides is not None:
        return None
    items = req.multimodal_inputs.mm_items if req.multimodal_inputs else ()
    tokens = req.origin_input_ids
    prompt = Prompt(
        [min(token, MM_PAD_SHIFT_VALUE) for token in tokens] if items else tokens,
        salt=req._user_cache_salt or "",
        adapter=req.extra_key or "",
        media=[item.cache_key.hex() for item in items],
    )
    try:
        return prompt if prompt.digest else None
    except InvalidRequestError:  # Raised in SGLang's scheduler, it would stop the engine.
        return None


def stored_prompt(keyed: Any, tokens: Sequence[int]) -> Prompt | None:
    """Return the store's name for the tokens of a request or of a radix key, if they are text."""
    is_text = len(tokens) and 0 <= min(tokens) <= max(tokens) < MM_PAD_SHIFT_VALUE
    if keyed.extra_key or not is_text:
        return None
    return Prompt(tokens, salt=keyed.cache_salt or "")
