"""`to_particles`."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import numpy as np

from pkfilter.data.binding import Binding
from pkfilter.data.reader import read_data
from pkfilter.data.timeline import build_timeline
from pkfilter.errors import DataError, OptionError
from pkfilter.filters.grid import even_grid
from pkfilter.filters.launch import Launcher
from pkfilter.filters.population import check_given
from pkfilter.filters.simulation import path_launcher
from pkfilter.interop.stepper import Stepper
from pkfilter.interop.subject import Subject
from pkfilter.kernels.compiler import compile_model
from pkfilter.kernels.layout import Variant
from pkfilter.model.expression import leaf
from pkfilter.model.laws import Law
from pkfilter.model.spec import Spec, as_spec
from pkfilter.model.values import resolve, with_values


def to_particles(
    model: Any,
    data: Any,
    subject: Any,
    params: Mapping[str, float] | None = None,
    *,
    given: Mapping[str, float] | None = None,
    dt: float | None = None,
    scheme: str = "splitting",
) -> Any:
    """The subject with the ID `subject`, as a `particles.state_space_models.StateSpaceModel`.

    Its `data` are the observations, and `bootstrap()` is the Feynman–Kac model on them. Effects and subgroups are drawn
    with the first state, so a filter's `logLt` estimates the subject's share of `pk.loglik`; `given` holds some of them
    instead. The model's type takes parameter values as keywords, and serves as the `ssm_cls` of PMMH.
    """
    spec, table = with_values(as_spec(model), params), read_data(data)
    labels = [str(label) for label in table.subjects]
    if subject not in table.subjects and str(subject) not in labels:
        raise DataError(
            f"There is no subject {subject!r}. The IDs are {', '.join(labels[:10])}{', …' * (len(labels) > 10)}."
        )
    table = table.take([table.subjects.get_loc(subject) if subject in table.subjects else labels.index(str(subject))])
    if not table.n_observations:
        raise DataError(f"Subject {subject} has no observations, so there is nothing to filter.")
    if find_spec("particles") is None:
        raise OptionError("to_particles needs the package particles: pip install particles.")
    from pkfilter.interop.state_space import SubjectModel

    binding, values = Binding(spec, table), resolve(spec)
    gaussian = compile_model(spec, Variant(kalman=True))
    if gaussian.is_kalman and scheme == "splitting":
        timeline = build_timeline(binding, False, np.ones(len(table), bool))
        launcher = Launcher(gaussian, even_grid(timeline, gaussian.layout, 1e-9), 1)
    else:
        launcher = path_launcher(binding, values, dt, scheme, 1)
    template = Subject(Stepper(launcher, _random_states(spec)), values, check_given(spec, given))
    return type("SubjectModel", (SubjectModel,), {"template": template})()


def _random_states(spec: Spec) -> list[int]:
    """The states that system noise or a random start reaches. The others follow from the effects."""
    random = {i for i, state in enumerate(spec.states) if state.diffusion or isinstance(state.initial, Law)}
    for _ in spec.states:
        symbols = {leaf("state", spec.states[i].name) for i in random}
        random |= {i for i, state in enumerate(spec.states) if state.drift.leaves & symbols}
    return sorted(random)
