from kvtransfer.rpc.v1 import layout_pb2 as _layout_pb2
from kvtransfer.rpc.v1 import transport_pb2 as _transport_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Ticket(_message.Message):
    __slots__ = ("model", "prompt_digest", "tokens", "sources")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    PROMPT_DIGEST_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    model: str
    prompt_digest: bytes
    tokens: int
    sources: _containers.RepeatedCompositeFieldContainer[Source]
    def __init__(self, model: _Optional[str] = ..., prompt_digest: _Optional[bytes] = ..., tokens: _Optional[int] = ..., sources: _Optional[_Iterable[_Union[Source, _Mapping]]] = ...) -> None: ...

class Source(_message.Message):
    __slots__ = ("address", "incarnation", "lease", "ttl", "signature", "opening", "grows", "streams")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    TTL_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    OPENING_FIELD_NUMBER: _ClassVar[int]
    GROWS_FIELD_NUMBER: _ClassVar[int]
    STREAMS_FIELD_NUMBER: _ClassVar[int]
    address: str
    incarnation: bytes
    lease: bytes
    ttl: float
    signature: bytes
    opening: bool
    grows: bool
    streams: bool
    def __init__(self, address: _Optional[str] = ..., incarnation: _Optional[bytes] = ..., lease: _Optional[bytes] = ..., ttl: _Optional[float] = ..., signature: _Optional[bytes] = ..., opening: bool = ..., grows: bool = ..., streams: bool = ...) -> None: ...

class DescribeRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Description(_message.Message):
    __slots__ = ("incarnation", "layout", "blocks", "shortcut", "data", "pools")
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    SHORTCUT_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    POOLS_FIELD_NUMBER: _ClassVar[int]
    incarnation: bytes
    layout: _layout_pb2.Layout
    blocks: int
    shortcut: _transport_pb2.Shortcut
    data: _transport_pb2.DataPort
    pools: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, incarnation: _Optional[bytes] = ..., layout: _Optional[_Union[_layout_pb2.Layout, _Mapping]] = ..., blocks: _Optional[int] = ..., shortcut: _Optional[_Union[_transport_pb2.Shortcut, _Mapping]] = ..., data: _Optional[_Union[_transport_pb2.DataPort, _Mapping]] = ..., pools: _Optional[_Iterable[int]] = ...) -> None: ...

class ConnectRequest(_message.Message):
    __slots__ = ("transport", "named")
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    NAMED_FIELD_NUMBER: _ClassVar[int]
    transport: str
    named: bool
    def __init__(self, transport: _Optional[str] = ..., named: bool = ...) -> None: ...

class ConnectReply(_message.Message):
    __slots__ = ("endpoint",)
    ENDPOINT_FIELD_NUMBER: _ClassVar[int]
    endpoint: bytes
    def __init__(self, endpoint: _Optional[bytes] = ...) -> None: ...

class Reader(_message.Message):
    __slots__ = ("incarnation", "lease", "pull", "rank")
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    PULL_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    incarnation: bytes
    lease: bytes
    pull: bytes
    rank: int
    def __init__(self, incarnation: _Optional[bytes] = ..., lease: _Optional[bytes] = ..., pull: _Optional[bytes] = ..., rank: _Optional[int] = ...) -> None: ...

class ClaimRequest(_message.Message):
    __slots__ = ("reader", "readers", "model", "prompt_digest")
    READER_FIELD_NUMBER: _ClassVar[int]
    READERS_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    PROMPT_DIGEST_FIELD_NUMBER: _ClassVar[int]
    reader: Reader
    readers: int
    model: str
    prompt_digest: bytes
    def __init__(self, reader: _Optional[_Union[Reader, _Mapping]] = ..., readers: _Optional[int] = ..., model: _Optional[str] = ..., prompt_digest: _Optional[bytes] = ...) -> None: ...

class ClaimReply(_message.Message):
    __slots__ = ("tables", "watermark")
    TABLES_FIELD_NUMBER: _ClassVar[int]
    WATERMARK_FIELD_NUMBER: _ClassVar[int]
    tables: _containers.RepeatedScalarFieldContainer[bytes]
    watermark: Watermark
    def __init__(self, tables: _Optional[_Iterable[bytes]] = ..., watermark: _Optional[_Union[Watermark, _Mapping]] = ...) -> None: ...

class PieceRequest(_message.Message):
    __slots__ = ("reader", "start")
    READER_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    reader: Reader
    start: int
    def __init__(self, reader: _Optional[_Union[Reader, _Mapping]] = ..., start: _Optional[int] = ...) -> None: ...

class Piece(_message.Message):
    __slots__ = ("lease", "stop")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    lease: bytes
    stop: int
    def __init__(self, lease: _Optional[bytes] = ..., stop: _Optional[int] = ...) -> None: ...

class RenewRequest(_message.Message):
    __slots__ = ("reader", "seen", "wait")
    READER_FIELD_NUMBER: _ClassVar[int]
    SEEN_FIELD_NUMBER: _ClassVar[int]
    WAIT_FIELD_NUMBER: _ClassVar[int]
    reader: Reader
    seen: Watermark
    wait: float
    def __init__(self, reader: _Optional[_Union[Reader, _Mapping]] = ..., seen: _Optional[_Union[Watermark, _Mapping]] = ..., wait: _Optional[float] = ...) -> None: ...

class Watermark(_message.Message):
    __slots__ = ("tokens", "ahead", "layers")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    AHEAD_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    tokens: int
    ahead: int
    layers: int
    def __init__(self, tokens: _Optional[int] = ..., ahead: _Optional[int] = ..., layers: _Optional[int] = ...) -> None: ...

class Ack(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
