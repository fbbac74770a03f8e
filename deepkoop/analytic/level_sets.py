"""Curves on which an eigenfunction's modulus is constant, by predictor-corrector continuation."""

from dataclasses import dataclass

import numpy as np
from scipy.interpolate import CubicSpline

from deepkoop.analytic.arrays import get_scale, invert_matrices
from deepkoop.analytic.eigenfunction import Eigenfunction
from deepkoop.analytic.formatting import format_point
from deepkoop.analytic.inputs import read_box, read_point
from deepkoop.analytic.sampling import is_within
from deepkoop.exceptions import ArgumentError
from deepkoop.numerics.tensors import Array, Points
from deepkoop.validation import check_integer

# The curve is first traced in steps that turn by up to this angle, and then resampled.
MAX_TURN, MAX_NODES = 0.4, 500
MIN_STEP_RATIO = 1e-3  # Where steps of this fraction of the first still fail, the domain ends.
MAX_DISTANCE = 8.0  # In scales from the start, for an open curve without bounds.
TRACING_TOLERANCE = 0.02  # A node's distance from the level, as a fraction of a step.
# Newton steps when resampling, and the length in scales of one that leaves only rounding error.
MAX_CORRECTIONS, STEP_TOLERANCE = 8, 1e-7


@dataclass(frozen=True, eq=False)
class LevelSet:
    """A curve on which ``|g| = level``: for the slowest eigenfunction, an isostable.

    Attributes:
        eigenfunction: The function ``g``.
        start: (state,) the point through which it was traced.
        plane: The indices of the two states that vary along it.
        level: The value of ``|g|``.
        points: (point, state). A closed curve begins at the start and, for a complex ``g``,
            advances by equal steps of its phase. Other steps are of about equal length.
        closure: How far from the start a closed curve returns; NaN for an open one.
        deviation: The largest relative error of ``|g|`` at the points.

    Example:
        >>> import deepkoop as dk
        >>> g = dk.eigenfunction(dk.System({"x": "-x", "y": "-y"}), "x**2 + y**2")
        >>> dk.level_set(g, through=[2, 0]).level
        4.0
    """

    eigenfunction: Eigenfunction
    start: Array
    plane: tuple[int, int]
    level: float
    points: Array
    closure: float
    deviation: float

    @property
    def closed(self) -> bool:
        """Whether the curve returns to its start."""
        return not np.isnan(self.closure)

    def __repr__(self) -> str:
        curve = f"|g| = {self.level:.6g} through {format_point(self.start)}, {len(self.points)}"
        shape = f"closes to {self.closure:.2g}" if self.closed else "open"
        return f"LevelSet({curve} points, {shape}, deviation={self.deviation:.2g})"


def level_set(
    g: Eigenfunction,
    through: Points,
    *,
    count: int = 64,
    box: Points | None = None,
    plane: tuple[str, str] | None = None,
) -> LevelSet:
    """Trace the curve ``|g(x)| = |g(through)|`` by predictor-corrector continuation.

    Args:
        g: An eigenfunction of two or more states.
        through: A (state,) point of the curve.
        count: The number of points to return.
        box: (state, 2) bounds at which an open curve ends.
        plane: The names of the two states that vary; by default the first two.

    Returns:
        The curve, with its closure error and its deviation from the level.

    Raises:
        ArgumentError: An argument is invalid, or no smooth level curve passes through the point.

    Example:
        >>> import deepkoop as dk
        >>> g = dk.eigenfunction(dk.System({"x": "-x", "y": "-y"}), "x**2 + y**2")
        >>> circle = dk.level_set(g, through=[2, 0], count=8)
        >>> circle.closed, circle.points.shape
        (True, (8, 2))
    """
    if not isinstance(g, Eigenfunction) or len(g.names) < 2:
        raise ArgumentError(f"`g` must be an eigenfunction of two or more states; got {g!r}.")
    names = g.names[:2] if plane is None else tuple(plane)
    if len(names) != 2 or len(set(names) & set(g.names)) != 2:
        raise ArgumentError(f"`plane` must name two of the states {g.names}; got {plane}.")
    start, axes = read_point(through, len(g.names), "through"), list(map(g.names.index, names))
    count = check_integer("count", count, minimum=3)
    scale = np.maximum(get_scale(g.samples), np.abs(start) / 2)
    default_bounds = start[:, None] + MAX_DISTANCE * scale[:, None] * [-1, 1]
    bounds = default_bounds if box is None else read_box(box, len(start))
    tracer = _CurveTracer(g, start, axes, scale[axes], g.function(start[None])[0, 0], bounds)
    gradient = tracer.compute_log_jet(np.zeros((1, 2)))[1]
    if not (np.isfinite(gradient).all() and gradient.real.any() and is_within(start[None], bounds)):
        raise ArgumentError(
            f"There is no level curve through {format_point(start)}: `g` is zero, flat or "
            f"undefined there, or it is outside `box`. Choose another point {g.domain}."
        )
    nodes, is_closed = tracer.trace_nodes(1)
    if not is_closed:
        nodes = np.concatenate([tracer.trace_nodes(-1)[0][:0:-1], nodes])
    if len(nodes) < 2 or (points := tracer.resample_nodes(nodes, count, is_closed)) is None:
        raise ArgumentError(
            f"The level curve through {format_point(start)} has a corner, or follows the boundary "
            "of the domain of `g`. Choose another point, or a `box` that excludes that part."
        )
    level = float(abs(tracer.value))
    closure = float(np.linalg.norm(points[-1] - start)) if is_closed else np.nan
    deviation = float(np.abs(np.abs(g.function(points)) / level - 1).max())
    return LevelSet(g, start, (axes[0], axes[1]), level, points[:count], closure, deviation)


