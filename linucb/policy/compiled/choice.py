"""From a request's candidates to its page and ranking, under any policy."""

import math
import sys

import numpy as np

from linucb.data.arrays import Floats, Ints
from linucb.data.limits import MAX_MAGNITUDE, TIE
from linucb.policy import arrays
from linucb.policy.arrays import (
    CEILING,
    CHANCE,
    COUNTING,
    FIRST,
    FORCE,
    FRAME,
    GROWTH,
    GUARDED,
    MEAN,
    MERIT,
    OPTIMISTIC,
    PLACE,
    PULL,
    REWARD_SUM,
    RIDGE,
    ROWS,
    SCORE,
    SHIFT,
    SPREAD,
    THOMPSON,
    TREATMENT,
    UNDECIDED,
    UNFOLDED,
    UNIFORM,
    UNSETTLED,
    UNSOUND,
    WEIGHT,
    WIDTH,
    Arms,
    Board,
    Outcome,
    Rule,
    Waiting,
)
from linucb.policy.compiled import exact, summing
from linucb.policy.compiled.arms import dot, estimate, recentre, settle, step_through
from linucb.policy.compiled.thompson import integrate

_reward_scale = exact(arrays.reward_scale)
_LARGEST = sys.float_info.max
_MOST_LEADERS = 16  # for more, skipping the other candidates is not worth keeping these in order


@exact
def _tie_floor(best: float, unit: float) -> float:
    return best - TIE * min(max(abs(best), unit), _LARGEST)


@summing
def _rate(
    arms: Arms,
    lines: Floats,
    contexts: Floats,
    rows: Ints,
    positions: Ints,
    alpha: float,
    unit: float,
    keep: int,
) -> int:
    """The scores mean + α·width of the `keep` best candidates. Others may get −∞, and a width of −1.

    Gives the best candidate if no other ties with it, and otherwise UNDECIDED.

    A width costs d² and its upper bound d, so only candidates whose bound reaches the leaders get a width.
    """
    count, d, state = len(rows), arms.thetas.shape[1], arms.state
    first, drift, skipping = 0, 0.0, keep < min(count, _MOST_LEADERS)
    if skipping and state[UNFOLDED]:  # β's shift has moved no mean by more than this many widths
        drift = np.sqrt(abs(dot(arms.beta[SHIFT], arms.beta[FORCE])))
        if drift > alpha / 8 and 4 * count >= state[ROWS]:
            recentre(arms)
            drift = 0.0
    ageing, leaders, stride = state[GROWTH] > 1.0, lines[MERIT], d * (len(contexts) > d)
    thetas, bounds, ceilings, highest = arms.thetas, arms.bounds, lines[CEILING], -np.inf
    for k in range(count if skipping else 0):
        # Unsigned, so that no index is checked for counting from the end.
        row, start = np.uint64(rows[k]), np.uint64(positions[k] * stride)
        mean, bound, reach = 0.0, 0.0, alpha + drift
        for j in range(np.uint64(d)):
            value = contexts[start + np.uint64(j)]
            mean += thetas[row, j] * value
            bound += bounds[row, j] * value * value
        if ageing:
            hop = state[GROWTH] / arms.notes[row, FRAME]
            reach = alpha * np.sqrt(hop) + state[RIDGE] * (hop - 1.0) * arms.notes[row, PULL]
        ceilings[k] = ceiling = mean + reach * np.sqrt(bound)
        if ceiling > highest:
            first, highest = k, ceiling
    for k in range(keep if skipping else 0):
        leaders[k] = -np.inf
    scores, widths, winner = lines[SCORE], lines[WIDTH], UNDECIDED
    floor = best = second = -np.inf
    for turn in range(count):
        k = first if turn == 0 else turn - 1 if turn <= first else turn
        if skipping and ceilings[k] < floor:
            scores[k], widths[k] = -np.inf, -1.0
            continue
        mean, width = estimate(arms, rows[k], contexts[positions[k] * stride :][:d])
        score = mean + alpha * width
        scores[k], lines[MEAN, k], widths[k] = score, mean, width
        if score > best:
            winner, best, second = k, score, best
        elif score > second:
            second = score
        if skipping and score > leaders[keep - 1]:
            place = keep - 1
            while place and leaders[place - 1] < score:
                leaders[place], place = leaders[place - 1], place - 1
            leaders[place] = score
            floor = _tie_floor(leaders[keep - 1], unit) - 100 * TIE * max(unit, abs(leaders[0]))
    return winner if second < _tie_floor(best, unit) else UNDECIDED


