"""The chart and the `cpu` overlay on a real kubelet, with transformers as the oracle."""

import base64
import json
import re
import secrets

import pytest

from tests.certificates import Authority
from tests.checkpoints import random_prompt, reference_tokens, retrained
from tests.cluster import Router
from tests.containers import engines
from tests.containers.node import load_images, node, volume
from tests.deploy.api_server import ApiServer
from tests.deploy.manifests import ROLES, chart, open_ports, overlay, own_names
from tests.load import Load, LoadOfTwoModels, conversations
from tests.vllm.models import write_llama
from tests.waiting import wait_until

pytestmark = [pytest.mark.containers, pytest.mark.timeout(1500)]

OLD, NEW = "1" * 39 + "a", "2" * 39 + "b"
VALUES = {
    "model": "maker/small",
    "revision": OLD,
    "models": {"existingClaim": "models"},
    "env": {"HF_HUB_OFFLINE": 1, "KVTRANSFER_THREADS": 1},
}
PATIENCE = 600


@pytest.fixture(scope="module")
def cluster(clone, tmp_path_factory):
    with ApiServer(tmp_path_factory.mktemp("kubernetes")) as server, node(server):
        yield server


@pytest.fixture
def revisions(tmp_path):
    """Two commits of a model, as the Hugging Face cache keeps them."""
    snapshots = tmp_path / "models/models--maker--small/snapshots"
    model = write_llama(snapshots / OLD)
    return model, retrained(model, snapshots / NEW, rows=range(0, 256, 8))


@pytest.fixture
def namespace(cluster, revisions, tmp_path):
    """A namespace with the claim `models`, the Secret `tls`, and volumes for two stores."""
    namespace = cluster.namespace()
    volumes = {"models": "ReadWriteMany", "a": "ReadWriteOnce", "b": "ReadWriteOnce"}
    for name, access in volumes.items():
        (tmp_path / name).mkdir(exist_ok=True)
        assert namespace.apply([volume(f"{namespace.name}-{name}", tmp_path / name, access)]) == ""
    wanted = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}}
    claim = {"kind": "PersistentVolumeClaim", "metadata": {"name": "models"}, "spec": wanted}
    assert namespace.apply([{"apiVersion": "v1"} | claim]) == ""
    authority = Authority(tmp_path)
    files = dict(zip(("tls.crt", "tls.key"), authority.issue("kvtransfer"), strict=True))
    given = [
        f"--from-file={key}={path}" for key, path in (files | {"ca.crt": authority.ca}).items()
    ]
    namespace.kubectl("create", "secret", "generic", "tls", *given)
    yield namespace
    print(namespace.kubectl("get", "pods,events"))  # pytest shows these after a failure.
    for pod in namespace.get("pods"):
        logs = (
            "kubectl",
            "logs",
            f"--namespace={namespace.name}",
            "--tail=60",
            pod["metadata"]["name"],
        )
        print(cluster.attempt(*logs).stdout)
    namespace.kubectl("delete", "namespace", namespace.name)


def router_of(namespace, name, secret):
    """The router behind its Service's address, once it has found both workers."""
    address = namespace.get("service", f"{name}-router")["spec"]["clusterIP"]
    token = base64.b64decode(namespace.get("secret", secret)["data"]["token"]).decode()
    router = Router(f"http://{address}:8000", token)
    wait_until(lambda: router.states() == ["ready", "ready"], PATIENCE, every=1)
    return router


def check_an_answer(router, model):
    prompt = random_prompt(600)
    answer = router.complete(prompt, max_tokens=8, ignore_eos=True)
    assert answer["choices"][0]["token_ids"] == reference_tokens(model, prompt, 8)
    moved = answer["kv_transfer"]
    assert (moved["route"], moved["transport"]) == ("disaggregated", "zmq")
    assert moved["tokens"] in (599, 600)  # SGLang's decode takes the last token's KV too.


def await_a_save(router, model):
    with Load([router], conversations(model, 6)).running(clients=2) as load:
        wait_until(lambda: router.workers("prefill")[0]["store"]["saved_tokens"], PATIENCE, 0.5)
    load.check()


def listening(namespace, pod):
    table = namespace.kubectl("exec", pod, "--", "cat", "/proc/net/tcp", "/proc/net/tcp6")
    return {int(port, 16) for port in re.findall(r":(\w{4}) \w+:0000 0A", table)}


