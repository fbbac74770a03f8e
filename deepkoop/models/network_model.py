"""The ``KoopmanModel`` of a trained encoder, operator and decoder."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deepkoop.data.angles import decode_angles
from deepkoop.data.pairs import TrajectoryBatch
from deepkoop.models.autoencoder import KoopmanAutoencoder, LeastSquaresDecoder
from deepkoop.models.calibration import CalibrationWindows
from deepkoop.models.controlled import ControlledModel
from deepkoop.models.dictionaries import Dictionary, DictionaryPair, Identity
from deepkoop.models.model import KoopmanModel
from deepkoop.models.network_parts import EncoderDictionary, NetworkOperator, build_model_parts
from deepkoop.models.outputs import ModelOutput, ValidationResult
from deepkoop.models.spectrum import Spectrum
from deepkoop.numerics.tensors import (
    ArrayOrTensor,
    NestedList,
    Points,
    apply_blockwise,
    as_points,
    convert_like,
)
from deepkoop.validation import check_integer

# A rollout is accurate below this fraction of the persistence baseline's error.
MAX_ROLLOUT_ERROR = 0.1


@dataclass(frozen=True)
class NetworkAnalysis:
    """What the data show of a network's weights. The attributes are those of its model."""

    spectrum: Spectrum
    support_points: Tensor
    validation: ValidationResult
    prefers_linear: bool
    is_bounded: bool
    is_incremental: bool = False
    calibration: CalibrationWindows | None = None
    control_names: tuple[str, ...] = ()
    control_points: Tensor | None = None
    error_paths: Tensor | None = None


class NetworkModel(KoopmanModel):
    """A ``KoopmanModel`` whose parts are trained. ``train_model`` and ``build_model`` return one.

    ``network`` holds the trainable ``encoder``, ``operator`` and ``decoder``, and calling the model
    on a batch uses those. All other methods use a float64 copy of them, which ``KoopmanModule``
    renews, with the spectrum and the validation errors, when training ends.

    Example:
        >>> import numpy as np
        >>> import deepkoop as dk
        >>> model = dk.build_model(dk.Trajectories(0.9 ** np.arange(50), dt=1.0), latent_dim=3)
        >>> model.encode_observations([[0.5]]).shape
        (1, 3)
    """

    koopman_operator: NetworkOperator

    def __init__(
        self, network: KoopmanAutoencoder, names: tuple[str, ...], analysis: NetworkAnalysis
    ) -> None:
        parts = build_model_parts(network, names, analysis.is_incremental)
        points, spectrum = analysis.support_points.to(network.standardizer.mean), analysis.spectrum
        options = self._get_options(analysis, parts[1].dictionary, points)
        options |= {"validation": analysis.validation, "is_bounded": analysis.is_bounded}
        super().__init__(*parts, spectrum, points, 0.0, **options)
        self.prefers_linear = analysis.prefers_linear
        self.network, self.analysis = network, analysis

    def set_analysis(self, analysis: NetworkAnalysis) -> None:
        """Make every method use the network's current weights, whose analysis this is."""
        NetworkModel.__init__(self, self.network, self.names, analysis)

    def forward(self, batch: TrajectoryBatch) -> ModelOutput:
        if not isinstance(batch, TrajectoryBatch):
            return super().forward(batch)  # Which raises.
        output: ModelOutput = self.network(self.network.standardize_batch(batch))
        windows = output.predictions, output.reconstructions
        predictions, reconstructions = (self._restore_samples(x.flatten(2)) for x in windows)
        return output._replace(predictions=predictions, reconstructions=reconstructions)

    def encode_observations(self, points: ArrayOrTensor | NestedList) -> ArrayOrTensor:
        """Return the encoder's (point, latent) vectors of observations or histories."""
        encode_states = self.koopman_operator.frozen.encode_states
        return convert_like(apply_blockwise(encode_states, self._encode_points(points)), points)

    def decode_states(self, states: ArrayOrTensor | NestedList) -> ArrayOrTensor:
        """Return the decoder's (..., channel) observations of (..., latent) vectors."""
        latents = as_points(states, self.network.latent_dim, "states").to(self.support_points)
        windows = self.koopman_operator.frozen.network.decode_latents(latents)
        return convert_like(self._restore_samples(windows).cpu(), states)

    def __repr__(self) -> str:
        lines, network = super().__repr__().splitlines(), self.network
        parts = network.encoder, getattr(network.operator, "module", network.operator)
        names = ", ".join(type(part).__name__ for part in (*parts, network.decoder))
        line = f"  network: {names}; latent dimension {network.latent_dim}"
        return "\n".join(line if x.startswith("  dictionary:") else x for x in lines)

    @staticmethod
    def _get_options(
        analysis: NetworkAnalysis, lifting: Dictionary, points: Tensor
    ) -> dict[str, Any]:
        return {"calibration": analysis.calibration}

    def _forecast_states(self, states: Tensor, steps: int, linear: bool | None) -> Tensor:
        """By default, re-encode a linear forecast after each horizon that it was validated for."""
        horizon = self.analysis.validation.horizon
        # A linear decoder's forecast is a conditional mean, which re-encoding would bias.
        is_mean = isinstance(self.network.decoder, LeastSquaresDecoder)
        if linear is not None or not self.prefers_linear or is_mean or steps <= horizon:
            return super()._forecast_states(states, steps, linear)
        operator, segments, current = self.koopman_operator, [], states
        for start in range(0, steps, horizon):
            features = apply_blockwise(self.dictionary, current)
            segments.append(operator.forecast_states(features, min(horizon, steps - start)))
            current = self.embedding.constrain_states(segments[-1][:, -1])
            if operator.frozen.is_reduced:
                current = apply_blockwise(
                    partial(operator.frozen.decode_latents, project=True), current
                )
        future = torch.cat(segments, dim=1)
        return self._project_divergent_forecasts(states, future) if self.is_bounded else future

    def _restore_samples(self, windows: Tensor) -> Tensor:
        standardizer = self.network.standardizer
        samples = standardizer.restore_units(windows)[..., -len(standardizer.mean) :]
        return self.embedding.shape_observations(decode_angles(samples, standardizer.angles))


