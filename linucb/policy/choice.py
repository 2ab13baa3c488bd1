"""The scorer's loop: from a request's candidates to its page and ranking, for any policy and posterior."""

import math
import sys
from typing import Any, NamedTuple, Self

import numpy as np

from linucb.compiling import exact_loop, loop
from linucb.data.arrays import Floats, Ints
from linucb.data.limits import TIE
from linucb.model.posteriors.arms import (
    OFFERED,
    WEIGHT,
    Arms,
    Lineup,
    ceilings,
    estimate,
    reward_scale,
    settle,
    totals,
)
from linucb.policy.policy import COUNTING, OPTIMISTIC, THOMPSON, UNIFORM, Rule
from linucb.policy.thompson import GRID_POINTS, integrate

TREATMENT, ANY, FIRST = range(3)  # who chooses: the policy, or a control group's baseline
UNDECIDED = -1  # in place of a choice that needs its draw, which most do not
# The lines of `Scratch`. The first four are by candidate, the last by slot, and the rest by those left.
SCORE, MEAN, WIDTH, _CEILING, _PLACE, _MERIT, _SPREAD, _CHANCE, _SHOWN, _LINES = range(10)
_SMALLEST, _LARGEST = sys.float_info.min, sys.float_info.max
_MOST_LEADERS = 16  # for more, skipping the other candidates is not worth keeping these in order


class Scratch(NamedTuple):
    """Room to rate one request's candidates."""

    lines: Floats
    logs: Floats  # for Thompson sampling

    @classmethod
    def of(cls, count: int, kind: int) -> Self:
        return cls(np.empty((_LINES, count)), np.empty((count + 2 if kind == THOMPSON else 0, GRID_POINTS)))


class Outcome(NamedTuple):
    """The answers to n requests, as places in their lineup, or -1 past a request's last candidate."""

    picks: Ints  # (n, slots + top_k): the page, and then the ranking
    chances: Floats  # (n, slots): each slot's draw and, once it is made, the probability of its pick
    ratings: Floats  # (n, 1 + top_k, 3): the score, mean and width of the first pick and of the ranking
    # (n, 3 + slots, candidates), if it is not empty: every rating, and each slot's chances given the `picks`.
    table: Floats

    @classmethod
    def of(cls, count: int, slots: int, top_k: int) -> Self:
        picks = np.full((count, slots + top_k), UNDECIDED)
        return cls(picks, np.empty((count, slots)), np.empty((count, 1 + top_k, 3)), np.empty((0, 0, 0)))


@exact_loop
def tie_floor(best: float, unit: float) -> float:
    """The lowest score that ties with `best`, which may be infinite."""
    return best - TIE * min(max(abs(best), unit), _LARGEST)


@exact_loop
def _item_span(lineup: Lineup, k: int) -> tuple[int, int]:
    return (lineup.item_spans[k, 0], lineup.item_spans[k, 1]) if len(lineup.item_spans) else (0, 0)


@exact_loop
def _rate_one(arms: Arms, lineup: Lineup, k: int, x: Any, stride: int, alpha: float, lines: Floats) -> float:
    start, (first, stop) = lineup.positions[k] * stride, _item_span(lineup, k)
    context = x[start : start + (stride or len(x))]
    mean, variance = estimate(arms, lineup.rows[k], lineup.items[first:stop], context)
    width = math.sqrt(max(variance, 0.0))
    lines[SCORE, k], lines[MEAN, k], lines[WIDTH, k] = mean + alpha * width, mean, width
    return mean + alpha * width


@loop
def _reaching(values: Floats, floor: float) -> int:
    count = 0
    for k in range(len(values)):
        count += 1 if values[k] >= floor else 0
    return count


@loop
def _rate(
    arms: Arms, lineup: Lineup, x: Any, stride: int, alpha: float, unit: float, keep: int, lines: Floats
) -> int:
    """The scores mean + α·width of the `keep` best candidates. Others may get −∞, and a width of −1.

    Gives the best candidate if no other ties with it, and otherwise UNDECIDED.
    """
    count, first, leaders = len(lineup.rows), 0, lines[_MERIT]
    skipping = keep < min(count, _MOST_LEADERS) and ceilings(arms, lineup, x, stride, alpha, lines[_CEILING:])
    if skipping:
        highest = -np.inf
        for k in range(keep):
            leaders[k] = -np.inf
        for k in range(count):
            lines[SCORE, k], lines[WIDTH, k] = -np.inf, -1.0
            first = k if lines[_CEILING, k] > highest else first
            highest = max(highest, lines[_CEILING, k])
    winner, floor, best, second = UNDECIDED, -np.inf, -np.inf, -np.inf
    for turn in range(count):
        k = first if turn == 0 else turn - (turn <= first)
        if turn == 1 and skipping and _reaching(lines[_CEILING][:count], floor) <= 1:
            break
        if skipping and lines[_CEILING, k] < floor:
            continue
        score = _rate_one(arms, lineup, k, x, stride, alpha, lines)
        if score > best:
            winner, best, second = k, score, best
        elif score > second:
            second = score
        if skipping and score > leaders[keep - 1]:
            place = keep - 1
            while place and leaders[place - 1] < score:
                leaders[place], place = leaders[place - 1], place - 1
            leaders[place] = score
            floor = tie_floor(leaders[keep - 1], unit) - 100 * TIE * max(unit, abs(leaders[0]))
    return winner if second < tie_floor(best, unit) else UNDECIDED


