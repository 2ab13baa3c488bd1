"""Topics that hold a model's history, an open transaction, and a gap."""

import re
import time
from itertools import cycle
from operator import or_

import pytest

from linucb.server.config import Config
from linucb.server.monitor import Monitor
from tests.flink.cluster import PATIENCE, Stream, Topic
from tests.flink.test_recovery import QUICK, checkpoint_after_now, fields, happening, train_with_open_joins
from tests.support import assert_is_ridge

pytestmark = pytest.mark.flink


def test_history_counts_once_a_transaction_holds_joins_open_and_a_gap_stops_the_job(tmp_path):
    shown, rewards, model = Topic("shown"), Topic("rewards"), tmp_path / "model.avro"

    def send(events):
        groups = ({"group": group, "control_share": 0.5} for group in cycle(["control", "treatment"]))
        shown.send(map(or_, fields(events, "arm", "context"), groups))
        rewards.send(fields(events, "reward"))

    lacking = [event | {"arm": "z"} for event in happening(20, seed=1)]
    trained = happening(100, seed=2)
    train_with_open_joins(model, trained, trained[:60], "1s")
    send(lacking + trained)
    line = ["--events", shown, "--rewards", rewards, "--resume", model, "--reward-wait", "1s", *QUICK]
    line += ["--parallelism=1"]

    with Stream(model, *line) as stream:
        stream.await_learned(120)
        transaction = rewards.begin({"event_id": "aborted", "reward": 1})
        send(withheld := happening(30, seed=3))
        time.sleep(6)  # twice the wait and the grace, and twice what one topic may be ahead of the other
        send(unread := happening(20, seed=6))
        withheld += unread
        for _ in range(2):  # the first one's offsets are committed by the time of the second
            checkpoint_after_now(stream)
        assert shown.committed(stream.name) == shown.size() - len(unread)
        transaction.abort_transaction(PATIENCE)
        stream.await_learned(170)
        savepoint = stream.stop()
    assert_is_ridge(model, lacking + trained + withheld)
    assert not list(tmp_path.glob("model.rejected/*"))

    shown.send(fields(happening(10, seed=4), "arm", "context"))
    shown.expire()
    stream = Stream(model, *line, f"--savepoint_path={savepoint}")
    with pytest.raises(AssertionError, match=r"retention has deleted .* --accept-gaps"), stream:
        stream.await_learned(171)
    kept = re.search(r"Its state is kept: (\S+)", stream.log)[1]
    with Stream(model, *line, kept, "--accept-gaps") as stream:
        send(later := happening(30, seed=5))
        stream.await_learned(200)
        loop = Monitor(Config(model=str(model), log=tmp_path, state=tmp_path / "server", choosing={}, lag=60))
        loop.open_model()

        def published():
            loop.follow_model()
            return loop.learner.lift.control.decisions == 50 and loop.learner.settled["joined"] == 200

        stream.until(published, "the sums have gone on through both restores")
    control = [event["reward"] for event in (lacking + withheld + later)[::2]]
    assert loop.learner.lift.control.mean_reward == pytest.approx(sum(control) / 50)
    assert_is_ridge(model, lacking + trained + withheld + later)
