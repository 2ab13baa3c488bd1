"""Avro and Parquet with the types that Spark, BigQuery and Kafka Connect give them."""

import io
import random
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from uuid import UUID

import fastavro
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from linucb.errors import LinUCBError
from linucb.io.formats import avro
from tests.linucb.io.reading import read_events, saved, tables

WHEN = datetime(2024, 3, 1, tzinfo=UTC)
DOUBLES = {"type": "array", "items": "double"}
PLAIN = {"arm": ("string", "a"), "reward": ("double", 1.5), "context": (DOUBLES, [0.5, 2.0])}
EVENT = ("a", 1.5, [0.5, 2.0])
POINT = {"type": "record", "name": "Point", "fields": [{"name": "x", "type": ["null", "double"]}]}


def logical(kind, name, /, **more):
    return {"type": kind, "logicalType": name, **more}


def schema_of(fields):
    return {
        "type": "record",
        "name": "topLevelRecord",
        "fields": [{"name": name, "type": kind} for name, (kind, _) in fields.items()],
    }


def write_avro(path, fields, rows=({},) * 3, **options):
    """`fields` gives each type and its usual value, and each row what differs."""
    usual = {name: value for name, (_, value) in fields.items()}
    with path.open("wb") as file:
        fastavro.writer(file, schema_of(fields), [usual | row for row in rows], **options)
    return path


def write_parquet(path, columns=None, **options):
    plain = {name: [value] * 3 for name, (_, value) in PLAIN.items()}
    pq.write_table(pa.table(plain | (columns or {})), path, **options)
    return path


AVRO_TYPES = [
    {"arm": (["string", "null"], "a"), "reward": (["double", "null"], 1.5)},
    {"arm": (["null", "string"], "a"), "context": (["null", DOUBLES], [0.5, 2])},
    {"context": ([{"type": "array", "items": ["float", "null"]}, "null"], [0.5, 2])},
    {"context": ({"type": "array", "items": ["null", "double"]}, [0.5, 2])},
    {
        "context": (
            {"type": "array", "items": logical("bytes", "decimal", precision=4, scale=2)},
            [Decimal("0.5"), Decimal(2)],
        )
    },
    {"arm": ({"type": "enum", "name": "Arm", "symbols": ["z", "a"]}, "a"), "other": ("Arm", "z")},
    {"arm": ({"type": "enum", "name": "Arm", "symbols": ["z", "a"]}, "a")},
    {"arm": (["null", {"type": "enum", "name": "Arm", "symbols": ["z", "a"]}], "a")},
    {
        "arm": ({"type": "string", "avro.java.string": "String"}, "a"),
        "n": ({"type": "int", "connect.type": "int16"}, 1),
    },
    {"arm": ("bytes", b"a"), "reward": ("float", 1.5)},
    {"arm": (["string"], "a"), "reward": (["null", "long", "double"], 1.5), "nothing": ("null", None)},
    {"reward": (["null", logical("bytes", "decimal", precision=38, scale=9)], Decimal("1.5"))},
    {"reward": (logical("fixed", "decimal", name="fixed", size=5, precision=10, scale=2), Decimal("1.5"))},
    {"tags": ({"type": "map", "values": "string"}, {"k": "v"}), "at": (["null", POINT], {"x": 1.0})},
    {
        "path": ({"type": "array", "items": POINT}, [{"x": None}]),
        "id": (logical("string", "uuid"), UUID(int=1)),
    },
    {"words": ({"type": "array", "items": {"type": "enum", "name": "Word", "symbols": ["x", "y"]}}, ["y"])},
    {"words": (["null", {"type": "array", "items": "string"}], None), "raw": (["null", "bytes"], b"\xff")},
    {
        "day": (["null", logical("int", "date")], date(2024, 3, 1)),
        "flags": ({"type": "array", "items": "boolean"}, [True]),
    },
    {"clock": (logical("long", "time-micros"), time(1, 2))},
    {
        "grid": ({"type": "array", "items": DOUBLES}, [[1.0], []]),
        "seen": ({"type": "array", "items": logical("long", "timestamp-millis")}, [WHEN]),
    },
]


