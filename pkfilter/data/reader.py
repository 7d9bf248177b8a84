"""From a file or a data frame to a checked event table."""

import math
import os
from collections.abc import Iterable
from numbers import Real
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from pkfilter.data import cells, labels, names, sources
from pkfilter.data.clock import DATE_ORDERS, read_times
from pkfilter.data.doses import read_doses
from pkfilter.data.observations import read_observations
from pkfilter.data.ordering import event_order
from pkfilter.data.sheet import Options, Sheet
from pkfilter.data.table import EventTable
from pkfilter.errors import OptionError

DataSource: TypeAlias = str | os.PathLike[str] | pd.DataFrame | EventTable


def read_data(
    source: DataSource,
    columns: names.ColumnMap | None = None,
    *,
    lloq: float | None = None,
    missing: Iterable[str | float] | str | float = (),
    decimal: str | None = None,
    date_order: str | None = None,
    sheet: str | None = None,
    encoding: str = "utf-8-sig",
) -> EventTable:
    """Read and check an event table. A `DataError` lists every bad row, with its cause and mend.

    Args:
        source: A delimited text file, an .xlsx workbook or a data frame. An `EventTable` is returned as it is.
        columns: The table's own names for standard columns, as in `{"DV": "LNDV"}`. `{"DUR": None}` says that the
            table has no such column, whatever its names suggest.
        lloq: The limit of samples marked BLQ, where no LLOQ column gives it.
        missing: Further words or numbers that mean no value, such as `["ND", -99]`.
        decimal: "." or ",", for a table whose numbers (1,234) do not show it.
        date_order: "dmy", "mdy", "ymd" or "ydm", for a table whose dates (01/02/2024) do not show it.
        sheet: The name of the worksheet, where several hold a table.
        encoding: The encoding of a text file.
    """
    if isinstance(source, EventTable):
        if columns or lloq is not None or missing != ():
            raise OptionError("This table is already read. Pass the options with its file or data frame instead.")
        return source
    if decimal not in (None, ".", ","):
        raise OptionError(f"decimal= is '.' or ',', not {decimal!r}.")
    if date_order not in (None, *DATE_ORDERS):
        raise OptionError(f"date_order= is one of {', '.join(DATE_ORDERS)}, not {date_order!r}.")
    if lloq is not None and not (isinstance(lloq, Real) and math.isfinite(lloq)):
        raise OptionError(f"lloq= is a number, not {lloq!r}. Limits that differ by row go in an LLOQ column.")
    words = [missing] if isinstance(missing, str) or not isinstance(missing, Iterable) else missing
    options = Options(
        names.checked_map(columns), decimal, date_order, tuple(map(cells.spell, words)), lloq, sheet, encoding
    )
    if isinstance(source, pd.DataFrame):
        return build_table(sources.from_frame(source, options))
    if isinstance(source, str | os.PathLike):
        return build_table(sources.from_file(Path(source).expanduser(), options))
    raise OptionError(f"The data must be a path or a pandas DataFrame, not {type(source).__name__}.")


def build_table(sheet: Sheet) -> EventTable:
    """Check a sheet's rows, and put them in the order in which they apply."""
    problems = sheet.problems
    subject, subjects = labels.read_subjects(sheet)
    arrays = read_doses(sheet)
    evid = arrays["evid"]
    arrays |= read_observations(sheet, evid)
    arrays["time"] = read_times(sheet, subject)
    cmt, dvid = labels.read_compartments(sheet, evid), labels.read_endpoints(sheet, evid)
    covariates = _read_covariates(sheet)
    order = event_order(subject, arrays["time"], evid, dvid.codes if len(dvid.categories) else cmt.codes, problems)
    problems.raise_any()
    declared = {name: name for name in sheet.options.columns} | sheet.standard
    declared |= {name: name for name in ("CENS", "SS") if name not in declared and arrays[name.lower()].any()}
    return EventTable(
        subjects=subjects,
        offsets=np.concatenate([[0], np.cumsum(np.bincount(subject))]),
        cmt=cmt[order],
        dvid=dvid[order],
        covariates=pd.DataFrame(
            {name: values[order] for name, values in covariates.items()}, index=pd.RangeIndex(len(order)), copy=False
        ),
        position=order,
        lines=problems.lines[order],
        origin=problems.origin,
        names={usual: own for usual, own in declared.items() if usual != "DATE"},
        notes=tuple(problems.notes),
        **{name: values[order] for name, values in arrays.items()},
    )


def _read_covariates(sheet: Sheet) -> dict[str, Any]:
    """The other columns: floats where every cell is a number, else text."""
    covariates = {}
    for name, column in sheet.columns.items():
        if name in sheet.standard.values():
            continue
        notation = sheet.notation
        if not isinstance(column, cells.Text):
            values = column.astype(np.float64)
        elif any(math.isnan(notation.number(word)) and not notation.is_ambiguous(word) for word in column.values):
            values = column.spread(column.values, np.nan, object)
        else:
            values = column.apply(notation.number, np.nan)
            sheet.ambiguous(name, np.isnan(values))
        # A standard column takes this name in `to_frame`, or would claim the covariate when that frame is read.
        shadowed = name in sheet.options.columns or (names.meaning(name) == "DATE" and "DATE" in sheet.options.columns)
        covariates[name + names.SHADOWED * shadowed] = values
    return covariates
