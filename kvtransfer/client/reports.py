"""The worker's end of `watch`: tells routers what it caches and how busy it is."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import grpc

from kvtransfer.client.values import Report, WorkerInfo, short_key

_BUSY_INTERVAL = 0.02
"""Changes are gathered for this long, so that a router hears at most 50 reports a second."""


class Load(Protocol):
    """A call in progress."""

    @property
    def peer(self) -> str: ...

    @property
    def backlog(self) -> int: ...


class Roster(Protocol):
    @property
    def calls(self) -> Sequence[Load]: ...

    @property
    def draining(self) -> bool: ...


@dataclass(eq=False)
class _Watcher:
    news: dict[int, bool]
    """Keys stored or evicted since its last report. Opposite changes cancel, so however slow the
    watcher, these never outnumber twice the pool's blocks and none need be dropped."""
    needs_info: bool = True
    woken: threading.Event = field(default_factory=threading.Event)


class Reporter:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._held: set[int] = set()
        self._watchers: set[_Watcher] = set()
        self._lock = threading.Lock()

    def hear(self, key: bytes, stored: bool) -> None:
        """A block entered or left the prefix cache."""
        short = short_key(key)
        with self._lock:
            if stored == (short in self._held):
                return
            self._held ^= {short}
            for watcher in self._watchers:
                if watcher.news.pop(short, None) is None:
                    watcher.news[short] = stored
                if not watcher.woken.is_set():
                    watcher.woken.set()

    def wake(self) -> None:
        """A call has come, or the worker has begun to drain."""
        with self._lock:
            for watcher in self._watchers:
                watcher.woken.set()

    def start_over(self) -> None:
        """The worker's model has changed, so each watcher gets the whole state again."""
        with self._lock:
            for watcher in self._watchers:
                watcher.news, watcher.needs_info = dict.fromkeys(self._held, True), True
                watcher.woken.set()

    def watch(
        self, describe: Callable[[], WorkerInfo], context: grpc.ServicerContext, caller: str = ""
    ) -> Iterator[Report]:
        """The watcher's own calls are those of its connection, or those that name `caller`."""
        with self._lock:
            watcher = _Watcher(dict.fromkeys(self._held, True))
            self._watchers.add(watcher)
        try:
            context.add_callback(watcher.woken.set)
            peer = caller or context.peer()
            yield (last := self._report(watcher, peer, describe))
            while context.is_active():
                if not last.requests:  # A call's progress and its end are polled.
                    watcher.woken.wait()
                report = self._report(watcher, peer, describe)
                if report != replace(last, info=None, stored=[], evicted=[]):
                    yield (last := report)
                time.sleep(_BUSY_INTERVAL)
        finally:
            with self._lock:
                self._watchers.remove(watcher)

    def _report(self, watcher: _Watcher, peer: str, describe: Callable[[], WorkerInfo]) -> Report:
        with self._lock:
            watcher.woken.clear()
            news, watcher.news = watcher.news, {}
            needs_info, watcher.needs_info = watcher.needs_info, False
        others = [call for call in self._roster.calls if call.peer != peer]
        return Report(
            info=describe() if needs_info else None,
            stored=[key for key, stored in news.items() if stored],
            evicted=[key for key, stored in news.items() if not stored],
            requests=len(others),
            backlog=sum(call.backlog for call in others),
            draining=self._roster.draining,
        )
