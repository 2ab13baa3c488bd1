"""`linucb inspect`: show a model file. It runs without Beam."""

from linucb.io.store import ModelStore
from linucb.report.effects import Effects
from pipeline.display.model import describe, show
from pipeline.display.terminal import print_json, warn
from pipeline.options.models import InspectOptions


def run(options: InspectOptions) -> None:
    model = ModelStore(options.model).load()
    catalogue = None
    if options.catalogue:
        from linucb.io.catalogue import CatalogueFile  # the readers are slow to import

        catalogue = CatalogueFile(options.catalogue, model.settings, options.reading, keep=False).current()
    effects = Effects(model, catalogue)
    if options.json:
        print_json(describe(model) | {"effects": effects.to_json()})
    else:
        show(model, effects)
    warn(model.warnings())
