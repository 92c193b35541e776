"""The chart under Helm, and before a real API server. tests/containers runs its pods."""

import base64
import json
import os
import re
import subprocess

import pytest
import yaml

from tests.deploy.manifests import (
    CHART,
    EXAMPLES,
    ROLES,
    chart,
    container_of,
    example_options,
    named,
    of_pod,
    open_ports,
    output,
    pods,
    selected,
)

pytestmark = pytest.mark.deploy

CUSTOM = ("LeaderWorkerSet", "HTTPRoute", "PodMonitor", "PrometheusRule")
EVERYTHING = "all,secrets,configmaps,networkpolicies,poddisruptionbudgets,persistentvolumeclaims"


@pytest.mark.parametrize("example", EXAMPLES)
def test_helm_lint_passes(example):
    assert "0 chart(s) failed" in output(
        "helm", "lint", "--strict", CHART, *example_options(example)
    )


@pytest.mark.parametrize(
    "examples", [*EXAMPLES, *(f"{name} production" for name in EXAMPLES), "sglang production tls"]
)
def test_the_api_server_accepts_the_example(namespace, examples):
    objects = chart(*examples.split(), namespace=namespace.name)
    built_in = [each for each in objects if each["kind"] not in CUSTOM]
    assert namespace.apply(built_in) == ""
    # The server does not look into a custom resource's pods, so it gets each one as a template.
    for name, pod in pods(objects).items():
        template = {"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": name}}
        assert namespace.apply([template | {"template": pod}]) == ""


@pytest.mark.skipif(not os.environ.get("CRDS"), reason="CRDS names no folder of definitions")
def test_the_custom_resources_fit_their_real_definitions(namespace):
    options = example_options("multi-node", "production")
    namespace.install("first", *options)
    namespace.install("first", *options, revision="second")
    namespace.helm("uninstall", "first")

    objects = chart("multi-node", "production", namespace=namespace.name)
    custom = [each for each in objects if each["kind"] in CUSTOM]
    assert {each["kind"] for each in custom} == set(CUSTOM)
    assert namespace.apply(custom) == ""
    for each in custom:
        mistaken = each | {"spec": each["spec"] | {"mistake": 1}}
        mistaken["metadata"] = {"name": "mistaken"}
        assert 'unknown field "spec.mistake"' in namespace.apply([mistaken])


def token_of(namespace, release):
    return base64.b64decode(namespace.get("secret", f"{release}-token")["data"]["token"])


def test_the_token_is_made_once_and_survives_upgrades_and_a_rotation(namespace):
    assert "port-forward service/demo-router" in namespace.install("demo", model="maker/first")
    token, before = token_of(namespace, "demo"), namespace.get("deployments,statefulsets")
    assert len(token) == 64

    namespace.install("demo", model="maker/first", revision="second")
    assert token_of(namespace, "demo") == token
    after = namespace.get("deployments,statefulsets")
    assert {r for r in ROLES if pods(before)[r] != pods(after)[r]} == {
        "router",
        "prefill",
        "decode",
    }

    rotating = json.dumps({"stringData": {"token": "old\nnew\n"}})
    namespace.kubectl("patch", "secret", "demo-token", f"--patch={rotating}")
    namespace.install("demo", model="maker/first", revision="third")
    assert token_of(namespace, "demo") == b"old\nnew\n"
    namespace.install("demo", token={"existingSecret": "demo-token"})
    assert token_of(namespace, "demo") == b"old\nnew\n"


def test_an_upgrade_keeps_the_count_that_an_autoscaler_would_set(namespace):
    def replicas():
        return namespace.get("deployment", "demo-decode")["spec"]["replicas"]

    scaled = {"monitoring": {"enabled": True}, "decode": {"autoscaling": {"enabled": True}}}
    namespace.install("demo", decode={"replicas": 4})
    namespace.install("demo", **scaled)
    assert replicas() == 4
    namespace.kubectl("scale", "deployment/demo-decode", "--replicas=6")
    namespace.install("demo", **scaled, revision="second")
    assert replicas() == 6


def test_other_weights_never_keep_their_id():
    def weights_id(**values):
        objects = chart(**{"weightsId": "a"} | values)
        [given] = {
            of_pod(objects, r).variables["KVTRANSFER_WEIGHTS_ID"] for r in ("prefill", "decode")
        }
        return given

    changes = {}, {"revision": "b"}, {"model": "b"}, {"weightsId": "b"}
    assert len({weights_id(**change) for change in changes}) == 4
    assert weights_id(decode={"replicas": 2}) == weights_id()


