"""The job of `linucb train`: learn a model from a log, and answer requests from it."""

from linucb.data.tally import Tally
from pipeline.jobs.learning import LearningJob
from pipeline.options.learning import TrainOptions
from transforms import LearnArms, ScoreRequests, WriteModel
from transforms.guard import LearnHeld


def train(options: TrainOptions) -> Tally | None:
    job = LearningJob(options)

    log = job.read_events()
    joined = job.screen(job.join_rewards(log), log)
    learner = LearnArms(log.settings, resume=log.resumed, amendments=joined.amendments, **job.learning())
    snapshots = job.watch(joined.events | learner).snapshots
    held = LearnHeld(joined.held, log.settings, summed=options.learn == "summed")
    snapshots = job.watch(snapshots | held).snapshots
    if options.requests:
        requests = job.read_requests(options.requests, log.settings)
        policy = options.policy_for(job.settings)
        scorer = ScoreRequests(snapshots, log.settings, policy, **job.scoring(job.settings))
        job.write_decisions(job.watch(requests | scorer).decisions)
    written = snapshots | WriteModel(
        options.model,
        log.settings,
        inputs=log.inputs,
        carried=joined.carried,
        ranges=joined.ranges,
        **job.saving(),
    )

    return job.run(written)
