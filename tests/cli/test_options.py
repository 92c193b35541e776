import json
import re
import socket
import subprocess
import sys
import tomllib

import pytest

from kvtransfer import Trust
from kvtransfer.settings import variable
from kvtransfer_services.cli import main, serving
from kvtransfer_services.cli.options import invocation
from kvtransfer_services.daemon.settings import LogSettings
from kvtransfer_services.router import daemon
from kvtransfer_services.router.settings import RouterSettings
from kvtransfer_services.worker.settings import WorkerSettings
from tests.cluster import ROOT, reserved_port


@pytest.fixture
def run(monkeypatch):
    """Runs the program in this process, and returns its exit status."""
    monkeypatch.setattr(serving, "_become_daemon", lambda _, given: given.build(LogSettings))
    monkeypatch.setattr("torch.set_num_threads", lambda _: None)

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
        ("decode --model m --port 0 --max-num-seqs -1", "greater than or equal to 1"),
        ("router --model m --prefill , --decode 127.0.0.1:1", "--prefill"),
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


ROUTER, DECODE = "router --model m --port 0 --decode CLOSED", "decode --model m --port 0"


@pytest.fixture(params=["flag", "variable"])
def give(request, run, opened):
    """Runs a command with one more option. Returns the status, and what the user called it."""
    closed = f"127.0.0.1:{opened(reserved_port())}"

    def give(command, option, text):
        command, text = (str(each).replace("CLOSED", closed) for each in (command, text))
        if request.param == "flag":
            return run(*command.split(), f"{option}={text}"), option
        return run(*command.split(), **{variable(option): text}), variable(option)

    return give


@pytest.mark.parametrize(
    ("command", "option", "text", "value"),
    [
        (DECODE, "--max-model-len", "4k", 4000),
        (DECODE, "--max-model-len", " 4K ", 4096),
        (DECODE, "--max-model-len", "25.6k", 25_600),
        (DECODE, "--max-model-len", "Auto", None),
        (DECODE, "--device", "CUDA:1", "cuda:1"),
        (DECODE, "--load-format", " Dummy", "dummy"),
        (DECODE, "--lease-ttl", "500MS", 0.5),
        (DECODE, "--shutdown-timeout", "0", 0),
        (DECODE, "--store", "127.0.0.1:1 ", "127.0.0.1:1"),
        (DECODE, "--ucx-devices", "mlx5_0:1, mlx5_1:1,", "mlx5_0:1,mlx5_1:1"),
        (ROUTER, "--policy", "Round_Robin", "round_robin"),
        (ROUTER, "--prefill", "a:1,b:2, c:3 d:4 ", ["a:1", "b:2", "c:3", "d:4"]),
        (ROUTER, "--served-model-name", "A, b", ["A", "b"]),
        ("router --model m", "--decode", "HTTP://a:1", ["http://a:1"]),
    ],
)
def test_values_are_taken_as_people_type_them(give, served, command, option, text, value):
    assert give(command, option, text)[0] == 0
    assert getattr(served[0], option[2:].replace("-", "_")) == value


@pytest.mark.parametrize("level", ["INFO", "error", " Warning"])
def test_a_log_level_is_taken_in_any_case(give, served, monkeypatch, level):
    logs = []
    monkeypatch.setattr(serving, "_become_daemon", lambda _, at: logs.append(at.build(LogSettings)))
    assert give(DECODE, "--log-level", level)[0] == 0
    assert logs[0].log_level == level.strip().lower()


def test_other_commands_read_values_alike(run, capsys, model):
    env = {"KVTRANSFER_JSON": " On", "KVTRANSFER_TO": "TP=2"}
    assert run("plan", "--model", f"{model} ", "--tokens", "1K", **env) == 0
    reads = json.loads(capsys.readouterr().out)["reads"]
    assert [(read["destination"], read["tokens"]) for read in reads] == [(0, 1024), (1, 1024)]


