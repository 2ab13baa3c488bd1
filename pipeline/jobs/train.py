"""The job of `linucb train`: learn a model from a log, and answer requests from it."""

from linucb.data.tally import Tally
from pipeline.jobs.learning import LearningJob
from pipeline.options.learning import TrainOptions
from transforms import LearnArms, ScoreRequests, WriteModel


def train(options: TrainOptions) -> Tally | None:
    job = LearningJob(options)

    log = job.read_events()
    joined = job.join_rewards(log)
    learner = LearnArms(log.settings, resume=log.resumed, amendments=joined.amendments, **job.learning())
    snapshots = job.watch(joined.events | learner).snapshots
    if options.requests:
        requests = job.read_requests(options.requests, log.settings)
        scorer = ScoreRequests(snapshots, log.settings, options.policy, **job.scoring(job.settings))
        job.write_decisions(job.watch(requests | scorer).decisions)
    written = snapshots | WriteModel(
        options.model, log.settings, inputs=log.inputs, carried=joined.carried, **job.saving()
    )

    return job.run(written)
