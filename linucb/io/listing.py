"""From the files, globs and folders that a user names to the files to read."""

import glob
import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import NamedTuple

from linucb.errors import LinUCBError, UsageError
from linucb.io import storage

_FORMATS = {
    "avro": "avro",
    "parquet": "parquet",
    "pq": "parquet",
    "jsonl": "jsonl",
    "ndjson": "jsonl",
    "json": "jsonl",
    "dsjson": "dsjson",
    "csv": "csv",
    "tsv": "csv",
}
JSON_FORMATS = ("jsonl", "dsjson")
TEXT_FORMATS = (*JSON_FORMATS, "csv")
KNOWN_EXTENSIONS = ".avro, .parquet, .jsonl or .csv, the last two also with .gz"
_OTHERS = "A log may also be .dsjson, or have any name if --format is given"
REJECTED_SUFFIX = ".rejected.jsonl"
_TABLE_FORMATS = {
    "a Delta Lake": ("_delta_log", "*.json"),
    "an Iceberg": ("metadata", "*.metadata.json*"),
    "a Hudi": (".hoodie", "hoodie.properties*"),
}

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


class Listing(NamedTuple):
    paths: list[str]
    size: int
    skipped: dict[str, str]  # path: why


def is_gzipped(path: str) -> bool:
    return path.lower().endswith(".gz")


def extension(path: str) -> str:
    return os.path.splitext(path.lower().removesuffix(".gz"))[1][1:]


def format_of(path: str, given: str | None = None) -> str | None:
    """The format `given` with --format, or else that of the extension."""
    kind = given or _FORMATS.get(extension(path))
    return None if is_gzipped(path) and kind not in TEXT_FORMATS else kind


def is_hidden(name: str) -> bool:
    """Spark's and Hadoop's markers and drafts, dot files, and Office's lock files."""
    return name.startswith((".", "_", "~$"))


def why_not_input(path: str, kind: str | None = None) -> str | None:
    if path.endswith(REJECTED_SUFFIX):
        return "it holds the rejected records of an earlier run"
    if format_of(path, kind):
        return None
    return (
        f"a {kind} file cannot be read through gzip" if kind else f"its extension is not {KNOWN_EXTENSIONS}"
    )


def list_files(patterns: Paths, kind: str | None = None) -> Listing:
    """Each file once. Folders are read with their subfolders, without what is hidden.

    With the `kind` of --format, a file may have any extension.
    """
    sizes: dict[str, int] = {}
    skipped: dict[str, str] = {}
    for given in [patterns] if isinstance(patterns, str | os.PathLike) else patterns:
        pattern = storage.absolute(given)
        found = matches(pattern)
        # A shell that expands `logs/*` names these too.
        if pattern in found and (why := why_not_input(pattern)) and _is_by_product(pattern):
            skipped[pattern] = why
            continue
        if pattern in found and not format_of(pattern, kind):
            raise UsageError(
                f"cannot read {given}: {why_not_input(pattern, kind)}"
                if kind
                else f"cannot tell the format of {given}: its extension must be {KNOWN_EXTENSIONS}. {_OTHERS}"
            )
        reasons = {path: why for path in found if path != pattern and (why := why_not_input(path, kind))}
        if len(reasons) == len(found):
            there = found or pattern.endswith("/") or storage.exists(pattern)
            advice = f". {_OTHERS}" if found and not kind else ""
            raise UsageError(
                f"{given} holds no {kind or KNOWN_EXTENSIONS} file{advice}"
                if there
                else f"no file matches {given}"
            )
        skipped |= reasons
        sizes |= {path: found[path] for path in sorted(found) if path not in reasons}
    refuse_table_formats(sizes)
    for path, why in () if sizes else skipped.items():
        raise UsageError(f"{path} is no input: {why}")
    return Listing(list(sizes), sum(sizes.values()), skipped)


