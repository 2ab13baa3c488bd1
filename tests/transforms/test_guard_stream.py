"""The guard as a broker's stream has it: in the runner's state, with its reports in the model file."""

import apache_beam as beam
import pytest
from apache_beam.testing.test_stream import TestStream

from linucb.io.reader import EVENTS
from linucb.io.store import ModelStore
from pipeline.jobs.stream import learn_and_answer
from pipeline.options import parse, typed
from tests.transforms.test_timers import AGES, SETTINGS, event, streaming
from transforms import WriteModel
from transforms.model_state import InitialModel


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rewards", "learned", "is_alarmed"),
    [
        ([0, 0, 4999, *[1] * 12, 1e15], (14, 12), False),
        ([0, 4999], (2, 4999), False),
        ([*[1] * 12, *[1000] * 20], (12, 12), True),
    ],
)
def test_only_usual_rewards_reach_the_model(tmp_path, rewards, learned, is_alarmed):
    path, initial = str(tmp_path / "m.avro"), InitialModel()
    options = typed(parse(["stream", "--events=e", f"--model={path}", "--snapshot-interval=0s"]))
    script = TestStream().advance_watermark_to(0)
    script.add_elements([event(f"e{i}", i, reward=reward) for i, reward in enumerate(rewards)])
    for _ in range(3):
        script.advance_processing_time(AGES)
    with streaming() as pipeline:
        blocks = {EVENTS: pipeline | script.advance_watermark_to_infinity() | beam.Map(lambda block: block)}
        learn_and_answer(options, SETTINGS, blocks, initial).snapshots | WriteModel(path, SETTINGS)
    model = ModelStore(path).load()
    assert (model.events, model.ledger("a").reward_sum) == learned
    assert ("--reward-range" in model.alarm) == is_alarmed
    assert model.ranges.total("reward")
