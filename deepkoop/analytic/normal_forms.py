"""The linear system, the flow box (1, 0, ..., 0), and the map between them."""

from collections.abc import Sequence

import numpy as np
import sympy

from deepkoop.analytic.bijection import Bijection
from deepkoop.analytic.domains import Domain
from deepkoop.analytic.formulas import build_symbolic_map, create_names
from deepkoop.exceptions import ArgumentError
from deepkoop.numerics.tensors import Array
from deepkoop.systems import System
from deepkoop.systems.expressions import create_real_symbols, rationalize_number

# Example 4 divides by the relative gap between two eigenvalues, which amplifies errors below this.
MIN_RATE_GAP = 0.01
# The map is singular where the mode that defines time vanishes. So that mode is the slowest of
# those with at least this fraction of the largest amplitude at the given point.
MIN_AMPLITUDE_RATIO = 0.25


def build_flow_box(dimension: int) -> System:
    """Return the flow (1, 0, ..., 0)."""
    return System({name: int(not i) for i, name in enumerate(create_names("z", dimension))})


def is_flow_box(system: object) -> bool:
    """Return whether ``system`` is the flow (1, 0, ..., 0)."""
    return isinstance(system, System) and system.expressions == [1, *[0] * (len(system.names) - 1)]


def build_linear_system(rates: Sequence[sympy.Expr]) -> System:
    """Return ``mode' = rate * mode``, with a complex mode as its real and its imaginary part."""
    names = create_names("y", sum(2 - bool(rate.is_real) for rate in rates))
    states, field = iter(create_real_symbols(names)), []
    for rate in rates:
        mode = next(states) + (0 if rate.is_real else sympy.I * next(states))
        field += sympy.expand(rate * mode).as_real_imag()[: 2 - bool(rate.is_real)]
    return System(dict(zip(names, field, strict=True)))


def get_linear_modes(system: System) -> list[tuple[sympy.Expr, sympy.Expr]]:
    """Return the (eigenvalue, mode) pairs of a system from ``build_linear_system``."""
    matrix, states = sympy.Matrix(system.expressions).jacobian(system.symbols), system.symbols
    modes, index = [], 0
    while index < len(states):
        frequency = matrix[index + 1, index] if index + 1 < len(states) else 0
        mode = states[index] + (sympy.I * states[index + 1] if frequency else 0)
        modes.append((matrix[index, index] + sympy.I * frequency, mode))
        index += 2 if frequency else 1
    return modes


def rectify_linear_system(system: System, at: Array, scale: Array, tolerance: float) -> Bijection:
    """Return the map from a linear system to the flow box.

    Args:
        system: A result of ``build_linear_system``.
        at: (state,) a point that the map must cover.
        scale: (state,) the typical sizes of the coordinates.
        tolerance: The relative amplitude below which a mode may be zero.
    """
    rates, modes = zip(*get_linear_modes(system), strict=True)
    columns = [[i for i, state in enumerate(system.symbols) if mode.has(state)] for mode in modes]
    amplitudes = [float(np.linalg.norm((at / scale)[indices])) for indices in columns]
    usable = [i for i, rate in enumerate(rates) if sympy.re(rate) and amplitudes[i] > tolerance]
    if not usable:
        hint = 'Use method="characteristics".'
        raise ArgumentError(f"No eigenfunction grows or decays at `at`, to define time. {hint}")
    if len(usable) == len(at) == 2 and abs(1 - rates[1] / rates[0]) > MIN_RATE_GAP:
        return _rectify_quadrant(system, rates, at)
    min_amplitude = MIN_AMPLITUDE_RATIO * max(amplitudes[i] for i in usable)
    usable = [i for i in usable if amplitudes[i] >= min_amplitude]
    time_mode = min(usable, key=lambda i: abs(sympy.re(rates[i])))
    return _rectify_by_mode(system, rates, columns, time_mode, at)


def _rectify_quadrant(system: System, rates: Sequence[sympy.Expr], at: Array) -> Bijection:
    """Bollt et al., Example 4: each state's absolute value is ``exp(rate * z1 + z2)``."""
    names, signs = create_names("z", 2), [int(np.sign(value)) for value in at]
    first, second = (sympy.log(sign * y) for sign, y in zip(signs, system.symbols, strict=True))
    gap, (time, z2) = rates[0] - rates[1], create_real_symbols(names)
    forward = [(first - second) / gap, (rates[0] * second - rates[1] * first) / gap]
    backward = [sign * sympy.exp(rate * time + z2) for sign, rate in zip(signs, rates, strict=True)]
    inverse = build_symbolic_map(names, backward)
    return Bijection(build_symbolic_map(system.names, forward), inverse, at[None])


def _rectify_by_mode(
    system: System, rates: Sequence[sympy.Expr], columns: list[list[int]], time_mode: int, at: Array
) -> Bijection:
    """One mode's modulus defines time. Every mode, flowed back to time zero, is then conserved."""
    time, *conserved = create_real_symbols(names := create_names("z", len(at)))
    parts, point = [system.symbols[i] for i in columns[time_mode]], at[columns[time_mode]]
    sign, time_rate = int(np.sign(point[0])), rates[time_mode]
    if time_rate.is_real:
        elapsed = sympy.log(sign * parts[0]) / time_rate
    else:
        elapsed = sympy.log(parts[0] ** 2 + parts[1] ** 2) / (2 * sympy.re(time_rate))
    forward, backward, constraints, unused, domain = [elapsed], [], [], iter(conserved), Domain()
    for mode, (rate, indices) in enumerate(zip(rates, columns, strict=True)):
        if mode != time_mode:
            forward += _advance_mode([system.symbols[i] for i in indices], rate, -elapsed)
            backward += _advance_mode([next(unused) for _ in indices], rate, time)
        elif rate.is_real:
            backward += _advance_mode([sympy.S(sign)], rate, time)
        else:  # The angle is about zero on the trajectory of `at`, so the branch cut is opposite.
            rotation = float(sympy.im(rate) / sympy.re(rate)) * np.log(np.hypot(*point))
            initial_angle = np.angle(complex(*point) * np.exp(-1j * rotation))
            offset, angle = rationalize_number(round(float(initial_angle), 1)), next(unused)
            x, y = _rotate_pair(parts, -sympy.im(rate) * elapsed - offset)
            forward.append(sympy.atan2(y, x))
            radius = sympy.exp(sympy.re(rate) * time)
            backward += _rotate_pair([radius, 0], sympy.im(rate) * time + offset + angle)
            constraints.append((sympy.pi - abs(angle), ">="))
            domain = (("note", "jumps by 2 pi across the spiral opposite the given point"),)
    inverse = build_symbolic_map(names, backward, constraints)
    return Bijection(build_symbolic_map(system.names, forward), inverse, at[None], False, domain)


def _rotate_pair(pair: list[sympy.Expr], angle: sympy.Expr) -> list[sympy.Expr]:
    cos, sin = sympy.cos(angle), sympy.sin(angle)
    return [cos * pair[0] - sin * pair[1], sin * pair[0] + cos * pair[1]]


def _advance_mode(parts: list[sympy.Expr], rate: sympy.Expr, time: sympy.Expr) -> list[sympy.Expr]:
    rotated = _rotate_pair(parts, sympy.im(rate) * time) if len(parts) == 2 else parts
    return [sympy.exp(sympy.re(rate) * time) * part for part in rotated]
