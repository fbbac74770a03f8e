"""Fitting one candidate model on every fold, with every ridge at once."""

from dataclasses import dataclass

import torch
from torch import Tensor

from deepkoop.data.pairs import SnapshotPairs
from deepkoop.data.splitting import TrajectoryKFold
from deepkoop.estimation.cross_validation import ValidationWindows, compute_score
from deepkoop.estimation.regression import (
    compress_training_folds,
    compute_finite_features,
    factorize_regression,
    find_first_near_best,
    get_ridge_grid,
)
from deepkoop.models.dictionaries import Dictionary
from deepkoop.models.embedding import StateEmbedding
from deepkoop.models.expansion import FlowMap, build_jackknife_ensemble


@dataclass(frozen=True)
class EmbeddedPairs(SnapshotPairs):
    """Snapshot pairs, with the embedding that gave their states."""

    embedding: StateEmbedding

    @classmethod
    def from_indices(
        cls, indices: Tensor, folds: TrajectoryKFold, embedding: StateEmbedding
    ) -> "EmbeddedPairs":
        """Encode the pairs that start at some samples of the folds' buffer."""
        states, next_states = (embedding.encode_samples(folds.buffer, indices + k) for k in (0, 1))
        return cls(states, next_states, folds.sample_folds[indices], embedding)


@dataclass(frozen=True)
class Candidate:
    """A flow map fitted on all the pairs, with its versions that each omit one fold."""

    pairs: EmbeddedPairs
    flow_map: FlowMap
    ridge: float
    fold_flow_maps: FlowMap
    score: float

    @classmethod
    def from_weights(
        cls,
        pairs: EmbeddedPairs,
        dictionary: Dictionary,
        weights: Tensor,
        ridge: float,
        score: float,
    ) -> "Candidate":
        """Split (fold + 1, feature, state) weights, whose last are fitted on all the folds."""
        flow_map = FlowMap(dictionary, weights[-1].clone())
        return cls(pairs, flow_map, ridge, FlowMap(dictionary, weights[:-1, None]), score)

    @property
    def ensemble(self) -> list[FlowMap]:
        """Jackknife flow maps, which differ from ``flow_map`` by one standard error."""
        return build_jackknife_ensemble(self.flow_map, self.fold_flow_maps)

    def compute_squared_errors(self, windows: ValidationWindows) -> Tensor:
        """Return the (1, window) mean squared errors of the cross-validated rollouts."""
        return windows.evaluate_flow_maps(self.fold_flow_maps, self.pairs.embedding)


def fit_candidate(
    dictionary: Dictionary,
    pairs: EmbeddedPairs,
    windows: ValidationWindows,
    ridge: float | None = None,
) -> Candidate:
    """Fit a dictionary's flow map with the ridge that minimizes the validation error."""
    dimension = pairs.embedding.dimension
    ridges = get_ridge_grid(dictionary, dimension, ridge)
    matrix = torch.cat([compute_finite_features(dictionary, pairs.states), pairs.next_states], 1)
    weights = solve_folds(matrix, pairs.folds, windows.fold_count, dictionary, dimension, ridges)
    errors = windows.evaluate_flow_maps(FlowMap(dictionary, weights[:-1]), pairs.embedding)
    scores = compute_score(errors).tolist()
    best = find_first_near_best(scores)
    return Candidate.from_weights(
        pairs, dictionary, weights[:, best], float(ridges[best]), scores[best]
    )


def solve_folds(
    matrix: Tensor,
    folds: Tensor,
    fold_count: int,
    dictionary: Dictionary,
    dimension: int,
    ridges: Tensor,
    copies: int = 1,
) -> Tensor:
    """Regress the last ``dimension / copies`` columns on the others, without each fold in turn.

    Returns:
        (fold + 1, ridge, feature * copies, target) weights. The last are fitted on all the folds.
    """
    weights = []
    for rows in compress_training_folds(matrix, folds, fold_count):
        regressors, targets = rows.tensor_split([-(dimension // copies)], dim=1)
        solver = factorize_regression(regressors, dictionary, dimension, copies=copies)
        weights.append(solver.solve_weights(targets, ridges))
    return torch.stack(weights)
