"""A bounded, indexable copy of the data, from which model selection and training draw samples."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from deepkoop.data.trajectories import Trajectories, concatenate_segments
from deepkoop.numerics.devices import CPU
from deepkoop.numerics.sampling import (
    compute_cell_capacity,
    rank_within_grid_cell,
    subsample_by_grid_cell,
)
from deepkoop.numerics.tensors import compute_std, draw_permutation

# Above either limit, the buffer holds random segments of the trajectories.
MAX_SAMPLES = 500_000
MAX_VALUES = 10_000_000
SEGMENT_LENGTH = 2_000
# Enough to position a few hundred RBF centers and to estimate a standard deviation.
SUPPORT_POINT_COUNT = 4_000
# ``from_random_windows`` takes one window for every so many samples, up to the maximum.
SAMPLES_PER_WINDOW, MAX_WINDOWS = 32, 100_000


@dataclass(frozen=True)
class SampleBuffer:
    """Concatenated segments of trajectories.

    Attributes:
        values: (sample, state), on any device. The indices and counts are on the CPU.
        trajectory_indices: (sample,) the trajectory that each sample came from.
        past_counts: (sample,) how many samples precede it in its segment.
        future_counts: (sample,) how many follow it.
        names: The states' names.
    """

    values: Tensor
    trajectory_indices: Tensor
    past_counts: Tensor
    future_counts: Tensor
    names: tuple[str, ...]

    @classmethod
    def from_trajectories(
        cls, data: Trajectories, *, seed: int = 0, device: torch.device = CPU
    ) -> "SampleBuffer":
        """Copy all the data or, above the size limit, random segments of them."""
        capacity = max(SEGMENT_LENGTH, min(MAX_SAMPLES, MAX_VALUES // data.dimension))
        segments = list(enumerate(data.runs))
        if data.sample_count > capacity:
            segments = [
                (index, trajectory[start : start + SEGMENT_LENGTH])
                for index, trajectory in segments
                for start in range(0, len(trajectory), SEGMENT_LENGTH)
            ]
            order = np.random.default_rng(seed).permutation(len(segments))
            is_kept = np.cumsum([len(segments[index][1]) for index in order]) <= capacity
            segments = [segments[index] for index in np.sort(order[is_kept])]
        lengths = torch.tensor([len(segment) for _, segment in segments])
        values = concatenate_segments([segment for _, segment in segments], device)
        past = torch.arange(len(values)) - (lengths.cumsum(0) - lengths).repeat_interleave(lengths)
        indices = torch.tensor([index for index, _ in segments]).repeat_interleave(lengths)
        return cls(values, indices, past, lengths.repeat_interleave(lengths) - 1 - past, data.names)

    @classmethod
    def from_random_windows(
        cls, data: Trajectories, delays: int, *, seed: int = 0, device: torch.device = CPU
    ) -> "SampleBuffer":
        """Copy single windows of ``delays + 1`` samples, which suffice for support points.

        Half are spaced evenly. The others are concentrated near the initial conditions, where the
        trajectories are furthest apart.
        """
        counts, size = np.maximum(data.lengths - delays, 0), delays + 1
        total = int(counts.sum())
        count = min(max(SUPPORT_POINT_COUNT // 2, total // SAMPLES_PER_WINDOW), MAX_WINDOWS)
        count = min(count, max(SEGMENT_LENGTH, MAX_VALUES // (size * data.dimension)))
        if data.sample_count <= 2 * count * size or not total:
            return cls.from_trajectories(data, seed=seed, device=device)
        draws = np.random.default_rng(seed).random((2, count // 2))
        offsets = counts.cumsum() - counts
        uniform = ((np.arange(count // 2) + draws[0]) * total / (count // 2)).astype(int)
        indices = offsets.searchsorted(uniform, side="right") - 1
        early = offsets[indices] + (counts[indices] ** draws[1]).astype(int) - 1
        starts = np.sort(np.concatenate([uniform, early]))
        starts = starts[np.diff(starts, prepend=-1) > 0]
        indices = offsets.searchsorted(starts, side="right") - 1
        times = (starts - offsets[indices])[:, None] + np.arange(size)
        bounds = np.flatnonzero(np.diff(indices, prepend=-1, append=-1)).tolist()
        segments = [data.runs[indices[a]][times[a:b].ravel()] for a, b in pairwise(bounds)]
        values = concatenate_segments(segments, device)
        past = torch.arange(size).repeat(len(indices))
        return cls(values, torch.as_tensor(indices.repeat(size)), past, delays - past, data.names)

    @cached_property
    def support_points(self) -> Tensor:
        """(point, state) samples distributed evenly over the region that the data visit."""
        return subsample_by_grid_cell(self.values, SUPPORT_POINT_COUNT)

    @cached_property
    def scale(self) -> Tensor:
        """(state,) the support points' standard deviation, which dense clusters do not shrink."""
        return compute_std(self.support_points)

    def gather_windows(self, indices: Tensor, *, before: int = 0, after: int = 0) -> Tensor:
        """Return (index, time, state) windows, which must fit within their segments."""
        return self.values[indices[:, None] + torch.arange(-before, after + 1)]

    def average_blocks(self, stride: int) -> tuple["SampleBuffer", Tensor]:
        """Return the means of blocks of ``stride`` samples, and the first index of each block."""
        past, future = self.past_counts, self.future_counts
        first = ((past % stride == 0) & (future >= stride - 1)).nonzero()[:, 0]
        means = self.gather_windows(first, after=stride - 1).mean(dim=1)
        past, future = past[first] // stride, (future[first] + 1) // stride - 1
        return SampleBuffer(means, self.trajectory_indices[first], past, future, self.names), first

    def subsample_indices(
        self, budget: int, *, before: int = 0, after: int = 1, chunk: int = 1, seed: int = 0
    ) -> Tensor:
        """Return the sorted indices of up to ``budget`` samples, preferring sparse grid cells.

        Args:
            budget: The maximum number of samples.
            before: How many samples must precede each one.
            after: How many samples must follow it.
            chunk: Keep or drop this many consecutive samples together.
            seed: Breaks ties between samples of equal rank.
        """
        eligible = ((self.past_counts >= before) & (self.future_counts >= after)).nonzero()[:, 0]
        if not len(eligible):
            return eligible
        groups = ((self.past_counts[eligible] - before) % chunk == 0).cumsum(0) - 1
        order = draw_permutation(int(groups[-1]) + 1, seed=seed)[groups].argsort(stable=True)
        ranks = rank_within_grid_cell(self.values[eligible], order)
        group_ranks = torch.zeros_like(ranks).scatter_reduce(
            0, groups, ranks, "amin", include_self=False
        )[groups]
        kept = order[group_ranks[order].argsort(stable=True)[:budget]]
        return eligible[kept[group_ranks[kept] < compute_cell_capacity(ranks)]].sort().values
