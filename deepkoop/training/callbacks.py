"""Callbacks that keep the best weights in memory, and report progress."""

import math
import sys
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from tqdm.auto import tqdm

VALIDATION_LOSS = "val/loss"
# The number of intervals between the lines that replace the bar when stderr is not a terminal.
PROGRESS_INTERVAL_COUNT = 5


class BestWeights(Callback):
    """Keeps a CPU copy of the weights with the lowest validation loss; at first, the initial ones.

    Unlike ``ModelCheckpoint``, it writes nothing to disk.
    """

    def __init__(self) -> None:
        self.loss, self.epoch = math.inf, 0
        self.weights: dict[str, Tensor] = {}

    def record_weights(self, module: LightningModule, loss: float, epoch: int) -> None:
        """Copy the module's weights, if they are the first or ``loss`` is the lowest so far."""
        if loss < self.loss or not self.weights:
            self.loss, self.epoch, self.weights = loss, epoch, copy_weights(module)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.record_weights(pl_module, math.inf, trainer.current_epoch)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            loss = float(trainer.callback_metrics[VALIDATION_LOSS])
            self.record_weights(pl_module, loss, trainer.current_epoch + 1)

    def state_dict(self) -> dict[str, Any]:
        return {"loss": self.loss, "epoch": self.epoch, "weights": self.weights}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        vars(self).update(state_dict)


def copy_weights(module: LightningModule) -> dict[str, Tensor]:
    """Return a module's parameters and buffers, copied to the CPU."""
    items = module.state_dict().items()
    return {name: x.cpu().clone() for name, x in items if isinstance(x, Tensor)}


class ProgressReport(Callback):
    """Shows the epoch and the validation loss on stderr: a bar in a terminal, or a few lines."""

    def __init__(self, max_epochs: int) -> None:
        self.max_epochs = max_epochs
        self.bar: Any = None

    def report_epoch(self, epoch: int, loss: float, *, is_last: bool) -> None:
        if self.bar is None:  # With disable=None, the bar shows only in a terminal.
            self.bar = tqdm(None, "Training", self.max_epochs, False, unit="epoch", disable=None)
        summary = f"validation loss {loss:.3g}"
        self.bar.set_postfix_str(summary, refresh=False)
        self.bar.update(epoch - self.bar.n)
        interval = math.ceil(self.max_epochs / PROGRESS_INTERVAL_COUNT)
        if self.bar.disable and (is_last or epoch % interval == 0):
            print(f"Training: epoch {epoch}/{self.max_epochs}, {summary}", file=sys.stderr)
        if is_last:
            self.bar.close()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            epoch, loss = trainer.current_epoch + 1, trainer.callback_metrics.get(VALIDATION_LOSS)
            is_last = trainer.should_stop or epoch == self.max_epochs
            self.report_epoch(epoch, math.nan if loss is None else float(loss), is_last=is_last)

    def on_exception(self, *_: Any) -> None:
        if self.bar is not None:
            self.bar.close()
