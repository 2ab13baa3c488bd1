"""A model that is given raw columns and no options."""

import csv
from functools import cache

import numpy as np
import pandas as pd
import pytest

from linucb import Bandit, UsageError
from linucb.features.records import record_encoder
from linucb.io.store import ModelStore
from tests.serving import QUICK, Server
from tests.streaming import drop, events_in, stream
from tests.support import attempt, inspected, linucb, read_jsonl, write_jsonl

START = 1_700_000_000
ARMS = ["hat", "shoe", "sock"]
FIELDS = ("age", "cart", "device")


def visitor(random):
    return {
        "age": int(random.integers(18, 80)),
        "cart": round(float(random.lognormal(4, 1)), 2),
        "device": str(random.choice(["ios", "web", "android"])),
    }


def best(record):
    """No linear model of the raw columns finds the middle-aged."""
    if 35 <= record["age"] < 60:
        return "sock"
    return "hat" if record["device"] == "ios" else "shoe"


@cache
def log(count=1500, seed=0):
    random, records = np.random.default_rng(seed), []
    for number in range(count):
        record, arm = visitor(random), str(random.choice(ARMS))
        reward = float(random.random() < (0.8 if arm == best(record) else 0.1))
        records.append({"event_id": f"e{seed}-{number}", "timestamp": START + number, **record})
        records[-1] |= {"arm": arm, "reward": reward}
    return records


def fields(record):
    return {name: record[name] for name in FIELDS}


def write_csv(path, records):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(records[0]))
        writer.writeheader()
        writer.writerows(records)
    return path


def trained(folder, records, *options, name="m"):
    linucb("train", write_csv(folder / f"{name}.csv", records), "--model", folder / f"{name}.avro", *options)
    return folder / f"{name}.avro"


def columns(model):
    return {column.name: column for column in ModelStore(model).load().settings.encoder.fitted.columns}


def accuracy(bandit):
    visitors = [visitor(random) for random in [np.random.default_rng(99)] for _ in range(300)]
    means = [bandit.scores(record, ARMS) for record in visitors]
    return np.mean(
        [max(ARMS, key=lambda a: m[a].mean) == best(v) for m, v in zip(means, visitors, strict=True)]
    )


def assert_is_ridge_under_its_prior(path, records):
    """The normal equations, with the encoding and the prior that the file records."""
    model = ModelStore(path).load()
    reader, (precisions, means) = record_encoder(model.settings), model.settings.penalty
    assert model.events == len(records) and model.settings.prior.events > 0
    for arm, snapshot in model.arms.items():
        own = [record for record in records if record["arm"] == arm]
        x = np.array([reader.event(fields(record), arm, None) for record in own])
        a_inv = np.linalg.inv(np.diag(precisions) + x.T @ x)
        theta = a_inv @ (x.T @ [record["reward"] for record in own] + precisions * means)
        np.testing.assert_allclose(snapshot.theta, theta, rtol=0, atol=1e-8)
        np.testing.assert_allclose(snapshot.a_inv, a_inv, rtol=0, atol=1e-8)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("automatic"), log())


def test_train_needs_no_options_and_is_exact(model):
    assert_is_ridge_under_its_prior(model, log())
    assert accuracy(Bandit.load(model)) > 0.85


@pytest.mark.parametrize("count", [5, 100, 1100])
def test_a_bandit_that_learns_one_event_at_a_time_is_exact(tmp_path, count):
    bandit = Bandit()
    for record in log()[:count]:
        bandit.choose(fields(record), ARMS)
        bandit.learn(record["arm"], fields(record), record["reward"])
    bandit.save(tmp_path / "m.avro")
    assert_is_ridge_under_its_prior(tmp_path / "m.avro", log()[:count])


def test_a_bandit_learns_a_table(tmp_path):
    bandit, table = Bandit(), pd.DataFrame(log())
    for part in (table[:50], table[50:]):
        bandit.learn_many(part["arm"], part[list(FIELDS)], part["reward"])
    bandit.save(tmp_path / "m.avro")
    assert_is_ridge_under_its_prior(tmp_path / "m.avro", log())
    assert accuracy(bandit) > 0.85


@pytest.mark.slow
def test_a_small_model_is_fitted_again_when_it_is_resumed(tmp_path):
    first = trained(tmp_path, log()[:20], name="first")
    second = trained(tmp_path, log()[20:], "--resume", first, name="second")
    assert_is_ridge_under_its_prior(second, log())
    assert accuracy(Bandit.load(second)) > 0.85


@pytest.mark.slow
def test_decisions_and_rewards_give_the_model_of_their_events(tmp_path):
    decisions = [{key: value for key, value in r.items() if key != "reward"} for r in log()]
    rewards = [{key: r[key] for key in ("event_id", "timestamp", "reward")} for r in log() if r["reward"]]
    rewards.append(
        {"event_id": "later", "timestamp": START + 9000, "reward": 1}
    )  # so that no join stays open
    paths = write_jsonl(tmp_path / "d.jsonl", decisions), write_jsonl(tmp_path / "r.jsonl", rewards)
    linucb("train", paths[0], "--rewards", paths[1], "--reward-wait", "1s",
           "--model", tmp_path / "m.avro")  # fmt: skip
    assert_is_ridge_under_its_prior(tmp_path / "m.avro", log())


