"""What a recurrent layer keeps inside its page, and how TP shards that.

A page has the convolution's last inputs, and then the temporal state. TP shards each piece of the
convolution by itself, so a rank holds its slice of q, then of k, then of v. Each piece is a plane
whose heads are its channels, and whose channels are its past inputs. Strides then express both of
vLLM's orders.
"""

from typing import Any, NamedTuple

from torch import Tensor
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

from kvtransfer.integrations.vllm.pages import Layer, Piece
from kvtransfer.layout import Sharding, Strides, dtype_name

_KERNEL_SIZES = "conv_kernel_size", "conv_size", "L_cache"


class _Component(NamedTuple):
    """A part of a state that TP shards by itself."""

    view: Tensor
    """`[blocks, heads, channels]`."""
    shards: int | None = None
    """How many distinct shards it has, if beyond so many ranks neighbours hold copies."""


def pieces_of_state(layer: Layer, sharding: Sharding, rank: int) -> list[tuple[Piece, range]]:
    """Return each piece of a page with its heads, or none if vLLM does not say how it shards."""
    spec, pieces = layer.spec, []
    read = _declared if hasattr(spec, "component_specs") else _implied
    for name, (view, shards) in ({} if spec.tp_replicated else read(layer)).items():
        _, heads, channels = view.shape
        if name.startswith("conv/"):
            channels = min(channels, _history(layer.module) or channels)
        block, head, channel = (stride * view.itemsize for stride in view.stride())
        offset, strides = view.data_ptr() - layer.view.data_ptr(), Strides(block, 0, head, channel)
        first = sharding.heads(rank, min(shards or sharding.tp, sharding.tp), dcp=1).start * heads
        piece = Piece(name, dtype_name(view.dtype), channels, offset, strides)
        pieces.append((piece, range(first, first + heads)))
    return pieces


def order_of_state(layer: Layer) -> str:
    """Name all that might decide how a state is arranged."""
    dtypes = [str(each).removeprefix("torch.") for each in layer.spec.dtypes]
    return f"{list(layer.spec.shapes)} of {dtypes} in {'DS' if is_conv_state_dim_first() else 'SD'}"


def _history(module: Any) -> int | None:
    """Return how many past inputs a convolution needs. The rows after those are for drafts."""
    sizes = (getattr(module, name) for name in _KERNEL_SIZES if hasattr(module, name))
    return next((size - 1 for size in sizes), None)


def _declared(layer: Layer) -> dict[str, _Component]:
    """Return the components that a spec names, as it does from 0.36 on."""
    spec, components = layer.spec, {}
    if not spec.component_specs:
        return {}
    dtypes = dict(zip(spec.components, spec.dtypes, strict=True))
    for name, raw in spec.slice_for_tp_transfer(layer.view).items():
        path, part = name.split("/"), spec
        for step in path:
            part = part.components[step]
        view = raw.view(dtypes[path[0]])
        if min(view.shape[2:]) > 1:  # No one stride would step through its channels.
            return {}
        components[name] = _Component(view.flatten(2), part.max_tp_shards)
    return components


def _implied(layer: Layer) -> dict[str, _Component]:
    """Return the same components in an earlier release, which gives only a kind and shapes."""
    match layer.spec.mamba_type.name, layer.module.kv_cache:
        case "LINEAR", [temporal]:
            return {"temporal": _Component(temporal.flatten(2))}
        case "SHORT_CONV", [conv]:
            return {"conv/conv": _Component(_by_channel(conv))}
        case "MAMBA2" | "GDN_ATTN" as kind, [conv, temporal]:
            conv, values = _by_channel(conv), temporal.shape[1] * temporal.shape[2]
            rest = (conv.shape[1] - values) // 2
            if kind == "MAMBA2":
                groups = layer.module.norm.n_groups  # The layer's own count includes the copies.
                sizes = {"x": (values, None), "B": (rest, groups), "C": (rest, groups)}
            else:
                sizes = {"q": (rest, None), "k": (rest, None), "v": (values, None)}
            views = conv.split([size for size, _ in sizes.values()], dim=1)
            return {
                f"conv/{name}": _Component(view, shards)
                for (name, (_, shards)), view in zip(sizes.items(), views, strict=True)
            } | {"temporal": _Component(temporal.flatten(2))}
    return {}


def _by_channel(conv: Tensor) -> Tensor:
    return conv if is_conv_state_dim_first() else conv.transpose(1, 2)