@pytest.mark.parametrize("fields", AVRO_TYPES)
def test_avro_types(tmp_path, fields, lifting):
    path = write_avro(tmp_path / "e.avro", PLAIN | fields)
    assert read_events(path).events == [EVENT] * 3
    with path.open("rb") as file:
        assert tables([path])[0].to_records() == list(fastavro.reader(file))


@pytest.fixture(params=[False, pytest.param(True, marks=pytest.mark.slow)])
def lifting(request, monkeypatch):
    """Small Avro files are read as they would be, and as large ones are."""
    if request.param:
        monkeypatch.setattr(avro, "_WORTH_LIFTING", 0)


@pytest.mark.slow
@pytest.mark.parametrize("odd", [{}, {"context": [1.0]}, {"more": [None] * 70}, {"more": None}, {"more": []}])
def test_a_large_avro_file_gives_the_same_lists_whether_or_not_they_are_all_alike(tmp_path, monkeypatch, odd):
    fields = {
        "id": (["long", "null"], 0),
        **PLAIN,
        "words": (["null", {"type": "array", "items": ["null", "string"]}], None),
        "more": (["null", {"type": "array", "items": ["float", "null"]}], None),
        "flag": ("boolean", True),
    }
    draw = random.Random(0)
    rows = [
        {
            "id": draw.choice([None, -(2**63), 2**63 - 1, n, -n]),
            "arm": "é" * draw.randrange(200),
            "context": [draw.random(), n],
            "words": draw.choice([None, [], ["a", None, ""]]),
            "more": [n + place / 4 for place in range(70)],
        }
        for n in range(2500)
    ]
    rows[1234] |= odd
    path, left = write_avro(tmp_path / "e.avro", fields, rows), []
    monkeypatch.setattr(
        pl, "read_avro", lambda file, read=pl.read_avro: left.append(read(file)) or left[-1].clone()
    )
    (table,) = tables([path])
    with path.open("rb") as file:
        assert table.to_records() == list(fastavro.reader(file))
    assert table.columns == list(fields)
    assert ("more" in left[0].columns) == bool(odd)


@pytest.mark.parametrize(
    "unused", [{}, {"tags": ({"type": "map", "values": "long"}, {})}], ids=["columns", "records"]
)
class TestBothAvroDecoders:
    @pytest.mark.parametrize(
        "kind, value",
        [
            (
                logical(
                    "long", "timestamp-millis", **{"connect.name": "org.apache.kafka.connect.data.Timestamp"}
                ),
                WHEN,
            ),
            ([logical("long", "timestamp-micros"), "null"], WHEN),
            (logical("long", "local-timestamp-micros"), 1709251200 * 10**6),
            (logical("int", "date"), WHEN.date()),
            (["null", logical("string", "datetime")], "2024-03-01T00:00:00"),
            ("long", 1709251200),
        ],
    )
    def test_times(self, tmp_path, unused, kind, value):
        path = write_avro(tmp_path / "e.avro", PLAIN | unused | {"timestamp": (kind, value)})
        assert read_events(path).times == [WHEN.timestamp()] * 3

    def test_nulls_are_rejected_with_their_position(self, tmp_path, unused):
        fields = {
            "arm": (["string", "null"], "a"),
            "reward": (["null", "double"], 1.5),
            "context": ([{"type": "array", "items": ["double", "null"]}, "null"], [0.5, 2]),
        }
        rows = [
            {},
            {"arm": None},
            {"reward": None},
            {"context": None},
            {"context": [1, None]},
            {"context": []},
            {},
        ]
        read = read_events(write_avro(tmp_path / "e.avro", fields | unused, rows))
        assert read.events == [EVENT] * 2
        assert read.faults == [
            ("missing_arm", 2),
            *(("missing_value", n) for n in (3, 4, 5)),
            ("wrong_length", 6),
        ]

    def test_a_time_past_the_year_9999_costs_only_its_record(self, tmp_path, unused):
        fields = PLAIN | unused | {"timestamp": (logical("long", "timestamp-millis"), WHEN)}
        read = read_events(write_avro(tmp_path / "e.avro", fields, [{}, {"timestamp": 1709251200 * 10**6}]))
        assert (read.events, read.faults) == ([EVENT], [("future_timestamp", 2)])

    def test_splits(self, tmp_path, unused):
        rows = [{"reward": i} if i % 9 else {"arm": ""} for i in range(1, 41)]
        path = write_avro(tmp_path / "e.avro", PLAIN | unused, rows, sync_interval=60)
        for size in (1, 300):
            read = read_events(path, split_bytes=size)
            assert [reward for _, reward, _ in read.events] == [i for i in range(1, 41) if i % 9]
            assert read.faults == [("missing_arm", i) for i in (9, 18, 27, 36)]

    def test_damage_inside_a_block_never_crashes(self, tmp_path, unused, lifting):
        fields = PLAIN | unused | {"note": (["null", "string"], "é"), "kind": AVRO_TYPES[6]["arm"]}
        data, draw = write_avro(tmp_path / "e.avro", fields).read_bytes(), random.Random(0)
        start, refused = data.index(data[-16:]) + 16, 0
        for _ in range(60):
            at = draw.randrange(start, len(data) - 16)
            noise = draw.choice([draw.randbytes(2), b"\xfe\xff\xff\xff\xff\xff\x7f", b"\xff" * 12, b"\x01"])
            try:
                read_events(saved(tmp_path / "bad.avro", data[:at] + noise + data[at + len(noise) :]))
            except LinUCBError as error:
                refused += "bad.avro" in str(error)
        assert refused > 20


