"""Business rules in a request, and each slot's own chance of showing an arm."""

import csv
import json
from collections import Counter

import numpy as np
import pytest

from linucb import BadRecord, Bandit
from linucb.data.requests import FreshIds, Requests
from linucb.data.rules import Rules
from linucb.features.cells import flatten
from linucb.features.encoder import Encoder
from linucb.features.records import record_encoder
from linucb.features.settings import Settings
from linucb.policy import shelf
from pipeline.cli import main
from tests.linucb.server.test_app import opened

WORTH = {"a": 0.9, "b": 0.8, "c": 0.7, "d": 0.6, "e": 0.5, "f": 0.4}


def taught(**options):
    """It prefers the arms in the order of their names."""
    bandit = Bandit(1, **{"alpha": 0.0} | options)
    bandit.learn_many([*WORTH] * 10, np.ones((60, 1)), [*WORTH.values()] * 10)
    return bandit


def marginals(bandit, page, count=1):
    requests = Requests(FreshIds(count), np.ones((count, 1)))
    return bandit._state.scorer().marginals(requests, list(page), np.tile(np.arange(len(page)), (count, 1)))


def test_marginals_of_certain_and_of_uniform_pages_are_exact():
    assert marginals(taught(), "acbz").tolist() == [[1, 0, 0, 0]]
    assert marginals(taught(), "abc").tolist() == [[1, 1, 1]]
    assert marginals(taught(policy="random"), "fab") == pytest.approx(np.full((1, 3), 1 / 6))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"epsilon": 0.4}, {"policy": "thompson", "alpha": 1.0}])
def test_marginals_are_the_frequencies_of_drawn_pages(options):
    bandit, count = taught(**options), 20_000
    pages = bandit.choose_many(np.ones((count, 1)), event_ids=range(count), slots=3)
    seen = Counter((slot, shown.arm) for page in pages for slot, shown in enumerate(page.slots))
    expected = [seen[pair] / count for pair in enumerate("bac")]
    assert marginals(bandit, "bac", 2000).mean(axis=0) == pytest.approx(expected, abs=0.012)


ITEMS = {
    "a": {"brand": "Acme", "tags": ["sale", "new"], "size": 12},
    "b": {"brand": "acme ", "tags": ["new"], "size": 14},
    "c": {"brand": "Bolt", "tags": ["sale"], "size": 12},
    "d": {"brand": "Bolt", "tags": ["old"], "size": 14},
    "e": {"brand": "Cog", "tags": ["old", "new"], "size": 12},
    "f": {"size": 16},
}
OBJECTS = [{"arm": arm} | features for arm, features in ITEMS.items()]
RULES = {"exclude": ["e"], "pin": {"1": "d"}, "max_per": {"brand": 1}}


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


@pytest.fixture
def catalogue(tmp_path):
    return write_lines(tmp_path / "items.jsonl", OBJECTS)


def page_of(decision):
    return "".join(slot.arm for slot in decision.slots)


