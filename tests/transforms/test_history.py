"""How a stream on a broker starts: it leaves out what its resumed model has learned."""

import json
from types import SimpleNamespace

import apache_beam as beam
import pytest
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.testing.test_stream import TestStream
from apache_beam.testing.util import assert_that, equal_to

from linucb import Events, UsageError
from linucb.data.times import NO_TIME, SECOND, as_duration
from linucb.io.store import ModelStore
from linucb.server import metrics, views
from linucb.server.config import Config
from linucb.server.monitor import Monitor
from linucb.stream.brokers import start
from linucb.stream.brokers.topics import Pack
from pipeline.jobs import broker_start, broker_stream
from pipeline.options import parse, typed
from tests.days import clicks, without
from tests.support import assert_is_ridge, linucb, random_events, write_jsonl
from tests.transforms.test_timers import streaming, until
from transforms.model_state import InitialModel
from transforms.streaming.read import SkipHistory, SkipLearned


def test_only_later_rows_and_those_with_no_time_stay():
    def block(*times):
        return Events.of(["a"] * len(times), [[1]] * len(times), [0] * len(times), times=times)

    with beam.Pipeline("FnApiRunner") as pipeline:
        blocks = (
            pipeline | beam.Create([block(11, 9, 10, NO_TIME), block(1, 10), block(12)]) | SkipHistory(10)
        )
        assert_that(blocks | beam.Map(lambda found: found.times.tolist()), equal_to([[11, NO_TIME], [12]]))


def begin(folder, *words, beam_words=()):
    model = str(folder / "live.avro")
    options = typed(parse(["stream", "--events=kafka://broker:1/events", "--model", model, *map(str, words)]))
    return broker_start.job_start(options, ModelStore(model), PipelineOptions(list(beam_words))).record


def trained(folder, events, name="trained.avro"):
    linucb("train", write_jsonl(folder / "log.jsonl", events), "--model", folder / name)
    return folder / name


@pytest.mark.slow
def test_a_restore_skips_what_its_first_run_did_though_the_model_has_moved_on(tmp_path, capsys):
    events = random_events(20)
    live = trained(tmp_path, events[:10], "live.avro")
    assert begin(tmp_path, "--resume", live).history_end is None
    assert "add --learn-history" in capsys.readouterr().err
    assert begin(tmp_path, "--restored").started > events[9]["timestamp"] * SECOND
    assert begin(tmp_path, "--resume", live, "--learn-history").started is None
    assert "history_end" not in (tmp_path / "live.avro.start" / "job.json").read_text()

    end = events[9]["timestamp"] * SECOND
    assert begin(tmp_path, "--resume", live, "--skip-history").history_end == end
    trained(tmp_path, events, "live.avro")
    assert begin(tmp_path, "--resume", live, "--skip-history", "--restored").history_end == end
    assert begin(tmp_path, "--restored").history_end == end


@pytest.mark.slow
@pytest.mark.parametrize(
    ("timestamp", "said"),
    [(None, "had timestamps"), (1_700_000_001, "from the future")],
    ids=["none", "future"],
)
def test_a_model_with_no_usable_end_is_refused(tmp_path, monkeypatch, timestamp, said):
    # A model holds no time past its trainer's clock, so only a launcher whose clock is behind sees one.
    monkeypatch.setattr(start, "now", lambda: 1_700_000_000 * SECOND)
    event = {"arm": "a", "reward": 1, "context": [1]} | ({"timestamp": timestamp} if timestamp else {})
    with pytest.raises(UsageError, match=said):
        begin(tmp_path, "--resume", trained(tmp_path, [event]), "--skip-history")
    with pytest.raises(UsageError, match="needs --resume"):
        begin(tmp_path, "--dimension=1", "--skip-history")
    assert not start.StartFolder(str(tmp_path / "live.avro")).exists()


