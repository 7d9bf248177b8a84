"""The observed values, and their censoring."""

import re

import numpy as np

from pkfilter.data import cells
from pkfilter.data.cells import Text
from pkfilter.data.doses import is_dose, or_zero, read_code
from pkfilter.data.sheet import Sheet

_BELOW = re.compile(r"(<=? ?|≤ ?)?(BLQ|BQL|BLOQ|BLLOQ|LLOQ|LOQ|LLQ)", re.IGNORECASE)
_BOUND = re.compile(r"(?:(?:BLQ|BQL|BLOQ) ?\(?)?([<≤>≥])=? ?(.+?)\)?", re.IGNORECASE)
_WORDS = {"NONE": "0", "NO": "0", "N": "0", "YES": "1", "Y": "1", "BLOQ": "1", "BLQ": "1", "BQL": "1", "ALOQ": "-1"}


def read_observations(sheet: Sheet, evid: np.ndarray) -> dict[str, np.ndarray]:
    """The table's dv, observed, cens and limit."""
    problems, name = sheet.problems, sheet.standard.get("DV")
    mdv = read_code(sheet, "MDV", range(2))
    wanted = (evid == 0) & (mdv != 1)
    side = _split_off_bounds(sheet, name)
    dv = sheet.numbers(name, wanted)
    if sheet.is_pmetrics:  # where -99 is a lost sample
        dv[dv == -99] = np.nan
    _check_ignored_values(sheet, evid, mdv, (or_zero(dv) != 0) | (side != 0))
    sentinel = wanted & ((dv == -99) | (dv == -999))
    if sentinel.any() and not (wanted & ~sentinel & (dv < 0)).any():
        problems.add(sentinel, f"{name} looks like a code for no value", "Pass missing=[-99, -999], or clear it.", dv)

    _spell_as_codes(sheet, sheet.standard.get("CENS"))
    cens = or_zero(read_code(sheet, "CENS", range(-1, 2), wanted))
    problems.add(wanted & (cens * side < 0), f"CENS and the sign in {name} point opposite ways", "Correct one of them.")
    flagged = wanted & (cens == 0) & (side == 0) & _flagged_below(sheet, wanted)
    cens = np.where(wanted, np.where(side != 0, side, cens + flagged), 0).astype(np.int64)
    unknown = flagged | ((cens != 0) & np.isnan(dv) & problems.sound())
    if unknown.any():
        lloq = sheet.numbers(sheet.other("LLOQ", "LOQ"), unknown)
        if sheet.options.lloq is not None:
            lloq[np.isnan(lloq)] = sheet.options.lloq
        dv[unknown] = np.where(cens == 1, lloq, np.nan)[unknown]
        problems.add(
            unknown & np.isnan(dv),
            "The sample is censored (BLQ), but its limit is not given",
            "Pass lloq=, add an LLOQ column, write the limit as in <0.05, or put it in DV with CENS = 1.",
        )
    limit = sheet.numbers(sheet.standard.get("LIMIT"), cens != 0)
    limit[cens == 0] = np.nan
    mend = "With CENS = 1 the value lies between LIMIT and a higher DV; with CENS = -1, between DV and a higher LIMIT."
    problems.add(cens * (limit - dv) >= 0, "LIMIT is on the wrong side of DV", mend, limit)
    limit[np.isinf(limit)] = np.nan
    dv[~wanted] = np.nan
    return {"dv": dv, "observed": ~np.isnan(dv), "cens": cens, "limit": limit}


def _split_off_bounds(sheet: Sheet, name: str | None) -> np.ndarray:
    """Leave only the numbers of "<0.05", ">200" and "BLQ" in the column, and return each row's side as in CENS."""
    column = sheet.columns.get(name or "")
    if name is None or not isinstance(column, Text):
        return np.zeros(len(sheet))
    sides, words = [], []
    for word in column.values:
        if _BELOW.fullmatch(word):
            side, word = 1, ""
        elif bound := _BOUND.fullmatch(word):
            side, word = (1 if bound[1] in "<≤" else -1), bound[2]
        else:
            side = 0
        sides.append(side)
        words.append(word)
    if any(sides):
        sheet.columns[name] = cells.as_column(column.spread(words, "", object))
    return column.spread(sides, 0)


def _spell_as_codes(sheet: Sheet, name: str | None) -> None:
    column = sheet.columns.get(name or "")
    if name is not None and isinstance(column, Text):
        sheet.columns[name] = Text(column.codes, [_WORDS.get(word.upper(), word) for word in column.values])


def _flagged_below(sheet: Sheet, rows: np.ndarray) -> np.ndarray | bool:
    """The rows marked in a BLQ column, which stands in for CENS where the table has none."""
    name = sheet.other("BLQ", "BQL", "BLOQ")
    if name is None or "CENS" in sheet.standard or "CENS" in sheet.options.columns:
        return False
    _spell_as_codes(sheet, name)
    flag = or_zero(sheet.numbers(name, rows))
    mend = "Use 1 for a sample below the limit and 0 for the others, or pass columns={'CENS': None}."
    sheet.problems.add(rows & (flag != 0) & (flag != 1), f"{name} has an unknown code", mend, flag)
    return flag == 1


def _check_ignored_values(sheet: Sheet, evid: np.ndarray, mdv: np.ndarray, has_value: np.ndarray) -> None:
    """A value on a row that is no sample is filler only where EVID or MDV says so."""
    ignored = has_value & (evid != 0) & (mdv != 1)
    if not ignored.any():
        return
    unclear = ignored & is_dose(evid) & ((mdv == 0) | ("EVID" not in sheet.standard))
    sheet.problems.add(
        unclear,
        f"The row has both a dose in {sheet.standard.get('AMT', 'AMT')} and a value in {sheet.standard['DV']}",
        "Split it into a sample row and a dose row, in the order in which they happened, or set MDV = 1. "
        "If the dose is repeated on every sample, keep it on a row of its own only.",
    )
    sheet.problems.note(ignored, f"{sheet.standard['DV']} is ignored where EVID is not 0")
