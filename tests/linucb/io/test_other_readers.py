"""Rewards, requests and item tables as people save them, and the warnings about doubtful readings."""

import unicodedata

import pytest

from linucb.errors import LinUCBError, UsageError
from linucb.features.encoder import Encoder
from linucb.features.settings import Settings
from linucb.io.kinds import RequestKind, RewardKind
from linucb.io.parsing.items import read_items
from linucb.io.reader import Log, Reader
from tests.linucb.io.reading import read_events, saved, tables
from tests.support import attempt, inspected, linucb, write_jsonl
from transforms import Reading, ReadRequests

SETTINGS = Settings(Encoder.of(numeric=["age"], categorical={"city": ["7", "Köln"]}))
MARCH_1 = 1709251200 * 10**6


def rewards(path, reading):
    Log(path, RewardKind(), reading).check(SETTINGS)
    found = []
    reader = Reader(RewardKind(), SETTINGS, reading)
    for block, rejected, _ in (parsed for table in tables([path], reading) for parsed in reader.parse(table)):
        for record in rejected:
            raise LinUCBError(record.message)
        found += zip(block.ids, block.values.tolist(), block.times.tolist(), strict=True)
    return found


def requests(path, reading):
    Log(path, RequestKind(), reading).check(SETTINGS)
    found = []
    for table in tables([path], reading):
        for block, rejected, _ in Reader(RequestKind(), SETTINGS, reading).parse(table):
            for record in rejected:
                raise LinUCBError(record.message)
            found += zip(block.requests.ids, block.requests.contexts.tolist(), strict=True)
    return found


def items(path, reading):
    found = read_items(str(path), SETTINGS, reading)
    return [name.lower() for name in found.encoder.names], found.vectors


