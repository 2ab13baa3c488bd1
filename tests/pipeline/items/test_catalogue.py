"""A catalogue gives the candidates and their features, and what is running follows it."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from linucb import BadRecord, Bandit, LinUCBError
from linucb.io.catalogue import CatalogueFile
from linucb.io.store import ModelStore
from tests import shop
from tests.reference import assert_close
from tests.streaming import decisions_in, drop, events_in, stream
from tests.support import attempt, inspected, linucb, read_jsonl, write_jsonl

KINDS = {
    "shared-only": ("--shared-only", "--hash-dimension", 64, "--ridge", 1),
    "hybrid": ("--categorical", "age"),
}
LOG = [{n: v for n, v in e.items() if n != "candidates"} for e in shop.events(600, offered=9)]
YOUNG = {"age": "young", "device": {"size": 1}}
# Every hat is gone, and a new one has come.
NEXT = {arm: item for arm, item in shop.ITEMS.items() if item["category"] != "hat"}
NEXT["cap"] = {"category": "hat", "price": 0.5}


@pytest.fixture(params=KINDS)
def trained(request, tmp_path):
    model, catalogue = tmp_path / "m.avro", shop.write_catalogue(tmp_path / "items.csv")
    log = write_jsonl(tmp_path / "log.jsonl", LOG)
    linucb("train", log, "--model", model, "--catalogue", catalogue, *KINDS[request.param])
    return model, catalogue


def test_a_bandit_offers_a_new_item_at_once_and_a_removed_one_never(trained):
    model, catalogue = trained
    bandit = Bandit.load(model, 0, catalogue=catalogue)
    assert bandit.choose(YOUNG).arm == "sku0"
    shop.write_catalogue(catalogue, NEXT)
    assert bandit.choose(YOUNG).arm == "cap"
    assert bandit.scores(YOUNG).keys() == NEXT.keys()
    assert bandit.choose(YOUNG, ["sku0", "sku1"]).arm == "sku1"
    with pytest.raises(BadRecord, match="on offer"):
        bandit.choose(YOUNG, ["sku0"])
    shop.write_catalogue(catalogue)
    assert_close(bandit.choose(YOUNG).mean, Bandit.load(model, 0, catalogue=catalogue).choose(YOUNG).mean)


def test_a_damaged_catalogue_leaves_the_last_good_one_in_use(trained, caplog):
    model, catalogue = trained
    bandit = Bandit.load(model, 0, catalogue=catalogue)
    for text in ("", "arm,category,price\nsku1,boot,1\nsku1,hat,2\n", "arm,category,price\nsku1,boot,1e60\n"):
        catalogue.write_text(text)
        assert bandit.choose(YOUNG).arm == "sku0"
        with pytest.raises(LinUCBError):
            Bandit.load(model, catalogue=catalogue)
    assert caplog.text.count("keeping the catalogue in use") == 3


@pytest.mark.slow
@pytest.mark.parametrize("slots", [(), ("--slots", 2)])
def test_a_small_decision_is_learned_and_evaluated_after_the_catalogue_has_changed(trained, tmp_path, slots):
    (model, catalogue), output = trained, tmp_path / "d.jsonl"
    requests = [YOUNG | {"event_id": i, "timestamp": 1_710_000_000} for i in range(50)]
    policy = "--model", model, "--epsilon", 0.5
    shop.write_catalogue(catalogue, NEXT)
    linucb(
        "score",
        write_jsonl(tmp_path / "r.jsonl", requests),
        *policy,
        "--output",
        output,
        "--catalogue",
        catalogue,
        *slots,
    )
    decisions = read_jsonl(output)
    assert {"cap"} < {decision["arm"] for decision in decisions} <= NEXT.keys()
    assert all("candidates" not in d and len(json.dumps(d)) < 700 for d in decisions)
    own = Bandit.load(model, epsilon=0.5, catalogue=catalogue, slots=2 if slots else None)
    fields = "arm", "slots", "arm_features", "catalogue_version"
    assert [[r.get(n) for n in fields] for r in decisions] == [
        [own.choose(r).to_record().get(n) for n in fields] for r in requests
    ]

    shop.write_catalogue(catalogue, {"sku1": {"category": "boot", "price": 9}})
    click = {"event_id": 0, "timestamp": 1_710_000_000, "reward": 1, "slot": 0}
    joined = output, "--rewards", write_jsonl(tmp_path / "c.jsonl", [click])
    top = "--slots", 1
    assert_close(linucb("evaluate", *joined, *policy, *top)["effective_sample_size"], 50)
    (tmp_path / "moved").mkdir()
    shutil.move(f"{catalogue}.versions", tmp_path / "moved")
    moved = shop.write_catalogue(tmp_path / "moved" / "items.csv")
    assert_close(
        linucb("evaluate", *joined, *policy, *top, "--catalogue", moved)["effective_sample_size"], 50
    )

    linucb("train", *joined, "--model", tmp_path / "next.avro", *KINDS["shared-only"])
    for d in decisions:
        for k, shown in enumerate(d.get("slots", [d])):
            shown["reward"] = (d["event_id"], k) == ("0", 0)
    found = inspected(tmp_path / "next.avro")["arms"]["*"]["theta"]
    assert_close(found, shop.shared_ridge(decisions, 64, NEXT)[0][: len(found)])


def test_a_version_is_only_ever_a_kept_copy(trained, tmp_path):
    model, catalogue = trained
    decision = Bandit.load(model, catalogue=catalogue).choose(YOUNG).to_record() | {"reward": 1}
    log = write_jsonl(tmp_path / "d.jsonl", [decision, decision | {"catalogue_version": str(catalogue)}])
    assert linucb("evaluate", log, "--model", model, "--max-rejected", 1)["reasons"] == {
        "unknown_catalogue": 1
    }


@pytest.mark.slow
def test_for_an_ordinary_model_a_catalogue_only_says_what_is_on_offer(tmp_path):
    (catalogue := tmp_path / "items.csv").write_text("arm\nsku1\nnew\n")
    model, output = tmp_path / "m.avro", tmp_path / "d.jsonl"
    requests = "--requests", write_jsonl(tmp_path / "r.jsonl", [YOUNG]), "--output", output, "--top-k", 9
    linucb(
        "train",
        write_jsonl(tmp_path / "log.jsonl", LOG),
        "--model",
        model,
        "--categorical",
        "age",
        "--catalogue",
        catalogue,
        *requests,
    )
    assert {rating["arm"] for rating in read_jsonl(output)[0]["ranking"]} == {"sku1", "new"}
    assert (len(inspected(model)["arms"]), "beta" in inspected(model)) == (9, False)


def test_a_missing_catalogue_is_a_clear_error(trained, tmp_path):
    words = "--model", trained[0], "--output", tmp_path / "d.jsonl", "--catalogue", tmp_path / "none.csv"
    result = attempt("score", tmp_path / "log.jsonl", *words)
    assert (result.code, "no file matches" in result.err) == (2, True)


def test_the_stream_follows_the_catalogue_and_learns_its_pages(trained, tmp_path):
    (start, catalogue), model = trained, tmp_path / "live.avro"
    folders = {name: tmp_path / name for name in ("events", "rewards", "requests")}
    words = [word for name, folder in folders.items() for word in (f"--{name}", folder)]
    words += ["--output", folders["events"], "--model", model, "--resume", start, "--catalogue", catalogue]
    with stream(*words, "--slots", 2, "--alpha", 0, "--reward-wait", "1m") as running:
        drop(folders["requests"] / "a.jsonl", [YOUNG | {"event_id": "a"}])
        running.counted(decisions=1)
        shop.write_catalogue(catalogue, NEXT)
        drop(folders["requests"] / "b.jsonl", [YOUNG | {"event_id": "b"}])
        running.counted(decisions=2, read=4)
        first, second = sorted(decisions_in(folders["events"]), key=lambda d: d["event_id"])
        assert (first["arm"], second["arm"]) == ("sku0", "cap")
        drop(
            folders["rewards"] / "b.jsonl",
            [{"event_id": "b", "timestamp": second["timestamp"], "reward": 1, "arm": "cap"}],
        )
        running.counted(rewards_read=1)
        shop.write_catalogue(catalogue)
        running.ahead = 300
        running.counted(learned=4, rewards_joined=1)
        running.until(lambda: events_in(model) == 604)

    pages = [
        d | {"slots": [s | {"reward": float(s["arm"] == "cap")} for s in d["slots"]]} for d in (first, second)
    ]
    every = shop.write_catalogue(tmp_path / "every.csv", shop.ITEMS | NEXT)
    linucb(
        "train",
        write_jsonl(tmp_path / "pages.jsonl", pages),
        "--model",
        start,
        "--resume",
        start,
        "--catalogue",
        every,
    )
    live, batch = (
        Bandit.load(path, 1).scores(YOUNG, shop.objects(["cap"], NEXT))["cap"] for path in (model, start)
    )
    assert_close(np.array(live[1:]), batch[1:])


def following(trained, monkeypatch):
    """The file as a server follows it, and a clock to move."""
    clock = [0.0]
    monkeypatch.setattr("linucb.io.catalogue.time", SimpleNamespace(monotonic=lambda: clock[0]))
    file = CatalogueFile(trained[1], ModelStore(trained[0]).load().settings)
    return file, file.current(), clock


def test_a_catalogue_that_is_cut_at_any_byte_is_not_taken_up(trained, monkeypatch):
    (file, first, _), whole = following(trained, monkeypatch), trained[1].read_bytes()
    for size in range(0, len(whole.rstrip()), 3):
        trained[1].write_bytes(whole[:size])
        assert file.current() is first and file.problem
    trained[1].write_bytes(whole)
    assert file.current().items == first.items and file.problem is None


def test_a_much_smaller_catalogue_is_taken_once_it_has_stood(trained, monkeypatch, caplog):
    file, first, clock = following(trained, monkeypatch)
    for arms in (["sku8"], ["sku7", "sku8"]):
        shop.write_catalogue(trained[1], {arm: shop.ITEMS[arm] for arm in arms})
        assert file.current() is first
        clock[0] += 59
        assert file.current() is first
    assert "2 items where there were 9" in file.problem and file.problem in caplog.text
    clock[0] += 1
    assert list(file.current().items) == ["sku7", "sku8"] and file.problem is None


def test_a_catalogue_whose_column_has_changed_type_is_never_taken(trained, monkeypatch):
    file, first, clock = following(trained, monkeypatch)
    for change, column in (({"price": "ask us"}, "price"), ({"category": 7}, "category")):
        if column == "category" and not file._settings.shared_only:
            continue  # a hybrid model reads that column as text, whatever it holds
        shop.write_catalogue(trained[1], {arm: item | change for arm, item in shop.ITEMS.items()})
        file.current()
        clock[0] += 3600
        assert file.current() is first and repr(column) in file.problem


@pytest.mark.parametrize("row", ["Total,,4.5", "TOTAL:,,", ",Total,4.5"])
def test_a_last_row_of_totals_is_no_item(trained, tmp_path, row):
    model, catalogue = trained
    catalogue.write_text(f"{catalogue.read_text()}{row}\n")
    assert Bandit.load(model, catalogue=catalogue).scores(YOUNG).keys() == shop.ITEMS.keys()
    linucb("train", tmp_path / "log.jsonl", "--model", model, "--arm-features", catalogue, *KINDS["hybrid"])
    assert ModelStore(model).load().settings.item_vectors.keys() == shop.ITEMS.keys()
