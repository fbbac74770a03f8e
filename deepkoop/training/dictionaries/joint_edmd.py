"""Two systems, by the matching paper's section 4.5: one dictionary, and an operator for each."""

import torch
from torch import Tensor
from torch.optim import Adam, Optimizer

from deepkoop.models.dictionaries import DictionaryPair, Neural
from deepkoop.numerics.moments import compute_whitening, solve_normal_equations
from deepkoop.training.dictionaries import module
from deepkoop.training.dictionaries.data import Batches, PairDataModule
from deepkoop.training.dictionaries.similarity import compute_similar_operators
from deepkoop.training.losses import compute_edmd_residual

STEPS_PER_EPOCH = 40
LEARNING_RATE = 3e-3

# For each system, its pairs' features and next features.
LiftedPairs = list[tuple[Tensor, Tensor]]


class JointEDMDModule(module.DictionaryModule):
    """Minimizes Eq. 129, the sum over both systems of ``|lift(x_next) - lift(x) @ K|^2``.

    It alternates between solving for the two K and updating the network with them fixed. Each
    system's residual is measured in a basis of the dictionary that is orthonormal on its data.
    The plain norm would favor features that shrink or duplicate the state, and the spectra would
    not converge to each other.

    Args:
        datamodule: The data of both systems.
        network: The untrained dictionary of both systems.
        max_epochs: The maximum number of epochs.
        weight: The weight of Eq. 130, which moves the two K toward one spectrum; 0 disables it.
    """

    def __init__(
        self, datamodule: PairDataModule, network: Neural, max_epochs: int, weight: float
    ) -> None:
        super().__init__(datamodule, max_epochs)
        self.network, self.similarity_weight = network.clone_detached().requires_grad_(), weight

    def export_dictionary(self) -> DictionaryPair:
        shared = self.network.clone_detached().cpu()
        return DictionaryPair(shared, shared)

    def configure_optimizers(self) -> Optimizer:
        return Adam(self.parameters())

    def on_train_start(self) -> None:
        self.schedule = self.start_schedule(LEARNING_RATE, self.max_epochs)

    def training_step(self, batches: Batches) -> None:
        for _ in range(STEPS_PER_EPOCH):
            (lifted,) = self._lift_orthonormal(batches)
            self.zero_grad()
            # The logarithm keeps Adam's step size constant while the loss falls a hundredfold.
            self.manual_backward(_compute_loss(lifted, self._solve_operators(lifted)[1]).log())
            self.trainer.optimizers[0].step()
        self.schedule.step()

    def compute_metrics(self, batches: Batches) -> dict[str, Tensor]:
        training, validation = self._lift_orthonormal(self.datamodule.full_batches, batches)
        fitted, similar = self._solve_operators(training)
        loss, (source, target) = _compute_loss(validation, fitted), self.datamodule.datasets
        metrics = {
            "loss": _compute_loss(training, fitted),
            "held_out_loss": loss,
            "held_out_error": (loss / (2 * fitted.shape[1])).sqrt(),
            "spectral_gap": module.compute_spectral_gap(fitted, source.dt / target.dt),
        }
        if self.similarity_weight:
            metrics["spectral_gap_after_similarity"] = module.compute_spectral_gap(similar)
        return metrics

    def _lift_orthonormal(self, *splits: Batches) -> list[LiftedPairs]:
        """Lift each split's batches, in bases that are orthonormal on the first split."""
        lifted = [
            [batch.gather_pairs(module.lift_states(self.network, batch.states)) for batch in split]
            for split in splits
        ]
        bases = [compute_whitening(x) for x, _ in lifted[0]]
        return [
            [(x @ basis, x_next @ basis) for (x, x_next), basis in zip(split, bases, strict=True)]
            for split in lifted
        ]

    @torch.no_grad()
    def _solve_operators(self, lifted: LiftedPairs) -> tuple[Tensor, Tensor]:
        """Return the (system, feature, feature) K before and after the similarity step."""
        fitted = torch.stack([solve_normal_equations(*pairs) for pairs in lifted])
        weight = self.similarity_weight
        return fitted, compute_similar_operators(fitted, weight=weight) if weight else fitted


def _compute_loss(lifted: LiftedPairs, operators: Tensor) -> Tensor:
    """Return Eq. 129, with a mean over each system's pairs instead of the sum."""
    source, target = (compute_edmd_residual(*x, y) for x, y in zip(lifted, operators, strict=True))
    return source + target
