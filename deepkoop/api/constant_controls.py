"""A system with controls at constant values of them, for the analyses of autonomous systems.

The recorded trajectories have other controls, so those analyses get the model's own trajectories
from the recorded states. Only the model's validation and its ensemble support their results.
"""

from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from deepkoop.api.fit import fit_flow_model
from deepkoop.basins.dynamics import ScaledDynamics
from deepkoop.basins.encoding import decode_basins
from deepkoop.basins.find import compute_basins
from deepkoop.basins.options import BasinOptions
from deepkoop.basins.result import Basins
from deepkoop.data.support import DataSupport
from deepkoop.data.trajectories import (
    Trajectories,
    check_compatible,
    check_model_angles,
    check_trajectories,
)
from deepkoop.estimation.edmd import fit_edmd
from deepkoop.estimation.statistics import SufficientStatistics
from deepkoop.exceptions import ArgumentError, DataError, DeepKoopError, format_list
from deepkoop.models.controlled import ControlledModel
from deepkoop.models.dictionaries import DictionaryLike
from deepkoop.models.dynamics import DiscreteDynamics
from deepkoop.models.embedding import StateEmbedding
from deepkoop.models.expansion import compute_rollout
from deepkoop.models.fixed_control import FixedControlModel
from deepkoop.models.model import DIVERGENCE_MARGIN
from deepkoop.numerics.devices import CPU, Device, move_to_device, resolve_device
from deepkoop.numerics.sampling import select_farthest_points
from deepkoop.numerics.tensors import Points, as_tensor

# With fewer trajectories, states along them are further initial conditions, up to this number.
MIN_STARTS = 100
# The states along the trajectories that show where the data lie, and all their histories' values.
SAMPLE_COUNT, MAX_SAMPLE_VALUES = 8_000, 20_000_000
# The model's trajectories are as long as the recorded ones, within these numbers of steps.
MIN_STEPS, MAX_STEPS = 20, 200
OPERATOR_RIDGE = 1e-10

# The constant controls of a source and of a target; None for a system without controls.
ControlPair: TypeAlias = tuple[Points | None, Points | None]


