"""`compartment_model`: the usual pharmacokinetic models in one call."""

import math
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from pkfilter.data.doses import is_dose
from pkfilter.data.reader import DataSource, read_data
from pkfilter.data.regimen import counted
from pkfilter.data.table import EventTable
from pkfilter.errors import DataError, ModelError, OptionError
from pkfilter.library.parameters import Starts, chosen, effect_law, individual_parameters
from pkfilter.library.pooled import Scales, pooled_scales
from pkfilter.model.builder import Model
from pkfilter.model.expression import Expr, Term
from pkfilter.model.functions import exp, sqrt
from pkfilter.model.laws import Law, LogNormal, Normal, StudentT

_CHOICES = {
    "absorption": ("iv", "first_order", "lagged", "transit"),
    "elimination": ("linear", "saturable"),
    "noise": ("none", "additive", "proportional", "clearance", "absorption"),
    "error": ("additive", "proportional", "combined", "lognormal", "student"),
}
_VARYING = ("ka", "mtt", "cl", "vmax", "v")


def compartment_model(
    compartments: int = 1,
    absorption: str = "iv",
    *,
    elimination: str = "linear",
    noise: str | None = "none",
    error: str = "combined",
    transits: int | None = None,
    effects: str | Iterable[str] | None = None,
    law: str | StudentT | None = "normal",
    correlated: bool = False,
    mixture: str | Iterable[str] | None = None,
    lloq: float | str | None = None,
    data: DataSource | None = None,
    start: Mapping[str, float] | None = None,
) -> Model:
    """A mammillary model whose endpoint "conc" is the concentration in the central compartment.

    States are numbered as in NONMEM: the depot if there is one, the central compartment, then the peripheral ones.

    Args:
        compartments: 1, 2 or 3.
        absorption: "iv", "first_order", "lagged" or "transit".
        elimination: "linear" or "saturable".
        noise: The system noise: "none", "additive" or "proportional" on the central amount, or an Ornstein-Uhlenbeck
            process on the log of "clearance" or of the rate of "absorption".
        error: "additive", "proportional", "combined", "lognormal" or "student" (combined, with heavy tails).
        transits: The number of transit compartments after the depot; 3 by default.
        effects: The parameters that vary between subjects. By default, those of ka, mtt, cl, vmax and v in the model.
        law: The effects' law: "normal", "student" (which estimates df) or `pk.StudentT(df=4)`.
        correlated: Whether the effects form one correlated block.
        mixture: Parameters that differ between two subgroups.
        lloq: The limit, or its column, below which simulations are censored.
        data: An event table to take start values from.
        start: Start values by name, which override the others.
    """
    absorption, elimination = _choice("absorption", absorption), _choice("elimination", elimination)
    noise, error = _choice("noise", noise), _choice("error", error)
    if counted(compartments, "compartments") > 3:
        raise OptionError(f"compartments is 1, 2 or 3, not {compartments}. Build larger models with pk.Model.")
    if transits is not None and absorption != "transit":
        raise OptionError("transits= needs absorption='transit'.")
    chain = counted(3 if transits is None else transits, "transits=") if absorption == "transit" else 0
    _check_pairing(absorption, noise, error)
    scales = Scales()
    if data is not None:
        table = read_data(data)
        _check_support(table, error)
        _check_route(table, absorption)
        scales = pooled_scales(table, oral=absorption != "iv")

    m = Model()
    starts = Starts(m, start)
    typical = _typical_values(scales, compartments, absorption, elimination)
    varying = [name for name in typical if name in _VARYING] if effects is None else chosen("effects", effects, typical)
    if correlated and len(varying) < 2:
        raise OptionError("correlated=True needs at least two parameters in effects=.")
    if not varying and law not in (None, "normal"):
        raise OptionError("law= is the law of the effects, but effects= is empty.")
    grouped = chosen("mixture", mixture, typical)
    p = individual_parameters(starts, typical, varying, effect_law(starts, law), correlated, grouped)
    conc = _add_states(starts, scales, p, chain, noise)
    m.observe("conc", _error_law(starts, scales, conc, error), lloq=lloq)
    starts.check_all_used()
    return m


def _choice(option: str, value: Any) -> str:
    word = str(value).lower().replace("-", "_").replace(" ", "_")
    word = {"oral": "first_order", "log_normal": "lognormal", "michaelis_menten": "saturable"}.get(word, word)
    if word not in _CHOICES[option]:
        raise OptionError(f"{option}= is one of {', '.join(map(repr, _CHOICES[option]))}, not {value!r}.")
    return word


def _check_pairing(absorption: str, noise: str, error: str) -> None:
    if noise == "absorption" and absorption == "iv":
        raise ModelError(
            "An intravenous model has no absorption to put noise on. Choose another absorption= or noise=."
        )
    if noise == "additive" and error == "lognormal":
        raise ModelError(
            "Additive system noise can make the concentration negative, where a log-normal error has no meaning. "
            "Use noise='proportional', or error='combined'."
        )