def refuse_table_formats(paths: Iterable[str]) -> None:
    """In such a table, only its own log says which of the files and rows still count."""
    folders = {posixpath.dirname(path) for path in paths}
    # Each look at an object store is a request, so there a few of the folders stand for all.
    for folder in sorted(folders) if all(map(storage.is_local, folders)) else {min(folders), max(folders)}:
        while folder.strip("/") and not folder.endswith(":"):
            if name := _table_format(folder):
                raise UsageError(
                    f"{folder} is {name} table, whose files may hold rows that were replaced or deleted; "
                    "export its current rows to Parquet, and give those"
                )
            folder = folder.rpartition("/")[0].rstrip("/")


def _table_format(folder: str) -> str | None:
    for name, (own, pattern) in _TABLE_FORMATS.items():
        with suppress(LinUCBError):  # a folder above the one that was named may be closed to us
            if storage.is_local(folder):
                if os.path.isdir(f"{folder}/{own}") and glob.glob(pattern, root_dir=f"{folder}/{own}"):
                    return name
            elif any(_objects_matching(f"{folder}/{own}", [pattern])):
                return name
    return None


def matches(pattern: str) -> dict[str, int]:
    """The size of each file that an absolute path, folder or glob stands for."""
    return dict(_local(pattern) if storage.is_local(pattern) else _in_store(pattern))


def _is_by_product(path: str) -> bool:
    return is_hidden(os.path.basename(path)) or path.endswith(REJECTED_SUFFIX)


def _refuse(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise LinUCBError(f"cannot read {error.filename}: {error.strerror}")


def walk(folder: str, *, strict: bool = True) -> Iterator[str]:
    seen = {os.path.realpath(folder)}
    for parent, folders, names in os.walk(folder, onerror=_refuse if strict else None, followlinks=True):
        # A link may lead back to a folder that has been read.
        places = {
            os.path.realpath(os.path.join(parent, name)): name
            for name in sorted(folders)
            if not is_hidden(name)
        }
        folders[:] = [name for place, name in places.items() if place not in seen]
        seen.update(places)
        yield from (os.path.join(parent, name) for name in names if not is_hidden(name))


def _local(pattern: str) -> Iterator[tuple[str, int]]:
    literal = os.path.exists(pattern)
    root = pattern
    while not os.path.exists(root):
        root = os.path.dirname(root)
    # Only what follows the folders that exist is a pattern: their own names may hold brackets.
    for match in [root] if literal else glob.glob(glob.escape(root) + pattern[len(root) :], recursive=True):
        if not any(map(is_hidden, match[len(root) :].split(os.sep))):
            for path in walk(match) if os.path.isdir(match) else [match]:
                yield path, os.path.getsize(path) if os.path.exists(path) else 0


def _in_store(pattern: str) -> Iterable[tuple[str, int]]:
    size = None if pattern.endswith("/") else storage.object_size(pattern)
    if size:
        return [(pattern, size)]
    fixed = re.split(r"[*?[]", pattern)[0]
    folder = pattern.rstrip("/") if fixed == pattern else fixed.rpartition("/")[0]
    found = list(_objects_matching(folder, [part for part in pattern[len(folder) :].split("/") if part]))
    # An empty object may be a file, or only stand for the folder of its name.
    return [(pattern, 0)] if size == 0 and not found else found


def _objects_matching(folder: str, parts: list[str]) -> Iterator[tuple[str, int]]:
    """A level at a time, so that only the folders that the glob's `parts` lead to are listed."""
    if parts in ([], ["**"]):
        for path, size in storage.objects_in(folder, recursive=True).items():
            if size is not None and not any(map(is_hidden, path[len(folder) :].split("/"))):
                yield path, size
        return
    part, *rest = parts
    if part == "**":  # any number of folders, or none
        yield from _objects_matching(folder, rest)
        rest = parts
    for path, size in storage.objects_in(folder).items():
        if is_hidden(name := storage.base_name(path)) or not fnmatchcase(name, part):
            continue
        if size is None:
            yield from _objects_matching(path, rest)
        elif not rest:
            yield path, size
