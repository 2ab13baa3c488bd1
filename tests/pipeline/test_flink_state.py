"""A worker's way of storing state, against Beam's own. The task manager's side is tested on Flink."""

import random
from collections import defaultdict
from contextlib import nullcontext

import pytest
from apache_beam.coders import coders
from apache_beam.portability.api import beam_fn_api_pb2 as api
from apache_beam.runners.worker.bundle_processor import FnApiUserStateContext
from apache_beam.runners.worker.sdk_worker import GlobalCachingStateHandler, _Future
from apache_beam.runners.worker.statecache import StateCache
from apache_beam.transforms.userstate import BagStateSpec, ReadModifyWriteStateSpec
from apache_beam.transforms.window import GlobalWindow

from pipeline.runners.flink_state import commit_together, put_if_small

BAG, VALUE = BagStateSpec("bag", coders.BytesCoder()), ReadModifyWriteStateSpec("value", coders.BytesCoder())
TOKENS = [api.ProcessBundleRequest.CacheToken(user_state={}, token=b"job")]


class Runner:
    """Keeps the bytes of each state, and counts the messages that write them."""

    def __init__(self, error=""):
        self.states, self.messages = defaultdict(bytes), 0
        self.answer = _Future().set(api.StateResponse(error=error))
        self.worker = GlobalCachingStateHandler(StateCache(2**26), self)

    def process_instruction_id(self, _):
        return nullcontext()

    def get_raw(self, key, _):
        return self.states[key.SerializeToString()], None

    def clear(self, key):
        return self._write([api.StateRequest(state_key=key, clear={})])

    def append_raw(self, key, data):
        if key is None:
            return self._write(
                api.StateRequest.FromString(own.data) for own in api.Elements.FromString(data).data
            )
        return self._write([api.StateRequest(state_key=key, append={"data": data})])

    def _write(self, writes):
        self.messages += 1
        for write in writes:
            name = write.state_key.SerializeToString()
            self.states[name] = b"" if write.HasField("clear") else self.states[name] + write.append.data
        return self.answer

    def bundle(self, work, commit):
        with self.worker.process_instruction_id("bundle", TOKENS):
            context = FnApiUserStateContext(
                self.worker, "step", coders.VarIntCoder(), coders.GlobalWindowCoder()
            )
            found = work(lambda spec, key: context.get_state(spec, key, GlobalWindow()))
            commit(context)
        return found


def changes(seed):
    def work(state):
        draw, seen = random.Random(seed), []
        for _ in range(400):
            bag, value = state(BAG, draw.randrange(200)), state(VALUE, draw.randrange(200))
            data = draw.randbytes(draw.choice([0, 9, 9, 9, 9, 9, 9, 70_000]))
            if draw.random() < 0.3:
                seen.append((list(bag.read()), value.read()))
            if draw.random() < 0.3:
                draw.choice([bag, value]).clear()
            draw.choice([bag.add, value.write])(data)
        return seen

    return work


def test_writes_sent_together_leave_what_beams_own_leave():
    ours, beams = Runner(), Runner()
    for seed in range(4):
        work = changes(seed)
        assert ours.bundle(work, commit_together) == beams.bundle(work, FnApiUserStateContext.commit)
        assert ours.states == beams.states


def test_a_thousand_arms_are_stored_in_a_few_messages():
    runner = Runner()
    runner.bundle(
        lambda state: [state(VALUE, arm).write(bytes(9000)) for arm in range(1000)], commit_together
    )
    assert runner.messages < 10
    assert [len(data) for data in runner.states.values()] == [9002] * 1000


@pytest.mark.parametrize("size", [1, 70_000])
def test_a_write_that_the_runner_refuses_fails_the_bundle(size):
    with pytest.raises(RuntimeError, match="the disk is full"):
        Runner("the disk is full").bundle(lambda state: state(BAG, 0).add(bytes(size)), commit_together)


def test_a_bag_that_has_grown_large_leaves_the_cache_and_the_arms_stay():
    cache = StateCache(2**24)
    for key, state in [("arm", [bytes(9000)]), ("bag", [bytes(9)]), ("bag", [bytes(2**23)] * 2)]:
        put_if_small(cache, key, state)
    assert (cache.peek("arm"), cache.peek("bag")) == ([bytes(9000)], None)
