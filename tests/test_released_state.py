"""A savepoint or checkpoint of a release restores: its labels, state names and bytes still mean the same."""

import gzip
import json
import shutil
from base64 import b64decode
from string import digits

import apache_beam as beam
import numpy as np
import pytest
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.portability.api import beam_runner_api_pb2

from linucb import Events, LinUCBError, Snapshot
from linucb.data.arrays import texts
from linucb.data.events import hash_ids
from linucb.data.times import SECOND
from linucb.features.encoder import Encoder
from linucb.features.settings import Settings
from linucb.join.open_joins import BAGS, OpenJoins
from linucb.join.rules import JoinRules, Rewards
from linucb.model.learner import learner_of
from linucb.stream.brokers import start
from pipeline.jobs import broker_stream
from pipeline.options import parse, typed
from tests.reference import assert_close
from tests.streaming import append, drop, stream
from tests.support import ROOT, assert_is_ridge, random_events, read_jsonl
from transforms._compat import use_stable_ids
from transforms.streaming.pubsub import PubSub

FOLDER = ROOT / "tests" / "fixtures" / "state"
STORED = json.loads((FOLDER / "runner1.json").read_text())
BAG, VALUE = "bag_spec", "read_modify_write_spec"
JOIN_BAGS = ["agenda", "rewards", "closed", *(f"decisions{place}" for place in range(12))]
HELD = {"snapshots": (BAG, "bytes"), "stamp": (VALUE, "string_utf8")}
# For each stateful step: the coder of its key, the kind and coder of each state, and its timers.
PINNED = {
    "JoinRewards/Join/ParDo(_JoinLive)": (
        "varint",
        {"due": (VALUE, "varint"), **dict.fromkeys(JOIN_BAGS, (BAG, "bytes"))},
        {"ts-join_due", "ts-join_close", "ts-join_end"},
    ),
    "GuardEvents/Judge/ParDo(_Judge)": (
        "varint",
        {"guard": (VALUE, "string_utf8")},
        {"ts-guard_release", "ts-guard_end"},
    ),
    "GatherEvents/Gather/ParDo(_Gather)": (
        "varint",
        {"blocks": (BAG, "bytes"), "held": (VALUE, "bytes"), "arms": (VALUE, "bytes")},
        {"ts-gather_release", "ts-gather_caught_up", "ts-gather_end"},
    ),
    "LearnArms/Learn/ParDo(_LearnArm)": (
        "string_utf8",
        {"arm": (VALUE, "bytes"), "resumed": (VALUE, "bool"), "unpublished": (VALUE, "bool")},
        {"ts-learn_end", "ts-learn_publish", "ts-learn_retire"},
    ),
    "PublishSums/Publish": (
        "varint",
        {
            "counts": (VALUE, "bytes"),
            "groups": (VALUE, "bytes"),
            "design": (VALUE, "string_utf8"),
            "unwritten": (VALUE, "bool"),
        },
        {"ts-sums_write", "ts-sums_end"},
    ),
    "ScoreRequests/Score/ParDo(_ScoreLive)": ("varint", HELD, set()),
    "WriteModel/Refresh": (
        "varint",
        HELD | {"unwritten": (VALUE, "bool"), "report": (VALUE, "string_utf8")},
        {"ts-model_write", "ts-model_end"},
    ),
}

# Flink's name for a stateful operator also holds that of its input.
FEEDING = {
    "JoinRewards/Key by id",
    "GuardEvents/To one key",
    "GatherEvents/Key by shard",
    "LearnArms/Key by arm",
    "PublishSums/To one key",
    "ScoreRequests/To shards",
    "WriteModel/To one key",
}


def graph():
    topics = {
        role: f"pubsub://projects/some-shop/topics/{role}" for role in ("events", "rewards", "requests")
    }
    words = [f"--{role}={topic}" for role, topic in topics.items()]
    args = typed(parse(["stream", *words, f"--output={topics['events']}", "--model=/data/model.avro"]))
    pipeline = use_stable_ids(beam.Pipeline("BundleBasedDirectRunner", PipelineOptions([], streaming=True)))
    beginning = broker_stream.JobStart(
        Settings(Encoder.of(context=2)), start.JobRecord("/data/first.avro", 8, 4)
    )
    broker_stream.assemble(pipeline, args, PubSub(), broker_stream._ends(args, args.model), beginning)
    return pipeline.to_runner_api().components