@exact
def _count(arms: Arms, lines: Floats, rows: Ints, alpha: float) -> None:
    """UCB1's ratings."""
    rounds = math.log(max(arms.state[WEIGHT], 1.0))
    for k in range(len(rows)):
        notes = arms.notes[rows[k]]
        weight = notes[WEIGHT] * notes[FRAME] / arms.state[GROWTH]
        lines[SCORE, k], lines[MEAN, k], lines[WIDTH, k] = np.inf, 0.0, np.inf
        if weight > 1e-100:
            lines[MEAN, k], lines[WIDTH, k] = notes[REWARD_SUM] / notes[WEIGHT], math.sqrt(rounds / weight)
            lines[SCORE, k] = lines[MEAN, k] + alpha * lines[WIDTH, k]


@exact
def _chances(board: Board, count: int, kind: int, alpha: float, epsilon: float, unit: float) -> None:
    """Sets the CHANCE of the first `count` candidates that are left, from their MERIT and SPREAD."""
    merits, spreads, chances = board.lines[MERIT], board.lines[SPREAD], board.lines[CHANCE]
    best, size, widest, tied = -np.inf, unit, 0.0, 0
    for k in range(count if kind == THOMPSON else 0):
        spreads[k] = alpha * board.lines[WIDTH, int(board.lines[PLACE, k])]
        size, widest = max(size, abs(merits[k])), max(widest, spreads[k])
    if widest > TIE * size:
        integrate(merits[:count], spreads, board.logs, chances)
    else:
        for k in range(count):
            best = max(best, merits[k])
        floor = -np.inf if kind == UNIFORM else _tie_floor(best, unit)
        for k in range(count):
            tied += merits[k] >= floor
        for k in range(count):
            chances[k] = 1.0 / tied if merits[k] >= floor else 0.0
    for k in range(count if epsilon else 0):
        chances[k] = (1.0 - epsilon) * chances[k] + epsilon / count


@exact
def _pick(chances: Floats, draw: float) -> int:
    total, end = 0.0, 0.0
    for k in range(len(chances)):
        if chances[k] >= 1.0:
            return k
        total += chances[k]
    if draw < 0.0:
        return UNDECIDED
    for k in range(len(chances) - 1):
        end += chances[k]
        if end > draw * total:
            return k
    return len(chances) - 1


@exact
def _rank(lines: Floats, count: int, chosen: int, unit: float, ranked: Ints, ratings: Floats) -> None:
    """Best first. Among tied candidates the chosen one leads, and the others follow by name."""
    scores, done, ceiling = lines[SCORE], 0, np.nan  # the lowest score that has been ranked
    while done < len(ranked):
        lowest = np.nan
        while True:
            following, bar = -np.inf, ceiling if np.isnan(lowest) else lowest
            for k in range(count):
                if following < scores[k] and not scores[k] >= bar:
                    following = scores[k]
            if following == lowest or following < _tie_floor(lowest, unit):
                break
            lowest = following
        for turn in range(count + 1):
            k = chosen if turn == 0 else turn - 1
            tied = scores[k] >= lowest and not scores[k] >= ceiling
            if tied and done < len(ranked) and (turn == 0 or k != chosen):
                ranked[done] = k
                ratings[done, 0], ratings[done, 1], ratings[done, 2] = (
                    scores[k],
                    lines[MEAN, k],
                    lines[WIDTH, k],
                )
                done += 1
        if lowest == -np.inf:
            return
        ceiling = lowest


