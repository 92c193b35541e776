"""Rooms, in which the two legs of a request meet when its body can carry no ticket.

A router gives both legs one number, and gives decode the address that serves that room. Prefill
posts its ticket there, and later its first token.
"""

import itertools
import secrets
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue

import grpc

from kvtransfer.errors import (
    ConfigError,
    InvalidTicketError,
    KVTransferError,
    PeerUnavailableError,
)
from kvtransfer.native.leases import MAX_READERS
from kvtransfer.rpc.channel import dial
from kvtransfer.rpc.server import Service
from kvtransfer.rpc.status import typed_errors
from kvtransfer.rpc.trust import NEEDS_TOKEN, Address, Trust, method_token
from kvtransfer.rpc.v1 import rooms_pb2 as pb
from kvtransfer.rpc.v1.connector_pb2 import Ack
from kvtransfer.rpc.v1.rooms_pb2_grpc import RoomsStub

MAX_ROOMS = 1 << 14
"""How many rooms are kept. One that has failed stays, so that a late decode learns of it."""
_ROOMS = pb.DESCRIPTOR.services_by_name["Rooms"]

_Mailbox = SimpleQueue[pb.Delivery | None]
OnEvent = Callable[[pb.RoomEvent | KVTransferError], object]
"""Takes a room's next event, or the reason why none will come. Any thread may call it."""


@dataclass
class _Room:
    events: deque[pb.RoomEvent] = field(default_factory=partial(deque, maxlen=3))
    members: deque[tuple[_Mailbox, int]] = field(default_factory=partial(deque, maxlen=MAX_READERS))


class RoomService:
    """Keeps each room's events for its members. Safe to share among threads."""

    def __init__(self) -> None:
        self.service = Service(_ROOMS, self)
        self._rooms, self._lock = OrderedDict[int, _Room](), threading.Lock()
        self._mailboxes: dict[bytes, _Mailbox] = {}

    def _room(self, number: int) -> _Room:
        room = self._rooms.setdefault(number, _Room())
        self._rooms.move_to_end(number)
        if len(self._rooms) > MAX_ROOMS:
            self._rooms.popitem(last=False)
        return room

    def open(self, number: int) -> None:
        """Forget what an earlier request has left in a room."""
        with self._lock:
            self._room(number).events.clear()

    def post(self, event: pb.RoomEvent) -> None:
        with self._lock:
            room = self._room(event.room)
            room.events.append(event)
            for mailbox, member in room.members:
                mailbox.put(pb.Delivery(member=member, event=event))

    def close(self, number: int) -> None:
        with self._lock:
            self._rooms.pop(number, None)

    def Listen(self, request: pb.Listener, context: grpc.ServicerContext) -> Iterator[pb.Delivery]:
        mailbox = self._mailboxes[request.name] = _Mailbox()
        try:
            if context.add_callback(lambda: mailbox.put(None)):
                yield pb.Delivery()
                yield from iter(mailbox.get, None)
        finally:
            self._mailboxes.pop(request.name, None)

    def Join(self, request: pb.Member, context: object) -> Ack:
        if (mailbox := self._mailboxes.get(request.listener.name)) is None:
            raise PeerUnavailableError("the listener's stream has ended")
        with self._lock:
            room = self._room(request.room)
            room.members.append((mailbox, request.number))
            for event in room.events:
                mailbox.put(pb.Delivery(member=request.number, event=event))
        return Ack()

    def Post(self, request: pb.RoomEvent, context: object) -> Ack:
        self.post(request)
        return Ack()


class RoomClient:
    """Joins rooms, over one stream to each address that serves some. One thread may call it."""

    def __init__(self, trust: Trust, peer_timeout: float) -> None:
        self._trust, self._timeout, self._links = trust, peer_timeout, dict[Address, _Link]()

    def join(self, address: str, room: int, on_event: OnEvent) -> Callable[[], object]:
        """Follow a room without waiting, until the result is called."""
        try:
            peer = Address.parse(address)
        except ConfigError as error:
            raise InvalidTicketError(f"the request's bootstrap address is wrong: {error}") from None
        if not self._trust.allows(peer):
            raise InvalidTicketError(
                f"the request names {peer}, which is not loopback; {NEEDS_TOKEN}"
            )
        if peer not in self._links or self._links[peer].error:
            self._links = {each: link for each, link in self._links.items() if not link.error}
            self._links[peer] = _Link(peer, self._trust, self._timeout)
        return self._links[peer].join(room, on_event)

    def close(self) -> None:
        for link in self._links.values():
            link.close()


class _Link:
    """One stream of deliveries. When it breaks, all of its members fail."""

    def __init__(self, address: Address, trust: Trust, timeout: float) -> None:
        self._address, self._trust, self._timeout = address, trust, timeout
        self._channel = dial(address, trust, timeout)
        self._stub = RoomsStub(self._channel)
        self._listener = pb.Listener(name=secrets.token_bytes(16))
        self._members, self._numbers = dict[int, OnEvent](), itertools.count(1)
        self._joins, self._listens = ThreadPoolExecutor(1, "kvtransfer-join"), threading.Event()
        self._stream = self._stub.Listen(self._listener, metadata=self._metadata("Listen"))
        self.error: KVTransferError | None = None
        self.close = self._stream.cancel
        threading.Thread(target=self._listen, name="kvtransfer-rooms", daemon=True).start()

    def _metadata(self, method: str) -> list[tuple[str, str]]:
        """A request named the address, so whoever listens there must not learn our token."""
        path = f"/{_ROOMS.full_name}/{method}"
        tokens = self._trust.tokens[:1]
        return [("authorization", f"Bearer {method_token(each, path)}") for each in tokens]

    def join(self, room: int, on_event: OnEvent) -> Callable[[], object]:
        member = pb.Member(listener=self._listener, number=next(self._numbers), room=room)
        self._members[member.number] = on_event
        self._joins.submit(self._join, member, on_event)
        return partial(self._members.pop, member.number, None)

    def _join(self, member: pb.Member, on_event: OnEvent) -> None:
        self._listens.wait()
        try:
            if self.error:
                raise self.error
            with typed_errors(self._address):
                self._stub.Join(member, timeout=self._timeout, metadata=self._metadata("Join"))
        except KVTransferError as error:
            on_event(error)

    def _listen(self) -> None:
        try:
            with typed_errors(self._address):
                for delivery in self._stream:
                    self._listens.set()
                    if on_event := self._members.get(delivery.member):
                        on_event(delivery.event)
            raise PeerUnavailableError(f"{self._address} has stopped")
        except KVTransferError as error:
            self.error = error
        self._listens.set()
        for on_event in self._members.copy().values():
            on_event(self.error)
