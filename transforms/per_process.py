"""Objects that outlive a bundle, though a runner makes its DoFns anew whenever it likes."""

import uuid
import weakref
from typing import Any

_by_id: weakref.WeakValueDictionary[str, "OnePerProcess"] = weakref.WeakValueDictionary()
_received: list["OnePerProcess"] = []  # no pipeline in this process holds these, so they stay while it runs


class OnePerProcess:
    """Unpickling gives the same object in the process that made it, and one shared copy in each other.

    So what it holds belongs to one job, and no other job in the process sees it.
    """

    def __init__(self, *arguments: Any) -> None:
        """Another process makes its copy from the `arguments`."""
        self._id = uuid.uuid4().hex
        self._arguments = arguments
        _by_id[self._id] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _find, (type(self), self._id, self._arguments)


def _find(kind: type[OnePerProcess], id_: str, arguments: tuple[Any, ...]) -> OnePerProcess:
    found = _by_id.get(id_)
    if found is None:
        found = _by_id.setdefault(id_, kind(*arguments))
        _received.append(found)
    return found
