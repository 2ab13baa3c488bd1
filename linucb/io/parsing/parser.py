"""From a table to a block of events, requests or rewards."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from linucb.data.arrays import Bools, Floats, Ints, Texts, factorize, texts
from linucb.data.events import UNSEEN, Events, metric_key
from linucb.data.fields import ID_AND_TIME, place_among
from linucb.data.inputs import Input
from linucb.data.requests import Candidates, FreshIds, Request, Requests
from linucb.data.tally import LACKS_METRIC, ODD_ARM
from linucb.data.times import AHEAD_OF_CLOCK, CLOCK_SKEW, NO_TIME, now
from linucb.data.values import NULL_WORDS, TOTAL_WORDS, TRUTH, Features, as_slot, as_slot_count, as_text
from linucb.errors import BadRecord, UsageError
from linucb.io.formats.table import Table
from linucb.io.options import Reading
from linucb.io.parsing import cells
from linucb.io.parsing.contexts import Contexts, coded
from linucb.io.parsing.fields import Fields
from linucb.io.parsing.shown import SlotTable
from linucb.join.rules import Rewards

# As pandas, R, Java and spreadsheets write a whole number that they hold as a float. `12e45` may be hex.
AS_FLOAT = r"^-?([0-9]+\.0+|[0-9](\.[0-9]+[eE]\+?|[eE]\+)[0-9]{1,2})$"
_UPPER_UUID = r"^[0-9A-F]{8}(-[0-9A-F]{4}){3}-[0-9A-F]{12}$"
_EXACT = 2**53
_SHOWN_WHOLE = 10**11  # a spreadsheet rounds larger numbers to six digits


def as_whole_id(value: object) -> str | None:
    """An id that went through a float, unless that has cost it digits."""
    if not isinstance(value, str | float):
        return as_text(value, "event_id")
    number = Decimal(value)
    if not number.is_finite() or number != int(number):
        return as_text(value, "event_id")
    cut = "E+" in str(value) and abs(number) >= _SHOWN_WHOLE and int(number.as_tuple().exponent) > 0
    if cut or abs(number) >= _EXACT:
        raise BadRecord(
            "rounded_id", f"the id {value} has been rounded, so it may be another's too; export ids as text"
        )
    return str(int(number))


def respelled(stored: str) -> str:
    """An id from the first release's checkpoint, which kept `101.0` as it came."""
    with suppress(BadRecord):
        return (re.match(AS_FLOAT, stored) and as_whole_id(stored)) or stored
    return stored


def lower_uuids(ids: pl.Series) -> pl.Series:
    upper = ids.str.contains(_UPPER_UUID).fill_null(False)
    return ids.str.to_lowercase().zip_with(upper, ids) if upper.any() else ids


def look_alike(ids: list[str], others: list[str]) -> tuple[str, str] | None:
    """Where the two have no id in common, a pair that differs only in case, punctuation or leading zeros."""
    if not set(ids).isdisjoint(others):
        return None
    looks = {_look(name): name for name in ids}
    return next(((looks[_look(name)], name) for name in others if _look(name) in looks), None)


def _look(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold())).lstrip("0")


def _slots_seen(value: object, first: int) -> str:
    """As `Rewards.slots` has those of an impression."""
    slots = cells.listed(value)
    slots = slots if isinstance(slots, list | tuple) else [slots]
    return " ".join(str(as_slot(slot, first)) for slot in slots)


_ODD_ARMS = NULL_WORDS | TOTAL_WORDS
_TRUE = ["1", "1.0", *(word for word, value in TRUTH.items() if value)]


@dataclass(frozen=True, eq=False)
class RequestBlock:
    requests: Requests
    table: Table  # the requests as they came, for their decisions to carry
    times: Ints
    rank: int = 0
    restated: frozenset[str] = frozenset(ID_AND_TIME)  # columns that the decision's id and time stand for

    def take(self, rows: Ints) -> "RequestBlock":
        return replace(
            self, requests=self.requests.take(rows), table=self.table.take(rows), times=self.times[rows]
        )


