"""`linucb forget`: take events out of a model. It may be run beside a stream on folders or a server."""

from pathlib import Path

from linucb.errors import UsageError
from linucb.io import storage
from linucb.io.atomic import writing
from linucb.io.store import ModelStore
from linucb.server.files import DECISIONS, REWARDS
from linucb.stream.brokers.start import StartFolder
from linucb.stream.checkpoint import taken_over
from linucb.stream.forget import Forgetting, dead_letters_of
from linucb.stream.inbox import input_files
from pipeline.commands.rollback import ON_A_CLUSTER
from pipeline.display.terminal import print_json, print_table, say
from pipeline.options.models import ForgetOptions


def run(options: ForgetOptions) -> None:
    store = ModelStore(options.model)
    data = Path(storage.absolute(options.data)) if options.data else None
    if data and not (data / DECISIONS).is_dir():
        raise UsageError(f"{options.data} is not a server's data folder, or has no decisions yet")
    with taken_over(store.path) as checkpoint, writing(data or store.path):
        log, rewards = options.log or (), options.rewards or ()
        if data:
            log, rewards = [str(data / DECISIONS)], list(input_files(str(data / REWARDS), options.reading))
        letters = dead_letters_of(store, checkpoint, data, options.rejected)
        job = Forgetting(
            store, checkpoint, log, rewards, options.join, options.reading, options.where, letters
        )
        job.forget(keep=not options.erase)
        if options.erase:
            job.erase(data)
    warnings = job.warnings + [ON_A_CLUSTER] * StartFolder(store.path).exists()
    for warning in warnings:
        say(f"warning: {warning}")
    summary = {"model": options.model, **job.counts, "events": job.model.events}
    if options.json:
        print_json(summary | {"warnings": warnings})
    else:
        print_table((name.replace("_", " "), value) for name, value in summary.items())
