import socket
import subprocess
import sys
import tomllib

import pytest

from kvtransfer import Trust
from kvtransfer_services.cli import main, serving
from kvtransfer_services.cli.options import invocation
from kvtransfer_services.router import daemon
from kvtransfer_services.router.settings import RouterSettings
from kvtransfer_services.worker.settings import WorkerSettings
from tests.cluster import ROOT


@pytest.fixture
def run(monkeypatch):
    """Runs the program in this process, and returns its exit status."""
    monkeypatch.setattr(serving, "_become_daemon", lambda *_: None)

    def run(*arguments, **env):
        monkeypatch.setattr(sys, "argv", ["kvtransfer", *map(str, arguments)])
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code

    return run


@pytest.fixture
def served(monkeypatch):
    """The settings that daemons would have been started with."""
    settings = []
    monkeypatch.setattr(serving, "_work", settings.append)
    monkeypatch.setattr(daemon, "serve", settings.append)
    return settings


def test_an_option_beats_its_variable_which_beats_the_default(run, served):
    env = {"KVTRANSFER_PORT": "1", "KVTRANSFER_BLOCK_SIZE": "32", "KVTRANSFER_ALLOW_LOSSY": "true"}
    assert run("decode", "--model", "m", "--port", 2, **env) == 0
    assert served == [
        WorkerSettings(role="decode", model="m", port=2, block_size=32, allow_lossy=True)
    ]


@pytest.mark.parametrize(
    ("command", "settings"),
    [
        (
            "prefill",
            WorkerSettings(
                role="prefill", model="-m", port=0, threads=3, trust=Trust("key", insecure=True)
            ),
        ),
        (
            "router",
            RouterSettings(
                model="m",
                served_model_name=["n", "-o"],
                prefill=["c:3"],
                decode=["a:1", "b:2"],
                api_key="key",
            ),
        ),
    ],
)
def test_settings_reach_a_child_with_no_secret_among_its_arguments(run, served, command, settings):
    arguments, secrets = invocation(settings)
    assert "key" not in " ".join(arguments)
    assert run(command, *arguments, **secrets) == 0
    assert served == [settings]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("prefill --port 1", "--model"),
        ("prefill --model m --port 1 --token secret", "--token"),
        ("decode --model m --port 1 --block-size big", "--block-size"),
        ("decode --model m --port 1 --block-size 0", "--block-size is 0"),
        ("router --model m", "no decode worker"),
        ("router --model m --decode nowhere", "'nowhere' is not an address"),
        ("router --model m --decode 127.0.0.1:1 --api-key=", "--api-key"),
        ("router --model m --decode 127.0.0.1:1 --host 0.0.0.0", "KVTRANSFER_TOKEN"),
        ("up --model m --host 0.0.0.0", "KVTRANSFER_TOKEN"),
        ("router --model m --decode 127.0.0.1:1 --policy luck", "--policy is luck"),
        ("router --model m --decode 127.0.0.1:1 --max-queued -1", "--max-queued is -1"),
        ("router --model m --decode 127.0.0.1:1 --queue-timeout nan", "--queue-timeout is nan"),
        ("decode --model m --port 1 --shutdown-timeout -1", "--shutdown-timeout is -1"),
        ("decode --model m --port 0 --http-port 0", "--http-port is 0"),
        ("store --port 0 --http-port 70000", "--http-port is 70000"),
        ("up --model m --decode 0", "--decode is 0"),
        ("up --model m --port 70000", "--port is 70000"),
        ("demo --max-tokens 0", "--max-tokens is 0"),
    ],
)
def test_a_mistake_is_one_message_and_status_2(run, capsys, arguments, message):
    assert run(*arguments.split()) == 2
    [line] = (line for line in capsys.readouterr().err.splitlines() if "rror: " in line)
    assert message in line


@pytest.mark.parametrize("command", ["prefill", "decode", "router --decode 127.0.0.1:1", "up"])
def test_a_busy_port_is_one_message_and_status_2(run, capsys, command):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        assert run(*command.split(), "--model", "m", "--port", port) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith(f"error: cannot listen on 127.0.0.1:{port}: Address already in use")


def test_the_version_is_the_packages_and_has_no_variable(run, capsys):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert run("--version") == 0
    assert capsys.readouterr().out == f"kvtransfer {project['version']}\n"
    assert run("demo", "--max-tokens=0", KVTRANSFER_VERSION="1") == 2
    assert "--max-tokens is 0" in capsys.readouterr().err


def test_the_program_starts_without_the_heavy_libraries():
    script = "import sys, kvtransfer_services.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"torch", "transformers", "numba", "numpy", "fastapi"} & set(loaded)
