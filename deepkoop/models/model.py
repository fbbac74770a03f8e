"""The Koopman model."""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from deepkoop.data.angles import format_angles, wrap_angles
from deepkoop.data.observations import Shape, flatten_observations, format_names
from deepkoop.data.pairs import TrajectoryBatch
from deepkoop.data.support import DataSupport
from deepkoop.data.trajectories import Trajectories
from deepkoop.exceptions import (
    ArgumentError,
    DeepKoopError,
    InstabilityWarning,
    OutOfDistributionWarning,
    SpuriousGrowthWarning,
    emit_warning,
    format_list,
)
from deepkoop.models.calibration import CalibrationWindows
from deepkoop.models.control_maps import InputWindow
from deepkoop.models.dictionaries import Dictionary
from deepkoop.models.embedding import StateEmbedding
from deepkoop.models.expansion import FlowMap, build_jackknife_ensemble, compute_rollout
from deepkoop.models.operators import KoopmanOperator
from deepkoop.models.outputs import ModelOutput, ValidationResult
from deepkoop.models.probabilistic import ProbabilisticForecasts
from deepkoop.models.spectrum import Spectrum
from deepkoop.models.state_space import build_state_space
from deepkoop.numerics.devices import Device
from deepkoop.numerics.progress import track_progress
from deepkoop.numerics.tensors import (
    Array,
    ArrayOrTensor,
    NestedList,
    Points,
    apply_blockwise,
    as_points,
    as_tensor,
    check_result_size,
    compute_rms,
    convert_like,
    get_block_row_count,
    multiply_complex,
)
from deepkoop.validation import check_integer

if TYPE_CHECKING:
    from scipy.signal import StateSpace

# An initial condition is out of distribution beyond this fraction of the data's range.
EXTRAPOLATION_MARGIN = 0.25
# A forecast has diverged beyond this fraction of the data's range.
DIVERGENCE_MARGIN = 1.0


