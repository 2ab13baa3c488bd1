"""Blocks pass between stages in a coder of their own, and come out as they went in."""

from datetime import UTC, datetime

import apache_beam as beam
import pytest

from linucb import Events, Snapshot, make_policy
from linucb.data.tally import Rejected, Tally
from linucb.features.encoder import Encoder
from linucb.features.settings import Settings
from linucb.io.kinds import RequestKind
from linucb.io.options import Reading
from linucb.io.parsing.decisions import DecisionBlock
from linucb.io.parsing.parser import RequestBlock
from linucb.io.reader import Reader
from linucb.join.rules import Rewards
from linucb.model.learner import learner_of
from linucb.model.ledger import Ledger
from linucb.model.model import Model
from linucb.model.posteriors import posterior_of
from linucb.policy.scorer import Scorer
from tests.files import write
from tests.linucb.io.reading import tables
from tests.support import linucb, random_events, write_jsonl
from transforms.coders import BlockCoder

SETTINGS = Settings(Encoder.of(context=3))


def passed(value):
    data = BlockCoder().encode(value)
    assert isinstance(beam.coders.registry.get_coder(type(value)), BlockCoder)
    assert b"linucb." not in data and b"numpy" not in data and b"polars" not in data  # as a pickle would have
    return BlockCoder().decode(data)


def test_events_snapshots_and_side_outputs():
    events = Events.of(["a"], [[1, 2, 3]], [4], ids=["é"])
    snapshot, _ = learner_of(SETTINGS).step(Snapshot.unseen("a", SETTINGS), events)
    assert [passed(block).to_bytes() for block in (events, snapshot)] == [
        events.to_bytes(),
        snapshot.to_bytes(),
    ]
    rejected = Rejected("why", "message", "log:1", {"at": datetime(2024, 1, 1, tzinfo=UTC), "x": [[1], None]})
    assert passed(rejected) == rejected
    assert passed(tally := Tally.of({"read": 2}, [rejected])) == tally


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
@pytest.mark.parametrize("more", [{"event_id": None}, {"candidates": ["a", "b"]}])
def test_requests_give_the_same_decisions(tmp_path, kind, more):
    path = write(tmp_path / f"asked.{kind}", [event | more for event in random_events(5)])
    ((block, _, _),) = Reader(RequestKind(), SETTINGS, Reading()).parse(*tables([path]))
    scorer = Scorer(
        posterior_of(Model(SETTINGS, [Snapshot.unseen(arm, SETTINGS) for arm in "ab"])), make_policy()
    )
    plain, coded = (DecisionBlock(b, scorer.choose(b.requests, 2)) for b in (block, passed(block)))
    assert passed(coded).to_lines() == plain.to_lines()


@pytest.mark.slow
def test_no_block_of_a_job_is_pickled(tmp_path, monkeypatch):
    for kind in (Events, Snapshot, Ledger, Rewards, RequestBlock, DecisionBlock):
        monkeypatch.setattr(kind, "__reduce_ex__", lambda block, _: pytest.fail(f"{type(block)} was pickled"))
    log, model = write_jsonl(tmp_path / "log.jsonl", random_events(50)), tmp_path / "model.avro"
    more = "--rewards", log, "--requests", log, "--output", tmp_path / "out.jsonl"
    assert linucb("train", log, "--model", model, *more, "--learn", "summed")["decisions"] == 50
    other = write_jsonl(tmp_path / "other.jsonl", random_events(50, seed=1))
    assert linucb("train", other, "--model", model, "--resume", model, "--dedup")["events"] == 100
