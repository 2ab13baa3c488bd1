"""How a worker on Flink caches and stores state, in place of private parts of Beam's worker."""

import sys
from copy import copy
from typing import Any

from apache_beam.portability.api import beam_fn_api_pb2 as api
from apache_beam.runners.worker import bundle_processor, statecache

OFFER = "linucb-state-writes"  # the header of a task manager that has StateWrites.java
_ENTRY_BYTES = 500  # for a cached state's key, and what holds it
_LARGEST_CACHED = 2**23
_LARGEST_JOINED, _MOST_JOINED = 2**16, 256
_put = statecache.StateCache.put


def weight(state: Any) -> int:
    """In place of Beam's, which walks every loaded module. Our state is bytes and flags, so it is flat."""
    return _ENTRY_BYTES + sum(map(sys.getsizeof, getattr(state, "head", state)))


def put_if_small(cache: Any, key: Any, state: Any) -> None:
    """In place of Beam's `put`, by which a few bags of events, each read once, would push out every arm."""
    if weight(state) <= _LARGEST_CACHED:
        _put(cache, key, state)
    else:
        cache.invalidate(key)


class _Writes:
    """Stands in for the connection to the runner's state, and sends small writes together, in their order."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection
        self._waiting: list[Any] = []
        self.answers: list[Any] = []

    def clear(self, key: Any) -> None:
        self._add(api.StateRequest(state_key=key, clear=api.StateClearRequest()))

    def append_raw(self, key: Any, data: bytes) -> None:
        if len(data) <= _LARGEST_JOINED:
            self._add(api.StateRequest(state_key=key, append=api.StateAppendRequest(data=data)))
        else:
            self.send()
            self.answers.append(self._connection.append_raw(key, data))

    def _add(self, write: Any) -> None:
        self._waiting.append(api.Elements.Data(data=write.SerializeToString()))
        if len(self._waiting) == _MOST_JOINED:
            self.send()

    def send(self) -> None:
        if self._waiting:
            data, self._waiting = api.Elements(data=self._waiting).SerializeToString(), []
            self.answers.append(self._connection.append_raw(None, data))


def commit_together(context: Any) -> None:
    """In place of Beam's commit, which sends each write by itself, and awaits each key's before the next."""
    handler = copy(context._state_handler)  # it shares the cache
    writes = handler._underlying = _Writes(handler._underlying)
    for state in context._all_states.values():
        bag = getattr(state, "_underlying_bag_state", state)
        if type(bag) is not bundle_processor.SynchronousBagRuntimeState:
            state.commit()
            continue
        if bag._cleared:
            handler.clear(bag._state_key)
        if bag._added_elements:
            handler.extend(bag._state_key, bag._value_coder.get_impl(), bag._added_elements)
    writes.send()
    for answer in writes.answers:
        if error := answer.get().error:
            raise RuntimeError(f"the runner did not store a bundle's state: {error}")
