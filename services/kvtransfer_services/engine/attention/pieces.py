"""Attention over a context of any length, in a workspace of a fixed size.

The context is read from its pages a piece at a time. Each piece gives an output and the log of its
softmax's denominator, and those two are enough to merge it exactly with the pieces before it.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from kvtransfer_services.engine.attention.batch import Pattern, Segment

PIECE_TOKENS = 2048
# The score of a masked key. With -inf, a query that sees nothing of a piece would give NaN.
_MASKED = -30_000.0
# cuDNN plans each shape anew, so it gets only the few shapes that every long prompt repeats.
_CUDNN_TOKENS = 1024
_aten = torch.ops.aten

ReadKV = Callable[[Tensor], tuple[Tensor, Tensor]]
"""Returns the slots' keys and values, each [slots, heads, channels]."""


def attend(
    queries: Tensor, keys: Tensor, values: Tensor | int, segment: Segment, pattern: Pattern
) -> Tensor:
    """Attend queries [rows, heads, channels] to planes of the pool, in place.

    If `values` is a number, the values are that many of the keys' first channels.
    """
    if segment.single and queries.is_cuda:
        from kvtransfer_services.engine.attention.paged import attend_paged  # Needs Triton.

        return attend_paged(queries, keys, values, segment, pattern)

    def read(slots: Tensor) -> tuple[Tensor, Tensor]:
        gathered = keys.index_select(0, slots)
        return gathered, gathered if isinstance(values, int) else values.index_select(0, slots)

    mixed = attend_in_pieces(queries, read, segment, pattern)
    return mixed[..., :values] if isinstance(values, int) else mixed


def attend_in_pieces(queries: Tensor, read: ReadKV, segment: Segment, pattern: Pattern) -> Tensor:
    """Attend to the KV that `read` returns, a piece at a time, and merge the results."""
    parts = (
        _attend_piece(queries, read, segment, pattern, piece) for piece in _pieces(segment, pattern)
    )
    mixed, log_sum = next(parts)
    for part, part_log_sum in parts:
        mixed = mixed.float().lerp_(part.float(), (part_log_sum - log_sum).sigmoid()[..., None])
        log_sum = torch.logaddexp(log_sum, part_log_sum)
    mixed = mixed.to(queries.dtype)
    return mixed.flatten(1, 2) if segment.single else mixed[0].transpose(0, 1)


def _pieces(segment: Segment, pattern: Pattern) -> Iterator[range]:
    """Cut the context into pieces. A chunk is its own piece, so the rest need no causal mask."""
    stop = segment.stop if segment.single else segment.start
    for start in range(pattern.first(segment.start), stop, PIECE_TOKENS):
        yield range(start, min(start + PIECE_TOKENS, stop))
    if not segment.single:
        yield range(segment.start, segment.stop)


def _attend_piece(
    queries: Tensor, read: ReadKV, segment: Segment, pattern: Pattern, piece: range
) -> tuple[Tensor, Tensor]:
    slots = segment.slots[:, piece.start : piece.stop]
    keys, values = (x.unflatten(0, slots.shape).transpose(1, 2) for x in read(slots.flatten()))
    ahead, mask = piece.stop > segment.start + 1, None
    if piece.start < pattern.first_dense(segment.stop - 1) or (ahead and segment.single):
        positions = torch.arange(piece.start, piece.stop, device=slots.device)
        mask = pattern.sees(segment.positions, positions, heads=queries.shape[1])
    if not segment.single:
        return sdpa(queries.transpose(0, 1)[None], keys, values, mask, ahead, pattern.scale)
    # The heads that share a KV head pose as its queries, so that it is read only once.
    grouped = (*keys.shape[:2], -1)
    if mask is not None and mask.shape[1] > 1:
        mask = mask.view(*grouped, len(piece))
    return sdpa(queries.view(*grouped, queries.shape[2]), keys, values, mask, False, pattern.scale)


def sdpa(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """Return attention's output, and the log of each query's softmax sum.

    Tensors are [requests, heads, tokens, channels], and a `mask` overrides `causal`. It calls
    torch's fused kernels by name, since the public function does not return the sum.
    """
    count, channels, causal = queries.shape[2], values.shape[3], causal and mask is None
    kernel = _kernel(queries, keys, values, masked=mask is not None)
    if kernel != "cudnn":  # The other kernels need channels of one width.
        width = -(-max(keys.shape[3], channels) // 8) * 8
        queries, keys, values = (_widen(x, width) for x in (queries, keys, values))
    bias = None if mask is None else _bias(mask, queries)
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
    """Name the fastest kernel that takes these tensors."""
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


def _bias(mask: Tensor, queries: Tensor) -> Tensor:
    keys = mask.shape[3]
    aligned = queries.new_full((*mask.shape[:3], -(-keys // 16) * 16), _MASKED)
    return aligned[..., :keys].masked_fill_(mask, 0).expand(*queries.shape[:3], keys)