@pytest.mark.parametrize("examples", ["cpu", "vllm production"])
def test_a_key_whose_value_was_left_out_is_like_an_empty_one(examples):
    """Helm drops such keys, as when every item of a list is commented out."""

    def blanked(values):
        return {
            key: blanked(value) if value else None
            for key, value in values.items()
            if isinstance(value, dict) or value in ("", [])
        }

    values = blanked(yaml.safe_load((CHART / "values.yaml").read_text()))
    if "production" in examples:
        del (
            values["envSecret"],
            values["route"],
            values["store"]["backend"],
            values["store"]["memory"],
        )
    values["decode"]["env"] = {"UNSET": None}
    ours, usual = chart(*examples.split(), **values), chart(*examples.split())
    assert [each for each in ours if each["kind"] != "Secret"] == [
        each for each in usual if each["kind"] != "Secret"
    ]


def test_two_releases_share_a_namespace_and_each_leaves_only_its_data(namespace):
    def names():
        return {(each["kind"], each["metadata"]["name"]) for each in namespace.get(EVERYTHING)}

    values = {"engine": "sglang", "models": {"size": "1Ti"}}
    namespace.install("a", **values)
    alone = names()
    namespace.install("b", **values)
    assert token_of(namespace, "a") != token_of(namespace, "b")
    ours, theirs = chart(release="a", **values), chart(release="b", **values)
    for each in named(ours, "Service").values():
        assert len(selected(ours, each["spec"]["selector"])) == 1
    selectors = re.findall(r'"(?:matchLabels|selector)": ({[^{}]*})', json.dumps(ours))
    assert len(selectors) > 15 and not any(selected(theirs, json.loads(s)) for s in selectors)

    namespace.helm("uninstall", "b")
    assert {name for _, name in names() ^ alone} == {"b-store", "b-models", "b-token"}
    namespace.install("b", **values)


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ("engine=tgi", "/engine"),
        ("modle=a/b", "modle"),
        ("model=", "/model"),
        ("revision=1234", "/revision"),
        ("decode.replicas=-1", "/decode/replicas"),
        ("decode.replica=2", "replica"),
        ("prefill.gpus=two", "/prefill/gpus"),
        ("prefill.resources.limit.cpu=2", "/prefill/resources"),
        ("store.disk=20GB", "/store/disk"),
        ("store.backend=memcached://a", "/store/backend"),
        ("rdma.type=roce", "/rdma/type"),
        ("route.timeout=1d", "/route/timeout"),
        ("decode.tensorParallelSize=2", "decode.tensorParallelSize is 2, but with engine embedded"),
        ("engine=sglang,prefill.pipelineParallelSize=2", "prefill.pipelineParallelSize is 2"),
        ("engine=vllm,decode.tensorParallelSize=8,decode.nodes=3", "decode.nodes is 3"),
        ("engine=vllm,decode.tensorParallelSize=8,decode.gpus=4", "decode.gpus is 4"),
        ("engine=vllm,decode.decodeContextParallelSize=8", "decode.decodeContextParallelSize is 8"),
        ("decode.autoscaling.minReplicas=9", "decode.autoscaling.minReplicas is 9"),
        ("decode.autoscaling.enabled=true", "set monitoring.enabled"),
        ("monitoring.operator=true", "monitoring.enabled is false"),
        ("tls.secret=a,rdma.type=verbs", "set transport to ucx"),
        ("models.size=1Ti,models.existingClaim=a", "set only one"),
        ("model=/models/a", "set models.existingClaim"),
        ("shutdownTimeout=null", "missing property 'shutdownTimeout'"),
        ("route.enabled=true", "route.parentRefs is empty"),
    ],
)
def test_a_wrong_value_is_refused_by_name(values, complaint):
    command = ["helm", "template", "demo", CHART, f"--set={values}"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode and complaint in done.stderr


def test_the_schema_and_the_default_values_have_the_same_keys():
    schema = json.loads((CHART / "values.schema.json").read_text())

    def compare(values, described):
        described = schema["definitions"].get(described.get("$ref", "").split("/")[-1], described)
        if values and "properties" in described:
            assert values.keys() == described["properties"].keys() - {"global"}
            for key, value in values.items():
                compare(value, described["properties"][key])

    compare(yaml.safe_load((CHART / "values.yaml").read_text()), schema)


def test_the_values_reach_the_daemons_as_they_were_written(parse):
    text = 'a: "b" {{ c }} #d'
    objects = chart(
        servedModelName=text,
        weightsId=text,
        shutdownTimeout=3600,
        env={"KVTRANSFER_NUM_BLOCKS": 2_000_000, "KVTRANSFER_VERIFY_CHECKSUMS": True},
        tls={"secret": "a", "name": "b"},
        rdma={"type": "efa"},
        transport="ucx",
        router={"tlsSecret": "c", "args": ["--policy=least-load"]},
        decode={"env": {"KVTRANSFER_NUM_BLOCKS": 7, "KVTRANSFER_VERIFY_CHECKSUMS": False}},
        store={"memory": "512Mi", "disk": "10Ti", "backend": "mooncake://master:1?host=$(POD_IP)"},
    )
    front, prefill, decode, store = (parse(of_pod(objects, role)) for role in ROLES)
    assert (front.served_model_name, front.policy) == ([text], "least-load")
    assert front.ssl_certfile and front.shutdown_timeout == decode.shutdown_timeout == 3600
    assert prefill.weights_id.startswith(text)
    assert (prefill.num_blocks, decode.num_blocks) == (2_000_000, 7)
    assert (prefill.verify_checksums, decode.verify_checksums) == (True, False)
    assert {(each.transport, each.nixl_backend) for each in (prefill, store)} == {
        ("ucx", "LIBFABRIC")
    }
    assert {(each.trust.tls_name, each.trust.tls_mutual) for each in (front, decode, store)} == {
        ("b", True)
    }
    assert (store.memory, store.disk_size) == (512 << 20, 9 << 40)
    assert store.backend == "mooncake://master:1?host=192.0.2.9"


@pytest.mark.parametrize(
    ("engine", "leader"),
    [("vllm", "--master-addr=leader"), ("sglang", "--dist-init-addr=leader:20000")],
)
def test_a_worker_that_spans_nodes_is_a_leader_worker_set(engine, leader):
    decode = {"nodes": 2, "tensorParallelSize": 16, "autoscaling": {"enabled": True}}
    objects = chart(
        engine=engine, decode=decode, rdma={"type": "efa", "count": 4}, monitoring={"enabled": True}
    )
    [(name, group)] = named(objects, "LeaderWorkerSet").items()
    assert group["spec"]["leaderWorkerTemplate"]["size"] == 2
    budget = named(objects, "PodDisruptionBudget")["demo-decode"]["spec"]["selector"]
    assert budget["matchExpressions"][0]["values"] == ["decode", "decode-follower"]
    assert name not in named(objects, "Service")  # The controller makes one of that name.
    [autoscaler] = named(objects, "HorizontalPodAutoscaler").values()
    assert autoscaler["spec"]["scaleTargetRef"]["name"] == name and "replicas" not in group["spec"]
    assert selected(objects, named(objects, "Service")["demo-decode"]["spec"]["selector"]) == {
        "decode"
    }
    for component in ("decode", "decode-follower"):
        container, command = (
            container_of(pods(objects)[component]),
            of_pod(objects, component).command,
        )
        limits = container["resources"]["limits"]
        assert (limits["nvidia.com/gpu"], limits["vpc.amazonaws.com/efa"]) == (8, 4)
        assert {leader, "--nnodes=2", "--tensor-parallel-size=16"} <= set(command)
        assert ("--headless" in command) == ((engine, component) == ("vllm", "decode-follower"))
        assert ("livenessProbe" in container) == (component == "decode")
        assert 29501 in open_ports(objects, component, "decode")
        assert not open_ports(objects, component, None)


def test_ucx_without_rdma_keeps_to_the_open_ports():
    objects = chart(transport="ucx")
    first, last = map(int, of_pod(objects, "prefill").variables["UCX_TCP_PORT_RANGE"].split("-"))
    assert set(range(first, last + 1)) <= open_ports(objects, "prefill", "decode")


def test_the_route_sets_no_limit_on_a_stream():
    [route] = named(chart("production"), "HTTPRoute").values()
    [rule] = route["spec"]["rules"]
    assert rule["timeouts"] == {"request": "0s", "backendRequest": "0s"}
    assert rule["backendRefs"] == [{"name": "demo-router", "port": 8000}]
