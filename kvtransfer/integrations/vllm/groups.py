"""The kinds of cache group that vLLM declares: which tokens each keeps, or why it cannot move.

A kind is a manager's class, or before 0.36 a spec's. It goes by its exact class, since each
subclass frees or rewrites blocks in a way of its own.
"""

from dataclasses import replace
from typing import Any

from kvtransfer.errors import UnsupportedModelError
from kvtransfer.layout import Group, Sharding

_WHOLE = {"FullAttention", "MLAAttention"}
_SLIDING = {"SlidingWindow", "SlidingWindowMLA"}
_DRAFTED, _CHUNKED = "DFlashSlidingWindow", "ChunkedLocalAttention"
_RECURRENT, _RING = "Mamba", "CircularBuffer"
_REASONS = {
    "RSWA": "it frees blocks in the middle of a sequence",
    "SinkFullAttention": "it keeps blocks that belong to no token",
    "CrossAttention": "it holds an encoder's output, which no prompt's tokens name",
}


def specs_of(group: Any) -> dict[str, Any]:
    """Return each layer's spec by name. Later releases keep them in the group itself."""
    holder = group if hasattr(group, "manager_config") else group.kv_cache_spec
    specs = getattr(holder, "kv_cache_specs", dict.fromkeys(group.layer_names, holder))
    return {name: specs[name] for name in group.layer_names if name in specs}


def is_recurrent(spec: Any) -> bool:
    """Whether a state is a recurrent layer's, and not a ring of attention's rows."""
    return hasattr(spec, "mamba_type")


def group_of(group: Any, name: str, sharding: Sharding, rank: int) -> Group:
    """Describe one layer's rows, in the scheduler's blocks. A group's layers may differ."""
    spec = specs_of(group)[name]
    if manager := getattr(group, "manager_config", None):
        declared, policy, cacheable = manager.manager_cls, manager.params, group.prefix_cacheable
    else:
        declared, policy, cacheable = type(spec), spec, spec.prefix_cacheable
    kind = declared.__name__.removesuffix("Manager").removesuffix("Spec")
    if reason := _refusal(group, kind, spec, policy, cacheable):
        raise UnsupportedModelError(
            f"kvtransfer cannot move the cache of {name} ({declared.__name__}): {reason}"
        )
    if kind in (_RECURRENT, _RING):
        return Group(1, state=True)
    ours = Group(spec.block_size // spec.tokens_per_state, compression=spec.tokens_per_state)
    if kind in _SLIDING:
        ours = replace(ours, window=policy.sliding_window)
    elif kind == _DRAFTED:  # Its first draft comes after the prompt, and vLLM keeps no more.
        ours = replace(ours, window=policy.sliding_window - 1)
    elif kind == _CHUNKED:
        ours = replace(ours, chunk=policy.attention_chunk_size)
    if sharding.dcp == 1 or not spec.dcp_sharded:
        return ours
    dcp = sharding.dcp
    return replace(ours, interleave=sharding.interleave, ranks=dcp, rank=rank % dcp)


def _refusal(group: Any, kind: str, spec: Any, policy: Any, cacheable: bool) -> str | None:
    if group.host_resident or not group.enable_kv_transfer:
        return "vLLM keeps it in host memory, or out of transfers"
    if kind not in {*_WHOLE, *_SLIDING, _DRAFTED, _CHUNKED, _RECURRENT, _RING}:
        return _REASONS.get(kind, "it does not know which blocks that kind keeps")
    if kind == _RECURRENT:
        return None
    tokens = spec.tokens_per_state
    is_whole = isinstance(tokens, int) and tokens > 0 and spec.block_size % tokens == 0
    if not (is_whole and hasattr(spec, "num_kv_heads")):
        return "its rows do not each stand for a whole number of tokens"
    if tokens > 1 and kind not in _WHOLE | {_RING}:
        return "it is compressed, and also drops its older rows"
    if kind == _CHUNKED and policy.attention_chunk_size % spec.block_size:
        return "a cache hit could end before a chunk; choose a --block-size that divides the chunk"
    if not cacheable and kind not in _SLIDING | {_RING}:
        return "a prefix cache hit would leave a gap in it"
    return None
