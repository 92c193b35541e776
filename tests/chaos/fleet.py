"""Two routers, two workers of each role and a store, each on a host of its own."""

import re
import secrets
import subprocess
from collections import Counter
from contextlib import suppress

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from kvtransfer import KVLayout, StoreClient, WorkerClient
from kvtransfer.errors import KVTransferError
from kvtransfer.rpc.trust import Trust
from tests.chaos import forked
from tests.cluster import START_SECONDS, Router
from tests.hosts import Network
from tests.waiting import wait_until

PORT, DATA_PORT, STORE_DATA_PORT = 7100, 7101, 7111
PEER_TIMEOUT = 2
DISK_BYTES, TOKEN_BYTES = 32 << 20, 2048
_POLL = 0.1


class Daemon:
    """It keeps its address and its counts through restarts."""

    def __init__(self, fleet, role, number):
        self.role, self.name, self.host = role, f"{role} {number}", fleet.add_host()
        self.address = f"{self.host.address}:{PORT}"
        self.log, self.options = fleet.folder / f"{role}-{number}.log", []
        self.process, self.answers = None, False
        self.hasty = False
        """Whether it gives up its work at once on SIGTERM."""
        self._lives, self._trust = {}, fleet.trust
        if role == "router":
            self.client = Router(f"http://{self.address}")
            fleet.callback(self.client.http.close)
        elif role == "store":
            client = StoreClient(self.address, KVLayout.from_model(fleet.model), trust=fleet.trust)
            self.client = fleet.enter_context(client)
        else:
            client = WorkerClient(self.address, trust=fleet.trust, peer_timeout=1)
            self.client = fleet.enter_context(client)
        fleet.callback(self.end)

    def start(self, sabotage=""):
        own = "--host", self.host.address, "--port", PORT, "--token-file", self._trust.token_file
        arguments = self.role, *own, *self.options, *["--shutdown-timeout=0"] * self.hasty
        self.process = forked.start(self.host, arguments, self.log, sabotage)
        self.answers = True

    def end(self):
        if self.process:
            self.process.kill()
            self.process.join()

    def read(self):
        """Its counters as they are now, or nothing if it does not answer."""
        process = self.process
        if self.answers:
            alive = process.is_alive() or not self.answers or process is not self.process
            assert alive, f"{self.name} ended with {process.exitcode}; see {self.log}"
            with suppress(KVTransferError, httpx.TransportError):
                read = {"router": self._metrics, "store": self._stats}.get(self.role, self._info)
                self._lives[process] = counters = Counter(read())
                return counters
        return Counter()

    def total(self, counter):
        """Over all its lives, as far as each was read."""
        self.read()
        return sum(counters[counter] for counters in list(self._lives.values()))

    def _metrics(self):
        text = self.client.http.get("/metrics", timeout=1).text
        # Parsing the rest too, at every poll, would take as long as the clients do.
        wanted = "\n".join(re.findall("^kvtransfer_(?:failovers|handoffs|workers).*", text, re.M))
        samples = (s for family in text_string_to_metric_families(wanted) for s in family.samples)
        counters = Counter()
        for sample in samples:
            labels = (value for name, value in sample.labels.items() if name != "reason")
            counters[" ".join([sample.name.removeprefix("kvtransfer_"), *labels])] += sample.value
        return counters

    def _info(self):
        info = self.client.describe()
        return {
            "held": info.blocks_in_use + info.leases,
            "work": info.requests_total,
            "tokens pulled": info.tokens_pulled,
            "pulls failed": sum(info.pull_failures.values()),
            **{f"pulls {reason}": count for reason, count in info.pull_failures.items()},
            **{f"store {name}": count for name, count in info.store.items()},
        }

    def _stats(self):
        stats = self.client.stats(timeout=1)
        memory, disk = stats.tiers["memory"], stats.tiers["disk"]
        return {
            "held": stats.leases,
            "work": memory.hits + disk.hits,
            "disk hits": disk.hits,
            "disk errors": disk.errors,
        }

    def resources(self):
        process = psutil.Process(self.process.pid)
        memory = process.memory_info()
        return {
            "MiB": (memory.rss - memory.shared) >> 20,
            "descriptors": process.num_fds(),
            "threads": process.num_threads(),
        }


class Fleet(Network):
    """Pools and tiers are small, so that blocks are soon reused and entries soon evicted.

    The store's memory holds one entry, so a prefix of two is streamed.
    """

    def __init__(self, model, folder):
        super().__init__()
        self.model, self.folder, self.disk = model, folder, folder / "disk"
        (folder / "token").write_text(secrets.token_hex())
        self.trust = Trust(token_file=str(folder / "token"))
        self.disk.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=48m", "disk", self.disk], check=True)
        self.callback(subprocess.run, ["umount", self.disk], check=True)
        sizes = {"router": 2, "prefill": 2, "decode": 2, "store": 1}
        self.roles = {r: [Daemon(self, r, n + 1) for n in range(sizes[r])] for r in sizes}
        self.daemons = [daemon for role in self.roles.values() for daemon in role]
        self.routers = [router.client for router in self.roles["router"]]

        [store] = self.roles["store"]
        forced = "--transport", "zmq", "--threads", 1
        store.options += [*forced, "--pool-port", STORE_DATA_PORT - 1, "--memory", "1MB"]
        store.options += ["--disk", self.disk / "store", "--disk-size", DISK_BYTES]
        common = "--model", model, "--store", store.address, "--peer-timeout", PEER_TIMEOUT
        workers = self.roles["prefill"] + self.roles["decode"]
        for worker, block in zip(workers, (16, 32, 16, 64), strict=True):
            worker.options += [*common, *forced, "--device", "cpu", "--data-port", DATA_PORT]
            worker.options += ["--block-size", block, "--num-blocks", 4096 // block]
            worker.options += ["--lease-ttl", PEER_TIMEOUT, "--store-timeout", 1]
        for router in self.roles["router"]:
            router.options += [*common, *(f"--{each.role}={each.address}" for each in workers)]

    def start(self):
        for daemon in self.daemons:
            daemon.start()
        wait_until(lambda: all(each.read() for each in self.daemons), START_SECONDS, _POLL)
        for role in ("prefill", "decode"):
            self.await_ready(role)

    def total(self, role, counter):
        return sum(daemon.total(counter) for daemon in self.roles[role])

    def await_ready(self, role):
        """Until every router that is not being struck has both workers of the role."""

        def ready():
            routers = (router for router in self.roles["router"] if router.answers)
            return all(router.read()[f"workers {role} ready"] == 2 for router in routers)

        wait_until(ready, START_SECONDS, _POLL)

    def check_idle(self, seconds=30):
        def holders():
            counters = {each.name: each.read() for each in self.daemons}
            return [name for name, read in counters.items() if not read or read["held"]]

        with suppress(AssertionError):
            return wait_until(lambda: not holders(), seconds, _POLL)
        raise AssertionError(f"blocks or leases are still held by {holders()}")

    def check_logs(self):
        for daemon in self.daemons:
            _, found, rest = daemon.log.read_text().partition("Traceback")
            assert not found, f"{daemon.log}: {rest[:3000]}"