def test_avro_arrays_in_blocks_with_byte_sizes(tmp_path, lifting):
    """Java's blocking encoder writes an array as runs with a negative count and a size."""

    def encoded(kind, value):
        fastavro.schemaless_writer(buffer := io.BytesIO(), kind, value)
        return buffer.getvalue()

    runs = b"".join(encoded("long", -1) + encoded("long", 8) + encoded("double", x) for x in (0.5, 2.0))
    record = encoded("string", "a") + encoded("double", 1.5) + runs + b"\0"
    header = write_avro(tmp_path / "e.avro", PLAIN, []).read_bytes()
    block = encoded("long", 2) + encoded("long", 2 * len(record)) + record * 2 + header[-16:]
    assert read_events(saved(tmp_path / "e.avro", header + block)).events == [EVENT] * 2


@pytest.mark.parametrize("codec", ["null", "deflate", "snappy", "zstandard", "bzip2", "xz"])
def test_avro_codecs(tmp_path, codec):
    assert read_events(write_avro(tmp_path / "e.avro", PLAIN, codec=codec)).events == [EVENT] * 3


@pytest.mark.parametrize("codec", ["none", "snappy", "gzip", "zstd", "lz4", "brotli"])
def test_parquet_codecs(tmp_path, codec):
    assert (
        read_events(write_parquet(tmp_path / f"e.{codec}.parquet", compression=codec)).events == [EVENT] * 3
    )


def thrice(value, kind=None):
    return pa.array([value] * 3, kind)


PARQUET_TYPES = [
    {"arm": thrice("a").dictionary_encode(), "reward": thrice(1.5, pa.float32())},
    {"arm": thrice(b"a"), "reward": thrice(1.5).cast(pa.float16())},
    {"reward": thrice(Decimal("1.5"), pa.decimal128(38, 9))},
    {"reward": thrice(Decimal("1.5"), pa.decimal256(76, 38))},
    {"context": thrice([0.5, 2], pa.list_(pa.float32()))},
    {"context": thrice([0.5, 2], pa.list_(pa.float64(), 2))},
    {"context": thrice([Decimal("0.5"), Decimal(2)], pa.large_list(pa.decimal128(4, 2)))},
    {"tags": thrice([("k", 1)], pa.map_(pa.string(), pa.int32())), "at": thrice({"x": 1, "y": [{"z": "é"}]})},
    {"counts": thrice([(1, 2)], pa.map_(pa.int32(), pa.int32())), "nothing": thrice(None)},
    {"id": thrice(UUID(int=1).bytes, pa.uuid()), "doc": thrice('{"a": 1}', pa.json_())},
    {"clock": thrice(time(1, 2)), "stay": thrice(timedelta(1)), "day": thrice(date(2024, 3, 1))},
    {
        "*": thrice(1),
        "^a.*$": thrice(2**64 - 1, pa.uint64()),
        "": thrice(b"\xff"),
        "tiny": thrice(1, pa.int8()),
    },
    {"until": thrice(2**62, pa.timestamp("us")), "local": thrice(WHEN, pa.timestamp("ns", "+05:30"))},
    {"huge": thrice([{"n": Decimal(10**40)}], pa.list_(pa.struct({"n": pa.decimal256(76, 0)})))},
]


