"""The manifests fit Kubernetes' schema, and each other."""

from pathlib import Path

import kubernetes_validate
import pytest
import yaml

FOLDER = Path(__file__).parents[2] / "deploy" / "kubernetes"
FILES = sorted(each.name for each in FOLDER.glob("*.yaml") if each.name != "kustomization.yaml")
OLDEST, NEWEST = "1.27", kubernetes_validate.utils.latest_version()


def load(name):
    return yaml.safe_load((FOLDER / name).read_text())


DEPLOYMENT = load("deployment.yaml")
POD = DEPLOYMENT["spec"]["template"]["spec"]
(SERVER,) = POD["containers"]
ENV = {each["name"]: each for each in SERVER["env"]}


@pytest.mark.parametrize("version", [OLDEST, NEWEST])
@pytest.mark.parametrize("name", FILES)
def test_manifest_fits_the_strict_schema(name, version):
    assert version.startswith(kubernetes_validate.validate(load(name), version, strict=True))


def test_the_schema_catches_a_misspelt_field():
    deployment = load("deployment.yaml")
    deployment["spec"]["template"]["spec"]["containers"][0]["securityContext"]["readOnlyRootFileSystem"] = True
    with pytest.raises(kubernetes_validate.ValidationError, match="readOnlyRootFileSystem"):
        kubernetes_validate.validate(deployment, NEWEST, strict=True)


def test_the_kustomization_has_all_but_the_upload_pod():
    kustomization = load("kustomization.yaml")
    assert sorted([*kustomization["resources"], "upload-pod.yaml"]) == sorted(FILES)
    assert [each["name"] for each in kustomization["images"]] == [SERVER["image"]]


def test_selectors_find_the_servers_and_not_the_upload_pod():
    for selector in (
        DEPLOYMENT["spec"]["selector"]["matchLabels"],
        load("service.yaml")["spec"]["selector"],
        load("disruption-budget.yaml")["spec"]["selector"]["matchLabels"],
    ):
        assert selector.items() <= DEPLOYMENT["spec"]["template"]["metadata"]["labels"].items()
        assert not selector.items() <= load("upload-pod.yaml")["metadata"]["labels"].items()


def test_the_autoscaler_alone_sets_the_replicas_and_leaves_one_to_spare():
    autoscaler = load("autoscaler.yaml")["spec"]
    assert autoscaler["scaleTargetRef"]["name"] == DEPLOYMENT["metadata"]["name"]
    assert "replicas" not in DEPLOYMENT["spec"]
    assert autoscaler["minReplicas"] > load("disruption-budget.yaml")["spec"]["maxUnavailable"]


def test_the_probes_and_the_service_reach_the_server():
    (port,) = SERVER["ports"]
    assert port["containerPort"] == 8000
    assert POD["enableServiceLinks"] is False  # They would set DINSERVE_PORT.
    assert [each["targetPort"] for each in load("service.yaml")["spec"]["ports"]] == [port["name"]]
    for probe, path in {"startupProbe": "/healthz", "livenessProbe": "/healthz", "readinessProbe": "/readyz"}.items():
        assert SERVER[probe]["httpGet"] == {"path": path, "port": port["name"]}


def test_a_pod_has_time_to_drain():
    _, sleep = SERVER["lifecycle"]["preStop"]["exec"]["command"]
    assert POD["terminationGracePeriodSeconds"] > int(sleep) + int(ENV["DINSERVE_DRAIN_SECONDS"]["value"])


def test_memory_covers_a_worker_for_each_core():
    limits = SERVER["resources"]["limits"]
    assert int(limits["memory"].removesuffix("Gi")) * 2**30 > int(limits["cpu"]) * 350e6


def test_keys_are_required_and_come_from_a_secret():
    assert not ENV["DINSERVE_API_KEYS"]["valueFrom"]["secretKeyRef"].get("optional")
    assert ENV["DINSERVE_ADMIN_KEY"]["valueFrom"]["secretKeyRef"]["optional"]
    assert "DINSERVE_ALLOW_ANONYMOUS" not in ENV
    assert "Secret" not in {load(name)["kind"] for name in FILES}


@pytest.mark.parametrize("pod", [POD, load("upload-pod.yaml")["spec"]], ids=["server", "upload"])
def test_pods_are_unprivileged(pod):
    assert pod["securityContext"].items() >= {"runAsNonRoot": True, "runAsUser": 10001}.items()
    assert [each["securityContext"] for each in pod["containers"]] == [
        {"readOnlyRootFilesystem": True, "allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    ]


def test_the_server_can_write_its_scratch_files_and_a_shared_pin():
    volumes = {each["name"]: each for each in POD["volumes"]}
    writable = {each["mountPath"]: volumes[each["name"]] for each in SERVER["volumeMounts"] if not each.get("readOnly")}
    assert "emptyDir" in writable["/tmp"]
    assert "emptyDir" in writable["/home/dinserve"]
    claim = load("volume-claim.yaml")
    assert writable[ENV["DINSERVE_BUNDLE"]["value"]]["persistentVolumeClaim"] == {
        "claimName": claim["metadata"]["name"]
    }
    assert claim["spec"]["accessModes"] == ["ReadWriteMany"]
