"""The two routes that take records, called in this process."""

import asyncio
import base64
import gzip
import itertools
import json
import random
import shutil
import time
from datetime import datetime

import numpy as np
import pytest

from linucb import BadRecord, Bandit
from linucb.server import app
from linucb.server.config import Config
from linucb.server.log import RecentIds
from linucb.server.loop import Loop
from tests.serving import logged
from tests.support import explicit_ridge, linucb, random_events, read_jsonl, write_jsonl

DECIDE, REWARD = "/v1/decisions", "/v1/rewards"
EVENTS = random_events(200)


def opened(folder, model, choosing=None, **settings):
    config = Config(
        model=str(model),
        log=folder,
        state=folder,
        choosing={"alpha": 1} | (choosing or {}),
        lag=0,
        **settings,
    )
    RecentIds.create(config.recent_ids, 1024)
    shutil.copy(model, config.last_good_model)
    return Loop(config)


class Caller:
    def __init__(self, folder, model, key="", others=(), **settings):
        async def show(name, route):
            return 200, json.dumps([name, route]).encode()

        self.loop = opened(folder, model, **settings)
        self._app = app.App(
            {loop.config.name: loop for loop in (self.loop, *others)}, show, key, "Shop.internal"
        )

    def __call__(self, path, body=None, **headers):
        data, sent = body if isinstance(body, bytes) else json.dumps(body).encode(), []
        parts = [data[start : start + 2**16] for start in range(0, max(1, len(data)), 2**16)]

        async def receive():
            return {"type": "http.request", "body": parts.pop(0), "more_body": bool(parts)}

        async def send(message):
            sent.append(message)

        pairs = [(name.replace("_", "-").encode(), value.encode()) for name, value in headers.items()]
        scope = {"path": path, "method": "GET" if body is None else "POST", "headers": pairs}
        asyncio.run(self._app(scope, receive, send))
        self.unread = len(parts)
        return sent[0]["status"], json.loads(sent[1]["body"])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    bandit, path = Bandit(3), tmp_path_factory.mktemp("app") / "model.avro"
    bandit.learn_many(*([event[name] for event in EVENTS] for name in ("arm", "context", "reward")))
    bandit.save(path)
    return path


@pytest.fixture
def call(tmp_path, model):
    return Caller(tmp_path, model)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_decision_has_the_best_upper_bound_and_is_logged_as_it_is_answered(call, tmp_path, compiled):
    if compiled:
        call.loop.bandit.warm_up()
    requests = [
        {"context": e["context"], "score": "mine", "note": {"a": ["é"]}} for e in random_events(30, seed=1)
    ]
    requests[0]["candidates"] = ["b", "c"]
    answers = [call(DECIDE, request)[1] for request in requests[:10]] + call(DECIDE, requests[10:])[1]
    for request, answer in zip(requests, answers, strict=True):
        x = np.array(request["context"])
        bounds = {
            arm: theta @ x + (x @ a_inv @ x) ** 0.5
            for arm, (_, theta, a_inv) in explicit_ridge(EVENTS).items()
        }
        best = max(request.get("candidates", bounds), key=bounds.get)
        assert (answer["arm"], answer["score"]) == (best, pytest.approx(bounds[best]))
        assert (answer["request_score"], answer["note"], answer["model_version"]) == (
            "mine",
            {"a": ["é"]},
            200,
        )
    assert logged(tmp_path / "decisions") == answers and len({a["event_id"] for a in answers}) == 30


