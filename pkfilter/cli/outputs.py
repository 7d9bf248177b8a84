"""What a command prints, and the files that it writes."""

import itertools
import json
import math
import os
import tempfile
from argparse import Namespace
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pkfilter.cli.inputs import model_path
from pkfilter.cli.main import say
from pkfilter.files import FileError, as_path, check_writable
from pkfilter.model.storage import plain_number
from pkfilter.report.tables import flat

NOT_CONVERGED = 3
_INPUTS = ("data", "design", "designs", "fit", "compare", "model", "fit_model")
_OUTPUTS = ("output", "report", "plot", "checkpoint")
_PICTURES = (".png", ".pdf", ".svg")


@dataclass(frozen=True)
class Outcome:
    """A result as text and as values for JSON. The text of a table is CSV, and is printed as it is."""

    text: str
    values: Mapping[str, Any]
    status: int = 0
    is_table: bool = False

    def as_json(self) -> str:
        return json.dumps(_plain(self.values), allow_nan=False, indent=1)


def _plain(value: Any) -> Any:
    """A frame becomes a list of rows, a missing value null, and an infinite one "inf" or "-inf"."""
    if isinstance(value, pd.DataFrame):
        value = flat(value).to_dict("records")
    if isinstance(value, Mapping | pd.Series):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return None if math.isnan(value) else plain_number(value)
    return value.item() if isinstance(value, np.generic) else str(value) if isinstance(value, Path) else value


def unused_name(stem: str, suffix: str) -> Path:
    """A path in the working folder that is not taken: study.pkfit, then study-2.pkfit."""
    names = (f"{stem}{f'-{number}' * (number > 1)}{suffix}" for number in itertools.count(1))
    return Path(next(name for name in names if not os.path.lexists(name)))


def check_outputs(args: Namespace) -> None:
    """Before any work: every output can be written, and none is an input or another output."""
    taken: list[tuple[Path, str]] = []
    for name in _INPUTS:
        value = vars(args).get(name) or []
        taken += [(model_path(path)[0], "an input") for path in ([value] if isinstance(value, str) else value)]
    for name in _OUTPUTS:
        if (value := vars(args).get(name)) is None:
            continue
        path = as_path(value)
        check_writable(path)
        for other, role in taken:
            if path.resolve() == other.resolve() or (path.exists() and other.exists() and path.samefile(other)):
                raise FileError(f"--{name} {path} is also {role} of this command. Choose another name.")
        if name == "plot" and path.suffix.lower() not in _PICTURES:
            raise FileError(f"--plot takes a name that ends in one of {', '.join(_PICTURES)}, not {path}.")
        taken.append((path, "another output"))


def keep(write: Callable[[Path], Any], path: str | Path) -> Path:
    """Writes finished work. If its place has gone bad in the meantime, it goes to a temporary folder instead."""
    target = as_path(path)
    try:
        write(target)
    except OSError as error:
        target = Path(tempfile.mkdtemp(prefix="pkfilter-")) / target.name
        say(f"warning: {error} Writing {target} instead.")
        write(target)
    return target
