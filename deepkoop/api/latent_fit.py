"""Fitting data of many channels: by linear reduction, or else through a trained encoder."""

import math
import warnings
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from typing import Literal

from torch import Tensor, nn

from deepkoop.data.buffer import SampleBuffer
from deepkoop.data.splitting import TrajectoryKFold
from deepkoop.data.trajectories import Trajectories
from deepkoop.estimation.candidates import EmbeddedPairs, fit_candidate
from deepkoop.estimation.cross_validation import ValidationWindows, compute_score
from deepkoop.estimation.frame_encoder import FrameEncoderSearch
from deepkoop.estimation.manifold import MAX_DIMENSION, Parametrization
from deepkoop.estimation.noise import NEGLIGIBLE_RESIDUAL
from deepkoop.estimation.options import SearchOptions
from deepkoop.estimation.pca import fit_pca_embedding
from deepkoop.estimation.projection import SampleReader, compute_error_limit, fit_projection
from deepkoop.estimation.search import RANKS
from deepkoop.exceptions import AccuracyWarning, ArgumentError, DataError, emit_warning
from deepkoop.models.angle_models import replace_arguments
from deepkoop.models.chained_embedding import ChainedEmbedding, attach_embedding
from deepkoop.models.dictionaries import Identity
from deepkoop.models.embedding import LatentEmbedding
from deepkoop.models.model import KoopmanModel
from deepkoop.models.outputs import ValidationResult
from deepkoop.models.residuals import decode_noise
from deepkoop.models.stochastic import StochasticModel
from deepkoop.numerics.devices import Device
from deepkoop.numerics.tensors import compute_rms
from deepkoop.validation import check_integer

# Wider samples are projected on their principal components before anything else.
MAX_TABLE_CHANNELS = 512
MIN_PROJECTED_SAMPLES, MIN_ENCODER_SAMPLES = 32, 100
# One error is clearly below another if it is smaller by this factor.
MIN_GAIN = 1.5
# In standard deviations. Training may lower such an error below that of an accurate linear model.
MAX_INITIAL_ERROR = 0.07
# A larger encoded state is no easier to analyze than a linear one, so only accuracy can justify it.
MAX_SMALL_DIMENSION = 4
# As a fraction of the persistence baseline's error. Such a state does not improve on a smaller one.
MAX_USABLE_ERROR = 0.1
# In standard deviations. Samples that principal components reconstruct so well need no encoder.
FLAT_ERROR = 0.01
# An encoder that fails to reconstruct a larger fraction of its training samples is folded.
MAX_FOLDED_FRACTION = 0.02
# Differences of codes amplify their noise, so a delay model of few codes is fitted to more pairs.
DELAY_PAIR_FACTOR = 3


