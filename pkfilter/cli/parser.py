"""The commands and their flags. Nothing heavy is imported here, so `--help` returns at once.

A flag's `dest` is the keyword of the Python call that it feeds, and is None unless the flag was given.
"""

import argparse
from typing import Any, NoReturn


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\nSee {self.prog} --help.\n")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print(f"pkfilter {version('pkfilter')}")
        parser.exit()


def _words(text: str) -> list[str]:
    return [] if text == "none" else text.replace(",", " ").split()


def _numbers(text: str) -> list[float]:
    try:
        return [float(word) for word in _words(text)]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected numbers such as 0.5,2,24, not {text!r}") from None


def _values(text: str) -> list[tuple[str, float]]:
    try:
        return [(name.strip(), float(value)) for name, value in (pair.rsplit("=", 1) for pair in text.split(","))]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected NAME=NUMBER, as in sigma=0.5, not {text!r}") from None


def _column(text: str) -> tuple[str, str | None]:
    usual, equals, own = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected STANDARD=YOURS, as in DV=LNDV, not {text!r}")
    return usual, own or None


def _flag(dest: str, metavar: str, help: str, type: Any = str, action: str = "store") -> dict[str, Any]:
    return {"dest": dest, "metavar": metavar, "help": help, "type": type, "action": action}


def _switch(dest: str, help: str) -> dict[str, Any]:
    return {"dest": dest, "help": help, "action": "store_const", "const": True}


READER = {
    "--column": _flag(
        "columns", "DV=LNDV", "your name for a standard column; DUR= says there is none", _column, "append"
    ),
    "--endpoint": _flag("endpoint", "DVID", "use only the samples of this endpoint"),
    "--lloq": _flag("lloq", "X", "the limit of quantification, where no LLOQ column gives it", float),
    "--missing": _flag("missing", "WORD", "a further word or number that means no value", str, "append"),
    "--decimal": _flag("decimal", "MARK", ". or , where the numbers do not show it"),
    "--date-order": _flag("date_order", "ORDER", "dmy, mdy, ymd or ydm, where the dates do not show it"),
    "--sheet": _flag("sheet", "NAME", "the worksheet of an .xlsx file"),
    "--encoding": _flag("encoding", "NAME", "of a text file, such as cp1252 (default: UTF-8)"),
}
MODEL = {
    "--model": _flag("model", "FILE", "a Python file (FILE.py or FILE.py:NAME), which is run; or a saved fit"),
    "--set": _flag("params", "NAME=X", "a parameter's value, or its start value in a fit", _values, "extend"),
}
READY_MADE = {
    "--compartments": _flag("compartments", "N", "1 (default), 2 or 3", int),
    "--absorption": _flag("absorption", "KIND", "iv (default), oral, lagged or transit"),
    "--transits": _flag("transits", "N", "the number of transit compartments (default 3)", int),
    "--elimination": _flag("elimination", "KIND", "linear (default) or saturable"),
    "--noise": _flag("noise", "KIND", "system noise: none (default), additive, proportional, clearance or absorption"),
    "--error": _flag("error", "KIND", "combined (default), additive, proportional, lognormal or student"),
    "--effects": _flag("effects", "cl,v", "the parameters that vary between subjects, or none", _words),
    "--law": _flag("law", "KIND", "of the effects: normal (default) or student"),
    "--correlated": _switch("correlated", "estimate the correlations of the effects"),
    "--mixture": _flag("mixture", "cl", "the parameters that differ between two subgroups", _words),
}
STEPS = {
    "--seed": _flag("seed", "N", "makes the run repeatable (default: a fresh one, which is shown)", int),
    "--dt": _flag("dt", "X", "the time step (default: chosen for you)", float),
    "--scheme": _flag("scheme", "KIND", "splitting (default) or euler"),
    "--threads": _flag("threads", "N", "default: every core", int),
}
DEVICE = {"--device": _flag("device", "NAME", "where the filters run: cpu or cuda")}
LIKELIHOOD = {
    **STEPS,
    **DEVICE,
    "--mcse": _flag("mcse", "X", "the Monte Carlo standard error wanted for the log-likelihood", float),
    "--filter": _flag("filter", "KIND", "auto (default), bootstrap or guided"),
    "--laplace": _switch("laplace", "use the Laplace approximation for the effects"),
    "--particles": _flag("particles", "N", "per draw (default: chosen for you)", int),
    "--draws": _flag("draws", "N", "per subject (default: chosen for you)", int),
}
WORKERS = {
    "--workers": _flag("workers", "N", "local processes for independent fits (default: one a core)", int),
    "--scheduler": _flag("scheduler", "ADDRESS", "a Dask scheduler to run them on instead"),
}
DOSE = {
    "--dose": _flag("amount", "X", "the amount of a dose at time 0", float),
    "--duration": _flag("duration", "X", "the length of its infusion", float),
    "--every": _flag("every", "X", "the time between doses", float),
    "--count": _flag("count", "N", "the number of doses", int),
    "--steady-state": _switch("steady_state", "the doses have been given for ever"),
}
DESIGN = {
    "--times": _flag("times", "1,4,24", "sampling times; repeat the flag to compare schedules", _numbers, "append"),
    "--subjects": _flag("subjects", "N", "default: 1", int),
    "--covariate": _flag("covariates", "WT=70", "a covariate's value for all of them", _values, "extend"),
    **DOSE,
}
FIX = {"--fix": _flag("fixed", "NAME=X", "hold a parameter at a value", _values, "extend")}
CHECKPOINT = {"--checkpoint": _flag("checkpoint", "FILE", "keep progress here, and go on from it if it exists")}
LEVEL = {"--level": _flag("level", "P", "of the intervals (default 0.95)", float)}
PLOT = {"--plot": _flag("plot", "FILE", "draw the result to a .png, .pdf or .svg file")}
ESTIMATION = {
    **FIX,
    "--se": _flag("se", "KIND", "standard errors: observed (default), sandwich or bootstrap"),
    "--starts": _flag("starts", "N", "search from this many start values", int),
    **CHECKPOINT,
}
# What the library's messages call each flag.
KEYWORDS = {flag["dest"]: name for group in (READER, READY_MADE, LIKELIHOOD, DOSE, FIX) for name, flag in group.items()}
KEYWORDS |= {"columns": "--column STANDARD=YOURS", "start": "--set"}

