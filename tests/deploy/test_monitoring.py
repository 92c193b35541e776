"""The Compose cluster under a real Prometheus, with the files that we ship."""

import json
import re
import shutil
import socketserver
import struct
import subprocess
import threading
from contextlib import ExitStack, contextmanager, suppress
from ipaddress import ip_address
from pathlib import Path

import httpx
import pytest
import yaml

from tests.checkpoints import random_prompt
from tests.cluster import START_SECONDS, Process, Router
from tests.deploy.containers import Runtime
from tests.deploy.image import ROOT
from tests.deploy.manifests import compose, named, with_components
from tests.deploy.project import Project, await_health
from tests.waiting import wait_until

pytestmark = pytest.mark.deploy

FILES = ROOT / "deploy/monitoring"
DAEMONS = ("router", "prefill", "decode", "store")
NAME = r"\b(?:kvtransfer|process)_\w+"
PROMPT = random_prompt(600)


def promtool(*arguments, text=None):
    command = ["promtool", *map(str, arguments)]
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_promtool_accepts_the_configuration_and_each_alert_fires_on_its_fault():
    assert "10 rules found" in promtool("check", "config", FILES / "prometheus.yml")
    assert "SUCCESS" in promtool("test", "rules", Path(__file__).with_name("alerts.yml"))


def test_the_profile_adds_both_servers_on_loopback_with_files_that_exist(tmp_path):
    services = compose("cpu", tmp_path, COMPOSE_PROFILES="monitoring")
    for name in ("prometheus", "grafana"):
        assert [port["host_ip"] for port in services[name]["ports"]] == ["127.0.0.1"]
        files = [each["source"] for each in services[name]["volumes"] if each["type"] == "bind"]
        assert files and all((ROOT / Path(file).relative_to(tmp_path)).exists() for file in files)


@contextmanager
def name_server(addresses):
    """Prometheus asks DNS itself, as it would ask Compose's."""

    class Answer(socketserver.BaseRequestHandler):
        def handle(self):
            query, connection = self.request
            name, end = query[13 : 13 + query[12]].decode(), query.index(0, 12) + 5
            record = struct.pack("!HHHIH", 0xC00C, 1, 1, 0, 4) + ip_address(addresses[name]).packed
            header = query[:2] + struct.pack("!5H", 0x8180, 1, 1, 0, 0)
            connection.sendto(header + query[12:end] + record, self.client_address)

    with socketserver.UDPServer(("127.0.0.1", 53), Answer) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield
        server.shutdown()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("monitoring")
    with ExitStack() as stack:
        runtime = stack.enter_context(Runtime(folder))
        shutil.copytree(model, runtime.volume("cache") / "model")
        project = Project(runtime, KVTRANSFER_LOG_FORMAT="json", KVTRANSFER_LOG_LEVEL="debug")
        token, running = project.make_token(), {name: project.start(name) for name in DAEMONS}
        await_health(*running.values())
        stack.enter_context(name_server({name: running[name].host.address for name in DAEMONS}))
        resolver = "--ro-bind", folder / "resolv.conf", Path("/etc/resolv.conf").resolve()
        options = f"--config.file={FILES}/prometheus.yml", f"--storage.tsdb.path={folder}/data"
        sandbox = "bwrap", "--die-with-parent", "--dev-bind", "/", "/", *resolver
        server = Process([*sandbox, "prometheus", *options, "--web.listen-address=127.0.0.1:9090"])
        stack.enter_context(server)
        wait_until(lambda: server.check_running() or value("sum(up)") == 4, START_SECONDS, 0.5)
        yield Router(f"http://{running['router'].host.address}:8000", token), running


def query(expression):
    with suppress(httpx.TransportError):
        url, asked = "http://127.0.0.1:9090/api/v1/query", {"query": expression}
        reply = httpx.get(url, params=asked, trust_env=False)
        assert reply.status_code in (200, 503), reply.text
        return reply.json()["data"]["result"] if reply.is_success else []
    return []


