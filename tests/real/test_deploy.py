"""No container engine or cluster is run: each tool only checks its own files."""

import json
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
    services = json.loads(output_of(*command, "config", "--format", "json", env=environment))[
        "services"
    ]
    mounts = [mount for service in services.values() for mount in service["volumes"]]
    assert all(Path(mount["source"]).exists() for mount in mounts if mount["type"] == "bind")
    assert "/config" in [mount["target"] for mount in services["turnout"]["volumes"]]
    assert (services["turnout"].get("pid") == "host") == bool(override)


def test_kubernetes():
    built = output_of(installed("deploy-tools/bin/kustomize"), "build", "kubernetes")
    objects = {each["kind"]: each for each in YAML(typ="safe").load_all(built)}
    for each in objects.values():
        kubernetes_validate.validate(each, "1.33", strict=True)
    pod = objects["Deployment"]["spec"]["template"]
    assert objects["Service"]["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
    assert (
        pod["spec"]["volumes"][0]["configMap"]["name"] == objects["ConfigMap"]["metadata"]["name"]
    )
    assert pod["spec"]["terminationGracePeriodSeconds"] > Config().timeouts.drain + 10


def test_systemd(tmp_path):
    """It insists that the program exists, so the unit is pointed at this one."""
    unit = (DEPLOY / "turnout.service").read_text()
    (tmp_path / "turnout.service").write_text(
        unit.replace("/opt/turnout/bin", str(Path(sys.executable).parent))
    )
    assert output_of("systemd-analyze", "verify", tmp_path / "turnout.service") == ""
