"""A model that learns and chooses one event at a time, in one process."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from linucb.data.arrays import Floats, groups
from linucb.data.decisions import Rating
from linucb.data.events import Events
from linucb.data.limits import MAX_ARMS
from linucb.data.requests import Hashed
from linucb.data.times import END_OF_TIME, now
from linucb.features.catalogue import Catalogue
from linucb.features.hashing import ItemStore
from linucb.model.model import SHARED, Model, check_arm_count, dealt_to_shards
from linucb.model.snapshot import Snapshot
from linucb.policy import loader, single
from linucb.policy.arrays import ANY, FIRST, GUARDED, TREATMENT, UNDECIDED, UNDRAWN, Waiting
from linucb.policy.loader import compiler
from linucb.policy.policy import Policy
from linucb.policy.scorer import LONGEST_PAGE, Scorer

__all__ = ["OnlineModel", "compiler"]

_PENDING_NUMBERS = 2**20
_ONE = np.zeros(1, np.int64)  # the one request, and where its contexts start

# The arm, its propensity, score, mean and width; then the ranking and the page, where they were asked for.
Answer = tuple[str, float, float, float, float, list[Rating] | None, list[dict[str, Any]] | None]


class OnlineModel:
    """New events wait in a buffer, and the arms step through them a block at a time.

    A choice must see them at once, so it first steps the scorer's own terms. Where that cannot be done
    (the guard refuses, an arm expires, shared coefficients age), the buffer is emptied instead.
    """

    def __init__(self, model: Model, catalogue: Catalogue | None = None) -> None:
        self._start(model, catalogue)

    def _start(self, model: Model, catalogue: Catalogue | None) -> None:
        settings = model.settings
        self.catalogue, self._crossed = catalogue, bool(settings.layout.crossed)
        self._scored: Model | None = None  # what the scorer was made from
        self.events = model.events  # the waiting ones too
        self._model = model.with_items(catalogue)
        self.settings = self._model.settings
        self._scorer: Scorer | None = None
        self.needs_times, layout = settings.needs_times, settings.layout
        # The shape of a context that needs no encoding, if there is one.
        plain = layout.context == layout.dimension and not layout.scaling
        self.plain_shape = (layout.context,) if plain else None
        self._hybrid = settings.hybrid
        self._steppable = not (settings.half_life and (self._hybrid or self._crossed))
        self._width = layout.dimension + 3
        self._capacity = _PENDING_NUMBERS // (self._width + 29)
        self._waiting = Waiting(np.empty((self._capacity, self._width)), np.empty(self._capacity, np.int64))
        self._contexts = self._waiting.rows[:, :-3]
        # A memoryview sets one number several times as fast as an array does.
        self._cells: Any = self._waiting.rows.reshape(-1).data
        self._time_cells = self._waiting.times.data
        self._codes: dict[str, int] = {}  # of the waiting events' arms: their rows, if the scorer is current
        self._count = self._stepped = 0  # how many events wait, and how many of them the scorer has seen
        self._new_arms: list[str] = []  # among the waiting events
        self._announced = 0  # how many of those the scorer knows
        self._current = False  # whether the scorer lacks no more than steps and new arms
        self._ready = False  # whether it lacks no more than steps
        self._expiry = END_OF_TIME  # an event after this time drops an idle arm
        self._items = ItemStore(layout, catalogue)
        self._kind: Any = None  # of the last call of `decide`, for which there is `_room`

    def widen(self, positions: int) -> None:
        if positions > self.settings.layout.positions:
            model = self.model()
            self._start(model.under(model.settings.with_slots(positions + 1)), self.catalogue)

    def offer(self, catalogue: Catalogue) -> None:
        if catalogue is not self.catalogue:
            self._model = self.model().with_items(catalogue)
            self.settings, self.catalogue = self._model.settings, catalogue
            self._items = ItemStore(self.settings.layout, catalogue)
            self._scored, self._current, self._ready = None, False, False

    def retire(self, changes: Mapping[str, bool]) -> None:
        """Retire the arms that are True, and reinstate the others."""
        arms = dict.fromkeys(self.settings.retired, True) | dict(changes)
        if (retired := tuple(sorted(arm for arm in arms if arms[arm]))) != self.settings.retired:
            old = self.model()
            settings = replace(old.settings, retired=retired)
            self._start(Model(settings, old.arms.values(), old.inputs, old.carried), self.catalogue)

    def add(self, arm: str, context: Floats, reward: float, weight: float, time: int) -> None:
        code = self._codes.get(arm := SHARED if self._crossed else arm)
        if code is None:
            code = self._admit(arm)
        if self.needs_times and (time := min(time, now())) > self._expiry:
            self._current = self._ready = False
        count, cells = self._count, self._cells
        if len(context) + 3 != self._width:  # another thread has just added positions, which come last
            context = np.pad(context, (0, self._width - 3 - len(context)))
        self._contexts[count], self._time_cells[count] = context, time
        self._count = count = count + 1
        end = count * self._width
        cells[end - 3], cells[end - 2], cells[end - 1] = reward, weight, code
        self.events += 1
        if count == self._capacity:
            self.model()

    def _admit(self, arm: str) -> int:
        """The code of an arm that has no waiting event yet."""
        if arm not in self._model.arms:
            # Refused now, while the model is still as it was.
            if len(self._model.arms) + len(self._new_arms) >= MAX_ARMS:
                check_arm_count(len(self.model().arms) + 1)
            self._new_arms.append(arm)
            self._current, self._ready = self._current and not self.settings.arm_ttl, False
        if self._scorer and self._current and self._steppable:
            return self._codes.setdefault(arm, self._scorer.terms.add(arm))
        self._current = self._ready = False
        return self._codes.setdefault(arm, -1 - len(self._codes))

    def add_many(self, events: Events) -> None:
        """A whole block is summed in the ledgers, which BLAS does several times as fast as the steps."""
        self.model()
        if missing := self.settings.layout.dimension - events.contexts.shape[1]:  # as in `add`
            events = replace(events, contexts=np.pad(events.contexts, ((0, 0), (0, missing))))
        self._learn(dealt_to_shards(events) if self._crossed else events, step=False)

    def _learn(self, events: Events, *, step: bool) -> None:
        old, settings = self._model, self.settings
        changed = []
        for code, rows in groups(events.codes):
            arm = events.names[code]
            snapshot = old.arms.get(arm) or Snapshot.unseen(arm, settings)
            if not step:
                ledger = snapshot.ledger.add(events, settings.half_life, rows)
                changed.append(Snapshot.from_ledger(arm, ledger, settings))
            else:
                stepped = self._stepped_already(snapshot, events, rows)
                changed.append(stepped or snapshot.step(events.take(rows), settings)[0])
        model = Model(settings, [*old.arms.values(), *changed], old.inputs, old.carried)
        check_arm_count(len(model.arms))
        self._model, self.events, self._current, self._ready = model, model.events, False, False

    def _stepped_already(self, snapshot: Snapshot, events: Events, rows: Any) -> Snapshot | None:
        """With the scorer's A⁻¹ and θ, where choices have made it take these steps and the ledger agrees."""
        if not (self._scorer and self._current and self._stepped == self._count):
            return None
        theta, a_inv, factored = self._scorer.terms.estimator(snapshot.arm)
        if factored or not (ledger := snapshot.ledger.add(events, None, rows)).agrees(
            a_inv, theta, self.settings.ridge
        ):
            return None
        return Snapshot(snapshot.arm, a_inv.copy(), theta.copy(), ledger)

    def model(self) -> Model:
        """With every event so far in its ledgers."""
        if self._count:
            if 2 * self._stepped > self._count:
                self._catch_up()
            rows, times = self._waiting.rows[: self._count], self._waiting.times[: self._count]
            # Copied, as NumPy would otherwise do each time that it takes an arm's rows.
            contexts, (rewards, weights, codes) = rows[:, :-3].copy(), rows[:, -3:].T.copy()
            known = np.array(sorted(self._codes.values()))
            arms = (
                sorted(self._codes, key=self._codes.__getitem__),
                known.searchsorted(codes.astype(np.int64)),
            )
            self._learn(Events(*arms, contexts, rewards, weights, times), step=True)
            self._codes, self._new_arms = {}, []
            self._count = self._stepped = self._announced = 0
        return self._model

    def _catch_up(self) -> None:
        if self._scorer and self._current and self._stepped < self._count:
            terms, start, self._stepped = self._scorer.terms, self._stepped, self._count
            if compiler.decide is None:
                compiler.want()
            elif loader.catch_up()(terms.arms, self._waiting, start, self._count, False):
                terms.spent = 0
                return
            self._current = self._ready = False

    def scorer(self, *, with_totals: bool = False) -> Scorer:
        """A scorer that has seen every event. A shared-only model's counts lag, unless `with_totals`."""
        if with_totals and self._crossed:
            self.model()
        self._catch_up()
        scorer = self._scorer
        if scorer and self._ready:
            return scorer
        if scorer and self._current:
            scorer.offer(self._new_arms[self._announced :])
            self._announced = len(self._new_arms)
        elif self._scored is not (model := self.model()) or scorer is None:
            self._scorer = scorer = Scorer(model, scorer, self.catalogue)
            self._scored = model
            if ttl := self.settings.arm_ttl:
                self._expiry = min((arm.ledger.newest for arm in model.arms.values()), default=0) + ttl
        self._current = self._ready = True
        self._every: single.Listed | None = None
        self._last: tuple[Any, single.Listed | None] = None, None
        return scorer

    def decide(
        self,
        policy: Policy,
        contexts: Floats,
        candidates: list[Any] | None,
        event_id: str,
        top_k: int = 0,
        slots: int = 0,
        chooser: int = TREATMENT,
        each: int = 1,
        visitor: Hashed | None = None,
    ) -> Answer | None:
        """What `Scorer.choose` gives for one request, in one compiled call; None if the long way is needed.

        `contexts` is a contiguous vector of float64: one context, or `each` of them in the candidates' order.
        A shared-only model takes a `visitor` instead. `candidates` is kept, and must not change afterwards.
        """
        decide, scorer = compiler.decide, self._scorer
        if decide is None:
            compiler.want()
            return None
        if scorer is None or not self._ready or visitor:
            scorer = self.scorer()
        if candidates is None:
            listed = self._every = self._every or single.every_arm(scorer)
        elif visitor:
            listed = single.hashed(scorer, self._items, candidates, ordered=chooser == FIRST)
        else:
            ordered = each > 1 or chooser == FIRST
            if (candidates, ordered) != self._last[0]:
                self._last = (candidates, ordered), single.named(scorer, candidates, ordered=ordered)
            listed = self._last[1]
        if (
            listed is None
            or (visitor and each)
            or len(contexts) != each * (self._width - 3)
            or 1 < each != listed.distinct
        ):
            return None
        names, rows, positions, _, items = listed
        count, terms = len(names), scorer.terms
        if (kind := (policy, count.bit_length(), top_k, slots)) != self._kind or policy.alpha == "theory":
            rule, most = policy.rule(scorer.arm_count(count)), 2 ** count.bit_length()
            if (
                rule is None
                or count * (min(top_k, count) + slots) > LONGEST_PAGE
                or (items and policy.uses_totals)
            ):
                return None
            if kind != self._kind:
                self._kind, self._room = kind, single.Room(policy, rule, most, slots, top_k)
            self._room.rule = rule
        room, start, stop = self._room, self._stepped, self._count
        if items:
            if not visitor:
                return None
            scorer.estimate_items(visitor, items, rows, room.board.lines)
        elif self._hybrid and start < stop:
            terms.spent = 0
        elif self._hybrid:
            terms.spend(count)
        drawing, draws, self._stepped = room.always_draws or chooser == ANY, room.draws, stop
        while True:
            draws[0] = policy.draw(event_id) if drawing else UNDRAWN
            for slot in range(1, slots) if slots else ():
                draws[slot] = policy.draw(f"{event_id}\0{slot}") if drawing else UNDRAWN
            pick, chance, score, mean, width = decide(
                terms.arms, self._waiting, start, stop, room.rule, chooser, room.board, room.outcome,
                _ONE, _ONE, contexts, each, count, rows, positions,
            )  # fmt: skip
            if pick >= 0:
                ranking = room.ranking(names) if top_k else None
                return names[pick], chance, score, mean, width, ranking, room.page(names) if slots else None
            if pick != UNDECIDED or drawing:
                self._current = self._ready = pick != GUARDED
                return None
            drawing, start = True, stop
