"""The jars of a Flink job, which Maven builds from the project in `java/`, and the options that use them."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Collection
from importlib.metadata import version
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from linucb.errors import LinUCBError
from linucb.io.atomic import writing

_FLINK_SERIES = "2.1"
_HERE = Path(__file__).parent
_PROJECT = _HERE / "java"


def folder() -> Path:
    """Named after its inputs, so that another Beam or another source is never met with an old build."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    cache = Path(os.environ.get("LINUCB_CACHE_DIR") or home / "linucb-beam").absolute()
    sources = [_PROJECT / "pom.xml", *sorted(filter(Path.is_file, _PROJECT.glob("src/**/*")))]
    digest = xxh3_64_hexdigest(b"".join(map(Path.read_bytes, sources)))
    return cache / f"beam-{version('apache-beam')}-flink-{_FLINK_SERIES}-{digest[:8]}"


def build(target: Path) -> None:
    """The folder takes its name only once it is whole."""
    if not (maven := shutil.which("mvn")):
        raise LinUCBError("the jars are built by Maven with JDK 17 or later, and `mvn` is not on PATH")
    versions = [f"-Dbeam.version={version('apache-beam')}", f"-Dflink.series={_FLINK_SERIES}"]
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix="partial.") as work:
            # Maven writes beside its project, and an installed package may be read-only.
            project, out = Path(work, "project"), Path(work, "out")
            shutil.copytree(_PROJECT, project, ignore=shutil.ignore_patterns("target"))
            command = [maven, "--batch-mode", "--quiet", *versions, "package"]
            done = subprocess.run(command, cwd=project, capture_output=True, text=True, errors="replace")
            if done.returncode:
                raise LinUCBError(f"Maven could not build the jars:\n{(done.stdout + done.stderr).strip()}")
            out.mkdir()
            for name in ("job-server.jar", "kafka-expansion.jar"):
                (project / "target" / name).rename(out / name)
            if not target.exists():  # another run may have been quicker
                out.rename(target)


def options(given: Collection[str] = ()) -> dict[str, str]:
    """Beam's options for these jars and this installation's workers, unless the `given` names choose others.

    Workers are child processes of the task managers. With LOOPBACK they would share one pool in the launcher,
    which knows them by ids that every task manager counts from 1, so that one would stop another's worker.
    """
    if not {"flink_job_server_jar", "flink_version"}.isdisjoint(given) or not folder().exists():
        return {}
    found = {"flink_version": _FLINK_SERIES, "flink_job_server_jar": str(folder() / "job-server.jar")}
    if {"environment_type", "environment_config", "sdk_container_image"}.isdisjoint(given):
        worker = {"command": str(_HERE / "worker.sh"), "env": {"LINUCB_PYTHON": sys.executable}}
        found |= {"environment_type": "PROCESS", "environment_config": json.dumps(worker)}
    return found
