"""Reducing a data set, through any sensors, to the minimal state that ``match`` works on."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from deepkoop.api.basin_search import MAX_FULL_STATE_ERROR, fit_state_model
from deepkoop.api.find_basins import find_isolated_basins
from deepkoop.api.fit import fit_flow_model
from deepkoop.basins.dynamics import ScaledDynamics
from deepkoop.basins.encoding import encode_trajectories
from deepkoop.basins.result import Basins
from deepkoop.data.trajectories import Trajectories
from deepkoop.exceptions import DataError
from deepkoop.matching.fitted_system import MAX_STATE_DIMENSION, FittedSystem, sample_labeled_pairs
from deepkoop.matching.manifold import estimate_tangent_space
from deepkoop.matching.minimal_embedding import MinimalEmbedding
from deepkoop.matching.observation import ObservationModel
from deepkoop.matching.options import MatchOptions
from deepkoop.matching.polynomial_fits import find_independent_components, select_projection
from deepkoop.models.dynamics import DiscreteDynamics
from deepkoop.models.embedding import StateEmbedding
from deepkoop.models.model import KoopmanModel
from deepkoop.models.stochastic import StochasticModel

# A projected state is complete if its model's validation error grows by at most this factor.
MAX_ERROR_GROWTH = 2.0


@dataclass(frozen=True)
class ObservedSystem:
    """A data set with its model, whose state may have redundant coordinates.

    Attributes:
        data: The observations, with continuous angles.
        name: "source" or "target", for messages.
        dynamics: The model.
        basins: Its basins; None if it has no isolated attractor.
        dimension: The number of independent coordinates.
        options: The thresholds.
        seed: Fixes the folds.
        device: Where to fit.
    """

    data: Trajectories
    name: str
    dynamics: ScaledDynamics
    basins: Basins | None
    dimension: int
    options: MatchOptions
    seed: int
    device: torch.device

    @classmethod
    @torch.no_grad()
    def from_trajectories(
        cls,
        data: Trajectories,
        name: str,
        model: DiscreteDynamics | None,
        options: MatchOptions,
        seed: int,
        device: torch.device,
    ) -> "ObservedSystem":
        """Fit a model unless one is given, find its basins and count its independent states."""
        model = fit_state_model(data, seed=seed, device=device) if model is None else model
        if isinstance(model, StochasticModel):
            raise DataError(
                f"The {name} has strong process noise, so no map takes its trajectories to the "
                "other system's. `compare` tests whether their slow eigenvalues agree."
            )
        dynamics = ScaledDynamics.from_model(model, data.names)
        basins = find_isolated_basins(data, model, seed, device)
        dimension = find_independent_components(dynamics, options).shape[1]
        is_known = basins and not any(np.isnan(x.rates).any() for x in basins.attractors)
        if (
            basins
            and is_known
            and dynamics.embedding.is_linear
            and not dynamics.embedding.is_identity
        ):
            # Noise fills the surplus coordinates, but excites none of their modes.
            counts = (len(x.rates) + x.limit_set.has_phase for x in basins.attractors)
            dimension = min(dimension, max(counts))
        return cls(data, name, dynamics, basins, dimension, options, seed, device)

    def reduce_dimension(self, dimension: int) -> "ObservedSystem":
        """Return the system with a smaller ``dimension``, if up to noise its data have that one."""
        if not self.basins or not dimension < self.dimension <= MAX_STATE_DIMENSION:
            return self
        pairs = sample_labeled_pairs(self.data, self.dynamics.embedding, None, self.seed)[0]
        origin = self.basins.attractors[0].limit_set.states[:1]
        tangents = estimate_tangent_space(pairs, origin, self.dynamics, self.options)
        return (
            self if tangents is None else replace(self, dimension=max(dimension, tangents.shape[1]))
        )

    @property
    def is_state_observed(self) -> bool:
        """Whether the channels are a minimal state."""
        embedding = self.dynamics.embedding
        return embedding.is_identity and embedding.dimension == self.dimension

    @torch.no_grad()
    def fit_minimal_system(self) -> tuple[FittedSystem, ObservationModel | None]:
        """Return the system in a minimal state, and how that is observed unless it is directly."""
        data, dynamics, basins, options = self.data, self.dynamics, self.basins, self.options
        if self.dimension > MAX_STATE_DIMENSION:
            raise DataError(
                f"The {self.name}'s state has {self.dimension} independent coordinates, and at "
                f"most {MAX_STATE_DIMENSION} can be matched. Give `models` that `fit` made with a "
                "smaller `rank` or `latent_dim`, or use `compare`."
            )
        if self.is_state_observed:
            return FittedSystem(data, dynamics, basins, options, self.seed), None
        embedding, model = dynamics.embedding, dynamics.model
        if self.dimension < embedding.dimension:
            pairs = sample_labeled_pairs(data, embedding, None, self.seed)[0]
            projection = select_projection(dynamics, self.dimension, 0.0)[0]
            embedding = MinimalEmbedding.from_pairs(embedding, projection, pairs)
        states = encode_trajectories(data, embedding)
        if embedding is dynamics.embedding and not embedding.is_linear:
            # A trained encoder's flow map is already a fit to these states.
            dynamics = replace(dynamics, embedding=StateEmbedding(states.names))
            basins = basins and replace(
                basins, labels=basins.labels[data.lengths > embedding.delays]
            )
        else:
            dynamics = ScaledDynamics.from_model(self._fit_states(states), states.names)
            basins = find_isolated_basins(states, dynamics.model, self.seed, self.device)
        noise = model.noise if isinstance(model, KoopmanModel) else None
        observation = ObservationModel.from_trajectories(embedding, data, noise)
        return FittedSystem(states, dynamics, basins, options, self.seed), observation

    def _fit_states(self, states: Trajectories) -> KoopmanModel:
        """Fit the encoded trajectories, and require that they determine their next state."""
        model = fit_flow_model(
            states, delays=0, stochastic=False, seed=self.seed, device=self.device
        )
        previous = self.dynamics.model.validation_error
        if model.validation_error > max(MAX_FULL_STATE_ERROR, MAX_ERROR_GROWTH * previous):
            raise DataError(
                f"The {self.name} has {self.dimension} independent states, but a linear "
                "projection folds them: its relative validation error is "
                f"{model.validation_error:.2g}, against {previous:.2g}. Give `models` with a "
                f"trained encoder, from fit(data, latent_dim={self.dimension})."
            )
        return model
