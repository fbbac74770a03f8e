"""The ``LightningModule`` that trains a model's encoder, operator and decoder."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any, NoReturn, TypeAlias

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.optim import Optimizer

from deepkoop.data.pairs import TrajectoryBatch
from deepkoop.exceptions import ArgumentError, CheckpointError, TrainingError, emit_warning
from deepkoop.models.autoencoder import set_mode
from deepkoop.models.network_model import (
    ModelPair,
    NetworkModel,
    unpack_models,
)
from deepkoop.numerics.moments import divide_sums, split_batch
from deepkoop.training import checkpoints
from deepkoop.training.callbacks import BestWeights
from deepkoop.training.datamodule import TrajectoryDataModule
from deepkoop.training.losses import AutoencoderLoss, Loss, WeightedSum
from deepkoop.training.model_group import ModelGroup
from deepkoop.training.schedules import build_cosine_schedule, configure_scheduler
from deepkoop.training.soap import SOAP

OptimizerFactory: TypeAlias = Callable[[Iterable[Tensor]], Optimizer]
SchedulerFactory: TypeAlias = Callable[..., Any]

ARGUMENT_EXAMPLES = {
    "loss": "a function of (output, batch), or an instance such as dk.losses.VAMPLoss()",
    "optimizer": "a function such as lambda parameters: torch.optim.AdamW(parameters, lr=1e-3)",
    "scheduler": "a function such as lambda optimizer: ExponentialLR(optimizer, 0.9)",
}


class KoopmanModule(LightningModule):
    """Trains a model in place, with any ``Trainer`` and a ``TrajectoryDataModule``.

    It logs ``train/loss``, ``val/loss`` and each term of a ``WeightedSum``. When training ends, is
    interrupted or diverges, the model gets the weights with the lowest ``val/loss``, and their
    spectrum and validation errors. ``dk.load`` opens its checkpoints.

    An operator or a decoder to which the loss gives no gradient, as with ``VAMPLoss``, is replaced
    by one that is solved for by least squares.

    Args:
        model: A result of ``build_model`` or ``train_model``.
        loss: Maps a ``ModelOutput`` and its batch to a scalar. By default ``AutoencoderLoss()``.
        optimizer: Maps the parameters to a torch optimizer. By default SOAP on a cosine schedule.
        scheduler: Maps the optimizer to a torch scheduler, or to Lightning's dict for one. If it
            has the parameter ``total_steps``, it gets that and steps every batch; else every epoch.
        restore_best: False keeps the last weights instead, as weight averaging needs.

    Raises:
        ArgumentError: If an argument has the wrong type, or the loss is not a trainable scalar.
        TrainingError: During training, if the loss becomes NaN or infinite.

    Example:
        >>> import numpy as np
        >>> import deepkoop as dk
        >>> data = dk.Trajectories(0.9 ** np.arange(50), dt=0.1)
        >>> module = dk.KoopmanModule(dk.build_model(data), dk.losses.PredictionLoss())
    """

    def __init__(
        self,
        model: NetworkModel | ModelPair,
        loss: Loss | None = None,
        optimizer: OptimizerFactory | None = None,
        scheduler: SchedulerFactory | None = None,
        *,
        restore_best: bool = True,
    ) -> None:
        super().__init__()
        for name, value in {"loss": loss, "optimizer": optimizer, "scheduler": scheduler}.items():
            if value is not None and (not callable(value) or (name, type(value)) == ("loss", type)):
                raise ArgumentError(
                    f"`{name}` must be {ARGUMENT_EXAMPLES[name]}; got {value!r:.80}."
                )
        self.group = ModelGroup(self._list_models(model))
        self.networks = nn.ModuleList(self.group.networks)
        self.loss = AutoencoderLoss() if loss is None else loss
        self.build_optimizer = optimizer or SOAP
        self.build_scheduler = scheduler or (None if optimizer else build_cosine_schedule)
        self.restore_best, self.best = restore_best, _FinalWeights()
        # The further fields of each checkpoint's ``Record``.
        self.record_fields: dict[str, Any] = {}
        self._training_terms: list[Tensor] = []
        self._term_names: list[str] = []
        self._resumed_optimizers: list[str] = []
        self._strides = [1] * len(self.networks)

    @property
    def model(self) -> NetworkModel | ModelPair:
        """The model that is trained."""
        return unpack_models(self.group.models)

    def forward(self, batch: TrajectoryBatch | list[TrajectoryBatch]) -> dict[str, Tensor]:
        """Return "loss" and its terms, for a batch in the user's units."""
        batches = [batch] if isinstance(batch, TrajectoryBatch) else batch
        totals: dict[str, Tensor] = {}
        for network, raw, stride in zip(self.group.networks, batches, self._strides, strict=True):
            output = network(standardized := network.standardize_batch(raw), stride)
            standardized = TrajectoryBatch(*(x[:, ::stride] for x in standardized))
            if isinstance(self.loss, WeightedSum):
                terms = self.loss.compute_terms(output, standardized)
            else:
                terms = {"loss": self.loss(output, standardized)}
            totals = {k: totals[k] + v for k, v in terms.items()} if totals else terms
        return totals

    def prepare_networks(self, datamodule: object) -> None:
        """Check the data and the loss, and replace the parts that the loss does not train."""
        if not isinstance(datamodule, TrajectoryDataModule):
            raise ArgumentError(
                "`trainer.fit` needs datamodule=dk.TrajectoryDataModule(data), or a subclass; "
                f"got {datamodule!r:.80}."
            )
        datamodule.set_delays(self.group.models[0].delays)
        self.group.set_splits(datamodule.splits)
        self.best.load_state_dict(BestWeights().state_dict())
        # Other losses, and a least-squares operator, may rely on consecutive samples.
        is_default = type(self.loss) is AutoencoderLoss and "consistency" not in self.loss.terms
        is_solved = any(x.has_solved_parts for x in self.group.networks)
        datamodule.has_strided_loss = is_default and not is_solved
        self._strides = list(map(datamodule.get_stride, datamodule.splits))
        batch = next(iter(datamodule.train_dataloader()))
        self.group.replace_untrained_parts(self._find_trained_parameters(batch))

    def setup(self, stage: str) -> None:
        datamodule = getattr(self.trainer, "datamodule", None)
        if stage == "fit" or not self.group.splits:
            with torch.inference_mode(False):
                self.prepare_networks(datamodule)
        if type(self.trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            self.trainer.strategy.checkpoint_io = checkpoints.AtomicCheckpointIO()

    def configure_callbacks(self) -> Callback:
        return self.best

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = self.build_optimizer([x for x in self.parameters() if x.requires_grad])
        if not isinstance(optimizer, Optimizer):
            raise ArgumentError(
                f"`optimizer` must return a torch optimizer; got {optimizer!r:.80}."
            )
        names, self._resumed_optimizers = self._resumed_optimizers, []
        if names and names != [type(optimizer).__name__]:
            raise ArgumentError(
                f"The checkpoint was trained with {names[0]}, and `optimizer` is "
                f"{type(optimizer).__name__}. Resume with the original settings."
            )
        if self.build_scheduler is None:
            return optimizer
        steps = self.trainer.estimated_stepping_batches
        config = configure_scheduler(self.build_scheduler, optimizer, total_steps=steps)
        return {"optimizer": optimizer, "lr_scheduler": config}

    def on_fit_start(self) -> None:
        self.group.analyses = []

    def training_step(self, batch: Any, batch_index: int) -> Tensor:
        terms, means = self._compute_terms(batch)
        self._term_names = [f"train/{name}" for name in terms]
        self._training_terms.append(means)
        # Logging every step would double the cost of a small model's step.
        interval = max(1, self.trainer.log_every_n_steps)  # type: ignore[attr-defined]
        if (self.global_step + 1) % interval == 0:
            self._log_training_terms()
        return terms["loss"]

    def on_train_batch_end(self, *_: Any) -> None:
        if self.trainer.is_last_batch or self.global_step == self.trainer.max_steps:
            self._log_training_terms(on_epoch=True)

    def on_validation_start(self) -> None:
        self.group.solve_parts()

    def validation_step(self, batch: Any, batch_index: int) -> None:
        terms, means = self._compute_terms(batch)
        metrics = {f"val/{name}": mean for name, mean in zip(terms, means, strict=True)}
        self.log_dict(metrics, prog_bar=True, batch_size=1, sync_dist=True)

    def on_train_end(self) -> None:
        # Lightning does not validate after `max_steps`, nor after a callback averages the weights.
        if self.restore_best and math.isfinite(self.best.loss):
            self.best.record_weights(self, self._compute_validation_loss(), self.current_epoch)
        self.update_models()

    def on_fit_end(self) -> None:
        if not self.group.analyses:  # A resumed training had no steps left.
            self.update_models()

    def update_models(self, *, is_diverged: bool = False) -> None:
        """Give each model the analysis of its current or its best weights, on the CPU."""
        if is_diverged or (self.restore_best and math.isfinite(self.best.loss)):
            self.load_state_dict(self.best.weights, strict=False)
        self.group.set_analyses(self.group.compute_analyses())

    def take_snapshot(self) -> NetworkModel | ModelPair:
        """Return a copy of the model with the current weights, analyzed on a sample of the data."""
        return self.group.take_snapshot(self.global_step)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if not self.trainer.is_global_zero:
            return
        snapshot = self.take_snapshot()
        models = snapshot if isinstance(snapshot, ModelPair) else [snapshot]
        # With the solved parts and the analyses, load_from_checkpoint gives a complete model.
        buffers = nn.ModuleList(x.network for x in models).named_buffers("networks")
        state = checkpoint["state_dict"]
        state |= {name: buffer for name, buffer in buffers if name in state}
        state["_extra_state"] = checkpoints.encode_analyses([x.analysis for x in models])
        checkpoint["optimizer_classes"] = [type(x).__name__ for x in self.trainer.optimizers]
        try:
            checkpoint |= checkpoints.encode_record(snapshot, self.record_fields)
        except CheckpointError as error:
            emit_warning(f"The checkpoint resumes, but dk.load cannot open it. {error}")

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoints.check_weights(checkpoint["state_dict"], self.state_dict())
        if "optimizer_states" in checkpoint:
            self._resumed_optimizers = checkpoint.get("optimizer_classes", [])

    def get_extra_state(self) -> object:
        """Return the final analyses, for the parent of a spawned process."""
        return checkpoints.encode_analyses(self.group.analyses)

    def set_extra_state(self, state: Any) -> None:
        self.group.analyses = checkpoints.decode_analyses(state)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], *arguments: Any, **keywords: Any
    ) -> object:
        result = super().load_state_dict(state_dict, *arguments, **keywords)
        self.group.set_analyses(self.group.analyses)
        return result

    def _list_models(self, model: Any) -> list[NetworkModel]:
        return [model]

    def _find_trained_parameters(self, batch: Any) -> set[int]:
        """Return the ids of the parameters on which the loss depends, and change no weight."""
        with torch.enable_grad(), set_mode(self, training=False):
            loss = self(batch)["loss"]
        if not isinstance(loss, Tensor) or loss.ndim or not loss.requires_grad:
            actual = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
            raise ArgumentError(
                f"`loss` must return a scalar tensor that depends on a parameter; got {actual}."
            )
        parameters = [x for x in self.parameters() if x.requires_grad]
        gradients = torch.autograd.grad(loss, parameters, allow_unused=True)
        return {id(x) for x, y in zip(parameters, gradients, strict=True) if y is not None}

    def _compute_terms(self, batch: Any) -> tuple[dict[str, Tensor], Tensor]:
        """Return the loss and its terms, and their (term,) means over the processes."""
        with split_batch(self.trainer.world_size):
            terms: dict[str, Tensor] = self(batch)
            means = divide_sums(torch.stack([x.detach().double() for x in terms.values()]), 1)
        if not math.isfinite(means[-1]):
            self._raise_divergence()
        return terms, means

    @torch.no_grad()
    def _compute_validation_loss(self) -> float:
        loader: Any = self.trainer.val_dataloaders or self.trainer.datamodule.val_dataloader()  # type: ignore[attr-defined]
        self.group.solve_parts()
        with set_mode(self, training=False), split_batch(self.trainer.world_size):
            batches = islice(loader, int(sum(self.trainer.num_val_batches)) or None)
            losses = [divide_sums(self(batch)["loss"].double(), 1) for batch in batches]
        return float(torch.stack(losses).mean())

    def _log_training_terms(self, on_epoch: bool = False) -> None:
        if self._training_terms:
            means, self._training_terms = torch.stack(self._training_terms).mean(dim=0), []
            metrics = dict(zip(self._term_names, means, strict=True))
            options = {"on_step": not on_epoch, "on_epoch": on_epoch, "sync_dist": on_epoch}
            self.log_dict(metrics, batch_size=1, **options)  # type: ignore[arg-type]

    def _raise_divergence(self) -> NoReturn:
        error = TrainingError(
            f"The loss became NaN or infinite at step {self.global_step}. The model, which is also "
            f"this error's `model`, has the best weights, from epoch {self.best.epoch}. Lower the "
            "learning rate, or set the trainer's gradient_clip_val."
        )
        error.model = self.model
        raise error


class PairedKoopmanModule(KoopmanModule):
    """Trains the models of two systems on the sum of their losses. They may share any part.

    Args:
        model: A ``ModelPair``, as ``build_model(data, target)`` returns with a shared encoder.
        loss: As in ``KoopmanModule``, as are the other arguments.

    Example:
        >>> import numpy as np
        >>> import deepkoop as dk
        >>> a, b = (dk.Trajectories(k * 0.9 ** np.arange(50), dt=0.1) for k in (1, 2))
        >>> module = dk.PairedKoopmanModule(dk.build_model(a, b), dk.losses.JointEDMDLoss())
    """

    def _list_models(self, model: Any) -> list[NetworkModel]:
        if not isinstance(model, tuple | list) or len(model) != 2:
            raise ArgumentError(f"`model` must be a pair of models; got {type(model).__name__}.")
        return list(model)


class _FinalWeights(BestWeights):
    """Also gives the model those weights when an exception ends the training."""

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        if self.weights:
            with suppress(
                Exception
            ):  # The cause may break the analysis too, and is the one to show.
                pl_module.update_models(is_diverged=isinstance(exception, TrainingError))
