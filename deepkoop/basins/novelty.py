"""The stitching paper's out-of-distribution test of a trajectory, with a relative residual.

The paper's own residual is absolute. Gaussians vanish outside the data, and so does that residual,
which makes the test worse than chance.
"""

from dataclasses import dataclass

import numpy as np
import torch

from deepkoop.basins.dynamics import ScaledDynamics
from deepkoop.basins.spectral import fit_indicator_operator
from deepkoop.data.splitting import FOLD_COUNT, assign_folds
from deepkoop.data.trajectories import Trajectories
from deepkoop.estimation.edmd import EDMDModel, solve_operator
from deepkoop.estimation.statistics import SufficientStatistics
from deepkoop.models.operators import LeastSquaresOperator
from deepkoop.numerics.sampling import rank_within_grid_cell
from deepkoop.numerics.tensors import Array, as_tensor

# The number of steps over which the operator must predict the features.
RESIDUAL_HORIZON = 10


@dataclass(frozen=True)
class ResidualTest:
    """Flags a trajectory whose residual exceeds the cross-validated one of every typical one.

    With m typical trajectories, the expected false positive rate is at most 1 / (m + 1).
    """

    model: EDMDModel
    threshold: float

    @classmethod
    def fit(cls, data: Trajectories, dynamics: ScaledDynamics, is_typical: Array) -> "ResidualTest":
        """Fit the operator in a model's states. The typical trajectories set the threshold."""
        model = fit_indicator_operator(data, dynamics)
        indices = np.flatnonzero(data.lengths > model.delays + 1)
        fold_indices = assign_folds(len(indices), FOLD_COUNT).numpy()
        folds = [indices[fold_indices == fold] for fold in range(min(FOLD_COUNT, len(indices)))]
        if len(folds) < 2:
            return cls(model, np.inf)
        dictionary, embedding, points = model.dictionary, model.embedding, model.support_points
        statistics = [
            SufficientStatistics.from_trajectories(dictionary, data.select(fold), embedding, points)
            for fold in folds
        ]
        scores = []
        for index, fold in enumerate(folds):
            first, *others = statistics[:index] + statistics[index + 1 :]
            operator = solve_operator(dictionary, sum(others, first), embedding.dimension)
            typical = fold[is_typical[fold]]
            scores += [_compute_residual(data.runs[k], model, operator) for k in typical]
        return cls(model, max(scores, default=np.inf))

    def flag_trajectories(self, data: Trajectories) -> Array:
        """Return which trajectories are out of distribution."""
        scores = [_compute_residual(x, self.model, self.model.koopman_operator) for x in data.runs]
        return np.array(scores) > self.threshold


def _compute_residual(samples: Array, model: EDMDModel, operator: LeastSquaresOperator) -> float:
    """Return the median over k of ``|lift(x_k) K^n - lift(x_(k+n))| / |lift(x_(k+n))|``."""
    if len(samples) < model.delays + 2:
        return 0.0
    states = model.embedding.encode_trajectory(as_tensor(samples))
    horizon = min(RESIDUAL_HORIZON, len(states) // 2)
    # Each grid cell counts once. Otherwise the attractor would dominate the median.
    mask = rank_within_grid_cell(states[:-horizon], torch.arange(len(states) - horizon)) == 0
    features, targets = map(model.dictionary, (states[:-horizon][mask], states[horizon:][mask]))
    power = torch.linalg.matrix_power(operator.reduced_matrix, horizon - 1)
    errors = (features @ operator.basis @ power @ operator.transition - targets).norm(dim=1)
    return float((errors / targets.norm(dim=1)).nan_to_num(torch.inf).median())
