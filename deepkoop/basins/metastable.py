"""Metastable sets: the regions in which a stochastic system stays long between transitions."""

from dataclasses import dataclass, replace
from itertools import pairwise, permutations

import numpy as np
import torch
from torch import Tensor

from deepkoop.basins.attractor import Attractor
from deepkoop.basins.classifier import BasinClassifier
from deepkoop.basins.dynamics import ScaledDynamics
from deepkoop.basins.limit_sets import LimitSet
from deepkoop.basins.memberships import find_partition
from deepkoop.basins.rate_matrix import Kinetics, count_transitions
from deepkoop.basins.result import Basins
from deepkoop.basins.support import compute_sort_key, estimate_support
from deepkoop.data.trajectories import (
    Trajectories,
    check_compatible,
    check_trajectories,
    concatenate_segments,
)
from deepkoop.exceptions import DataError, format_list
from deepkoop.models.embedding import StateEmbedding
from deepkoop.models.expansion import BasisExpansion
from deepkoop.models.stochastic import StochasticModel
from deepkoop.numerics.devices import CPU, Device
from deepkoop.numerics.tensors import (
    BLOCK_VALUES,
    Array,
    ArrayOrTensor,
    NestedList,
    build_identity,
    convert_like,
)

# A set's core is where its membership exceeds this. A transition leads from core to core.
CORE_MEMBERSHIP = 0.9
# The samples of a core that stand for the set, and the samples from which the sets are found.
POINT_COUNT, MAX_SAMPLES = 400, 200_000
MAX_PRINTED_TRANSITIONS, ORTHONORMALITY_TOLERANCE = 12, 1e-3


