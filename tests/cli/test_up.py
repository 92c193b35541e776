import json
import os
import re
import signal
from pathlib import Path

import pytest

from tests.checkpoints import random_prompt, reference_tokens
from tests.cluster import Program, Router
from tests.waiting import wait_until

# The parent, a router, a store and a worker of each role.
FAMILY = 5


def named_shared_memory(pids):
    """Mapped files that would outlast the processes. A memfd has no name, and goes with them."""
    maps = (line for pid in pids for line in Path(f"/proc/{pid}/maps").read_text().splitlines())
    return {line.split(maxsplit=5)[-1] for line in maps if "/dev/shm/" in line}


def test_up_serves_outlives_a_worker_and_leaves_nothing_after_ctrl_c(model):
    env = {"KVTRANSFER_PREFILL": "1", "KVTRANSFER_API_KEY": "key", "KVTRANSFER_TOKEN": "token"}
    with Program("up", "--model", model, "--port", 0, "--device", "cpu", env=env) as up:
        router = Router(up.wait_for(r"Serving on (\S+)/v1")[1])
        assert router.http.get("/v1/models").status_code == 401
        router.http.headers["Authorization"] = "Bearer key"
        prompt = random_prompt(40)
        answer = router.complete(prompt, max_tokens=4, ignore_eos=True)
        assert answer["choices"][0]["token_ids"] == reference_tokens(model, prompt, 4)
        assert answer["kv_transfer"]["transport"] == "local"
        assert len(up.family()) == FAMILY
        shared = named_shared_memory(up.family())

        os.kill(int(up.wait_for(r"prefill .* pid (\d+)")[1]), signal.SIGKILL)
        up.wait_for("prefill ended: Killed")
        assert router.complete(prompt)["kv_transfer"]["route"] == "local"
        router.http.close()

        up.press_ctrl_c()
        assert up.finish() == 0
        assert not up.family()
        assert not any(map(os.path.exists, shared))
        assert "Traceback" not in up.output


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("moment", ["first child", "children at work"])
@pytest.mark.thorough
def test_a_signal_during_start_up_leaves_no_process(model, number, moment):
    with Program("up", "--model", model, "--port", 0) as up:
        if moment == "first child":
            wait_until(lambda: len(up.family()) > 1)
        else:
            up.wait_for("loading the tokenizer")
        up.process.send_signal(number)
        assert up.finish() == (-number if number == signal.SIGKILL else 0)
        wait_until(lambda: not up.family())
        assert "Traceback" not in up.output


@pytest.mark.thorough
def test_an_unsupported_model_is_one_message_and_status_2(model, tmp_path):
    for file in Path(model).glob("*"):
        (tmp_path / file.name).write_bytes(file.read_bytes())
    config = json.loads((tmp_path / "config.json").read_bytes()) | {"model_type": "gpt2"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with Program("up", "--model", tmp_path, "--port", 0) as up:
        assert up.finish() == 2
        assert not up.family()
        assert (up.output.count("error: "), up.output.count("Traceback")) == (1, 0)
        assert "gpt2" in up.output.partition("error: ")[2]


@pytest.mark.thorough
def test_up_passes_on_every_daemons_json_log_with_one_id(model):
    options = "--device=cpu", "--log-format=json", "--log-level=debug", "--min-remote-tokens=0"
    with Program("up", "--model", model, "--port", 0, *options) as up:
        router = Router(up.wait_for(r"Serving on (\S+)/v1")[1])
        wanted = router.complete(random_prompt(300), max_tokens=2)["id"]
        router.http.close()

        def daemons():
            lines = map(json.loads, re.findall(r"^({.*})\n", up.output, re.MULTILINE))
            return {line["daemon"] for line in lines if line.get("request_id") == wanted}

        wait_until(lambda: daemons() == {"router", "prefill", "decode", "store"})
        os.kill(next(pid for pid in up.family() if b"\0prefill\0" in command_of(pid)), 9)
        up.wait_for("prefill ended: Killed")
        up.press_ctrl_c()
        assert up.finish() == 0 and not up.family()
        assert all(json.loads(line)["message"] for line in up.output.splitlines())


def command_of(pid):
    return Path(f"/proc/{pid}/cmdline").read_bytes()


@pytest.mark.thorough
def test_a_childs_refusal_is_one_object_that_names_the_parents_variable(model):
    env = {"KVTRANSFER_TRANSPORT": "pigeon", "KVTRANSFER_LOG_FORMAT": "json"}
    with Program("up", "--model", model, "--port", 0, "--prefill=0", "--no-store", env=env) as up:
        assert up.finish() == 2
        events = [*map(json.loads, up.output.splitlines())]
    [message] = (event["message"] for event in events if event["level"] == "error")
    assert message.startswith("KVTRANSFER_TRANSPORT is pigeon")
