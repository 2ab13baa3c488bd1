"""Decisions in each format: what they carry, and that they read back."""

import csv
import io
import json

import fastavro
import pyarrow.parquet as pq
import pytest

from linucb.features.encoder import Encoder
from linucb.features.settings import Settings
from linucb.io import output
from linucb.io.kinds import EventKind, RequestKind
from linucb.io.parsing.decisions import EMPTY_SCHEMA, DecisionBlock
from linucb.io.reader import Reader
from linucb.model.model import Model
from linucb.model.posteriors import posterior_of
from linucb.policy.policy import make_policy
from linucb.policy.scorer import Scorer
from tests.linucb.io.reading import read_events, saved, tables
from tests.linucb.io.test_binary_files import AVRO_TYPES, PARQUET_TYPES, PLAIN, write_avro, write_parquet
from tests.support import write_jsonl
from transforms import Reading

SETTINGS = Settings(Encoder.of(context=2))
FORMATS = ["jsonl", "csv", "parquet", "avro"]
RISKY = [
    "=1+1",
    "+cmd",
    "-x",
    "@SUM(A1)",
    "\t=1",
    "\r=1",
    "＝1",
    "'quoted",
    "'=1",
    " padded ",
    "a,b",
    'a "b"',
]
NAMES = [
    *RISKY,
    "007",
    "-5",
    "1e5",
    "two\nlines",
    "cr\r\nlf",
    "tail ",
    "true",
    "null",
    "NA",
    "靴",
    "\x1b[31m",
]


def answered(paths, target, settings=SETTINGS):
    """Score the requests from an empty model, and write the decisions as the job does."""
    scorer, parts, schemas = Scorer(posterior_of(Model(settings)), make_policy()), [], [EMPTY_SCHEMA]
    for table in tables(paths):
        for block, rejected, _ in Reader(RequestKind(), settings, Reading()).parse(table):
            assert rejected == []
            decisions = DecisionBlock(block, scorer.choose(block.requests, 2))
            if output.check_format(str(target)) == "jsonl":
                data = decisions.to_lines()
            else:
                data = output.frame_bytes(frame := decisions.to_frame())
                schemas.append(dict(frame.schema))
            parts.append(str(saved(target.parent / f"{len(parts)}.part", data)))
    with target.open("wb") as file:
        output.write(str(target), file, parts, output.common_schema(schemas))
    return target


def opened(path):
    """By a reader that is not ours."""
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    if path.suffix == ".avro":
        return list(fastavro.reader(io.BytesIO(path.read_bytes())))
    if path.suffix == ".csv":
        return list(csv.DictReader(io.StringIO(path.read_bytes().decode(), newline="")))
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def read_back(path, settings=SETTINGS):
    read = read_events(path, settings=settings, kind=EventKind(joining=True))
    assert read.rejected == []
    return [(arm, context) for arm, _, context in read.events]


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("place", range(len(AVRO_TYPES + PARQUET_TYPES)))
def test_a_request_of_any_types_is_carried_into_any_format(tmp_path, place, kind):
    fields = (AVRO_TYPES + PARQUET_TYPES)[place]
    if place < len(AVRO_TYPES):
        listed = {"candidates": ({"type": "array", "items": "string"}, ["x"])}
        path = write_avro(tmp_path / "r.avro", PLAIN | fields | listed)
    else:
        path = write_parquet(tmp_path / "r.parquet", fields | {"candidates": [["x"]] * 3})
    target = answered([path], tmp_path / f"d.{kind}")
    assert read_back(target) == [("x", [0.5, 2])] * 3
    # CSV's reader gives a column without a name one of its own.
    named = [name for name in fields if name or kind != "csv"]
    assert set(tables([target])[0].columns) >= {"request_arm", *named}


@pytest.mark.parametrize("kind", [*FORMATS, "tsv", "csv.gz", "jsonl.gz"])
def test_any_name_reads_back_as_the_same_arm_and_category(tmp_path, kind):
    settings = Settings(Encoder.of(numeric=["width"], categorical={"=city": sorted(NAMES)}))
    records = [{"width": -1.5, "=city": name, "candidates": [name]} for name in NAMES]
    target = answered([write_jsonl(tmp_path / "r.jsonl", records)], tmp_path / f"d.{kind}", settings)
    assert read_back(target, settings) == [
        (name, [-1.5, *(float(name == other) for other in sorted(NAMES))]) for name in NAMES
    ]


def test_no_csv_cell_starts_a_formula(tmp_path):
    records = [
        {"event_id": name, "context": [1, 2], "candidates": [name], "=note": name, "debt": -2.5}
        for name in RISKY
    ]
    rows = opened(answered([write_jsonl(tmp_path / "r.jsonl", records)], tmp_path / "d.csv"))
    kept = ["'" + name for name in RISKY[:-2]] + RISKY[-2:]
    for column in ("event_id", "arm", "'=note"):
        assert [row[column] for row in rows] == kept
    assert {row["debt"] for row in rows} == {"-2.5"}


@pytest.mark.parametrize("kind", ["parquet", "avro"])
def test_files_that_disagree_on_a_type_lose_no_value(tmp_path, kind):
    request = {"context": [1, 2], "candidates": ["a"]}
    paths = [
        write_jsonl(tmp_path / "1.jsonl", [request | {"n": 1, "flag": True, "only": "x"}]),
        write_jsonl(tmp_path / "2.jsonl", [request | {"n": 0.5, "flag": 2}]),
    ]
    rows = opened(answered(paths, tmp_path / f"d.{kind}"))
    assert [(row["n"], row["flag"], row["only"]) for row in rows] == [(1, "true", "x"), (0.5, "2", None)]
