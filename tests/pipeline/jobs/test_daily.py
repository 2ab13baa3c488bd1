"""A batch that runs each day with --resume, on files that are split at midnight."""

from pathlib import Path

import pytest

from linucb import Bandit
from linucb.io.store import ModelStore
from linucb.model.refitting import early_events
from tests.days import DAY, START, assert_is_fresh, assert_same_model, clicks, just_now, shown, without
from tests.serving import Server
from tests.streaming import stream
from tests.support import attempt, linucb, read_jsonl, write_jsonl

DAYS = [[*shown(day, 600)[:-1], shown(day, 600)[-1] | {"reward": 1.0}] for day in range(3)]
EVERY = [record for day in DAYS for record in day]
FEATURES = ["--features", "age,spend", "--categorical", "device", "--intercept"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_day(day, rewards=None, decisions=EVERY):
    rewards = clicks(decisions) if rewards is None else rewards
    for name, records in (("shown", without(decisions, "reward")), ("clicks", rewards)):
        own = [record for record in records if (record["timestamp"] - START) // DAY == day]
        write_jsonl(Path(name, f"{day}.jsonl"), own)


def line(day, *more, growing=False):
    name = "" if growing else f"{day}.jsonl"
    words = ["train", f"shown/{name}", "--rewards", f"clicks/{name}", "--model", "m.avro", *more]
    return words + ["--resume", "m.avro"] * Path("m.avro").exists()


def until_midnight(days):
    """With the rewards that had come by then."""
    return [
        r | {"reward": 0} if r["timestamp"] + 500 >= START + days * DAY else r for r in EVERY[: 600 * days]
    ]


@pytest.mark.slow
@pytest.mark.parametrize("growing", [False, True])
def test_a_click_after_midnight_joins_the_evenings_decision(growing):
    runs = []
    for day in range(3):
        write_day(day)
        runs.append(linucb(*line(day, *FEATURES, growing=growing)))
        assert_is_fresh("m.avro", until_midnight(day + 1))
    assert runs[1]["amended"] + runs[2]["amended"] > 0
    assert sum(run["rewards_joined"] for run in runs) == sum(r["reward"] for r in until_midnight(3))
    for run in runs:
        assert (run["reasons"], run["warnings"]) == ({}, [])
        assert run["rewards_read"] == sum(
            run[f"rewards_{n}"] for n in ("joined", "duplicate", "out_of_range")
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        "--half-life 1d --reward-aggregate max --default-reward=-1",
        "--shared-features visits --reward-aggregate first",
        "--shared-only --hash-dimension 16 --ridge 1",
    ],
)
def test_days_equal_one_run_with_repeated_and_early_rewards_and_a_long_wait(options):
    rewards = [
        *clicks(EVERY),
        *clicks(EVERY[::2], 3000),
        *clicks(EVERY[::3], -900),
        *clicks(EVERY[::5], 4000),
    ]
    rewards = [reward | {"reward": 1 + place % 3} for place, reward in enumerate(rewards)]
    words = ["--features", "age,spend", "--reward-wait", "1h", *options.split()]
    for day in range(3):
        write_day(day, rewards)
        linucb(*line(day, *words))
    linucb("train", "shown", "--rewards", "clicks", "--model", "once.avro", *words)
    assert_same_model("m.avro", "once.avro")


def streamed(*more):
    return stream("--events=shown", "--rewards=clicks", "--model=live.avro", "--resume=m.avro", *more)


def settle(running):
    running.look_again()
    running.ahead = 3600
    running.until(lambda: running.status.open_joins == 0)


@pytest.mark.slow
def test_a_stream_takes_over_the_open_joins_once_though_it_is_restarted():
    write_day(0)
    linucb(*line(0, *FEATURES))
    with streamed("--grace=1m") as running:
        running.look_again()
        taken = running.status.open_joins
    assert taken > 2 and until_midnight(1) != DAYS[0]
    assert_is_fresh("live.avro", until_midnight(1)[:-taken])

    with streamed("--grace=1m") as running:
        write_jsonl(Path("shown/again.jsonl"), without(DAYS[0][-2:], "reward"))
        write_day(1)
        running.counted(read=602)
        settle(running)
    assert_is_fresh("live.avro", until_midnight(2))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        "--features age,spend --half-life 1d",
        "--features age --shared-features visits",
        "--features age,spend --shared-only --hash-dimension 16 --ridge 1",
    ],
)
def test_a_day_in_a_batch_and_a_day_in_a_stream_equal_one_run(options):
    rewards = [*clicks(EVERY), *clicks(EVERY[::2], 3000), *clicks(EVERY[::3], -900)]
    decisions = [record | {"arm": "new"} if record is DAYS[0][-1] else record for record in EVERY]
    rules = ["--reward-wait", "1h", "--default-reward=-1"]
    write_day(0, rewards, decisions)
    linucb(*line(0, *rules, *options.split()))
    write_day(1, rewards, decisions)
    with streamed(*rules) as running:
        settle(running)
    linucb("train", "shown", "--rewards", "clicks", "--model", "once.avro", *rules, *options.split())
    assert_same_model("live.avro", "once.avro")


