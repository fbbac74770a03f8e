"""A flow map, with the length and time scales on which its asymptotic behavior is analyzed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from deepkoop.basins.options import BasinOptions
from deepkoop.data.angles import encode_angles
from deepkoop.data.observations import flatten_observations
from deepkoop.data.support import DataSupport
from deepkoop.exceptions import ArgumentError
from deepkoop.models.dictionaries import Identity
from deepkoop.models.dynamics import DiscreteDynamics
from deepkoop.models.embedding import StateEmbedding
from deepkoop.models.model import KoopmanModel
from deepkoop.numerics.devices import CPU, move_to_device
from deepkoop.numerics.neighbors import NearestNeighbors
from deepkoop.numerics.newton import compute_jacobian, invert_function
from deepkoop.numerics.tensors import Array, RowFunction, as_tensor, compute_rms, compute_std
from deepkoop.validation import check_options, check_positive

# Limits the simulation of a system that barely moves.
MAX_TIME_SCALE = 200


@dataclass(frozen=True)
class ScaledDynamics:
    """Works on a model's states, on the CPU. Distances are in standard deviations of each state.

    Attributes:
        model: The dynamics as given.
        embedding: Maps observations to the model's states, and back.
        flow_map: The one-step map. It computes on ``device``, and answers on its input's device.
        device_model: The copy of ``model`` on that device.
        device: Where flow maps are evaluated, and operators fitted.
        options: The thresholds of the analysis.
    """

    model: DiscreteDynamics
    embedding: StateEmbedding
    flow_map: RowFunction
    device_model: DiscreteDynamics
    device: torch.device
    options: BasinOptions

    @classmethod
    def from_model(
        cls,
        model: DiscreteDynamics,
        names: tuple[str, ...],
        device: torch.device = CPU,
        options: BasinOptions | None = None,
    ) -> "ScaledDynamics":
        """Wrap a model of the channels ``names``. Without an embedding, they are its state."""
        moved, options = move_to_device(model, device), check_options(options, BasinOptions)
        if isinstance(model, KoopmanModel) and isinstance(moved, KoopmanModel):
            # Unlike a bound method, this flow map can be stored in a checkpoint.
            flow_map = model.embedding.constrain_flow_map(moved.flow_map)
            return cls(model, model.embedding, flow_map, moved, device, options)
        _check_dynamics(moved, len(names), device)
        flow_map = _bind_device(moved.advance_states, device)
        return cls(model, StateEmbedding(names), flow_map, moved, device, options)

    @cached_property
    def support(self) -> DataSupport:
        """The model's support points, as float64 on the CPU."""
        return DataSupport(as_tensor(self.model.support_points).detach().cpu())

    @property
    def scale(self) -> Tensor:
        """(state,) the unit of distance."""
        return self.support.scale

    @cached_property
    def channel_scale(self) -> Tensor:
        """The standard deviations of the observations, with angles in continuous coordinates."""
        if not self.embedding.angles:
            return self.embedding.compute_channel_std(self.support.points)
        observations = self.embedding.decode_states(self.support.points)
        return compute_std(encode_angles(observations, self.embedding.angles))

    @cached_property
    def time_scale(self) -> int:
        """The number of steps in which a typical state moves one standard deviation."""
        speed = compute_rms(self.compute_speeds(self.support.points))
        return max(2, round(1 / max(speed, 1 / MAX_TIME_SCALE)))

    @property
    def is_predictive(self) -> bool:
        """Whether the flow map explains the motion."""
        return self.model.validation_error < self.options.max_validation_error

    @property
    def is_linear(self) -> bool:
        """Whether the flow map is known to be affine."""
        return isinstance(self.model, KoopmanModel) and isinstance(self.model.dictionary, Identity)

    @property
    def max_capture_radius(self) -> float:
        """The distance within which a state is near an attractor, relative to the data's radius."""
        return float(self.options.capture_fraction * len(self.scale) ** 0.5)

    @cached_property
    def ensemble(self) -> Sequence[RowFunction]:
        """Flow maps that differ from the model's by about its standard error."""
        return self.build_ensemble(1.0)

    def build_ensemble(self, scale: float) -> list[RowFunction]:
        """Return flow maps that differ from the model's by ``scale`` standard errors."""
        members = map(self.embedding.constrain_flow_map, self.device_model.get_ensemble(scale))
        return [_bind_device(member, self.device) for member in members]

    def replace_flow_map(self, flow_map: RowFunction) -> "ScaledDynamics":
        """Return the dynamics of another flow map of the same states."""
        dynamics = replace(self, flow_map=flow_map)
        vars(dynamics)["support"] = self.support  # Shares the cached scale and search tree.
        return dynamics

    def replace_model(self, model: KoopmanModel) -> "ScaledDynamics":
        """Return the dynamics of a model whose observations are these states."""
        other = ScaledDynamics.from_model(model, model.names, self.device, self.options)
        flow_map = self.embedding.constrain_flow_map(other.flow_map)
        return replace(other, embedding=self.embedding, flow_map=flow_map)

    def compute_speeds(self, states: Tensor) -> Tensor:
        """Return the length of one step from each of the (..., state) states."""
        return self.compute_norms(self.flow_map(states) - states)

    def compute_norms(self, differences: Tensor) -> Tensor:
        """Return the length of (..., state) vectors."""
        norms: Tensor = (differences / self.scale).norm(dim=-1)
        return norms

    def compute_distances(self, states: Tensor, points: Tensor) -> Tensor:
        """Return the distance from each of the (..., state) states to the nearest of ``points``."""
        return NearestNeighbors(points, self.scale).compute_distances(states)

    def compute_channel_distances(self, observations: Array, points: Array) -> Array:
        """Return ``compute_distances`` for observations and points in the user's channels."""
        angles, names = self.embedding.angles, self.embedding.names
        observations, points = (
            np.asarray(flatten_observations(x, names)) for x in (observations, points)
        )
        neighbors = NearestNeighbors(encode_angles(as_tensor(points), angles), self.channel_scale)
        return neighbors.compute_distances(encode_angles(as_tensor(observations), angles)).numpy()

    def is_within_bounds(self, states: Tensor) -> Tensor:
        """Return which (..., state) states have not escaped from the data's bounds."""
        return self.support.is_within_bounds(states, self.options.escape_margin)

    def find_fixed_points(self, guesses: Tensor) -> Tensor:
        """Return the fixed point that Newton's method finds from each guess, or NaN."""
        zeros = torch.zeros_like(guesses)
        return invert_function(lambda x: self.flow_map(x) - x, zeros, guesses, self.scale)

    def compute_jacobians(self, states: Tensor) -> Array:
        """Return the (point, output, input) Jacobians of one step, in ``compute_tangent_bases``."""
        jacobians = compute_jacobian(self.flow_map, states, self.scale)
        jacobians = (jacobians * self.scale / self.scale[:, None]).nan_to_num()
        if self.embedding.angles:
            before, after = map(self.compute_tangent_bases, (states, self.flow_map(states)))
            jacobians = torch.linalg.solve_ex(after.mT @ after, after.mT @ jacobians @ before)[0]
        return jacobians.nan_to_num().numpy()

    def compute_tangent_bases(self, states: Tensor) -> Tensor:
        """Return (point, state, direction) standardized directions in which states can vary."""
        return self.embedding.compute_tangent_bases(states, self.scale)

    def decode_states(self, states: Tensor) -> Array:
        """Return the (..., channel) observations of (..., state) states."""
        return self.embedding.decode_states(states).numpy(force=True)


