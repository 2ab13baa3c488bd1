"""What the routes that take no records show, of one loop or of a whole server."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import orjson

from linucb.report.description import describe
from linucb.report.page import loops_page
from linucb.server import app, metrics, openapi
from linucb.server.monitor import Monitor

_json = partial(orjson.dumps, option=orjson.OPT_APPEND_NEWLINE)


class State(NamedTuple):
    loop: Monitor
    fault: str  # why it is down, in which case it may have no model

    @property
    def is_ready(self) -> bool:
        return not (self.fault or self.loop.log_problem)

    def health(self) -> dict[str, str]:
        if self.fault:
            return dict.fromkeys(("status", "model", "learner", "log"), "down")
        return self.loop.health()

    def warnings(self) -> Iterable[str]:
        if self.fault:
            return [f"the loop is down, and is being tried again: {self.fault}"]
        return self.loop.warnings()


def of_loop(state: State, route: str, *, keyed: bool) -> tuple[int, bytes]:
    if route == app.MODEL:
        learner = state.loop.learner
        return 200, _json(describe(state.loop.model, matrices=False) | (learner.to_json() if learner else {}))
    if route == app.PAGE and not state.fault:
        return 200, state.loop.page()
    return of_server([state], route, keyed=keyed)


def of_server(states: Sequence[State], route: str, *, keyed: bool) -> tuple[int, bytes]:
    """It is ready while any of its loops is."""
    up = [state.loop for state in states if not state.fault]
    match route:
        case app.PAGE:
            return 200, loops_page(map(_row, states)).encode()
        case app.METRICS:
            return 200, metrics.exposition(up, [state.loop.config.name for state in states if state.fault])
        case app.SCHEMA:
            return 200, _json(openapi.document(up, keyed=keyed))
        case app.READINESS if not any(state.is_ready for state in states):
            return 503, _json(_health(states))
    return 200, _json(_health(states))


def _health(states: Sequence[State]) -> dict[str, str]:
    """Of each part, what is wrong with it in any loop."""
    found: dict[str, str] = {}
    for state in states:
        found |= {part: value for part, value in state.health().items() if found.get(part, "ok") == "ok"}
    if found["status"] == "down" and not all(state.fault for state in states):
        found["status"] = "degraded"
    return found


def _row(state: State) -> dict[str, object]:
    name = state.loop.config.name
    return {
        "name": name,
        "href": app.path_of(name, app.PAGE),
        "status": state.health()["status"],
        "problem": next(iter(state.warnings()), ""),
        "decisions": state.loop.traffic.records["decisions"],
        "events": 0 if state.fault else state.loop.model.events,
    }
