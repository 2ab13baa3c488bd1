"""Laws that hold for every kind of model, on generated requests and events.

A run of a job is slow beside a call, so the tests of jobs put many generated records into a few runs.
"""

import csv
import json
import pickle
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from math import inf, nan
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, Phase, example, given, settings
from hypothesis import strategies as st
from xxhash import xxh3_64_intdigest

from linucb import BadRecord, Bandit, UsageError
from tests import shop
from tests.reference import JointRidge, assert_close, shuffled
from tests.serving import Server
from tests.support import attempt, inspected, linucb, read_jsonl, write_jsonl

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=10,
    phases=[Phase.explicit, Phase.generate],  # the examples are small enough without shrinking
    suppress_health_check=list(HealthCheck),
)

START = 1_700_000_000
ITEMS = dict(list(shop.ITEMS.items())[:4])
ARMS = list(ITEMS)  # the last is in the item table, and not in the first log
STRANGER = "z"  # is in neither
DEVICES, CITIES = ["ios", "web"], ["Oslo", "Köln", "New York"]
POLICIES = [
    {},
    {"alpha": "auto", "epsilon": 0.3},
    {"policy": "thompson", "seed": 7},
    {"policy": "epsilon-greedy", "epsilon": 0.5},
    {"policy": "ucb1"},
    {"policy": "random"},
    {"alpha": 0.25, "control": 0.5},
]
LOG = [
    {
        "event_id": f"log{n}",
        "timestamp": START + 300 * n,
        "arm": ARMS[n % 3],
        "reward": float(np.sin(n)),
        "weight": 1.0,
        "slot": n // 2 % 2,
        "context": [1.0, float(np.cos(n))],
        "age": n % 5 / 2,
        "margin": n % 7 / 4,
        "device": DEVICES[n % 2],
        "city": CITIES[n // 4 % 3],
    }
    for n in range(24)
]


# The kinds of model, each with its regression written out


def named_context(record):
    ages = np.array([event["age"] for event in LOG])
    age = 0 if record["age"] is None else (record["age"] - ages.mean()) / ages.std()
    city = np.eye(4)[xxh3_64_intdigest(record["city"].encode()) % 4]
    return [age, *(record["device"] == device for device in DEVICES), *city, 1]


def age_and_one(record):
    return [record["age"], 1]


def scaled_item_times_visitor(arm, record):
    prices = [item["price"] for item in ITEMS.values()]
    return item_times_visitor(arm, record, np.mean(prices), np.std(prices))


def item_times_visitor(arm, record, centre=0, scale=1):
    item = ITEMS[arm]
    features = [
        (item["price"] - centre) / scale,
        *(item["category"] == name for name in ("hat", "boot", "scarf")),
    ]
    return np.outer(features, age_and_one(record)).ravel()


def hashed_pairs(positions):
    return lambda arm, record: shop.crossed(record, arm, ITEMS[arm], 16, record.get("slot", 0), positions)


@dataclass(frozen=True)
class Kind:
    options: str  # of the first `train`
    fields: tuple[str, ...]  # of a visitor
    own: Callable = lambda record: []  # x, from a record
    shared: Callable | None = None  # z, from an arm and a record
    table: str | None = None  # the option that names the item table
    objects: bool = False  # whether a candidate may bring its features
    slots: int | None = None
    half_life: int | None = None
    gaps: bool = False  # whether an age may be missing


AGE = "--features age --intercept"
SHARED_ONLY = "--shared-only --hash-dimension 16 --ridge 1"
KINDS = {
    "vector": Kind("", ("context",), lambda record: record["context"]),
    "half-life": Kind("--half-life 1h", ("context",), lambda record: record["context"], half_life=3600),
    "named": Kind(
        f"{AGE} --categorical device --hashed city:4 --standardize --missing mean",
        ("age", "device", "city"),
        named_context,
        gaps=True,
    ),
    "shared features": Kind(
        f"{AGE} --shared-features margin",
        ("age", "margin"),
        age_and_one,
        lambda _, record: [record["margin"]],
    ),
    "item table": Kind(AGE, ("age",), age_and_one, item_times_visitor, "--arm-features", objects=True),
    "catalogue": Kind(AGE, ("age",), age_and_one, scaled_item_times_visitor, "--catalogue", objects=True),
    "pages": Kind(AGE, ("age",), age_and_one, lambda _, record: [record.get("slot", 0)], slots=2),
    "shared-only": Kind(SHARED_ONLY, ("age", "device"), shared=hashed_pairs(0), objects=True),
    "shared-only pages": Kind(
        SHARED_ONLY, ("age", "device"), shared=hashed_pairs(1), table="--catalogue", objects=True, slots=2
    ),
}


@dataclass
class Trained:
    """A model of one kind that has learned `LOG`. Generated records have every kind's fields."""

    kind: Kind
    folder: Path
    choosing: dict = field(default_factory=dict)  # what a `Bandit` and a command need beside the model

    def __post_init__(self):
        kind, self.path = self.kind, self.folder / "model.avro"
        items = shop.write_catalogue(self.folder / "items.csv", ITEMS)
        if kind.slots:
            self.choosing["slots"] = kind.slots
        if kind.table == "--catalogue":
            self.choosing["catalogue"] = items
        table = [kind.table, items] if kind.table == "--arm-features" else []
        log = write_jsonl(self.folder / "log.jsonl", map(self.event, LOG))
        linucb("train", log, "--model", self.path, *kind.options.split(), *table, *self.words())

    def words(self, policy=None):
        return [f"--{name}={value}" for name, value in (self.choosing | (policy or {})).items()]

    def bandit(self, policy=None, path=None):
        return Bandit.load(path or self.path, **self.choosing, **(policy or {}))

    def visitor(self, record):
        visitor = {name: record[name] for name in ("event_id", "timestamp", *self.kind.fields)}
        return visitor | {"age": None} if self.kind.gaps and record.get("gap") else visitor

    def event(self, record):
        event = self.visitor(record) | {name: record[name] for name in ("arm", "reward", "weight")}
        if self.kind.slots:
            event["slot"] = record["slot"]
        if self.kind.objects and not self.kind.table:
            event["candidates"] = shop.objects([record["arm"]])
        return event

    def request(self, record, objects=None):
        """`objects` makes all the candidates objects, or none, since a typed column cannot mix them."""
        candidates = [
            item if self.kind.objects and (whole if objects is None else objects) else item["arm"]
            for item, whole in record["offered"]
        ]
        request = self.visitor(record)
        has_own_arms = self.kind.table or not self.kind.objects
        unlisted = objects is None and record["unlisted"] and has_own_arms
        return request if unlisted else request | {"candidates": candidates}

    def assert_is_ridge(self, bandit, events):
        kind, records = self.kind, [*map(self.event, LOG), *events]
        rows = [record | {"context": kind.own(record)} for record in records]
        expected = JointRidge(rows, ARMS, shared=kind.shared, half_life=kind.half_life)
        assert bandit.model_version == len(records)
        for visitor in map(self.visitor, LOG[:4]):
            ratings = bandit.scores(visitor, shop.objects(ARMS) if kind.objects else ARMS)
            row = visitor | {"context": kind.own(visitor)}
            found = [(ratings[arm].mean, ratings[arm].width) for arm in ARMS]
            assert_close(found, [expected.mean_and_width(arm, row) for arm in ARMS])


QUICK = "vector", "named", "catalogue", "shared-only pages"


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in KINDS],
)
def model(request, tmp_path_factory):
    return Trained(KINDS[request.param], tmp_path_factory.mktemp("laws"))


