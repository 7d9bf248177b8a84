"""Timings of the schedule tools, for idle cores: python -m tests.benchmarks.design_speed [information] [...]."""

import sys
import time
from concurrent.futures import Executor

import pkfilter as pk
from tests.cases import saturable

DESIGN = pk.Design([0.25, 0.5, 1, 2, 3.5, 5, 7, 9, 12, 24], pk.Dose(320), subjects=50)
CANDIDATES = [0.25, 0.5, 0.75, 1, 1.5, 2, 2.5, 3, 3.5, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 16, 18, 20, 22, 24]


def timed(function, *arguments, **options):
    """Seconds, and the result, once the model is compiled."""
    pk.information(saturable(), DESIGN, simulations=100, seed=0)
    began = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - began, result


def time_information():
    return timed(pk.information, saturable(), DESIGN, seed=1)


def time_optimize_design():
    design = DESIGN.with_times([0.5, 2, 5, 12, 24])
    return timed(pk.optimize_design, saturable(), design, candidates=CANDIDATES, seed=1)


class Stopwatch(Executor):
    """Passes tasks on, and keeps the time that each spent in its worker."""

    def __init__(self, executor):
        self.executor, self.seconds = executor, []

    def submit(self, task):
        def clocked():
            began = time.perf_counter()
            return task() | {"seconds": time.perf_counter() - began}

        future = self.executor.submit(clocked)
        future.add_done_callback(lambda done: self.seconds.append(done.result()["seconds"]))
        return future


def time_dispatch(replicates=200, workers=2):
    """A study on Dask workers on 127.0.0.1. Dispatch is all of their time that is not spent inside a replicate."""
    from distributed import Client

    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    with Client(n_workers=workers, threads_per_worker=1, **local) as client:
        executor = client.get_executor(pure=False)
        pk.study(saturable(), DESIGN, replicates=2 * workers, null={}, executor=executor, seed=0)
        watch = Stopwatch(executor)
        seconds = timed(pk.study, saturable(), DESIGN, replicates=replicates, null={}, executor=watch, seed=1)[0]
    share = 1 - sum(watch.seconds) / (workers * seconds)
    return seconds, f"{replicates} fits on {workers} workers; dispatch and idle time take {share:.1%}"


if __name__ == "__main__":
    timings = {"information": time_information, "optimize_design": time_optimize_design, "dispatch": time_dispatch}
    for name in sys.argv[1:] or timings:
        seconds, result = timings[name]()
        print(f"{name}: {seconds:.2f} s\n{result}\n", flush=True)
