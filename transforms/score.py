"""Answering requests from the learner's snapshots."""

import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import apache_beam as beam
import numpy as np
from apache_beam.coders import BytesCoder, StrUtf8Coder
from apache_beam.transforms.userstate import BagStateSpec, ReadModifyWriteStateSpec

from linucb.data.tally import Rejected
from linucb.errors import UsageError
from linucb.features.settings import Catalogue, Settings
from linucb.io.catalogue import CatalogueFile
from linucb.io.parsing.decisions import DecisionBlock, with_control_keys
from linucb.io.parsing.parser import RequestBlock
from linucb.model.model import Model
from linucb.model.posteriors import Posterior, posterior_of
from linucb.model.snapshot import Snapshot
from linucb.policy.control import as_visitor
from linucb.policy.policy import Policy, policy_for
from linucb.policy.scorer import Scorer
from transforms._compat import LeanDoFn, lean_flat_map
from transforms.base import PCollection, Stage, is_streaming, keyed, meet, side, use_one_blas_thread
from transforms.model_state import InitialModel, ModelState
from transforms.reporting import report, reporting


class Scored(NamedTuple):
    decisions: PCollection  # `DecisionBlock`s
    rejected: PCollection
    tally: PCollection


class ScoreRequests(Stage):
    """Answer blocks of requests from `snapshots`. Gives `Scored`.

    In batch the snapshots are a side input. A side input cannot be updated arm by arm on every runner,
    so in a stream each of `shards` scorers is sent every snapshot and keeps the newest, starting from
    the model `initial` if there is one. With `slots` a decision is a page, and with a `catalogue` only its
    items are offered.
    """

    def __init__(
        self,
        snapshots: PCollection,
        settings: Any,
        policy: Policy | None = None,
        *,
        top_k: int | None = None,
        shards: int = 1,
        initial: InitialModel | None = None,
        slots: int | None = None,
        catalogue: CatalogueFile | None = None,
    ) -> None:
        super().__init__()
        if shards < 1 or (top_k is not None and top_k < 1):
            raise UsageError("top_k and shards must be 1 or more")
        self._snapshots, self._settings = snapshots, settings
        self._shards, self._initial = shards, initial
        self._choosing = _Choosing(policy, top_k, slots, catalogue)

    def expand(self, requests: PCollection) -> Scored:
        if is_streaming(requests):
            news = meet(self._snapshots, requests)
            by_shard = keyed(news | "To shards" >> lean_flat_map(_to_shards, self._shards), int)
            scorer = _ScoreLive(self._settings, self._choosing, self._initial)
            scored = by_shard | "Score" >> reporting(beam.ParDo(scorer), DecisionBlock)
        else:
            model = beam.pvalue.AsIter(self._snapshots), side(self._settings)
            scored = requests | "Score" >> reporting(
                beam.ParDo(_Score(self._choosing), *model), DecisionBlock
            )
        return Scored(scored.main, scored.rejected, scored.tally)


def _to_shards(news: Any, shards: int) -> Iterator[Any]:
    """A snapshot goes to every shard, and a block of requests to any one."""
    for shard in range(shards) if isinstance(news, Snapshot) else [random.randrange(shards)]:
        yield shard, news


class _Choosing(NamedTuple):
    policy: Policy | None  # None for the model's own
    top_k: int | None
    slots: int | None
    catalogue: CatalogueFile | None

    def offered(self) -> Catalogue | None:
        return self.catalogue.current() if self.catalogue else None

    def answer(self, block: RequestBlock, posterior: Posterior) -> Iterator[Any]:
        use_one_blas_thread()
        scorer = Scorer(posterior, self.policy or policy_for(posterior.model.settings.policy, {}))
        rejected = []
        if faults := scorer.faults(block.requests, self.slots or 0):
            rows = np.array(list(faults))
            records = block.table.take(rows).to_records()
            refused = zip(faults.values(), block.table.sources(rows), records, strict=True)
            rejected = [Rejected(why.reason, str(why), source, record) for why, source, record in refused]
            block = block.take(np.delete(np.arange(len(block.requests)), rows))
        counts = {"decisions": len(block.requests), "requests_rejected": len(rejected)}
        if len(block.requests):
            block = with_control_keys(block, scorer.policy.control)
            counts["without_control_key"] = list(map(as_visitor, block.requests.control_keys or ())).count(
                None
            )
            yield DecisionBlock(block, scorer.choose(block.requests, self.top_k, self.slots))
        yield from report(counts, rejected)


class _Score(beam.DoFn):
    def __init__(self, choosing: _Choosing) -> None:
        self._choosing = choosing
        self._posterior: Posterior | None = None

    def process(self, block: Any, snapshots: Any, settings: Any) -> Iterator[Any]:
        self._posterior = self._posterior or posterior_of(
            Model(settings, snapshots), None, self._choosing.offered()
        )
        yield from self._choosing.answer(block, self._posterior)


class _ScoreLive(LeanDoFn):
    SNAPSHOTS = BagStateSpec("snapshots", BytesCoder())
    STAMP = ReadModifyWriteStateSpec("stamp", StrUtf8Coder())

    def __init__(self, settings: Settings, choosing: _Choosing, initial: InitialModel | None) -> None:
        self._settings, self._choosing, self._initial = settings, choosing, initial

    def process(
        self,
        element: Any,
        snapshots: Any = beam.DoFn.StateParam(SNAPSHOTS),
        stamp: Any = beam.DoFn.StateParam(STAMP),
    ) -> Iterator[Any]:
        state, news = ModelState(snapshots, stamp, self._settings, self._initial), element[1]
        if isinstance(news, Snapshot):
            state.add([news])
        else:
            yield from self._choosing.answer(news, state.posterior(self._choosing.offered()))
