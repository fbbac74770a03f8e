"""The base LightningModule of dictionary learning, and the computations that its methods share."""

import torch
from lightning.pytorch import LightningModule
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from deepkoop.models.dictionaries import DictionaryPair, Neural
from deepkoop.training.callbacks import VALIDATION_LOSS
from deepkoop.training.dictionaries.data import Batches, PairDataModule
from deepkoop.training.schedules import build_cosine_schedule

LearnedDictionary = Neural | DictionaryPair


class DictionaryModule(LightningModule):
    """A network, a loss and an optimizer, on the device of the data module.

    Checkpoints store a subclass's ``state_dict`` keys and the order of its optimizers.
    """

    # Training stops after this many epochs without a new minimum of the validation loss. Adam's
    # loss fluctuates until its learning rate has decayed.
    early_stopping_epochs = 12

    def __init__(self, datamodule: PairDataModule, max_epochs: int) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.datamodule, self.max_epochs = datamodule, max_epochs

    def export_dictionary(self) -> LearnedDictionary:
        """Return a copy of the current dictionary, on the CPU."""
        raise NotImplementedError

    def compute_metrics(self, batches: Batches) -> dict[str, Tensor]:
        """Return ``loss``, ``held_out_loss`` and the method's other metrics."""
        raise NotImplementedError

    def validation_step(self, batches: Batches) -> dict[str, Tensor]:
        metrics = self.compute_metrics(batches)
        self.log(VALIDATION_LOSS, metrics["held_out_loss"], batch_size=1)
        return metrics

    def start_schedule(self, learning_rate: float, epoch_count: int) -> LRScheduler:
        """Return the first optimizer's cosine schedule over the epochs, from the current one."""
        optimizer = self.trainer.optimizers[0]
        optimizer.param_groups[0]["initial_lr"] = learning_rate
        return build_cosine_schedule(optimizer, epoch_count, 0, first_step=self.current_epoch)


def lift_states(network: Neural, states: Tensor) -> Tensor:
    """Return ``[1, standardized state, features]``: the dictionary's span, free of units."""
    ones = states.new_ones(len(states), 1)
    return torch.cat([ones, network.standardize_points(states), network.features(states)], dim=1)


def pair_eigenvalues(source: Tensor, target: Tensor) -> Tensor:
    """Return the order of the target's eigenvalues that minimizes the distance to the source's."""
    return torch.as_tensor(linear_sum_assignment((source[:, None] - target).abs().numpy())[1])


def compute_spectral_gap(operators: Tensor, dt_ratio: float = 1.0) -> Tensor:
    """Return the mean distance between the paired eigenvalues of two operators.

    Args:
        operators: (system, feature, feature) the source's and the target's.
        dt_ratio: The source's time step divided by the target's.
    """
    if not operators.isfinite().all():
        return torch.tensor(torch.nan)
    source, target = map(torch.linalg.eigvals, operators.detach().cpu())
    target = target**dt_ratio
    return torch.abs(source - target[pair_eigenvalues(source, target)]).mean()
