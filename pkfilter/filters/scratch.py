"""The memory that one thread works in."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pkfilter.filters.bridges import FIRST_TURN
from pkfilter.filters.grid import Floats
from pkfilter.filters.guide import FIRST_CHANGE, N_VECTORS
from pkfilter.filters.records import CURSOR, LINEAGES, Tape
from pkfilter.kernels.compiler import Compiled

_MOST_EVENTS = 2048
_MOST_KEPT = 2**20  # bytes; larger scratch goes with work beside which making it anew costs nothing


class Needs(NamedTuple):
    """The most of each that any job of a launch has."""

    effects: int
    particles: int
    linearises: int
    linearised_steps: int
    linearised_observations: int
    traced_steps: int
    epochs: int  # of a lineage that is kept


@dataclass(frozen=True, eq=False)
class Sizes:
    """The shapes of a thread's scratch arrays, with its cursor and its first inputs."""

    cursor: NDArray[Any]
    inputs: Floats
    n_inputs: int
    lanes: tuple[int, int]
    ancestors: tuple[int, int]
    tape: Tape
    _idle: list[tuple[Any, ...]] = field(default_factory=list)

    @contextlib.contextmanager
    def scratch(self) -> Iterator[tuple[Any, ...]]:
        """Lanes, inputs, cursor, ancestors and tape, for this thread alone. No job depends on what another left."""
        try:
            own = self._idle.pop()
        except IndexError:
            own = self._allocate()
        yield own
        if sum(array.nbytes for array in (*own[:-1], *own[-1])) <= _MOST_KEPT:
            self._idle.append(own)

    def _allocate(self) -> tuple[Any, ...]:
        # Rows start on cache lines, and an odd number of lines apart so that they do not evict each other.
        rows, stride = self.lanes[0], self.lanes[1] + 8
        memory = np.empty(rows * stride + 8)
        skip = -memory.__array_interface__["data"][0] % 64 // 8
        lanes, inputs = memory[skip : skip + rows * stride].reshape(rows, stride), np.zeros(self.n_inputs)
        inputs[: len(self.inputs)] = self.inputs
        return lanes, inputs, self.cursor.copy(), np.empty(self.ancestors, np.int32), tuple(map(np.zeros, self.tape))


@lru_cache(maxsize=32)
def plan_scratch(compiled: Compiled, needs: Needs, doses: int, steady_state: bool, width: int, draws: int) -> Sizes:
    """For lanes in multiples of `width`, with `draws` single paths in a pass."""
    layout, d, n = compiled.layout, needs.effects, compiled.layout.n_moments
    guided = layout.n_noises + layout.n_states if layout.n_noises else 0
    cursor = dict(layout._asdict(), width=width, per_pass=draws, effects=layout.n_rows, floors=layout.n_inputs)
    cursor |= {"offsets": layout.n_rows + d, "spare": layout.n_rows + 2 * d}
    cursor["events"] = cursor["spare"] + (n * (n + 5) + 2 if steady_state else 2)
    cursor["most_events"] = min(2 * doses + 2, _MOST_EVENTS)
    cursor["event_inputs"] = layout.n_inputs + layout.n_states + layout.n_blocks
    variables, segments = guided + d + 1, needs.linearised_steps * (guided > 0) + 1
    lanes = max(draws, needs.particles, 2 * variables - 1 if needs.linearises else 0)
    blocks = [len(block.names) for block in compiled.spec.blocks]
    return Sizes(
        cursor=np.array([tuple(cursor.get(name, 0) for name in CURSOR.names or ())], CURSOR),
        inputs=np.concatenate([np.zeros(layout.n_inputs), compiled.floors, blocks]),
        n_inputs=cursor["event_inputs"] + 2 * cursor["most_events"],
        lanes=(cursor["events"] + 3 * cursor["most_events"], -(-lanes // width) * width),
        ancestors=(needs.epochs + 1, max(needs.particles, LINEAGES) + 1),
        tape=Tape(
            jacobians=(segments, layout.n_states, variables),
            notes=(needs.linearised_observations * layout.n_features + 1, FIRST_CHANGE + variables),
            nominal=(2, segments, guided),
            guide=(segments, guided, variables),
            bridges=(segments, FIRST_TURN + 2 * layout.n_noises),
            own=(needs.traced_steps, layout.n_segment_rows, draws),
            square=(3, variables, variables),
            vectors=(N_VECTORS, max(variables + guided, layout.n_states)),
        ),
    )
