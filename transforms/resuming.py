"""What a batch that goes on from a model adds to the job: its open joins, and a check of the rewards."""

from typing import Any, NamedTuple

import apache_beam as beam

from linucb.data.tally import Tally
from linucb.errors import LinUCBError
from linucb.io.store import ModelStore
from linucb.join.batch import Carried
from linucb.model.model import Model
from linucb.model.reward_rate import RewardSums, collapse
from transforms.base import PCollection, Stage, side
from transforms.join import Continued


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
