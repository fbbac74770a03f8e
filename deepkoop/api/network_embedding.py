"""Training a user's encoder and decoder of single samples, for ``fit``."""

from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from deepkoop.api.train_model import build_model, seed_torch
from deepkoop.data.buffer import SampleBuffer
from deepkoop.data.pairs import TrajectoryBatch
from deepkoop.data.splitting import TrajectoryKFold
from deepkoop.estimation.frame_encoder import (
    DECODER_POINT_COUNT,
    FrameEncoderSearch,
    select_decoder,
)
from deepkoop.estimation.manifold import fit_expansion
from deepkoop.estimation.projection import SampleReader, fit_projection
from deepkoop.models.chained_embedding import ChainedEmbedding
from deepkoop.models.embedding import LatentEmbedding, StateEmbedding
from deepkoop.models.expansion import BasisExpansion
from deepkoop.models.network_model import NetworkModel
from deepkoop.models.network_parts import FrozenNetwork, NetworkDecoder, NetworkEncoder
from deepkoop.models.networks import MLP, LazyNetwork
from deepkoop.models.outputs import ModelOutput
from deepkoop.numerics.devices import Device, resolve_device
from deepkoop.numerics.sampling import rank_within_grid_cell
from deepkoop.numerics.tensors import draw_permutation
from deepkoop.training.callbacks import ProgressReport
from deepkoop.training.datamodule import TrajectoryDataModule
from deepkoop.training.losses import Loss, ReconstructionLoss, WeightedSum
from deepkoop.training.module import KoopmanModule
from deepkoop.training.trainer import build_trainer, run_trainer

EPOCH_COUNT, BATCH_SIZE = 20, 64


def fit_network_embedding(
    reader: SampleReader,
    encoder: nn.Module | None,
    decoder: nn.Module | None,
    latent_dim: int | None,
    seed: int,
    device: Device,
) -> LatentEmbedding:
    """Train the modules in place, and return their embedding of single samples.

    From random weights, an encoder often folds the manifold. So it is trained to reproduce the
    default encoder's coordinates. A module without trainable parameters is used as it is.
    """
    data, projection = reader.data, fit_projection(reader)
    table = SampleReader(reader.encode_trajectories(projection))
    buffer = SampleBuffer.from_trajectories(table.data, seed=seed)
    search = FrameEncoderSearch(table, TrajectoryKFold(buffer, seed=seed))
    is_lazy = encoder is None or (isinstance(encoder, LazyNetwork) and not len(encoder.layers))
    dimension = search.select_coordinates(latent_dim)[0].dimension if is_lazy else None
    parts: dict[str, Any] = {"encoder": encoder, "decoder": MLP([]) if decoder is None else decoder}
    model = build_model(data, **parts, latent_dim=dimension, seed=seed)
    network, terms = model.network, dict[str, Loss]()
    if _is_trainable(network.encoder):
        initial = search.select_parametrization(network.latent_dim)
        default = search.fit_embedding(initial, search.select_frame_count(initial))
        terms["coordinates"] = _build_coordinate_loss(model, ChainedEmbedding(projection, default))
    if decoder is not None and _is_trainable(network.encoder, decoder):
        terms["reconstruction"] = ReconstructionLoss()
    if terms:
        _train_network(model, WeightedSum(terms, logarithm=True), reader, seed, device)
    frozen = FrozenNetwork(network).network
    statistics = frozen.standardizer.mean, frozen.standardizer.std
    modules = NetworkEncoder(frozen), NetworkDecoder(frozen)
    embedding = LatentEmbedding(data.names, 0, *statistics, *modules, network.latent_dim)
    if decoder is None:
        embedding.decoder = _solve_decoder(embedding, projection, reader)
    return embedding


def _is_trainable(*modules: nn.Module) -> bool:
    return any(x.requires_grad for x in chain(*(module.parameters() for module in modules)))


def _build_coordinate_loss(model: NetworkModel, reference: StateEmbedding) -> Loss:
    standardizer = model.network.standardizer

    def compute_loss(output: ModelOutput, batch: TrajectoryBatch) -> Tensor:
        with torch.no_grad():
            samples = standardizer.restore_units(batch.observations.flatten(2))
            targets = reference.encode_trajectory(samples).to(output.states)
        return (output.states - targets).square().mean()

    return compute_loss


def _train_network(
    model: NetworkModel, loss: Loss, reader: SampleReader, seed: int, device: Device
) -> None:
    datamodule = TrajectoryDataModule(reader.data, horizon=1, batch_size=BATCH_SIZE, seed=seed)
    options = {"max_epochs": EPOCH_COUNT, "gradient_clip_val": 1.0}
    trainer = build_trainer(
        resolve_device(device), callbacks=[ProgressReport(EPOCH_COUNT)], **options
    )
    with seed_torch(seed, trainer.strategy.root_device):
        run_trainer(trainer, KoopmanModule(model, loss), datamodule)


def _solve_decoder(
    embedding: LatentEmbedding, projection: LatentEmbedding, reader: SampleReader
) -> BasisExpansion:
    """Return the default decoder of an embedding's codes, fitted to the principal components."""
    rows = torch.cat(
        [
            torch.cat([x.encode_windows(block[:, None]) for x in (embedding, projection)], dim=1)
            for block in reader.iterate_blocks(reader.stride)
        ]
    )
    ranks = rank_within_grid_cell(rows[:, : embedding.dimension], draw_permutation(len(rows)))
    rows = rows[ranks.argsort(stable=True)[:DECODER_POINT_COUNT]]
    codes, components = rows.tensor_split([embedding.dimension], dim=1)
    dictionary, ridge = select_decoder(codes, components)
    decoder = fit_expansion(dictionary, codes, components, ridge)
    weights = projection.decoder(decoder.weights) * projection.std
    weights[0] += projection.mean - embedding.mean
    return BasisExpansion(decoder.dictionary, weights / embedding.std)
