"""The individual parameters of a ready-made model, with their random effects."""

from collections.abc import Iterable, Mapping
from typing import Any

from pkfilter.errors import OptionError
from pkfilter.model.builder import Model
from pkfilter.model.expression import Expr
from pkfilter.model.functions import exp, where
from pkfilter.model.laws import StudentT

_DIVISORS = ("v", "v2", "v3", "km", "mtt")  # the model has no meaning where one of these is 0
_OMEGA = 0.3


class Starts:
    """Declares parameters on a model, at the user's start values where there are some."""

    def __init__(self, model: Model, given: Mapping[str, float] | None) -> None:
        if not isinstance(given, Mapping | None):
            raise OptionError("start= maps parameter names to values, as in start={'cl': 3}.")
        self.model, self.given = model, dict(given or {})
        self.names: list[str] = []

    def value(self, name: str, default: float) -> float:
        self.names.append(name)
        return self.given.get(name, float(f"{default:.3g}"))

    def parameter(self, name: str, default: float, upper: float | None = None) -> Expr:
        lower = float(f"{1e-9 * default:.0e}") if name in _DIVISORS else 0
        return self.model.parameter(name, self.value(name, default), lower=lower, upper=upper)

    def check_all_used(self) -> None:
        if unknown := [str(name) for name in self.given if name not in self.names]:
            raise OptionError(f"start= names {', '.join(unknown)}, but can set only {', '.join(self.names)}.")


def chosen(option: str, given: str | Iterable[str] | None, known: Iterable[str]) -> list[str]:
    """The parameters that an option names, in the model's order."""
    names = [given] if isinstance(given, str) or not isinstance(given, Iterable | None) else list(given or ())
    if unknown := [repr(name) for name in names if name not in known]:
        raise OptionError(f"{option}= names {', '.join(unknown)}, but this model has {', '.join(known)}.")
    return [name for name in known if name in names]


def effect_law(starts: Starts, law: Any) -> StudentT | None:
    if law is None or isinstance(law, StudentT):
        return law
    if law not in ("normal", "student"):
        raise OptionError(f"law= is 'normal', 'student' or pk.StudentT(df=...), not {law!r}.")
    return StudentT(df=starts.parameter("df", 6)) if law == "student" else None


def individual_parameters(
    starts: Starts,
    typical: Mapping[str, float],
    varying: list[str],
    law: StudentT | None,
    correlated: bool,
    mixture: list[str],
) -> dict[str, Expr]:
    """Each of `typical` as parameter × exp(effect) × the ratio of its subgroup, as far as it has those."""
    m = starts.model
    sds = {name: starts.value(f"omega_{name}", _OMEGA) for name in varying}
    values = {
        name: m.lognormal(name, starts.value(name, value), sds[name], law)
        if name in sds and not correlated
        else starts.parameter(name, value)
        for name, value in typical.items()
    }
    if correlated:
        for name, effect in zip(sds, m.effects(sds, law=law), strict=True):
            values[name] = m.individual(name, values[name] * exp(effect))
    if mixture:
        share = starts.value("share_low", 0.3)
        low, _ = m.subgroups({"low": share, "high": 1 - share})
        for name in mixture:
            # A ratio below 1 for the first parameter keeps the two labels from swapping.
            is_first = name == mixture[0]
            ratio = m.parameter(f"{name}_ratio", starts.value(f"{name}_ratio", 0.5), 1e-6, 1 if is_first else None)
            values[name] = m.individual(name, values[name] * where(low, ratio, 1))
    return values
