"""Resonant terms of the normal form, which a smooth conjugacy preserves as well as the eigenvalues.

If an eigenvalue is a sum of others, a product of their eigenfunctions may drive its mode, and no
smooth change of coordinates removes that term (Poincare-Dulac). A Jordan block is the linear case.
"""

import cmath
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from deepkoop.basins.dynamics import ScaledDynamics
from deepkoop.data.pairs import SnapshotPairs
from deepkoop.matching import eigenfunctions
from deepkoop.matching.options import MatchOptions
from deepkoop.matching.polynomial_fits import MIN_PAIRS_PER_FEATURE
from deepkoop.matching.rates import AttractorSpectrum, ResonantTerm, pair_rates
from deepkoop.numerics.tensors import RowFunction

# The terms are fitted on this fraction of a basin, since eigenfunctions diverge at its boundary.
CORE_FRACTION = 0.5


def add_resonant_terms(
    spectrum: AttractorSpectrum,
    pairs: SnapshotPairs,
    dynamics: ScaledDynamics,
    options: MatchOptions,
    projection: Tensor | None = None,
) -> AttractorSpectrum:
    """Return ``spectrum`` with an estimate of the resonant term of each resonant mode.

    Args:
        spectrum: An attractor's principal eigenvalues.
        pairs: Snapshot pairs of its basin, in the model's states.
        dynamics: The model, whose flow map replaces the measured next states.
        options: The thresholds that decide which eigenvalues are resonant.
        projection: (state, coordinate) onto a minimal state, if the model's is redundant.
    """
    if not len(spectrum.rates):
        return spectrum
    modes = eigenfunctions.find_principal_modes(pair_rates(spectrum, spectrum, options=options))
    monomials = eigenfunctions.list_driving_monomials(modes)
    min_count = MIN_PAIRS_PER_FEATURE * len(spectrum.rates) / CORE_FRACTION
    if not any(monomials) or len(pairs.training.states) < min_count:
        return spectrum
    distances, dt = dynamics.compute_distances(pairs.states, spectrum.points), dynamics.model.dt
    core = pairs.select_pairs(distances <= distances.quantile(CORE_FRACTION))
    matrix = torch.eye(len(dynamics.scale)).double() if projection is None else projection
    rates = [complex(x.rates.mean.real) if x.is_real else x.rates.mean for x in modes]
    arguments = spectrum.points @ matrix, modes, [cmath.exp(rate * dt) for rate in rates]

    def build_pairs(flow_map: RowFunction) -> SnapshotPairs:
        return SnapshotPairs(core.states @ matrix, flow_map(core.states) @ matrix, core.folds)

    fit = eigenfunctions.select_eigenfunctions(None, build_pairs(dynamics.flow_map), *arguments)
    members = [
        eigenfunctions.fit_eigenfunctions(fit.dictionary, build_pairs(member), *arguments).couplings
        for member in dynamics.ensemble
    ]
    variances = np.square(np.array(members or [fit.couplings]) - fit.couplings).mean(axis=0)
    terms = []
    for index in np.flatnonzero(list(map(len, monomials))):
        # A term is removable if the eigenvalues are off resonance, so their error counts too.
        errors = variances[index] ** 0.5 / dt, modes[index].rates.uncertainty
        error = float(np.linalg.norm([*errors, fit.residual * abs(rates[index])]))
        is_linear = all(len(monomial) == 1 for monomial in monomials[index])
        terms.append(ResonantTerm(rates[index], fit.couplings[index] / dt, error, is_linear))
    return replace(spectrum, resonant_terms=tuple(terms))
