"""What every batch job does around its own transforms: gather the side outputs, run, and tell the result."""

import json
import logging
import os
from collections import Counter
from contextlib import suppress
from typing import Any, TypeVar

import apache_beam as beam
from apache_beam.options.pipeline_options import DirectOptions

from linucb.data.tally import Tally
from linucb.errors import LinUCBError, UsageError
from linucb.features.settings import Settings
from linucb.io import output, storage
from linucb.io.catalogue import open_catalogue
from linucb.io.files import is_model
from linucb.io.listing import REJECTED_SUFFIX
from linucb.io.reader import check_spelled_alike
from pipeline.display.progress import showing_progress
from pipeline.display.summary import tell_notices
from pipeline.display.terminal import say, warn
from pipeline.options.base import JobOptions, JoinOptions
from pipeline.runners import launch
from transforms import DropDuplicates, ReadRewards, WriteDecisions, WriteRejected
from transforms.base import PCollection, side_list
from transforms.join import join_by, shards_for
from transforms.read import ReadLog

_Stage = TypeVar("_Stage")


def rejected_path(options: JobOptions, main_output: str) -> str:
    stem = os.path.splitext(main_output.removesuffix(".gz"))[0]
    return storage.absolute(options.rejected or stem + REJECTED_SUFFIX)


