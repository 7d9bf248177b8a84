"""`pkfilter demo`: does the rate of absorption wander in the theophylline study?"""

from argparse import Namespace
from importlib.resources import files

import pkfilter as pk
from pkfilter.cli.inputs import likelihood_options, read_model
from pkfilter.cli.main import say
from pkfilter.cli.outputs import NOT_CONVERGED, Outcome, keep, unused_name
from pkfilter.cli.results import fit_values
from pkfilter.files import FileError, as_path, check_writable, write_text
from pkfilter.report.tables import csv_text

_FILES = {
    "data": "theophylline.csv",
    "model": "model.py",
    "fit": "wandering.pkfit",
    "constant_fit": "constant.pkfit",
    "report": "report.html",
}


def demo(args: Namespace) -> Outcome:
    folder = unused_name("pkfilter-demo", "") if args.folder is None else as_path(args.folder + "/demo").parent
    paths = {role: folder / name for role, name in _FILES.items()}
    if taken := [path for path in paths.values() if path.exists()]:
        raise FileError(f"{taken[0]} exists, and would be lost. Choose another --folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FileError(f"Cannot make the folder {folder}: {error.strerror}. Choose one with --folder.") from None
    check_writable(paths["report"])
    write_text(paths["data"], csv_text(pk.datasets.theophylline()))
    write_text(paths["model"], files(__package__).joinpath("demo_model.py").read_text("utf-8"))
    data, options = pk.read_data(paths["data"]), {"seed": 1} | likelihood_options(args)

    say("1/3 Fitting with no system noise. (The first run on a machine also compiles, for several seconds.)")
    constant = pk.fit(read_model(f"{paths['model']}:constant"), data, **options)
    model = read_model(str(paths["model"]))
    others = {"sigma = 0": pk.fit(model, data, fixed={"sigma": 0}, **options), "sigma = 0, ka by subject": constant}
    paths["constant_fit"] = keep(constant.save, paths["constant_fit"])
    say("2/3 Fitting an absorption rate that wanders.")
    wandering = pk.fit(model, data, **options)
    paths["fit"] = keep(wandering.save, paths["fit"])
    say("3/3 Checking the fit, and writing its report.")
    title = "Theophylline with a wandering absorption rate"
    comparison = pk.compare({"ka wanders": wandering, **others}, mcse=0.3)  # the fits are tens apart
    wandering.report(paths["report"], title=title, compare=comparison)

    shown = comparison[["parameters", "loglik", "mcse", "aic", "delta_aic"]].rename_axis(None)
    gain = shown["loglik"]["ka wanders"] - shown["loglik"]["sigma = 0, ka by subject"]
    verdict = (
        f"With as many parameters, a rate that wanders in time has a log-likelihood {abs(gain):.1f} "
        f"{'above' if gain > 0 else 'below'} one that differs\nonly between subjects. The residual SD goes from "
        f"{constant.params['add_sd']:.2f} to {wandering.params['add_sd']:.2f} mg/L."
    )
    following = f"Open {paths['report']}. Then try: pkfilter profile {paths['fit']} sigma"
    text = "\n\n".join([wandering.summary(), shown.to_string(float_format="{:.2f}".format), verdict, following])
    values = {"fit": fit_values(wandering), "constant_fit": fit_values(constant), "comparison": comparison}
    return Outcome(text, values | {"files": paths}, 0 if wandering.converged else NOT_CONVERGED)
