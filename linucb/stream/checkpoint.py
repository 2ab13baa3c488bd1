"""What a folder stream keeps on disk, since the DirectRunner's own state dies with the process.

One SQLite transaction holds all that a micro-batch changed: how far each file is read, the open joins and
the arms. So after a kill the stream finds itself exactly at the end of some micro-batch.
"""

import json
import sqlite3
from base64 import b64decode, b64encode
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from itertools import compress
from pathlib import Path
from typing import Any

import filelock

from linucb.data.events import Events
from linucb.data.inputs import Input
from linucb.data.times import END_OF_TIME, SECOND, as_duration, now
from linucb.errors import LinUCBError
from linucb.io import storage
from linucb.io.atomic import writing
from linucb.io.store import KEPT_BYTES, History
from linucb.join.open_joins import BAGS, OpenJoins
from linucb.join.rules import DEFAULT_WAIT, JoinRules
from linucb.model.snapshot import Snapshot

# Each leads from one version to the next. A file's `head` is the group of its progress. Progress is `used`
# unless all its records were rejected, and `gone` says since when no file of its group has been there.
_MIGRATIONS = (
    """
    CREATE TABLE IF NOT EXISTS facts (name TEXT PRIMARY KEY, value TEXT);
    CREATE TABLE IF NOT EXISTS arms (arm TEXT PRIMARY KEY, snapshot BLOB);
    CREATE TABLE IF NOT EXISTS joins (bag TEXT, value BLOB);
    CREATE INDEX IF NOT EXISTS joins_by_bag ON joins (bag);
    CREATE TABLE IF NOT EXISTS files (role TEXT, path BLOB, size INT, modified INT, PRIMARY KEY (role, path));
    CREATE TABLE IF NOT EXISTS contents (
        role TEXT, head TEXT, key TEXT, input TEXT, done INT, PRIMARY KEY (role, key)
    );
    CREATE INDEX IF NOT EXISTS contents_by_head ON contents (role, head);
    """,
    f"""
    ALTER TABLE files ADD head TEXT;
    ALTER TABLE contents ADD used INT DEFAULT 1;
    ALTER TABLE contents ADD gone INT DEFAULT {END_OF_TIME};
    DELETE FROM facts WHERE name = 'options';
    """,
)
_PRAGMAS = "page_size = 32768", "secure_delete = OFF", "journal_mode = WAL", "synchronous = FULL"
_REWOUND = {
    "joins": "1",
    **dict.fromkeys(("files", "contents"), "role != 'requests'"),
    "facts": "name IN ('settings', 'options', 'counts', 'clock', 'guard', "
    " 'newest events', 'newest rewards', "
    "'one spelling of ids')",
}
_OLDEST_SQLITE = 3, 24  # for ON CONFLICT
# A deleted file's progress is kept this long, and for ever while it is among the last so many.
_REMEMBERED_FOR, _REMEMBERED_FILES = 24 * 3600 * SECOND, 1000

_HAND_OVER_SECONDS = 300

Stamp = tuple[int, int]  # a file's size and time of change
UNREAD = -1, 0


class _Bag:
    def __init__(self, database: sqlite3.Connection, name: str) -> None:
        self._database, self._name = database, name

    def add(self, value: bytes) -> None:
        self._database.execute("INSERT INTO joins VALUES (?, ?)", (self._name, value))

    def read(self) -> Iterable[bytes]:
        return [value for (value,) in self._select("value")]

    def discard_marked(self, marks: Iterable[bool]) -> None:
        """A mark for each value, in the order of `read`."""
        marked = compress(self._select("rowid"), marks)
        self._database.executemany("DELETE FROM joins WHERE rowid = ?", marked)

    def _select(self, column: str) -> list[Any]:
        query = f"SELECT {column} FROM joins WHERE bag = ? ORDER BY rowid"
        return self._database.execute(query, (self._name,)).fetchall()

    def clear(self) -> None:
        self._database.execute("DELETE FROM joins WHERE bag = ?", (self._name,))