@pytest.mark.slow
def test_by_default_only_what_the_model_may_hold_is_skipped(tmp_path):
    log = [
        {"arm": arm, "reward": 1, "context": [1], "timestamp": 1e9 + at} for arm, at in (("a", 9), ("b", 5))
    ]
    initial = InitialModel(str(trained(tmp_path, log)))

    def sent(at, **seconds):
        times = [NO_TIME if value is None else (10**9 + value) * SECOND for value in seconds.values()]
        arms, zeros = [name[0] for name in seconds], [0] * len(times)
        block = Events.of(arms, [[1]] * len(times), zeros, times=times, ids=list(seconds))
        return beam.window.TimestampedValue(block, at)

    blocks = [sent(99, a_old=9, a_new=10, a_timeless=None, b_old=5, b_new=6, c=1), sent(101, a_late=1)]
    with beam.Pipeline("FnApiRunner") as pipeline:
        stamped = pipeline | beam.Create([0, 1]) | beam.Map(lambda place: blocks[place])
        kept = stamped | SkipLearned(initial, 100 * SECOND, joining=False)
        expected = ["a_new", "a_timeless", "b_new", "c", "a_late"]
        assert_that(kept | beam.FlatMap(lambda found: list(found.ids)), equal_to(expected))


def run_on_topics(folder, monkeypatch, sent, *words):
    """The whole job, which starts in June 2025, on topics whose messages were `sent` at those seconds."""
    for module in (start, broker_start):
        monkeypatch.setattr(module, "now", lambda: 1_750_000_000 * SECOND)
    topics = [f"--{role}=kafka://broker:1/{role}" for role in ("events", "rewards")]
    model = str(folder / "live.avro")
    options = typed(parse(["stream", *topics, "--model", model, "--join-shards=2", *map(str, words)]))
    script = TestStream()
    for second, role, records in sent:
        values = [json.dumps(record).encode() for record in records]
        pack = Pack(role, None, values, [*range(len(values))], [0] * len(values))
        until(script, second).add_elements([pack])
    for _ in range(3):
        until(script, second := second + 10**4)
    with streaming() as pipeline:
        packs = pipeline | script.advance_watermark_to_infinity()
        broker = SimpleNamespace(
            registry=None, read=lambda _, topic: packs | beam.Filter(lambda pack: pack.origin == topic.name)
        )
        beginning = broker_start.job_start(options, ModelStore(model), PipelineOptions([]))
        broker_stream.assemble(pipeline, options, broker, broker_stream._ends(options, model), beginning)
    return model


def trained_with_open_joins(folder, events, model):
    """On the rewards that had come by the last decision, of which each takes a minute."""
    shown = write_jsonl(folder / "shown.jsonl", without(events, "reward"))
    rewards = write_jsonl(folder / "clicks.jsonl", clicks(events[:-60], 60))
    linucb("train", shown, "--rewards", rewards, "--reward-wait=100s", "--model", model)
    return model


@pytest.mark.slow
@pytest.mark.parametrize("history", ["", "--skip-history", "gone"])
def test_a_job_takes_over_the_open_joins_whatever_history_its_topics_hold(tmp_path, monkeypatch, history):
    events = random_events(500)
    first = trained_with_open_joins(tmp_path, events[:400], tmp_path / "trained.avro")
    shown, rewards, began = without(events, "reward"), clicks(events, 60), events[0]["timestamp"]
    sent = [(began + 400, "events", shown[:400]), (began + 401, "rewards", rewards[:340])]
    sent = [] if history == "gone" else sent
    sent += [(began + 450, "events", shown[400:]), (began + 451, "rewards", rewards[340:390])]
    sent += [(began + 500, "rewards", rewards[400:]), (1_750_000_050, "rewards", rewards[390:400])]
    words = "--resume", first, "--reward-wait=100s", *[history] * history.startswith("-")
    assert_is_ridge(run_on_topics(tmp_path, monkeypatch, sent, *words), events)
    assert not list(tmp_path.glob("live.rejected/*"))


