"""CSV and JSON Lines as people and their programs save them."""

import gzip
import json
import os
import random
from dataclasses import replace

import pytest

from linucb.data.limits import MAX_RECORD_BYTES
from linucb.errors import LinUCBError, UsageError
from linucb.io import files
from linucb.io.formats import text
from linucb.io.formats.spill import Spill
from linucb.io.options import Reading
from tests.linucb.io.reading import read_events, saved, splits, tables
from tests.support import write_jsonl

CLEAN = "arm,reward,age\n007,1,31.5\ncafé,0,-2\n"
EVENTS = [("007", 1.0, [31.5]), ("café", 0.0, [-2.0])]
MARCH_1 = 1709251200
GOOD = '{"arm": "a", "reward": 1, "context": [1, 2]}\n'


@pytest.mark.parametrize(
    "content, options",
    [
        (CLEAN, {}),
        ("\ufeff" + CLEAN, {}),
        (CLEAN.replace("\n", "\r\n"), {}),
        (CLEAN.replace("\n", "\r"), {}),
        (CLEAN.rstrip(), {}),
        (CLEAN.replace("arm,reward,age", " ARM , Reward,Age "), {}),
        (CLEAN.replace(",", ", "), {}),
        (CLEAN.replace("\n", ",\n"), {}),
        ("\n\n" + CLEAN.replace("\n", "\n\n,,\n  \n"), {}),
        ('"arm","reward","age"\n"007", "1","31.5"\n"café" ,"0","-2"\n', {}),
        ('arm,reward,age,note\n007,1,31.5,"a,\n""b"""\ncafé,0,-2,5" nail\n', {}),
        ("arm,reward,age\n007,TRUE,3.15E+01\ncafé,false,-2.\n", {}),
        ("arm;reward;age\n007;1;31,5\ncafé;0;-2\n", {"delimiter": ";", "decimal": ","}),
        (CLEAN.replace(",", "\t"), {"delimiter": "\t"}),
        ("arm;reward;age\n007;1;31,5\ncafé;0;-2\n", {}),
        ("arm;reward;age;price, net\n007;1;31.5;1\ncafé;0;-2;2\n", {}),
        *((CLEAN.replace(",", sign), {}) for sign in ";\t|\x01"),
        ("sep=:\r\n" + CLEAN.replace(",", ":"), {}),
        ('\ufeff"sep=,",,\n' + CLEAN, {}),
        ("Sales in March,,\nExported,2024-04-01,\n,,\n" + CLEAN, {}),
        ("Sales, March\n\n" + CLEAN.replace(",", ";").replace(".", ","), {}),
        (CLEAN.partition("\n")[2], {"columns": ["arm", "reward", "age"]}),
        (CLEAN.partition("\n")[2].replace(",", "\x01"), {"columns": ["arm", "reward", "age"]}),
        (CLEAN, {"columns": ["arm", "reward", "age"]}),
        ("a,b,c\n" + CLEAN.partition("\n")[2], {"columns": ["arm", "reward", "age"], "skip_lines": 1}),
        ("arm,reward,age\n007,t,31.5\ncafé,No,-2\n", {}),
        (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
        (CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
        ('Sales, "Q1\n\n' + CLEAN, {"skip_lines": 1}),
    ],
)
def test_a_csv_file_saved_another_way_gives_the_same_events(tmp_path, content, options):
    read = read_events(saved(tmp_path / "e.csv", content), features=["age"], **options)
    assert (read.events, read.rejected) == (EVENTS, [])


@pytest.mark.parametrize(
    "content, cure",
    [
        (CLEAN.replace(",", ":"), "--delimiter"),
        ("Sales,in,March\n" + CLEAN, "--skip-lines"),
        (CLEAN.partition("\n")[2], "--columns"),
        (CLEAN.encode("utf-16"), "--encoding"),
        (CLEAN.encode("utf-16-le"), "--encoding"),
        ("arm,reward,age,age\na,1,2,3\n", "'age' 2 times"),
        (",".join(map(str, range(20_001))), "limit is 20,000"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_file_that_cannot_be_read_names_the_cure(tmp_path, content, cure):
    with pytest.raises(LinUCBError, match=cure):
        read_events(saved(tmp_path / "e.csv", content), features=["age"])


@pytest.mark.parametrize(
    "line, reason, said",
    [
        (b'a,1,"31,5",', "not_a_number", "--decimal"),
        (b"a,1,1_000,", "not_a_number", "1_000"),
        (b"a,1,#N/A,", "not_a_number", "#N/A"),
        (b"a,1,NaN,", "not_finite", "age"),
        (b"a,1e400,1,", "not_finite", "reward"),
        (b"a,1,,", "missing_value", "age"),
        (b",1,2,", "missing_arm", "arm"),
        (b"a,1,2,01/03/2024", "bad_timestamp", "--time-format"),
        (b"a,1,2,13/01/24", "bad_timestamp", "--time-format"),
        (b"a,1,2,March 2024", "bad_timestamp", "--time-format"),
        (b"a,1,2,1 Mar 2024 10:00 CST", "bad_timestamp", "--time-format"),
        (b"a,1,2,1 Mar 2024 25:00", "bad_timestamp", "--time-format"),
        (b"a,1,2,1709251200000000000", "future_timestamp", "--time-unit ns"),
        (b"a,1,2,24-03-01T10:00:00", "bad_timestamp", "--time-format"),
        (b"a,1,2,1709251200000", "future_timestamp", "--time-unit ms"),
        (b"caf\xe9,1,2,", "bad_encoding", "--encoding"),
        (b"a,1,2", "bad_csv", "3 fields"),
        (b"a,1,31,5,2024-03-01", "bad_csv", "5 fields"),
        (b'a,1,"2,', "bad_csv", "CSV"),
        (b'a,1,2,"', "bad_csv", "CSV"),
    ],
)
def test_a_bad_row_costs_only_itself(tmp_path, line, reason, said):
    content = b"arm,reward,age,timestamp\nx,1,2,\n\n" + line + b"\ny,0,3,\n"
    read = read_events(saved(tmp_path / "e.csv", content), features=["age"])
    assert read.events == [("x", 1, [2]), ("y", 0, [3])]
    assert read.faults == [(reason, 4)]
    assert said in read.rejected[0].message


def test_beside_a_decimal_comma_a_point_is_not_guessed(tmp_path):
    path = saved(tmp_path / "e.csv", "arm;reward;age\na;1;1.234\n")
    assert read_events(path, features=["age"], delimiter=";", decimal=",").faults == [("not_a_number", 2)]


@pytest.mark.parametrize(
    "value, options, seconds",
    [
        ("2024-03-01", {}, 0),
        ("2024-03-01 00:00:01.25", {}, 1.25),
        ("2024-03-01T00:01", {}, 60),
        ("2024-03-01T00:00:00Z", {}, 0),
        ("2024-03-01T05:30:00+05:30", {}, 0),
        ("2024-03-01 01:00:00+01", {}, 0),
        ("2024-03-01 00:00:02.5 UTC", {}, 2.5),
        (MARCH_1 + 0.5, {}, 0.5),
        (MARCH_1 * 1000 + 1, {"time_unit": "ms"}, 0.001),
        (MARCH_1 * 10**6 + 1, {"time_unit": "us"}, 1e-6),
        (MARCH_1 * 10**9 + 5000, {"time_unit": "ns"}, 5e-6),
        ("2024-03-01T00:00:00.000002000Z", {}, 2e-6),
        ("2024/03/01", {}, 0),
        ("1 Mar 2024", {}, 0),
        ("01-MAR-2024 00:00:01.5", {}, 1.5),
        ("March 1 2024 1:00 PM", {}, 13 * 3600),
        ("3/3/2024 12:01:00 AM", {}, 2 * 86400 + 60),
        ("13.03.2024", {}, 12 * 86400),
        ("3/13/2024 0:00", {}, 12 * 86400),
        ("Fri Mar 01 00:00:00 UTC 2024", {}, 0),
        ("Fri Mar 01 2024 01:00:00 GMT+0100 (Central European Standard Time)", {}, 0),
        ("2024-02-29 16:00:00.000 -0800", {}, 0),
        ("01/03/2024 00:02", {"time_format": "%d/%m/%Y %H:%M"}, 120),
        (20240301, {"time_format": "%Y%m%d"}, 0),
    ],
)
def test_times(tmp_path, value, options, seconds):
    as_csv = saved(tmp_path / "e.csv", f"arm,reward,age,timestamp\na,1,2,{value}\n")
    as_json = write_jsonl(tmp_path / "e.jsonl", [{"arm": "a", "reward": 1, "age": 2, "timestamp": value}])
    read = read_events([as_csv, as_json], features=["age"], **options)
    assert read.times == pytest.approx([MARCH_1 + seconds] * 2, abs=3e-7)
    assert read.warnings == []


@pytest.mark.parametrize("value, unit", [(45352.4, "s"), (20240301, "s"), (MARCH_1, "ms")])
def test_numbers_that_land_in_1970_get_a_warning(tmp_path, value, unit):
    path = saved(tmp_path / "e.csv", f"arm,reward,age,timestamp\na,1,2,{value}\n")
    (warning,) = read_events(path, features=["age"], time_unit=unit).warnings
    assert "1970" in warning


@pytest.mark.parametrize("pattern", ["dd/mm/yyyy", "%d/%d", "%Q"])
def test_a_time_format_is_checked_at_once(tmp_path, pattern):
    with pytest.raises(UsageError, match="strptime"):
        read_events(tmp_path, time_format=pattern)


def nested(levels):
    return '{"x": ' + "[" * (levels - 1) + "]" * (levels - 1) + ', "y": []}'


@pytest.mark.parametrize(
    "line, reason",
    [
        ('{"arm": "a", "reward": NaN, "context": [1, 2]}', "not_finite"),
        ('{"arm": "a", "reward": 1, "context": [1, Infinity]}', "not_finite"),
        ('{"arm": "a", "reward": 1, "context": [1, null]}', "missing_value"),
        ('{"arm": "a", "reward": 1, "context": [1, "x"]}', "not_a_number"),
        ('{"arm": "a", "reward": 1, "context": [[1], [2]]}', "not_a_number"),
        ('{"arm": "a", "reward": 1, "context": [1]}', "wrong_length"),
        ('{"arm": "a", "reward": 1, "context": {"a": 1, "b": 2}}', "wrong_type"),
        ('{"arm": "a", "reward": 1, "context": "' + "[" * 1000 + "]" * 1000 + '"}', "bad_json"),
        ('{"arm": ["a"], "reward": 1, "context": [1, 2]}', "wrong_type"),
        ('{"arm": "a", "reward": 1, "context": [1, 2], "weight": -1}', "negative_weight"),
        ('{"arm": "a", "context": [1, 2]}', "missing_value"),
        ('{"arm": "\\ud800", "reward": 1, "context": [1, 2]}', "bad_json"),
        ("{}", "missing_arm"),
        ('{"": 1, "*": 2, "\\u0000": 3}', "missing_arm"),
        ('{"arm": "a", "rew', "bad_json"),
        ("[1, 2]", "bad_json"),
        (nested(250), "missing_arm"),
        (nested(251), "bad_json"),
        (nested(100_000), "bad_json"),
    ],
    ids=lambda value: value[:60],
)
def test_a_bad_line_costs_only_itself(tmp_path, line, reason):
    read = read_events(saved(tmp_path / "e.jsonl", "\ufeff" + GOOD + "\r\n" + line + "\n" + GOOD.rstrip()))
    assert read.events == [("a", 1, [1, 2])] * 2
    assert read.faults == [(reason, 3)]


def test_json_values_of_several_types_keep_their_meaning(tmp_path):
    rows = [(7, True, "2"), ("007", "0.5", None), (7.0, 2, 3), (2**63, 0, ""), ("a", 0, float("nan"))]
    records = [
        {"arm": arm, "reward": reward, "weight": weight, "context": [True, 2]} for arm, reward, weight in rows
    ]
    read = read_events(write_jsonl(tmp_path / "e.jsonl", records))
    assert read.events == [(arm, r, [1, 2]) for arm, r in [("7", 1), ("007", 0.5), ("7", 2), (str(2**63), 0)]]
    assert (read.weights, read.faults) == ([2, 1, 3, 1], [("not_finite", 5)])


def test_a_json_array_is_told_apart_from_json_lines(tmp_path):
    with pytest.raises(LinUCBError, match="JSON Lines"):
        read_events(saved(tmp_path / "e.json", json.dumps([json.loads(GOOD)], indent=2)))


def test_records_with_fields_of_their_own_do_not_make_a_square_table(tmp_path):
    path = write_jsonl(tmp_path / "e.jsonl", [{f"user{i}": 1} for i in range(2500)])
    found = tables([path])
    assert sum(map(len, found)) == 2500
    assert sum(len(table) * len(table.columns) for table in found) < 2500 * 200


@pytest.mark.parametrize(
    "name, head, line", [("e.jsonl", "", GOOD), ("e.csv", "arm,reward,context\n", 'a,1,"[1,2]"\n')]
)
def test_a_record_past_the_size_limit_is_rejected_unread(tmp_path, name, head, line):
    read = read_events(saved(tmp_path / name, head + line + "x" * (MAX_RECORD_BYTES + 1) + "\n" + line))
    assert read.events == [("a", 1, [1, 2])] * 2
    assert read.faults == [("record_too_large", 2 + bool(head))]
    assert len(read.rejected[0].to_line()) < 1000


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("size", [1, 23, 200])
def test_splits_and_chunks_may_fall_anywhere(tmp_path, monkeypatch, newline, size):
    draw = random.Random(size)
    rows, numbers, lines = [], [], ["", "arm,reward,age"]
    for i in range(30):
        arm = draw.choice(["é", "a,b", "two\nlines", 'say "hi"\n\nthen'])
        numbers.append("\n".join(lines).count("\n") + 2)
        rows.append((arm, 1, [i]))
        lines += ['"{}",1,{}'.format(arm.replace('"', '""'), i), *[""] * (i % 7 == 0)]
    path = saved(tmp_path / "e.csv", "\n".join(lines).replace("\n", newline))
    for chunk, split in ((2**21, size), (size, 2**26)):
        monkeypatch.setattr(text, "_CHUNK_CHARACTERS", chunk)
        assert read_events(path, features=["age"], split_bytes=split).events == rows
        assert [n for table in tables([path], split_bytes=split) for n in table.positions] == numbers


def test_json_lines_keep_their_numbers_across_splits(tmp_path):
    read = read_events(saved(tmp_path / "e.jsonl", (GOOD + "\nbroken\r\n") * 5), split_bytes=10)
    assert (len(read.events), read.faults) == (5, [("bad_json", line) for line in (3, 6, 9, 12, 15)])


def test_gzip_whole_joined_and_cut_short(tmp_path):
    packed = gzip.compress(GOOD.encode() * 3)
    assert len(read_events(saved(tmp_path / "e.JSONL.GZ", packed * 2)).events) == 6
    for damaged in (packed[:-9], GOOD.encode(), packed[:12] + b"\xff" * 5 + packed[17:]):
        with pytest.raises(LinUCBError, match=r"bad\.jsonl\.gz"):
            read_events(saved(tmp_path / "bad.jsonl.gz", damaged))


def test_a_file_name_need_not_be_utf8(tmp_path):
    read = read_events(saved(tmp_path / os.fsdecode(b"caf\xe9.jsonl"), GOOD + "broken\n"))
    assert read.rejected[0].source.endswith("caf\\xe9.jsonl:2")


@pytest.mark.parametrize(
    "odd", [{}, {"arm": 7}, {"x": "2"}, {"n": 0.5}, {"n": 2**60}, {"more": 1}, {"v": [1, None]}]
)
def test_a_long_json_file_is_read_as_its_lines_would_be(tmp_path, monkeypatch, odd):
    records = [
        {"arm": f"é\\{i % 3}", "x": i / 7, "n": i, "v": [i, 2], "on": True, "w": 1.0} for i in range(400)
    ]
    records[5] = {"arm": None, "n": 3}
    records[9] |= odd
    path = write_jsonl(tmp_path / "e.jsonl", records)
    (quick,) = tables([path])
    monkeypatch.setattr("linucb.io.formats.jsonl._WORTH_AT_ONCE", 1000)
    (slow,) = tables([path])
    assert (list(quick.records), list(quick.positions)) == (records, list(range(1, 401)))
    assert (quick.frame.schema, quick.frame.rows()) == (slow.frame.schema, slow.frame.rows())
    assert odd or not isinstance(quick.records, list)


def test_a_late_category_counts_only_if_its_event_is_accepted(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "_CHUNK_CHARACTERS", 50)
    filler = "a,1,old\n" * 30
    path = saved(tmp_path / "e.csv", f"arm,reward,kind\n{filler}a,x,bad\n{filler}a,1,new\n{filler}")
    assert read_events(path, categorical=["kind"]).settings.encoder.names == ["kind=new", "kind=old"]


def test_a_first_pass_keeps_its_frames_for_the_second_and_no_longer(tmp_path, monkeypatch):
    monkeypatch.setattr("linucb.io.formats.jsonl._spill", spill := Spill())
    paths = [write_jsonl(tmp_path / f"{x}.jsonl", [{"x": x}] * 400) for x in (1, 2)]
    for again in (True, False):
        found = [next(files.read(replace(one, again=again), Reading())) for one in splits(paths, Reading())]
        assert [table.frame["x"].to_list() for table in found] == [[1] * 400, [2] * 400]
        assert (len(spill._places), spill._file is None) == (2 * again, not again)


@pytest.mark.parametrize(
    "odd", ["a,,1", "", ",,", "a,1", "a,1\na,1,2,3", "a,1\na,1,2,", "#a,1,2", " é ,1,NULL"]
)
@pytest.mark.parametrize("place", [0, 700, 1500])
def test_a_long_csv_file_is_read_as_a_short_one_would_be(tmp_path, monkeypatch, odd, place):
    lines = ["007,1,2"] * 1500
    path = saved(tmp_path / "e.csv", "\n".join(["arm,reward,x", *lines[:place], odd, *lines[place:], ""]))
    (quick,) = tables([path])
    monkeypatch.setattr("linucb.io.formats.csv._WORTH_POLARS", 10**6)
    (slow,) = tables([path])
    assert (quick.frame.rows(), quick.broken) == (slow.frame.rows(), slow.broken)
    assert list(quick.positions) == list(slow.positions)
