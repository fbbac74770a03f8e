"""Linking attractors along a path of controls, and locating where fixed points bifurcate.

A position on the path is an index into its values, and may be fractional.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deepkoop.basins.attractor import Attractor
from deepkoop.basins.diagram import Bifurcation, Branch
from deepkoop.basins.dynamics import ScaledDynamics
from deepkoop.basins.limit_sets import LimitSet, build_fixed_point
from deepkoop.basins.result import Basins
from deepkoop.numerics.newton import invert_function
from deepkoop.numerics.tensors import RowFunction

# In standard deviations. A fixed point that moves further in one step may be another one.
MAX_DISPLACEMENT = 0.15
# Bifurcations are located to this fraction of the controls' standard deviation.
RESOLUTION = 1e-4
NEWTON_STEPS = 10
# Ensemble members are continued from this far before a bifurcation, in the same unit.
MEMBER_OFFSET = 0.1
# At a bifurcation, a perturbation decays by less than this many e-foldings in a time scale.
MAX_CRITICAL_DECAY = 0.1
# A cycle whose period changes by more between two values is another one, as after a doubling.
MAX_PERIOD_RATIO = 1.8


class Endpoint(NamedTuple):
    """The last position at which a continued fixed point is stable, and the point there."""

    position: float
    point: LimitSet


@dataclass(frozen=True)
class ControlPath:
    """A family of flow maps along a piecewise linear path.

    Attributes:
        controls: (value, control) the path's vertices.
        control_scale: (control,) the standard deviations of the data's controls.
        dynamics: Gives the states, the distances and the thresholds.
        build_flow_map: Maps (control,) controls, and the index of an ensemble member or None, to
            the flow map.
        member_count: The size of the ensemble.
        contains_states: Whether the data cover some (point, state) states at (control,) controls.
    """

    controls: Tensor
    control_scale: Tensor
    dynamics: ScaledDynamics
    build_flow_map: Callable[[Tensor, int | None], RowFunction]
    member_count: int
    contains_states: Callable[[Tensor, Tensor], bool]

    def interpolate_controls(self, position: float) -> Tensor:
        """Return the (control,) controls at a position."""
        first, last = self.controls[math.floor(position)], self.controls[math.ceil(position)]
        return torch.lerp(first, last, position % 1)

    def find_point(self, position: float, guess: Tensor, member: int | None) -> LimitSet | None:
        """Return the fixed point near a (1, state) guess, if there is one."""
        flow_map = self.build_flow_map(self.interpolate_controls(position), member)
        dynamics = self.dynamics.replace_flow_map(flow_map)
        root = invert_function(
            lambda x: flow_map(x) - x, 0 * guess, guess, dynamics.scale, max_iterations=NEWTON_STEPS
        )
        is_near = self.dynamics.compute_norms(root - guess) < MAX_DISPLACEMENT
        return build_fixed_point(dynamics, root) if is_near else None

    def continue_point(
        self, start: Endpoint, target: float, member: int | None = None, step: float = 1.0
    ) -> Endpoint:
        """Follow a stable point toward the position ``target``, halving each step that fails."""
        position, point = start
        step = math.copysign(step, target - position)
        while position != target:
            trial = target if abs(step) >= abs(target - position) else position + step
            found = self.find_point(trial, point.states, member)
            if found and found.decay_rate > 0:
                position, point = trial, found
                continue
            change = self.interpolate_controls(trial) - self.interpolate_controls(position)
            if (change / self.control_scale).norm() < RESOLUTION:
                break
            step = (trial - position) / 2
        return Endpoint(position, point)

    def find_bifurcation(
        self, start: Endpoint, target: int, branch: int
    ) -> tuple[float, Bifurcation] | None:
        """Return where and how a point bifurcates on its way to ``target``, if it does."""
        (position, point), dynamics = self.continue_point(start, target), self.dynamics
        controls, rate = self.interpolate_controls(position), point.rates[0]
        is_critical = point.decay_rate * dynamics.time_scale < MAX_CRITICAL_DECAY
        if (
            position == target
            or not is_critical
            or not self.contains_states(point.states, controls)
        ):
            return None
        spacing = float((self.controls.diff(dim=0) / self.control_scale).norm(dim=1).mean())
        unit = math.copysign(1 / spacing, target - position)
        kind = "flip" if abs(rate.imag) == math.pi else "hopf"
        if not rate.imag:
            beyond = min(max(position + 100 * RESOLUTION * unit, 0), len(self.controls) - 1)
            kind = "branch point" if self.find_point(beyond, point.states, None) else "fold"
        if abs(position - start.position) > abs(MEMBER_OFFSET * unit):
            start = self.continue_point(start, position - MEMBER_OFFSET * unit)
        step = 1.3 * (position - start.position) or unit
        deviations = [
            self._locate_for_member(start, target, k, step) - controls
            for k in range(self.member_count)
        ]
        error = torch.stack(deviations or [controls * math.nan]).square().nanmean(dim=0).sqrt()
        location = dynamics.embedding.shape_observations(dynamics.decode_states(point.states[0]))
        frequency = abs(float(rate.imag)) / (2 * math.pi * dynamics.model.dt)
        return position, Bifurcation(
            kind, controls.numpy(), error.numpy(), location, frequency, branch
        )

    def _locate_for_member(self, start: Endpoint, target: int, member: int, step: float) -> Tensor:
        """Return the controls at which an ensemble member's point ends; NaN if it has none."""
        point = self.find_point(start.position, start.point.states, member)
        if point and point.decay_rate > 0:
            position = self.continue_point(
                Endpoint(start.position, point), target, member, step
            ).position
            if position != target:
                return self.interpolate_controls(position)
        return self.controls[0] * math.nan