@pytest.mark.parametrize("columns", PARQUET_TYPES)
@pytest.mark.parametrize("from_arrow", [True, False])
def test_parquet_types(tmp_path, columns, from_arrow):
    path = write_parquet(tmp_path / "e.parquet", columns, store_schema=from_arrow)
    assert read_events(path).events == [EVENT] * 3
    assert [list(record) for record in tables([path])[0].to_records()] == [list(PLAIN | columns)] * 3


@pytest.mark.parametrize(
    "kind, options",
    [
        (pa.timestamp("ns"), {"use_deprecated_int96_timestamps": True, "store_schema": False}),
        (pa.timestamp("ms", "UTC"), {}),
        (pa.timestamp("us", "America/New_York"), {}),
        (pa.timestamp("ns", "+05:30"), {}),
    ],
)
def test_parquet_times(tmp_path, kind, options):
    path = write_parquet(tmp_path / "e.parquet", {"timestamp": thrice(WHEN, kind)}, **options)
    assert read_events(path).times == [WHEN.timestamp()] * 3


def test_parquet_splits_and_positions(tmp_path):
    columns = {"context": [[0.5, 2], None, [3, 4]], "timestamp": pa.array([2**62, 0, 0], pa.timestamp("ms"))}
    read = read_events(write_parquet(tmp_path / "e.parquet", columns, row_group_size=1), split_bytes=1)
    assert (read.events, read.faults) == (
        [("a", 1.5, [3, 4])],
        [("future_timestamp", 1), ("missing_value", 2)],
    )


def test_a_folder_as_spark_leaves_it(tmp_path):
    write_avro(tmp_path / "part-0.avro", PLAIN, [])
    pq.write_table(pa.table({"arm": pa.array([], pa.string())}), tmp_path / "part-1.snappy.parquet")
    write_avro(tmp_path / "part-2.avro", dict(reversed(PLAIN.items())) | {"new": ("long", 1)})
    write_avro(tmp_path / "part-3.avro", PLAIN | {"note": ("string", "linucb.format")})
    for name in ("_SUCCESS", ".part-2.avro.crc", "_temporary/0/part-9.avro", "_committed_1"):
        saved(tmp_path / name, "not data")
    saved(tmp_path / "day=1" / "part-4.avro", "")
    write_parquet(tmp_path / "day=1" / "part-5.parquet")
    assert read_events(tmp_path).events == [EVENT] * 9


@pytest.mark.parametrize("name", ["e.avro", "e.parquet"])
def test_a_file_that_is_cut_short_or_of_another_format_is_refused(tmp_path, name):
    path = tmp_path / name
    data = (write_avro(path, PLAIN) if name == "e.avro" else write_parquet(path)).read_bytes()
    for damaged in (data[:3], data[:50], data[:-20], data[:-1], b"arm,reward\na,1\n" * 9):
        with pytest.raises(LinUCBError, match=f"{name} is cut short, damaged or not a"):
            read_events(saved(path, damaged))


def test_parquet_page_checksums_are_verified(tmp_path):
    path = write_parquet(
        tmp_path / "e.parquet", {"arm": thrice("shoe")}, compression="none", write_page_checksum=True
    )
    with pytest.raises(LinUCBError, match="damaged"):
        read_events(saved(path, path.read_bytes().replace(b"shoe", b"shop", 1)))


def test_an_avro_record_past_the_size_limit_is_refused(tmp_path):
    rows = [{}] * 500 + [{"arm": "x" * 2**24 + "x"}]
    read = read_events(write_avro(tmp_path / "e.avro", PLAIN, rows, codec="zstandard"))
    assert (len(read.events), read.faults) == (500, [("record_too_large", 501)])
