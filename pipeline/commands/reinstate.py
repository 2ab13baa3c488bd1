"""`linucb reinstate`: let retired arms be chosen again."""

from linucb.data.values import as_arm
from linucb.io.store import ModelStore
from pipeline.commands.retire import change
from pipeline.options.models import RetireOptions


def run(options: RetireOptions) -> None:
    model = ModelStore(options.model).load()
    arms = {*map(as_arm, options.arms)}
    warnings = [f"{arm!r} is not retired" for arm in sorted(arms - {*model.settings.retired})]
    change(options, lambda retired: retired - arms, warnings)
