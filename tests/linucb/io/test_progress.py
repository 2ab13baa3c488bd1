"""The one rule for what has been learned already, without a pipeline."""

import pytest

from linucb.errors import LinUCBError
from linucb.features.encoder import Encoder
from linucb.features.settings import Settings
from linucb.io import progress
from linucb.io.in_memory import Loader
from linucb.io.kinds import EventKind
from linucb.io.options import Reading
from linucb.io.reader import Log, Reader
from tests.files import write
from tests.support import random_events

EVENTS = random_events(200)
IDS = [event["event_id"] for event in EVENTS]
START = EVENTS[0]["timestamp"]
KINDS = ["jsonl", "jsonl.gz", "csv", "avro", "parquet"]
SETTINGS = Settings(Encoder.of(context=3))


def read(path, known, splits=None, **options):
    """The ids that are new, from the first so many small splits. The progress joins what is `known`."""
    reading, ids = Reading(**options), []
    for split in progress.unread(progress.examine(str(path), reading, 4096), known, reading)[:splits]:
        *parts, reached = Reader(EventKind(with_ids=True), SETTINGS, reading).read(split)
        ids += [id_ for part in parts if part.block for id_ in part.block.ids]
        known.append(reached)
    return ids


@pytest.mark.parametrize("name", ["log", "renamed"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_log_that_grows_yields_each_row_once(tmp_path, kind, name):
    known = []
    assert read(write(tmp_path / f"log.{kind}", EVENTS[:20]), known) == IDS[:20]
    for before, after in ((20, 20), (20, 100), (100, 101), (101, 200), (200, 200)):
        assert read(write(tmp_path / f"{name}.{kind}", EVENTS[:after]), known) == IDS[before:after]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "events",
    [EVENTS[:80] + EVENTS[81:], [*EVENTS[:80], EVENTS[-1], *EVENTS[80:-1]], EVENTS[:90]],
    ids=["deleted", "inserted", "cut"],
)
def test_a_log_whose_rows_have_moved_is_refused_under_any_name(tmp_path, kind, events):
    known = []
    read(write(tmp_path / f"log.{kind}", EVENTS[:100]), known)
    for name in ("log", "other"):
        with pytest.raises(LinUCBError, match="has changed"):
            read(write(tmp_path / f"{name}.{kind}", events), known)


def test_a_log_that_is_saved_anew_with_other_line_ends_and_more_rows_yields_those(tmp_path):
    known, log = [], tmp_path / "log.csv"
    read(write(log, EVENTS[:100]), known)
    log.write_bytes(write(log, EVENTS).read_bytes().replace(b"\n", b"\r\n"))
    assert read(log, known) == IDS[100:]


def test_another_log_under_the_same_name_and_title_is_new(tmp_path):
    known, log = [], tmp_path / "today.csv"
    for part in (slice(100), slice(100, 200)):
        log.write_text("Clicks\n" + write(log, EVENTS[part]).read_text())
        assert read(log, known, skip_lines=1) == IDS[part]


@pytest.mark.parametrize("kind", ["jsonl", "csv"])
def test_a_file_that_was_read_in_part_goes_on_from_there(tmp_path, kind):
    known, log = [], write(tmp_path / f"log.{kind}", EVENTS)
    first = read(log, known, splits=2)
    assert 0 < len(first) < 200 and first + read(log, known) == IDS


def test_ranges_of_time_add_up_while_the_log_grows(tmp_path):
    known, log = [], write(tmp_path / "log.jsonl", EVENTS[:100])
    assert read(log, known, until=START + 40) == IDS[:40]
    assert read(log, known, since=START + 70) == IDS[70:100]
    assert read(write(log, EVENTS), known, since=START + 20) == IDS[40:70] + IDS[100:]
    assert read(log, known) == []


def test_an_event_without_a_time_was_in_no_range(tmp_path):
    known, log = [], write(tmp_path / "log.jsonl", [EVENTS[0], EVENTS[1] | {"timestamp": None}])
    assert (read(log, known, until=START + 5), read(log, known)) == (IDS[:1], IDS[1:2])


def test_a_last_line_that_was_broken_off_is_read_once_it_is_whole(tmp_path):
    known, log = [], write(tmp_path / "log.jsonl", EVENTS[:10])
    whole = log.read_bytes()
    log.write_bytes(whole[:-20])
    assert (read(log, known), read(log, known)) == (IDS[:9], [])
    log.write_bytes(whole)
    assert read(log, known) == IDS[9:10]


@pytest.mark.parametrize("kind", KINDS)
def test_a_log_beside_an_earlier_copy_of_itself_counts_once(tmp_path, kind):
    write(tmp_path / f"log.{kind}", EVENTS), write(tmp_path / f"old.{kind}", EVENTS[:50])
    blocks, _ = Loader().load(Log(tmp_path, EventKind(with_ids=True), Reading()), SETTINGS)
    assert sorted(id_ for block in blocks for id_ in block.ids) == sorted(IDS)
