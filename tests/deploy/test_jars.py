"""`linucb jars` from the wheel alone, and the options that follow from it. Maven is a stand-in here."""

import json
import os
import shlex
import subprocess
import sys
import zipfile
from importlib.metadata import version

import pytest
from hatchling.builders.wheel import WheelBuilder

from pipeline.options import parse, typed
from pipeline.runners import jars, launch
from tests.support import ROOT, attempt

MAVEN = """#!/bin/sh
test -f pom.xml && test -f src/main/java/linucb/ReadKafka.java || exit 1
mkdir target && echo "$@" >target/job-server.jar && : >target/kafka-expansion.jar
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LINUCB_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def maven(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    (tmp_path / "mvn").write_text(MAVEN)
    (tmp_path / "mvn").chmod(0o755)
    return tmp_path / "mvn"


def test_the_wheel_alone_builds_the_jars_once(tmp_path, maven, cache):
    with zipfile.ZipFile(next(WheelBuilder(str(ROOT)).build(directory=str(tmp_path)))) as wheel:
        wheel.extractall(tmp_path / "site")
        assert wheel.getinfo("pipeline/runners/worker.sh").external_attr >> 16 & 0o111
    command = [sys.executable, "-m", "pipeline", "jars", "--json"]
    printed = subprocess.check_output(command, cwd=tmp_path / "site")
    found = json.loads(printed)
    assert json.loads(found["environment_config"])["command"].startswith(str(tmp_path / "site"))
    # The name is a digest of the Java project, so the wheel holds all of the checkout's.
    assert list(cache.iterdir()) == [jars.folder()]
    assert found["flink_job_server_jar"] == str(jars.folder() / "job-server.jar")

    pinned = (ROOT / "deploy" / "versions.env").read_text()
    given = dict(
        word.split("=") for word in (jars.folder() / "job-server.jar").read_text().split() if "=" in word
    )
    assert f"BEAM_VERSION={given['-Dbeam.version']}\n" in pinned
    assert f"FLINK_VERSION={given['-Dflink.series']}." in pinned
    maven.write_text("#!/bin/sh\nexit 1\n")
    assert subprocess.check_output(command, cwd=tmp_path / "site") == printed


def test_a_failed_build_leaves_nothing_and_a_stream_says_what_to_run(tmp_path, maven, cache, monkeypatch):
    maven.write_text("#!/bin/sh\necho no such artifact\nexit 1\n")
    failed = attempt("jars")
    assert (failed.code, failed.out, list(cache.iterdir())) == (
        1,
        "",
        [],
    ) and "no such artifact" in failed.err
    monkeypatch.setenv("PATH", str(cache))
    assert "`mvn` is not on PATH" in attempt("jars").err
    line = ["--events=kafka://127.0.0.1:1/events", "--model", tmp_path / "m.avro", "--runner=FlinkRunner"]
    assert "`linucb jars`" in attempt("stream", *line).err


@pytest.mark.parametrize(
    ("line", "jar", "environment"),
    [
        ("", "ours", "PROCESS"),
        ("--environment_type LOOPBACK", "ours", "LOOPBACK"),
        ("--sdk_container_image=shop/workers:1", "ours", None),
        ("--flink_job_server_jar /opt/own.jar", "/opt/own.jar", None),
        ("--flink_version=1.19", None, None),
    ],
)
def test_the_built_jars_are_the_default_and_give_way_to_any_choice(line, jar, environment):
    jars.folder().mkdir(parents=True)
    job = typed(parse(shlex.split(f"train log --model m.avro --runner FlinkRunner {line}")))
    found = launch.beam_options(job).get_all_options()
    assert found["flink_job_server_jar"] == (str(jars.folder() / "job-server.jar") if jar == "ours" else jar)
    assert found["environment_type"] == environment


def test_the_classes_that_replace_beams_were_written_for_this_beam():
    """With another Beam, compare each with Beam's own, and then change the version here."""
    replaced = {path.stem for path in (ROOT / "pipeline/runners/java/src/main/java/org").rglob("*.java")}
    assert (version("apache-beam"), replaced) == ("2.77.0", {"ServerFactory", "UnboundedSourceWrapper"})


@pytest.mark.slow
def test_the_script_that_a_task_manager_runs_takes_its_arguments():
    script, environment = ROOT / "pipeline" / "runners" / "worker.sh", {"LINUCB_PYTHON": sys.executable}
    told = subprocess.check_output([script, "--help"], env=os.environ | environment, text=True)
    assert "--provision_endpoint" in told
