"""The routes as an OpenAPI document. The records that come in are described by the shapes that check them."""

from collections.abc import Iterable, Sequence
from importlib.metadata import version
from typing import Annotated, Any

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from linucb.data.fields import PER_CANDIDATE
from linucb.evaluation.groups import CONTROL, TREATMENT
from linucb.features.encoder import Encoder
from linucb.server import app
from linucb.server.monitor import Monitor
from linucb.server.records import MAX_RECORDS, Impression, Request, Reward

_REFERENCE = "#/components/schemas/{name}"
_GROUP = "Under --control, `control` or `treatment`. The propensity is given that group."


class Rating(Struct):
    arm: str
    score: float | None
    mean: float | None
    width: float | None


class Slot(Struct):
    arm: str
    propensity: float


class Decision(Rating):
    """The answer, as it is logged. It also has its request's own fields."""

    event_id: str
    timestamp: str
    propensity: float
    model_version: int
    ranking: list[Rating] | UnsetType = UNSET
    slots: list[Slot] | float | None = None  # without --slots, it is the request's own
    catalogue_version: str | UnsetType = UNSET
    arm_features: dict[str, Any] | UnsetType = UNSET
    group: Annotated[Any, Meta(description=_GROUP)] = UNSET
    control_share: float | UnsetType = UNSET
    control_by: Annotated[str | None, Meta(description="The visitor, by --control-by.")] | UnsetType = UNSET


class Accepted(Struct):
    accepted: int


class Health(Struct):
    status: str
    model: str
    learner: str
    log: str
    alarm: Annotated[str, Meta(description="Why most events are being set aside.")] | UnsetType = UNSET


class Refusal(Struct):
    """`index` is the place of the bad record in a list."""

    reason: str
    message: str
    index: int | UnsetType = UNSET


def _named(name: str) -> dict[str, Any]:
    return {"$ref": _REFERENCE.format(name=name)}


def _one_or_list(name: str) -> dict[str, Any]:
    return {"anyOf": [_named(name), {"type": "array", "items": _named(name), "maxItems": MAX_RECORDS}]}


def _content(description: str, schema: dict[str, Any], kind: str = "application/json") -> dict[str, Any]:
    return {"description": description, "content": {kind: {"schema": schema}}}


_REFUSALS = {
    code: _content(meaning, _named("Refusal"))
    for code, meaning in {
        "400": "The body is not JSON, or is nested too deeply.",
        "403": "A web page of another site sent it, or it is addressed to another host.",
        "409": "Its event_id is that of another request.",
        "413": "It is past a limit of size.",
        "422": "A record cannot be used. Nothing was stored.",
        "503": "The log cannot be written, or the loop is down. Send it again later.",
    }.items()
}
_HEALTH, _TEXT = _content("The state of each part.", _named("Health")), {"type": "string"}
# Each route's name, the record that it takes, and its answers.
_OPERATIONS: dict[str, tuple[str, str | None, dict[str, Any]]] = {
    app.DECISIONS: ("decide", "Request", {"200": _content("It is logged.", _one_or_list("Decision"))}),
    app.REWARDS: ("reward", "Reward", {"202": _content("It is logged.", _named("Accepted"))}),
    app.IMPRESSIONS: ("impression", "Impression", {"202": _content("It is logged.", _named("Accepted"))}),
    app.MODEL: (
        "model",
        None,
        {"200": _content("The model in use, without its matrices.", {"type": "object"})},
    ),
    app.HEALTH: ("health", None, {"200": _HEALTH}),
    app.READINESS: ("readiness", None, {"200": _HEALTH, "503": _HEALTH}),
    app.METRICS: ("metrics", None, {"200": _content("For Prometheus.", _TEXT, "text/plain")}),
    app.SCHEMA: ("schema", None, {"200": _content("This document.", {"type": "object"})}),
    app.PAGE: ("report", None, {"200": _content("The live report.", _TEXT, "text/html")}),
}


