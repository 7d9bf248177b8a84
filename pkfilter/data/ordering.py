"""The order in which rows apply."""

import numpy as np

from pkfilter.data.problems import Problems

_MEND = "Sort the subject's rows by time or, if a new occasion starts there, mark its first row with EVID 3 or 4."


def event_order(
    subject: np.ndarray, time: np.ndarray, evid: np.ndarray, endpoint: np.ndarray, problems: Problems
) -> np.ndarray:
    """Row numbers, grouped by subject and merged by time within each run of the clock; ties keep their order.

    A run ends where a reset sets the clock back. Within one, time may step back only from one kind of row to another:
    doses and resets, EVID 2 rows, and the samples of each `endpoint` (a code from -1).
    """
    order = np.argsort(subject, kind="stable")
    order = order[~np.isnan(time[order])]
    ordered, kinds = time[order], evid[order]
    new_subject = np.diff(subject[order], prepend=-1) != 0
    back = ~new_subject & (ordered < np.roll(ordered, 1))
    restart = back & (kinds >= 3)
    if not (back & ~restart).any():
        return order
    starts = new_subject | restart
    run = np.cumsum(starts) - 1
    kind = np.where(kinds == 0, endpoint[order].astype(np.int64) + 3, np.where(kinds == 2, 1, 0))
    by_kind = np.lexsort((kind, run))
    earlier, later = by_kind[:-1], by_kind[1:]
    # A dose that returns to the time of the last dose, after later rows, is a step back too.
    returns = (ordered[later] == ordered[earlier]) & back[later] & (kind[later] == 0)
    same_kind = (run[later] == run[earlier]) & (kind[later] == kind[earlier])
    bad = np.zeros(len(time), bool)
    bad[order[later[same_kind & ((ordered[later] < ordered[earlier]) | returns)]]] = True
    first = np.flatnonzero(starts)[run]
    bad[order[restart[first] & (ordered < ordered[first])]] = True
    problems.add(bad & problems.sound(), "Time runs backward with no reset", _MEND, time)
    return order[np.lexsort((ordered, run))]
