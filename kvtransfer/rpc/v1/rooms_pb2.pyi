from kvtransfer.rpc.v1 import connector_pb2 as _connector_pb2
from kvtransfer.rpc.v1 import worker_pb2 as _worker_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Listener(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: bytes
    def __init__(self, name: _Optional[bytes] = ...) -> None: ...

class Member(_message.Message):
    __slots__ = ("listener", "number", "room")
    LISTENER_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    ROOM_FIELD_NUMBER: _ClassVar[int]
    listener: Listener
    number: int
    room: int
    def __init__(self, listener: _Optional[_Union[Listener, _Mapping]] = ..., number: _Optional[int] = ..., room: _Optional[int] = ...) -> None: ...

class Delivery(_message.Message):
    __slots__ = ("member", "event")
    MEMBER_FIELD_NUMBER: _ClassVar[int]
    EVENT_FIELD_NUMBER: _ClassVar[int]
    member: int
    event: RoomEvent
    def __init__(self, member: _Optional[int] = ..., event: _Optional[_Union[RoomEvent, _Mapping]] = ...) -> None: ...

class RoomEvent(_message.Message):
    __slots__ = ("room", "ticket", "first_token", "failure")
    ROOM_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    FIRST_TOKEN_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    room: int
    ticket: _connector_pb2.Ticket
    first_token: FirstToken
    failure: str
    def __init__(self, room: _Optional[int] = ..., ticket: _Optional[_Union[_connector_pb2.Ticket, _Mapping]] = ..., first_token: _Optional[_Union[FirstToken, _Mapping]] = ..., failure: _Optional[str] = ...) -> None: ...

class FirstToken(_message.Message):
    __slots__ = ("token", "logprobs", "cached_tokens", "metadata")
    class MetadataEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    token: int
    logprobs: _worker_pb2.Logprobs
    cached_tokens: int
    metadata: _containers.ScalarMap[str, bytes]
    def __init__(self, token: _Optional[int] = ..., logprobs: _Optional[_Union[_worker_pb2.Logprobs, _Mapping]] = ..., cached_tokens: _Optional[int] = ..., metadata: _Optional[_Mapping[str, bytes]] = ...) -> None: ...