def _example(encoder: Encoder) -> dict[str, Any]:
    """A request that the model can answer."""
    example: dict[str, Any] = {"candidates": ["hat", "shoe"]}
    example |= {name: [1.0] * (at.stop - at.start) for name, at in encoder.vectors.items()}
    return example | {term.field: "a" if term.one_hot else 1 for term in encoder.terms if term.named}


def _schemas(encoder: Encoder, *, control: bool) -> dict[str, Any]:
    """A request's schema has the features of the model in use."""
    shapes = Request, Reward, Impression, Decision, Accepted, Health, Refusal
    schemas = msgspec.json.schema_components(shapes, ref_template=_REFERENCE)[1]
    schemas["Impression"]["required"] = ["event_id"]
    schemas["Reward"]["required"] = ["event_id"]
    if control:  # otherwise a `group` is the request's own
        schemas["Decision"]["properties"]["group"] |= {"type": "string", "enum": [CONTROL, TREATMENT]}
        schemas["Decision"]["required"] += ["group", "control_share"]
    schemas["Request"]["examples"] = [_example(encoder)]
    schemas["Reward"]["examples"] = [{"event_id": "v1", "reward": 1, "reward_id": "click-1", "arm": "hat"}]
    fields = schemas["Request"]["properties"]
    for name, plural in PER_CANDIDATE.items():
        if name not in encoder.vectors and not encoder.cross:
            del fields[name], fields[plural]
    for term in (term for term in encoder.terms if term.named):
        fields.setdefault(
            term.field, {"type": ["number", "boolean", *(() if term.numeric else ["string", "null"])]}
        )
    for name, places in encoder.vectors.items():
        length = dict.fromkeys(("minItems", "maxItems"), places.stop - places.start)
        fields[name]["anyOf"][0] |= length
        fields[PER_CANDIDATE[name]]["anyOf"][0]["items"] |= length
    return schemas


def _paths(loop: str, routes: Iterable[str], *, keyed: bool) -> dict[str, Any]:
    paths = {}
    for path in routes:
        name, takes, answers = _OPERATIONS[path]
        operation: dict[str, Any] = {
            "operationId": f"{loop}.{name}" if loop else name,
            "responses": answers | (_REFUSALS if takes else {}),
        }
        if takes:
            operation["requestBody"] = _content("One, or a list.", _one_or_list(takes)) | {"required": True}
        if keyed and app.ROUTES[path].guarded:
            operation["security"] = [{"key": []}]
            operation["responses"]["401"] = _content("The key is missing or wrong.", _named("Refusal"))
        paths[app.path_of(loop, path)] = {app.ROUTES[path].method.lower(): operation}
    return paths


def _referring(part: Any, prefix: str) -> Any:
    """With the prefix before the name of each schema that it refers to."""
    if isinstance(part, list):
        return [_referring(one, prefix) for one in part]
    if not isinstance(part, dict):
        return part
    if isinstance(target := part.get("$ref"), str):
        return part | _named(prefix + target.rpartition("/")[2])
    return {key: _referring(value, prefix) for key, value in part.items()}


def document(loops: Sequence[Monitor], *, keyed: bool) -> dict[str, Any]:
    """Each loop has schemas of its own, whose names begin with its name."""
    paths = _paths("", app.SERVER_ROUTES, keyed=keyed)
    schemas = msgspec.json.schema_components((Health, Refusal), ref_template=_REFERENCE)[1]
    for loop in loops:
        name, control = loop.config.name, loop.config.choosing.get("control") is not None
        prefix = f"{name}." if name else ""
        paths |= _referring(_paths(name, app.ROUTES, keyed=keyed), prefix)
        for kind, schema in _schemas(loop.model.settings.encoder, control=control).items():
            schemas[prefix + kind] = _referring(schema, prefix)
    return {
        "openapi": "3.1.0",
        "info": {"title": "linucb serve", "version": version("linucb-beam")},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }
