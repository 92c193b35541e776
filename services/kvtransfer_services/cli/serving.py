"""The commands that serve a model: the four daemons, and the two that start them together."""

import os
import signal
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from kvtransfer.errors import ConfigError
from kvtransfer_services.cli.options import DEMO_MODEL, option, options_of, settings_from, takes
from kvtransfer_services.daemon import logs
from kvtransfer_services.daemon.process import allow_many_files, die_with_any_thread
from kvtransfer_services.router.settings import RouterSettings
from kvtransfer_services.store.settings import StoreSettings
from kvtransfer_services.worker.settings import WorkerSettings

if TYPE_CHECKING:
    from kvtransfer_services.daemon.monitor import Monitor

_TIERS = ("memory", "disk", "disk_size", "backend")
_DEMO = (
    *("model", "revision", "weights_id", "device", "dtype", "block_size", "num_blocks"),
    *("max_model_len", "load_format", "threads", "transport"),
)
_LOGS = option("log_format", logs.Format, "text"), option("log_level", logs.Level, "info")
_WORKER = (*options_of(WorkerSettings), *_LOGS)
# A local cluster's workers listen on loopback, on ports of its choosing.
_LOCAL_WORKER = options_of(
    WorkerSettings, omit=("host", "port", "advertise_host", "data_port", "http_port", "insecure")
)


@takes(*_WORKER)
def prefill(**values: Any) -> None:
    """Run a worker that computes prompts and offers their KV."""
    _become_daemon("prefill", values)
    _work(settings_from(WorkerSettings, values, role="prefill"))


@takes(*_WORKER)
def decode(**values: Any) -> None:
    """Run a worker that pulls a prompt's KV and generates from it."""
    _become_daemon("decode", values)
    _work(settings_from(WorkerSettings, values, role="decode"))


@takes(*options_of(RouterSettings), *_LOGS)
def router(**values: Any) -> None:
    """Serve the OpenAI API in front of running workers."""
    _become_daemon("router", values)
    settings = settings_from(RouterSettings, values)
    from kvtransfer_services.router.daemon import serve

    serve(settings)


@takes(*options_of(StoreSettings), *_LOGS)
def store(**values: Any) -> None:
    """Keep KV in memory and on disk, for workers of any layout."""
    _become_daemon("store", values)
    settings = settings_from(StoreSettings, values)
    with _monitored(settings) as monitor:
        from kvtransfer_services.store.daemon import serve

        serve(settings, monitor)


@takes(
    *options_of(RouterSettings, omit=("prefill", "decode")),
    option("prefill_workers", int, 1, spelled="--prefill"),
    option("decode_workers", int, 1, spelled="--decode"),
    *_LOCAL_WORKER,
    option("no_store", bool, False),
    *(each for each in options_of(StoreSettings) if each.name in _TIERS),
    option("memory", str, "1GiB"),
    *_LOGS,
)
def up(prefill_workers: int, decode_workers: int, no_store: bool, **values: Any) -> None:
    """Start a router, its workers and a store on this machine, and serve until Ctrl-C."""
    from kvtransfer_services.cli.local.cluster import Blueprint
    from kvtransfer_services.cli.local.up import keep_serving

    own_store = None
    if not (no_store or values["store"]):
        own_store = settings_from(StoreSettings, values, host=StoreSettings.host, port=0)
        values["store"] = "127.0.0.1:0"  # Until it has a port.
    elif values["disk"] or values["backend"] or (no_store and values["store"]):
        raise ConfigError("give only one of --no-store, --store, and --disk or --backend")
    front, worker = settings_from(RouterSettings, values), _local_worker(values)
    logging = values["log_format"], values["log_level"]
    keep_serving(Blueprint(front, worker, prefill_workers, decode_workers, own_store, *logging))


@takes(
    *(each for each in _LOCAL_WORKER if each.name in _DEMO),
    option("model", str, DEMO_MODEL),
    option("prompt", str | None, None),
    option("max_tokens", int, 96),
)
def demo(prompt: str | None, max_tokens: int, **values: Any) -> None:
    """Stream one answer through a prefill and a decode worker, and show the KV that moved."""
    from kvtransfer_services.cli.local.cluster import Blueprint
    from kvtransfer_services.cli.local.demo import show

    worker = _local_worker(values)
    named = {"model": worker.model, "revision": worker.revision}
    front = settings_from(RouterSettings, named, port=0, min_remote_tokens=0, trust=worker.trust)
    show(Blueprint(front, worker), prompt, max_tokens)


def _local_worker(values: dict[str, Any]) -> WorkerSettings:
    loopback = {"host": WorkerSettings.host, "port": 0, "insecure": False}
    return settings_from(WorkerSettings, values | loopback, role="decode")


def _work(settings: WorkerSettings) -> None:
    with _monitored(settings) as monitor:
        from kvtransfer_services.worker.daemon import serve

        serve(settings, monitor)


def _monitored(settings: WorkerSettings | StoreSettings) -> "AbstractContextManager[Monitor]":
    """Importing torch takes seconds, and neither a probe nor a busy port need wait for it."""
    from kvtransfer.rpc.server import check_port
    from kvtransfer.rpc.trust import Address
    from kvtransfer_services.daemon.monitor import monitored

    check_port(Address(settings.host, settings.port), settings.trust)
    return monitored(settings.host, settings.http_port, settings.trust)


def _become_daemon(name: str, values: dict[str, Any]) -> None:
    # A container's first process would ignore the signal until it had a handler of its own.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    allow_many_files()
    die_with_any_thread()
    logs.start(name, values["log_format"], values["log_level"])