@dataclass(frozen=True, eq=False, repr=False)
class MetastableSets(Basins):
    """The ``Basins`` of a stochastic system, whose attractors are of kind "metastable".

    A point's label is the set of its largest membership, and a trajectory's is that of its final
    state. An attractor's ``points`` sample its core. Its one rate is minus its escape rate or, if
    it is the only set, the slowest eigenvalue.

    Attributes:
        membership_function: Maps the model's states to memberships, before clipping.
        kinetics: The rates, weights and passage times, each with its standard errors.
        spectral_gap: The ratio of the slowest decay within the sets to the fastest one between
            them. For one set, the largest gap whose sets were not distinct, or NaN.

    Example:
        >>> import numpy as np
        >>> import deepkoop as dk
        >>> rng = np.random.default_rng(0)
        >>> switch = np.cumsum(rng.random(10_000) < 0.02) % 2
        >>> sets = dk.find_basins(dk.Trajectories(rng.normal(switch, 0.1), dt=1.0))
        >>> sets.transition_rates.round(2)
        array([[-0.02,  0.02],
               [ 0.02, -0.02]])
    """

    membership_function: BasisExpansion
    kinetics: Kinetics
    spectral_gap: float

    @property
    def transition_rates(self) -> Array:
        """(from, to) the rates per unit time, with minus the escape rates on the diagonal."""
        return self.kinetics.rates

    @property
    def stationary_weights(self) -> Array:
        """(set,) the probability of each set in equilibrium."""
        return self.kinetics.weights

    @property
    def mean_first_passage_times(self) -> Array:
        """(from, to) the expected time until the first arrival."""
        return self.kinetics.passage_times

    @torch.no_grad()
    def compute_memberships(self, points: ArrayOrTensor | NestedList) -> ArrayOrTensor:
        """Return soft labels: about the probability that a point reaches each set's core first.

        Args:
            points: As in ``assign``.

        Returns:
            (point, set) values that sum to one; NaN for a point that is out of distribution.

        Raises:
            DataError: If ``points`` has the wrong shape or is not finite.
        """
        states = self.dynamics.embedding.encode_points(points)
        return convert_like(self.compute_state_memberships(states), points)

    def compute_state_memberships(self, states: Tensor) -> Tensor:
        """Return ``compute_memberships`` for (point, state) states of the model."""
        values: Tensor = self.membership_function(states).clamp(0, 1)
        values = values / values.sum(dim=1, keepdim=True)
        values[~self.support.contains_points(states)] = torch.nan
        return values

    @torch.no_grad()
    def classify_states(self, states: Tensor, device: Device = None) -> Tensor:
        labels: Tensor = self.membership_function(states).argmax(dim=1)
        return labels.where(self.support.contains_points(states), -1)

    def label(self, data: Trajectories) -> Array:
        check_trajectories(data)
        check_compatible(data, self.names, self.model.dt)
        labels, length = np.full(len(data), -1), self.delays + 1
        if not (is_long := data.lengths >= length).any():
            raise DataError(f"`data` must have a trajectory of at least {length} samples.")
        labels[is_long] = self.assign(
            np.stack([x[-length:] for x in data.runs if len(x) >= length])
        )
        return labels

    @torch.no_grad()
    def split_trajectories(self, data: Trajectories) -> list[Trajectories]:
        """Cut trajectories where they change sets, and return each set's segments.

        Raises:
            DataError: If no trajectory stays in some set for a step.
        """
        embedding, delays = self.dynamics.embedding, self.delays
        labels = self.membership_function(_encode_data(data, embedding)).argmax(dim=1).numpy()
        segments: list[list[tuple[int, slice]]] = [[] for _ in self.attractors]
        ends = np.maximum(data.lengths - delays, 0).cumsum()
        for index, part in enumerate(np.split(labels, ends[:-1])):
            bounds = np.flatnonzero(np.diff(part, prepend=-1, append=-1)).tolist()
            for start, stop in pairwise(bounds):
                if stop - start > 1:
                    segments[part[start]].append((index, slice(start, stop + delays)))
        if empty := [index for index, part in enumerate(segments) if not part]:
            raise DataError(f"No trajectory of `data` stays in the sets {empty}. Give more data.")
        return [data.select_segments(part) for part in segments]

    @property
    def summary(self) -> str:
        count, total, gap = len(self.attractors), self.kinetics.counts.sum(), self.spectral_gap
        if count == 1 and np.isnan(gap):
            return "1 metastable set: the spectrum has no gap"
        if count == 1:
            return (
                f"1 metastable set: the spectrum has a gap of {gap:.3g}, but its sets overlap or "
                "are rarely visited, as in a diffusion or under heavy measurement noise"
            )
        if not total:
            return f"{count} metastable sets; no transition between them was observed"
        transitions = f"{total} transition{'s' * int(total > 1)}"
        return f"{count} metastable sets; spectral gap {gap:.3g}, {transitions}"

    def format_kinetics(self) -> list[str]:
        """Return one line for the weights and one for each transition, with standard errors."""
        kinetics, count, lines = self.kinetics, len(self.attractors), []
        if count > 1 and np.isfinite(kinetics.weights).all():
            texts = list(map("{:.3f} +/- {:.3f}".format, kinetics.weights, kinetics.weight_errors))
            lines.append(f"stationary weights: {format_list(texts)}")
        pairs = sorted(permutations(range(count), 2), key=lambda pair: not kinetics.counts[pair])
        for pair in pairs[:MAX_PRINTED_TRANSITIONS]:
            text = f"not observed, so its rate is below {kinetics.rate_bounds[pair]:.2g} (95%)"
            if kinetics.counts[pair]:
                text = f"rate {kinetics.rates[pair]:.4g} +/- {kinetics.rate_errors[pair]:.2g}"
            if np.isfinite(time := kinetics.passage_times[pair]):
                text += f", mean first-passage time {time:.4g}"
                text += f" +/- {kinetics.passage_time_errors[pair]:.2g}"
            lines.append(f"from set {pair[0]} to {pair[1]}: {text}")
        return lines

    def __repr__(self) -> str:
        lines = [f"{index}: {attractor}" for index, attractor in enumerate(self.attractors)]
        return "\n  ".join([f"Basins: {self.summary}", *lines, *self.format_kinetics()])


