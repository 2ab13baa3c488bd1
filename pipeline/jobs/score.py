"""The job of `linucb score`: answer requests from a model file."""

from linucb.data.tally import Tally
from pipeline.jobs.batch import BatchJob
from pipeline.options.choosing import ScoreOptions
from transforms import ReadModel, ReadRequests, ScoreRequests


def score(options: ScoreOptions) -> Tally | None:
    job, paged = BatchJob(options, options.output), bool(options.training.slots)

    model = job.pipeline | ReadModel(options.model)
    settings = options.with_new_items(model.settings)
    requests = job.read(ReadRequests(options.requests, settings, options.reading, alone=True, paged=paged))
    scorer = ScoreRequests(model.snapshots, settings, options.policy_for(settings), **job.scoring(settings))
    job.write_decisions(job.watch(requests.blocks | scorer).decisions)

    return job.run()