@pytest.mark.slow
def test_a_server_takes_a_click_and_an_impression_for_the_batchs_last_decisions(tmp_path):
    records = just_now(
        [record | {"reward": 0, "deferred": place < 2} for place, record in enumerate(shown(0, 20))]
    )
    records[5]["reward"] = 1
    write_jsonl(Path("shown/0.jsonl"), without(records, "reward"))
    write_jsonl(Path("clicks/0.jsonl"), clicks(records, 1))
    assert linucb(*line(0, "--features", "age"))["learned"] == 18
    with Server(tmp_path, "--resume", tmp_path / "m.avro", "--grace=10m") as server:
        assert "taking over 20 open joins" in server.log
        assert server("/v1/model").status == server("/").status == 200
        assert server("/v1/rewards", {"event_id": records[9]["event_id"], "reward": 2}).status == 202
        assert server("/v1/impressions", {"event_id": records[0]["event_id"]}).status == 202
    with stream("--events=loop/decisions", "--rewards=loop/rewards", "--model=live.avro") as running:
        settle(running)
    records[9]["reward"] = 2
    assert_is_fresh("live.avro", [records[0], *records[2:]])


@pytest.mark.slow
def test_an_automatic_model_keeps_one_record_of_each_event_that_is_taken_over():
    write_day(0, decisions=DAYS[0][-40:])
    linucb(*line(0))
    write_day(1, decisions=DAYS[0][-40:])
    with streamed() as running:
        settle(running)
    kept = [
        pair
        for e in early_events(ModelStore("live.avro").load())
        for pair in zip(e.times, e.rewards, strict=True)
    ]
    assert sorted(kept) == [(record["timestamp"] * 10**6, record["reward"]) for record in DAYS[0][-40:]]


@pytest.mark.slow
def test_a_join_that_cannot_be_taken_out_exactly_stays_as_it_was_learned():
    huge = DAYS[0][-1] | {"age": 1e9}
    write_day(0, decisions=[*DAYS[0][:-1], huge])
    linucb(*line(0, "--features", "age", "--feature-range", "age=0,1e9"))
    write_day(1, clicks([huge]), [])
    with streamed() as running:
        settle(running)
    assert any("cannot be taken out exactly" in notice for notice in running.notices)
    assert_same_model("live.avro", "m.avro")


@pytest.mark.slow
def test_joins_that_the_stream_has_closed_stay_in_a_model_that_is_trained_on_its_log():
    write_day(0)
    with stream("--events=shown", "--rewards=clicks", "--model=m.avro", "--features=age") as running:
        settle(running)
    linucb("train", "shown", "--rewards", "clicks", "--model", "m.avro", "--features=age")
    with stream("--events=shown", "--rewards=clicks", "--model=m.avro") as running:
        settle(running)
    assert_is_fresh("m.avro", until_midnight(1))


@pytest.mark.slow
def test_open_joins_follow_a_change_of_features_and_ids_that_count_from_one_each_day():
    decisions = [r | {"event_id": r["event_id"].rpartition("-")[2]} for r in EVERY]
    write_day(0, decisions=decisions)
    linucb(*line(0, "--features", "age,spend"))
    write_day(1, decisions=decisions)
    assert linucb(*line(1, "--features", "visits,spend"))["amended"]
    both = until_midnight(2)
    assert_is_fresh(
        "m.avro", without(both[:600], "visits") + both[600:], features=["spend", "visits", "intercept"]
    )


@pytest.mark.slow
def test_open_joins_past_the_limit_are_told(monkeypatch):
    monkeypatch.setattr("linucb.join.batch.CARRIED_BYTES", 200)
    write_day(0)
    (warning,) = linucb(*line(0, "--features", "age", "--no-intercept"))["warnings"]
    assert "has room for 2 open joins" in warning


@pytest.mark.slow
def test_a_file_of_clicks_that_is_cut_short_fails_and_the_whole_one_mends_the_model():
    write_day(0)
    linucb(*line(0, *FEATURES))
    write_day(1)
    whole, before = read_jsonl("clicks/1.jsonl"), Path("m.avro").read_bytes()
    write_jsonl(Path("clicks/1.jsonl"), whole[:19])
    result = attempt(*line(1))
    assert result.code == 1 and "reward rate has collapsed" in result.err
    assert Path("m.avro").read_bytes() == before

    assert linucb(*line(1, "--min-reward-ratio", "0"))["learned"] > 0
    write_day(1)
    assert linucb(*line(1))["learned"] == 0
    assert_is_fresh("m.avro", until_midnight(2))
    assert Bandit.load("m.avro").choose(EVERY[0]).arm in ("hat", "mug", "pen")


@pytest.mark.slow
def test_a_few_events_without_a_click_are_no_collapse():
    write_day(0)
    linucb(*line(0, *FEATURES))
    write_jsonl(Path("few.jsonl"), [record | {"reward": 0} for record in DAYS[1][:8]])
    words = "few.jsonl", "--resume", "m.avro", "--model", "m.avro", "--min-reward-ratio", "0.9"
    assert linucb("train", *words)["warnings"] == []


@pytest.mark.slow
def test_clicks_outside_the_range_are_not_called_unmatched():
    stray = {"event_id": "nobody", "timestamp": START + DAY + 5000, "reward": 1}
    for day in range(3):
        write_day(day, [*clicks(EVERY), stray])
    found = linucb(*line(0, *FEATURES, "--since", "2025-01-02", "--until", "2025-01-03", growing=True))
    assert_is_fresh("m.avro", DAYS[1])
    assert found["reasons"] == {"unmatched_reward": 1}
    assert found["rewards_out_of_range"] == found["rewards_read"] - 1 - len(clicks(DAYS[1]))
