"""`linucb inspect`: show a model file. It runs without Beam."""

from linucb.io.store import ModelStore
from pipeline.display.model import describe, show
from pipeline.display.terminal import print_json, warn
from pipeline.options.models import InspectOptions


def run(options: InspectOptions) -> None:
    model = ModelStore(options.model).load()
    if options.json:
        print_json(describe(model))
    else:
        show(model)
    warn(model.warnings())
