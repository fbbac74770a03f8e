"""Classifying states by simulating them until they enter an attractor's capture region."""

from dataclasses import dataclass, replace
from math import inf

import torch
from torch import Tensor

from deepkoop.basins.dynamics import ScaledDynamics
from deepkoop.basins.limit_sets import LimitSet
from deepkoop.basins.tails import TrajectoryTails
from deepkoop.models.expansion import FlowMap, simulate_steps
from deepkoop.numerics.neighbors import NearestNeighbors
from deepkoop.numerics.progress import track_progress
from deepkoop.numerics.tensors import RowFunction, draw_normal

BATCH_SIZE = 50_000


@dataclass(frozen=True)
class BasinClassifier:
    """A capture region around each attractor, well inside its basin.

    Attributes:
        attractor_points: (point, state) the states of all the attractors.
        attractor_indices: (point,) the attractor of each.
        radii: (attractor,) the capture radii, in standard deviations.
        max_steps: The number of steps after which an uncaptured state is unclassified.
        reference_flow_map: A clearly more accurate fit than the model's, which can veto a label.
    """

    attractor_points: Tensor
    attractor_indices: Tensor
    radii: Tensor
    max_steps: int
    reference_flow_map: FlowMap | None = None

    @classmethod
    def from_limit_sets(
        cls,
        stable: list[LimitSet],
        unstable: list[LimitSet],
        tails: TrajectoryTails,
        steps: int,
        reference_flow_map: FlowMap | None = None,
    ) -> "BasinClassifier":
        """Return the widest capture regions that exclude all states known to converge elsewhere.

        Wide regions end simulations sooner, and tolerate an ensemble that displaces an attractor.
        """
        dynamics, options = tails.dynamics, tails.dynamics.options
        points = torch.cat([x.states for x in stable])
        indices = torch.repeat_interleave(torch.tensor([len(x.states) for x in stable]))
        radii = torch.tensor([x.width for x in stable], dtype=torch.float64)
        labels = cls(points, indices, radii, steps).classify_states(tails.final_states, dynamics)
        endpoints = [states[labels >= 0] for states in (tails.initial_states, tails.final_states)]
        states = torch.cat([*endpoints, points, *(x.states for x in unstable)])
        unstable_labels = torch.full((len(unstable),), -1)
        labels = torch.cat([labels[labels >= 0].repeat(2), indices, unstable_labels])
        for index, limit_set in enumerate(stable):
            distances = dynamics.compute_distances(states[labels != index], limit_set.states)
            radius = options.capture_fraction * float(distances.min()) if len(distances) else inf
            radii[index] = max(limit_set.width, min(radius, dynamics.max_capture_radius))
        return cls(points, indices, radii, steps, reference_flow_map)

    def classify_states(
        self, states: Tensor, dynamics: ScaledDynamics, flow_map: RowFunction | None = None
    ) -> Tensor:
        """Return the attractor to which one flow map takes each (point, state) state, or -1."""
        flow_map = flow_map or dynamics.flow_map
        neighbors = NearestNeighbors(self.attractor_points, dynamics.scale)
        radii = torch.cat([self.radii[self.attractor_indices], torch.zeros(1)])
        labels, active = torch.full((len(states),), -1), torch.arange(len(states))
        for _ in range(1 + self.max_steps // dynamics.time_scale):
            is_bounded = dynamics.is_within_bounds(states)
            states, active = states[is_bounded], active[is_bounded]
            distances, nearest = neighbors.find_nearest(states, max_distance=float(radii.max()))
            is_captured = distances < radii[nearest]
            labels[active[is_captured]] = self.attractor_indices[nearest[is_captured]]
            if is_captured.all():
                break
            states = simulate_steps(flow_map, states[~is_captured], dynamics.time_scale)
            active = active[~is_captured]
        return labels

    def classify_by_consensus(self, states: Tensor, dynamics: ScaledDynamics) -> Tensor:
        """Return the labels that most ensemble members confirm and none contradicts; else -1.

        A member whose orbit is not captured, as if it lacks the only nearby trajectory, abstains.
        """
        if len(states) > BATCH_SIZE:
            batches = track_progress(states.split(BATCH_SIZE), "Labeling")
            return torch.cat([self.classify_by_consensus(batch, dynamics) for batch in batches])
        labels = self.classify_states(states, dynamics)
        flow_maps, abstentions = _build_perturbed_flow_maps(dynamics), torch.zeros_like(labels)
        directions = draw_normal(len(flow_maps), states.shape[1])
        directions[1::2] = -directions[:-1:2]
        for flow_map, direction in zip(flow_maps, directions, strict=True):
            active = (labels >= 0).nonzero()[:, 0]
            offset = dynamics.options.perturbation * direction / direction.norm() * dynamics.scale
            votes = self.classify_states(states[active] + offset, dynamics, flow_map)
            abstentions[active] += votes < 0
            labels[active[(votes >= 0) & (votes != labels[active])]] = -1
            labels[2 * abstentions >= len(flow_maps)] = -1
        if self.reference_flow_map is not None:
            flow_map, mask = (
                dynamics.embedding.constrain_flow_map(self.reference_flow_map),
                labels >= 0,
            )
            votes = self.classify_states(states[mask], dynamics, flow_map)
            labels[mask] = votes.where(votes == labels[mask], -1)
        return labels

    def classify_tails(self, tails: TrajectoryTails, is_excluded: Tensor) -> Tensor:
        """Return each trajectory's attractor. An excluded one is not simulated past its end."""
        labels = replace(self, max_steps=0).classify_states(tails.final_states, tails.dynamics)
        mask = (labels < 0) & ~is_excluded
        labels[mask] = self.classify_by_consensus(tails.final_states[mask], tails.dynamics)
        return labels


def _build_perturbed_flow_maps(dynamics: ScaledDynamics) -> list[RowFunction]:
    """Return at least two flow maps, whose errors lie on either side of the model's."""
    flow_maps = dynamics.build_ensemble(scale := dynamics.options.ensemble_scale)
    if len(flow_maps) == 1:
        flow_maps += dynamics.build_ensemble(-scale)
    return flow_maps or [dynamics.flow_map] * 2
