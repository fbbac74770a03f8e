"""Conjugacies from formulas, and from stacks of eigenfunctions."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import numpy as np
import sympy

from deepkoop.analytic.arrays import find_finite_rows, get_scale, is_close
from deepkoop.analytic.bijection import Bijection
from deepkoop.analytic.conjugacy import Conjugacy, verify_conjugacy
from deepkoop.analytic.differentiable_maps import DifferentiableMap
from deepkoop.analytic.eigenfunction import Eigenfunction
from deepkoop.analytic.expansion import ZERO_TOLERANCE
from deepkoop.analytic.formatting import format_point, format_rates
from deepkoop.analytic.formulas import (
    SymbolicMap,
    build_symbolic_map,
    create_names,
    get_closed_form,
    stack_maps,
)
from deepkoop.analytic.inputs import check_system, read_box, read_formulas, read_point
from deepkoop.analytic.inversion import build_bijection, restrict_to_interval
from deepkoop.analytic.one_state import describe_intervals
from deepkoop.analytic.sampling import sample_points
from deepkoop.analytic.timeout import DEFAULT_TIMEOUT, run_with_timeout
from deepkoop.exceptions import ArgumentError, NotConjugateError, PinError
from deepkoop.matching.pins import Pins, build_vanishing_error
from deepkoop.numerics.tensors import Array, Points
from deepkoop.systems import System, random_starts
from deepkoop.systems.expressions import create_real_symbols, rationalize_number

PointPairs: TypeAlias = tuple[Array, Array]  # (pair, state) points of the source and the target.


def conjugacy(
    source: System,
    target: System,
    formulas: Sequence[object] | str,
    *,
    at: Points | None = None,
    box: Points | None = None,
    seconds: float = DEFAULT_TIMEOUT,
) -> Conjugacy:
    """Verify that a known map satisfies ``Dh F_source = F_target(h)``, and invert it.

    Args:
        source: The equations that it maps from.
        target: The equations that it maps to.
        formulas: Each of the target's states, as a formula in the source's.
        at: A (state,) point of the source that selects a branch, if the map is not injective.
        box: (state, 2) bounds within which it is tested.
        seconds: The timeout of the search for an inverse in closed form.

    Returns:
        The verified map.

    Raises:
        ArgumentError: The number of formulas is wrong, or the map is not invertible.
        NotConjugateError: The map is not a conjugacy.

    Example:
        >>> import deepkoop as dk
        >>> dk.conjugacy(dk.System({"x": "1"}), dk.System({"y": "y"}), "exp(x)").inverse_expressions
        [log(y)]
    """
    dimension = check_dimensions(source, target)
    items = list(formulas) if isinstance(formulas, list | tuple | sympy.MatrixBase) else [formulas]
    if len(items) != dimension:
        raise ArgumentError(f"`formulas` must have one for each of {target.names}; got {items}.")
    point = None if at is None else read_point(at, dimension)
    samples = sample_points(source, function := read_formulas(source, *items), box)
    bijection = build_bijection(function, samples, target.names, point, seconds)
    return verify_conjugacy(source, target, bijection, "given")


def match_eigenfunctions(
    source: Eigenfunction | Sequence[Eigenfunction],
    target: Eigenfunction | Sequence[Eigenfunction],
    *,
    pins: tuple[Points, Points] | None = None,
    at: tuple[Points | None, Points | None] = (None, None),
    box: Points | None = None,
    seconds: float = DEFAULT_TIMEOUT,
) -> Conjugacy:
    """Solve ``G_target(h(x)) = G_source(x)`` for ``h`` (Bollt et al. 2018, Corollaries 1 and 2).

    Args:
        source: One eigenfunction for each state; one with a complex eigenvalue counts as two.
        target: Eigenfunctions with the same eigenvalues. Equal eigenvalues are paired in order.
        pins: (pin, state) corresponding points of each system. They fix the eigenfunctions'
            scales, which are otherwise taken as given, and select a branch.
        at: A point of each system, or None, that selects a branch and does not affect the scales.
        box: (state, 2) bounds of the source, within which the map is tested.
        seconds: The timeout of each search for an inverse in closed form.

    Returns:
        The verified map.

    Raises:
        ArgumentError: A stack is incomplete or not invertible.
        NotConjugateError: The eigenvalues differ, or the stacks' ranges do not overlap.
        PinError: The point correspondences are inconsistent, or do not fix the scales.

    Example:
        >>> import deepkoop as dk
        >>> source = dk.eigenfunction(dk.System({"x": "1"}), "exp(x)")
        >>> target = dk.eigenfunction(dk.System({"y": "y"}), "y")
        >>> dk.match_eigenfunctions(source, target).expressions
        [exp(x)]
    """
    first, second = _read_stack(source, "source"), _read_stack(target, "target")
    systems = [check_system(stack[0].system) for stack in (first, second)]
    names = create_names("g", dimension := check_dimensions(*systems))
    second = [second[i] for i in match_rates([g.rate for g in first], [g.rate for g in second])]
    if not isinstance(at, tuple | list) or len(at) != 2:
        raise ArgumentError(f"`at` must be a pair, with a point or None per system; got {at!r}.")
    points = [None if point is None else read_point(point, dimension) for point in at]
    pairs, charts = None if pins is None else read_pins(pins, dimension), []
    for side, stack in enumerate((first, second)):
        point, intervals = pairs[side][0] if pairs else points[side], stack[0].intervals
        function = stack_maps([g.function for g in stack], [bool(g.rate.imag) for g in stack])
        if pairs:  # A point correspondence says nothing of the scale on any other interval.
            function = restrict_to_interval(function, intervals, pairs[side][0])
        samples = np.concatenate([g.samples[i :: len(stack)] for i, g in enumerate(stack)])
        if box is not None and not side:
            samples = random_starts(read_box(box, dimension), len(samples))
        chart = build_bijection(function, samples, names, point, seconds, intervals)
        if not isinstance(function, SymbolicMap):
            domain = tuple(clause for g in stack for clause in g.clauses)
            domain = describe_intervals(intervals, chart.forward) if intervals else domain
            chart = replace(chart, extra_clauses=domain + chart.extra_clauses)
        charts.append(chart)
    rates = [g.rate if g.rate.imag else g.rate.real for g in first]
    return join_charts(systems, charts, rates, pairs, "eigenfunctions")


def join_charts(
    systems: Sequence[System],
    charts: Sequence[Bijection],
    rates: Sequence[complex],
    pins: PointPairs | None,
    method: str,
) -> Conjugacy:
    """Return the map through two stacks of equal eigenvalues, scaled to agree at ``pins``."""
    bijection = charts[0].append_map(_build_scaling(charts, rates, pins)) if pins else charts[0]
    bijection = bijection.append_map(charts[1].build_inverse())
    h = verify_conjugacy(systems[0], systems[1], bijection, method)
    return check_pins(h, pins) if pins else h


def read_pins(pins: object, dimension: int) -> PointPairs:
    """Convert the ``pins`` argument to arrays."""
    checked = Pins.from_argument(pins, dimension)
    return checked.source.cpu().numpy(), checked.target.cpu().numpy()


def check_pins(h: Conjugacy, pins: PointPairs) -> Conjugacy:
    """Require ``h`` to satisfy every point correspondence."""
    images = h.images(pins[0])
    if not (is_met := is_close(pins[1], images, get_scale(h.bijection.forward(h.samples)))).all():
        point, expected, image = (format_point(points[~is_met][0]) for points in (*pins, images))
        problem = f"The `pins` contradict each other: {point} maps to {image}, not to {expected}."
        raise PinError(f"{problem} They must correspond exactly, all in one basin or interval.")
    return h


def check_dimensions(source: System, target: System) -> int:
    """Return the number of states, which must be the same for both systems."""
    first, second = (len(check_system(system).names) for system in (source, target))
    if first != second:
        raise NotConjugateError(f"The dimensions differ: `source` has {first}, `target` {second}.")
    return first


def match_rates(source: Sequence[complex], target: Sequence[complex]) -> list[int]:
    """Return, for each of the source's eigenvalues, the index of an equal one of the target."""
    unpaired, order = list(range(len(target))), []
    tolerance = ZERO_TOLERANCE * max(map(abs, source))
    for rate in source:
        if not (equal := [index for index in unpaired if abs(target[index] - rate) <= tolerance]):
            raise NotConjugateError(
                f"The eigenvalues differ: the source has {format_rates(source)} and the target "
                f"has {format_rates(target)}. Check the parameters and the choice of equilibria."
            )
        order.append(unpaired.pop(unpaired.index(equal[0])))
    return order