READERS = {
    "rewards": (
        rewards,
        "event_id,reward,timestamp\n007,1.5,2024-03-01\ncafé,0,2024-03-01\n",
        [("007", 1.5, MARCH_1), ("café", 0, MARCH_1)],
    ),
    "requests": (
        requests,
        "event_id,age,city\n007,1.5,Köln\ncafé,0,7\n",
        [("007", [1.5, 0, 1]), ("café", [0, 1, 0])],
    ),
    "items": (
        items,
        "arm,price,kind\n007,1.5,hat\ncafé,0,cup\n",
        (["price", "kind=cup", "kind=hat"], {"007": [1.5, 0, 1], "café": [0, 1, 0]}),
    ),
}
# Each way of saving, with the options that it needs.
WAYS = {
    "clean": (lambda text: text, {}),
    "mark and CRLF": (lambda text: "\ufeff" + text.replace("\n", "\r\n"), {}),
    "header": (lambda text: " " + text[:9].upper() + text[9:].replace("\n", " \n", 1), {}),
    "empty rows": (lambda text: text.replace("\n", "\n\n,,\n"), {}),
    "quoted": (lambda text: '"' + text.replace(",", '","').replace("\n", '"\n"')[:-1], {}),
    "row numbers": (lambda text: "," + text.replace("\n", "\n0,")[:-2], {}),
    "semicolons": (lambda text: text.replace(",", ";"), {}),
    "semicolons and decimal commas": (lambda text: text.replace(",", ";").replace(".", ","), {}),
    "decimal comma": (lambda text: text.replace("1.5", '"1,5"'), {"decimal": ","}),
    "cp1252": (lambda text: text.encode("cp1252"), {"encoding": "cp1252"}),
    "utf-16": (lambda text: text.encode("utf-16"), {"encoding": "utf-16"}),
    "title": (lambda text: "March\n" + text, {}),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", READERS)
def test_a_file_gives_the_clean_result_or_names_the_option(tmp_path, kind, way):
    (read, text, expected), (save, options) = READERS[kind], WAYS[way]
    path = saved(tmp_path / "table.csv", save(text))
    assert read(path, Reading(**options)) == expected
    for option in options:
        with pytest.raises(LinUCBError, match="--" + option.replace("_", "-")):
            read(path, Reading())


def test_rewards_are_advised_their_own_options(tmp_path):
    path = saved(tmp_path / "clicks.csv", "request,at\nr1,2024-03-01\n")
    options = {"reward_id_column": "request", "reward_time_column": "at", "reward_value": 2}
    for option in options:
        with pytest.raises(UsageError, match="--" + option.replace("_", "-")):
            rewards(path, Reading(**options | {option: None}))
    assert rewards(path, Reading(**options)) == [("r1", 2, MARCH_1)]


@pytest.mark.slow
def test_a_model_remembers_how_its_rewards_were_read(tmp_path):
    def run(day, *options):
        shown = saved(tmp_path / f"{day}.csv", f"event_id,timestamp,arm,x\n{day},2024-03-01,a,1\n")
        clicks = saved(tmp_path / f"clicks-{day}.csv", f"event_id,request,at\nclick,{day},2024-03-01\n")
        linucb("train", shown, "--rewards", clicks, "--model", model, *options)

    model = tmp_path / "m.avro"
    run(
        1,
        "--features=x",
        "--no-intercept",
        "--reward-id-column=request",
        "--reward-time-column=at",
        "--reward-value=3",
    )
    run(2, "--resume", model)
    assert inspected(model)["arms"]["a"]["theta"] == pytest.approx([6 / 3])


@pytest.mark.parametrize(
    "rows, said",
    [
        ("a,1\nb,n/a\nc,3\n", r"items.csv:3: price is 'n/a'.*--arm-categorical"),
        ("a,1\nb,\n", "items.csv:3: price has no value"),
        ("a,$1\nb,$2\n", r"price is '\$1'"),
        ("a,1\n,2\n", "items.csv:3: the row names no arm"),
        ("a,1\na,2\n", "two different rows for 'a'"),
        ("a,1\nb\n", "items.csv:3"),
        ("", "no rows"),
        ("".join(f"{i},name{i}\n" for i in range(2049)), "limit of 2,048 features.*'price'"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_item_table_is_refused_whole(tmp_path, rows, said):
    with pytest.raises(LinUCBError, match=said):
        items(saved(tmp_path / "items.csv", "arm,price\n" + rows), Reading())


def test_an_items_numbers_are_categories_where_the_option_says_so(tmp_path):
    path = str(saved(tmp_path / "items.csv", "Unnamed: 0,arm,size [eu]\n0,a,38\n1,b,40\n"))
    assert read_items(path, SETTINGS, Reading(), ["Size [EU]"]).vectors == {"a": [1, 0], "b": [0, 1]}
    with pytest.raises(UsageError, match=r"no column 'sise'.*--arm-categorical"):
        read_items(path, SETTINGS, Reading(), ["sise"])


@pytest.mark.parametrize(
    "arms, said",
    [
        (["7.0", "12.0"], "'7.0' is not the arm '7'"),
        (["7", "7.0"], "'7' and '7.0' count as two arms"),
        (["shoe", "Shoe "], "'shoe' and 'Shoe ' count as two arms"),
        ([f"user{i}" for i in range(1000)], "--arm-column"),
        (["7", "007", "7.5", "1.0"], None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_arms_stay_as_written_and_doubtful_ones_get_a_warning(tmp_path, arms, said):
    path = write_jsonl(tmp_path / "e.jsonl", [{"arm": arm, "reward": 1, "context": [1]} for arm in arms])
    read = read_events(path)
    assert [arm for arm, _, _ in read.events] == arms
    assert [said in warning for warning in read.warnings] == ([True] if said else [])


@pytest.mark.parametrize(
    "city, said",
    [
        (unicodedata.normalize("NFD", "Köln"), r"'K\xf6ln' and 'Ko\u0308ln' count as two categories"),
        ("köln", r"'K\xf6ln' and 'k\xf6ln' count as two categories"),
        ("", "'city' has no value"),
        ("Paris", None),
    ],
)
def test_a_category_that_nearly_matches_gets_a_warning(tmp_path, city, said):
    path = saved(tmp_path / "r.csv", f"event_id,age,city\nr1,2,{city}\n")
    assert requests(path, Reading()) == [("r1", [2, 0, 0])]
    assert [said in warning for warning in ReadRequests(path, SETTINGS).warnings] == ([True] if said else [])


def test_a_column_called_weight_is_a_feature_only_if_named(tmp_path):
    path = saved(tmp_path / "e.csv", "arm,reward,age,weight\na,1,2,70\n")
    unnamed, named = read_events(path, features=["age"]), read_events(path, features=["age", "weight"])
    assert (unnamed.weights, "--weight-column" in unnamed.warnings[0]) == ([70], True)
    assert (named.events, named.weights, named.warnings) == ([("a", 1, [2, 70])], [1], [])


def test_an_item_table_that_is_spelled_unlike_itself_or_the_log_gets_warnings(tmp_path):
    items = saved(tmp_path / "items.csv", "arm,kind\nhat,Wool\nshoe,wool\n")
    log = saved(tmp_path / "e.csv", "arm,reward,age\nhat,1,2\nShoe,0,3\n")
    said = attempt("train", log, "--model", tmp_path / "m.avro", "--features", "age", "--arm-features", items)
    categories, arm = said.err.splitlines()
    assert "'Wool' and 'wool' count as two categories" in categories
    assert "'Shoe' is not in the item table" in arm


@pytest.mark.parametrize(
    "command", [["simulate", "--label-column", "arm", "--labelled"], ["replay", "--categorical", "city"]]
)
@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("arm:reward:city\na:0:x\nb:1:y\n", "--delimiter"),
        ("arm,reward,city\n" + "a,1,x\nA,0,y\nA,1,x\na,0,y\n", "count as two"),
    ],
)
def test_the_experiments_name_what_is_odd_about_a_table(tmp_path, command, text, said):
    assert said in attempt(*command, saved(tmp_path / "table.csv", text)).err
