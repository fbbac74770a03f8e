"""Random points at which identities are tested."""

import numpy as np

from deepkoop.analytic.arrays import drop_nan_rows, find_finite_rows
from deepkoop.analytic.differentiable_maps import DifferentiableMap
from deepkoop.analytic.inputs import read_box
from deepkoop.exceptions import ArgumentError
from deepkoop.numerics.tensors import Array, Points
from deepkoop.systems import System, random_starts
from deepkoop.systems.integrator import integrate_flow

# An identity between smooth functions that holds at this many random points holds between them.
SAMPLE_COUNT, MIN_SAMPLES = 96, 8
CANDIDATE_COUNT = 2_048
# Powers of ten between which points are drawn without bounds: first typical sizes, then any.
EXPONENT_RANGES = ((-0.7, 0.5), (-6.0, 6.0))


def is_within(points: Array, box: Array | None) -> Array:
    """Return which (point, state) points are within (state, 2) bounds; all, without bounds."""
    if box is None:
        return np.ones(len(points), bool)
    return np.asarray(((box[:, 0] <= points) & (points <= box[:, 1])).all(axis=1))


def draw_offsets(dimension: int, exponents: tuple[float, float], count: int) -> Array:
    """Return (count, state) offsets in all directions, of sizes between two powers of ten."""
    random = np.random.default_rng(0)
    return random.normal(size=(count, dimension)) * 10 ** random.uniform(*exponents, (count, 1))


def sample_points(system: System, function: DifferentiableMap, box: Points | None = None) -> Array:
    """Return (point, state) random points at which a system and a cheap function are defined."""
    dimension = len(system.names)
    if box is None:
        batches = [draw_offsets(dimension, powers, CANDIDATE_COUNT) for powers in EXPONENT_RANGES]
    else:
        batches = [random_starts(read_box(box, dimension), CANDIDATE_COUNT)]
    for points in batches:
        outputs = (*function.compute_jet(points), system.field(points))
        is_defined = np.all([find_finite_rows(output) for output in outputs], axis=0)
        if is_defined.sum() >= MIN_SAMPLES:
            return np.asarray(points[is_defined][:SAMPLE_COUNT])
    hint = "Pass box=[[low, high], ...] around a region where both are defined."
    raise ArgumentError(f"The formulas or the equations are undefined almost everywhere. {hint}")


@np.errstate(all="ignore")
def sample_along_flow(system: System, points: Array, scale: Array) -> Array:
    """Move (point, state) points along the flow by up to half a local time scale either way."""
    speeds = np.abs(system.field(points) / scale).max(axis=1)
    rates = np.abs(system.jacobian(points) * scale / scale[:, None]).max(axis=(1, 2))
    times = np.random.default_rng(0).uniform(-0.5, 0.5, len(points)) / np.fmax(speeds, rates)
    return drop_nan_rows(integrate_flow(system, points, times)[0])
