"""Residuals of the conjugacy and eigenfunction equations, for vector fields and for data."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from deepkoop.analytic.arrays import find_finite_rows, get_scale
from deepkoop.analytic.differentiable_maps import DifferentiableMap
from deepkoop.exceptions import DataError
from deepkoop.matching.coordinate_map import compute_conjugacy_residuals
from deepkoop.numerics.tensors import Array, RowFunction, as_tensor
from deepkoop.systems import System
from deepkoop.systems.integrator import integrate_flow

# Correct results leave 1e-16 to 1e-10, from rounding and integration; wrong ones, about 1.
RESIDUAL_TOLERANCE = 1e-7
# Where every term of an equation vanishes, its error is relative to this fraction of the largest
# possible term.
MIN_TERM_FRACTION = 1e-6


@dataclass(frozen=True, eq=False)
class SampledSystem:
    """A system that is known only from data, with its fitted flow map over ``dt``, if any."""

    names: tuple[str, ...]
    dt: float
    flow_map: RowFunction | None = None


AnySystem: TypeAlias = System | SampledSystem


@np.errstate(all="ignore")
def compute_field_residuals(jacobians: Array, field: Array, expected: Array) -> Array:
    """Return each point's error in ``jacobians @ field = expected``, relative to its terms.

    Args:
        jacobians: (point, output, state).
        field: (point, state).
        expected: (point, output).
    """
    terms = jacobians * field[:, None]
    largest = np.abs(jacobians).max(axis=(1, 2)) * np.abs(field).max(axis=1)
    size = np.abs(terms).sum(axis=2) + np.abs(expected) + MIN_TERM_FRACTION * largest[:, None]
    size += np.finfo(float).tiny / RESIDUAL_TOLERANCE
    return np.asarray((np.abs(terms.sum(axis=2) - expected) / size).max(axis=1))


def advance_points(system: AnySystem, points: Array, dt: float) -> Array:
    """Advance (point, state) points by one time step."""
    if isinstance(system, System):
        return integrate_flow(system, points, dt)[0]
    if system.flow_map is None or not np.isclose(dt, system.dt, rtol=1e-6, atol=0):
        raise DataError(
            f"The map cannot be tested: its target is data without a flow map for dt={dt:.6g}. "
            "Sample all the data at one dt, or use dk.match on the source and the target."
        )
    return system.flow_map(as_tensor(points)).detach().numpy()


def compute_step_residuals(
    function: DifferentiableMap, target: AnySystem, states: Array, next_states: Array, dt: float
) -> Array:
    """Return each pair's ``|h(x_next) - F_target(h(x))|``, as a fraction of the mean step."""
    expected = advance_points(target, images := function(states), dt)
    if not (is_mapped := find_finite_rows(expected)).any():
        return np.full(len(states), np.nan)
    arrays = images, function(next_states), expected, get_scale(images[is_mapped])
    return compute_conjugacy_residuals(*map(as_tensor, arrays)).numpy()