@exact_loop
def _rate_by_counts(arms: Arms, lineup: Lineup, alpha: float, lines: Floats) -> None:
    """UCB1's ratings: average reward + α·√(ln t / n). An unseen arm's score is infinite."""
    rounds = math.log(max(arms.state[WEIGHT], 1.0))
    for k in range(len(lineup.rows)):
        first, stop = _item_span(lineup, k)
        weight, reward_sum = totals(arms, lineup.rows[k], lineup.items[first:stop])
        lines[SCORE, k], lines[MEAN, k], lines[WIDTH, k] = np.inf, 0.0, np.inf
        if weight > 1e-100:
            lines[MEAN, k], lines[WIDTH, k] = reward_sum / weight, math.sqrt(rounds / weight)
            lines[SCORE, k] = lines[MEAN, k] + alpha * lines[WIDTH, k]


@exact_loop
def _chances(scratch: Scratch, count: int, kind: int, alpha: float, epsilon: float, unit: float) -> None:
    """Sets the chances of the `count` candidates that are left, from their merits."""
    lines = scratch.lines
    merits, spreads, chances = lines[_MERIT], lines[_SPREAD], lines[_CHANCE]
    best, size, widest, tied = -np.inf, unit, 0.0, 0
    for k in range(count if kind == THOMPSON else 0):
        spreads[k] = alpha * lines[WIDTH, int(lines[_PLACE, k])]
        size, widest = max(size, abs(merits[k])), max(widest, spreads[k])
    if widest > TIE * size:
        integrate(merits[:count], spreads, scratch.logs, chances)
    else:
        for k in range(count):
            best = max(best, merits[k])
        floor = -np.inf if kind == UNIFORM else tie_floor(best, unit)
        for k in range(count):
            tied += 1 if merits[k] >= floor else 0
        for k in range(count):
            chances[k] = 1.0 / tied if merits[k] >= floor else 0.0
    for k in range(count if epsilon else 0):
        chances[k] = (1.0 - epsilon) * chances[k] + epsilon / count


@exact_loop
def _open_slot(
    scratch: Scratch, limits: Ints, slot: int, left: int, kind: int, alpha: float, epsilon: float, unit: float
) -> tuple[int, int]:
    """Where those that may take this slot start and stop among the candidates left. Sets their chances."""
    places, free = scratch.lines[_PLACE], left
    while len(limits) and free and limits[int(places[free - 1]), 0] >= 0:
        free -= 1
    # A page has no gaps, so a pinned arm moves up if nothing else is left.
    if free < left and (free == 0 or limits[int(places[free]), 0] == slot):
        scratch.lines[_CHANCE, free] = 1.0
        return free, free + 1
    _chances(scratch, free, kind, alpha, epsilon, unit)
    return 0, free


@exact_loop
def _in_group(limits: Ints, k: int, group: int) -> bool:
    found = False
    for column in range(1, limits.shape[1], 2):
        found |= limits[k, column] == group
    return found


@exact_loop
def _close_slot(lines: Floats, limits: Ints, slot: int, left: int, pick: int) -> int:
    """Takes out the `pick`, and the rest of any group that it fills. Gives how many are then left."""
    chosen, left = int(lines[_PLACE, pick]), left - 1
    lines[_SHOWN, slot] = chosen
    for k in range(pick, left):
        lines[_PLACE, k], lines[_MERIT, k] = lines[_PLACE, k + 1], lines[_MERIT, k + 1]
    for column in range(1, limits.shape[1], 2):
        group, room = limits[chosen, column], limits[chosen, column + 1]
        for above in range(slot + 1):
            room -= _in_group(limits, int(lines[_SHOWN, above]), group)
        if group >= 0 and room <= 0:
            kept = 0
            for k in range(left):
                lines[_PLACE, kept], lines[_MERIT, kept] = lines[_PLACE, k], lines[_MERIT, k]
                kept += not _in_group(limits, int(lines[_PLACE, k]), group)
            left = kept
    return left


