"""A folder with a model, a log and requests, for tests of what a batch command refuses."""

from pathlib import Path

from linucb import Bandit
from tests.support import attempt, random_events, write_jsonl

EVENTS = random_events(200)


def enter(folder, monkeypatch):
    monkeypatch.chdir(folder)
    write_jsonl(folder / "e.jsonl", EVENTS)
    bandit = Bandit(dimension=3)
    bandit.learn("old", [1, 2, 3], reward=1)
    bandit.save("m.avro")
    Path("d.csv").write_text("earlier decisions\n")


def contents():
    """But for the kept copies of a model, which are made before it is replaced."""
    paths = (path for path in Path().rglob("*") if ".history" not in str(path))
    return {str(path): path.is_file() and path.read_bytes() for path in paths}


def assert_refused(line, code, said):
    """With one line on standard error, and every file left as it was."""
    before, result = contents(), attempt(*line.split())
    assert (result.code, result.out, result.err.count("\n")) == (code, "", 1), result.err
    assert result.err.startswith("linucb: error: ") and said in result.err
    assert contents() == before
