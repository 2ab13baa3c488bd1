"""Which of a table's columns holds which field."""

from linucb.data.fields import DECIDED_FIELDS, ID_AND_TIME, KEPT_PREFIX
from linucb.data.values import plain_name
from linucb.errors import UsageError
from linucb.features.records import wanted_fields
from linucb.features.settings import Settings
from linucb.io.formats.csv import HEADER_ADVICE
from linucb.io.formats.table import Table
from linucb.io.listing import format_of
from linucb.io.options import COLUMN_OPTIONS, Reading
from linucb.io.parsing.fields import Fields


def missing_column(table: Table, name: str, cure: str) -> UsageError:
    shown = ", ".join(repr(column[:40]) for column in table.columns[:12])
    shown += ", ..." if len(table.columns) > 12 else ""
    if format_of(table.file) == "csv" or table.is_csv:
        cure += f". {HEADER_ADVICE}"
    if not {"_label_cost", "_outcomes"}.isdisjoint(table.columns):
        cure += ". It looks like dsjson, for which give --format dsjson"
    if f"/{name}=" in table.file:
        cure += ". A folder's name is not read as a column; write the files without partitioning by it"
    return UsageError(f"{table.file} has no column {name!r}, only {shown}; {cure}")


def columns_for(name: str, settings: Settings, reading: Reading, first: str | None = None) -> frozenset[str]:
    """The plain names of all the columns that decide which one is this field."""
    choices = name, first, reading.named_columns.get(name), settings.columns.get(name)
    names = [plain_name(choice) for choice in choices if choice]
    return frozenset([*names, *(KEPT_PREFIX + own for own in names), *DECIDED_FIELDS])


class Columns(Fields):
    """Knows which column holds which field.

    A file with a header or schema that lacks a needed column is an error. JSON records each have their
    own fields, so there only the records are rejected, unless `strict`.
    """

    def __init__(self, table: Table, settings: Settings, reading: Reading, *, strict: bool = False) -> None:
        super().__init__(
            table.respelled([*wanted_fields(settings), *reading.named_columns.values()]), reading
        )
        self.settings, self.encoder = settings, settings.encoder
        self.strict = strict
        self._strict = (strict or table.records is None) and bool(table.columns)
        self.counts = {"out_of_range": 0, "duplicate": 0, "unseen_categories": 0}

    def field(self, name: str, *, required: bool = False, first: str | None = None) -> str | None:
        """The column named on the command line, else the standard one, else the one the model remembers."""
        given, remembered = self.reading.named_columns.get(name), self.settings.columns.get(name)
        for choice in (first, given):
            if (column := self._named(choice, name)) is not None:
                return column
        column = self._standard(name) or self._named(remembered, name)
        if column is None and required and self._strict:
            cure = f"name the column that holds the {name} with --{COLUMN_OPTIONS[name].replace('_', '-')}"
            if self.table.find(name) is not None:
                raise UsageError(f"in {self.table.file}, {name!r} is one of the model's features; {cure}")
            raise missing_column(self.table, first or given or remembered or name, cure)
        return column

    def _named(self, choice: str | None, name: str) -> str | None:
        if choice is None:
            return None
        return self.table.find(name) if plain_name(choice) == name else self.table.find_own(choice)

    def _standard(self, name: str) -> str | None:
        """A feature called `weight` is not the event's weight. A time or an id can be both."""
        column = self.table.find(name)
        return None if name not in ID_AND_TIME and self._is_feature(column) else column

    def _is_feature(self, column: str | None) -> bool:
        if column is None:
            return False
        plain = plain_name(column)
        return any(
            plain_name(name) == plain and self.table.find_own(name) == column for name in self.encoder.columns
        )

    def restated(self) -> frozenset[str]:
        """The request's id and time columns, unless they are features, which must stay as they came."""
        columns = (
            self.table.find(name)
            for name in ID_AND_TIME
            if self.table.holds_decisions or self.table.find(name) == self.field(name)
        )
        return frozenset(column for column in columns if column is not None and not self._is_feature(column))

    def feature(self, name: str, *, required: bool = True, gaps: bool = False) -> str | None:
        """A feature that may have `gaps` need be in no JSON record, since some writers leave out nulls."""
        column, loose = self.table.find_own(name), self.table.records is not None
        if gaps and (loose or self.table.find(name.rpartition(".")[0])):
            return column
        if column is None and required and self._strict:
            wanted = name if self.table.find(name) is None else KEPT_PREFIX + name
            cure = "the model's features need it"
            if loose and name not in self.encoder.vectors:
                cure += ". If it was left out for being null, train with --missing mean or zero"
            raise missing_column(self.table, wanted, cure)
        return column
