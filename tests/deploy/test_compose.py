"""The compose file, and the monitoring that it mounts."""

import json
import re
import shlex
import shutil
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
import yaml

from dinserve.bundle.reader import Bundle
from dinserve.cli import _parser
from dinserve.cli.demo import DEMO_BUNDLE
from tests.servers import DINSERVE
from tests.service.remote.days import Worker, dinserve

ROOT = Path(__file__).parents[2]


def load(name):
    return yaml.safe_load((ROOT / name).read_text())


SERVICES = load("docker-compose.yml")["services"]


@pytest.mark.parametrize("name", SERVICES)
def test_ports_are_published_to_loopback_only(name):
    assert "network_mode" not in SERVICES[name]
    assert [port for port in SERVICES[name].get("ports", []) if not str(port).startswith("127.0.0.1:")] == []


def test_the_gpu_image_finds_a_driver_where_gke_mounts_it():
    (stage,) = [
        each for each in (ROOT / "Dockerfile").read_text().split("\nFROM ") if each.startswith("runtime AS gpu")
    ]
    assert "LD_LIBRARY_PATH=/usr/local/nvidia/lib64" in stage


def test_the_demos_clicks_go_where_its_server_reads_and_another_models_does_not():
    loader, server = SERVICES["demo-clicks"], SERVICES["dinserve"]
    prefix = _parser().parse_args(loader["command"]).events_prefix
    assert server["environment"]["DINSERVE_EVENTS_PREFIX"] == prefix + "${BUNDLE:+-own}"
    assert server["depends_on"]["demo-clicks"] == {"condition": "service_completed_successfully"}


def test_redis_is_not_published():
    assert "ports" not in SERVICES["redis"]


@pytest.mark.parametrize("name", ["dinserve", "dinserve-gpu"])
def test_servers_start_without_keys(name):
    assert SERVICES[name]["environment"]["DINSERVE_ALLOW_ANONYMOUS"] == "true"


@pytest.mark.parametrize("name", ["prometheus", "grafana"])
def test_monitoring_is_optional_and_its_folders_exist(name):
    assert SERVICES[name]["profiles"] == ["monitoring"]
    folders = [each.partition(":")[0] for each in SERVICES[name]["volumes"] if each.startswith("./")]
    assert folders
    assert [each for each in folders if not (ROOT / each).is_dir()] == []


def test_grafana_reads_prometheus_which_reads_the_server():
    def address(name):
        return f"{name}:{SERVICES[name]['ports'][0].rpartition(':')[2]}"

    (job,) = load("deploy/prometheus/prometheus.yml")["scrape_configs"]
    (source,) = load("deploy/grafana/provisioning/datasources/prometheus.yml")["datasources"]
    assert job["static_configs"] == [{"targets": [address("dinserve")]}]
    assert source["url"] == f"http://{address('prometheus')}"


def test_the_dashboard_is_json_and_every_graph_has_queries():
    panels = json.loads((ROOT / "deploy/grafana/dashboards/dinserve.json").read_text())["panels"]
    assert len({each["id"] for each in panels}) == len(panels)
    graphs = [each for each in panels if each["type"] != "row"]
    assert graphs
    for graph in graphs:
        assert len({each["refId"] for each in graph["targets"]}) == len(graph["targets"]) > 0
        assert all("dinserve_" in each["expr"] for each in graph["targets"])


def test_every_alert_is_explained():
    rules = [rule for group in load("deploy/prometheus/alerts.yml")["groups"] for rule in group["rules"]]
    alerts = {rule["alert"] for rule in rules if "alert" in rule}
    assert set(re.findall(r"^\| `(Dinserve\w+)`", (ROOT / "docs/deploying.md").read_text(), re.MULTILINE)) == alerts


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs Prometheus's promtool")
def test_alerts_fire_when_they_should():
    cases = Path(__file__).with_name("alert_cases.yml")
    result = subprocess.run(["promtool", "test", "rules", cases], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_timer_ends_stale_replies_after_redis_restarts(redis_server, tmp_path, monkeypatch):
    """Its command, with the container's paths replaced, and one round only."""
    bundle, log = shutil.copytree(DEMO_BUNDLE, tmp_path / "bundle"), str(tmp_path / "updates.sqlite")
    assert SERVICES["catch-up"]["environment"] == SERVICES["publish"]["environment"]
    monkeypatch.setenv("DINSERVE_REDIS_URL", redis_server.url)
    monkeypatch.setenv("DINSERVE_UPDATE_LOG", log)
    dinserve("publish", bundle)
    redis_server.client.save()
    redis_server.kill()
    redis_server.start()
    *shell, script = SERVICES["catch-up"]["entrypoint"]
    script = script.replace("dinserve", shlex.join(DINSERVE)).replace("/bundle", shlex.quote(str(bundle)))
    with closing(Worker(Bundle.open(bundle), redis_server.url)) as worker:
        assert worker.last_update() is None
        subprocess.run([*shell, re.sub(r"sleep \d+", "break", script)], check=True, timeout=60)
        assert worker.last_update() == 0
