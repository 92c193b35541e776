"""The same unary calls as over gRPC, over a Unix socket, for peers on one host.

A gRPC call crosses several threads on each side, and waking each takes longer than the call's
work. Two such calls would take longer than a GPU needs to copy a whole prompt's KV.
"""

import hmac
import os
import secrets
import socket
import struct
import sys
import threading
from contextlib import suppress

from google.protobuf import message_factory
from google.protobuf.message import DecodeError, Message

from kvtransfer.errors import KVTransferError, PeerUnavailableError
from kvtransfer.rpc.channel import MAX_MESSAGE_BYTES
from kvtransfer.rpc.server import Service
from kvtransfer.rpc.status import from_reason
from kvtransfer.rpc.v1 import transport_pb2 as pb

SUPPORTED = sys.platform == "linux"

_PREFIX = "\0kvtransfer-"
_MAX_CALL_BYTES = 1 << 16
_MAX_CONNECTIONS = 1024


def _send(connection: socket.socket, message: Message) -> None:
    data = message.SerializeToString()
    connection.sendall(len(data).to_bytes(4, "little") + data)


def _receive(connection: socket.socket, limit: int) -> bytes:
    """Read one message. Calls and replies alternate, so no read can run into the next."""
    data, wanted = bytearray(), 4
    while len(data) < wanted:
        piece = connection.recv(1 << 16)
        data += piece
        wanted = 4 + int.from_bytes(data[:4], "little")
        if not piece or wanted > limit:
            raise ConnectionError("the connection ended" if not piece else "a message is too long")
    return bytes(data[4:])


def _same_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return bool(struct.unpack("iII", credentials)[1] == os.geteuid())


class ShortcutServer:
    """Serves a gRPC service's unary calls on a Unix socket, to this user's processes only."""

    def __init__(self, service: Service) -> None:
        self.endpoint = pb.Shortcut(name=secrets.token_hex(16), key=secrets.token_bytes(16))
        self._methods = {
            method.name: (
                message_factory.GetMessageClass(method.input_type),
                getattr(service.servicer, method.name),
            )
            for method in service.descriptor.methods
        }
        self._connections: set[socket.socket] = set()
        self._closed, self._listener = threading.Event(), socket.socket(socket.AF_UNIX)
        self._listener.bind(_PREFIX + self.endpoint.name)
        self._listener.listen(_MAX_CONNECTIONS)
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def _accept(self) -> None:
        with self._listener:
            while not self._closed.is_set():
                try:
                    connection, _ = self._listener.accept()
                except OSError:  # It is closing, or out of descriptors for the moment.
                    self._closed.wait(0.1)
                    continue
                if len(self._connections) < _MAX_CONNECTIONS and _same_user(connection):
                    self._connections.add(connection)
                    with suppress(RuntimeError):  # No thread can start.
                        threading.Thread(target=self._serve, args=[connection], daemon=True).start()
                        continue
                    self._connections.discard(connection)
                connection.close()

    def _serve(self, connection: socket.socket) -> None:
        try:
            with suppress(OSError, DecodeError), connection:
                while True:
                    call = pb.ShortcutCall.FromString(_receive(connection, _MAX_CALL_BYTES))
                    trusted = hmac.compare_digest(call.key, self.endpoint.key)
                    if not trusted or call.method not in self._methods:
                        return
                    _send(connection, self._answer(call))
        finally:
            self._connections.discard(connection)

    def _answer(self, call: pb.ShortcutCall) -> pb.ShortcutReply:
        kind, serve = self._methods[call.method]
        try:
            reply = serve(kind.FromString(call.request), None)
        except KVTransferError as error:
            return pb.ShortcutReply(reason=error.reason, message=str(error))
        return pb.ShortcutReply(reply=reply.SerializeToString())

    def close(self) -> None:
        self._closed.set()
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._acceptor.join(1)
        for connection in list(self._connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class ShortcutClient:
    """Calls a `ShortcutServer`, with a connection per call. Raises OSError on another host."""

    def __init__(self, endpoint: pb.Shortcut, peer: object) -> None:
        self._name, self._key, self._peer = endpoint.name, endpoint.key, peer
        self._idle = [self._connect()]

    def _connect(self) -> socket.socket:
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.settimeout(1)
            connection.connect(_PREFIX + self._name)
            if not _same_user(connection):  # Anyone can take the name once its owner has died.
                raise PermissionError("the socket belongs to another user")
        except OSError:
            connection.close()
            raise
        return connection

    def call(self, method: str, request: Message, timeout: float) -> bytes:
        call = pb.ShortcutCall(key=self._key, method=method, request=request.SerializeToString())
        connection = None
        with suppress(IndexError):
            connection = self._idle.pop()
        try:
            connection = connection or self._connect()
            connection.settimeout(timeout)
            _send(connection, call)
            reply = pb.ShortcutReply.FromString(_receive(connection, MAX_MESSAGE_BYTES))
        except (OSError, DecodeError) as error:
            if connection is not None:
                connection.close()  # A late reply must not answer the next call.
            silent = isinstance(error, TimeoutError)
            how = "did not answer in time" if silent else f"is unavailable: {error}"
            raise PeerUnavailableError(f"{self._peer} {how}") from None
        self._idle.append(connection)
        if reply.reason:
            raise from_reason(reply.reason, reply.message)
        return reply.reply

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()
