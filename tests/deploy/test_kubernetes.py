"""The overlays before a real API server, and the CPU overlay's pods run without a kubelet."""

import copy
import re
import secrets
import shutil
import subprocess
from contextlib import ExitStack, suppress

import httpx
import pytest
import yaml
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from tests.cluster import START_SECONDS, Process, Router
from tests.deploy.image import ROOT
from tests.deploy.manifests import (
    OVERLAYS,
    container_of,
    named,
    of_pod,
    overlay,
    pods,
    render,
    with_components,
)
from tests.load import Load
from tests.waiting import wait_until

pytestmark = pytest.mark.deploy

SERVER = "https://127.0.0.1:6443"
SECURITY = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    folder, token = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex()
    (folder / "users").write_text(f"{token},admin,admin,system:masters\n")
    key = ec.generate_private_key(ec.SECP256R1())
    pem = key.private_bytes(Encoding.PEM, PrivateFormat.TraditionalOpenSSL, NoEncryption())
    (folder / "key").write_bytes(pem)
    options = f"""
        --etcd-servers=http://127.0.0.1:2379 --bind-address=127.0.0.1 --cert-dir={folder}
        --advertise-address=192.0.2.1 --endpoint-reconciler-type=none --watch-cache=false
        --service-cluster-ip-range=198.51.100.0/24 --token-auth-file={folder}/users
        --service-account-issuer={SERVER} --service-account-key-file={folder}/key
        --service-account-signing-key-file={folder}/key
    """
    client = f"""
        kubectl --kubeconfig=/dev/null --server={SERVER} --token={token} --cache-dir={folder}
        --certificate-authority={folder}/apiserver.crt
    """

    def kubectl(*arguments, objects=()):
        text = yaml.safe_dump_all(objects)
        command = [*client.split(), *arguments]
        return subprocess.run(command, input=text, capture_output=True, text=True)

    with ExitStack() as stack:
        stack.enter_context(Process(["etcd", f"--data-dir={folder}/etcd"]))
        server = stack.enter_context(Process(["kube-apiserver", *options.split()]))

        def ready():
            return server.check_running() or not kubectl("get", "--raw=/readyz").returncode

        wait_until(ready, START_SECONDS, every=0.5)
        yield kubectl


def apply(kubectl, objects):
    """Into a new namespace that admits only restricted pods. Returns the server's complaints."""
    name = f"n{secrets.token_hex(4)}"
    space = {
        "apiVersion": "v1",
        "kind": "Namespace",
        "metadata": {"name": name, "labels": SECURITY},
    }
    options = "--validate=strict", "--warnings-as-errors", f"--namespace={name}", "--filename=-"
    done = kubectl("apply", *options, objects=[space, *objects])
    assert done.stderr or done.stdout.count(" created\n") == 1 + len(objects)
    return done.stderr


@pytest.mark.parametrize("name", OVERLAYS)
def test_the_api_server_accepts_the_overlay(kubectl, name):
    assert apply(kubectl, overlay(name)) == ""


@pytest.mark.parametrize("name", OVERLAYS)
def test_the_api_server_accepts_the_components_on_the_overlay(kubectl, name):
    objects = with_components(name, "scraping", "autoscaling")
    assert apply(kubectl, objects) == ""
    for autoscaler in named(objects, "HorizontalPodAutoscaler").values():
        scaled = named(objects, "Deployment")[autoscaler["spec"]["scaleTargetRef"]["name"]]
        assert "replicas" not in scaled["spec"]
    ports = {pod["metadata"]["annotations"]["prometheus.io/port"] for pod in pods(objects).values()}
    assert ports == {"8000"}


@pytest.mark.parametrize(
    ("field", "value", "complaint"),
    [
        ("readynessProbe", {}, "unknown field"),
        ("volumeMounts", [{"name": "absent", "mountPath": "/a"}], "Not found"),
        ("securityContext", {}, "PodSecurity"),
    ],
)
def test_the_api_server_would_refuse_a_mistake(kubectl, field, value, complaint):
    objects = copy.deepcopy(overlay("cpu"))
    container_of(pods(objects)["decode"])[field] = value
    assert complaint in apply(kubectl, objects)


def selected(objects, labels):
    return {
        n for n, pod in pods(objects).items() if labels.items() <= pod["metadata"]["labels"].items()
    }


def open_ports(objects, name, caller):
    """What the policies admit to a pod, from another of ours or, for None, from anywhere."""
    ports = set()
    for policy in named(objects, "NetworkPolicy").values():
        if name in selected(objects, policy["spec"]["podSelector"]["matchLabels"]):
            for rule in policy["spec"]["ingress"]:
                sources = [each["podSelector"]["matchLabels"] for each in rule.get("from", ())]
                if not sources or any(caller in selected(objects, each) for each in sources):
                    for each in rule["ports"]:
                        ports.update(range(each["port"], each.get("endPort", each["port"]) + 1))
    return ports


