"""The method of characteristics: ``g = values(foot) * exp(rate * time)`` from a transverse set."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import sympy
from scipy.optimize import least_squares

from deepkoop.analytic.arrays import find_finite_rows, get_scale
from deepkoop.analytic.crossings import LevelSetCrossing, SectionCrossing, SurfaceCrossing
from deepkoop.analytic.differentiable_maps import CallableMap, ComposedMap, DifferentiableMap, Jet
from deepkoop.analytic.domains import describe_region
from deepkoop.analytic.eigenfunction import Eigenfunction, verify_eigenfunction
from deepkoop.analytic.formatting import format_point
from deepkoop.analytic.formulas import SymbolicMap
from deepkoop.analytic.inputs import check_system, read_box, read_formulas, read_rate
from deepkoop.analytic.level_sets import LevelSet
from deepkoop.analytic.sampling import MIN_SAMPLES, is_within, sample_along_flow, sample_points
from deepkoop.exceptions import ArgumentError
from deepkoop.numerics.tensors import Array, ArrayOrTensor, NestedList, Points
from deepkoop.systems import System
from deepkoop.systems.expressions import format_expression

# Newton steps onto the surface, and the length in standard deviations of a converged one.
PROJECTION_STEPS, PROJECTION_TOLERANCE = 40, 1e-12
# A trajectory that meets the surface at a smaller angle is tangent, up to the error of the search.
MIN_CROSSING_ANGLE = 1e-6
# A point below this fraction of the median speed on the surface is an equilibrium, and is ignored.
MIN_RELATIVE_SPEED = 1e-4
# Initial guesses for a tangency, and integration steps within which a second crossing is sought.
TANGENCY_SEARCHES, MAX_RETURN_STEPS = 6, 400


@dataclass(frozen=True, eq=False)
class TransverseSet:
    """A surface that each trajectory crosses at most once, as returned by ``transverse_set``.

    Attributes:
        system: The equations.
        crossing: Maps a point to the time since its crossing, and the crossing point.
        description: The surface's equation.
        samples: (point, state) points on trajectories that cross it.

    Example:
        >>> import deepkoop as dk
        >>> dk.transverse_set(dk.System({"x": "1", "y": "0"}), "x = 0")
        TransverseSet(x = 0)
    """

    system: System
    crossing: SectionCrossing
    description: str
    samples: Array

    @property
    def domain(self) -> str:
        """A description of where ``time`` and ``foot`` are defined."""
        bounds = " within the bounds" * (getattr(self.crossing, "box", None) is not None)
        return f"on the trajectories that cross {self.description}{bounds}"

    def time(self, points: ArrayOrTensor | NestedList) -> ArrayOrTensor:
        """Map (..., state) points to the (...,) time since they crossed; NaN if they never do."""
        return self.crossing.map_points(points, len(self.system.names))[..., 0]

    def foot(self, points: ArrayOrTensor | NestedList) -> ArrayOrTensor:
        """Map (..., state) points to the (..., state) points at which their trajectories cross."""
        return self.crossing.map_points(points, len(self.system.names))[..., 1:]

    def __repr__(self) -> str:
        return f"TransverseSet({self.description})"


@dataclass(frozen=True, eq=False)
class PropagatedEigenfunction(DifferentiableMap):
    """Maps a ``SectionCrossing``'s (time, foot) rows to ``values(foot) * exp(rate * time)``."""

    values: DifferentiableMap
    rate: complex

    @np.errstate(all="ignore")
    def __call__(self, points: Array) -> Array:
        return np.asarray(self.values(points[:, 1:]) * np.exp(self.rate * points[:, :1]))

    @np.errstate(all="ignore")
    def compute_jet(self, points: Array) -> Jet:
        values, jacobians = self.values.compute_jet(points[:, 1:])
        jacobians = np.concatenate([self.rate * values[..., None], jacobians], axis=2)
        growth = np.exp(self.rate * points[:, :1])
        return values * growth, jacobians * growth[..., None]


def transverse_set(
    system: System, on: str | sympy.Expr | LevelSet, *, box: Points | None = None
) -> TransverseSet:
    """Return a surface, after a numerical search for tangencies and second crossings.

    Args:
        system: The equations.
        on: An equation such as ``"x**2 + y**2 = 1"``, or a level set of an eigenfunction.
        box: (state, 2) bounds on an equation's surface and on its trajectories.

    Returns:
        The set, which gives each point's ``time`` since the crossing and its ``foot``.

    Raises:
        ArgumentError: No point of the set is found, or it is not transverse to the flow.

    Example:
        >>> import deepkoop as dk
        >>> line = dk.transverse_set(dk.System({"x": "1", "y": "0"}), "x = 0")
        >>> line.time([[2.0, 1.0]]).round(6)
        array([2.])
    """
    dimension = len(check_system(system).names)
    if isinstance(on, LevelSet):
        g, description = on.eigenfunction, f"|g| = {on.level:.6g}"
        _check_same_system(system, g.system, box)
        if not g.rate.real:
            _raise_not_transverse(description, "it is invariant, since the eigenvalue is imaginary")
        level_crossing = LevelSetCrossing(system, g.function, g.rate.real, on.level)
        return TransverseSet(system, level_crossing, description, g.samples)
    text = format_expression(on).replace("==", "=")
    left, _, right = text.partition("=")
    surface = read_formulas(system, f"({left}) - ({right or 0})")
    description = text if right else f"{text} = 0"
    bounds = None if box is None else read_box(box, dimension)
    samples = sample_points(system, surface, box)
    feet = _project_points(surface, samples, scale := get_scale(samples))
    feet = feet[find_finite_rows(system.field(feet)) & is_within(feet, bounds)]
    if len(feet) < MIN_SAMPLES:
        raise ArgumentError(f"No points of {description} were found. Pass a `box` that it crosses.")
    if (point := _find_tangency(system, surface, feet, scale, bounds)) is not None:
        _raise_not_transverse(description, f"the flow is tangent to it at {format_point(point)}")
    crossing = SurfaceCrossing(system, surface, float(np.abs(feet).max() or scale.max()), bounds)
    times = crossing.compute_times(feet[: 4 * MIN_SAMPLES], skip_start=True, steps=MAX_RETURN_STEPS)
    if np.isfinite(times).any():
        start = format_point(feet[np.isfinite(times).argmax()])
        _raise_not_transverse(description, f"the trajectory through {start} crosses it again")
    return TransverseSet(system, crossing, description, sample_along_flow(system, feet, scale))


