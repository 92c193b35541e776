"""Renders our files with Compose, Kustomize and Helm, and reads the containers in the result."""

import json
import os
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import yaml

from tests.cluster import ROOT

ROLES = ("router", "prefill", "decode", "store")
STACKS = {"cpu": [""], "gpu": ["", ".gpu"], "vllm": ["", ".gpu", ".vllm"]}
OVERLAYS = sorted(path.name for path in (ROOT / "deploy/kubernetes/overlays").iterdir())
CHART = ROOT / "deploy/helm/kvtransfer"
EXAMPLES = ["cpu", *sorted(path.stem for path in CHART.glob("examples/*.yaml"))]
"""`cpu` stands for the default values."""
POD_IP = "192.0.2.9"
_FROM_THE_CONTROLLER = {"LWS_LEADER_ADDRESS": "leader", "LWS_WORKER_INDEX": "0"}


@dataclass(frozen=True)
class Container:
    target: str
    """The Dockerfile's target that it runs."""
    command: list
    variables: dict
    mounts: dict
    """For each path, whether it is read-only."""
    grace: int
    """Seconds from SIGTERM to SIGKILL."""


def output(*command, **options):
    """Runs a command that must succeed, and returns what it printed."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command}\n{done.stdout[-5000:]}{done.stderr[-5000:]}"
    return done.stdout


def entry_point(target):
    """The target's program, without an init process before it."""
    text = (ROOT / "deploy/Dockerfile").read_text()
    base, steps = re.search(rf"(?ms)^FROM (\S+) AS {target}$(.*?)(?=^FROM|\Z)", text).groups()
    own = re.search(r"(?m)^ENTRYPOINT (.*)", steps)
    return json.loads(own[1].replace('"tini", "--", ', "")) if own else entry_point(base)


def compose(stack, folder, **dotenv):
    """The services by name, for a project in that folder with such a .env file."""
    if dotenv:
        (folder / ".env").write_text("".join(f"{name}={dotenv[name]}\n" for name in dotenv))
    files = [f"--file={ROOT}/docker-compose{part}.yml" for part in STACKS[stack]]
    command = ["docker-compose", f"--project-directory={folder}", *files, "config", "--format=json"]
    done = subprocess.run(command, capture_output=True, text=True, env={"PATH": os.environ["PATH"]})
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


def of_service(service):
    return Container(
        target := service["build"]["target"],
        entry_point(target) + service["command"],
        service["environment"],
        {volume["target"]: volume.get("read_only", False) for volume in service["volumes"]},
        int(service["stop_grace_period"].removesuffix("s")),
    )


def overlay(name, *components, **kustomization):
    """The objects of a user's kustomization on one of our overlays."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "ours").symlink_to(ROOT / "deploy/kubernetes")
        added = [f"ours/components/{each}" for each in components]
        own = {"resources": [f"ours/overlays/{name}"], "components": added} | kustomization
        Path(folder, "kustomization.yaml").write_text(yaml.safe_dump(own))
        done = subprocess.run(["kustomize", "build", folder], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return list(yaml.safe_load_all(done.stdout))


def own_names(name):
    """What the manual tells a user to add, so that two kustomizations can share a namespace."""
    labels = {"pairs": {"app.kubernetes.io/instance": name}, "includeSelectors": True}
    return {"namePrefix": f"{name}-", "labels": [labels]}


def example_options(*examples):
    """Helm's options for those examples. `tls` is none, and stands for a Secret for TLS."""
    special = {"cpu": "--set=engine=embedded", "tls": "--set=tls.secret=tls"}
    return [special.get(name, f"--values={CHART}/examples/{name}.yaml") for name in examples]


def chart(*examples, release="demo", namespace="default", **values):
    """The objects that the chart renders with those examples, and then those values."""
    options = *example_options(*examples), "--values=-", f"--namespace={namespace}"
    text = output("helm", "template", release, CHART, *options, input=json.dumps(values))
    return [each for each in yaml.safe_load_all(text) if each]


def named(objects, *kinds):
    return {each["metadata"]["name"]: each for each in objects if each["kind"] in kinds}


def pods(objects):
    """The pod templates, by their component."""
    found = [w["spec"]["template"] for w in named(objects, "Deployment", "StatefulSet").values()]
    for group in named(objects, "LeaderWorkerSet").values():
        templates = group["spec"]["leaderWorkerTemplate"]
        found += templates["leaderTemplate"], templates["workerTemplate"]
    return {pod["metadata"]["labels"]["app.kubernetes.io/component"]: pod for pod in found}


def container_of(pod):
    [container] = pod["spec"]["containers"]
    return container


def of_pod(objects, component):
    """The container as the kubelet would start it, with its variables expanded."""
    pod = pods(objects)[component]
    container, given = container_of(pod), {}
    if named(objects, "LeaderWorkerSet"):
        given |= _FROM_THE_CONTROLLER
    for source in container.get("envFrom", ()):
        if "configMapRef" in source:
            given |= named(objects, "ConfigMap")[source["configMapRef"]["name"]]["data"]

    def expand(text):
        return re.sub(r"\$\((\w+)\)", lambda m: given[m[1]], text)

    for each in container["env"]:
        field = each.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath")
        given[each["name"]] = {None: expand(each.get("value", "")), "status.podIP": POD_IP}[field]
    pause = container.get("lifecycle", {}).get("preStop", {}).get("sleep", {}).get("seconds", 0)
    return Container(
        target := container["image"].rpartition(":")[2],
        [*entry_point(target), *map(expand, container["args"])],
        given,
        {mount["mountPath"]: mount.get("readOnly", False) for mount in container["volumeMounts"]},
        pod["spec"]["terminationGracePeriodSeconds"] - pause,
    )


def selected(objects, labels):
    """The components whose pods have these labels."""
    found = pods(objects).items()
    return {name for name, pod in found if labels.items() <= pod["metadata"]["labels"].items()}


def open_ports(objects, component, caller):
    """The ports that the policies open to another of our pods or, for None, to any pod."""
    ports = set()
    for policy in named(objects, "NetworkPolicy").values():
        if component not in selected(objects, policy["spec"]["podSelector"]["matchLabels"]):
            continue
        for rule in policy["spec"]["ingress"]:
            peers = [each["podSelector"] for each in rule.get("from", ()) if "podSelector" in each]
            if "from" not in rule or any(
                caller in selected(objects, p["matchLabels"]) for p in peers
            ):
                for each in rule.get("ports", [{"port": 1, "endPort": 65535}]):
                    ports.update(range(each["port"], each.get("endPort", each["port"]) + 1))
    return ports
