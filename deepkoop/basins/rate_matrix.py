"""A continuous-time Markov chain between metastable sets."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse.csgraph import shortest_path
from scipy.special import gammaincinv, ndtri

from deepkoop.numerics.tensors import Array

BOUND_CONFIDENCE, MIN_NORMAL_COUNT = 0.95, 20
# The quantiles of a normal variable that lie one standard deviation from its mean.
ERROR_QUANTILES = (0.1587, 0.8413)


@dataclass(frozen=True)
class Kinetics:
    """The transitions between metastable sets, in the data's time unit.

    Attributes:
        rates: (from, to) the generator: its rows sum to zero. A transition that was never observed
            has the rate zero.
        rate_errors: Their standard errors; NaN for such a transition.
        rate_bounds: Their 95% upper confidence limits; NaN on the diagonal.
        counts: (from, to) the observed transitions between the sets' cores.
        weights: (set,) the stationary probabilities; NaN unless every set was seen to lead to
            every other.
        weight_errors: Their standard errors.
        passage_times: (from, to) the mean first-passage times; infinite where the observed
            transitions need not lead to the set.
        passage_time_errors: Their standard errors.
    """

    rates: Array
    rate_errors: Array
    rate_bounds: Array
    counts: Array
    weights: Array
    weight_errors: Array
    passage_times: Array
    passage_time_errors: Array

    @classmethod
    def from_matrices(cls, matrices: Array, counts: Array, times: Array, dt: float) -> "Kinetics":
        """Convert one-step transition matrices.

        Args:
            matrices: (1 + replicate, from, to) the estimate, and others one standard error from it.
            counts: (from, to) the observed transitions.
            times: (set,) the time that the data spent in each set.
            dt: The time step.
        """
        values, vectors = np.linalg.eig(matrices)
        logarithms = (vectors * np.log(values + 0j)[:, None] @ np.linalg.pinv(vectors)).real / dt
        is_observed, is_diagonal = counts > 0, np.eye(len(counts), dtype=bool)
        # With a few transitions, the operator's estimate can be negative, and their count cannot.
        floors = counts / times[:, None] / (1 + counts)
        generators = np.where(is_observed, np.maximum(logarithms, floors), 0.0)
        generators -= is_diagonal * generators.sum(axis=2, keepdims=True)
        is_reachable = np.isfinite(shortest_path(is_observed.astype(float), unweighted=True))
        weights = _compute_weights(generators, is_reachable)
        passage_times = _compute_passage_times(generators, is_reachable)
        rates, errors = generators[0], _compute_errors(generators)
        # A count of rare events is Poisson, which the replicates underestimate if it is small.
        totals = counts + np.diag(counts.sum(axis=1))
        errors = errors.clip(np.abs(rates) / (1 + totals) ** 0.5 * (totals < MIN_NORMAL_COUNT))
        bounds = gammaincinv(counts + 1, BOUND_CONFIDENCE) / times[:, None]
        bounds = np.maximum(bounds, rates + ndtri(BOUND_CONFIDENCE) * errors)
        return cls(
            rates,
            np.where(rates != 0, errors, np.nan),
            np.where(is_diagonal, np.nan, bounds),
            counts,
            weights[0],
            _compute_errors(weights),
            passage_times[0],
            _compute_errors(passage_times),
        )


def count_transitions(cores: Array, lengths: Array, set_count: int) -> Array:
    """Return the (from, to) numbers of moves between cores, which ignore recrossings of a boundary.

    Args:
        cores: (sample,) the set whose core holds each sample of all trajectories, or -1.
        lengths: (trajectory,) their numbers of samples.
        set_count: The number of sets.
    """
    trajectories, labels = (
        np.repeat(np.arange(len(lengths)), lengths)[cores >= 0],
        cores[cores >= 0],
    )
    is_move = (np.diff(labels) != 0) & (np.diff(trajectories) == 0)
    counts = np.zeros((set_count, set_count), dtype=int)
    np.add.at(counts, (labels[:-1][is_move], labels[1:][is_move]), 1)
    return counts


def _compute_weights(generators: Array, is_reachable: Array) -> Array:
    if not is_reachable.all():
        return np.full(generators.shape[:2], np.nan)
    # The balance equations are dependent, so normalization replaces the first.
    equations = generators.copy()
    equations[..., 0] = 1
    return np.asarray(np.linalg.inv(equations)[:, 0])


def _compute_passage_times(generators: Array, is_reachable: Array) -> Array:
    times = np.where(np.eye(len(is_reachable)), 0.0, np.full(generators.shape, np.inf))
    for target in range(len(is_reachable)):
        is_move = generators[0] > 0
        is_move[target] = False
        is_visited = np.isfinite(shortest_path(is_move.astype(float), unweighted=True))
        # Arrival is certain if every set that can come first also leads to the target.
        is_certain = (~is_visited | is_reachable[:, target]).all(axis=1)
        if len(indices := np.setdiff1d(np.flatnonzero(is_certain), [target])):
            times[:, indices, target] = -np.linalg.inv(generators[:, indices][..., indices]).sum(2)
    return times


def _compute_errors(estimates: Array) -> Array:
    """Return the spread of the replicates, from quantiles since a time's distribution is skewed."""
    with np.errstate(invalid="ignore"):
        low, high = np.quantile(estimates[1:], ERROR_QUANTILES, axis=0)
        return np.asarray((high - low) / 2)
