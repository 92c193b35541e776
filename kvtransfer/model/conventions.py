"""How an engine writes KV beyond what its layout shows, as the tags of a fingerprint. Pure.

Two engines may both be right, and still order a key's channels differently. The standard
conventions are vLLM's, so the tag that names them begins with "vllm-" in every engine. An engine
adds a tag `name=value` for each convention in which it departs from them.
"""

from collections.abc import Mapping

from kvtransfer.model.fingerprint import digest

HALVES, INTERLEAVED = "halves", "interleaved"
"""The orders of RoPE's channels: each is paired with the one half a head on, or with the next."""
_ROPE_ORDERS = {
    **dict.fromkeys(("llama", "mistral", "mixtral", "gpt_oss", "glm4_moe"), HALVES),
    **dict.fromkeys(("qwen2", "qwen2_moe", "qwen3", "qwen3_moe"), HALVES),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3", "deepseek_v32", "kimi_k2"), INTERLEAVED),
}
"""The standard order of each architecture whose code was compared between the engines."""

DEFAULT_OPTIONS: Mapping[str, object] = {
    "--hf-overrides": {},
    "--quantization": None,
    "--disable-sliding-window": False,
    "--model": "",
    "--load-format=dummy": False,
    "--mm-processor-kwargs": None,
    "--max-model-len": None,
}
"""The basic options that change KV, by vLLM's names and as vLLM has them when none is given."""


def options_tag(basic: Mapping[str, object], further: Mapping[str, str]) -> str:
    """Name the standard conventions under some options. `further` has only those in use.

    Stored entries are keyed by the tag, so an option that is not in use must leave it as it is.
    """
    return f"vllm-{digest([basic, further]) if further else digest(list(basic.values()))[:8]}"


def departures(
    model_type: str, engine: str, *, rope_order: str, rotates_indexer: bool, has_state: bool
) -> list[str]:
    """Return the tags of an engine that keeps such a model's KV in these ways."""
    standard = _ROPE_ORDERS.get(model_type)
    departs = {
        f"model_code={engine}": standard is None,
        f"rope_order={rope_order}": standard not in (None, rope_order),
        "indexer_rotation=hadamard": rotates_indexer,
        "state_position=after-last-token": has_state,
    }
    return [tag for tag, holds in departs.items() if holds]