def roll(namespace, router, revisions, values):
    """Changes the revision under load. Each answer must be whole, and wholly one revision's."""

    def pods():
        return {pod["metadata"]["uid"]: pod for pod in namespace.get("pods")}

    before, load = pods(), LoadOfTwoModels(router, *revisions)
    with load.running(clients=3):
        load.await_answers(10)
        assert load.counts["old, disaggregated"] and not load.counts["new"]
        namespace.install("demo", **values | {"revision": NEW})
        wait_until(lambda: load.check() or len(pods().keys() & before) == 1, 2 * PATIENCE, every=2)
        wait_until(
            lambda: load.check() or load.counts["new, disaggregated"] > 10, PATIENCE, every=1
        )
    load.check()
    print(load.counts, "slowest:", load.slowest)
    [kept] = pods().keys() & before
    assert before[kept]["metadata"]["name"] == "demo-store-0"
    statuses = [pod["status"]["containerStatuses"][0] for pod in pods().values()]
    assert [status["restartCount"] for status in statuses] == [0] * 4


def test_the_chart_serves_and_rolls_to_a_new_revision(namespace, revisions):
    namespace.install("demo", "--wait", f"--timeout={PATIENCE}s", **VALUES)
    router = router_of(namespace, "demo", "demo-token")
    check_an_answer(router, revisions[0])
    await_a_save(router, revisions[0])
    for role, pod in {"prefill": "deploy/demo-prefill", "store": "demo-store-0"}.items():
        ports = listening(namespace, pod) - {8000}
        assert len(ports) >= 2
        assert all(ports <= open_ports(chart(**VALUES), role, caller) for caller in ROLES)

    roll(namespace, router, revisions, VALUES)
    check_an_answer(router_of(namespace, "demo", "demo-token"), revisions[1])
    assert all(worker["fingerprint"].endswith(NEW) for worker in router.workers())
    namespace.helm("uninstall", "demo")
    wait_until(lambda: not namespace.get("pods"), PATIENCE, every=2)


def test_a_release_with_tls_shares_a_namespace_with_a_prefixed_overlay(namespace, revisions):
    namespace.install("a", **VALUES, tls={"secret": "tls"})

    token = f"--from-literal=token={secrets.token_hex()}"
    namespace.kubectl("create", "secret", "generic", "kvtransfer-token", token)
    literals = [
        f"KVTRANSFER_MODEL=/models/models--maker--small/snapshots/{NEW}",
        "KVTRANSFER_THREADS=1",
    ]
    settings = [{"name": "kvtransfer", "behavior": "merge", "literals": literals}]
    pod = {
        "containers": [
            {"name": "daemon", "volumeMounts": [{"name": "models", "mountPath": "/models"}]}
        ],
        "volumes": [{"name": "models", "persistentVolumeClaim": {"claimName": "models"}}],
    }
    mount = {
        "kind": "Deployment",
        "metadata": {"name": "every"},
        "spec": {"template": {"spec": pod}},
    }
    patches = [{"target": {"kind": "Deployment"}, "patch": json.dumps(mount)}]
    objects = overlay("cpu", configMapGenerator=settings, patches=patches, **own_names("b"))
    assert namespace.apply(objects) == ""

    for name, secret, model in (
        ("a", "a-token", revisions[0]),
        ("b", "kvtransfer-token", revisions[1]),
    ):
        check_an_answer(router_of(namespace, name, secret), model)
    await_a_save(router_of(namespace, "a", "a-token"), revisions[0])
    namespace.kubectl("wait", "--for=condition=ready", "pods", "--all", f"--timeout={PATIENCE}s")
    greet = "sh", "-c", "curl --silent --insecure --verbose https://a-decode:7100 2>&1 || true"
    assert "issuer: CN=authority" in namespace.kubectl("exec", "deploy/a-router", "--", *greet)


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("engine", [each for each in engines.IMAGES if each != "cuda"])
def test_an_engine_serves_over_tls_and_rolls_to_a_new_revision(namespace, revisions, clone, engine):
    engines.build_image(engine, clone)
    load_images(f"kvtransfer:{engine}")
    values = VALUES | engines.values(engine) | {"tls": {"secret": "tls"}}
    namespace.install("demo", "--wait", f"--timeout={PATIENCE}s", **values)
    router = router_of(namespace, "demo", "demo-token")
    check_an_answer(router, revisions[0])
    roll(namespace, router, revisions, values)