_REPEAT = {name: LIKELIHOOD[name] for name in ("--seed", "--threads", "--device")}
_DATA = ("data", None, "the event table: delimited text or .xlsx")
_FIT = ("fit", None, "a file written by pkfilter fit")
_INPUTS = {"model": MODEL, "a ready-made model, in place of --model": READY_MADE, "reading the data": READER}


def _output(help: str) -> dict[str, Any]:
    return {"-o --output": _flag("output", "FILE", help)}


def _replicates(default: int) -> dict[str, Any]:
    return {"--replicates": _flag("replicates", "N", f"copies of the study (default {default})", int)}


# For each command: what it does, its arguments, its own flags, and its further groups of flags.
_COMMANDS: dict[str, tuple[str, list[Any], dict[str, Any], dict[str, Any]]] = {
    "demo": (
        "fit a wandering absorption rate to the theophylline study, and write a report",
        [],
        {"--folder": _flag("folder", "FOLDER", "for its files (default: a new pkfilter-demo)"), **_REPEAT},
        {},
    ),
    "check": ("show the data, and a model if one is given, as they are understood", [_DATA], {}, _INPUTS),
    "loglik": ("compute the log-likelihood at given values", [_DATA], {}, {**_INPUTS, "computing": LIKELIHOOD}),
    "fit": (
        "estimate the parameters, and save the fit",
        [_DATA],
        {
            **_output("the saved fit (default: a new file named after the data)"),
            "--report": _flag("report", "FILE", "also write the HTML report"),
            **ESTIMATION,
        },
        {**_INPUTS, "computing": LIKELIHOOD | WORKERS},
    ),
    "profile": (
        "find profile-likelihood intervals",
        [_FIT, ("names", "*", 'parameters, or formulas such as "log(2) * v / cl" (default: every parameter)')],
        {**LEVEL, **_output("write the intervals as CSV"), **PLOT},
        {"computing": _REPEAT | WORKERS},
    ),
    "simulate": (
        "simulate a study as CSV",
        [("design", "?", "an event table (default: the schedule below, else the data of the fit in --model)")],
        {**_replicates(1), **_output("default: standard output")},
        {"a schedule": DESIGN, **_INPUTS, "computing": STEPS},
    ),
    "study": (
        "simulate and refit, to compare sampling schedules",
        [("designs", "*", "event tables (default: the schedules below, else the data of the fit in --model)")],
        {
            **_replicates(200),
            "--fit-model": _flag("fit_model", "FILE", "the model to fit, if it is not the one that simulates"),
            **(FIX | LEVEL | CHECKPOINT | _output("write every fit's estimates as CSV") | PLOT),
        },
        {"schedules": DESIGN, **_INPUTS, "computing": LIKELIHOOD | WORKERS},
    ),
    "report": (
        "write a fit's estimates and diagnostics as one HTML page",
        [_FIT],
        {
            **_output("default: a new file named after the fit"),
            "--profile": _flag("profiles", "NAME", "add this parameter's profile", str, "append"),
            "--compare": _flag("compare", "FIT", "add a comparison with this fit to the same data", str, "append"),
            "--title": _flag("title", "TEXT", "the page's heading"),
        },
        {"computing": _REPEAT},
    ),
}


def build_parser() -> argparse.ArgumentParser:
    about = "Mixed-effects pharmacokinetic models with system noise. Start with: pkfilter demo"
    parser = _Parser(prog="pkfilter", description=about, allow_abbrev=False)
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (purpose, arguments, own, groups) in _COMMANDS.items():
        description = f"{purpose[0].upper()}{purpose[1:]}."
        usage = " ".join(["%(prog)s", *(f"[{a.upper()}]" if n else a.upper() for a, n, _ in arguments), "[options]"])
        command = commands.add_parser(name, help=purpose, description=description, usage=usage, allow_abbrev=False)
        for argument, count, meaning in arguments:
            command.add_argument(argument, nargs=count, metavar=argument.upper(), help=meaning)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
        for title, flags in {"": own, **groups}.items():
            group = command.add_argument_group(title) if title else command
            for spellings, flag in flags.items():
                group.add_argument(*spellings.split(), **flag)
    return parser
