"""Extended dynamic mode decomposition (Williams, Kevrekidis and Rowley, 2015)."""

from dataclasses import replace

import torch
from torch import Tensor

from deepkoop.data.buffer import SUPPORT_POINT_COUNT, SampleBuffer
from deepkoop.data.trajectories import (
    Trajectories,
    check_compatible,
    check_model_angles,
    check_trajectories,
)
from deepkoop.estimation.options import SearchOptions
from deepkoop.estimation.regression import factorize_regression
from deepkoop.estimation.residual_dmd import compute_spectrum
from deepkoop.estimation.statistics import SufficientStatistics
from deepkoop.models.angle_embedding import AngleEmbedding
from deepkoop.models.angle_models import attach_angles
from deepkoop.models.calibration import CalibrationWindows
from deepkoop.models.chained_embedding import ChainedEmbedding, attach_embedding
from deepkoop.models.dictionaries import Dictionary
from deepkoop.models.embedding import StateEmbedding
from deepkoop.models.expansion import FlowMap
from deepkoop.models.model import KoopmanModel
from deepkoop.models.operators import LeastSquaresOperator
from deepkoop.models.spectrum import Spectrum
from deepkoop.numerics.devices import CPU, Device, move_to_device, resolve_device
from deepkoop.numerics.sampling import subsample_by_grid_cell
from deepkoop.numerics.tensors import compute_rms, compute_std


class EDMDModel(KoopmanModel):
    """A least-squares model that keeps its ``statistics``, so that it can be updated."""

    koopman_operator: LeastSquaresOperator

    def __init__(
        self,
        embedding: StateEmbedding,
        flow_map: FlowMap,
        koopman_operator: LeastSquaresOperator,
        spectrum: Spectrum,
        support_points: Tensor,
        ridge: float,
        statistics: SufficientStatistics,
        options: SearchOptions,
        calibration: CalibrationWindows | None = None,
    ) -> None:
        super().__init__(embedding, flow_map, koopman_operator, spectrum, support_points, ridge)
        self.statistics, self.options = replace(statistics, rows=statistics.rows.cpu()), options
        self.calibration = calibration
        if not self.dictionary.state:
            # There is no validation set, but the error of reading the state from the features is
            # what limits such a flow map. It is taken as a fraction of one step.
            output_matrix, scale = (
                koopman_operator.output_matrix.cpu(),
                compute_std(support_points).cpu(),
            )
            features, next_features, states = self.statistics.split_columns(
                self.dictionary, len(scale)
            )
            error = compute_rms((features @ output_matrix - states) / scale)
            step_length = compute_rms((next_features - features) @ output_matrix / scale)
            self.validation_error = error / max(step_length, 1e-300)

    def update(self, more: Trajectories, *, device: Device = None) -> "EDMDModel":
        check_trajectories(more, "more")
        check_compatible(more, self.names, self.dt)
        check_model_angles(more, self.embedding.angles)
        more.check_cuts(self.embedding.angles)
        device = resolve_device(device)
        model = move_to_device(self, device)
        dictionary, embedding = model.dictionary, model.embedding
        buffer = SampleBuffer.from_random_windows(more, self.delays, device=device)
        points = embedding.compute_support_points(buffer)
        added = SufficientStatistics.from_trajectories(dictionary, more, embedding, points)
        points = torch.cat([model.support_points, points])
        points = subsample_by_grid_cell(points, SUPPORT_POINT_COUNT)
        updated = fit_edmd(
            dictionary,
            self.statistics + added,
            embedding,
            points,
            self.dt,
            self.ridge,
            self.options,
        )
        updated.calibration = self.calibration
        return move_to_device(updated, CPU)


def solve_operator(
    dictionary: Dictionary, statistics: SufficientStatistics, dimension: int
) -> LeastSquaresOperator:
    """Return the K that minimizes ``|lift(x_next) - lift(x) @ K|^2``, without regularization."""
    features, next_features, states = statistics.split_columns(dictionary, dimension)
    solver = factorize_regression(features, dictionary, dimension)
    if dictionary.state:
        state_indices = torch.arange(features.shape[1])[:, None] - int(dictionary.constant)
        output_matrix = (state_indices == torch.arange(dimension)).to(features)
    else:
        output_matrix = solver.solve_weights(states)
    transition = solver.orthonormal_rows.T @ next_features
    return LeastSquaresOperator(
        solver.basis, transition, output_matrix, solver.squared_singular_values
    )


def fit_edmd(
    dictionary: Dictionary,
    statistics: SufficientStatistics,
    embedding: StateEmbedding,
    support_points: Tensor,
    dt: float,
    ridge: float,
    options: SearchOptions | None = None,
) -> EDMDModel:
    """Return the EDMD model, whose flow map is the operator followed by the output matrix."""
    if isinstance(embedding, AngleEmbedding):  # The modes need an affine decoder.
        model = fit_edmd(dictionary, statistics, embedding.base, support_points, dt, ridge, options)
        return attach_angles(model, embedding.names, embedding.angles)
    if not embedding.is_linear or isinstance(embedding, ChainedEmbedding):
        identity = StateEmbedding(tuple(map(str, range(embedding.dimension))))
        model = fit_edmd(dictionary, statistics, identity, support_points, dt, ridge, options)
        return attach_embedding(move_to_device(model, CPU), move_to_device(embedding, CPU))
    options = options or SearchOptions()
    operator = solve_operator(dictionary, statistics, embedding.dimension).apply_ridge(ridge)
    spectrum = compute_spectrum(
        operator, dictionary, statistics, embedding, dt, options, ridge=ridge
    )
    flow_map = FlowMap(dictionary, operator.basis @ (operator.transition @ operator.output_matrix))
    return EDMDModel(
        embedding, flow_map, operator, spectrum, support_points, ridge, statistics, options
    )