# What is generated

numbers = st.sampled_from([n / 4 for n in (1, 0, -1, 2, 3, 4, -6, 8, 11)])
policies = st.sampled_from(POLICIES)
VISITOR = {
    "timestamp": st.sampled_from(range(START, START + 10_000, 625)),
    "context": st.lists(numbers, min_size=2, max_size=2),
    "age": numbers,
    "gap": st.booleans(),
    "margin": numbers,
    "device": st.sampled_from(DEVICES),
    "city": st.sampled_from(CITIES),
}


@st.composite
def offers(draw):
    """Items, each with whether it comes as an object. One is known, so that there is always an answer."""
    known = draw(st.lists(st.sampled_from(ARMS), min_size=1, max_size=3, unique=True))
    items = shop.objects(known)
    if draw(st.booleans()):
        items.insert(0, {"arm": STRANGER, "category": "hat", "price": draw(numbers)})
    return [(item, draw(st.booleans())) for item in items]


def with_ids(records):
    return [record | {"event_id": f"g{n}"} for n, record in enumerate(records)]


a_request = st.fixed_dictionaries(
    VISITOR
    | {
        "device": st.sampled_from([*DEVICES, "tv"]),
        "offered": offers(),
        "unlisted": st.sampled_from([False, False, True]),
    }
)
an_event = st.fixed_dictionaries(
    VISITOR
    | {
        "arm": st.sampled_from(ARMS),
        "reward": numbers,
        "weight": st.sampled_from([1.0, 0.5, 3.0]),
        "slot": st.sampled_from([0, 1]),
    }
)
blocks = st.lists(a_request, min_size=2, max_size=5).map(with_ids)
logs = st.lists(an_event, min_size=2, max_size=6).map(with_ids)


