"""What a router learns of the links over which one vLLM worker pulls, and is pulled from."""

import time
from weakref import WeakKeyDictionary

from kvtransfer import Handoff
from kvtransfer_services.router.fleet.worker import RemoteWorker

_PIECE_SECONDS = 0.004
"""How long a piece of KV should take to move. Each costs the two engines about a millisecond."""
_SMALLEST_PIECE = 32 << 20
_UNREADABLE_SECONDS = 60.0


class Links:
    """One decode worker's links to the prefill workers."""

    def __init__(self) -> None:
        self._rates = WeakKeyDictionary[RemoteWorker, float]()
        """Bytes a second, for each of prefill's ranks."""
        self._unreadable_until = 0.0

    def piece(self, prefill: RemoteWorker) -> int:
        """Return how many bytes of layers each of its ranks should publish at once.

        A slow link must start early to end with prefill. A fast one would only be a burden to it.
        """
        return max(int(self._rates.get(prefill, 0) * _PIECE_SECONDS), _SMALLEST_PIECE)

    def on_pull(self, prefill: RemoteWorker, handoff: Handoff) -> None:
        """Learn a link's speed. A short pull is mostly latency, so it can only raise that."""
        if handoff.route == "disaggregated" and handoff.seconds > 0 and prefill.info:
            rate = handoff.bytes / handoff.seconds / len(prefill.info.layouts)
            if handoff.seconds > _PIECE_SECONDS or rate > self._rates.get(prefill, 0):
                self._rates[prefill] = rate

    @property
    def is_readable(self) -> bool:
        """Whether a prefill worker should be sent to read this one's cache."""
        return time.monotonic() >= self._unreadable_until

    def on_unreadable(self) -> None:
        self._unreadable_until = time.monotonic() + _UNREADABLE_SECONDS
