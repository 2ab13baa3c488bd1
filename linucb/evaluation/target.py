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
from linucb.evaluation.pages import CONDITIONAL, MARGINAL, uniform_marginals
from linucb.evaluation.sums import Outcomes, Pages, Sums
from linucb.features.settings import Catalogue
from linucb.model.learner import SHARED, learner_of
from linucb.model.model import Model
from linucb.model.posteriors import posterior_of
from linucb.policy.policy import UCB1, Policy, Random, Thompson
from linucb.policy.scorer import Rated, Scorer

# The note with 1 / its share for a control group's decision, 0 for the treatment's, and −1 with no group.
CONTROL_WEIGHT = "control_weight"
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
    caps: Floats  # less the same with this level, at which the arm would stand in a higher slot
    slopes: Floats  # 0 where the model cannot have learned the event, or the policy would not care
    probes: Floats
    learned: Floats
    above: Floats  # the importance weight of the slots above, where that counts
    additive: Floats  # 1 where the chance and the propensity are marginal ones


class _Rivals(NamedTuple):
    """A shown arm takes its slot if its score lies between these two."""

    below: Floats
    above: Floats
    sizes: Ints  # how many candidates there are for the slot


def _rivals(rated: Rated, slot: int, additive: Bools) -> _Rivals:
    """On an `additive` page, the slots above hold the policy's own best, and not what the log has there."""
    pages, picks = np.arange(len(additive)), rated.shown[:, slot]
    pins = rated.limits[:, 0] if len(rated.limits) else np.full(rated.scores.shape[1], -1)
    free = (pins < 0) & (np.arange(len(pins)) < rated.sizes[:, None])
    eligible = np.where(additive[:, None], pins == slot if slot in pins else free, rated.eligible[:, slot])
    contested = eligible[pages, picks] & (pins[picks] < 0)
    scores = np.where(eligible & contested[:, None], rated.scores, -np.inf)
    scores[pages, picks] = -np.inf
    ranks = additive * (slot - np.count_nonzero((pins >= 0) & (pins < slot)))
    best = np.pad(-np.sort(-scores)[:, : slot + 1], ((0, 0), (1, slot)), constant_values=(np.inf, -np.inf))
    return _Rivals(best[pages, ranks + 1], best[pages, ranks], eligible.sum(axis=1))


def _some(rated: Rated, rows: Ints | Bools) -> Rated:
    own = (name for name in Rated._fields if name not in ("names", "limits"))
    return rated._replace(**{name: getattr(rated, name)[rows] for name in own})


def _summed(events: Events, outcomes: Outcomes, clip: float | None) -> Sums | None:
    """The `outcomes` are of the events that have a weight."""
    if not (counted := events.weights > 0).any():
        return None
    pages, visitors = None, events.notes["visitor"][counted] if "visitor" in events.notes else None
    if events.slots is not None and events.ids is not None:
        pages = Pages(factorize(events.ids[counted])[1], np.maximum(events.slots[counted], 0))
    zeros = np.zeros(len(outcomes.rewards))
    unmodelled = outcomes._replace(means=zeros, expected=zeros)  # the model predicts only the reward
    metrics = {
        name: Sums.of(unmodelled._replace(rewards=values[counted]), clip, pages, visitors)
        for name, values in events.metrics.items()
    }
    return replace(Sums.of(outcomes, clip, pages, visitors), metrics=metrics)


def _decisions(events: Events, in_control: Bools) -> Counter[tuple[bool, bool]]:
    assert events.propensities is not None
    pages = np.arange(len(events)) if events.slots is None or events.ids is None else factorize(events.ids)[1]
    kinds = 2 * (np.bincount(pages, in_control) > 0) + (np.bincount(pages, events.propensities < 1) == 0)
    return Counter({(kind > 1, kind % 2 == 1): n for kind, n in enumerate(np.bincount(kinds).tolist())})


