"""The start of a stream on folders: its first model, and the open joins that it takes over."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from linucb import model_file
from linucb.data.times import NO_TIME, now
from linucb.errors import LinUCBError, UsageError
from linucb.features.changes import carries_over, dropped_features
from linucb.features.settings import Settings
from linucb.features.statistics import Statistics, completed
from linucb.io import files
from linucb.io.catalogue import CatalogueFile
from linucb.io.formats.table import Table
from linucb.io.kinds import EventKind
from linucb.io.options import Reading, Training
from linucb.io.parsing.parser import respelled
from linucb.io.parsing.resumed import changes
from linucb.io.parsing.schema import NeedsRecords, check_named, infer_settings
from linucb.io.reader import EVENTS, REQUESTS, REWARDS, Reader
from linucb.io.sampling import LogSample, fitted_to
from linucb.io.store import ModelStore
from linucb.join.batch import Carried
from linucb.join.open_joins import OpenJoins
from linucb.join.rules import JoinRules
from linucb.model.model import Model
from linucb.model.revisions import Revisions
from linucb.model.unlearning import reopened
from linucb.report.description import described_columns
from linucb.stream.checkpoint import Checkpoint, state_folder
from linucb.stream.inbox import input_files
from linucb.stream.loop import Controls
from linucb.stream.outbox import Outbox
from linucb.stream.publisher import INPUTS_LISTED, CheckpointedModel
from linucb.stream.start import StartingModel, check_new_model, starting_model

# For new categories, it looks again at this much of the newest that it has read already.
_FILES, _BYTES = 200, 2**26
_UPPER_UUID = re.compile(r"[0-9A-F]{8}(-[0-9A-F]{4}){3}-[0-9A-F]{12}")


@dataclass
class FolderStart:
    store: ModelStore
    checkpoint: Checkpoint
    folders: Mapping[str, str]  # by role
    training: Training
    reading: Reading
    keep_models: int
    controls: Controls

    def first_model(self, resume: str | None, empty: Callable[[], Model] | None) -> Model | None:
        """With none to go on from, the `empty` one or one for the first records. None if stopped before."""
        if (model := self._found_model(resume, empty)) is None:
            return None
        return model.under(replace(model.settings, retired=self.store.still_retired(model.settings.retired)))

    def _found_model(self, resume: str | None, empty: Callable[[], Model] | None) -> Model | None:
        start = starting_model(self.store, resume, CheckpointedModel(self.checkpoint, self.store))
        if start is None and empty:
            self.store.save(model := empty())
            start = StartingModel(model, self.store.path)
        if start is None or (settings := self._settings_after(start)) is None:
            return self._await_features()
        source = start.file or state_folder(self.store.path)
        self.controls.tell(f"going on from {source}, with {start.model.events:,} events learned")
        return self._changed(start.model, self._with_new_categories(settings))

    def refitted(self, model: Model, catalogue: CatalogueFile | None) -> Model:
        """An automatic model, with its encoding fitted to the records that there are by now."""
        if not model.settings.encoder.is_provisional:
            return model
        paths, kind = (
            sorted(input_files(self.folders[EVENTS], self.reading)),
            EventKind(REWARDS in self.folders, catalogue=catalogue),
        )
        rewards = (
            sorted(input_files(self.folders[REWARDS], self.reading.for_rewards())) if kind.joining else []
        )
        waiting = list(OpenJoins(self.checkpoint.bags, JoinRules(1)).decisions())
        model = fitted_to(model, LogSample(paths, kind, self.reading, rewards), waiting)
        for line in () if model.settings.encoder.is_provisional else described_columns(model.settings):
            self.controls.tell(line)
        return model

    def _settings_after(self, start: StartingModel) -> Settings | None:
        """None where other features are asked for after a first start that came to nothing."""
        old = start.model.settings
        if start.file or start.model.arms or self.checkpoint.fact("counts", {}).get("opened"):
            return infer_settings(self.training, self.reading, [], old)
        try:
            settings = infer_settings(self.training, self.reading, [], old)
        except UsageError:
            return None
        return settings if settings.encoder == old.encoder else None

    def _await_features(self) -> Model | None:
        check_new_model(self.training)
        named = self.training.dimension or self.training.features or self.training.shared_only
        told = None
        while True:
            events = sample = _sample(self.folders[EVENTS], self.reading)
            if not events and REQUESTS in self.folders:
                sample = _sample(self.folders[REQUESTS], self.reading.at_any_time())
            problem = "no records yet"
            try:
                check_named(events, self.reading, ["arm_column", "id_column", "time_column", "weight_column"])
                settings = infer_settings(self.training, self.reading, sample)
                if sample or named:
                    return Model(settings)
            except UsageError as error:
                # What is wrong from the start is a wrong call. A bad file that comes later stops nothing.
                if told is None and not isinstance(error, NeedsRecords):
                    raise
                problem = str(error) if sample else problem
            if problem != told:
                self.controls.tell(f"waiting for records that show the features: {problem}")
            told = problem
            if self.controls.stop.wait(0.5 if sample else 0.1):
                return None

    def _with_new_categories(self, settings: Settings) -> Settings:
        found = None
        try:
            reader = Reader(EventKind(REWARDS in self.folders), settings, self.reading)
            for path in self._unread_and_newest() if settings.encoder.categories else ():
                parts = []
                with suppress(LinUCBError):  # the file is set aside once the stream runs
                    parts = [reader.statistics(split) for split in files.plan(path, self.reading)]
                found = Statistics.merged([found, *parts])
            return completed(settings, found, False)
        except UsageError as error:
            self.controls.tell(f"warning: new categories are left out, since {error}")
            return settings

    def _unread_and_newest(self) -> Iterator[str]:
        stamps = input_files(self.folders[EVENTS], self.reading)
        read = self.checkpoint.files(EVENTS)
        looked = 0
        for rank, path in enumerate(sorted(stamps, key=lambda path: -stamps[path][1])):
            if stamps[path] != read.get(path) or (rank < _FILES and looked < _BYTES):
                looked += stamps[path][0]
                yield path

    def _changed(self, model: Model, settings: Settings) -> Model:
        """The model under these settings. If it loses features by that, it is first kept whole."""
        for notice in changes(model.settings, settings, self.training):
            self.controls.tell(notice)
        if dropped_features(model.settings, settings):
            inputs = model.inputs or self.checkpoint.newest_progress(EVENTS, INPUTS_LISTED)
            whole = Model(model.settings, model.arms.values(), inputs)
            copy = self.store.history.keep(model_file.to_bytes(whole), self.keep_models)
            self.checkpoint.commit()
            self.checkpoint.keep_with(self.store.path, copy)
        return model.under(settings)

    def carry_joins_over(self, settings: Settings, outbox: Outbox) -> None:
        """Their encoded contexts follow a change of features, and mean nothing to another model."""
        checkpoint = self.checkpoint
        rules = JoinRules(1)  # no deadline is set here, so any wait will do
        if not checkpoint.fact("one spelling of ids"):
            OpenJoins(checkpoint.bags, rules).rewrite(_as_read_now)
            checkpoint.set_fact("one spelling of ids", True)
        stored = checkpoint.fact("settings")
        if not stored or (old := Settings.from_json(stored)).encoder == settings.encoder:
            return
        if carries_over(old.encoder, settings.encoder):
            OpenJoins(checkpoint.bags, rules, Revisions([old, settings], 1)).rewrite()
            return
        message = "the stream went on from a model with other features while this decision was waiting"
        if abandoned := OpenJoins(checkpoint.bags, rules).abandon(message):
            outbox.write([], abandoned)
            checkpoint.set_fact("counts", checkpoint.fact("counts", {}) | {"opened": 0, "closed": 0})
            self.controls.tell(
                f"warning: {len(abandoned):,} open joins are rejected, since the features have changed"
            )

    def take_over_joins(self, model: Model, rules: JoinRules, grace: int) -> Model:
        """Move those that a batch left open from the model to the checkpoint, unless that has closed them."""
        checkpoint, joins = self.checkpoint, OpenJoins(self.checkpoint.bags, rules)
        carried = Carried.from_text(model.carried)
        if not (decisions := carried.decisions.take(joins.admits(carried.decisions))):
            return model
        model, carried, notice = reopened(model, replace(carried, decisions=decisions))
        arrival, counts = checkpoint.fact("clock", NO_TIME), checkpoint.fact("counts", {})
        joins.add_decisions(carried.decisions, arrival)
        joins.add_rewards(carried.unlisted_rewards, arrival)
        checkpoint.set_fact("counts", counts | {"opened": counts.get("opened", 0) + len(decisions)})
        if not checkpoint.fact("attended"):  # as after an outage, so that their rewards have a grace to come
            checkpoint.set_fact("attended", (int(decisions.times.min()), now(), grace))
        self.controls.tell(notice)
        return model


def _as_read_now(stored_id: str) -> str:
    """Older checkpoints hold `101.0`, or a UUID in upper case, as it came."""
    return stored_id.lower() if _UPPER_UUID.fullmatch(stored_id) else respelled(stored_id)


def _sample(folder: str, reading: Reading) -> list[Table]:
    tables: list[Table] = []
    for path in sorted(input_files(folder, reading)):
        with suppress(LinUCBError):  # it is set aside once the stream runs
            tables += [table for table in files.sample([path], reading) if len(table)]
        if len(tables) >= 50 or sum(map(len, tables)) >= 1000:
            break
    return tables
