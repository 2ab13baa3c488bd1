"""The kind of term that the architecture page adds, as one file in a copy of the source."""

import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests.support import ROOT, explicit_ridge, read_jsonl, write_jsonl

USE = """
import json
from pathlib import Path
from linucb import Bandit
from tests.serving import QUICK, Server
from tests.support import linucb

terms = "--term", "hour:at", "--intercept"
linucb("train", "log/events.jsonl", "--model", "m.avro", *terms)
linucb("score", "asked.jsonl", "--model", "m.avro", "--output", "out.jsonl")
why = Bandit.load("m.avro").explain({"at": 3})
found = {"bandit": why.mean, "parts": [part.feature for part in why.parts]}
found["model"] = linucb("inspect", "m.avro")
with Server(Path.cwd(), *QUICK, *terms) as server:
    server("/v1/decisions", {"event_id": "v", "at": 3, "candidates": ["a"]})
    server("/v1/rewards", {"event_id": "v", "reward": 1})
    server.await_learned(1)
found["live"] = linucb("inspect", "live.avro")["arms"]["a"]["theta"]
json.dump(found, open("found.json", "w"))
"""


def context(hour):
    return [np.sin(hour * np.pi / 12), np.cos(hour * np.pi / 12), 1]


@pytest.mark.slow
def test_one_file_adds_a_term_to_the_job_the_stream_the_server_and_bandit(tmp_path):
    for package in ("linucb", "pipeline", "transforms", "tests"):
        shutil.copytree(ROOT / package, tmp_path / package)
    (source,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.DOTALL)
    (tmp_path / "linucb/features/terms/hour.py").write_text(source)
    events = [{"arm": "a", "at": hour, "reward": hour % 5} for hour in range(24)]
    write_jsonl(tmp_path / "log/events.jsonl", events)
    write_jsonl(tmp_path / "asked.jsonl", [{"at": 3}])
    (tmp_path / "use.py").write_text(USE)

    done = subprocess.run([sys.executable, "use.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads((tmp_path / "found.json").read_text())
    _, theta, _ = explicit_ridge([event | {"context": context(event["at"])} for event in events])["a"]
    assert found["model"]["arms"]["a"]["theta"] == pytest.approx(theta)
    assert found["bandit"] == pytest.approx(theta @ context(3))
    assert read_jsonl(tmp_path / "out.jsonl")[0]["mean"] == pytest.approx(theta @ context(3))
    assert sorted(found["parts"]) == ["hour:at", "intercept"]
    assert found["live"] == pytest.approx(np.array(context(3)) / 3)
