"""Which field of a record is whose. A decision is one flat record, with its own fields and its request's.

Every reader and writer of decisions goes by these rules, whether it has one record or a table.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from linucb.data.values import Features, as_arm, as_page, as_text, plain_name
from linucb.errors import BadRecord

ID_AND_TIME = ("event_id", "timestamp")
DECIDED_FIELDS = ("arm", "propensity", "score", "mean", "width", "model_version", "ranking")
ITEM_FIELDS = ("slots", "arm_features", "catalogue_version")  # under --slots and --catalogue
CONTROL_FIELDS = ("group", "control_share", "control_by")  # the last is the visitor's key
RULE_FIELDS = ("exclude", "pin", "where", "max_per")  # a request's business rules
STEERING_FIELDS = (*RULE_FIELDS, "deferred")  # of a request, which say nothing of its visitor
# The field that gives one vector per candidate, in place of a common one.
PER_CANDIDATE = {"context": "candidate_contexts", "shared_context": "candidate_shared_contexts"}
# A decision keeps its request's field under this prefix if it has one of that name: `width` may be a feature.
KEPT_PREFIX = "request_"

_MARKS = frozenset(["score", "mean", "width", "model_version"])
# `slots` and `group` are common names, so they give way only to a decision that has them.
_RESERVED = frozenset([*ID_AND_TIME, *DECIDED_FIELDS, *ITEM_FIELDS, *CONTROL_FIELDS]) - {"slots", "group"}


def are_decisions(names: Iterable[Any]) -> bool:
    """Whether these are the fields of our decisions, and not of a visitor who has a `score` or a `width`."""
    plain = {plain_name(str(name)) for name in names}
    return plain >= _MARKS and (
        {"arm", "propensity"} <= plain or any(KEPT_PREFIX + m in plain for m in _MARKS)
    )


def request_fields(names: Sequence[Any], paged: bool = False) -> dict[Any, Any]:
    """Of a record with these `names`, each field of the request by the name that the request gave it.

    Where they are a decision's, `paged` says whether its `slots` is a page.
    """
    if not are_decisions(names):
        return {name: name for name in names}
    plain = {name: plain_name(str(name)) for name in names}
    own = {*_RESERVED, *["slots"] * paged, *["group"] * ("control_share" in plain.values())}
    fields = {name: name for name in names if plain[name] not in own or plain[name] in ID_AND_TIME}
    kept = [
        name for name in fields if plain[name] not in own and plain[name].rpartition(KEPT_PREFIX)[2] in own
    ]
    kept = [name for name in kept if plain[name].startswith(KEPT_PREFIX)]
    return {name: name for name in fields if name not in kept} | {n[len(KEPT_PREFIX) :]: n for n in kept}


def kept_names(fields: Mapping[Any, Any], added: Collection[str]) -> list[tuple[Any, Any]]:
    """For `request_fields`, each one's name in its record and in a decision with the `added` fields."""
    present = {plain_name(str(name)) for name in fields}

    def gives_way(name: str) -> bool:
        """`score` becomes `request_score`, and so a `request_score` beside it must move as well."""
        bare = name.removeprefix(KEPT_PREFIX)
        return name in _RESERVED or name in added or (bare != name and bare in present and gives_way(bare))

    kept = {name: KEPT_PREFIX + p if gives_way(p := plain_name(str(name))) else name for name in fields}
    # Fields such as `Score` and `score` would meet under one name.
    repeated = {name for name, count in Counter(kept.values()).items() if count > 1}
    return [(fields[name], KEPT_PREFIX + name if new in repeated else new) for name, new in kept.items()]


@lru_cache(maxsize=64)
def carried_names(names: tuple[Any, ...], added: tuple[str, ...], paged: bool) -> list[tuple[Any, Any]]:
    """`kept_names` for one record, whose id and time the decision states itself."""
    fields = request_fields(names, paged)
    return kept_names({n: f for n, f in fields.items() if plain_name(str(f)) not in ID_AND_TIME}, added)


def respellings(names: Collection[Any], wanted: Iterable[str]) -> dict[Any, str]:
    """Case and spaces do not count: each field that stands for a `wanted` one, with that one's name."""
    wanted = dict.fromkeys(wanted)
    spare = {plain_name(str(name)): name for name in reversed([*names]) if name not in wanted}
    return {spare[key]: name for name in wanted if name not in names and (key := plain_name(name)) in spare}


def is_page(slots: Any) -> bool:
    return isinstance(slots, list | tuple) and any(isinstance(s, Mapping) and "arm" in s for s in slots)


def slot_on_page(page: Any, arm: str) -> tuple[int, Mapping[str, Any]]:
    slots = as_page(page)
    place = place_among([as_arm(shown["arm"]) for shown in slots], arm)
    return place, slots[place]


def place_among(candidates: Sequence[str], arm: str) -> int:
    if arm not in candidates:
        raise BadRecord("arm_not_a_candidate", f"the arm {arm!r:.60} is not among the record's candidates")
    return candidates.index(arm)


def listed_features(candidates: Any, arm: str) -> Features | None:
    """The arm's features, if it is among the `candidates` as an object."""
    for item in candidates if isinstance(candidates, list | tuple) else ():
        if isinstance(item, Mapping) and as_text(item.get("arm"), "a candidate") == arm:
            return {name: value for name, value in item.items() if name != "arm"}
    return None
