"""Messages to blocks and back, and what a broker's stream refuses. tests/flink has the real broker."""

import io
import json
import random
import struct
import threading
from copy import copy
from http.server import BaseHTTPRequestHandler, HTTPServer

import apache_beam as beam
import fastavro
import pytest
from apache_beam.internal import pickler
from apache_beam.io.gcp.pubsub import PubsubMessage
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.pvalue import TaggedOutput
from apache_beam.testing.test_stream import TestStream as Feed
from apache_beam.transforms.window import TimestampedValue
from apache_beam.utils.timestamp import Timestamp

from linucb.data.tally import Rejected
from linucb.errors import LinUCBError
from linucb.features.encoder import Encoder
from linucb.features.settings import Settings
from linucb.io.parsing.decisions import DecisionBlock
from linucb.io.reader import stream_readers
from linucb.model.model import Model
from linucb.model.posteriors import posterior_of
from linucb.policy.policy import make_policy
from linucb.policy.scorer import Scorer
from linucb.stream.brokers.messages import Avro, Json
from linucb.stream.brokers.registry import Registry, looked_up
from linucb.stream.brokers.topics import Pack, as_topic
from tests.support import attempt
from transforms import Reading
from transforms.coders import BlockCoder
from transforms.streaming import kafka
from transforms.streaming.pubsub import DropRepeats, PackMessages, PubSub
from transforms.streaming.read import Gather
from transforms.streaming.write import decision_messages, rejected_message

EVENT = {"arm": "a", "reward": 1.0, "context": [1.0, 2.0], "timestamp": 1_700_000_000}
TYPES = {"arm": "string", "reward": "double", "context": {"type": "array", "items": "double"}}


def pack_of(values, first=0):
    offsets = list(range(first, first + len(values)))
    return Pack("offset ", "m", values, offsets, [50 - offset for offset in offsets])


def gather_of(kind, format):
    return Gather(format, stream_readers(Settings(Encoder.of(context=2)), Reading(), joining=False)[kind])


def outputs_of(kind, format, packs):
    return bundle(gather_of(kind, format), packs)


def bundle(gather, packs):
    gather.start_bundle()
    for pack in packs:
        assert gather.process(pack, Timestamp(min(pack.times))) is None
    outputs = gather.finish_bundle()
    tagged = [output.value.value for output in outputs if isinstance(output, TaggedOutput)]
    rejected = [record for record in tagged if isinstance(record, Rejected)]
    return [output for output in outputs if not isinstance(output, TaggedOutput)], rejected


def gathered(kind, format, values):
    """The timed blocks and the rejected records of a bundle whose packs hold one message each."""
    blocks, rejected = outputs_of(kind, format, [pack_of([value], at) for at, value in enumerate(values)])
    return blocks, [(record.source, record.reason) for record in rejected]


def learned(format, packs):
    """The events and rejected records of each pack in a bundle of its own."""
    events, rejected = [], []
    for pack in packs:
        blocks, bad = outputs_of("events", format, [pack])
        for block in (output.value for output in blocks):
            events += zip(block.arms, block.contexts.tolist(), block.rewards, block.times, strict=True)
        rejected += [
            (record.source, record.reason, record.message.split("0x")[0], repr(record.record))
            for record in bad
        ]
    return events, rejected


def assert_same_as_one_by_one(format, values):
    singly = copy(format)
    singly.at_once = lambda pack: None
    assert learned(format, [pack_of(values)]) == learned(singly, [pack_of(values)]), values


def as_avro(schema, record, id_=None):
    body = io.BytesIO()
    fastavro.schemaless_writer(body, schema, record)
    return (b"" if id_ is None else struct.pack(">bI", 0, id_)) + body.getvalue()


def record_of(types):
    return {"type": "record", "name": "E", "fields": [{"name": n, "type": t} for n, t in types.items()]}


def avro(folder, id_=None, types=TYPES):
    (folder / "e.avsc").write_text(json.dumps(record_of(types)))
    return Avro(str(folder / "e.avsc"), id_)


