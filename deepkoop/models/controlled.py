"""The Koopman model of a system with controls."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn, cast

import torch
from torch import Tensor, nn

from deepkoop.data.observations import flatten_observations
from deepkoop.data.pairs import TrajectoryBatch
from deepkoop.data.support import DataSupport
from deepkoop.data.trajectories import Trajectories
from deepkoop.exceptions import (
    ArgumentError,
    DataError,
    InstabilityWarning,
    OutOfDistributionWarning,
    emit_warning,
    format_list,
)
from deepkoop.models import error_paths, state_space
from deepkoop.models.control_maps import (
    FixedControlMap,
    InputWindow,
    build_controlled_ensemble,
    simulate_inputs,
)
from deepkoop.models.dictionaries import Dictionary
from deepkoop.models.embedding import StateEmbedding
from deepkoop.models.expansion import FlowMap
from deepkoop.models.model import DIVERGENCE_MARGIN, EXTRAPOLATION_MARGIN, KoopmanModel
from deepkoop.models.operators import KoopmanOperator
from deepkoop.models.outputs import ModelOutput, ValidationResult
from deepkoop.models.spectrum import Spectrum
from deepkoop.numerics.tensors import (
    Array,
    ArrayOrTensor,
    NestedList,
    Points,
    apply_blockwise,
    as_tensor,
    convert_like,
    get_block_row_count,
    multiply_complex,
)
from deepkoop.validation import check_integer

if TYPE_CHECKING:
    from scipy.signal import StateSpace

CONTROL_POINT_COUNT = 1_000


class ControlledModel(KoopmanModel):
    """A ``KoopmanModel`` whose steps take controls. ``fit`` returns one for data with controls.

    Its methods take ``controls`` with one row for each sample of a history, and then one for each
    step. Its spectrum is that of the lifted linear model. Other arguments are ``KoopmanModel``'s.

    Args:
        flow_map: Maps states and inputs to the next states.
        lifting: The dictionary of the state, on which the operator acts.
        control_names: The controls' names.
        control_points: (point, control) a bounded, even sample of the training controls.
        input_delays: The number of earlier rows of the controls that a step takes.
        has_feedthrough: Whether a sample depends on the controls in its own row.
        control_encoder: (time, control, state) what a history's controls add to a latent state.
        coupling: "affine", "bilinear" or "nonlinear": how the controls enter the flow map.
        error_paths: (window, step, channel) the errors of validation forecasts, padded with NaN.

    Example:
        >>> import numpy as np
        >>> import deepkoop as dk
        >>> u = np.random.default_rng(0).normal(size=(1, 41, 1))
        >>> system = dk.System({"x": "u - x"}, controls=["u"])
        >>> model = dk.fit(dk.simulate(system, [[0.0]], dt=np.log(2), steps=40, controls=u))
        >>> model.predict([[0.0]], steps=2, controls=np.ones((1, 3, 1))).round(6).ravel()
        array([0.  , 0.5 , 0.75])
    """

    flow_map: Any
    control_points: Tensor
    control_encoder: Tensor | None
    error_paths: Tensor | None

    def __init__(
        self,
        embedding: StateEmbedding,
        flow_map: nn.Module,
        koopman_operator: KoopmanOperator,
        spectrum: Spectrum,
        support_points: Tensor,
        ridge: float,
        lifting: Dictionary,
        control_names: Sequence[str],
        control_points: Tensor,
        noise: Array | None = None,
        validation: ValidationResult | None = None,
        fold_flow_maps: FlowMap | None = None,
        is_bounded: bool = False,
        input_delays: int = 0,
        has_feedthrough: bool = False,
        control_encoder: Tensor | None = None,
        coupling: str = "affine",
        error_paths: Tensor | None = None,
    ) -> None:
        parts = embedding, cast(FlowMap, flow_map), koopman_operator, spectrum, support_points
        super().__init__(*parts, ridge, noise, validation, fold_flow_maps, is_bounded=is_bounded)
        self.lifting, self.control_names, self.coupling = lifting, tuple(control_names), coupling
        self.input_delays, self.has_feedthrough = input_delays, has_feedthrough
        self.delays = max(embedding.delays, input_delays)
        self.register_buffer("control_points", control_points)
        self.register_buffer("control_encoder", control_encoder)
        self.register_buffer("error_paths", error_paths)

    @property
    def dictionary(self) -> Dictionary:
        return self.lifting

    @property
    def input_window(self) -> InputWindow:
        """The rows of the controls that one step takes."""
        return InputWindow(self.input_delays, self.has_feedthrough)

    def advance_states(self, states: Tensor) -> NoReturn:
        raise ArgumentError(
            f"`model` has the controls {format_list(self.control_names)}, and this function needs "
            "an autonomous one. Give data with those controls, and constant `controls`."
        )

    def get_ensemble(self, scale: float = 1.0) -> list[Any]:
        """Return jackknife maps of states and inputs, ``scale`` standard errors from its own."""
        return build_controlled_ensemble(self.flow_map, self.fold_flow_maps, scale)

    def build_fixed_map(self, controls: Tensor) -> FixedControlMap:
        """Return the autonomous flow map at (control,) constant controls."""
        offset = self._encode_controls(controls.expand(self.delays + 1, -1))
        inputs, origin = controls.repeat(self.input_window.row_count), 0 * self.support_points[0]
        return FixedControlMap(self.flow_map, self.dictionary, inputs, origin + offset)

    def forward(self, batch: TrajectoryBatch) -> ModelOutput:
        if not isinstance(batch, TrajectoryBatch):
            return super().forward(batch)
        self._check_dtype()
        samples = as_tensor(flatten_observations(batch.observations, self.names, "batch"))
        controls = self._check_controls(batch.controls, len(samples), samples.shape[1], 0)
        states = self.embedding.encode_trajectory(samples[:, self.delays - self.embedding.delays :])
        states = states + self._encode_controls(controls.unfold(1, self.delays + 1, 1).mT)
        features, operator = self.dictionary(states), self.koopman_operator
        inputs = self.input_window.stack_inputs(controls, self.delays)
        predicted = operator.compute_rollout(features[:, 0], inputs)
        decode = self.embedding.decode_states
        predictions = decode(operator.read_states(predicted))
        return ModelOutput(states, features, predicted, predictions, decode(states))

    def encode_observations(
        self, points: ArrayOrTensor | NestedList, *, controls: Points | None = None
    ) -> ArrayOrTensor:
        """Return the states of histories. A latent state needs their ``controls`` too."""
        return convert_like(self.encode_histories(points, controls), points)

    def lift(
        self, points: ArrayOrTensor | NestedList, *, controls: Points | None = None
    ) -> ArrayOrTensor:
        """Return the features of histories. A latent state needs their ``controls`` too."""
        states = self.encode_histories(points, controls)
        return convert_like(apply_blockwise(self.dictionary, states), points)

    def eigenfunctions(
        self, points: ArrayOrTensor | NestedList, *, controls: Points | None = None
    ) -> ArrayOrTensor:
        """Return the eigenfunctions at histories. A latent state needs their ``controls`` too."""
        features = apply_blockwise(self.dictionary, self.encode_histories(points, controls))
        return convert_like(multiply_complex(features, self.spectrum.vectors), points)

    def predict(
        self,
        starts: ArrayOrTensor | NestedList,
        steps: int,
        *,
        linear: bool | None = None,
        controls: Points | None = None,
    ) -> ArrayOrTensor:
        """Forecast a free run: the response to ``controls``, without further measurements.

        Args:
            starts: (start, channel) initial conditions, or (start, time, channel) histories.
            steps: The forecast horizon.
            linear: Use the lifted linear model. None uses the flow map, and with ``is_bounded``
                clips a diverging forecast to the data's bounds, with a warning.
            controls: (start, history length + steps, control), aligned with the samples: row k acts
                from sample k to k + 1. Without the first axis, all starts share them.

        Returns:
            (start, steps + 1, channel) forecasts, the initial condition first.

        Raises:
            DataError: If ``starts`` or ``controls`` has the wrong shape or is not finite.
            ArgumentError: If ``controls`` is missing, or the forecasts would be too large.
        """
        steps, length = check_integer("steps", steps, minimum=0), self._get_history_length(starts)
        count = len(self.embedding.select_windows(starts, "starts"))
        values = self._check_controls(controls, count, length, steps)
        self.warn_if_out_of_range(values[:, length - 1 - self.input_delays :])
        states = self.encode_histories(starts, values[:, :length], "starts")
        self._check_starts(states, steps)
        is_known = ~states.isnan().any(dim=1)
        states = states.where(is_known[:, None], self.support_points[0])
        inputs = self.input_window.stack_inputs(values, length - 1)
        if linear:
            self.warn_if_growing(steps)
            features = self.koopman_operator.compute_rollout(self.dictionary(states), inputs)
            future = self.koopman_operator.read_states(features)
        else:
            future = self._simulate_inputs(states, inputs)
        if linear is None and self.is_bounded:
            future = self._clip_divergent_forecasts(states, inputs, future)
        return self._decode_forecasts(starts, future, is_known)

    def predict_interval(
        self,
        starts: ArrayOrTensor | NestedList,
        steps: int,
        *,
        level: float = 0.9,
        controls: Points | None = None,
        seed: int = 0,
    ) -> tuple[ArrayOrTensor, ArrayOrTensor]:
        """Return ``predict``, minus and plus the ``level`` quantile of the validation errors."""
        forecasts = as_tensor(self.predict(starts, steps, controls=controls))
        widths = error_paths.compute_widths(self.error_paths, steps, level).to(forecasts)
        widths = self.embedding.shape_observations(widths)
        return convert_like(forecasts - widths, starts), convert_like(forecasts + widths, starts)

    def sample_trajectories(
        self,
        starts: ArrayOrTensor | NestedList,
        steps: int,
        *,
        sample_count: int = 100,
        controls: Points | None = None,
        seed: int = 0,
    ) -> ArrayOrTensor:
        """Return (start, sample, steps + 1, channel) forecasts plus resampled validation errors."""
        forecasts = as_tensor(self.predict(starts, steps, controls=controls))
        samples = error_paths.add_errors(forecasts, self.error_paths, sample_count, seed)
        return convert_like(samples, starts)

    def calibrate_intervals(self, data: Trajectories) -> None:
        """Use the free-run errors on ``data`` for later intervals and samples."""
        self.error_paths = error_paths.measure_errors(self, data).to(self.support_points)

    def to_state_space(self) -> "StateSpace":
        """Return the lifted linear model, whose response is that of ``predict(linear=True)``.

        Its state is ``compute_linear_state``: the features, followed by any delayed controls.
        Without those and without feedthrough, that is ``lift``.

        Returns:
            The discrete-time system from the controls to the channels, in the data's units.

        Raises:
            DeepKoopError: If the operator or the decoder is not linear.

        Example:
            >>> import numpy as np
            >>> import deepkoop as dk
            >>> u = np.random.default_rng(0).normal(size=(1, 41, 1))
            >>> system = dk.System({"x": "u - x"}, controls=["u"])
            >>> model = dk.fit(dk.simulate(system, [[0.0]], dt=np.log(2), steps=40, controls=u))
            >>> plant = model.to_state_space()  # The features are 1 and x.
            >>> float(plant.A[1, 1].round(6)), float(plant.B[1, 0].round(6))
            (0.5, 0.5)
        """
        return state_space.build_state_space(self, self.input_window)

    def compute_linear_state(
        self, points: ArrayOrTensor | NestedList, *, controls: Points | None = None
    ) -> ArrayOrTensor:
        """Return the (point, state) state of ``to_state_space`` at the ends of histories.

        Args:
            points: (point, channel) observations, or (point, time, channel) histories.
            controls: (point, time, control) those of the histories, if the model depends on them.
        """
        features = self.dictionary(self.encode_histories(points, controls))
        if self.input_window.row_count > 1:
            values = self._check_controls(
                controls, len(features), self._get_history_length(points), 0
            )
            features = state_space.append_controls(self, self.input_window, features, values)
        return convert_like(features, points)

    def __repr__(self) -> str:
        terms = [self.coupling, *[f"{self.input_delays} delays"] * bool(self.input_delays)]
        terms += ["direct feedthrough"] * self.has_feedthrough
        lines = [f"controls: {format_list(self.control_names)} ({', '.join(terms)})"]
        if self.control_encoder is not None:
            lines.append("state: latent, encoded from the history of the channels and the controls")
        if (limits := getattr(self.flow_map, "limits", None)) is not None:
            values = limits[limits.isfinite()].tolist()
            lines.append(f"saturation at: {format_list([f'{value:.6g}' for value in values])}")
        if self.delays:
            lines.append(f"histories: {self.delays + 1} samples")
        title, details = super().__repr__().split("\n", 1)
        return "\n  ".join([title, *lines]) + "\n" + details

    def _get_history_length(self, points: Points) -> int:
        values = flatten_observations(points, self.names, "starts")
        length: int = values.shape[1] if values.ndim == 3 else 1
        if length <= self.delays:
            raise DataError(
                f"`starts` must be (start, time, channel) histories of at least {self.delays + 1} "
                f"samples, the latest last; got shape {tuple(values.shape)}. For single samples, "
                "fit with delays=0."
            )
        return length

    def _check_controls(
        self, controls: Points | None, count: int, length: int, steps: int
    ) -> Tensor:
        """Return the (start, time, control) controls of ``count`` histories and their steps."""
        shape = count, length + steps, len(self.control_names)
        expected = (
            f"`controls` must have shape {shape}: for each start, the values of "
            f"{format_list(self.control_names)} at the {length} samples of its history and at the "
            f"{steps} samples to forecast. Row k acts from sample k to k + 1"
        )
        if controls is None:
            raise ArgumentError(f"{expected}; got None.")
        values = as_tensor(controls, "`controls`").to(self.support_points.device)
        shapes = [shape, shape[1:], (1, *shape[1:]), *[shape[:2], shape[1:2]] * (shape[2] == 1)]
        if tuple(values.shape) not in shapes:
            raise DataError(f"{expected}; got shape {tuple(values.shape)}.")
        if not values.isfinite().all():
            raise DataError("`controls` must be finite; got NaN or infinity.")
        return (
            values.reshape(-1 if count else 1, *shape[1:]).expand(shape)
            if values.numel()
            else values.reshape(shape)
        )

    def warn_if_out_of_range(self, controls: Tensor) -> None:
        """Issue an ``OutOfDistributionWarning`` for (..., control) values far outside the data."""
        is_inside = DataSupport(self.control_points).is_within_bounds(
            controls, EXTRAPOLATION_MARGIN
        )
        if not is_inside.all():
            bounds = zip(self.control_names, *self.control_points.aminmax(dim=0), strict=True)
            ranges = [f"{name} from {low:.4g} to {high:.4g}" for name, low, high in bounds]
            emit_warning(
                f"`controls` lie far outside the data, which have {format_list(ranges)}, so the "
                "result is an extrapolation. Add trajectories with such controls.",
                OutOfDistributionWarning,
            )

    def _encode_controls(self, histories: Tensor) -> Tensor:
        """Return what (..., time, control) histories add to the state."""
        if self.control_encoder is None:
            return histories.new_zeros(())
        rows = histories[..., -len(self.control_encoder) :, :].flatten(-2)
        return rows @ self.control_encoder.flatten(0, 1)

    def encode_histories(
        self, points: Points, controls: Points | None, name: str = "points"
    ) -> Tensor:
        """Return the flow map's (point, state) states of histories and their controls."""
        states = self._encode_points(points, name)
        if self.control_encoder is None:
            return states
        values = self._check_controls(controls, len(states), self._get_history_length(points), 0)
        return states + self._encode_controls(values)

    def _simulate_inputs(
        self, states: Tensor, inputs: Tensor, bounds: Sequence[Tensor] = ()
    ) -> Tensor:
        def advance_states(values: Tensor, step_inputs: Tensor) -> Tensor:
            values = self.embedding.constrain_states(self.flow_map.forward(values, step_inputs))
            return values.clamp(*bounds) if bounds else values

        size = get_block_row_count(states.device)
        blocks = zip(states.split(size), inputs.split(size), strict=True)
        return torch.cat([simulate_inputs(advance_states, *block) for block in blocks])

    def _clip_divergent_forecasts(self, states: Tensor, inputs: Tensor, future: Tensor) -> Tensor:
        """Redo the forecasts that diverge from within the data, keeping their states in bounds."""
        support, controls = DataSupport(self.support_points), DataSupport(self.control_points)
        is_diverged = ~support.is_within_bounds(future, DIVERGENCE_MARGIN).all(dim=1)
        is_diverged &= support.is_within_bounds(states, EXTRAPOLATION_MARGIN)
        rows = inputs.unflatten(2, (self.input_window.row_count, len(self.control_names)))
        is_diverged &= controls.is_within_bounds(rows, EXTRAPOLATION_MARGIN).flatten(1).all(dim=1)
        if not (indices := is_diverged.nonzero()[:, 0].tolist()):
            return future
        emit_warning(
            f"The forecasts from initial conditions {format_list(indices)} diverge, although the "
            "data are bounded. They were clipped to the data's bounds, so they are inaccurate "
            "there. Add trajectories, or pass linear=False for the unmodified rollouts.",
            InstabilityWarning,
        )
        future, bounds = future.clone(), self.support_points.aminmax(dim=0)
        future[indices] = self._simulate_inputs(states[indices], inputs[indices], bounds)
        return future


def compute_control_points(data: Trajectories) -> Tensor:
    """Return a bounded (point, control) sample of the data's controls, with their extremes."""
    controls = torch.cat([as_tensor(values) for values in data.controls])
    stride = 1 + len(controls) // CONTROL_POINT_COUNT
    return torch.cat([controls[::stride], torch.stack(controls.aminmax(dim=0))])
