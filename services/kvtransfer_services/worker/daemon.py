"""Runs a worker until the process is told to stop."""

import logging
import time

from kvtransfer_services.daemon.metrics import publish
from kvtransfer_services.daemon.monitor import Monitor
from kvtransfer_services.daemon.process import POLL_SECONDS, on_sigterm, until_signal
from kvtransfer_services.worker.settings import WorkerSettings
from kvtransfer_services.worker.worker import Worker

log = logging.getLogger(__name__)


def serve(settings: WorkerSettings, monitor: Monitor) -> None:
    """Block until a signal: SIGTERM drains first, and SIGINT stops at once.

    A failed engine's error is raised, so that routers go elsewhere and the supervisor starts a new
    process.
    """

    def drain() -> None:
        monitor.become("draining")
        log.info("%s is draining, for up to %g s", name, settings.shutdown_timeout)
        if left := worker.drain(settings.shutdown_timeout):
            log.warning("%d calls or leases did not end in time; routers take them elsewhere", left)

    name = f"{settings.role} worker"
    monitor.wait_for("the model")
    with until_signal(name), Worker(settings) as worker, on_sigterm(drain):
        publish(monitor, worker)
        monitor.become("ready")
        log.info("%s ready on %s", name, worker.address)
        while not worker.engine.failure:
            time.sleep(POLL_SECONDS)
        monitor.become("failed")
        raise worker.engine.failure
