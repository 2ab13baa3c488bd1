"""What a job that goes on from a model adds: its open joins, and a batch's check of the rewards."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import apache_beam as beam
import numpy as np
from apache_beam.transforms.window import TimestampedValue
from apache_beam.utils.timestamp import Timestamp

from linucb.data.events import Events
from linucb.data.tally import Tally
from linucb.errors import LinUCBError
from linucb.io.store import ModelStore
from linucb.join.batch import Carried, repeats
from linucb.join.open_joins import pieces
from linucb.model.model import Model
from linucb.model.revisions import Revisions
from linucb.model.reward_rate import RewardSums, collapse
from linucb.stream.brokers.start import TakenOver
from transforms.base import PCollection, Stage, meet, side
from transforms.coders import Block
from transforms.join import Continued
from transforms.per_process import OnePerProcess


def continued(pipeline: Any, path: str | None, model: Model | None, settings: Any) -> Continued:
    """For a join after those of the `model` at `path`, with its open ones encoded for these `settings`."""
    if path is None or model is None:
        return Continued()
    if not model.carried:
        return Continued(None, model.newest)
    paths = pipeline | "Resumed path" >> beam.Create([ModelStore(path).path])
    load = beam.Map(_load_carried, side(settings)).with_output_types(bytes)
    return Continued(paths | "Load carried" >> load, model.newest)


def _load_carried(path: Any, settings: Any) -> bytes:
    header = ModelStore(path).header()
    if not header.carried:
        return Carried.concat(()).to_bytes()
    return Carried.from_text(header.carried).under(header.settings.encoder, settings.encoder).to_bytes()


class TakeOverJoins(Stage):
    """Takes and gives a broker's decisions and rewards. The joins that were `taken` over go with the first.

    They count as having arrived at that time, and a restored runner knows that it has sent them.
    """

    def __init__(self, taken: TakenOver, wait: int, revisions: Revisions) -> None:
        super().__init__()
        self._joins, self._at = _Taken(taken, wait, revisions), Timestamp(micros=taken.at)

    def expand(self, blocks: tuple[PCollection, PCollection]) -> tuple[PCollection, PCollection]:
        decisions, rewards = blocks
        load = beam.FlatMap(_taken_blocks, self._joins, self._at).with_output_types(Block)
        taken = decisions.pipeline | "Once" >> beam.Impulse() | "Load" >> load
        new = decisions | "Drop copies" >> beam.FlatMap(_without_copies, self._joins).with_output_types(Block)
        hold = beam.FlatMap(_no_earlier, self._at).with_output_types(Block)
        return meet(new, taken), rewards | "Hold rewards" >> hold


class _Taken(OnePerProcess):
    def __init__(self, taken: TakenOver, wait: int, revisions: Revisions) -> None:
        super().__init__(taken, wait, revisions)
        self.taken, self.wait, self.revisions = taken, wait, revisions

    @cached_property
    def known(self) -> Events:
        """The decisions without their contexts, in order of time."""
        decisions = self.taken.load().decisions
        bare = replace(decisions, contexts=np.empty((len(decisions), 0)), notes={})
        return bare.take(np.argsort(bare.times))


def _taken_blocks(_: Any, joins: Any, at: Any) -> Iterator[Any]:
    carried = joins.taken.load()
    decisions, rewards = joins.revisions.events(carried.decisions.to_bytes()), carried.unlisted_rewards
    for block, row_bytes in ((decisions, decisions.contexts[0].nbytes), (rewards, 0)):
        for rows in pieces(np.arange(len(block)), row_bytes):
            yield TimestampedValue(block.take(rows), at)


def _without_copies(decisions: Any, joins: Any) -> Iterator[Any]:
    """A copy in the topic's history would close sooner, and take the rewards."""
    known, wait = joins.known, joins.wait
    if decisions.times.min() <= known.times[-1] + wait and decisions.times.max() >= known.times[0] - wait:
        decisions = decisions.take(~repeats(decisions, known, wait))
    if len(decisions):
        yield decisions


def _no_earlier(rewards: Any, at: Any, sent: Any = beam.DoFn.TimestampParam) -> Iterator[Any]:
    """Or one in the topic's history would be given up before its join had closed."""
    yield TimestampedValue(rewards, max(at, sent))


class Packed(NamedTuple):
    text: PCollection
    tally: PCollection


class PackCarried(Stage):
    """From the join's `carried` to the model's, and a `Tally` that warns if some did not fit."""

    def __init__(self, wait: int) -> None:
        super().__init__()
        self._wait = wait

    def expand(self, carried: PCollection) -> Packed:
        return Packed(
            carried | "Pack" >> beam.Map(_as_text, self._wait),
            carried | "Check" >> beam.Map(_overflow, self._wait),
        )


def _as_text(data: bytes, wait: int) -> str:
    return Carried.from_bytes(data).finished(wait).to_text()


def _overflow(data: bytes, wait: int) -> Any:
    return Tally(warnings=Carried.from_bytes(data).warnings(wait))


class Checked(NamedTuple):
    tally: PCollection


class CheckRewardRate(Stage):
    """Takes collections of `Events`, and fails if their mean reward is below `least_ratio` of the model's."""

    def __init__(self, model: Model, floor: float, least_ratio: float) -> None:
        super().__init__()
        self._arguments = tuple(RewardSums.of_model(model)), floor, least_ratio

    def expand(self, parts: tuple[PCollection, ...]) -> Checked:
        return Checked(
            [events | f"Sum {number}" >> beam.Map(_sums) for number, events in enumerate(parts)]
            | "All sums" >> beam.Flatten()
            | "Merge" >> beam.CombineGlobally(_merged)
            | "Compare" >> beam.Map(_compare, *self._arguments)
        )


def _sums(events: Any) -> Any:
    return tuple(RewardSums.of_events(events))


def _merged(parts: Any) -> Any:
    return tuple(RewardSums.merged(parts))


def _compare(run: Any, usual: Any, floor: float, least_ratio: float) -> Any:
    if found := collapse(RewardSums(*run), RewardSums(*usual), floor, least_ratio):
        raise LinUCBError(f"{found}. Nothing was written; if the drop is real, give --min-reward-ratio 0")
    return Tally()
