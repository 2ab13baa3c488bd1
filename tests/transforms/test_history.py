"""`--skip-history`: a stream leaves out what its resumed model has learned."""

import apache_beam as beam
import pytest
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.testing.util import assert_that, equal_to

from linucb import Events, UsageError
from linucb.data.times import NO_TIME, SECOND
from linucb.io.store import ModelStore
from linucb.stream.brokers import start
from pipeline.jobs import broker_start
from pipeline.options import parse, typed
from tests.support import linucb, random_events, write_jsonl
from transforms.streaming.read import SkipHistory


def test_only_later_rows_and_those_with_no_time_stay():
    def block(*times):
        return Events.of(["a"] * len(times), [[1]] * len(times), [0] * len(times), times=times)

    with beam.Pipeline("FnApiRunner") as pipeline:
        blocks = (
            pipeline | beam.Create([block(11, 9, 10, NO_TIME), block(1, 10), block(12)]) | SkipHistory(10)
        )
        assert_that(blocks | beam.Map(lambda found: found.times.tolist()), equal_to([[11, NO_TIME], [12]]))


def begin(folder, *words):
    model = str(folder / "live.avro")
    options = typed(parse(["stream", "--events=kafka://broker:1/events", "--model", model, *map(str, words)]))
    return broker_start.job_start(options, ModelStore(model), PipelineOptions([])).record


def trained(folder, events, name="trained.avro"):
    linucb("train", write_jsonl(folder / "log.jsonl", events), "--model", folder / name)
    return folder / name


def test_a_restore_skips_what_its_first_run_did_though_the_model_has_moved_on(tmp_path, capsys):
    events = random_events(20)
    live = trained(tmp_path, events[:10], "live.avro")
    assert begin(tmp_path, "--resume", live).history_end is None
    assert "learned twice, unless --skip-history" in capsys.readouterr().err
    assert "history_end" not in (tmp_path / "live.avro.start" / "job.json").read_text()

    end = events[9]["timestamp"] * SECOND
    assert begin(tmp_path, "--resume", live, "--skip-history").history_end == end
    trained(tmp_path, events, "live.avro")
    assert begin(tmp_path, "--resume", live, "--skip-history", "--restored").history_end == end
    assert begin(tmp_path, "--restored").history_end == end


@pytest.mark.parametrize(
    ("timestamp", "said"),
    [(None, "had timestamps"), (1_700_000_001, "from the future")],
    ids=["none", "future"],
)
def test_a_model_with_no_usable_end_is_refused(tmp_path, monkeypatch, timestamp, said):
    # A model holds no time past its trainer's clock, so only a launcher whose clock is behind sees one.
    monkeypatch.setattr(start, "now", lambda: 1_700_000_000 * SECOND)
    event = {"arm": "a", "reward": 1, "context": [1]} | ({"timestamp": timestamp} if timestamp else {})
    with pytest.raises(UsageError, match=said):
        begin(tmp_path, "--resume", trained(tmp_path, [event]), "--skip-history")
    with pytest.raises(UsageError, match="needs --resume"):
        begin(tmp_path, "--dimension=1", "--skip-history")
    assert not start.StartFolder(str(tmp_path / "live.avro")).exists()
