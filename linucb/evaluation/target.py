"""The policy that is judged: what it would have done at each logged event."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from linucb.data.arrays import Bools, Floats, Ints, factorize
from linucb.data.events import Events
from linucb.data.limits import MAX_MAGNITUDE, MAX_SLOTS, TIE
from linucb.data.requests import Requests
from linucb.data.times import NO_TIME
from linucb.evaluation.evidence import Evidence
from linucb.evaluation.overlap import Memory
from linucb.evaluation.sums import Outcomes, Pages, Sums
from linucb.features.catalogue import Catalogue
from linucb.model.model import SHARED, Model, dealt_to_shards
from linucb.policy.choice import Rated
from linucb.policy.policy import Policy, Random, Thompson
from linucb.policy.scorer import Scorer

_HEAVIEST = 1e30  # past it, the cubes of the sums could overflow


class _Notes(NamedTuple):
    """What is kept of an event's context. None of it depends on the reward, which may be joined later.

    With the event taken out of the model, the chance would be `floor + (1 − ε) Φ(level − slope · reward)`.
    """

    chances: Floats
    means: Floats
    expected: Floats
    floors: Floats
    levels: Floats
    slopes: Floats  # 0 where the model cannot have learned the event, or the policy would not care
    probes: Floats
    learned: Floats
    above: Floats  # the importance weight of the slots above


class Target:
    def __init__(self, model: Model, policy: Policy, earliest: int = NO_TIME) -> None:
        """The model has learned nothing from before `earliest`."""
        self.model, self._scorer = model, Scorer(model)
        self._policy = self._scorer.tuned(policy)
        self.memory = Memory(model, earliest)
        self._arm_weights = {arm: model.ledger(arm).weight for arm in model.arms}
        layout = model.settings.layout
        means = model.estimator(SHARED)[0] if layout.positions else np.empty(0)
        self._position_effects = np.append(0.0, means[len(means) - layout.positions :])

    def annotate(
        self, events: Events, requests: Requests, learned: Bools, catalogue: Catalogue | None = None
    ) -> tuple[Events, Evidence]:
        """The events with a few numbers in place of their contexts, and which arms the policy wants.

        `requests` are the same rows, with their candidates. `learned` marks those known to be in the model.
        """
        if (catalogue and catalogue.items) is not (self._scorer.catalogue and self._scorer.catalogue.items):
            self._scorer = Scorer(self.model, self._scorer, catalogue)
        table = np.zeros((len(_Notes._fields), len(events)))
        notes = _Notes(*table)
        notes.probes[:], notes.learned[:], notes.above[:] = (
            events.contexts @ self.memory.probe[:-1],
            learned,
            1.0,
        )
        owned = self._owned(events)
        weights = self.memory.weights(events.weights, events.times)
        arm_weights = np.array([self._arm_weights.get(arm, 0.0) for arm in owned.names])[owned.codes]
        wanted: Counter[str] = Counter()
        for rated, means, (at, picks) in self._slot_by_slot(events, requests):
            rows, chances = rated.rows, rated.probabilities
            if owned is events:  # a shared-only model has no arms that a log could leave untried
                amounts = np.bincount(rated.codes.ravel(), (chances * events.weights[rows, None]).ravel())
                wanted.update({rated.names[i]: float(amounts[i]) for i in np.flatnonzero(amounts).tolist()})
            notes.expected[rows] = np.einsum("nk,nk->n", chances, means)
            # An event whose arm is no candidate of the policy keeps its chance of 0.
            rows = rows[at]
            notes.chances[rows], notes.means[rows] = chances[at, picks], means[at, picks]
            notes.floors[rows] = self._policy.epsilon / chances.shape[1]
            if weights[rows].any() and not isinstance(self._policy, Random):
                notes.levels[rows], notes.slopes[rows] = self._unlearned(
                    rated, at, picks, weights[rows], arm_weights[rows]
                )
        if events.slots is not None and events.propensities is not None:
            for slot in range(1, int(events.slots.max()) + 1):
                upper = np.flatnonzero(events.slots == slot) - 1
                notes.above[upper + 1] = np.minimum(
                    notes.above[upper] * notes.chances[upper] / events.propensities[upper], _HEAVIEST
                )
        for column in (notes.means, notes.expected, notes.probes):
            np.clip(column, -MAX_MAGNITUDE, MAX_MAGNITUDE, out=column)
        return replace(events, contexts=np.ascontiguousarray(table.T)), Evidence(wanted=dict(wanted))

    def _owned(self, events: Events) -> Events:
        """Under the names of the ledgers that would hold them."""
        return dealt_to_shards(events) if self.model.settings.layout.crossed else events

    def _slot_by_slot(
        self, events: Events, requests: Requests
    ) -> Iterator[tuple[Rated, Floats, tuple[Ints, Ints]]]:
        """The policy's chances given the logged slots above, the means, and where the logged arms are."""
        slots = np.append(np.zeros(len(events), np.int64) if events.slots is None else events.slots, 0)
        requests, answerable = self._scorer.answerable(requests)
        tops = np.flatnonzero(answerable & (slots[:-1] <= 0))
        policies = [self._policy, Random()] if self._policy.uses_totals else [self._policy]
        names, logged = None, events.codes
        # UCB1's ratings are plain averages, and the doubly robust estimate wants the model's means.
        for group in zip(*(self._scorer.rate(requests, policy, tops) for policy in policies), strict=True):
            rated, means = group[0], group[-1].ratings.means
            if rated.names is not names:
                names, places = rated.names, {arm: place for place, arm in enumerate(rated.names)}
                logged = np.array([places.get(arm, -1) for arm in events.names], np.int64)
            for slot in range(MAX_SLOTS):
                is_logged = rated.codes == logged[events.codes[rated.rows], None]
                at, picks = np.nonzero(is_logged)
                effect = self._position_effects[min(slot, len(self._position_effects) - 1)]
                yield rated, means + effect if slot else means, (at, picks)
                deeper = slots[rated.rows[at] + 1] > 0
                if not deeper.any() or means.shape[1] == 1:
                    break
                at, picks = at[deeper], picks[deeper]
                means = means[at][~is_logged[at]].reshape(len(at), -1)
                rated = rated.take(at).without(picks)
                rated = rated._replace(rows=rated.rows + 1)

    def _unlearned(
        self, rated: Rated, at: Ints, picks: Ints, weights: Floats, arm_weights: Floats
    ) -> tuple[Floats, Floats]:
        """The levels and slopes of `_Notes`.

        Without an event of leverage h, its arm's mean is less by (reward − mean) h / (1 − h), and its width
        is greater by the factor 1 / √(1 − h). The other arms are taken to stay as they are.
        """
        policy = self._policy
        scores, means, widths = (values[at, picks] for values in rated.ratings)
        rivals = rated.ratings.scores[at]
        rivals[np.arange(len(at)), picks] = -np.inf
        # An unseen arm, or a lone candidate, makes infinities. Those rows are dropped at the end.
        with np.errstate(all="ignore"):
            leverages = weights / arm_weights if policy.uses_totals else weights * widths**2
            margins = means + (scores - means) / np.sqrt(1 - leverages) - rivals.max(axis=1)
            blurs = TIE * np.maximum(policy.unit, np.abs(scores))
            if isinstance(policy, Thompson):
                # A rival's spread would soften the change, so leaving it out errs on the side of doubt.
                spreads = policy.alpha_for(len(self._arm_weights)) * widths
                own = (rated.probabilities[at, picks] - policy.epsilon / rivals.shape[1]) / (
                    1 - policy.epsilon
                )
                margins = np.where(spreads > blurs, ndtri(np.clip(own, 1e-15, 1 - 1e-15)) * spreads, margins)
                blurs = np.maximum(blurs, spreads)
            slopes = leverages / (1 - leverages) / blurs
            levels = margins / blurs + slopes * means
        # An event that is in the model has a leverage below 1.
        possible = (arm_weights > 0) & (leverages < 1) & np.isfinite(levels)
        return np.where(possible, levels, 0.0), np.where(possible, slopes, 0.0)

    def _outcomes(self, events: Events) -> tuple[Outcomes, Pages | None]:
        """Of the events that have a weight."""
        assert events.propensities is not None
        notes, rewards = _Notes(*events.contexts.T), events.rewards
        unlearned = notes.floors + (1 - self._policy.epsilon) * ndtr(notes.levels - notes.slopes * rewards)
        unlearned = np.where(notes.slopes > 0, unlearned, notes.chances)
        propensities, chances, expected = (
            events.propensities,
            notes.chances * notes.above,
            notes.expected * notes.above,
        )
        columns = rewards, propensities, chances, unlearned * notes.above, notes.means, expected
        counted = events.weights > 0
        pages = None
        if events.slots is not None and events.ids is not None:
            pages = Pages(factorize(events.ids[counted])[1], np.maximum(events.slots[counted], 0))
        return Outcomes(*(column[counted] for column in (*columns, events.weights))), pages

    def compare(self, baseline: "Target", events: Events, clip: float | None = None) -> Evidence:
        """`weigh` for both, where the contexts are this one's notes and then the baseline's."""
        own, other = (replace(events, contexts=notes) for notes in np.hsplit(events.contexts, 2))
        evidence = replace(self.weigh(own, clip), baseline=baseline.weigh(other, clip))
        if evidence.sums:
            (outcomes, pages), chances = self._outcomes(own), baseline._outcomes(other)[0].chances
            evidence.paired = Sums.of(outcomes._replace(unlearned_chances=chances), clip, pages)
        return evidence

    def weigh(self, events: Events, clip: float | None = None) -> Evidence:
        """The evidence of events from `annotate`, once they have their rewards."""
        events, (outcomes, pages) = self._owned(events), self._outcomes(events)
        notes, rewards, counted = _Notes(*events.contexts.T), events.rewards, events.weights > 0
        suspects = self.memory.suspects(events.times)
        squares = np.square(notes.probes + self.memory.probe[-1] * rewards)
        counts, checksums = (
            np.bincount(events.codes, amounts)
            for amounts in (suspects, self.memory.weights(events.weights, events.times) * squares)
        )
        suspected = np.flatnonzero(counts).tolist()
        return Evidence(
            Sums.of(outcomes, clip, pages) if counted.any() else None,
            events=len(events),
            learned=int(notes.learned[counted].sum()),
            backdated=int((suspects & self.memory.dated(events.times)).sum()),
            tried={
                events.names[code] for code in np.flatnonzero(np.bincount(events.codes[counted])).tolist()
            },
            suspects=Counter({events.names[code]: int(counts[code]) for code in suspected}),
            checksums={events.names[code]: float(checksums[code]) for code in suspected},
        )
