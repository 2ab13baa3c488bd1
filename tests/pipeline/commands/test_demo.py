"""The two demos, and the product installed outside its checkout."""

import csv
import json
import shlex
import subprocess
import sys
import sysconfig
from collections import Counter
from pathlib import Path

import pytest

from linucb.features.columns import UNUSED
from tests.support import ROOT, attempt, inspected, linucb


@pytest.mark.slow
def test_the_demo_learns_its_log_and_beats_it(tmp_path):
    result = linucb("demo", tmp_path)
    with open(tmp_path / "events.csv", newline="") as file:
        shown = Counter(row["arm"] for row in csv.DictReader(file))
    model = inspected(tmp_path / "model.avro")
    assert {arm: own["count"] for arm, own in model["arms"].items()} == shown
    used = {c["column"] for c in model["encoding"] if c["kind"] != UNUSED}
    assert used == {"age", "device", "cart", "young", "mobile", "evening"}  # and neither the id nor the time
    assert result["stepped"] == shown.total() == 20_000
    assert result["logged_click_rate"] < 0.25 < 0.98 * result["best_click_rate"] < result["click_rate"]


@pytest.mark.slow
def test_the_demo_prints_a_report_command_that_shows_the_lift(tmp_path):
    (line,) = (line for line in attempt("demo", tmp_path).out.splitlines() if "linucb report" in line)
    assert "--log" in line and linucb(*shlex.split(line)[1:])["lift"]["verdict"] == "better"


def test_the_demo_overwrites_no_file_of_the_user(tmp_path):
    (tmp_path / "events.csv").write_text("mine")
    result = attempt("demo", tmp_path)
    assert (result.code, (tmp_path / "events.csv").read_text()) == (2, "mine")
    assert "name another folder" in result.err


@pytest.mark.slow
def test_the_live_click_rate_rises(tmp_path):
    result = linucb("demo", tmp_path, "--live")
    # Choosing at random gets 23%, and choosing best 43%.
    assert result["click_rates"][0] < 0.29 < 0.34 < result["click_rates"][-1]
    assert result["learned"] + result["open_joins"] <= 8000
    assert inspected(tmp_path / "live" / "model.avro")["events"] == result["learned"] > 4000


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow
def test_it_runs_when_installed_outside_the_checkout(tmp_path, source):
    def call(*words):
        done = subprocess.run(list(map(str, words)), cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    if source == "git" and not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    pip, offline = [sys.executable, "-m", "pip"], ["--no-deps", "--no-build-isolation", "--no-index"]
    wanted = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        call(*pip, "wheel", *offline, ROOT)
        (wanted,) = tmp_path.glob("*.whl")
    # The new environment borrows this one's libraries, but not its link to the checkout.
    call(sys.executable, "-m", "venv", "--without-pip", "env")
    packages = Path(sysconfig.get_path("purelib", vars={"base": tmp_path / "env"}))
    (packages / "borrowed.pth").write_text(str(Path(pytest.__file__).parents[1]))
    call("env/bin/python", "-m", "pip", "install", "--ignore-installed", *offline, wanted)

    assert call("env/bin/python", "-c", "import pipeline; print(pipeline.__file__)").startswith(str(packages))
    assert json.loads(call("env/bin/linucb", "demo", "--rounds", 500, "--json"))["learned"] == 500
    call("env/bin/linucb", "report", "linucb-demo/model.avro", "--output", "report.html")
    assert "teapot" in (tmp_path / "report.html").read_text()
