"""What matching uses of one data set: its snapshot pairs, its flow map and its attractors."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from scipy.interpolate import BarycentricInterpolator
from torch import Tensor

from deepkoop.basins.dynamics import ScaledDynamics
from deepkoop.basins.encoding import encode_trajectories, requires_encoding
from deepkoop.basins.result import Basins
from deepkoop.data.buffer import SampleBuffer
from deepkoop.data.pairs import PAIR_BUDGET, SnapshotPairs
from deepkoop.data.splitting import TrajectoryKFold
from deepkoop.data.support import DataSupport
from deepkoop.data.trajectories import Trajectories
from deepkoop.exceptions import DataError
from deepkoop.matching.charts import estimate_pair_support
from deepkoop.matching.invariants import compute_attractor_spectrum
from deepkoop.matching.options import MatchOptions
from deepkoop.matching.polynomial_fits import MAX_STATE_DIMENSION as MAX_STATE_DIMENSION
from deepkoop.matching.polynomial_fits import find_independent_components, fit_polynomial_flow_map
from deepkoop.matching.rates import Spectra
from deepkoop.matching.resonances import add_resonant_terms
from deepkoop.models.embedding import StateEmbedding
from deepkoop.models.expansion import compute_rollout, simulate_steps
from deepkoop.numerics.tensors import RowFunction, as_tensor

# The number of whole steps through which a fractional step is interpolated.
INTERPOLATION_NODE_COUNT = 10
MAX_LOOKAHEAD_STEPS = 300
# In standard errors. The jackknife has heavy tails, and omits a bias of about its own size.
ENSEMBLE_SCALE = 2.0


class FittedSystem:
    """One data set, prepared for matching.

    Attributes:
        dynamics: Its model, with the length and time scales.
        basins: Its basins; None if it has no isolated attractor.
        pairs: Subsampled snapshot pairs. Under noise, the next states are the flow map's.
        labels: (pair,) the attractor that each pair's trajectory reaches, or -1.
        flow_map: The model's flow map, or a polynomial one if that is more accurate.
        flow_map_error: Its validation error (under noise, its standard error), relative to a step.
        alternative_flow_maps: Fits of clean data with other dictionaries, which show its bias.
    """

    def __init__(
        self,
        data: Trajectories,
        dynamics: ScaledDynamics,
        basins: Basins | None,
        options: MatchOptions,
        seed: int,
    ) -> None:
        self.dynamics, self.basins, self.options = dynamics, basins, options
        self.model, self.names = dynamics.model, dynamics.embedding.names
        pairs, self.labels = sample_labeled_pairs(data, dynamics.embedding, basins, seed)
        self.flow_map: RowFunction = dynamics.flow_map
        self.alternative_flow_maps: Sequence[RowFunction] = ()
        if self.model.noise_radius:
            pairs = replace(pairs, next_states=self.flow_map(pairs.states))
            errors = [pairs.compute_validation_error(member) for member in dynamics.ensemble]
            self.flow_map_error = float(np.mean(errors or [0.0]))
        else:
            # A default fit stops at the accuracy that forecasts need, and matching needs more.
            self.flow_map_error = pairs.compute_validation_error(self.flow_map)
            if (selection := fit_polynomial_flow_map(pairs)).error < self.flow_map_error:
                self.flow_map, self.flow_map_error, self.alternative_flow_maps = selection
            elif dynamics.ensemble:
                self.alternative_flow_maps = (selection.fit,)
        self.pairs = pairs

    @cached_property
    def support(self) -> DataSupport:
        return estimate_pair_support(self.pairs, self.options)

    @cached_property
    def spectra(self) -> Spectra:
        attractors = () if self.basins is None else self.basins.attractors
        return [compute_attractor_spectrum(x, self.dynamics, self.flow_map) for x in attractors]

    @cached_property
    def normal_forms(self) -> Spectra:
        """``spectra``, with their resonant terms."""
        basins = (self.pairs.select_pairs(self.labels == i) for i in range(len(self.spectra)))
        return [
            add_resonant_terms(spectrum, pairs, self.dynamics, self.options)
            for spectrum, pairs in zip(self.spectra, basins, strict=True)
        ]

    def compute_flow_deviations(self, states: Tensor) -> Tensor:
        """Return (member, point, state) changes of a step, whose squares sum to its variance."""
        is_model = self.flow_map is self.dynamics.flow_map
        members = self.dynamics.build_ensemble(ENSEMBLE_SCALE) if is_model else ()
        next_states = self.flow_map(states)
        deviations = [
            (flow_map(states) - next_states) / len(group) ** 0.5
            for group in (members, self.alternative_flow_maps)
            for flow_map in group
        ]
        return torch.stack(deviations) if deviations else states.new_zeros(0, *states.shape)

    def compute_max_distances(self, index: int, points: Tensor) -> Tensor:
        """Return the maximum standardized distance of each point's orbit from attractor ``index``.

        Its sublevel sets are forward invariant, which a ball around the attractor is not.
        """
        spectrum, dynamics = self.spectra[index], self.dynamics
        decay = -float(spectrum.rates.real[spectrum.rates.real < 0].max()) * self.model.dt
        step_count = min(math.ceil(1 / decay), MAX_LOOKAHEAD_STEPS)
        orbits = compute_rollout(dynamics.flow_map, points, step_count)
        samples = orbits[:, :: 1 + orbits.shape[1] // 20]
        return dynamics.compute_distances(samples, spectrum.points).amax(dim=1)

    def resample_flow_map(self, step_count: float) -> tuple[RowFunction, float]:
        """Return the flow map over a possibly fractional ``step_count``, and its relative error."""
        if math.isclose(step_count, 1, rel_tol=1e-12):
            return self.flow_map, self.flow_map_error
        offset = max(0, round(step_count) - INTERPOLATION_NODE_COUNT // 2)
        states = simulate_steps(self.flow_map, self.pairs.states, offset)
        orbits = compute_rollout(self.flow_map, states, INTERPOLATION_NODE_COUNT - 1)
        time = step_count - offset
        fine, coarse = _interpolate_orbits(orbits, time), _interpolate_orbits(orbits[:, :-1], time)
        is_inside = self.support.contains_points(orbits[:, -1])
        pairs = replace(self.pairs, next_states=fine).select_pairs(is_inside)
        flow_map, error, _ = fit_polynomial_flow_map(pairs)
        interpolation_error = pairs.compute_relative_error((fine - coarse)[is_inside])
        return flow_map, self.flow_map_error + error + interpolation_error


def sample_labeled_pairs(
    data: Trajectories, embedding: StateEmbedding, basins: Basins | None, seed: int
) -> tuple[SnapshotPairs, Tensor]:
    """Return subsampled pairs of embedded states, and the attractor that each reaches, or -1."""
    labels = torch.as_tensor(np.full(len(data), -1) if basins is None else basins.labels)
    if requires_encoding(embedding):
        labels = labels[torch.as_tensor(data.lengths > embedding.delays)]
        data = encode_trajectories(data, embedding)
        embedding = StateEmbedding(data.names)
    buffer = SampleBuffer.from_trajectories(data, seed=seed)
    indices = buffer.subsample_indices(PAIR_BUDGET, before=embedding.delays, seed=seed)
    states, next_states = (embedding.encode_samples(buffer, indices + lag) for lag in (0, 1))
    pairs = SnapshotPairs(
        states, next_states, TrajectoryKFold(buffer, seed=seed).sample_folds[indices]
    )
    return pairs, labels[buffer.trajectory_indices[indices]]


def check_full_state(dynamics: ScaledDynamics, name: str, options: MatchOptions) -> None:
    """Raise a ``DataError`` unless the columns of the data set ``name`` are a minimal state."""
    column_count = dynamics.embedding.channel_count
    if dynamics.embedding.delays:
        cause = "do not determine the next sample, so part of the state is hidden"
    elif column_count > MAX_STATE_DIMENSION:
        cause = f"are more than the {MAX_STATE_DIMENSION} that it can use"
    elif (rank := find_independent_components(dynamics, options).shape[1]) < column_count:
        cause = f"have only {rank} independent components"
    else:
        return
    raise DataError(
        f"The {name}'s {column_count} columns {cause}. This analysis needs trajectories that "
        "explore the full state, with one column for each component; `compare`, and `match` "
        "without a learned dictionary, take any sensors."
    )


def _interpolate_orbits(orbits: Tensor, time: float) -> Tensor:
    """Evaluate the interpolating polynomials of (point, step, state) orbits at ``time`` steps."""
    nodes = np.arange(orbits.shape[1])
    return orbits.mT @ as_tensor(BarycentricInterpolator(nodes, np.eye(len(nodes)), rng=0)(time))