@pytest.mark.slow
@pytest.mark.parametrize("epsilon", [0, 0.4])
def test_the_decisions_are_those_of_the_batch_job(tmp_path, epsilon):
    events = [
        event | dict(zip("xyz", event.pop("context"), strict=True))
        for event in random_events(400, arms="abcd")
    ]
    model, log = tmp_path / "m.avro", write_jsonl(tmp_path / "events.jsonl", events)
    linucb("train", log, "--model", model, "--features", "x,y,z", "--intercept", "--standardize")
    lists = itertools.cycle([None, ["d", "a", "c"], ["b", "b", "a"], ["new", "a"]])
    requests = [{n: e[n] for n in ("event_id", *"xyz")} | {"candidates": next(lists)} for e in events]
    words = "--model", model, "--alpha", 1, "--epsilon", epsilon, "--output", tmp_path / "out.jsonl"
    linucb("score", write_jsonl(tmp_path / "requests.jsonl", requests), *words)
    call = Caller(tmp_path, model, choosing={"epsilon": epsilon})
    call.loop.bandit.warm_up()
    for served, scored in zip(call(DECIDE, requests)[1], read_jsonl(tmp_path / "out.jsonl"), strict=True):
        assert served.pop("candidates") == scored.pop("candidates")
        assert served | {"timestamp": 0} == pytest.approx(scored | {"timestamp": 0})


def test_a_retry_gets_the_stored_decision(call, tmp_path):
    first = call(DECIDE, {"event_id": 7, "context": [1, 0, 0]})
    assert call(DECIDE, {"context": [1.0, 0, 0], "event_id": "7"}) == first
    assert logged(tmp_path / "decisions") == [first[1]]
    assert call.loop.traffic.records == {"decisions": 1, "retries": 1}


def test_two_loops_in_one_process_answer_and_log_independently(tmp_path, model):
    learner = Bandit(1)
    learner.learn("hello", [1], 1)
    learner.save(tmp_path / "mail.avro")
    mail = opened(tmp_path / "mail", tmp_path / "mail.avro", name="mail")
    call = Caller(tmp_path / "banner", model, name="banner", others=[mail])
    _, shown = call("/v1/loops/banner/decisions", {"event_id": "same", "context": [1, 0, 0]})
    _, sent = call("/v1/loops/mail/decisions", {"event_id": "same", "context": [1]})
    assert (shown["model_version"], sent["model_version"], sent["arm"]) == (200, 1, "hello")
    assert call("/v1/loops/mail/decisions", {"context": [1, 0, 0]})[1]["reason"] == "wrong_length"
    assert call("/v1/loops/mail/rewards", {"event_id": "same", "reward": 1})[0] == 202
    assert call("/v1/loops/mail/metrics") == (200, ["mail", "/metrics"])
    assert call("/metrics") == (200, ["", "/metrics"]) and call(DECIDE, SOUND[DECIDE])[0] == 404
    assert [logged(tmp_path / name / "decisions") for name in ("banner", "mail")] == [[shown], [sent]]
    assert [len(logged(tmp_path / name / "rewards")) for name in ("banner", "mail")] == [0, 1]
    assert (call.loop.traffic.records, call.loop.traffic.refusals) == ({"decisions": 1, "retries": 0}, {})
    assert mail.traffic.records == {"decisions": 1, "retries": 0, "rewards": 1}

    # One takes a new model and loses its log, and the other notices neither.
    learner.learn("hello", [1], 0)
    learner.save(mail.config.last_good_model)
    (tmp_path / "banner" / "rewards").touch()
    for loop in (mail, call.loop):
        loop.follow_model()
    assert (mail.bandit.model_version, call.loop.bandit.model_version) == (2, 200)
    assert [call(f"/v1/loops/{name}/rewards", SOUND[REWARD])[0] for name in ("banner", "mail")] == [503, 202]
    assert call.loop.report().log_problem and not mail.report().log_problem