class Target:
    def __init__(
        self,
        model: Model,
        policy: Policy,
        earliest: int = NO_TIME,
        name: str = "model",
        propensities: str | None = None,
    ) -> None:
        """The model has learned nothing from before `earliest`. Its notes on events go under its `name`.

        `propensities` is what the log says of its pages'. Without it, random pages' are made marginal.
        """
        self.model, self.name, self._propensities = model, name, propensities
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
        notes.probes[:], notes.learned[:] = events.contexts @ self.memory.probe[:-1], learned
        notes.caps[:], notes.above[:] = -np.inf, 1.0
        notes.additive[:] = self._propensities == MARGINAL
        assert events.propensities is not None
        propensities = events.propensities.copy()
        owned = self._learner.keyed(events)
        weights = self.memory.weights(events.weights, events.times)
        arm_weights = np.array([self._arm_weights.get(arm, 0.0) for arm in owned.names])[owned.codes]
        wanted: defaultdict[str, float] = defaultdict(float)
        for rated, means, page_rows in self._rated(events, requests):
            additive = self._make_marginal(rated, page_rows, propensities)
            shown_chances = np.take_along_axis(rated.chances, rated.shown[:, :, None], axis=2)[:, :, 0]
            if additive.any():
                shown_chances[additive] = self._scorer.marginals_of(own := _some(rated, additive))
                rated.chances[additive] = self._drawn(own, requests, events.times)
            followed = np.ones(len(additive), bool)  # the policy could have shown the slots above
            for slot in range(rated.shown.shape[1]):
                notes.additive[page_rows[additive & (page_rows[:, slot] >= 0), slot]] = 1.0
                going = np.flatnonzero((page_rows[:, slot] >= 0) & (additive | followed))
                followed &= rated.shown[:, slot] >= 0
                rows, chances = page_rows[going, slot], rated.chances[going, slot]
                effect = self._position_effects[min(slot, len(self._position_effects) - 1)]
                if owned is events:  # a shared-only model has no arms that a log could leave untried
                    amounts = np.bincount(
                        rated.codes[going].ravel(), (chances * events.weights[rows, None]).ravel()
                    )
                    for code in np.flatnonzero(amounts).tolist():
                        wanted[rated.names[code]] += amounts[code].item()
                notes.expected[rows] = np.einsum("nk,nk->n", chances, means[going] + effect)
                # An event whose arm is no candidate of the policy keeps its chance of 0.
                going = going[rated.shown[going, slot] >= 0]
                rows, picks = page_rows[going, slot], rated.shown[going, slot]
                notes.chances[rows] = shown_chances[going, slot]
                notes.means[rows] = means[going, picks] + effect
                if weights[rows].any() and not isinstance(self._policy, Random):
                    rivals = _rivals(_some(rated, going), slot, additive[going])
                    notes.floors[rows] = self._policy.epsilon / np.maximum(rivals.sizes, 1)
                    ratings = (own[going, picks] for own in (rated.scores, rated.means, rated.widths))
                    given = (
                        *ratings,
                        notes.chances[rows] - notes.floors[rows],
                        weights[rows],
                        arm_weights[rows],
                    )
                    notes.levels[rows], notes.slopes[rows] = self._unlearned(rivals.below, *given)
                    if not isinstance(self._policy, Thompson):  # whose level comes from its chance
                        caps, slopes = self._unlearned(rivals.above, *given)
                        notes.caps[rows] = np.where(slopes > 0, caps, -np.inf)
        for slot in range(1, int(events.column("slots").max()) + 1):
            upper = np.flatnonzero((events.slots == slot) & (notes.additive == 0)) - 1
            notes.above[upper + 1] = np.minimum(
                notes.above[upper] * notes.chances[upper] / propensities[upper], _HEAVIEST
            )
        for column in (notes.means, notes.expected, notes.probes):
            np.clip(column, -MAX_MAGNITUDE, MAX_MAGNITUDE, out=column)
        named = {f"{self.name}.{field}": column for field, column in notes._asdict().items()} | dict(
            events.notes
        )
        noted = replace(events, contexts=np.empty((len(events), 0)), propensities=propensities, notes=named)
        return noted, Evidence(wanted=dict(wanted))

    def _make_marginal(self, rated: Rated, page_rows: Ints, propensities: Floats) -> Bools:
        """Marks the pages whose marginal propensities are known, and puts those in `propensities`."""
        if self._propensities == MARGINAL:
            return np.ones(len(page_rows), bool)
        # Under `max_per` an item's chance depends on the size of its group, even on a random page.
        if self._propensities == CONDITIONAL or rated.limits.shape[1] > 1:
            return np.zeros(len(page_rows), bool)
        free = (page_rows >= 0) & ~np.isin(np.arange(page_rows.shape[1]), rated.limits[:, :1])
        uniform, marginals = uniform_marginals(propensities[page_rows], free)
        free &= uniform[:, None]
        propensities[page_rows[free]] = marginals[free]
        return uniform

    def _drawn(self, rated: Rated, requests: Requests, times: Ints) -> Bools:
        """Like `rated.chances`: a page that the policy draws for each, whose mean is the marginals."""
        # Not the log's own ids: if this policy and seed wrote the log, those would repeat its draws.
        ids = [f"evaluate-{row}-{times[row]}" for row in rated.rows.tolist()]
        asked = replace(requests.take(rated.rows), ids=ids, slots=None)
        arms, codes = factorize(rated.names)
        numbers, drawn = {arm: number for number, arm in enumerate(arms)}, np.full(rated.shown.shape, -1)
        for page, fields in zip(
            drawn, self._scorer.choose(asked, slots=rated.shown.shape[1]).more or (), strict=True
        ):
            page[: len(fields["slots"])] = [numbers[shown["arm"]] for shown in fields["slots"]]
        offered = np.where(np.arange(rated.codes.shape[1]) < rated.sizes[:, None], codes[rated.codes], -2)
        return np.asarray(offered[:, None] == drawn[:, :, None])

    def _notes(self, events: Events) -> _Notes:
        return _Notes(*(events.notes[f"{self.name}.{field}"] for field in _Notes._fields))

    def _rated(self, events: Events, requests: Requests) -> Iterator[tuple[Rated, Floats, Ints]]:
        """By each page's first row: the ratings, the model's means, and the row of each slot or −1.

        With marginal propensities, each row is rated as a page of which only its own slot is known.
        """
        slots, scorer, rows = np.maximum(events.column("slots"), 0), self._scorer, np.arange(len(events))
        firsts = rows if self._propensities == MARGINAL else rows - slots
        page_rows = np.full((len(events), slots.max() + 1), -1)
        page_rows[firsts, slots] = rows
        shown = np.where(page_rows >= 0, events.codes[page_rows], -1)
        tops = np.flatnonzero(scorer.answerable(requests) & (firsts == rows))
        # UCB1's ratings are plain averages, and the doubly robust estimate wants the model's means.
        scorers = [scorer, Scorer(scorer.posterior, Random())] if isinstance(self._policy, UCB1) else [scorer]
        for group in zip(
            *(one.rate(requests.take(tops), events.names, shown[tops]) for one in scorers), strict=True
        ):
            own = tops[group[0].rows]
            yield group[0]._replace(rows=own), group[-1].means, page_rows[own]

    def _unlearned(
        self,
        rivals: Floats,
        scores: Floats,
        means: Floats,
        widths: Floats,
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

    def _outcomes(self, events: Events, scales: Floats | float) -> Outcomes:
        """Of the events that have a weight. `scales` multiply their importance weights."""
        assert events.propensities is not None
        notes, rewards = self._notes(events), events.rewards
        within = ndtr(notes.levels - notes.slopes * rewards) - ndtr(notes.caps - notes.slopes * rewards)
        unlearned = np.where(
            notes.slopes > 0, notes.floors + (1 - self._policy.epsilon) * within, notes.chances
        )
        above = notes.above * scales
        expected = np.where(events.column("slots") > 0, notes.expected * above, notes.expected)
        columns = (
            rewards,
            events.propensities,
            notes.chances * above,
            unlearned * above,
            notes.means,
            expected,
        )
        return Outcomes(*(column[events.weights > 0] for column in (*columns, events.weights)))

    def weigh(self, events: Events, clip: float | None = None, baseline: "Target | None" = None) -> Evidence:
        """The evidence of events from `annotate`, once they have their rewards, and any baseline's notes."""
        evidence, scales = self._weighed(events, clip, baseline, 1.0), events.notes.get(CONTROL_WEIGHT)
        if scales is not None:
            evidence.decisions = _decisions(events, scales > 0)
            if (grouped := scales >= 0).any():
                evidence.control = self._weighed(events.take(grouped), clip, baseline, scales[grouped])
        return evidence

    def _weighed(
        self, events: Events, clip: float | None, baseline: "Target | None", scales: Floats | float
    ) -> Evidence:
        outcomes, evidence = self._outcomes(events, scales), self._counts(events, scales)
        evidence.sums = _summed(events, outcomes, clip)
        if baseline:
            chances = baseline._outcomes(events, scales).chances
            evidence.paired = _summed(events, outcomes._replace(unlearned_chances=chances), clip)
            evidence.baseline = baseline._weighed(events, clip, None, scales)
        return evidence

    def _counts(self, events: Events, scales: Floats | float) -> Evidence:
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
            events=len(events),
            additive=int(notes.additive.sum()),
            learned=int(notes.learned[counted].sum()),
            backdated=int((suspects & self.memory.dated(events.times)).sum()),
            tried={events.names[code] for code in np.unique(events.codes[counted & (scales > 0)]).tolist()},
            suspects=Counter({events.names[code]: int(counts[code]) for code in suspected}),
            checksums={events.names[code]: float(checksums[code]) for code in suspected},
        )
