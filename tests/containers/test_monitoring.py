"""The Compose cluster under a real Prometheus, with the files that we ship."""

import json
import re
import shutil
from contextlib import suppress

import httpx
import pytest
import yaml

from tests.checkpoints import random_prompt
from tests.cluster import ROOT, START_SECONDS
from tests.containers.docker import BASE_IMAGE, docker
from tests.deploy.manifests import named, output, overlay
from tests.waiting import wait_until

pytestmark = [pytest.mark.containers, pytest.mark.timeout(1200)]

FILES = ROOT / "deploy/monitoring"
DAEMONS = ("router", "prefill", "decode", "store")
NAME = r"\b(?:kvtransfer|process)_\w+"
PROMPT = random_prompt(600)


@pytest.fixture(scope="module")
def router(project, tmp_path_factory):
    """Debian's Prometheus takes the place of its makers' image. Grafana is left out."""
    context = tmp_path_factory.mktemp("prometheus")
    shutil.copy(shutil.which("prometheus"), context)
    start = (
        "/prometheus-server",
        "--config.file=/etc/prometheus/prometheus.yml",
        "--storage.tsdb.path=/prometheus",
    )
    steps = f"FROM {BASE_IMAGE}\nCOPY prometheus {start[0]}\nENTRYPOINT {json.dumps(start)}"
    docker("build", "--tag=prom/prometheus:v3.5.0", "--file=-", context, input=steps)
    logging = {"KVTRANSFER_LOG_FORMAT": "json", "KVTRANSFER_LOG_LEVEL": "debug"}
    docker("volume", "rm", "--force", "kvtransfer_store")
    with project.used(KVTRANSFER_MODEL="/cache/model", COMPOSE_PROFILES="monitoring", **logging):
        router = project.up(*DAEMONS, "prometheus")
        wait_until(lambda: value("sum(up)") == 4, START_SECONDS, 0.5)
        yield router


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
def answers(router):
    """A cold prompt, and the same again."""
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


def test_promtool_accepts_every_daemons_metrics_and_the_manual_lists_them(project, answers):
    manual = (ROOT / "docs/monitoring.md").read_text()
    for address in project.addresses(*DAEMONS):
        text = httpx.get(f"http://{address}:8000/metrics", trust_env=False).text
        output("promtool", "check", "metrics", input=text)
        names = re.findall(r"^# TYPE kvtransfer_(\w+)", text, re.MULTILINE)
        assert names and [name for name in names if f"`{name}`" not in manual] == []


def expressions():
    dashboard = json.loads((FILES / "dashboard.json").read_text())
    for panel in dashboard["panels"]:
        for target in panel.get("targets", ()):
            yield target["expr"].replace("$__rate_interval", "5m")
    autoscalers = named(overlay("gpu", "autoscaling"), "HorizontalPodAutoscaler")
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


def test_one_request_id_runs_through_the_json_logs_of_all_four_daemons(project, answers):
    for name in DAEMONS:
        events = [json.loads(line) for line in project.logs(name).splitlines()]
        assert {event["daemon"] for event in events} == {name}
        assert answers[0]["id"] in {event.get("request_id") for event in events}
        assert ", ".join(map(str, PROMPT[:4])) not in project.logs(name)