def test_requests_that_arrive_together_each_get_their_own_answer(call, tmp_path, monkeypatch):
    loop, writes = call.loop, []
    store = loop.log.add_decisions

    async def add_decisions(entries, settle):
        writes.append(len(entries))
        if "large" in dict(entries):
            raise BadRecord("record_too_large", "as a topic may say")
        return await store(entries, settle)

    async def together(*bodies):
        answers = (loop.decide(json.dumps(body).encode()) for body in bodies)
        found = await asyncio.gather(*answers, return_exceptions=True)
        return [getattr(answer, "reason", None) or json.loads(answer[1]) for answer in found]

    monkeypatch.setattr(loop.log, "add_decisions", add_decisions)
    a, b, c, d, large = ({"event_id": name, "context": [1, 0, 0]} for name in (*"abcd", "large"))
    first, bad, none, listed, again = asyncio.run(together(a, {"context": [1]}, [], [b, c], a))
    assert (bad, none, again, writes) == ("wrong_length", [], first, [4])
    refused, last = asyncio.run(together(large, d))
    assert refused == "record_too_large" and logged(tmp_path / "decisions") == [first, *listed, last]
    assert [decision["event_id"] for decision in (first, *listed, last)] == list("abcd")
    assert loop.traffic.records == {"decisions": 4, "retries": 1}


def test_a_reward_is_logged_with_its_own_time_or_that_of_now(tmp_path, model):
    call, before = Caller(tmp_path, model, time_unit="ms"), time.time()
    rewards = [
        {"event_id": 7, "reward": True, "other": 1},
        {"event_id": "b", "reward": 2, "timestamp": 86_400_500},
    ]
    assert call(REWARD, rewards) == (202, {"accepted": 2}) and call(REWARD, []) == (202, {"accepted": 0})
    first, second = logged(tmp_path / "rewards")
    assert before - 1e-3 <= datetime.fromisoformat(first.pop("timestamp")).timestamp() <= time.time()
    assert (
        first == {"event_id": "7", "reward": 1.0}
        and second["timestamp"] == "1970-01-02T00:00:00.500000+00:00"
    )


SOUND = {
    DECIDE: {"context": [1, 2, 3]},
    REWARD: {"event_id": "a", "reward": 1},
    app.IMPRESSIONS: {"event_id": "a"},
}


@pytest.mark.parametrize(
    ("path", "change", "status", "reason"),
    [
        (DECIDE, {"context": [1, 2]}, 422, "wrong_length"),
        (DECIDE, {"context": None}, 422, "missing_value"),
        (DECIDE, {"context": [1, "x", 3]}, 422, "not_a_number"),
        (DECIDE, {"context": [1, 1e60, 3]}, 422, "not_finite"),
        (DECIDE, {"context": "[1, 2, 3]"}, 422, "wrong_type"),
        (DECIDE, {"candidates": []}, 422, "no_candidates"),
        (DECIDE, {"candidates": ["a"] * 10_001}, 413, "record_too_large"),
        (DECIDE, {"event_id": {}}, 422, "wrong_type"),
        (DECIDE, {"event_id": "x" * 257}, 413, "record_too_large"),
        (DECIDE, {"timestamp": "noon"}, 422, "bad_timestamp"),
        (DECIDE, {"timestamp": -1e11}, 422, "bad_timestamp"),
        (DECIDE, {"timestamp": time.time() - 3600}, 422, "late_decision"),
        (DECIDE, {"timestamp": time.time() + 7200}, 422, "future_timestamp"),
        (REWARD, {"timestamp": time.time() + 7200}, 422, "future_timestamp"),
        (DECIDE, {"weight": 1e15}, 422, "bad_fields"),
        (DECIDE, {"WEIGHT": "2", "weight": 1}, 422, "bad_fields"),
        (DECIDE, {"candidates": ["a", "x" * 257]}, 413, "record_too_large"),
        (DECIDE, {"candidates": [{"arm": "x" * 257}]}, 413, "record_too_large"),
        (REWARD, {"arm": "x" * 257}, 413, "record_too_large"),
        (DECIDE, {"weight": -1}, 422, "negative_weight"),
        (DECIDE, {"Control_By": "x"}, 422, "bad_fields"),
        (DECIDE, {"catalogue_version": "x"}, 422, "bad_fields"),
        (DECIDE, {"control_share": 0.5}, 422, "bad_fields"),
        (DECIDE, {"shared_context": [1]}, 422, "bad_fields"),
        (REWARD, {"slot": -1}, 422, "bad_slots"),
        (REWARD, {"event_id": ""}, 422, "missing_id"),
        (REWARD, {"reward": None}, 422, "missing_value"),
        (REWARD, {"reward": [1]}, 422, "not_a_number"),
        (REWARD, {"reward_id": [1]}, 422, "wrong_type"),
        (REWARD, {"timestamp": 1e13}, 422, "future_timestamp"),
    ],
)
def test_a_bad_record_is_refused_with_its_reason_and_field(call, tmp_path, path, change, status, reason):
    found, refusal = call(path, SOUND[path] | change)
    assert (found, refusal["reason"]) == (status, reason) and next(iter(change)) in refusal["message"]
    found, refusal = call(path, [SOUND[path], SOUND[path] | change])
    assert (found, refusal["reason"], refusal["index"]) == (status, reason, 1)
    assert not list(tmp_path.rglob("*.jsonl"))


