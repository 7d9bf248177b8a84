"""The TIME column as numbers, from elapsed times, clock times and dates."""

import datetime
import re
import warnings
from collections.abc import Callable

import numpy as np
from dateutil import parser

from pkfilter.data import cells, names
from pkfilter.data.cells import Text
from pkfilter.data.sheet import Sheet

DATE_ORDERS = ("dmy", "mdy", "ymd", "ydm")
_NONMEM_ORDERS = {"DAT1": "dmy", "DAT2": "ymd", "DAT3": "ydm"}
_CLOCK = re.compile(r"(-?)(\d+):([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))? ?(?:([ap])\.?m\.?)?", re.IGNORECASE)
_NUMERIC_DATE = re.compile(r"(\d{1,4})([-/.]) ?(\d\d?)\2 ?(\d{1,4})(?:[ T,]+(.+))?")
_NAMED_MONTH = re.compile(r"(?=.*\d.*\d).*(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)", re.IGNORECASE)
_DAY = 86400
_EPOCH = datetime.datetime(2000, 1, 1)


def read_times(sheet: Sheet, subject: np.ndarray) -> np.ndarray:
    """Numbers as they are; clock times in hours; with dates, hours since the subject's earliest row."""
    name, problems = sheet.standard["TIME"], sheet.problems
    column = sheet.columns[name]
    problems.add(
        cells.is_blank(column), f"{name} is missing", "Give the row a time, or start it with # to leave it out."
    )
    if sheet.standard.get("DATE") == name or (isinstance(column, Text) and _mostly(column, _is_date)):
        return _since_first(_dates(sheet, name, subject), subject)
    if isinstance(column, Text) and _mostly(column, _CLOCK.fullmatch):
        seconds = column.apply(_seconds, np.nan)
        mend = "Write every time of this column as hours:minutes, or every one as a number."
        problems.add(np.isnan(seconds) & (column.codes >= 0), f"{name} is not a clock time", mend, column)
        date = _date_column(sheet)
        if date is None:
            return seconds / 3600
        sheet.standard["DATE"] = date
        return _on_dates(sheet, seconds, subject)
    time = sheet.numbers(name)
    if sheet.options.columns.get("DATE"):
        return _on_dates(sheet, 3600 * time, subject)
    if problems.origin.is_file and "DATE" not in sheet.options.columns and _may_be_serial_dates(time):
        mend = f"Pass columns={{'DATE': {name!r}}} if it does, or columns={{'DATE': None}} if these are elapsed times."
        problems.add(np.arange(len(time)) == 0, f"{name} may hold a spreadsheet's serial dates", mend, time)
    if date := sheet.standard.pop("DATE", None):
        _check_date_is_spare(sheet, date, time, subject)
    return time


def _mostly(column: Text, test: Callable[[str], object]) -> bool:
    sample = column.values[:200]
    return 2 * sum(bool(test(word)) for word in sample) > len(sample)


def _is_date(text: str) -> bool:
    return bool(_NUMERIC_DATE.fullmatch(text) or _NAMED_MONTH.match(text))


def _may_be_serial_dates(time: np.ndarray) -> bool:
    """Whether every number is a spreadsheet's count of days for a date from 1990 to 2050."""
    return bool(((time >= 32874) & (time < 55154)).all())


def _seconds(text: str) -> float:
    match = _CLOCK.fullmatch(text)
    if match is None or (match[5] and int(match[2]) > 12):
        return np.nan
    hours = float(match[2]) % 12 + 12 * (match[5].lower() == "p") if match[5] else float(match[2])
    return (-1 if match[1] else 1) * (3600 * hours + 60 * int(match[3]) + float((match[4] or "0").replace(",", ".")))


def _date_column(sheet: Sheet) -> str | None:
    """The days that go with clock times: DATE, else the one column that holds dates, else DAY."""
    if "DATE" in sheet.standard or "DATE" in sheet.options.columns:
        return sheet.standard.get("DATE")
    dated = [
        name
        for name, column in sheet.columns.items()
        if name not in sheet.standard.values() and isinstance(column, Text) and _mostly(column, _is_date)
    ]
    if len(dated) > 1:
        mend = f"Choose one, as in columns={{'DATE': {dated[0]!r}}}."
        sheet.problems.add(np.arange(len(sheet)) == 0, f"{' and '.join(dated)} could each date the clock times", mend)
    return dated[0] if dated else sheet.other("DAY")


