"""The job of `linucb score`: answer requests from a model file."""

from linucb.data.tally import Tally
from linucb.errors import UsageError
from linucb.io.catalogue import open_catalogue
from linucb.io.parsing.schema import with_items
from pipeline.jobs.batch import BatchJob
from pipeline.options.choosing import ScoreOptions
from transforms import ReadModel, ReadRequests, ScoreRequests


def score(options: ScoreOptions) -> Tally | None:
    assert options.output is not None
    job = BatchJob(options, options.output)
    model = job.pipeline | ReadModel(options.model)
    if options.training.arm_features and not model.settings.items:
        raise UsageError(
            f"{options.model} was trained without --arm-features, so it cannot use an item table"
        )
    settings = with_items(model.settings, options.training, options.reading)
    slots, catalogue = options.training.slots, open_catalogue(options.training, settings, options.reading)
    requests = job.read(
        ReadRequests(options.requests, settings, options.reading, alone=True, paged=bool(slots))
    )
    scorer = ScoreRequests(
        model.snapshots, settings, options.policy, top_k=options.top_k, slots=slots, catalogue=catalogue
    )
    scored = job.watch(requests.blocks | scorer)
    checked = job.check()
    written = job.write_decisions(scored.decisions, after=checked)

    job.check_outputs()
    result = job.run([checked], after=written)
    return result[0] if result else None
