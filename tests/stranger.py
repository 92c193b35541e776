"""Callers that are not our own clients."""

import socket
import threading
from contextlib import closing, contextmanager, suppress

import zmq
from zmq.utils.monitor import recv_monitor_message

from kvtransfer import Trust
from kvtransfer.connector.reader.connections import SourceChannel
from kvtransfer.rpc.trust import Address
from kvtransfer.rpc.v1 import connector_pb2 as pb
from kvtransfer.transport.chunks.connection import DataClient, DataConnection
from kvtransfer.transport.progress import Loop


def described(connector, trust=None):
    address = Address.parse(connector.address)
    with closing(SourceChannel(address, trust or Trust(), timeout=30)) as channel:
        return channel.call("Describe", pb.DescribeRequest())


@contextmanager
def data_connection(port, timeout=300):
    """A reader's connection to a data port, which is not open yet."""
    with closing(Loop(lambda: None)) as loop, closing(DataClient(loop, 1, timeout)) as client:
        connection = DataConnection(client, "127.0.0.1", port, encrypts=False)
        try:
            yield connection
        finally:
            loop.close()
            connection.close()


class Stranger:
    """A bare ZMQ socket on a data port."""

    def __init__(self, port, password=None):
        self._context = zmq.Context()
        self.socket = self._context.socket(zmq.DEALER)
        if password:
            self.socket.plain_username, self.socket.plain_password = b"reader", password
        endings = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        self._events = self.socket.get_monitor_socket(endings)
        self.socket.connect(f"tcp://127.0.0.1:{port}")

    def was_refused(self):
        """Whether the next thing to happen is that the connection ends."""
        assert self._events.poll(60_000)
        return recv_monitor_message(self._events)["event"] == zmq.EVENT_DISCONNECTED

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.disable_monitor()
        self._context.destroy(linger=0)


@contextmanager
def relayed(target, change):
    """A port that relays one connection. `change(data, offset)` may edit what the target sends."""

    def relay(src, dst, change):
        offset = 0
        with suppress(OSError):
            while data := bytearray(src.recv(1 << 16)):
                change(data, offset)
                offset += len(data)
                dst.sendall(data)

    def serve():
        with listener.accept()[0] as near, socket.create_connection(target) as far:
            threading.Thread(target=relay, args=(far, near, change), daemon=True).start()
            relay(near, far, lambda *_: None)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield Address(*listener.getsockname())


def tap_data_connections(monkeypatch, opened, change):
    """Relay every connection to a data port from now on. Returns the list of their sockets."""
    tapped = []

    def through_relay(connection, socket):
        relay = opened(relayed((connection.address.host, connection.address.port), change))
        tapped.append(socket)
        socket.connect(f"tcp://{relay}")

    monkeypatch.setattr(DataConnection, "_dial", through_relay)
    return tapped
