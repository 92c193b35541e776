"""What an engine tells routers and operators: its counters, its cache and its load."""

import threading
import time
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import grpc

from kvtransfer.client.values import Handoff, Report, WorkerInfo, short_key

_BUSY_INTERVAL = 0.02
"""Changes are gathered for this long, so that a router gets at most 50 reports a second."""
COUNTERS = {
    "pulls": ("transport", "Pulls that were confirmed."),
    "pull_tokens": ("transport", "Tokens that were pulled instead of computed."),
    "pull_bytes": ("transport", "Bytes that those pulls read."),
    "pull_failures": ("reason", "Tickets that gave no KV."),
    "offers": ("outcome", "Leases that have ended."),
    "fallbacks": ("transport", "Peers that a rank reads a slower way than by this transport."),
    "store_tokens": ("direction", "Tokens that were loaded from the store, or saved to it."),
    "store_events": ("event", "Uses of the store that came to nothing."),
}
"""The counters that join an engine's own metrics, with the label and the help of each."""
PULL_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
STORE_COUNTS = {
    "loaded_tokens": ("store_tokens", "loaded"),
    "saved_tokens": ("store_tokens", "saved"),
    "misses": ("store_events", "miss"),
    "failures": ("store_events", "failure"),
    "dropped": ("store_events", "dropped_write"),
}
"""The keys of `WorkerInfo.store`, with the counter and the label of each."""


class Counters:
    """What an engine has done since it started, by name and label. Safe to share among threads."""

    def __init__(self) -> None:
        self._totals, self._lock = defaultdict[str, Counter[str]](Counter), threading.Lock()
        self.listener: Callable[[str, str, float], object] = lambda name, label, amount: None
        """Is told each increase, and each pull's time under the name `pull_seconds`."""

    def __getitem__(self, name: str) -> Counter[str]:
        with self._lock:
            return self._totals[name].copy()

    def add(self, name: str, label: str = "", amount: int = 1) -> None:
        if amount:
            with self._lock:
                self._totals[name][label] += amount
            self.listener(name, label, amount)

    def add_pull(self, handoff: Handoff) -> None:
        transport = handoff.transport or ""
        self.add("pulls", transport)
        self.add("pull_tokens", transport, handoff.tokens)
        self.add("pull_bytes", transport, handoff.bytes)
        self.add("store_tokens", "loaded", handoff.tokens if transport == "store" else 0)
        self.listener("pull_seconds", transport, handoff.seconds)


class RecentPrefixes:
    """Estimates a prefix cache from the requests that filled it and from its size. Pure.

    The least recently used blocks leave first, and of one prompt the last ones.
    """

    def __init__(self, listener: Callable[[bytes, bool], object]) -> None:
        self._listener, self._keys = listener, OrderedDict[bytes, None]()

    def touch(self, keys: Sequence[bytes]) -> None:
        for key in reversed(keys):
            if key not in self._keys:
                self._keys[key] = None
                self._listener(key, True)
            self._keys.move_to_end(key)

    def trim(self, blocks: int) -> None:
        while len(self._keys) > blocks:
            self._listener(self._keys.popitem(last=False)[0], False)


@dataclass(eq=False)
class _Watcher:
    """One router's open `Watch` call."""

    caller: str
    news: dict[int, bool]
    """Keys stored or evicted since its last report. Opposite changes cancel, so however slow the
    watcher, these never outnumber twice the pool's blocks and none need be dropped."""
    needs_info: bool = True
    woken: threading.Event = field(default_factory=threading.Event)


class Reporter:
    """Streams the changes of an engine's prefix cache and load to each router that watches.

    `backlogs` returns the caller and the tokens of work of each call in progress.
    """

    def __init__(self, backlogs: Callable[[], Iterable[tuple[str, int]]]) -> None:
        self._backlogs, self.draining = backlogs, False
        self._held: set[int] = set()
        self._watchers: set[_Watcher] = set()
        self._lock = threading.Lock()

    def on_cache_event(self, key: bytes, stored: bool) -> None:
        """Note that a block entered or left the prefix cache."""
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

    def wake(self, caller: str | None = None) -> None:
        """Report now, since the worker has begun to drain, or a call has come from `caller`."""
        with self._lock:
            for watcher in self._watchers:
                if watcher.caller != caller:
                    watcher.woken.set()

    def start_over(self) -> None:
        """Send each watcher the whole state again, since the worker's model has changed."""
        with self._lock:
            for watcher in self._watchers:
                watcher.news, watcher.needs_info = dict.fromkeys(self._held, True), True
                watcher.woken.set()

    def watch(
        self, describe: Callable[[], WorkerInfo], context: grpc.ServicerContext, caller: str = ""
    ) -> Iterator[Report]:
        """Yield reports until the call ends. They leave out the watcher's own calls: those of its
        connection, or those that name `caller`."""
        with self._lock:
            watcher = _Watcher(caller or context.peer(), dict.fromkeys(self._held, True))
            self._watchers.add(watcher)
        try:
            context.add_callback(watcher.woken.set)
            yield (last := self._report(watcher, describe))
            while context.is_active():
                if not last.requests:  # A call's progress and its end are polled.
                    watcher.woken.wait()
                report = self._report(watcher, describe)
                if report != replace(last, info=None, stored=[], evicted=[]):
                    yield (last := report)
                time.sleep(_BUSY_INTERVAL)
        finally:
            with self._lock:
                self._watchers.remove(watcher)

    def _report(self, watcher: _Watcher, describe: Callable[[], WorkerInfo]) -> Report:
        with self._lock:
            watcher.woken.clear()
            news, watcher.news = watcher.news, {}
            needs_info, watcher.needs_info = watcher.needs_info, False
        others = [tokens for caller, tokens in self._backlogs() if caller != watcher.caller]
        return Report(
            info=describe() if needs_info else None,
            stored=[key for key, stored in news.items() if stored],
            evicted=[key for key, stored in news.items() if not stored],
            requests=len(others),
            backlog=sum(others),
            draining=self.draining,
        )
