"""Where compiled programs and the filters keep their numbers.

`lanes[row, lane]` holds what differs between particles; `inputs[index]` holds what they share. The rows and inputs
below are the same for every model. The rest start at the offsets in a model's `Layout`.
"""

from typing import NamedTuple

# Rows of `lanes`.
(
    CLOCK,  # the time that the lane has reached
    NEXT_EVENT,  # the time at which its next pending dose lands or ends
    LOG_WEIGHT,  # the log density of the observations so far
    LOG_RATIO,  # the log density of its noise under the guide, less that under the model
    TEMPERED_RATIO,  # the same under the tempered guide
    LOG_ODDS,  # the same for its effects, under the proposal's fitted components and under their law
    WIDE_ODDS,  # the same under the wide component
    GUIDE,  # which it follows: 0 for none, 1 for the guide, 2 for the tempered one
    LOST,  # how often a live path in this lane became undefined
    TWIST,  # the log of the guide's look-ahead
    LAG,
    BIOAVAILABILITY,
    DURATION,
    RATE,
    STRIDE,  # the length of the next drift step to try
    FIRST_STATE,  # the states, then their peaks: with STRIDE, what resampling copies
) = range(16)

# Entries of `inputs`.
TIME, STEP, VALUE, LOWER, UPPER, TOLERANCE, GUIDE_LOG_SCALE, TEMPERED_LOG_SCALE, FIRST_GUIDE = range(9)

# Programs that every model has. One for each state's doses and two for each density follow.
INDIVIDUAL, INITIAL, FLOW, MOVE, KICK, STEER, STEER_EITHER, LOOK_AHEAD, FIRST_DOSING = range(9)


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
    # Rows
    inflows: int
    noises: int
    shifts: int  # the guide's linear terms for each noise and state, at the lane's effects; then the tempered ones
    normals: int  # the standard normal numbers behind the effects of the current occasion
    features: int  # value, slope and curvature of each feature of a density
    n_rows: int
    # Inputs
    values: int
    covariates: int
    n_inputs: int
    # Programs
    densities: int
