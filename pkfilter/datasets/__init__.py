"""Two real studies, as event tables. NOTICE.md in this folder gives their credit and licence."""

from importlib.resources import files

import numpy as np
import pandas as pd

__all__ = ["phenobarbital", "theophylline"]


def theophylline(time_zero: bool = False) -> pd.DataFrame:
    """Twelve subjects after one oral dose: TIME in h, DV in mg/L, AMT in mg and WT in kg.

    Doses have CMT 1 (the gut) and samples CMT 2. The samples at time zero, which a model that starts empty cannot
    explain, are left out unless `time_zero` is true; they then come before the dose.

    From a study by Robert Upton, reported by Boeckmann, Sheiner and Beal (1994); R's `datasets::Theoph`.
    """
    study = _load("theoph.csv")
    samples = study if time_zero else study[study["Time"] > 0]
    first = study.drop_duplicates("Subject")
    doses = first.assign(Time=0.0, conc=np.nan, dose=(first["Dose"] * first["Wt"]).round(6))
    rows = pd.concat([samples, doses]).sort_values(["Subject", "Time"], kind="stable", ignore_index=True)
    table = _events(rows, rows["Time"])
    return table.assign(CMT=2 - table["EVID"], WT=rows["Wt"])


def phenobarbital() -> pd.DataFrame:
    """59 newborn infants with repeated intravenous doses and one to six samples each.

    TIME is in h, WGT is the birth weight in kg and APGR the five-minute Apgar score.

    From Grasela and Donn (1985); R's `nlme::Phenobarb`.
    """
    study = _load("phenobarb.csv")
    return _events(study, study["time"]).assign(WGT=study["Wt"], APGR=study["Apgar"])


def _load(name: str) -> pd.DataFrame:
    with files(__name__).joinpath(name).open("rb") as file:
        return pd.read_csv(file)


def _events(rows: pd.DataFrame, time: pd.Series) -> pd.DataFrame:
    dosed = rows["dose"].notna().astype(np.int64)
    columns = {
        "ID": rows["Subject"],
        "TIME": time,
        "DV": rows["conc"],
        "AMT": rows["dose"],
        "EVID": dosed,
        "MDV": dosed,
    }
    return pd.DataFrame(columns)