def _bind_device(flow_map: RowFunction, device: torch.device) -> RowFunction:
    """Return a flow map that computes on ``device``, and answers on its input's device."""
    return flow_map if device == CPU else lambda x: flow_map(x.to(device)).to(x.device)


def _check_dynamics(model: object, dimension: int, device: torch.device) -> None:
    """Raise an ``ArgumentError`` unless ``model`` is a flow map of ``dimension`` states."""
    is_instance = hasattr(model, "support_points") and not isinstance(model, type)
    if not is_instance or not isinstance(model, DiscreteDynamics):
        raise ArgumentError(
            "`model` must be a result of fit, or a dk.DiscreteDynamics instance with "
            f"`dt`, `support_points` and `advance_states`; got {model!r:.80}. Subclass it."
        )
    check_positive("model.dt", getattr(model, "dt", None))
    points = as_tensor(model.support_points, "`model.support_points`")
    if points.shape[1:] != (dimension,) or len(points) < 2 or not points.isfinite().all():
        raise ArgumentError(
            f"`model.support_points` must be two or more finite rows of the data's {dimension} "
            f"states; got shape {tuple(points.shape)}."
        )
    states = points[None, :2].to(device)
    try:
        output = model.advance_states(states)
    except (IndexError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(
            "`model.advance_states` must be defined for (..., state) tensors, as in "
            f"states[..., 0]; on shape {tuple(states.shape)} it raised {error!r}."
        ) from error
    shape, dtype = tuple(getattr(output, "shape", ())), getattr(output, "dtype", None)
    if (shape, dtype) != (states.shape, states.dtype):
        raise ArgumentError(
            "`model.advance_states` must return a float64 tensor of its input's shape, "
            f"{tuple(states.shape)}; got {type(output).__name__} of shape {shape}, dtype {dtype}."
        )
