"""The log of files, and the table by which a retry finds its decision."""

import asyncio
import json
import os
import random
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
    return [
        json.loads(line)["version"] for line in asyncio.run(log.add_decisions([entry(*e) for e in entries]))
    ]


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
