"""``linearize``: coordinates in which a system is linear, made of its principal eigenfunctions."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import sympy

from deepkoop.analytic.bijection import Bijection
from deepkoop.analytic.conjugacy import Conjugacy, verify_conjugacy
from deepkoop.analytic.eigenfunction import Eigenfunction, eigenfunction, verify_eigenfunction
from deepkoop.analytic.equilibria import Equilibrium, Location, find_equilibrium
from deepkoop.analytic.expansion import ZERO_TOLERANCE, Expansion, expand_exactly, expand_in_floats
from deepkoop.analytic.fitted import linearize_data
from deepkoop.analytic.formatting import format_point, format_rates
from deepkoop.analytic.formulas import SymbolicMap, build_symbolic_map, create_names
from deepkoop.analytic.generator import is_untruncated, sample_multiscale
from deepkoop.analytic.inputs import check_system, read_formulas, read_rate
from deepkoop.analytic.inversion import build_bijection
from deepkoop.analytic.laplace import LaplaceInverse, build_laplace_average, expand_to_max_degree
from deepkoop.analytic.normal_forms import build_linear_system, get_linear_modes
from deepkoop.analytic.one_state import integrating_factor
from deepkoop.analytic.sampling import sample_points
from deepkoop.analytic.stacks import match_eigenfunctions, match_rates
from deepkoop.analytic.timeout import DEFAULT_TIMEOUT, run_with_timeout
from deepkoop.data.trajectories import Trajectories
from deepkoop.exceptions import ArgumentError, DeepKoopError
from deepkoop.numerics.tensors import Points
from deepkoop.systems import System
from deepkoop.systems.expressions import rationalize_number

MAX_RATE_DISTANCE = 0.05  # A requested eigenvalue selects the mode within this fraction of it.


def linearize(
    system: System | Trajectories,
    at: Location = None,
    *,
    rate: float | str | None = None,
    box: Points | None = None,
    seed: int = 0,
    seconds: float = DEFAULT_TIMEOUT,
) -> Conjugacy:
    """Find the conjugacy to a linear system, ``Dh F = A h``, from principal eigenfunctions.

    Args:
        system: Equations, or trajectories that approach a stable point.
        at: A (state,) point near the equilibrium. By default, for equations, as for ``generator``;
            for data, the only stable point.
        rate: For equations of one state, map to ``y' = rate * y`` between the equilibria instead,
            on the interval of ``at`` if they cannot all be mapped.
        box: With ``rate``, the [low, high] bounds.
        seed: For data, fixes the validation split.
        seconds: The timeout of each symbolic step, after which a numerical one is used.

    Returns:
        The map. Its ``target`` has a state for each real eigenvalue, and two for a complex pair.

    Raises:
        ArgumentError: An argument is invalid, or the equilibrium is ambiguous.
        DataError: The data do not show a stable point.
        DeepKoopError: The Jacobian is singular, resonant or defective.

    Example:
        >>> import deepkoop as dk
        >>> dk.linearize(dk.System({"x": "-x", "y": "-3*y + x**2"})).expressions
        [x, -x**2 + y]
    """
    if rate is None and box is not None:
        raise ArgumentError("`box` requires `rate`. Without `rate`, the map covers a whole basin.")
    point = at.point if isinstance(at, Equilibrium) else at
    if isinstance(system, Trajectories) and rate is None:
        return linearize_data(system, point, seed)
    system = check_system(system)
    if rate is None:
        chart, rates, method = build_principal_chart(system, find_equilibrium(system, at), seconds)
        return verify_conjugacy(system, build_linear_system(rates), chart, method)
    if (value := read_rate(rate)) == 0 or not value.is_real:
        raise ArgumentError(f"`rate` must be real and non-zero; got {rate}.")
    source = integrating_factor(system, value, box=box, seconds=seconds)
    target = eigenfunction(build_linear_system([value]), "y")
    return match_eigenfunctions(source, target, at=(point, None), seconds=seconds)


def principal_eigenfunctions(
    system: System | Trajectories, at: Location = None, *, seed: int = 0
) -> list[Eigenfunction]:
    """Find the eigenfunctions whose eigenvalues are the Jacobian's: ``linearize``'s coordinates.

    Args:
        system: Equations, or trajectories that approach a stable point.
        at: A (state,) point near the equilibrium, as for ``linearize``.
        seed: For data, fixes the validation split.

    Returns:
        One for each eigenvalue with a non-negative imaginary part. Each has derivative 1 at the
        equilibrium along the first state on which it depends.

    Raises:
        DeepKoopError: As for ``linearize``.

    Example:
        >>> import deepkoop as dk
        >>> [g.rate for g in dk.principal_eigenfunctions(dk.System({"x": "-x", "y": "-3*y"}))]
        [(-1+0j), (-3+0j)]
    """
    return extract_eigenfunctions(linearize(system, at, seed=seed))


def extract_eigenfunctions(h: Conjugacy) -> list[Eigenfunction]:
    """Return the eigenfunctions that make up a map to a linear system."""
    modes = get_linear_modes(target := check_system(h.target))
    return [h.pull_back(eigenfunction(target, mode, rate)) for rate, mode in modes]


def laplace_average(
    system: System,
    at: Location = None,
    *,
    rate: complex | None = None,
    observable: str | None = None,
) -> Eigenfunction:
    """Compute ``lim (1/T) * integral of f(x(t)) exp(-rate * t) dt`` over an equilibrium's basin.

    At an unstable equilibrium, time runs backward.

    Args:
        system: The equations.
        at: A (state,) point near the equilibrium, as for ``linearize``.
        rate: One of the Jacobian's eigenvalues; by default the slowest.
        observable: The formula ``f``. Only its gradient at the equilibrium matters, and only for
            the scale. By default that is 1 along the first state on which the mode depends.

    Returns:
        The principal eigenfunction.

    Raises:
        ArgumentError: The equilibrium is neither stable nor unstable, ``rate`` is not one of its
            eigenvalues, or the observable's average is zero.
        DeepKoopError: The eigenvalue is resonant, or the Jacobian is defective.

    Example:
        >>> import deepkoop as dk
        >>> dk.laplace_average(dk.System({"x": "-x + x**2"}))([[0.5]]).round(6)  # x / (1 - x)
        array([1.])
    """
    equilibrium = find_equilibrium(system, at)
    if equilibrium.kind not in ("stable", "unstable"):
        raise ArgumentError(
            f"Trajectories approach {equilibrium} neither forward nor backward in time, so there "
            "is no Laplace average. Change `at`, or use dk.generator or dk.characteristics."
        )
    rates = (expansion := expand_to_max_degree(system, equilibrium)).rates
    requested = rates[np.abs(rates.real).argmin()] if rate is None else complex(read_rate(rate))
    mode = int(np.abs(rates - requested).argmin())
    if abs(rates[mode] - requested) > MAX_RATE_DISTANCE * abs(requested):
        expected = f"`rate` must be one of the Jacobian's eigenvalues, {format_rates(rates)}"
        raise ArgumentError(f"{expected}; got {rate}, at which the average vanishes or diverges.")
    average = build_laplace_average(system, equilibrium, expansion, [mode])
    if observable is not None:
        gradient = read_formulas(system, observable).compute_jet(equilibrium.point[None])[1][0, 0]
        factor = gradient @ (direction := expansion.directions[mode])
        if not abs(factor) > ZERO_TOLERANCE * np.abs(gradient) @ np.abs(direction):
            expected = f"vary along the mode at {format_point(equilibrium.point)}"
            raise ArgumentError(f"`observable` must {expected}; got {observable}.")
        factor = factor if np.iscomplexobj(average.series) else factor.real
        average = replace(average, series=average.series * factor)
    rate, samples = complex(rates[mode]), average.draw_samples()
    return verify_eigenfunction(system, rate, average, samples, "Laplace average", average.clauses)


def build_principal_chart(
    system: System, equilibrium: Equilibrium, seconds: float, order: Sequence[complex] = ()
) -> tuple[Bijection, list[sympy.Expr], str]:
    """Return the principal eigenfunctions as real coordinates, their eigenvalues, and the method.

    ``order`` lists the eigenvalues in the requested order.
    """
    if equilibrium.is_singular:
        hint = "Use dk.rectify away from it or, for one state, pass a non-zero `rate`."
        raise DeepKoopError(f"An eigenvalue at {format_point(equilibrium.point)} is zero. {hint}")
    expansion = expand_to_max_degree(system, equilibrium)
    if polynomial := build_polynomial_chart(system, equilibrium, expansion, seconds, order):
        return *polynomial, "generator matrix"
    modes = _order_modes(expansion, order)
    inverse = LaplaceInverse(
        average := build_laplace_average(system, equilibrium, expansion, modes)
    )
    chart = Bijection(inverse.forward, inverse, average.draw_samples(), False, average.clauses)
    method = "Laplace averages" if average.horizon else "power series"
    return chart, [rationalize_number(rate) for rate in expansion.rates[modes]], method


def build_polynomial_chart(
    system: System,
    equilibrium: Equilibrium,
    rounded: Expansion,
    seconds: float,
    order: Sequence[complex] = (),
) -> tuple[Bijection, list[sympy.Expr]] | None:
    """Return a chart and its eigenvalues in closed form, if all ``rounded`` series terminate."""
    series = np.abs(np.stack([rounded.solve_series(mode) for mode in rounded.upper_modes], axis=1))
    is_nonzero = (series > ZERO_TOLERANCE * series.max(axis=0)).any(axis=1)
    degree = int(rounded.basis.powers[is_nonzero].sum(axis=1).max())
    if degree > max(1, rounded.basis.degree - 2) or not np.abs(rounded.rates).min():
        return None

    def build_formulas(is_exact: bool) -> tuple[SymbolicMap, list[sympy.Expr]] | None:
        expand = expand_exactly if is_exact else expand_in_floats
        if (expansion := expand(system, equilibrium, degree)) is None:
            return None
        columns, rates = [], []
        for mode in _order_modes(expansion, order):
            rate = expansion.rates[mode]
            rates.append(rate if isinstance(rate, sympy.Expr) else rationalize_number(rate))
            parts = expansion.build_polynomial(expansion.solve_series(mode), system).as_real_imag()
            columns += [sympy.expand(part) for part in parts[: 1 + bool(complex(rate).imag)]]
        return build_symbolic_map(system.names, columns), rates

    if (approximate := run_with_timeout(lambda: build_formulas(is_exact=False), seconds)) is None:
        return None
    field = build_linear_system(approximate[1]).field
    if not is_untruncated(system, approximate[0], sample_multiscale(equilibrium), field):
        return None
    exact = run_with_timeout(lambda: build_formulas(is_exact=True), seconds)
    (function, rates), names = exact or approximate, create_names("y", len(system.names))
    samples = equilibrium.point + sample_points(system, function)
    return build_bijection(function, samples, names, equilibrium.point, seconds), rates


def _order_modes(expansion: Expansion, order: Sequence[complex]) -> list[int]:
    rates = expansion.rates[modes := expansion.upper_modes].astype(complex).tolist()
    return [modes[index] for index in match_rates(order, rates)] if len(order) else modes
