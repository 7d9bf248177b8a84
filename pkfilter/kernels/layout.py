"""Where compiled programs and the filters keep their numbers.

`lanes[row, lane]` holds what differs between particles; `inputs[index]` holds what they share. The rows and inputs
below are the same for every model. The rest start at the offsets in a model's `Layout`.
"""

from collections.abc import Sequence
from typing import NamedTuple

from pkfilter.model.expression import Expr, as_expr, leaf

# Rows of `lanes`.
(
    CLOCK,  # the time that the lane has reached
    NEXT_EVENT,  # the time at which its next pending dose lands or ends
    LOG_WEIGHT,  # the log density of the observations so far
    LOG_RATIO,  # the log density of its noise under the guide, less that under the model
    LOG_ODDS,  # the same for its effects, under the proposal's fitted components and under their law
    WIDE_ODDS,  # the same under the wide component
    LOG_INPUT,  # the part of LOG_WEIGHT that corrects for bending its normal numbers
    GUIDE,  # whether it follows the guide
    LOST,  # how often a live path in this lane became undefined
    TWIST,  # the log of the guide's look-ahead
    GAIN,  # the log density that its own guide expects to gain on the path that it was traced along
    DRAWN,  # a uniform number, which NORMAL makes a normal one
    LAG,
    BIOAVAILABILITY,
    DURATION,
    RATE,
    STRIDE,  # the length of the next drift step to try
    BRIDGE,  # the noise that the rest of the gap has yet to take up
    FIRST_STATE,  # the states, then their peaks: with the two rows above, what resampling copies
) = range(19)

# Entries of `inputs`. While NOMINAL is set, steering gives the likeliest noise.
TIME, STEP, VALUE, LOWER, UPPER, TOLERANCE, NOMINAL, FIRST_GUIDE = range(8)

# Programs that every model has. One for each state's doses and three for each density follow.
INDIVIDUAL, FLOW, INITIAL, MOVE, KICK = range(5)
TRACED = 3  # added to any of the last three, gives the program that also carries tangents
STEER, LOOK_AHEAD, STEER_OWN, LOOK_BACK, NORMAL, FIRST_DOSING = range(8, 14)
WEIGH, DESCRIBE, NOTE, PER_DENSITY = range(4)


class Variant(NamedTuple):
    """What, besides the model, decides its programs."""

    kalman: bool = False  # use a Kalman filter if the model allows one
    euler: bool = False
    censored: bool = False


class Layout(NamedTuple):
    """The sizes and offsets of one compiled model."""

    n_states: int
    n_moments: int  # the states, and after them the covariances of a Kalman filter
    n_noises: int  # normal numbers per kick
    n_features: int
    n_blocks: int
    n_covariates: int
    n_values: int  # parameters and subgroup indicators
    is_linear: int  # the flow is affine in the states
    is_adaptive: int  # the flow has an error, which the tolerance bounds
    is_euler: int
    has_steps: int
    has_random_start: int
    n_steering_rows: int  # see `guides.own_rows`; 0 where draws cannot have their own guides
    n_segment_rows: int
    # Rows
    inflows: int
    noises: int
    shifts: int  # the guide's linear terms for each noise and state, at the lane's effects
    own: int  # the lane's own guide
    normals: int  # the standard normal numbers behind the effects of the current occasion
    features: int  # a density's one-sidedness and skewness; then the value, slope and curvature of each feature
    n_rows: int
    # Inputs
    scales: int  # the size that each state reaches
    values: int
    covariates: int
    n_inputs: int
    # Programs
    densities: int


def row(index: int) -> Expr:
    return leaf("row", index)


def rows(first: int, count: int) -> list[Expr]:
    return [row(first + i) for i in range(count)]


def scalar(index: int) -> Expr:
    return leaf("input", index)


def stored(first: int, values: Sequence[Expr | float]) -> dict[int, Expr]:
    return {first + i: as_expr(value) for i, value in enumerate(values)}
