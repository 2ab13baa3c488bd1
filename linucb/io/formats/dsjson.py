"""dsjson, the joined log of Azure Personalizer and of Vowpal Wabbit's RL library, as standard records."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import orjson
from xxhash import xxh3_64_hexdigest

from linucb.data.fields import DECIDED_FIELDS, ITEM_FIELDS, PER_CANDIDATE, STEERING_FIELDS
from linucb.data.times import NO_TIME, as_time
from linucb.data.values import as_number, as_text, plain_name
from linucb.errors import BadRecord, LinUCBError
from linucb.io.formats import jsonl
from linucb.io.formats.split import Split
from linucb.io.formats.table import Table
from linucb.io.options import COLUMN_OPTIONS, Reading

_RESERVED = frozenset(
    [*COLUMN_OPTIONS, *DECIDED_FIELDS, *ITEM_FIELDS, *PER_CANDIDATE, *PER_CANDIDATE.values()]
) | {"candidates", "slot", "slots", *STEERING_FIELDS}
_MOVED = "c_"  # before the name of a feature that one of our fields has
_FLOAT32 = 1e-5  # the relative error of a number that was once single precision, with room to spare

_Object = dict[str, Any]


class _Outcome(NamedTuple):
    """Of one slot. Actions are counted from 0."""

    action: int
    propensity: Any
    reward: float | None
    baseline: int  # the action that apprentice mode shows, whatever was chosen
    observed: float | None  # the reward for what was shown


def read(split: Split, file: IO[bytes], reading: Reading) -> Iterator[Table]:
    return jsonl.read(split, file, reading, lambda line, _: _record(line, split.name, reading))


def _record(line: str, path: str, reading: Reading) -> _Object:
    event = _event(line, reading)
    actions, kept = event["c"]["_multi"], 1 - as_number(event.get("pdrop") or 0, "pdrop")
    if not 0 < kept <= 1:
        raise BadRecord("bad_fields", f"pdrop is {event['pdrop']}; it must be 0 or more, and below 1")
    paged = event.get("_outcomes") is not None
    outcomes = _page(event, len(actions)) if paged else [_single(event, len(actions), kept)]
    outcomes = _as_shown(outcomes, event, path, reading)
    candidates = list(_candidates(actions))
    slots = [
        {"arm": candidates[shown.action]["arm"], "propensity": shown.propensity, "reward": shown.reward}
        for shown in outcomes
    ]
    record = {"event_id": event.get("EventId"), "timestamp": event.get("Timestamp"), "weight": 1 / kept}
    record |= ({"slots": slots} if paged else slots[0]) | {"candidates": candidates}
    return record | _clear_of(_RESERVED, _features(event["c"]))


def _event(line: str, reading: Reading) -> _Object:
    """The line, if it is a choice among listed actions that a visitor saw."""
    if line.startswith("[") and '"_multi"' not in line:
        raise BadRecord("not_an_event", "it is a checkpoint of the log, and no event")
    event = jsonl.decode(line, reading)
    if "c" not in event and not event.keys().isdisjoint(("RewardValue", "Observations", "v", "ActionTaken")):
        raise BadRecord("not_an_event", "it is an observation that was joined to no event")
    if _never_activated(event):
        raise BadRecord("not_activated", "the event was deferred and never activated, so nobody saw it")
    if "_label_ca" in event:
        raise BadRecord("unsupported_event", "its action is continuous, and an arm is one of a list")
    actions = event["c"].get("_multi") if isinstance(event.get("c"), dict) else None
    if not _are_objects(actions):
        raise BadRecord("bad_fields", "a dsjson event lists its actions in c._multi, and this line does not")
    if any("_slot_id" in action for action in event["c"]["_multi"]):
        raise BadRecord("unsupported_event", "it is a slate, whose one reward cannot be told apart by slot")
    if any("__aid" in action for action in event["c"]["_multi"]):
        raise BadRecord("unsupported_event", "an action's features are not in the line, only their __aid")
    return event


def _are_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)


def _never_activated(event: _Object) -> bool:
    """Logs from before `_skipLearn` have `_deferred`, or only an observation to show the activation."""
    for mark in ("_skipLearn", "_deferred"):
        if event.get(mark) is not None:
            if not isinstance(event[mark], bool):
                raise BadRecord("wrong_type", f"{mark} must be true or false, not {event[mark]!r:.60}")
            return bool(event[mark])
    activations = (o.get("ActionTaken") or o.get("DeferredAction") is False for o in _observations(event))
    return bool(event.get("DeferredAction")) and not any(activations)


def _observations(event: _Object) -> Iterator[_Object]:
    slots = event["_outcomes"] if _are_objects(event.get("_outcomes")) else []
    for listed in [event.get("o"), *(slot.get("_o") for slot in slots)]:
        yield from listed if isinstance(listed, list) and _are_objects(listed) else ()


def _single(event: _Object, count: int, kept: float) -> _Outcome:
    named = {
        _index(_first(event[field]), field, count, start)
        for field, start in (("_labelIndex", 0), ("_label_Action", 1), ("a", 1))
        if event.get(field) is not None
    }
    if not named:
        raise BadRecord("missing_arm", "the event has no _labelIndex, _label_Action or a")
    if len(named) > 1:
        raise BadRecord(
            "bad_fields", "_labelIndex (from 0), _label_Action and the first of a (from 1) do not agree"
        )
    # The RL library multiplies the label's probability by 1 - pdrop, which the weight already makes up for.
    label, first = event.get("_label_probability"), _first(event.get("p"))
    propensity = first if label is None or (kept < 1 and first is not None) else label
    return _outcome(event, named.pop(), propensity, 0)


def _page(event: _Object, count: int) -> list[_Outcome]:
    slots = event["_outcomes"]
    if not _are_objects(slots):
        raise BadRecord("bad_fields", "_outcomes must be a list with an object for each slot")
    baselines = event.get("_ba") or list(range(len(slots)))
    if not isinstance(baselines, list) or len(baselines) < len(slots):
        raise BadRecord("bad_fields", "_ba must be a list with an action for each slot")
    return [
        _outcome(
            slot,
            _index(_first(slot.get("_a")), "_a", count),
            _first(slot.get("_p")),
            _index(baseline, "_ba", count),
        )
        for slot, baseline in zip(slots, baselines, strict=False)
    ]


def _outcome(labels: _Object, action: int, propensity: Any, baseline: int) -> _Outcome:
    reward, observed = (
        None if labels.get(field) is None else 0.0 - as_number(labels[field], field)
        for field in ("_label_cost", "_original_label_cost")
    )
    return _Outcome(action, propensity, reward, baseline, observed)


def _first(value: Any) -> Any:
    """Actions and their probabilities are listed with the chosen one first."""
    return next(iter(value), None) if isinstance(value, list) else value


def _index(value: Any, field: str, count: int, start: int = 0) -> int:
    index = as_number(value, field) - start
    if index != int(index) or not 0 <= index < count:
        message = f"{field} is {value!r:.60}, and it counts the event's {count} actions from {start}"
        raise BadRecord("arm_not_a_candidate", message)
    return int(index)


def _as_shown(outcomes: list[_Outcome], event: _Object, path: str, reading: Reading) -> list[_Outcome]:
    """Apprentice mode logs the model's choice, shows the baseline, and rewards the choice if the two agree.

    A line betrays that only when a reward was withheld. Those lines cannot just be dropped: the rest of
    their time would pass for explored events without a reward.
    """
    withheld = any(
        o.reward is not None
        and o.observed is not None
        and not math.isclose(o.reward, o.observed, rel_tol=_FLOAT32)
        for o in outcomes
    )
    if not withheld and reading.apprentice_until is None:
        return outcomes
    time = NO_TIME if event.get("Timestamp") is None else as_time(event["Timestamp"], reading.time_unit)
    if reading.apprentice_until is not None and time < reading.apprentice_end:
        # Where no reward was sent, the cost is that of the default reward, which need not be 0.
        sent = any(seen.get("v") for seen in _observations(event))
        if sent and not withheld and _credits_another(outcomes):
            message = "it is before --apprentice-until, yet an action other than the baseline was rewarded"
            raise BadRecord("not_apprentice", message)
        return [o._replace(action=o.baseline, propensity=1.0, reward=_baseline_reward(o)) for o in outcomes]
    since, until = reading.time_range
    if withheld and since <= time < until:
        raise LinUCBError(
            f"{path} has events of apprentice mode, such as {event.get('EventId')!r:.60} at "
            f"{event.get('Timestamp')!s:.40}: the baseline was shown, and not the logged action. Most such "
            "events bear no mark, so give the time at which that mode ended: as --since to leave them out, "
            "or in train as --apprentice-until to learn what was shown"
        )
    return outcomes


def _credits_another(outcomes: list[_Outcome]) -> bool:
    rewarded = [o for o in outcomes if o.reward and o.observed is not None]
    return bool(rewarded) and all(o.action != o.baseline for o in rewarded)


def _baseline_reward(outcome: _Outcome) -> float | None:
    agreed = outcome.observed is None and outcome.action == outcome.baseline
    return outcome.reward if agreed else outcome.observed


def _candidates(actions: list[_Object]) -> Iterator[_Object]:
    """An action without an id is known by its features, since its place in the list may change."""
    seen: Counter[str] = Counter()
    for action in actions:
        features, own = _features(action), action.get("i")
        ids = action.get("_tag"), own.get("id") if isinstance(own, dict) else None, action.get("_id")
        arm = next(filter(None, (as_text(given, "an action's id") for given in ids)), None)
        arm = arm or xxh3_64_hexdigest(orjson.dumps(features, option=orjson.OPT_SORT_KEYS))
        seen[arm] += 1
        # Each of two equal actions had a probability of its own.
        name = arm if seen[arm] == 1 else f"{arm}#{seen[arm]}"
        yield {"arm": name} | (_clear_of(frozenset(["arm"]), features) if "arm" in features else features)


def _features(value: Any) -> Any:
    """A name that starts with an underscore is no feature, except `_text`, whose words are."""
    if type(value) is list:
        return [_features(item) for item in value]
    if type(value) is not dict:
        return value
    found = {name: _features(inner) for name, inner in value.items() if not name.startswith("_")}
    if isinstance(value.get("_text"), str):
        found["_text"] = value["_text"].split()
    return found


def _clear_of(reserved: frozenset[str], features: _Object) -> _Object:
    taken, found = set(reserved), {}
    for name, value in features.items():
        while plain_name(name) in taken:
            name = _MOVED + name
        taken.add(plain_name(name))
        found[name] = value
    return found
