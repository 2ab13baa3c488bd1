"""One log, as warehouses, Spark and notebooks hand it over."""

import csv
import gzip
import json
import uuid

import fastavro
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from linucb import Bandit
from linucb.errors import BadRecord, LinUCBError
from linucb.features.records import encode_record
from linucb.io.parsing.cells import listed
from tests.linucb.io.reading import read_events, saved
from tests.support import attempt, inspected, linucb, read_jsonl, write_jsonl

ROWS = [
    ("hat", 2, 1, 1),
    ("hat", 1, 0, 0),
    ("hat", 3, 1, 1),
    ("shoe", 2, 0, 1),
    ("shoe", 4, 1, 0),
    ("shoe", 1, 0, 1),
]
HEADER = "arm", "age", "member", "reward"
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
EVENTS = [(arm, reward, [age, member]) for arm, age, member, reward in ROWS]
FEATURES = ["age", "member"]
UUIDS = [uuid.UUID(int=0x1234567890ABCDEF << 64 | i) for i in range(6)]


def table(path, header, rows):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def parquet(path, records, **columns):
    written = pa.Table.from_pylist(records)
    for name, column in columns.items():
        written = written.append_column(name, column)
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(written, path)
    return path


def thetas(model):
    return {arm: pytest.approx(found["theta"]) for arm, found in inspected(model)["arms"].items()}


def join(folder, shown_ids, clicked_ids):
    shown = parquet(
        folder / "shown.parquet",
        [{"timestamp": 1e9, **{name: record[name] for name in HEADER[:3]}} for record in RECORDS],
        event_id=shown_ids,
    )
    rows = [(name, 1e9 + 9, 1) for name, record in zip(clicked_ids, RECORDS, strict=True) if record["reward"]]
    clicks = table(folder / "clicks.csv", ["event_id", "timestamp", "reward"], rows)
    return attempt(
        "train",
        shown,
        "--rewards",
        clicks,
        "--features=age,member",
        "--no-intercept",
        "--model",
        folder / "m.avro",
    )


@pytest.mark.parametrize(
    "shown, clicked",
    [
        (pa.array([101, 102, 10**5, 104, 105, 12345678]), ["101.0", 0, "1e+05", "104.00", 0, "1.2345678E7"]),
        (pa.array([101.0, 2.0, 3.0, 4.0, 5.0, 6.5]), [101, 2, 3, 4, 5, 6.5]),
        (pa.array([u.bytes for u in UUIDS], pa.uuid()), UUIDS),
        (pa.array([u.bytes for u in UUIDS], pa.binary(16)), [str(u).upper() for u in UUIDS]),
        (pa.array(["1e5", "100000", "5.1", "5.10", "07", "7"]), ["1e5", 0, "5.1", "5.10", 0, "7"]),
    ],
)
def test_ids_join_whatever_type_they_passed_through(tmp_path, shown, clicked):
    assert join(tmp_path, shown, clicked)[::2] == (0, "")
    assert thetas(tmp_path / "m.avro") == {"hat": [1 / 4, 1 / 4], "shoe": [3 / 14, -3 / 7]}


@pytest.mark.parametrize(
    "shown, clicked, code, said",
    [
        ([str(u) for u in UUIDS], [u.hex for u in UUIDS], 1, "the ids do not match"),
        ([f"00{i}" for i in range(1, 7)], range(1, 7), 1, "'001' where the rewards have '1'"),
        ([2**60 + i for i in range(6)], [float(2**60)] * 6, 1, "has been rounded"),
        ([float(2**60)] * 6, [2**60 + i for i in range(6)], 1, "has been rounded"),
        ([123456789000 + i for i in range(6)], ["1.23457E+11"] * 6, 1, "has been rounded"),
        (list("abcdef"), "ghijkl", 0, "no reward is for any of the decisions"),
    ],
)
def test_ids_that_cannot_join_are_named(tmp_path, shown, clicked, code, said):
    result = join(tmp_path, pa.array(shown), clicked)
    assert (result.code, said in result.err) == (code, True), result.err


