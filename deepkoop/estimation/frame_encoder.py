"""Fitting a nonlinear encoder and decoder of single samples."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from deepkoop.data.splitting import TrajectoryKFold
from deepkoop.estimation.encoder_refinement import (
    FORECAST_STEPS,
    MAX_FRAME_COUNT,
    refine_encoder,
    select_frame_count,
)
from deepkoop.estimation.manifold import (
    ManifoldSearch,
    Parametrization,
    fit_decoder,
    fit_expansion,
)
from deepkoop.estimation.projection import SampleReader
from deepkoop.exceptions import AccuracyWarning, emit_warning
from deepkoop.models.dictionaries import Dictionary
from deepkoop.models.embedding import LatentEmbedding, LinearMap
from deepkoop.models.projecting_encoder import ProjectingEncoder
from deepkoop.numerics.sampling import select_farthest_points

# The encoder acts on this many principal components, and the first few spread its samples.
COMPONENT_COUNT, SPREAD_COMPONENT_COUNT = 64, 10
POINT_COUNT, CANDIDATE_POINT_COUNT = 2_400, 24_000
DECODER_POINT_COUNT = 10_000
# The number of Gaussians, and their width in spacings.
DECODER_SIZES = ((20, 2.75), (60, 2.75), (180, 2.75), (180, 4.0), (400, 4.0))
# The samples of a training window are this fraction of the data's time scale apart.
STEP_FRACTION = 0.25


@dataclass(frozen=True)
class FrameEncoderSearch:
    """Fits encoders to samples that are spread evenly over the region that the data visit.

    Attributes:
        reader: The data.
        folds: Their split. The first fold validates the dimension and the decoder's size.
    """

    reader: SampleReader
    folds: TrajectoryKFold

    def select_coordinates(self, latent_dim: int | None) -> tuple[Parametrization, int]:
        """Return the samples' coordinates, and how many samples form a state of ``latent_dim``."""
        initial = self.select_parametrization(None)
        frame_count = self.select_frame_count(initial)
        if latent_dim is None or (frame_count > 1 and latent_dim > initial.dimension):
            return initial, frame_count
        if latent_dim < initial.dimension or frame_count > 1:
            emit_warning(
                f"`latent_dim` is {latent_dim}, but each sample has {initial.dimension} "
                f"coordinates{' and hides others' * (frame_count > 1)}, so different states share "
                "a latent vector. Raise `latent_dim`, or omit it.",
                AccuracyWarning,
            )
        is_same = latent_dim == initial.dimension
        return initial if is_same else self.select_parametrization(latent_dim), 1

    def select_parametrization(self, dimension: int | None) -> Parametrization:
        """Return unfolded coordinates of the samples, as ``ManifoldSearch`` selects them."""
        search = ManifoldSearch(self._components[self._indices], self._is_validation)
        return search.select_parametrization(dimension)

    def select_frame_count(self, initial: Parametrization) -> int:
        """Return how many codes form a state: more than one if a sample hides part of it."""
        points = self._components[self._windows]
        is_validation = self._select_validation(self._windows[0])
        return select_frame_count(initial.encoder(points), is_validation)

    def fit_embedding(self, initial: Parametrization, frame_count: int) -> LatentEmbedding:
        """Refine the coordinates on all the folds, and fit their decoder."""
        estimator = refine_encoder(initial.encoder, self._components[self._windows], frame_count)
        others = self.folds.buffer.subsample_indices(
            DECODER_POINT_COUNT, after=0, seed=self.folds.seed
        )
        indices = torch.cat([self._indices, others]).unique()
        mean, scale = self.reader.moments[0], self.reader.scale
        components, samples = self._components[indices], self.folds.buffer.values[indices]
        codes = estimator(components)
        dictionary, ridge = select_decoder(codes, components)
        encoder = ProjectingEncoder(estimator, fit_expansion(dictionary, codes, components, ridge))
        decoder = fit_expansion(dictionary, encoder(components), (samples - mean) / scale, ridge)
        modules = nn.Sequential(LinearMap(self._basis), encoder), decoder
        return LatentEmbedding(self.reader.data.names, 0, mean, scale, *modules, initial.dimension)

    @cached_property
    def _basis(self) -> Tensor:
        return self.reader.compute_basis(COMPONENT_COUNT).div_(self.reader.data.dimension**0.5)

    @cached_property
    def _components(self) -> Tensor:
        values, mean = self.folds.buffer.values, self.reader.moments[0]
        return (values - mean) @ (self._basis / self.reader.scale[:, None])

    @cached_property
    def _indices(self) -> Tensor:
        buffer, seed = self.folds.buffer, self.folds.seed
        indices = buffer.subsample_indices(CANDIDATE_POINT_COUNT, after=0, seed=seed)
        points = self._components[indices, :SPREAD_COMPONENT_COUNT].float()
        return indices[select_farthest_points(points, POINT_COUNT)]

    @cached_property
    def _is_validation(self) -> Tensor:
        return self._select_validation(self._indices)

    def _select_validation(self, indices: Tensor) -> Tensor:
        is_validation = self.folds.sample_folds[indices] == 0
        is_usable = 0 < int(is_validation.sum()) < 0.6 * len(indices)
        return is_validation if is_usable else torch.arange(len(indices)) % 5 == 4

    @cached_property
    def _windows(self) -> Tensor:
        """(time, window) the indices of windows at the samples, shifted to fit their segments."""
        buffer = self.folds.buffer
        past, future = buffer.past_counts[self._indices], buffer.future_counts[self._indices]
        max_span = max(1, int((past + future).median()))
        steps = min(MAX_FRAME_COUNT + FORECAST_STEPS - 1, max_span)
        stride = max(1, min(int(STEP_FRACTION * self.folds.time_scale), max_span // (2 * steps)))
        starts = self._indices - (steps * stride - future).clamp(min=0)
        return starts[past + future >= steps * stride] + stride * torch.arange(steps + 1)[:, None]


def select_decoder(codes: Tensor, components: Tensor) -> tuple[Dictionary, float]:
    """Return the dictionary and the ridge that best regress ``components`` on their codes."""
    # Whole trajectories that leave the others' region would select a decoder for extrapolating.
    is_validation = torch.arange(len(codes)) % 5 == 4
    fits = (fit_decoder(codes, components, is_validation, *size) for size in DECODER_SIZES)
    decoder, ridge, _ = min(fits, key=lambda fit: fit[2])
    return decoder.dictionary, ridge
