"""The one Numba function that Python calls. It is the same for every model, so it is compiled once and cached."""

import gc
import os
import shutil
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import numba

from pkfilter.filters.jobs import run_job
from pkfilter.filters.records import Anchors, Course, Machine, Output, Proposals, Tape
from pkfilter.kernels.cache import folder
from pkfilter.kernels.linking import OPTIONS
from pkfilter.kernels.views import viewed

_lock = threading.RLock()
_compiled: list[Any] = []


def run_jobs(first: int, last: int, jobs: Any, values: Any, programs: Any, shared: Any, own: Any) -> None:
    """Plain tuples come in because Numba recognises their types much faster than those of named ones."""
    lanes, inputs, cursor, ancestors, tape = viewed(own)
    course, anchors, proposals, out = viewed(shared)
    m = Machine(lanes, inputs, viewed(programs), cursor[0])
    for index in range(first, last):
        run_job(
            m,
            index,
            viewed(jobs),
            viewed(values),
            Course(*course),
            Tape(*tape),
            Anchors(*anchors),
            Proposals(*proposals),
            Output(*out),
            ancestors,
        )


def compiled_entry(arguments: tuple[Any, ...]) -> Any:
    """`run_jobs`, compiled for the types of `arguments`, which never change."""
    with _lock:
        if not _compiled:
            define = partial(numba.njit, tuple(map(numba.typeof, arguments)), **OPTIONS, no_cfunc_wrapper=True)
            _compiled.append(with_disk_cache("numba", lambda cache: define(cache=cache)(run_jobs)))
        return _compiled[0]


def with_disk_cache(name: str, compile: Callable[[bool], Any]) -> Any:
    """What `compile(cache)` makes, with Numba's cache in the folder `name` of ours.

    Numba notices changes to one file alone. Our own folder is named after all the code, so it serves instead.
    """
    with _lock:
        previous, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder() / name)  # type: ignore[attr-defined]
        collects = gc.isenabled()
        gc.disable()  # its passes over the compiler's objects take a sixth of the time
        try:
            # Where the folder cannot be written, Numba would use one of its own, which keeps outdated code.
            (folder() / name).mkdir(parents=True, exist_ok=True, mode=0o700)
            return compile(os.access(folder() / name, os.W_OK))
        except Exception:  # Numba's cache raises whatever a damaged file or a read-only folder makes it
            shutil.rmtree(folder() / name, ignore_errors=True)
            return compile(False)
        finally:
            numba.config.CACHE_DIR = previous  # type: ignore[attr-defined]
            if collects:
                gc.enable()
