"""A savepoint of each release is restored under new settings, on a topic that has grown."""

import tarfile
from types import SimpleNamespace

import pytest

from tests.flink import released
from tests.flink.cluster import Stream, cluster_logs, saved_bytes
from tests.flink.released import ABORTED, CLOSED, LATER, WAITING, send
from tests.support import assert_is_ridge

pytestmark = pytest.mark.flink


@pytest.fixture(scope="module", params=released.PREFIXES, ids="savepoint{}".format)
def upgraded(request, tmp_path_factory):
    number = request.param
    folder, topics = tmp_path_factory.mktemp("upgrade"), released.history(number)
    with tarfile.open(released.fixture(number)) as archive:
        archive.extractall(folder, filter="data")
    topics.events.add_partition()
    send(topics.events, LATER, "arm", "context")
    send(topics.rewards, WAITING[100:250] + LATER[20:], "reward")
    for topic in (topics.events, topics.rewards):
        topic.abort(ABORTED)
    (folder / "workers.properties").write_text(f"name=looked-up-by-the-worker-{number}")
    settings = f"ssl.key.password={released.SECRET}\nclient.id=${{file:{folder / 'workers.properties'}:name}}"
    line = released.command(topics, folder, settings)

    with Stream(*line, f"--savepoint_path={folder / 'savepoint'}", "--parallelism=3") as stream:
        stream.await_learned(900)
        topics.requests.add_partition()
        topics.requests.send([{"event_id": "after", "context": [1, 0, 0]}], partition=2)
        stream.until(topics.output.messages, "a request in a partition that came meanwhile is answered")
        failures = stream.job("/exceptions")["exceptionHistory"]["entries"]
        savepoint = stream.stop()
    return SimpleNamespace(
        **vars(topics), number=number, folder=folder, failures=failures, savepoint=savepoint
    )


def test_arms_open_joins_and_offsets_go_on_though_aborted_transactions_end_the_partitions(upgraded):
    unrewarded = [event | {"reward": 0} for event in WAITING[250:]]
    assert_is_ridge(upgraded.folder / "model.avro", CLOSED + WAITING[:250] + unrewarded + LATER)
    assert [decision["event_id"] for decision in upgraded.output.records()] == ["after"]
    assert upgraded.rejected.records() == [] and upgraded.failures == []


def test_the_new_settings_hold_and_a_worker_looks_up_their_references(upgraded):
    assert f"client.id = looked-up-by-the-worker-{upgraded.number}" in cluster_logs()


def test_the_secret_that_the_first_savepoint_held_is_in_no_later_one(upgraded):
    assert (released.SECRET.encode() in saved_bytes(upgraded.folder / "savepoint")) == (upgraded.number == 1)
    saved = saved_bytes(upgraded.savepoint)
    assert upgraded.events.name.encode() in saved and released.SECRET.encode() not in saved