@pytest.mark.parametrize("path", SOUND)
@pytest.mark.parametrize(
    "body", [b"", b"{", b"\xff", b"7", b"[[]]", b'{"a":NaN}', b'{"a":"\\ud800"}', b"[" * 10**5]
)
def test_what_is_no_record_is_bad_json(call, path, body):
    status, refusal = call(path, body)
    assert (status, refusal["reason"]) == (400, "bad_json")


def test_the_limits_are_where_they_are_said_to_be(call):
    def nested(levels):
        return b'{"context":[1,2,3],"a":' + b"[" * (levels - 1) + b"]" * (levels - 1) + b"}"

    def padded(size):
        return json.dumps(SOUND[REWARD]).encode().ljust(size)

    assert [call(DECIDE, nested(levels))[0] for levels in (250, 251)] == [200, 400]
    assert [call(REWARD, [SOUND[REWARD]] * count)[0] for count in (1000, 1001)] == [202, 413]
    assert [call(REWARD, padded(size))[0] for size in (2**20, 2**20 + 1)] == [202, 413]
    assert (call(REWARD, padded(2**21))[0], call.unread) == (413, 15)
    assert (call(REWARD, padded(2**21), content_length=str(2**21))[0], call.unread) == (413, 32)


def test_the_key_guards_every_route_but_health(tmp_path, model):
    call, basic = Caller(tmp_path, model, key="sesame"), "Basic " + base64.b64encode(b"me:sesame").decode()
    for path in (*app.ROUTES, "/other"):
        for wrong in ("", "Bearer", "Bearer sesam", "Bearer sésame", "sesame", "Token sesame", "Basic ?"):
            status, _ = call(path, SOUND.get(path), authorization=wrong)
            assert status == (200 if path in ("/healthz", "/readyz") else 401)
    assert not list(tmp_path.rglob("*.jsonl"))
    assert {call(path, SOUND.get(path), authorization="bearer sesame")[0] for path in app.ROUTES} == {
        200,
        202,
    }
    assert [call(path, SOUND.get(path), authorization=basic)[0] for path in ("/", REWARD)] == [200, 401]


def test_a_wrong_route_method_or_site_is_refused_and_counted_under_no_text_of_the_callers(call):
    assert [call("/a")[0], call("/b")[0], call(DECIDE)[0]] == [404, 404, 405]
    assert call(REWARD, SOUND[REWARD], sec_fetch_site="cross-site")[0] == 403
    assert {route for route, *_ in call.loop.traffic.answers} == {"other", DECIDE, REWARD}


