"""Every command line and variable of every stack and overlay, through the real command line."""

import json
import sys
from contextlib import nullcontext

import pytest
import typer

from kvtransfer.settings import variable
from kvtransfer_services.cli import app, main, serving
from kvtransfer_services.router import daemon as router
from kvtransfer_services.store import daemon as store
from tests.deploy.manifests import OVERLAYS, STACKS, compose, of_pod, of_service, overlay

pytestmark = pytest.mark.deploy

ROLES = ("router", "prefill", "decode", "store")
CLOSING_SECONDS = 5
"""For a daemon to close, after its drain."""


@pytest.fixture(
    params=[*(f"compose {name}" for name in STACKS), *(f"overlay {name}" for name in OVERLAYS)]
)
def specs(request, tmp_path):
    kind, name = request.param.split()
    if kind == "compose":
        services = compose(name, tmp_path)
        return {role: of_service(services[role]) for role in ROLES}
    objects = overlay(name)
    return {role: of_pod(objects, role, "192.0.2.9") for role in ROLES}


@pytest.fixture
def parse(monkeypatch, tmp_path):
    """Gives the settings that a container's daemon would be started with."""
    found = []
    monkeypatch.setattr(serving, "_become_daemon", lambda *_: None)
    monkeypatch.setattr(serving, "_monitored", lambda _: nullcontext())
    monkeypatch.setattr(serving, "_work", found.append)
    monkeypatch.setattr(router, "serve", found.append)
    monkeypatch.setattr(store, "serve", lambda settings, _: found.append(settings))
    (token := tmp_path / "token").write_text("secret")

    def parse(spec):
        assert spec.mounts[spec.variables["KVTRANSFER_TOKEN_FILE"].removesuffix("/token")][1]
        with monkeypatch.context() as patch, pytest.raises(SystemExit) as ended:
            for name, value in (spec.variables | {"KVTRANSFER_TOKEN_FILE": str(token)}).items():
                patch.setenv(name, value)
            patch.setattr(sys, "argv", spec.command)
            main()
        assert (spec.command[:1], ended.value.code) == (["kvtransfer"], 0)
        return found.pop()

    return parse


def test_the_daemons_take_their_options_and_agree_with_each_other(specs, parse):
    front, shelf = parse(specs["router"]), parse(specs["store"])
    assert (front.store, shelf.http_port) == (f"store:{shelf.port}", 8000)
    assert shelf.disk in specs["store"].mounts
    assert front.shutdown_timeout + CLOSING_SECONDS < specs["router"].grace
    for role in ("prefill", "decode"):
        if (spec := specs[role]).target == "vllm":
            model, drain, address = vllm_worker(spec, role)
        else:
            worker = parse(spec)
            assert (worker.role, worker.store, worker.http_port) == (role, front.store, 8000)
            assert worker.device.startswith("cuda") == (spec.target == "cuda")
            model, drain, address = worker.model, worker.shutdown_timeout, f"{role}:{worker.port}"
        assert (model, [address]) == (front.model, getattr(front, role))
        assert drain + CLOSING_SECONDS < spec.grace


def vllm_worker(spec, role):
    program, verb, model, *words = spec.command
    options = dict(word.partition("=")[::2] for word in words)
    config = json.loads(options["--kv-transfer-config"])
    assert (program, verb) == ("vllm", "serve")
    assert config["kv_role"] == {"prefill": "kv_producer", "decode": "kv_consumer"}[role]
    assert spec.variables["KVTRANSFER_HOST"] == options["--host"]
    address = f"http://{role}:{options['--port']}?kv_port={config['kv_port']}"
    return model, int(options["--shutdown-timeout"]), address


def test_every_variable_is_that_of_an_option(specs):
    """A misspelt one would be ignored."""
    commands = typer.main.get_command(app).commands
    known = {variable(option.opts[0]) for role in ROLES for option in commands[role].params}
    given = {name for spec in specs.values() for name in spec.variables}
    assert {name for name in given if name.startswith("KVTRANSFER_")} - known == set()