def compute_metastable_sets(
    data: Trajectories, dynamics: ScaledDynamics, seed: int
) -> MetastableSets:
    """Return the sets that the slow modes of a stochastic model separate."""
    model, embedding, options = dynamics.model, dynamics.embedding, dynamics.options
    assert isinstance(model, StochasticModel)
    states, subspace = _encode_data(data, embedding), model.slow_subspace
    samples = states[:: 1 + len(states) // MAX_SAMPLES]
    values = BasisExpansion(model.dictionary, subspace.weights)(samples)
    partition = find_partition(subspace, values, len(states), options, seed)
    memberships = BasisExpansion(model.dictionary, partition.weights)(states)
    limit_sets = [_sample_core(states, column, dynamics) for column in memberships.T]
    order = sorted(range(len(limit_sets)), key=lambda k: compute_sort_key(limit_sets[k], dynamics))
    partition, limit_sets = partition.reorder_sets(order), [limit_sets[k] for k in order]
    largest, labels = (x.numpy() for x in memberships[:, order].max(dim=1))
    lengths = np.maximum(data.lengths - embedding.delays, 0)
    counts = count_transitions(np.where(largest > CORE_MEMBERSHIP, labels, -1), lengths, len(order))
    # A trajectory's last sample starts no step in which a transition could be seen.
    final_labels = np.where(lengths > 0, labels[lengths.cumsum() - 1], -1)
    sizes, final_counts = (
        np.bincount(x[x >= 0], minlength=len(order)) for x in (labels, final_labels)
    )
    times = np.maximum(sizes - final_counts, 1) * model.dt
    kinetics = Kinetics.from_matrices(partition.matrices, counts, times, model.dt)
    rates, errors = (
        kinetics.rates.diagonal()[:, None] + 0j,
        kinetics.rate_errors.diagonal()[:, None],
    )
    if len(order) == 1:
        slowest = slice(1, 2 + bool(model.spectrum.multipliers[1:2].imag.any()))
        rates, errors = (
            model.spectrum.rates[None, slowest],
            model.spectrum.rate_errors[None, slowest],
        )
    attractors = tuple(
        Attractor(
            dynamics.decode_states(limit_set.states),
            rates[index].copy(),
            errors[index].copy(),
            period=None,
            share=float(final_counts[index] / len(data)),
            extrapolated=False,
            limit_set=replace(limit_set, rates=rates[index] * model.dt),
            angles=embedding.angles,
        )
        for index, limit_set in enumerate(limit_sets)
    )
    points = torch.cat([limit_set.states for limit_set in limit_sets])
    indices = torch.repeat_interleave(torch.tensor([len(x.states) for x in limit_sets]))
    radii = torch.tensor([limit_set.width for limit_set in limit_sets], dtype=torch.float64)
    return MetastableSets(
        attractors,
        saddles=(),
        labels=final_labels,
        accuracy=None,
        unclassified_fraction=0.0,
        unit_multipliers=len(model.spectrum.unit_multipliers()),
        model=model,
        names=embedding.names,
        support=estimate_support(data, dynamics),
        classifier=BasinClassifier(points, indices, radii, 0),
        options=options,
        membership_function=BasisExpansion(model.dictionary, partition.weights),
        kinetics=kinetics,
        spectral_gap=partition.gap,
    )


def is_training_data(data: Trajectories, model: StochasticModel) -> bool:
    """Whether the model's slow functions are orthonormal over the pairs of ``data``."""
    if not (lengths := data.lengths[data.lengths > model.delays] - model.delays).any():
        return False
    expansion = BasisExpansion(model.dictionary, model.slow_subspace.weights)
    states = np.delete(_encode_data(data, model.embedding).numpy(), lengths.cumsum() - 1, axis=0)
    values = (expansion(block) for block in torch.as_tensor(states).split(MAX_SAMPLES))
    gram = torch.stack([block.T @ block for block in values]).sum(dim=0) / max(len(states), 1)
    return torch.allclose(gram, build_identity(len(gram), gram), atol=ORTHONORMALITY_TOLERANCE)


def _encode_data(data: Trajectories, embedding: StateEmbedding) -> Tensor:
    """Return the (sample, state) states of all complete windows, one trajectory after another."""
    delays, blocks = embedding.delays, []
    size = max(1, BLOCK_VALUES // (data.dimension * (delays + 1)))
    for segments in data.iterate_blocks(size, overlap=delays):
        is_complete = np.concatenate([np.arange(len(x)) >= delays for x in segments])
        states = embedding.encode_trajectory(concatenate_segments(segments, CPU))
        blocks.append(states[torch.as_tensor(is_complete[delays:])])
    return torch.cat(blocks)


def _sample_core(states: Tensor, memberships: Tensor, dynamics: ScaledDynamics) -> LimitSet:
    core = states[memberships >= min(CORE_MEMBERSHIP, float(memberships.max()))]
    points = core[:: 1 + len(core) // POINT_COUNT].clone()
    return LimitSet(
        "metastable", points, np.zeros(0, dtype=complex), dynamics.options.merge_distance
    )
