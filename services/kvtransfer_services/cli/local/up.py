"""Brings a local cluster up in view of the user, and watches over it."""

import gc
import logging
import signal
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from kvtransfer.errors import ConfigError, PeerUnavailableError
from kvtransfer.model.checkpoint import Checkpoint
from kvtransfer.rpc.server import check_port
from kvtransfer.rpc.trust import Address
from kvtransfer_services.cli.local.cluster import Cluster, ClusterSpec, launch
from kvtransfer_services.daemon import logs
from kvtransfer_services.router.settings import TOKENIZER_FILES

_WEIGHT_FILES = "model*.safetensors"
_TICK = 0.1


log = logging.getLogger(__name__)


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
                    _say(console, f"{failure}. The others keep serving.", "yellow", logging.WARNING)


def _say(console: Console, text: str, style: str, level: int = logging.INFO) -> None:
    """Print the text, or log it if the console is quiet because the log is JSON."""
    if console.quiet:
        log.log(level, "%s", text.strip())
    console.print(Text(logs.escape(text, "\n"), style), soft_wrap=True)


@contextmanager
def running(spec: ClusterSpec, console: Console, follow_logs: bool = False) -> Iterator[Cluster]:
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
    with launch(spec, progress.note) as cluster:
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


class _Progress:
    """Shows the children's output: on a terminal a row each while they start, or else lines."""

    def __init__(self, console: Console, spec: ClusterSpec) -> None:
        self._console, self._as_json = console, spec.log.log_format == "json"
        self._least = logging.getLevelNamesMapping()[spec.log.log_level.upper()]
        self._doing: dict[str, str] = {}
        self._store_ready = False
        self._spinner = Spinner("dots", style="cyan")
        self.threshold = (
            logging.WARNING if console.is_terminal and not self._as_json else logging.INFO
        )
        """Lines of this level or above are printed."""

    def note(self, name: str, line: str) -> None:
        level = logging.NOTSET  # Such a line may be an error, which `Child.failure` reports once.
        if logged := logs.read(line):
            level, self._doing[name] = logged
            self._store_ready |= logged[1].startswith("store ready")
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
        with Live(console=self._console, transient=True, redirect_stdout=False) as live:
            while set(states.values()) != {"ready"}:
                live.update(self._table(cluster, states))
                time.sleep(_TICK)
                for member in cluster.members:
                    if failure := member.child.failure():
                        raise failure
                with suppress(PeerUnavailableError):
                    states = _states(cluster) | self._stores(cluster)
        self._console.print(self._table(cluster, states))

    def _stores(self, cluster: Cluster) -> dict[str, str]:
        state = "ready" if self._store_ready else "starting"
        return {str(member.address): state for member in cluster.members if member.role == "store"}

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
    workers = cluster.client.workers()
    for worker in workers:
        if worker["state"] in ("incompatible", "waiting"):
            raise ConfigError(f"the {worker['role']} worker cannot serve: {worker['reason']}")
    return {worker["address"]: worker["state"] for worker in workers}
