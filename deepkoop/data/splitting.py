"""Train/validation splits: by whole trajectories, or at the end of a single one."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from deepkoop.data.buffer import SampleBuffer
from deepkoop.data.trajectories import Trajectories
from deepkoop.exceptions import DataError
from deepkoop.numerics.tensors import draw_permutation, space_geometrically

FOLD_COUNT = 5
# With fewer pairs, a validation error would depend mostly on the split.
MIN_PAIRS = 20
# A trajectory with a larger fraction of all pairs is split as if it were the only one.
MAX_TRAJECTORY_FRACTION = 0.8


def assign_folds(count: int, fold_count: int, order: Tensor | None = None) -> Tensor:
    """Return the (count,) fold of each trajectory, assigned round-robin in ``order``."""
    folds = torch.arange(count) % fold_count
    return folds if order is None else folds[order.argsort()]


def split_trajectories(data: Trajectories, *, seed: int) -> tuple[Trajectories, Trajectories]:
    """Return training data and a validation fifth: whole trajectories, or a single one's end."""
    usable = np.flatnonzero(data.lengths > 1)
    if (count := len(usable)) > 1:
        folds = assign_folds(count, count, draw_permutation(count, seed=seed)).numpy()
        is_validation = folds < max(1, count // FOLD_COUNT)
        return data.select(usable[~is_validation]), data.select(usable[is_validation])
    index = int(data.lengths.argmax())
    if (length := len(data.runs[index])) < 2 * FOLD_COUNT:
        raise DataError(
            f"A single trajectory of {length} samples is too short for a validation set. Give at "
            f"least {2 * FOLD_COUNT} samples, or several trajectories."
        )
    head, tail = slice(length - length // FOLD_COUNT), slice(length - length // FOLD_COUNT, None)
    return data.select_segments([(index, head)]), data.select_segments([(index, tail)])


class TrajectoryKFold:
    """Splits a buffer for cross-validation.

    Attributes:
        informative_indices: The samples that start a pair, without the excess of dense clusters.
        sample_folds: (sample,) the fold whose validation set holds each sample; -1 for none.
        fold_count: 1 for a single trajectory, and 0 if there are too few data to validate on.
    """

    def __init__(self, buffer: SampleBuffer, *, seed: int, max_folds: int = FOLD_COUNT) -> None:
        self.buffer, self.seed = buffer, seed
        self.informative_indices = indices = buffer.subsample_indices(len(buffer.values), seed=seed)
        trajectories, sizes = buffer.trajectory_indices[indices].unique(return_counts=True)
        self.sample_folds, self.fold_count = torch.full_like(buffer.trajectory_indices, -1), 0
        if len(indices) >= MIN_PAIRS and sizes.max() > MAX_TRAJECTORY_FRACTION * len(indices):
            longest = indices[buffer.trajectory_indices[indices] == trajectories[sizes.argmax()]]
            # The end is counted in informative samples, since a stationary tail tests nothing.
            self.sample_folds[longest[3 * len(longest) // 4] : longest[-1] + 2] = 0
            self.fold_count = 1
        elif len(indices) >= MIN_PAIRS:
            self.fold_count = min(max_folds, len(trajectories))
            order = draw_permutation(len(trajectories), seed=seed)
            # Assigning the longest trajectories first keeps a fold from holding only short ones.
            order = order[sizes[order].log2().floor().argsort(descending=True, stable=True)]
            folds = torch.full((int(buffer.trajectory_indices.max()) + 1,), -1)
            folds[trajectories] = assign_folds(len(trajectories), self.fold_count, order)
            self.sample_folds = folds[buffer.trajectory_indices]

    @cached_property
    def time_scale(self) -> int:
        """The number of steps in which the mean squared displacement reaches half its maximum."""
        starts = self.informative_indices[:: max(1, len(self.informative_indices) // 2000)]
        max_lag = max(1, int(self.buffer.future_counts[starts].double().quantile(0.75)))
        lags = space_geometrically(max_lag, 40).tolist()
        squares = torch.stack([self._compute_displacements(starts, lag).mean() for lag in lags])
        # Subtracting the first step's displacement keeps noise from counting as motion.
        growth = squares - squares[0]
        return int(lags[int((growth >= 0.5 * growth.max()).int().argmax())])

    def compute_motion_fraction(self, steps: int) -> float:
        """Return the fraction of all motion that lies in the trajectories' first ``steps``."""
        squares = self._compute_displacements(self.informative_indices, self.time_scale)
        is_early = self.buffer.past_counts[self.informative_indices] < steps
        return float(squares[is_early].sum() / squares.sum())

    def _compute_displacements(self, starts: Tensor, lag: int) -> Tensor:
        values, ends = self.buffer.values, starts + self.buffer.future_counts[starts].clamp(max=lag)
        return ((values[ends] - values[starts]) / self.buffer.scale).square().mean(dim=1)
