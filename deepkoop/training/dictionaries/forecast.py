"""One system: features on which the least-squares operator forecasts the state."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import LBFGS, Adam, Optimizer

from deepkoop.models.dictionaries import Neural
from deepkoop.numerics.moments import solve_normal_equations
from deepkoop.training.dictionaries.data import Batches, PairBatch, PairDataModule
from deepkoop.training.dictionaries.module import DictionaryModule, lift_states
from deepkoop.training.losses import MIN_ERROR

# A smaller weight gives better rollouts with re-encoding, and worse linear forecasts.
LINEAR_WEIGHT = 3.0
LBFGS_OPTIONS: dict[str, Any] = {"max_iter": 100, "history_size": 60}
LEARNING_RATE = 1e-2


class Projection(NamedTuple):
    """The map from channels to their principal components, ``(x - mean) / std @ matrix``."""

    mean: Tensor
    std: Tensor
    matrix: Tensor


class ForecastModule(DictionaryModule):
    """Minimizes ``log(one-step error) + 3 log(linear error over the horizon)``.

    K is solved for inside the loss. Both errors are mean squares of the standardized state, so
    shrinking or duplicating features does not lower them. Minibatch epochs use Adam, and
    full-batch epochs L-BFGS. With a ``projection``, the data are its outputs, and the exported
    network's first layer includes it.
    """

    def __init__(
        self,
        datamodule: PairDataModule,
        network: Neural,
        max_epochs: int,
        projection: Projection | None = None,
    ) -> None:
        super().__init__(datamodule, max_epochs)
        self.network = network.clone_detached().requires_grad_()
        self.projection = projection

    def export_dictionary(self) -> Neural:
        network = self.network.clone_detached().cpu()
        if self.projection is None:
            return network
        (mean, std, matrix), (first, *others) = self.projection, network.layers
        weights = first[:-1] / network.scale[:, None]
        first = torch.cat([matrix @ weights, first[-1:] - network.center @ weights])
        return network.replace_arguments(center=mean, scale=std, layers=[first, *others])

    def configure_optimizers(self) -> list[Optimizer]:
        lbfgs = LBFGS(self.parameters(), line_search_fn="strong_wolfe", **LBFGS_OPTIONS)
        return [Adam(self.parameters(), betas=(0.9, 0.99)), lbfgs]

    def on_train_start(self) -> None:
        self.schedule = self.start_schedule(LEARNING_RATE, self.datamodule.minibatch_epochs)

    def on_train_epoch_end(self) -> None:
        if self.datamodule.is_minibatch_epoch:
            self.schedule.step()

    def training_step(self, batches: Batches) -> None:
        def closure() -> float:
            self.zero_grad()
            loss = _compute_loss(*self._compute_errors(batches[0])[:2])
            self.manual_backward(loss)
            return float(loss.detach())

        adam, lbfgs = self.trainer.optimizers
        (adam if self.datamodule.is_minibatch_epoch else lbfgs).step(closure)

    def compute_metrics(self, batches: Batches) -> dict[str, Tensor]:
        *training_errors, operator = self._compute_errors(self.datamodule.full_batches[0])
        one_step_error, linear_error, _ = self._compute_errors(batches[0], operator)
        return {
            "loss": _compute_loss(*training_errors),
            "held_out_loss": _compute_loss(one_step_error, linear_error),
            "held_out_error": linear_error.sqrt(),
            "held_out_one_step_error": one_step_error.sqrt(),
        }

    def _compute_errors(self, batch: PairBatch, operator: Tensor | None = None) -> list[Tensor]:
        """Return the mean squared errors after one step and over the horizon, and the K used."""
        features, next_features = batch.gather_pairs(lift_states(self.network, batch.states))
        if operator is None:
            operator = solve_normal_equations(features, next_features)
        _, horizon, dimension = batch.targets.shape
        readouts = [operator[:, 1 : 1 + dimension]]
        for _ in range(horizon - 1):
            readouts.append(operator @ readouts[-1])
        forecasts = (features @ torch.cat(readouts, dim=1)).unflatten(1, (horizon, dimension))
        targets = self.network.standardize_points(batch.targets)
        residuals = (forecasts - targets) * batch.mask[..., None]
        step_errors = residuals.square().sum(dim=0).mean(dim=1) / batch.mask.sum(dim=0).clamp(min=1)
        return [step_errors[0], step_errors.mean(), operator]


def _compute_loss(one_step_error: Tensor, linear_error: Tensor) -> Tensor:
    return (one_step_error + MIN_ERROR).log() + LINEAR_WEIGHT * (linear_error + MIN_ERROR).log()