@exact_loop
def _pick(chances: Floats, drawn: bool, draw: float) -> int:
    """Lay the probabilities end to end, and take the candidate on which the draw falls."""
    total, end = 0.0, 0.0
    for k in range(len(chances)):
        if chances[k] >= 1.0:
            return k
        total += chances[k]
    if not drawn:
        return UNDECIDED
    for k in range(len(chances) - 1):
        end += chances[k]
        if end > draw * total:
            return k
    return len(chances) - 1


@exact_loop
def _place_of(lines: Floats, start: int, stop: int, wanted: int) -> int:
    """Of the `wanted` candidate among those left, or UNDECIDED."""
    for place in range(start, stop):
        if lines[_PLACE, place] == wanted:
            return place
    return UNDECIDED


@exact_loop
def _pop_best(heap: Floats, count: int, keys: Floats, unordered: bool) -> int:
    """Moves the candidate with the highest key, or the first by name among equals, to `heap[count - 1]`."""
    for top in range(max(count // 2 - 1, 0) if unordered else 0, -1, -1):
        while 2 * top + 1 < count:
            best = top
            for child in range(2 * top + 1, min(2 * top + 3, count)):
                one, other = keys[int(heap[child])], keys[int(heap[best])]
                if one > other or (one == other and heap[child] < heap[best]):
                    best = child
            if best == top:
                break
            heap[top], heap[best], top = heap[best], heap[top], best
    heap[0], heap[count - 1] = heap[count - 1], heap[0]
    return int(heap[count - 1])


@exact_loop
def _rank(lines: Floats, count: int, chosen: int, unit: float, ranked: Ints) -> None:
    """Best first. Among tied candidates the chosen one leads, and the others follow by name."""
    heap, scores, tiers, left = lines[_PLACE], lines[SCORE], lines[_MERIT], 0
    for k in range(count):
        if lines[WIDTH, k] >= 0.0:
            heap[left], left = k, left + 1
    count, tier, last = left, 0.0, np.inf
    while left:
        k = _pop_best(heap, left, scores, left == count)
        if scores[k] < tie_floor(last, unit):
            if count - left >= len(ranked):
                break
            tier -= 1.0
        tiers[k], last, left = tier + 0.5 * (k == chosen), scores[k], left - 1
    for place in range(min(len(ranked), count - left)):
        ranked[place] = _pop_best(heap[left:], count - left - place, tiers, place == 0)


@exact_loop
def decide(
    arms: Arms,
    rule: Rule,
    chooser: int,
    drawn: bool,
    scratch: Scratch,
    outcome: Outcome,
    lineups: Lineup,
    contexts: Any,
    requests: Ints,
) -> tuple[int, float, float, float, float]:
    """Fill the `outcome`. Gives the last request's pick, with its chance, score, mean and width.

    Each of the `requests` is its row in the outcome, and where its candidates and its contexts start and
    stop. A stop of 0 means all of them.
    """
    lines, alpha, unit, answer = scratch.lines, rule.alpha, 1.0, (UNDECIDED, 0.0, 0.0, 0.0, 0.0)
    if rule.auto:
        settle(arms)
        scale, unit = reward_scale(arms.state)
        alpha *= scale
    kind, epsilon = (rule.kind, rule.epsilon) if chooser == TREATMENT else (OPTIMISTIC, 0.0)
    pages, tabulating = outcome.chances.shape[1], len(outcome.table) > 0
    greedy = chooser == TREATMENT and kind != THOMPSON and kind != UNIFORM and not (epsilon or tabulating)
    limits = lineups.limits
    for request in requests:
        i, first, stop = request[0], request[1], request[2] or len(lineups.rows)
        part = slice(first, stop)
        lineup = Lineup(
            lineups.rows[part], lineups.positions[part], lineups.items, lineups.item_spans[part], limits
        )
        x, count = contexts[request[3] : request[4] or len(contexts)], stop - first
        stride = arms.stride if len(x) > arms.stride else 0
        slots, top_k = min(count, pages), min(count, outcome.picks.shape[1] - pages)
        if rule.theory:
            alpha = math.sqrt(math.log(rule.theory * max(arms.state[OFFERED], count)) / 2)
        bonus, k = alpha if rule.kind == OPTIMISTIC else 0.0, UNDECIDED
        if rule.kind == COUNTING:
            _rate_by_counts(arms, lineup, alpha, lines)
        else:
            keep = count if rule.kind == THOMPSON or tabulating or len(limits) else max(slots, top_k)
            k = _rate(arms, lineup, x, stride, bonus, unit, keep, lines)
        if k != UNDECIDED and greedy and slots == 1 and not len(limits):
            outcome.picks[i, 0], outcome.chances[i, 0] = first + k, 1.0
        else:
            left, tie_unit = 0, unit if chooser == TREATMENT else 1.0
            for k in range(count):
                if not (greedy and lines[WIDTH, k] < 0.0):  # which was skipped, and has no chance
                    lines[_PLACE, left] = k
                    lines[_MERIT, left] = (
                        lines[SCORE, k] if chooser == TREATMENT else -lineup.positions[k] * (chooser == FIRST)
                    )
                    left += 1
            for slot in range(slots):
                if not left:
                    outcome.picks[i, slot] = UNDECIDED
                    continue
                low, high = _open_slot(scratch, limits, slot, left, kind, alpha, epsilon, tie_unit)
                if tabulating:
                    for k in range(low, high):
                        outcome.table[i, 3 + slot, int(lines[_PLACE, k])] = lines[_CHANCE, k]
                    pick = _place_of(lines, low, high, outcome.picks[i, slot])
                else:
                    pick = low + _pick(lines[_CHANCE][low:high], drawn, outcome.chances[i, slot])
                if pick == UNDECIDED:
                    outcome.picks[i, 0] = UNDECIDED
                    break
                outcome.picks[i, slot], outcome.chances[i, slot] = (
                    first + int(lines[_PLACE, pick]),
                    lines[_CHANCE, pick],
                )
                if slot + 1 < slots:
                    left = _close_slot(lines, limits, slot, left, pick)
        for line in range(3 if tabulating else 0):
            for k in range(count):
                outcome.table[i, line, k] = lines[line, k]
        if outcome.picks[i, 0] == UNDECIDED or tabulating:
            continue
        k, ranked = outcome.picks[i, 0] - first, outcome.picks[i][pages : pages + top_k]
        if lines[WIDTH, k] < 0.0:
            _rate_one(arms, lineup, k, x, stride, bonus, lines)
        if top_k:
            _rank(lines, count, k, unit, ranked)
        for place in range(1 + top_k):
            for line in range(3):
                outcome.ratings[i, place, line] = lines[line, ranked[place - 1] if place else k]
        for place in range(top_k):
            ranked[place] += first
        answer = first + k, outcome.chances[i, 0], lines[SCORE, k], lines[MEAN, k], lines[WIDTH, k]
    return answer


@exact_loop
def _reach(
    rule: Rule, unit: float, scratch: Scratch, limits: Ints, count: int, wanted: int, draws: Floats
) -> tuple[float, bool]:
    """An unbiased estimate of the `wanted` candidate's chance in the slot below those of the `draws`.

    The slots above are drawn among the others, and weighted by the chance that one of those is picked.
    Also says whether another draw would give the same.
    """
    lines, left, weight, forced = scratch.lines, count, 1.0, True
    chances = lines[_CHANCE]
    for k in range(count):
        lines[_PLACE, k], lines[_MERIT, k] = k, lines[SCORE, k]
    for slot in range(len(draws) + 1):
        if not left:
            break
        low, high = _open_slot(scratch, limits, slot, left, rule.kind, rule.alpha, rule.epsilon, unit)
        place, own = _place_of(lines, low, high, wanted), 0.0
        if place != UNDECIDED:
            own, chances[place] = chances[place], 0.0
        if slot == len(draws):
            return weight * own, forced
        others = _reaching(chances[low:high], _SMALLEST)
        if not others:
            break
        weight, forced = weight * (1.0 - own), forced and others == 1
        left = _close_slot(lines, limits, slot, left, low + _pick(chances[low:high], True, draws[slot]))
    return 0.0, forced


@exact_loop
def marginalize(
    rule: Rule,
    unit: float,
    scratch: Scratch,
    limits: Ints,
    ratings: Floats,
    sizes: Ints,
    wanted: Ints,
    draws: Floats,
    out: Floats,
) -> None:
    """Sets `out[i, slot]` to the chance that candidate `wanted[i, slot]` is shown there.

    The `ratings` are (n, 2, candidates) scores and widths, and the `draws` are (n, pages, slots).
    """
    alike = rule.kind == UNIFORM and limits.shape[1] <= 1  # it makes no difference which others were drawn
    for i in range(len(sizes)):
        for k in range(sizes[i]):
            scratch.lines[SCORE, k], scratch.lines[WIDTH, k] = ratings[i, 0, k], ratings[i, 1, k]
        for slot in range(wanted.shape[1]):
            for page in range(draws.shape[1] if wanted[i, slot] >= 0 else 0):
                above = draws[i, page][:slot]
                chance, forced = _reach(rule, unit, scratch, limits, sizes[i], wanted[i, slot], above)
                out[i, slot] += (chance - out[i, slot]) / (page + 1)
                if forced or alike:
                    break
