"""The embedding, the dictionary, the operator and the flow map that a trained network gives."""

from copy import deepcopy
from functools import partial

import torch
from torch import Tensor, nn

from deepkoop.data.angles import get_circle_columns
from deepkoop.data.pairs import TrajectoryBatch
from deepkoop.models.angle_embedding import AngleEmbedding
from deepkoop.models.autoencoder import KoopmanAutoencoder
from deepkoop.models.dictionaries import Dictionary, Identity
from deepkoop.models.embedding import LatentEmbedding, StateEmbedding
from deepkoop.models.expansion import FlowMap
from deepkoop.models.operators import KoopmanOperator
from deepkoop.numerics.moments import prepend_ones
from deepkoop.numerics.newton import compute_jacobian
from deepkoop.numerics.tensors import (
    apply_blockwise,
    build_identity,
)


class FrozenNetwork(nn.Module):
    """A copy of a network for analysis, which maps between a model's state and its latent vector.

    The state is the smaller of the window and the latent vector. An overcomplete latent space has
    directions that no observation takes, in which basins and conjugacies would be meaningless.
    """

    def __init__(self, network: KoopmanAutoencoder) -> None:
        super().__init__()
        self.network = deepcopy(network).eval().requires_grad_(False)
        has_angles = bool(network.standardizer.angles)
        self.is_reduced = network.latent_dim < network.window_size and not has_angles
        # Jacobians and fixed points need float64, but a module may create float32 tensors itself.
        probe = network.standardizer.mean.new_zeros(2, 2, *network.standardizer.window_shape)
        controls = probe.new_zeros(2, 2, len(network.standardizer.control_mean))
        try:
            self.network.double()(TrajectoryBatch(probe, controls, probe.new_ones(2, 2) > 0))
        except (RuntimeError, ValueError):
            self.network = deepcopy(network).eval().requires_grad_(False)

    def encode_states(self, states: Tensor) -> Tensor:
        """Map (..., state) to (..., latent)."""
        if self.is_reduced:
            return states
        standardizer = self.network.standardizer
        samples = states.unflatten(-1, (standardizer.delays + 1, len(standardizer.mean)))
        windows = ((samples - standardizer.mean) / standardizer.std).flatten(-2)
        return self.network.encode_windows(windows).double()

    def decode_latents(self, latents: Tensor, *, project: bool = False) -> Tensor:
        """Map (..., latent) to (..., state); with ``project``, to the state of an observation."""
        if self.is_reduced and not project:
            return latents
        windows = self.network.decode_latents(latents)
        if self.is_reduced:
            return self.network.encode_windows(windows).double()
        return self.network.standardizer.restore_units(windows)


class NetworkEncoder(nn.Module):
    """A network's encoder, as ``LatentEmbedding`` calls it."""

    def __init__(self, network: KoopmanAutoencoder) -> None:
        super().__init__()
        self.network = network

    def forward(self, rows: Tensor) -> Tensor:
        return self.network.encode_windows(rows)


class NetworkDecoder(NetworkEncoder):
    """A network's decoder of the latest sample, as ``LatentEmbedding`` calls it."""

    def forward(self, rows: Tensor) -> Tensor:
        return self.network.decode_latents(rows)[:, -len(self.network.standardizer.mean) :]


class EncoderDictionary(Dictionary):
    """The constant and an encoder's latent vector."""

    def __init__(self, frozen: FrozenNetwork) -> None:
        super().__init__(state=False)
        self.frozen = frozen

    def features(self, points: Tensor) -> Tensor:
        return self.frozen.encode_states(points)

    def count_features(self, dimension: int) -> int:
        return self.frozen.network.latent_dim

    def __repr__(self) -> str:
        return f"{type(self.frozen.network.encoder).__name__} encoder"


