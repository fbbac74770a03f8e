"""The sufficient statistics of extended DMD, accumulated in one pass over the data."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from deepkoop.data.trajectories import Trajectories, concatenate_segments
from deepkoop.estimation.regression import compute_finite_features
from deepkoop.models.dictionaries import Dictionary
from deepkoop.models.embedding import StateEmbedding
from deepkoop.numerics.gram import (
    MIN_GRAM_EIGENVALUE,
    GramAccumulator,
    WhitenedGramAccumulator,
    compute_min_eigenvalue,
)
from deepkoop.numerics.least_squares import compress_rows
from deepkoop.numerics.progress import track_progress
from deepkoop.numerics.tensors import RowFunction, get_block_row_count

# A probe of a few support points predicts whether the features need whitening. Dense clusters
# worsen the conditioning by about the margin. A wrong prediction costs a second pass.
MIN_PROBE_SIZE, PROBE_SIZE_PER_FEATURE, PROBE_MARGIN = 500, 10, 10.0
# With fewer pairs per probe point, whitening is cheaper than that risk.
MIN_PAIRS_PER_PROBE_POINT = 20


@dataclass(frozen=True)
class SufficientStatistics:
    """All that a fit needs of a set of snapshot pairs, in a size independent of their number.

    Attributes:
        rows: Least-squares rows for ``[features, state, next features, next state]``, where the
            state has its own columns only if the dictionary lacks it.
        pair_count: The number of pairs.
    """

    rows: Tensor
    pair_count: int

    @classmethod
    def from_pairs(
        cls, dictionary: Dictionary, states: Tensor, next_states: Tensor
    ) -> "SufficientStatistics":
        """Compute the statistics of (pair, state) pairs by one QR decomposition."""
        return cls(compress_rows(lift_pairs(dictionary, states, next_states)), len(states))

    @classmethod
    @torch.no_grad()
    def from_trajectories(
        cls, dictionary: Dictionary, data: Trajectories, embedding: StateEmbedding, points: Tensor
    ) -> "SufficientStatistics":
        """Stream through the data, lifting each sample once.

        Args:
            dictionary: The features.
            data: The trajectories.
            embedding: Maps them to states.
            points: (point, state) their support points, on the device to compute on.
        """
        delays, dimension = embedding.delays, embedding.dimension
        size = dictionary.count_columns(dimension) + (0 if dictionary.state else dimension)
        pair_count = int(np.maximum(data.lengths - delays - 1, 0).sum())
        block_size = get_block_row_count(points.device, size)

        def accumulate_blocks(sums: GramAccumulator, lift: RowFunction) -> GramAccumulator:
            with track_progress(None, "Fitting samples", data.sample_count) as bar:
                for segments in data.iterate_blocks(block_size, overlap=delays + 1):
                    samples = concatenate_segments(segments, points.device)
                    states = embedding.encode_trajectory(samples)
                    lengths = np.array([len(segment) for segment in segments])
                    if delays:  # Drop the windows that span two segments.
                        is_valid = np.concatenate([np.arange(n) < n - delays for n in lengths])
                        states = states[torch.as_tensor(is_valid[:-delays])]
                    rows = _append_state(dictionary, states, lift(states))
                    sums.add_block(rows, torch.as_tensor((lengths - delays).cumsum() - 1))
                    bar.update(len(states))
            return sums

        checked_lift = partial(compute_finite_features, dictionary)
        points = points[: max(MIN_PROBE_SIZE, PROBE_SIZE_PER_FEATURE * size)]
        probe = _append_state(dictionary, points, checked_lift(points))
        if (
            pair_count > MIN_PAIRS_PER_PROBE_POINT * len(probe)
            and compute_min_eigenvalue(probe.T @ probe) > PROBE_MARGIN * MIN_GRAM_EIGENVALUE
            and (sums := accumulate_blocks(GramAccumulator(probe), dictionary)).is_well_conditioned
        ):
            return cls(sums.compute_rows(), pair_count)
        sums = accumulate_blocks(WhitenedGramAccumulator(probe), checked_lift)
        return cls(sums.compute_rows(), pair_count)

    def __add__(self, other: "SufficientStatistics") -> "SufficientStatistics":
        rows = compress_rows(torch.cat([self.rows.to(other.rows), other.rows]))
        return SufficientStatistics(rows, self.pair_count + other.pair_count)

    def split_columns(
        self, dictionary: Dictionary, dimension: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return mean-scaled rows of the features, the next features and the state."""
        rows, next_rows = (self.rows / self.pair_count**0.5).chunk(2, dim=1)
        size = dictionary.count_columns(dimension)
        offset = int(dictionary.constant) if dictionary.state else size
        return rows[:, :size], next_rows[:, :size], rows[:, offset : offset + dimension]


def lift_pairs(dictionary: Dictionary, states: Tensor, next_states: Tensor) -> Tensor:
    """Return one row for each pair, with the columns of ``SufficientStatistics.rows``."""
    lift = partial(compute_finite_features, dictionary)
    return torch.cat([_append_state(dictionary, x, lift(x)) for x in (states, next_states)], dim=1)


def _append_state(dictionary: Dictionary, states: Tensor, features: Tensor) -> Tensor:
    return features if dictionary.state else torch.cat([features.T, states.T]).T