@dataclass(frozen=True)
class _CurveTracer:
    """Works on (point, 2) offsets from the start, in scales, and on ``log(g / value)``."""

    g: Eigenfunction
    start: Array
    axes: list[int]
    scale: Array
    value: complex
    box: Array

    def to_states(self, offsets: Array) -> Array:
        points = np.tile(self.start, (len(offsets), 1))
        points[:, self.axes] += offsets * self.scale
        return points

    @np.errstate(all="ignore")
    def compute_log_jet(self, offsets: Array) -> tuple[Array, Array]:
        """Return (point,) ``log(g / value)`` and its (point, 2) gradients."""
        values, jacobians = self.g.function.compute_jet(self.to_states(offsets))
        gradients = jacobians[:, 0, self.axes] * self.scale / values
        return np.log(values[:, 0] / self.value + 0j), gradients

    @np.errstate(all="ignore")
    def trace_nodes(self, direction: int) -> tuple[Array, bool]:
        """Return approximate nodes from the start, and whether the last one is back at it."""
        gradient = self.compute_log_jet(np.zeros((1, 2)))[1][0]
        direction *= -1 if _compute_tangent(gradient.real) @ gradient.imag < 0 else 1
        nodes, tangent = [np.zeros(2)], direction * _compute_tangent(gradient.real)
        step = first_step = min(1.0, 1 / float(np.linalg.norm(gradient))) * MAX_TURN / 2
        while len(nodes) < MAX_NODES and step > MIN_STEP_RATIO * first_step:
            gap = -nodes[-1] @ tangent  # The distance to the start, along the tangent.
            is_aligned = np.linalg.norm(nodes[-1]) < gap / np.cos(MAX_TURN)
            is_closing = len(nodes) > 3 and 0 < gap <= 1.2 * step and is_aligned
            node = predicted = nodes[-1] + (gap if is_closing else step) * tangent
            for _ in range(3):
                logarithm, normal = (part[0].real for part in self.compute_log_jet(node[None]))
                node = node - (correction := logarithm * normal / (normal @ normal))
                if not (error := np.linalg.norm(correction)) > TRACING_TOLERANCE * step:
                    break
            next_tangent = direction * _compute_tangent(normal)
            turn = np.arccos(np.clip(next_tangent @ tangent, -1, 1))
            is_smooth = turn <= MAX_TURN and np.linalg.norm(node - predicted) < MAX_TURN * step
            is_inside = is_within(self.to_states(node[None]), self.box)[0]
            if not (error <= TRACING_TOLERANCE * step and is_smooth and is_inside):
                step /= 2
                continue
            nodes.append(node)
            if is_closing and np.linalg.norm(node) < 0.1 * step + MAX_TURN * gap / 2:
                return np.array(nodes), True
            tangent, step = next_tangent, step * min(1.5, 0.75 * MAX_TURN / (turn + 1e-3))
        return np.array(nodes), False

    @np.errstate(all="ignore")
    def resample_nodes(self, nodes: Array, count: int, is_closed: bool) -> Array | None:
        """Return states on the level, with a closed curve's endpoint; None if Newton fails."""
        phases = np.unwrap(self.compute_log_jet(nodes)[0].imag)
        by_phase = is_closed and (np.diff(phases) > 0).all() and phases[-1] > np.pi
        lengths = np.append(0, np.linalg.norm(np.diff(nodes, axis=0), axis=1).cumsum())
        end = 2 * np.pi * round(phases[-1] / (2 * np.pi)) if by_phase else lengths[-1]
        spline = CubicSpline(phases if by_phase else lengths, nodes)
        parameters = np.linspace(0, end, count + is_closed)
        offsets, anchors, tangents = spline(parameters), spline(parameters), spline(parameters, 1)
        if is_closed:  # The endpoint lies on the normal through the start.
            anchors[-1] = 0
        for _ in range(MAX_CORRECTIONS):
            logarithms, gradients = self.compute_log_jet(offsets)
            phase_errors = np.angle(np.exp(1j * (logarithms.imag - parameters)))
            errors = phase_errors if by_phase else ((offsets - anchors) * tangents).sum(axis=1)
            matrices = np.stack([gradients.real, gradients.imag if by_phase else tangents], axis=1)
            residuals = np.stack([logarithms.real, errors], axis=1)[..., None]
            offsets = offsets - (steps := (invert_matrices(matrices) @ residuals)[..., 0])
            if np.abs(steps).max() < STEP_TOLERANCE:
                return self.to_states(offsets)
        return None


def _compute_tangent(normal: Array) -> Array:
    return np.asarray(np.array([-normal[1], normal[0]]) / np.linalg.norm(normal))