def _check_date_is_spare(sheet: Sheet, date: str, time: np.ndarray, subject: np.ndarray) -> None:
    """Beside dates that change, times that never pass 24 may be hours of the day or elapsed times."""
    if not (time > 24).any() and not (time < 0).any():
        day = cells.as_text(sheet.columns[date]).codes
        first_rows = np.unique(subject, return_index=True)[1]
        sheet.problems.add(
            day != day[first_rows][subject],
            f"{date} changes, and {sheet.standard['TIME']} may be the hour of that day or the time since the start",
            f"Pass columns={{'DATE': {date!r}}} to add the days, or columns={{'DATE': None}} to ignore them.",
        )


def _on_dates(sheet: Sheet, seconds: np.ndarray, subject: np.ndarray) -> np.ndarray:
    """Hours since the subject's earliest row, from the DATE column and the time of day."""
    name = sheet.standard["DATE"]
    sheet.problems.add(cells.is_blank(sheet.columns[name]), f"{name} is missing", "Give every row its date.")
    mend = f"If the times are elapsed ones, pass columns={{'DATE': None}} to ignore {name}."
    sheet.problems.add((seconds < 0) | (seconds > _DAY), f"The time beside {name} is not a time of day", mend)
    return _since_first(np.floor(_dates(sheet, name, subject) / _DAY) * _DAY + seconds, subject)


def _dates(sheet: Sheet, name: str, subject: np.ndarray) -> np.ndarray:
    """A column of dates, or of day numbers, in seconds."""
    column, problems = sheet.columns[name], sheet.problems
    if not isinstance(column, Text) or not _mostly(column, _is_date):
        days = sheet.numbers(name)
        if not np.nanmin(days, initial=np.inf) > 1e7:
            if name != sheet.standard["TIME"]:
                problems.add(days % 1 > 0, f"{name} is neither a date nor a whole day", "Write it as 2024-01-31.", days)
            return np.round(_DAY * days, 3)
        column = cells.as_text(days)  # 20240131
    stated = sheet.options.date_order or _NONMEM_ORDERS.get(names.key(name))
    orders = [stated] if stated else DATE_ORDERS[:3]
    readings = [column.spread((_instant(word, order) for word in column.values), np.nan) for order in orders]
    fewest = min(np.isnan(reading).sum() for reading in readings)
    best, *rivals = (reading for reading in readings if np.isnan(reading).sum() == fewest)
    mend = "Write it as 2024-01-31, or in the same order as the other dates."
    problems.add(np.isnan(best) & (column.codes >= 0), f"{name} is not a date", mend, column)
    differs = np.zeros(len(sheet), bool)
    for rival in rivals:
        differs |= np.abs(_since_first(rival, subject) - _since_first(best, subject)) > 0
    mend = "Pass date_order='dmy', 'mdy' or 'ymd'."
    problems.add(differs, f"{name} does not show which part is the day and which the month", mend, column)
    return best


def _instant(text: str, order: str) -> float:
    """Seconds from a fixed moment to a date or date-time, or NaN. A year of four digits shows its own place."""
    match = _NUMERIC_DATE.fullmatch(text)
    try:
        if match:
            if len(match[1]) == 4:
                order = order if order == "ydm" else "ymd"
            elif len(match[4]) == 4 and order[0] == "y":
                return np.nan
            part = dict(zip(order, (int(match[1]), int(match[3]), int(match[4])), strict=True))
            year = part["y"] + (0 if part["y"] > 99 else 1900 if part["y"] > 68 else 2000)
            text = f"{year:04}-{part['m']:02}-{part['d']:02}"
            midnight, clock = datetime.datetime.fromisoformat(text), match[5] or "0:00"
            if _CLOCK.fullmatch(clock):
                return (midnight - _EPOCH).total_seconds() + _seconds(clock)
            text += f" {clock}"
        elif not (_is_date(text) or re.fullmatch(r"\d{8}", text)):
            return np.nan
        with warnings.catch_warnings(action="error"):  # an unknown time zone
            moment = parser.parse(re.sub(r"(?<=[A-Za-z]{3}\d{4}):", " ", text), default=_EPOCH)
    except (ValueError, OverflowError, parser.UnknownTimezoneWarning):
        return np.nan
    return (moment.replace(tzinfo=None) - (moment.utcoffset() or datetime.timedelta()) - _EPOCH).total_seconds()


def _since_first(seconds: np.ndarray, subject: np.ndarray) -> np.ndarray:
    first = np.full(subject.max() + 1, np.inf)
    np.fmin.at(first, subject, seconds)
    return (seconds - first[subject]) / 3600