class Parser(Contexts):
    """A table's rows as events or requests, with the counts of those that are left out."""

    def ids(self, *, required: bool, first: str | None = None) -> pl.Series:
        ids = self.names(self.field("event_id", required=required, first=first))
        if required:
            self.reject(ids.is_null().to_numpy(), "missing_id", "the record has no event id")
        return ids

    def keys(self, *, required: bool, first: str | None = None) -> pl.Series:
        """The ids as a join or --dedup compares them, with 101.0 as 101."""
        ids, column = self.ids(required=required, first=first), self.field("event_id", first=first)
        doubtful = ids.str.contains(AS_FLOAT)
        if self._series(column).dtype.is_float():
            doubtful |= ids.str.len_bytes() > 15
        if whole := dict(self.each(column, doubtful.fill_null(False).to_numpy(), as_whole_id)):
            ids = ids.clone().scatter(list(whole), list(whole.values()))
        return lower_uuids(ids)

    def timestamps(self, *, required: bool, first: str | None = None) -> Ints:
        times = self.times(self.field("timestamp", required=required, first=first))
        if required:
            self.reject(times == NO_TIME, "missing_timestamp", "the record has no timestamp")
        return times

    def keep_range(self, times: Ints, learned: Sequence[Input] = ()) -> None:
        """Drop what is outside --since and --until, and what the model has learned from this file."""
        since, until = self.reading.time_range
        self._drop((times < since) | (times >= until), "out_of_range")
        for known in learned:
            self._drop(known.covers(self.table.positions, times), "duplicate")

    def _drop(self, rows: Any, count: str) -> None:
        self.counts[count] += int((rows & self.live).sum())
        self.live &= ~rows

    def events(
        self,
        learned: Sequence[Input],
        *,
        joining: bool,
        with_ids: bool,
        with_propensities: bool,
        items: Mapping[str, Features],
        learning: bool = True,
    ) -> Events:
        """Every row as an event; those that are not `live` afterwards hold no meaning.

        `items` are a catalogue's. For `learning`, a page's lower slots need a model with positions.
        """
        times = self.timestamps(required=joining or self.settings.needs_times or self.reading.has_range)
        self.keep_range(times, learned)
        if self.settings.needs_times:
            self.reject(times > now() + CLOCK_SKEW, "future_timestamp", AHEAD_OF_CLOCK)
        slots = self._slots(learning)
        arms = self.names(self.field("arm", required=True))
        names, codes = coded(arms)
        nulls = "; --null says which cells mean none" if self.table.is_csv else ""
        self.reject(codes < 0, "missing_arm", f"the record has no arm{nulls}")
        self._count_odd_arms(names, codes)
        rewards = np.zeros(len(times))
        if not joining:
            rewards = self.numbers(self.field("reward", required=True), "reward")
        weights = self.numbers(self.field("weight"), "weight", default=1.0)
        self.reject(weights < 0, "negative_weight", "a weight cannot be negative")
        ids = None
        if joining or with_ids or (with_propensities and slots is not None):
            ids = self._filled(self.keys(required=joining))
        propensities = None
        if with_propensities:
            propensities = self.numbers(self.field("propensity", required=True), "propensity")
            message = "a propensity is a probability above 0 and at most 1"
            self.reject((propensities <= 0) | (propensities > 1), "bad_propensity", message)
        contexts = self._contexts_of(arms, items)
        if slots is not None and self.encoder.positions:
            lower = np.flatnonzero((slots > 0) & self.live)
            contexts[lower, self.encoder.position(slots[lower])] = 1.0
        sources = self.table.sources(np.arange(len(times))) if joining else None
        notes = self.early_records(arms, items) | (self.deferrals() if joining else {})
        return Events(
            names, codes, contexts, rewards, weights, times, ids, propensities, sources, slots, notes=notes
        )

    def deferrals(self) -> dict[str, Any]:
        """The notes of decisions that are to be joined."""
        deferred = self._is_true(self._standard("deferred"))
        return {UNSEEN: deferred} if deferred.any() else {}

    def _is_true(self, column: str | None) -> Bools:
        """Any other value is false, and no fault: a log may have such a column with a meaning of its own."""
        if column is None:
            return np.zeros(len(self.table), bool)
        words = Fields(self.table, self.reading).texts(column).str.strip_chars().str.to_lowercase()
        return np.asarray(words.is_in(_TRUE).fill_null(False).to_numpy())

    def _count_odd_arms(self, arms: list[str], codes: Ints) -> None:
        words = [code for code, arm in enumerate(arms) if arm.lower() in _ODD_ARMS]
        for code in words:
            self.counts[ODD_ARM + arms[code]] = int((self.live & (codes == code)).sum())

    def _contexts_of(self, arms: pl.Series, items: Mapping[str, Features]) -> Floats:
        """Each row's context for the arm that it showed."""
        if not self.reader.by_column:
            contexts, names = np.zeros((len(arms), self.encoder.dimension)), arms.to_list()
            for row, x in self.each_record(
                lambda i, record: self.reader.event(record, names[i], items.get(names[i]))
            ):
                contexts[row] = x
            return contexts
        lists = self.candidates(varying) if (varying := self.has_candidate_vectors).any() else None
        (contexts, pairs), start = self.contexts(lists), 0
        for row, (listed, arm) in enumerate(zip(lists, arms, strict=True) if lists else ()):
            if listed and pairs is not None:
                try:
                    contexts[row] = pairs[start + place_among(listed, arm)]
                except BadRecord as fault:
                    self.fail(row, fault)
                start += len(listed)
        return contexts

    def _slots(self, learning: bool) -> Ints | None:
        """From the pages or, if the model has positions, from `slot` in a log with a row for each."""
        slots = self.table.slots if isinstance(self.table, SlotTable) else None
        if self.encoder.positions and (column := self._standard("slot")):
            paged = np.zeros(len(self.table), bool) if slots is None else slots >= 0
            own = self.slot_column(column, ~paged)
            self.counts |= {"slot_top": int((own == 0).sum()), "slot_lower": int((own > 0).sum())}
            slots = own if slots is None else np.where(paged, slots, own)
        if slots is not None and learning and not self.encoder.positions:
            message = "it is below a page's first slot, and the model has no positions; train with --slots"
            self.reject(slots > 0, "no_positions", message)
        return slots

    def slot_column(self, column: str, wanted: Bools | bool = True) -> Ints:
        """Counted from 0, with -1 where a row has none."""
        slots, rule = np.full(len(self.table), -1), partial(as_slot, first=self.reading.first_slot)
        for row, slot in self.each(column, self.present(column) & wanted, rule):
            slots[row] = slot
        return slots

    def requests(self, *, paged: bool = False) -> Requests:
        """Every row as a request; those that are not `live` afterwards hold no meaning."""
        ids, asked, column = self.ids(required=False), None, self._standard("slots") if paged else None
        names = FreshIds(len(ids)) if ids.null_count() == len(ids) else self._filled(ids).tolist()
        if column and not self.table.with_objects("slots"):
            asked = np.zeros(len(ids), np.int64)
            for row, count in self.each(column, self.present(column), as_slot_count):
                asked[row] = count
        if len(ids) and (self.reads_objects or self.has_rules or not self.reader.by_column):
            return replace(self._one_by_one(names), slots=asked)
        lists = self.candidates()
        if lists is not None:
            rows = zip(lists, self.has_candidate_vectors.tolist(), strict=True)
            lists = [names if varying or not names else list(dict.fromkeys(names)) for names, varying in rows]
        contexts, pairs = self.contexts(lists)
        listed = Candidates.of(lists, pairs) if lists and any(lists) else None
        return Requests(names, contexts, listed, slots=asked)

    @property
    def reads_objects(self) -> bool:
        return bool(self.table.with_objects("candidates"))

    def _one_by_one(self, ids: Sequence[str]) -> Requests:
        requests = [Request(np.zeros(self.reader.width))] * len(self.table)
        for row, request in self.each_record(lambda _, record: self.reader.request(record)):
            requests[row] = request
        return Requests.of(requests, ids, self.reader.width)

    def _filled(self, ids: pl.Series) -> Texts:
        """The slots of one page share an id."""
        filled = texts(ids.to_list())
        if ids.has_nulls():
            missing = ids.is_null().to_numpy()
            pages = self.table.rows if isinstance(self.table, SlotTable) else np.arange(len(ids))
            filled[missing] = texts(FreshIds(len(ids) + len(self.table.broken))[:])[pages][missing]
        return filled

    def rewards(self) -> Rewards:
        """Every row as a reward or an impression; those that are not `live` afterwards hold no meaning."""
        reading, rows = self.reading, np.arange(len(self.table))
        reading = replace(reading, **self.settings.rewards | reading.reward_options)
        if self.field("reward"):  # which wins over a value that is only remembered
            reading = replace(reading, reward_value=self.reading.reward_value)
        try:
            ids = self.keys(required=True, first=reading.reward_id_column)
            times = self.timestamps(required=True, first=reading.reward_time_column)
            metrics, seen = self._metrics(), self._impressions(reading)
            values = self._values(reading.reward_value, metrics, seen)
        except UsageError as error:
            advice = str(error).replace("--id-", "--reward-id-").replace("--time-", "--reward-time-")
            advice = advice.replace("--columns", "--columns-of-rewards")
            advice = advice.replace("--reward-column", "--reward-column, or give --reward-value 1")
            raise UsageError(advice) from None
        own = self.table.find("reward_id")
        own_ids = self.names(None if own == self.field("event_id", first=reading.reward_id_column) else own)
        arms = texts(self.names(column)) if (column := self.field("arm")) else None
        slots = texts(self.texts(column)) if (column := self.table.find("slot")) else None
        if column and reading.first_slot:
            slots = texts(None if slot < 0 else str(slot) for slot in self.slot_column(column).tolist())
        block = Rewards(
            texts(ids), values, times, texts(own_ids), self.table.sources(rows), arms, slots, metrics
        )
        if seen.any():
            block = self._with_impressions(block, seen)
        return self._weighted(block, reading.reward_weights) if reading.reward_weights else block

    def _metrics(self) -> Texts | None:
        if (column := self.table.find("metric")) is None:
            return None
        names, codes = factorize(self.names(column).fill_null(""))
        return texts(metric_key(name) or None for name in names)[codes]

    def _impressions(self, reading: Reading) -> Bools:
        """A row that has a reward is a reward, whatever else it says."""
        column = self.table.find("impression")
        if column is None or column == self.field("event_id", first=reading.reward_id_column):
            return np.zeros(len(self.table), bool)
        return self._is_true(column) & ~self.present(self.field("reward"))

    def _values(self, fixed: float | None, metrics: Texts | None, impressions: Bools) -> Floats:
        if fixed is not None:
            return np.full(len(self.table), float(fixed))
        if metrics is None and not impressions.any():
            return self.numbers(self.field("reward", required=True), "reward")
        column = self.field("reward")
        implied = impressions if metrics is None else impressions | metrics.astype(bool)
        self.reject(
            ~implied & ~self.present(column), "missing_value", "it has no reward, metric or impression"
        )
        return self.numbers(column, "reward", default=1.0)

    def _with_impressions(self, block: Rewards, seen: Bools) -> Rewards:
        slots = block.column("slots").copy()
        rule = partial(_slots_seen, first=self.reading.first_slot)
        for column in map(self.table.find, ("slot", "slots")):
            for row, text in self.each(column, seen & self.present(column), rule):
                slots[row] = text
        self.counts["impressions"] = int((seen & self.live).sum())
        own_ids = block.reward_ids.copy()
        own_ids[seen] = None  # the impressions of a page's slots may share one
        return replace(block, slots=slots, reward_ids=own_ids, impressions=seen.astype(np.int64))

    def _weighted(self, block: Rewards, weights: Mapping[str, float]) -> Rewards:
        """Also counts the rewards that are not of each weighted metric, which shows a misspelled one."""
        names, codes = factorize(block.column("metrics"))
        counted = self.live & ~block.is_impression
        sizes = dict(zip(names, np.bincount(codes[counted], minlength=len(names)).tolist(), strict=True))
        self.counts["rewards_under_weights"] = total = int(counted.sum())
        self.counts["rewards_named_in_weights"] = sum(sizes.get(name, 0) for name in weights)
        self.counts |= {LACKS_METRIC + name: total - sizes.get(name, 0) for name in weights}
        by_code = np.array([weights.get(name, 0.0) if name else 1.0 for name in names])
        return replace(block, weights=by_code[codes])