@pytest.mark.slow
def test_the_folder_stream_starts_empty(tmp_path):
    (tmp_path / "in").mkdir()
    with stream("--events", tmp_path / "in", "--model", tmp_path / "m.avro") as running:
        for start, end in [(0, 3), (3, 200), (200, 1500)]:
            drop(tmp_path / "in" / f"{start}.jsonl", log()[start:end])
            running.until(lambda end=end: events_in(tmp_path / "m.avro") == end)
        running.until(lambda: ModelStore(tmp_path / "m.avro").load().settings.encoder.fitted.final)
    assert_is_ridge_under_its_prior(tmp_path / "m.avro", log())
    assert accuracy(Bandit.load(tmp_path / "m.avro")) > 0.85


@pytest.mark.slow
def test_the_server_starts_empty(tmp_path):
    random, shown = np.random.default_rng(1), []
    with Server(tmp_path, *QUICK) as server:
        for count in (10, 300, 900):
            visitors = [visitor(random) for _ in range(count)]
            answers = server("/v1/decisions", [record | {"candidates": ARMS} for record in visitors]).body
            shown += [answer | {"reward": float(answer["arm"] == best(answer))} for answer in answers]
            rewards = [{"event_id": r["event_id"], "reward": r["reward"]} for r in shown[-count:]]
            assert server("/v1/rewards", rewards).status == 202
            server.await_learned(len(shown))
        assert server("/v1/decisions", {"age": "41", "plan": "gold", "candidates": ARMS}).status == 200
        server.stop()
    if events_in(server.model) == len(shown):
        assert_is_ridge_under_its_prior(server.model, shown)
    assert {name: column.kind for name, column in columns(server.model).items()} == {
        "age": "number",
        "cart": "number",
        "device": "category",
    }


def test_the_job_scores_as_the_bandit_does(model, tmp_path):
    requests = [{"event_id": str(n), **fields(record)} for n, record in enumerate(log(40, 1))]
    requests[3]["cart"], requests[4]["device"], requests[5]["plan"] = None, "watch", "gold"
    linucb(
        "score",
        write_jsonl(tmp_path / "r.jsonl", requests),
        "--model",
        model,
        "--output",
        tmp_path / "d.jsonl",
    )
    found, bandit = {d["event_id"]: d for d in read_jsonl(tmp_path / "d.jsonl")}, Bandit.load(model)
    for request in requests:
        decision = bandit.choose(request)
        assert found[decision.event_id]["arm"] == decision.arm
        assert found[decision.event_id]["score"] == pytest.approx(decision.score)


@pytest.mark.slow
def test_columns_that_must_not_be_used_are_left_out_and_the_summary_says_why(tmp_path):
    random = np.random.default_rng(2)
    records = [
        record
        | {"user_id": n % 400, "session_id": f"s{n // 2}", "email": f"u{n % 400}@example.com"}
        | {
            "created_at": f"2026-01-{n % 28 + 1:02} 10:00",
            "seen": START + 7 * n,
            "token": f"{random.random():.9f}x{n}",
        }
        | {"basket": record["reward"] * float(random.uniform(5, 90)), "fan": int(best(record) == "hat")}
        for n, record in enumerate(log())
    ]
    result = attempt("train", write_csv(tmp_path / "log.csv", records), "--model", tmp_path / "m.avro")
    used = {name for name, column in columns(tmp_path / "m.avro").items() if column.kind != "unused"}
    assert used == {*FIELDS, "fan"}
    lines = (result.out + result.err).splitlines()
    for name, why in [("basket", "after the outcome"), ("user_id", "an id"), ("seen", "clock time")]:
        assert any(name in line and why in line for line in lines)
    assert "after the outcome" in str(inspected(tmp_path / "m.avro")["encoding"])


@pytest.mark.slow
def test_use_and_ignore_pick_columns(tmp_path):
    for options, used in [
        (("--use", "age,device"), {"age", "device"}),
        (("--ignore", "d*"), {"age", "cart"}),
    ]:
        found = columns(trained(tmp_path, log()[:100], *options, name=options[0][2:]))
        assert {name for name, column in found.items() if column.kind != "unused"} == used
    with pytest.raises(UsageError, match="automatic"):
        Bandit(3, use=["age"])


def learned(records):
    bandit = Bandit()
    bandit.learn_many([r["arm"] for r in log()], records, [r["reward"] for r in log()])
    return bandit


def means(bandit, record):
    return pytest.approx([rating.mean for rating in bandit.scores(record, ARMS).values()], abs=1e-7)


