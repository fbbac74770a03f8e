"""Periodic channels, and the continuous coordinates in which models represent them."""

import math
from dataclasses import dataclass, replace
from typing import TypeAlias

import torch
from torch import Tensor

from deepkoop.exceptions import DataError, format_list
from deepkoop.numerics.tensors import ArrayOrTensor, as_tensor, convert_like


@dataclass(frozen=True)
class Angle:
    """A channel whose values are equal modulo ``period``.

    Attributes:
        index: The channel's column.
        period: One turn, in the channel's unit.
        low: Results are returned in ``[low, low + period)``.
        cut: A value that no trajectory crosses. The angle's coordinate is its value in ``[cut,
            cut + period)``. None if the data cover the circle: its coordinates are then the
            cosine, in the channel's own column, and the sine, in a column after all the channels.
    """

    index: int
    period: float
    low: float
    cut: float | None = None

    @property
    def radius(self) -> float:
        """One radian, in the channel's unit."""
        return self.period / math.tau


Angles: TypeAlias = tuple[Angle, ...]


def merge_angles(*groups: Angles) -> Angles:
    """Return one angle for each column that has any, from the first group that has it."""
    angles = {angle.index: angle for group in reversed(groups) for angle in group}
    return tuple(angles[index] for index in sorted(angles))


def get_circle_columns(angles: Angles, channel_count: int) -> list[tuple[Angle, int]]:
    """Return each angle that covers the circle, with the column of its sine."""
    circles = [angle for angle in angles if angle.cut is None]
    return [(angle, channel_count + offset) for offset, angle in enumerate(circles)]


def encode_angles(values: Tensor, angles: Angles) -> Tensor:
    """Map (..., channel) values, in any range, to (..., coordinate) continuous coordinates."""
    if not angles:
        return values
    columns = list(values.unbind(dim=-1))
    for angle in angles:
        column = columns[angle.index]
        if angle.cut is None:
            columns[angle.index] = torch.cos(column / angle.radius)
            columns.append(torch.sin(column / angle.radius))
        else:
            columns[angle.index] = _wrap_column(column, angle.cut, angle.period)
    return torch.stack(columns, dim=-1)


def decode_angles(coordinates: Tensor, angles: Angles) -> Tensor:
    """Invert ``encode_angles``, with each angle in the data's own range."""
    channel_count = coordinates.shape[-1] - sum(angle.cut is None for angle in angles)
    values = coordinates[..., :channel_count].clone()
    for angle, sine_column in get_circle_columns(angles, channel_count):
        phases = torch.atan2(coordinates[..., sine_column], coordinates[..., angle.index])
        values[..., angle.index] = angle.radius * phases
    return wrap_angles(values, angles)


def wrap_angles(values: Tensor, angles: Angles) -> Tensor:
    """Wrap (..., channel) values to the data's own range."""
    if not angles:
        return values
    columns = list(values.unbind(dim=-1))
    for angle in angles:
        columns[angle.index] = _wrap_column(columns[angle.index], angle.low, angle.period)
    return torch.stack(columns, dim=-1)


def wrap_differences(differences: ArrayOrTensor, angles: Angles) -> ArrayOrTensor:
    """Wrap (..., channel) differences, so that those of angles are at most half a period."""
    centered = tuple(replace(angle, low=-angle.period / 2) for angle in angles)
    return convert_like(wrap_angles(as_tensor(differences), centered), differences)


def compute_circular_mean(points: Tensor, angles: Angles) -> Tensor:
    """Return the mean of (point, channel) points, which for an angle is the mean direction."""
    mean = points.mean(dim=0)
    for angle in angles:
        phases = points[:, angle.index] / angle.radius
        mean[angle.index] = angle.radius * torch.atan2(phases.sin().mean(), phases.cos().mean())
    return wrap_angles(mean, angles)


def check_cuts_exist(angles: Angles, names: tuple[str, ...], caller: str) -> None:
    """Raise a ``DataError`` if an angle covers the circle, which ``caller`` cannot represent."""
    if circles := [names[angle.index] for angle in angles if angle.cut is None]:
        raise DataError(
            f"{caller} needs each angle to stay within an arc, and {format_list(circles)} covers "
            "the whole circle. Keep the trajectories, or their segments, that make no full turn; "
            "`fit`, `find_basins` and `compare` accept full turns."
        )


def format_angles(angles: Angles, names: tuple[str, ...]) -> list[str]:
    """Return each angle's name and range as text."""
    return [f"{names[x.index]} in [{x.low:.4g}, {x.low + x.period:.4g})" for x in angles]


def _wrap_column(values: Tensor, low: float, period: float) -> Tensor:
    """Return ``values`` modulo ``period`` in ``[low, low + period)``; exactly, if already there."""
    wrapped = values - period * torch.floor((values.detach() - low) / period)
    # Rounding can take a value next to the cut just out of the range.
    is_outside = (wrapped < low) | (wrapped >= low + period)
    return torch.where(is_outside, wrapped - wrapped.detach() + low, wrapped)