def value(expression):
    return sum(float(series["value"][1]) for series in query(expression))


@pytest.fixture(scope="module")
def answers(cluster):
    """A cold prompt, and the same again."""
    router, _ = cluster
    answers = [router.complete(PROMPT, max_tokens=8, ignore_eos=True) for _ in range(2)]
    wait_until(lambda: value("kvtransfer_store_entries") == 4, every=0.5)
    wait_until(lambda: value("kvtransfer_first_token_seconds_count") == 2, every=0.5)
    wait_until(lambda: value("sum(kvtransfer_requests_total)") == 3, every=0.5)
    return answers


def test_the_metrics_say_what_happened(answers):
    moved = answers[0]["kv_transfer"]["bytes"]
    assert value('kvtransfer_handoff_bytes_total{transport="zmq"}') == moved > 0
    assert value('kvtransfer_pull_bytes_total{transport="zmq", instance=~"decode.*"}') == moved
    assert value('kvtransfer_pull_bytes_total{instance=~"store.*"}') >= moved * 512 // 599
    tiers = {"peer": 599, "cache": 592, "computed": 600 + 1 + 8}
    for tier, tokens in tiers.items():
        wait_until(lambda: value(f'kvtransfer_prompt_tokens_total{{tier="{tier}"}}') == tokens)  # noqa: B023
    whole = value("kvtransfer_first_token_seconds_sum")
    assert value("kvtransfer_first_token_phase_seconds_sum") == pytest.approx(whole) and whole > 0


def test_promtool_accepts_every_daemons_metrics_and_the_manual_lists_them(cluster, answers):
    manual = (ROOT / "docs/monitoring.md").read_text()
    for container in cluster[1].values():
        text = httpx.get(f"http://{container.host.address}:8000/metrics", trust_env=False).text
        promtool("check", "metrics", text=text)
        names = re.findall(r"^# TYPE kvtransfer_(\w+)", text, re.MULTILINE)
        assert names and [name for name in names if f"`{name}`" not in manual] == []


def expressions():
    dashboard = json.loads((FILES / "dashboard.json").read_text())
    for panel in dashboard["panels"]:
        for target in panel.get("targets", ()):
            yield target["expr"].replace("$__rate_interval", "5m")
    autoscalers = named(with_components("gpu", "autoscaling"), "HorizontalPodAutoscaler")
    rules = ROOT / "deploy/kubernetes/components/autoscaling/adapter-rules.yaml"
    [rule] = yaml.safe_load(rules.read_text())["externalRules"]
    assert autoscalers.keys() == {"prefill", "decode"}
    for role, autoscaler in autoscalers.items():
        [metric] = (each["external"]["metric"] for each in autoscaler["spec"]["metrics"])
        assert metric["selector"]["matchLabels"] == {"role": role}
        assert metric["name"] in re.findall(NAME, rule["seriesQuery"])
        expression = rule["metricsQuery"].replace("<<.Series>>", metric["name"])
        yield expression.replace("<<.LabelMatchers>>", f'role="{role}"')


def test_every_query_of_the_dashboard_and_the_autoscalers_has_an_answer(answers):
    for expression in expressions():
        try:
            wait_until(lambda: query(expression), 30, 0.5)  # noqa: B023
        except AssertionError as error:
            raise AssertionError(f"{expression} has no answer") from error


def test_every_metric_of_the_alerts_exists(answers):
    [group] = yaml.safe_load((FILES / "alerts.yml").read_text())["groups"]
    names = set(re.findall(NAME, json.dumps(group["rules"])))
    assert len(names) >= 10 and [name for name in names if not query(name)] == []


def test_one_request_id_runs_through_the_json_logs_of_all_four_daemons(cluster, answers):
    for name, container in cluster[1].items():
        events = [json.loads(line) for line in container.output.splitlines()]
        assert {event["daemon"] for event in events} == {name}
        assert answers[0]["id"] in {event.get("request_id") for event in events}
        assert ", ".join(map(str, PROMPT[:4])) not in container.output
