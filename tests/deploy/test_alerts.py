"""Prometheus' files and the chart's alert rules, under promtool."""

import re
from pathlib import Path

import pytest
import yaml

from tests.cluster import ROOT
from tests.deploy.manifests import chart, named, output

pytestmark = pytest.mark.deploy

FAULTS = Path(__file__).with_name("alerts.yml")


def test_promtool_accepts_the_configuration_and_each_alert_fires_on_its_fault():
    configuration = ROOT / "deploy/monitoring/prometheus.yml"
    assert "10 rules found" in output("promtool", "check", "config", configuration)
    assert "SUCCESS" in output("promtool", "test", "rules", FAULTS)


def test_a_releases_alerts_read_only_its_own_series(tmp_path):
    [rules] = named(chart("production"), "PrometheusRule").values()
    (path := tmp_path / "rules.yml").write_text(yaml.safe_dump(rules["spec"]))
    assert "10 rules found" in output("promtool", "check", "rules", path)
    scope = '{namespace="default", app_kubernetes_io_instance="demo"'
    for rule in rules["spec"]["groups"][0]["rules"]:
        assert rule["expr"].count(scope) == len(re.findall(r"kvtransfer_\w+", rule["expr"])) > 0
