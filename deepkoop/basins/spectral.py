"""The stitching paper's spectral count: each eigenvalue at one marks an invariant set."""

from dataclasses import dataclass

import torch
from scipy.linalg import qr

from deepkoop.basins.dynamics import ScaledDynamics
from deepkoop.data.trajectories import Trajectories
from deepkoop.estimation.edmd import EDMDModel, fit_edmd
from deepkoop.estimation.statistics import SufficientStatistics
from deepkoop.exceptions import ArgumentError, format_list
from deepkoop.models.dictionaries import RBF
from deepkoop.models.model import KoopmanModel
from deepkoop.numerics.devices import CPU, move_to_device
from deepkoop.numerics.neighbors import NearestNeighbors
from deepkoop.numerics.tensors import Array, ArrayOrTensor, NestedList, compute_std, convert_like
from deepkoop.validation import check_positive

# A point at which every indicator is smaller belongs to no set.
MIN_INDICATOR = 1e-3
# Density is 1 / (the distance to this nearest neighbor + an offset that makes dense clusters tie).
DENSITY_NEIGHBOR_RANK, DENSITY_OFFSET = 16, 1e-3
# The paper's Gaussians, free of units: their count, and their width in standard deviations.
GAUSSIANS_PER_STATE, MAX_GAUSSIANS, GAUSSIAN_WIDTH = 15, 150, 0.4


@dataclass(frozen=True, eq=False)
class InvariantSets:
    """The sets that the eigenfunctions of eigenvalue one mark. ``invariant_sets`` returns one.

    Attributes:
        multipliers: (set,) the discrete-time eigenvalues within the tolerance of one.
        points: (set, channel) a point of each set, where its indicator is one and the others zero.
        weights: (feature, set) the indicators are ``lift(x) @ weights``.
        model: The model whose spectrum this is.

    Example:
        >>> import numpy as np
        >>> import deepkoop as dk
        >>> sets = dk.invariant_sets(dk.fit(dk.Trajectories(0.9 ** np.arange(50), dt=0.1)))
        >>> sets.indicators([[0.5]]).round(6)
        array([[1.]])
    """

    multipliers: Array
    points: Array
    weights: torch.Tensor
    model: KoopmanModel

    @property
    def count(self) -> int:
        """The number of eigenvalues at one."""
        return len(self.multipliers)

    def indicators(self, points: ArrayOrTensor | NestedList) -> ArrayOrTensor:
        """Return the (point, set) values of real eigenfunctions that each indicate one set."""
        features = torch.as_tensor(self.model.lift(points))
        return convert_like(features @ self.weights.to(features.device), points)

    def assign(self, points: ArrayOrTensor | NestedList) -> ArrayOrTensor:
        """Return the set whose indicator is largest at each point; -1 if all are negligible."""
        values = torch.as_tensor(self.indicators(points))
        floor = values.new_full((len(values), 1), MIN_INDICATOR)
        return convert_like(torch.cat([floor, values], dim=1).argmax(dim=1) - 1, points)

    def __repr__(self) -> str:
        distances = format_list([f"{abs(multiplier - 1):.1e}" for multiplier in self.multipliers])
        return f"InvariantSets({self.count} eigenvalues at 1, at distances [{distances}])"


@torch.no_grad()
def invariant_sets(model: KoopmanModel, *, tolerance: float = 1e-3) -> InvariantSets:
    """Count a model's eigenvalues at one, and find the sets that their eigenfunctions mark.

    This is Proposition 3 of the stitching paper. The eigenfunctions of a repeated eigenvalue can
    mix, even into complex pairs, so their real span is transformed until each function is one on
    its own set and zero on the others. The count is only evidence: rely on ``find_basins``.

    Args:
        model: A result of ``fit``.
        tolerance: The maximum distance of a discrete-time eigenvalue from one.

    Returns:
        The eigenvalues, and an indicator function of each set.

    Raises:
        ArgumentError: If ``model`` is not a result of ``fit``, or ``tolerance`` is not positive.

    Example:
        >>> import numpy as np
        >>> import deepkoop as dk
        >>> dk.invariant_sets(dk.fit(dk.Trajectories(0.9 ** np.arange(50), dt=0.1))).count
        1
    """
    if not isinstance(model, KoopmanModel):
        raise ArgumentError(f"`model` must be a result of fit; got {type(model).__name__}.")
    indices = model.spectrum.unit_multipliers(check_positive("tolerance", tolerance))
    multipliers, vectors = model.spectrum.multipliers[indices], model.spectrum.vectors[:, indices]
    span = torch.where(torch.as_tensor(multipliers.imag < 0), vectors.imag, vectors.real)
    values = model.dictionary(states := model.support_points) @ span
    # Fitted indicators overshoot away from the attractors, so dense regions are preferred.
    neighbors = NearestNeighbors(states, compute_std(states))
    distances = neighbors.find_nearest(states, rank=DENSITY_NEIGHBOR_RANK)[0] + DENSITY_OFFSET
    pivots = qr((values.T / distances).numpy(force=True), mode="r", pivoting=True)[1]
    rows = sorted(pivots[: len(indices)].tolist(), key=lambda row: states[row].tolist())
    points = model.embedding.decode_states(states[rows]).numpy(force=True)
    return InvariantSets(multipliers, points, span @ torch.linalg.pinv(values[rows]), model)


def fit_indicator_operator(data: Trajectories, dynamics: ScaledDynamics) -> EDMDModel:
    """Fit the stitching paper's global operator, of narrow Gaussians alone, in a model's states.

    Smooth dictionaries forecast far better, but cannot represent a basin's indicator, so their only
    eigenvalue at one is the constant's.
    """
    embedding = move_to_device(dynamics.embedding, dynamics.device)
    points, dimension = dynamics.support.points.to(dynamics.device), embedding.dimension
    width = GAUSSIAN_WIDTH * (dimension / 2) ** 0.5 * compute_std(points)
    count = min(GAUSSIANS_PER_STATE * dimension, MAX_GAUSSIANS)
    dictionary = RBF(count, width, constant=False, state=False).adapt(points)
    statistics = SufficientStatistics.from_trajectories(dictionary, data, embedding, points)
    model = fit_edmd(dictionary, statistics, embedding, points, dynamics.model.dt, 0.0)
    return move_to_device(model, CPU)