@pytest.mark.slow
def test_a_server_shows_the_jobs_match_rate_and_the_lift_of_its_topics(tmp_path, monkeypatch):
    events = [event | {"reward": float(event["reward"] > 0)} for event in random_events(400)]
    for place, event in enumerate(events[100:]):  # the first were made before there was a control group
        group = "nonsense" if place == 7 else "treatment" if place % 4 else "control"
        event |= {"group": group, "control_share": 0.25, "control_by": f"visitor {place % 200}"}
    shown, began = without(events, "reward"), events[0]["timestamp"]
    rewards = [*clicks(events, 5), {"event_id": "nobody", "timestamp": began, "reward": 1}]
    sent = [(began, "events", shown[:100]), (began + 1, "events", shown[100:])]
    sent += [(began + 2, "rewards", [*rewards, {"reward": 1}])]
    model = run_on_topics(tmp_path, monkeypatch, sent, "--dimension=3", "--no-intercept")
    assert_is_ridge(model, events)

    loop = Monitor(Config(model=model, log=tmp_path, state=tmp_path / "server", choosing={}, lag=60))
    loop.open_model()
    loop.follow_model()
    assert loop.learner.settled == {"joined": len(rewards) - 1, "late": 0, "unmatched": 1, "rejected": 1}
    log = (
        write_jsonl(tmp_path / "shown.jsonl", shown),
        "--rewards",
        write_jsonl(tmp_path / "r.jsonl", rewards),
    )
    found = json.loads(views.of_loop(views.State(loop, ""), "/v1/model", keyed=False)[1])["lift"]
    expected, exposed = linucb("lift", *log, "--max-rejected=1"), metrics.exposition([loop])
    assert b'linucb_lift_decisions_total{group="control"} 75' in exposed and b"open_joins" not in exposed
    for part in ("control", "treatment", "difference", "lift"):
        assert found[part] == pytest.approx(expected[part])
    control = [event["reward"] for event in events if event.get("group") == "control"]
    assert found["control"]["mean_reward"] == pytest.approx(sum(control) / 75)
    assert f"{(len(rewards) - 1) / (len(rewards) + 1):.1%}".encode() in loop.page() and not loop.warnings()


@pytest.mark.slow
def test_a_restore_needs_state_once_the_file_is_no_longer_one_that_the_job_has_kept(tmp_path):
    live = trained_with_open_joins(tmp_path, random_events(400), tmp_path / "live.avro")

    def job(*words):
        topics = [f"--{role}=kafka://broker:1/{role}" for role in ("events", "rewards")]
        options = typed(parse(["stream", *topics, f"--model={live}", *words]))
        return broker_start.job_start(options, ModelStore(live), PipelineOptions([]))

    new, restored = job(f"--resume={live}"), job("--restored")
    assert new.taken_over and (restored.taken_over, restored.has_state) == (new.taken_over, False)
    trained(tmp_path, random_events(5), "live.avro")
    assert job("--restored").has_state


@pytest.mark.slow
def test_a_start_folder_that_is_left_over_makes_no_jar_a_restore(tmp_path):
    def shards(*words):
        return begin(tmp_path, *words, beam_words=["--output_executable_path=job.jar"]).join_shards

    assert shards("--dimension=1", "--join-shards=2") == 2
    assert shards("--dimension=3", "--join-shards=5") == 5
    trained(tmp_path, random_events(5), "live.avro")
    assert shards() == 5


@pytest.mark.parametrize(
    ("words", "pace"),
    [
        ("--model=m.avro", (5, None)),
        ("--model=gs://shop/m.avro", (300, 100_000)),
        ("--model=gs://shop/m.avro --snapshot-interval=2s", (2, None)),
    ],
)
def test_a_model_in_a_bucket_is_written_seldom(words, pace):
    options = typed(parse(["stream", "--events=kafka://broker:1/events", *words.split()]))
    found = broker_stream._write_pace(options)
    assert (as_duration(found["interval"]) / SECOND, found.get("bytes_a_second")) == pace