def test_a_databases_nulls_are_no_arms_and_no_categories(tmp_path):
    path = saved(tmp_path / "e.csv", "arm,reward,city\n\\N,1,a\nNULL,1,a\nNA,1,NULL\nhat,0,NA\n")
    read = read_events(path, categorical=["city"])
    assert read.faults == [("missing_arm", 2), ("missing_arm", 3)]
    assert read.events == [("NA", 1, [0]), ("hat", 0, [1])]
    other = read_events(path, categorical=["city"], null=["NA"])
    assert [arm for arm, _, _ in other.events] == ["\\N", "NULL", "hat"]


def test_an_arm_that_looks_null_is_told_however_late_it_comes(tmp_path):
    rows = [{"arm": arm, "reward": 1, "context": [1]} for arm in ["hat"] * 2000 + ["\\N", "Total"]]
    summary = linucb("train", write_jsonl(tmp_path / "e.jsonl", rows), "--model", tmp_path / "m.avro")
    total, null = summary["warnings"]
    assert ("row of totals" in total, "--null '\\N'" in null) == (True, True)


def test_a_catalogue_whose_numbers_are_text_gets_warnings(tmp_path):
    items = saved(tmp_path / "items.csv", "arm,price,size,code\nhat,$1.5,n/a,007\nshoe,$2,4,008\nTotal,,,\n")
    log = saved(tmp_path / "e.csv", "arm,reward,age\nhat,1,2\n")
    summary = linucb("train", log, "--catalogue", items, "--shared-only", "--model", tmp_path / "m.avro")
    assert sorted(warning.split("'")[1] for warning in summary["warnings"]) == ["price", "size"]


def test_our_decisions_keep_an_arm_called_null(tmp_path):
    header = "event_id,timestamp,arm,propensity,score,mean,width,model_version,age,reward\n"
    path = saved(tmp_path / "d.csv", header + "a,2024-03-01,NULL,1,0,0,0,0,2,1\n")
    assert read_events(path, features=["age"]).events == [("NULL", 1, [2])]


@pytest.mark.slow
def test_json_may_leave_out_its_nulls(tmp_path):
    first = write_jsonl(tmp_path / "0.jsonl", [{**record, "coupon": "spring"} for record in RECORDS[:3]])
    second, model = write_jsonl(tmp_path / "1.jsonl", RECORDS[3:]), tmp_path / "m.avro"
    linucb("train", first, "--categorical=coupon", "--model", model)
    summary = linucb("train", second, "--categorical=coupon", "--model", model, "--resume", model)
    assert thetas(model) == {"hat": [2 / 4], "shoe": [0]}
    assert "'coupon' has no value" in summary["warnings"][0]
    assert linucb("score", second, "--model", model, "--output", tmp_path / "d.csv")["decisions"] == 3


