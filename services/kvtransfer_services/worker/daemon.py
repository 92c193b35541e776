"""Run a worker until the process is told to stop."""

import logging
import signal
import time

from kvtransfer_services.daemon.metrics import publish
from kvtransfer_services.daemon.monitor import Monitor
from kvtransfer_services.worker.settings import WorkerSettings
from kvtransfer_services.worker.worker import Worker

log = logging.getLogger(__name__)

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class _Terminated(KeyboardInterrupt):
    pass


def serve(settings: WorkerSettings, monitor: Monitor) -> None:
    """Block until a signal: SIGTERM drains first, and SIGINT stops at once.

    What the user must fix is raised as a ConfigError. A failed engine's error is raised too, so
    that routers go elsewhere and the supervisor starts a new process.
    """
    previous = {number: signal.signal(number, _interrupt) for number in _SIGNALS}
    try:
        monitor.wait_for("the model")
        with Worker(settings) as worker:
            try:
                publish(monitor, worker)
                monitor.become("ready")
                log.info("%s worker ready on %s", settings.role, worker.address)
                while not worker.engine.failure:
                    time.sleep(0.2)  # A signal that lands on another thread ends no wait.
                monitor.become("failed")
                raise worker.engine.failure
            except _Terminated:
                monitor.become("draining")
                _drain(worker, settings)
    except KeyboardInterrupt:
        pass
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    log.info("%s worker stopped", settings.role)


def _drain(worker: Worker, settings: WorkerSettings) -> None:
    log.info("%s worker is draining, for up to %g s", settings.role, settings.shutdown_timeout)
    signal.signal(signal.SIGINT, _interrupt)
    if left := worker.drain(settings.shutdown_timeout):
        log.warning("%d calls or leases did not end in time; routers take them elsewhere", left)
    _ignore_signals()


def _interrupt(number: int, _: object) -> None:
    """An exception also ends a download or a load. A second one would end the clean-up."""
    _ignore_signals()
    raise _Terminated if number == signal.SIGTERM else KeyboardInterrupt


def _ignore_signals() -> None:
    for number in _SIGNALS:
        signal.signal(number, lambda *_: None)  # SIG_IGN would report a signal already pending.
