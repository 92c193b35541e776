"""Starts a router, its workers and perhaps a store on this machine, and watches over them."""

import gc
import logging
import os
import signal
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from kvtransfer import host
from kvtransfer.errors import ConfigError, PeerUnavailableError
from kvtransfer.model.checkpoint import Checkpoint
from kvtransfer.rpc.server import check_port
from kvtransfer.rpc.trust import Address
from kvtransfer.settings import variable
from kvtransfer_services.cli.local.child import Child, stop
from kvtransfer_services.cli.options import invocation, pick
from kvtransfer_services.cli.router_client import RouterClient
from kvtransfer_services.daemon import logs
from kvtransfer_services.daemon.settings import DaemonSettings, LogSettings, TrustSettings
from kvtransfer_services.router.http.tls import pinned_context
from kvtransfer_services.router.settings import TOKENIZER_FILES, RouterSettings
from kvtransfer_services.store.settings import StoreSettings
from kvtransfer_services.worker.settings import WorkerSettings

_WEIGHT_FILES = "model*.safetensors"
_TICK = 0.1
_STDERR = Console(stderr=True)


log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ClusterSpec:
    """Which daemons to start, and with what settings."""

    router: RouterSettings
    worker: WorkerSettings
    """Every worker gets these, with a role and a port of its own."""
    prefill: int = 1
    decode: int = 1
    store: StoreSettings | None = None
    log: LogSettings = field(default_factory=LogSettings)

    def __post_init__(self) -> None:
        if self.router.ssl_ca_certs:
            raise ConfigError(
                "--ssl-ca-certs would keep `up` itself from its router; run `kvtransfer router`"
            )

    def workers(self, cores: int) -> dict[str, WorkerSettings]:
        """Return each worker's settings by name. They divide the cores, as idle threads spin."""
        threads = self.worker.threads or max(cores // (self.prefill + self.decode), 1)
        workers = {}
        for role, count in (("prefill", self.prefill), ("decode", self.decode)):
            for number in range(1, count + 1):
                name = role if count == 1 else f"{role} {number}"
                workers[name] = self.worker.replace(role=role, threads=threads)
        return workers


@dataclass(frozen=True)
class Member:
    """One daemon of a cluster."""

    role: str
    address: Address
    child: Child


@dataclass(frozen=True)
class Cluster:
    """The daemons that were started, and a client of their router."""

    members: tuple[Member, ...]
    client: RouterClient


def keep_serving(spec: ClusterSpec) -> None:
    """Run the cluster until a signal, or until no request can be served."""
    console = Console(highlight=False, quiet=spec.log.log_format == "json")
    with suppress(KeyboardInterrupt), running(spec, console, follow_logs=True) as cluster:
        _say(console, f"\nServing on {cluster.client.url}/v1. Press Ctrl-C to stop.", "bold")
        alive = list(cluster.members)
        while True:
            time.sleep(_TICK)
            for member in alive[:]:
                if failure := member.child.failure():
                    alive.remove(member)
                    if not {"router", "decode"} <= {other.role for other in alive}:
                        raise failure
                    _say(console, f"{failure}\nThe others keep serving.", "yellow", logging.WARNING)


def _say(console: Console, text: str, style: str, level: int = logging.INFO) -> None:
    """Print the text, or log it if the console is quiet because the log is JSON."""
    if console.quiet:
        log.log(level, "%s", text.strip())
    console.print(Text(logs.escape(text, "\n"), style), soft_wrap=True)


@contextmanager
def running(
    spec: ClusterSpec, console: Console = _STDERR, follow_logs: bool = False
) -> Iterator[Cluster]:
    """Start a cluster and wait until it is ready. In the block, SIGTERM acts as Ctrl-C."""
    router = spec.router
    check_port(Address(router.host, router.port), router.trust)
    _say(console, f"Starting {logs.escape(router.model)}", "bold")
    # Nothing needs cleaning up yet, and an exception would wait for the download's threads.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    commit = download(router.model, spec.worker.load_format != "dummy", router.revision)
    # Every child gets that commit, even if the branch moves while they start.
    worker = spec.worker.replace(revision=commit)
    spec = replace(spec, router=router.replace(revision=commit), worker=worker)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    progress = _Progress(console, spec)
    with _launch(spec, progress.note) as cluster:
        progress.wait_for(cluster)
        progress.threshold = logging.NOTSET if follow_logs else logging.WARNING
        try:
            yield cluster
        finally:
            progress.threshold = logging.CRITICAL


def download(model: str, weights: bool, revision: str | None = None) -> str | None:
    """Fetch a hub model once, with progress bars, for all the children. Returns its commit."""
    from huggingface_hub.utils.tqdm import disable_progress_bars

    checkpoint = Checkpoint.open(model, revision)
    if checkpoint.commit is None:
        return None
    patterns = [*TOKENIZER_FILES, *([_WEIGHT_FILES] if weights else [])]
    if weights and not any(checkpoint.folder.glob(_WEIGHT_FILES)):
        from kvtransfer_services.engine.models.config import ModelConfig

        ModelConfig.parse(checkpoint.config)  # Before gigabytes that the workers would refuse.
        checkpoint.download(patterns)
        gc.collect()  # The hub leaves its bars open, and they would be drawn again in the answer.
    else:
        with disable_progress_bars():
            checkpoint.download(patterns)
    return checkpoint.commit


@contextmanager
def _launch(spec: ClusterSpec, on_line: Callable[[str, str], None]) -> Iterator[Cluster]:
    """Start every process at once, without waiting for any. Leaving the block stops them."""
    members: list[Member] = []

    def start(name: str, role: str, settings: DaemonSettings) -> Address:
        port = settings.port or ports.enter_context(free_port(settings.host))
        address = Address(settings.host, port)
        arguments, secrets = invocation(settings.replace(port=address.port))
        # Their parent learns from the info lines how far they are, and prints only those asked for.
        arguments += [f"--log-format={spec.log.log_format}"]
        arguments += ["--log-level=debug"] * (spec.log.log_level == "debug")
        child = Child(name, [role, *arguments], _environment() | secrets, on_line)
        members.append(Member(role, address, child))
        return address

    with ExitStack() as ports:
        try:
            store = str(start("store", "store", spec.store)) if spec.store else None
            store = store or spec.worker.store
            found: dict[str, list[str]] = {"prefill": [], "decode": []}
            for name, worker in spec.workers(host.cores()).items():
                address = start(name, worker.role, worker.replace(store=store))
                found[worker.role].append(str(address))
            router = spec.router.replace(**found, store=store)
            tls = pinned_context(router.ssl_certfile) if router.ssl_certfile else None
            address = start("router", "router", router)
            client = RouterClient(address, router.api_keys().first, router.trust, tls)
            yield Cluster(tuple(members), client)
        finally:
            stop([member.child for member in members])


@contextmanager
def free_port(on: str) -> Iterator[int]:
    """Hold a free port, so that no one else is given it while a child takes seconds to start.

    The child can still listen there, because this socket allows reuse and never listens itself.
    """
    with socket.socket(Address(on, 0).family) as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((on, 0))
        yield holder.getsockname()[1]


def _environment() -> dict[str, str]:
    """Return our environment without the options, which may mean another thing to a child."""
    options = pick(RouterSettings, WorkerSettings, StoreSettings, TrustSettings, LogSettings)
    spent = {variable(name) for name in (*options, "token", "config")}
    inherited = {name: value for name, value in os.environ.items() if name not in spent}
    return {"HF_HUB_DISABLE_PROGRESS_BARS": "1"} | inherited


class _Progress:
    """Shows the children's output: on a terminal a row each while they start, or else lines."""

    def __init__(self, console: Console, spec: ClusterSpec) -> None:
        self._console, self._as_json = console, spec.log.log_format == "json"
        self._least = logging.getLevelNamesMapping()[spec.log.log_level.upper()]
        self._doing: dict[str, str] = {}
        self._store = "starting"
        self._spinner = Spinner("dots", style="cyan")
        self.threshold = (
            logging.WARNING if console.is_terminal and not self._as_json else logging.INFO
        )
        """Lines of this level or above are printed."""

    def note(self, name: str, line: str) -> None:
        level = logging.NOTSET  # Such a line may be an error, which `Child.failure` reports once.
        if logged := logs.read(line):
            level, self._doing[name] = logged
            if logged[1].startswith("store ready"):
                self._store = "ready"
        if level < self.threshold or (logged and level < self._least):
            return
        if self._as_json:  # Standard output has nothing else.
            print(f"{line if logged else logs.wrap(name.split()[0], line)}\n", end="", flush=True)
        else:
            shown = Text.assemble((f"{name:>9} | ", "dim"), logs.escape(line))
            self._console.print(shown, soft_wrap=True)

    def wait_for(self, cluster: Cluster) -> None:
        """Return once every daemon is ready, or raise why one cannot be."""
        states: dict[str, str] = {}
        stores = [str(member.address) for member in cluster.members if member.role == "store"]
        with Live(console=self._console, transient=True, redirect_stdout=False) as live:
            while set(states.values()) != {"ready"}:
                live.update(self._table(cluster, states))
                time.sleep(_TICK)
                for member in cluster.members:
                    if failure := member.child.failure():
                        raise failure
                with suppress(PeerUnavailableError):
                    states = _states(cluster) | dict.fromkeys(stores, self._store)
        self._console.print(self._table(cluster, states))

    def _table(self, cluster: Cluster, states: Mapping[str, str]) -> Table:
        table = Table.grid(padding=(0, 2))
        for member in cluster.members:
            name, address = member.child.name, str(member.address)
            ready = states.get(address) == "ready" or (member.role == "router" and bool(states))
            table.add_row(
                Text("✓", "green") if ready else self._spinner,
                Text(name, "bold"),
                Text(address),
                Text(f"pid {member.child.process.pid}", "dim"),
                Text("ready" if ready else logs.escape(self._doing.get(name, "starting")), "dim"),
            )
        return table


def _states(cluster: Cluster) -> dict[str, str]:
    """Return each worker's state by its address. Raise if one will never serve."""
    workers = cluster.client.workers()
    for worker in workers:
        if worker["state"] in ("incompatible", "waiting"):
            raise ConfigError(f"the {worker['role']} worker cannot serve: {worker['reason']}")
    return {worker["address"]: worker["state"] for worker in workers}
