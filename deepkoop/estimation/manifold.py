"""Finding the dimension and unfolded coordinates of the manifold on which single samples lie."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest

import torch
from torch import Tensor

from deepkoop.estimation.dictionary_search import MIN_PAIRS_PER_FEATURE
from deepkoop.estimation.regression import factorize_regression, find_first_near_best
from deepkoop.exceptions import ArgumentError
from deepkoop.models.dictionaries import RBF, Dictionary
from deepkoop.models.expansion import BasisExpansion
from deepkoop.numerics.isomap import compute_isomap
from deepkoop.numerics.least_squares import compress_rows
from deepkoop.numerics.sampling import select_farthest_points
from deepkoop.numerics.tensors import as_tensor, compute_std

MAX_DIMENSION = 6
ISOMAP_POINT_COUNT, CANDIDATE_COORDINATE_COUNT = 1_200, 16
# Too few neighbors leave gaps between trajectories, and too many connect distant sheets.
NEIGHBOR_COUNTS = (8, 20, 40)
# The encoder's Gaussians are wide, in RMS distances from the mean, so that it extrapolates well.
ENCODER_CENTER_COUNT, ENCODER_WIDTH, ENCODER_RIDGE = 400, 1.5, 3e-7
# In spacings of the centers.
DECODER_WIDTH = 2.75
DECODER_RIDGES = as_tensor([1e-4, 1e-6, 1e-8, 1e-10, 1e-12])
# The smallest dimension is selected whose error is within this factor of the best. The margin is
# wide, since surplus coordinates also spare the decoder some of the curvature.
MAX_ERROR_RATIO = 2.5
# As a fraction of the data's standard deviation. No coordinate is added to lower a smaller error.
NEGLIGIBLE_ERROR = 0.004
# The search ends when two more coordinates leave this fraction of the error.
MIN_STALLED_RATIO = 0.8


@dataclass(frozen=True)
class Parametrization:
    """Coordinates of a manifold, with their errors on validation samples.

    Attributes:
        encoder: Maps (..., component) points to (..., dimension) coordinates.
        error: The mean reconstruction error.
        linear_error: The same for as many principal components.
    """

    encoder: BasisExpansion
    error: float
    linear_error: float

    @property
    def dimension(self) -> int:
        return self.encoder.weights.shape[1]


@dataclass(frozen=True)
class ManifoldSearch:
    """Compares coordinates by how well they reconstruct samples of other trajectories.

    Where coordinates are folded, distant samples share them, so no decoder reconstructs both.

    Attributes:
        points: (point, component) samples in farthest-point order, with a total variance of one.
        is_validation: (point,) those from which no coordinates are derived.
    """

    points: Tensor
    is_validation: Tensor

    def select_parametrization(self, dimension: int | None = None) -> Parametrization:
        """Return the best coordinates of ``dimension``; by default of the smallest sufficient."""
        training = self.points[~self.is_validation]
        landmarks, dictionary = training[:ISOMAP_POINT_COUNT], build_encoder_dictionary(training)
        mean = training.mean(dim=0)
        directions = torch.linalg.svd(training - mean, full_matrices=False).Vh.T
        count = CANDIDATE_COORDINATE_COUNT
        pools = [(landmarks - mean) @ directions[:, :count]]
        pools += [compute_isomap(landmarks, count, size) for size in NEIGHBOR_COUNTS]
        weights = fit_expansion(dictionary, landmarks, torch.cat(pools, 1), ENCODER_RIDGE).weights
        sizes = [pool.shape[1] for pool in pools]
        encoders = [BasisExpansion(dictionary, part) for part in weights.split(sizes, dim=1)]
        remainders = (self.points[self.is_validation] - mean) @ directions
        best: list[Parametrization] = []
        for candidates in zip_longest(*map(self._add_coordinates, encoders)):
            encoder, error = min(filter(None, candidates), key=lambda candidate: candidate[1])
            linear_error = float(remainders[:, len(best) + 1 :].norm(dim=1).mean())
            best.append(Parametrization(encoder, error, linear_error))
            is_stalled = len(best) > 2 and error > MIN_STALLED_RATIO * best[-3].error
            is_complete = is_stalled or error < NEGLIGIBLE_ERROR or len(best) == MAX_DIMENSION
            if len(best) == dimension if dimension else is_complete:
                break
        if dimension and len(best) < dimension:
            raise ArgumentError(
                f"The latent dimension must be at most {len(best)}, the number of independent "
                f"coordinates found in the samples; got {dimension}. Use train_model for more."
            )
        if dimension:
            return best[-1]
        return best[find_first_near_best([x.error for x in best], MAX_ERROR_RATIO - 1)]

    def _add_coordinates(self, pool: BasisExpansion) -> Iterator[tuple[BasisExpansion, float]]:
        """Yield ever more combinations of a pool's coordinates, with their errors.

        Each is the one that those before it determine least, which skips their harmonics.
        """
        values = pool(self.points)
        targets, residuals = torch.cat([self.points, values], dim=1), values - values.mean(dim=0)
        mixing = values.new_zeros(values.shape[1], 0)
        while (dimension := mixing.shape[1] + 1) <= values.shape[1]:
            direction = torch.linalg.svd(residuals[~self.is_validation], full_matrices=False).Vh[0]
            mixing = torch.cat([mixing, direction[:, None]], dim=1)
            encoder = whiten_encoder(
                BasisExpansion(pool.dictionary, pool.weights @ mixing), self.points
            )
            codes = encoder(self.points)
            center_count = min(80 * dimension, 240)
            decoder = fit_decoder(codes, targets, self.is_validation, center_count)[0]
            errors, residuals = (targets - decoder(codes)).tensor_split([-values.shape[1]], dim=1)
            yield encoder, float(errors[self.is_validation].norm(dim=1).mean())


def build_encoder_dictionary(points: Tensor) -> RBF:
    """Return wide Gaussians at the first of some points in farthest-point order."""
    count = max(1, min(ENCODER_CENTER_COUNT, len(points) // MIN_PAIRS_PER_FEATURE))
    return RBF(points[:count], ENCODER_WIDTH * float(points.var(dim=0).sum().sqrt()))


def select_centers(points: Tensor, count: int) -> tuple[Tensor, float]:
    """Return the indices of up to ``count`` evenly distributed points, and their spacing."""
    count = max(2, min(count, len(points) // MIN_PAIRS_PER_FEATURE))
    indices = select_farthest_points(points, count)
    distances = torch.cdist(points[indices], points[indices]).fill_diagonal_(torch.inf)
    return indices, float(distances.amin(dim=1).median().nan_to_num(posinf=1.0))


def fit_expansion(
    dictionary: Dictionary, inputs: Tensor, targets: Tensor, ridge: float
) -> BasisExpansion:
    """Return the ridge regression of (row, output) targets on the features of the inputs."""
    rows = compress_rows(torch.cat([dictionary(inputs), targets], dim=1)) / len(inputs) ** 0.5
    features, targets = rows.tensor_split([-targets.shape[1]], dim=1)
    solver = factorize_regression(features, dictionary, 0)
    return BasisExpansion(dictionary, solver.solve_weights(targets, ridge))


def fit_decoder(
    codes: Tensor,
    targets: Tensor,
    is_validation: Tensor,
    center_count: int,
    width: float = DECODER_WIDTH,
) -> tuple[BasisExpansion, float, float]:
    """Regress on Gaussians of the codes, without the validation rows.

    Returns:
        The decoder, the ridge that the validation rows select, and their mean error.
    """
    inputs = codes[~is_validation]
    indices, spacing = select_centers(inputs / (scale := compute_std(inputs)), center_count)
    dictionary = RBF(inputs[indices], width * spacing * scale)
    rows = compress_rows(torch.cat([dictionary(inputs), targets[~is_validation]], dim=1))
    features, outputs = (rows / len(inputs) ** 0.5).tensor_split([-targets.shape[1]], dim=1)
    solver = factorize_regression(features, dictionary, codes.shape[1])
    weights = solver.solve_weights(outputs, DECODER_RIDGES)
    residuals = dictionary(codes[is_validation]) @ weights - targets[is_validation]
    errors = residuals.norm(dim=2).mean(dim=1).tolist()
    best = errors.index(min(errors))
    return BasisExpansion(dictionary, weights[best]), float(DECODER_RIDGES[best]), errors[best]


def compute_whitening(codes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and the matrix that give (row, code) values an identity covariance."""
    centered = codes - (mean := codes.mean(dim=0))
    covariance = centered.T @ centered / len(codes)
    jitter = 1e-12 * covariance.diagonal().sum() + 1e-100
    factor = torch.linalg.cholesky_ex(covariance + torch.diag(jitter.expand(len(mean)))).L
    return mean, torch.linalg.inv_ex(factor).inverse.T


def whiten_encoder(encoder: BasisExpansion, points: Tensor) -> BasisExpansion:
    """Return the encoder whose codes of ``points`` have zero mean and an identity covariance."""
    mean, matrix = compute_whitening(encoder(points))
    weights = encoder.weights @ matrix
    weights[0] -= mean @ matrix
    return BasisExpansion(encoder.dictionary, weights)