@pytest.mark.parametrize(
    ("rules", "page"),
    [
        ({"exclude": [], "where": {}}, "abc"),
        ({"exclude": {"a", "c", "unknown"}}, "bde"),
        ({"pin": {0: "f", 2: "a"}}, "fba"),
        ({"where": {"Brand": "ACME"}}, "ab"),
        ({"where": {"tags": ["sale", "old"], "size": "12"}}, "ace"),
        ({"where": {"size": 14.0}, "pin": {1: "f"}}, "bfd"),
        ({"max_per": {"brand": 1}}, "ace"),
        ({"max_per": {"brand": 1}, "pin": {2: "b"}}, "ceb"),
        ({"max_per": {"brand": 1}, "pin": {0: "b", 1: "a"}}, "bac"),
        ({"max_per": {"tags": 1}}, "adf"),
        ({"max_per": {"brand": 2, "size": 1}}, "abf"),
        ({"max_per": {"brand": 1}, "where": {"brand": "acme"}}, "a"),
        ({"where": {"brand": "none such"}, "pin": {2: "c"}}, "c"),
        ({"max_per": {"brand": 1}, "where": {"brand": "acme"}, "pin": {2: "f"}}, "af"),
    ],
)
def test_hand_worked_pages(rules, page, catalogue):
    listing, shop = taught(), taught(catalogue=catalogue)
    request = {"context": [1.0]} | rules
    for decision in (
        listing.choose([1.0], OBJECTS, slots=3, **rules),
        shop.choose(request, slots=3),
        listing.choose_many([{"context": [1.0]}, request, request], OBJECTS, slots=3)[2],
        shop.choose_many([request, {"context": [1.0]}], slots=3, top_k=2)[0],
    ):
        assert page_of(decision) == page
        assert {slot.propensity for slot in decision.slots} == {1.0}
        assert json.loads(decision.to_line()).keys() >= rules.keys()


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"pin": {"3": "a"}}, "slot 3, and the page has 3"),
        ({"pin": {"0": "a"}, "exclude": ["a"]}, "both pinned and excluded"),
        ({"pin": {"0": "a", "1": "a"}}, "two slots"),
        ({"pin": {"0": "f"}}, "retired"),
        ({"pin": {"0": "z"}}, "not among the candidates"),
        ({"pin": {"a": 0}}, "is no slot"),
        ({"pin": ["a"]}, "must be an object"),
        ({"exclude": "a"}, "must be a list"),
        ({"where": {"colour": "red"}}, "no item has the field 'colour'; they have 'brand'"),
        ({"where": {"size": {"above": 3}}}, "'size' in where"),
        ({"where": {"size": []}}, "nothing to show"),
        ({"max_per": {"brand": 0}}, "whole number from 1"),
    ],
)
def test_a_rule_that_cannot_hold_is_refused(rules, message, catalogue):
    bandit, request = taught(catalogue=catalogue), {"context": [1.0]} | rules
    bandit.retire("f")
    with pytest.raises(BadRecord, match=message):
        bandit.choose(request, slots=3)
    with pytest.raises(BadRecord, match=message):
        bandit.choose_many([request], slots=3)


def test_the_control_group_and_explanations_keep_to_the_rules():
    first = taught(control=1.0, control_policy="first")
    assert page_of(first.choose([1.0], OBJECTS[::-1], slots=3, **RULES)) == "fdb"
    explanation = taught().explain({"context": [1.0], "exclude": ["a", "c"]})
    assert (explanation.arm, explanation.runner_up.arm) == ("b", "d")


def test_rules_are_no_features(catalogue):
    bandit = Bandit(64, 0.0, ridge=1.0, shared_only=True, catalogue=catalogue)
    bandit.learn("a", {"age": "young", "exclude": ["b"], "deferred": True}, 1.0)
    plain = Bandit(64, 0.0, ridge=1.0, shared_only=True, catalogue=catalogue)
    plain.learn("a", {"age": "young"}, 1.0)
    assert bandit.scores({"age": "young"}) == plain.scores({"age": "young"})
    scores = plain.scores({"age": "young"})
    best = max("abf", key=lambda arm: scores[arm].score)
    assert page_of(bandit.choose({"age": "young"}, slots=2, **RULES)) == best + "d"
    assert bandit.choose_many([{"age": "young"} | RULES], slots=2)[0].score == pytest.approx(
        scores[best].score
    )


@pytest.mark.parametrize(
    "layout", [{"categorical": {"where": ["home"]}}, {"crossed": 64, "visitor": ["where"]}]
)
def test_a_column_that_a_model_names_stays_a_feature(layout):
    reader = record_encoder(Settings(Encoder.of(**layout)))
    home, away = (reader.request({"where": place, "exclude": ["a"]}) for place in ("home", "away"))
    assert home.contexts.tobytes() != away.contexts.tobytes()
    assert home.rules == Rules(exclude=frozenset("a"))


