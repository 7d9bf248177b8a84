"""An event table as plain lists, fit for JSON. It comes back as it was, without passing through the reader again."""

from typing import Any

import numpy as np
import pandas as pd

from pkfilter.data.problems import Origin
from pkfilter.data.table import EventTable
from pkfilter.model.storage import plain_number

_ROWS = ("time", "dv", "amt", "rate", "dur", "ii", "limit", "evid", "addl", "ss", "cens", "observed")
_PLACES = ("position", "lines")
_TYPES = ("float64", "int64", "int32", "int16", "int8", "bool")


def plain_array(values: Any) -> dict[str, Any]:
    """A vector with its type. An empty cell of text is null."""
    array = np.asarray(values)
    if array.dtype.name not in _TYPES:
        return {"type": "text", "values": [None if pd.isna(x) else str(x) for x in array]}
    numbers = array.tolist()
    return {"type": array.dtype.name, "values": numbers if np.isfinite(array).all() else [*map(plain_number, numbers)]}


def array_from_plain(plain: dict[str, Any], length: int | None = None) -> np.ndarray:
    if plain["type"] == "text":
        array = np.array([np.nan if x is None else str(x) for x in plain["values"]], object)
    else:
        array = np.array(plain["values"], _TYPES[_TYPES.index(plain["type"])])
    if array.ndim != 1 or length not in (None, len(array)):
        raise ValueError("a column has the wrong length")
    return array


def plain_columns(frame: pd.DataFrame) -> dict[str, Any]:
    return {str(name): plain_array(column) for name, column in frame.items()}


def frame_from_plain(columns: dict[str, Any], index: pd.Index) -> pd.DataFrame:
    return pd.DataFrame({name: array_from_plain(column, len(index)) for name, column in columns.items()}, index)


def plain_events(table: EventTable) -> dict[str, Any]:
    """What the table says, wherever it was read from."""
    labelled = {"cmt": table.cmt, "dvid": table.dvid}
    return {
        "subjects": plain_array(table.subjects),
        "rows_per_subject": np.diff(table.offsets).tolist(),
        "rows": {name: plain_array(getattr(table, name)) for name in _ROWS},
        "labels": {k: {"names": v.categories.tolist(), "codes": v.codes.tolist()} for k, v in labelled.items()},
        "covariates": plain_columns(table.covariates),
    }


def table_to_plain(table: EventTable) -> dict[str, Any]:
    origin = table.origin
    source = {"name": origin.name, "unit": origin.unit, "is_file": origin.is_file}
    source |= {"columns": dict(table.names), "notes": list(table.notes)}
    return {**plain_events(table), "source": source | {name: plain_array(getattr(table, name)) for name in _PLACES}}


def table_from_plain(plain: dict[str, Any]) -> EventTable:
    sizes, source = np.array(plain["rows_per_subject"], np.int64), plain["source"]
    if sizes.min() < 1:
        raise ValueError("a subject has no rows")
    n = int(sizes.sum())
    columns: dict[str, Any] = {name: array_from_plain(plain["rows"][name], n) for name in _ROWS}
    columns |= {name: array_from_plain(source[name], n) for name in _PLACES}
    for name in ("cmt", "dvid"):
        codes = array_from_plain({"type": "int64", "values": plain["labels"][name]["codes"]}, n)
        columns[name] = pd.Categorical.from_codes(codes, pd.Index(plain["labels"][name]["names"], dtype=object))
    return EventTable(
        subjects=pd.Index(array_from_plain(plain["subjects"], len(sizes)), name="ID"),
        offsets=np.concatenate([[0], np.cumsum(sizes)]),
        covariates=frame_from_plain(plain["covariates"], pd.RangeIndex(n)),
        origin=Origin(name=source["name"], unit=source["unit"], is_file=source["is_file"]),
        names=dict(source["columns"]),
        notes=tuple(source["notes"]),
        **columns,
    )
