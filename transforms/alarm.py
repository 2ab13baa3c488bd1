"""Says when a stream sets nearly all of some input aside, as it would otherwise go on in silence."""

import logging
import time
from collections import Counter
from collections.abc import Sequence

from apache_beam.metrics import Metrics

from linucb.data.rejected import Rejected
from transforms.reporting import METRICS_NAMESPACE

_SAMPLE, _SHARE, _LOG_SECONDS = 100, 0.9, 60

# Of this worker, by the alarm's name.
_seen: Counter[str] = Counter()
_lost: Counter[str] = Counter()
_logged_at: dict[str, float] = {}


def watch(name: str, seen: int, rejected: Sequence[Rejected]) -> None:
    """Counts `alarm:NAME` and logs an error, if nine in ten of the last hundred or more were rejected."""
    _seen[name] += seen
    _lost[name] += len(rejected)
    if _seen[name] < _SAMPLE:
        return
    seen, lost = _seen.pop(name, 0), _lost.pop(name, 0)
    if rejected and lost >= _SHARE * seen:
        Metrics.counter(METRICS_NAMESPACE, f"alarm:{name}").inc()
        if name not in _logged_at or time.monotonic() - _logged_at[name] >= _LOG_SECONDS:
            _logged_at[name] = time.monotonic()
            case = f"{rejected[-1].source}: {rejected[-1].message}"
            logging.error(
                "linucb: alarm:%s: %d of the last %d were set aside, such as %s", name, lost, seen, case
            )
