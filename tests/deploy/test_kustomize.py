"""The overlays before a real API server, and beside the chart."""

import re

import pytest

from tests.deploy.manifests import (
    OVERLAYS,
    ROLES,
    chart,
    container_of,
    named,
    of_pod,
    open_ports,
    overlay,
    own_names,
    pods,
    selected,
)

pytestmark = pytest.mark.deploy


@pytest.mark.parametrize("name", OVERLAYS)
def test_the_api_server_accepts_the_overlay(namespace, name):
    assert namespace.apply(overlay(name)) == ""


@pytest.mark.parametrize("name", OVERLAYS)
def test_the_api_server_accepts_the_components_on_the_overlay(namespace, name):
    objects = overlay(name, "scraping", "autoscaling", namePrefix="a-")
    assert namespace.apply(objects) == ""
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
def test_the_api_server_would_refuse_a_mistake(namespace, field, value, complaint):
    objects = overlay("cpu")
    container_of(pods(objects)["decode"])[field] = value
    assert complaint in namespace.apply(objects)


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
    objects = overlay(name, namePrefix="a-", nameSuffix="-b")
    command = " ".join(of_pod(objects, "router").command)
    listed = re.findall(r"--(prefill|decode)=(?:http://)?([^:]+)", command)
    assert listed == [("prefill", "a-prefill-b"), ("decode", "a-decode-b")]
    stores = {of_pod(objects, role).variables["KVTRANSFER_STORE"] for role in ROLES}
    assert stores == {"a-store-b:7100"}
    assert {"a-prefill-b", "a-decode-b", "a-store-b"} <= named(objects, "Service").keys()


WORKLOADS = "deployments,statefulsets,services,poddisruptionbudgets,networkpolicies,hpa"


def as_stored(namespace, objects):
    """Each object's spec with the server's defaults, less what the two ways spell differently."""
    assert namespace.apply(objects) == ""
    stored = namespace.get(WORKLOADS)
    for pod in pods(stored).values():
        container = container_of(pod)
        for field in ("args", "env", "envFrom"):
            container.pop(field, None)
        container["volumeMounts"].sort(key=lambda mount: mount["name"])
        volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
        pod["spec"]["volumes"] = volumes
        volumes.pop("store", None)  # The chart's is a claim of its own, which can grow.
        del volumes["token"]["secret"]["secretName"]
    specs = {}
    for each in stored:
        name = each["metadata"]["name"].replace("kvtransfer-", "")
        spec = specs[each["kind"], name] = each["spec"]
        spec.pop("volumeClaimTemplates", None)
        order = spec.get("strategy", {}).get("rollingUpdate")
        if order == {"maxSurge": "25%", "maxUnavailable": "25%"} and spec["replicas"] < 4:
            order |= {"maxSurge": 1, "maxUnavailable": 0}  # What Kubernetes rounds those to.
        if name == "demo-router" and each["kind"] == "Service":
            del spec["clusterIP"], spec["clusterIPs"]
        for metric in spec.get("metrics", ()):
            labels = metric["external"]["metric"]["selector"]["matchLabels"]
            labels.pop("app_kubernetes_io_instance", None)
    return specs


@pytest.mark.parametrize("name", OVERLAYS)
@pytest.mark.parametrize("monitored", [False, True])
def test_each_overlay_makes_the_same_objects_as_the_chart(api_server, name, monitored):
    first, second = api_server.namespace(), api_server.namespace()
    scaled = {"autoscaling": {"enabled": monitored}}
    values = {"monitoring": {"enabled": monitored}, "prefill": scaled, "decode": scaled}
    components = ("scraping", "autoscaling") * monitored
    from_overlay = as_stored(first, overlay(name, *components, **own_names("demo")))
    assert from_overlay == as_stored(second, chart(name, namespace=second.name, **values))


@pytest.mark.parametrize("name", OVERLAYS)
@pytest.mark.parametrize("role", ROLES)
def test_each_overlay_starts_its_daemons_as_the_chart_does(name, role, parse):
    def started(objects):
        container = of_pod(objects, role)
        ports = container.variables.get("UCX_TCP_PORT_RANGE") if role != "router" else None
        if container.target != "vllm":
            return parse(container), ports
        read = "KVTRANSFER_HOST", "KVTRANSFER_STORE", "KVTRANSFER_TOKEN_FILE"
        return container.command, ports, [container.variables[each] for each in read]

    assert started(overlay(name, **own_names("demo"))) == started(chart(name))