def test_a_catalogue_is_read_once_for_all_requests(catalogue, monkeypatch):
    bandit, read = taught(catalogue=catalogue), []
    monkeypatch.setattr(shelf, "flatten", lambda item: read.append(item) or flatten(item))
    for size in (12, 14, 16):
        arm = bandit.choose([1.0], where={"size": size}).arm
        assert ITEMS[arm]["size"] == size
        bandit.learn(arm, [1.0], 0.5)
    assert len(read) == len(ITEMS)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"epsilon": 0.5}, {"policy": "thompson", "alpha": 1.0}, {"control": 1.0}], ids=str
)
def test_the_frequencies_of_100_000_draws_are_the_logged_propensities(options, catalogue):
    bandit, count = taught(catalogue=catalogue, **options), 100_000
    rules = {"exclude": ["e"], "pin": {"1": "d"}, "max_per": {"tags": 1}, "where": {"size": [12, 14, 16]}}
    request = bandit._state.reader.request({"context": [1.0]} | rules)
    requests = Requests.of([request] * count, list(map(str, range(count))), 1)
    seen, logged = Counter(), {}
    for fields in bandit._state.scorer().choose(requests, slots=4).more:
        page = ""
        for slot in fields["slots"]:
            page += slot["arm"]
            seen[page] += 1
            assert logged.setdefault(page, slot["propensity"]) == slot["propensity"]
    assert {page for page in seen if len(page) == 3} == {
        "adf",
        "bdc",
        "bdf",
        "cdb",
        "cdf",
        "fda",
        "fdb",
        "fdc",
    }
    seen[""] = count
    for page, chance in logged.items():
        trials = seen[page[:-1]]
        assert abs(seen[page] - trials * chance) <= 4.5 * (trials * chance * (1 - chance)) ** 0.5
    if "control" not in options:
        shown = np.tile(np.arange(4), (2000, 1))
        found = bandit._state.scorer().marginals(requests.take(np.arange(2000)), "bdfc", shown)
        wanted = [
            sum(n for page, n in seen.items() if page[k:] == arm) / count for k, arm in enumerate("bdfc")
        ]
        assert found.mean(axis=0) == pytest.approx(wanted, abs=0.01)


def command(*arguments):
    assert not main([str(argument) for argument in arguments])


@pytest.mark.slow
def test_the_job_a_bandit_and_the_server_agree(catalogue, tmp_path):
    taught().save(model := tmp_path / "model.avro")
    choosing = {"alpha": 0.0, "epsilon": 0.5, "slots": 3, "catalogue": catalogue}
    kinds = [RULES, {}, {"where": {"tags": "new"}}, {"pin": {"0": "f"}}]
    requests = [{"event_id": f"r{i}", "context": [1.0]} | kinds[i % 4] for i in range(24)]
    bandit = Bandit.load(model, **choosing)
    expected = {one["event_id"]: bandit.choose(one).to_record()["slots"] for one in requests}

    with open(table := tmp_path / "requests.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, ["event_id", "context", "exclude", "pin", "where", "max_per"])
        writer.writeheader()
        for one in [*requests, {"event_id": "bad", "context": [1.0], "pin": {"5": "a"}}]:
            writer.writerow(
                {name: cell if name == "event_id" else json.dumps(cell) for name, cell in one.items()}
            )
    flags = [f"--{name}={value}" for name, value in choosing.items()] + ["--max-rejected=0.1"]
    command("score", table, "--model", model, "--output", output := tmp_path / "out.jsonl", *flags)
    scored = map(json.loads, output.read_text().splitlines())
    assert {one["event_id"]: one["slots"] for one in scored} == expected

    (folder := tmp_path / "server").mkdir()
    loop = opened(folder, model, choosing)
    served = [json.loads(loop._decision(loop.bandit.chooser(None), one)[1]) for one in requests]
    assert {one["event_id"]: one["slots"] for one in served} == expected
    assert served[0].items() >= RULES.items()


@pytest.mark.slow
@pytest.mark.parametrize("rules", [{"exclude": ["a", "b"]}, {"where": {"brand": ["bolt", "cog"]}}], ids=str)
def test_evaluate_and_replay_apply_the_logged_rules(rules, catalogue, tmp_path, capsys):
    """Only `c` is rewarded, and it is the best that the rules leave."""
    taught().save(model := tmp_path / "model.avro")
    logger = taught(policy="random", catalogue=catalogue)
    decisions = [logger.choose([1.0], event_id=i, **rules).to_record() for i in range(600)]
    log = write_lines(tmp_path / "log.jsonl", [one | {"reward": int(one["arm"] == "c")} for one in decisions])
    command("evaluate", log, "--model", model, "--alpha", 0, "--json")
    result = json.loads(capsys.readouterr().out)
    assert result["snips"]["value"] == pytest.approx(1.0)
    assert result["ips"]["value"] == pytest.approx(1.0, abs=0.2)
    command("replay", log, "--json")
    replayed = json.loads(capsys.readouterr().out)[0]
    assert replayed["matches"] == pytest.approx(600 * decisions[0]["propensity"], rel=0.25)
    assert replayed["mean_reward"] > 0.8
