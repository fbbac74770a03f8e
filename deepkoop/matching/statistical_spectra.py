"""The spectra of systems without principal eigenvalues: stochastic ones, and chaotic ones.

A conjugacy preserves the slow eigenvalues of the one and the Lyapunov exponents of the other. But
many different systems share those, so their agreement is necessary and not sufficient.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from deepkoop.basins.attractor import Attractor
from deepkoop.basins.dynamics import ScaledDynamics
from deepkoop.basins.uncertainty import JACKKNIFE_TAIL_FACTOR
from deepkoop.estimation.slow_modes import MIN_PERSISTENCE
from deepkoop.matching.options import MatchOptions
from deepkoop.matching.rates import AttractorSpectrum
from deepkoop.models.expansion import compute_rollout
from deepkoop.models.stochastic import StochasticModel
from deepkoop.numerics.tensors import Array, draw_normal

# The name of each kind's invariants.
INVARIANT_NAMES = {"stochastic": "slow eigenvalues", "chaotic": "Lyapunov exponents"}
MAX_SLOW_MODES = 4
# The orbits that give the exponents, and those among them on which the ensemble is evaluated.
ORBIT_COUNT, ENSEMBLE_ORBIT_COUNT = 32, 4
# Their duration in time scales, its limit in steps, and the fraction that aligns the tangent frame.
DURATION, MAX_STEPS, TRANSIENT_FRACTION = 300, 4_000, 0.1
# An exponent is zero below this many standard errors plus this fraction of the largest one.
ZERO_Z_SCORE, ZERO_FRACTION = 3.0, 0.05


def extract_slow_spectrum(model: StochasticModel, options: MatchOptions) -> AttractorSpectrum:
    """Return the slowest eigenvalues after the constant's, as far as the data resolve them."""
    spectrum = model.spectrum
    rates, errors = spectrum.rates[1:], spectrum.rate_errors[1:]
    is_resolved = errors <= options.max_relative_error * np.abs(rates)
    is_resolved &= np.abs(spectrum.multipliers[1:]) >= MIN_PERSISTENCE
    count = min(int(is_resolved.cumprod().sum()), MAX_SLOW_MODES)
    count -= int(count > 0 and rates[count - 1].imag > 0)  # Half of a conjugate pair is dropped.
    estimates = torch.tensor(rates[:count]), torch.tensor(errors[:count])
    return AttractorSpectrum("stochastic", model.support_points, *estimates)


def compute_lyapunov_spectrum(
    attractor: Attractor, dynamics: ScaledDynamics, options: MatchOptions
) -> AttractorSpectrum:
    """Return the nonzero Lyapunov exponents that the data resolve; none unless one is positive."""
    states = attractor.limit_set.states
    empty = AttractorSpectrum("other", states, states.new_zeros(0) + 0j, states.new_zeros(0))
    if not attractor.limit_set.is_modeled:
        return empty
    steps = min(DURATION * dynamics.time_scale, MAX_STEPS)
    starts = states[:: 1 + len(states) // ORBIT_COUNT]
    # The states lie on one orbit, which they would all retrace.
    starts = starts + dynamics.options.stationary_tolerance * dynamics.scale * draw_normal(
        *starts.shape
    )
    orbits = compute_rollout(dynamics.flow_map, starts, steps)
    if len(orbits := orbits[dynamics.is_within_bounds(orbits).all(dim=1)]) < ENSEMBLE_ORBIT_COUNT:
        return empty
    samples = _compute_exponents(dynamics, orbits)
    exponents, errors = samples.mean(axis=0), samples.std(axis=0, ddof=1) / len(samples) ** 0.5
    subset = slice(ENSEMBLE_ORBIT_COUNT)
    shifts = [
        (_compute_exponents(member, orbits[subset]) - samples[subset]).mean(axis=0)
        for member in map(dynamics.replace_flow_map, dynamics.ensemble)
    ]
    if shifts:
        errors = np.hypot(errors, JACKKNIFE_TAIL_FACTOR * np.sqrt(np.square(shifts).mean(axis=0)))
    # A frame that rotates without stretching still has an exponent of about 1 / duration.
    tolerance = max(ZERO_FRACTION * exponents[0], 1 / steps / dynamics.model.dt)
    if exponents[0] <= ZERO_Z_SCORE * errors[0] + tolerance:
        return empty
    is_nonzero = np.abs(exponents) > np.minimum(ZERO_Z_SCORE * errors, exponents[0]) + tolerance
    exponents, errors = exponents[is_nonzero], errors[is_nonzero]
    is_resolved = errors <= options.max_relative_error * np.abs(exponents)
    # Delays and components add directions off the attractor, which the model contracts at will.
    if dynamics.embedding.delays or dynamics.embedding.is_reduced:
        is_resolved &= exponents > 0
    count = int(is_resolved.cumprod().sum())
    estimates = torch.tensor(exponents[:count] + 0j), torch.tensor(errors[:count])
    return AttractorSpectrum("chaotic", states, *estimates)


def truncate_spectra(
    source: Sequence[AttractorSpectrum], target: Sequence[AttractorSpectrum]
) -> tuple[list[AttractorSpectrum], list[AttractorSpectrum]]:
    """Keep as many of these invariants as both systems resolve: a surplus is not a difference."""
    everything = [*source, *target]
    counts = {
        kind: min((len(x.rates) for x in everything if x.kind == kind), default=0) or None
        for kind in INVARIANT_NAMES
    }
    truncated = [
        replace(x, rates=x.rates[: counts.get(x.kind)], errors=x.errors[: counts.get(x.kind)])
        for x in everything
    ]
    return truncated[: len(source)], truncated[len(source) :]


def _compute_exponents(dynamics: ScaledDynamics, orbits: torch.Tensor) -> Array:
    """Return each of the (orbit, time, state) orbits' exponents per unit time, largest first."""
    jacobians = dynamics.compute_jacobians(orbits.transpose(0, 1).flatten(0, 1))
    jacobians = jacobians.reshape(-1, len(orbits), *jacobians.shape[1:])
    frames, stretches = np.eye(jacobians.shape[2]), []
    for step in jacobians:
        frames, triangles = np.linalg.qr(step @ frames)
        stretches.append(triangles.diagonal(axis1=1, axis2=2))
    growth = np.log(np.abs(stretches[int(TRANSIENT_FRACTION * len(stretches)) :]).clip(1e-300))
    return np.asarray(-np.sort(-growth.mean(axis=0)) / dynamics.model.dt)
