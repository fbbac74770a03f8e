"""Training a dictionary: a ``Progress`` after each epoch, and resuming from one."""

import math
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.fabric.utilities.apply_func import move_data_to_device
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping

from deepkoop.exceptions import ArgumentError, TrainingError
from deepkoop.numerics.devices import CPU
from deepkoop.training.callbacks import VALIDATION_LOSS, BestWeights, ProgressReport, copy_weights
from deepkoop.training.dictionaries.module import DictionaryModule, LearnedDictionary
from deepkoop.training.trainer import build_trainer, run_trainer

# The relative change in the untrained network's loss that another machine's rounding may cause.
RESUME_LOSS_TOLERANCE = 1e-5


@dataclass(frozen=True)
class Progress:
    """The state of training after an epoch, on the CPU. ``learn`` passes it to ``callback``.

    Attributes:
        round: The epoch. Epoch 0 is the untrained network.
        metrics: This epoch's losses and errors.
        dictionary: This epoch's dictionary.
        best: The dictionary with the lowest validation loss so far.
        best_round: The epoch of ``best``.
        state: Plain values and tensors, from which ``learn(..., resume=state)`` continues.

    Example:
        >>> import numpy as np
        >>> import deepkoop as dk
        >>> data, epochs = dk.Trajectories(0.9 ** np.arange(50), dt=0.1), []
        >>> _ = dk.learn(data, outputs=2, rounds=0, progress=False, callback=epochs.append)
        >>> epochs[-1].round, epochs[-1].best
        (0, Neural(outputs=2, hidden=(48, 48)))
    """

    round: int
    metrics: dict[str, float]
    dictionary: LearnedDictionary = field(repr=False)
    best: LearnedDictionary = field(repr=False)
    best_round: int
    state: dict[str, Any] = field(repr=False)


ProgressCallback = Callable[[Progress], object]


class TrainingMonitor(Callback):
    """Records each epoch's metrics and the best dictionary, and reports them."""

    def __init__(
        self, module: DictionaryModule, callback: ProgressCallback | None, progress: bool
    ) -> None:
        self.module, self.callback, self.best_weights = module, callback, BestWeights()
        self.report = ProgressReport(module.max_epochs) if progress else None
        self.optimizer_states: list[dict[str, Any]] = []
        self.history: list[dict[str, float]] = []
        self.best = module.export_dictionary()
        with torch.no_grad():
            self._record_metrics(module.compute_metrics(module.datamodule.validation_batches))

    def restore_state(self, state: Mapping[str, Any]) -> None:
        """Load a ``Progress.state``, and raise if it comes from different data or options."""
        # The untrained network's loss depends on the data, the seed, the network and the method.
        loss, history = self.history[0]["loss"], isinstance(state, Mapping) and state.get("history")
        if not history or not math.isclose(history[0]["loss"], loss, rel_tol=RESUME_LOSS_TOLERANCE):
            raise ArgumentError(
                "`resume` must be a `Progress.state` of this training, whose untrained loss is "
                f"{loss:.6g}. Resume with the data, the seed and the options of the original call."
            )
        self.history, self.optimizer_states = list(history), deepcopy(state["optimizers"])
        epoch, weights = state["best_round"], deepcopy(state["best_weights"])
        best = {"loss": history[epoch]["held_out_loss"], "epoch": epoch, "weights": weights}
        self.best_weights.load_state_dict(best)
        self.module.load_state_dict(weights)
        self.best = self.module.export_dictionary()
        self.module.load_state_dict(state["weights"])

    def train_dictionary(self) -> LearnedDictionary:
        """Train from the last recorded epoch, and return the best dictionary."""
        module, epoch, best = self.module, len(self.history) - 1, self.best_weights
        stopping = EarlyStopping(VALIDATION_LOSS, patience=module.early_stopping_epochs)
        stopping.wait_count = epoch - best.epoch
        stopping.best_score = torch.tensor(best.loss, dtype=torch.float64)
        is_stopped = stopping.wait_count >= stopping.patience
        trainer = build_trainer(
            module.datamodule.device,
            max_epochs=epoch if is_stopped else max(epoch, module.max_epochs),
            reload_dataloaders_every_n_epochs=1,
            callbacks=[stopping, self],
        )
        counts: Any = trainer.fit_loop.epoch_progress.current
        counts.processed = counts.completed = epoch
        try:
            run_trainer(trainer, module, module.datamodule)
        except torch.linalg.LinAlgError as error:  # type: ignore[attr-defined]
            raise self._build_divergence_error() from error
        finally:
            if self.report:
                self.report.on_exception()
        return self.best

    def on_fit_start(self, trainer: Trainer, pl_module: object) -> None:
        for optimizer, state in zip(trainer.optimizers, self.optimizer_states, strict=False):
            optimizer.load_state_dict(state)
        self._report_progress(trainer)

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: object, outputs: Any, *_: Any, **__: Any
    ) -> None:
        self._record_metrics(outputs)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: object) -> None:
        self._report_progress(trainer)

    def _record_metrics(self, outputs: Mapping[str, torch.Tensor]) -> None:
        metrics, epoch = {name: float(value) for name, value in outputs.items()}, len(self.history)
        if not all(map(math.isfinite, metrics.values())):
            raise self._build_divergence_error()
        self.history.append(metrics)
        self.best_weights.record_weights(self.module, metrics["held_out_loss"], epoch)
        if self.best_weights.epoch == epoch:
            self.best = self.module.export_dictionary()

    def _build_divergence_error(self) -> TrainingError:
        error = TrainingError(
            f"The loss became NaN or infinite in epoch {len(self.history)}. This error's "
            "`dictionary` and a job's dictionary.ckpt hold the best dictionary, from epoch "
            f"{self.best_weights.epoch}. Try another `seed` or a shorter `horizon`."
        )
        error.dictionary = self.best
        return error

    def _report_progress(self, trainer: Trainer) -> None:
        epoch, metrics, best = len(self.history) - 1, dict(self.history[-1]), self.best_weights
        if self.report:
            is_last = trainer.should_stop or epoch == trainer.max_epochs
            self.report.report_epoch(epoch, metrics["held_out_loss"], is_last=is_last)
        if self.callback is not None:
            state = {
                "history": self.history,
                "best_round": best.epoch,
                "best_weights": best.weights,
                "weights": copy_weights(self.module),
                "optimizers": [optimizer.state_dict() for optimizer in trainer.optimizers],
            }
            state = deepcopy(move_data_to_device(state, CPU))
            dictionary = self.module.export_dictionary()
            self.callback(Progress(epoch, metrics, dictionary, self.best, best.epoch, state))
