"""Writing the model file: once for a batch, and after each change for a stream."""

import json
import logging
import math
import time
from dataclasses import dataclass, replace
from typing import Any

import apache_beam as beam
from apache_beam.coders import BooleanCoder, BytesCoder, StrUtf8Coder
from apache_beam.metrics import Metrics
from apache_beam.transforms.timeutil import TimeDomain
from apache_beam.transforms.userstate import BagStateSpec, ReadModifyWriteStateSpec, TimerSpec, on_timer
from apache_beam.transforms.window import GlobalWindow
from apache_beam.utils.timestamp import Timestamp

from linucb import model_file
from linucb.data.tally import Tally
from linucb.data.times import SECOND, Duration, as_duration, now
from linucb.errors import LinUCBError
from linucb.features.settings import Settings
from linucb.io import storage
from linucb.io.catalogue import CatalogueFile
from linucb.io.store import ModelStore
from linucb.model.model import Model, check_arm_count
from linucb.model.ranges import NO_RANGES, Ranges
from linucb.model.refitting import with_learned_prior
from transforms.base import PCollection, Stage, is_streaming, keyed, once, side, side_list
from transforms.model_state import NO_MODEL, InitialModel, ModelState
from transforms.reporting import METRICS_NAMESPACE

_REST = 9  # after a stream's write, times the processor time that it took


class WriteModel(Stage):
    """Write `Snapshot`s as the model file, atomically. Gives one `Tally` of the model, in batch.

    A batch writes once, when the collection `after` is complete, and fails if the file has changed since
    its digest was `expected` (by default, since this transform was made). It stores the one text in
    `carried`, and with `keep` or `keep_replaced` keeps the file that it replaces. A stream writes within
    `interval` of a change, but spends at most a tenth of its time, and `bytes_a_second`, on that. It starts
    from the model `initial`, and keeps `keep` hourly copies. If it is
    `restored` and the runner turns out to have no state for it, it fails and leaves the file alone. A
    stream's hybrid model takes in the items of its `catalogue`. A batch's `ranges` are given, and a stream's
    come among the snapshots, as the reports of `GuardEvents`.
    """

    def __init__(
        self,
        path: str,
        settings: Any,
        *,
        inputs: PCollection | None = None,
        after: PCollection | None = None,
        expected: str | None = None,
        interval: Duration = "5s",
        bytes_a_second: float = math.inf,
        keep: int = 0,
        initial: InitialModel = NO_MODEL,
        restored: bool = False,
        catalogue: CatalogueFile | None = None,
        carried: PCollection | None = None,
        keep_replaced: bool = False,
        ranges: Any = NO_RANGES,
    ) -> None:
        super().__init__()
        self._store = ModelStore(path)
        self._settings = settings
        self._inputs = inputs
        self._carried = carried
        self._ranges = ranges
        self._after = after
        self._expected = expected
        self._keep = keep if keep or keep_replaced else None
        self._refresh = _RefreshModel(
            self._store, settings, as_duration(interval), bytes_a_second, keep, initial, restored, catalogue
        )

    def expand(self, snapshots: PCollection) -> PCollection:
        if is_streaming(snapshots):
            on_one_key = keyed(snapshots | "To one key" >> beam.Map(_one_key), int)
            return on_one_key | "Refresh" >> beam.ParDo(self._refresh)
        return once(snapshots) | "Write" >> beam.Map(
            _write_model,
            self._store,
            self._expected or self._store.digest(),
            side(self._settings),
            beam.pvalue.AsIter(snapshots),
            side_list(self._inputs),
            side_list(self._carried),
            side(self._ranges),
            self._keep,
            side_list(self._after),
        )


def _one_key(snapshot: Any) -> Any:
    return 0, snapshot


def _write_model(
    _: Any,
    store: ModelStore,
    expected: str,
    settings: Any,
    snapshots: Any,
    inputs: Any,
    carried: Any,
    ranges: Any,
    keep: int | None,
    after: Any,
) -> Any:
    inputs = sorted(inputs, key=lambda item: (item.name, item.digest, item.since))
    model = Model(settings, snapshots, inputs, *carried, ranges=ranges)
    check_arm_count(len(model.arms))
    tally = Tally(warnings=model.warnings())
    tally.counts.update(
        arms=len(model.arm_names),
        features=settings.encoder.own,
        events=model.events,
    )
    tally.counts.update(shared_features=settings.shared_count)
    if keep is not None and (replaced := store.read_bytes()) and storage.digest_of(replaced) == expected:
        store.history.keep(replaced, keep)
    store.save(model, expected=expected)
    return tally


