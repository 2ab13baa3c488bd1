"""Several streams on folders in one process, and the ids that an older checkpoint holds."""

import gzip
import sqlite3
from contextlib import ExitStack, closing

import pytest

from linucb.io.store import ModelStore
from linucb.join.open_joins import OpenJoins
from linucb.join.rules import JoinRules
from linucb.stream.checkpoint import Checkpoint, open_checkpoint
from tests.streaming import decisions_in, drop, stream
from tests.support import ROOT, assert_is_ridge, random_events, read_jsonl

pytestmark = pytest.mark.slow
STATE = ROOT / "tests" / "fixtures" / "state"


def test_loops_side_by_side_share_nothing(tmp_path):
    """They have arms of the same names, other features, and one of them a retired arm."""
    logs = {size: random_events(120, dimension=size, seed=size) for size in (2, 3, 4)}
    with ExitStack() as stack:
        loops = {}
        for size in logs:
            folder = tmp_path / str(size)
            words = [f"--{role}={folder / role}" for role in ("events", "requests", "output")]
            loops[size] = stack.enter_context(
                stream(*words, "--dimension", size, "--model", folder / "m.avro")
            )
        for half in (0, 1):
            for size, events in logs.items():
                drop(tmp_path / str(size) / "events" / f"{half}.jsonl", events[half::2])
            for loop in loops.values():
                loop.counted(learned=60 * (half + 1))
        ModelStore(tmp_path / "2" / "m.avro").set_retired(lambda _: ["a"])
        for size in logs:
            asked = [{"context": [1] * size, "candidates": ["a"]}] * size
            drop(tmp_path / str(size) / "requests" / "0.jsonl", asked)
        loops[2].counted(requests_rejected=2)
        for size in (3, 4):
            loops[size].counted(decisions=size, requests_rejected=0)
    for size, events in logs.items():
        assert_is_ridge(tmp_path / str(size) / "m.avro", events)
    assert [len(decisions_in(tmp_path / str(size) / "output")) for size in logs] == [0, 3, 4]


def uuid_of(id_):
    return f"abcdef00-0000-4000-8000-0000000000{id_}"


@pytest.mark.parametrize("version", [1, 2])
def test_upper_case_uuids_in_an_older_checkpoint_still_join(tmp_path, version):
    model, file = tmp_path / "model.avro", tmp_path / "model.avro.state" / "checkpoint.sqlite"
    file.parent.mkdir()
    file.write_bytes(gzip.decompress((STATE / "checkpoint1.sqlite.gz").read_bytes()))
    with closing(sqlite3.connect(file)) as database:
        OpenJoins(Checkpoint(database).bags, JoinRules(1)).rewrite(lambda id_: uuid_of(id_).upper())
        database.commit()
    if version == 2:
        with open_checkpoint(str(model)) as checkpoint:
            checkpoint.set_fact("whole ids", True)
            checkpoint.commit()
    # The reward of d2 waits in the checkpoint, and that of d3 comes now.
    reward = {"event_id": uuid_of("d3"), "timestamp": 1_700_010_010, "reward": 3}
    drop(tmp_path / "rewards" / "new.jsonl", [reward])
    with stream(
        "--events", tmp_path / "events", "--rewards", tmp_path / "rewards", "--model", model
    ) as running:
        running.counted(learned=3, rewards_joined=2)
    decisions = read_jsonl(STATE / "decisions.jsonl")
    assert_is_ridge(model, [d | {"reward": r} for d, r in zip(decisions, [1, 0, 2, 3, 0], strict=True)])
