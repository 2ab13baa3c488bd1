"""The scorer: a posterior, a policy and requests give decisions, in the job, the server and `Bandit`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from linucb.compiling import NOW, kernel
from linucb.data.arrays import Bools, Floats, Ints
from linucb.data.decisions import Choices, Decision, Rating
from linucb.data.requests import ENTRY, Request, Requests
from linucb.data.rules import Rules
from linucb.errors import BadRecord
from linucb.model.posteriors import Posterior
from linucb.model.posteriors.arms import Lineup, reward_scale
from linucb.model.posteriors.disjoint import end_to_end
from linucb.policy.choice import ANY, FIRST, TREATMENT, UNDECIDED, Outcome, Scratch, decide, marginalize
from linucb.policy.control import NO_FIRST
from linucb.policy.policy import THOMPSON, Policy
from linucb.policy.shelf import Left, Shelf
from linucb.policy.thompson import WITHOUT_INTEGRAL

NO_CANDIDATES = "the request lists no candidates on offer, and the model has no arms yet or needs a catalogue"
_RATED_NUMBERS = 2**19
_PAGES_DRAWN, _THOMPSON_PAGES_DRAWN = 16, 4  # for a marginal; each slot of Thompson's costs an integral
_ONE_REQUEST = np.zeros((1, 5), np.int64)
_new_tuple = tuple.__new__  # a named tuple's own constructor is written in Python


class _Batch(NamedTuple):
    """Requests as `decide` takes them."""

    names: Sequence[str]
    codes: Ints  # for each entry of the lineup, its place in `names`
    lineup: Lineup
    contexts: Any
    requests: Ints  # (n, 5)

    @property
    def sizes(self) -> Ints:
        return np.asarray(self.requests[:, 2] - self.requests[:, 1])


class Rated(NamedTuple):
    """Every candidate of n requests, by name, pins last. Past a row's last, scores are −∞, the rest 0."""

    rows: Ints  # (n,) places in the block of requests
    names: Sequence[str]
    codes: Ints  # (n, candidates) places in `names`
    scores: Floats
    means: Floats
    widths: Floats
    chances: Floats  # (n, slots, candidates), given the arms that were shown in the slots above
    shown: Ints  # (n, slots): which candidate those are, or -1
    sizes: Ints  # (n,) how many candidates each has
    eligible: Bools  # like `chances`: those that the slots above and the request's rules leave for the slot
    limits: Ints  # as in their `Lineup`


