"""Polynomial regression, with the degree selected on validation pairs."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import combinations, islice
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from deepkoop.basins.dynamics import ScaledDynamics
from deepkoop.data.pairs import SnapshotPairs
from deepkoop.estimation.regression import compute_finite_features
from deepkoop.matching.options import MatchOptions
from deepkoop.models.dictionaries import Dictionary, Polynomials
from deepkoop.models.expansion import BasisExpansion, FlowMap
from deepkoop.numerics.least_squares import factorize_least_squares
from deepkoop.numerics.progress import track_progress
from deepkoop.numerics.tensors import compute_rms, compute_std

Fit = TypeVar("Fit")

DEGREES = (1, 2, 3, 4, 5, 6, 8, 10, 12, 14, 16, 19, 22)
# A fit of the first size takes a few seconds. The second is for detecting redundant coordinates.
MAX_FEATURES, MAX_REDUNDANCY_FEATURES = 1_000, 100
# With fewer pairs for each feature, a fit oscillates between the samples.
MIN_PAIRS_PER_FEATURE = 5
# A larger dictionary must lower the validation error to this fraction.
MAX_ERROR_RATIO = 0.9
# Symmetric systems gain nothing from every second degree, so one failure does not end the search.
MAX_FAILURE_COUNT = 3
ROUNDING_TOLERANCE = 1e-11
MAX_STATE_DIMENSION = 12
# The states on which a projection is tested, and the subsets of the coordinates that are tried.
MAX_GRAPH_POINTS, MAX_SUBSET_COUNT = 1_500, 6


class Selection(NamedTuple, Generic[Fit]):
    """The best fit and its error, with the next two larger fits, or else the next smaller one."""

    fit: Fit
    error: float
    neighbors: tuple[Fit, ...]


def iterate_polynomials(
    pairs: SnapshotPairs, max_size: int = MAX_FEATURES, max_degree: int = DEGREES[-1]
) -> Iterator[Dictionary]:
    """Yield polynomial dictionaries of increasing degree, while the pairs determine them."""
    max_size = min(max_size, len(pairs.training.states) // MIN_PAIRS_PER_FEATURE)
    for degree in DEGREES:
        is_small = math.comb(len(pairs.scale) + degree, degree) <= max_size
        if degree == 1 or (is_small and degree <= max_degree):
            yield Polynomials(degree).adapt(torch.cat([pairs.states, pairs.next_states]))


def fit_polynomial_flow_map(pairs: SnapshotPairs) -> Selection[FlowMap]:
    """Select the polynomial flow map with the lowest validation error."""
    states, next_states = pairs.training.states, pairs.training.next_states
    fits = (fit_expansion(x, states, next_states) for x in iterate_polynomials(pairs))
    flow_maps = (FlowMap(fit.dictionary, fit.weights) for fit in fits)
    return select_best_fit(flow_maps, pairs.compute_validation_error)


def fit_expansion(dictionary: Dictionary, points: Tensor, values: Tensor) -> BasisExpansion:
    """Return the least-squares fit of (point, output) values in a dictionary's span."""
    problem = factorize_least_squares(compute_finite_features(dictionary, points))
    return BasisExpansion(dictionary, problem.solve_weights(values))


def select_best_fit(
    fits: Iterable[Fit], score: Callable[[Fit], float], tolerance: float = ROUNDING_TOLERANCE
) -> Selection[Fit]:
    """Try fits of increasing size until the error ``score`` is below ``tolerance`` or stalls."""
    tried: list[Fit] = []
    best, best_error = 0, math.nan
    for index, fit in enumerate(track_progress(fits, "Selecting the degree")):
        tried.append(fit)
        if (error := score(fit)) < MAX_ERROR_RATIO * best_error or math.isnan(best_error):
            best, best_error = index, error
        if best_error < tolerance or index - best >= MAX_FAILURE_COUNT:
            break
    neighbors = tried[best + 1 : best + 3] or tried[best - 1 : best]
    if best_error < ROUNDING_TOLERANCE:
        neighbors = [tried[best]]  # An exact fit has no bias, however poor the smaller one is.
    return Selection(tried[best], best_error, tuple(neighbors))


def find_independent_components(dynamics: ScaledDynamics, options: MatchOptions) -> Tensor:
    """Return the (coordinate, component) projection with the fewest that determine the others."""
    basis = _compute_principal_axes(dynamics)
    for rank in range(1, min(basis.shape[1], MAX_STATE_DIMENSION + 1)):
        projection, error = select_projection(dynamics, rank, options.redundancy_tolerance)
        if error < options.redundancy_tolerance:
            return projection
    return basis


def select_projection(
    dynamics: ScaledDynamics, rank: int, tolerance: float
) -> tuple[Tensor, float]:
    """Return the (coordinate, rank) projection over which the states are most nearly a graph.

    The leading principal components are tried first, and are kept if their relative error, which is
    also returned, is below ``tolerance``. Curvature can fold them where other coordinates do not.
    """
    basis, points = _compute_principal_axes(dynamics), dynamics.support.points
    if rank >= basis.shape[1]:
        return basis, 0.0
    points = points[:: 1 + len(points) // MAX_GRAPH_POINTS] - points.mean(dim=0)
    whitened = points @ basis / compute_std(points @ basis)
    candidates = [basis[:, list(x)] for x in combinations(range(rank + 1), rank)]
    if not dynamics.embedding.is_reduced:
        subsets = islice(combinations(range(len(basis)), rank), MAX_SUBSET_COUNT)
        candidates += [torch.diag(1 / dynamics.scale)[:, list(x)] for x in subsets]
    errors: list[float] = []
    for projection in candidates:
        inputs = points @ projection
        pairs = SnapshotPairs(inputs, inputs, torch.full((len(inputs),), -1))
        *_, dictionary = iterate_polynomials(pairs, MAX_REDUNDANCY_FEATURES)
        residuals = fit_expansion(dictionary, inputs, whitened)(inputs) - whitened
        errors.append(compute_rms(residuals) * (basis.shape[1] / (basis.shape[1] - rank)) ** 0.5)
        if errors[0] < tolerance:
            break
    return candidates[errors.index(min(errors))], min(errors)


def _compute_principal_axes(dynamics: ScaledDynamics) -> Tensor:
    points, embedding = dynamics.support.points, dynamics.embedding
    if embedding.is_reduced and embedding.is_linear:
        return torch.eye(points.shape[1], dtype=torch.float64)
    return factorize_least_squares(points - points.mean(dim=0)).basis
