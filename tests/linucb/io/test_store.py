"""Loading, saving and following a model file, on a disk and in a bucket."""

import pickle

import pytest
from pyarrow import fs

from linucb import Bandit, LinUCBError
from linucb.io import storage
from linucb.io.store import ModelStore


@pytest.fixture(params=["disk", "bucket"])
def path(request, tmp_path, monkeypatch):
    if request.param == "disk":
        return str(tmp_path / "m.avro")
    (tmp_path / "shop" / "m.avro.history").mkdir(parents=True)
    folder = fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem())
    monkeypatch.setattr(storage, "_client", lambda *_: folder)
    # A folder has no ETags.
    monkeypatch.setattr(storage, "_stamp", storage.digest)
    return "s3://shop/m.avro"


@pytest.fixture
def model_of(tmp_path):
    def model_of(events):
        bandit = Bandit(1)
        for _ in range(events):
            bandit.learn("a", [1], 1, timestamp=1_700_000_000)
        bandit.save(tmp_path / "made.avro")
        return ModelStore(tmp_path / "made.avro").load()

    return model_of


def test_only_another_writers_model_is_a_change(path, model_of):
    store = ModelStore(path)
    store.save(model_of(1))
    assert store.changed() is None
    ModelStore(path).save(model_of(2))
    copy = pickle.loads(pickle.dumps(store))
    assert (store.changed().events, store.changed(), copy.changed().events) == (2, None, 2)


def test_an_unreadable_file_is_told_of_once_and_tried_again(path, model_of, caplog):
    store = ModelStore(path)
    with pytest.raises(LinUCBError, match="there is no model at"):
        store.load()
    assert store.missing
    storage.replace(path, b"no model")
    assert (store.changed(), store.changed(), store.missing, len(caplog.messages)) == (None, None, False, 1)
    assert "is not a model file" in store.problem
    ModelStore(path).save(model_of(3))
    assert (store.changed().events, store.problem) == (3, "")


def test_a_save_leaves_a_file_that_another_run_has_changed(path, model_of):
    store = ModelStore(path)
    before = store.digest()
    ModelStore(path).save(model_of(1))
    with pytest.raises(LinUCBError, match="another run changed"):
        store.save(model_of(2), expected=before)
    assert store.load().events == 1


def test_retiring_and_reinstating_gives_the_same_file(path, model_of):
    store = ModelStore(path)
    assert store.retired(("b",)) == ("b",)
    store.save(model_of(1))
    before = store.digest()
    assert ModelStore(path).set_retired(lambda arms: arms | {"a"}) == ("a",) == store.retired(fresh=True)
    store.set_retired(lambda _: ())
    assert store.digest() == before


def test_the_history_keeps_the_newest_copies_once_each(path):
    history = ModelStore(path).history
    for data in (b"1", b"2", b"3", b"3"):
        last = history.keep(data, 2)
    assert history.undo_after(history.copies()[0], last) == last.removesuffix("avro") + "undone.avro"
    assert [storage.read_bytes(copy) for copy in history.copies()] == [b"2", b"3"]
    assert history.standing() == history.copies()[:1]
