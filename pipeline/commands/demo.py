"""`linucb demo`."""

from pathlib import Path

from linucb.errors import UsageError
from linucb.io.atomic import writing
from pipeline.demo import batch, live
from pipeline.options.learning import DemoOptions

_MARK = ".linucb-demo"


def run(options: DemoOptions) -> None:
    (live if options.live else batch).run(options, _claim(Path(options.folder)))


def _claim(folder: Path) -> Path:
    """The demo overwrites its files, so it takes only a folder where they are its own."""
    ours = ("events.csv", "requests.csv", "model.avro", "decisions.jsonl", "clicks.csv", "live")
    if not (folder / _MARK).exists() and (taken := [name for name in ours if (folder / name).exists()]):
        raise UsageError(f"the demo would overwrite {folder / taken[0]}; name another folder")
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _MARK).touch()
    return folder
