"""Choosing point correspondences when the user has none.

Any scales of the principal eigenfunctions give a conjugacy. Those are chosen under which the two
data sets overlap most, so that the map covers as much of them as it can.
"""

import torch
from torch import Tensor

from deepkoop.matching.pins import Pins
from deepkoop.matching.principal import BasinPair
from deepkoop.numerics.sampling import select_farthest_points

# The samples of each system that stand for its data, and that are tried as correspondences.
SAMPLE_COUNT = 250
# Eigenfunctions are fitted on this fraction of a basin, since they diverge at its boundary.
CORE_FRACTION = 0.5


def choose_pins(pair: BasinPair) -> Pins:
    """Return as many corresponding samples of two basins as their modes need."""
    pair.check_pair_counts()
    fraction = CORE_FRACTION if all(x.has_enough_pairs(CORE_FRACTION) for x in pair.basins) else 1
    samples, values = [], []
    for basin in pair.basins:
        core = basin.select_core_pairs(fraction)
        samples.append(core.states[select_farthest_points(core.states / core.scale, SAMPLE_COUNT)])
        functions = basin.fit_eigenfunctions(None, pair.modes, fraction)(samples[-1])
        values.append(functions / functions.abs().square().mean(dim=0).sqrt())
    source, target = values
    # The first pin is where every eigenfunction is nearest its RMS, so that it fixes all scales.
    indices = [int(source.abs().log().abs().amax(dim=1).argmin())]
    scaled = min(
        (source * row / source[indices[0]] for row in target), key=lambda x: _compute_gap(x, target)
    )
    if count := max(len(mode.resonant_monomials) for mode in pair.modes):
        # Each resonant monomial needs another, and the spare ones improve the conditioning.
        indices += select_farthest_points(_split_parts(source), 4 * count + 1)[1:].tolist()
    nearest = torch.cdist(_split_parts(scaled[indices]), _split_parts(target)).argmin(dim=1)
    return Pins(samples[0][indices], samples[1][nearest])


def _compute_gap(source: Tensor, target: Tensor) -> float:
    """Return the mean distance from each of two clouds of (point, mode) values to the other."""
    distances = torch.cdist(_split_parts(source), _split_parts(target))
    return float(distances.amin(dim=0).mean() + distances.amin(dim=1).mean())


def _split_parts(values: Tensor) -> Tensor:
    return torch.view_as_real(values).flatten(1)