def _read_stack(value: Eigenfunction | Sequence[Eigenfunction], name: str) -> list[Eigenfunction]:
    """Return eigenfunctions that give one real coordinate per state, without conjugate copies."""
    stack = list(value) if isinstance(value, Sequence) else [value]
    if not stack or not all(
        isinstance(g, Eigenfunction) and g.names == stack[0].names for g in stack
    ):
        hint = "Build each with dk.eigenfunction(system, formula), for example."
        raise ArgumentError(f"`{name}` must hold eigenfunctions of one system. {hint}")
    rates, dimension = [g.rate for g in stack], len(stack[0].names)
    stack = [g for g in stack if g.rate.imag >= 0 or not np.isclose(rates, np.conj(g.rate)).any()]
    if any(np.iscomplexobj(g.function(g.samples[:1])) and not g.rate.imag for g in stack):
        hint = "Pass its real or imaginary part."
        raise ArgumentError(f"`{name}` has a complex eigenfunction with a real eigenvalue. {hint}")
    if (count := sum(1 + bool(g.rate.imag) for g in stack)) != dimension:
        expected = f"{dimension} real coordinates, two for each complex eigenfunction"
        raise ArgumentError(f"`{name}` must give {expected}; got {count}.")
    return stack


def _build_scaling(
    charts: Sequence[Bijection], rates: Sequence[complex], pins: PointPairs
) -> Bijection:
    """Return the factor on each mode that takes the source's values at ``pins`` to the target's."""
    symbols = create_real_symbols(names := create_names("g", pins[0].shape[1]))
    values = [_evaluate_pins(charts[side].forward, pins[side]) for side in (0, 1)]
    medians = [np.median(np.abs(chart.forward(chart.samples)), axis=0) for chart in charts]
    forward, backward, end = [], [], 0
    for rate in rates:
        columns = slice(end, end := end + 1 + bool(rate.imag))
        sizes = [
            np.abs(side_values[:, columns].astype(float)).max(axis=1) for side_values in values
        ]
        first, second = (sizes[side] / medians[side][columns].max() for side in (0, 1))
        if min(first.max(), second[first.argmax()]) <= ZERO_TOLERANCE:
            raise build_vanishing_error(rate)
        source, target = (side_values[first.argmax(), columns] for side_values in values)
        forward += _rescale_mode(symbols[columns], source, target)
        backward += _rescale_mode(symbols[columns], target, source)
    inverse = build_symbolic_map(names, backward)
    return Bijection(build_symbolic_map(names, forward), inverse, pins[0])


def _rescale_mode(mode: Sequence[sympy.Expr], old: Array, new: Array) -> list[sympy.Expr]:
    """Return ``mode * new / old``; each is one real number, or a real and an imaginary part."""
    if len(mode) == 1:
        return [mode[0] * new[0] / old[0]]
    real, imaginary = old @ new / (old @ old), (old[0] * new[1] - old[1] * new[0]) / (old @ old)
    return [real * mode[0] - imaginary * mode[1], imaginary * mode[0] + real * mode[1]]


def _evaluate_pins(function: DifferentiableMap, points: Array) -> Array:
    """Return a stack's (pin, column) values as SymPy numbers, exactly if it has a closed form."""
    if not (is_defined := find_finite_rows(function(points))).all():
        expected = "lie in the eigenfunctions' domain, all in one basin or interval"
        raise PinError(f"`pins` must {expected}; got {format_point(points[~is_defined][0])}.")
    formulas, rows = get_closed_form(function), []
    for point in points:
        inputs = list(map(rationalize_number, point))
        exact = formulas and run_with_timeout(partial(formulas.substitute_inputs, inputs))
        rows.append(exact[0] if exact else list(map(rationalize_number, function(point[None])[0])))
    return np.array(rows, dtype=object)