CONTROL = {"control": 0.3, "control_by": "city"}
ODD_NAMES = [
    *("", " ", "*", "^a.*$", "a\0b", "é", "Age", "CITY", "Context", "Candidates", "Event_ID", "ARM", "Score"),
    *("arm", "reward", "weight", "width", "request_width", "request_arm", "propensity", "model_version"),
    *(
        "age",
        "city",
        "context",
        "candidates",
        "candidate_contexts",
        "shared_context",
        "timestamp",
        "event_id",
    ),
    *("slot", "slots", "Slots", "arm_features", "catalogue_version", "ranking", "request_slots"),
    *("group", "Group", "request_group", "control_share", "control_by", "candidate_shared_contexts"),
]
ODD_VALUES = [
    *(None, True, 0, -1, 2, 2**63, 2**64, 0.5, 1e60, "", "1", "x", "a\0", "\u2028", "2024-05-01"),
    *(
        [],
        [1, 2, 3],
        ["a", 7],
        [[1, 2, 3], [4, 5, 6]],
        [None],
        {},
        {"a": {"b": [1, "c"]}},
        [{"arm": "z", "age": 3}],
    ),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("features", "slots"),
    [
        ((), None),
        (("--features", "age,width", "--hashed", "city:4"), None),
        (("--shared-only", "--hash-dimension", 16), None),
        (("--features", "age", "--slots", 2), 2),
    ],
    ids=["context", "named", "shared-only", "pages"],
)
def test_whatever_is_acknowledged_can_be_learned(tmp_path, features, slots):
    visitor = {"age": 1, "width": 2, "city": "x"} if features else {"context": [1, 2, 3]}
    seed, model = (
        write_jsonl(tmp_path / "seed.jsonl", [visitor | {"arm": "a", "reward": 1}]),
        tmp_path / "m.avro",
    )
    linucb("train", seed, "--model", model, *features)
    call, chance, statuses = (
        Caller(tmp_path, model, choosing={"slots": slots} | (CONTROL if features else {})),
        random.Random(0),
        [],
    )
    for number in range(1500):
        odd = {chance.choice(ODD_NAMES): chance.choice(ODD_VALUES) for _ in range(chance.randint(1, 3))}
        statuses.append(call(DECIDE, (visitor if number % 9 else {}) | {"candidates": ["a", "b"]} | odd)[0])
        statuses.append(call(REWARD, {"event_id": f"r{number}", "reward": 1, "slot": 0} | odd)[0])
    assert set(statuses) == {200, 202, 409, 422}
    decisions = logged(tmp_path / "decisions")
    call(REWARD, {"event_id": decisions[0]["event_id"], "reward": 1, "arm": decisions[0]["arm"]})
    summary = linucb(
        *("train", tmp_path / "decisions", "--rewards", tmp_path / "rewards"),
        *("--resume", model, "--model", tmp_path / "new.avro", "--max-rejected", 1),
    )
    # A visitor with a wild number is answered all the same.
    wild = summary["reasons"].pop("outlier", 0)
    assert wild <= (slots or 1) * sum(
        str(2**63) in text or str(2.0**64) in text for text in map(str, decisions)
    )
    assert set(summary["reasons"]) <= {"unmatched_reward", "late_reward", "not_on_page"}
    assert summary["learned"] + wild == sum(len(d["slots"]) if slots else 1 for d in decisions) > 400


def test_an_id_is_one_request_in_any_worker_and_within_a_list(call, tmp_path, model):
    first = {"event_id": "1", "context": [1, 0, 0], "email": "a@example.org", "score": {"a": 1, "b": 2}}
    second, new = {"event_id": "1", "context": [1, 0, 0]}, {"event_id": "2", "context": [0, 1, 0]}
    answer = call(DECIDE, first)
    for worker in (call, Caller(tmp_path, model)):
        for other in (second, first | {"email": "b@example.org"}, first | {"score": {"a": 1}}):
            status, refusal = worker(DECIDE, other)
            assert (status, refusal["reason"]) == (409, "id_conflict") and "example" not in str(refusal)
        assert worker(DECIDE, [new, second])[1]["index"] == 1
        assert worker(DECIDE, [new, new, new | {"email": "c"}])[1]["index"] == 2
        assert worker(DECIDE, first | {"score": {"b": 2, "a": 1}}) == answer
        assert worker(DECIDE, first | {"timestamp": time.time() - 3600}) == answer
    assert logged(tmp_path / "decisions") == [answer[1]]


