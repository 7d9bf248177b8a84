"""Progress on long work, on standard error. Short work and work inside other work show nothing."""

import contextvars
import os
import sys
import time
from types import TracebackType
from typing import Any, Self

_QUIET_SECONDS = 2.0
_busy = contextvars.ContextVar("busy", default=False)


class Progress:
    """A bar that appears once the work has taken two seconds. PKFILTER_PROGRESS=0 turns all bars off."""

    def __init__(self, title: str, unit: str, total: int | None = None, enabled: bool = True) -> None:
        self._title, self._unit, self._total, self._enabled = title, unit, total, enabled
        self._done, self._began = 0, time.monotonic()
        self._bar: Any = None

    def __enter__(self) -> Self:
        self._enabled &= not _busy.get() and os.environ.get("PKFILTER_PROGRESS") != "0"
        self._token = _busy.set(True)
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        _busy.reset(self._token)
        if self._bar is not None:
            self._bar.close()

    def extend(self, more: int) -> None:
        self._total = (self._total or 0) + more

    def advance(self, done: int = 1, note: str | None = None) -> None:
        self._done += done
        if self._bar is None and self._enabled and time.monotonic() - self._began > _QUIET_SECONDS:
            from tqdm import tqdm

            pause = 0.2 if sys.stderr.isatty() else 5.0
            self._bar = tqdm(
                desc=self._title, unit=f" {self._unit}", initial=self._done - done, leave=False, mininterval=pause
            )
        if self._bar is not None:
            self._bar.total = self._total
            if note:
                self._bar.set_postfix_str(note, refresh=False)
            self._bar.update(done)