def test_a_field_may_first_show_far_into_a_json_log(tmp_path):
    files = [write_jsonl(tmp_path / "0.jsonl", RECORDS * 200), tmp_path / "1.jsonl"]
    write_jsonl(files[1], [RECORDS[1], {**RECORDS[0], "coupon": "spring"}])
    linucb("train", *files, "--categorical=coupon", "--model", tmp_path / "m.avro")
    assert thetas(tmp_path / "m.avro") == {"hat": [1 / 2], "shoe": [0]}
    assert (
        "no column 'cupon'"
        in attempt("train", *files, "--categorical=cupon", "--model", tmp_path / "m.avro").err
    )


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("missing, fill", [("mean", 3), ("zero", 0)])
def test_gaps_are_filled(tmp_path, missing, fill, standardize):
    ages = [1, "", 2, "NA", "NULL", "nan", 6]
    options = {"features": ["age"], "standardize": standardize}
    whole = table(
        tmp_path / "whole.csv",
        ["arm", "reward", "age"],
        [("a", 1, fill if isinstance(a, str) else a) for a in ages],
    )
    expected = [context for _, _, context in read_events(whole, **options).events]
    values = [np.nan if age == "nan" else None if isinstance(age, str) else age for age in ages]
    records = [{"arm": "a", "reward": 1, "age": age} for age in values]
    for path in (
        table(tmp_path / "e.csv", ["arm", "reward", "age"], [("a", 1, age) for age in ages]),
        write_jsonl(tmp_path / "e.jsonl", [{k: v for k, v in r.items() if v is not None} for r in records]),
        parquet(tmp_path / "e.parquet", records),
    ):
        read = read_events(path, missing=missing, split_bytes=1, **options)
        np.testing.assert_allclose([context for _, _, context in read.events], expected, atol=1e-12)
    listed = write_jsonl(tmp_path / "l.jsonl", [record | {"context": [record["age"]]} for record in records])
    read = read_events(listed, missing=missing, standardize=standardize)
    np.testing.assert_allclose([context for _, _, context in read.events], expected, atol=1e-12)


@pytest.mark.slow
def test_the_model_remembers_its_means_for_score_resume_and_bandit(tmp_path):
    model, output = tmp_path / "m.avro", tmp_path / "d.jsonl"
    log = saved(tmp_path / "e.csv", "arm,reward,age\na,1,1\na,1,3\na,1,\na,x,100\n")
    options = "--features=age", "--no-intercept", "--model", model, "--max-rejected=0.25"
    assert (
        "--missing mean or zero"
        in attempt("train", saved(tmp_path / "gap.csv", "arm,reward,age\na,1,\n"), *options).err
    )
    linucb("train", log, *options, "--missing=mean")
    linucb("train", saved(tmp_path / "f.csv", "arm,reward,age\na,0,\na,0,10\n"), *options, "--resume", model)
    theta = (1 + 3 + 2) / (1 + 1 + 9 + 4 + 4 + 100)
    linucb(
        "score", write_jsonl(tmp_path / "r.jsonl", [{"event_id": 1}]), "--model", model, "--output", output
    )
    bandit = Bandit.load(model)
    means = [bandit.choose(context).mean for context in ({"age": None}, {"age": np.nan}, {}, [np.nan])]
    means += [bandit.choose_many(np.array([[np.nan]]))[0].mean, read_jsonl(output)[0]["mean"]]
    assert means == pytest.approx([2 * theta] * 6)


def test_a_named_column_with_no_values_gets_a_warning(tmp_path):
    path = saved(tmp_path / "e.csv", "arm,reward,age,city,w\na,1,,,\n")
    read = read_events(path, features=["age"], hashed={"city": 2}, weight_column="w", missing="mean")
    assert read.events == [("a", 1, [0, 0, 0])]
    assert [warning.split("'")[1] for warning in read.warnings] == ["age", "city", "w"]


@pytest.mark.parametrize(
    "yes, no", [("true", "false"), ("True", "False"), ("TRUE", "FALSE"), ("t", "f"), ("1.0", "0.0")]
)
def test_a_boolean_category_is_one_however_it_is_spelled(tmp_path, yes, no):
    files = [
        table(tmp_path / "e.csv", ["arm", "reward", "member"], [("a", 1, yes), ("a", 0, no)]),
        write_jsonl(tmp_path / "e.jsonl", [{"arm": "a", "reward": 1, "member": True}]),
    ]
    for count in (1, 2):
        encoder = read_events(files[:count], categorical=["member"]).settings.encoder
        assert encoder.dimension == 2
        places = [
            encode_record(encoder, {"member": value}).tolist() for value in (True, np.True_, yes, False, no)
        ]
        assert places[:3] == [places[0]] * 3 and places[3:] == [places[0][::-1]] * 2
        assert sum(places[0]) == 1


