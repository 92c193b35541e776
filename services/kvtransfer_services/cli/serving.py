"""The commands that serve a model: the four daemons, and the two that start them together."""

from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Annotated, Any, TypeVar

from pydantic import Field

from kvtransfer.errors import ConfigError
from kvtransfer.rpc.server import check_port
from kvtransfer.rpc.trust import Address, Trust
from kvtransfer.settings import Count, Integer, Sources
from kvtransfer_services.cli.options import DEMO_MODEL, Model, pick
from kvtransfer_services.daemon import logs, process
from kvtransfer_services.daemon.monitor import Monitor, monitored
from kvtransfer_services.daemon.settings import (
    CacheDaemonSettings,
    DaemonSettings,
    FileSettings,
    LogSettings,
    TrustSettings,
)
from kvtransfer_services.router.settings import RouterSettings
from kvtransfer_services.store.settings import StoreSettings
from kvtransfer_services.worker.settings import WorkerSettings

_Daemon = TypeVar("_Daemon", bound=DaemonSettings)

_COMMON = pick(TrustSettings, LogSettings, FileSettings)
_WORKER = pick(WorkerSettings) | _COMMON
# A local cluster's workers and store listen on loopback, on ports of its choosing.
_LOOPBACK = {"host": "127.0.0.1", "port": 0}
_UP = (
    pick(RouterSettings)
    | pick(WorkerSettings, omit="host port advertise_host data_port http_port")
    | pick(StoreSettings, only="disk disk_size backend")
    | _COMMON
)
_DEMO = pick(
    WorkerSettings,
    only="revision weights_id device dtype block_size num_blocks max_model_len load_format "
    "threads transport",
)


def prefill(given: Annotated[Sources, _WORKER]) -> None:
    """Run a worker that computes prompts and offers their KV."""
    _become_daemon("prefill", given)
    _work(_build(WorkerSettings, given, role="prefill"))


def decode(given: Annotated[Sources, _WORKER]) -> None:
    """Run a worker that pulls a prompt's KV and generates from it."""
    _become_daemon("decode", given)
    _work(_build(WorkerSettings, given, role="decode"))


def router(given: Annotated[Sources, pick(RouterSettings) | _COMMON]) -> None:
    """Serve OpenAI's and Anthropic's APIs in front of running workers."""
    _become_daemon("router", given)
    settings = _build(RouterSettings, given)
    from kvtransfer_services.router.daemon import serve

    serve(settings)


def store(given: Annotated[Sources, pick(StoreSettings) | _COMMON]) -> None:
    """Keep KV in memory and on disk, for workers of any layout."""
    _become_daemon("store", given)
    settings = _build(StoreSettings, given)
    with _monitored(settings) as monitor:
        from kvtransfer_services.store.daemon import serve

        serve(settings, monitor)


def up(
    given: Annotated[Sources, _UP],
    prefill: Annotated[Integer, Field(le=128), "How many prefill workers to start."] = 1,
    decode: Annotated[Count, Field(le=128), "How many decode workers to start."] = 1,
    no_store: Annotated[bool, "Start no store."] = False,
    memory: Annotated[str, "The store's memory tier, all taken at start-up."] = "1GiB",
) -> None:
    """Start a router, its workers and a store on this machine, and serve until Ctrl-C."""
    from kvtransfer_services.cli.local.cluster import ClusterSpec, keep_serving

    log = _become_daemon("up", given)
    worker = _local_worker(given)
    own_store = _build(StoreSettings, given, **_LOOPBACK, memory=memory)
    if bool(no_store) + bool(worker.store) + bool(own_store.disk or own_store.backend) > 1:
        raise ConfigError("give only one of --no-store, --store, and --disk or --backend")
    address = worker.store if no_store or worker.store else "127.0.0.1:0"  # Until it has a port.
    front = _build(RouterSettings, given, prefill=[], decode=[], store=address)
    started = None if no_store or worker.store else own_store
    keep_serving(ClusterSpec(front, worker, prefill, decode, started, log))


def demo(
    given: Annotated[Sources, _DEMO],
    model: Model = DEMO_MODEL,
    prompt: Annotated[str, "What to ask. By default, a question about a page of text."] = "",
    max_tokens: Annotated[Count, "The most tokens of the answer."] = 96,
) -> None:
    """Stream one answer through a prefill and a decode worker, and show the KV that moved."""
    from kvtransfer_services.cli.local.cluster import ClusterSpec
    from kvtransfer_services.cli.local.demo import show

    worker = _local_worker(given, model=model)
    front = given.build(
        RouterSettings, model=model, port=0, min_remote_tokens=0, trust=worker.trust
    )
    show(ClusterSpec(front, worker), prompt, max_tokens)


def _build(kind: type[_Daemon], given: Sources, **fixed: Any) -> _Daemon:
    """Make a daemon's settings, with the trust that the user has described."""
    trust = Trust.from_environment(**given.build(TrustSettings).model_dump(exclude_unset=True))
    return given.build(kind, trust=trust, **fixed)


def _local_worker(given: Sources, **fixed: Any) -> WorkerSettings:
    worker = _build(WorkerSettings, given, role="decode", **_LOOPBACK, **fixed)
    return worker.replace(trust=replace(worker.trust, insecure=False))


def _work(settings: WorkerSettings) -> None:
    with _monitored(settings) as monitor:
        from kvtransfer_services.worker.daemon import serve

        serve(settings, monitor)


def _monitored(settings: CacheDaemonSettings) -> AbstractContextManager[Monitor]:
    """Check the port and start answering probes, neither of which need wait for torch to load."""
    check_port(Address(settings.host, settings.port), settings.trust)
    return monitored(settings.host, settings.http_port, settings.trust)


def _become_daemon(name: str, given: Sources) -> LogSettings:
    log = given.build(LogSettings)
    process.prepare()
    streams = [2] if name == "up" else [1, 2]  # `up` prints its daemons' lines on standard output.
    logs.start(name, log.log_format == "json", log.log_level, given.rename, streams)
    return log
