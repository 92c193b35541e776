"""The wires under the real transports. They delay, drop, duplicate and damage what they carry.

Whatever is on its way lands, whether or not its pull has been cancelled or its sender has died.
"""

import ctypes
from collections import Counter, deque
from contextlib import closing
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
from greenlet import getcurrent

from kvtransfer.errors import KVTransferError, PeerUnavailableError
from tests.simulation import clock

TIMEOUT = 1.5
"""Every peer's, and the lease's."""


class Network:
    def __init__(self, faults):
        """Each message meets each fault with the probability `faults`."""
        global current
        current = self
        self.faults, self.host = faults, clock.Host("network")
        self.ports, self.confirmed, self.seen = {}, set(), Counter()
        self.hook = lambda what: None

    def point(self, what):
        """A step of the protocol, at which a scenario may strike."""
        clock.current.note(what)
        self.hook(what)

    def strikes(self, fault):
        if struck := clock.current.random.random() < self.faults:
            clock.current.note(fault)
            self.seen[fault] += 1
        return struck

    def travel(self):
        clock.current.sleep(clock.current.random.uniform(0, 4 if self.strikes("delay") else 0.01))

    def send(self, deliver):
        def carry():
            self.travel()
            deliver()

        for _ in range(0 if self.strikes("drop") else 1 + self.strikes("duplicate")):
            clock.current.spawn(carry, self.host)


current: Network = None


# gRPC.


class Server:
    def __init__(self, listen, trust, services):
        self.port, self.host, self.leases = listen.port, getcurrent().host, services[0].servicer

    def start(self):
        current.ports[self.port] = self

    def stop(self):
        """Nothing here is closed, but only killed."""


@dataclass
class Channel:
    port: int

    def unary_unary(self, path, **_):
        return lambda request, timeout, metadata: self._call(path.split("/")[-1], request, timeout)

    def close(self):
        pass

    def _call(self, method, request, timeout):
        replies = []

        def serve(server):
            current.point(f"{method} arrives")
            try:
                reply = getattr(server.leases, method)(request, None)
                if method == "Confirm":
                    current.confirmed.add((request.lease, request.rank))
            except KVTransferError as error:
                reply = error
            current.point(f"{method} is answered: {type(reply).__name__}")
            current.send(lambda: replies.append(reply))

        def arrive():
            server = current.ports[self.port]
            clock.current.spawn(lambda: serve(server), server.host)

        current.send(arrive)
        if not clock.current.wait(lambda: replies, timeout):
            raise PeerUnavailableError(f"port {self.port} did not answer in time")
        if isinstance(replies[0], Exception):
            raise replies[0]
        return replies[0]


class Stream:
    """A streaming call. It is the server's context too, which hears late of a cancellation."""

    def __init__(self, node, method, request):
        self.events, self.ended, self.error = [], False, None
        self._host, self._callbacks, self._active = node.host, [], True
        service = node.worker.service
        clock.current.spawn(lambda: self._serve(getattr(service, method), request), node.host)

    def _serve(self, method, request):
        current.travel()
        try:
            with closing(method(request, self)) as events:
                for event in events:
                    if not self._active:
                        break
                    self.events.append(event)
                    clock.current.preempt()
        except KVTransferError as error:
            self.error = error
        self.ended = True
        self._end()

    def _end(self):
        self._active = False
        while self._callbacks:
            self._callbacks.pop(0)()

    def wait(self, enough=lambda: False):
        clock.current.wait(lambda: enough() or self.ended or self._host.dead)

    def cancel(self, at_once=False):
        clock.current.spawn(lambda: (at_once or current.travel(), self._end()), self._host)

    def peer(self):
        return "router"

    def add_callback(self, callback):
        if self._active:
            self._callbacks.append(callback)
        return self._active


# ZMQ.


class Frame(np.ndarray):
    """It is read only when it leaves, as ZMQ sends without a copy."""

    def __new__(cls, data, track=False):
        frame = np.frombuffer(data, np.uint8).view(cls)
        frame.tracker, frame.buffer = SimpleNamespace(done=False), memoryview(data)
        frame.bytes = bytes(data)
        return frame


class Socket:
    def __init__(self):
        self.inbox, self.outbox, self.replies, self.lanes = deque(), deque(), deque(), {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self, linger=0):
        pass

    def bind(self, url):
        self.url = url
        current.ports[int(url.rpartition(":")[2])] = self

    def getsockopt_string(self, _):
        return self.url

    def connect(self, port):
        self.server, self.name = current.ports[port], clock.current.random.randbytes(8)
        self.server.lanes[self.name] = self

    def send(self, data, flags=0):
        _carry(self.outbox, [data], lambda sent: self.server.inbox.append([self.name, *sent]))

    def send_multipart(self, frames):
        lane = self.lanes[frames[0]]
        _carry(lane.replies, frames[1:], lambda sent: lane.inbox.append([*map(Frame, sent)]))

    def poll(self, milliseconds):
        return clock.current.wait(lambda: self.inbox, milliseconds / 1000)

    def recv_multipart(self, copy=True):
        clock.current.wait(lambda: self.inbox)
        return self.inbox.popleft()


def _carry(queue, frames, deliver):
    """In order, behind what that connection already carries."""

    def run():
        current.travel()
        clock.current.wait(lambda: queue[0] is frames)
        sent = [bytearray(getattr(frame, "buffer", frame)) for frame in frames]
        for frame in frames:
            if isinstance(frame, Frame):
                frame.tracker.done = True
        if (part := clock.current.random.choice(sent)) and current.strikes("flip"):
            part[clock.current.random.randrange(len(part))] ^= 1 << clock.current.random.randrange(
                8
            )
        for _ in range(0 if current.strikes("drop") else 1 + current.strikes("duplicate")):
            deliver([*map(bytes, sent)])
        queue.popleft()
        current.point("a frame arrives")

    queue.append(frames)
    clock.current.spawn(run, current.host)


zmq = SimpleNamespace(
    Context=lambda: SimpleNamespace(
        socket=lambda _: Socket(), term=id, destroy=id, set=max, get=int
    ),
    Frame=Frame,
    MessageTracker=SimpleNamespace,
    ContextTerminated=EOFError,
    ZMQError=EOFError,
    ROUTER=0,
    DEALER=0,
    LAST_ENDPOINT=0,
)


# One-sided reads.


class Agent:
    """A read cannot be recalled. It takes the source's bytes at one time, and lands at another."""

    check_write = staticmethod(lambda address: None)

    def __init__(self, backend, devices, memory):
        self.metadata = clock.current.random.randbytes(8)
        current.ports[self.metadata] = getcurrent().host

    def add_peer(self, metadata):
        return current.ports[metadata]

    def remove_peer(self, peer):
        pass

    def read(self, peer, theirs, ours, waiting):
        def move(src, dst, size):
            current.travel()
            if peer.dead or current.strikes("drop"):
                failed.append(dst)
                return
            data = ctypes.string_at(src, size)
            for _ in range(1 + current.strikes("duplicate")):
                current.travel()
                current.point("a one-sided read lands")
                self.check_write(dst)
                ctypes.memmove(dst, data, size)

        failed, columns = [], (theirs.starts, ours.starts, ours.sizes)
        spans = np.stack(columns, 1).tolist()
        reads = [clock.current.spawn(lambda at=at: move(*at), current.host) for at in spans]
        while not clock.current.wait(lambda: all(read.dead for read in reads), 0.05):
            waiting()
        if failed:
            raise PeerUnavailableError("a UCX read failed")
