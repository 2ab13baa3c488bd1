"""Changing the model of a stream on folders."""

import shutil
import time
from pathlib import Path

import pytest

from linucb.io.parsing.parser import Parser
from linucb.stream.checkpoint import open_checkpoint
from tests.days import assert_is_fresh, clicks, just_now, shown, without
from tests.streaming import decisions_in, drop, events_in, stream, stream_process, wait_for
from tests.support import linucb, write_jsonl

LINE = ["--events", "shown", "--rewards", "clicks", "--model", "m.avro"]


@pytest.fixture(autouse=True)
def trained(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(Path("old.jsonl"), shown(0))
    linucb("train", "old.jsonl", "--model", "m.avro", "--features", "age,spend", "--categorical", "device")


def trade(name, records):
    drop(Path("clicks", f"{name}.jsonl"), clicks(records, 0))
    drop(Path("shown", f"{name}.jsonl"), without(records, "reward"))


def test_a_restart_changes_features_and_ridge_takes_in_categories_and_keeps_open_joins():
    waiting = just_now(shown(1, devices=("ios", "tv")))
    with stream(*LINE) as running:
        running.look_again()
        drop(Path("shown/1.jsonl"), without(waiting, "reward"))
        running.counted(opened=300)
    with stream(*LINE, "--features", "spend,visits", "--ridge", 2) as running:
        drop(Path("clicks/1.jsonl"), clicks(waiting, 1))
        trade("2", later := just_now(shown(2, devices=("web", "tv"))))
        running.counted(opened=300, rewards_read=len(clicks(waiting + later)))
        running.ahead = 1000
        running.counted(learned=600, rejected=0)
    assert any("dropping age" in notice for notice in running.notices)
    # The decisions that waited were encoded when the model had neither `visits` nor `tv`.
    waited = [r | {"device": r["device"].replace("tv", "")} for r in waiting]
    names = ["spend", "visits", "device=ios", "device=tv", "device=web"]
    assert_is_fresh("m.avro", without(shown(0) + waited, "visits") + later, 2, names)


@pytest.mark.slow
def test_an_arm_is_retired_beside_a_running_stream_and_after_a_kill_with_nothing_lost():
    line = [
        "--events",
        "shown",
        "--model",
        "m.avro",
        "--requests",
        "asked",
        "--output",
        "out",
        "--epsilon",
        1,
    ]
    with stream(*line) as running:
        running.look_again()
        linucb("retire", "m.avro", "hat")
        drop(Path("shown/1.jsonl"), shown(1))
        drop(Path("asked/1.jsonl"), without(shown(3), "arm", "reward"))
        running.until(lambda: events_in("m.avro") == 600 and running.counts["decisions"] == 300)
        running.look_again()
    assert {decision["arm"] for decision in decisions_in(Path("out"))} == {"mug", "pen"}
    assert linucb("inspect", "m.avro")["retired"] == ["hat"]

    with stream_process(*line, "--snapshot-interval", "1h"):
        drop(Path("asked/2.jsonl"), without(shown(4, 1), "arm", "reward"))
        wait_for(lambda: len(decisions_in(Path("out"))) == 301)
        time.sleep(0.2)  # it writes the model once as it starts
        drop(Path("shown/2.jsonl"), shown(2))
        drop(Path("asked/3.jsonl"), without(shown(5, 1), "arm", "reward"))
        wait_for(lambda: len(decisions_in(Path("out"))) == 302)
    Path("shown/2.jsonl").unlink()  # so only the checkpoint has those events
    linucb("reinstate", "m.avro", "hat")
    with stream(*line) as running:
        running.look_again()
    assert linucb("inspect", "m.avro")["retired"] == []
    assert_is_fresh("m.avro", shown(0) + shown(1) + shown(2))


@pytest.mark.slow
@pytest.mark.parametrize("leave_out", [False, True])
def test_a_rollback_takes_the_checkpoint_and_its_open_joins_back(leave_out):
    with stream(*LINE) as running:
        trade("1", waiting := just_now(shown(1)))
        running.counted(opened=300, rewards_read=len(clicks(waiting)))
    shutil.rmtree("m.avro.history")  # so that the hour's copy is made with these joins open
    with stream(*LINE, "--keep-models", 3) as running:
        running.look_again()
        trade("2", [record | {"reward": 100} for record in just_now(shown(2))])
        running.counted(opened=300, rewards_read=300)
        running.ahead = 1000
        running.counted(learned=600)
    first = linucb("rollback", "m.avro", "--list")["kept"][0]["name"]
    assert linucb("rollback", "m.avro", "--to", first, *["--relearn"] * (not leave_out))["events"] == 300
    if not leave_out:
        trade("2", mended := just_now(shown(2)))
    with stream(*LINE) as running:
        running.ahead = 1000
        running.counted(learned=0 if leave_out else 600)
        running.look_again()
    assert_is_fresh("m.avro", shown(0) if leave_out else shown(0) + waiting + mended)


def test_joins_that_the_first_release_left_open_under_ids_like_floats_get_their_rewards():
    waiting = [record | {"event_id": f"{i}.0"} for i, record in enumerate(just_now(shown(1)))]
    with pytest.MonkeyPatch.context() as release:
        release.setattr(Parser, "keys", Parser.ids)
        with stream(*LINE) as running:
            drop(Path("shown/1.jsonl"), without(waiting, "reward"))
            drop(Path("clicks/1.jsonl"), clicks(waiting[:100], 0))
            running.counted(opened=300, rewards_read=len(clicks(waiting[:100])))
    with open_checkpoint("m.avro") as checkpoint:
        checkpoint.set_fact("one spelling of ids", None)
        checkpoint.commit()
    with stream(*LINE) as running:
        drop(Path("clicks/2.jsonl"), clicks(waiting[100:], 1))
        running.counted(rewards_read=len(clicks(waiting[100:])))
        running.ahead = 1000
        running.counted(learned=300)
    assert_is_fresh("m.avro", shown(0) + waiting)