@pytest.mark.slow
@pytest.mark.parametrize(("grace", "clicked"), [(30_000_000, False), (30_000_000, True), (0, True)])
def test_a_retry_never_gets_a_retired_arm_and_the_one_shown_is_learned(tmp_path, model, grace, clicked):
    call, request = Caller(tmp_path, model, grace=grace), {"event_id": "1", "context": [1, 0, 0]}
    retired = call(DECIDE, request)[1]["arm"]
    linucb("retire", call.loop.config.last_good_model, retired)
    call.loop.follow_model()
    fresh = call(DECIDE, request)[1]
    assert fresh["arm"] != retired and call(DECIDE, request)[1] == fresh
    call(REWARD, {"event_id": "1", "reward": 1})
    if not clicked:  # so no reward names an arm
        (path,) = (tmp_path / "rewards").iterdir()
        write_jsonl(path, [{"event_id": "1", "reward": 0, "timestamp": fresh["timestamp"]}])
    log = tmp_path / "decisions", "--rewards", tmp_path / "rewards"
    assert linucb("train", *log, "--model", tmp_path / "new.avro")["learned"] == 1
    assert Bandit.load(tmp_path / "new.avro").arms == [fresh["arm"]]


def test_a_reward_is_refused_only_once_its_join_has_closed(call, monkeypatch):
    then = time.time() - 3600
    with monkeypatch.context() as patch:
        patch.setattr(time, "time_ns", lambda: int(then * 1e9))
        assert call(DECIDE, SOUND[DECIDE] | {"event_id": "a", "timestamp": then})[0] == 200
    click = SOUND[REWARD] | {"timestamp": then + 60}
    call.loop.learned_until = int((then - 1) * 1e6)  # as after an outage
    assert call(REWARD, click)[0] == 202
    call.loop.learned_until = int((then + 1) * 1e6)
    assert call(REWARD, click)[1]["reason"] == "late_reward"
    assert call(REWARD, SOUND[REWARD])[0] == 202  # after the wait, so that no job would count it


def test_a_request_with_too_many_fields_or_too_long_a_name_is_refused(call):
    many, long = dict.fromkeys(map(str, range(25_000)), 1), {"x" * 257: 1}
    assert [call(DECIDE, SOUND[DECIDE] | more)[0] for more in (many, long)] == [413, 413]
    assert call(DECIDE, SOUND[DECIDE] | {"x" * 256: 1, "candidates": ["x" * 256], "weight": 0.5})[0] == 200


def test_a_feature_may_be_called_weight(tmp_path):
    seed = write_jsonl(tmp_path / "seed.jsonl", [{"weight": 70, "arm": "a", "reward": 1}])
    linucb("train", seed, "--model", tmp_path / "m.avro", "--features", "weight")
    assert Caller(tmp_path, tmp_path / "m.avro")(DECIDE, {"weight": 80})[0] == 200


def test_without_a_key_only_the_servers_own_host_is_answered(call, tmp_path, model):
    own = "localhost", "LOCALHOST.:80", "127.0.0.1:8080", "127.1.2.3", "[::1]:8080", "shop.internal:1"
    others = "other.example", "localhost.other.example", "127.0.0.1.other.example", "10.0.0.1", "[", "é"
    assert {call("/healthz", host=host)[0] for host in own} == {200}
    assert {call(path, host=host)[1]["reason"] for host in others for path in app.ROUTES} == {"wrong_host"}
    assert Caller(tmp_path, model, key="k")("/", host="other.example", authorization="Bearer k")[0] == 200


def test_a_gzipped_body_is_read_within_the_limit(call):
    def packed(size):
        return gzip.compress(json.dumps(SOUND[REWARD]).encode().ljust(size))

    bodies = packed(2**20), packed(2**20 + 1), packed(99)[:-3], b"{}"
    assert [call(REWARD, body, content_encoding="GZIP")[0] for body in bodies] == [202, 413, 400, 400]
