"""Real daemons, started through the command line as a user starts them."""

import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.waiting import wait_until

START_SECONDS = 180
ROOT = Path(__file__).parent.parent


def environment(**more):
    """This process's, in which Python finds this tree."""
    roots = [str(ROOT), str(ROOT / "services"), os.environ.get("PYTHONPATH")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, roots))} | more


class Process:
    """A command whose output is kept. Leaving its block kills it, if it still runs."""

    def __init__(self, command, env=os.environ):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "output")
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                list(map(str, command)),
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                process_group=0,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        print(self.process.args, self.output, sep="\n")  # pytest shows it after a failure.
        self._folder.cleanup()

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def check_running(self):
        assert self.process.poll() is None, self.output

    def wait_for(self, pattern):
        """The pattern's first match in the output."""
        return wait_until(
            lambda: re.search(pattern, self.output) or self.check_running(), START_SECONDS
        )

    def finish(self):
        return self.process.wait(START_SECONDS)

    def send_signal(self, number):
        """To the first process alone, whose children must then end by themselves."""
        self.process.send_signal(number)

    def kill(self):
        if self.process.returncode is None:
            self.send_signal(signal.SIGKILL)
            self.process.wait()

    @contextmanager
    def frozen(self):
        self.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.send_signal(signal.SIGCONT)


class Program(Process):
    """One run of `kvtransfer`."""

    def __init__(self, *arguments, env=None, prefix=()):
        self.arguments, self._mark = arguments, uuid.uuid4().hex
        command = [*prefix, sys.executable, "-m", "kvtransfer_services", *arguments]
        super().__init__(command, environment(TEST_RUN=self._mark, **env or {}))

    def press_ctrl_c(self):
        os.killpg(self.process.pid, signal.SIGINT)

    def family(self):
        """The ids of its live processes, orphans included: all inherit a mark from it."""
        found = []
        for environ in Path("/proc").glob("[0-9]*/environ"):
            with suppress(OSError):
                if self._mark.encode() in environ.read_bytes():
                    found.append(int(environ.parent.name))
        return found


@contextmanager
def reserved_port():
    """A port that refuses connections, and that only a server which is told of it can take."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def metric_sum(http, name, labels):
    """The sum of a server's samples of that name that have those labels."""
    families = text_string_to_metric_families(http.get("/metrics").text)
    named = (sample for family in families for sample in family.samples if sample.name == name)
    return sum(sample.value for sample in named if labels.items() <= sample.labels.items())


class Router:
    """A running router, as its clients see it."""

    def __init__(self, url, token=None):
        self.url, self._admin = url, {"Authorization": f"Bearer {token}"} if token else {}
        self.http = httpx.Client(base_url=url, timeout=120, trust_env=False)

    def complete(self, prompt, **fields):
        """A greedy completion, with its token ids."""
        body = {"prompt": prompt, "temperature": 0, "return_token_ids": True} | fields
        response = self.http.post("/v1/completions", json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def workers(self, role=None):
        workers = self.http.get("/cluster", headers=self._admin).json()["workers"]
        return [worker for worker in workers if role in (None, worker["role"])]

    def states(self):
        with suppress(httpx.TransportError):
            return [worker["state"] for worker in self.workers()]
        return []

    def total(self, role, counter):
        return sum(worker[counter] for worker in self.workers(role))

    def metric(self, name, **labels):
        return metric_sum(self.http, f"kvtransfer_{name}", labels)

    def wait_until_idle(self):
        """Until no worker that answers holds a block or a lease."""
        wait_until(lambda: not any(w["blocks_in_use"] or w["leases"] for w in self.workers()))


class Cluster(Router):
    """A router and its workers. `prefill` and `decode` hold each worker's own options.

    Unless `router` says otherwise, even the shortest prompt is disaggregated.
    """

    def __init__(self, model, *, options=(), prefill=((),), decode=((),), router=()):
        with ExitStack() as stack:
            self._stack, self._model, listed = stack, model, []
            self.programs = {"prefill": [], "decode": [], "router": []}
            for role, workers in (("prefill", prefill), ("decode", decode)):
                for own in workers:
                    listed += [f"--{role}", self._start(role, *options, *own)]
            listed += ["--min-remote-tokens", 0, *router]
            super().__init__(f"http://{self._start('router', *listed)}")
            stack.enter_context(self.http)
            self.wait_until_ready()
            self._stack = stack.pop_all()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _start(self, role, *options):
        port = self._stack.enter_context(reserved_port())
        program = Program(role, "--model", self._model, "--port", port, *options)
        self.programs[role].append(self._stack.enter_context(program))
        return f"127.0.0.1:{port}"

    def restart(self, role, index=0, *options):
        """Start a daemon that has ended again, on the same address, with any more options."""
        arguments = *self.programs[role][index].arguments, *options
        self.programs[role][index] = self._stack.enter_context(Program(*arguments))

    def wait_until_ready(self):
        def ready():
            for programs in self.programs.values():
                for program in programs:
                    program.check_running()
            return set(self.states()) == {"ready"}

        wait_until(ready, START_SECONDS)
