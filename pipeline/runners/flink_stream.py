"""Watching a stream on a Flink cluster, and stopping it with a savepoint."""

import time
from collections.abc import Callable
from typing import Any

from linucb.errors import LinUCBError
from pipeline.display.terminal import print_json, print_table, say
from pipeline.options.learning import StreamOptions
from pipeline.runners.flink import ENDED, Cluster, Unreachable, root_cause

_POLL_SECONDS = 1.0
# Flink restarts a failing stream for ever. This many failures in this time are taken as lasting.
_FAILURES, _WITHIN_MS = 5, 600_000
_PATIENCE_SECONDS = 120  # for a job manager that does not answer
_SAVEPOINT_SECONDS = 900


def run(pipeline: Any, cluster: Cluster, options: StreamOptions, clean: Callable[[str], str]) -> None:
    """Submit the job and watch it. Ctrl-C and SIGTERM take a savepoint and then cancel it."""
    earlier = cluster.jobs().keys()

    def submitted() -> str | None:
        return next(iter(cluster.jobs().keys() - earlier), None)

    id_, savepoint = None, None
    try:
        say(f"submitting {cluster.job_name} to {cluster.address}")
        result = pipeline.run()
        while (id_ := submitted()) is None:
            if result.state in ("FAILED", "CANCELLED", "DONE"):
                result.wait_until_finish()
                raise LinUCBError("the job ended before it reached the cluster")
            time.sleep(_POLL_SECONDS)
        _watch(cluster, id_, clean, detach=options.detach)
    except KeyboardInterrupt:
        if (id_ := id_ or submitted()) is None:
            say(f"stopped before the job was seen at {cluster.address}")
            return
        savepoint = _stop(cluster, id_, clean)
    summary = {"job": id_, "model": options.model, "savepoint": savepoint}
    if options.json:
        print_json(summary)
    else:
        print_table(row for row in summary.items() if row[1])


def _watch(cluster: Cluster, id_: str, clean: Callable[[str], str], *, detach: bool) -> None:
    failures: set[int] = set()
    announced, answered, cause = False, time.monotonic(), "no cause is given"
    while True:
        try:
            job = cluster.ask(f"/jobs/{id_}")
            history = cluster.ask(f"/jobs/{id_}/exceptions")["exceptionHistory"]["entries"]
        except Unreachable as error:
            if time.monotonic() - answered > _PATIENCE_SECONDS:
                raise LinUCBError(f"{error}. Job {id_} may still be running") from None
            time.sleep(_POLL_SECONDS)
            continue
        answered = time.monotonic()
        for failure in sorted(history, key=lambda failure: failure["timestamp"]):
            if failure["timestamp"] not in failures:
                failures.add(failure["timestamp"])
                cause, announced = root_cause(clean(failure["stacktrace"])), False
                if job["state"] not in ("FAILING", "FAILED"):
                    say(f"warning: the job failed, and Flink goes back to its last checkpoint: {cause}")
        if job["state"] == "FAILED":
            raise LinUCBError(f"job {id_} failed: {cause}{_how_to_go_on(cluster, id_)}")
        if job["state"] in ENDED:
            say(f"job {id_} was stopped on the cluster")
            return
        if sum(job["now"] - at < _WITHIN_MS for at in failures) >= _FAILURES:
            raise LinUCBError(
                f"job {id_} keeps failing: {cause}. It is left on the cluster, and goes on from its last "
                f"checkpoint once the cause is mended. {cluster.how_to_stop(id_)}"
            )
        statuses = [job["state"], *(vertex["status"] for vertex in job["vertices"])]
        if not announced and all(status == "RUNNING" for status in statuses):
            announced = True
            if detach:
                say(f"job {id_} is running. {cluster.how_to_stop(id_)}")
                return
            say(f"job {id_} is running; Ctrl-C stops it with a savepoint")
        time.sleep(_POLL_SECONDS)


def _how_to_go_on(cluster: Cluster, id_: str) -> str:
    latest = cluster.ask(f"/jobs/{id_}/checkpoints")["latest"]
    saved = latest["completed"] or latest["restored"]
    return f". Its state is kept: --savepoint_path={saved['external_path']}" if saved else ""


def _stop(cluster: Cluster, id_: str, clean: Callable[[str], str]) -> str:
    """Unlike Flink's own `stop`, this also suits a job that an earlier release started."""
    say("taking a savepoint, and then stopping the job")
    deadline = time.monotonic() + _SAVEPOINT_SECONDS
    try:
        request = cluster.ask(f"/jobs/{id_}/savepoints", {"cancel-job": True})["request-id"]
        while (answer := cluster.ask(f"/jobs/{id_}/savepoints/{request}"))["status"]["id"] != "COMPLETED":
            if time.monotonic() > deadline:
                raise LinUCBError("it takes too long")
            time.sleep(_POLL_SECONDS / 4)
        if "location" not in answer["operation"]:
            raise LinUCBError(root_cause(clean(answer["operation"]["failure-cause"]["stack-trace"])))
    except (LinUCBError, KeyboardInterrupt) as error:
        raise LinUCBError(
            f"there is no savepoint yet, so job {id_} is left on the cluster: {str(error) or 'interrupted'}. "
            + cluster.how_to_stop(id_)
        ) from None
    location: str = answer["operation"]["location"]
    say(f"stopped; to go on, run the same command with --savepoint_path={location}")
    return location
