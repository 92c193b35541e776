import os
import sys
from contextlib import nullcontext

import pytest

from kvtransfer_services.cli import main, serving
from kvtransfer_services.router import daemon as router
from kvtransfer_services.store import daemon as store
from tests.certificates import Authority
from tests.deploy.api_server import ApiServer


@pytest.fixture(scope="session")
def api_server(tmp_path_factory):
    with ApiServer(tmp_path_factory.mktemp("kubernetes")) as server:
        if folder := os.environ.get("CRDS"):
            server.run("kubectl", "create", f"--filename={folder}")
            server.run("kubectl", "wait", "--for=condition=established", "crd", "--all")
        yield server


@pytest.fixture
def namespace(api_server):
    return api_server.namespace()


@pytest.fixture
def parse(monkeypatch, tmp_path):
    """Runs a container's command line, and gives the settings that its daemon would start with."""
    found = []
    monkeypatch.setattr(serving, "_become_daemon", lambda *_: None)
    monkeypatch.setattr(serving, "_monitored", lambda _: nullcontext())
    monkeypatch.setattr(serving, "_work", found.append)
    monkeypatch.setattr(router, "serve", found.append)
    monkeypatch.setattr(store, "serve", lambda settings, _: found.append(settings))
    (token := tmp_path / "token").write_text("secret")
    authority = Authority(tmp_path)
    cert, key = authority.issue()
    files = {"token": token, "tls.crt": cert, "tls.key": key, "ca.crt": authority.ca}

    def with_our_file(container, text):
        """A file of a Secret must be mounted read-only. Ours then takes its place."""
        flag, equals, path = text.rpartition("=")
        if not path.startswith("/run/"):
            return text
        folder, name = os.path.split(path)
        assert container.mounts[folder]
        return f"{flag}{equals}{files[name]}"

    def parse(container):
        with monkeypatch.context() as patch, pytest.raises(SystemExit) as ended:
            for name, value in container.variables.items():
                patch.setenv(name, with_our_file(container, value))
            patch.setattr(sys, "argv", [with_our_file(container, w) for w in container.command])
            main()
        assert (container.command[0], ended.value.code) == ("kvtransfer", 0)
        return found.pop()

    return parse
