"""The manifest against the Flink operator's reference, the command line and the image. Nothing is run."""

import json
import os
import re
import shutil

import pytest
import yaml

from pipeline.options import parse, typed
from pipeline.runners import jars, launch
from tests.support import ROOT

FOLDER = ROOT / "deploy" / "kubernetes"
CLAIM, DEPLOYMENT, POLICY = yaml.safe_load_all((FOLDER / "stream.yaml").read_text())
SPEC = DEPLOYMENT["spec"]
(BUILDER,) = SPEC["jobManager"]["podTemplate"]["spec"]["initContainers"]
PINNED = dict(re.findall(r"^(\w+)=(.*)$", (ROOT / "deploy" / "versions.env").read_text(), re.MULTILINE))

# The fields of FlinkDeployment, after the operator's "Custom Resource" reference. A set lists the allowed
# values, and `dict` stands for what Kubernetes itself defines.
_MANAGER = {
    "resource": {"cpu": int | float, "memory": str, "ephemeralStorage": str},
    "replicas": int,
    "podTemplate": dict,
}
_JOB = {
    **dict.fromkeys(["jarURI", "entryClass", "initialSavepointPath"], str),
    **dict.fromkeys(["savepointTriggerNonce", "checkpointTriggerNonce", "savepointRedeployNonce"], int),
    "parallelism": int,
    "args": list,
    "state": {"running", "suspended"},
    "upgradeMode": {"savepoint", "last-state", "stateless"},
    "allowNonRestoredState": bool,
}
SCHEMA = {
    "apiVersion": {"flink.apache.org/v1beta1"},
    "kind": {"FlinkDeployment"},
    "metadata": dict,
    "spec": {
        **dict.fromkeys(["image", "imagePullPolicy", "serviceAccount"], str),
        **dict.fromkeys(["flinkConfiguration", "logConfiguration", "podTemplate", "ingress"], dict),
        "flinkVersion": {"v1_19", "v1_20", "v2_0", "v2_1", "v2_2"},
        "mode": {"native", "standalone"},
        "restartNonce": int,
        "job": _JOB,
        "jobManager": _MANAGER,
        "taskManager": _MANAGER,
    },
}


def misfits(value, schema, path=""):
    if isinstance(schema, dict):
        return [found for name in value for found in misfits(value[name], schema.get(name, set()), name)]
    fits = (
        any(value == allowed for allowed in schema) if isinstance(schema, set) else isinstance(value, schema)
    )
    return [] if fits else [path]


def test_the_deployment_fits_the_operators_schema():
    assert misfits(DEPLOYMENT, SCHEMA) == []
    assert all(isinstance(value, str) for value in SPEC["flinkConfiguration"].values())
    assert SPEC["flinkVersion"] == "v" + "_".join(PINNED["FLINK_VERSION"].split(".")[:2])
    wrong = {"spec": {"job": {"jarUri": "a", "parallelism": "2", "upgradeMode": "last_state"}}}
    assert misfits(wrong, SCHEMA) == ["jarUri", "parallelism", "upgradeMode"]


def test_an_upgrade_never_stops_the_job_with_a_savepoint():
    settings = SPEC["flinkConfiguration"]
    assert (SPEC["job"]["upgradeMode"], SPEC["job"]["allowNonRestoredState"]) == ("last-state", False)
    assert settings["high-availability.type"] == "kubernetes"
    assert not [name for name in settings if re.search("checkpoint.age|savepoint-on-deletion", name)]


def test_old_savepoints_are_disposed_of_and_flink_finds_jemalloc():
    settings = {
        name.removeprefix("kubernetes.operator."): v for name, v in SPEC["flinkConfiguration"].items()
    }
    assert settings["savepoint.cleanup.enabled"] == settings["savepoint.dispose-on-delete"] == "true"
    assert int(settings["savepoint.history.max.count"]) <= 4
    assert " libjemalloc-dev " in (FOLDER / "Dockerfile").read_text()


def test_the_command_line_builds_the_jar_that_flink_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("LINUCB_CACHE_DIR", str(tmp_path))
    jars.folder().mkdir()
    args = parse([*BUILDER["command"][1:], *BUILDER["args"]])
    options = launch.beam_options(typed(args), streaming=True)
    assert launch.only_builds(options)
    given = options.get_all_options()
    assert SPEC["job"]["jarURI"] == f"local://{given['output_executable_path']}"
    assert given["parallelism"] == -1  # or it would override the operator's

    # It finds the jars in the cache, which the image fills in one stage and takes into the last.
    assert given["flink_job_server_jar"] == str(jars.folder() / "job-server.jar")
    assert os.access(json.loads(given["environment_config"])["command"], os.X_OK)
    dockerfile = (FOLDER / "Dockerfile").read_text()
    cache = re.search(r"^ENV LINUCB_CACHE_DIR=(.*)$", dockerfile, re.MULTILINE)[1]
    assert "RUN linucb jars\n" in dockerfile and f"COPY --from=jars {cache} {cache}\n" in dockerfile


def test_all_that_must_last_is_on_the_shared_volume():
    pod = SPEC["podTemplate"]["spec"]
    (shared,) = (volume for volume in pod["volumes"] if "persistentVolumeClaim" in volume)
    assert shared["persistentVolumeClaim"]["claimName"] == CLAIM["metadata"]["name"]
    assert BUILDER["volumeMounts"] == pod["containers"][0]["volumeMounts"]
    (mount,) = (mount["mountPath"] for mount in BUILDER["volumeMounts"] if mount["name"] == shared["name"])
    places = [value for name, value in SPEC["flinkConfiguration"].items() if name.lower().endswith("dir")]
    places.append("file://" + parse([*BUILDER["command"][1:], *BUILDER["args"]]).model)
    assert len(places) == 4 and all(place.startswith(f"file://{mount}/") for place in places)
    assert POLICY["spec"]["podSelector"]["matchLabels"] == SPEC["podTemplate"]["metadata"]["labels"]


@pytest.mark.parametrize("image", ["registry.example/a:1", "a b;$(touch made)"])
def test_the_build_gives_every_argument_of_the_dockerfile(with_fake, image, tmp_path):
    done, (call,) = with_fake("docker", [shutil.which("bash"), str(FOLDER / "build.sh"), image])
    assert done.returncode == 0, done.stderr
    dockerfile = (FOLDER / "Dockerfile").read_text()
    given = dict(word.split("=", 2)[1:] for word in call["words"] if word.startswith("--build-arg"))
    assert set(given) == set(re.findall(r"^ARG (\w+)$", dockerfile, re.MULTILINE))
    assert given["FLINK_VERSION"] == PINNED["FLINK_VERSION"]
    assert f"--tag={image}" in call["words"] and not (tmp_path / "made").exists()

    allowed = re.findall(r"^!(.*)$", (FOLDER / "Dockerfile.dockerignore").read_text(), re.MULTILINE)
    for source in " ".join(re.findall(r"^COPY (?!--from)(.*) \S+$", dockerfile, re.MULTILINE)).split():
        assert (ROOT / source).exists() and source.startswith(tuple(allowed))