def test_f_is_not_false_among_other_letters(tmp_path):
    path = table(tmp_path / "e.csv", ["arm", "reward", "kind"], [("a", 1, k) for k in ("f", "m", "false")])
    assert read_events(path, categorical=["kind"]).settings.encoder.dimension == 3


@pytest.mark.parametrize(
    "text, value",
    [
        *(
            (text, [2, 0, -0.5])
            for text in (
                "{2,0,-0.5}",
                "[2 0 -.5]",
                "[ 2.e+00  0.e+00\n -5.e-01]",
                "(2.0, False, -0.5)",
                "array([ 2. ,  0. , -0.5], dtype=float32)",
                "[np.float64(2.0), np.int64(0), np.float32(-0.5)]",
                "(3,[0,2],[2.0,-0.5])",
                '{"type":0,"size":3,"indices":[0,2],"values":[2,-0.5]}',
                '{"type":1,"values":[2,0,-0.5]}',
                '{"list":[{"element":2},{"element":0},{"element":-0.5}]}',
            )
        ),
        ("{{1,2},{3,NULL}}", [[1, 2], [3, None]]),
        ("[[1 2]\n [3 nan]]", [[1, 2], [3, None]]),
        ("{007,12345678901234567}", ["007", 12345678901234567]),
        *(
            (text, ["hat", "red shoe"])
            for text in ('{hat,"red shoe"}', "[hat, red shoe]", "['hat' 'red shoe']")
        ),
        ("[{'arm': 'hat', 'new': True}]", [{"arm": "hat", "new": True}]),
    ],
)
def test_lists(text, value):
    assert listed(text) == value


@pytest.mark.parametrize(
    "text", ["[1,5 2,5]", "[1 2", "1 2", "[1. 2. ... 9.]", "(2,[5],[1.0])", "[" * 500, "(10000000000,[],[])"]
)
def test_a_doubtful_list_is_not_guessed(tmp_path, text):
    path = table(tmp_path / "e.csv", ["arm", "reward", "context"], [("a", 1, "[1,2]")] * 2 + [("a", 1, text)])
    assert [line for _, line in read_events(path).faults] == [4]
    with pytest.raises(BadRecord):
        listed("__import__('os')")


def test_sparks_vectors(tmp_path):
    vectors = [{"type": 1, "size": None, "indices": None, "values": [1.0 * a, m]} for _, a, m, _ in ROWS]
    vectors[-1] = {"type": 0, "size": 2, "indices": [0], "values": [1.0]}
    path = parquet(tmp_path / "e.parquet", RECORDS, context=pa.array(vectors))
    assert read_events(path).events == EVENTS


@pytest.mark.parametrize(
    "cell, title", [(r'"a 15\" screen, matte"', 'a 15" screen, matte'), (r'"say \"hi\""', 'say "hi"')]
)
def test_sparks_quotes(tmp_path, cell, title):
    path = saved(tmp_path / "e.csv", f"arm,reward,title\na,1,plain\nb,1,\\N\nc,0,{cell}\n")
    assert [
        "--escape-char" in record.message for record in read_events(path, hashed={"title": 1}).rejected
    ] == [True]
    read = read_events(path, categorical=["title"], escape_char="\\")
    assert (set(read.settings.encoder.categories["title"]), len(read.events)) == ({"plain", title}, 3)


