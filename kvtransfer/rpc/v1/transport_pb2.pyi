from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class LocalEndpoint(_message.Message):
    __slots__ = ("pid", "beacon", "segments", "tensors", "leases", "gpu", "pinnable")
    PID_FIELD_NUMBER: _ClassVar[int]
    BEACON_FIELD_NUMBER: _ClassVar[int]
    SEGMENTS_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    LEASES_FIELD_NUMBER: _ClassVar[int]
    GPU_FIELD_NUMBER: _ClassVar[int]
    PINNABLE_FIELD_NUMBER: _ClassVar[int]
    pid: int
    beacon: SharedFile
    segments: _containers.RepeatedCompositeFieldContainer[Segment]
    tensors: _containers.RepeatedCompositeFieldContainer[Placement]
    leases: LeaseTable
    gpu: str
    pinnable: bool
    def __init__(self, pid: _Optional[int] = ..., beacon: _Optional[_Union[SharedFile, _Mapping]] = ..., segments: _Optional[_Iterable[_Union[Segment, _Mapping]]] = ..., tensors: _Optional[_Iterable[_Union[Placement, _Mapping]]] = ..., leases: _Optional[_Union[LeaseTable, _Mapping]] = ..., gpu: _Optional[str] = ..., pinnable: bool = ...) -> None: ...

class LeaseTable(_message.Message):
    __slots__ = ("file", "bell")
    FILE_FIELD_NUMBER: _ClassVar[int]
    BELL_FIELD_NUMBER: _ClassVar[int]
    file: SharedFile
    bell: SharedFile
    def __init__(self, file: _Optional[_Union[SharedFile, _Mapping]] = ..., bell: _Optional[_Union[SharedFile, _Mapping]] = ...) -> None: ...

class SharedFile(_message.Message):
    __slots__ = ("fd", "name")
    FD_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    fd: int
    name: str
    def __init__(self, fd: _Optional[int] = ..., name: _Optional[str] = ...) -> None: ...

class Segment(_message.Message):
    __slots__ = ("file", "cuda_ipc", "private")
    FILE_FIELD_NUMBER: _ClassVar[int]
    CUDA_IPC_FIELD_NUMBER: _ClassVar[int]
    PRIVATE_FIELD_NUMBER: _ClassVar[int]
    file: SharedFile
    cuda_ipc: bytes
    private: Region
    def __init__(self, file: _Optional[_Union[SharedFile, _Mapping]] = ..., cuda_ipc: _Optional[bytes] = ..., private: _Optional[_Union[Region, _Mapping]] = ...) -> None: ...

class Region(_message.Message):
    __slots__ = ("address", "size")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    address: int
    size: int
    def __init__(self, address: _Optional[int] = ..., size: _Optional[int] = ...) -> None: ...

class Placement(_message.Message):
    __slots__ = ("segment", "offset")
    SEGMENT_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    segment: int
    offset: int
    def __init__(self, segment: _Optional[int] = ..., offset: _Optional[int] = ...) -> None: ...

class UcxEndpoint(_message.Message):
    __slots__ = ("metadata", "device", "tensors", "slots", "backend")
    METADATA_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    BACKEND_FIELD_NUMBER: _ClassVar[int]
    metadata: bytes
    device: int
    tensors: _containers.RepeatedScalarFieldContainer[int]
    slots: int
    backend: str
    def __init__(self, metadata: _Optional[bytes] = ..., device: _Optional[int] = ..., tensors: _Optional[_Iterable[int]] = ..., slots: _Optional[int] = ..., backend: _Optional[str] = ...) -> None: ...

class DataPort(_message.Message):
    __slots__ = ("port", "key", "curve_key", "native")
    PORT_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    CURVE_KEY_FIELD_NUMBER: _ClassVar[int]
    NATIVE_FIELD_NUMBER: _ClassVar[int]
    port: int
    key: bytes
    curve_key: bytes
    native: bool
    def __init__(self, port: _Optional[int] = ..., key: _Optional[bytes] = ..., curve_key: _Optional[bytes] = ..., native: bool = ...) -> None: ...

class ChunkRequest(_message.Message):
    __slots__ = ("id", "lease", "pull", "planes", "head_start", "head_stop", "starts", "counts", "transport", "landed", "encoding")
    ID_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    PULL_FIELD_NUMBER: _ClassVar[int]
    PLANES_FIELD_NUMBER: _ClassVar[int]
    HEAD_START_FIELD_NUMBER: _ClassVar[int]
    HEAD_STOP_FIELD_NUMBER: _ClassVar[int]
    STARTS_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    LANDED_FIELD_NUMBER: _ClassVar[int]
    ENCODING_FIELD_NUMBER: _ClassVar[int]
    id: int
    lease: bytes
    pull: bytes
    planes: bytes
    head_start: int
    head_stop: int
    starts: bytes
    counts: bytes
    transport: str
    landed: int
    encoding: Encoding
    def __init__(self, id: _Optional[int] = ..., lease: _Optional[bytes] = ..., pull: _Optional[bytes] = ..., planes: _Optional[bytes] = ..., head_start: _Optional[int] = ..., head_stop: _Optional[int] = ..., starts: _Optional[bytes] = ..., counts: _Optional[bytes] = ..., transport: _Optional[str] = ..., landed: _Optional[int] = ..., encoding: _Optional[_Union[Encoding, _Mapping]] = ...) -> None: ...

class Encoding(_message.Message):
    __slots__ = ("dtype", "channels", "scales")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    CHANNELS_FIELD_NUMBER: _ClassVar[int]
    SCALES_FIELD_NUMBER: _ClassVar[int]
    dtype: str
    channels: int
    scales: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, dtype: _Optional[str] = ..., channels: _Optional[int] = ..., scales: _Optional[_Iterable[float]] = ...) -> None: ...

class ChunkReply(_message.Message):
    __slots__ = ("id", "checksum", "reason")
    ID_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    id: int
    checksum: int
    reason: str
    def __init__(self, id: _Optional[int] = ..., checksum: _Optional[int] = ..., reason: _Optional[str] = ...) -> None: ...

class Shortcut(_message.Message):
    __slots__ = ("name", "key")
    NAME_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    name: str
    key: bytes
    def __init__(self, name: _Optional[str] = ..., key: _Optional[bytes] = ...) -> None: ...

class ShortcutCall(_message.Message):
    __slots__ = ("key", "method", "request")
    KEY_FIELD_NUMBER: _ClassVar[int]
    METHOD_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    key: bytes
    method: str
    request: bytes
    def __init__(self, key: _Optional[bytes] = ..., method: _Optional[str] = ..., request: _Optional[bytes] = ...) -> None: ...

class ShortcutReply(_message.Message):
    __slots__ = ("reply", "reason", "message")
    REPLY_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    reply: bytes
    reason: str
    message: str
    def __init__(self, reply: _Optional[bytes] = ..., reason: _Optional[str] = ..., message: _Optional[str] = ...) -> None: ...
