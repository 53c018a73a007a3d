"""No container engine or cluster is run: each tool only checks its own files."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import kubernetes_validate
import pytest
from ruamel.yaml import YAML

from proxy.config.schema import Config
from tests.support.engines import ROOT, installed

DEPLOY = ROOT / "deploy"


def output_of(*command, env=None):
    result = subprocess.run(command, cwd=DEPLOY, env=env, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


@pytest.mark.parametrize(
    "override", [(), ("-f", "compose.nvidia.yaml"), ("-f", "compose.amd.yaml")]
)
def test_compose(override, tmp_path):
    command = (installed("deploy-tools/bin/docker-compose"), "-f", "compose.yaml", *override)
    environment = {"HOME": str(tmp_path), "TURNOUT_KEY": "a", "TURNOUT_ADMIN_KEY": "b"}
    environment["TURNOUT_VIEWER_KEY"] = "c"
    project = json.loads(output_of(*command, "config", "--format", "json", env=environment))
    services = project["services"]
    (secret,) = services["prometheus"]["secrets"]
    assert f"credentials_file: {secret['target']}" in (DEPLOY / "prometheus.yaml").read_text()
    variable = project["secrets"][secret["source"]]["environment"]
    assert f"viewer_key: ${{{variable}}}" in (DEPLOY / "config/routes.yaml").read_text()
    assert services["turnout"]["environment"][variable] == "c"
    mounts = [mount for service in services.values() for mount in service["volumes"]]
    assert all(Path(mount["source"]).exists() for mount in mounts if mount["type"] == "bind")
    assert "/config" in [mount["target"] for mount in services["turnout"]["volumes"]]
    assert (services["turnout"].get("pid") == "host") == bool(override)


def test_the_compose_file_for_a_turnout_on_the_host(tmp_path):
    command = (installed("deploy-tools/bin/docker-compose"), "-f", ROOT / "grafana/compose.yaml")
    environment = {"HOME": str(tmp_path), "TURNOUT_ADDRESS": "127.0.0.1:4321"}
    project = json.loads(output_of(*command, "config", "--format", "json", env=environment))
    services = project["services"]
    assert {name: each["network_mode"] for name, each in services.items()} == dict.fromkeys(
        ("prometheus", "grafana"), "host"
    )
    mounts = [mount for service in services.values() for mount in service["volumes"]]
    assert all(Path(mount["source"]).exists() for mount in mounts if mount["type"] == "bind")
    (tmp_path / "prometheus.yml").write_text(scraping := project["configs"]["scraping"]["content"])
    shutil.copy(ROOT / "grafana/alerts.yaml", tmp_path)
    output_of("promtool", "check", "config", tmp_path / "prometheus.yml")
    assert "127.0.0.1:4321" in scraping


def test_kubernetes():
    built = output_of(installed("deploy-tools/bin/kustomize"), "build", "kubernetes")
    objects = {(o["kind"], o["metadata"]["name"]): o for o in YAML(typ="safe").load_all(built)}
    for each in objects.values():
        kubernetes_validate.validate(each, "1.33", strict=True)
    pods = {
        name: o["spec"]["template"]
        for (_, name), o in objects.items()
        if "template" in o.get("spec", ())
    }
    for service in ("turnout", "turnout-valkey"):
        selector = objects["Service", service]["spec"]["selector"].items()
        assert [n for n, pod in pods.items() if selector <= pod["metadata"]["labels"].items()] == [
            service
        ]
    pod = pods["turnout"]["spec"]
    assert ("ConfigMap", pod["volumes"][0]["configMap"]["name"]) in objects
    assert pod["terminationGracePeriodSeconds"] > Config().timeouts.drain + 10


def test_systemd(tmp_path):
    """It insists that the program exists, so the unit is pointed at this one."""
    unit = (DEPLOY / "turnout.service").read_text()
    (tmp_path / "turnout.service").write_text(
        unit.replace("/opt/turnout/bin", str(Path(sys.executable).parent))
    )
    shutil.copy(DEPLOY / "turnout.socket", tmp_path)
    assert output_of("systemd-analyze", "verify", *tmp_path.glob("turnout.*")) == ""
