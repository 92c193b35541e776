from kvtransfer.rpc.v1 import connector_pb2 as _connector_pb2
from kvtransfer.rpc.v1 import worker_pb2 as _worker_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class LookupRequest(_message.Message):
    __slots__ = ("keys", "form")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    FORM_FIELD_NUMBER: _ClassVar[int]
    keys: bytes
    form: bytes
    def __init__(self, keys: _Optional[bytes] = ..., form: _Optional[bytes] = ...) -> None: ...

class LookupReply(_message.Message):
    __slots__ = ("tokens",)
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    tokens: int
    def __init__(self, tokens: _Optional[int] = ...) -> None: ...

class PutRequest(_message.Message):
    __slots__ = ("form", "prompt", "ticket")
    FORM_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    form: bytes
    prompt: _worker_pb2.Prompt
    ticket: _connector_pb2.Ticket
    def __init__(self, form: _Optional[bytes] = ..., prompt: _Optional[_Union[_worker_pb2.Prompt, _Mapping]] = ..., ticket: _Optional[_Union[_connector_pb2.Ticket, _Mapping]] = ...) -> None: ...

class PutReply(_message.Message):
    __slots__ = ("tokens",)
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    tokens: int
    def __init__(self, tokens: _Optional[int] = ...) -> None: ...

class GetRequest(_message.Message):
    __slots__ = ("form", "prompt", "start", "streams")
    FORM_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    STREAMS_FIELD_NUMBER: _ClassVar[int]
    form: bytes
    prompt: _worker_pb2.Prompt
    start: int
    streams: bool
    def __init__(self, form: _Optional[bytes] = ..., prompt: _Optional[_Union[_worker_pb2.Prompt, _Mapping]] = ..., start: _Optional[int] = ..., streams: bool = ...) -> None: ...

class GetReply(_message.Message):
    __slots__ = ("ticket", "shared")
    TICKET_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    ticket: _connector_pb2.Ticket
    shared: int
    def __init__(self, ticket: _Optional[_Union[_connector_pb2.Ticket, _Mapping]] = ..., shared: _Optional[int] = ...) -> None: ...

class DeleteRequest(_message.Message):
    __slots__ = ("keys", "form", "kept")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    FORM_FIELD_NUMBER: _ClassVar[int]
    KEPT_FIELD_NUMBER: _ClassVar[int]
    keys: bytes
    form: bytes
    kept: bytes
    def __init__(self, keys: _Optional[bytes] = ..., form: _Optional[bytes] = ..., kept: _Optional[bytes] = ...) -> None: ...

class StatsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class TierStats(_message.Message):
    __slots__ = ("entries", "bytes", "limit_bytes", "hits", "errors")
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    LIMIT_BYTES_FIELD_NUMBER: _ClassVar[int]
    HITS_FIELD_NUMBER: _ClassVar[int]
    ERRORS_FIELD_NUMBER: _ClassVar[int]
    entries: int
    bytes: int
    limit_bytes: int
    hits: int
    errors: int
    def __init__(self, entries: _Optional[int] = ..., bytes: _Optional[int] = ..., limit_bytes: _Optional[int] = ..., hits: _Optional[int] = ..., errors: _Optional[int] = ...) -> None: ...

class StoreStats(_message.Message):
    __slots__ = ("tiers", "misses", "leases")
    class TiersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: TierStats
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[TierStats, _Mapping]] = ...) -> None: ...
    TIERS_FIELD_NUMBER: _ClassVar[int]
    MISSES_FIELD_NUMBER: _ClassVar[int]
    LEASES_FIELD_NUMBER: _ClassVar[int]
    tiers: _containers.MessageMap[str, TierStats]
    misses: int
    leases: int
    def __init__(self, tiers: _Optional[_Mapping[str, TierStats]] = ..., misses: _Optional[int] = ..., leases: _Optional[int] = ...) -> None: ...

class ListRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListReply(_message.Message):
    __slots__ = ("models",)
    MODELS_FIELD_NUMBER: _ClassVar[int]
    models: _containers.RepeatedCompositeFieldContainer[StoredModel]
    def __init__(self, models: _Optional[_Iterable[_Union[StoredModel, _Mapping]]] = ...) -> None: ...

class StoredModel(_message.Message):
    __slots__ = ("fingerprint", "tiers", "pinned_bytes")
    class TiersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: TierUsage
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[TierUsage, _Mapping]] = ...) -> None: ...
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    TIERS_FIELD_NUMBER: _ClassVar[int]
    PINNED_BYTES_FIELD_NUMBER: _ClassVar[int]
    fingerprint: str
    tiers: _containers.MessageMap[str, TierUsage]
    pinned_bytes: int
    def __init__(self, fingerprint: _Optional[str] = ..., tiers: _Optional[_Mapping[str, TierUsage]] = ..., pinned_bytes: _Optional[int] = ...) -> None: ...

class TierUsage(_message.Message):
    __slots__ = ("entries", "bytes")
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    entries: int
    bytes: int
    def __init__(self, entries: _Optional[int] = ..., bytes: _Optional[int] = ...) -> None: ...

class ClearRequest(_message.Message):
    __slots__ = ("fingerprint",)
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    fingerprint: str
    def __init__(self, fingerprint: _Optional[str] = ...) -> None: ...

class PinRequest(_message.Message):
    __slots__ = ("form", "fingerprint", "prompt", "unpin")
    FORM_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    UNPIN_FIELD_NUMBER: _ClassVar[int]
    form: bytes
    fingerprint: str
    prompt: _worker_pb2.Prompt
    unpin: bool
    def __init__(self, form: _Optional[bytes] = ..., fingerprint: _Optional[str] = ..., prompt: _Optional[_Union[_worker_pb2.Prompt, _Mapping]] = ..., unpin: bool = ...) -> None: ...

class PinReply(_message.Message):
    __slots__ = ("tokens",)
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    tokens: int
    def __init__(self, tokens: _Optional[int] = ...) -> None: ...
