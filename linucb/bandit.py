"""`Bandit`: the job's model and decisions in one process, without Beam."""

import os
import sys
import threading
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from numbers import Integral
from time import time
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from linucb import model_file
from linucb.blocks import Given
from linucb.data.arrays import Floats
from linucb.data.decisions import Decision, Decisions, Rating
from linucb.data.events import Events
from linucb.data.limits import MAX_MAGNITUDE, MAX_SLOTS
from linucb.data.requests import Candidates, FreshIds, Hashed, Requests, fresh_id
from linucb.data.times import NO_TIME, SECOND, Duration, as_duration, as_record_time, now
from linucb.data.values import (
    Features,
    as_arm,
    as_candidates,
    as_number,
    as_slot,
    as_slot_count,
    as_text,
    as_weight,
    is_missing,
    nested_value,
)
from linucb.errors import UsageError
from linucb.features.encoding import (
    PER_CANDIDATE,
    as_record,
    encode_event,
    encode_request,
    encode_requests,
    field_of,
    slot_of,
)
from linucb.features.hashing import DEFAULT_DIMENSION, HashedItems, crossed_context, hash_item, hash_visitor
from linucb.features.layout import Layout
from linucb.features.quick import contexts_of, numbers, request_record
from linucb.features.settings import Settings
from linucb.model.model import Model
from linucb.model_watch import ModelWatch
from linucb.policy.arrays import FIRST, TREATMENT
from linucb.policy.explanation import Explanation, explain
from linucb.policy.loader import compiler
from linucb.policy.online import OnlineModel
from linucb.policy.policy import Alpha, Policy, make_policy
from linucb.policy.scorer import Scorer, baseline_of
from linucb.tables import as_row, listed

if TYPE_CHECKING:
    from linucb.io.catalogue import CatalogueFile

Context = ArrayLike | Mapping[str, Any]
CandidateList = Sequence[str | int | Mapping[str, Any]]
Path = str | os.PathLike[str]

_FEW = 256  # candidates, which the compiled loop ranks sooner than NumPy rates them
_OF_THE_ARM = ("slot", "slots", *PER_CANDIDATE.values())  # fields that give each arm another context
_ANY_NAMES = Layout(crossed=8)  # which takes a row by its names, whatever they are
_NOTHING = np.empty(0)
# A float's high byte shows that it is finite and below 4e43, for a fraction of the cost of any NumPy call.
_HIGH_BYTES = slice(7 if sys.byteorder == "little" else 0, None, 8)
_MODEST = bytes(byte for byte in range(256) if byte & 0x7F <= 0x48)
_new_tuple = tuple.__new__  # a named tuple's own constructor is written in Python