@cache
def many(strategy):
    found = []

    @settings(seeded, max_examples=40)
    @given(strategy)
    def collect(record):
        found.append(record)

    collect()
    return with_ids(found)


# What is compared


def outcome(decision):
    """What was decided, as one flat list."""
    record = decision if isinstance(decision, dict) else decision.to_record()
    names = "event_id", "arm", "propensity", "score", "mean", "width", "model_version", "group"
    found = [record.get(name) for name in names]
    for slot in record.get("slots") or ():
        found += [slot["arm"], slot["propensity"]]
    for rating in record.get("ranking") or ():
        found += [rating["arm"], rating["mean"], rating["width"]]
    return found


def assert_alike(decisions, expected, form=""):
    for found, wanted in zip(decisions, expected, strict=True):
        assert outcome(found) == pytest.approx(outcome(wanted), abs=1e-9), form


def alone(model, policy, requests, top_k=None):
    """Each from a `Bandit` that has seen no other request."""
    return [model.bandit(policy).choose(request, top_k=top_k) for request in requests]


def scored(model, policy, requests, output, *options):
    """In the order of `with_ids`."""
    linucb("score", requests, "--model", model.path, "--output", output, *model.words(policy), *options)
    return sorted(read_jsonl(output), key=lambda decision: int(decision["event_id"][1:]))


def policy_for(model, turn):
    """For a test that can afford one policy for each kind. Tests take different turns."""
    return POLICIES[(list(KINDS.values()).index(model.kind) + turn) % len(POLICIES)]


def saved(bandit, path):
    bandit.save(path)
    return path.read_bytes()


def described(bandit, path):
    """Every value of the saved model, with the keys that lead to it."""

    def leaves(value, keys):
        if isinstance(value, dict | list):
            for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
                yield from leaves(inner, (*keys, key))
        else:
            yield keys, value

    bandit.save(path)
    return dict(leaves(inspected(path), ()))


def learn(bandit, event, **changes):
    event = event | changes
    bandit.learn(event["arm"], event, event["reward"], event["weight"], slot=event.get("slot"))


def learn_many(bandit, events):
    arms, rewards, weights = ([event[name] for event in events] for name in ("arm", "reward", "weight"))
    bandit.learn_many(arms, events, rewards, weights)


# A decision does not depend on the other requests in its block


def offering_the_stranger(price, whole):
    stranger = {"arm": STRANGER, "category": "hat", "price": price}
    return LOG[1] | {"offered": [(stranger, whole), ({"arm": ARMS[0]}, False)], "unlisted": False}


# One arm comes with two prices, and then by its name alone.
ONE_ARM_THREE_WAYS = with_ids(offering_the_stranger(*way) for way in [(9.0, True), (1.0, True), (1.0, False)])


@seeded
@example(block=ONE_ARM_THREE_WAYS, policy={}, top_k=3)
@given(block=blocks, policy=policies, top_k=st.sampled_from([None, 3]))
def test_a_block_gets_what_its_requests_get_alone(model, block, policy, top_k):
    requests, bandit = [model.request(record) for record in block], model.bandit(policy)
    expected = alone(model, policy, requests, top_k)
    assert_alike(bandit.choose_many(requests, top_k=top_k), expected, "in a block")
    assert_alike([bandit.choose(request, top_k=top_k) for request in requests], expected, "in turn")


