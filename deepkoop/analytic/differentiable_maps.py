"""The differentiable maps from which eigenfunctions and conjugacies are composed."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, TypeAlias

import numpy as np
import torch

from deepkoop.analytic.arrays import (
    find_finite_rows,
    get_scale,
    invert_matrices,
    is_close,
    mask_rows,
)
from deepkoop.data.support import DataSupport
from deepkoop.exceptions import ArgumentError
from deepkoop.matching.charts import MAX_NEWTON_ATTEMPTS
from deepkoop.numerics.newton import invert_function
from deepkoop.numerics.tensors import (
    Array,
    ArrayOrTensor,
    NestedList,
    as_points,
    as_tensor,
    convert_like,
)

# A function's (point, output) values and its (point, output, input) Jacobians.
Jet: TypeAlias = tuple[Array, Array]

# In standard deviations: fourth-order differences then have ten digits, even at a narrow feature.
DIFFERENCE_STEP = 1e-4


class DifferentiableMap(ABC):
    """A function from (point, input) to (point, output) arrays, NaN outside its domain."""

    @abstractmethod
    def __call__(self, points: Array) -> Array: ...

    @abstractmethod
    def compute_jet(self, points: Array) -> Jet:
        """Return the values and the Jacobians at (point, input) points."""

    def map_points(self, points: ArrayOrTensor | NestedList, dimension: int) -> ArrayOrTensor:
        """Map a user's (..., input) array or tensor. A tensor keeps its first derivative."""
        tensor = as_points(points, dimension)
        rows = tensor.reshape(-1, dimension).cpu()
        if rows.requires_grad:
            values, jacobians = map(torch.tensor, self.compute_jet(rows.detach().numpy()))
            change = (rows - rows.detach()).to(jacobians.dtype)[..., None]
            values = values + (torch.where(jacobians.isfinite(), jacobians, 0) @ change)[..., 0]
        else:
            values = torch.tensor(self(rows.numpy()))
        return convert_like(values.reshape(*tensor.shape[:-1], values.shape[1]), points)

    def compute_jacobians(self, points: ArrayOrTensor | NestedList, size: int) -> ArrayOrTensor:
        """Map a user's (..., size) points to (..., output, size) Jacobians."""
        tensor = as_points(points, size).detach().cpu()
        jacobians = torch.tensor(self.compute_jet(tensor.reshape(-1, size).numpy())[1])
        return convert_like(jacobians.reshape(*tensor.shape[:-1], *jacobians.shape[1:]), points)

    def solve_inputs(self, values: Array, guesses: Array, scale: Array) -> Array:
        """Solve ``self(points) = values`` by Newton's method; NaN rows where it fails."""
        return invert_function(
            lambda points: as_tensor(self(points.numpy())),
            *map(as_tensor, (values, guesses, scale)),
            derivative=lambda points: as_tensor(self.compute_jet(points.numpy())[1]),
        ).numpy()


@dataclass(frozen=True, eq=False)
class ComposedMap(DifferentiableMap):
    """The composition of maps, which are listed in the order of application."""

    parts: tuple[DifferentiableMap, ...]

    def __call__(self, points: Array) -> Array:
        return reduce(lambda values, part: part(values), self.parts, points)

    @np.errstate(all="ignore")
    def compute_jet(self, points: Array) -> Jet:
        values, jacobians = self.parts[0].compute_jet(points)
        for part in self.parts[1:]:
            values, outer = part.compute_jet(values)
            jacobians = outer @ jacobians
        return values, jacobians


