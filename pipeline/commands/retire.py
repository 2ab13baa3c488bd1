"""`linucb retire`: keep arms from being chosen. It may be run beside a stream or a server."""

import time
from collections.abc import Callable
from difflib import get_close_matches

from linucb.data.values import as_arm
from linucb.io.store import ModelStore
from linucb.stream.brokers.start import StartFolder
from pipeline.display.terminal import print_json, print_table, say
from pipeline.options.models import RetireOptions

_SETTLE_SECONDS = 3.0


def run(options: RetireOptions) -> None:
    model = ModelStore(options.model).load()
    arms = {*map(as_arm, options.arms)}
    known = {*model.arms, *(model.settings.items.vectors if model.settings.items else ())}
    warnings = [
        f"the model has not met {arm!r}, which is retired all the same"
        + "".join(f"; did you mean {near!r}?" for near in get_close_matches(arm, known, 1))
        for arm in sorted(arms - known)
        if not model.settings.shared_only
    ]
    if model.arms and not model.settings.shared_only and known <= {*arms, *model.settings.retired}:
        warnings.append("every arm that the model knows is retired, so a request must bring new candidates")
    change(options, lambda retired: retired | arms, warnings)


def change(options: RetireOptions, edit: Callable[[set[str]], set[str]], warnings: list[str]) -> None:
    store = ModelStore(options.model)
    retired = store.set_retired(edit)
    # A job on a cluster takes no lock, so a write that it had already begun may undo this one.
    while StartFolder(store.path).exists():
        time.sleep(_SETTLE_SECONDS)
        if store.header().settings.retired == retired:
            break
        retired = store.set_retired(edit)
    for warning in warnings:
        say(f"warning: {warning}")
    if options.json:
        print_json({"model": options.model, "retired": retired, "warnings": warnings})
    else:
        print_table([("retired", ", ".join(retired) or "none")])
