"""`linucb merge`: add up models that were trained on separate logs."""

from linucb.errors import UsageError
from linucb.io import storage
from linucb.io.files import is_model
from linucb.io.store import ModelStore
from linucb.model.merging import merged
from linucb.stream.checkpoint import refuse_if_streaming
from pipeline.display.terminal import print_json, print_table, warn
from pipeline.options.models import MergeOptions


def run(options: MergeOptions) -> None:
    store = ModelStore(options.model)
    path = store.path
    if len({*map(storage.absolute, options.models)}) < max(2, len(options.models)):
        raise UsageError("name two models or more, and each of them once")
    storage.check_writable(path)
    refuse_if_streaming(path)
    before = store.digest()
    if before != storage.ABSENT and not storage.is_empty(path) and not is_model(path):
        raise UsageError(
            f"{path} is not a model, and would be overwritten; choose another name, or remove it"
        )
    models = {name: ModelStore(name).load() for name in options.models}
    model, warnings = merged(models, options.ridge)
    store.save(model, expected=before)
    warnings = warnings + model.warnings()
    warn(warnings)
    encoder = model.settings.encoder
    summary = {
        "models": len(models),
        "events": model.events,
        "arms": len(model.arm_names),
        "features": encoder.own,
        "model": options.model,
    }
    if options.json:
        print_json(summary | {"warnings": warnings})
    else:
        print_table(summary.items())