@dataclass(frozen=True)
class ControlledSystem:
    """A model with controls, and the states at which it was recorded.

    Attributes:
        data: The trajectories.
        model: Their model.
        starts: (start, state) the initial conditions of the trajectories that have a history,
            followed by other states if those are few.
        support: The pairs ``[state, controls]`` of the data.
    """

    data: Trajectories
    model: ControlledModel
    starts: Tensor
    support: DataSupport

    @classmethod
    def from_data(
        cls,
        data: Trajectories,
        model: object,
        dictionary: DictionaryLike | None = None,
        delays: int | None = None,
        **keywords: Any,
    ) -> "ControlledSystem":
        """Check ``model``, or fit one with ``dictionary``, ``delays`` and ``keywords``."""
        check_trajectories(data, allow_controls=True)
        if not data.control_names:
            raise ArgumentError(
                "`controls`, and a model with controls, need data with controls; these have none. "
                "Give them as dk.Trajectories(..., controls=...) or dk.read(..., controls=[...])."
            )
        if model is None:
            model = fit_flow_model(data, dictionary=dictionary, delays=delays, **keywords)
        elif dictionary is not None or delays is not None:
            raise ArgumentError("Give either `model`, or `dictionary` and `delays`; got both.")
        if not isinstance(model, ControlledModel):
            raise ArgumentError(
                f"`model` must have the data's controls, {format_list(data.control_names)}; "
                f"got a {type(model).__name__} without controls."
            )
        check_compatible(data, model.names, model.dt, model.control_names)
        check_model_angles(data, model.embedding.angles)
        model = move_to_device(model, CPU)
        offsets = np.concatenate([[0], np.maximum(data.lengths - model.delays, 0).cumsum()])
        if not offsets[-1]:
            raise DataError(f"`data` must have a trajectory of over {model.delays} samples.")
        count = min(SAMPLE_COUNT, 1 + MAX_SAMPLE_VALUES // ((model.delays + 1) * data.dimension))
        positions = np.random.default_rng(0).permutation(offsets[-1])[:count]
        points = _encode_samples(data, model, offsets, positions)
        dimension = model.embedding.dimension
        starts = _encode_samples(data, model, offsets, np.unique(offsets)[:-1])[:, :dimension]
        support = DataSupport(points[points.isfinite().all(dim=1)])
        if len(starts) < MIN_STARTS:
            scaled = (support.points / support.scale)[:, :dimension]
            extra = support.points[select_farthest_points(scaled, MIN_STARTS), :dimension]
            starts = torch.cat([starts, extra])
        return cls(data, model, starts, support)

    def check_controls(self, controls: Points | None, *, is_sequence: bool = False) -> Tensor:
        """Return one (control,) vector, or with ``is_sequence`` a (value, control) array."""
        names = self.data.control_names
        shape = f"(value, {len(names)})" if is_sequence else f"({len(names)},)"
        expected = f"`controls` must give constant values of {format_list(names)}, of shape {shape}"
        if controls is None:
            raise ArgumentError(f"{expected}, since attractors depend on them; got None.")
        values = as_tensor(controls, "`controls`").detach().cpu()
        values = values[..., None] if len(names) == 1 and values.ndim == is_sequence else values
        if values.shape[is_sequence:] != (len(names),) or not values.isfinite().all():
            raise ArgumentError(f"{expected}, all finite; got {controls!r:.80}.")
        self.model.warn_if_out_of_range(values)
        return values

    def fix_controls(self, controls: Tensor) -> tuple[Trajectories, FixedControlModel]:
        """Return the model at (control,) constant controls, after its trajectories."""
        model = self._build_model(controls)
        return self._simulate_data(model), model

    @torch.no_grad()
    def find_basins(
        self, controls: Tensor, options: BasinOptions, seed: int, device: Device
    ) -> Basins:
        """Return the basins at (control,) constant controls. They have no validation score."""
        if self.model.validation_error > options.max_validation_error:
            raise DeepKoopError(
                f"The model's validation error is {self.model.validation_error:.0%} of the "
                "persistence baseline's, which is too large to infer attractors from it. Give more "
                "data, or measure more of the state."
            )
        model, embedding = self._build_model(controls), self.model.embedding
        dynamics = ScaledDynamics.from_model(model, model.names, resolve_device(device), options)
        if embedding.is_identity or embedding.angles:
            basins = compute_basins(self._simulate_data(model), dynamics, seed)
        else:  # A state need not be the encoding of its own forecast, so the states are analyzed.
            states = Trajectories(self._simulate_starts(model), model.dt, periods=False)
            basins = compute_basins(
                states, replace(dynamics, embedding=StateEmbedding(states.names)), seed
            )
            placeholder = np.zeros((self.data.lengths > embedding.delays).sum(), dtype=int)
            basins = replace(
                decode_basins(replace(basins, labels=placeholder), embedding, self.data),
                labels=basins.labels,
            )
        has_history, labels = self.data.lengths > self.model.delays, np.full(len(self.data), -1)
        labels[has_history] = basins.labels[: has_history.sum()]
        attractors = []
        for attractor in basins.attractors:
            is_covered = self.contains_states(attractor.limit_set.states, controls, options)
            rates, errors = attractor.rates, attractor.rate_errors
            # Surplus coordinates add fast rates that are not the system's.
            is_kept = (rates.real == rates[:1].real) | (
                not (embedding.delays or embedding.is_reduced)
            )
            attractors.append(
                replace(
                    attractor,
                    rates=rates[is_kept],
                    rate_errors=errors[is_kept],
                    extrapolated=not is_covered,
                )
            )
        return replace(basins, attractors=tuple(attractors), labels=labels, accuracy=None)

    def contains_states(self, states: Tensor, controls: Tensor, options: BasinOptions) -> bool:
        """Whether most (point, state) states of a fixed map were recorded near these controls."""
        states = states + self.model.build_fixed_map(controls).offset
        points = torch.cat([states, controls.expand(len(states), -1)], dim=1)
        radius = options.min_support_radius * (points.shape[1] / 2) ** 0.5
        return bool(self.support.compute_distances(points).median() < radius)

    @torch.no_grad()
    def _build_model(self, controls: Tensor) -> FixedControlModel:
        """Return the autonomous model, with an operator that is fitted to its flow map."""
        source, flow_map = self.model, self.model.build_fixed_map(controls)
        embedding, points = source.embedding, source.support_points - flow_map.offset
        statistics = SufficientStatistics.from_pairs(source.dictionary, points, flow_map(points))
        linear = fit_edmd(
            source.dictionary,
            statistics,
            embedding,
            points,
            source.dt,
            OPERATOR_RIDGE * bool(source.ridge),
        )
        parts = embedding, flow_map, linear.koopman_operator, linear.spectrum, points
        return FixedControlModel(*parts, source.ridge, source.validation, source.fold_flow_maps)

    def _simulate_data(self, model: FixedControlModel) -> Trajectories:
        runs = [model.embedding.decode_states(x).numpy() for x in self._simulate_starts(model)]
        return Trajectories.from_angles(runs, model.dt, model.names, model.embedding.angles)

    @torch.no_grad()
    def _simulate_starts(self, model: FixedControlModel) -> list[Tensor]:
        """Return the (time, state) trajectory of each start, while it stays near the data."""
        steps = int(np.clip(np.median(self.data.lengths) - 1, MIN_STEPS, MAX_STEPS)) + model.delays
        starts = (self.starts - model.flow_map.offset).where(
            self.starts.isfinite(), model.support_points[0]
        )
        orbits = compute_rollout(model.advance_states, starts, steps)
        is_inside = DataSupport(model.support_points).is_within_bounds(orbits, DIVERGENCE_MARGIN)
        lengths = is_inside.cummin(dim=1).values.sum(dim=1).clamp(min=1)
        return [orbit[:length] for orbit, length in zip(orbits, lengths.tolist(), strict=True)]


def fix_control_pair(
    a: Trajectories,
    b: Trajectories,
    models: Any,
    controls: ControlPair | None,
    seed: int,
    device: Device,
) -> tuple[Trajectories, Trajectories, Any]:
    """Return the data and the models of ``compare`` or ``match``, without controls.

    ``controls`` is None or a pair, whose item for an autonomous system is None.
    """
    controls = (None, None) if controls is None else controls
    if not isinstance(controls, tuple | list) or len(controls) != 2:
        raise ArgumentError(
            "`controls` must be (source_controls, target_controls), each the constant values of "
            f"that system's controls, or None if it has none; got {controls!r:.80}."
        )
    if not isinstance(models, tuple | list) or len(models) != 2:
        return a, b, models
    systems: list[tuple[Trajectories, DiscreteDynamics | None]] = []
    for data, model, values in zip((a, b), models, controls, strict=True):
        if involves_controls(data, model, values):
            system = ControlledSystem.from_data(data, model, seed=seed, device=device)
            data, model = system.fix_controls(system.check_controls(values))
        systems.append((data, model))
    return systems[0][0], systems[1][0], (systems[0][1], systems[1][1])


def involves_controls(data: object, model: object, controls: object) -> bool:
    """Whether any of the arguments of an analysis has controls."""
    return controls is not None or any(getattr(x, "control_names", ()) for x in (data, model))


@torch.no_grad()
def _encode_samples(
    data: Trajectories, model: ControlledModel, offsets: Any, positions: Any
) -> Tensor:
    """Return ``[state, controls]`` at some positions among all the data's complete histories."""
    indices, length = offsets.searchsorted(positions, side="right") - 1, model.delays + 1
    starts = list(zip(indices, positions - offsets[indices], strict=True))
    histories, controls = (
        as_tensor(np.stack([arrays[index][start : start + length] for index, start in starts]))
        for arrays in (data.runs, data.controls)
    )
    return torch.cat([model.encode_histories(histories, controls), controls[:, -1]], 1)