class Checkpoint:
    """Changes count from `commit` on. One thread at a time may use it."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database, self._run, self.commit = database, database.execute, database.commit
        self.bags = {name: _Bag(database, name) for name in BAGS}

    def fact(self, name: str, default: Any = None) -> Any:
        row = self._run("SELECT value FROM facts WHERE name = ?", (name,)).fetchone()
        return default if row is None else json.loads(row[0])

    def set_fact(self, name: str, value: Any) -> None:
        self._run("REPLACE INTO facts VALUES (?, ?)", (name, json.dumps(value)))

    def snapshots(self) -> list[Snapshot]:
        return [Snapshot.from_bytes(data) for (data,) in self._run("SELECT snapshot FROM arms")]

    def store_snapshots(self, snapshots: Iterable[Snapshot], *, only: bool = False) -> None:
        if only:
            self._run("DELETE FROM arms")
        for snapshot in snapshots:
            if snapshot.expired:
                self._run("DELETE FROM arms WHERE arm = ?", (snapshot.arm,))
            else:
                self._run("REPLACE INTO arms VALUES (?, ?)", (snapshot.arm, snapshot.to_bytes()))

    def files(self, role: str) -> dict[str, Stamp]:
        rows = self._run("SELECT path, size, modified FROM files WHERE role = ?", (role,))
        return {json.loads(path): (size, modified) for path, size, modified in rows}

    def note_file(self, role: str, path: str, stamp: Stamp = UNREAD, group: str | None = None) -> None:
        """It has been read to its end with this stamp. Without a `group` it keeps the one it had."""
        self._run(
            "INSERT INTO files VALUES (?1, ?2, ?3, ?4, ?5) "
            "ON CONFLICT (role, path) DO UPDATE SET size = ?3, modified = ?4, head = coalesce(?5, head)",
            (role, json.dumps(path), *stamp, group),
        )

    def forget_file(self, role: str, path: str) -> None:
        """With its progress, if that is grouped by path."""
        self._run("DELETE FROM files WHERE role = ? AND path = ?", (role, json.dumps(path)))
        self._run("DELETE FROM contents WHERE role = ? AND head = ?", (role, ascii(path)))

    def progress(self, role: str, group: str) -> dict[Input, int]:
        """Each input of the group, which holds those that may be of one log, with its row."""
        query = "SELECT input, done, rowid FROM contents WHERE role = ? AND head = ? AND done > 0"
        return {_input(text, done): row for text, done, row in self._run(query, (role, group))}

    def progress_at(self, role: str, path: str, period: tuple[int, int]) -> list[Input]:
        """That of the file which was last seen at this path."""
        query = "SELECT head FROM files WHERE role = ? AND path = ?"
        groups = self._run(query, (role, json.dumps(path))).fetchall()
        found = (known for (group,) in groups for known in self.progress(role, group))
        return [known for known in found if (known.name, known.period) == (path, period)]

    def newest_progress(self, role: str, count: int) -> list[Input]:
        query = (
            "SELECT input, done FROM contents WHERE role = ? AND done AND used ORDER BY rowid DESC LIMIT ?"
        )
        return [_input(*row) for row in self._run(query, (role, count))][::-1]

    def advance(
        self, role: str, group: str, reached: Input, earlier: Collection[Input] = (), *, used: bool = True
    ) -> None:
        """Keep this progress, in place of the `earlier` of the same file and range of time."""
        for known, row in self.progress(role, group).items():
            if known in earlier and (known.name, known.period) == (reached.name, reached.period):
                self._run("DELETE FROM contents WHERE rowid = ? AND used <= ?", (row, used))
        key = ascii((reached.digest, reached.name, reached.period, reached.length))
        values = role, group, key, json.dumps(asdict(reached)), reached.length, used
        self._run("REPLACE INTO contents VALUES (?, ?, ?, ?, ?, ?, NULL)", values)

    def inherit(self, role: str, inputs: Iterable[Input]) -> None:
        """A resumed model's files may lie anywhere, so those that are never seen here never expire."""
        for item in inputs:
            self.advance(role, item.head, item)
            self._run("UPDATE contents SET gone = ? WHERE rowid = last_insert_rowid()", (END_OF_TIME,))

    def expire(self, role: str, now: int) -> None:
        """Forget the progress of files that were deleted long ago. Every file there must have been noted."""
        present = "head IN (SELECT head FROM files WHERE role = ?1 AND head NOTNULL)"
        self._run(f"UPDATE contents SET gone = NULL WHERE role = ?1 AND gone NOTNULL AND {present}", (role,))
        self._run(
            f"UPDATE contents SET gone = ?2 WHERE role = ?1 AND gone ISNULL AND NOT {present}", (role, now)
        )
        self._run(
            "DELETE FROM contents WHERE gone < ?3 AND rowid IN (SELECT rowid FROM contents "
            "WHERE role = ?1 AND gone <= ?2 ORDER BY gone DESC, rowid DESC LIMIT -1 OFFSET ?4)",
            (role, now, now - _REMEMBERED_FOR, _REMEMBERED_FILES),
        )

    def read_with(self, options: str) -> None:
        """Under other options, every file is looked at again, and what could not be used is read again."""
        if self.fact("options") != options:
            self._run("UPDATE files SET size = ?, modified = ?", UNREAD)
            self._run("DELETE FROM contents WHERE NOT used")
            self.set_fact("options", options)

    def keep_with(self, model_path: str, copy: str) -> None:
        """Copy this for a kept model, and remove the copies whose models have gone. Commit first."""
        path = kept_checkpoint(model_path, copy)
        with writing(path):
            path.parent.mkdir(0o700, exist_ok=True)
            (draft := path.with_suffix(".tmp")).touch(0o600)
            with closing(sqlite3.connect(draft)) as target:
                self._database.backup(target)
            draft.replace(path)
            wanted = {kept_checkpoint(model_path, other) for other in History(model_path).copies()}
            room = KEPT_BYTES
            for kept in sorted(path.parent.iterdir(), reverse=True):
                room -= kept.stat().st_size if kept in wanted else 0
                if kept not in wanted or (room < 0 and kept != path):
                    kept.unlink()

    def drop_joins(self, ids: Collection[str] | None) -> Events | None:
        """Close the joins of these ids, or all that are open, unlearned. Gives those that were open."""
        wait = self.fact("join", {}).get("wait", as_duration(DEFAULT_WAIT))
        dropped = OpenJoins(self.bags, JoinRules(wait)).drop(ids, now())
        if dropped is not None:
            counts = self.fact("counts", {})
            self.set_fact("counts", counts | {"closed": counts.get("closed", 0) + len(dropped)})
        return dropped

    def held(self) -> Events | None:
        """The events that the guard has not judged yet."""
        stored = self.fact("guard", {}).get("held")
        return Events.from_bytes(b64decode(stored)) if stored else None

    def set_held(self, events: Events) -> None:
        state = self.fact("guard") | {"held": b64encode(events.to_bytes()).decode()}
        if not events:
            del state["held"]
        self.set_fact("guard", state)

    def scrub(self) -> None:
        """Commit, and leave nothing that was deleted in the free pages or the write-ahead log."""
        self.commit()
        self._database.executescript("VACUUM; PRAGMA wal_checkpoint(TRUNCATE);")

    def rewind(self, copy: str | None) -> None:
        """Take the events and rewards to be read and joined as far as in that copy, or not at all.

        Requests that were answered stay answered, and the arms come from the model file at the next start.
        """
        with _opened(copy or ":memory:") as source:
            for table, rows in _REWOUND.items():
                self._run(f"DELETE FROM {table} WHERE {rows}")
                for row in source.execute(f"SELECT * FROM {table} WHERE {rows} ORDER BY rowid"):
                    self._run(f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))})", row)