@dataclass(eq=False)
class _RefreshModel(beam.DoFn):
    store: ModelStore
    settings: Settings
    interval: int
    bytes_a_second: float
    keep: int
    initial: InitialModel
    restored: bool
    catalogue: CatalogueFile | None
    rests_until: int = 0

    SNAPSHOTS = BagStateSpec("snapshots", BytesCoder())
    STAMP = ReadModifyWriteStateSpec("stamp", StrUtf8Coder())
    UNWRITTEN = ReadModifyWriteStateSpec("unwritten", BooleanCoder())
    REPORT = ReadModifyWriteStateSpec("report", StrUtf8Coder())
    WRITE = TimerSpec("model_write", TimeDomain.REAL_TIME)
    END = TimerSpec("model_end", TimeDomain.WATERMARK)

    def process(
        self,
        element: Any,
        snapshots: Any = beam.DoFn.StateParam(SNAPSHOTS),
        stamp: Any = beam.DoFn.StateParam(STAMP),
        unwritten: Any = beam.DoFn.StateParam(UNWRITTEN),
        report: Any = beam.DoFn.StateParam(REPORT),
        write: Any = beam.DoFn.TimerParam(WRITE),
        end: Any = beam.DoFn.TimerParam(END),
    ) -> None:
        if self.restored and stamp.read() is None:
            raise LinUCBError(
                f"the restored state holds no model, so {self.store.path} is left alone. Restore an earlier "
                f"savepoint, or remove {self.store.path}.start and start a new job with --resume"
            )
        if isinstance(news := element[1], str):
            report.write(news)
        else:
            ModelState(snapshots, stamp, self.settings, self.initial).add([news])
        if not unwritten.read():
            write.set(Timestamp(micros=max(now() + self.interval, self.rests_until)))
            end.set(GlobalWindow().max_timestamp())
        unwritten.write(True)  # also if it was, so that the bundle's next read need not ask the runner

    @on_timer(WRITE)
    def at_interval(
        self,
        snapshots: Any = beam.DoFn.StateParam(SNAPSHOTS),
        stamp: Any = beam.DoFn.StateParam(STAMP),
        unwritten: Any = beam.DoFn.StateParam(UNWRITTEN),
        report: Any = beam.DoFn.StateParam(REPORT),
        write: Any = beam.DoFn.TimerParam(WRITE),
    ) -> None:
        try:
            self._write(snapshots, stamp, unwritten, report)
        except LinUCBError as error:  # a full disk or an outage is no reason to stop answering requests
            logging.error("linucb: the model file is out of date: %s", error.args[-1])
            Metrics.counter(METRICS_NAMESPACE, "model_write_failures").inc()
            write.set(Timestamp(micros=now() + max(self.interval, SECOND)))

    @on_timer(END)
    def at_end(
        self,
        snapshots: Any = beam.DoFn.StateParam(SNAPSHOTS),
        stamp: Any = beam.DoFn.StateParam(STAMP),
        unwritten: Any = beam.DoFn.StateParam(UNWRITTEN),
        report: Any = beam.DoFn.StateParam(REPORT),
        write: Any = beam.DoFn.TimerParam(WRITE),
    ) -> None:
        write.clear()  # or Flink's drain never ends
        self._write(snapshots, stamp, unwritten, report)

    def _write(self, snapshots: Any, stamp: Any, unwritten: Any, report: Any) -> None:
        if unwritten.read():
            started, inputs = time.thread_time(), first.inputs if (first := self.initial.model) else ()
            model = ModelState(snapshots, stamp, self.settings, self.initial).model()
            told = json.loads(report.read() or "{}")
            ranges = Ranges.from_json(told.get("ranges", {}))
            model = Model(
                model.settings, model.arms.values(), inputs, ranges=ranges, alarm=told.get("alarm", "")
            )
            if model.alarm:
                logging.error("linucb: %s", model.alarm)
            model = model.with_items(self.catalogue.current() if self.catalogue else None)
            model = with_learned_prior(model.under(self.initial.with_latest_prior(model.settings)))
            if self.initial.store:
                retired = self.store.retired(self.settings.retired, fresh=True)
                if retired != model.settings.retired:
                    model = model.under(replace(model.settings, retired=retired))
            self.store.save_bytes(data := model_file.to_bytes(model))
            self.store.history.keep_hourly(data, self.keep)
            unwritten.clear()
            rest = max(_REST * (time.thread_time() - started), len(data) / self.bytes_a_second)
            self.rests_until = now() + int(rest * SECOND)
            Metrics.gauge(METRICS_NAMESPACE, "model_events").set(model.events)
            Metrics.gauge(METRICS_NAMESPACE, "model_written_at").set(now() // SECOND)
