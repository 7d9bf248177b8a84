"""The columns that hold labels: subjects, compartments and endpoints."""

from functools import lru_cache

import numpy as np
import pandas as pd

from pkfilter.data import cells, names
from pkfilter.data.doses import is_dose
from pkfilter.data.sheet import Sheet


def read_subjects(sheet: Sheet) -> tuple[np.ndarray, pd.Index]:
    """Each row's subject, numbered in order of first appearance, and the subjects' labels."""
    name = sheet.standard["ID"]
    column = cells.as_text(sheet.columns[name])
    mend = "Give every row its subject's ID, or start the row with # to leave it out."
    sheet.problems.add(column.codes < 0, f"{name} is missing", mend)
    numbers = [cells.whole(word) for word in column.values]
    labels = column.spread(column.values, "", object) if None in numbers else column.spread(numbers, 0, np.int64)
    subject, distinct = pd.factorize(labels)
    return subject, pd.Index(distinct, name="ID")


def read_compartments(sheet: Sheet, evid: np.ndarray) -> pd.Categorical:
    name = sheet.standard.get("CMT")
    if name is None:
        return _categorical(np.full(len(sheet), -1), [])
    column, dose = cells.as_text(sheet.columns[name]), is_dose(evid)
    numbers = np.array([sheet.notation.number(word) for word in column.values])
    mend = "Give a state's name, or its number from 1. Compartments cannot be switched off."
    invalid = column.spread((numbers < 0) | (np.floor(numbers) < numbers), False)
    sheet.problems.add(invalid, f"{name} is not a compartment", mend, column)
    rows = column.spread(numbers != 0, False)
    if names.key(name) in names.ROUTE_NAMES and "CMT" not in sheet.options.columns:
        # Monolix and Pmetrics number the routes, not the states. With only one route, the model says where it leads.
        rows &= dose & (dose & column.spread(numbers != 1, False)).any()
        sheet.problems.note(rows, f"{name} is read as the number of the state that is dosed")
    return _labels(column, rows)


def read_endpoints(sheet: Sheet, evid: np.ndarray) -> pd.Categorical:
    name = sheet.standard.get("DVID")
    if name is None:
        return _categorical(np.full(len(sheet), -1), [])
    return _labels(cells.as_text(sheet.columns[name]), evid == 0)


def _labels(column: cells.Text, rows: np.ndarray) -> pd.Categorical:
    """The labels on `rows`, with numbers in order before names."""
    numbers = [cells.whole(word) for word in column.values]
    keys = [(1, 0, word) if n is None else (0, n, str(n)) for n, word in zip(numbers, column.values, strict=True)]
    used = sorted({keys[code] for code in np.unique(column.codes[rows]).tolist() if code >= 0})
    codes = {key: code for code, key in enumerate(used)}
    recoded = column.spread((codes.get(key, -1) for key in keys), -1)
    return _categorical(np.where(rows, recoded, -1), [key[2] for key in used])


def _categorical(codes: np.ndarray, categories: list[str]) -> pd.Categorical:
    return pd.Categorical.from_codes(codes, dtype=_dtype(tuple(categories)), validate=False)


@lru_cache(maxsize=64)
def _dtype(categories: tuple[str, ...]) -> pd.CategoricalDtype:
    return pd.CategoricalDtype(pd.Index(categories, dtype=object))
