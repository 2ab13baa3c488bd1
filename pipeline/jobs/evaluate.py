"""The job of `linucb evaluate`: judge a model's policy on a log."""

import os
from typing import Any

from linucb.data.tally import Tally
from linucb.evaluation.pages import MARGINAL
from linucb.io.catalogue import open_catalogue
from linucb.io.experiment_log import cost_metrics
from linucb.io.judged_log import JudgedKind, JudgedPair
from linucb.io.kinds import VISITOR_COLUMNS, Baseline, Logged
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

    judged, kind = _read_models(options, job)
    trained = [learned for model in judged.both() for learned in model.inputs]
    block_type = tuple if options.baseline else Logged
    read = ReadLog(Log(options.log, kind, options.reading), block_type, judged.settings, trained=trained)
    scored = job.read(read).blocks | ScoreLog(judged)
    events = job.rewarded(scored.events, read, options)
    costs = cost_metrics(judged.settings, options.reading)
    evaluator = EvaluatePolicy(
        judged, scored.evidence, clip=options.clip, slots=options.training.slots, costs=costs
    )
    evaluated = job.watch(events | evaluator)

    tally = job.run(result=evaluated.result)
    return (tally, job.result and job.result | {"policy": judged.policy.name}) if tally else None


def _read_models(options: EvaluateOptions, job: BatchJob) -> tuple[Judged, JudgedKind]:
    """The model, with any baseline, and how the log is read for them."""
    judged, kind = _read_model(options, job, options.model, "ReadModel")
    if not options.baseline:
        return judged, kind
    baseline, its_kind = _read_model(options, job, options.baseline, "ReadBaseline")
    other = Baseline(its_kind, baseline.settings, frozenset(baseline.inputs))
    paired = JudgedPair(**vars(kind), inputs=frozenset(judged.inputs), baseline=other)
    return judged._replace(baseline=baseline), paired


def _read_model(options: EvaluateOptions, job: BatchJob, path: str, label: str) -> tuple[Judged, JudgedKind]:
    stored = ReadModel(path, with_inputs=True)
    model, snapshots = stored.model, (job.pipeline | label >> stored).snapshots
    catalogue = open_catalogue(options.training, model.settings, options.reading, keep=False)
    kind = JudgedKind(
        bool(options.rewards),
        options.dedup,
        with_propensities=True,
        known_arms=frozenset(model.arms),
        least_propensity=_LEAST_PROPENSITY,
        needs_candidates=not model.arm_names,
        catalogue=catalogue,
        visitors=[options.visitor_column] if options.visitor_column else VISITOR_COLUMNS,
        marginal=options.propensities == MARGINAL,
    )
    policy = options.policy_for(model.settings)
    return Judged(
        snapshots, model.settings, model.inputs, policy, catalogue, None, options.propensities
    ), kind
