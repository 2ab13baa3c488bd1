"""A watched folder over months, without a pipeline: what a poll costs, and what is kept of deleted files."""

import json
import sqlite3
from contextlib import closing

import pytest

from linucb.data.inputs import Input
from linucb.data.times import END_OF_TIME, SECOND, now
from linucb.features.encoder import Encoder
from linucb.features.settings import Settings
from linucb.io import storage
from linucb.io.options import Reading
from linucb.io.reader import EVENTS, stream_readers
from linucb.stream.checkpoint import open_checkpoint
from linucb.stream.inbox import Inbox

HOUR = 3600 * SECOND
HEADER = "event_id,timestamp,arm,context,note\n"


def lines(first, count, kind="jsonl"):
    def line(n):
        record = {"event_id": str(n), "timestamp": n, "arm": "a", "context": [1], "note": "x" * 200}
        return json.dumps(record) if kind == "jsonl" else ",".join(map(str, record.values()))

    return "".join(line(n) + "\n" for n in range(first, first + count))


def append(path, text):
    with open(path, "a") as file:
        file.write(text)


class Watched:
    """Polls as the stream's loop does, and keeps the id of each decision that comes."""

    def __init__(self, folder, checkpoint):
        self.folder, self.checkpoint, self.ahead, self.ids = folder, checkpoint, 0, []
        self.restart()

    def restart(self):
        reader = stream_readers(Settings(Encoder.of(context=1)), Reading(), joining=True)[EVENTS]
        self.inbox = Inbox(EVENTS, str(self.folder), [], reader, self.checkpoint, self.clock, HOUR, True)

    def clock(self):
        return now() + self.ahead

    def take(self):
        self.ids += [int(id_) for part in self.inbox.take() if part.block for id_ in part.block.ids]

    def poll(self, path=None):
        self.inbox.notice([str(path or self.folder)])
        while True:
            self.inbox.examine()
            while self.inbox.earliest_unread() != END_OF_TIME:
                self.take()
            if not self.inbox.unexamined:
                return self.checkpoint.commit()

    def wait(self, hours):
        for step in (HOUR // 10, hours * HOUR):  # first to see what has gone
            self.ahead += step
            self.poll()


@pytest.fixture
def watched(tmp_path):
    (tmp_path / "events").mkdir()
    with open_checkpoint(str(tmp_path / "model")) as checkpoint:
        yield Watched(tmp_path / "events", checkpoint)


@pytest.fixture
def bytes_read(monkeypatch):
    """For each time that a file was opened, how much was read."""
    counts = []

    def open_file(path):
        counts.append(0)
        file = open(path, "rb")  # noqa: SIM115
        real, place = file.read, len(counts) - 1

        def read(size=-1):
            counts[place] += len(data := real(size))
            return data

        file.read = read
        return file

    monkeypatch.setattr(storage, "open_file", open_file)
    return counts


@pytest.mark.parametrize("kind", ["jsonl", "csv"])
def test_an_append_costs_the_same_however_long_the_file_is(watched, bytes_read, kind):
    (log := watched.folder / f"log.{kind}").write_text(HEADER if kind == "csv" else "")
    costs, count = [], 0
    for bulk in (1000, 30_000):
        append(log, lines(count, bulk, kind))
        watched.poll(log)
        bytes_read.clear()
        more = lines(count + bulk, 20, kind)
        for start in range(0, len(more), step := len(more) // 7 + 1):  # most pieces end inside a line
            append(log, more[start : start + step])
            watched.poll(log)
        costs.append(sum(bytes_read))
        count += bulk + 20
    assert watched.ids == list(range(count))
    assert 0 < costs[1] < 1.1 * costs[0]
    # What was worked out piece by piece is what a fresh look finds, under another name too.
    log.rename(log := log.with_stem("rotated"))
    append(log, lines(count, 5, kind))
    watched.restart()
    watched.poll()
    assert watched.ids == list(range(count + 5))


@pytest.mark.slow
def test_an_append_costs_the_same_however_many_files_were_learned(watched, bytes_read):
    log, costs, steps = watched.folder / "log.jsonl", [], []
    log.write_text(lines(0, 100))
    for first, last in ((1, 2), (2, 300)):
        for number in range(first, last):
            (watched.folder / f"{number}.jsonl").write_text(lines(1000 * number, 1))
        watched.poll()
        bytes_read.clear()
        database = watched.checkpoint.commit.__self__
        database.set_progress_handler(lambda: steps.append(1), 1)
        append(log, lines(100 + first, 1))
        watched.poll(log)
        database.set_progress_handler(None, 1)
        costs.append((len(bytes_read), len(steps)))
        steps.clear()
    assert costs[1][0] == costs[0][0] and 0 < costs[1][1] < 1.2 * costs[0][1]
    assert len(watched.ids) == len(set(watched.ids)) == 401


def test_a_backlog_that_grows_while_it_is_read_is_examined_once(watched, bytes_read, monkeypatch):
    monkeypatch.setattr("linucb.stream.inbox._SPLIT_BYTES", 2**18)
    (log := watched.folder / "log.jsonl").write_text(lines(0, 20_000))
    for turn in range(15):
        watched.inbox.notice([str(log)])
        watched.inbox.examine()
        watched.take()
        append(log, lines(20_000 + turn, 1))
    watched.poll()
    assert watched.ids == list(range(20_015))
    assert sum(bytes_read) < 5 * log.stat().st_size  # to plan, to hash, for its times, and to learn


def test_a_followed_file_that_is_replaced_by_a_longer_log_is_read_from_its_start(watched):
    (log := watched.folder / "log.jsonl").write_text(lines(100, 50))
    watched.poll()
    log.write_text(lines(200, 80))
    watched.poll()
    assert watched.ids == [*range(100, 150), *range(200, 280)]


def rows(tmp_path):
    with closing(sqlite3.connect(tmp_path / "model.state" / "checkpoint.sqlite")) as database:
        return [database.execute(f"SELECT count(*) FROM {t}").fetchone()[0] for t in ("files", "contents")]


@pytest.fixture
def few_remembered(monkeypatch):
    monkeypatch.setattr("linucb.stream.checkpoint._REMEMBERED_FILES", 3)


def test_deleted_files_are_forgotten_and_those_that_stay_are_not(watched, tmp_path, few_remembered):
    elsewhere = Input("/history.csv", 9, "digest", "head", 2)
    watched.checkpoint.inherit(EVENTS, [elsewhere])
    (kept := watched.folder / "kept.jsonl").write_text(lines(0, 10))
    for day in range(4):
        for number in range(10 * day + 1, 10 * day + 11):
            (rolling := watched.folder / f"{number}.jsonl").write_text(lines(10 * number, 10))
            watched.poll()
            rolling.unlink()
        kept = kept.rename(kept.with_stem(f"kept{day}"))
        watched.wait(25)
        watched.restart()
        assert rows(tmp_path) == [1, 5]
    append(kept, lines(410, 1))
    watched.poll()
    assert watched.ids == list(range(411))
    assert elsewhere in watched.checkpoint.newest_progress(EVENTS, 100)


@pytest.mark.parametrize(("hours", "again"), [(23, 0), (25, 7)])
def test_a_file_that_comes_back_is_new_only_after_a_day_and_many_later_deletions(
    watched, few_remembered, hours, again
):
    for number in range(10):
        (watched.folder / f"{number}.jsonl").write_text(lines(number, 1))
        watched.poll()
    away = watched.folder.rename(watched.folder.with_name("away"))
    watched.wait(hours)
    away.rename(watched.folder)
    watched.poll()
    assert sorted(watched.ids) == sorted([*range(10), *range(again)])
