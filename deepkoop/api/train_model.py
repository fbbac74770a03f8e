"""``build_model`` and ``train_model``: a model of any encoder, operator and decoder."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any, overload

import torch
from lightning.pytorch import Trainer
from torch import nn

from deepkoop.data.trajectories import Trajectories
from deepkoop.estimation.network_analysis import SNAPSHOT_PAIR_COUNT, analyze_network
from deepkoop.exceptions import ArgumentError
from deepkoop.models.network_model import (
    ModelPair,
    NetworkModel,
    build_network_model,
    unpack_models,
)
from deepkoop.numerics.devices import CPU, Device, resolve_device
from deepkoop.training.building import build_network
from deepkoop.training.callbacks import ProgressReport
from deepkoop.training.checkpoints import check_resumable
from deepkoop.training.datamodule import TrajectoryDataModule
from deepkoop.training.losses import Loss
from deepkoop.training.module import (
    KoopmanModule,
    OptimizerFactory,
    PairedKoopmanModule,
    SchedulerFactory,
)
from deepkoop.training.trainer import build_trainer, run_trainer
from deepkoop.validation import check_integer

DEFAULT_EPOCHS = 30


@overload
def build_model(data: Trajectories, target: None = None, **_: Any) -> NetworkModel: ...
@overload
def build_model(data: Trajectories, target: Trajectories, **_: Any) -> ModelPair: ...
def build_model(  # type: ignore[misc]
    data: Trajectories,
    target: Trajectories | None = None,
    *,
    encoder: nn.Module | None = None,
    decoder: nn.Module | None = None,
    operator: nn.Module | None = None,
    latent_dim: int | None = None,
    delays: int = 0,
    seed: int = 0,
) -> NetworkModel | ModelPair:
    """Return an untrained model, for ``KoopmanModule``. See ``train_model`` for the arguments.

    Args:
        data: The trajectories, which give the shapes and the standardization.
        target: Those of a second system.

    Returns:
        The model; for two systems a ``ModelPair``, for ``PairedKoopmanModule``.

    Raises:
        ArgumentError: If a part's shapes do not fit the data or the other parts.

    Example:
        >>> import numpy as np
        >>> import deepkoop as dk
        >>> data = dk.Trajectories(0.9 ** np.arange(50), dt=0.1)
        >>> dk.build_model(data, encoder=dk.MLP([8]), latent_dim=2).network.latent_dim
        2
    """
    datamodule = TrajectoryDataModule(data, target, delays=delays, seed=seed)
    with seed_torch(seed):
        return assemble_models(datamodule, encoder, decoder, operator, latent_dim)


@overload
def train_model(data: Trajectories, target: None = None, **_: Any) -> NetworkModel: ...
@overload
def train_model(data: Trajectories, target: Trajectories, **_: Any) -> ModelPair: ...
def train_model(  # type: ignore[misc]
    data: Trajectories,
    target: Trajectories | None = None,
    *,
    encoder: nn.Module | None = None,
    decoder: nn.Module | None = None,
    operator: nn.Module | None = None,
    latent_dim: int | None = None,
    loss: Loss | None = None,
    optimizer: OptimizerFactory | None = None,
    scheduler: SchedulerFactory | None = None,
    trainer: Trainer | None = None,
    delays: int = 0,
    horizon: int | None = None,
    batch_size: int | None = None,
    batches_per_epoch: int = 100,
    validation: Trajectories | None = None,
    max_epochs: int | None = None,
    ckpt_path: str | os.PathLike[str] | None = None,
    seed: int = 0,
    device: Device = None,
    progress: bool = True,
) -> NetworkModel | ModelPair:
    """Train an encoder, an operator and a decoder, by default as a Koopman autoencoder.

    The modules see standardized data, and are trained in place. The result has the weights of the
    epoch with the lowest validation loss.

    Args:
        data: The trajectories, with or without controls.
        target: Those of a second system, which shares the encoder and gets copies of the rest.
        encoder: Maps (batch, *observation_shape) to (batch, latent_dim), with any delays stacked on
            the first observation axis. By default a ``ResidualMLP``, or convolutional for images.
        decoder: Maps back to that shape, or to its flat rows. The default is of the same kind.
        operator: A ``KoopmanOperator``, or any module from a latent vector and its controls to the
            next vector. By default a ``LinearOperator``.
        latent_dim: By default that of the encoder or the operator, or else 16.
        loss: As in ``KoopmanModule``, as are ``optimizer`` and ``scheduler``.
        trainer: Any Lightning ``Trainer``. The default clips the gradient's norm at 1, and writes
            nothing to disk.
        delays: The number of earlier samples that the encoder also takes.
        horizon: As in ``TrajectoryDataModule``, as are the next three arguments.
        max_epochs: The default trainer's number of epochs, 30 unless given.
        ckpt_path: A Lightning checkpoint of this training, to resume from.
        seed: Fixes the split, the batches, dropout, and the weights of deepkoop's own parts.
        device: The default trainer's device, such as "cuda". The result is on the CPU.
        progress: Whether the default trainer reports its progress on stderr.

    Returns:
        The model, with its spectrum and its validation errors; for two systems a ``ModelPair``.

    Raises:
        ArgumentError: If an argument is invalid, or a part's shapes do not fit the others'.
        DataError: If the trajectories are constant, or shorter than a window.
        TrainingError: If the loss becomes non-finite. Its ``model`` has the best weights.

    Example:
        >>> import numpy as np
        >>> import deepkoop as dk
        >>> data = dk.Trajectories(0.9 ** np.arange(50), dt=0.1)
        >>> options = {"max_epochs": 1, "batches_per_epoch": 5, "progress": False}
        >>> dk.train_model(data, latent_dim=2, **options).predict([[1.0]], steps=3).shape
        (1, 4, 1)
    """
    if trainer is None:
        epochs = DEFAULT_EPOCHS if max_epochs is None else max_epochs
        callbacks = [ProgressReport(check_integer("max_epochs", epochs, minimum=0))]
        options = {"max_epochs": epochs, "gradient_clip_val": 1.0}
        trainer = build_trainer(resolve_device(device), callbacks=callbacks * progress, **options)
    elif not isinstance(trainer, Trainer):
        raise ArgumentError(f"`trainer` must be a lightning.Trainer instance; got {trainer!r:.80}.")
    elif max_epochs is not None or device is not None:
        raise ArgumentError("With a `trainer`, set `max_epochs` and the device on it instead.")
    elif trainer.global_step and ckpt_path is None:
        raise ArgumentError(
            f"`trainer` has already taken {trainer.global_step} steps, which count toward its "
            "limits. Give a new Trainer."
        )
    if ckpt_path is not None and Path(ckpt_path).is_file():
        check_resumable(Path(ckpt_path), "ckpt_path")
    sizes: dict[str, Any] = {
        "horizon": horizon,
        "batch_size": batch_size,
        "batches_per_epoch": batches_per_epoch,
    }
    datamodule = TrajectoryDataModule(
        data, target, validation=validation, delays=delays, seed=seed, **sizes
    )
    with seed_torch(seed, trainer.strategy.root_device):
        models = assemble_models(datamodule, encoder, decoder, operator, latent_dim)
        module = build_module(models, datamodule, loss, optimizer, scheduler)
        run_trainer(trainer, module, datamodule, ckpt_path)
    return models


def assemble_models(
    datamodule: TrajectoryDataModule,
    encoder: nn.Module | None,
    decoder: nn.Module | None,
    operator: nn.Module | None,
    latent_dim: int | None,
) -> NetworkModel | ModelPair:
    """Return the untrained model of each of a data module's systems, with one encoder."""
    models, splits = [], datamodule.splits
    parts = [(decoder, operator), *(deepcopy((decoder, operator)) for _ in splits[1:])]
    for split, (own_decoder, own_operator) in zip(splits, parts, strict=True):
        network = build_network(split, encoder, own_decoder, own_operator, latent_dim)
        encoder = network.encoder
        analysis = analyze_network(network, split, SNAPSHOT_PAIR_COUNT // 10)
        models.append(build_network_model(network, split.data.names, analysis))
    return unpack_models(models)


def build_module(
    models: NetworkModel | ModelPair, datamodule: TrajectoryDataModule, *arguments: Any
) -> KoopmanModule:
    """Return the module of one or two models, prepared in this process before any is spawned."""
    module_class = PairedKoopmanModule if isinstance(models, ModelPair) else KoopmanModule
    module = module_class(models, *arguments)
    module.prepare_networks(datamodule)
    return module


@contextmanager
def seed_torch(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """Enable gradients and seed torch's generators, and restore their states afterward."""
    devices = [device] if device.type == "cuda" and torch.cuda.is_available() else []
    with torch.random.fork_rng(devices), torch.inference_mode(False), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        for index in (x.index or 0 for x in devices):
            torch.cuda.default_generators[index].manual_seed(seed)
        yield
