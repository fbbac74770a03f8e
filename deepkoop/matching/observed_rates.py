"""Which of an attractor's rates are the system's, if the model has surplus coordinates.

Delays and principal components usually outnumber the system's states. Each surplus coordinate adds
an eigenvalue that belongs to the sensors, the noise or the fit.
"""

from dataclasses import replace

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment

from deepkoop.basins.attractor import Attractor
from deepkoop.basins.dynamics import ScaledDynamics
from deepkoop.basins.result import Basins
from deepkoop.data.pairs import SnapshotPairs
from deepkoop.data.trajectories import Trajectories
from deepkoop.matching.fitted_system import MAX_STATE_DIMENSION, sample_labeled_pairs
from deepkoop.matching.manifold import estimate_tangent_space
from deepkoop.matching.options import DEFAULT_OPTIONS
from deepkoop.matching.polynomial_fits import (
    MAX_REDUNDANCY_FEATURES,
    fit_expansion,
    iterate_polynomials,
)
from deepkoop.numerics.tensors import Array, compute_rms

# An excited mode's amplitude is this many times what the flow map's residuals alone would sustain.
MIN_EXCITATION = 2.0
# Modes are tested on this fraction of a basin's samples, the nearest to the attractor.
CORE_FRACTION = 0.5
# Harmonics of a higher degree are not detected. It would also fit another mode of one trajectory.
MAX_DEGREE = 5
# A rate whose error is this many times its size is reported as NaN.
MAX_ERROR_RATIO = 10.0


def drop_surplus_rates(basins: Basins, data: Trajectories, seed: int) -> Basins:
    """Return the basins with only the rates that the data show. The slowest always remains."""
    dynamics, embedding = basins.dynamics, basins.dynamics.embedding
    if not (embedding.delays or embedding.is_reduced):  # Each channel has a rate of its own.
        return basins
    if all(len({*x.rates.real}) < 2 for x in basins.attractors):
        return basins
    pairs, labels = sample_labeled_pairs(data, embedding, basins, seed)
    attractors = []
    for index, attractor in enumerate(basins.attractors):
        rates = attractor.rates
        if len(rates) > 1 and attractor.limit_set.is_modeled:
            if attractor.kind == "point":
                members = pairs.select_pairs(labels == index)
                is_kept = _find_excited_modes(attractor, members, dynamics)
            else:
                is_kept = np.arange(len(rates)) < _count_exponents(attractor, pairs, dynamics)
            if is_kept.sum() > MAX_STATE_DIMENSION and len(data) < is_kept.sum():
                is_kept[:] = False  # So many exponentials fit any few nonlinear transients.
            is_kept = np.isin(rates.real, [rates[0].real, *rates[is_kept].real])
            rates, errors = rates[is_kept], attractor.rate_errors[is_kept]
            is_unknown = errors > MAX_ERROR_RATIO * np.abs(rates)
            rates, errors = (np.where(is_unknown, np.nan, x) for x in (rates, errors))
            attractor = replace(attractor, rates=rates, rate_errors=errors)
        attractors.append(attractor)
    return replace(basins, attractors=tuple(attractors))


def _find_excited_modes(point: Attractor, pairs: SnapshotPairs, dynamics: ScaledDynamics) -> Array:
    """Return which modes have an amplitude that neither slower modes nor residuals explain."""
    origin, is_kept = point.limit_set.states, np.zeros(len(point.rates), dtype=bool)
    if not len(pairs.states):
        return is_kept
    if not dynamics.is_linear:
        distances = dynamics.compute_norms(pairs.states - origin)
        pairs = pairs.select_pairs(distances <= distances.quantile(CORE_FRACTION))
    values, vectors = np.linalg.eig(dynamics.compute_jacobians(origin)[0])
    order = linear_sum_assignment(np.abs(np.exp(point.limit_set.rates)[:, None] - values))[1]
    basis = dynamics.compute_tangent_bases(origin)[0].numpy() @ vectors[:, order]
    projection = torch.as_tensor(np.linalg.pinv(basis).T + 0j) / dynamics.scale[:, None]
    amplitudes = (pairs.states - origin + 0j) @ projection
    residuals = (pairs.next_states - dynamics.flow_map(pairs.states) + 0j) @ projection
    slower = pairs.states[:, :0]
    for index, multiplier in enumerate(values[order]):
        if multiplier.imag < 0:
            continue
        parts = torch.view_as_real(amplitudes[:, index])[:, : 1 + bool(multiplier.imag)]
        own = parts
        if slower.shape[1]:
            inputs = SnapshotPairs(slower, slower, torch.full((len(slower),), -1))
            *_, dictionary = iterate_polynomials(inputs, MAX_REDUNDANCY_FEATURES, MAX_DEGREE)
            own = parts - fit_expansion(dictionary, slower, parts)(slower)
        sustained = compute_rms(residuals[:, index].abs()) / (1 - abs(multiplier) ** 2) ** 0.5
        floor = DEFAULT_OPTIONS.redundancy_tolerance * compute_rms(parts.norm(dim=1))
        is_kept[index] = compute_rms(own.norm(dim=1)) > max(MIN_EXCITATION * sustained, floor)
        if is_kept[index] or not index:
            slower = torch.cat([slower, parts], dim=1)
    max_errors = DEFAULT_OPTIONS.max_relative_error * np.abs(point.rates)
    return np.asarray(is_kept & ~(point.rate_errors > max_errors))


def _count_exponents(attractor: Attractor, pairs: SnapshotPairs, dynamics: ScaledDynamics) -> int:
    """Return the number of Floquet or Lyapunov exponents along the manifold of the data."""
    limit_set, dimension = attractor.limit_set, len(dynamics.scale)
    if dimension > MAX_STATE_DIMENSION:
        return 1
    tangents = estimate_tangent_space(pairs, limit_set.states[:1], dynamics, DEFAULT_OPTIONS)
    direction_count = dynamics.compute_tangent_bases(limit_set.states[:1]).shape[2]
    surplus_count = 0 if tangents is None else max(0, direction_count - tangents.shape[1])
    count = len(attractor.rates) - surplus_count
    is_uncertain = attractor.rate_errors > DEFAULT_OPTIONS.max_relative_error * abs(attractor.rates)
    return int(min([count, *np.flatnonzero(is_uncertain)]))
