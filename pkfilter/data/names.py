"""Which of a table's columns are the standard ones, under NONMEM's, Monolix's or Pmetrics' names."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache

from pkfilter.errors import DataError, OptionError

ColumnMap = Mapping[str, str | None]

# Other spellings, in groups from the surest to the weakest. A later group counts only where no earlier one is present,
# so DOSE is the amount in a table without AMT and a covariate in a table with it.
_ALIASES = {
    "ID": ["SUBJECT SUBJECTID SUBJ SUBJID USUBJID PATIENT PATIENTID"],
    "TIME": ["DATETIME", "TAFD", "HOUR HOURS"],
    "DV": ["OBS OBSERVATION OUT CONC CONCENTRATION", "Y"],
    "AMT": ["AMOUNT", "DOSE"],
    "EVID": ["EVENTID"],
    "MDV": ["IGNOREDOBSERVATION"],
    "CMT": ["COMPARTMENT", "ADM ADMID ADMINISTRATIONID INPUT"],
    "RATE": ["INFUSIONRATE"],
    "DUR": ["TINF INFUSIONDURATION INFUSIONTIME", "DURATION"],
    "ADDL": ["ADDITIONALDOSES"],
    "II": ["INTERDOSEINTERVAL", "TAU"],
    "SS": ["STEADYSTATE"],
    "DVID": ["YTYPE OBSID OBSERVATIONID OUTEQ"],
    "CENS": ["CENSORING CENSORED"],
    "LIMIT": [],
    "DATE": ["DAT1 DAT2 DAT3"],
}
STANDARD = tuple(_ALIASES)
_MEANINGS = {
    alias: (standard, rank)
    for standard, groups in _ALIASES.items()
    for rank, group in enumerate([standard, *groups], start=1)
    for alias in group.split()
}
_UNIT = r"[_ .]((MC|[MUNΜ])?G([_ ./]?[MD]?L)?|[MUNΜ]MOL([_ ./]?L)?|H|HRS?|HOURS|MIN|DAYS)"
ROUTE_NAMES = _ALIASES["CMT"][1].split()
SHADOWED = "_original"  # the suffix of a covariate whose name a standard column has taken


@lru_cache(maxsize=4096)
def key(name: str) -> str:
    """A name without case, punctuation, a unit or NONMEM's `=DROP`: "Time (h)" and "#time" are both TIME."""
    return re.sub(rf"\(.*\)|\[.*\]|=DROP$|{_UNIT}$|[\W_]", "", name.upper())


def header_score(cells: Sequence[str], columns: ColumnMap) -> tuple[bool, int]:
    """Whether a row names both the subject and the time, and how many standard columns it names."""
    mapped = {key(str(name)): standard for standard, name in columns.items() if name is not None}
    keys = {key(cell) for cell in cells}
    found = {mapped.get(k) or _MEANINGS[k][0] for k in keys if k in mapped or k in _MEANINGS}
    return "ID" in found and bool(found & {"TIME", "DATE"}), len(found)


def checked_map(columns: ColumnMap | None) -> dict[str, str | None]:
    """The user's `columns=`, with its keys in upper case."""
    if columns is None:
        return {}
    if not isinstance(columns, Mapping):
        raise OptionError("columns= maps standard names to the table's own, as in columns={'DV': 'LNDV'}.")
    for standard in columns:
        if str(standard).upper() not in STANDARD:
            raise OptionError(
                f"columns= has the key {standard!r}, which is not one of {', '.join(STANDARD)}. "
                "The standard name comes first, as in columns={'DV': 'LNDV'}."
            )
    return {standard.upper(): name if name is None else str(name) for standard, name in columns.items()}


def find(name: str, names: Sequence[str]) -> str | None:
    """The one of `names` that is `name`, exactly or else in another letter case."""
    if name in names:
        return name
    matches = [other for other in names if other.casefold() == name.casefold()]
    return matches[0] if len(matches) == 1 else None


def resolve(names: Sequence[str], columns: ColumnMap, source: str) -> dict[str, str]:
    """The table's own name for each standard column that it has."""
    listing = f"Its columns are {', '.join(names[:60])}."
    chosen: dict[str, str] = {}
    for standard, wanted in columns.items():
        if wanted is not None:
            match = find(wanted.strip(), names)
            if match is None:
                raise DataError(f"columns= takes {standard} from {wanted!r}, which is not in {source}. {listing}")
            chosen[standard] = match
    candidates: dict[str, list[tuple[int, str]]] = {}
    for name in names:
        standard, rank = _MEANINGS.get(key(name), ("", 0))
        if standard and standard not in columns and name not in chosen.values():
            candidates.setdefault(standard, []).append((0 if name == standard else rank, name))
    for standard, ranked in candidates.items():
        best = [name for rank, name in ranked if rank == min(ranked)[0]]
        if len(best) > 1:
            raise DataError(
                f"{' and '.join(best)} could each be {standard} in {source}. "
                f"Choose one, as in columns={{{standard!r}: {best[0]!r}}}."
            )
        chosen[standard] = best[0]
    if "TIME" not in chosen and "DATE" in chosen:
        chosen["TIME"] = chosen["DATE"]
    for standard in ("ID", "TIME"):
        if standard not in chosen:
            raise DataError(
                f"There is no {standard} column in {source}. {listing} "
                f"Add one, or name it with columns={{{standard!r}: 'its name'}}."
            )
    if "AMT" not in chosen and "AMT" not in columns:
        for name in names:
            if key(name).startswith(("AMT", "AMOUNT", "DOSE")) and name not in chosen.values():
                raise DataError(
                    f"There is no AMT column in {source}, but {name} may hold doses. "
                    f"Pass columns={{'AMT': {name!r}}} if it does, or columns={{'AMT': None}} if it does not."
                )
    return chosen


def meaning(name: str) -> str:
    """The standard column that `name` may stand for, or ""."""
    return _MEANINGS.get(key(name), ("", 0))[0]
