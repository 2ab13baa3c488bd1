"""The log of files, and the table by which a retry finds its decision."""

import asyncio
import fcntl
import json
import os
import random
import shutil
import subprocess
import threading
import time

import pytest

from linucb.server import files
from linucb.server.log import FileLog, RecentIds, Unavailable
from tests.serving import logged


def opened(folder, capacity=64, keep=None):
    RecentIds.create(folder / "ids", capacity)
    return FileLog(folder, folder / "ids", keep)


def entry(event_id, version):
    return event_id, json.dumps({"event_id": event_id, "version": version}).encode() + b"\n"


def decide(log, *entries):
    lines = asyncio.run(log.add_decisions([entry(*e) for e in entries], lambda _, earlier: earlier))
    return [json.loads(line)["version"] for line in lines]


@pytest.mark.parametrize("seed", range(3))
def test_any_worker_gives_the_stored_decision_for_exactly_the_newest_ids(tmp_path, monkeypatch, seed):
    monkeypatch.setattr("linucb.server.log.ROLL_BYTES", 500)
    chance, workers, stored = random.Random(seed), [opened(tmp_path, 16) for _ in range(3)], []
    for version in range(600):
        event_id = f"é{chance.randrange(40)}"
        if (expected := dict(stored[-16:]).get(event_id)) is None:
            stored.append((event_id, expected := version))
        if chance.random() < 0.02:
            workers[chance.randrange(3)] = opened(tmp_path, 16)
        assert decide(chance.choice(workers), (event_id, version)) == [expected]
    found = [(record["event_id"], record["version"]) for record in logged(tmp_path / "decisions")]
    assert sorted(found) == sorted(stored) and len(stored) < 500
    assert max(path.stat().st_size for path in (tmp_path / "decisions").iterdir()) < 600


def test_an_id_twice_in_one_list_is_one_decision(tmp_path):
    assert decide(opened(tmp_path), ("a", 1), ("b", 2), ("a", 3)) == [1, 2, 1]
    assert len(logged(tmp_path / "decisions")) == 2


@pytest.mark.parametrize("left", [None, 0, 9], ids=["deleted", "never written", "cut short"])
def test_a_decision_that_the_log_lacks_is_made_again(tmp_path, left):
    decide(opened(tmp_path), ("a", 1))
    (path,) = (tmp_path / "decisions").iterdir()
    path.unlink() if left is None else os.truncate(path, left)
    assert decide(opened(tmp_path), ("a", 2)) == decide(opened(tmp_path), ("a", 3)) == [2]


def test_a_table_of_noise_finds_nothing_wrong_and_goes_on(tmp_path):
    log, chance = opened(tmp_path), random.Random(0)
    with (tmp_path / "ids").open("r+b") as file:
        file.write(b"".join(chance.randrange(70).to_bytes(8, "little") for _ in range(1 + 64 * 5)))
    assert [decide(log, (str(n), n), (str(n - 1), -1))[0] for n in range(100)] == list(range(100))


def test_a_write_that_fails_halfway_leaves_nothing(tmp_path, monkeypatch):
    log, write, room = opened(tmp_path), os.write, [45]
    decide(log, ("a", 1))

    def onto_a_full_disk(descriptor, data):
        if not room[0]:
            raise OSError(28, os.strerror(28))
        room[0] -= (size := min(room[0], len(data)))
        return write(descriptor, data[:size])

    with monkeypatch.context() as patch:
        patch.setattr(os, "write", onto_a_full_disk)
        for _ in range(3):
            with pytest.raises(Unavailable, match="No space left"):
                decide(log, ("b", 2), ("c", 3))
    assert log.problem and len(list((tmp_path / "decisions").iterdir())) == 1
    log.tend()
    assert not log.problem and decide(log, ("a", 4), ("b", 5)) == [1, 5]
    assert [record["version"] for record in logged(tmp_path / "decisions")] == [1, 5]


def test_a_file_that_is_old_enough_to_be_deleted_is_not_written_again(tmp_path):
    log, folder = opened(tmp_path, keep=0.02), tmp_path / "decisions"
    decide(log, ("a", 1))
    (folder / "mine.jsonl").touch()
    time.sleep(0.05)
    files.age_out(folder, time.time() - 0.02)
    decide(log, ("b", 2))
    assert [record["version"] for record in logged(folder)] == [2] and (folder / "mine.jsonl").exists()


CHANGES = {
    "deleted": (os.unlink, []),
    "folder deleted": (lambda path: shutil.rmtree(path.parent), []),
    "moved away": (lambda path: path.rename(path.parent.parent / path.name), []),
    "emptied": (lambda path: os.truncate(path, 0), []),
    "sed": (lambda path: subprocess.run(["sed", "-i", "1d", path], check=True), [2]),
    "rewritten in place": (lambda path: path.write_bytes(entry("b", 2)[1]), [2]),
}


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
def test_what_follows_a_change_to_the_file_being_written_is_stored(tmp_path, change):
    log, (make, kept) = opened(tmp_path), CHANGES[change]
    decide(log, ("a", 1), ("b", 2))
    asyncio.run(log.add_rewards([entry("a", 1), entry("b", 2)]))
    for path in list(tmp_path.glob("*/*.jsonl")):
        make(path)
    log.tend()
    for version in range(3, 1003):
        decide(log, (f"n{version}", version))
        asyncio.run(log.add_rewards([entry("a", version)]))
        assert version > 3 or decide(log, ("n3", -1)) == [3]
    for name in ("decisions", "rewards"):
        assert [record["version"] for record in logged(tmp_path / name)] == [*kept, *range(3, 1003)]
    assert not log.problem


def test_a_write_waits_for_an_erasure_and_only_what_was_kept_answers_a_retry(tmp_path):
    log, answers = opened(tmp_path), []
    decide(log, ("a", 1), ("b", 2))
    (path,) = (tmp_path / "decisions").iterdir()
    retry = threading.Thread(target=lambda: answers.extend(decide(log, ("a", 3), ("b", 4))))
    with (tmp_path / files.LOCK).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        retry.start()
        retry.join(0.05)
        (tmp_path / "draft").write_bytes(entry("b", 2)[1])
        (tmp_path / "draft").replace(path)
    retry.join()
    assert answers == [3, 2] and [record["version"] for record in logged(path.parent)] == [2, 3]


def test_a_data_folder_is_made_private_but_not_what_else_is_in_it(tmp_path):
    (data := tmp_path / "loop").mkdir()
    (data / "decisions").mkdir()
    for path in (data / "decisions" / "old.jsonl", mine := data / "mine.txt"):
        path.touch()
    for path in (data, *data.rglob("*")):
        path.chmod(0o755)
    with files.locked_state(data) as state:
        (state / "new").touch()
    assert [path for path in (data, *data.rglob("*")) if path.stat().st_mode & 0o077] == [mine]