def test_a_bundle_is_one_block_and_a_bad_message_costs_only_itself():
    good, twice = json.dumps(EVENT).encode(), json.dumps({"Arm": "a", "ARM": "b"}).encode()
    (block,), rejected = gathered("events", Json(Reading()), [good, b"{", b"", b"\xff", good])
    assert (block.value.contexts.tolist(), block.timestamp) == ([[1, 2]] * 2, Timestamp(46))
    assert block.value.times.tolist() == [1_700_000_000_000_000] * 2
    assert rejected == [("offset 1", "bad_json"), ("offset 2", "empty_message"), ("offset 3", "bad_encoding")]

    blocks, rejected = gathered("events", Json(Reading()), [twice, good])
    assert (sum(len(block.value) for block in blocks), len(rejected)) == (1, 1)


@pytest.mark.parametrize("kind", ["events", "requests"])
@pytest.mark.parametrize("name", ["^price$", "*"])
def test_a_field_named_like_a_pattern_does_not_stop_the_job(kind, name):
    (block,), rejected = gathered(kind, Json(Reading()), [json.dumps(EVENT | {name: 1}).encode()] * 2)
    rows = block.value.requests if kind == "requests" else block.value
    assert (rows.contexts.tolist(), rejected) == ([[1, 2]] * 2, [])


def test_each_empty_object_is_rejected():
    assert gathered("events", Json(Reading()), [b"{}"] * 2) == (
        [],
        [(f"offset {n}", "missing_arm") for n in (0, 1)],
    )


def test_a_request_without_an_id_takes_its_messages():
    values = [json.dumps({"context": [1, 2]} | more).encode() for more in ({}, {"event_id": "own"})]
    (block,), _ = gathered("requests", Json(Reading()), values)
    assert list(block.value.requests.ids) == ["m0-50", "own"]


@pytest.mark.parametrize("header", [b"", struct.pack(">bI", 0, 7)])
def test_avro_messages(tmp_path, header):
    good, format = header + as_avro(record_of(TYPES), EVENT), avro(tmp_path, 7 if header else None)
    assert format.encode(json.dumps(EVENT).encode()) == good
    other = as_avro(record_of(TYPES), EVENT, 8)
    (block,), rejected = gathered("events", format, [good, good[:-3], good + b"more", other])
    assert block.value.contexts.tolist() == [[1, 2]]
    assert [reason for _, reason in rejected] == ["bad_avro"] * 3


ODD_VALUES = r"""
    7 "7" "007" 7.0 7.5 true "true" null "" -0 1e3 1e400 NaN 9007199254740993 18446744073709551616 007 "é"
    "\ud83d" "\ud83d\ude00" "a\"b" [1,2] ["1",2] [true,2] [1,null] [1] [] [[1,2]] {"a":1} "[1,2]" "2023-11-14"
""".split()  # noqa: SIM905


def json_with(name, value):
    return json.dumps(EVENT | {name: "?"}).replace('"?"', value).encode()


@pytest.mark.slow
@pytest.mark.parametrize("name", [*EVENT, "weight"])
def test_json_decoded_at_once_means_what_each_message_does(name):
    usual, format = json.dumps(EVENT).encode(), Json(Reading())
    for value in ODD_VALUES:
        odd = json_with(name, value)
        assert_same_as_one_by_one(format, [odd, odd])
        for padding in (b"", b" " * 40):  # the longest message sets the types
            assert_same_as_one_by_one(format, [usual.replace(b"{", b"{" + padding), odd])


def test_names_keep_their_spelling_and_messages_their_bounds():
    format, usual = Json(Reading()), json.dumps(EVENT).encode()
    for arms in (["7", "8.0"], ['"007"', '"7"'], ["true", "false"], ["9007199254740993", "7"]):
        assert format.at_once(pack_of([json_with("arm", arm) for arm in arms])) is not None
    events, _ = learned(format, [pack_of([json_with("arm", arm) for arm in ("7", '"007"', "true", "7.0")])])
    assert [event[0] for event in events] == ["7", "007", "true", "7"]
    for values in ([usual + b"\n" + usual, b""], [usual[:12], usual[12:], usual + usual], [usual, b"{}"]):
        assert_same_as_one_by_one(format, values)


