"""The wheel, in an environment that holds only its dependencies: what the README's `pip install .` gives."""

import os
import re
import signal
import subprocess
import sys
import time

import pytest

from tests.support import ISOLATED, ROOT, write_jsonl

pytestmark = [pytest.mark.slow, pytest.mark.install]
WITHOUT_POSIX = """
import sys
sys.modules.update(dict.fromkeys(["fcntl", "resource", "pwd", "grp", "termios", "uvloop", "sqlite3"]))
from linucb import Bandit
bandit = Bandit(1)
bandit.learn("a", [1], 1)
bandit.save("saved.avro")
print(Bandit.load("saved.avro").choose([1]).mean)
"""


class Installed:
    def __init__(self, place):
        self.folder, self.temporary = place / "work", place / "tmp"
        self.environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        self.environment |= {"PATH": f"{place}/venv/bin:{os.environ['PATH']}", "TMPDIR": str(self.temporary)}
        self.folder.mkdir()
        self.temporary.mkdir()

    def run(self, *words):
        return subprocess.run(words, cwd=self.folder, env=self.environment, capture_output=True, text=True)

    def litter(self):
        return [*self.temporary.iterdir(), *self.folder.rglob("*.tmp")]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    place = tmp_path_factory.mktemp("install")
    subprocess.run([sys.executable, "-m", "venv", place / "venv"], check=True)
    pip = [place / "venv/bin/python", "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", place, ROOT], check=True)
    subprocess.run([*pip, "install", "-c", ROOT / "constraints.txt", *place.glob("*.whl")], check=True)
    installed = Installed(place)
    demo = installed.run("linucb", "demo")
    assert (demo.returncode, "WARNING" in demo.stderr) == (0, False), demo.stderr
    return installed


def test_the_readme_runs_with_nothing_said_by_beam(installed):
    readme = (ROOT / "README.md").read_text()
    blocks = re.findall(r"```(sh|python)\n(.*?)```", readme, re.DOTALL)
    assert {language for language, _ in blocks} == {"sh", "python"}
    for language, text in blocks:
        if "linucb serve" not in text:
            done = installed.run(*(["sh", "-ec"] if language == "sh" else ["python", "-c"]), text)
            foreign = [line for line in done.stderr.splitlines() if not line.startswith("linucb: ")]
            assert (done.returncode, foreign) == (0, []), text
    assert installed.litter() == []


@pytest.mark.parametrize(
    "words, code, said",
    [
        ("bad.jsonl", 1, "1 of 2 events were rejected"),
        (
            "bad.jsonl --learn summed --direct_num_workers 2 --direct_running_mode multi_processing",
            1,
            "were rejected",
        ),
        ("bad.jsonl --features age", 2, "no column 'age'"),
        ("bad.jsonl --featurs age", 2, "did you mean --features"),
        ("absent.csv", 2, "no file matches"),
        ("nowhere://bucket/events.csv", 2, "s3:// or gs://"),
    ],
)
def test_an_error_is_one_line(installed, words, code, said):
    write_jsonl(installed.folder / "bad.jsonl", [{"arm": "a", "reward": r, "context": [1]} for r in (1, "x")])
    done = installed.run(*ISOLATED, "linucb", "train", *words.split(), "--model", "failed.avro")
    (line,) = done.stderr.splitlines()
    assert (done.returncode, line.startswith("linucb: error: "), said in line) == (code, True, True), line
    assert installed.litter() == []


def test_the_next_run_clears_away_what_a_killed_one_left(installed):
    (installed.folder / "long.csv").write_text("arm,reward,x\n" + ("a" * 200 + ",?,1\n") * 200_000)
    options = "--features", "x", "--model", "killed.avro"
    with subprocess.Popen(
        ["linucb", "train", "long.csv", *options], cwd=installed.folder, env=installed.environment
    ) as killed:
        while killed.poll() is None and not list(installed.folder.glob("*.tmp/*.part")):
            time.sleep(0.01)
        killed.kill()
    assert (killed.returncode, bool(installed.litter())) == (-signal.SIGKILL, True)
    (installed.folder / "long.csv").write_text("arm,reward,x\na,1,1\n")
    assert installed.run("linucb", "train", "long.csv", *options).returncode == 0
    assert installed.litter() == []


def test_bandit_needs_no_module_that_windows_lacks(installed):
    done = installed.run("python", "-c", WITHOUT_POSIX)
    assert float(done.stdout or "nan") == pytest.approx(0.5), done.stderr
