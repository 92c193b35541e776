"""Real daemons: what they print with JSON logs, and how they end at a limit of the host."""

import errno
import json
import os
import sys

import pytest

from kvtransfer.errors import KVTransferError
from kvtransfer_services.daemon.process import report
from tests.cluster import Process, Program, Router, environment
from tests.waiting import wait_until

# A worker whose work is the Python in $WORK.
SCRIPT = """
import ctypes, os, threading, warnings
from kvtransfer_services.cli import main, serving
serving._work = lambda _: exec(os.environ["WORK"])
main()
"""


def run(work, *options, prefix=(), **env):
    command = [*prefix, sys.executable, "-c", SCRIPT, "decode", "--model=m", "--port=0", *options]
    with Process(command, environment(WORK=work, **env)) as daemon:
        status = daemon.finish()
        if status < 0:  # Nothing waited for the relay.
            wait_until(lambda: daemon.output.endswith("\n"))
        return status, daemon.output.splitlines()


def test_with_json_every_line_is_an_object(tmp_path):
    (token := tmp_path / "token").write_text("token")
    work = r"""
os.write(2, b"E1229 10:00:00.0 1 thd.cc:157] native \xff\x1b[2J\n")
print("printed")
warnings.warn("warned")
import logging; logging.getLogger("kvtransfer").warning("check --token-file")
raise ValueError("uncaught")
"""
    status, lines = run(work, "--log-format=JSON", KVTRANSFER_TOKEN_FILE=str(token))
    events = {event["message"]: event for event in map(json.loads, lines)}
    assert status == 1 and len(events) == 5 and all(line.isprintable() for line in lines)
    assert {"printed", "check KVTRANSFER_TOKEN_FILE"} < events.keys()
    assert [events[text]["level"] for text in events if "native" in text] == ["error"]
    assert "uncaught" in events["an unexpected error ends the program"]["traceback"]


def test_with_json_a_late_refusal_is_one_error():
    status, [line] = run("raise serving.ConfigError('no')", "--log-format=json")
    assert (status, json.loads(line)["level"], json.loads(line)["message"]) == (2, "error", "no")


def test_the_last_words_of_a_crash_are_an_object():
    work = "os.write(2, b'last words'); os.kill(os.getpid(), 9)"
    status, [line] = run(work, "--log-format=json")
    assert (status, json.loads(line)["message"]) == (-9, "last words")


@pytest.mark.thorough
def test_a_router_logs_only_objects_while_a_worker_is_frozen(opened, model):
    options = "--model", model, "--port", 0, "--log-format=json", "--peer-timeout=1"
    worker = opened(Program("decode", *options, "--device=cpu", "--num-blocks=8"))
    address = worker.wait_for(r"ready on ([\d.:]+)")[1]
    program = opened(Program("router", *options, "--decode", address))
    router = Router(program.wait_for(r"serving on (http[\d.:/]+)")[1])
    opened(router.http)
    wait_until(lambda: router.states() == ["ready"])
    with worker.frozen():
        wait_until(lambda: router.states() == ["unreachable"])
    worker.wait_for("ping_timeout")  # gRPC's own line.
    wait_until(lambda: router.states() == ["ready"])
    for daemon in (program, worker):
        daemon.process.terminate()
        assert daemon.finish() == 0 and not daemon.family()
        assert all(json.loads(line)["message"] for line in daemon.output.splitlines())


@pytest.mark.parametrize(
    ("limits", "work", "remedy"),
    [
        ("--nofile=20", "", "ulimit -n"),
        ("--nofile=64", "[os.pipe() for _ in range(64)]", "ulimit -n"),
        ("--as=4000000000", "bytes(1 << 32)", "ulimit -v"),
        # Threads fail for their stacks, since `ulimit -u` does not bind root.
        ("--as=4000000000 --stack=500000000", "", "ulimit -u"),
        ("--fsize=4096", "os.ftruncate(os.memfd_create('pool'), 8192)", "ulimit -f"),
        ("", "os.write(os.open('/dev/full', os.O_WRONLY), b'x')", "free some space"),
    ],
)
def test_a_limit_of_the_host_is_one_message_and_status_2(limits, work, remedy):
    status, [line] = run(work, prefix=["prlimit", *limits.split()])
    assert status == 2 and line.startswith("error: ") and remedy in line


@pytest.mark.parametrize("code", [errno.EROFS, errno.EACCES, errno.EDQUOT, errno.ENOMEM])
def test_a_limit_is_found_behind_another_error(code, capsys):
    error = KVTransferError("the engine has failed")
    error.__cause__ = RuntimeError(f"torch says: {os.strerror(code)}")
    assert report(error) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert os.strerror(code) in line
