"""Run a worker until the process is told to stop."""

import logging
import signal
import time

from kvtransfer_services.worker.settings import WorkerSettings
from kvtransfer_services.worker.worker import Worker

log = logging.getLogger(__name__)

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def serve(settings: WorkerSettings) -> None:
    """Block until SIGINT or SIGTERM. What the user must fix is raised as a ConfigError."""
    previous = {number: signal.signal(number, _interrupt) for number in _SIGNALS}
    try:
        with Worker(settings) as worker:
            log.info("%s worker ready on %s", settings.role, worker.address)
            while True:
                time.sleep(1)  # A signal that lands on another thread wakes no endless wait.
    except KeyboardInterrupt:
        log.info("%s worker stopped", settings.role)
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _interrupt(*_: object) -> None:
    """An exception also ends a download or a load. A second one would end the clean-up."""
    for number in _SIGNALS:
        signal.signal(number, lambda *_: None)  # SIG_IGN would report a signal already pending.
    raise KeyboardInterrupt