def link_attractors(
    path: ControlPath, basins: Sequence[Basins | None]
) -> tuple[tuple[Branch, ...], tuple[Bifurcation, ...]]:
    """Return the branches of the attractors at the path's values, and their bifurcations."""
    chains: list[list[tuple[int, Attractor]]] = []
    for index, result in enumerate(basins):
        # A branch continues across values that are undecided.
        last = max((k for k in range(index) if basins[k]), default=-1)
        candidates = list(result.attractors) if result else []
        for chain in (chain for chain in chains if chain[-1][0] == last and candidates):
            if successor := _find_successor(path, basins, *chain[-1], index, candidates):
                candidates.remove(successor)
                chain.append((index, successor))
        chains += [[(index, attractor)] for attractor in candidates]
    found: list[tuple[float, Bifurcation]] = []
    for branch, chain in enumerate(chains):
        index, attractor = chain[len(chain) // 2]  # Ensemble members agree best in the middle.
        if attractor.kind == "point" and attractor.limit_set.is_modeled:
            for target in (0, len(basins) - 1):
                item = path.find_bifurcation(Endpoint(index, attractor.limit_set), target, branch)
                if item and not any(_is_duplicate(path, item[1], other) for _, other in found):
                    found.append(item)
    branches = (
        Branch(path.controls[[index for index, _ in chain]].numpy(), tuple(x for _, x in chain))
        for chain in chains
    )
    return tuple(branches), tuple(item for _, item in sorted(found, key=lambda item: item[0]))


def _find_successor(
    path: ControlPath,
    basins: Sequence[Basins | None],
    index: int,
    attractor: Attractor,
    target: int,
    candidates: list[Attractor],
) -> Attractor | None:
    """Return the candidate at ``target`` that continues an attractor at ``index``, if any."""
    candidates = [x for x in candidates if x.kind == attractor.kind]
    if attractor.kind == "point":
        successor = _continue_attractor(path, attractor, index, target, candidates)
        # At a pitchfork, each outer point continues to the inner one, but not the other way.
        is_mutual = successor and _continue_attractor(path, successor, target, index, [attractor])
        return successor if is_mutual else None
    if period := attractor.period:
        candidates = [
            x
            for x in candidates
            if 1 / MAX_PERIOD_RATIO < (x.period or 0) / period < MAX_PERIOD_RATIO
        ]
    # Other sets are linked if each lies in the other's basin.
    is_linked = (
        _is_in_basin(attractor, x, basins[target]) and _is_in_basin(x, attractor, basins[index])
        for x in candidates
    )
    return next((x for x, flag in zip(candidates, is_linked, strict=True) if flag), None)


def _continue_attractor(
    path: ControlPath, attractor: Attractor, index: int, target: int, candidates: list[Attractor]
) -> Attractor | None:
    """Return the candidate at ``target`` to which Newton's method continues a point, if any."""
    position, point = path.continue_point(Endpoint(index, attractor.limit_set), target)
    for candidate in candidates if position == target else ():
        if path.dynamics.compute_norms(candidate.limit_set.states - point.states) < point.width:
            return candidate
    return None


def _is_in_basin(source: Attractor, target: Attractor, basins: Basins | None) -> bool:
    assert basins is not None
    label = int(basins.classifier.classify_states(source.limit_set.states[:1], basins.dynamics))
    return label >= 0 and basins.attractors[label] is target


def _is_duplicate(path: ControlPath, first: Bifurcation, second: Bifurcation) -> bool:
    """Whether two branches, which an undetected attractor interrupts, end at one bifurcation."""
    distance = np.linalg.norm((first.controls - second.controls) / path.control_scale.numpy())
    separation = path.dynamics.compute_channel_distances(first.point[None], second.point[None])
    return bool(distance < 10 * RESOLUTION and separation[0] < MAX_DISPLACEMENT)
