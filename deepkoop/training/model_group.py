"""The one or two models in training, and keeping their analyses in step with their weights."""

from collections.abc import Collection, Sequence
from copy import deepcopy

import torch
from torch import nn

from deepkoop.data.trajectories import check_compatible
from deepkoop.data.window_split import WindowSplit
from deepkoop.estimation.network_analysis import (
    FINAL_PAIR_COUNT,
    SNAPSHOT_PAIR_COUNT,
    analyze_network,
    iterate_batches,
)
from deepkoop.exceptions import ArgumentError
from deepkoop.models.autoencoder import KoopmanAutoencoder, LeastSquaresDecoder
from deepkoop.models.latent_operators import EDMDOperator
from deepkoop.models.network_model import (
    ModelPair,
    NetworkAnalysis,
    NetworkModel,
    build_network_model,
    unpack_models,
)


class ModelGroup:
    """Models and their data. It is no module, so their frozen copies are not trained or stored.

    Attributes:
        analyses: Those of the current weights; empty while the weights change.
    """

    def __init__(self, models: Sequence[NetworkModel]) -> None:
        for model in models:
            if not isinstance(model, NetworkModel):
                raise ArgumentError(
                    "`model` must be one result of build_model or train_model; got "
                    f"{type(model).__name__}. A result of fit has no trainable parameters."
                )
        self.models, self.networks = list(models), [model.network for model in models]
        self.splits: list[WindowSplit] = []
        self.analyses: list[NetworkAnalysis] = []
        self._snapshot: tuple[int, list[NetworkModel]] = (-1, [])

    def set_splits(self, splits: list[WindowSplit]) -> None:
        """Start a training on these data, which must be like those of the models."""
        if len(splits) != len(self.models):
            raise ArgumentError(
                f"The module trains {len(self.models)} system(s), and `datamodule` has "
                f"{len(splits)}. Its `target` is for PairedKoopmanModule."
            )
        for model, split in zip(self.models, splits, strict=True):
            check_compatible(split.data, model.names, model.dt, model.control_names)
        self.splits, self.analyses, self._snapshot = splits, [], (-1, [])

    def replace_untrained_parts(self, trained_ids: Collection[int]) -> None:
        """Solve for each operator and decoder that has parameters, but none with one of the ids."""

        def is_untrained(part: nn.Module) -> bool:
            ids = [id(x) for x in part.parameters() if x.requires_grad]
            return bool(ids) and not any(x in trained_ids for x in ids)

        for network, model in zip(self.networks, self.models, strict=True):
            if is_untrained(network.decoder):
                weights = torch.zeros(1 + network.latent_dim, network.window_size)
                network.decoder = LeastSquaresDecoder(weights.to(network.standardizer.mean))
            if is_untrained(network.operator):
                network.operator = operator = EDMDOperator()
                operator.build_parameters(network.latent_dim, len(model.control_names), 1.0)

    @torch.inference_mode(False)
    def solve_parts(self) -> None:
        """Fit the least-squares parts to a sample of the training data, unless they are final."""
        for network, split in zip(self.networks, self.splits, strict=True):
            if not self.analyses:
                pairs = split.training_pairs
                network.solve_parts(iterate_batches(network, pairs, SNAPSHOT_PAIR_COUNT))

    def compute_analyses(self) -> list[NetworkAnalysis]:
        """Return the analyses of the current weights, on all the data."""
        return self._analyze_networks(self.networks, FINAL_PAIR_COUNT)

    def set_analyses(self, analyses: list[NetworkAnalysis]) -> None:
        """Make the models use their current weights, which these analyses describe, on the CPU."""
        self.analyses = analyses
        for model, analysis in zip(self.models, analyses, strict=False):
            model.network.cpu()
            model.set_analysis(analysis)

    @torch.inference_mode(False)
    def take_snapshot(self, step: int) -> NetworkModel | ModelPair:
        """Return copies of the models at a training step, analyzed on a sample of the data."""
        if self.analyses:
            return unpack_models(self.models)
        if self._snapshot[0] != step:
            networks, names = deepcopy(self.networks), [model.names for model in self.models]
            analyses = self._analyze_networks(networks, SNAPSHOT_PAIR_COUNT)
            networks = [network.cpu() for network in networks]
            self._snapshot = step, list(map(build_network_model, networks, names, analyses))
        return unpack_models(self._snapshot[1])

    def _analyze_networks(
        self, networks: list[KoopmanAutoencoder], pair_count: int
    ) -> list[NetworkAnalysis]:
        return [analyze_network(*x, pair_count) for x in zip(networks, self.splits, strict=True)]
