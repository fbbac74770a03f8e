"""Attractors with their basins."""

from dataclasses import dataclass
from functools import cached_property

import torch

from deepkoop.basins.attractor import Attractor, Saddle
from deepkoop.basins.classifier import BasinClassifier
from deepkoop.basins.dynamics import ScaledDynamics
from deepkoop.basins.options import BasinOptions
from deepkoop.basins.tails import TrajectoryTails
from deepkoop.data.support import DataSupport
from deepkoop.data.trajectories import Trajectories, check_compatible, check_trajectories
from deepkoop.models.dynamics import DiscreteDynamics
from deepkoop.numerics.devices import CPU, Device, resolve_device
from deepkoop.numerics.tensors import Array, ArrayOrTensor, NestedList, as_tensor, convert_like


@dataclass(frozen=True, eq=False)
class Basins:
    """A system's attractors, and a classifier of their basins. ``find_basins`` returns one.

    Attributes:
        attractors: In the order of their locations.
        saddles: The saddles found on basin boundaries.
        labels: (trajectory,) the attractor of each trajectory of the data; -1 if unclassified.
        accuracy: The fraction of the trajectories, but those on saddles, that ``assign`` labels
            correctly from their initial condition and that converge as forecast. A fit that omitted
            a trajectory can veto its label, so this is a validation score. None without such fits,
            or after ``Atlas.suggest``.
        unclassified_fraction: The fraction of those initial conditions that get -1.
        unit_multipliers: The stitching paper's count of invariant sets, for comparison.
        model: The dynamics that were analyzed.
        names: The channels' names.
        support: The states that can be classified.
        classifier: The attractors' capture regions.
        options: The thresholds that gave this result, and that its methods use.

    Example:
        >>> import numpy as np
        >>> import deepkoop as dk
        >>> starts = np.linspace(-2, 2, 20)[:, None]
        >>> data = dk.simulate(dk.System({"x": "x - x**3"}), starts, dt=0.1, steps=100)
        >>> dk.find_basins(data, dictionary=dk.Polynomials(7)).assign([[-0.5], [0.5], [9.0]])
        array([ 0,  1, -1])
    """

    attractors: tuple[Attractor, ...]
    saddles: tuple[Saddle, ...]
    labels: Array
    accuracy: float | None
    unclassified_fraction: float
    unit_multipliers: int
    model: DiscreteDynamics
    names: tuple[str, ...]
    support: DataSupport
    classifier: BasinClassifier
    options: BasinOptions

    @cached_property
    def dynamics(self) -> ScaledDynamics:
        """The model with its length and time scales, on the CPU."""
        return ScaledDynamics.from_model(self.model, self.names, CPU, self.options)

    @property
    def delays(self) -> int:
        """The number of samples before the latest one that a history must include."""
        return self.dynamics.embedding.delays

    def assign(self, points: ArrayOrTensor | NestedList, *, device: Device = None) -> ArrayOrTensor:
        """Classify initial conditions by basin.

        Args:
            points: (point, *shape) observations, or (point, time, *shape) histories with delays.
            device: Where to evaluate the flow map, as in ``fit``.

        Returns:
            (point,) indices into ``attractors``; -1 if unclassified or out of distribution.

        Raises:
            DataError: If ``points`` has the wrong shape or is not finite.
        """
        states = self.dynamics.embedding.encode_points(points).detach()
        return convert_like(self.classify_states(states, device), points)

    @torch.no_grad()
    def label(self, data: Trajectories) -> Array:
        """Classify other trajectories by their final states.

        Args:
            data: Trajectories with the model's channels and time step.

        Returns:
            (trajectory,) indices into ``attractors``, or -1. A trajectory that is stationary away
            from the attractors gets -1, wherever the model would take it.

        Raises:
            DataError: If the channels or the time step differ, or all trajectories are too short.
        """
        check_trajectories(data)
        check_compatible(data, self.names, self.model.dt)
        tails = TrajectoryTails.from_trajectories(data, self.dynamics)
        is_excluded = tails.is_stationary | ~self.support.contains_points(tails.final_states)
        labels = self.classifier.classify_tails(tails, is_excluded)
        if self.dynamics.embedding.is_reduced:
            runs = [run for run in data.runs if len(run) > self.delays]
            windows = (as_tensor(run[-1 - self.delays :]) for run in runs)
            labels[~torch.stack([*map(self.dynamics.embedding.contains_windows, windows)])] = -1
        return tails.pad_values(labels, -1)

    def covers(self, points: ArrayOrTensor | NestedList) -> ArrayOrTensor:
        """Return which of the points, given as for ``assign``, lie in the data's support."""
        states = self.dynamics.embedding.encode_points(points).detach()
        return convert_like(self.support.contains_points(states), points)

    @torch.no_grad()
    def classify_states(self, states: torch.Tensor, device: Device = None) -> torch.Tensor:
        """Return ``assign`` for (point, state) states of the model."""
        labels, mask = torch.full((len(states),), -1), self.support.contains_points(states)
        dynamics = self.get_dynamics(device)
        labels[mask] = self.classifier.classify_by_consensus(states[mask], dynamics)
        return labels

    def get_dynamics(self, device: Device) -> ScaledDynamics:
        """Return ``dynamics`` with the flow map on ``device``."""
        if (device := resolve_device(device)) == CPU:
            return self.dynamics
        return ScaledDynamics.from_model(self.model, self.names, device, self.options)

    @property
    def summary(self) -> str:
        """The result in one sentence."""
        text = f"{len(self.attractors)} attractor{'s' * (len(self.attractors) != 1)}"
        if self.accuracy is None:
            return f"{text}; the labels have no validation score"
        text += f"; {self.accuracy:.1%} of validation initial conditions labeled correctly"
        return f"{text}, {self.unclassified_fraction:.1%} unclassified"

    def __repr__(self) -> str:
        lines = [f"{index}: {attractor}" for index, attractor in enumerate(self.attractors)]
        lines += map(repr, self.saddles)
        if count := int((self.labels < 0).sum()):
            lines.append(f"{count} of {len(self.labels)} trajectories are unclassified")
        lines.append(f"eigenvalues at 1 (the spectral count): {self.unit_multipliers}")
        return "\n  ".join([f"Basins: {self.summary}", *lines])
