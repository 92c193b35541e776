"""Layouts, prompts and arrays to and from the wire. Decoding checks them."""

from dataclasses import fields

import numpy as np

from kvtransfer.errors import InvalidRequestError, LayoutError
from kvtransfer.keys import Prompt
from kvtransfer.layout import Group, Ints, KVLayout, Plane, Strides
from kvtransfer.plan import Watermark
from kvtransfer.rpc.v1 import connector_pb2, layout_pb2, worker_pb2

MAX_PLANES = 1 << 14
"""In one rank's layout. With the most ranks and tokens, this bounds a plan."""
_PLAIN = ("layer", "part", "dtype", "scale", "channels", "group", "tensor", "offset", "opaque")
"""The fields that a plane and its message have in the same form."""


def layout_to_proto(layout: KVLayout) -> layout_pb2.Layout:
    return layout_pb2.Layout(
        model=layout.model,
        groups=[layout_pb2.Group(**vars(group)) for group in layout.groups],
        planes=[_plane_to_proto(plane) for plane in layout.planes],
        replica=layout.replica,
        replicas=layout.replicas,
        config=layout.config,
    )


def layout_from_proto(message: layout_pb2.Layout) -> KVLayout:
    if (count := max(len(message.planes), len(message.groups))) > MAX_PLANES:
        raise LayoutError(f"a layout has {count:,} planes or groups; the most is {MAX_PLANES:,}")
    groups = tuple(_group_from_proto(group) for group in message.groups)
    planes = tuple(_plane_from_proto(plane) for plane in message.planes)
    return KVLayout(
        message.model,
        groups,
        planes,
        replica=message.replica,
        replicas=message.replicas,
        config=dict(message.config),
    )


def _group_from_proto(message: layout_pb2.Group) -> Group:
    values = {field.name: getattr(message, field.name) for field in fields(Group)}
    values["window"] = message.window or None
    return Group(**values)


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


def prompt_to_proto(prompt: Prompt) -> worker_pb2.Prompt:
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