@pytest.mark.slow
@pytest.mark.parametrize("in_avro", [False, True])
def test_a_damaged_message_in_a_pack_is_judged_as_it_would_be_alone(tmp_path, in_avro):
    types = TYPES | {"weight": ["null", "float"], "seen": "boolean", "timestamp": "long"}
    event, chance = EVENT | {"weight": 0.1, "seen": True}, random.Random(0)
    format = avro(tmp_path, types=types) if in_avro else Json(Reading())
    good = as_avro(record_of(types), event) if in_avro else json.dumps(event).encode()
    assert len(format.at_once(pack_of([good] * 3))) == 3
    for _ in range(300):
        place = chance.randrange(len(good))
        damage = bytes(
            chance.choices(range(256) if in_avro else b'{}[]",: 019.e-\\\n', k=chance.randrange(3))
        )
        assert_same_as_one_by_one(format, [good, good[:place] + damage + good[place + 1 :], good])


@pytest.mark.parametrize("union", [["null", "double"], ["double", "null"]])
def test_avro_with_nulls_is_decoded_at_once_unless_a_union_names_no_branch(tmp_path, union):
    types = {"weight": union} | TYPES
    format, sent = avro(tmp_path, types=types), [EVENT | {"weight": weight} for weight in (2, None, 3)]
    values = [as_avro(record_of(types), event) for event in sent]
    assert format.at_once(pack_of(values)).frame["weight"].to_list() == [2, None, 3]
    for value in values:
        assert format.at_once(pack_of([*values, b"\x04" + value[1:]])) is None


@pytest.mark.parametrize(
    ("fields", "carried"),
    [
        ({}, {}),
        ({"event_id": 7, "timestamp": "2023-11-14"}, {}),
        ({"note": 'a "event_id": 1, }', "event_id": 'x", y'}, {"note": 'a "event_id": 1, }'}),
        ({"event_id": None, "gone": None, "whole": 2.0}, {"gone": None, "whole": 2.0}),
        ({"score": 3}, {"request_score": 3}),
    ],
)
def test_a_decision_carries_its_requests_fields_as_they_came(fields, carried):
    request = {"context": [1, 0.5], "candidates": ["a"]}
    values = [json.dumps(request | fields).encode(), json.dumps(request).encode() + b"\n"]
    (block,), _ = outputs_of("requests", Json(Reading()), [pack_of(values)])
    requests = BlockCoder().decode(BlockCoder().encode(block.value))
    choices = Scorer(posterior_of(Model(Settings(Encoder.of(context=2)))), make_policy()).choose(
        requests.requests
    )
    sent = decision_messages(DecisionBlock(requests, choices), Json(Reading()), 1000, PubSub.pairs)
    own = ["event_id", "timestamp", "arm", "propensity", "score", "mean", "width", "model_version"]
    for (key, value), more in zip(sent, (carried, {}), strict=True):
        pairs = json.loads(value, object_pairs_hook=list)
        assert [name for name, _ in pairs[:8]] == own and pairs[0][1] == key.decode()
        assert repr(pairs[8:]) == repr(list((request | more).items()))