class NetworkOperator(KoopmanOperator):
    """A network's operator on ``[1, latent]``, with controls in the user's units."""

    def __init__(self, frozen: FrozenNetwork) -> None:
        size, standardizer = frozen.network.latent_dim, frozen.network.standardizer
        super().__init__(build_identity(1 + size, standardizer.mean)[:, 1:])
        self.frozen = frozen

    def compute_matrix(self) -> Tensor:
        """Return the linearization at the latent origin and the mean controls."""
        controls = self.frozen.network.standardizer.control_mean

        def advance_latents(latents: Tensor) -> Tensor:
            return self.forward(prepend_ones(latents), controls.expand(len(latents), -1))[:, 1:]

        origin = torch.zeros_like(self.output_matrix[:1])
        jacobian = compute_jacobian(advance_latents, origin, 100 * torch.ones_like(origin[0]))
        matrix = torch.cat([advance_latents(origin), jacobian[0].T])
        return torch.cat([build_identity(len(matrix), matrix)[:, :1], matrix], dim=1)

    def forward(self, features: Tensor, controls: Tensor) -> Tensor:
        return self.compute_rollout(features, controls[..., None, :])[..., 0, :]

    def compute_rollout(self, features: Tensor, controls: Tensor) -> Tensor:
        network, shape, steps = self.frozen.network, features.shape[:-1], controls.shape[-2]
        if not steps:
            return features[..., None, :][..., :0, :]
        controls = network.standardizer.standardize_controls(controls).expand(*shape, -1, -1)
        rows = features.reshape(-1, features.shape[-1])[:, 1:]
        latents = network.advance_latents(rows, controls.reshape(len(rows), *controls.shape[-2:]))
        return prepend_ones(latents.double()).reshape(*shape, steps, features.shape[-1])

    def read_states(self, features: Tensor) -> Tensor:
        return apply_blockwise(self.frozen.decode_latents, features[..., 1:])


class NetworkFlowMap(FlowMap):
    """Advances the latent vector one step, decodes it and encodes it again.

    With ``is_incremental``, the decoded change is added to the state instead. That cancels the
    reconstruction error, which would otherwise outweigh the motion in a short time step.
    """

    def __init__(
        self, dictionary: Dictionary, operator: NetworkOperator, is_incremental: bool
    ) -> None:
        super().__init__(dictionary, operator.output_matrix[:, :0])
        self.operator, self.is_incremental = operator, is_incremental

    def forward(self, states: Tensor, inputs: Tensor | None = None) -> Tensor:
        rows = states.to(self.weights)
        if inputs is not None:
            rows = torch.cat([rows, inputs.to(rows).expand(*rows.shape[:-1], -1)], dim=-1)
        advance_rows = partial(self._advance_rows, states.shape[-1])
        return apply_blockwise(advance_rows, rows).to(states.device)

    def _advance_rows(self, dimension: int, rows: Tensor) -> Tensor:
        (states, controls), frozen = rows.tensor_split([dimension], dim=1), self.operator.frozen
        features = self.dictionary(states)
        decoded = frozen.decode_latents(self.operator(features, controls)[:, 1:], project=True)
        if self.is_incremental:
            return decoded + states - frozen.decode_latents(features[:, 1:])
        return decoded


def build_model_parts(
    network: KoopmanAutoencoder, names: tuple[str, ...], is_incremental: bool = False
) -> tuple[StateEmbedding, NetworkFlowMap, NetworkOperator]:
    """Return the parts of a ``KoopmanModel``, which hold a frozen copy of ``network``."""
    frozen = FrozenNetwork(network)
    network, operator = frozen.network, NetworkOperator(frozen)
    standardizer = network.standardizer
    delays, angles = standardizer.delays, standardizer.angles
    if frozen.is_reduced:
        modules = NetworkEncoder(network), NetworkDecoder(network)
        statistics = standardizer.mean, standardizer.std
        latent = LatentEmbedding(names, delays, *statistics, *modules, network.latent_dim)
        return latent, NetworkFlowMap(Identity(), operator, False), operator
    embedding = StateEmbedding(names, delays)
    if angles:
        sines = [f"{names[x.index]} (sine)" for x, _ in get_circle_columns(angles, len(names))]
        embedding = AngleEmbedding(StateEmbedding((*names, *sines), delays), names, angles)
    return embedding, NetworkFlowMap(EncoderDictionary(frozen), operator, is_incremental), operator