@pytest.mark.slow
def test_a_file_gets_what_its_rows_get_alone(model, tmp_path):
    requests, policy = [model.request(record) for record in many(a_request)], policy_for(model, 0)
    write_jsonl(tmp_path / "all.jsonl", requests)
    for request in requests:
        write_jsonl(tmp_path / "each" / f"{request['event_id']}.jsonl", [request])
    expected = alone(model, policy, requests, top_k=3)
    for source in ("each", "all.jsonl"):
        assert_alike(
            scored(model, policy, tmp_path / source, tmp_path / "out.jsonl", "--top-k=3"), expected, source
        )


# Every form of one input gives one decision

SPELLINGS = pytest.mark.parametrize("spell", [str.lower, str.title], ids=["as trained", "in another case"])


def respelled(requests, spell):
    return [{spell(name): value for name, value in request.items()} for request in requests]


@SPELLINGS
@settings(seeded, max_examples=4)
@given(block=blocks, policy=policies, objects=st.booleans())
def test_a_mapping_and_a_tables_row_get_one_decision(model, spell, block, policy, objects):
    requests, bandit = [model.request(record, objects) for record in block], model.bandit(policy)
    expected = [bandit.choose(request) for request in requests]
    records = respelled(requests, spell)
    assert_alike(map(bandit.choose, records), expected, "mapping")
    assert_alike(bandit.choose_many(records), expected, "mappings")
    frame = pd.DataFrame(records)
    assert_alike([bandit.choose(row) for _, row in frame.iterrows()], expected, "series")
    for table in (frame, pl.DataFrame(records), pa.Table.from_pylist(records)):
        rows = [table[n : n + 1] for n in range(len(records))]
        assert_alike(map(bandit.choose, rows), expected, f"a row of {type(table)}")
        assert_alike(bandit.choose_many(table), expected, type(table))


def write_csv(path, records):
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(records[0])
        for record in records:
            writer.writerow(json.dumps(cell) if isinstance(cell, list) else cell for cell in record.values())


def write_parquet(path, records):
    pq.write_table(pa.Table.from_pylist(records), path)


@pytest.mark.slow
@pytest.mark.parametrize("objects", [False, True], ids=["names", "objects"])
def test_a_file_of_any_format_gets_the_decisions_of_a_mapping(model, tmp_path, objects):
    requests, policy = [model.request(r, objects) for r in many(a_request)], policy_for(model, 1 + objects)
    (folder := tmp_path / "requests").mkdir()
    for extension, write in {"jsonl": write_jsonl, "csv": write_csv, "parquet": write_parquet}.items():
        for spell in (str.lower, str.title):
            write(folder / f"{spell.__name__}.{extension}", respelled(requests, spell))
    once_for_each_file = [decision for decision in alone(model, policy, requests) for _ in range(6)]
    assert_alike(scored(model, policy, folder, tmp_path / "out.jsonl"), once_for_each_file)


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    """Its wait is so long that it takes the requests' old times, and learns nothing."""
    folder = tmp_path_factory.mktemp("server")
    shutil.copy(model.path, folder / "live.avro")
    with Server(folder, "--reward-wait=36500d", *model.words(policy_for(model, 3))) as running:
        yield running
        running.stop()


@pytest.mark.slow
@SPELLINGS
def test_an_http_body_gets_the_decision_of_a_mapping(model, server, spell):
    # An id that the server has seen would get the stored decision.
    requests = [model.request(r) | {"event_id": spell(r["event_id"])} for r in many(a_request)]
    expected, bodies = alone(model, policy_for(model, 3), requests), respelled(requests, spell)
    answers = [server("/v1/decisions", body) for body in [*bodies[:20], bodies[20:]]]
    assert [answer.body for answer in answers if answer.status != 200] == []
    assert_alike([*(answer.body for answer in answers[:20]), *answers[20].body], expected)


# A refused call changes nothing

BAD_EVENTS = [{"reward": nan}, {"reward": "much"}, {"weight": -1.0}, {"timestamp": "soon"}, {"arm": None}]