def decide(
    arms: Arms,
    waiting: Waiting,
    start: int,
    stop: int,
    rule: Rule,
    chooser: int,
    board: Board,
    outcome: Outcome,
    requests: Ints,
    origins: Ints,
    contexts: Floats,
    each: int,
    count: int,
    rows: Ints,
    positions: Ints,
) -> tuple[int, float, float, float, float]:
    """Step through the waiting events, then fill the `outcome` of these `requests`. Gives the last's choice.

    Request i has `each` contexts from `origins[i]` on: one, or one for each candidate that it listed, or none
    if the means and widths are on the `board` already. `rows` holds the `count` candidates in order of
    name, for all the requests or for each, and `positions` where the request listed them.
    """
    if start < stop and not step_through(arms, waiting, start, stop):
        return GUARDED, 0.0, 0.0, 0.0, 0.0
    lines, d, alpha, unit = board.lines, arms.thetas.shape[1], rule.alpha, rule.unit
    if rule.auto:
        if arms.state[UNSETTLED]:
            settle(arms)
        scale, unit = _reward_scale(arms.state)
        alpha *= scale
    factor = alpha if rule.kind == OPTIMISTIC else 0.0
    slots, top_k = min(count, outcome.picks.shape[1]), min(count, outcome.ranked.shape[1])
    keep = count if rule.kind == THOMPSON else max(slots, top_k)
    kind, epsilon = (rule.kind, rule.epsilon) if chooser == TREATMENT else (OPTIMISTIC, 0.0)
    greedy = chooser == TREATMENT and kind != THOMPSON and kind != UNIFORM and not epsilon and slots == 1
    answer = UNDECIDED, 0.0, 0.0, 0.0, 0.0
    for i in requests:
        head = 0 if len(rows) == count else i * count
        own, listed = rows[head : head + count], positions[head : head + count]
        x = contexts[origins[i] * d : (origins[i] + each) * d]
        if not dot(x, x) <= MAX_MAGNITUDE**2 and not _within_limit(x):
            return UNSOUND, 0.0, 0.0, 0.0, 0.0
        sure = UNDECIDED
        if not each:
            for k in range(count):
                lines[SCORE, k] = lines[MEAN, k] + factor * lines[WIDTH, k]
        elif rule.kind == COUNTING:
            _count(arms, lines, own, alpha)
        else:
            sure = _rate(arms, lines, x, own, listed, factor, unit, keep)
        drawing = sure == UNDECIDED or not greedy
        if not drawing:
            outcome.picks[i, 0], outcome.chances[i, 0] = sure, 1.0
        for k in range(count if drawing else 0):
            lines[PLACE, k] = k
            lines[MERIT, k] = lines[SCORE, k] if chooser == TREATMENT else -listed[k] * (chooser == FIRST)
        for slot in range(slots if drawing else 0):
            left = count - slot
            _chances(board, left, kind, alpha, epsilon, unit if chooser == TREATMENT else 1.0)
            pick = _pick(lines[CHANCE][:left], outcome.draws[i, slot])
            if pick == UNDECIDED:
                outcome.picks[i, 0] = UNDECIDED
                break
            outcome.picks[i, slot], outcome.chances[i, slot] = int(lines[PLACE, pick]), lines[CHANCE, pick]
            for k in range(pick, left - 1 if slot + 1 < slots else 0):
                lines[PLACE, k], lines[MERIT, k] = lines[PLACE, k + 1], lines[MERIT, k + 1]
        k = outcome.picks[i, 0]
        if k != UNDECIDED:
            score, mean, width = lines[SCORE, k], lines[MEAN, k], lines[WIDTH, k]
            if width < 0.0:
                mean, width = estimate(arms, own[k], x[listed[k] * d * (each > 1) :][:d])
                score = mean + factor * width
            outcome.ratings[i, 0], outcome.ratings[i, 1], outcome.ratings[i, 2] = score, mean, width
            if top_k:
                _rank(lines, count, k, unit, outcome.ranked[i][:top_k], outcome.ranked_ratings[i])
            answer = k, outcome.chances[i, 0], score, mean, width
    return answer


@exact
def _within_limit(x: Floats) -> bool:
    outside = 0
    for value in x:
        outside += not abs(value) <= MAX_MAGNITUDE
    return not outside
