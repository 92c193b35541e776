"""The containers of docker-compose.yml, started one by one without Docker."""

import stat

from tests.cluster import START_SECONDS
from tests.deploy.manifests import compose, of_service
from tests.waiting import wait_until

DOTENV = {
    "KVTRANSFER_MODEL": "/cache/model",
    "KVTRANSFER_TRANSPORT": "zmq",
    "WORKER_CPUS": 1.5,
    "WORKER_MEMORY": "64m",
    "STORE_MEMORY": "256m",
}


class Project:
    def __init__(self, runtime, **dotenv):
        self._runtime, self._services = runtime, compose("cpu", runtime.folder, **DOTENV | dotenv)

    def start(self, name):
        container = self._runtime.start(name, of_service(self._services[name]))
        kind, *check = self._services[name].get("healthcheck", {"test": ["CMD"]})["test"]
        assert kind == "CMD"
        container.healthy = lambda: container.succeeds(check)
        return container

    def make_token(self):
        self.start("token").await_end()
        path = self._runtime.volume("token") / "token"
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        return path.read_text().strip()


def await_health(*containers):
    for container in containers:
        wait_until(container.healthy, START_SECONDS, every=0.25)
