"""Data frames, delimited text and Excel workbooks, each as a sheet of cells."""

import csv
import io
import re
import zipfile
from collections.abc import Sequence
from itertools import compress, islice, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pkfilter.data import names
from pkfilter.data.cells import MISSING, is_comment, spell
from pkfilter.data.limits import MAX_FILE_BYTES, MAX_ROWS, check_size
from pkfilter.data.problems import Origin, Problems
from pkfilter.data.sheet import Options, Sheet, make_sheet
from pkfilter.errors import DataError, OptionError

_HEADER_WITHIN = 200  # rows
# Before 3.1, pandas can misread a float's last digit unless asked not to; from 3.1 the option is deprecated.
_EXACT_FLOATS = {"float_precision": "round_trip"} if pd.__version__.startswith(("2.", "3.0.")) else {}
_SEPARATORS = ",;\t| "
_OTHER_FORMATS = {".xls", ".xlsb", ".ods", ".numbers", ".sas7bdat", ".xpt", ".rds", ".rdata", ".parquet", ".gz", ".zip"}


def from_frame(frame: pd.DataFrame, options: Options, name: str = "the data frame") -> Sheet:
    """Rows are counted from 0, as `iloc` counts them. Named index levels are columns too."""
    levels = [level for level in frame.index.names if level is not None and level not in frame.columns]
    if levels:
        frame = frame.reset_index(levels)
    problems = Problems(Origin(name, is_file=False), np.arange(len(frame)))
    return make_sheet(frame.columns.tolist(), (series for _, series in frame.items()), problems, options)


def from_file(path: Path, options: Options) -> Sheet:
    if path.suffix.lower() in _OTHER_FORMATS:
        raise DataError(f"{path.name} is neither text nor .xlsx. Save it as one, or read it with pandas and pass that.")
    try:
        check_size(f"bytes in {path.name}", path.stat().st_size, MAX_FILE_BYTES)
        if path.suffix.lower() in (".xlsx", ".xlsm"):
            return _from_workbook(path, options)
        text = path.read_text(options.encoding)
    except OSError as error:
        raise DataError(f"Cannot open {path}: {error.strerror or error}.") from None
    except LookupError:
        raise OptionError(f"encoding={options.encoding!r} is not a text encoding that Python knows.") from None
    except UnicodeError:
        raise DataError(
            f"{path.name} is not {options.encoding.removesuffix('-sig')} text. Save it as 'CSV UTF-8', or pass its "
            "encoding: encoding='cp1252' for Western Windows, encoding='utf-16' for Excel's 'Unicode Text'."
        ) from None
    return _from_text(text, path.name, options)


def _from_text(text: str, name: str, options: Options) -> Sheet:
    if "\0" in text:
        raise DataError(f"{name} holds NUL bytes, so it is not plain text. Save it as 'CSV UTF-8', or pass encoding=.")
    check_size(f"lines in {name}", text.count("\n"), MAX_ROWS + _HEADER_WITHIN)
    lines = text.removeprefix("\ufeff").split("\n")
    try:
        start, separator, header = _find_header(lines, name, options)
        problems = Problems(Origin(name, "line"), np.arange(start + 2, len(lines) + 1))
        body = _data_lines(lines[start + 1 :], separator, problems)
        widths = _widths(body, separator, problems)
    except csv.Error as error:
        raise DataError(f"{name} is not a delimited table ({error}). Look for a quote that is not closed.") from None
    if not body:
        raise problems.no_rows()
    if header[0] in ("#", "$INPUT") and separator == " ":
        header = header[1:]
    width = max(len(header), widths.max())
    check_size(f"cells in {name}", width * len(widths), MAX_FILE_BYTES)
    content = "\n".join(body)
    # Beside decimal commas "1.000" may be a thousand, so every cell must be seen as it was written.
    commas = re.search(r'"[<>\d.-]*\d,\d+"' if separator == "," else r",\d", content)
    labels = {i: object for i, cell in enumerate(header) if _may_be_id(cell, options)}
    try:
        frame = pd.read_csv(
            io.BytesIO(content.encode()),
            sep=separator,
            names=range(width),
            dtype=object if commas or options.decimal == "," else labels,
            na_values=MISSING,
            keep_default_na=False,
            skipinitialspace=True,
            skip_blank_lines=False,
            low_memory=False,
            **_EXACT_FLOATS,
        )
    except pd.errors.ParserError:
        raise DataError(f"A quote opens on {problems.origin.where(problems.lines[-1])} and is never closed.") from None
    named = max((i + 1 for i, cell in enumerate(header) if cell.strip()), default=0)
    ragged = (widths < named) | frame.iloc[:, len(header) :].notna().any(axis=1).to_numpy()
    if ragged.any():
        mend = "Give every column a cell (. for no value), quote cells that hold the separator, or start a note with #."
        counts = [f"{count} cell{'s' * (count != 1)}" for count in widths.tolist()]
        problems.add(ragged, f"The row does not match the header's {named} columns", mend, counts)
        frame, problems.lines = frame[~ragged], problems.lines[~ragged]
    return make_sheet(header, (frame[i] for i in range(len(header))), problems, options)


