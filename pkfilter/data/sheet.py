"""A table's cells under their names, whatever they were read from."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from pkfilter.data import cells, names
from pkfilter.data.cells import Column, Notation, Text
from pkfilter.data.limits import MAX_ROWS, check_size
from pkfilter.data.problems import Problems
from pkfilter.errors import DataError

_SUMMARIES = ("TOTAL", "TOTALS", "GRANDTOTAL", "SUBTOTAL", "SUM", "MEAN", "AVERAGE", "MEDIAN")
_DECIMAL_MEND = "Pass decimal='.' or decimal=',' to say which is the decimal mark."


@dataclass(frozen=True)
class Options:
    """The checked arguments of `read_data`."""

    columns: names.ColumnMap
    decimal: str | None = None
    date_order: str | None = None
    missing: tuple[str, ...] = ()
    lloq: float | None = None
    sheet: str | None = None
    encoding: str = "utf-8-sig"


@dataclass
class Sheet:
    """The data rows of a table. `standard` maps each standard column that it has to its key in `columns`."""

    columns: dict[str, Column]
    standard: dict[str, str]
    problems: Problems
    options: Options

    def __len__(self) -> int:
        return len(self.problems.lines)

    @cached_property
    def notation(self) -> Notation:
        measured = (column for name, column in self.columns.items() if name != self.standard["ID"])
        return Notation.of(measured, self.options.decimal)

    @property
    def is_pmetrics(self) -> bool:
        return names.key(self.standard.get("DV", "")) == "OUT"

    def other(self, *keys: str) -> str | None:
        """The name of the first covariate that is spelled as one of `keys`."""
        taken = self.standard.values()
        return next((name for name in self.columns if names.key(name) in keys and name not in taken), None)

    def numbers(self, name: str | None, rows: np.ndarray | bool = True) -> np.ndarray:
        """A column as floats, NaN where it is empty or absent. Among `rows`, anything else is a problem."""
        if name is None:
            return np.full(len(self), np.nan)
        column = self.columns[name]
        if isinstance(column, Text):
            values = column.apply(self.notation.number, np.nan)
            unread = rows & np.isnan(values) & (column.codes >= 0)
            if unread.any():
                mend = "Write a number, or pass missing=[...] with the words that mean no value."
                self.problems.add(unread & ~self.ambiguous(name, unread), f"{name} is not a number", mend, column)
        else:
            values = column.astype(np.float64)
        infinite = np.isinf(values)
        if name != self.standard.get("LIMIT"):
            self.problems.add(infinite & rows, f"{name} is infinite", "Write a finite number.")
            values[infinite] = np.nan
        return values

    def ambiguous(self, name: str, rows: np.ndarray | bool = True) -> np.ndarray:
        """Report, and return as a mask, the cells of a text column that spell two different numbers."""
        column = self.columns[name]
        assert isinstance(column, Text)
        found = rows & column.apply(self.notation.is_ambiguous, False)
        self.problems.add(found, f"{name} has a mark that may be for decimals or for thousands", _DECIMAL_MEND, column)
        return found


def make_sheet(header: Sequence[Any], arrays: Iterable[Any], problems: Problems, options: Options) -> Sheet:
    """Name the columns, and leave out the rows that hold no data."""
    source = problems.origin.name
    check_size(f"rows in {source}", len(problems.lines), MAX_ROWS)
    columns: dict[str, Column] = {}
    for number, (label, array) in enumerate(zip(header, arrays, strict=True), start=1):
        name = cells.spell(label)
        try:
            column = cells.as_column(array, options.missing)
        except TypeError:
            raise DataError(
                f"The column {name} of {source} holds lists or the like. Give each cell one value."
            ) from None
        if name in columns:
            raise DataError(f"Two columns of {source} are named {name}. Rename or remove one.")
        if name or not cells.is_blank(column).all():
            columns[name or f"column_{number}"] = column
    sheet = Sheet(columns, names.resolve(list(columns), options.columns, source), problems, options)
    skipped = _rows_without_data(sheet)
    if skipped.all():
        problems.raise_any()
        raise problems.no_rows()
    if skipped.any():
        sheet.columns = {name: cells.take(column, ~skipped) for name, column in columns.items()}
        problems.lines = problems.lines[~skipped]
    return sheet


def _rows_without_data(sheet: Sheet) -> np.ndarray:
    """Empty rows, comments, repeats of the header and a row of units."""
    columns, problems = sheet.columns, sheet.problems
    skipped = cells.is_blank(columns[sheet.standard["TIME"]])
    if skipped.any():
        skipped = np.logical_and.reduce([cells.is_blank(column) for column in columns.values()])

    def skip(rows: np.ndarray, why: str) -> None:
        problems.note(rows & ~skipped, f"Left out as {why}")
        skipped[rows] = True

    first = next(iter(columns.values()))
    if isinstance(first, Text):
        skip(first.apply(cells.is_comment, False), "comments")
    marks = columns.get(sheet.other("C") or "")
    if isinstance(marks, Text) and (marks is first or {word.upper() for word in marks.values} == {"C"}):
        skip(marks.apply(lambda word: word[0] in "Cc", False), "marked C")
    time, subject = (columns[sheet.standard[name]] for name in ("TIME", "ID"))
    if isinstance(time, Text) and not skipped.all():
        skip(time.apply(sheet.standard["TIME"].__eq__, False), "repeats of the header")
        row = int(np.argmin(skipped))
        if time[row] and not any(map(str.isdigit, time[row])) and _has_no_number(columns.values(), row):
            skip(np.arange(len(sheet)) == row, "a row of units")
    if isinstance(subject, Text):
        summary = subject.apply(lambda word: names.key(word) in _SUMMARIES, False) & ~skipped
        problems.add(summary, "The row is a summary, not a subject", "Remove it, or start it with #.", subject)
        skipped |= summary
    if subject is first and isinstance(subject, Text):
        known = set(subject.values)
        marked = subject.apply(lambda word: word[0] == "C" and word[1:].strip() in known, False)
        mend = "Start the row with # to leave it out, or give the subject another ID."
        problems.add(marked, "The ID is another subject's with a C before it, NONMEM's comment mark", mend, subject)
    return skipped


def _has_no_number(columns: Iterable[Column], row: int) -> bool:
    return all(
        not column[row][:1].isdigit() if isinstance(column, Text) else np.isnan(column[row]) for column in columns
    )
