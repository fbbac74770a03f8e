"""Trajectories of a system, sampled at one fixed time step."""

import copy
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deepkoop.data import angle_detection
from deepkoop.data.angles import (
    Angles,
    encode_angles,
    format_angles,
    get_circle_columns,
    merge_angles,
)
from deepkoop.data.array_checks import check_finite, check_names, check_shapes
from deepkoop.data.axes import Axes, split_runs
from deepkoop.data.controls import arrange_controls
from deepkoop.data.observations import ArrayNames, format_names, format_shape
from deepkoop.data.storage import transform_runs
from deepkoop.exceptions import ArgumentError, DataError, format_list
from deepkoop.numerics.tensors import Array, as_tensor
from deepkoop.validation import check_positive

# Values read at once in the search for angles.
ANGLE_BLOCK_VALUES = 2**16


class Trajectories:
    """Trajectories ("runs") of possibly unequal length.

    Args:
        runs: A (trajectory, time, state) array, one (time, state) array, or a list of
            trajectories. A trajectory with one axis has one state. Images and fields are a
            (trajectory, time, *shape) array, or a list of (time, *shape) arrays, of any real dtype.
        dt: The time between samples. It is never assumed.
        names: One for each state; by default x1, x2, ...
        origins: The source of each trajectory, such as its file or its label.
        periods: The states that are angles, by name or index, each with its period: a number,
            "radians" or "degrees". By default, angles are recognized where they wrap at the ends
            of [-pi, pi), [0, 2 pi), [-180, 180) or [0, 360). False means that there are none.
        controls: The inputs of each trajectory: a (time, control) or (time,) signal, whose row k
            acts from sample k to k + 1, or a constant (control,) vector or number.
        control_names: One for each control; by default u1, u2, ...
        observation_shape: The shape of one sample. It declares that (time, height, width) is one
            video, and it restores the shape of flattened samples.
        axes: The role of each axis, as in ``read``: "time,height,width", for example.

    Attributes:
        runs: A (time, channel) array for each trajectory. A shaped observation is flattened in C
            order, as a view unless its axes are not contiguous.
        observation_shape: The shape of one sample; (channel,) for a table.

    Raises:
        DataError: If ``dt`` is missing, the arrays are not finite, real and equally wide, or
            ``controls`` does not have one row for each sample.
        ArgumentError: If ``periods`` has an unknown state, or a period that is not positive.

    Example:
        >>> import numpy as np
        >>> import deepkoop as dk
        >>> dk.Trajectories([np.zeros((5, 2)), np.ones((3, 2))], dt=0.1).lengths
        array([5, 3])
        >>> dk.Trajectories(np.arange(0, 900, 7) % 360, dt=0.1, names=["heading"]).periods
        {'heading': 360.0}
        >>> dk.Trajectories(np.zeros((9, 32, 32)), dt=1, axes="time,height,width", controls=0.5)
        Trajectories(runs=1, samples=9, observations=32 x 32, dt=1, controls: u1)
    """

    def __init__(
        self,
        runs: Any,
        dt: float | None = None,
        names: Sequence[str] | None = None,
        *,
        origins: Sequence[str] | None = None,
        periods: angle_detection.Periods = None,
        controls: Any = None,
        control_names: Sequence[str] | None = None,
        observation_shape: int | Sequence[int] | None = None,
        axes: Axes = None,
    ) -> None:
        if dt is None:
            raise DataError("The time between samples is unknown. Give it as dt=...")
        self.dt = check_positive("dt", dt)
        if isinstance(names, ArrayNames):
            observation_shape, names = names.shape, None
        arrays = split_runs(runs, axes, observation_shape)
        self.observation_shape = check_shapes(arrays)
        self.runs: tuple[Array, ...] = tuple(array.reshape(len(array), -1) for array in arrays)
        for index, trajectory in enumerate(self.runs):
            check_finite(trajectory, index)
        self.lengths: Array = np.array([len(trajectory) for trajectory in self.runs])
        self.origins = None if origins is None else tuple(map(str, origins))
        if self.origins is not None and len(self.origins) != len(self):
            raise DataError(f"`origins` must have length {len(self)}; got {len(self.origins)}.")
        if len(self.observation_shape) > 1:
            if periods or names is not None:
                raise ArgumentError(
                    "`names` and `periods` need (time, state) data; got observations of shape "
                    f"{self.observation_shape}. Omit them, or flatten the observations."
                )
            self.names: tuple[str, ...] = ArrayNames(self.observation_shape)
            periods = False
        else:
            self.names = check_names(names, self.observation_shape[0], "names", "x")
        self._declared_periods = (
            None if periods is None else angle_detection.check_periods(periods, self.names)
        )
        self.control_names: tuple[str, ...] = ()
        if controls is not None:
            self._set_controls(controls, control_names)
        elif control_names is not None and len(control_names):
            raise DataError(f"`control_names` needs `controls`; got only {control_names!r}.")

    @classmethod
    def from_angles(
        cls, runs: Any, dt: float, names: Sequence[str], angles: Angles, **keywords: Any
    ) -> "Trajectories":
        """Return trajectories with the periods and the ranges of other data's ``angles``."""
        periods = {angle.index: angle.period for angle in angles}
        data = cls(runs, dt, names, periods=periods, **keywords)
        data.angles = tuple(angle_detection.locate_cut(data._iterate_steps, x) for x in angles)
        return data

    @cached_property
    def controls(self) -> tuple[Array, ...]:
        """A float64 (time, control) array for each trajectory; zero columns if autonomous."""
        return tuple(np.empty((length, 0)) for length in self.lengths.tolist())

    @cached_property
    def angles(self) -> Angles:
        """The declared or recognized angles. The data are searched at the first access."""
        return angle_detection.find_angles(self._iterate_steps, self._declared_periods)

    @property
    def periods(self) -> dict[str, float]:
        """The period of each state that is an angle, by name."""
        return {self.names[angle.index]: angle.period for angle in self.angles}

    @property
    def dimension(self) -> int:
        """The number of states."""
        return len(self.names)

    @property
    def sample_count(self) -> int:
        """The number of samples in all trajectories."""
        return int(self.lengths.sum())

    def __len__(self) -> int:
        return len(self.runs)

    def __repr__(self) -> str:
        fields = [f"runs={len(self)}", f"samples={self.sample_count}", f"states={self.dimension}"]
        if len(self.observation_shape) > 1:
            fields[2] = f"observations={format_shape(self.observation_shape)}"
        fields.append(f"dt={self.dt:.6g}")
        if self.control_names:
            fields.append(f"controls: {format_list(self.control_names)}")
        if self.angles:
            fields.append(f"angles: {format_list(format_angles(self.angles, self.names))}")
        return f"Trajectories({', '.join(fields)})"

    def select(self, indices: Iterable[int]) -> "Trajectories":
        """Return the trajectories with these ``indices``, with their controls and origins."""
        return self.select_segments((index, slice(None)) for index in indices)

    def select_segments(self, segments: Iterable[tuple[int, slice]]) -> "Trajectories":
        """Return one trajectory for each pair of a trajectory's index and a slice of its samples.

        The data are neither copied nor read. A slice with a step does not change ``dt``.
        """
        segments, data = list(segments), copy.copy(self)
        data.runs = tuple(self.runs[index][samples] for index, samples in segments)
        data.lengths = np.array([len(trajectory) for trajectory in data.runs])
        if not (segments and data.lengths.all()):
            raise DataError("A selection must hold at least one trajectory, and no empty one.")
        data.origins = self.origins and tuple(self.origins[index] for index, _ in segments)
        data.angles = tuple(angle_detection.locate_cut(data._iterate_steps, x) for x in self.angles)
        vars(data).pop("controls", None)
        if self.control_names:
            data.controls = tuple(self.controls[index][samples] for index, samples in segments)
        return data

    def replace_runs(
        self, runs: Any, other_angles: Angles = (), *, controls: Any = None
    ) -> "Trajectories":
        """Return other trajectories with the same time step, states, shape and angles.

        Unless ``periods`` was given, those also get ``other_angles``, which other data show.
        Without new ``controls``, the data's own are kept, which needs the same lengths.
        """
        is_declared = self._declared_periods is not None
        angles = self.angles if is_declared else merge_angles(self.angles, other_angles)
        data = Trajectories.from_angles(
            runs,
            self.dt,
            self.names,
            angles,
            controls=self.controls if controls is None and self.control_names else controls,
            control_names=self.control_names or None,
        )
        data._declared_periods = self._declared_periods
        return data

    def replace_controls(
        self, controls: Any, control_names: Sequence[str] | None = None
    ) -> "Trajectories":
        """Return the same observations with other ``controls``, or with none for None."""
        data = copy.copy(self)
        vars(data).pop("controls", None)
        data.control_names = ()
        if controls is not None:
            data._set_controls(controls, control_names)
        return data

    def encode_angles(self, angles: Angles | None = None) -> "Trajectories":
        """Return a copy in the continuous coordinates of ``angles``, by default the data's own."""
        if not (angles := self.angles if angles is None else angles):
            return self
        circles = get_circle_columns(angles, self.dimension)
        names = [*self.names, *(f"{self.names[angle.index]} (sine)" for angle, _ in circles)]
        runs = transform_runs(lambda x: encode_angles(as_tensor(x), angles).numpy(), self.runs)
        data = Trajectories(runs, self.dt, names, origins=self.origins, periods=False)
        if self.control_names:
            data.controls, data.control_names = self.controls, self.control_names
        return data

    def check_cuts(self, angles: Angles) -> None:
        """Raise a ``DataError`` if a trajectory crosses the cut of one of a model's ``angles``."""
        for angle in angles:
            if angle_detection.is_cut_crossed(self._iterate_steps, angle):
                raise DataError(
                    f"The angle {self.names[angle.index]} turns through an arc that the model's "
                    "data never entered. Fit all the data again."
                )

    def iterate_blocks(self, size: int, *, overlap: int) -> Iterator[list[Array]]:
        """Yield about ``size`` samples at a time, as segments that each lie within a trajectory.

        A trajectory's segments share ``overlap`` samples, so every window of ``overlap + 1``
        samples appears exactly once.
        """
        block: list[Array] = []
        row_count = 0
        for trajectory in self.runs:
            for start in range(0, len(trajectory) - overlap, size):
                block.append(trajectory[start : start + size + overlap])
                row_count += len(block[-1])
                if row_count >= size:
                    yield block
                    block, row_count = [], 0
        if block:
            yield block

    def _set_controls(self, controls: Any, names: Sequence[str] | None) -> None:
        count = None if names is None else 1 if isinstance(names, str) else len(names)
        self.controls = tuple(arrange_controls(controls, self.lengths.tolist(), count))
        self.control_names = check_names(names, self.controls[0].shape[1], "control_names", "u")
        if shared := sorted(set(self.control_names).intersection(self.names)):
            raise DataError(
                f"`control_names` must differ from the states' `names`; both have "
                f"{format_list(shared)}."
            )

    def _iterate_steps(self) -> Iterator[list[Array]]:
        return self.iterate_blocks(max(16, ANGLE_BLOCK_VALUES // self.dimension), overlap=1)


def concatenate_segments(segments: Sequence[Array], device: torch.device) -> Tensor:
    """Return the segments' samples as one (sample, state) tensor."""
    return torch.as_tensor(np.concatenate(segments, dtype=np.float64), device=device)


def check_trajectories(data: object, name: str = "data", *, allow_controls: bool = False) -> None:
    """Raise a ``DataError`` unless the argument called ``name`` is ``Trajectories``.

    Without ``allow_controls``, they must be autonomous, so that no caller ignores their controls.
    """
    if not isinstance(data, Trajectories):
        raise DataError(
            f"`{name}` must be Trajectories; got {type(data).__name__}. Wrap arrays as "
            "dk.Trajectories(runs, dt=...), or use dk.read(path)."
        )
    if data.control_names and not allow_controls:
        raise DataError(
            f"`{name}` has the controls {format_list(data.control_names)}, and this function needs "
            "an autonomous system. If the controls have one value in all the data, remove them "
            f"with {name}.replace_controls(None)."
        )


def check_compatible(
    data: Trajectories, names: tuple[str, ...], dt: float, control_names: tuple[str, ...] = ()
) -> None:
    """Raise a ``DataError`` unless the data have a model's states, time step and controls."""
    for kind, expected, actual in (
        ("states", names, data.names),
        ("controls", control_names, data.control_names),
    ):
        is_reordered = actual != expected and set(actual) & set(expected)
        if len(actual) != len(expected) or is_reordered:
            raise DataError(
                f"The model has the {kind} {format_names(expected) or '(none)'} and these data "
                f"have {format_names(actual) or 'none'}. Give the same {kind}, in the same order."
            )
    if not math.isclose(data.dt, dt, rel_tol=1e-3):
        raise DataError(
            f"The model has dt {dt:.6g} and these data have dt {data.dt:.6g}. Resample them to "
            "the model's time step."
        )


def check_model_angles(data: Trajectories, angles: Angles) -> None:
    """Raise a ``DataError`` unless each angle of the data is one of a model's ``angles``."""
    periods = {angle.index: angle.period for angle in angles}
    for angle in data.angles:
        if not math.isclose(periods.get(angle.index, 0.0), angle.period, rel_tol=1e-3):
            name = data.names[angle.index]
            raise DataError(
                f"The state {name} of these data is an angle of period {angle.period:.6g}, and the "
                f"model's is not. Fit the model to data with periods={{{name!r}: "
                f"{angle.period!r}}}, or unwrap these data and give periods=False."
            )
