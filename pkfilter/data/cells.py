"""Columns of cells, and the numbers and labels that they spell."""

import datetime
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

MISSING = ("", ".", "-", "NA", "N/A", "#N/A", "NaN", "NULL")

_PLAIN = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eEdD][+-]?\d+)?|[+-]?(?i:inf|infinity)")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([.,'’ \u00a0\u202f])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d*)?")
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")  # 1,234 is a thousand or a little over one
_WHOLE = re.compile(r"([+-]?\d{1,18})(?:[.,]0{0,2}|\.0{4,}|e\+(0\d))?")


@dataclass(frozen=True)
class Text:
    """A column as its distinct strings, so that each is parsed once. The code of a missing cell is -1."""

    codes: np.ndarray
    values: list[str]

    def __getitem__(self, row: int) -> str:
        return self.values[self.codes[row]] if self.codes[row] >= 0 else ""

    def apply(self, function: Callable[[str], Any], missing: Any) -> np.ndarray:
        """`function` of every cell, as an array."""
        return self.spread(map(function, self.values), missing)

    def spread(self, results: Iterable[Any], missing: Any, dtype: Any = None) -> np.ndarray:
        """One result per distinct string, as one per row."""
        return np.array([*results, missing], dtype)[self.codes]


Column = np.ndarray | Text


def as_column(cells: Any, missing: Iterable[str] = ()) -> Column:
    """An array or Series as numbers where it holds them already, else as text. `missing` adds to `MISSING`."""
    if cells.dtype.kind in "iufb":
        numbers = np.asarray(cells) if isinstance(cells.dtype, np.dtype) else cells.to_numpy(float, na_value=np.nan)
        codes = [float(word) for word in missing if _PLAIN.fullmatch(word) and "," not in word]
        return np.where(np.isin(numbers, codes), np.nan, numbers) if codes else numbers
    positions, distinct = pd.factorize(cells)
    blanks = {word.upper() for word in (*MISSING, *missing)}
    kept: dict[str, int] = {}
    words = map(spell, distinct.tolist())
    recoded = [-1 if word.upper() in blanks else kept.setdefault(word, len(kept)) for word in words]
    return Text(np.array([*recoded, -1])[positions], list(kept))


def take(column: Column, rows: np.ndarray) -> Column:
    """Some rows of a column."""
    if not isinstance(column, Text):
        return column[rows]
    used, codes = np.unique(np.append(column.codes[rows], -1), return_inverse=True)
    return Text(codes[:-1] - 1, [column.values[code] for code in used[1:]])


def is_comment(text: str) -> bool:
    """Whether a row that starts with `text` is a comment, rather than a spreadsheet's error value."""
    return text[:1] == "#" and not text.startswith(("#N/A", "#DIV/0!", "#REF!", "#VALUE!", "#NAME?", "#NUM!", "#NULL!"))


def is_blank(column: Column) -> np.ndarray:
    return column.codes < 0 if isinstance(column, Text) else column != column


def spell(cell: Any) -> str:
    """A cell of any type as text that reads back as the same value."""
    if isinstance(cell, str):
        return cell.strip()
    if isinstance(cell, bool | np.bool_):
        return str(int(cell))
    if isinstance(cell, float):
        text = str(int(cell) if cell.is_integer() else float(cell))
        return text + "0" if _EITHER.fullmatch(text) else text
    if isinstance(cell, datetime.timedelta):
        minutes, seconds = divmod(abs(cell.total_seconds()), 60)
        return f"{'-' * (cell.total_seconds() < 0)}{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:09.6f}"
    return str(cell).strip()


def whole(text: str) -> int | None:
    """The integer that a label spells ("7", "007", "7.0", R's "1e+05"), if any."""
    match = _WHOLE.fullmatch(text)
    value = int(match[1]) * 10 ** int(match[2] or 0) if match else None
    return value if value is not None and abs(value) < 2**63 else None


def as_text(column: Column) -> Text:
    """A column of labels, with codes in order of first appearance."""
    if isinstance(column, Text):
        return column
    codes, distinct = pd.factorize(column)
    return Text(codes, [str(int(value)) if float(value).is_integer() else str(value) for value in distinct.tolist()])


@dataclass(frozen=True)
class Notation:
    """How a table writes numbers. A cell such as 1,234 is read only where the decimal mark settles it."""

    decimal: str | None
    stated: bool = False

    @classmethod
    def of(cls, columns: Iterable[Column], decimal: str | None) -> "Notation":
        """The mark that the user stated, else the one that the table's unambiguous numbers agree on."""
        if decimal is not None:
            return cls(decimal, stated=True)
        words = [word.lstrip("<>=≤≥ ") for column in columns if isinstance(column, Text) for word in column.values]

        def used(mark: str) -> bool:
            return any(mark in word and _PLAIN.fullmatch(word) and not _EITHER.fullmatch(word) for word in words)

        return cls("." if not used(",") else None if used(".") else ",")

    def is_ambiguous(self, text: str) -> bool:
        match = _EITHER.fullmatch(text)
        return match is not None and not self.stated and match[1] != self.decimal

    def number(self, text: str) -> float:
        """The number that `text` spells, or NaN."""
        text = text.replace("−", "-")
        if either := _EITHER.fullmatch(text):
            if either[1] != self.decimal:
                return float(text.replace(either[1], "")) if self.stated else np.nan
        elif not _PLAIN.fullmatch(text):
            grouped = _GROUPED.fullmatch(text)
            if grouped is None:
                return {"TRUE": 1.0, "FALSE": 0.0}.get(text.upper(), np.nan)
            text = text.replace(grouped[1], "")
        return float(text.replace(",", ".").lower().replace("d", "e"))
