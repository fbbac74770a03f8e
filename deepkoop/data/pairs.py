"""Containers for model input: snapshot pairs, and batches of trajectory windows."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

from deepkoop.data.buffer import SampleBuffer
from deepkoop.numerics.tensors import RowFunction, compute_std

# Enough pairs to fit a few hundred features, and few enough to try dozens of candidates.
PAIR_BUDGET = 8_000


class TrajectoryBatch(NamedTuple):
    """Windows of consecutive samples, each within one trajectory.

    Attributes:
        observations: (batch, time, channel).
        controls: (batch, time, control). An autonomous system has zero control columns.
        mask: (batch, time) false where a window extends past the end of its trajectory.
    """

    observations: Tensor
    controls: Tensor
    mask: Tensor

    @classmethod
    def from_observations(cls, observations: Tensor) -> "TrajectoryBatch":
        """Wrap complete (batch, time, channel) windows of an autonomous system."""
        mask = observations.new_ones(observations.shape[:2], dtype=torch.bool)
        return cls(observations, observations[..., :0], mask)


@dataclass(frozen=True)
class SnapshotPairs:
    """Pairs of states one time step apart.

    Attributes:
        states: (pair, state).
        next_states: (pair, state).
        folds: (pair,) the fold whose validation set holds each pair; -1 for none. ``training`` and
            ``validation`` split at fold 0.
    """

    states: Tensor
    next_states: Tensor
    folds: Tensor

    @staticmethod
    def from_buffer(
        buffer: SampleBuffer, indices: Tensor, sample_folds: Tensor | None = None
    ) -> "SnapshotPairs":
        """Return the pairs that start at ``indices``, in the folds of their first samples."""
        folds = torch.full_like(indices, -1) if sample_folds is None else sample_folds[indices]
        return SnapshotPairs(buffer.values[indices], buffer.values[indices + 1], folds)

    def select_pairs(self, index: Tensor) -> Self:
        """Return the pairs at some indices, or under a boolean mask."""
        states, next_states = self.states[index], self.next_states[index]
        return replace(self, states=states, next_states=next_states, folds=self.folds[index])

    @cached_property
    def training(self) -> Self:
        return self.select_pairs(self.folds != 0)

    @cached_property
    def validation(self) -> Self:
        """The validation pairs; all pairs, if there were too few data to split."""
        return self.select_pairs(self.folds == 0) if (self.folds == 0).any() else self

    @cached_property
    def scale(self) -> Tensor:
        """(state,) the unit of distance."""
        return compute_std(self.states)

    def compute_relative_error(self, errors: Tensor) -> float:
        """Return the mean norm of (pair, state) errors, as a fraction of the mean step length."""
        step_length = float(((self.next_states - self.states) / self.scale).norm(dim=1).mean())
        return float((errors / self.scale).norm(dim=1).mean()) / step_length

    def compute_validation_error(self, flow_map: RowFunction) -> float:
        """Return a flow map's relative one-step error on the validation pairs."""
        pairs = self.validation
        return self.compute_relative_error(flow_map(pairs.states) - pairs.next_states)
