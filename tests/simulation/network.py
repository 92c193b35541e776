"""The wires under the real transports. They delay, drop, duplicate and damage what they carry.

Whatever is on its way lands, whether or not its pull has been cancelled or its sender has died.
"""

import ctypes
from collections import Counter, deque
from contextlib import closing
from contextvars import ContextVar
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import zmq as real_zmq
from greenlet import getcurrent

from kvtransfer.errors import KVTransferError, PeerUnavailableError
from tests.simulation import clock, stdlib

TIMEOUT = 1.5
"""Every peer's, and the lease's."""
target = ContextVar("target", default=None)
"""In a pull: its pool, and how often each block had been freed when it began."""


class Network:
    def __init__(self, faults):
        """Each message meets each fault with the probability `faults`."""
        global current
        current = self
        self.faults, self.host = faults, clock.Host("network")
        self.ports, self.confirmed, self.seen = {}, set(), Counter()
        self.sockets, self.claims = {}, {}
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
        def future(request, timeout, metadata):
            return stdlib.ThreadPoolExecutor().submit(self._call, method, request, timeout)

        method = path.split("/")[-1]
        return SimpleNamespace(future=future)

    def close(self):
        pass

    def _call(self, method, request, timeout):
        replies = []

        def serve(server):
            try:
                reply = getattr(server.leases, method)(request, None)
            except KVTransferError as error:
                reply = error
            current.point(f"the call {method} is answered: {type(reply).__name__}")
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

    more = False

    def __new__(cls, data, track=False):
        frame = np.frombuffer(data, np.uint8).view(cls)
        frame.tracker, frame.buffer = SimpleNamespace(done=False), memoryview(data)
        return frame

    @property
    def bytes(self):
        return self.tobytes()

    def on_sent(self):
        self.tracker.done = True


class Socket:
    """Like ZMQ's, its descriptor signals only an arrival, and any call uses the signal up."""

    def __init__(self, context, kind):
        self.context, self.kind, self.host = context, kind, getcurrent().host
        self.inbox, self.signal, self.sending, self.closed = deque(), [], [], False
        self.outbox, self.replies, self.lanes, self.monitor = deque(), deque(), {}, None
        self.underlying = 1 + len(current.sockets)
        current.sockets[self.underlying] = self

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self, linger=0):
        self.closed = True

    def fileno(self):
        return self.underlying

    def getsockopt_string(self, _):
        return self.url

    def _place(self, url):
        return (self.context, url) if url.startswith("inproc") else int(url.rpartition(":")[2])

    def bind(self, url):
        self.url, current.ports[self._place(url)] = url, self

    def connect(self, url):
        self.peer, self.name = current.ports[self._place(url)], clock.current.random.randbytes(8)
        self.peer.peer = self.peer.lanes[self.name] = self
        if self.monitor:
            self.monitor.arrive([real_zmq.EVENT_HANDSHAKE_SUCCEEDED.to_bytes(4)])

    def get_monitor_socket(self, *_):
        self.monitor = Socket(self.context, real_zmq.PAIR)
        return self.monitor

    def disable_monitor(self):
        self.monitor = None

    def hang_up(self):
        """Tell the peers of a port whose process has died."""
        for lane in self.lanes.values():
            if lane.monitor:
                lane.monitor.arrive([real_zmq.EVENT_DISCONNECTED.to_bytes(4)])

    def arrive(self, frames):
        for index, frame in enumerate(frames, 1):
            self.inbox.append(frame if isinstance(frame, Frame) else Frame(bytearray(frame)))
            self.inbox[-1].more = index < len(frames)
        self.signal[:] = [True]

    def take(self):
        self._use()
        return self.inbox.popleft() if self.inbox else None

    def put(self, frame, more):
        self._use()
        self.sending.append(frame)
        if more:
            return
        frames, self.sending = self.sending, []
        if self.kind == real_zmq.PAIR:
            self.peer.arrive(frames)
        elif self.kind == real_zmq.DEALER:
            _carry(self.outbox, frames, lambda sent: self.peer.arrive([self.name, *sent]))
        else:
            lane = self.lanes[frames[0].bytes]
            _carry(lane.replies, frames[1:], lane.arrive)

    def _use(self):
        if self.closed and not clock.current.over:
            raise clock.Violation("a socket was used after it was closed")
        self.signal.clear()

    def send(self, data, flags=0):
        self.send_multipart([data])

    def send_multipart(self, frames):
        for index, frame in enumerate(frames, 1):
            self.put(frame if isinstance(frame, Frame) else Frame(frame), index < len(frames))

    def poll(self, milliseconds):
        self._use()
        return self.inbox or (
            milliseconds and clock.current.wait(lambda: self.inbox, milliseconds / 1000)
        )

    def recv_multipart(self, flags=0, copy=True):
        if not flags:
            clock.current.wait(lambda: self.inbox)
        if (frame := self.take()) is None:
            raise real_zmq.Again
        frames = [frame]
        while frames[-1].more:
            frames.append(self.take())
        return [frame.bytes for frame in frames] if copy else frames


def _carry(queue, frames, deliver):
    """In order, behind what that connection already carries."""

    def run():
        current.travel()
        clock.current.wait(lambda: queue[0] is frames)
        sent, random = [bytearray(frame.bytes) for frame in frames], clock.current.random
        for frame in frames:
            frame.on_sent()
        if (part := random.choice(sent)) and current.strikes("flip"):
            part[random.randrange(len(part))] ^= 1 << random.randrange(8)
        for _ in range(0 if current.strikes("drop") else 1 + current.strikes("duplicate")):
            deliver(sent)
        queue.popleft()
        current.point("a frame arrives")

    queue.append(frames)
    clock.current.spawn(run, current.host)


class Context:
    def __init__(self, io_threads):
        self.term = self.destroy = self.set = lambda *_: None
        self.get = int

    def socket(self, kind):
        return Socket(self, kind)


zmq = SimpleNamespace(Context=Context, Frame=Frame, MessageTracker=SimpleNamespace)
monitor = SimpleNamespace(
    recv_monitor_message=lambda events: {"event": int.from_bytes(events.take().bytes)}
)


# One-sided reads.


class Agent:
    """A read cannot be recalled. It takes the source's bytes at one time, and lands at another."""

    check_write = staticmethod(lambda target, address: None)

    def __init__(self, backend, devices, memory):
        self.metadata = clock.current.random.randbytes(8)
        current.ports[self.metadata] = getcurrent().host

    def add_peer(self, metadata):
        return current.ports[metadata]

    def remove_peer(self, peer):
        pass

    async def read(self, peer, theirs, ours, waiting):
        def move(src, dst, size):
            current.travel()
            if peer.dead or current.strikes("drop"):
                failed.append(dst)
                return
            data = ctypes.string_at(src, size)
            for _ in range(1 + current.strikes("duplicate")):
                current.travel()
                current.point("a one-sided read lands")
                self.check_write(pull, dst)
                ctypes.memmove(dst, data, size)

        failed, pull, columns = [], target.get(), (theirs.starts, ours.starts, ours.sizes)
        spans = np.stack(columns, 1).tolist()
        reads = [clock.current.spawn(lambda at=at: move(*at), current.host) for at in spans]
        while not all(read.dead for read in reads):
            await waiting(0.02)
        if failed:
            raise PeerUnavailableError("a UCX read failed")