class KoopmanModel(ProbabilisticForecasts, nn.Module):
    """An embedding, a dictionary, a linear operator on its features, and a flow map of the state.

    ``fit`` returns one. It implements ``DiscreteDynamics``. Its methods take (point, channel) rows
    or (point, time, channel) histories, the latest sample last, and return a tensor for a tensor
    and a NumPy array otherwise. For images and fields, ``observation_shape`` replaces the channel
    axis, in arguments and results.

    Args:
        embedding: Maps observations to the state, and back.
        flow_map: The one-step map of the state.
        koopman_operator: The one-step map of the features.
        spectrum: That operator's eigenvalues and modes.
        support_points: (point, state) a bounded, even sample of the training states.
        ridge: The flow map's regularization.
        noise: (channel,) the standard deviation of the measurement noise, if any was found.
        validation: The cross-validated errors; None for a fit without validation.
        fold_flow_maps: The flow maps fitted without each fold: (fold, 1, feature, state) weights.
        prefers_linear: Whether ``predict`` is linear by default, since rollouts validated poorly.
        is_bounded: Whether ``predict`` keeps forecasts bounded, as the training data were.
        process_noise: (channel,) the standard deviation that it adds in one step, if any was found.
        calibration: The validation segments that calibrate ``predict_interval``.

    Example:
        >>> import numpy as np
        >>> import deepkoop as dk
        >>> model = dk.fit(dk.Trajectories(0.9 ** np.arange(50), dt=1.0))
        >>> model.predict([[1.0]], steps=2).round(6).ravel()
        array([1.  , 0.9 , 0.81])
    """

    support_points: Tensor
    # The inputs that ``predict`` needs. An autonomous model has none.
    control_names: tuple[str, ...] = ()

    def __init__(
        self,
        embedding: StateEmbedding,
        flow_map: FlowMap,
        koopman_operator: KoopmanOperator,
        spectrum: Spectrum,
        support_points: Tensor,
        ridge: float,
        noise: Array | None = None,
        validation: ValidationResult | None = None,
        fold_flow_maps: FlowMap | None = None,
        prefers_linear: bool = False,
        is_bounded: bool = False,
        process_noise: Array | None = None,
        calibration: CalibrationWindows | None = None,
    ) -> None:
        super().__init__()
        self.embedding, self.flow_map, self.koopman_operator = embedding, flow_map, koopman_operator
        self.spectrum, self.ridge, self.noise, self.validation = spectrum, ridge, noise, validation
        self.fold_flow_maps = fold_flow_maps
        self.process_noise, self.calibration = process_noise, calibration
        self.prefers_linear, self.is_bounded = prefers_linear, is_bounded
        self.names, self.delays, self.dt = embedding.names, embedding.delays, spectrum.dt
        self.register_buffer("support_points", support_points)
        self.validation_error = self.step_error = self.noise_radius = 0.0
        if validation is not None:
            baseline, self.step_error = validation.no_change, validation.error / validation.horizon
            self.validation_error = validation.error / baseline if baseline else math.inf
        if noise is not None:
            self.noise_radius = embedding.compute_noise_radius(noise, support_points)

    @property
    def modes(self) -> Array:
        """(mode, channel) the Koopman modes: ``eigenfunctions(x) @ modes`` reconstructs ``x``."""
        return self.embedding.shape_observations(self.spectrum.modes)

    @property
    def observation_shape(self) -> Shape:
        """The shape of one sample; (channel,) for a table."""
        return self.embedding.observation_shape

    @property
    def dictionary(self) -> Dictionary:
        """The features that the operator acts on."""
        return self.flow_map.dictionary

    @property
    def operator(self) -> Array:
        """(feature, feature) the Koopman matrix K, with ``lift(x_next) = lift(x) @ K``."""
        return self.koopman_operator.compute_matrix().numpy(force=True)

    def advance_states(self, states: Tensor) -> Tensor:
        """Map (..., state) states to those one step later."""
        return self.embedding.constrain_flow_map(self.flow_map.forward)(states)

    def get_ensemble(self, scale: float = 1.0) -> list[FlowMap]:
        """Return jackknife flow maps, ``scale`` standard errors from the model's own."""
        if self.fold_flow_maps is None:
            return []
        return build_jackknife_ensemble(self.flow_map, self.fold_flow_maps, scale)

    def forward(self, batch: TrajectoryBatch) -> ModelOutput:
        """Encode a batch, and advance its first features with the operator.

        Args:
            batch: Windows of at least ``delays + 1`` samples, on the model's device.

        Returns:
            The states, the features, the linear forecasts and the reconstructions.
        """
        if not isinstance(batch, TrajectoryBatch):
            raise ArgumentError(
                f"`batch` must be a dk.TrajectoryBatch; got {type(batch).__name__}. Wrap a (batch, "
                "time, channel) tensor with its from_observations, or call predict to forecast."
            )
        self._check_dtype()
        observations = flatten_observations(batch.observations, self.names, "batch.observations")
        states = self.embedding.encode_trajectory(as_tensor(observations))
        features, decode = self.dictionary(states), self.embedding.decode_states
        sequence = [features[:, 0]]
        for controls in batch.controls[:, self.delays : -1].unbind(dim=1):
            sequence.append(self.koopman_operator(sequence[-1], controls))
        predicted = torch.stack(sequence, dim=1)[:, 1:]
        predictions = decode(predicted @ self.koopman_operator.output_matrix)
        return ModelOutput(states, features, predicted, predictions, decode(states))

    def encode_observations(self, points: ArrayOrTensor | NestedList) -> ArrayOrTensor:
        """Return the (point, state) states of observations or histories."""
        return convert_like(self._encode_points(points), points)

    def decode_states(self, states: ArrayOrTensor | NestedList) -> ArrayOrTensor:
        """Return the (..., channel) observations of (..., state) states."""
        values = as_points(states, self.embedding.dimension, "states")
        observations = self.embedding.shape_observations(self.embedding.decode_states(values))
        return convert_like(observations, states)

    def lift(self, points: ArrayOrTensor | NestedList) -> ArrayOrTensor:
        """Return the (point, feature) values of the dictionary at observations or histories."""
        return convert_like(apply_blockwise(self.dictionary, self._encode_points(points)), points)

    def eigenfunctions(self, points: ArrayOrTensor | NestedList) -> ArrayOrTensor:
        """Return the (point, mode) complex eigenfunction values, in the spectrum's order."""
        values = apply_blockwise(
            lambda block: multiply_complex(self.dictionary(block), self.spectrum.vectors),
            self._encode_points(points),
        )
        return convert_like(values, points)

    def predict(
        self,
        starts: ArrayOrTensor | NestedList,
        steps: int,
        *,
        linear: bool | None = None,
        controls: Points | None = None,
    ) -> ArrayOrTensor:
        """Forecast from initial conditions.

        Args:
            starts: (start, channel) initial conditions, or (start, time, channel) histories.
            steps: The forecast horizon.
            linear: Lift once and apply powers of the operator, instead of re-encoding every step.
                None follows ``prefers_linear``, and with ``is_bounded`` projects a diverging
                forecast back onto the data, with a warning.
            controls: For a model of data with controls, (start, history length + steps, control).

        Returns:
            (start, steps + 1, channel) forecasts, the initial condition first. Those from
            observations that an encoder finds unlike its training data are NaN, with a warning.

        Raises:
            DataError: If ``starts`` has the wrong shape or is not finite.
            ArgumentError: If the forecasts would hold over 10^9 values, or exceed the memory.
        """
        steps = check_integer("steps", steps, minimum=0)
        if controls is not None:
            raise ArgumentError("`controls` must be None: the model was fitted without controls.")
        states = self._encode_starts(starts, steps)
        is_known = ~states.isnan().any(dim=1)
        # Replacing the unknown states keeps the others' indices in any further warning.
        states = states.where(is_known[:, None], self.support_points[0])
        future = self._forecast_states(states, steps, linear)
        return self._decode_forecasts(starts, future, is_known)

    def to_state_space(self) -> "StateSpace":
        """Return the lifted linear model as a ``scipy.signal.StateSpace``, whose state is ``lift``.

        Raises:
            DeepKoopError: If the operator or the decoder is not linear.
        """
        return build_state_space(self, InputWindow())

    def update(self, more: Trajectories, *, device: Device = None) -> "KoopmanModel":
        """Add trajectories to a model that was fitted with a given dictionary and ridge.

        Args:
            more: Further trajectories, with the model's states and time step.
            device: As in ``fit``.

        Returns:
            The model that one fit of all the data would give.

        Raises:
            DeepKoopError: If the model's hyperparameters were selected on its data.
        """
        raise DeepKoopError(
            "This model's hyperparameters were selected on its data, so it cannot be updated. Fit "
            "all the data again, or fit with a given `dictionary` and `ridge`."
        )

    def has_spurious_growth(self, steps: int) -> bool:
        """Whether a mode that the data do not support grows tenfold within ``steps``."""
        return self.spectrum.has_spurious_growth(steps)

    def warn_if_growing(self, steps: int) -> None:
        """Issue a ``SpuriousGrowthWarning`` if ``has_spurious_growth(steps)``."""
        if self.has_spurious_growth(steps):
            emit_warning(
                f"The operator has an eigenvalue of modulus {self.spectrum.spurious_growth:.5g}, "
                f"a growth that the data do not show, so linear forecasts of {steps} steps may "
                "drift. Prefer linear=False, a larger `ridge` or a smaller dictionary.",
                SpuriousGrowthWarning,
            )

    def __repr__(self) -> str:
        size = len(self.koopman_operator.output_matrix)
        lines = [
            f"Koopman model of {format_names(self.names)} at dt {self.dt:.6g}",
            f"dictionary: {self.dictionary}, {size} features, ridge {self.ridge:.2g}",
        ]
        if not self.embedding.is_identity:
            lines.append(f"embedding: {self.delays} delays, {self.embedding.dimension} coordinates")
            lines[-1] += "" if self.embedding.is_linear else " from a trained encoder"
        if angles := format_angles(self.embedding.angles, self.names):
            lines.append(f"angles: {format_list(angles)}")
        for label, noise in ("noise", self.noise), ("process noise per step", self.process_noise):
            if noise is not None and self.observation_shape[1:]:
                lines.append(f"{label}: {compute_rms(as_tensor(noise)):.2g} RMS")
            elif noise is not None:
                lines.append(f"{label}: {format_list([f'{value:.2g}' for value in noise])}")
        if self.prefers_linear and self.process_noise is not None:
            lines.append("forecasts: the conditional mean")
        elif self.prefers_linear:
            lines.append("forecasts: linear, which validate better than rollouts")
        lines.append(str(self.validation or "unvalidated: all data were used for fitting"))
        return "\n  ".join([*lines, *f"spectrum: {self.spectrum.format_table(6)}".splitlines()])

    def _check_dtype(self) -> None:
        if (dtype := self.support_points.dtype) != torch.float64:
            raise ArgumentError(
                f"The model's dtype must be torch.float64; got {dtype}. Cast its outputs instead."
            )

    def _encode_points(self, points: Points, name: str = "points") -> Tensor:
        self._check_dtype()
        return self.embedding.encode_points(points, name).to(self.support_points.device)

    def _encode_starts(self, starts: Points, steps: int) -> Tensor:
        """Return the initial states of a forecast, after checking its size and their support."""
        return self._check_starts(self._encode_points(starts, "starts"), steps)

    def _check_starts(self, states: Tensor, steps: int) -> Tensor:
        size = len(states) * steps * max(len(self.names), states.shape[1])
        check_result_size(size, "A forecast of these `starts` and `steps`", copies=3)
        is_unknown = states.isnan().any(dim=1)
        is_inside = DataSupport(self.support_points).is_within_bounds(states, EXTRAPOLATION_MARGIN)
        for mask, reason in (
            (is_unknown, "are unlike the training data, so their forecasts are NaN"),
            (
                ~(is_inside | is_unknown),
                "lie far outside the data, so their forecasts are extrapolations",
            ),
        ):
            if indices := mask.nonzero()[:, 0].tolist():
                emit_warning(
                    f"Initial conditions {format_list(indices)} {reason}. Add trajectories that "
                    "pass near them.",
                    OutOfDistributionWarning,
                )
        return states

    def _forecast_states(self, states: Tensor, steps: int, linear: bool | None) -> Tensor:
        """Return the (start, steps, state) states after the initial ones."""
        if self.prefers_linear if linear is None else linear:
            self.warn_if_growing(steps)
            features = apply_blockwise(self.dictionary, states)
            future = self.koopman_operator.forecast_states(features, steps)
        else:
            blocks = track_progress(states.split(get_block_row_count(states.device)), "Forecasting")
            flow_map = self.embedding.constrain_flow_map(self.flow_map)
            future = torch.cat([compute_rollout(flow_map, x, steps)[:, 1:] for x in blocks])
        if linear is None and self.is_bounded:
            return self._project_divergent_forecasts(states, future)
        return future

    def _decode_forecasts(
        self, starts: ArrayOrTensor | NestedList, future: Tensor, is_known: Tensor | None = None
    ) -> ArrayOrTensor:
        """Return the last observations of ``starts`` and those of the ``future`` states."""
        initial = as_tensor(self.embedding.select_windows(starts)[:, -1:]).to(future.device)
        initial = wrap_angles(initial, self.embedding.angles)
        forecasts = torch.cat([initial, self.embedding.decode_states(future)], dim=1)
        _warn_if_overflowed(forecasts)
        if is_known is not None:
            forecasts[~is_known, 1:] = torch.nan
        return convert_like(self.embedding.shape_observations(forecasts), starts)

    def _project_divergent_forecasts(self, states: Tensor, future: Tensor) -> Tensor:
        """Redo diverging forecasts, moving each state that leaves the data to the nearest one."""
        support = DataSupport(self.support_points)
        is_diverged = ~support.is_within_bounds(future, DIVERGENCE_MARGIN)
        is_diverged &= support.is_within_bounds(states, EXTRAPOLATION_MARGIN)[:, None]
        if not (indices := is_diverged.any(dim=1).nonzero()[:, 0].tolist()):
            return future
        emit_warning(
            f"The forecasts from initial conditions {format_list(indices)} diverge, the first at "
            f"step {int(is_diverged.any(dim=0).int().argmax()) + 1}, although the data are "
            "bounded. They were projected back onto the data, so they are inaccurate from there "
            "on. Add trajectories, or pass linear=False for the unmodified rollouts.",
            InstabilityWarning,
        )

        def project_states(values: Tensor) -> Tensor:
            is_inside = support.is_within_bounds(values, EXTRAPOLATION_MARGIN)
            if is_inside.all():
                return values
            nearest = support.points[support.find_nearest_indices(values, 1)]
            return torch.where(is_inside[..., None], values, nearest)

        future = future.clone()
        if self.prefers_linear:
            future[indices] = project_states(future[indices])
        else:
            future[indices] = compute_rollout(
                lambda x: project_states(self.advance_states(x)), states[indices], future.shape[1]
            )[:, 1:]
        return future


def _warn_if_overflowed(forecasts: Tensor) -> None:
    if forecasts.sum().isfinite():
        return
    is_overflowed = ~forecasts.isfinite().all(dim=2)
    if indices := is_overflowed.any(dim=1).nonzero()[:, 0].tolist():
        emit_warning(
            f"The forecasts from initial conditions {format_list(indices)} overflow, the first at "
            f"step {int(is_overflowed.any(dim=0).int().argmax())}. Forecast fewer `steps`, or "
            "start within the data.",
            InstabilityWarning,
        )
