"""The structures of a model with controls, and their one-step regression on every fold."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from deepkoop.estimation.controlled.free_runs import FreeRuns, score_errors
from deepkoop.estimation.controlled.samples import ControlledSamples, Layout
from deepkoop.estimation.regression import (
    RIDGES,
    compress_training_folds,
    compute_finite_features,
    factorize_regression,
    find_first_near_best,
    get_ridge_grid,
)
from deepkoop.models.control_maps import ControlledFlowMap
from deepkoop.models.dictionaries import Dictionary
from deepkoop.models.dictionaries.controlled import ControlDictionary
from deepkoop.models.expansion import FlowMap
from deepkoop.numerics.tensors import compute_std

# How the controls enter: added to the features, also multiplying them, or as their arguments.
COUPLINGS = ("affine", "bilinear", "nonlinear")
# In standard deviations. In this unit, products shrink with their degree on most of the data.
PRODUCT_SCALE = 2.5
# Long free runs are costly, so the smallest ridges are spaced more widely.
RIDGE_GRID = RIDGES[[0, 1, 2, 3, 4, 6, 9]]
# The largest ridge within this fraction of the best error is selected, as it extrapolates best.
RIDGE_MARGIN = 0.05


@dataclass(frozen=True)
class Structure:
    """Which regressors enter nonlinearly. All of them enter linearly.

    Attributes:
        layout: The regressors.
        coupling: One of ``COUPLINGS``.
        depth: The number of latest samples of the outputs and controls that enter nonlinearly.
    """

    layout: Layout
    coupling: str = "affine"
    depth: int = 1

    def get_columns(self, samples: ControlledSamples) -> tuple[list[int], list[int]]:
        """Return the regressors of the state, and of the inputs, that may enter nonlinearly."""
        layout, window, count = self.layout, self.layout.window, samples.control_count
        dimension = samples.channel_count * (layout.delays + 1)
        first = max(0, dimension - self.depth * samples.channel_count)
        if layout.encoder is not None:
            first, dimension = 0, layout.encoder.shape[2] + samples.channel_count
        end = dimension + count * window.row_count
        start = max(dimension, end - count * (self.depth + window.has_feedthrough))
        return list(range(first, dimension)), list(range(start, end))

    def get_arguments(self, samples: ControlledSamples) -> list[int]:
        """Return the regressors that the nonlinear features take."""
        states, inputs = self.get_columns(samples)
        return states + inputs if self.coupling == "nonlinear" else states

    def build_dictionary(
        self, base: Dictionary, samples: ControlledSamples, regressors: Tensor
    ) -> ControlDictionary:
        """Return the dictionary of all ``regressors``, given one of ``get_arguments``."""
        factors = self.get_columns(samples)[1] if self.coupling == "bilinear" else []
        scaling = torch.stack([regressors.mean(dim=0), PRODUCT_SCALE * compute_std(regressors)])
        is_latent = self.layout.encoder is not None
        return ControlDictionary(base, self.get_arguments(samples), factors, scaling, is_latent)


@dataclass(frozen=True)
class ControlledCandidate:
    """A flow map fitted on all the data, with its versions that each omit one fold.

    Attributes:
        structure: Its regressors.
        flow_map: The map.
        fold_weights: (fold, feature, column) the weights without each fold.
        ridge: The regularization of the one-step regression.
        errors: (window, step, channel) the cross-validated free-run errors.
    """

    structure: Structure
    flow_map: ControlledFlowMap
    fold_weights: Tensor
    ridge: float
    errors: Tensor

    @classmethod
    def from_weights(
        cls,
        structure: Structure,
        dictionary: Dictionary,
        weights: Tensor,
        ridges: Tensor,
        runs: FreeRuns,
    ) -> "ControlledCandidate":
        """Select from (fold + 1, ridge, feature, column) weights, the last fitted on all folds."""
        flow_maps = ControlledFlowMap(
            FlowMap(dictionary, weights[:-1]), runs.samples.get_limits(weights.shape[-1])
        )
        errors = runs.evaluate_steps(flow_maps, structure.layout, len(ridges))
        best = find_first_near_best(score_errors(errors).tolist(), RIDGE_MARGIN)
        flow_map = flow_maps.replace_weights(weights[-1, best].clone())
        return cls(structure, flow_map, weights[:-1, best], float(ridges[best]), errors[best])

    @cached_property
    def score(self) -> float:
        return float(score_errors(self.errors))

    def revalidate(self, runs: FreeRuns) -> "ControlledCandidate":
        """Return the candidate with its errors on other windows."""
        weights = torch.cat([self.fold_weights, self.flow_map.weights[None]])[:, None]
        ridges = weights.new_tensor([self.ridge])
        return self.from_weights(self.structure, self.flow_map.dictionary, weights, ridges, runs)


def fit_one_step(
    structure: Structure, base: Dictionary, indices: Tensor, runs: FreeRuns, ridge: float | None
) -> ControlledCandidate:
    """Regress the outputs after the samples ``indices``, with the ridge that validates best."""
    samples = runs.samples
    regressors = samples.gather_regressors(structure.layout, indices)
    dictionary = structure.build_dictionary(base, samples, regressors)
    dimension = regressors.shape[1]
    ridges = get_ridge_grid(dictionary, dimension, ridge, RIDGE_GRID)
    targets = samples.buffer.values[indices + 1, : samples.channel_count]
    matrix, weights = torch.cat([compute_finite_features(dictionary, regressors), targets], 1), []
    for rows in compress_training_folds(matrix, samples.folds[indices], samples.fold_count):
        features, values = rows.tensor_split([-samples.channel_count], dim=1)
        solver = factorize_regression(features, dictionary, dimension)
        weights.append(solver.solve_weights(values, ridges))
    return ControlledCandidate.from_weights(
        structure, dictionary, torch.stack(weights), ridges, runs
    )