@pytest.mark.parametrize("features", [["user.age", "User.card.member"], ["user.*"]])
@pytest.mark.parametrize("kind", ["jsonl", "parquet", "avro", "csv", "map"])
def test_nested_fields(tmp_path, kind, features):
    users = [{"age": age, "card": {"member": member}} for _, age, member, _ in ROWS]
    records = [
        {"arm": r["arm"], "won": {"n": r["reward"]}, "user": u} for r, u in zip(RECORDS, users, strict=True)
    ]
    path = tmp_path / f"e.{kind}"
    if kind == "avro":

        def record(name, **fields):
            return {
                "type": "record",
                "name": name,
                "fields": [{"name": n, "type": t} for n, t in fields.items()],
            }

        user = record("U", age="long", card=record("C", member="long"))
        with path.open("wb") as file:
            fastavro.writer(
                file, record("E", arm="string", won={"type": "map", "values": "long"}, user=user), records
            )
    elif kind == "csv":
        table(path, records[0], [(r["arm"], json.dumps(r["won"]), json.dumps(r["user"])) for r in records])
    elif kind == "map":
        won = pa.array([list(r.pop("won").items()) for r in records], pa.map_(pa.string(), pa.int64()))
        path = parquet(tmp_path / "e.parquet", records, won=won)
    else:
        {"jsonl": write_jsonl, "parquet": parquet}[kind](path, records)
    read = read_events(path, features=features, reward_column="won.n")
    assert read.events == EVENTS
    if features == ["user.*"]:
        assert encode_record(read.settings.encoder, {"user": users[0]}).tolist() == [2, 1]


def test_files_with_no_extension_and_no_header(tmp_path):
    shown = saved(tmp_path / "shown/000000_0", "7\x011e9\x01a\x012\n" * 2)
    clicks = saved(tmp_path / "clicks/000000_0", "7\x011e9\n" * 2)
    words = [
        "train",
        shown.parent,
        "--rewards",
        clicks,
        "--reward-value=1",
        "--features=x",
        "--no-intercept",
        "--model",
        tmp_path / "m.avro",
    ]
    for option in (
        "--format=csv",
        "--columns=event_id,timestamp,arm,x",
        "--columns-of-rewards=event_id,timestamp",
    ):
        assert option.partition("=")[0] in attempt(*words).err
        words.append(option)
    linucb(*words)
    assert thetas(tmp_path / "m.avro") == {"a": [2 / 5]}


def test_files_under_one_title_are_not_taken_for_one_log(tmp_path):
    model = tmp_path / "m.avro"
    for reward, more in ((1, []), (0, ["--resume", model])):
        path = saved(tmp_path / "export.csv", f"Sales\narm;reward;x\na;{reward};1\n")
        linucb("train", path, "--features=x", "--no-intercept", "--model", model, *more)
    assert thetas(model) == {"a": [1 / 3]}


@pytest.mark.parametrize("given", ["", "table", "table/data", "table/*/*.parquet", "table/data/0.parquet"])
@pytest.mark.parametrize(
    "name, mark",
    [
        ("Delta Lake", "_delta_log/00000000000000000000.json"),
        ("Iceberg", "metadata/00000-1.metadata.json"),
        ("Hudi", ".hoodie/hoodie.properties"),
    ],
)
def test_a_table_with_a_log_of_its_own_is_refused_by_name(tmp_path, name, mark, given):
    parquet(tmp_path / "table/data/0.parquet", RECORDS)
    assert read_events(tmp_path / given, features=FEATURES).events == EVENTS
    saved(tmp_path / "table" / mark, "{}")
    with pytest.raises(LinUCBError, match=name):
        read_events(tmp_path / given, features=FEATURES)


def test_a_json_record_has_the_limit_on_columns(tmp_path):
    path = write_jsonl(tmp_path / "e.jsonl", [{f"f{i}": 1 for i in range(20_001)}])
    with pytest.raises(LinUCBError, match="20,001 fields, and the limit is 20,000"):
        read_events(path, features=["f*"])


def test_a_line_with_no_end_is_not_read_to_the_end(tmp_path):
    lines = (json.dumps(RECORDS[0]) + "\n").encode() * 1000
    path = saved(
        tmp_path / "e.jsonl.gz", gzip.compress(lines) + gzip.compress(b"x" * 2**20) * 70 + b"never reached"
    )
    with pytest.raises(LinUCBError, match=r"e\.jsonl\.gz:1001: .* limit of 16 MB"):
        read_events(path, features=FEATURES)