class Bandit:
    """Learns and chooses, and reads and writes the job's model file. Safe to share between threads.

    A context is a list of numbers or, for a model with named features, a mapping from column to value.
    A value that cannot be used raises `BadRecord`, a `ValueError`, and leaves the model as it was.
    """

    def __init__(
        self,
        dimension: int | None = None,
        alpha: Alpha = 1.0,
        ridge: float = 1.0,
        *,
        policy: str = "linucb",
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
    ) -> None:
        """With `shared_only`, the `dimension` is the one into which the features are hashed."""
        dimension = DEFAULT_DIMENSION if shared_only and dimension is None else dimension
        if shared_only and shared_dimension:
            raise UsageError("a shared-only model shares every feature, so it takes no shared_dimension")
        if not isinstance(dimension, Integral) or dimension < 1 or shared_dimension < 0:
            raise UsageError(f"a context needs 1 or more numbers, not {dimension!r}")
        settings = Settings(
            Layout(crossed=int(dimension))
            if shared_only
            else Layout(context=int(dimension), shared_context=int(shared_dimension)),
            float(ridge),
            None if half_life is None else as_duration(half_life),
            None if arm_ttl is None else as_duration(arm_ttl),
        )
        chosen = make_policy(
            policy,
            alpha,
            epsilon,
            seed,
            horizon,
            delta,
            control=control,
            control_policy=control_policy,
            control_by=control_by,
        )
        self._start(Model(settings.with_slots(_checked_slots(slots) or 1)), chosen, None, slots, catalogue)

    @classmethod
    def load(
        cls,
        path: Path,
        alpha: Alpha = 1.0,
        *,
        policy: str = "linucb",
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
        chosen = make_policy(
            policy,
            alpha,
            epsilon,
            seed,
            horizon,
            delta,
            control=control,
            control_policy=control_policy,
            control_by=control_by,
        )
        watching = ModelWatch(path, None if watch is None else as_duration(watch) / SECOND)
        bandit = cls.__new__(cls)
        bandit._start(watching.first_model(), chosen, watching, _checked_slots(slots), catalogue)
        return bandit

    def _start(
        self,
        model: Model,
        policy: Policy,
        watch: ModelWatch | None,
        slots: int | None,
        catalogue: Path | None,
    ) -> None:
        self._policy, self._watch, self._slots = policy, watch, slots
        self._online, self._catalogue = _opened(model, catalogue)
        self._follows = bool(watch or catalogue)
        self._retiring: dict[str, bool] = {}  # the arms that were retired or reinstated on this object
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        """For `pickle` and `copy`. Any copy learns by itself."""
        with self._lock:
            model, state = self._online.model(), self.__dict__ | {"_retiring": self._retiring.copy()}
        return state | {"_online": model_file.to_bytes(model), "_watch": copy(self._watch), "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        model = model_file.read(state["_online"], "a copied Bandit")
        self._online, self._catalogue = _opened(model, self._catalogue)
        self._lock = threading.Lock()

    @property
    def arms(self) -> list[str]:
        with self._lock:
            return [] if self._online.settings.layout.crossed else list(self._online.model().arms)

    @property
    def retired(self) -> list[str]:
        """The arms that are never chosen."""
        return list(self._online.settings.retired)

    @property
    def features(self) -> list[str]:
        return self._online.settings.feature_names

    @property
    def settings(self) -> Settings:
        return self._online.settings

    @property
    def model_version(self) -> int:
        """How many events the model has learned."""
        with self._lock:
            return self._online.events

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
    ) -> Decision:
        """Choose among the `candidates`, or among all the model's arms. A mapping may be a whole request."""
        online = self._watched() if self._follows else self._online
        if top_k is not None or slots is not None:
            top_k, slots = _checked(top_k), _checked_slots(slots)
        if (
            candidate_contexts is shared_context is candidate_shared_contexts is timestamp is None
            and (candidates is None or type(candidates) is list)
            and (vector := numbers(online.plain_shape, context)) is not None
        ):
            # The common call, with nothing to encode. Whatever is odd about it shows as no decision.
            record: dict[str, Any] = {"context": (vector := vector.copy())}
            if candidates is not None:
                record["candidates"] = candidates.copy()
            name = (event_id is not None and as_text(event_id, "event_id")) or fresh_id()
            if decision := self._decide(online, record, vector, name, time(), top_k, slots):
                return decision
        record = request_record(
            online.settings.layout,
            context,
            candidates,
            candidate_contexts,
            shared_context,
            candidate_shared_contexts,
        )
        return self._choose(online, record, event_id, timestamp, top_k, slots)

    def _choose(
        self,
        online: OnlineModel,
        record: dict[str, Any],
        event_id: Any,
        timestamp: Any,
        top_k: int | None,
        slots: int | None,
    ) -> Decision:
        settings, offered = online.settings, record.get("candidates")
        event_id = field_of(settings, record, "event_id") if event_id is None else event_id
        timestamp = field_of(settings, record, "timestamp") if timestamp is None else timestamp
        name = as_text(event_id, "event_id") or fresh_id()
        seconds = time() if timestamp is None else as_record_time(timestamp) / SECOND
        if self._slots and not slots and not is_missing(record.get("slots")):
            slots = as_slot_count(record["slots"])
        if offered is None or type(offered) is list:
            visitor = hash_visitor(settings, record) if settings.layout.crossed else None
            contexts = _NOTHING if visitor else contexts_of(settings.layout, record)
            if contexts is not None:
                each = len(contexts) // settings.layout.dimension
                if decision := self._decide(
                    online, record, contexts, name, seconds, top_k, slots, each, visitor
                ):
                    return decision
        record = as_record(record)
        requests = self._encoded_request(settings, record, name)
        with self._lock:
            return self._scored(online, requests, record, seconds, top_k, slots)

    def _encoded_request(self, settings: Settings, record: Mapping[str, Any], name: str) -> Requests:
        requests, by = (
            encode_request(settings, record, name),
            self._policy.control and self._policy.control.by,
        )
        return replace(requests, visitors=[as_text(nested_value(record, by), by)]) if by else requests

    def _scored(
        self,
        online: OnlineModel,
        requests: Requests,
        record: Mapping[str, Any],
        seconds: float,
        top_k: int | None = None,
        slots: int | None = None,
    ) -> Decision:
        choices = self._scorer(online).choose(requests, self._policy, top_k, slots or self._slots)
        return choices.decision(0, requests.ids[0], seconds, record)._replace(model_version=online.events)

    def _decide(
        self,
        online: OnlineModel,
        record: dict[str, Any],
        contexts: Floats,
        name: str,
        seconds: float,
        top_k: int | None,
        slots: int | None,
        each: int = 1,
        visitor: Hashed | None = None,
    ) -> Decision | None:
        """By the compiled loop. None leaves the request to the scorer, which says what is wrong with it."""
        policy, chooser, more, offered = self._policy, TREATMENT, None, record.get("candidates")
        if control := policy.control:
            if (baseline := baseline_of(policy)) == FIRST and offered is None:
                return None
            key = control.by and as_text(nested_value(record, control.by), control.by)
            held = control.holds(key or name, policy.seed)
            chooser, more = baseline if held else TREATMENT, control.fields(held, key)
        with self._lock:
            answer = online.decide(
                policy, contexts, offered, name, top_k or 0, slots or self._slots or 0, chooser, each, visitor
            )
            if answer is None:
                return None
            arm, propensity, score, mean, width, ranking, page = answer
            if page:
                more = {**(more or {}), "slots": page}
            if online.catalogue:
                more = online.scorer().with_items(more or {}, arm)
            fields = arm, propensity, score, mean, width, name, seconds, online.events, record, ranking, more
        return _new_tuple(Decision, fields)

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
        online = self._watched()
        given = Given(settings := online.settings, contexts, shared_contexts, candidates)
        count, seconds = len(given), np.full(len(given), time())
        for row, timestamp in enumerate(given.field("timestamp") or ()):
            if timestamp is not None:
                seconds[row] = as_record_time(timestamp) / SECOND
        ids: Sequence[str] = FreshIds(count)
        if (event_ids := given.field("event_id") if event_ids is None else listed(event_ids)) is not None:
            if len(event_ids) != count:
                raise UsageError(f"there are {count} contexts but {len(event_ids)} event ids")
            ids = [as_text(event_id, "event_id") or fresh_id() for event_id in event_ids]
        records = given.records
        if (matrix := given.matrix()) is None:
            records = list(records)
            requests = encode_requests(settings, records, ids, paged=bool(self._slots) and not slots)
        else:
            offered = None if candidates is None else Candidates.same(as_candidates(given.candidates), count)
            requests = Requests(ids, matrix, offered)
        if (by := self._policy.control and self._policy.control.by) and (
            keys := given.field(by, standard=False)
        ):
            requests = replace(requests, visitors=[as_text(key, by) for key in keys])
        with self._lock:
            choices = self._scorer(online).choose(
                requests, self._policy, _checked(top_k), _checked_slots(slots) or self._slots
            )
            return Decisions(replace(choices, model_version=online.events), ids, seconds, records)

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
        online = self._watched()
        per_candidate = candidate_contexts, shared_context, candidate_shared_contexts
        record = request_record(online.settings.layout, context, candidates, *per_candidate)
        offered, layout = record.get("candidates"), online.settings.layout
        if (
            type(offered) in (list, type(None))
            and not layout.crossed
            and (contexts := contexts_of(layout, record)) is not None
        ):
            with self._lock:
                count, each = len(offered or online.scorer().names), len(contexts) // layout.dimension
                answer = count <= _FEW and online.decide(
                    self._policy, contexts, offered, "", count, each=each
                )
            if answer and answer[5]:
                return {rating.arm: rating for rating in sorted(answer[5])}
        requests = encode_request(online.settings, record, "")
        with self._lock:
            scorer = self._scorer(online)
            requests, answerable = scorer.answerable(requests)
            if not answerable[0]:
                return {}
            (rated,) = scorer.rate(requests, self._policy)
        arms = [rated.names[code] for code in rated.codes[0]]
        rows = zip(arms, *(values[0].tolist() for values in rated.ratings), strict=True)
        return {row[0]: Rating(*row) for row in rows}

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
        online, others = self._watched(), (candidate_contexts, shared_context, candidate_shared_contexts)
        record = as_record(request_record(online.settings.layout, context, candidates, *others))
        event_id = field_of(online.settings, record, "event_id") if event_id is None else event_id
        requests = self._encoded_request(online.settings, record, as_text(event_id, "event_id") or fresh_id())
        with self._lock:
            return explain(
                self._scorer(online), requests, self._scored(online, requests, record, time()), self._policy
            )

    def retire(self, *arms: str | int) -> None:
        """Never choose these arms. What they have learned is kept, and their events are still learned."""
        self._set_retired(dict.fromkeys(map(as_arm, arms), True))

    def reinstate(self, *arms: str | int) -> None:
        """Let these retired arms be chosen again."""
        self._set_retired(dict.fromkeys(map(as_arm, arms), False))

    def _set_retired(self, changes: dict[str, bool]) -> None:
        with self._lock:
            self._retiring |= changes
            self._online.retire(self._retiring)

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
        online = self._online
        name = arm if type(arm) is str and arm else as_arm(arm)
        vector = numbers(online.plain_shape, context) if shared_context is slot is None else None
        if vector is None or vector.tobytes()[_HIGH_BYTES].translate(None, _MODEST):
            layout = online.settings.layout
            context = as_row(layout, context)
            record = (
                dict(context)
                if isinstance(context, Mapping)
                else {}
                if context is None
                else {"context": context}
            )
            if shared_context is not None:
                record["shared_context"] = as_row(None, shared_context)
            if arm_features is not None:
                record["candidates"] = [{**as_row(_ANY_NAMES, arm_features), "arm": name}]
            plain = not (slot or layout.crossed) and record.keys().isdisjoint(_OF_THE_ARM)
            vector = contexts_of(layout, record) if plain else None
            if vector is None or vector.tobytes()[_HIGH_BYTES].translate(None, _MODEST):
                online, (vector,) = self._encoded([name], [record], slot)
            timestamp = field_of(online.settings, record, "timestamp") if timestamp is None else timestamp
        if type(reward) is not float or not -MAX_MAGNITUDE <= reward <= MAX_MAGNITUDE:
            reward = as_number(reward, "reward")
        if type(weight) is not float or weight != 1.0:
            weight = as_weight(weight)
        if timestamp is not None:
            micros = as_record_time(timestamp, ageing=online.needs_times)
        else:
            micros = now() if online.needs_times else NO_TIME
        with self._lock:
            online.add(name, vector, reward, weight, micros)

    def _encoded(
        self, arms: Sequence[str], records: Sequence[Mapping[str, Any]], slot: int | None = None
    ) -> tuple[OnlineModel, list[Floats]]:
        """The events' contexts, and the model that they are for. It gains the positions that it lacks."""
        online, pairs = (
            self._watched() if self._catalogue else self._online,
            list(zip(arms, records, strict=True)),
        )
        slots = [
            slot_of(online.settings, record, arm) if slot is None else as_slot(slot) for arm, record in pairs
        ]
        deepest = max(slots, default=0)
        settings = online.settings.with_slots(max(deepest + 1, self._slots or 0) if deepest else 1)
        items = online.catalogue.items if online.catalogue else {}
        contexts = [
            encode_event(settings, record, arm, place, items.get(arm))
            for (arm, record), place in zip(pairs, slots, strict=True)
        ]
        with self._lock:
            online.widen(settings.layout.positions)
        return online, contexts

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
        online = self._online
        given, absent = (
            Given(online.settings, contexts, shared_contexts),
            now() if online.needs_times else NO_TIME,
        )
        columns: list[Any] = [c if hasattr(c, "dtype") else listed(c) for c in (arms, rewards, weights)]
        arms, rewards, weights = columns
        if (matrix := given.matrix()) is None:
            if len(names := list(map(as_arm, listed(arms)))) != len(given):
                raise UsageError(f"there are {len(names)} arms but {len(given)} contexts")
            online, rows = self._encoded(names, list(given.records))
            matrix = np.array(rows)
        timestamps = given.field("timestamp") if timestamps is None else listed(timestamps)
        times: ArrayLike = np.full(len(matrix), absent)
        if timestamps is not None:
            ageing = online.needs_times
            times = [
                absent if stamp is None else as_record_time(stamp, ageing=ageing) for stamp in timestamps
            ]
        events = Events.of(arms, matrix, rewards, weights, times)
        with self._lock:
            online.add_many(events)

    def save(self, path: Path) -> None:
        """Write the model file, atomically."""
        with self._lock:
            model = self._online.model()
        model_file.save(model, path)

    def reload(self) -> bool:
        """Take the loaded file's model if the file has changed, and say whether that happened.

        What this object learned itself is dropped with the old model, but its `retire` and `reinstate`
        still hold. An unreadable file is logged and ignored.
        Other threads go on choosing from the old model meanwhile.
        """
        if self._watch is None:
            raise UsageError("only a Bandit made by Bandit.load has a file to reload")
        if not self._watch.lock.acquire(blocking=False):
            return False
        try:
            model = self._watch.changed_model()
            if model is not None:
                online, catalogue = _opened(model, self._catalogue)
                online.retire(self._retiring.copy())
                online.scorer()
                with self._lock:
                    online.retire(self._retiring)  # which another thread may just have changed
                    self._online, self._catalogue = online, catalogue
            return model is not None
        finally:
            self._watch.lock.release()

    def warm_up(self) -> None:
        """Load the compiled loops now. Otherwise they load in the background after the first calls."""
        compiler.load()
        with self._lock:
            scorer = self._online.scorer()
            if scorer.crossed:
                layout = scorer.model.settings.layout
                item = hash_item(layout, "", None)
                crossed_context(layout, item, item)
                scorer.estimate_items(item, HashedItems.of([item]), np.zeros(1, np.int64), np.empty((3, 1)))

    def _watched(self) -> OnlineModel:
        if self._watch is not None and self._watch.due():
            self.reload()
        online = self._online
        if self._catalogue is not None:
            catalogue = self._catalogue.current()
            with self._lock:
                online.offer(catalogue)
        return online

    def _scorer(self, online: OnlineModel) -> Scorer:
        return online.scorer(with_totals=self._policy.uses_totals)


def _opened(
    model: Model, catalogue: "Path | CatalogueFile | None"
) -> tuple[OnlineModel, "CatalogueFile | None"]:
    if catalogue is None:
        return OnlineModel(model), None
    from linucb.io.catalogue import CatalogueFile  # the readers of tables are slow to import

    if isinstance(catalogue, CatalogueFile):
        file = catalogue.for_model(model.settings)
    else:
        file = CatalogueFile(catalogue, model.settings)
    return OnlineModel(model, file.current()), file


def _checked(top_k: int | None) -> int | None:
    if top_k is not None and top_k < 1:
        raise UsageError(f"top_k must be 1 or more, not {top_k}")
    return top_k and int(top_k)


def _checked_slots(slots: int | None) -> int | None:
    if slots is not None and not (isinstance(slots, Integral) and 1 <= slots <= MAX_SLOTS):
        raise UsageError(f"slots must be a whole number from 1 to {MAX_SLOTS}, not {slots!r}")
    return slots and int(slots)
