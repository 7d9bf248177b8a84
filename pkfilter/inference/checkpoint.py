"""Keeps a search's latest accepted values on disk, so that an interrupted fit can go on from them."""

from dataclasses import replace

from pkfilter.data.storage import plain_events
from pkfilter.files import FileError, PathLike, as_path, check_writable, digest, read_document, write_document
from pkfilter.filters.grid import Floats
from pkfilter.likelihood.problem import Problem
from pkfilter.model.storage import plain_number, to_plain
from pkfilter.model.values import resolve

FORMAT = 1


class Checkpoint:
    """An observer for `maximise`. `values` are those to start from: the file's if it exists, else the model's.

    A file that belongs to another model or other data is refused and left as it is. Starts and options may differ.
    """

    def __init__(self, path: PathLike, problem: Problem) -> None:
        check_writable(path)
        spec, self.path = problem.spec, as_path(path)
        unstarted = tuple(p if p.fixed else replace(p, value=0.0) for p in spec.parameters)
        self._names = spec.names
        self._identity = {
            "model": digest(to_plain(replace(spec, parameters=unstarted))),
            "data": digest(plain_events(problem.table)),
        }
        self.values = resolve(spec)
        if self.path.exists() and self.path.stat().st_size:
            with read_document(path, "checkpoint", FORMAT) as content:
                for part, other in (("model", "another model"), ("data", "other data")):
                    if content[part] != self._identity[part]:
                        raise FileError(f"The checkpoint {path} is from {other}. Delete it, or choose another name.")
                self.values = resolve(spec, {name: float(value) for name, value in content["values"].items()})

    def __call__(self, values: Floats) -> None:
        named = dict(zip(self._names, map(plain_number, values), strict=True))
        write_document(self.path, "checkpoint", FORMAT, {**self._identity, "values": named})
