"""Training and validation batches of snapshot pairs, with dense clusters subsampled."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader

from deepkoop.data.buffer import SampleBuffer
from deepkoop.data.splitting import split_trajectories
from deepkoop.data.trajectories import Trajectories
from deepkoop.exceptions import DataError
from deepkoop.numerics.devices import CPU
from deepkoop.training.loader import build_loader

# Enough to distinguish the losses of consecutive epochs, at a small fraction of an epoch's cost.
MAX_VALIDATION_PAIRS = 4_000
# Consecutive pairs have samples in common, so keeping them together nearly halves the lifting.
CHUNK_LENGTH = 10
# A minibatch has many times more pairs than the operator has columns.
MINIBATCHES_PER_EPOCH, MINIBATCH_SIZE = 150, 1_024


class PairBatch(NamedTuple):
    """Snapshot pairs of one system, indexed so that each sample is lifted only once.

    Attributes:
        states: (sample, state) the distinct samples of all pairs.
        indices: (2, pair) the rows of ``states`` that hold each pair's first and second sample.
        targets: (pair, step, state) the samples that follow each pair's first.
        mask: (pair, step) false past the end of the trajectory.
    """

    states: Tensor
    indices: Tensor
    targets: Tensor
    mask: Tensor

    def gather_pairs(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return (sample, ...) values at the pairs' first samples, and at their second samples."""
        first, second = self.indices.to(values.device)  # As index_select requires.
        return values.index_select(0, first), values.index_select(0, second)


# One batch for each system.
Batches = Sequence[PairBatch]


class PairSampler:
    """Builds batches of one system's pairs, ``lag`` steps apart and with ``horizon`` targets."""

    def __init__(self, buffer: SampleBuffer, lag: int, horizon: int, seed: int) -> None:
        self.buffer, self.lag, self.seed = buffer, lag, seed
        self.horizon = min(horizon, int(buffer.future_counts.max()))
        self.start_indices = self.subsample_indices(len(buffer.values))

    def subsample_indices(self, max_pairs: int) -> Tensor:
        """Return the first indices of up to ``max_pairs`` pairs that cover the data's support."""
        chunk = CHUNK_LENGTH if self.lag == 1 else 1
        return self.buffer.subsample_indices(max_pairs, after=self.lag, chunk=chunk, seed=self.seed)

    def build_batch(self, starts: Tensor) -> PairBatch:
        """Return the pairs whose first samples have the buffer indices ``starts``."""
        values, steps = self.buffer.values, torch.arange(1, self.horizon + 1)
        distinct, indices = torch.stack([starts, starts + self.lag]).unique(return_inverse=True)
        mask = steps <= self.buffer.future_counts[starts, None]
        targets = values[starts[:, None] + steps * mask]
        return PairBatch(values[distinct], indices, targets, mask.to(values.device))

    def build_full_batch(self, max_pairs: int) -> PairBatch:
        """Return up to ``max_pairs`` pairs that cover the data's support."""
        return self.build_batch(self.subsample_indices(max_pairs))

    def draw_minibatch(self, generator: np.random.Generator) -> PairBatch:
        """Return up to ``MINIBATCH_SIZE`` random pairs, without replacement."""
        count = len(self.start_indices)
        selected = generator.choice(count, min(count, MINIBATCH_SIZE), replace=False)
        return self.build_batch(self.start_indices[selected])


@dataclass(eq=False)
class PairDataModule(LightningDataModule):
    """Serves one or two systems, each split and sampled independently.

    Attributes:
        datasets: The trajectories of each system.
        lags: The number of steps between a pair's samples, for each system.
        max_pairs: The maximum number of pairs of one system in a full batch.
        seed: Fixes the split and the sampling.
        device: Where the batches are.
        horizon: The number of target samples of each pair.
        minibatch_epochs: The number of initial epochs that consist of ``MINIBATCHES_PER_EPOCH``
            minibatches. Each later one is a single full batch.
    """

    datasets: Sequence[Trajectories]
    lags: Sequence[int]
    max_pairs: int
    seed: int = 0
    device: torch.device = CPU
    horizon: int = 0

    def __post_init__(self) -> None:
        super().__init__()
        self.minibatch_epochs = 0
        self.samplers: list[PairSampler] = []
        self.full_batches: list[PairBatch] = []
        self.validation_batches: list[PairBatch] = []
        for seed, (data, lag) in enumerate(zip(self.datasets, self.lags, strict=True), self.seed):
            load = partial(SampleBuffer.from_trajectories, seed=seed, device=self.device)
            buffers = map(load, split_trajectories(data, seed=seed))
            training, validation = (PairSampler(x, lag, self.horizon, seed) for x in buffers)
            if not len(training.start_indices) or not len(validation.start_indices):
                raise DataError(
                    "The trajectories are too short or too few to give both training and "
                    f"validation pairs {lag} step(s) apart. Give more or longer trajectories."
                )
            self.samplers.append(training)
            self.full_batches.append(training.build_full_batch(self.max_pairs))
            self.validation_batches.append(validation.build_full_batch(MAX_VALIDATION_PAIRS))

    @property
    def is_minibatch_epoch(self) -> bool:
        """Whether the current epoch consists of minibatches."""
        return (self.trainer.current_epoch if self.trainer else 0) < self.minibatch_epochs

    def train_dataloader(self) -> DataLoader[Batches]:
        if self.is_minibatch_epoch:
            return build_loader(self._draw_minibatches, MINIBATCHES_PER_EPOCH)
        return build_loader(lambda *_: self.full_batches, 1)

    def val_dataloader(self) -> DataLoader[Batches]:
        return build_loader(lambda *_: self.validation_batches, 1)

    def _draw_minibatches(self, epoch: int, index: int) -> Batches:
        generator = np.random.default_rng([self.seed, epoch, index])
        return [sampler.draw_minibatch(generator) for sampler in self.samplers]
