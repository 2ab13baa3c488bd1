"""The job of `linucb evaluate`: judge a model's policy on a log."""

import os
from typing import Any

from linucb.data.tally import Tally
from linucb.io.catalogue import open_catalogue
from linucb.io.kinds import ChoiceKind, Logged
from linucb.io.paired import Baseline, PairedKind
from linucb.io.reader import Log
from pipeline.jobs.batch import BatchJob
from pipeline.options.judging import EvaluateOptions
from transforms import ReadModel
from transforms.evaluate import EvaluatePolicy, Judged, ScoreLog
from transforms.read import ReadLog

# No log is long enough to hold a choice this unlikely, and its weight would overflow the sums.
_LEAST_PROPENSITY = 1e-15


def evaluate(options: EvaluateOptions) -> tuple[Tally, Any] | None:
    """The counts, and the evaluation if any event has a weight."""
    # A name of its own, or this job would replace the records that training rejected.
    stem, extension = os.path.splitext(options.model)
    job = BatchJob(options, f"{stem}.evaluate{extension or '.avro'}")
    judged, kind = _opened(options, job, options.model, "ReadModel")
    if options.baseline:
        baseline, its_kind = _opened(options, job, options.baseline, "ReadBaseline")
        other = Baseline(its_kind, baseline.settings, frozenset(baseline.inputs))
        kind = PairedKind(**vars(kind), inputs=frozenset(judged.inputs), baseline=other)
        judged = judged._replace(baseline=baseline)
    log, trained = Log(options.log, kind, options.reading), [i for one in judged.both() for i in one.inputs]
    read = ReadLog(log, tuple if options.baseline else Logged, judged.settings, trained=trained)
    scored = job.read(read).blocks | ScoreLog(judged)
    events = job.rewarded(scored.events, read, options)
    evaluated = job.watch(
        events | EvaluatePolicy(judged, scored.evidence, clip=options.clip, slots=options.training.slots)
    )

    job.check_outputs()
    return job.run([job.check()], evaluated.result)


def _opened(options: EvaluateOptions, job: BatchJob, path: str, label: str) -> tuple[Judged, ChoiceKind]:
    stored = ReadModel(path, with_inputs=True)
    model, snapshots = stored.model, (job.pipeline | label >> stored).snapshots
    catalogue = open_catalogue(options.training, model.settings, options.reading, keep=False)
    kind = ChoiceKind(
        bool(options.rewards),
        options.dedup,
        with_propensities=True,
        known_arms=frozenset(model.arms),
        least_propensity=_LEAST_PROPENSITY,
        needs_candidates=bool(model.settings.layout.crossed) or not model.arms,
        catalogue=catalogue,
    )
    return Judged(snapshots, model.settings, model.inputs, options.policy, catalogue), kind
