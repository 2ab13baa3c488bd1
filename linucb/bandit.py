"""`Bandit`: the job's model and decisions in one process, without Beam."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from importlib import import_module
from numbers import Integral
from time import time
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from linucb import model_file
from linucb.data.arrays import Floats, texts
from linucb.data.decisions import Decision, Decisions, Rating, jsonable
from linucb.data.events import RECORD, Events
from linucb.data.limits import MAX_MAGNITUDE, MAX_NAME, MAX_SLOTS
from linucb.data.requests import Candidates, FreshIds, Request, Requests, fresh_id
from linucb.data.times import NO_TIME, SECOND, Duration, as_duration, as_record_time, now
from linucb.data.values import (
    MAPPING,
    Features,
    as_arm,
    as_candidates,
    as_number,
    as_slot,
    as_slot_count,
    as_text,
    as_weight,
    plain_numbers,
)
from linucb.errors import UsageError
from linucb.features.encoder import Encoder
from linucb.features.fitting import SAMPLE_ROWS, unfitted
from linucb.features.records import Record, RecordEncoder, record_encoder
from linucb.features.settings import Settings
from linucb.features.tables import Rows, as_items, as_record, as_row, listed, named_after
from linucb.features.terms.cross import DEFAULT_DIMENSION
from linucb.io.store import ModelStore
from linucb.model.model import Model
from linucb.model.online import OnlineModel
from linucb.model.refitting import early_events, refitted
from linucb.policy.explanation import Explanation, explain
from linucb.policy.policy import Alpha, Policy, policy_for, remembered
from linucb.policy.scorer import Scorer

if TYPE_CHECKING:
    from linucb.io.catalogue import CatalogueFile

Context = ArrayLike | Mapping[str, Any]
CandidateList = Sequence[str | int | Mapping[str, Any]]
Path = str | os.PathLike[str]


class Bandit:
    """Learns and chooses, and reads and writes the job's model file. Safe to share between threads.

    A context is a list of numbers or, for a model with named features, a mapping from column to value.
    A value that cannot be used raises `BadRecord`, a `ValueError`, and leaves the model as it was.
    """

    training: Mapping[str, Any] | None = None  # the result of `linucb train`, for one that `fit` made

    def __init__(
        self,
        dimension: int | None = None,
        alpha: Alpha | None = None,
        ridge: float | str | None = None,
        *,
        policy: str | None = None,
        epsilon: float | None = None,
        seed: int = 0,
        horizon: int | None = None,
        delta: float | None = None,
        shared_dimension: int = 0,
        half_life: Duration | None = None,
        arm_ttl: Duration | None = None,
        shared_only: bool = False,
        slots: int | None = None,
        catalogue: Path | None = None,
        control: float | None = None,
        control_policy: str = "random",
        control_by: str | None = None,
        use: Sequence[str] = (),
        ignore: Sequence[str] = (),
    ) -> None:
        """Without a `dimension`, the encoding is automatic. With `shared_only`, it is the hashed one."""
        if shared_dimension and (shared_only or dimension is None):
            raise UsageError(
                "only a model with a `dimension` of its own for each arm takes a shared_dimension"
            )
        if (
            not isinstance(dimension or 1, Integral)
            or (dimension is not None and dimension < 1)
            or shared_dimension < 0
        ):
            raise UsageError(f"a context needs 1 or more numbers, not {dimension!r}")
        if shared_only and ridge not in (None, "auto"):
            encoder = Encoder.of(crossed=int(dimension or DEFAULT_DIMENSION))
        elif shared_only or dimension is None:
            encoder = unfitted(use, ignore, _items_of(catalogue), shared_only, dimension and int(dimension))
        else:
            encoder = Encoder.of(context=int(dimension), shared_context=int(shared_dimension))
        if (use or ignore) and not encoder.fitted:
            raise UsageError("use and ignore pick the columns of an automatic model, which has no dimension")
        settings = Settings(
            encoder,
            half_life=None if half_life is None else as_duration(half_life),
            arm_ttl=None if arm_ttl is None else as_duration(arm_ttl),
        ).with_ridge("auto" if ridge is None and encoder.fitted else ridge)
        given = {"policy": policy, "alpha": alpha, "epsilon": epsilon, "horizon": horizon, "delta": delta}
        group = {"control": control, "control_policy": control_policy, "control_by": control_by}
        self._start(None, _checked_slots(slots), seed=seed, **given, **group)
        self._open(Model(settings.with_slots(self._slots or 1)), catalogue)

    @classmethod
    def load(
        cls,
        path: Path,
        alpha: Alpha | None = None,
        *,
        policy: str | None = None,
        epsilon: float | None = None,
        seed: int = 0,
        horizon: int | None = None,
        delta: float | None = None,
        watch: Duration | None = None,
        slots: int | None = None,
        catalogue: Path | None = None,
        control: float | None = None,
        control_policy: str = "random",
        control_by: str | None = None,
    ) -> Self:
        """Open a model file. With `watch`, choosing calls `reload` whenever that much time has passed."""
        store = ModelStore(path, None if watch is None else as_duration(watch) / SECOND)
        given = {"policy": policy, "alpha": alpha, "epsilon": epsilon, "horizon": horizon, "delta": delta}
        group = {"control": control, "control_policy": control_policy, "control_by": control_by}
        bandit = cls.__new__(cls)
        bandit._start(store, _checked_slots(slots), seed=seed, **given, **group)
        bandit._open(store.load(), catalogue)
        bandit._follows |= watch is not None
        return bandit

    @classmethod
    def fit(cls, table: Any, **options: Any) -> Self:
        """Run the Beam job of `linucb train` on a table or a path, with its options as keywords."""
        fitted: Self = import_module("pipeline.notebook").fit(cls, table, options)
        return fitted

    def _start(self, store: ModelStore | None, slots: int, **given: Any) -> None:
        self._given = given  # the policy's options; each model that is opened supplies the rest
        control = policy_for({}, given).control
        self._store, self._slots, self._follows = store, slots, False
        self._control_by = control.by if control else None
        self._retiring: dict[str, bool] = {}  # the arms that were retired or reinstated on this object
        self._lock, self._reloading = threading.Lock(), threading.Lock()

    def _open(self, model: Model, catalogue: "Path | CatalogueFile | None") -> None:
        """All that is slow is done before the lock is taken, so that other threads go on choosing."""
        file = None
        if catalogue is not None:
            from linucb.io.catalogue import CatalogueFile  # the readers of tables are slow to import

            if isinstance(catalogue, CatalogueFile):
                file = catalogue.for_model(model.settings)
            else:
                file = CatalogueFile(catalogue, model.settings)
            self._follows = True
        if (policy := remembered(model.settings.policy, self._given)) != model.settings.policy:
            model = model.under(replace(model.settings, policy=policy))
        online = OnlineModel(model, file.current() if file else None)
        online.retire(self._retiring.copy())
        state = _State(online, policy_for(policy, self._given), self._control_by)
        with self._lock:
            online.retire(self._retiring)  # which another thread may just have changed
            self._state, self._catalogue = state, file

    def __getstate__(self) -> dict[str, Any]:
        """For `pickle` and `copy`. Any copy learns by itself."""
        with self._lock:
            model, state = self._state.online.model(), self.__dict__ | {"_retiring": self._retiring.copy()}
        own = {"_state": model_file.to_bytes(model), "_store": deepcopy(self._store)}
        return state | own | {"_lock": None, "_reloading": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _lock=threading.Lock(), _reloading=threading.Lock())
        self._open(model_file.read(state["_state"], "a copied Bandit"), self._catalogue)

    @property
    def arms(self) -> list[str]:
        with self._lock:
            return self._state.online.model().arm_names

    @property
    def retired(self) -> list[str]:
        """The arms that are never chosen."""
        return list(self.settings.retired)

    @property
    def features(self) -> list[str]:
        return self.settings.feature_names

    @property
    def settings(self) -> Settings:
        return self._state.online.settings

    @property
    def catalogue_file(self) -> "CatalogueFile | None":
        return self._catalogue

    @property
    def model_version(self) -> int:
        """How many events the model has learned."""
        with self._lock:
            return self._state.online.events

    def choose(
        self,
        context: Context | None = None,
        candidates: CandidateList | None = None,
        event_id: str | int | None = None,
        *,
        candidate_contexts: ArrayLike | None = None,
        shared_context: ArrayLike | None = None,
        candidate_shared_contexts: ArrayLike | None = None,
        top_k: int | None = None,
        timestamp: Any = None,
        slots: int | None = None,
        exclude: Sequence[str | int] | None = None,
        pin: Mapping[Any, str | int] | None = None,
        where: Mapping[str, Any] | None = None,
        max_per: Mapping[str, int] | None = None,
    ) -> Decision:
        """Choose among the `candidates`, or among all the model's arms. A mapping may be a whole request."""
        state = self._current() if self._follows else self._state
        top_k = 0 if top_k is None else _checked(top_k)
        slots = 0 if slots is None else _checked_slots(slots)
        has_rules = not (exclude is None and pin is None and where is None and max_per is None)
        record: dict[str, Any]
        if (
            candidate_contexts is shared_context is candidate_shared_contexts is timestamp is None
            and not has_rules
            and (candidates is None or type(candidates) is list)
        ):
            with self._lock:
                if (vector := plain_numbers(context, state.plain_shape)) is not None:
                    # The common call, whose context needs no encoding.
                    record = {"context": vector}
                    request: Any = vector, None, None, None
                    if candidates is not None:
                        record["candidates"] = candidates = candidates.copy()
                        names, items, _ = state.reader.candidates(candidates)
                        request = vector, names, items, None
                    name = (event_id is not None and as_text(event_id, "event_id")) or fresh_id()
                    return state.scorer().choose_one(
                        request, name, time(), record, top_k, slots or self._slots
                    )
        record = as_record(
            state.reader.encoder,
            context,
            candidates,
            candidate_contexts=candidate_contexts,
            shared_context=shared_context,
            candidate_shared_contexts=candidate_shared_contexts,
        )
        if has_rules:
            record |= _rule_fields(state.reader, exclude=exclude, pin=pin, where=where, max_per=max_per)
        return self._choose(state, top_k, record, timestamp, event_id, slots)

    def chooser(self, top_k: int | None) -> Callable[[Record, Any], Decision]:
        """For a server, `choose` from the present model and catalogue, for records that need no copy."""
        return partial(self._choose, self._current(), _checked(top_k))

    def _choose(
        self,
        state: "_State",
        top_k: int,
        record: Record,
        timestamp: Any,
        event_id: Any = None,
        slots: int = 0,
    ) -> Decision:
        with self._lock:
            spelled = (reader := state.reader).spelled(record)
            if state.is_provisional:
                reader = state.note(spelled.get("candidates"))
            event_id = reader.field(spelled, "event_id") if event_id is None else event_id
            timestamp = reader.field(spelled, "timestamp") if timestamp is None else timestamp
            seconds = time() if timestamp is None else as_record_time(timestamp) / SECOND
            if self._slots and not slots:
                slots = self._slots_asked(reader, spelled) or self._slots
            key = (by := self._control_by) and as_text(reader.own_field(spelled, by), by)
            request = reader.request(spelled)
            name = as_text(event_id, "event_id") or fresh_id()
            return state.scorer().choose_one(request, name, seconds, record, top_k, slots, key)

    def _slots_asked(self, reader: RecordEncoder, record: Record) -> int:
        """Only where there are pages is a request's `slots` a number of them."""
        asked = reader.own_fields(record).get("slots") if self._slots else None
        return 0 if asked is None or asked == "" else as_slot_count(asked)

    def choose_many(
        self,
        contexts: ArrayLike | Sequence[Mapping[str, Any]],
        candidates: CandidateList | None = None,
        event_ids: Sequence[str | int | None] | None = None,
        *,
        shared_contexts: ArrayLike | None = None,
        top_k: int | None = None,
        slots: int | None = None,
    ) -> Decisions:
        """One decision for each row of `contexts`, all among the same `candidates`."""
        state, top_k, slots = self._current(), _checked(top_k), _checked_slots(slots)
        with self._lock:
            rows = Rows(reader := state.note(as_items(candidates)), contexts, shared_contexts, candidates)
            count, seconds = len(rows), np.full(len(rows), time())
            for row, timestamp in enumerate(rows.field("timestamp") or ()):
                if timestamp is not None:
                    seconds[row] = as_record_time(timestamp) / SECOND
            ids: Sequence[str] = FreshIds(count)
            if (event_ids := rows.field("event_id") if event_ids is None else listed(event_ids)) is not None:
                if len(event_ids) != count:
                    raise UsageError(f"there are {count} contexts but {len(event_ids)} event ids")
                ids = [as_text(event_id, "event_id") or fresh_id() for event_id in event_ids]
            rows.detach()
            if (matrix := rows.matrix()) is None:
                asked = np.array(
                    [0 if slots else self._slots_asked(reader, record) for record in rows.spelled]
                )
                requests = replace(
                    Requests.of(list(map(reader.request, rows.spelled)), ids, reader.width), slots=asked
                )
            else:
                offered = (
                    None if candidates is None else Candidates.same(as_candidates(rows.candidates), count)
                )
                requests = Requests(ids, matrix, offered)
            if (by := self._control_by) and (keys := rows.field(by, standard=False)):
                requests = replace(requests, control_keys=[as_text(key, by) for key in keys])
            scorer, slots = state.scorer(), slots or self._slots
            for fault in scorer.faults(requests, slots).values() if requests.rules else ():
                raise fault
            return Decisions(scorer.choose(requests, top_k, slots), ids, seconds, rows)

    def scores(
        self,
        context: Context | None = None,
        candidates: CandidateList | None = None,
        *,
        candidate_contexts: ArrayLike | None = None,
        shared_context: ArrayLike | None = None,
        candidate_shared_contexts: ArrayLike | None = None,
    ) -> dict[str, Rating]:
        """Every candidate's mean, width and score, by arm."""
        state = self._current()
        with self._lock:
            record = as_record(
                state.reader.encoder,
                context,
                candidates,
                candidate_contexts=candidate_contexts,
                shared_context=shared_context,
                candidate_shared_contexts=candidate_shared_contexts,
            )
            request = state.reader.request(state.reader.spelled(record))
            return state.scorer().ratings(request)

    def explain(
        self,
        context: Context | None = None,
        candidates: CandidateList | None = None,
        event_id: str | int | None = None,
        *,
        candidate_contexts: ArrayLike | None = None,
        shared_context: ArrayLike | None = None,
        candidate_shared_contexts: ArrayLike | None = None,
    ) -> Explanation:
        """What `choose` decides for this request, and each feature's part in that."""
        state = self._current()
        with self._lock:
            record = as_record(
                (reader := state.reader).encoder,
                context,
                candidates,
                candidate_contexts=candidate_contexts,
                shared_context=shared_context,
                candidate_shared_contexts=candidate_shared_contexts,
            )
            request: Request = reader.request(spelled := reader.spelled(record))
            name = as_text(reader.field(spelled, "event_id") if event_id is None else event_id, "event_id")
            key = (by := self._control_by) and as_text(reader.own_field(spelled, by), by)
            state.online.model()  # the parts come from the ledgers
            scorer, slots = state.scorer(), self._slots_asked(reader, spelled) or self._slots
            decision = scorer.choose_one(request, name or fresh_id(), time(), record, 0, slots, key)
            return explain(scorer, reader, request, decision)

    def retire(self, *arms: str | int) -> None:
        """Never choose these arms. What they have learned is kept, and their events are still learned."""
        self._set_retired(dict.fromkeys(map(as_arm, arms), True))

    def reinstate(self, *arms: str | int) -> None:
        """Let these retired arms be chosen again."""
        self._set_retired(dict.fromkeys(map(as_arm, arms), False))

    def _set_retired(self, changes: dict[str, bool]) -> None:
        with self._lock:
            self._retiring |= changes
            self._state.online.retire(self._retiring)

    def learn(
        self,
        arm: str | int,
        context: Context,
        reward: float,
        weight: float = 1.0,
        *,
        shared_context: ArrayLike | None = None,
        timestamp: Any = None,
        arm_features: Features | None = None,
        slot: int | None = None,
    ) -> None:
        """Learn one event. A model that forgets takes an event without a timestamp to be of now.

        The context may be a decision's record, which then gives the arm's features and its slot.
        """
        state = self._current() if self._catalogue else self._state
        name, online = arm if type(arm) is str and 0 < len(arm) <= MAX_NAME else as_arm(arm), state.online
        if type(reward) is not float or not -MAX_MAGNITUDE <= reward <= MAX_MAGNITUDE:
            reward = as_number(reward, "reward")
        if type(weight) is not float or weight != 1.0:
            weight = as_weight(weight)
        vector = plain_numbers(context, state.plain_shape) if shared_context is slot is None else None
        if vector is None and slot is None and type(context) is type(shared_context) is np.ndarray:
            vector = state.reader.vectors(context, shared_context)
        with self._lock:
            if vector is not None:
                online.add(name, vector, reward, weight, _time_of(timestamp, online.needs_times))
                return
            named = named_after(online.settings, context)
            context = as_row(state.reader.encoder, context)
            is_record = type(context) is not np.ndarray and isinstance(context, MAPPING)
            record = dict(state.reader.spelled(context)) if is_record else {"context": context}
            if shared_context is not None:
                record["shared_context"] = as_row(None, shared_context)
            if arm_features is not None:
                record["candidates"] = [{**as_row(Encoder(), arm_features), "arm": name}]
            timestamp = state.reader.field(record, "timestamp") if timestamp is None else timestamp
            micros, reader = _time_of(timestamp, online.needs_times), state.reader
            (vector,), slots, (early,) = self._encoded(reader, state, [name], [record], slot)
            if early and state.note(record.get("candidates")) is not reader:
                (vector,), slots, (early,) = self._encoded(state.reader, state, [name], [record], slot)
            state.widen(slots, [name])
            if named:
                event = Events.of([name], [vector], [reward], [weight], [micros])
                online.add_many(event, online.model().under(named.with_slots(slots)))
            else:
                online.add(name, vector, reward, weight, micros, early)
            state.read_settings()

    def _encoded(
        self,
        reader: RecordEncoder,
        state: "_State",
        arms: Sequence[str],
        records: Sequence[Record],
        slot: int | None = None,
    ) -> tuple[list[Floats], int, list[str]]:
        """The events' contexts, for how many slots the model must have positions, and their early records."""
        known = list(map((state.online.catalogue.items if state.online.catalogue else {}).get, arms))
        contexts = list(map(reader.event, records, arms, known))
        early = list(map(reader.early_record, records, arms, known))
        places = list(map(reader.slot, records, arms)) if slot is None else [as_slot(slot)]
        if not any(places):
            return contexts, 1, early
        slots = max(max(places) + 1, self._slots)
        encoder = reader.settings.with_slots(slots).encoder
        if missing := encoder.dimension - reader.encoder.dimension:
            contexts = [np.append(context, np.zeros(missing)) for context in contexts]
        for context, place in zip(contexts, places, strict=True):
            if place:
                context[encoder.position(place)] = 1.0
        return contexts, slots, early

    def learn_many(
        self,
        arms: ArrayLike,
        contexts: ArrayLike | Sequence[Mapping[str, Any]],
        rewards: ArrayLike,
        weights: ArrayLike | None = None,
        *,
        shared_contexts: ArrayLike | None = None,
        timestamps: Sequence[Any] | None = None,
    ) -> None:
        """Learn a block of events: all of them or, if one is bad, none."""
        state = self._current() if self._catalogue else self._state
        columns: list[Any] = [c if hasattr(c, "dtype") else listed(c) for c in (arms, rewards, weights)]
        arms, rewards, weights = columns
        with self._lock:
            online, reader = state.online, state.reader
            slots, early, model = 1, list[str](), None
            rows = Rows(reader, contexts, shared_contexts)
            if state.is_provisional:
                model = self._fitted_to(state, Events.of(arms, np.empty((len(rows), 0)), rewards), rows)
                rows = Rows(reader := record_encoder(model.settings), contexts, shared_contexts)
            if reader.encoder.is_provisional or (matrix := rows.matrix()) is None:
                if len(names := list(map(as_arm, listed(arms)))) != len(rows):
                    raise UsageError(f"there are {len(names)} arms but {len(rows)} contexts")
                encoded, slots, early = self._encoded(reader, state, names, rows.spelled)
                matrix = np.array(encoded) if encoded else np.empty((0, reader.encoder.dimension))
            timestamps = rows.field("timestamp") if timestamps is None else listed(timestamps)
            times: ArrayLike = np.full(len(matrix), _time_of(None, online.needs_times))
            if timestamps is not None:
                times = [_time_of(timestamp, online.needs_times) for timestamp in timestamps]
            events = Events.of(arms, matrix, rewards, weights, times)
            if any(early):
                events = replace(events, notes={RECORD: texts(early)})
            if slots - 1 > reader.encoder.positions:
                model = (model or online.model()).under(reader.settings.with_slots(slots))
            if named := named_after(model.settings if model else online.settings, contexts):
                model = (model or online.model()).under(named)
            online.add_many(events, model)
            state.read_settings()

    def _fitted_to(self, state: "_State", events: Events, rows: Rows) -> Model:
        """The model, with its encoding fitted to a sample of these events too. It has not learned them."""
        picked = np.arange(0, len(rows), 1 + len(rows) // SAMPLE_ROWS)
        sample, reader = events.take(picked), state.reader
        known = state.online.catalogue.items if state.online.catalogue else {}
        records = (reader.spelled(rows[row]) for row in picked.tolist())
        early = map(reader.early_record, records, sample.arms, map(known.get, sample.arms))
        model, noted = state.online.model(), replace(sample, notes={RECORD: texts(early)})
        return refitted(model, [*early_events(model), noted], state.online.offered)

    def save(self, path: Path) -> None:
        """Write the model file, atomically."""
        with self._lock:
            model = self._state.online.model()
        ModelStore(path).save(model)

    def reload(self) -> bool:
        """Take the loaded file's model if the file has changed, and say whether that happened.

        What this object learned itself is dropped with the old model, but its `retire` and `reinstate`
        still hold. An unreadable file is logged and ignored.
        Other threads go on choosing from the old model meanwhile.
        """
        if self._store is None:
            raise UsageError("only a Bandit made by Bandit.load has a file to reload")
        if not self._reloading.acquire(blocking=False):
            return False
        try:
            if (model := self._store.changed()) is not None:
                self._open(model, self._catalogue)
            return model is not None
        finally:
            self._reloading.release()

    def warm_up(self, *, learning: bool = True) -> None:
        """Compile the loops now, or load them. Otherwise that is done in the background, when due.

        Without `learning`, only those that choosing needs.
        """
        with self._lock:
            if learning:
                self._state.online.warm_up()
            self._state.scorer().warm_up()

    def _current(self) -> "_State":
        if self._store is not None and self._store.due():
            self.reload()
        with self._lock:
            state, file = self._state, self._catalogue
        if file is not None:
            catalogue = file.current()
            with self._lock:
                state.online.offer(catalogue)
        return state


class _State:
    """One model, with its encoder and its scorer. A reload replaces them together."""

    def __init__(self, online: OnlineModel, policy: Policy, control_by: str | None) -> None:
        self.online, self._wanted = online, [control_by] if control_by else []
        self._scorer = Scorer(online.posterior(), policy)
        self.reader = record_encoder(online.settings, *self._wanted)
        self.read_settings()

    def read_settings(self) -> None:
        if self.reader.encoder is not self.online.settings.encoder:
            self.reader = record_encoder(self.online.settings, *self._wanted)
        self.is_provisional = self.reader.encoder.is_provisional
        # Of a context that needs no encoding. No value has the other.
        self.plain_shape = (self.reader.encoder.dimension if self.reader.encoder.is_plain else -1,)

    def scorer(self) -> Scorer:
        if (posterior := self.online.posterior()) is not self._scorer.posterior:
            self._scorer = self._scorer.of(posterior)
        return self._scorer

    def note(self, candidates: Any) -> RecordEncoder:
        """An automatic model goes by how many candidates there are, and by whether they have features."""
        if self.is_provisional and isinstance(candidates, list):
            self.online.offered = max(self.online.offered, len(candidates))
            if any(isinstance(candidate, MAPPING) and len(candidate) > 1 for candidate in candidates):
                self.online.share()
                self.read_settings()
        return self.reader

    def widen(self, slots: int, arms: list[str]) -> None:
        """For events of these arms, which nothing else can refuse afterwards."""
        if slots - 1 > self.reader.encoder.positions:
            self.online.check_room(arms)
            self.online.widen(slots)
            self.read_settings()


def _rule_fields(reader: RecordEncoder, **rules: Any) -> dict[str, Any]:
    """Those that are given, as a request has them."""
    given = {name: jsonable(rule) for name, rule in rules.items() if rule is not None}
    for name in given.keys() - reader.rule_fields:
        raise UsageError(f"this model reads a column called {name!r}, so it takes no rule of that name")
    return given


def _time_of(timestamp: Any, ageing: bool) -> int:
    if timestamp is None:
        return now() if ageing else NO_TIME
    return as_record_time(timestamp, ageing=ageing, absent=None if ageing else NO_TIME)


def _items_of(catalogue: Path | None) -> Mapping[str, Features] | None:
    if catalogue is None:
        return None
    from linucb.io.catalogue import CatalogueFile

    return CatalogueFile(catalogue, Settings(unfitted(shared_only=True)), keep=False).current().items


def _checked(top_k: int | None) -> int:
    if top_k is not None and top_k < 1:
        raise UsageError(f"top_k must be 1 or more, not {top_k}")
    return int(top_k or 0)


def _checked_slots(slots: int | None) -> int:
    if slots is not None and not (isinstance(slots, Integral) and 1 <= slots <= MAX_SLOTS):
        raise UsageError(f"slots must be a whole number from 1 to {MAX_SLOTS}, not {slots!r}")
    return int(slots or 0)
