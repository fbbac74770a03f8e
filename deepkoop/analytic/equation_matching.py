"""``match_equations``: the conjugacy between two systems' equations, fixed by point pairs."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import NoReturn

import numpy as np
import sympy

from deepkoop.analytic.conjugacy import Conjugacy, verify_conjugacy
from deepkoop.analytic.equilibria import Location, find_equilibrium
from deepkoop.analytic.expansion import (
    COEFFICIENT_TOLERANCE,
    ZERO_TOLERANCE,
    Expansion,
    expand_exactly,
)
from deepkoop.analytic.formulas import SymbolicMap, build_symbolic_map
from deepkoop.analytic.generator import expand_with_checks, is_untruncated, sample_multiscale
from deepkoop.analytic.inversion import build_bijection
from deepkoop.analytic.laplace import expand_to_max_degree
from deepkoop.analytic.linearize import build_principal_chart
from deepkoop.analytic.sampling import sample_points
from deepkoop.analytic.series import compute_moduli, expand_entries, solve_exactly
from deepkoop.analytic.stacks import (
    PointPairs,
    check_dimensions,
    check_pins,
    join_charts,
    match_rates,
    read_pins,
)
from deepkoop.analytic.timeout import DEFAULT_TIMEOUT, run_with_timeout
from deepkoop.exceptions import ArgumentError, NotConjugateError, PinError
from deepkoop.matching.pins import build_vanishing_error
from deepkoop.matching.rates import format_rate
from deepkoop.numerics.tensors import Array, Points
from deepkoop.systems import System
from deepkoop.systems.expressions import rationalize_number


def match_equations(
    source: System,
    target: System,
    *,
    pins: tuple[Points, Points] | None = None,
    degree: int | None = None,
    at: tuple[Location, Location] = (None, None),
    seconds: float = DEFAULT_TIMEOUT,
) -> Conjugacy:
    """Find the conjugacy between two systems, about an equilibrium of each.

    Args:
        source: The equations that it maps from.
        target: The equations that it maps to.
        pins: (pin, state) corresponding points of each system.
        degree: If given, the map is the polynomial from the generators' matrices on monomials up
            to it (Bollt et al. 2018, Theorem 3). Otherwise it pairs the principal eigenfunctions.
        at: A point near each system's equilibrium, as for ``generator``.
        seconds: The timeout of each symbolic step, after which floats are used.

    Returns:
        The verified map.

    Raises:
        NotConjugateError: The eigenvalues differ, or no polynomial of ``degree`` is a conjugacy.
        PinError: The point correspondences are inconsistent, or do not determine the map.

    Example:
        >>> import deepkoop as dk
        >>> source, target = dk.System({"x": "-x"}), dk.System({"y": "1 - y"})
        >>> dk.match_equations(source, target, pins=([1], [3]), degree=1).expressions
        [2*x + 1]
    """
    systems, pairs = (source, target), read_pins(pins, check_dimensions(source, target))
    if not isinstance(at, tuple | list) or len(at) != 2:
        raise ArgumentError(f"`at` must be a pair, with a point or None per system; got {at!r}.")
    centers = list(map(find_equilibrium, systems, at))
    match_rates(*(center.rates.tolist() for center in centers))
    sides = list(zip(systems, centers, strict=True))
    if degree is None:
        expansion = expand_to_max_degree(*sides[0])
        for rate in (rates := expansion.rates[expansion.upper_modes].tolist()):
            if expansion.match_rate(rate).sum() > 1:
                _raise_repeated_rate(rate, "Pass `degree`, for a polynomial map, and more `pins`.")
        charts = [build_principal_chart(*side, seconds, rates)[0] for side in sides]
        return join_charts(systems, charts, rates, pairs, "principal eigenfunctions")
    build_map = partial(_build_polynomial_map, systems, pairs, sample_multiscale(centers[0]))

    def build_exact_map() -> SymbolicMap | None:
        first, second = (expand_exactly(*side, degree) for side in sides)
        return build_map(first, second) if first and second else None

    rounded = build_map(*(expand_with_checks(*side, degree) for side in sides))
    function = run_with_timeout(build_exact_map, seconds) or rounded
    samples = sample_points(source, function)
    bijection = build_bijection(function, samples, target.names, centers[0].point, seconds)
    return check_pins(verify_conjugacy(source, target, bijection, "generator matrices"), pairs)


def _raise_repeated_rate(rate: complex, hint: str) -> NoReturn:
    problem = (
        f"The eigenvalue {format_rate(rate)} is repeated: it equals another or a sum of others"
    )
    raise PinError(f"{problem}, so `pins` do not determine the map. {hint}")


def _build_polynomial_map(
    systems: Sequence[System], pins: PointPairs, points: Array, source: Expansion, target: Expansion
) -> SymbolicMap:
    """Return ``lift @ V_source @ D @ inverse(V_target) @ B``, if a conjugacy at ``points``."""
    for vectors in _match_eigenvectors(source, target, pins):
        series = expand_entries(vectors @ target.readout)
        series[0] = target.point
        if series.dtype != object:
            is_nonzero = np.abs(series) > COEFFICIENT_TOLERANCE * np.abs(series).max(axis=0)
            series = np.where(is_nonzero, series.real, 0)
        polynomials = [source.build_polynomial(column, systems[0]) for column in series.T]
        function = build_symbolic_map(systems[0].names, polynomials)
        if is_untruncated(systems[0], function, points, systems[1].field):
            return function
    problem = f"No polynomial of degree {source.basis.degree} that satisfies `pins` is a conjugacy."
    raise NotConjugateError(f"{problem} Raise `degree`, or omit it to pair the eigenfunctions.")


def _match_eigenvectors(source: Expansion, target: Expansion, pins: PointPairs) -> Iterator[Array]:
    """Yield (monomial, mode) the source's eigenvectors, scaled to equal each of the target's."""
    lifted = _lift_points(source, pins[0])
    values = expand_entries(lifted @ source.vectors)
    expected = expand_entries(_lift_points(target, pins[1]) @ target.vectors)
    term_sizes = compute_moduli(lifted) @ compute_moduli(source.vectors)

    def scale_vectors(modes: Array) -> Array:
        vectors = np.zeros_like(source.vectors)
        for mode in modes:
            columns = source.match_rate(rate := complex(target.all_rates[mode]))
            _check_rank(values[:, columns], term_sizes[:, columns], rate)
            weights = _solve_least_squares(values[:, columns], expected[:, mode])
            vectors[:, mode] = expand_entries(source.vectors[:, columns] @ weights)
        return vectors

    # The scale of a mode that the states do not need may be 0 / 0.
    readout, block = compute_moduli(target.readout), target.basis.get_block(1)
    needed = np.flatnonzero((readout > COEFFICIENT_TOLERANCE * readout.max(axis=0)).any(axis=1))
    principal = scale_vectors(np.arange(block.start, block.stop))[:, block]
    with suppress(PinError):
        yield scale_vectors(needed)
    # A truncated product has the wrong value at the pins, but its factors fix its scale too.
    yield target.basis.compute_products(principal)


def _lift_points(expansion: Expansion, points: Array) -> Array:
    """Return the (point, monomial) values of the expansion's basis, in its number type."""
    if expansion.point.dtype == object:
        points = np.frompyfunc(rationalize_number, 1, 1)(points)
    return np.asarray(((points - expansion.point)[:, None] ** expansion.basis.powers).prod(axis=2))


def _check_rank(values: Array, term_sizes: Array, rate: complex) -> None:
    """Require the (pin, mode) values of one eigenvalue's modes to have full column rank."""
    pin_count, mode_count = values.shape
    relative = values.astype(complex) / (term_sizes.max(axis=0) + np.finfo(float).tiny)
    if pin_count < mode_count or np.linalg.svd(relative, compute_uv=False)[-1] <= ZERO_TOLERANCE:
        if mode_count == 1:
            raise build_vanishing_error(rate)
        _raise_repeated_rate(rate, f"Pass at least {max(mode_count, pin_count + 1)}.")


def _solve_least_squares(values: Array, expected: Array) -> Array:
    if values.dtype != object:
        return np.linalg.lstsq(values, expected)[0]
    matrix = sympy.Matrix(values)
    return solve_exactly((matrix.H @ matrix).expand(), matrix.H @ sympy.Matrix(expected))[:, 0]