class ControlledNetworkModel(NetworkModel, ControlledModel):
    """The ``NetworkModel`` of data with controls."""

    def encode_observations(
        self, points: ArrayOrTensor | NestedList, *, controls: Points | None = None
    ) -> ArrayOrTensor:
        """Return the encoder's (point, latent) vectors, which do not depend on ``controls``."""
        return super().encode_observations(points)

    def predict(
        self,
        starts: ArrayOrTensor | NestedList,
        steps: int,
        *,
        linear: bool | None = None,
        controls: Points | None = None,
    ) -> ArrayOrTensor:
        """Forecast as ``ControlledModel`` does; by default linearly, if that validated better."""
        is_validated = check_integer("steps", steps, minimum=0) <= self.analysis.validation.horizon
        # An accurate rollout is the safer forecast beyond the validated horizon.
        is_safer = self.validation_error < MAX_ROLLOUT_ERROR
        if linear is None and self.prefers_linear and (is_validated or not is_safer):
            linear = True
        return super().predict(starts, steps, linear=linear, controls=controls)

    @staticmethod
    def _get_options(
        analysis: NetworkAnalysis, lifting: Dictionary, points: Tensor
    ) -> dict[str, Any]:
        tensors = {"control_points": analysis.control_points, "error_paths": analysis.error_paths}
        options = {name: x if x is None else x.to(points) for name, x in tensors.items()}
        return {"lifting": lifting, "control_names": analysis.control_names, **options}


def build_network_model(
    network: KoopmanAutoencoder, names: tuple[str, ...], analysis: NetworkAnalysis
) -> NetworkModel:
    """Return the model of a network, which takes controls if its data had any."""
    model_class = ControlledNetworkModel if analysis.control_names else NetworkModel
    return model_class(network, names, analysis)


class ModelPair(NamedTuple):
    """The models of two systems that share an encoder. ``match`` takes it as ``models``.

    Example:
        >>> import numpy as np
        >>> import deepkoop as dk
        >>> a, b = (dk.Trajectories(k * 0.9 ** np.arange(50), dt=0.1) for k in (1, 2))
        >>> pair = dk.build_model(a, b)
        >>> pair.source.network.encoder is pair.target.network.encoder
        True
    """

    source: NetworkModel
    target: NetworkModel

    @property
    def dictionary(self) -> DictionaryPair:
        """Each system's constant, state and latent vector, as ``match`` takes a ``dictionary``."""
        dictionaries = (Identity() + EncoderDictionary(x.koopman_operator.frozen) for x in self)
        return DictionaryPair(*dictionaries)


def unpack_models(models: list[NetworkModel]) -> NetworkModel | ModelPair:
    """Return the one model, or the pair of two."""
    return ModelPair(*models) if len(models) > 1 else models[0]
