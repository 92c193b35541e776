"""Keeps Ctrl-C out of the steps of a pull that run on its caller's thread."""

import _signal  # type: ignore[import-not-found]  # `signal` turns each handler into an enum, slowly.
import threading
from signal import SIGINT


class DeferredInterrupt:
    """A context in which KeyboardInterrupt is put off until its end.

    Raised in the middle of a step, it could leave a write in progress that nothing counts.
    """

    _armed = _interrupted = False

    def __enter__(self) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and _signal.getsignal(SIGINT) is _signal.default_int_handler:
            _signal.signal(SIGINT, self._note)
            self._armed = True

    def _note(self, *_: object) -> None:
        self._interrupted = True

    def __exit__(self, *_: object) -> None:
        if self._armed:
            _signal.signal(SIGINT, _signal.default_int_handler)
        if self._interrupted:
            raise KeyboardInterrupt
