"""The classes that `particles` is given. They draw from NumPy's global generator, as that package does."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from particles.distributions import ProbDist
from particles.state_space_models import Bootstrap, StateSpaceModel
from scipy.stats import randint, uniform

from pkfilter.filters.grid import Floats
from pkfilter.interop.subject import Subject
from pkfilter.model.values import resolve


@dataclass(kw_only=True)
class Distribution(ProbDist):
    """A law given by its log density and by what it makes of uniform numbers."""

    dim: int
    count: int  # the number of particles that it is conditioned on
    transform: Callable[[Floats], Floats]
    density: Callable[[Any], Floats]

    def ppf(self, u: Any) -> Floats:
        drawn = self.transform(np.reshape(u, (-1, self.dim)))
        return drawn.ravel() if self.dim == 1 else drawn

    def rvs(self, size: int | None = None) -> Floats:
        return self.ppf(uniform.rvs(size=(size or self.count, self.dim)))

    def logpdf(self, x: Any) -> Floats:
        return self.density(x)


class SubjectModel(StateSpaceModel):
    """`type(model)(**params)` is the same subject at other parameter values. Time t counts observations from 0."""

    template: ClassVar[Subject]

    def __init__(self, **params: float) -> None:
        spec = self.template.binding.spec
        self._subject = replace(self.template, values=resolve(spec, params))
        self.params = dict(zip(spec.names, self._subject.values.tolist(), strict=True))
        self.names = self.template.names
        table, rows = self.template.binding.table, self.template.rows
        self.data, self.times = table.dv[rows], table.time[rows]

    def PX0(self) -> Distribution:
        return self.PX(0, None)

    def PX(self, t: int, xp: Any) -> Distribution:
        subject, dim = self._subject, len(self.names)

        def step(u: Floats) -> Floats:
            return subject.step(t, xp, u, np.random.default_rng(randint.rvs(0, 2**31 - 1, size=4)))

        def density(x: Any) -> Floats:
            if not t:
                raise NotImplementedError("The first state can be drawn, but its density is not available.")
            return subject.log_transition(t, xp, x)

        return Distribution(dim=dim, count=max(np.size(xp) // dim, 1), transform=step, density=density)

    def PY(self, t: int, xp: Any, x: Any) -> Distribution:
        return Distribution(
            dim=1,
            count=np.size(x) // len(self.names),
            transform=lambda u: self._subject.observation_quantile(t, x, u[:, 0]),
            density=lambda y: self._subject.log_observation(t, x, y),
        )

    def bootstrap(self) -> Bootstrap:
        """The Feynman–Kac model of the bootstrap filter on the subject's data, for `particles.SMC(fk=...)`."""
        return Bootstrap(ssm=self, data=self.data)

    def frame(self, t: int, x: Any) -> pd.DataFrame:
        """A row for each of the particles `x` at observation `t`: every state, effect and individual parameter."""
        return self._subject.frame(t, x)
