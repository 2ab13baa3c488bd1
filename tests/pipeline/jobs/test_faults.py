"""Whole: after any fault the earlier model and output are as they were, and the message is plain."""

import gzip
import io
import os
import signal
import subprocess
import sys
from pathlib import Path

import apache_beam as beam
import fastavro
import pytest

from linucb import Bandit
from linucb.io import storage
from pipeline.jobs import batch
from tests.pipeline.batch_folder import EVENTS, assert_refused, contents, enter
from tests.support import ROOT, assert_is_ridge, attempt, inspected, linucb, read_jsonl

TRAIN = "train e.jsonl --model m.avro"
SCORE = "score e.jsonl --model m.avro --output d.csv"
ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT)}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    enter(tmp_path, monkeypatch)


def with_a_disk_of_its_own(folder, script):
    """Run Python where `folder` is a real file system of 512 KB, which only that process sees."""
    mount = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount += ['mount -t tmpfs -o size=512k disk "$0" && cd "$0" && exec "$@"', folder]
    if sys.platform != "linux" or subprocess.run([*mount, "true"], capture_output=True).returncode:
        pytest.skip("a file system cannot be mounted here")
    done = subprocess.run(
        [*mount, sys.executable, "-c", script], env=ENVIRONMENT, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stderr


FULL_DISK = """
import os, pathlib, pytest, shutil, subprocess
from tests.pipeline.batch_folder import assert_refused, enter
from tests.support import random_events, write_jsonl

def leave(kilobytes):
    filler = pathlib.Path("filler")
    filler.write_bytes(b"")
    filler.write_bytes(bytes(shutil.disk_usage(".").free - 1024 * kilobytes))

enter(pathlib.Path.cwd(), pytest.MonkeyPatch())
write_jsonl(pathlib.Path("wide.jsonl"), random_events(9, dimension=60))
pathlib.Path("bad.csv").write_text("context\\nnone\\n")
for free, line, name in [
    (0, "train e.jsonl --model m.avro", ".avro"),  # the copy that is kept of the model
    (40, "train wide.jsonl --model m.avro", "m.avro"),
    (0, "score bad.csv --model m.avro --output d.csv", "d.rejected.jsonl"),
    (8, "score e.jsonl --model m.avro --output d.jsonl", "d.jsonl"),
    # There is room for the parts, and none for the file that is made of them.
    *((36, f"score e.jsonl --model m.avro --output {name}", name) for name in ("d.csv", "d.pq", "d.avro")),
]:
    leave(free)
    assert_refused(line, 1, f"{name}: No space left on device")

subprocess.run(["mount", "-o", "remount,ro", os.getcwd()], check=True)
assert_refused("train e.jsonl --model m.avro", 1, "m.avro: Read-only file system")
assert_refused("score e.jsonl --model m.avro --output new/d.csv", 1, "Read-only file system")
"""


@pytest.mark.slow
def test_a_disk_that_is_full_or_read_only(tmp_path):
    with_a_disk_of_its_own(tmp_path, FULL_DISK)


@pytest.mark.parametrize(
    "line", [f"{TRAIN} --rejected", "train e.jsonl --model", SCORE.removesuffix(" d.csv")]
)
def test_an_unwritable_output_is_refused_before_the_work(monkeypatch, line):
    monkeypatch.setattr(beam.Pipeline, "run", None)
    assert_refused(f"{line} d.csv/new.jsonl", 1, "d.csv is not a folder")


# The signal comes when half of the target's new bytes are on the disk.
KILLED = """
import os, sys
from linucb.io import atomic
from pipeline.cli import main

number, target, move = int(sys.argv.pop(1)), sys.argv.pop(1), atomic.move_into_place

def cut(draft, path, **options):
    if path.name == target:
        os.truncate(draft, draft.stat().st_size // 2)
        os.kill(os.getpid(), number)
    move(draft, path, **options)

atomic.move_into_place = cut
sys.exit(main())
"""


@pytest.mark.parametrize(
    "number, line, target",
    [(signal.SIGKILL, TRAIN, "m.avro"), (signal.SIGKILL, SCORE, "d.csv"), (signal.SIGTERM, SCORE, "d.csv")],
)
@pytest.mark.slow
def test_a_kill_during_a_write(number, line, target):
    before = contents()
    words = [sys.executable, "-c", KILLED, str(int(number)), target, *line.split()]
    done = subprocess.run(words, env=ENVIRONMENT, capture_output=True, text=True)
    if number == signal.SIGTERM:
        assert (done.returncode, done.stderr, contents()) == (130, "linucb: interrupted\n", before)
        return
    assert done.returncode == -signal.SIGKILL
    assert {name: data for name, data in contents().items() if not name.startswith(".")} == before
    Path("d.csv").unlink()
    assert linucb("train", ".", "--model", "m.avro")["read"] == len(EVENTS)  # the drafts are no input
    assert_is_ridge("m.avro", EVENTS)


def meanwhile(monkeypatch, action):
    """Do this after a run has been set up, and before its job starts."""
    run = batch.BatchJob.run

    def later(job, *args, **options):
        monkeypatch.setattr(batch.BatchJob, "run", run)
        action()
        return run(job, *args, **options)

    monkeypatch.setattr(batch.BatchJob, "run", later)


@pytest.mark.parametrize(
    "line", [TRAIN, f"{TRAIN} --resume m.avro", "train e.jsonl --resume m.avro --model new.avro"]
)
def test_of_two_runs_on_one_model_the_slower_fails(monkeypatch, line):
    meanwhile(monkeypatch, lambda: linucb(*TRAIN.split(), "--until", EVENTS[50]["timestamp"]))
    result = attempt(*line.split())
    assert result.code == 1 and "another run changed" in result.err
    assert_is_ridge("m.avro", EVENTS[:50])
    assert sorted(contents()) == ["d.csv", "e.jsonl", "m.avro"]


@pytest.mark.slow
def test_a_model_that_appears_meanwhile_is_not_replaced(monkeypatch):
    meanwhile(monkeypatch, lambda: Bandit(dimension=7).save("new.avro"))
    assert attempt("train", "e.jsonl", "--model", "new.avro").code == 1
    assert len(inspected("new.avro")["features"]) == 7


def test_the_model_is_written_after_every_other_output(monkeypatch):
    moved, move = [], storage.move_into_place
    monkeypatch.setattr(
        storage, "move_into_place", lambda a, b, **o: (move(a, b, **o), moved.append(Path(b).name))
    )
    linucb(*TRAIN.split(), "--requests", "e.jsonl", "--output", "d.csv", "--rejected", "r.jsonl")
    assert [name for name in moved if name[0].isalpha()] == ["r.jsonl", "d.csv", "m.avro"]


@pytest.mark.slow
def test_bad_requests_keep_the_model_from_being_written():
    Path("r.jsonl").write_text('{"context": [1]}\n')
    before = contents()
    result = attempt(*TRAIN.split(), "--requests", "r.jsonl", "--output", "d.csv")
    assert result.code == 1 and "1 of 1 requests were rejected" in result.err
    assert {name: data for name, data in contents().items() if "rejected" not in name} == before


@pytest.mark.slow
@pytest.mark.parametrize("line", [TRAIN, SCORE])
@pytest.mark.parametrize("name", ["z.avro", "z.parquet", "z.jsonl.gz"])
def test_an_input_that_is_cut_short_fails_the_run_even_as_the_last_of_many(name, line):
    lines = Path("e.jsonl").read_bytes()
    Path("e.jsonl").write_bytes(lines * 6)  # more than is looked at before the job starts
    Path(name).write_bytes(
        {"z.avro": b"Obj\x01\x04", "z.parquet": b"PAR1"}.get(name, gzip.compress(lines)[:-30])
    )
    assert_refused(line.replace("e.jsonl", f"e.jsonl {name}"), 1, f"{name} is cut short")


def newer(data):
    reader, buffer = fastavro.reader(io.BytesIO(data)), io.BytesIO()
    fastavro.writer(buffer, reader.writer_schema, reader, metadata=reader.metadata | {"linucb.format": "99"})
    return buffer.getvalue()


@pytest.mark.parametrize("line", [f"{TRAIN} --resume m.avro", SCORE, "inspect m.avro"])
@pytest.mark.parametrize(
    "damage, said",
    [
        (lambda data: data[:-40], "cut short or damaged"),
        (lambda data: data[:-90] + bytes([data[-90] ^ 1]) + data[-89:], "cut short or damaged"),
        (lambda data: b"", "not a model"),
        (newer, "upgrade linucb-beam"),
    ],
    ids=["cut", "flipped", "empty", "newer"],
)
def test_a_model_that_cannot_be_read(line, damage, said):
    Path("m.avro").write_bytes(damage(Path("m.avro").read_bytes()))
    assert_refused(line, 1, said)


@pytest.mark.slow
def test_a_replaced_model_keeps_its_link_and_permissions():
    Path("m.avro").chmod(0o640)
    Path("current.avro").symlink_to("m.avro")
    linucb("train", "e.jsonl", "--model", "current.avro")
    assert (Path("current.avro").is_symlink(), Path("m.avro").stat().st_mode & 0o777) == (True, 0o640)
    assert_is_ridge("m.avro", EVENTS)


@pytest.mark.parametrize("in_this_process", [True, False])
def test_a_model_that_is_replaced_as_score_starts_is_not_mixed_with_the_first(monkeypatch, in_this_process):
    def replace():
        other = Bandit(dimension=3, ridge=5)
        other.learn("new", [1, 2, 3], reward=1)
        other.save("m.avro")
        if not in_this_process:  # as for a worker elsewhere, which has to read the file itself
            monkeypatch.setattr("transforms.read_model._in_this_process", {})

    meanwhile(monkeypatch, replace)
    result = attempt("score", "e.jsonl", "--model", "m.avro", "--output", "d.jsonl")
    if in_this_process:
        assert {decision["arm"] for decision in read_jsonl("d.jsonl")} == {"old"}
    else:
        assert result.code == 1 and "another run changed" in result.err and not Path("d.jsonl").exists()
