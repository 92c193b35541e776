"""What Compose and Kustomize make of our files, and the containers that this asks for."""

import json
import os
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import yaml

from kvtransfer.settings import parse_size
from tests.deploy import image

STACKS = {"cpu": [""], "gpu": ["", ".gpu"], "vllm": ["", ".gpu", ".vllm"]}
OVERLAYS = sorted(path.name for path in (image.ROOT / "deploy/kubernetes/overlays").iterdir())


@dataclass(frozen=True)
class Spec:
    target: str
    """Of the Dockerfile."""
    command: list
    variables: dict
    mounts: dict
    """By path: a volume's name, and whether it is read-only."""
    cpus: float | None = None
    memory: int | None = None
    grace: int = 10
    """Seconds from SIGTERM to SIGKILL."""


def compose(stack, folder, **dotenv):
    """The services by name, for a project in that folder with such a .env file."""
    if dotenv:
        (folder / ".env").write_text("".join(f"{name}={dotenv[name]}\n" for name in dotenv))
    files = [f"--file={image.ROOT}/docker-compose{part}.yml" for part in STACKS[stack]]
    command = ["docker-compose", f"--project-directory={folder}", *files, "config", "--format=json"]
    done = subprocess.run(command, capture_output=True, text=True, env={"PATH": os.environ["PATH"]})
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


def of_service(service):
    target = service["build"]["target"]
    variables, _, entry = image.settings(target)
    return Spec(
        target,
        (service["entrypoint"] or entry) + service["command"],
        variables | service.get("environment", {}),
        {v["target"]: (v["source"], v.get("read_only", False)) for v in service["volumes"]},
        service.get("cpus"),
        int(service.get("mem_limit", 0)) or None,
        int(service.get("stop_grace_period", "10s").removesuffix("s")),
    )


def render(folder):
    """The objects of a kustomization."""
    done = subprocess.run(["kustomize", "build", folder], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return list(yaml.safe_load_all(done.stdout))


def overlay(name):
    return render(image.ROOT / "deploy/kubernetes/overlays" / name)


def with_components(name, *components, **more):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "ours").symlink_to(image.ROOT / "deploy/kubernetes")
        added = [f"ours/components/{each}" for each in components]
        own = {"resources": [f"ours/overlays/{name}"], "components": added} | more
        Path(folder, "kustomization.yaml").write_text(yaml.safe_dump(own))
        return render(folder)


def named(objects, *kinds):
    return {each["metadata"]["name"]: each for each in objects if each["kind"] in kinds}


def pods(objects):
    workloads = named(objects, "Deployment", "StatefulSet")
    return {name: workload["spec"]["template"] for name, workload in workloads.items()}


def container_of(pod):
    [container] = pod["spec"]["containers"]
    return container


def of_pod(objects, name, address):
    pod = pods(objects)[name]
    container, given = container_of(pod), {}
    for source in container["envFrom"]:
        if not source.get("secretRef", {}).get("optional"):
            given |= named(objects, "ConfigMap")[source["configMapRef"]["name"]]["data"]

    def expand(text):
        return re.sub(r"\$\((\w+)\)", lambda m: given[m[1]], text)

    for each in container["env"]:
        field = each.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath")
        given[each["name"]] = {None: expand(each.get("value", "")), "status.podIP": address}[field]
    arguments = [*map(expand, container["args"])]
    secrets = {
        v["name"]: v["secret"]["secretName"] for v in pod["spec"]["volumes"] if "secret" in v
    }
    mounts = {
        m["mountPath"]: (secrets.get(m["name"], f"{name}-{m['name']}"), m.get("readOnly", False))
        for m in container["volumeMounts"]
    }
    target, limits = container["image"].rpartition(":")[2], container["resources"]["limits"]
    variables, _, entry = image.settings(target)
    pause = container.get("lifecycle", {}).get("preStop", {}).get("sleep", {}).get("seconds", 0)
    return Spec(
        target,
        entry + arguments,
        variables | given,
        mounts,
        float(limits.get("cpu", 0)) or None,
        parse_size(limits["memory"]),
        pod["spec"]["terminationGracePeriodSeconds"] - pause,
    )