@dataclass(frozen=True)
class LatentSearch:
    """Selects how to reduce the channels. The other attributes are the arguments of ``fit``.

    Attributes:
        fit_table: Fits trajectories, given ``delays``, ``rank`` and ``options``, with no encoder.
    """

    fit_table: Callable[..., KoopmanModel]
    encoder: nn.Module | Literal[False] | None
    decoder: nn.Module | None
    latent_dim: int | None
    delays: int | None
    rank: int | None
    options: SearchOptions
    seed: int
    device: Device

    def __post_init__(self) -> None:
        if self.latent_dim is not None:
            check_integer("latent_dim", self.latent_dim)
        for name, part in {"encoder": self.encoder, "decoder": self.decoder}.items():
            if not (part is None or isinstance(part, nn.Module) or part is False is self.encoder):
                raise ArgumentError(f"`{name}` must be a torch.nn.Module; got {part!r:.80}.")
        if self._is_requested and (self.rank or self.encoder is False):
            raise ArgumentError(
                "`rank` and encoder=False select a linear reduction, and `encoder`, `decoder` and "
                "`latent_dim` a nonlinear one. Give arguments of one kind only."
            )

    def is_applicable(self, data: Trajectories, *, has_dictionary: bool) -> bool:
        """Whether ``fit_model`` would do more than ``fit_table``."""
        if self._is_requested:
            return True
        if has_dictionary and not self.rank:
            return False  # The dictionary is a function of the channels.
        return self._is_wide(data) or self._allows_encoder(data)

    def fit_model(self, data: Trajectories) -> KoopmanModel:
        """Return the model of the data, in bounded memory however wide they are."""
        reader = SampleReader(data)
        if self._is_requested and (data.control_names or data.sample_count < MIN_ENCODER_SAMPLES):
            raise DataError(
                f"To train an encoder, `data` must have no controls and {MIN_ENCODER_SAMPLES} "
                f"samples or more; got {len(data.control_names)} and {data.sample_count}. Use "
                "`rank`, or train_model."
            )
        if self._has_modules:
            # Importing Lightning takes seconds.
            from deepkoop.api.network_embedding import fit_network_embedding

            modules = None if self.encoder is False else self.encoder, self.decoder
            frames = fit_network_embedding(
                reader, *modules, self.latent_dim, self.seed, self.device
            )
            rank = self.latent_dim if (self.latent_dim or 0) > frames.dimension else None
            delays = 0 if self.latent_dim and not (rank or self.delays) else self.delays
            model = self.fit_table(reader.encode_trajectories(frames), delays=delays, rank=rank)
        elif self._is_wide(data):
            frames = fit_projection(reader, self.rank or 0)
            model = self._select_model(reader.encode_trajectories(frames))
        else:
            return self._select_model(data)
        model, discarded = _attach_frame_embedding(model, frames, reader)
        if (result := model.validation) is None:
            return model
        retained = max(1 - discarded**2, 0.0) ** 0.5
        values = (result.error, result.linear, result.dmd, result.no_change)
        errors = (math.hypot(retained * value, discarded) for value in values)
        return replace_arguments(model, {"validation": ValidationResult(result.horizon, *errors)})

    @property
    def _has_modules(self) -> bool:
        return isinstance(self.encoder, nn.Module) or self.decoder is not None

    @property
    def _is_requested(self) -> bool:
        return self._has_modules or self.latent_dim is not None

    def _is_wide(self, data: Trajectories) -> bool:
        return data.dimension > MAX_TABLE_CHANNELS and data.sample_count >= MIN_PROJECTED_SAMPLES

    def _allows_encoder(self, data: Trajectories) -> bool:
        is_free = self.encoder is None and not self.rank and not data.control_names
        is_large = data.sample_count >= MIN_ENCODER_SAMPLES
        return is_free and is_large and data.dimension > self.options.max_unreduced_channels

    def _select_model(self, data: Trajectories) -> KoopmanModel:
        if self.latent_dim:
            return self._fit_encoded_model(SampleReader(data), None)
        with warnings.catch_warnings(record=True, action="always") as records:
            model = linear = self.fit_table(data, delays=self.delays, rank=self.rank)
        if self._is_insufficient(linear, reader := SampleReader(data)):
            with warnings.catch_warnings(record=True, action="always") as encoded_records:
                model = self._fit_encoded_model(reader, linear)
            records = records if model is linear else encoded_records
        for record in records:
            warnings.warn_explicit(record.message, record.category, record.filename, record.lineno)
        return model

    def _is_insufficient(self, linear: KoopmanModel, reader: SampleReader) -> bool:
        """Whether the linear reduction is inaccurate, or may be redundant.

        Enough components and delays forecast any curved manifold, but add false eigenvalues.
        """
        if (result := linear.validation) is None or not self._allows_encoder(reader.data):
            return False
        if isinstance(linear, StochasticModel):  # No encoder would forecast process noise.
            return False
        is_linear = isinstance(linear.dictionary, Identity)
        if linear.embedding.dimension > (MAX_DIMENSION if is_linear else 2):
            return result.error > NEGLIGIBLE_RESIDUAL
        return self._is_inaccurate(result, reader)

    def _is_inaccurate(self, result: ValidationResult, reader: SampleReader) -> bool:
        """Whether forecasts leave more than noise unexplained."""
        tolerance = self.options.min_unexplained * result.no_change
        return result.error > tolerance and (
            result.error > math.hypot(tolerance, _compute_noise_floor(reader))
        )

    def _fit_encoded_model(self, reader: SampleReader, linear: KoopmanModel | None) -> KoopmanModel:
        """Return the model of encoded samples, unless ``linear`` is the better one."""
        buffer = SampleBuffer.from_trajectories(reader.data, seed=self.seed)
        search = FrameEncoderSearch(reader, self._split_buffer(buffer))
        initial, frame_count = search.select_coordinates(self.latent_dim)
        if linear and initial.linear_error < FLAT_ERROR and frame_count == 1:
            return self._refit_flat_data(reader.data, linear, initial.dimension)
        if linear and not self._is_promising(initial, linear, reader):
            return self._refit_linear_dynamics(reader.data, linear)
        embedding = search.fit_embedding(initial, frame_count)
        # The codes are those of the buffer's segments, so that both have the same indices.
        starts = (buffer.past_counts == 0).nonzero()[1:, 0]
        segments = [segment.numpy() for segment in buffer.values.tensor_split(starts)]
        table = Trajectories(segments, reader.data.dt, buffer.names, periods=False)
        codes = SampleReader(table).encode_trajectories(embedding)
        delays = 0 if self.delays is None and frame_count == 1 else self.delays
        rank = None if delays == 0 else self.latent_dim
        options = self.options
        if delays != 0 and codes.dimension <= 2:
            options = replace(options, pair_budget=DELAY_PAIR_FACTOR * options.pair_budget)
        # Where an accurate model of the samples finds no noise, that of the codes is the encoder's.
        is_clean = linear is not None and _is_noise_free(linear)
        with warnings.catch_warnings(
            action="ignore" if is_clean else None, category=AccuracyWarning
        ):
            model = self.fit_table(codes, delays=delays, rank=rank, options=options)
        model = _attach_frame_embedding(model, embedding, reader)[0]
        if is_clean and model.noise is not None:
            model = replace_arguments(model, {"noise": None})
        folds = copy(self._split_buffer(SampleBuffer.from_trajectories(codes, seed=self.seed)))
        folds.buffer = replace(folds.buffer, values=buffer.values, names=buffer.names)
        if not (windows := ValidationWindows.from_folds(folds, model.delays)):
            return linear or model
        model = replace_arguments(model, {"validation": self._validate(model, folds, windows)})
        return model if linear is None or self._is_preferable(model, linear, folds) else linear

    def _is_promising(
        self, initial: Parametrization, linear: KoopmanModel, reader: SampleReader
    ) -> bool:
        """Whether coordinates are curved, and accurate enough to compete with ``linear``."""
        assert linear.validation
        limit = max(MAX_INITIAL_ERROR, MIN_GAIN * linear.validation.error)
        if not initial.error < min(limit, initial.linear_error / MIN_GAIN):
            return False
        return initial.dimension < MAX_SMALL_DIMENSION or (
            linear.validation_error > MAX_USABLE_ERROR
            and self._is_inaccurate(linear.validation, reader)
        )

    def _is_preferable(
        self, model: KoopmanModel, linear: KoopmanModel, folds: TrajectoryKFold
    ) -> bool:
        """Whether the encoded model is clearly better, or is smaller and not clearly worse."""
        new, old = model.validation_error, linear.validation_error
        if windows := ValidationWindows.from_folds(folds, max(model.delays, linear.delays)):
            baseline = float(compute_score(windows.evaluate_persistence()))
            errors = (_evaluate_model(x, windows) for x in (model, linear))
            new, old = (float(compute_score(x)) / baseline for x in errors)
        if model.embedding.dimension <= min(MAX_SMALL_DIMENSION, linear.embedding.dimension - 1):
            return new < max(MIN_GAIN * old, self.options.min_unexplained)
        return MIN_GAIN * new < old

    def _refit_linear_dynamics(self, data: Trajectories, linear: KoopmanModel) -> KoopmanModel:
        """Try the largest nonlinear rank, where the search's small probe lost to a linear model."""
        rank = self.options.max_unreduced_channels
        is_poor = linear.validation_error > self.options.min_unexplained
        if linear.embedding.dimension <= rank or linear.delays or not is_poor:
            return linear
        model = self.fit_table(data, delays=0, rank=rank)
        return model if model.validation_error < linear.validation_error else linear

    def _refit_flat_data(self, data: Trajectories, linear: KoopmanModel, rank: int) -> KoopmanModel:
        """Try the manifold's dimension as the rank, which the search's small probe may misjudge."""
        if linear.embedding.dimension >= rank or linear.delays:
            return linear
        model = self.fit_table(data, delays=0, rank=rank)
        return model if MIN_GAIN * model.validation_error < linear.validation_error else linear

    def _split_buffer(self, buffer: SampleBuffer) -> TrajectoryKFold:
        return TrajectoryKFold(buffer, seed=self.seed, max_folds=self.options.fold_count)

    def _validate(
        self, model: KoopmanModel, folds: TrajectoryKFold, windows: ValidationWindows
    ) -> ValidationResult:
        """Return the errors in the observations, which include those of encoder and decoder."""
        indices = folds.buffer.subsample_indices(self.options.pair_budget, seed=self.seed)
        components = fit_pca_embedding(folds.buffer, indices, delays=0, rank=RANKS[-1])[0]
        dmd = fit_candidate(
            Identity(), EmbeddedPairs.from_indices(indices, folds, components), windows
        )
        errors = (
            _evaluate_model(model, windows, is_linear=False),
            _evaluate_model(model, windows, is_linear=True),
            dmd.compute_squared_errors(windows),
            windows.evaluate_persistence(),
        )
        return ValidationResult(windows.horizon, *(compute_rms(x.sqrt()) for x in errors))


