"""What a worker has done since it started. They show which path its requests took."""

import threading

from kvtransfer_services.daemon.pulls import Pulls


class Counters:
    def __init__(self) -> None:
        self.requests = 0
        self.tokens_pulled = 0
        self.pulls = Pulls()
        self._lock = threading.Lock()

    def count_request(self) -> None:
        with self._lock:
            self.requests += 1

    def count_pull(self, tokens: int) -> None:
        with self._lock:
            self.tokens_pulled += tokens
