"""Stability exponents, per step, of a fixed point, a periodic orbit or any other orbit."""

from itertools import accumulate

import numpy as np
from scipy.interpolate import barycentric_interpolate, make_interp_spline
from scipy.optimize import minimize_scalar

from deepkoop.numerics.tensors import Array

# Returns tried as the period. A cycle whose period has doubled three times closes at its eighth.
MAX_RETURNS = 8
# A flow's cycle has one trivial Floquet multiplier of 1. A map's periodic orbit has none.
TRIVIAL_MULTIPLIER_TOLERANCE = 0.1
# Interpolation error swamps a smaller multiplier, so it is found from the determinant.
MIN_MULTIPLIER = 1e-4


def compute_log_multipliers(multipliers: Array) -> Array:
    """Return the complex logarithms of eigenvalues, by descending real part."""
    rates = np.log(np.where(multipliers == 0, np.finfo(float).tiny, multipliers).astype(complex))
    return np.asarray(rates[np.lexsort((-rates.imag, -rates.real))])


def compute_floquet_exponents(jacobians: Array, period: float) -> Array:
    """Return the nontrivial Floquet exponents, from the Jacobians of a cycle's successive steps."""
    steps, fraction = int(period), period % 1
    products = list(accumulate(jacobians, lambda product, jacobian: jacobian @ product))
    # The period is seldom an integer, so the monodromy matrix is interpolated.
    nodes = np.arange(max(1, steps - 2), steps + 4)
    monodromy = barycentric_interpolate(nodes, [products[k - 1] for k in nodes], period, rng=0)
    multipliers = np.linalg.eigvals(monodromy)
    trivial = np.abs(multipliers - 1).argmin()
    if len(multipliers) > 1 and abs(multipliers[trivial] - 1) < TRIVIAL_MULTIPLIER_TOLERANCE:
        multipliers = np.delete(multipliers, trivial)
    rates = compute_log_multipliers(multipliers)
    if fraction and rates[-1].real < np.log(MIN_MULTIPLIER):
        logdets = np.linalg.slogdet(jacobians)[1]
        rates.real[-1] = logdets[:steps].sum() + fraction * logdets[steps] - rates[:-1].real.sum()
    return np.asarray(rates / period)


def compute_lyapunov_exponents(jacobians: Array) -> Array:
    """Return the Lyapunov exponents of a long orbit, by QR iteration on its Jacobians."""
    frame, growth = np.eye(jacobians.shape[1]), np.zeros(jacobians.shape[1])
    for jacobian in jacobians:
        frame, triangle = np.linalg.qr(jacobian @ frame)
        growth += np.log(np.abs(triangle.diagonal()).clip(np.finfo(float).tiny))
    return np.asarray(np.sort(growth)[::-1] / len(jacobians), dtype=complex)


def find_period(orbit: Array, relative_tolerance: float) -> float | None:
    """Return the real number of steps after which a (time, state) orbit repeats, if it does."""
    half = len(orbit) // 2
    tolerance = relative_tolerance * np.linalg.norm(orbit.std(axis=0))
    distances = np.linalg.norm(orbit[: half + 1] - orbit[0], axis=1)
    step_lengths = np.linalg.norm(np.diff(orbit[: half + 1], axis=0), axis=1)
    is_minimum = distances[1:-1] <= np.minimum(distances[:-2], distances[2:])
    times = np.linspace(0, half - 1, min(half, 400)).round().astype(int)
    spline = make_interp_spline(np.arange(len(orbit)), orbit, k=5)

    def compute_error(period: float) -> float:
        return float(np.square(spline(times + period) - orbit[times]).sum(axis=1).mean())

    for lag in 1 + np.flatnonzero(is_minimum & (distances[1:-1] < step_lengths[1:]))[:MAX_RETURNS]:
        if compute_error(lag) < (tolerance / 100) ** 2:
            return float(lag)
        best = minimize_scalar(compute_error, bounds=(lag - 1, lag + 1), options={"xatol": 1e-9})
        if best.fun < tolerance**2 and best.x > 1:
            return float(best.x)
    return None
