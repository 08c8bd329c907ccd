"""The Compose file and the Kubernetes manifests: valid by their schemas, and true to the daemon."""

import re
import subprocess
import sys

import kubernetes_validate
import pytest
import yaml

from cacheproxy._daemon.config.table import SETTINGS
from cacheproxy._daemon.server.hosts import Hosts
from cacheproxy._daemon.server.native.front import NativeFront
from tests.deploy import DEPLOY
from tests.support.daemons import settings_from
from tests.support.programs import ROOT

DOCKERFILE = (ROOT / "Dockerfile").read_text()
RESOURCES = {
    "Headless" if resource.get("spec", {}).get("clusterIP") else resource["kind"]: resource
    for path in sorted(DEPLOY.glob("kubernetes/*.yaml"))
    for resource in yaml.safe_load_all(path.read_text())
}


def settings_in_image(variables):
    variables = dict(re.findall(r"(CACHEPROXY_\w+)=(\S+)", DOCKERFILE)) | variables
    ours = {name for name in variables if name.startswith("CACHEPROXY_")}
    assert ours <= {setting.variable for setting in SETTINGS.values()}
    return settings_from(environment={name: value or "" for name, value in variables.items()})


def daemon_in(kind, tmp_path):
    """The daemon's container in that resource, and its settings."""
    pod = RESOURCES[kind]["spec"]["template"]["spec"]
    [container] = [
        c for c in pod["initContainers"] + pod["containers"] if c["name"] == "cacheproxy"
    ]
    variables = {variable["name"]: variable["value"] for variable in container["env"]}
    if "CACHEPROXY_TOKEN_FILE" in variables:
        (tmp_path / "token").write_text("0123456789abcdef")
        variables["CACHEPROXY_TOKEN_FILE"] = str(tmp_path / "token")
    return container, settings_in_image(variables)


# The first release with native sidecars on by default, and a recent one.
@pytest.mark.parametrize("release", ["1.29", "1.37"])
@pytest.mark.parametrize("kind", RESOURCES)
def test_the_manifests_fit_the_apis_schemas(kind, release):
    assert kubernetes_validate.validate(RESOURCES[kind], release, strict=True) == release


def test_the_schemas_catch_a_misspelt_field():
    misspelt = (DEPLOY / "kubernetes" / "sidecar.yaml").read_text().replace("startupP", "startP")
    with pytest.raises(kubernetes_validate.ValidationError, match="startProbe"):
        kubernetes_validate.validate(yaml.safe_load(misspelt), "1.29", strict=True)


@pytest.mark.parametrize("kind", ["DaemonSet", "Job"])
def test_a_pods_ports_probes_and_volume_are_the_daemons(kind, tmp_path):
    container, settings = daemon_in(kind, tmp_path)
    served = {"http": settings.listen, "s3": settings.s3_listen, "metrics": settings.metrics_listen}
    assert {port["name"]: port["containerPort"] for port in container["ports"]} == {
        name: address.port for name, address in served.items() if not address.is_loopback
    }
    probes = [value["httpGet"] for name, value in container.items() if name.endswith("Probe")]
    assert {probe["port"] for probe in probes} == {"metrics"}
    assert {probe["path"] for probe in probes} == NativeFront.probes
    assert {"name": "cache", "mountPath": str(settings.service.cache_dirs[0])} in container[
        "volumeMounts"
    ]


def test_the_sidecar_is_native_and_stays_within_its_volume(tmp_path):
    container, settings = daemon_in("Job", tmp_path)
    pod = RESOURCES["Job"]["spec"]["template"]["spec"]
    assert container in pod["initContainers"]
    assert container["restartPolicy"] == "Always"
    limit = settings_from(f"--cache-size={pod['volumes'][0]['emptyDir']['sizeLimit']}")
    assert settings.service.cache_bytes < limit.service.cache_bytes


def test_the_daemonset_answers_to_its_services_names(tmp_path):
    hosts = Hosts(daemon_in("DaemonSet", tmp_path)[1].allow_hosts, beyond_loopback=True)
    name = RESOURCES["Service"]["metadata"]["name"]
    for host in (name, f"{name}.ml.svc:8470", f"{name}.ml.svc.cluster.local:8471"):
        assert host in hosts


def test_the_daemonsets_daemons_find_and_admit_each_other(tmp_path):
    container, settings = daemon_in("DaemonSet", tmp_path)
    service, policy = RESOURCES["Headless"], RESOURCES["NetworkPolicy"]["spec"]
    labels = RESOURCES["DaemonSet"]["spec"]["template"]["metadata"]["labels"]
    assert settings.peers == (f"dns:{service['metadata']['name']}:{settings.listen.port}",)
    assert service["spec"]["selector"] == policy["podSelector"]["matchLabels"] == labels
    admitted = {
        port["port"]: rule.get("from") for rule in policy["ingress"] for port in rule["ports"]
    }
    assert set(admitted) == {port["name"] for port in container["ports"]}
    assert admitted["http"] == admitted["s3"] == [{"podSelector": {}}]


def test_the_compose_file_fits_its_schema():
    command = [sys.executable, "-m", "check_jsonschema", "--builtin-schema=vendor.compose-spec"]
    checked = subprocess.run([*command, DEPLOY / "compose.yaml"], capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr


def test_in_compose_prometheus_reaches_the_metrics_and_only_the_trainer_the_objects():
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
    settings = settings_in_image(services["cacheproxy"]["environment"])
    assert not settings.beyond_loopback()
    assert services["trainer"]["network_mode"] == "service:cacheproxy"

    prometheus = yaml.safe_load((DEPLOY / "monitoring" / "prometheus.yml").read_text())
    [target] = prometheus["scrape_configs"][0]["static_configs"][0]["targets"]
    assert target == f"cacheproxy:{settings.metrics_listen.port}"
    assert target in Hosts(settings.allow_hosts, beyond_loopback=True)

    mounts = [m.split(":")[0] for service in services.values() for m in service.get("volumes", [])]
    assert {DEPLOY / m for m in mounts if m.startswith(".")} == set(DEPLOY.glob("monitoring/*"))