@pytest.mark.parametrize(
    "retype",
    [
        lambda r, n: r | {"cart": r["cart"] * 1024, "age": r["age"] - 1000},
        lambda r, n: r | {"cart": f"{r['cart']} USD"},
        lambda r, n: r | {"cart": f"${r['cart']:,}", "age": f"{r['age']}%"},
        lambda r, n: r | {"device": [r["device"].upper(), f" {r['device']} ", r["device"].title()][n % 3]},
    ],
)
def test_a_column_means_the_same_however_it_is_typed(retype):
    plain = learned([fields(record) for record in log()])
    typed = learned([retype(fields(record), n) for n, record in enumerate(log())])
    asked = {"age": 41, "cart": 1290.5, "device": "ios"}
    assert means(typed, retype(asked, 1)).expected == means(plain, asked)


def test_a_column_keeps_its_type():
    bandit = learned([fields(r) | {"store": ["12", "north", "café"][n % 3]} for n, r in enumerate(log())])
    asked = {"age": 41, "cart": 0.9, "device": "ios", "store": "12"}
    assert means(bandit, asked | {"cart": "0.9", "store": 12}).expected == means(bandit, asked)
    assert means(bandit, asked | {"store": "cafe\u0301"}).expected == means(bandit, asked | {"store": "café"})
    for gap in ("n/a", "-", "", None):
        lacking = {name: value for name, value in asked.items() if name != "cart"}
        assert means(bandit, asked | {"cart": gap}).expected == means(bandit, lacking)


def test_cells_of_tags_and_of_mixed_units():
    records = [
        {
            "tags": ["sale, new", "sale", "new", "new, eco"][n % 4],
            "price": f"{n % 50} {['USD', 'EUR'][n % 2]}",
        }
        for n in range(len(log()))
    ]
    price, tags = learned(records).settings.encoder.fitted.columns
    assert (tags.kind, set(tags.values)) == ("tags", {"sale", "new", "eco"})
    assert price.kind == "unused" and "different units" in price.why


def test_a_field_that_first_appears_later_is_learned(model):
    bandit, random = Bandit.load(model), np.random.default_rng(3)
    for _ in range(3000):
        record = visitor(random) | {"plan": str(random.choice(["gold", "free"]))}
        bandit.learn("hat", record, 1.0 if record["plan"] == "gold" else 0.0)
    gold, free = (bandit.scores(visitor(np.random.default_rng(4)) | {"plan": p}) for p in ("gold", "free"))
    assert gold["hat"].mean - free["hat"].mean > 0.5


def test_the_decisions_do_not_depend_on_the_unit_of_the_rewards():
    def played(unit):
        bandit, arms = Bandit(alpha="auto"), []
        for record in log()[:200]:
            arms.append(bandit.choose(fields(record), ARMS, record["event_id"]).arm)
            bandit.learn(arms[-1], fields(record), unit * (arms[-1] == best(record)))
        return arms

    assert played(1.0) == played(1024.0)


@pytest.mark.slow
def test_the_encoding_of_many_arms_is_small():
    random, bandit = np.random.default_rng(5), Bandit()
    table = pd.DataFrame(random.normal(size=(3000, 8)), columns=list("abcdefgh"))
    bandit.learn_many(random.integers(10_000, size=3000), table, random.random(3000))
    assert 8 < len(bandit.features) <= 32


@pytest.mark.slow
def test_a_raw_catalogue_gives_a_shared_only_model_and_a_new_item_a_fair_trial(tmp_path):
    random = np.random.default_rng(6)
    items = [{"arm": f"i{n}", "price": 5 + 50 * n, "stock": int(random.integers(50_000))} for n in range(40)]
    bandit = Bandit(alpha="auto", catalogue=write_csv(tmp_path / "items.csv", items))
    prices = {item["arm"]: item["price"] for item in items} | {"new": 1900}

    def shown(count, candidates=None):
        arms = []
        for _ in range(count):
            record = visitor(random)
            arms.append(bandit.choose(record, candidates).arm)
            bandit.learn(arms[-1], record, float(random.random() < 0.4 - prices[arms[-1]] / 5000))
        return arms

    assert bandit.settings.shared_only
    assert np.median([prices[arm] for arm in shown(1500)[-300:]]) < 500
    assert shown(100, [*items, {"arm": "new", "price": 1900, "stock": 100}]).count("new") < 20


@pytest.mark.slow
def test_experiments_need_no_options(tmp_path):
    path = write_csv(tmp_path / "log.csv", [record | {"propensity": 1 / 3} for record in log()])
    assert linucb("replay", path)[0]["mean_reward"] > 0.45  # a third at random
    assert linucb("tune", path)["searches"]["ridge"]["chosen"] == "auto"
    table = write_csv(tmp_path / "t.csv", [fields(record) | {"label": best(record)} for record in log()])
    simulated = linucb("simulate", "--labelled", table, "--label-column", "label", "--runs", 1)
    assert simulated[0]["reward"] > 0.8 * len(log())
