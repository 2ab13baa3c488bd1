"""dsjson and --format, through the commands."""

import numpy as np
import pytest

from linucb import Bandit
from tests.dsjson import apprenticed, compact, page, single
from tests.linucb.io.reading import saved
from tests.support import assert_is_ridge, attempt, linucb, random_events, read_jsonl, write_jsonl

ITEMS = [
    {"arm": "hat", "i": {"constant": 1, "id": "hat"}, "j": {"kind": "head", "price": 0.5}},
    {"arm": "cap", "i": {"constant": 1, "id": "cap"}, "j": {"kind": "head", "size": [2, 3]}},
    {"arm": "sock", "i": {"constant": 1, "id": "sock"}, "_text": ["warm", "wool"]},
]
LIKED = (0, 2)  # by the visitors with even and with odd numbers
PLAIN = "--shared-only", "--ridge", 1  # so that the order of learning does not matter


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def visitor(number):
    return {"User": {"device": ("web", "ios")[number % 2], "age": 0.25, "member": True}}


def assert_has_learned(path, shown, slots=None):
    """`shown` has each event's number, action, reward, weight and slot."""
    expected = Bandit(shared_only=True, ridge=1, slots=slots)
    for number, index, reward, weight, slot in shown:
        record = visitor(number) | {"candidates": ITEMS}
        expected.learn(ITEMS[index]["arm"], record, reward, weight, slot=slot)
    for number in range(2):
        found, wanted = (b.scores(visitor(number), ITEMS) for b in (Bandit.load(path), expected))
        for arm, rating in wanted.items():
            assert (found[arm].mean, found[arm].width) == pytest.approx((rating.mean, rating.width), abs=1e-9)


@pytest.mark.slow
def test_a_log_is_learned_judged_and_replayed(folder):
    picks = np.random.default_rng(0).integers(3, size=600).tolist()
    shown = [(n, index, int(index == LIKED[n % 2]), 1 + (n % 5 == 0), 0) for n, index in enumerate(picks)]
    lines = [single(n, index, reward, pdrop=1 - 1 / weight) for n, index, reward, weight, _ in shown]
    unseen = [single(1000 + n, 1, 9, _skipLearn=True) for n in range(1100)]
    saved(folder / "logs/01_0.json", compact([*unseen, "[checkpoint]", *lines]))
    log = "logs", "--format", "dsjson", "--model", "m.avro"

    linucb("train", *log)
    for number, liked in enumerate(LIKED):
        assert Bandit.load("m.avro").scores(visitor(number), ITEMS)[ITEMS[liked]["arm"]].mean > 0.95

    trained = linucb("train", *log, *PLAIN)
    assert (trained["read"], trained["learned"], trained["rejected"]) == (1701, 600, 0)
    assert trained["reasons"] == {"not_activated": 1100, "not_an_event": 1}
    assert len(read_jsonl("m.rejected.jsonl")) == 1101
    assert_has_learned("m.avro", shown)

    _, _, rewards, weights, _ = np.array(shown).T
    judged = linucb("evaluate", *log, "--alpha", 0)
    assert judged["logged"]["value"] == pytest.approx(np.average(rewards, weights=weights))
    assert judged["ips"]["value"] == pytest.approx(np.average(3 * rewards, weights=weights))

    result = attempt("replay", *log[:3])
    assert "left out 1,100 events that were never activated and 1 lines" in result.err
    assert linucb("replay", *log[:3], "--alpha", 0.3)[0]["mean_reward"] > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("more", [{}, {"EventId": None}])
def test_pages_are_learned_and_judged(folder, more):
    random = np.random.default_rng(1)
    pages = [random.permutation(3)[:2].tolist() for _ in range(200)]
    rewards = [[int(index == LIKED[n % 2]) for index in indices] for n, indices in enumerate(pages)]
    saved(folder / "log.dsjson", compact(page(n, pages[n], rewards[n], **more) for n in range(200)))
    assert linucb("train", "log.dsjson", "--model", "m.avro", *PLAIN)["learned"] == 400
    shown = [(n, pages[n][slot], rewards[n][slot], 1, slot) for n in range(200) for slot in range(2)]
    assert_has_learned("m.avro", shown, slots=2)
    judged = linucb("evaluate", "log.dsjson", "--model", "m.avro", "--policy", "random")
    assert [slot["mean_weight"] for slot in judged["slots"]] == pytest.approx([1, 1])


