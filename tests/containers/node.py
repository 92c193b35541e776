"""Adds one node to an API server, with the controllers, a kubelet, Services and DNS."""

import json
import os
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.cluster import START_SECONDS, Process
from tests.containers.docker import BASE_IMAGE, CONTAINERD, NODE, docker
from tests.deploy.api_server import SERVICES
from tests.deploy.manifests import output
from tests.waiting import wait_until

PODS = "203.0.113.0/24"
_NETWORK = {
    "cniVersion": "1.0.0",
    "name": "pods",
    "type": "bridge",
    "bridge": "pods",
    "isDefaultGateway": True,
    "hairpinMode": True,
    "ipam": {"type": "host-local", "subnet": PODS},
}
_COREFILE = """
cluster.local {{
    bind {node}
    kubernetes cluster.local {{
        kubeconfig {kubeconfig}
        ttl 30
    }}
    cache 30
}}
"""
"""The times are those of a usual cluster."""


def load_images(*names):
    """Copies images from Docker to the kubelet's store."""
    with subprocess.Popen(["docker", "save", *names], stdout=subprocess.PIPE) as saved:
        output("ctr", "--namespace=k8s.io", "images", "import", "-", stdin=saved.stdout)


def _kubelet_config(folder):
    return {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "address": NODE,
        "containerRuntimeEndpoint": f"unix://{CONTAINERD}",
        "clusterDNS": [NODE],
        "clusterDomain": "cluster.local",
        "cgroupRoot": os.environ["CGROUP"],
        "volumePluginDir": str(folder / "plugins"),
        "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
        # The machine is not the kubelet's own, so the kubelet must not evict pods or images.
        "oomScoreAdj": 0,
        "failSwapOn": False,
        "evictionHard": {"nodefs.available": "0%"},
        "imageGCHighThresholdPercent": 100,
    }


@contextmanager
def node(server):
    folder, kubeconfig = server.folder, f"--kubeconfig={server.kubeconfig}"
    pause = f'FROM {BASE_IMAGE}\nENTRYPOINT ["sleep", "infinity"]'
    docker("build", "--tag=pause:own", "-", input=pause)
    load_images("pause:own", "kvtransfer:cpu")
    Path("/run/cni-config/pods.conf").write_text(json.dumps(_NETWORK))
    output("iptables", "--policy", "FORWARD", "ACCEPT")  # Docker lets only its own containers talk.
    output("ip", "route", "replace", SERVICES, "dev", "node")
    cgroups = Path("/sys/fs/cgroup")
    for hierarchy in [cgroups] if (cgroups / "cgroup.procs").exists() else cgroups.iterdir():
        Path(f"{hierarchy}{os.environ['CGROUP']}").mkdir(exist_ok=True)
    (folder / "kubelet.json").write_text(json.dumps(_kubelet_config(folder)))
    (folder / "Corefile").write_text(_COREFILE.format(node=NODE, kubeconfig=server.kubeconfig))
    alone = f"{kubeconfig} --leader-elect=false --secure-port=0"
    commands = (
        f"kube-controller-manager {alone}",
        f"kube-scheduler {alone}",
        f"kubelet {kubeconfig} --config={folder}/kubelet.json --root-dir={folder}/kubelet",
        f"kube-proxy {kubeconfig} --conntrack-max-per-core=0 --oom-score-adj=0",
        f"coredns -conf {folder}/Corefile",
    )
    with ExitStack() as stack:
        programs = [stack.enter_context(Process(command.split())) for command in commands]

        def is_ready():
            for program in programs:
                program.check_running()
            return " Ready " in server.run("kubectl", "get", "nodes")

        wait_until(is_ready, START_SECONDS, every=1)
        yield


def volume(name, path, access):
    """A folder of the node, as a volume for any claim with that access mode."""
    here = {"key": "kubernetes.io/hostname", "operator": "In", "values": ["node"]}
    spec = {
        "local": {"path": str(path)},
        "capacity": {"storage": "1Ti"},
        "accessModes": [access],
        "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [here]}]}},
    }
    return {
        "apiVersion": "v1",
        "kind": "PersistentVolume",
        "metadata": {"name": name},
        "spec": spec,
    }