def _check_support(table: EventTable, error: str) -> None:
    impossible = np.flatnonzero(table.observed & (table.dv <= 0) & (table.cens >= 0))
    if error == "lognormal" and len(impossible) and len(table.dvid.categories) < 2:
        raise DataError(
            f"A log-normal error cannot give DV = {table.dv[impossible[0]]:g} ({table.where(impossible[0])}; "
            f"{len(impossible)} such in all). Mark these samples as BLQ with their limit, or use error='combined'."
        )


def _check_route(table: EventTable, absorption: str) -> None:
    """The model ignores CMT on a sample, so oral data would otherwise pass for intravenous ones."""
    boluses = is_dose(table.evid) & (table.rate == 0) & (table.dur == 0)
    if absorption == "iv" and (table.cmt[boluses] == "1").any() and (table.cmt[table.observed] == "2").any():
        warnings.warn(
            "Doses have CMT 1 and samples CMT 2, as in an oral study, but this model is intravenous. "
            "If the drug is absorbed, choose the absorption 'oral'.",
            stacklevel=3,
        )


def _typical_values(scales: Scales, compartments: int, absorption: str, elimination: str) -> dict[str, float]:
    values = {}
    if absorption == "transit":
        values["mtt"] = 1 / scales.absorption
    elif absorption != "iv":
        values["ka"] = scales.absorption
    if absorption == "lagged":
        # Before the first measurable sample, so that no error law finds that sample impossible at the start.
        values["lag"] = min(scales.first_sample / 2, 0.25 / scales.absorption)
    clearance = scales.elimination * scales.volume
    if elimination == "linear":
        values["cl"] = clearance
    else:  # the same clearance at the median concentration, a third of the way to saturation
        values |= {"vmax": 3 * clearance * scales.concentration, "km": 2 * scales.concentration}
    values["v"] = scales.volume / compartments
    for number in range(2, compartments + 1):
        values |= {f"q{number}": clearance / 8 ** (number - 2), f"v{number}": scales.volume / compartments}
    return values


def _add_states(starts: Starts, scales: Scales, p: Mapping[str, Expr], chain: int, noise: str) -> Expr:
    """Declare the states and their equations, and return the central concentration."""
    m = starts.model
    absorbing = [m.state("depot")] if "ka" in p or "mtt" in p else []
    central = m.state("central")
    peripherals = {number: m.state(f"peripheral{number}") for number in (2, 3) if f"v{number}" in p}
    absorbing += [m.state(f"transit{number}") for number in range(1, chain + 1)]
    conc = central / p["v"]

    factors: dict[str, Term] = {"clearance": 1, "absorption": 1}
    diffusion: Term = 0
    if noise in factors:
        rate = scales.elimination if noise == "clearance" else scales.absorption
        wander, theta = m.state("wander"), starts.parameter("theta", rate)
        m.sde(wander, drift=-theta * wander, diffusion=starts.parameter("sigma", 0.3 * math.sqrt(2 * rate)))
        factors[noise] = exp(wander)
    elif noise != "none":
        size = 0.2 * math.sqrt(scales.elimination)  # a change of about 20% within one time constant
        diffusion = (
            starts.parameter("sigma", size) * central
            if noise == "proportional"
            else starts.parameter("sigma", size * scales.concentration * scales.volume / 2)
        )

    inflow: Term = 0
    for state in absorbing:
        outflow = ((chain + 1) / p["mtt"] if chain else p["ka"]) * factors["absorption"] * state
        m.sde(state, drift=inflow - outflow)
        inflow = outflow
    if "lag" in p:
        m.dosing(absorbing[0], lag=p["lag"])
    for number, state in peripherals.items():
        exchange = p[f"q{number}"] * (conc - state / p[f"v{number}"])
        m.sde(state, drift=exchange)
        inflow = inflow - exchange
    # Additive noise can take the concentration to -km; with its absolute value the saturable term has no pole there.
    clearance = p["cl"] if "cl" in p else p["vmax"] / (p["km"] + (abs(conc) if noise == "additive" else conc))
    m.sde(central, drift=inflow - clearance * factors["clearance"] * conc, diffusion=diffusion)
    return conc


def _error_law(starts: Starts, scales: Scales, conc: Expr, error: str) -> Law:
    if error == "lognormal":
        return LogNormal(conc, sd=starts.parameter("log_sd", 0.2))
    if error == "additive":
        return Normal(conc, sd=starts.parameter("add_sd", 0.2 * scales.concentration))
    if error == "proportional":
        return Normal(conc, sd=starts.parameter("prop_sd", 0.2) * conc)
    add_sd, prop_sd = starts.parameter("add_sd", 0.2 * scales.low_concentration), starts.parameter("prop_sd", 0.15)
    sd = sqrt(add_sd**2 + (prop_sd * conc) ** 2)
    return Normal(conc, sd=sd) if error == "combined" else StudentT(conc, sd=sd, df=starts.parameter("error_df", 6))
