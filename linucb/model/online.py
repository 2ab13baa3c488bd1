"""A model that learns one event at a time, in one process, for `Bandit` and for simulations."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from linucb.compiling import NOW
from linucb.data.arrays import Floats, Ints, groups, texts
from linucb.data.events import RECORD, Events
from linucb.data.limits import MAX_ARMS
from linucb.data.times import END_OF_TIME, now
from linucb.features.fitting import as_shared_only
from linucb.features.settings import Catalogue
from linucb.model.learner import learner_of, load_step
from linucb.model.memory import check_memory
from linucb.model.model import Model, check_arm_count
from linucb.model.posteriors import Posterior, posterior_of
from linucb.model.posteriors.arms import Waiting
from linucb.model.prior import due_at
from linucb.model.refitting import refit_at, refitted, with_learned_prior
from linucb.model.snapshot import Snapshot

_WAITING_NUMBERS = 2**20


class OnlineModel:
    """New events wait in a buffer, and the learner takes them a block at a time.

    A choice must see them at once, so the posterior is first stepped through them. Where that cannot be
    done (the guard refuses, an arm expires, shared coefficients age), the buffer is emptied instead.
    """

    def __init__(self, model: Model, catalogue: Catalogue | None = None) -> None:
        self._posterior: Posterior | None = None
        self.offered = 0  # the most candidates that a request has listed
        self._start(model, catalogue)

    def _start(self, model: Model, catalogue: Catalogue | None) -> None:
        self._model, self.catalogue = model.with_items(catalogue), catalogue
        self.settings = self._model.settings
        self._learner, self.needs_times = learner_of(self.settings), self.settings.needs_times
        self.events = model.events  # the waiting ones too
        self._width = self.settings.encoder.dimension + 3
        self._capacity = _WAITING_NUMBERS // (self._width + 29)
        self._waiting = Waiting(np.empty((self._capacity, self._width)), np.empty(self._capacity, np.int64))
        self._contexts = self._waiting.rows[:, :-3]
        # A memoryview sets one number several times as fast as an array does.
        self._cells: Any = self._waiting.rows.reshape(-1).data
        self._time_cells = self._waiting.times.data
        self._refit_at = min(max(self.events + 1, refit_at(self.settings)), due_at(self.settings.prior))
        self._expiry = END_OF_TIME  # an event after this time drops an idle arm
        self._forget_waiting()

    def _forget_waiting(self) -> None:
        self._codes: dict[str, int] = {}  # of the waiting events' keys: their rows, while there is a `_live`
        self._count = self._stepped = 0  # how many events wait, and how many of them the posterior has seen
        self._new_arms = 0  # among them
        self._records: list[str] = []
        self._live: Posterior | None = None  # the posterior, for as long as it lacks no more than steps

    def offer(self, catalogue: Catalogue) -> None:
        if catalogue is not self.catalogue:
            self._start(self.model(), catalogue)

    def widen(self, slots: int) -> None:
        if (settings := self.settings.with_slots(slots)) is not self.settings:
            self._start(self.model().under(settings), self.catalogue)

    def retire(self, changes: Mapping[str, bool]) -> None:
        """Retire the arms that are True, and reinstate the others."""
        arms = dict.fromkeys(self.settings.retired, True) | dict(changes)
        if (retired := tuple(sorted(arm for arm in arms if arms[arm]))) != self.settings.retired:
            self._start(self.model().under(replace(self.settings, retired=retired)), self.catalogue)

    def add(
        self, arm: str, context: Floats, reward: float, weight: float, time: int, record: str = ""
    ) -> None:
        """The `record` is for an encoder that is provisional."""
        if (code := self._codes.get(key := self._learner.key(arm))) is None:
            code = self._admit(key)
        if self.needs_times and (time := min(time, now())) > self._expiry:
            self._live = None
        count, cells = self._count, self._cells
        if len(context) + 3 != self._width:  # positions have been added since, which come last
            context = np.pad(context, (0, self._width - 3 - len(context)))
        self._contexts[count], self._time_cells[count] = context, time
        self._count = count = count + 1
        end = count * self._width
        cells[end - 3], cells[end - 2], cells[end - 1] = reward, weight, code
        self.events += 1
        if record:
            self._records.append(record)
        if self.events >= self._refit_at:
            self._refit()
        elif count == self._capacity:
            self.model()

    def _refit(self) -> None:
        self._start(with_learned_prior(refitted(self.model(), offered=self.offered)), self.catalogue)

    def share(self) -> None:
        """An automatic model that has learned nothing becomes shared-only, since its items have features."""
        if not (self.events or self.settings.arm_ttl or self.settings.shared_only):
            encoder = as_shared_only(self.settings.encoder)
            self._start(self._model.under(replace(self.settings, encoder=encoder)), self.catalogue)

    def check_room(self, arms: list[str]) -> None:
        """Refuse one arm too many now, while the model is still as it was."""
        if len(self._model.arms) + self._new_arms + len(arms) > MAX_ARMS:
            check_arm_count(len({*self.model().arms, *map(self._learner.key, arms)}))
        check_memory(len(self._model.arms) + self._new_arms + len(arms), self.settings)

    def _admit(self, key: str) -> int:
        """The code of a key that has no waiting event yet."""
        if is_new := key not in self._model.arms:
            self.check_room([key])
            self._new_arms += 1
        if self._live and self._live.steppable and not (is_new and self.settings.arm_ttl):
            return self._codes.setdefault(key, self._live.row(key))
        self._live = None
        return self._codes.setdefault(key, -1 - len(self._codes))

    def add_many(self, events: Events, model: Model | None = None) -> None:
        """A whole block is summed in the ledgers, which BLAS does several times as fast as the steps.

        They may be encoded for another `model` of the same earlier events, which then takes this one's place.
        """
        if model is not None:
            self.check_room(list(events.names))
            self._start(model, self.catalogue)
        self.model()
        if missing := self.settings.encoder.dimension - events.contexts.shape[1]:  # as in `add`
            events = replace(events, contexts=np.pad(events.contexts, ((0, 0), (0, missing))))
        self._learn(self._learner.keyed(events), self._learner.sum)
        if self.events >= self._refit_at:
            self._refit()

    def _learn(self, events: Events, learn: Any) -> None:
        old, changed = self._model, []
        for code, rows in groups(events.codes):
            key = events.names[code]
            changed.append(learn(old.arms.get(key) or Snapshot.unseen(key, self.settings), events, rows))
        arms = [*old.arms.values(), *changed]
        model = Model(self.settings, arms, old.inputs, old.carried, ranges=old.ranges, alarm=old.alarm)
        check_arm_count(len(model.arms))
        self._model, self.events = model, model.events
        self._forget_waiting()

    def _step(self, snapshot: Snapshot, events: Events, rows: Ints) -> Snapshot:
        """Where the posterior has taken these steps already, and the ledger agrees, its result serves."""
        if self._live and self._stepped == self._count and (stepped := self._live.stepped(snapshot.arm)):
            ledger = snapshot.ledger.add(events, None, rows)
            if ledger.agrees(*stepped, self.settings.penalty):
                early = self._learner.early(snapshot, events, rows)
                return Snapshot(snapshot.arm, *stepped, ledger, prior=snapshot.prior, early=early)
        return self._learner.step(snapshot, events.take(rows))[0]

    def model(self) -> Model:
        """With every event so far in its ledgers."""
        if self._count:
            if 2 * self._stepped > self._count:
                self._catch_up()
            rows, times = self._waiting.rows[: self._count], self._waiting.times[: self._count]
            # Copied, as NumPy would otherwise do each time that it takes an arm's rows.
            contexts, (rewards, weights, codes) = rows[:, :-3].copy(), rows[:, -3:].T.copy()
            keys = sorted(self._codes, key=self._codes.__getitem__)
            places = np.array(sorted(self._codes.values())).searchsorted(codes.astype(np.int64))
            notes = {RECORD: texts(self._records)} if len(self._records) == self._count else {}
            self._learn(Events(keys, places, contexts, rewards, weights, times, notes=notes), self._step)
        return self._model

    def _catch_up(self) -> None:
        if (live := self._live) and self._stepped < self._count:
            start, self._stepped, live.events = self._stepped, self._count, self.events
            if not live.stepper.run(live.arms, self._waiting, start, self._count):
                self._live = None

    def posterior(self) -> Posterior:
        """One that has seen every event."""
        if self._stepped < self._count:
            self._catch_up()
        if self._live is None:
            self._live = self._posterior = posterior_of(
                model := self.model(), self._posterior, self.catalogue
            )
            if ttl := self.settings.arm_ttl:
                self._expiry = min((arm.ledger.newest for arm in model.arms.values()), default=0) + ttl
        return self._live

    def warm_up(self) -> None:
        """Compile the steps now."""
        load_step()
        live = self.posterior()
        live.stepper.run_block(NOW, live.arms, self._waiting, 0, 0)
