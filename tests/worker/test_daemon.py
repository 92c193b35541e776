import os
import signal
import socket
import subprocess
import sys

import pytest

from kvtransfer import WorkerClient
from kvtransfer.errors import ConfigError
from kvtransfer_services.daemon.monitor import Monitor
from kvtransfer_services.worker.daemon import serve
from kvtransfer_services.worker.settings import WorkerSettings
from tests.checkpoints import random_prompt, reference_tokens
from tests.engine.driving import PATIENCE

PROMPT = random_prompt(40)
DAEMON = """
import logging, sys
from kvtransfer_services.worker.settings import WorkerSettings
from kvtransfer_services.daemon.monitor import Monitor
assert "torch" not in sys.modules
from kvtransfer_services.worker.daemon import serve
logging.basicConfig(level=logging.INFO, format="%(message)s")
model, device = sys.argv[1:]
serve(WorkerSettings(role="prefill", model=model, device=device, port=0, num_blocks=8), Monitor())
assert "transformers" not in sys.modules
"""


def test_a_daemon_serves_another_process_freezes_and_stops_cleanly(device, llama, start):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", DAEMON, llama, device]
    decode = start("decode", device=device, peer_timeout=2)
    expected = reference_tokens(llama, PROMPT, 8)
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as daemon:
        try:
            log = ""
            while "ready on" not in log and (line := daemon.stderr.readline()):
                log += line
            assert "8 blocks of 16 tokens" in log
            with WorkerClient(log.split()[-1]) as client:
                with client.prefill(PROMPT) as prefill:
                    prefill.wait()
                    answer = decode.decode(PROMPT, prefill.ticket)
                assert (answer.tokens, answer.handoff.transport) == (expected, "local")
                with client.prefill(PROMPT) as prefill:
                    prefill.wait()
                    daemon.send_signal(signal.SIGSTOP)
                    os.waitpid(daemon.pid, os.WUNTRACED)
                    answer = decode.decode(PROMPT, prefill.ticket)
                    daemon.send_signal(signal.SIGCONT)
                # On one host, KV that is computed needs nothing more of its owner.
                assert (answer.tokens, answer.handoff.route) == (expected, "disaggregated")
                with client.prefill(PROMPT):
                    # Together, as from a terminal and a supervisor that both saw Ctrl-C.
                    daemon.send_signal(signal.SIGSTOP)
                    os.waitpid(daemon.pid, os.WUNTRACED)
                    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCONT):
                        daemon.send_signal(number)
                    assert daemon.wait(PATIENCE) == 0
            assert "Traceback" not in daemon.stderr.read()
        finally:
            daemon.kill()


@pytest.mark.parametrize("flag", ["port", "data_port"])
def test_a_busy_port_is_reported_before_the_model_is_opened(flag, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as occupant:
        port = occupant.getsockname()[1]
        with pytest.raises(ConfigError, match=f"{port}: Address already in use"):
            serve(
                WorkerSettings(role="decode", model=str(tmp_path), **{"port": 0, flag: port}),
                Monitor(),
            )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"host": "0.0.0.0"}, "KVTRANSFER_TOKEN"),
        ({"transport": "pigeon"}, "--transport is pigeon"),
        ({"port": 70000}, "--port is 70000"),
        ({"max_requests": 1024}, "--max-requests is 1024"),
        ({"lease_ttl": 0}, "--lease-ttl is 0"),
        ({"role": "both"}, "role is both"),
    ],
)
def test_bad_settings_are_reported_before_the_model_is_opened(settings, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        serve(
            WorkerSettings(**{"role": "decode", "model": str(tmp_path), "port": 0} | settings),
            Monitor(),
        )
