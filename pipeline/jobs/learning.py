"""What a batch that writes a model does around its transforms: resuming, hot arms, notices and checks."""

from typing import Any, NamedTuple

from linucb.features.changes import dropped_features
from linucb.io.parsing.resumed import changes
from linucb.io.store import ModelStore
from linucb.model.gauge import Gauge
from linucb.report.description import described_columns
from linucb.stream.checkpoint import refuse_if_streaming
from pipeline.display.terminal import say
from pipeline.jobs.batch import BatchJob
from pipeline.options.learning import TrainOptions
from pipeline.runners.launch import runner_name, worker_count
from transforms import ReadEvents, ReadRequests
from transforms.base import PCollection
from transforms.guard import Screened, ScreenEvents
from transforms.learn import hot_arms
from transforms.read import EventLog
from transforms.resuming import CheckRewardRate, PackCarried, continued

_MOST_READERS = 4  # threads; more would only wait for the learner, each with its blocks


class Joined(NamedTuple):
    events: PCollection
    amendments: PCollection | None = None  # of the events that the resumed model has learned
    carried: PCollection | None = None  # the joins that stay open


class LearningJob(BatchJob):
    def __init__(self, options: TrainOptions) -> None:
        store = ModelStore(options.model)
        # The local runner gives the learner to one worker, and the reader too unless a shuffle lies between.
        # That worker then reads in threads, and other processes would be started only to wait.
        fused = not (options.is_joining or options.dedup or options.learn == "summed")
        super().__init__(
            options,
            store.path,
            new_model=store.path,
            needs_events=not options.resume,
            in_process=fused and not options.requests,
        )
        self._train = options
        self.check_outputs()  # also before the log is looked at, which takes a while
        refuse_if_streaming(store.path)
        self._digest = store.digest()  # before the resumed model is read, which may be the same file
        threads = (
            worker_count(self.beam_options) if fused and runner_name(self.beam_options) == "direct" else 1
        )
        self._read = ReadEvents(
            options.events,
            options.reading,
            options.training,
            resume=options.resume,
            decisions=options.is_joining,
            with_ids=options.dedup,
            rewards=options.rewards or (),
            threads=min(threads, _MOST_READERS),
        )
        self._resumed = self._read.resumed
        self.settings = self._read.settings

    def read_events(self) -> EventLog:
        log: EventLog = self.read(self._read)
        if self._resumed:
            for notice in changes(self._resumed.settings, self.settings, self._train.training):
                say(notice)
        if self._read.visitor is not None:
            fields = ", ".join(f"{name!r:.40}" for name in self._read.visitor[:20]) or "none"
            say(f"the visitor's features are {fields}; --features chooses among them")
        for line in described_columns(self.settings):
            say(line)
        return log

    def join_rewards(self, log: EventLog) -> Joined:
        options = self._train
        if not options.join:
            return Joined(self.rewarded(log.events, self._read, options))
        earlier = continued(self.pipeline, options.resume, self._resumed, log.settings)
        outputs = self.joined(log.events, self._read, options, continued=earlier)
        return Joined(
            outputs.events, None if earlier.carried is None else outputs.amendments, outputs.carried
        )

    def screen(self, joined: Joined, log: EventLog) -> Screened:
        """Without outliers, and with `carried` as the model keeps it. A collapse of the rewards fails."""
        options, resumed = self._train, self._resumed
        stated = Gauge(self.settings.encoder).stated(options.reward_range, options.feature_range)
        learned = Gauge((resumed or self).settings.encoder).first_ranges(resumed).stating(stated)
        screen = ScreenEvents(log.settings, learned, joined.amendments, joined.carried)
        screened: Screened = self.watch(joined.events | screen)
        if resumed and options.min_reward_ratio:
            check = CheckRewardRate(resumed, options.default_reward, options.min_reward_ratio)
            self.watch((screened.events, screened.held) | check)
        if options.join:
            return screened._replace(
                carried=self.watch(screened.carried | PackCarried(options.join.wait)).text
            )
        return screened

    def read_requests(self, paths: list[str], settings: Any) -> PCollection:
        reading, paged = self._train.reading.at_any_time(), bool(self._train.training.slots)
        return self.read(ReadRequests(paths, settings, reading, known=self.settings, paged=paged)).blocks

    def learning(self) -> dict[str, Any]:
        """How `LearnArms` is to spread its work over this job's workers."""
        workers, learn = worker_count(self.beam_options), self._train.learn
        if workers == 1:
            return {"learn": learn}
        hot = self._hot_arms(workers) if learn == "auto" and not self.settings.shared_only else []
        return {"learn": learn, "hot": hot, "shards": 2 * workers}

    def _hot_arms(self, workers: int) -> list[str]:
        hot = hot_arms(self._read.sampled_arms(), workers)
        if hot:
            names = ", ".join(f"{arm!r:.40}" for arm in hot[:5]) + ", ..." * (len(hot) > 5)
            say(
                f"the events of {names} are summed before the shuffle, since so hot a key would hold back "
                f"{workers} workers; --learn per-event steps through them"
            )
        return hot

    def saving(self) -> dict[str, Any]:
        """When `WriteModel` may replace the file, and whether it keeps the old one."""
        return {
            "after": self.ready(),
            "expected": self._digest,
            "keep": self._train.keep_models,
            "keep_replaced": bool(self._resumed and dropped_features(self._resumed.settings, self.settings)),
        }
