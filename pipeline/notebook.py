"""The commands as functions of tables. Each writes those to private files, and runs the command's code."""

import io
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from linucb.bandit import Bandit
from linucb.errors import LinUCBError, UsageError
from linucb.io.formats.table import cell_text
from linucb.options import build
from pipeline.display.parts import Part, as_html, print_parts
from pipeline.options import COMMANDS

_Bandit = TypeVar("_Bandit", bound=Bandit)

# The options that may be tables, with what messages call them.
_TABLES = {"log": "table", "events": "table", "rewards": "rewards", "arm_features": "items"}
_ONLY_SERVING = ("seed", "control", "control_policy", "control_by")  # which a model does not remember


class Result(Mapping[str, Any]):
    """What the command prints with `--json`. `rejected` lists the records that it set aside."""

    def __init__(self, found: dict[str, Any], parts: Iterable[Part], rejected: list[dict[str, Any]]) -> None:
        self._found, self._parts, self.rejected = found, list(parts), rejected

    def __getitem__(self, key: str) -> Any:
        return self._found[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._found)

    def __len__(self) -> int:
        return len(self._found)

    def __repr__(self) -> str:
        with redirect_stdout(io.StringIO()) as text:
            print_parts(self._parts)
        return text.getvalue().removesuffix("\n")

    def _repr_html_(self) -> str:
        # Without these classes, Jupyter would typeset whatever stands between two dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(map(as_html, self._parts))}</div>'


def evaluate(bandit: Bandit | str | os.PathLike[str], table: Any, **options: Any) -> Result:
    """`linucb evaluate`. A `Bandit` is judged with its own policy and catalogue, unless others are given."""
    if isinstance(bandit, Bandit) and bandit._catalogue:
        options.setdefault("catalogue", bandit._catalogue.path)
    with _private_files() as files:
        return files.run("evaluate", options, model=bandit, log=table)


def lift(table: Any, **options: Any) -> Result:
    """`linucb lift`."""
    with _private_files() as files:
        return files.run("lift", options, log=table)


def tune(table: Any, **options: Any) -> Result:
    """`linucb tune`."""
    with _private_files() as files:
        return files.run("tune", options, log=table)


def fit(kind: type[_Bandit], table: Any, options: dict[str, Any]) -> _Bandit:
    """`linucb train`, for `Bandit.fit`."""
    serving = {name: options.pop(name) for name in _ONLY_SERVING if name in options}
    serving |= {name: options.get(name) for name in ("slots", "catalogue")}
    kept = options.pop("model", None)
    with _private_files() as files:
        model = kept or files.folder / "model.avro"
        training = files.run("train", options, events=table, model=model)
        bandit = kind.load(model, **serving)
    bandit.training = training
    if not kept:
        bandit._store = None
    return bandit


class _Files:
    """One call's private folder. No message names it, since it is gone by the time that one is read."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._rejected = folder, folder / "rejected.jsonl"
        self._names = {str(self._rejected): "the `rejected` attribute of the result or error"}

    def run(self, command: str, options: Mapping[str, Any], **arguments: Any) -> Result:
        for name in options.keys() & arguments.keys():
            raise UsageError(f"there is no option {name!r}")
        given = {name: self._spelled(name, value) for name, value in {**options, **arguments}.items()}
        given["rejected"] = given.get("rejected") or str(self._rejected)
        module = import_module(f"pipeline.commands.{command}")
        try:
            with redirect_stderr(_Reworded(sys.stderr, self._reworded)):
                found = module.result(build(COMMANDS[command][0], given, command=command))
        except LinUCBError as error:
            error.args = (self._reworded(error.args[-1]),)
            vars(error)["rejected"] = self._read_rejected()
            raise
        if "command" in found:  # which works once the tables are saved under these names
            found["command"] = found["command"].replace(f"{self.folder}{os.sep}", "")
        if str(found.get("model")).startswith(str(self.folder)):
            found["model"] = None
        found = json.loads(json.dumps(found), object_hook=self._reworded)
        return Result(found, module.parts(found), self._read_rejected())

    def _spelled(self, name: str, value: Any) -> Any:
        """As `build` takes it."""
        if isinstance(value, Bandit):
            value.save(path := self.folder / f"{name}.avro")
            self._names[str(path)] = f"the {name}"
            return str(path)
        if not (hasattr(value, "columns") or hasattr(value, "schema")):
            if name in _TABLES and not _are_paths(value):
                raise UsageError(
                    f"the {_TABLES[name]} must be a pandas, Polars or Arrow table, or a path, "
                    f"not {type(value).__name__}"
                )
            return value.tolist() if hasattr(value, "tolist") else value
        if name not in _TABLES:
            raise UsageError(f"{name} cannot be a table; write it to a file, and give the path")
        pq.write_table(_as_arrow(value), path := self.folder / f"{_TABLES[name]}.parquet")
        self._names |= {f"{path}, record": f"the {_TABLES[name]}, row", str(path): f"the {_TABLES[name]}"}
        return str(path)

    def _reworded(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._reworded(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._reworded, value))
        if isinstance(value, str):
            for path, name in self._names.items():
                value = value.replace(path, name)
            return value.replace(f"{self.folder}{os.sep}", "")
        return value

    def _read_rejected(self) -> list[dict[str, Any]]:
        """Unless they are in a file of the caller's."""
        lines = self._rejected.read_bytes().splitlines() if self._rejected.exists() else []
        return [self._reworded(json.loads(line)) for line in lines]


@contextmanager
def _private_files() -> Iterator[_Files]:
    with TemporaryDirectory(prefix="linucb-") as folder:
        yield _Files(Path(folder).resolve())


class _Reworded(io.TextIOBase):
    def __init__(self, stream: Any, reword: Callable[[str], str]) -> None:
        self._stream, self._reword = stream, reword

    def write(self, text: str) -> int:
        self._stream.write(self._reword(text))
        self._stream.flush()
        return len(text)


def _are_paths(value: Any) -> bool:
    paths = value if isinstance(value, list | tuple) else [value]
    return value is None or all(isinstance(path, str | os.PathLike) for path in paths)


def _as_arrow(table: Any) -> Any:
    if hasattr(table, "lazy"):  # Polars
        return table.lazy().collect().to_arrow()
    if not hasattr(table, "iloc"):
        return pa.table(table)
    named = [name for name in table.index.names if name is not None and name not in table.columns]
    table = table.reset_index(named) if named else table
    return pa.table([_column(column) for _, column in table.items()], list(map(str, table.columns)))


def _column(column: Any) -> Any:
    """A pandas column of mixed types goes as text, so that a bad cell costs only its own row."""
    try:
        return pa.array(column, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        return pa.array(
            column.astype(object).map(cell_text, na_action="ignore"), pa.string(), from_pandas=True
        )
