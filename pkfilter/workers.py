"""Runs independent pieces of work: here, in local processes, or on the user's executor.

Work that takes its random numbers from its own item gives the same result in all three.
"""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, as_completed
from dataclasses import dataclass
from typing import Any, TypeVar

from threadpoolctl import threadpool_limits

from pkfilter.data.regimen import counted
from pkfilter.errors import OptionError
from pkfilter.filters.launch import resolve_threads
from pkfilter.progress import Progress

Item = TypeVar("Item")
Result = TypeVar("Result")

_START_SECONDS = 3.0  # what a new process takes to import the package and load the compiled code
_IDLE_SECONDS = 20  # local processes wait this long for more work
_CONNECT_SECONDS = 10
_THREADS = "PKFILTER_THREADS"


def run_all(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    *,
    executor: Executor | None = None,
    workers: int | None = None,
    title: str = "working",
    unit: str = "tasks",
) -> Iterator[tuple[int, Result]]:
    """Yields (index, function(item)) as each finishes. The function, the items and the results must pickle.

    With no `executor`, items run here until those left are worth starting `workers` processes, by default one a core.
    Elsewhere an item gets its share of the cores, which an explicit `threads=` overrides: so pass a user's `threads`
    as `workers`, and None to the likelihood. An exception in one item ends the work, and is raised here.
    """
    if executor is not None and not isinstance(executor, Executor):
        raise OptionError(
            f"executor= takes a concurrent.futures.Executor, not a {type(executor).__name__}. "
            "For a Dask client, pass client.get_executor()."
        )
    cores = resolve_threads(None) if workers is None else counted(workers, "workers=")
    numbered = list(enumerate(items))
    results = _locally(function, numbered, cores) if executor is None else _on(executor, function, numbered, 1)
    return _with_progress(results, Progress(title, unit, len(numbered)))


def _with_progress(results: Any, progress: Progress) -> Iterator[Any]:
    with progress, contextlib.closing(results):
        for result in results:
            progress.advance()
            yield result


def _locally(function: Callable[[Any], Any], numbered: list[tuple[int, Any]], cores: int) -> Iterator[tuple[int, Any]]:
    """The first item always runs here, so the model is compiled once and the processes find it in the cache."""
    spent = 0.0
    for done, (index, item) in enumerate(numbered):
        processes = min(cores, len(numbered) - done)
        if done and spent / done * (len(numbered) - done) * (1 - 1 / processes) > _START_SECONDS:
            yield from _in_processes(function, numbered[done:], processes, cores // processes)
            return
        began = time.monotonic()
        with _restoring_limits():
            result = _Task(function, item, cores)()
        # The first item may have waited for the compiler, so the second replaces its time.
        spent = (time.monotonic() - began) * (2 if done == 1 else 1) + (spent if done > 1 else 0)
        yield index, result


def _in_processes(
    function: Callable[[Any], Any], numbered: list[tuple[int, Any]], processes: int, threads: int
) -> Iterator[tuple[int, Any]]:
    """loky's processes do not import the user's script, which therefore needs no guard."""
    from loky import get_reusable_executor

    settings = {name: value for name, value in os.environ.items() if name.startswith("PKFILTER_")}
    pool = get_reusable_executor(
        processes, timeout=_IDLE_SECONDS, initializer=_serve, initargs=(os.getpid(),), env=settings
    )
    try:
        yield from _on(pool, function, numbered, threads, cancel=False)
    except BaseException:
        pool.shutdown(kill_workers=True)
        raise


def _serve(parent: int) -> None:
    """A local process leaves Ctrl-C to its parent, and does not outlive it."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


def _on(
    executor: Executor,
    function: Callable[[Any], Any],
    numbered: list[tuple[int, Any]],
    threads: int,
    cancel: bool = True,
) -> Iterator[tuple[int, Any]]:
    futures: dict[Future[Any], int] = {}
    with _restoring_limits():  # the executor may be this process's own threads
        try:
            for index, item in numbered:
                futures[executor.submit(_Task(function, item, threads))] = index
            for future in as_completed(futures):
                yield futures.pop(future), future.result()
        finally:
            for future in futures if cancel else ():
                future.cancel()


@dataclass(frozen=True, eq=False)
class _Task:
    """One item, on `threads` cores. It is a single object so that Dask does not look for a task graph in the item."""

    function: Callable[[Any], Any]
    item: Any
    threads: int

    def __call__(self) -> Any:
        os.environ[_THREADS] = str(self.threads)
        threadpool_limits(1)  # the matrices are small, and a sum split over BLAS threads rounds differently
        with Progress("", "", enabled=False):
            return self.function(self.item)


@contextlib.contextmanager
def _restoring_limits() -> Iterator[None]:
    """Undoes the limits that tasks set in the caller's own process."""
    before = os.environ.get(_THREADS)
    try:
        with threadpool_limits(1):
            yield
    finally:
        os.environ.pop(_THREADS, None)
        os.environ.update({} if before is None else {_THREADS: before})


@contextlib.contextmanager
def cluster(address: str | None) -> Iterator[Executor | None]:
    """An executor on the Dask scheduler at `address`, such as "tcp://127.0.0.1:8786". None stays local."""
    if address is None:
        yield None
        return
    try:
        from distributed import Client
    except ImportError as error:
        raise OptionError("A cluster needs Dask: in pkfilter's folder, pip install '.[dask]'.") from error
    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise OptionError(f"No Dask scheduler answers at {address!r}: {error}") from error
    with client:
        yield client.get_executor(pure=False)
