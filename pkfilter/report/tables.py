"""Tables for spreadsheets, in which a user's text must not become a formula."""

import re
from typing import Any

import pandas as pd

_FORMULA = re.compile(r"[\t\r]|\s*([=@＝＋－＠]|[+-](?!\d*\.?\d+([eE][+-]?\d+)?\Z))")  # a signed number is safe


def has_labels(frame: pd.DataFrame) -> bool:
    """Whether the index says more than the rows' positions."""
    return any(frame.index.names) or not pd.api.types.is_integer_dtype(frame.index)


def flat(frame: pd.DataFrame) -> pd.DataFrame:
    """The frame with its labels as its first columns."""
    names = [name or "name" for name in frame.index.names]
    return frame.reset_index(drop=not has_labels(frame), names=names, allow_duplicates=True)


def csv_text(frame: pd.DataFrame) -> str:
    """Text that a spreadsheet would run starts with an apostrophe."""
    columns = [
        c if pd.api.types.is_numeric_dtype(c) else c.astype(object).map(_as_text) for _, c in flat(frame).items()
    ]
    # With CRLF as the line end, a cell that holds either character is quoted.
    return pd.concat(columns, axis=1).rename(columns=_as_text).to_csv(index=False, lineterminator="\r\n")


def _as_text(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell
