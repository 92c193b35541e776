"""Layouts, prompts and arrays to and from the wire. Decoding checks them."""

from dataclasses import fields
from functools import cache
from typing import Any, TypeVar

import numpy as np

from kvtransfer.errors import InvalidRequestError, LayoutError
from kvtransfer.keys import Prompt, PromptLike
from kvtransfer.layout import Group, Ints, KVLayout, Plane, Strides
from kvtransfer.plan import Watermark
from kvtransfer.rpc.v1 import connector_pb2, layout_pb2, worker_pb2

MAX_PLANES = 1 << 14
"""In one rank's layout. With the most ranks and tokens, this bounds a plan."""
_PLAIN = ("layer", "part", "dtype", "scale", "channels", "group", "tensor", "offset", "opaque")
"""The fields that a plane and its message have in the same form."""

_Kind = TypeVar("_Kind")


def encode(kind: type[_Kind], value: Any, **given: object) -> _Kind:
    """Make a message from a dataclass with the same fields. `given` has those of another form."""
    return kind(**{each.name: getattr(value, each.name) for each in fields(value)} | given)


def decode(kind: type[_Kind], message: Any, **given: object) -> _Kind:
    """Do the reverse of `encode`. An optional field that is not set keeps its default."""
    for name, optional, is_map in _fields_of(message.DESCRIPTOR):
        if name not in given and (not optional or message.HasField(name)):
            given[name] = dict(getattr(message, name)) if is_map else getattr(message, name)
    return kind(**given)


@cache
def _fields_of(message: Any) -> list[tuple[str, bool, bool]]:
    """Read a message's descriptor once, since that takes longer than decoding does."""
    maps = [kind for kind in message.nested_types if kind.GetOptions().map_entry]
    return [(each.name, each.has_presence, each.message_type in maps) for each in message.fields]


def layout_to_proto(layout: KVLayout) -> layout_pb2.Layout:
    groups = [_group_to_proto(group) for group in layout.groups]
    planes = [_plane_to_proto(plane) for plane in layout.planes]
    return encode(layout_pb2.Layout, layout, groups=groups, planes=planes)


def layout_from_proto(message: layout_pb2.Layout) -> KVLayout:
    if (count := max(len(message.planes), len(message.groups))) > MAX_PLANES:
        raise LayoutError(f"a layout has {count:,} planes or groups; the most is {MAX_PLANES:,}")
    groups = tuple(_group_from_proto(group) for group in message.groups)
    planes = tuple(_plane_from_proto(plane) for plane in message.planes)
    return decode(KVLayout, message, groups=groups, planes=planes)


def _group_to_proto(group: Group) -> layout_pb2.Group:
    if group.chunk or group.compression > 1:
        return encode(layout_pb2.Group, group, block_size=0, slots=group.block_size)
    return encode(layout_pb2.Group, group, compression=None)


def _group_from_proto(message: layout_pb2.Group) -> Group:
    return Group(
        message.block_size or message.slots,
        interleave=message.interleave,
        ranks=message.ranks,
        rank=message.rank,
        window=message.window or None,
        state=message.state,
        chunk=message.chunk or None,
        compression=message.compression or 1,
    )


def _plane_to_proto(plane: Plane) -> layout_pb2.Plane:
    values = {name: getattr(plane, name) for name in _PLAIN}
    values |= {f"{axis}_stride": stride for axis, stride in plane.strides._asdict().items()}
    return layout_pb2.Plane(head_start=plane.heads.start, head_stop=plane.heads.stop, **values)


def _plane_from_proto(message: layout_pb2.Plane) -> Plane:
    return Plane(
        heads=range(message.head_start, message.head_stop),
        strides=Strides(*(getattr(message, f"{axis}_stride") for axis in Strides._fields)),
        **{name: getattr(message, name) for name in _PLAIN},
    )


def prompt_to_proto(prompt: PromptLike) -> worker_pb2.Prompt:
    prompt = Prompt.of(prompt)
    try:
        return worker_pb2.Prompt(
            tokens=prompt.tokens, salt=prompt.salt, adapter=prompt.adapter, media=prompt.media
        )
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(f"the prompt cannot be sent: {error}") from None


def prompt_from_proto(message: worker_pb2.Prompt) -> Prompt:
    return Prompt(message.tokens, salt=message.salt, adapter=message.adapter, media=message.media)


def watermark_to_proto(mark: Watermark) -> connector_pb2.Watermark:
    return connector_pb2.Watermark(tokens=mark.tokens, ahead=mark.ahead, layers=mark.layers)


def watermark_from_proto(message: connector_pb2.Watermark) -> Watermark:
    return Watermark(message.tokens, message.ahead, message.layers)


def ints_to_bytes(values: Ints) -> bytes:
    return values.astype("<i8", copy=False).tobytes()


def ints_from_bytes(data: bytes) -> Ints:
    if len(data) % 8:
        raise InvalidRequestError(f"an array of int64 cannot be {len(data)} bytes long")
    return np.frombuffer(data, "<i8").astype(np.int64)
