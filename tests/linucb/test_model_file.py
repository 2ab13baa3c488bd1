"""A model survives its file exactly, and a damaged file is never taken for a model."""

import io
import json

import fastavro
import numpy as np
import pytest

from linucb import Events, LinUCBError, Snapshot, model_file
from linucb.data.inputs import Input
from linucb.features.encoder import Encoder
from linucb.features.settings import Items, Settings
from linucb.model.learner import learner_of
from linucb.model.model import Model
from tests.reference import assert_close

ARMS = ["a", "007", 'é, "ü"\n', "😀", "x" * 256]


def random_model(seed):
    random = np.random.default_rng(seed)

    def maybe(value, otherwise=None):
        return value if random.random() < 0.5 else otherwise

    encoder = Encoder.of(
        context=int(random.integers(1, 3)),
        categorical=maybe({"täg": ["", "a=b"]}, {}),
        hashed=maybe({"city": 2}, {}),
        intercept=maybe(True, False),
        shared=maybe(["price"], []),
        scaling=maybe({"context[0]": random.random(2).tolist()}, {}),
    )
    items = maybe(Items(Encoder.of(numeric=["size"]), {"a": [random.normal()], "other": [0.1]}))
    columns = maybe({"arm": "item"}, {})
    settings = Settings(encoder, random.uniform(0.1, 9), maybe(300), maybe(10**9), columns, items)
    snapshots = []
    for arm in ARMS[: seed % 6]:
        count = int(random.integers(1, 20))
        times = random.integers(-500, 500, count) if settings.needs_times or maybe(True) else None
        x = random.normal(size=(count, encoder.dimension))
        events = Events.of([arm] * count, x, random.normal(size=count), random.random(count), times)
        snapshots.append(learner_of(settings).step(Snapshot.unseen(arm, settings), events)[0])
    return Model(settings, snapshots, maybe([Input("lög.csv", 10, "ab", "cd", 3, since=5)], []))


@pytest.mark.parametrize("seed", range(48))
def test_the_round_trip(seed):
    model = random_model(seed)
    data = model_file.to_bytes(model)
    loaded = model_file.read(data, "m")
    for name in ("settings", "inputs", "events", "newest"):
        assert getattr(loaded, name) == getattr(model, name)
    assert list(loaded.arms) == list(model.arms)
    for arm in model.arms:
        assert loaded.arms[arm].ledger.to_bytes() == model.arms[arm].ledger.to_bytes()
        for found, expected in zip(loaded.coefficients(arm), model.coefficients(arm), strict=True):
            assert_close(found, expected, 1e-12)
    for arm in [*model.arms, "other", "unseen"]:
        for found, expected in zip(loaded.estimator(arm), model.estimator(arm), strict=True):
            assert_close(found, expected, 1e-12)
    again = model_file.to_bytes(loaded)
    assert model_file.to_bytes(model_file.read(again, "m")) == again
    assert again == data or model.settings.shared_count or model.settings.half_life


def test_any_avro_reader_finds_the_arms():
    model = random_model(3)
    reader = fastavro.reader(io.BytesIO(model_file.to_bytes(model)))
    assert json.loads(reader.metadata["linucb.model"])["arms"] == 3
    found = {record["arm"]: (record["count"], record["theta"]) for record in reader}
    assert found == {arm: (s.count, model.coefficients(arm)[0].tolist()) for arm, s in model.arms.items()}


def test_a_file_cut_anywhere_is_refused():
    data = model_file.to_bytes(random_model(2))
    for length in range(len(data)):
        with pytest.raises(LinUCBError, match=r"^m is (cut short|not a model)"):
            model_file.read(data[:length], "m")


def test_a_changed_byte_is_refused_or_does_no_harm():
    data, random = model_file.to_bytes(random_model(2)), np.random.default_rng(0)
    expected = model_file.to_bytes(model_file.read(data, "m"))
    for place in range(len(data)):
        damaged = bytearray(data)
        damaged[place] ^= 1 << int(random.integers(8))
        try:
            model = model_file.read(bytes(damaged), "m")
        except LinUCBError:
            continue
        assert model_file.to_bytes(model) == expected


def rewritten(change_records=list, **metadata):
    reader, buffer = fastavro.reader(io.BytesIO(model_file.to_bytes(random_model(3)))), io.BytesIO()
    kept = {name: value for name, value in reader.metadata.items() if name.startswith("linucb.")}
    kept = {name: value for name, value in (kept | metadata).items() if value}
    fastavro.writer(buffer, reader.writer_schema, change_records(list(reader)), metadata=kept)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"linucb.format": str(model_file.FORMAT + 1)}, "upgrade"),
        ({"linucb.format": None}, "not a model"),
        ({"change_records": lambda records: records[:2]}, "cut short"),
        ({"change_records": lambda records: [*records[:2], records[0]]}, "damaged"),
    ],
)
def test_valid_avro_that_is_no_whole_model_is_refused(changes, message):
    assert len(model_file.read(rewritten(), "m").arms) == 3
    with pytest.raises(LinUCBError, match=message):
        model_file.read(rewritten(**changes), "m")
