"""A ``DataLoader`` whose batches are functions of the epoch and their index."""

from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler

Batch = TypeVar("Batch")


class _BatchDataset(Dataset[Batch], Generic[Batch]):
    def __init__(self, build_batch: Callable[[int, int], Batch]) -> None:
        self.build_batch = build_batch

    def __getitem__(self, key: tuple[int, int]) -> Batch:
        return self.build_batch(*key)


class _EpochSampler(DistributedSampler[Any]):
    """Gives every process all keys. Lightning sets its epoch, and adds no sampler of its own."""

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return ((self.epoch, index) for index in range(len(self)))


def build_loader(
    build_batch: Callable[[int, int], Batch], batch_count: int, **options: Any
) -> DataLoader[Batch]:
    """Return a loader of ``build_batch(epoch, index)``, so that a resumed epoch is the same.

    ``options`` are those of ``DataLoader``, such as ``num_workers``.
    """
    keys: Any = range(batch_count)
    return DataLoader(
        _BatchDataset(build_batch),
        batch_size=None,
        sampler=_EpochSampler(keys, num_replicas=1, rank=0),
        collate_fn=_return_batch,
        generator=torch.Generator(),  # Otherwise each epoch draws from the global random state.
        **options,
    )


def _return_batch(batch: Any) -> Any:
    return batch
