from kvtransfer.rpc.v1 import connector_pb2 as _connector_pb2
from kvtransfer.rpc.v1 import worker_pb2 as _worker_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class VllmCall(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class EarlyOffer(_message.Message):
    __slots__ = ("call", "ticket", "tokens", "cached_tokens")
    CALL_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    call: str
    ticket: _connector_pb2.Ticket
    tokens: _containers.RepeatedScalarFieldContainer[int]
    cached_tokens: int
    def __init__(self, call: _Optional[str] = ..., ticket: _Optional[_Union[_connector_pb2.Ticket, _Mapping]] = ..., tokens: _Optional[_Iterable[int]] = ..., cached_tokens: _Optional[int] = ...) -> None: ...

class Handoffs(_message.Message):
    __slots__ = ("handoffs", "kv_seconds", "first_token_seconds", "progress")
    HANDOFFS_FIELD_NUMBER: _ClassVar[int]
    KV_SECONDS_FIELD_NUMBER: _ClassVar[int]
    FIRST_TOKEN_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    handoffs: _containers.RepeatedCompositeFieldContainer[_worker_pb2.Handoff]
    kv_seconds: float
    first_token_seconds: float
    progress: int
    def __init__(self, handoffs: _Optional[_Iterable[_Union[_worker_pb2.Handoff, _Mapping]]] = ..., kv_seconds: _Optional[float] = ..., first_token_seconds: _Optional[float] = ..., progress: _Optional[int] = ...) -> None: ...