def _may_be_id(name: str, options: Options) -> bool:
    """IDs are read as text, or 1.1 and 1.10 would be one subject."""
    return names.header_score([name, "TIME"], options.columns)[0]


def _split(lines: Sequence[str], separator: str) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _single_spaced(line: str) -> str:
    return " ".join(line.split())


def _find_header(lines: list[str], name: str, options: Options) -> tuple[int, str, list[str]]:
    """The line, separator and cells that name the most standard columns. Titles and comments may lie above."""
    best: tuple[Any, ...] = ()
    for number, line in enumerate(lines[:_HEADER_WITHIN]):
        if not re.search(r"[^\W\d]", line):
            continue
        for separator in _SEPARATORS:
            cells = next(_split([_single_spaced(line) if separator == " " else line], separator))
            complete, count = names.header_score(cells, options.columns)
            # A sentence can hold the words "ID" and "time" too, so spaces are the last resort.
            score = (complete, separator != " " and len(cells) > 1, count, -number, len(cells))
            if not best or score > best[0]:
                best = (score, number, separator, cells)
    if not best:
        raise DataError(f"{name} has no header. Its first line should name the columns, as in ID,TIME,DV,AMT.")
    return best[1:]


def _data_lines(lines: list[str], separator: str, problems: Problems) -> list[str]:
    """The lines that are neither empty nor comments."""
    if separator == " ":
        lines = [_single_spaced(line) for line in lines]
    filler = f"{separator} \t\x1a"
    empty = np.array([not line.strip(filler) for line in lines], bool)
    comments = np.array([is_comment(line) for line in lines], bool)
    problems.note(comments, "Left out as comments")
    kept = ~(empty | comments)
    problems.lines = problems.lines[kept]
    return list(compress(lines, kept.tolist()))


def _widths(body: list[str], separator: str, problems: Problems) -> np.ndarray:
    """The number of cells in each row. A quoted cell may span lines; its row is known by the first of them."""
    widths = np.fromiter(map(len, _split(body, separator)), np.int64)
    if len(widths) < len(body):
        reader = _split(body, separator)
        problems.lines = problems.lines[[0, *(reader.line_num for _ in reader)][:-1]]
    return widths


def _from_workbook(path: Path, options: Options) -> Sheet:
    import openpyxl  # slow to import, and rarely needed

    try:
        book = openpyxl.load_workbook(path, read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError):
        raise DataError(f"{path.name} is not a readable workbook. Save it again as .xlsx, with no password.") from None
    try:
        headers = {}
        for tab in book.worksheets:
            tab.reset_dimensions()  # some programs record a wrong size, which would cut rows off
            top = [["" if cell is None else spell(cell) for cell in row] for row in _rows(tab, _HEADER_WITHIN)] or [[]]
            scores = [names.header_score(row, options.columns) for row in top]
            start = scores.index(max(scores))
            headers[tab.title] = (scores[start], start, top[start])
        title = _choose_tab({title: found[0] for title, found in headers.items()}, path.name, options)
        _, start, header = headers[title]
        rows = _rows(book[title], MAX_ROWS + _HEADER_WITHIN + 1)[start + 1 :]
    finally:
        book.close()
    columns = list(zip_longest(header, *rows))
    origin = Origin(f"sheet {title!r} of {path.name}" if len(headers) > 1 else path.name)
    problems = Problems(origin, np.arange(len(rows)) + start + 2)
    return make_sheet(
        [cells[0] or "" for cells in columns], (np.array(c[1:], object) for c in columns), problems, options
    )


def _rows(tab: Any, most: int) -> list[Sequence[Any]]:
    return list(islice(tab.iter_rows(values_only=True), most))


def _choose_tab(scores: dict[str, tuple[bool, int]], name: str, options: Options) -> str:
    if options.sheet is not None:
        title = names.find(options.sheet, list(scores))
        if title is None:
            raise DataError(f"{name} has no sheet {options.sheet!r}. Its sheets are {', '.join(scores)}.")
        return title
    tables = [title for title, (complete, _) in scores.items() if complete]
    if len(tables) > 1:
        raise DataError(f"The sheets {', '.join(tables)} of {name} each hold a table. Choose: sheet={tables[0]!r}.")
    return max(scores, key=scores.__getitem__)