def characteristics(
    system: System,
    rate: complex | str,
    *,
    on: str | sympy.Expr | LevelSet | TransverseSet,
    values: str | float | sympy.Expr | Callable[[Array], Any] = 1,
    box: Points | None = None,
) -> Eigenfunction:
    """Find the eigenfunction that has given values on a transverse set.

    It is ``g(x) = values(foot(x)) * exp(rate * time(x))`` (Bollt et al. 2018, Appendix B.2).

    Args:
        system: The equations.
        rate: The continuous-time eigenvalue, real or complex.
        on: The set, or what ``transverse_set`` takes.
        values: A formula in the states, or a function from (point, state) to (point,) arrays.
        box: As for ``transverse_set``.

    Returns:
        The eigenfunction, on the trajectories that cross the set.

    Raises:
        ArgumentError: The set is not transverse, or belongs to another system.

    Example:
        >>> import deepkoop as dk
        >>> g = dk.characteristics(dk.System({"x": "x", "y": "0"}), 2, on="x = 1")
        >>> g([[3.0, 0.0]]).round(6)
        array([9.])
    """
    value = complex(read_rate(rate))
    if isinstance(on, TransverseSet):
        _check_same_system(check_system(system), on.system, box)
    surface = on if isinstance(on, TransverseSet) else transverse_set(system, on, box=box)
    if callable(values) and not isinstance(values, sympy.Expr):
        initial_values: DifferentiableMap = CallableMap(values, get_scale(surface.samples))
    else:
        initial_values = read_formulas(system, values)
    propagation = PropagatedEigenfunction(initial_values, value if value.imag else value.real)
    function, domain = ComposedMap((surface.crossing, propagation)), describe_region(surface.domain)
    return verify_eigenfunction(system, value, function, surface.samples, "characteristics", domain)


def _check_same_system(system: System, other: object, box: Points | None) -> None:
    if not isinstance(other, System) or other.expressions != system.expressions or box is not None:
        raise ArgumentError(
            "An existing set in `on` must come from the same equations as `system`, and takes no "
            "`box`. Build the set again from `system`, and pass `box` there."
        )


def _raise_not_transverse(description: str, cause: str) -> NoReturn:
    hint = "Choose another set in `on`, or a `box` that selects a part of it."
    raise ArgumentError(f"The set {description} is not transverse to the flow: {cause}. {hint}")


@np.errstate(all="ignore")
def _project_points(surface: SymbolicMap, points: Array, scale: Array) -> Array:
    """Project points onto ``surface = 0`` by Newton's method; NaN rows where it fails."""
    for _ in range(PROJECTION_STEPS):
        values, jacobians = surface.compute_jet(points)
        normals = jacobians[:, 0] * scale
        steps = values * normals / np.square(normals).sum(axis=1, keepdims=True)
        points = points - steps * scale
    return np.where(np.abs(steps).max(axis=1, keepdims=True) < PROJECTION_TOLERANCE, points, np.nan)


@np.errstate(all="ignore")
def _find_tangency(
    system: System, surface: SymbolicMap, feet: Array, scale: Array, box: Array | None
) -> Array | None:
    """Search from the least transverse ``feet`` for a point where the flow is tangent."""

    def measure_crossing(points: Array) -> tuple[Array, Array, Array]:
        """Return the distance from the surface, the normal velocity, and the speed."""
        values, jacobians = surface.compute_jet(points)
        norms, field = np.linalg.norm(jacobians[:, 0] * scale, axis=1), system.field(points)
        velocities = (jacobians[:, 0] * field).sum(axis=1)
        return values[:, 0] / norms, velocities / norms, np.linalg.norm(field / scale, axis=1)

    def compute_residuals(point: Array) -> Array:
        distance, velocity, _ = measure_crossing(point[None])
        residuals = np.append(distance, velocity / median_speed)
        return np.where(np.isfinite(residuals), residuals, 1 / MIN_CROSSING_ANGLE)

    _, velocities, speeds = measure_crossing(feet)
    median_speed = np.median(speeds) or 1.0
    bounds = (feet.min(axis=0) - scale, feet.max(axis=0) + scale) if box is None else box.T
    options = {"x_scale": scale, "xtol": 1e-14, "ftol": 1e-14, "gtol": None, "max_nfev": 60}
    for start in feet[np.argsort(np.abs(velocities) / speeds)[:TANGENCY_SEARCHES]]:
        solution = least_squares(compute_residuals, start, bounds=bounds, **options).x
        for point in (start[None], _project_points(surface, solution[None], scale)):
            _, (velocity,), (speed,) = measure_crossing(point)
            is_tangent = abs(velocity) <= MIN_CROSSING_ANGLE * min(speed, median_speed)
            if is_tangent and speed > MIN_RELATIVE_SPEED * median_speed and is_within(point, box):
                return np.asarray(point[0])
    return None