@settings(seeded, max_examples=5)
@given(log=logs, block=blocks, policy=policies, slot=st.sampled_from([5, 0, 1]))
def test_a_refused_call_changes_nothing(model, log, block, policy, slot):
    events, requests = [model.event(record) for record in log], [model.request(record) for record in block]
    bandit, scratch = model.bandit(policy), model.folder / "refused.avro"
    learn(bandit, events[0])
    before = saved(bandit, scratch)
    expected = list(bandit.choose_many(requests))

    # What comes before the fault would change the model: a new arm, a later time and a deeper slot.
    new = events[1] | {"arm": ARMS[-1], "timestamp": START + 20_000}
    new |= {"slot": slot} if model.kind.slots else {}
    new |= {"candidates": shop.objects(ARMS[-1:])} if "candidates" in new else {}
    bad_visitor = {"context": [1, inf]} if "context" in new else {"age": inf}
    calls = [(bandit.retire, ARMS[0], None)]
    for fault in [*BAD_EVENTS, bad_visitor]:
        calls += [(learn, bandit, new | fault), (learn_many, bandit, [*events, new, new | fault])]
    for fault in [bad_visitor, {"timestamp": "soon"}]:
        calls += [
            (bandit.choose, requests[0] | fault),
            (bandit.choose_many, [*requests, requests[0] | fault]),
        ]
    for call, *arguments in calls:
        with pytest.raises((BadRecord, UsageError)):
            call(*arguments)
    assert saved(bandit, scratch) == before
    assert_alike(bandit.choose_many(requests), expected)


@pytest.mark.slow
def test_a_failed_run_changes_nothing(model, tmp_path):
    events = [model.event(record) for record in many(an_event)]
    log = write_jsonl(tmp_path / "log.jsonl", [*events, *(events[0] | fault for fault in BAD_EVENTS[1:])])
    path = Path(shutil.copy(model.path, tmp_path))
    result = attempt("train", log, "--resume", path, "--model", path, *model.words())
    assert result.code == 1 and "--max-rejected" in result.err
    assert path.read_bytes() == model.path.read_bytes()


# Save and then load is the identity


@seeded
@given(log=logs, block=blocks, policy=policies, retired=st.sampled_from([[], [STRANGER]]))
def test_a_saved_or_pickled_bandit_is_the_same_bandit(model, log, block, policy, retired):
    bandit, path = model.bandit(policy), model.folder / "saved.avro"
    for record in log:
        learn(bandit, model.event(record))
    bandit.retire(*retired)
    requests = [model.request(record) for record in block]
    expected, written = list(bandit.choose_many(requests)), described(bandit, path)
    for copy in (model.bandit(policy, path), pickle.loads(pickle.dumps(bandit))):
        assert (copy.arms, copy.features, copy.retired) == (bandit.arms, bandit.features, retired)
        assert_alike(copy.choose_many(requests), expected)
        # Not byte for byte: a hybrid model's θ is stored with β applied, and undoing that rounds.
        assert described(copy, path) == pytest.approx(written, abs=1e-12)


# Any split and order of a log gives one model


@seeded
@given(log=logs, data=st.data())
def test_any_split_and_order_of_calls_gives_the_ridge_regression(model, log, data):
    events, bandit, path = (
        [model.event(record) for record in log],
        model.bandit(),
        model.folder / "split.avro",
    )
    left = data.draw(st.permutations(events))
    while left:
        size = data.draw(st.integers(1, len(left)))
        part, left = left[:size], left[size:]
        if data.draw(st.booleans(), label="as a block"):
            learn_many(bandit, part)
        else:
            for event in part:
                learn(bandit, event)
        if data.draw(st.booleans(), label="through a file"):
            bandit.save(path)
            bandit = model.bandit(path=path)
    model.assert_is_ridge(bandit, events)


@pytest.mark.slow
@pytest.mark.parametrize("runs", [["per-event"], ["summed", "per-event"]], ids=["one run", "two runs"])
def test_any_split_and_order_of_files_gives_the_ridge_regression(model, tmp_path, runs):
    events, path = [model.event(record) for record in many(an_event)], shutil.copy(model.path, tmp_path)
    order, random = shuffled(events, len(runs)), np.random.default_rng(len(runs))
    cuts = sorted(random.choice(range(1, len(events)), 5, replace=False))
    for number, (first, end) in enumerate(pairwise([0, *cuts, len(events)])):
        write_jsonl(tmp_path / runs[number % len(runs)] / f"{number}.jsonl", order[first:end])
    for how in runs:
        linucb("train", tmp_path / how, "--learn", how, "--resume", path, "--model", path, *model.words())
    model.assert_is_ridge(model.bandit(path=path), events)