def test_labels_states_timers_and_coders_keep_their_names():
    parts, found, feeding = graph(), {}, set()

    def coder(id_):
        return parts.coders[id_].spec.urn.split(":")[2]

    def state(spec):
        kind = spec.WhichOneof("spec")
        return kind, coder(spec.bag_spec.element_coder_id or spec.read_modify_write_spec.coder_id)

    for id_, step in parts.transforms.items():
        assert id_.endswith(f"_transform_{step.unique_name}") or not step.inputs
        if (
            step.spec.urn == "beam:transform:pardo:v1"
            and "/Pack/Batch/" not in step.unique_name  # Beam's GroupIntoBatches names its own state
            and (pardo := beam_runner_api_pb2.ParDoPayload.FromString(step.spec.payload)).state_specs
        ):
            (source,) = step.inputs.values()
            key = parts.coders[parts.pcollections[source].coder_id].component_coder_ids[0]
            states = {name: state(spec) for name, spec in pardo.state_specs.items()}
            found[step.unique_name] = coder(key), states, set(pardo.timer_family_specs)
            feeding.add(parts.pcollections[source].unique_name.lstrip(digits).removesuffix(".None"))
    assert found == PINNED
    assert feeding == FEEDING
    labels = {step.unique_name for step in parts.transforms.values()}
    assert {"ReadEvents", "ReadRewards", "ReadRequests", "SendDecisions", "SendRejected"} <= labels


def test_an_id_stays_in_its_shard():
    assert (hash_ids(texts(["a", "é", "events-0-1"])) % 8).tolist() == [7, 1, 6]


def test_an_arms_state_opens_and_steps_on():
    snapshot = Snapshot.from_bytes(b64decode(STORED["snapshot"]))
    assert (snapshot.arm, snapshot.version) == ("é", (9 * SECOND, 2, False))
    # [1, 0] → 1 and [1, 1] → 0 make A = [[3, 1], [1, 2]] and b = [1, 0].
    assert_close(snapshot.a_inv, np.array([[2, -1], [-1, 3]]) / 5)
    settings, more = Settings(Encoder.of(context=2)), Events.of(["é"], [[0, 1]], [1])
    stepped, _ = learner_of(settings).step(snapshot, more)
    assert_close(stepped.theta, [0.25, 0.25])
    assert_close(Snapshot.from_ledger("é", stepped.ledger, settings).theta, [0.25, 0.25])


def test_state_from_a_newer_release_is_refused():
    with pytest.raises(LinUCBError, match="newer release"):
        Snapshot.from_bytes(b"LUB\xff" + b64decode(STORED["snapshot"])[4:])


class Bag(list):
    add, read = list.append, list.copy


def test_open_joins_open_and_close():
    bags = {name: Bag(map(b64decode, STORED["joins"].get(name, []))) for name in BAGS}
    joins = OpenJoins(bags, JoinRules(600 * SECOND, default_reward=-1))
    ids, own = texts(["rewarded", "waiting", "closed"]), texts(["u", None, None])
    joins.add_rewards(Rewards(ids, np.array([2.0, 3.0, 1.0]), np.full(3, 710 * SECOND), own, ids), 0)
    results = list(joins.close(1400 * SECOND))
    (events,) = (result.events for result in results if result.events)
    assert dict(zip(events.ids, events.rewards, strict=True)) == {
        "rewarded": 2,
        "waiting": 3,
        "unrewarded": -1,
    }
    assert events.contexts.tolist() == [[1, 2]] * 3
    assert [record.reason for result in results for record in result.rejected] == ["late_reward"]


def test_how_a_job_was_started_is_recalled(tmp_path):
    (tmp_path / "m.avro.start").mkdir()
    (tmp_path / "m.avro.start" / "job.json").write_text(json.dumps(STORED["job.json"]))
    first = f"{tmp_path}/m.avro.start/0123456789abcdef.avro"
    assert start.StartFolder(str(tmp_path / "m.avro")).recall() == start.JobRecord(first, 8, 4)


def test_a_folder_stream_goes_on_from_its_checkpoint(tmp_path):
    model, state = tmp_path / "model.avro", tmp_path / "model.avro.state"
    state.mkdir()
    (state / "checkpoint.sqlite").write_bytes(
        gzip.decompress((FOLDER / "checkpoint1.sqlite.gz").read_bytes())
    )
    drop(tmp_path / "rewards" / "new.jsonl", [{"event_id": "d3", "timestamp": 1_700_010_010, "reward": 3}])
    shutil.copy(FOLDER / "rewards.jsonl", tmp_path / "rewards")
    drop(tmp_path / "events" / "old.jsonl", decisions := read_jsonl(FOLDER / "decisions.jsonl"))
    with stream(
        "--events", tmp_path / "events", "--rewards", tmp_path / "rewards", "--model", model
    ) as running:
        running.counted(learned=3, read=0, rewards_read=1)
    assert_is_ridge(model, [d | {"reward": r} for d, r in zip(decisions, [1, 0, 2, 3, 0], strict=True)])


def test_a_released_streams_folder_resumes_and_yields_only_appended_rows(tmp_path):
    shutil.unpack_archive(FOLDER / "folders1.tar.gz", tmp_path, filter="data")
    folder, model = tmp_path / "events", tmp_path / "model.avro"
    logs = [read_jsonl(folder / f"{name}.jsonl") for name in ("history", "log")]
    append(folder / "log.jsonl", more := random_events(30, dimension=2, seed=1))
    with stream("--events", folder, "--model", model) as running:
        running.counted(learned=30, read=30)
        running.look_again()
    assert_is_ridge(model, logs[0] + logs[1] + more)
