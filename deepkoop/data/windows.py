"""Batches of trajectory windows, read on demand, so that memory-mapped data are never loaded."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from deepkoop.data.pairs import TrajectoryBatch
from deepkoop.data.trajectories import Trajectories
from deepkoop.numerics.sampling import compute_cell_capacity, rank_within_grid_cell
from deepkoop.numerics.tensors import (
    Array,
    as_tensor,
    compute_std,
    draw_normal,
    draw_permutation,
)

# Smaller data are concatenated, so that a batch takes one indexing operation.
MAX_CONCATENATED_VALUES = 2**23
# The number of values that are read at once.
BLOCK_VALUES = 2**20
# Above these numbers of windows or of values, dense clusters are not searched for.
MAX_THINNED_WINDOWS, MAX_THINNED_VALUES = 2_000_000, 10**9
# Dense clusters of wider data are found in this many random directions.
MAX_GRID_DIMENSION = 4


class WindowSampler:
    """The windows of ``delays + 1 + horizon`` samples, without the excess of dense clusters.

    Trajectories spend most of their samples at attractors, which would otherwise fill the batches.
    A trajectory that is shorter than a window gives one, with a mask, if it has a snapshot pair.
    """

    def __init__(self, data: Trajectories, delays: int, horizon: int, seed: int = 0) -> None:
        self.data, self.delays, self.length = data, delays, delays + 1 + horizon
        self._counts = np.maximum(data.lengths - self.length + 1, data.lengths > delays + 1)
        self._offsets = self._counts.cumsum() - self._counts
        self._sources: list[Sequence[Array]] = [data.runs, data.controls]
        self._source_indices, self._source_offsets = np.arange(len(data)), 0 * data.lengths
        if data.sample_count * data.dimension <= MAX_CONCATENATED_VALUES:
            self._sources = [[np.concatenate(arrays)] for arrays in self._sources]
            self._source_indices = 0 * self._source_indices
            self._source_offsets = data.lengths.cumsum() - data.lengths
        self._kept_indices: Array | None = None
        if 0 < len(self) <= min(MAX_THINNED_WINDOWS, MAX_THINNED_VALUES // data.dimension):
            self._kept_indices = self._thin_dense_clusters(seed)

    def __len__(self) -> int:
        return int(self._counts.sum()) if self._kept_indices is None else len(self._kept_indices)

    def read_batch(self, indices: Array) -> TrajectoryBatch:
        """Return some windows, whose observations are (window, time, *observation_shape)."""
        positions = indices if self._kept_indices is None else self._kept_indices[indices]
        runs = self._offsets.searchsorted(positions, side="right") - 1
        times = (positions - self._offsets[runs])[:, None] + np.arange(self.length)
        last_times = self.data.lengths[runs, None] - 1
        rows = np.minimum(times, last_times) + self._source_offsets[runs, None]
        observations, controls = (
            _gather_rows(arrays, self._source_indices[runs], rows) for arrays in self._sources
        )
        observations = observations.unflatten(-1, self.data.observation_shape)
        return TrajectoryBatch(observations, controls, torch.as_tensor(times <= last_times))

    def space_indices(self, max_windows: int, max_values: float = np.inf) -> Array:
        """Return evenly spaced window indices, within a number of windows and of values."""
        limit = min(max_windows, max(2, max_values / (self.length * self.data.dimension)))
        count = min(len(self), int(limit))
        return np.arange(count) * len(self) // max(count, 1)

    def iterate_batches(self, indices: Array) -> Iterator[TrajectoryBatch]:
        """Yield the windows of ``indices``, in batches of bounded size."""
        size = min(max(1, BLOCK_VALUES // self.data.dimension), 2**14) // self.length + 1
        for start in range(0, len(indices), size):
            yield self.read_batch(indices[start : start + size])

    def _thin_dense_clusters(self, seed: int) -> Array:
        data, projection = self.data, np.eye(min(self.data.dimension, MAX_GRID_DIMENSION))
        if data.dimension > MAX_GRID_DIMENSION:
            samples = self.read_batch(self.space_indices(1_000, BLOCK_VALUES)).observations
            std = compute_std(samples.reshape(-1, data.dimension).double())
            projection = (draw_normal(data.dimension, MAX_GRID_DIMENSION) / std[:, None]).numpy()
        size = max(1, BLOCK_VALUES // data.dimension)
        blocks = [
            run[self.delays :][:count][start : start + size] @ projection
            for run, count in zip(data.runs, self._counts.tolist(), strict=True)
            for start in range(0, count, size)
        ]
        order = draw_permutation(len(self), seed=seed)
        ranks = rank_within_grid_cell(as_tensor(np.concatenate(blocks)), order)
        return np.flatnonzero(ranks < compute_cell_capacity(ranks))


def _gather_rows(sources: Sequence[Array], source_indices: Array, rows: Array) -> Tensor:
    """Return ``sources[source_indices[i]][rows[i]]`` for each ``i``, as floats."""
    if not sources[0].shape[1]:
        values = np.empty((*rows.shape, 0))
    elif len(sources) == 1:
        values = sources[0][rows]
    else:
        values = np.stack([sources[i][x] for i, x in zip(source_indices, rows, strict=True)])
    return torch.as_tensor(np.asarray(values, dtype=np.result_type(values.dtype, np.float32)))
