"""/health and /ready of real workers and stores, through all that can become of them."""

import signal
import socket
import sys
from contextlib import suppress

import httpx

from kvtransfer import Sampling, WorkerClient
from kvtransfer.errors import KVTransferError
from kvtransfer.rpc.trust import Trust
from kvtransfer_services.daemon.monitor import monitored
from tests.checkpoints import random_prompt
from tests.cluster import START_SECONDS, Process, Program, environment, reserved_port
from tests.waiting import wait_until

HEALTHY, READY = (200, {"status": "ok"}), (200, {"status": "ready"})
# Runs the program with gates, each of which stays shut until the test makes a file of its name.
GATED = """
import os, sys, time
def gate(name):
    while not os.path.exists(os.path.join(os.environ["GATES"], name)):
        time.sleep(0.01)
def gated(kind, method, name):
    inner = getattr(kind, method)
    setattr(kind, method, lambda *given: gate(name) or inner(*given))
class Finder:
    def find_spec(self, name, *_):
        if name == "torch":
            gate("torch")
        if name == "kvtransfer_services.worker.daemon":
            from kvtransfer_services.worker.worker import Engine, Worker
            from kvtransfer.model import weights
            gated(weights, "_hash_chunk", "hash")
            gated(Engine, "_warm_up", "model")
            gated(Worker, "__exit__", "close")
            remove = Engine._remove
            def faulty(engine, requests):
                if requests and requests[0].prompt_len == 3:
                    exec("import torch; " + os.environ["FAULT"])
                remove(engine, requests)
            Engine._remove = faulty
sys.meta_path.insert(0, Finder())
del sys.argv[:3]
from kvtransfer_services.cli import main
main()
"""
# Each strikes as a request of 3 tokens ends, outside any step. The second raises nothing.
FAULTS = {"cpu": "1 / 0", "cuda": "torch.ones(1).cuda()[torch.tensor([9]).cuda()]"}


def get(port, path):
    with suppress(httpx.TransportError):
        response = httpx.get(f"http://127.0.0.1:{port}{path}", trust_env=False)
        return response.status_code, response.json()


class Probed:
    def __init__(self, opened, gates, *arguments, fault=""):
        self._port, self._gates = opened(reserved_port()), gates
        arguments = *arguments, "--port", 0, "--http-port", self._port
        environment = {"GATES": str(gates), "FAULT": fault, "XDG_CACHE_HOME": str(gates)}
        prefix = [sys.executable, "-c", GATED]
        self.program = opened(Program(*arguments, env=environment, prefix=prefix))

    def open(self, *gates):
        for gate in gates:
            (self._gates / gate).touch()

    def becomes(self, ready, health=HEALTHY):
        wait_until(
            lambda: self.program.check_running() or get(self._port, "/ready") == ready,
            START_SECONDS,
        )
        assert get(self._port, "/health") == health


def waiting_for(what):
    return 503, {"status": "waiting", "waiting_for": [what]}


def test_a_worker_says_what_it_awaits_and_is_not_ready_while_it_drains(opened, model, tmp_path):
    store = f"127.0.0.1:{opened(reserved_port())}"
    options = "--model", model, "--num-blocks", 8, "--lease-ttl", 600, "--store", store
    worker = Probed(opened, tmp_path, "prefill", "--device", "cpu", *options)
    worker.becomes(waiting_for("torch"))
    worker.open("torch")
    wait_until(lambda: (tmp_path / "kvtransfer").exists(), START_SECONDS)  # It has begun to hash.
    worker.becomes(waiting_for("the model"))
    worker.open("hash", "model", "close")
    worker.becomes(READY)
    worker.program.wait_for(f"waiting for the store {store}")
    client = opened(WorkerClient(worker.program.wait_for(r"ready on (\S+)\n")[1]))
    with client.prefill(random_prompt(40)):
        worker.program.process.terminate()
        worker.becomes((503, {"status": "draining"}))
    assert worker.program.finish() == 0


def test_a_failed_engine_fails_health_and_ends_the_worker(opened, model, tmp_path, device):
    options = "--model", model, "--num-blocks", 8, "--device", device
    worker = Probed(opened, tmp_path, "decode", *options, fault=FAULTS[device])
    worker.open("torch", "hash", "model")
    worker.becomes(READY)
    client = opened(WorkerClient(worker.program.wait_for(r"ready on (\S+)\n")[1]))
    assert list(client.decode([1, 2], Sampling(max_tokens=1)))
    worker.becomes(READY)
    with suppress(KVTransferError):
        list(client.decode([1, 2, 3], Sampling(max_tokens=1)))
    worker.becomes(failed := (503, {"status": "failed"}), failed)
    worker.open("close")
    assert worker.program.finish() == 1
    assert "error: the engine has failed: " in worker.program.output


def test_a_store_answers_from_the_start(opened, tmp_path):
    store = Probed(opened, tmp_path, "store", "--memory", "1MiB")
    store.becomes(waiting_for("torch"))
    store.open("torch")
    store.becomes(READY)


def test_sigterm_during_the_imports_is_a_clean_stop(opened, tmp_path):
    store = Probed(opened, tmp_path, "store")
    store.becomes(waiting_for("torch"))
    store.program.process.send_signal(signal.SIGTERM)
    assert store.program.finish() == 0


def test_clients_that_say_nothing_or_nonsense_do_not_keep_probes_out(opened, capfd):
    port = opened(reserved_port())
    opened(monitored("127.0.0.1", port, Trust()))
    with socket.create_connection(("127.0.0.1", port)) as babbler:
        babbler.sendall(b"\x16\x03\x01 what\r\n\r\n")
    silent = [opened(socket.create_connection(("127.0.0.1", port), 30)) for _ in range(80)]
    assert all(each.recv(1) == b"" for each in silent)
    wait_until(lambda: get(port, "/health?from=test") == HEALTHY)
    assert get(port, "/") == (404, {"pages": ["/health", "/ready"]})
    assert not capfd.readouterr().err


def test_clients_that_never_finish_do_not_keep_probes_out(opened, monkeypatch):
    monkeypatch.setattr("kvtransfer_services.daemon.monitor._Handler.timeout", 600)
    port = opened(reserved_port())
    opened(monitored("127.0.0.1", port, Trust()))
    slow = [opened(socket.create_connection(("127.0.0.1", port), 30)) for _ in range(64)]
    assert get(port, "/health") == HEALTHY
    assert slow[0].recv(1) == b""


def test_a_daemon_that_loses_a_thread_exits():
    script = """
import threading
from kvtransfer_services.cli import main, serving
serving._work = lambda _: (threading.Thread(target=lambda: 1 / 0).start(), threading.Event().wait())
main()
"""
    command = [sys.executable, "-c", script, "decode", "--model=m", "--port=0"]
    with Process(command, environment()) as daemon:
        assert daemon.finish() == 1
        assert "a thread has failed" in daemon.output and "ZeroDivisionError" in daemon.output
