"""Judging a policy on a log: score each event, join its reward if need be, and sum."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import apache_beam as beam

from linucb.data.events import Events
from linucb.data.inputs import Input
from linucb.data.tally import Tally
from linucb.data.times import NO_TIME, format_time
from linucb.evaluation.evidence import Evidence
from linucb.evaluation.target import Target
from linucb.evaluation.verdict import conclude
from linucb.features.settings import Settings
from linucb.io.catalogue import CatalogueFile, logged_version
from linucb.model.model import Model
from linucb.policy.policy import Policy
from transforms.base import PCollection, Stage, use_one_blas_thread
from transforms.reporting import TALLY, report, reporting


class Judged(NamedTuple):
    """The model and policy under evaluation, in the form that the stages of a job share."""

    snapshots: PCollection
    settings: Settings
    inputs: Sequence[Input]  # the files that the model has learned
    policy: Policy
    catalogue: CatalogueFile | None = None  # for the events that name no version of their own
    baseline: "Judged | None" = None  # to compare it with; the log's blocks are then those of `PairedKind`
    propensities: str | None = None  # what the log says of its pages', as `Target` takes it

    def both(self) -> list["Judged"]:
        return [self, self.baseline] if self.baseline else [self]

    def side_inputs(self) -> list[Any]:
        return [beam.pvalue.AsIter(one.snapshots) for one in self.both()]


class ScoredLog(NamedTuple):
    events: PCollection  # blocks of `Events`, with the notes of `Target.annotate`
    evidence: PCollection  # which arms the policy wants


class Evaluated(NamedTuple):
    result: PCollection  # one `Evaluation` as JSON, or nothing if no event has any weight
    tally: PCollection


class ScoreLog(Stage):
    """Note what the `judged` policy would have done at each event of `Logged` blocks. Gives `ScoredLog`."""

    def __init__(self, judged: Judged) -> None:
        super().__init__()
        self._judged = judged

    def expand(self, logged: PCollection) -> ScoredLog:
        score = beam.ParDo(_Score(self._judged), *self._judged.side_inputs())
        scored = logged | "Score" >> reporting(score, Events, evidence=Any)
        return ScoredLog(scored.main, scored.evidence)


class EvaluatePolicy(Stage):
    """Estimates and a verdict from a `ScoredLog`'s events, once they have rewards. Gives `Evaluated`.

    `evidence` is that log's. `clip` caps the importance weights, and `slots` is how many of a page's count.
    `costs` are the metrics of which less is better.
    """

    def __init__(
        self,
        judged: Judged,
        evidence: PCollection,
        *,
        clip: float | None = None,
        slots: int | None = None,
        costs: Collection[str] = (),
    ) -> None:
        super().__init__()
        self._judged, self._evidence, self._weigh = judged, evidence, _Weigh(judged, clip, slots)
        self._judge = _Judge(judged, costs)

    def expand(self, events: PCollection) -> Evaluated:
        snapshots = self._judged.side_inputs()
        weighed = events | "Weigh" >> beam.ParDo(self._weigh, *snapshots)
        judged = (
            (weighed, self._evidence)
            | "All evidence" >> beam.Flatten()
            | "Sum" >> beam.CombineGlobally(Evidence.merged)
            | "Judge" >> reporting(beam.ParDo(self._judge, *snapshots))
        )
        return Evaluated(judged.main, judged.tally)


class _WithTargets(beam.DoFn):
    """Its side inputs are each model's snapshots."""

    def __init__(self, judged: Judged) -> None:
        self.models = [one._replace(snapshots=None, baseline=None) for one in judged.both()]
        self._targets: list[Target] = []

    def targets(self, snapshots: Sequence[Any]) -> list[Target]:
        use_one_blas_thread()
        self._targets = self._targets or [
            Target(
                Model(one.settings, arms),
                one.policy,
                min((known.since for known in one.inputs), default=NO_TIME),
                name,
                one.propensities,
            )
            for one, arms, name in zip(self.models, snapshots, ("model", "baseline"), strict=False)
        ]
        return self._targets


class _Score(_WithTargets):
    def process(self, block: Any, *snapshots: Any) -> Iterator[Any]:
        blocks = block if len(snapshots) > 1 else [block]
        for parts in zip(*(logged.by_version() for logged in blocks), strict=True):
            (events, wanted), *others = (
                target.annotate(
                    part.events,
                    part.requests,
                    part.trained,
                    logged_version(version, one.settings, one.catalogue),
                )
                for one, target, (version, part) in zip(
                    self.models, self.targets(snapshots), parts, strict=True
                )
            )
            for other, evidence in others:
                events = replace(events, notes={**events.notes, **other.notes})
                wanted.baseline = evidence
            yield events
            yield beam.pvalue.TaggedOutput("evidence", wanted)


class _Weigh(_WithTargets):
    def __init__(self, judged: Judged, clip: float | None, slots: int | None) -> None:
        super().__init__(judged)
        self._clip, self._slots = clip, slots

    def process(self, events: Any, *snapshots: Any) -> Iterator[Any]:
        if self._slots and events.slots is not None:  # only now, since the join needs the whole page
            events = events.take(events.slots < self._slots)
        if len(events):
            target, *others = self.targets(snapshots)
            yield target.weigh(events, self._clip, *others)


class _Judge(_WithTargets):
    def __init__(self, judged: Judged, costs: Collection[str]) -> None:
        super().__init__(judged)
        self._costs = costs

    def process(self, evidence: Any, *snapshots: Any) -> Iterator[Any]:
        yield from report({"evaluated": evidence.events})
        if evidence.sums is None:
            return
        targets, overlaps = self.targets(snapshots), []
        for target, own in zip(targets, (evidence, evidence.baseline), strict=False):
            overlap, newest = target.memory.overlap(own), target.model.newest
            if own.backdated and not overlap.certain:
                warning = (
                    f"{own.backdated:,} events are no later than the {target.name}'s newest, "
                    f"{format_time(newest)}. If it was trained on them, the estimates flatter it; the "
                    "verdict allows for that"
                )
                yield beam.pvalue.TaggedOutput(TALLY, Tally(warnings=[warning]))
            overlaps.append(overlap)
        yield conclude(evidence, overlaps, [target.model.newest for target in targets], self._costs)
