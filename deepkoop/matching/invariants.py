"""The eigenvalues of a system that do not depend on its sensors, even if those are partial."""

import math
from dataclasses import replace
from itertools import combinations_with_replacement

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from deepkoop.basins.attractor import Attractor
from deepkoop.basins.dynamics import ScaledDynamics
from deepkoop.basins.limit_sets import LimitSet, continue_limit_set
from deepkoop.basins.uncertainty import JACKKNIFE_TAIL_FACTOR
from deepkoop.data.pairs import SnapshotPairs
from deepkoop.matching.manifold import estimate_tangent_space
from deepkoop.matching.options import MatchOptions
from deepkoop.matching.rates import AttractorSpectrum, RatePair
from deepkoop.matching.resonances import add_resonant_terms
from deepkoop.numerics import tensors
from deepkoop.numerics.newton import compute_jacobian
from deepkoop.numerics.tensors import Array, RowFunction, as_tensor

# Discrete-time eigenvalues this close to 0 or 1 are not resolved.
ZERO_TOLERANCE = 1e-6
# Products of different eigenfunctions are detected up to this degree.
MAX_PRODUCT_DEGREE = 4


def compute_attractor_spectrum(
    attractor: Attractor, dynamics: ScaledDynamics, flow_map: RowFunction | None = None
) -> AttractorSpectrum:
    """Return an attractor's eigenvalues, recomputed with a more accurate ``flow_map`` if given."""
    kind, limit_set = attractor.kind, attractor.limit_set
    points = limit_set.states
    if kind in ("other", "metastable") or np.isnan(attractor.rates).any():
        return AttractorSpectrum(kind, points, points.new_zeros(0) + 0j, points.new_zeros(0))
    dt = dynamics.model.dt
    rates, errors = _get_exponents(limit_set), np.nan_to_num(attractor.rate_errors) * dt
    rates = np.append(rates[: len(rates) - len(limit_set.rates)], attractor.rates * dt)
    if limit_set.period is not None:
        members = map(dynamics.replace_flow_map, dynamics.ensemble)
        cycles = (continue_limit_set(member, limit_set) for member in members)
        shifts = [abs(_get_exponents(cycle)[0] - rates[0]) for cycle in cycles if cycle]
        errors = np.append(
            JACKKNIFE_TAIL_FACTOR * tensors.compute_rms(as_tensor(shifts or [0.0])), errors
        )
    if flow_map is not None and flow_map is not dynamics.flow_map:
        refined = continue_limit_set(dynamics.replace_flow_map(flow_map), limit_set)
        if refined and len(refined.rates) == len(attractor.rates):
            shifts = np.abs(_get_exponents(refined)[:, None] - rates).min(axis=1)
            rates, errors = _get_exponents(refined), np.maximum(errors, shifts)
    return AttractorSpectrum(kind, points, torch.tensor(rates / dt), as_tensor(errors / dt))


def _get_exponents(limit_set: LimitSet) -> Array:
    """Return the eigenvalues per step, with that of a cycle's phase first."""
    phase = [] if limit_set.period is None else [2j * math.pi / limit_set.period]
    return np.array([*phase, *limit_set.rates], dtype=complex)


def compute_principal_spectrum(
    attractor: Attractor,
    pairs: SnapshotPairs,
    is_in_basin: Tensor,
    dynamics: ScaledDynamics,
    options: MatchOptions,
    harmonics_only: bool,
) -> AttractorSpectrum:
    """Return the eigenvalues and resonant terms along the manifold of ``pairs``.

    All basins' pairs decide its dimension, since a few trajectories always lie on a manifold.
    With ``harmonics_only``, an eigenvalue off that manifold is kept unless it is a sum of others.
    """
    limit_set, dt, projection = attractor.limit_set, dynamics.model.dt, None
    spectrum = compute_attractor_spectrum(attractor, dynamics)
    if not len(spectrum.rates):
        return spectrum
    origin, rates, errors = limit_set.states[:1], spectrum.rates, spectrum.errors
    tangents = estimate_tangent_space(pairs, origin, dynamics, options)
    is_kept = torch.ones(len(rates), dtype=torch.bool)
    if tangents is not None and limit_set.period is None:
        scale = dynamics.scale[:, None]
        projection = torch.linalg.pinv(tangents / scale).T / scale
        jacobian = compute_jacobian(dynamics.flow_map, origin, dynamics.scale)[0]
        multipliers = torch.linalg.eigvals(projection.T @ jacobian @ tangents)
        gaps = (multipliers[:, None] - (rates * dt).exp()).abs()
        is_kept = torch.isin(torch.arange(len(rates)), torch.tensor(linear_sum_assignment(gaps)[1]))
    elif tangents is not None:
        # Harmonics decay faster than their factors. A map's orbit has no tangent for its phase.
        is_kept[tangents.shape[1] + (len(limit_set.rates) == len(dynamics.scale)) :] = False
    if harmonics_only:
        factors = rates[is_kept].tolist()
        estimates = zip(rates.tolist(), errors.tolist(), strict=True)
        is_kept |= torch.tensor([not is_harmonic(*x, factors, options) for x in estimates])
    is_kept |= ((rates[:, None] == rates[is_kept].conj()) & (rates.imag != 0)[:, None]).any(dim=1)
    # Trajectories do not explore a direction that is uncertain, or that decays within one step.
    is_kept &= errors <= options.max_relative_error * rates.abs()
    is_kept &= rates.real * dt > math.log(ZERO_TOLERANCE)
    spectrum = replace(spectrum, rates=rates[is_kept], errors=errors[is_kept])
    projection = None if is_kept.all() else projection
    if is_kept.sum() != (len(dynamics.scale) if projection is None else projection.shape[1]):
        return spectrum
    return add_resonant_terms(
        spectrum, pairs.select_pairs(is_in_basin), dynamics, options, projection
    )


def is_harmonic(rate: complex, error: float, rates: list[complex], options: MatchOptions) -> bool:
    """Whether ``rate`` is a sum of ``rates``, as that of a product of eigenfunctions is."""
    degrees = range(2, MAX_PRODUCT_DEGREE + 1)
    sums = [sum(terms) for n in degrees for terms in combinations_with_replacement(rates, n)]
    sums += [other * round(abs(rate / other)) for other in rates if abs(rate / other) > 2]
    pairs = (RatePair(rate, total, error, options) for total in sums)
    return any(pair.gap < pair.tolerance for pair in pairs)
