"""What the filter kernels are given: jobs, their scratch space, and the arrays that they read and write.

Notation: a subject has `d` standard normal numbers u behind its effects, and `k` kicks, each with normal numbers ξ.
"""

from typing import Any, NamedTuple

import numpy as np

from pkfilter.kernels.layout import Layout

SLOTS = 16  # a proposal gives its components whole sixteenths of the draws
WIDE_SLOTS = 2
FITTED_SLOTS = SLOTS - WIDE_SLOTS - 1  # the last is the prior's
LINEAGES = 16  # paths kept from each resampled filter
LANES = 128  # draws in one pass, when each has a single path

# What a pass over the timeline does.
LINEARISE, TRACE, SAMPLE = range(3)
# Where a job's effects come from.
PROPOSED, GIVEN = range(2)
# The columns of a job's summary.
LAPLACE, LOST_PATHS, GAINS, N_SUMMARIES = range(4)  # all but the first are sums over the draws

JOB = np.dtype(
    [
        ("subject", "i8"),
        ("first", "i8"),  # its operations are first:last
        ("last", "i8"),
        ("d", "i8"),
        ("values", "i8"),  # its row of parameter values
        ("anchor", "i8"),  # its row of modes and frames, or −1 to leave the path unguided
        ("path", "i8"),  # where its anchor's noise starts
        ("terms", "i8"),  # where to write each kick's share of the Laplace determinant, or −1
        ("iterations", "i8"),  # the most Gauss–Newton steps; a job with no draws writes the result to its anchor
        ("precision", "f8"),  # the predicted gain at which they stop
        ("held", "i8"),  # whether they leave the effects where they are
        ("tolerance", "f8"),  # of the drift steps
        ("strength", "f8"),  # the power of the likelihood that the guide follows: 0 is the bootstrap filter
        ("traces", "i8"),  # the Gauss–Newton passes that give each single path a guide of its own
        ("proposal", "i8"),
        ("source", "i8"),  # PROPOSED or GIVEN
        ("paired", "i8"),  # whether single paths take scrambled Sobol points in antithetic pairs
        ("key", "u8"),
        ("start", "i8"),  # it makes the draws start:stop, in independent replicates of `size`
        ("stop", "i8"),
        ("size", "i8"),
        ("particles", "i8"),  # paths per draw; with more than one they are resampled
        ("replay", "i8"),  # follow stored lineages instead of resampling
        ("draws", "i8"),  # where draw 0 has its weight
        ("effects", "i8"),  # where draw 0 has its effects, or −1
        ("lineages", "i8"),  # where draw 0 has its lineages, or −1
        ("epochs", "i8"),  # the length of a lineage
        ("records", "i8"),  # where the first path has its records, or −1
        ("n_records", "i8"),
    ]
)

_COUNTERS = (
    "width",  # lanes are used in multiples of this
    "per_pass",  # the most single paths in one pass
    "count",  # lanes in use
    "stage",
    "context",
    "kick",
    "epoch",  # the number of chances to resample so far
    "fresh",  # whether there has been an observation since the last
    "n_notes",
    "n_events",
    "most_events",
    "block",  # the first draw of this pass
    "guided",  # whether the subject has a guide
    "has_own",  # whether each lane has its own
    "n_bridges",
    "side",  # which copy of the nominal path is the accepted one
    "effects",  # rows: u
    "offsets",  # rows: u less its nominal value
    "spare",  # rows: scratch
    "events",  # rows: pending doses
    "floors",  # inputs: Compiled.floors, then the size of each block of effects
    "event_inputs",  # inputs: the row that each pending dose adds to, and its period
)
CURSOR = np.dtype(
    [(name, "i8") for name in (*Layout._fields, *_COUNTERS)]
    + [("key", "u8"), ("earliest", "f8"), ("fraction", "f8"), ("objective", "f8")]
)


class Machine(NamedTuple):
    """One thread's registers. See `kernels.layout` for `lanes` and `inputs`."""

    lanes: Any
    inputs: Any
    programs: Any
    at: Any  # a CURSOR record


class Tape(NamedTuple):
    """One thread's Gaussian approximation. A segment runs from one kick to the next, in the variables (ξ, x, u)."""

    jacobians: Any  # [segment, state, variable]: of the state at its end
    notes: Any  # [feature of a density, column]: its segment, its slope and curvature, and its gradient
    nominal: Any  # [side, kick, (ξ, x)]
    guide: Any  # [kick, (ξ, x), variable + 1]: see `guide.backward`
    bridges: Any  # [kick, column]: see `bridges`
    own: Any  # [kick, row, lane]: see `kernels.guides`
    square: Any  # [3, variable + 1, variable + 1]: two matrices of the backward pass, and the frame of the effects
    vectors: Any  # [kind, variable]


class Course(NamedTuple):
    """The timeline with its time steps. An operation is reached in `steps` steps, each `growth` times the last."""

    operations: Any
    steps: Any
    growth: Any
    contexts: Any
    sobol: Any


class Anchors(NamedTuple):
    """The points that paths are linearised about, and the Gaussian approximations that result."""

    modes: Any  # [anchor, effect]
    widths: Any  # [anchor, effect]: of the finite differences
    paths: Any  # [kick, noise]
    frames: Any  # [anchor, effect, effect + 1]: the triangular root R of the precision, then the centre
    terms: Any


class Proposals(NamedTuple):
    """Mixtures of normal laws in the coordinates s = R (u − centre). Component 0 is always the prior."""

    slots: Any  # [proposal, slot]: its component
    shapes: Any  # [proposal, component, effect, effect + 1]: as a frame


class Output(NamedTuple):
    summaries: Any  # [job, column]
    log_weights: Any
    controls: Any  # the weights if the fitted proposal were the posterior; may be empty
    effects: Any  # [draw, effect]
    lineages: Any  # flat [draw, epoch, lineage]
    records: Any  # [path × record, (states, log weight, lost)]
