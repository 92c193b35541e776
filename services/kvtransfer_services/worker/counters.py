"""What a worker has done since it started. They show which path its requests took."""

import threading
from collections import Counter


class Counters:
    def __init__(self) -> None:
        self.requests = 0
        self.tokens_pulled = 0
        self.pull_failures = Counter[str]()
        self._lock = threading.Lock()

    def count_request(self) -> None:
        with self._lock:
            self.requests += 1

    def count_pull(self, tokens: int) -> None:
        with self._lock:
            self.tokens_pulled += tokens

    def count_failure(self, reason: str) -> None:
        with self._lock:
            self.pull_failures[reason] += 1