@pytest.mark.parametrize("name", OVERLAYS)
def test_selectors_find_their_pods_and_strangers_reach_only_the_router(name):
    objects = overlay(name)
    services, budgets = named(objects, "Service"), named(objects, "PodDisruptionBudget")
    assert budgets.keys() == {"router", "prefill", "decode"}
    for role, budget in budgets.items():
        assert selected(objects, budget["spec"]["selector"]["matchLabels"]) == {role}
    for role, pod in pods(objects).items():
        assert selected(objects, services[role]["spec"]["selector"]) == {role}
        assert (services[role]["spec"].get("clusterIP") == "None") == (role != "router")
        assert open_ports(objects, role, None) == ({8000} if role == "router" else set())
        assert pod["spec"]["enableServiceLinks"] is False
        assert container_of(pod)["resources"]["requests"].keys() == {"cpu", "memory"}
    assert (8000 in open_ports(objects, "decode", "router")) == (name == "vllm")


@pytest.mark.parametrize("name", OVERLAYS)
def test_the_daemons_find_each_other_under_a_name_prefix(name):
    objects = with_components(name, namePrefix="a-", nameSuffix="-b")
    specs = {pod: of_pod(objects, pod, "192.0.2.9") for pod in pods(objects)}
    command = " ".join(specs["a-router-b"].command)
    listed = re.findall(r"--(prefill|decode)=(?:http://)?([^:]+)", command)
    assert listed == [("prefill", "a-prefill-b"), ("decode", "a-decode-b")]
    assert {spec.variables["KVTRANSFER_STORE"] for spec in specs.values()} == {"a-store-b:7100"}
    assert {"a-prefill-b", "a-decode-b", "a-store-b"} <= named(objects, "Service").keys()


def probe(pod, container, kind):
    """As the kubelet does, from the node."""
    container.check_running()
    described = container_of(pod)
    asked = described[kind]["httpGet"]
    [port] = (p["containerPort"] for p in described["ports"] if p["name"] == asked["port"])
    with suppress(httpx.TransportError):
        url = f"http://{container.host.address}:{port}{asked['path']}"
        return httpx.get(url, trust_env=False, timeout=described[kind]["timeoutSeconds"]).is_success
    return False


def test_the_pods_pass_their_probes_serve_and_keep_to_the_policy(runtime, model, talks):
    (own := runtime.folder / "overlay").mkdir()
    (own / "cpu").symlink_to(ROOT / "deploy/kubernetes/overlays/cpu")
    literals = ["KVTRANSFER_MODEL=/cache/model", "KVTRANSFER_TRANSPORT=zmq", "KVTRANSFER_THREADS=1"]
    merged = {"name": "kvtransfer", "behavior": "merge", "literals": literals}
    kustomization = {"resources": ["cpu"], "configMapGenerator": [merged]}
    (own / "kustomization.yaml").write_text(yaml.safe_dump(kustomization))
    objects, running = render(own), {}
    (runtime.volume("kvtransfer-token") / "token").write_text(token := secrets.token_hex())

    def start(*names):
        for name in names:
            shutil.copytree(model, runtime.volume(f"{name}-cache") / "model")
            host = runtime.add_host()
            running[name] = runtime.start(name, of_pod(objects, name, host.address), host)

    def passes(name, kind):
        return probe(pods(objects)[name], running[name], kind)

    def await_probe(kind):
        wait_until(lambda: all(passes(name, kind) for name in running), START_SECONDS, 0.1)

    start("router")
    await_probe("startupProbe")
    assert passes("router", "livenessProbe")
    assert not passes("router", "readinessProbe")
    start("prefill", "decode", "store")
    for kind in ("startupProbe", "readinessProbe", "livenessProbe"):
        await_probe(kind)

    router = Router(f"http://{running['router'].host.address}:8000", token)
    with Load([router], talks).running(clients=4) as load:
        load.await_answers(50)
        wait_until(lambda: router.workers("prefill")[0]["store"]["saved_tokens"], every=0.25)
    load.check()
    assert load.counts["disaggregated"] == load.counts["disaggregated over zmq"] > 0
    assert not load.counts["recomputed"]
    for name in ("prefill", "decode", "store"):
        ports = running[name].host.listening() - {8000}
        assert len(ports) >= 2
        assert all(ports <= open_ports(objects, name, caller) for caller in running)
    for container in running.values():
        container.stop()
