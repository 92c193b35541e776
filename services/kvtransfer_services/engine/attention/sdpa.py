"""torch's fused attention kernels, called by name: only so do they return the softmax's sum."""

import torch
from torch import Tensor
from torch.nn import functional

# Not -inf, so that a query which sees nothing of a piece gives it no weight, instead of NaN.
_HIDDEN = -30_000.0
# cuDNN plans each shape anew, so it gets only the few that every long prompt repeats.
_CUDNN_TOKENS = 1024
_aten = torch.ops.aten


def sdpa(
    queries: Tensor, keys: Tensor, values: Tensor, seen: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """The output, and the log of each query's sum. Tensors are [requests, heads, tokens, channels].

    A query attends to the keys that are `seen`, or without that, if `causal`, up to its own.
    """
    count, channels, causal = queries.shape[2], values.shape[3], causal and seen is None
    kernel = _kernel(queries, keys, values, masked=seen is not None)
    if kernel != "cudnn":  # The others want channels of one width.
        width = -(-max(keys.shape[3], channels) // 8) * 8
        queries, keys, values = (_widen(x, width) for x in (queries, keys, values))
    bias = None if seen is None else _bias(seen, queries)
    if kernel == "cpu":
        mixed, log_sum = _aten._scaled_dot_product_flash_attention_for_cpu(
            queries, keys, values, is_causal=causal, attn_mask=bias, scale=scale
        )
    elif kernel == "cudnn":
        mixed, log_sum, *_ = _aten._scaled_dot_product_cudnn_attention(
            queries, keys, values, None, True, is_causal=causal, scale=scale
        )
    elif kernel == "flash":
        mixed, log_sum, *_ = _aten._scaled_dot_product_flash_attention(
            queries, keys, values, is_causal=causal, scale=scale
        )
    else:
        if (group := queries.shape[1] // keys.shape[1]) > 1:
            keys, values = (x.repeat_interleave(group, dim=1) for x in (keys, values))
        mixed, log_sum, *_ = _aten._scaled_dot_product_efficient_attention(
            queries, keys, values, bias, True, is_causal=causal, scale=scale
        )
    return mixed[..., :channels], log_sum.flatten(2)[..., :count]


def _kernel(queries: Tensor, keys: Tensor, values: Tensor, masked: bool) -> str:
    """The fastest that takes these tensors."""
    if not queries.is_cuda:
        return "cpu"
    generation, _ = torch.cuda.get_device_capability(queries.device)
    if masked or queries.dtype == torch.float32 or generation < 8 or keys.shape[3] > 256:
        return "efficient"
    common = queries.shape[2] % _CUDNN_TOKENS == keys.shape[2] % _CUDNN_TOKENS == 0
    widths = (keys.shape[3], values.shape[3])
    tuned = generation >= 9 and widths in ((64, 64), (128, 128), (192, 128))
    return "cudnn" if common and tuned else "flash"


def _widen(x: Tensor, width: int) -> Tensor:
    return x if x.shape[3] == width else functional.pad(x, (0, width - x.shape[3]))


def _bias(seen: Tensor, queries: Tensor) -> Tensor:
    keys = seen.shape[3]
    aligned = queries.new_full((*seen.shape[:3], -(-keys // 16) * 16), _HIDDEN)
    return aligned[..., :keys].masked_fill_(seen, 0).expand(*queries.shape[:3], keys)
