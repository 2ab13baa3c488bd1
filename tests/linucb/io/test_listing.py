"""Which files a folder or glob stands for, on a disk and in a bucket."""

import pytest
from pyarrow import fs

from linucb.errors import LinUCBError, UsageError
from linucb.io import storage
from linucb.io.listing import list_files
from linucb.io.store import ModelStore
from tests.linucb.io.reading import saved

DATA = ["logs/a.csv", "logs/b1.avro", "logs/day=1/c.csv", "logs/day=1/h/d.jsonl.gz"]
OTHERS = ["logs/_SUCCESS", "logs/.a.csv.crc", "logs/_temporary/e.csv", "logs/notes.txt", "logs2/f.csv"]


@pytest.fixture(params=["disk", "bucket"])
def root(request, tmp_path, monkeypatch):
    if request.param == "bucket":
        for name in DATA + OTHERS:
            saved(tmp_path / "shop" / name, "x")
        folder = fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem())
        monkeypatch.setattr(storage, "_client", lambda *_: folder)
        return "gs://shop"
    for name in DATA + OTHERS:
        saved(tmp_path / "[x]" / name, "x")
    return str(tmp_path / "[x]")


@pytest.mark.parametrize(
    "patterns, found",
    [
        (["logs"], DATA),
        (["logs/"], DATA),
        (["logs/*"], DATA),
        (["logs/*.csv"], DATA[:1]),
        (["logs/**/*.csv"], [DATA[0], DATA[2]]),
        (["logs/b?.avro"], [DATA[1]]),
        (["logs/day=*"], DATA[2:]),
        (["logs/a.csv", "logs"], DATA),
    ],
)
def test_folders_and_globs(root, patterns, found):
    assert list_files(f"{root}/{pattern}" for pattern in patterns).paths == [f"{root}/{n}" for n in found]


def test_a_file_of_another_kind_is_listed_as_skipped_or_refused_by_name(root):
    assert list(list_files(f"{root}/logs").skipped) == [f"{root}/logs/notes.txt"]
    for pattern, said in (
        ("logs/notes.txt", "cannot tell the format"),
        ("logs/*.parquet", "no file matches"),
    ):
        with pytest.raises(UsageError, match=said):
            list_files(f"{root}/{pattern}")


@pytest.mark.parametrize("action", [list_files, lambda path: ModelStore(path).load(), storage.check_writable])
def test_a_buckets_refusal_is_a_plain_message(monkeypatch, action):
    class Refusing:
        def __getattr__(self, call):
            raise PermissionError("no storage.objects access")

    monkeypatch.setattr(storage, "_client", lambda *_: Refusing())
    with pytest.raises(
        LinUCBError, match=r"cannot (read|write) gs://shop/m.avro: .*no storage.objects access"
    ):
        action("gs://shop/m.avro")
