"""A job that is given raw columns, no options, and a wild reward."""

import pytest

from linucb.io.store import ModelStore
from tests.flink.cluster import Stream, Topic
from tests.support import read_jsonl
from tests.test_automatic import assert_is_ridge_under_its_prior, log

pytestmark = pytest.mark.flink


def test_an_automatic_model_starts_empty_and_an_outlier_is_held_across_a_restore(tmp_path):
    events, model = Topic("events"), tmp_path / "model.avro"
    line = ["--events", events, "--snapshot-interval", "500ms", "--parallelism=1"]
    zeros = [record for record in log(600) if not record["reward"]][:2]
    rest = [record for record in log(600) if record not in zeros]

    with Stream(model, *line) as stream:
        events.send([*zeros, zeros[0] | {"event_id": "wild", "reward": 4999}])
        stream.await_learned(2)
        stream.until(lambda: events.committed(stream.name) == 3, "the wild event is in the state")
        savepoint = stream.stop()
    with Stream(model, *line, f"--savepoint_path={savepoint}") as stream:
        for start, end in [(0, 300), (300, 598)]:
            events.send(rest[start:end])
            stream.await_learned(2 + end)
        letters = stream.until(lambda: list(tmp_path.glob("model.rejected/*.jsonl")), "it is set aside")
        assert_is_ridge_under_its_prior(model, log(600))
        events.send([record | {"reward": 5000} for record in log(25, 1)])
        stream.until(lambda: "--reward-range" in ModelStore(model).load().alarm, "a change of scale is told")
    assert [letter["reason"] for path in letters for letter in read_jsonl(path)] == ["outlier"]
