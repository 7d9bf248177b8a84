"""Where rows came from, and one message that lists every bad row."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pkfilter.errors import DataError

_SHOWN = 20  # rows spelled out per cause; the others are listed by number
_LISTED = 200


@dataclass(frozen=True)
class Origin:
    """A source of rows, and what it calls one: a "line" of "study.csv"."""

    name: str
    unit: str = "row"
    is_file: bool = True

    def where(self, line: int) -> str:
        return f"{self.unit} {line} of {self.name}"


@dataclass
class Problems:
    """Collects bad rows, to be raised together, and notes on what was left out or interpreted."""

    origin: Origin
    lines: np.ndarray
    notes: list[str] = field(default_factory=list)
    _found: list[str] = field(default_factory=list)
    _bad_lines: set[int] = field(default_factory=set)

    def add(self, bad: np.ndarray, cause: str, mend: str, values: Any = None) -> None:
        """Record the rows of the mask `bad`. `values`, indexed by row, are quoted beside their lines."""
        if not bad.any():
            return
        rows = np.flatnonzero(bad)
        self._bad_lines.update(self.lines[rows].tolist())
        self._found.append(f"- {cause}: {self._list(rows, values)}. {mend}")

    def note(self, rows: np.ndarray, text: str) -> None:
        """Keep a remark on the rows of a mask, for the table's `notes`."""
        if rows.any():
            self.notes.append(f"{text}: {self._list(np.flatnonzero(rows), None, most=5)}")

    def sound(self) -> np.ndarray:
        """The mask of rows with no problem so far."""
        return ~np.isin(self.lines, list(self._bad_lines)) if self._found else np.ones(len(self.lines), bool)

    def raise_any(self) -> None:
        if self._found:
            count = len(self._bad_lines)
            head = f"Cannot read {count:,} {self.origin.unit}{'s' * (count != 1)} of {self.origin.name}:"
            raise DataError("\n".join([head, *self._found]))

    def no_rows(self) -> DataError:
        return DataError("\n".join([f"There are no data rows in {self.origin.name}.", *self.notes]))

    def _list(self, rows: np.ndarray, values: Any, most: int = _LISTED) -> str:
        parts = []
        for count, row in enumerate(rows[:most]):
            part = f"{self.origin.unit} {self.lines[row]}" if count < _SHOWN else str(self.lines[row])
            if values is not None and count < _SHOWN:
                value = values[row]
                part += f" ({value[:40]!r})" if isinstance(value, str) else f" ({value:.10g})"
            parts.append(part)
        return ", ".join(parts) + (f" and {len(rows) - most:,} more" if len(rows) > most else "")