def _evaluate_model(
    model: KoopmanModel, windows: ValidationWindows, is_linear: bool | None = None
) -> Tensor:
    """Return the squared errors of linear forecasts or of rollouts; by default of the preferred."""
    embedding, flow_maps = model.embedding, model.fold_flow_maps
    is_linear = model.prefers_linear if is_linear is None else is_linear
    if not is_linear and flow_maps and len(flow_maps.weights) == windows.fold_count:
        return windows.evaluate_flow_maps(flow_maps, embedding)
    states = windows.encode_histories(embedding)
    features = model.dictionary(states.flatten(0, 2))
    forecasts = model.koopman_operator.forecast_states(features, windows.horizon)
    return windows.compute_squared_errors(forecasts.unflatten(0, states.shape[:3]), embedding)


def _is_noise_free(model: KoopmanModel) -> bool:
    """Whether a model finds no noise, and is one whose residuals would have shown any."""
    return model.noise is None and not model.delays and model.validation_error < MAX_USABLE_ERROR


def _compute_noise_floor(reader: SampleReader) -> float:
    """Return the RMS noise, in standard deviations of each channel, which no forecast removes."""
    return compute_rms((reader.noise / reader.moments[1]).nan_to_num())


def _attach_frame_embedding(
    model: KoopmanModel, embedding: LatentEmbedding, reader: SampleReader
) -> tuple[KoopmanModel, float]:
    """Return the model of the samples, given that of their codes, and the RMS error of decoding."""
    errors, channel_errors = reader.compute_errors(embedding)
    embedding.max_error = compute_error_limit(errors, may_fold=not embedding.is_linear)
    if (fraction := float((errors > embedding.max_error).double().mean())) > MAX_FOLDED_FRACTION:
        emit_warning(
            f"The encoder does not reconstruct {fraction:.0%} of the samples, so its latent space "
            "is folded there. Such observations get NaN forecasts and no basin. Raise "
            "`latent_dim`, or add trajectories.",
            AccuracyWarning,
        )
    chain = ChainedEmbedding(embedding, model.embedding, model.noise_radius)
    model = attach_embedding(model, chain, channel_errors)
    model.calibration = None  # It held codes. ``fit`` takes new windows from the samples.
    if model.process_noise is not None:
        codes = chain.base.decode_states(model.support_points)
        model.process_noise = decode_noise(embedding.decode_states, codes, model.process_noise)
    return model, compute_rms(errors)