@pytest.fixture
def registry():
    """A schema registry on loopback, which wants a login. Its id 500 is an outage."""
    schemas = {8: {"shop": "string"} | TYPES, 9: TYPES | {"reward": "int"}, 10: {"arm": "string"}}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            id_ = int(self.path.removeprefix("/schemas/ids/"))
            allowed = self.headers["Authorization"] == "Basic bWU6aHVudGVyMg=="  # me:hunter2
            self.send_response(401 if not allowed else 200 if id_ in schemas else max(id_, 404))
            self.end_headers()
            self.wfile.write(json.dumps({"schema": json.dumps(record_of(schemas.get(id_, {})))}).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        url = f"http://127.0.0.1:{server.server_port}/"
        yield Registry.of({"schema.registry.url": url, "basic.auth.user.info": "me:${env:PASSWORD}"}), schemas
        server.shutdown()


def test_every_compatible_version_in_a_registry_is_read(tmp_path, monkeypatch, registry):
    monkeypatch.setenv("PASSWORD", "hunter2")
    format, schemas = avro(tmp_path, 7).asking(registry[0]), registry[1] | dict.fromkeys([7, 11, 500], TYPES)
    sent = {n: as_avro(record_of(t), EVENT | {"shop": "x", "reward": n}, n) for n, t in schemas.items()}
    assert format.at_once(pack_of([sent[8]] * 2)).columns == list(TYPES)
    events, rejected = learned(format, [pack_of([sent[8]] * 2), pack_of([sent[n] for n in range(7, 12)])])
    assert [event[:3] for event in events] == [("a", [1, 2], reward) for reward in (8, 8, 7, 8, 9)]
    assert [record[:2] for record in rejected] == [("offset 3", "bad_avro"), ("offset 4", "bad_avro")]
    with pytest.raises(LinUCBError, match="cannot get schema 500"):
        learned(format, [pack_of([sent[500]])])


def test_rewards_that_are_rejected_wholesale_raise_an_alarm(tmp_path, caplog):
    types = {"event_id": "string", "reward": "double", "timestamp": "long"}
    known, newer = (as_avro(record_of(types), EVENT | {"event_id": "e"}, id_) for id_ in (7, 8))
    gather = gather_of("rewards", avro(tmp_path, 7, types))
    bundle(gather, [pack_of([known, newer] * 100)])
    assert not caplog.messages
    for _ in range(10):
        bundle(pickler.roundtrip(gather), [pack_of([newer] * 30)])  # a runner may make it anew each time
    (message,) = caplog.messages
    assert "alarm:rewards_rejected: 120 of the last 120" in message and "header of schema 7" in message


def test_pubsub_messages_are_packed_though_each_comes_in_a_bundle_of_its_own(capsys):
    feed = Feed().advance_watermark_to(0)
    for second in (3, 1, 2):
        feed.add_elements([TimestampedValue(b"at %d" % second, second)])
    with beam.Pipeline("BundleBasedDirectRunner", PipelineOptions([], streaming=True)) as pipeline:
        packs = pipeline | feed.advance_watermark_to_infinity() | PackMessages("at ")
        packs | beam.Map(lambda pack, at=beam.DoFn.TimestampParam: print(pack.values, pack.times, at))
    assert capsys.readouterr().out == "[b'at 3', b'at 1', b'at 2'] [3000, 1000, 2000] Timestamp(1)\n"


def test_a_rejected_record_is_cut_to_fit_a_message():
    ((_, value),) = rejected_message(
        Rejected("bad_json", "why", "offset 3", "é" * 10_000), 4096, PubSub.pairs
    )
    assert len(value) <= 4096 and json.loads(value)["source"] == "offset 3"


LOGIN = 'sasl.jaas.config=ScramLoginModule required username="%s" password="%s";'


def kafka_with(folder, *lines):
    (folder / "client.properties").write_text("\n".join(lines))
    return kafka.Kafka(None, str(folder / "client.properties"), "group")


def test_no_secret_is_in_what_a_job_graph_holds_and_a_worker_finds_each(tmp_path):
    names = "ssl.key.password", "ssl.keystore.key", "basic.auth.user.info", "bearer.auth.token"
    lines = [LOGIN % ("shop", "hunter2"), *(f"{name}=hunter2 {name}" for name in names)]
    broker = kafka_with(tmp_path, *lines, "schema.registry.url=http://registry", "config.providers=vault")
    sent = broker._java("urn", as_topic(TOPIC), broker._config)._payload
    gather = pickler.dumps(gather_of("events", avro(tmp_path, 7).asking(broker.registry)))
    assert b"client.properties:sasl.jaas.config}" in sent and b"hunter2" not in sent
    assert "hunter2" not in repr(pickler.loads(gather)._format.__dict__) and b"env,file,vault" in sent
    assert looked_up(broker.registry.login) == "hunter2 basic.auth.user.info"
    assert f"sasl.jaas.config={looked_up(broker._config['sasl.jaas.config'])}" == lines[0]


def test_a_reference_stays_and_a_secret_that_cannot_become_one_is_refused(tmp_path):
    assert "${env:P}" in kafka_with(tmp_path, LOGIN % ("shop", "${env:P}"))._config["sasl.jaas.config"]
    (odd := tmp_path / "a:b").mkdir()
    for folder, line in [
        (tmp_path, LOGIN % ("${env:USER}", "hunter2")),
        (tmp_path, "schema.registry.url=http://me:hunter2@registry"),
        (odd, "ssl.key.password=hunter2"),
    ]:
        with pytest.raises(LinUCBError, match=line.partition("=")[0]) as refusal:
            kafka_with(folder, line)
        assert "hunter2" not in str(refusal.value)


def test_pubsub_drops_a_repeat_that_comes_a_day_later(capsys):
    def message(value, **attributes):
        return [PubsubMessage(value, attributes)]

    feed = Feed().advance_watermark_to(0).add_elements(message(b"first", id="1") + message(b"no id"))
    feed.advance_processing_time(86_400)
    feed.add_elements(message(b"again", id="1") + message(b"other", id="2") + message(b"no id"))
    with beam.Pipeline("BundleBasedDirectRunner", PipelineOptions([], streaming=True)) as pipeline:
        ended = feed.advance_processing_time(8 * 86_400).advance_watermark_to_infinity()
        pipeline | ended | DropRepeats("id") | beam.Map(lambda value: print(value.decode()))
    assert sorted(capsys.readouterr().out.splitlines()) == ["first", "no id", "no id", "other"]


def test_secrets_are_taken_out_of_an_engines_message():
    config = {"ssl.key.password": "hunter2", "sasl.jaas.config": 'Plain required password="tr0ub4dor";'}
    cleaned = kafka.without_secrets("no value for key 'tr0ub4dor'; hunter2 is wrong", config)
    assert cleaned == "no value for key '[hidden]'; [hidden] is wrong"


TOPIC, SUBSCRIPTION = "kafka://127.0.0.1:1/events", "pubsub://projects/some-shop/subscriptions/events"


@pytest.mark.parametrize(
    ("line", "said"),
    [
        (f"--events {TOPIC}", "needs --runner FlinkRunner"),
        (f"--events {SUBSCRIPTION} --runner FlinkRunner", "on Flink read kafka://"),
        ("--events inbox --runner FlinkRunner", "only the local runner can watch folders"),
        (f"--events {TOPIC} --rewards inbox", "all folders, all Kafka or all Pub/Sub"),
        ("--events kafka://user:hunter2@127.0.0.1:1/events", "go in --kafka-config"),
        ("--events kafka://127.0.0.1/events", "kafka://HOST:PORT/TOPIC"),
        ("--events inbox --s3_endpoint_url http://127.0.0.1:1", "Set AWS_ENDPOINT_URL"),
        ("--events inbox --kafka-config c.properties", "needs a kafka:// source"),
        (f"--events {TOPIC} --rewards {TOPIC} --runner FlinkRunner", "their own topic"),
        (f"--events {TOPIC} --rejected bad.jsonl --runner FlinkRunner", "a topic or a folder"),
        (f"--events {TOPIC} --avro-schema-id events=1 --runner FlinkRunner", "needs --avro-schema"),
        (f"--events {TOPIC} --runner FlinkRunner --flink_job_server_jar no.jar", "`linucb jars`"),
    ],
)
def test_a_wrong_call_says_what_to_do(tmp_path, monkeypatch, line, said):
    monkeypatch.chdir(tmp_path)
    result = attempt("stream", "--model", "m.avro", *line.split())
    assert (result.code, result.err.count("\n")) == (2, 1) and said in result.err
    assert "hunter2" not in result.err and not list(tmp_path.iterdir())