class Scorer:
    """One request and a block go through the same loop, `decide`. It serves one thread at a time."""

    def __init__(self, posterior: Posterior, policy: Policy) -> None:
        self.posterior, self.policy, self._rule = posterior, policy, policy.rule
        self._kernel = kernel(decide, posterior.loops + (() if policy.kind == THOMPSON else WITHOUT_INTEGRAL))
        self._control, self._always_draws = policy.control, policy.always_draws
        self._baseline = FIRST if policy.control and policy.control.baseline == "first" else ANY
        self._shelves: dict[bool, Shelf] = {}  # the last for listed candidates, and the last for all arms
        self._make_room(0, 0, 0)

    def of(self, posterior: Posterior) -> "Scorer":
        """With the same policy."""
        return self if posterior is self.posterior else Scorer(posterior, self.policy)

    def _make_room(self, count: int, top_k: int, slots: int) -> None:
        """For one request with up to `count` candidates."""
        self._room, self._top_k, self._slots = count, top_k, slots
        self._scratch, self._outcome = (
            Scratch.of(count, self._rule.kind),
            Outcome.of(1, slots or 1, min(top_k, count)),
        )
        self._draws: Any = self._outcome.chances.reshape(
            -1
        ).data  # which sets a number faster than an array does

    def warm_up(self) -> None:
        """Compile the loop now."""
        arms = self.posterior.arms
        contexts = np.empty(0, np.float64 if arms.stride else ENTRY)
        given = self._scratch, self._outcome, self.posterior.offer([]).lineup, contexts, _ONE_REQUEST[:0]
        self._kernel.run_block(NOW, arms, self._rule, TREATMENT, False, *given)

    def tuned(self) -> Policy:
        """The policy, with a number in place of alpha "auto"."""
        return self.policy.tuned(*reward_scale(self.posterior.arms.state))

    def refusal(self) -> BadRecord:
        retired = ". Retired arms are not on offer" if self.posterior.retired else ""
        return BadRecord("no_candidates", (NO_FIRST if self._baseline == FIRST else NO_CANDIDATES) + retired)

    def _left(self, names: list[str], rules: Rules, is_listed: bool) -> Left:
        """What the rules leave of these arms on offer."""
        shelf = self._shelves.get(is_listed)
        if shelf is None or shelf.names is not names or shelf.features or rules.features:
            shelf = self._shelves[is_listed] = Shelf(names, self.posterior.catalogue, rules.features)
        return shelf.left_by(rules, self.posterior.retired)

    def choose_one(
        self,
        request: Request,
        event_id: str,
        seconds: float = 0.0,
        record: Mapping[str, Any] | None = None,
        top_k: int = 0,
        slots: int = 0,
        control_key: str | None = None,
    ) -> Decision:
        """What `choose` gives for a block of this one request, without the arrays that a block needs."""
        posterior, chooser, more, ranking = self.posterior, TREATMENT, None, None
        contexts, listed, items, rules = request
        names, lineup = posterior.offer(listed, items)
        if not names or (listed is None and self._baseline == FIRST):
            raise self.refusal()
        if rules:
            rules.check_page(slots)
            left = self._left(names, rules, listed is not None)
            names, lineup = [names[place] for place in left.places.tolist()], left.of(lineup)
        if control := self._control:
            held, more = control.group(event_id, control_key, self.policy.seed)
            chooser = self._baseline if held else TREATMENT
        count = len(names)
        if count > self._room or top_k != self._top_k or slots != self._slots:
            self._make_room(2 * count, top_k, slots)
        if posterior.counts_work:
            posterior.prepare(count)
        outcome, drawn = self._outcome, self._always_draws or chooser == ANY
        while True:
            if drawn:
                for slot in range(slots or 1):
                    self._draws[slot] = self.policy.draw(event_id, slot)
            pick, chance, score, mean, width = self._kernel.run(
                posterior.arms,
                self._rule,
                chooser,
                drawn,
                self._scratch,
                outcome,
                lineup,
                contexts,
                _ONE_REQUEST,
            )
            if pick != UNDECIDED:
                break
            drawn = True
        if top_k:
            rated = zip(
                outcome.picks[0].tolist()[slots or 1 :][:count], outcome.ratings[0].tolist()[1:], strict=False
            )
            ranking = [_new_tuple(Rating, (names[place], *rating)) for place, rating in rated]
        if slots or posterior.catalogue:
            page = _page(names, outcome.picks[0].tolist()[: min(slots, count)], outcome.chances[0].tolist())
            more = self._item_fields(more, names[pick], page)
        version = posterior.events
        fields = names[pick], chance, score, mean, width, event_id, seconds, version, record, ranking, more
        return _new_tuple(Decision, fields)

    def ratings(self, request: Request) -> dict[str, Rating]:
        """Of every candidate that is on offer and that the rules allow in the top slot, in order of name."""
        if not (names := self.posterior.offer(request.candidates, request.items).names):
            return {}
        allowed = set(names)
        if request.rules:
            left = self._left(names, request.rules, request.candidates is not None)
            allowed = {names[place] for place in left.for_top_slot().tolist()}
        scorer = self if self._control is None else Scorer(self.posterior, self.policy.without_control())
        ranking = scorer.choose_one(request._replace(rules=None), "", top_k=len(names)).ranking or ()
        return {rating.arm: rating for rating in sorted(ranking) if rating.arm in allowed}

    def _item_fields(
        self, fields: Mapping[str, Any] | None, arm: str, page: list[dict[str, Any]]
    ) -> dict[str, Any]:
        """A decision's further fields, with its page and what the catalogue says of each arm shown."""
        fields = {**(fields or {}), "slots": page} if page else dict(fields or {})
        if catalogue := self.posterior.catalogue:
            for shown in page or [fields]:
                shown["arm_features"] = catalogue.items.get(shown.get("arm", arm))
            fields["catalogue_version"] = catalogue.version
        return fields

    def faults(self, requests: Requests, slots: int | None = None) -> dict[int, BadRecord]:
        """By row, why requests cannot be answered. With `slots`, which is 0 for no page, pins must fit."""
        faults = dict.fromkeys(np.flatnonzero(~self._have_offers(requests)).tolist(), self.refusal())
        sizes = _page_sizes(requests, slots or 0)
        for rules, rows in _by_rules(requests):
            try:
                if rows[0] not in faults:
                    _, listed, items, _ = requests[rows[0]]
                    self._left(self.posterior.offer(listed, items).names, rules, listed is not None)
                    if slots is not None:
                        rules.check_page(int(sizes[rows[0]]))
            except BadRecord as fault:
                faults |= dict.fromkeys(rows, fault)
        return dict(sorted(faults.items()))

    def answerable(self, requests: Requests) -> Bools:
        """Which have no `faults`, on a page as long as they need."""
        return np.isin(np.arange(len(requests)), list(self.faults(requests)), invert=True)

    def _have_offers(self, requests: Requests) -> Bools:
        """Which have a candidate on offer. One that a baseline could not answer has none in either group."""
        posterior, listed = self.posterior, requests.candidates
        has_offer = posterior.has_offer and self._baseline != FIRST
        if listed is None:
            return np.full(len(requests), has_offer)
        offered = map(posterior.offers, listed.names, listed.items or [None] * len(listed.names))
        left = listed.sizes
        if not (allowed := np.fromiter(offered, bool, len(listed.names))).all():
            left = np.diff(np.append(0, allowed[listed.codes].cumsum())[listed.starts])
        return np.where(listed.sizes > 0, left > 0, has_offer)

    def choose(self, requests: Requests, top_k: int | None = None, slots: int | None = None) -> Choices:
        """With `slots` each request gets a page, of that size unless it asks for another.

        A pin beyond that is not shown, so that a page's top can be judged alone. `faults` finds such pins.
        """
        for fault in self.faults(requests).values():
            raise fault
        count, more, held = len(requests), None, None
        sizes = _page_sizes(requests, slots or 0).tolist() if slots or self.posterior.catalogue else []
        if self._control:
            held, more = self._control.groups(requests.ids, requests.control_keys, self.policy.seed)
        pages, ranks = max(sizes, default=0) or 1, min(top_k, self._most_candidates(requests)) if top_k else 0
        outcome, names = Outcome.of(count, pages, ranks), list[str]()
        for batch in self._batches(requests):
            rows = batch.requests[:, 0]
            if held is None:
                self._decide(batch, requests.ids, TREATMENT, outcome)
            for chooser, members in (
                () if held is None else ((TREATMENT, ~held[rows]), (self._baseline, held[rows]))
            ):
                self._decide(batch._replace(requests=batch.requests[members]), requests.ids, chooser, outcome)
            own = slice(None) if len(rows) == count else rows
            codes, added = np.append(batch.codes, -1)[outcome.picks[own]], batch.names
            if len(added) > codes.size:  # keep only those that are used
                used = np.unique(codes[codes >= 0])
                added = [added[code] for code in used.tolist()]
                codes = np.where(codes < 0, -1, used.searchsorted(codes))
            outcome.picks[own] = np.where(codes < 0, -1, codes + len(names)) if names else codes
            names += added
        picks = outcome.picks
        if sizes:
            each = zip(
                more or [{}] * count, picks[:, :pages].tolist(), outcome.chances.tolist(), sizes, strict=True
            )
            more = [
                self._item_fields(f, names[own[0]], _page(names, own[:n], chances))
                for f, own, chances, n in each
            ]
        ranked, rated = (picks[:, pages:], outcome.ratings[:, 1:]) if top_k else (None, None)
        scores, means, widths = outcome.ratings[:, 0].T.copy()
        codes, chances = np.ascontiguousarray(picks[:, 0]), np.ascontiguousarray(outcome.chances[:, 0])
        return Choices(
            names, codes, chances, scores, means, widths, ranked, rated, self.posterior.events, more or None
        )

    def _most_candidates(self, requests: Requests) -> int:
        sizes = requests.candidates.sizes if requests.candidates else np.zeros(1, np.int64)
        return max(int(sizes.max(initial=0)), 0 if sizes.all() else len(self.posterior.offer().names))

    def _decide(self, batch: _Batch, ids: Sequence[str], chooser: int, outcome: Outcome) -> None:
        """Most choices need no draw, and it costs as much as they do, so only the others get one."""
        if not (chooser == ANY or self._always_draws):
            self._run(batch, chooser, False, outcome)
            batch = batch._replace(
                requests=batch.requests[outcome.picks[batch.requests[:, 0], 0] == UNDECIDED]
            )
        if len(rows := batch.requests[:, 0]):
            outcome.chances[rows] = self.policy.draws(ids, rows, outcome.chances.shape[1])
            self._run(batch, chooser, True, outcome)

    def _run(self, batch: _Batch, chooser: int, drawn: bool, outcome: Outcome) -> None:
        sizes, posterior = batch.sizes, self.posterior
        posterior.prepare(candidates := int(sizes.sum()))
        slow = self._rule.kind == THOMPSON or len(batch.lineup.item_spans)  # for the interpreter
        seconds = 5e-5 * len(sizes) + candidates * (2e-4 if slow else 1e-5)
        given = Scratch.of(sizes.max(initial=0), self._rule.kind), outcome, batch.lineup, batch.contexts
        self._kernel.run_block(seconds, posterior.arms, self._rule, chooser, drawn, *given, batch.requests)

    def rate(self, requests: Requests, arms: Sequence[str], shown: Ints) -> Iterator[Rated]:
        """For `answerable` requests, whose pages were `arms[shown[i]]`, with -1 past a page's end."""
        numbers = {arm: number for number, arm in enumerate(arms)}
        for batch in self._batches(requests):
            widest, pages = int(batch.sizes.max()), shown.shape[1]
            as_logged = np.array([numbers.get(arm, -2) for arm in batch.names], np.int64)
            for start in range(
                0, len(batch.requests), step := max(1, _RATED_NUMBERS // (widest * (3 + pages)))
            ):
                part = batch._replace(requests=batch.requests[start : start + step].copy())
                rows, sizes = part.requests[:, 0].copy(), part.sizes
                part.requests[:, 0] = np.arange(len(rows))
                codes = batch.codes.take(part.requests[:, 1, None] + np.arange(widest), mode="clip")
                logged = np.where(np.arange(widest) < sizes[:, None], as_logged[codes], -2)
                matches = logged[:, None] == shown[rows][:, :, None]
                places = np.where(matches.any(axis=2), matches.argmax(axis=2), -1)
                table = np.zeros((len(rows), 3 + pages, widest))
                table[:, 0], table[:, 3:] = -np.inf, -1.0
                outcome = Outcome.of(len(rows), pages, 0)._replace(picks=places.copy(), table=table)
                self._run(part, TREATMENT, False, outcome)
                yield Rated(
                    rows,
                    batch.names,
                    codes,
                    table[:, 0],
                    table[:, 1],
                    table[:, 2],
                    np.maximum(table[:, 3:], 0.0),
                    places,
                    sizes,
                    table[:, 3:] >= 0,
                    batch.lineup.limits,
                )

    def marginals(self, requests: Requests, arms: Sequence[str], shown: Ints) -> Floats:
        """(n, slots): the chance that request i's page has `arms[shown[i, slot]]` there, whatever is above.

        The arguments are those of `rate`: the requests are `answerable`, and `shown` is (n, slots), with -1
        where no chance is wanted. That gives 0, as does an arm that is no candidate. The requests' rules
        apply, and a control group does not. The top slot is exact, and so are pages that are certain, or
        uniformly random without `max_per`. The rest are unbiased estimates from seeded draws.
        """
        found = np.zeros(shown.shape)
        for rated in self.rate(requests, arms, shown):
            found[rated.rows] = self.marginals_of(rated)
        return found

    def marginals_of(self, rated: Rated) -> Floats:
        """`marginals`, for a caller that has the ratings already."""
        policy, (count, slots) = self.tuned(), rated.shown.shape
        is_thompson = policy.kind == THOMPSON
        pages = _THOMPSON_PAGES_DRAWN if is_thompson else _PAGES_DRAWN
        random = np.random.default_rng([int(policy.seed) % 2**64, int(rated.rows[0])])
        strata = random.permuted(np.tile(np.arange(pages)[:, None], (count, 1, slots)), axis=1)
        draws, found = (strata + random.random(strata.shape)) / pages, np.zeros((count, slots))
        kernel(marginalize, () if is_thompson else WITHOUT_INTEGRAL).run_block(
            int(rated.sizes.sum()) * slots**2 * (4e-4 if is_thompson else 2e-5),
            policy.rule,
            float(policy.unit),
            Scratch.of(rated.scores.shape[1], policy.kind),
            rated.limits,
            np.stack([rated.scores, rated.widths], axis=1),
            rated.sizes,
            np.ascontiguousarray(rated.shown),
            draws,
            found,
        )
        return found

    def _batches(self, requests: Requests) -> Iterator[_Batch]:
        """Requests with rules share a batch only where they have the same lineup."""
        if not requests.rules:
            yield from self._unruled_batches(requests)
            return
        unruled = np.flatnonzero([rules is None for rules in requests.rules])
        for batch in self._unruled_batches(requests.take(unruled)) if len(unruled) else ():
            batch.requests[:, 0] = unruled[batch.requests[:, 0]]
            yield batch
        for rules, rows in _by_rules(requests):
            each = [requests[row] for row in rows]
            names, lineup = self.posterior.offer(each[0].candidates, each[0].items)
            left = self._left(names, rules, each[0].candidates is not None)
            kind, spans = ENTRY if requests.visitors else np.dtype(float), np.zeros((len(rows), 5), np.int64)
            contexts, spans[:, 3:] = end_to_end(
                [np.asarray(one.contexts, kind).tobytes() for one in each], kind
            )
            spans[:, 0], spans[:, 2] = rows, len(left.places)
            yield _Batch(names, left.places, left.of(lineup), contexts, spans)

    def _unruled_batches(self, requests: Requests) -> Iterator[_Batch]:
        """The requests that list no candidates, and then the others."""
        listed, count, width = requests.candidates, len(requests), requests.contexts.shape[1]
        spans = np.zeros((count, 5), np.int64)
        spans[:, 0] = np.arange(count)
        contexts: Any = np.ascontiguousarray(requests.contexts, np.float64).reshape(-1)
        if requests.visitors:
            contexts, spans[:, 3:] = end_to_end(requests.visitors, ENTRY)
        else:
            spans[:, 3] = spans[:, 0] * width
            spans[:, 4] = spans[:, 3] + width
        if len(unlisted := spans if listed is None else spans[listed.sizes == 0]):
            names, lineup = self.posterior.offer()
            unlisted[:, 2] = len(names)
            yield _Batch(names, np.arange(len(names)), lineup, contexts, unlisted)
        if listed is None or not len(listed.codes):
            return
        names, distinct = self.posterior.offer(list(listed.names), listed.items)
        ranks = np.full(len(listed.names), -1)
        ranks[distinct.positions] = np.arange(len(names))
        sizes, starts, codes = listed.sizes, listed.starts, listed.codes
        if listed.contexts is not None:
            contexts = np.ascontiguousarray(listed.contexts, np.float64).reshape(-1)
            spans[:, 3], spans[:, 4] = starts[:-1] * width, starts[1:] * width
        if (sizes == sizes[0]).all() and (
            codes.reshape(count, -1) == codes[: sizes[0]]
        ).all():  # one list for all
            sizes, starts, codes = sizes[:1], starts[:2], codes[: sizes[0]]
        owners, codes = np.repeat(np.arange(len(sizes)), sizes), ranks[codes]
        pairs = np.flatnonzero(codes >= 0)
        pairs = pairs[np.argsort(owners[pairs] * len(names) + codes[pairs], kind="stable")]
        owners, codes = owners[pairs], codes[pairs]
        ends = owners.searchsorted(np.arange(len(sizes) + 1))
        spans[:, 1], spans[:, 2] = ends[:-1], ends[1:]
        item_spans = distinct.item_spans[codes] if len(distinct.item_spans) else distinct.item_spans
        lineup = Lineup(distinct.rows[codes], pairs - starts[owners], distinct.items, item_spans)
        yield _Batch(names, codes, lineup, contexts, spans[listed.sizes > 0])


def _page_sizes(requests: Requests, slots: int) -> Ints:
    if slots and requests.slots is not None:
        return np.where(requests.slots, requests.slots, slots)
    return np.full(len(requests), slots)


def _by_rules(requests: Requests) -> list[tuple[Rules, list[int]]]:
    """The rows that have rules, together where those, their candidates and their pages' sizes are alike."""
    found, listed = defaultdict[tuple[Any, ...], list[int]](list), requests.candidates
    for row, rules in enumerate(requests.rules or ()):
        if rules:
            codes = listed.codes[listed.starts[row] : listed.starts[row + 1]].tobytes() if listed else b""
            size = 0 if requests.slots is None else requests.slots[row]
            found[rules, codes, size, row if rules.features else None].append(row)
    return [(key[0], rows) for key, rows in found.items()]


def _page(names: Sequence[str], picks: list[int], chances: list[float]) -> list[dict[str, Any]]:
    return [
        {"arm": names[pick], "propensity": p} for pick, p in zip(picks, chances, strict=False) if pick >= 0
    ]
