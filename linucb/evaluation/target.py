"""The policy that is judged: what it would have done at each logged event."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from linucb.data.arrays import Bools, Floats, Ints, factorize
from linucb.data.events import Events
from linucb.data.limits import MAX_MAGNITUDE, TIE
from linucb.data.requests import Requests
from linucb.data.times import NO_TIME
from linucb.evaluation.evidence import Evidence, Memory
from linucb.evaluation.sums import Outcomes, Pages, Sums
from linucb.features.settings import Catalogue
from linucb.model.learner import SHARED, learner_of
from linucb.model.model import Model
from linucb.model.posteriors import posterior_of
from linucb.policy.policy import UCB1, Policy, Random, Thompson
from linucb.policy.scorer import Rated, Scorer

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


def _visitors(events: Events) -> Ints | None:
    """Of the events that have a weight."""
    return events.notes["visitor"][events.weights > 0] if "visitor" in events.notes else None


class Target:
    def __init__(self, model: Model, policy: Policy, earliest: int = NO_TIME, name: str = "model") -> None:
        """The model has learned nothing from before `earliest`. Its notes on events go under its `name`."""
        self.model, self.name = model, name
        self._scorer = Scorer(posterior_of(model), policy.without_control())
        self._policy, self._learner = self._scorer.tuned(), learner_of(model.settings)
        self.memory = Memory(model, earliest)
        self._arm_weights = {arm: model.ledger(arm).weight for arm in model.arms}
        encoder = model.settings.encoder
        means = model.estimator(SHARED)[0] if encoder.positions else np.empty(0)
        self._position_effects = np.append(0.0, means[len(means) - encoder.positions :])

    def annotate(
        self, events: Events, requests: Requests, learned: Bools, catalogue: Catalogue | None = None
    ) -> tuple[Events, Evidence]:
        """The events with a few notes in place of their contexts, and which arms the policy wants.

        `requests` are the same rows, with their candidates. `learned` marks those known to be in the model.
        """
        if (catalogue and catalogue.items) is not ((last := self._scorer.posterior.catalogue) and last.items):
            self._scorer = self._scorer.of(posterior_of(self.model, self._scorer.posterior, catalogue))
        table = np.zeros((len(_Notes._fields), len(events)))
        notes = _Notes(*table)
        notes.probes[:], notes.learned[:], notes.above[:] = (
            events.contexts @ self.memory.probe[:-1],
            learned,
            1.0,
        )
        owned = self._learner.keyed(events)
        weights = self.memory.weights(events.weights, events.times)
        arm_weights = np.array([self._arm_weights.get(arm, 0.0) for arm in owned.names])[owned.codes]
        wanted: defaultdict[str, float] = defaultdict(float)
        lower = np.append(np.zeros(len(events), bool) if events.slots is None else events.slots > 0, False)
        for rated, means in self._rated(events, requests):
            left = np.ones(rated.scores.shape, bool)  # the candidates that no slot above has taken
            going = np.arange(len(rated.rows))  # the pages that go on so far, with the policy able to follow
            for slot in range(rated.shown.shape[1]):
                rows, chances = rated.rows[going] + slot, rated.chances[going, slot]
                effect = self._position_effects[min(slot, len(self._position_effects) - 1)]
                if owned is events:  # a shared-only model has no arms that a log could leave untried
                    amounts = np.bincount(
                        rated.codes[going].ravel(), (chances * events.weights[rows, None]).ravel()
                    )
                    for code in np.flatnonzero(amounts).tolist():
                        wanted[rated.names[code]] += amounts[code].item()
                notes.expected[rows] = np.einsum("nk,nk->n", chances, means[going]) + effect
                # An event whose arm is no candidate of the policy keeps its chance of 0.
                rows, going = rows[found := rated.shown[going, slot] >= 0], going[found]
                picks = rated.shown[going, slot]
                notes.chances[rows], notes.means[rows] = (
                    rated.chances[going, slot, picks],
                    means[going, picks] + effect,
                )
                notes.floors[rows] = self._policy.epsilon / (rated.sizes[going] - slot)
                left[going, picks] = False
                if weights[rows].any() and not isinstance(self._policy, Random):
                    rivals = np.where(left[going], rated.scores[going], -np.inf).max(axis=1)
                    own = rated.scores[going, picks], rated.means[going, picks], rated.widths[going, picks]
                    chance = notes.chances[rows] - notes.floors[rows]
                    notes.levels[rows], notes.slopes[rows] = self._unlearned(
                        *own, rivals, chance, weights[rows], arm_weights[rows]
                    )
                going = going[(lower[rows + 1]) & (rated.sizes[going] > slot + 1)]
        if events.slots is not None and events.propensities is not None:
            for slot in range(1, int(events.slots.max()) + 1):
                upper = np.flatnonzero(events.slots == slot) - 1
                notes.above[upper + 1] = np.minimum(
                    notes.above[upper] * notes.chances[upper] / events.propensities[upper], _HEAVIEST
                )
        for column in (notes.means, notes.expected, notes.probes):
            np.clip(column, -MAX_MAGNITUDE, MAX_MAGNITUDE, out=column)
        named = {f"{self.name}.{field}": column for field, column in notes._asdict().items()} | dict(
            events.notes
        )
        return replace(events, contexts=np.empty((len(events), 0)), notes=named), Evidence(
            wanted=dict(wanted)
        )

    def _notes(self, events: Events) -> _Notes:
        return _Notes(*(events.notes[f"{self.name}.{field}"] for field in _Notes._fields))

    def _rated(self, events: Events, requests: Requests) -> Iterator[tuple[Rated, Floats]]:
        """By each page's top row: the chances, given the logged slots above, and the model's means."""
        slots, scorer = np.maximum(events.column("slots"), 0), self._scorer
        shown = np.full((len(events), slots.max() + 1), -1)
        shown[np.arange(len(events)) - slots, slots] = events.codes
        tops = np.flatnonzero(scorer.answerable(requests) & (slots == 0))
        # UCB1's ratings are plain averages, and the doubly robust estimate wants the model's means.
        scorers = [scorer, Scorer(scorer.posterior, Random())] if isinstance(self._policy, UCB1) else [scorer]
        for group in zip(
            *(one.rate(requests.take(tops), events.names, shown[tops]) for one in scorers), strict=True
        ):
            yield group[0]._replace(rows=tops[group[0].rows]), group[-1].means

    def _unlearned(
        self,
        scores: Floats,
        means: Floats,
        widths: Floats,
        rivals: Floats,
        chances: Floats,
        weights: Floats,
        arm_weights: Floats,
    ) -> tuple[Floats, Floats]:
        """The levels and slopes of `_Notes`.

        Without an event of leverage h, its arm's mean is less by (reward − mean) h / (1 − h), and its width
        is greater by the factor 1 / √(1 − h). The other arms are taken to stay as they are.
        """
        policy = self._policy
        # An unseen arm, or a lone candidate, makes infinities. Those rows are dropped at the end.
        with np.errstate(all="ignore"):
            leverages = weights / arm_weights if isinstance(policy, UCB1) else weights * widths**2
            margins = means + (scores - means) / np.sqrt(1 - leverages) - rivals
            blurs = TIE * np.maximum(policy.unit, np.abs(scores))
            if isinstance(policy, Thompson):
                # A rival's spread would soften the change, so leaving it out errs on the side of doubt.
                spreads, own = policy.rule.alpha * widths, chances / (1 - policy.epsilon)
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
        notes, rewards = self._notes(events), events.rewards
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
        """`weigh` for both, where the events have the notes of both."""
        evidence = replace(self.weigh(events, clip), baseline=baseline.weigh(events, clip))
        if evidence.sums:
            (outcomes, pages), chances = self._outcomes(events), baseline._outcomes(events)[0].chances
            evidence.paired = Sums.of(
                outcomes._replace(unlearned_chances=chances), clip, pages, _visitors(events)
            )
        return evidence

    def weigh(self, events: Events, clip: float | None = None) -> Evidence:
        """The evidence of events from `annotate`, once they have their rewards."""
        (outcomes, pages), visitors = self._outcomes(events), _visitors(events)
        events = self._learner.keyed(events)
        notes, rewards, counted = self._notes(events), events.rewards, events.weights > 0
        suspects = self.memory.suspects(events.times)
        squares = np.square(notes.probes + self.memory.probe[-1] * rewards)
        counts, checksums = (
            np.bincount(events.codes, amounts)
            for amounts in (suspects, self.memory.weights(events.weights, events.times) * squares)
        )
        suspected = np.flatnonzero(counts).tolist()
        return Evidence(
            Sums.of(outcomes, clip, pages, visitors) if counted.any() else None,
            events=len(events),
            learned=int(notes.learned[counted].sum()),
            backdated=int((suspects & self.memory.dated(events.times)).sum()),
            tried={
                events.names[code] for code in np.flatnonzero(np.bincount(events.codes[counted])).tolist()
            },
            suspects=Counter({events.names[code]: int(counts[code]) for code in suspected}),
            checksums={events.names[code]: float(checksums[code]) for code in suspected},
        )