def _input(text: str, done: int) -> Input:
    return Input(**json.loads(text) | {"length": done})


def state_folder(model_path: str) -> Path:
    return Path(f"{Path(model_path).resolve()}.state")


def kept_checkpoint(model_path: str, copy: str) -> Path:
    return state_folder(model_path) / "kept" / f"{History.time_of(copy)}.sqlite"


@contextmanager
def locked(model_path: str, patience: float = 0) -> Iterator[None]:
    """One stream to a model. The system frees the lock when its holder dies, however that happens."""
    lock = filelock.FileLock(state_folder(model_path) / "lock", timeout=patience, mode=0o600)
    with writing(state_folder(model_path)):
        state_folder(model_path).mkdir(parents=True, exist_ok=True)
        state_folder(model_path).chmod(0o700)
        try:
            lock.acquire()
        except filelock.Timeout:
            message = f"another stream is already running on {model_path}; stop it, or choose another --model"
            raise LinUCBError(message) from None
    try:
        yield
    finally:
        lock.release()


def refuse_if_streaming(model_path: str) -> None:
    if state_folder(model_path).exists():
        with locked(model_path):
            pass


@contextmanager
def open_checkpoint(model_path: str, patience: float = 0) -> Iterator[Checkpoint]:
    """What is not committed by the end is dropped."""
    path = state_folder(model_path) / "checkpoint.sqlite"
    with locked(model_path, patience):
        with writing(path):
            path.touch(0o600)
        with _opened(str(path)) as database:
            yield Checkpoint(database)


def _pause_lock(model_path: str) -> filelock.BaseFileLock:
    return filelock.FileLock(state_folder(model_path) / "pause", mode=0o600)


@contextmanager
def taken_over(model_path: str) -> Iterator[Checkpoint | None]:
    """The model's checkpoint, if it has one. A stream that is running pauses until the block ends."""
    if not (storage.is_local(model_path) and state_folder(model_path).exists()):
        yield None
        return
    with (
        writing(state_folder(model_path)),
        _pause_lock(model_path),
        open_checkpoint(model_path, _HAND_OVER_SECONDS) as checkpoint,
    ):
        yield checkpoint


def is_taken_over(model_path: str) -> bool:
    lock = _pause_lock(model_path)
    if not Path(lock.lock_file).exists():
        return False
    try:
        with lock.acquire(blocking=False):
            return False
    except filelock.Timeout:
        return True


@contextmanager
def _opened(path: str) -> Iterator[sqlite3.Connection]:
    """At the newest version."""
    if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
        raise LinUCBError(
            f"a stream on folders needs SQLite 3.24 or later, and this Python has {sqlite3.sqlite_version}"
        )
    try:
        with closing(sqlite3.connect(path, check_same_thread=False)) as database:
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version > len(_MIGRATIONS):
                raise LinUCBError(
                    f"{path} was written by a newer release of linucb-beam; upgrade to carry on"
                )
            database.executescript("".join(f"PRAGMA {pragma};" for pragma in _PRAGMAS))
            for reached, script in enumerate(_MIGRATIONS[version:], version + 1):
                database.executescript(f"BEGIN; {script} PRAGMA user_version = {reached}; COMMIT;")
            yield database
    except sqlite3.DatabaseError as error:
        raise LinUCBError(f"cannot use the stream's checkpoint {path}: {error}") from None
