"""The suite's own Docker daemon, and our Compose project on it."""

import json
import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.cluster import ROOT, START_SECONDS, Process, Router
from tests.deploy.manifests import output
from tests.waiting import wait_until

TOOLS = ROOT / "build/deploy"
CONTAINERD = "/run/containerd/containerd.sock"
BASE_IMAGE = "python:3.11-slim-bookworm"
NODE = "192.0.2.1"
"""This machine's address in the network that tests/containers/isolate made."""

_CONTAINERD_CONFIG = """
version = 2
root = "{scratch}/containerd"
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "pause:own"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {{bin_dir = "{tools}/lib/cni", conf_dir = "/run/cni-config"}}
"""


def docker(*arguments, **options):
    return output("docker", *arguments, **options).strip()


def build_target(clone, target, **arguments):
    """Builds a target of our Dockerfile as kvtransfer:TARGET, with those build arguments."""
    options = [f"--build-arg={name}={value}" for name, value in arguments.items()]
    options += "--file=deploy/Dockerfile", f"--target={target}", f"--tag=kvtransfer:{target}"
    docker("build", *options, ".", cwd=clone)


def import_tree(name, tree, *more):
    """Makes an image of a Debian tree that `run` made, and of what more arguments of tar add."""
    settings = (
        "--change=ENV PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels PATH=/usr/local/bin:/usr/sbin:/usr/bin"
    )
    with subprocess.Popen(["tar", "-cC", TOOLS / tree, ".", *more], stdout=subprocess.PIPE) as tar:
        docker("import", settings, "-", name, stdin=tar.stdout)
    assert tar.returncode == 0


@contextmanager
def docker_daemon():
    """Starts containerd, which the kubelet uses too, and Docker on it with the base image."""
    scratch = os.environ["SCRATCH"]
    config = Path("/run/containerd.toml")
    config.write_text(_CONTAINERD_CONFIG.format(scratch=scratch, tools=TOOLS))
    options = f"""
        --config-file=/run/daemon.json --containerd={CONTAINERD} --data-root={scratch}/docker
        --cgroup-parent={os.environ["CGROUP"]} --exec-opt=native.cgroupdriver=cgroupfs
        --dns={NODE} --oom-score-adjust=0 --userland-proxy-path={TOOLS}/debian/usr/sbin/docker-proxy
    """
    Path("/run/daemon.json").write_text("{}")
    with ExitStack() as stack:
        stack.enter_context(Process(["containerd", f"--config={config}"])).wait_for(
            "successfully booted"
        )
        stack.enter_context(Process(["dockerd", *options.split()])).wait_for("API listen on")
        import_tree(BASE_IMAGE, "base")
        yield


def copy_of_the_repository(folder):
    """The files that a clone would have, with any changes that are not yet committed."""
    listed = output("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in filter(None, listed.split("\0")):
        if os.path.lexists(ROOT / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    return folder


class Project:
    """docker-compose.yml in a folder of its own."""

    def __init__(self, folder):
        self.folder = folder

    def compose(self, *arguments):
        return docker("compose", *arguments, cwd=self.folder)

    def configure(self, **dotenv):
        dotenv["HF_HUB_OFFLINE"] = 1
        (self.folder / ".env").write_text("".join(f"{name}={dotenv[name]}\n" for name in dotenv))

    def add_to_cache(self, folder, path):
        """Copies a folder into the volume that holds the models."""
        script = f"mkdir -p {path} && cp -r /given/. {path}"
        options = "--no-deps", "--rm", f"--volume={folder}:/given:ro", "--entrypoint=sh"
        self.compose("run", *options, "prefill", "-c", script)

    def up(self, *options):
        """Returns the router once every health check passes."""
        self.compose("up", "--wait", f"--wait-timeout={START_SECONDS}", *options)
        return Router("http://127.0.0.1:8000", self.token())

    def token(self):
        return self.compose("exec", "router", "cat", "/run/kvtransfer/token")

    def containers(self, *services):
        ids = self.compose("ps", "--all", "--quiet", *services).split()
        return json.loads(docker("inspect", *ids))

    def addresses(self, *services):
        networks = (each["NetworkSettings"]["Networks"] for each in self.containers(*services))
        return {network["kvtransfer_default"]["IPAddress"] for network in networks}

    def logs(self, *services):
        return self.compose("logs", "--no-log-prefix", *services)

    def await_log(self, service, text):
        wait_until(lambda: text in self.logs(service), START_SECONDS, every=0.5)

    @contextmanager
    def used(self, **dotenv):
        """Takes the containers down afterwards, and keeps the volumes."""
        self.configure(**dotenv)
        try:
            yield self
        finally:
            print(self.compose("logs", "--tail=100"))  # pytest shows it after a failure.
            self.compose("down")