class BatchJob:
    """A pipeline whose stages' side outputs are gathered, checked, and brought back to the launcher."""

    def __init__(
        self,
        options: JobOptions,
        main_output: str,
        *,
        new_model: str | None = None,
        needs_events: bool = False,
        in_process: bool = False,
    ) -> None:
        """Rejected records, and the result on its way back, are kept beside `main_output`.

        The local workers of a job that is to run `in_process` are threads, whatever Beam's options say.
        """
        self._options, self._new_model, self._needs_events = options, new_model, needs_events
        self.beam_options = launch.beam_options(options)
        if in_process:
            self.beam_options.view_as(DirectOptions).direct_running_mode = "in_memory"
        with launch.plain_failures():
            self.pipeline = launch.new_pipeline(self.beam_options)
        self.rejected_path = rejected_path(options, storage.absolute(main_output))
        self._result_path = storage.draft_beside(self.rejected_path)
        self._drafts = [self._result_path]
        self._rejected: list[PCollection] = []
        self._tallies: list[PCollection] = []
        self._warnings: list[str] = []
        self._inputs = [path for path in (options.training.arm_features, options.training.catalogue) if path]
        self._checked: PCollection | None = None
        self._decisions_written: PCollection | None = None
        self.result: Any = None

    def check_outputs(self) -> None:
        """Refuse an output that cannot be written, or that would replace an input, another output or a model.

        The new model may replace a model, and nothing else.
        """
        model = self._new_model
        # A model that lies in a folder of events is not one of them.
        inputs = [path for path in self._inputs if path != model or not is_model(path)]
        inputs += [] if model else [self._options.model]
        taken, outputs = {os.path.realpath(storage.absolute(path)) for path in inputs}, []
        if self._options.output:
            output.check_format(self._options.output)
            outputs = output.shard_names(self._options.output, self._options.shards)
        for path in [*map(storage.absolute, filter(None, [model, *outputs])), self.rejected_path]:
            if os.path.realpath(path) in taken:
                raise UsageError(
                    f"{path} is also an input or another output, and would be overwritten; name another"
                )
            taken.add(os.path.realpath(path))
            storage.check_writable(path)
            if storage.exists(path) and not storage.is_empty(path) and is_model(path) != (path == model):
                found = "is not a model" if path == model else "is a model"
                raise UsageError(
                    f"{path} {found}, and would be overwritten; choose another name, or remove it"
                )

    def read(self, log: ReadLog) -> Any:
        """Its warnings are told now, while the run can still be stopped, and again in the JSON result."""
        warn(log.warnings)
        self._warnings += log.warnings
        self._inputs += log.listing.paths
        return self.watch(self.pipeline | log)

    def watch(self, stage: _Stage) -> _Stage:
        """Note the stage's `rejected` and `tally` outputs."""
        assert self._checked is None, "the counts have already been summed"
        self._tallies.append(stage.tally)  # type: ignore[attr-defined]
        if (rejected := getattr(stage, "rejected", None)) is not None:
            self._rejected.append(rejected)
        return stage

    def rewarded(self, events: PCollection, read: ReadLog, options: JoinOptions) -> PCollection:
        """The events of a log, each with its reward if there is a join, and each id once if that is asked."""
        if options.join:
            return self.joined(events, read, options).events
        dropping = DropDuplicates(shards_for(read.listing.size))
        return self.watch(events | dropping).events if options.dedup else events

    def joined(self, events: PCollection, read: ReadLog, options: JoinOptions, **more: Any) -> Any:
        """All the outputs of the join, which takes `more` as its arguments."""
        rules, rewarding = options.join, ReadRewards(options.rewards or (), read.settings, options.reading)
        assert rules is not None
        check_spelled_alike(read.first_ids, rewarding.first_ids)
        blocks = self.read(rewarding).blocks
        return self.watch(events | join_by(rules, blocks, shards=shards_for(read.listing.size), **more))

    def scoring(self, settings: Settings) -> dict[str, Any]:
        """What `ScoreRequests` is to offer and to report."""
        options = self._options
        catalogue = open_catalogue(options.training, settings, options.reading)
        return {"top_k": options.top_k, "slots": options.training.slots, "catalogue": catalogue}

    def _check(self) -> PCollection:
        """Write the rejected records and give the one total `Tally`, or fail. Outputs wait for this."""
        if self._checked is not None:
            return self._checked
        writer = WriteRejected(self.rejected_path, always=self._options.rejected is not None)
        self._drafts.append(writer.staging)
        written = self._rejected | "All rejected" >> beam.Flatten() | writer
        self._checked = (
            self._tallies
            | "All tallies" >> beam.Flatten()
            | "Sum tallies" >> beam.CombineGlobally(Tally.merged)
            | "Check"
            >> beam.Map(_check_counts, side_list(written), self._options.max_rejected, self._needs_events)
        )
        return self._checked

    def write_decisions(self, decisions: PCollection) -> None:
        assert self._options.output is not None
        writer = WriteDecisions(self._options.output, shards=self._options.shards, after=self._check())
        self._drafts.append(writer.staging)
        self._decisions_written = decisions | writer

    def ready(self) -> PCollection:
        """Complete once the counts have passed their check, and any decisions are written."""
        return self._check() if self._decisions_written is None else self._decisions_written

    def run(self, *tallies: PCollection, result: PCollection | None = None) -> Tally | None:
        """Run to the end. Gives the job's counts, with those of the outputs' `tallies`.

        The one JSON value in `result` becomes `self.result`. Gives None where the job is only built, or
        handed to a service that runs it later.
        """
        self.check_outputs()
        every = [self._check(), *tallies] | "Final tallies" >> beam.Flatten()
        once = self.pipeline | "At the end" >> beam.Impulse()
        awaited = not launch.only_builds(self.beam_options)
        path = self._result_path if awaited else None
        once | "Send result" >> beam.Map(
            _send, path, *map(side_list, (every, result, self._decisions_written))
        )
        if not awaited:
            with launch.plain_failures():
                self.pipeline.run()
            say("the job was built, and not run here")
            return None
        try:
            with launch.plain_failures(), showing_progress(self._options.command):
                _finish(self.pipeline.run())
            fields, self.result = json.loads(storage.read_bytes(self._result_path))
        finally:
            for draft in self._drafts:
                storage.remove(draft)
        tally = Tally(**fields | {"counts": Counter(fields["counts"])})
        tell_notices(tally, f"all are in {self.rejected_path}")
        tally.warnings += self._warnings
        return tally


def _finish(running: Any) -> None:
    try:
        running.wait_until_finish()
    except KeyboardInterrupt:
        # A cluster's job would run on without its drafts, and might yet replace the model.
        with suppress(NotImplementedError):
            running.cancel()
        raise


def _check_counts(tally: Any, written: Any, max_rejected: float, needs_events: bool) -> Any:
    kept = f"all are in {written[0]}" if written else ""
    tally.check(max_rejected, kept)
    if needs_events and not tally.counts["learned"]:
        raise LinUCBError(f"there is no event to learn: {tally.left_out()}{kept and f'; {kept}'}")
    return tally


def _send(_: Any, path: Any, tallies: Any, result: Any, after: Any) -> None:
    tally = Tally.merged(tallies)
    logging.info("linucb counts: %s", dict(tally.counts))
    if path is None:  # no launcher is waiting, so the job's log is all there is
        for notice in [*tally.skipped, *tally.warnings, *tally.examples.items()]:
            logging.warning("linucb: %s", notice)
        return
    storage.replace(path, json.dumps([vars(tally), next(iter(result), None)]).encode())
