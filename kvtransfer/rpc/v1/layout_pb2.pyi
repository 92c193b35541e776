from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Layout(_message.Message):
    __slots__ = ("model", "groups", "planes", "replica", "replicas", "config")
    class ConfigEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    MODEL_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    PLANES_FIELD_NUMBER: _ClassVar[int]
    REPLICA_FIELD_NUMBER: _ClassVar[int]
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    model: str
    groups: _containers.RepeatedCompositeFieldContainer[Group]
    planes: _containers.RepeatedCompositeFieldContainer[Plane]
    replica: int
    replicas: int
    config: _containers.ScalarMap[str, str]
    def __init__(self, model: _Optional[str] = ..., groups: _Optional[_Iterable[_Union[Group, _Mapping]]] = ..., planes: _Optional[_Iterable[_Union[Plane, _Mapping]]] = ..., replica: _Optional[int] = ..., replicas: _Optional[int] = ..., config: _Optional[_Mapping[str, str]] = ...) -> None: ...

class Group(_message.Message):
    __slots__ = ("block_size", "interleave", "ranks", "rank", "window", "state", "chunk", "compression", "slots")
    BLOCK_SIZE_FIELD_NUMBER: _ClassVar[int]
    INTERLEAVE_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    COMPRESSION_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    block_size: int
    interleave: int
    ranks: int
    rank: int
    window: int
    state: bool
    chunk: int
    compression: int
    slots: int
    def __init__(self, block_size: _Optional[int] = ..., interleave: _Optional[int] = ..., ranks: _Optional[int] = ..., rank: _Optional[int] = ..., window: _Optional[int] = ..., state: bool = ..., chunk: _Optional[int] = ..., compression: _Optional[int] = ..., slots: _Optional[int] = ...) -> None: ...

class Plane(_message.Message):
    __slots__ = ("layer", "part", "dtype", "scale", "head_start", "head_stop", "channels", "group", "tensor", "offset", "block_stride", "slot_stride", "head_stride", "channel_stride", "opaque")
    LAYER_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SCALE_FIELD_NUMBER: _ClassVar[int]
    HEAD_START_FIELD_NUMBER: _ClassVar[int]
    HEAD_STOP_FIELD_NUMBER: _ClassVar[int]
    CHANNELS_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    BLOCK_STRIDE_FIELD_NUMBER: _ClassVar[int]
    SLOT_STRIDE_FIELD_NUMBER: _ClassVar[int]
    HEAD_STRIDE_FIELD_NUMBER: _ClassVar[int]
    CHANNEL_STRIDE_FIELD_NUMBER: _ClassVar[int]
    OPAQUE_FIELD_NUMBER: _ClassVar[int]
    layer: int
    part: str
    dtype: str
    scale: float
    head_start: int
    head_stop: int
    channels: int
    group: int
    tensor: int
    offset: int
    block_stride: int
    slot_stride: int
    head_stride: int
    channel_stride: int
    opaque: str
    def __init__(self, layer: _Optional[int] = ..., part: _Optional[str] = ..., dtype: _Optional[str] = ..., scale: _Optional[float] = ..., head_start: _Optional[int] = ..., head_stop: _Optional[int] = ..., channels: _Optional[int] = ..., group: _Optional[int] = ..., tensor: _Optional[int] = ..., offset: _Optional[int] = ..., block_stride: _Optional[int] = ..., slot_stride: _Optional[int] = ..., head_stride: _Optional[int] = ..., channel_stride: _Optional[int] = ..., opaque: _Optional[str] = ...) -> None: ...
