"""Every command line and variable of Compose, the overlays and the chart, through real parsers."""

import json
import os
import re

import pytest
import typer

from kvtransfer.settings import variable
from kvtransfer_services.cli import app
from tests.cluster import ROOT
from tests.deploy.manifests import (
    EXAMPLES,
    OVERLAYS,
    ROLES,
    STACKS,
    chart,
    compose,
    of_pod,
    of_service,
    output,
    overlay,
    pods,
)

pytestmark = pytest.mark.deploy

CLOSING_SECONDS = 5
"""For a daemon to close, after its drain."""
WAYS = [
    *(f"compose {name}" for name in STACKS),
    *(f"overlay {name}" for name in OVERLAYS),
    *(f"chart {name}" for name in EXAMPLES),
    "chart cpu tls",
    "chart sglang production tls",
    "chart multi-node production tls",
]
PARSERS = {
    "vllm": """
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser
parser = make_arg_parser(FlexibleArgumentParser())
""",
    "sglang": """
import argparse
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs
load_plugins()
ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
""",
}


def containers_of(way, folder):
    kind, *names = way.split()
    if kind == "compose":
        services = compose(*names, folder)
        return {role: of_service(services[role]) for role in ROLES}
    objects = {"overlay": overlay, "chart": chart}[kind](*names)
    return {component: of_pod(objects, component) for component in pods(objects)}


@pytest.mark.parametrize("way", WAYS)
def test_the_daemons_take_their_options_and_agree_with_each_other(way, parse, tmp_path):
    containers, prefix = containers_of(way, tmp_path), "demo-" * way.startswith("chart")
    front = parse(containers["router"])
    assert front.shutdown_timeout + CLOSING_SECONDS < containers["router"].grace
    if "store" in containers:
        store = parse(containers["store"])
        assert (front.store, store.http_port) == (f"{prefix}store:{store.port}", 8000)
        assert store.disk in containers["store"].mounts
    for role in ("prefill", "decode"):
        container, host = containers[role], prefix + role
        has_store = (container.target, role) != ("sglang", "decode")
        assert container.variables.get("KVTRANSFER_STORE") == (front.store if has_store else None)
        if container.target in PARSERS:
            model, drain, address = engine_worker(container, role, host)
        else:
            worker = parse(container)
            assert (worker.role, worker.http_port) == (role, 8000)
            assert worker.device.startswith("cuda") == (container.target == "cuda")
            model, drain, address = worker.model, worker.shutdown_timeout, f"{host}:{worker.port}"
        assert (model, [address]) == (front.model, getattr(front, role))
        assert drain + CLOSING_SECONDS < container.grace


def engine_worker(container, role, host):
    """Returns the model, the shutdown timeout, and the URL that a router must be given."""
    program, verb, *words = container.command
    assert (program, verb) == (container.target, "serve")
    options = dict(word.partition("=")[::2] for word in words)
    spans_nodes = container.target == "vllm" and "--nnodes" in options
    assert container.variables["KVTRANSFER_HOST"] == (
        "0.0.0.0" if spans_nodes else options["--host"]
    )
    scheme = "https" if "--ssl-certfile" in options else "http"
    url = f"{scheme}://{host}:{options['--port']}?kv_port="
    if container.target == "sglang":
        assert options["--disaggregation-mode"] == role
        return options["--model-path"], 0, url + options["--disaggregation-bootstrap-port"]
    config = json.loads(options["--kv-transfer-config"])
    assert config["kv_role"] == {"prefill": "kv_producer", "decode": "kv_consumer"}[role]
    return words[0], int(options["--shutdown-timeout"]), f"{url}{config['kv_port']}"


@pytest.mark.parametrize("way", WAYS)
def test_every_variable_is_that_of_an_option(way, tmp_path):
    """A misspelt one would be ignored."""
    commands = typer.main.get_command(app).commands
    known = {variable(option.opts[0]) for role in ROLES for option in commands[role].params}
    given = {name for each in containers_of(way, tmp_path).values() for name in each.variables}
    assert {name for name in given if name.startswith("KVTRANSFER_")} - known == set()


@pytest.mark.parametrize("engine", PARSERS)
def test_the_engines_own_parser_reads_its_command_lines(engine, tmp_path):
    if not (python := ROOT / f"build/{engine}/bin/python").exists():
        pytest.skip(f"make test-{engine} installs the engine")
    containers = [each for way in WAYS for each in containers_of(way, tmp_path).values()]
    spanning = chart(engine, decode={"nodes": 2, "tensorParallelSize": 4}, servedModelName="a")
    containers += of_pod(spanning, "decode"), of_pod(spanning, "decode-follower")
    lines = [each.command[2:] for each in containers if each.target == engine]
    script = f"{PARSERS[engine]}\nfor line in {lines}: print('port', parser.parse_args(line).port)"
    paths = {"vllm": "build/vllm/newest", "sglang": "tests/sglang/shims"}
    env = os.environ | {"PYTHONPATH": str(ROOT / paths[engine]), "SGLANG_USE_CPU_ENGINE": "1"}
    printed = output(python, "-c", script, env=env | {"HF_HUB_OFFLINE": "1"}, cwd=tmp_path)
    assert re.findall(r"(?m)^port (\d+)", printed) == ["8000"] * len(lines) != []


@pytest.mark.parametrize(("engine", "name"), [("vllm", "newest"), ("sglang", "version")])
def test_the_images_have_the_newest_release_that_we_test(engine, name):
    [version] = re.findall(rf"(?m)^{name}=(.*)", (ROOT / f"tests/{engine}/run").read_text())
    dockerfile = (ROOT / "deploy/Dockerfile").read_text()
    assert re.findall(rf"ARG {engine.upper()}_IMAGE=.*:v(.*)", dockerfile) == [version]