@pytest.mark.parametrize(
    ("command", "option", "text"),
    [
        ("store --port 0", "--memory", "4"),
        ("store --port 0", "--memory", "4096"),
        ("store --port 0", "--memory", "-1GiB"),
        ("store --port 0", "--disk-size", "100"),
        ("store --port 0", "--disk-size", "999999999TiB"),
        ("up --model m", "--memory", "4k"),
        ("up --model m", "--decode", "1000"),
        (DECODE, "--threads", "100000"),
        (DECODE, "--block-size", "1G"),
        (DECODE, "--num-blocks", "1.5"),
        (DECODE, "--max-num-batched-tokens", "9" * 30),
        (DECODE, "--lease-ttl", "inf"),
        (ROUTER, "--queue-timeout", "nan"),
        (ROUTER, "--max-queued", "-1k"),
        (ROUTER, "--prefill", "nowhere"),
        (ROUTER, "--policy", "luck"),
        ("plan --model m", "--link-speed", "nan"),
        ("bench transfer", "--link-speed", "nan"),
        ("bench transfer", "--device", "tpu"),
        ("bench trace file", "--prefill-rate", "inf"),
        ("doctor", "--peer", "nowhere"),
        # These are found wrong only later.
        (ROUTER, "--token-file", "/absent/token"),
        ("status CLOSED", "--token-file", "/absent/token"),
        ("plan", "--model", "/absent/model"),
        ("bench plan", "--shape", "round"),
        ("doctor", "--device", "cuda:99"),
        (DECODE, "--device", "cuda:99"),
        (DECODE, "--transport", "pigeon"),
        ("store --port 0", "--memory", "1000TiB"),
        ("store --port 0", "--disk", "/dev/null/store"),
    ],
)
def test_a_bad_value_is_refused_by_the_name_that_it_came_under(give, capsys, command, option, text):
    status, origin = give(command, option, text)
    [line] = capsys.readouterr().err.splitlines()
    assert status == 2 and origin in line
    assert {option, variable(option)} & set(re.findall(r"[\w-]+", line)) == {origin}


@pytest.mark.parametrize(
    ("command", "option"),
    [
        ("store", "--port"),
        (DECODE, "--data-port"),
        (DECODE, "--http-port"),
        (ROUTER.replace("--port 0", ""), "--port"),
    ],
)
def test_a_busy_port_is_traced_to_its_origin(give, capsys, command, option):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        status, origin = give(command, option, port := busy.getsockname()[1])
    assert status == 2 and capsys.readouterr().err.endswith(f"({port} is from {origin})\n")


def test_a_variable_that_has_no_flag_here_is_named(give, capsys, monkeypatch):
    monkeypatch.setenv("KVTRANSFER_TLS_CA", "/absent/ca")
    assert give("status CLOSED", "--api-key", "key")[0] == 2
    assert "cannot read KVTRANSFER_TLS_CA /absent/ca" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "option", "text"),
    [
        (ROUTER, "--api-key", "secret\N{EURO SIGN}"),
        (ROUTER, "--prefill", "http://user:secret@CLOSED"),
        (ROUTER, "--prefill", "user:secret@CLOSED"),
        (ROUTER, "--store", "valkey://:secret@CLOSED"),
        (ROUTER, "--token", "secret\N{EURO SIGN}"),
        ("store --port 0", "--backend", "ftp://:secret@CLOSED"),
        ("status CLOSED", "--api-key", "secret\N{EURO SIGN}"),
    ],
)
def test_no_error_repeats_a_secret(give, capsys, command, option, text):
    assert give(command, option, text)[0] == 2
    assert "secret" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "command",
    ["{}", "plan --{}", "plan --model={}", "plan --model=m {}", "bench store {}", "bench trace {}"],
)
def test_a_users_text_is_escaped_in_errors(run, capsys, command):
    assert run(*(word.format("[red]\x1b[2J\n\udcff") for word in command.split())) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert line.isprintable() and r"[red]\x1b[2j" in line.lower()


@pytest.mark.parametrize("mistake", ["--port=x", "--no-such-option", "--log-level=loud"])
def test_with_json_logs_a_mistake_is_an_object(give, capsys, mistake):
    assert give(f"store {mistake}", "--log-format", "JSON")[0] == 2
    event = json.loads(capsys.readouterr().err)
    assert (event["level"], event["daemon"]) == ("error", "store")


def test_a_config_file_yields_to_variables_and_flags(run, served, tmp_path):
    text = "# ours\nmodel: 1.10\nport: 1\nmax-queued: 2\nqueue_timeout: 3m\ndecode: [a:1, b:2]\n"
    (file := tmp_path / "router.yaml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert run("router", "--config", file, "--port", 7, KVTRANSFER_MAX_QUEUED="8") == 0
    seen = [getattr(served[0], name) for name in ("model", "port", "max_queued", "queue_timeout")]
    assert (seen, served[0].decode) == (["1.10", 7, 8, 180], ["a:1", "b:2"])


@pytest.mark.parametrize("command", ["router", "prefill", "decode", "store"])
@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("prot: 1", "key prot of .* is unknown; did you mean port"),
        ("port: many", "key port of .*many"),
        ("port: {a: 1}", "key port of .* plain value"),
        ("port: 'secret", "^(?!.*secret).*not valid YAML at line 1"),
        ("- port", "must have lines such as"),
    ],
)
def test_a_wrong_config_file_is_refused_by_name(run, capsys, tmp_path, command, text, words):
    (file := tmp_path / "c.yaml").write_text(text)
    env = {"KVTRANSFER_MODEL": "m", "KVTRANSFER_CONFIG": str(file)}
    assert run(command, **env) == 2
    assert re.search(words, capsys.readouterr().err)
