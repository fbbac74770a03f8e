"""``rectify``: flow-box coordinates, in which the flow is (1, 0, ..., 0)."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

import numpy as np

from deepkoop.analytic.arrays import drop_nan_rows, get_scale
from deepkoop.analytic.bijection import Bijection
from deepkoop.analytic.conjugacy import Conjugacy, verify_conjugacy
from deepkoop.analytic.crossings import FlowFromPlane, SurfaceCrossing
from deepkoop.analytic.differentiable_maps import ComposedMap
from deepkoop.analytic.domains import describe_region
from deepkoop.analytic.equilibria import Location, find_equilibrium, find_limit_point
from deepkoop.analytic.expansion import ZERO_TOLERANCE
from deepkoop.analytic.fitted import compose
from deepkoop.analytic.formatting import format_point
from deepkoop.analytic.formulas import SymbolicMap, build_symbolic_map, create_names
from deepkoop.analytic.inputs import check_system, read_point
from deepkoop.analytic.inversion import build_bijection
from deepkoop.analytic.laplace import expand_to_max_degree
from deepkoop.analytic.linearize import build_polynomial_chart, linearize
from deepkoop.analytic.normal_forms import (
    build_flow_box,
    build_linear_system,
    rectify_linear_system,
)
from deepkoop.analytic.one_state import build_time_function, describe_intervals, sample_intervals
from deepkoop.analytic.sampling import SAMPLE_COUNT, draw_offsets, sample_along_flow
from deepkoop.analytic.stacks import conjugacy
from deepkoop.analytic.timeout import DEFAULT_TIMEOUT
from deepkoop.data.trajectories import Trajectories
from deepkoop.exceptions import ArgumentError, DeepKoopError
from deepkoop.matching.options import MatchOptions
from deepkoop.numerics.tensors import Array, Points
from deepkoop.systems import System
from deepkoop.systems.expressions import (
    FUNCTIONS,
    format_expression,
    parse_expression,
    rationalize_number,
)
from deepkoop.validation import check_choice

# The width of the patch of a plane on which a map by characteristics is tested, as a fraction of
# the distance over which the field changes by its own size.
PATCH_FRACTION = 0.25


def rectify(
    system: System | Trajectories,
    at: Points | None = None,
    *,
    method: str = "auto",
    q: str | None = None,
    equilibrium: Points | None = None,
    seed: int = 0,
    seconds: float = DEFAULT_TIMEOUT,
) -> Conjugacy:
    """Find flow-box coordinates, ``Dh F = (1, 0, ..., 0)``: time, and conserved quantities.

    Args:
        system: Equations, or trajectories that approach a stable point.
        at: A (state,) point that the map must cover, which cannot be an equilibrium. By default,
            one at which all the linear coordinates are positive.
        method: "eigenfunctions" goes through ``linearize``. "characteristics" integrates to a
            plane through ``at``. "auto" takes a closed form if there is one, and else the latter.
        q: An invertible formula in one variable. Each conserved coordinate ``z`` is replaced by
            the ``y`` for which ``q(y) = z`` (Bollt et al. 2018, Example 4).
        equilibrium: For "eigenfunctions", a point near the one to linearize about; by default the
            one in whose basin ``at`` lies.
        seed: For data, fixes the validation split.
        seconds: The timeout of each symbolic step, after which a numerical one is used.

    Returns:
        The map to the flow (1, 0, ..., 0).

    Raises:
        ArgumentError: ``at`` is missing, an equilibrium or not covered, or ``q`` is invalid.
        DeepKoopError: As for ``linearize``, with "eigenfunctions" or data.

    Example:
        >>> import deepkoop as dk
        >>> dk.rectify(dk.System({"x": "x**2"})).expressions
        [-1/x]
    """
    check_choice("method", method, ("auto", "eigenfunctions", "characteristics"))
    if isinstance(system, Trajectories) and method != "characteristics":
        point = None if at is None else read_point(at, system.dimension)
        linear = linearize(system, point if equilibrium is None else equilibrium, seed=seed)
        h = _rectify_linearized(linear, point)
    else:
        system = check_system(system)
        point = None if at is None else _read_regular_point(system, at)
        if method == "eigenfunctions":
            center: Location = equilibrium
            if center is None and point is not None:
                center = find_limit_point(system, point) or point
            h = _rectify_linearized(linearize(system, center, seconds=seconds), point)
        else:
            near = point if equilibrium is None else equilibrium
            exact = _find_closed_form(system, point, near, seconds) if method == "auto" else None
            h = exact or _rectify_by_characteristics(system, point)
    return h if q is None else reparametrize_conserved(h, q, point, seconds)


def reparametrize_conserved(
    h: Conjugacy, q: str, at: Array | None = None, seconds: float = DEFAULT_TIMEOUT
) -> Conjugacy:
    """Return a rectifying map whose conserved coordinates are ``inverse(q)`` of those of ``h``."""
    target, text = check_system(h.target), format_expression(q)
    variables = set(re.findall(r"\b[^\W\d]\w*", text)) - {"pi", *FUNCTIONS}
    if len(variables) != 1 or len(target.names) == 1:
        expected = 'a formula in one variable, such as "y**3 + y", and needs two or more states'
        raise ArgumentError(f"`q` must be {expected}; got {q!r}.")
    time, *conserved = target.symbols
    formulas = [time, *(parse_expression(text, dict.fromkeys(variables, z)) for z in conserved)]
    result = compose(h, conjugacy(target, target, formulas, seconds=seconds).inverted())
    if at is not None and not result.covers(at):
        values = f"{format_point(h.images(at)[1:])}, the conserved values at {format_point(at)}"
        raise ArgumentError(f"The range of `q` must contain {values}; got {q!r}.")
    return result


def _raise_at_equilibrium(point: Array) -> NoReturn:
    problem = f"at={format_point(point)} is an equilibrium, where no flow can be rectified."
    raise ArgumentError(f"{problem} Choose another point, or use dk.linearize.")


def _read_regular_point(system: System, at: Points) -> Array:
    """Return a point at which the field is defined and non-zero."""
    point = read_point(getattr(at, "point", at), len(system.names))
    if not np.isfinite(field := system.field(point)).all():
        raise ArgumentError(f"The equations must be defined at `at`; got {format_point(point)}.")
    jacobian = np.nan_to_num(system.jacobian(point), posinf=0, neginf=0)
    if (np.abs(field) <= ZERO_TOLERANCE * np.abs(jacobian) @ np.abs(point)).all():
        _raise_at_equilibrium(point)
    return point


def _rectify_linearized(linear: Conjugacy, at: Array | None) -> Conjugacy:
    """Compose a map to linear coordinates with the one that rectifies those."""
    bijection, next_samples = linear.bijection, linear.next_samples
    scale = get_scale(drop_nan_rows(bijection.forward(linear.samples)))
    image = scale if at is None else linear.images(at)
    if at is not None and not np.isfinite(image).all():
        raise ArgumentError(
            f"at={format_point(at)} is outside the linear coordinates, which hold {linear.domain}. "
            'Change `at` or `equilibrium` or, for equations, use method="characteristics".'
        )
    tolerance = (
        ZERO_TOLERANCE
        if next_samples is None
        else max(MatchOptions.min_pin_magnitude / 10, linear.defect)
    )
    if at is not None and np.abs(image / scale).max() <= tolerance:
        _raise_at_equilibrium(at)
    rectifier = rectify_linear_system(check_system(linear.target), image, scale, tolerance)
    if next_samples is None:  # Test around the point too: few of the samples may be on its side.
        offsets = draw_offsets(len(image), (-1.5, -0.7), SAMPLE_COUNT // 4)
        bijection = bijection.add_preimages(image * (1 + offsets))
    bijection, box = bijection.append_map(rectifier), build_flow_box(len(image))
    return verify_conjugacy(linear.source, box, bijection, linear.method, next_samples, linear.dt)


def _find_closed_form(
    system: System, at: Array | None, center: Points | None, seconds: float
) -> Conjugacy | None:
    """Return a closed form that covers ``at``. An error gives None: the caller has a fallback."""
    if len(system.names) == 1:
        with suppress(DeepKoopError):
            time, intervals = build_time_function(system, None, seconds)
            chart = build_bijection(
                time, sample_intervals(intervals), ["z"], at, seconds, intervals
            )
            if not isinstance(time, SymbolicMap):
                chart = replace(chart, extra_clauses=describe_intervals(intervals, chart.forward))
            h = verify_conjugacy(system, build_flow_box(1), chart, "integrating factor")
            return h if at is None or h.covers(at) else None
    for location in (center, None):
        with suppress(DeepKoopError):
            equilibrium = find_equilibrium(system, location)
            expansion = expand_to_max_degree(system, equilibrium)
            if polynomial := build_polynomial_chart(system, equilibrium, expansion, seconds):
                target = build_linear_system(polynomial[1])
                linear = verify_conjugacy(system, target, polynomial[0], "generator matrix")
                return _rectify_linearized(linear, at)
    return None


def _rectify_by_characteristics(system: System, at: Array | None) -> Conjugacy:
    """Map to the time since crossing a plane through ``at``, and the other states at that time."""
    if at is None:
        hint = "Pass at=[...], a point around which to rectify that is not an equilibrium."
        raise ArgumentError(f"No single closed form rectifies these equations. {hint}")
    dimension, field = len(at), system.field(at)
    state, jacobian = int(np.abs(field).argmax()), np.abs(system.jacobian(at))
    with np.errstate(all="ignore"):  # The distance over which the fastest state's speed doubles.
        scale = np.fmin(abs(field[state]) / jacobian[state], np.abs(at).max() or 1.0)
    offsets = np.random.default_rng(0).uniform(-1, 1, (SAMPLE_COUNT // 2, dimension))
    feet = at + PATCH_FRACTION / dimension * scale * offsets
    feet[:, state] = level = float(at[state])
    plane = build_symbolic_map(system.names, [system.symbols[state] - rationalize_number(level)])
    size, direction = float(np.abs(feet).max() or 1.0), int(np.sign(field[state]))
    names = ("t", *create_names("x", dimension))
    projection = SymbolicMap(names, names[: 1 + state] + names[2 + state :])
    forward = ComposedMap((SurfaceCrossing(system, plane, size, direction=direction), projection))
    region = f"on the trajectories that cross {system.names[state]} = {level:.6g}"
    domain = describe_region(region)
    if dimension > 1:
        note = "jumps where a trajectory grazes that plane or is halfway between two such crossings"
        domain = ("region", f"{region} {'upward' if direction > 0 else 'downward'}"), ("note", note)
    samples = sample_along_flow(system, feet, scale)
    chart = Bijection(forward, FlowFromPlane(system, state, level), samples, True, domain)
    return verify_conjugacy(system, build_flow_box(dimension), chart, "characteristics")