def test_apprentice_mode_needs_a_word_from_the_user(folder):
    lines = [apprenticed(n, n % 3, n % 2) for n in range(60)] + [single(n, n % 3, 1) for n in range(60, 90)]
    saved(folder / "log.dsjson", compact(lines))
    log, end = ("log.dsjson", "--model", "m.avro"), "2024-05-01T00:01:00Z"
    refused = attempt("train", *log)
    assert refused.code == 1 and "--apprentice-until" in refused.err and not (folder / "m.avro").exists()

    linucb("train", *log, "--apprentice-until", end, *PLAIN)
    shown = [(n, 0, n % 2, 1, 0) for n in range(60)] + [(n, n % 3, 1, 1, 0) for n in range(60, 90)]
    assert_has_learned("m.avro", shown)
    for words in (("evaluate", *log), ("replay", log[0])):
        assert "apprentice mode" in attempt(*words).err
    judged = linucb("evaluate", *log, "--since", end)
    assert (judged["events"], judged["out_of_range"]) == (30, 60)


@pytest.mark.slow
def test_a_grown_log_is_resumed(folder):
    lines = [single(n, n % 3, n % 2) for n in range(100)]
    words = "train", "log", "--format", "dsjson", "--model", "m.avro"
    saved(folder / "log", compact(lines[:70]))
    linucb(*words)
    saved(folder / "log", compact(lines))
    assert linucb(*words, "--resume", "m.avro")["learned"] == 30


def test_dsjson_is_the_format_of_the_events_alone(folder):
    saved(folder / "log.txt", compact(single(n, n % 3, 0) for n in range(9)))
    saved(folder / "clicks.csv", "event_id,timestamp,reward\ne4,2024-05-01T00:00:30Z,1\n")
    write_jsonl(folder / "requests.jsonl", [visitor(0) | {"candidates": ITEMS}])
    beside = "--rewards", "clicks.csv", "--requests", "requests.jsonl", "--output", "out.jsonl"
    linucb("train", "log.txt", "--format", "dsjson", "--model", "m.avro", *beside, *PLAIN)
    assert_has_learned("m.avro", [(n, n % 3, int(n == 4), 1, 0) for n in range(9)])
    assert len(read_jsonl("out.jsonl")) == 1
    replayed = linucb("replay", "log.txt", "--format", "dsjson", *beside[:2], "--assume-uniform")
    assert replayed[0]["logged_mean_reward"] == pytest.approx(1 / 9)


def test_any_name_will_do_and_a_model_in_the_folder_is_no_log(folder):
    events = random_events(30)
    write_jsonl(folder / "logs/part-0", events[:10])
    write_jsonl(folder / "logs/part-1.csv", events[10:])
    saved(folder / "logs/_SUCCESS", "done")
    for _ in range(2):
        found = linucb("train", "logs", "--format", "jsonl", "--model", "logs/a.avro")
        assert_is_ridge("logs/a.avro", events)
    assert [file["reason"] for file in found["skipped"]] == ["it is a model file"]


def test_an_item_table_keeps_its_own_format(folder):
    saved(folder / "log.dat", "arm,reward,age\nhat,1,0.5\ncap,0,0.25\n")
    saved(folder / "log.csv", (folder / "log.dat").read_text())
    write_jsonl(folder / "items.jsonl", [{"arm": "hat", "size": "2"}, {"arm": "cap", "size": "3"}])
    means = []
    for log in (["log.csv"], ["log.dat", "--format", "csv"]):
        linucb("train", *log, "--shared-only", "--catalogue", "items.jsonl", "--model", "m.avro")
        means.append(Bandit.load("m.avro").scores({"age": 1}, [{"arm": "new", "size": "2"}])["new"].mean)
    assert means[0] == means[1] > 0


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("train log.json --model m.avro", "--format dsjson"),
        ("train log.txt --model m.avro", "--format"),
        ("train log.json --format xml --model m.avro", "must be one of"),
        ("train log.json --format dsjson --apprentice-until soon --model m.avro", "takes a time"),
        ("train log.gz --format parquet --model m.avro", "gzip"),
        ("train log.json --format dsjson --model m.avro --requests log.json --output o.dsjson", "to write"),
        ("score log.json --format dsjson --model m.avro --output o.csv", "a format of events"),
    ],
)
def test_a_wrong_call_names_its_cure(folder, words, advice):
    for name in ("log.json", "log.txt", "log.gz"):
        saved(folder / name, compact([single(0, 0, 1)]))
    result = attempt(*words.split())
    assert result.code == 2 and advice in result.err