@dataclass(frozen=True, eq=False)
class ConcatenatedMap(DifferentiableMap):
    """The parts' outputs as real columns; an oscillating one gives its real and imaginary part."""

    parts: tuple[DifferentiableMap, ...]
    oscillating: tuple[bool, ...]

    def __call__(self, points: Array) -> Array:
        return self.stack_columns([part(points) for part in self.parts])

    def compute_jet(self, points: Array) -> Jet:
        values, jacobians = zip(*(part.compute_jet(points) for part in self.parts), strict=True)
        return self.stack_columns(values), self.stack_columns(jacobians)

    def stack_columns(self, outputs: Sequence[Array]) -> Array:
        """Convert the parts' (point, mode, ...) outputs to real (point, column, ...) ones."""
        modes = np.concatenate(outputs, axis=1)
        pairs = zip(modes.swapaxes(0, 1), self.oscillating, strict=True)
        columns = [part for z, is_complex in pairs for part in (z.real, z.imag)[: 1 + is_complex]]
        return mask_rows(np.stack(columns, axis=1), find_finite_rows(modes))


@dataclass(frozen=True, eq=False)
class NewtonInverse(DifferentiableMap):
    """A function's inverse by Newton's method, from the nearest of some (point, input) samples."""

    function: DifferentiableMap
    samples: Array

    @cached_property
    def _images(self) -> DataSupport:
        return DataSupport(as_tensor(self.function(self.samples)))

    def __call__(self, points: Array) -> Array:
        solutions, scale = np.full(points.shape, np.nan), get_scale(self.samples)
        for attempt in range(MAX_NEWTON_ATTEMPTS):
            if (rows := find_finite_rows(points) & ~find_finite_rows(solutions)).any():
                nearest = self._images.find_nearest_indices(as_tensor(points[rows]), 4**attempt)
                guesses = self.samples[nearest.numpy()]
                solutions[rows] = self.function.solve_inputs(points[rows], guesses, scale)
        return solutions

    def compute_jet(self, points: Array) -> Jet:
        solutions = self(points)
        return solutions, invert_matrices(self.function.compute_jet(solutions)[1])


@dataclass(frozen=True, eq=False)
class BranchRestriction(DifferentiableMap):
    """A function, restricted to the points ``x`` with ``backward(forward(x)) = x``."""

    function: DifferentiableMap
    forward: DifferentiableMap
    backward: DifferentiableMap
    scale: Array

    def __call__(self, points: Array) -> Array:
        values = self.function(points)
        return mask_rows(values, self._is_on_branch(points, values))

    def compute_jet(self, points: Array) -> Jet:
        values, jacobians = self.function.compute_jet(points)
        is_on_branch = self._is_on_branch(points, values)
        return mask_rows(values, is_on_branch), mask_rows(jacobians, is_on_branch)

    def _is_on_branch(self, points: Array, values: Array) -> Array:
        images = values if self.function is self.forward else self.forward(points)
        return is_close(points, self.backward(images), self.scale)


@dataclass(frozen=True, eq=False)
class CallableMap(DifferentiableMap):
    """A user's function from (point, state) to (point,) arrays. It cannot be saved."""

    function: Callable[[Array], Any]
    scale: Array

    @np.errstate(all="ignore")
    def __call__(self, points: Array) -> Array:
        if not (count := int((is_finite := find_finite_rows(points)).sum())):
            return np.full((len(points), 1), np.nan)
        outputs = np.asarray(self.function(points[is_finite]))
        if outputs.shape not in ((count,), (count, 1)) or outputs.dtype.kind not in "iufc":
            actual = f"{outputs.dtype} of shape {outputs.shape} for {count} points"
            raise ArgumentError(f"The function must return one number per point; got {actual}.")
        values = np.full((len(points), 1), np.nan, np.result_type(outputs, float))
        values[is_finite, 0] = outputs.ravel()
        return values

    @np.errstate(all="ignore")
    def compute_jet(self, points: Array) -> Jet:
        derivatives = []
        for step in np.diag(DIFFERENCE_STEP * self.scale):
            near, far = (self(points + n * step) - self(points - n * step) for n in (1, 2))
            derivatives.append((8 * near - far) / (12 * step.sum()))
        return self(points), np.stack(derivatives, axis=-1)
