"""The kind of each row, and the dosing columns, checked against one another."""

import numpy as np

from pkfilter.data.limits import MAX_ADDL, MAX_DOSES, check_size
from pkfilter.data.names import key
from pkfilter.data.sheet import Sheet


def is_dose(evid: np.ndarray) -> np.ndarray:
    return (evid == 1) | (evid == 4)


def read_code(sheet: Sheet, standard: str, allowed: range, rows: np.ndarray | bool = True) -> np.ndarray:
    """A column of small integer codes, as floats with NaN where it is empty."""
    name = sheet.standard.get(standard)
    values = sheet.numbers(name, rows)
    if name is not None:
        bad = rows & ((values < allowed[0]) | (values > allowed[-1]) | (values % 1 > 0))
        sheet.problems.add(bad, f"{name} has an unknown code", f"Use one of {', '.join(map(str, allowed))}.", values)
        values[bad] = np.nan
    return values


def or_zero(values: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(values), 0.0, values)


def read_doses(sheet: Sheet) -> dict[str, np.ndarray]:
    """The table's evid, amt, rate, dur, ii, addl and ss."""
    problems, amount_name = sheet.problems, sheet.standard.get("AMT", "AMT")
    given, *others = (sheet.numbers(sheet.standard.get(name)) for name in ("AMT", "RATE", "DUR", "II", "ADDL"))
    amt, rate, dur, ii, addl = map(or_zero, (given, *others))
    ss, evid = or_zero(read_code(sheet, "SS", range(3))), read_code(sheet, "EVID", range(5))
    if sheet.is_pmetrics:  # where ADDL = -1 is a steady state
        ss, addl = np.where(addl == -1, 1, ss), np.where(addl == -1, 0, addl)
    sound = problems.sound()

    def refuse(bad: np.ndarray, cause: str, mend: str, values: np.ndarray | None = None) -> None:
        problems.add(bad & sound, cause, mend, values)

    constant = (ss > 0) & (amt == 0) & ((rate > 0) | (rate == -1))
    evid = np.where(np.isnan(evid), (amt != 0) | constant, evid).astype(np.int64)
    dose = is_dose(evid)
    for name, values in ((amount_name, amt), ("DUR", dur), ("II", ii)):
        refuse(dose & (values < 0), f"{name} is negative", "Write a positive number, or 0 for none.", values)
    refuse(
        ~dose & (amt != 0),
        f"{amount_name} is given on a row whose EVID is not a dose",
        "Set EVID to 1 or 4, or clear the amount. If the column is a covariate, pass columns={'AMT': None}.",
        amt,
    )
    refuse(
        dose & np.isnan(given) & ~constant,
        "The dose has no amount",
        "Fill in AMT (0 for a placebo), or name its column with columns={'AMT': ...}. EVID 3 resets with no dose.",
    )
    for name, values in (("RATE", rate), ("ADDL", addl), ("SS", ss)):
        mend = f"Give the dose its AMT and EVID, or clear {name}."
        refuse(~dose & (amt == 0) & (values != 0), f"{name} is given on a row that is not a dose", mend, values)
    mend = "Use a positive rate, 0 for a bolus, -1 for the model's rate or -2 for the model's duration."
    refuse((rate < 0) & (rate != -1) & (rate != -2), "RATE has an unknown code", mend, rate)
    if key(duration_name := sheet.standard.get("DUR", "")) == "DURATION" and "DUR" not in sheet.options.columns:
        refuse(
            ~dose & (dur != 0),
            f"{duration_name} is given on rows that are not doses, so it may not be the length of an infusion",
            f"Pass columns={{'DUR': {duration_name!r}}} if it is, or columns={{'DUR': None}} if it is a covariate.",
        )
    both = dose & (dur > 0) & (rate > 0)
    disagree = (both & (np.abs(rate * dur - amt) > 0.01 * amt)) | (dose & (dur > 0) & (rate == -1))
    refuse(disagree, "RATE and DUR disagree", "Keep one of them, or ignore one with columns={'DUR': None}.")
    mend = (
        f"Give the number of further doses, from 0 to the limit of {MAX_ADDL:,}. SS = 1 stands for an endless series."
    )
    refuse((addl < 0) | (addl % 1 > 0) | (addl > MAX_ADDL), "ADDL is not a whole number in range", mend, addl)
    repeated = dose & ((addl > 0) | (ss > 0)) & ~constant
    refuse(repeated & (ii == 0), "A dose with ADDL or SS has no interval", "Give the time between doses in II.")
    refuse(constant & (addl > 0), "A constant infusion (SS with AMT = 0) cannot repeat", "Clear ADDL, or give AMT.")
    addl = np.where((addl >= 0) & (addl <= MAX_ADDL), addl, 0).astype(np.int64)
    check_size(f"doses in {problems.origin.name}, with their repeats", dose.sum() + addl.sum(), MAX_DOSES)
    dur, ii = np.where(dose & ~both, dur, 0.0), np.where(dose, ii, 0.0)
    return {"evid": evid, "amt": amt, "rate": rate, "dur": dur, "ii": ii, "addl": addl, "ss": ss.astype(np.int64)}
