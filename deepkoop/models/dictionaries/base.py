"""The dictionary base class, and the dictionaries that wrap or combine other functions."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any, Self, TypeAlias

import torch
from torch import Tensor, nn

from deepkoop.exceptions import ArgumentError
from deepkoop.numerics.devices import get_module_device
from deepkoop.numerics.tensors import (
    ArrayOrTensor,
    NestedList,
    RowFunction,
    as_tensor,
    convert_like,
)
from deepkoop.validation import check_boolean

# A fit holds about twenty square matrices of this size, 4 GB in all.
MAX_FEATURES = 5_000

# A dictionary, or a function or torch module from (point, state) to (point, feature).
DictionaryLike: TypeAlias = Callable[[Tensor], object]


class Dictionary(nn.Module):
    """Lifts states to ``[1, state, features(state)]``. A subclass defines ``features``.

    To take hyperparameters from the data, a subclass also defines ``ready`` and ``adapt``.

    Args:
        constant: Whether the constant is included.
        state: Whether the state is included.

    Example:
        >>> import deepkoop as dk
        >>> class Squares(dk.Dictionary):
        ...     def features(self, points):
        ...         return points**2
        >>> Squares()([[3.0]])
        array([[1., 3., 9.]])
    """

    # Features of unit magnitude by design keep that unit in the ridge and in the rank test. Scaling
    # them by their RMS would amplify a Gaussian that is nearly zero on the data.
    bounded = False

    def __init__(self, *, constant: bool = True, state: bool = True) -> None:
        super().__init__()
        self.constant, self.state = (
            check_boolean("constant", constant),
            check_boolean("state", state),
        )

    def features(self, points: Tensor) -> Tensor:
        """Map (point, state) to (point, feature), without the constant and the state."""
        raise NotImplementedError

    def count_features(self, dimension: int) -> int:
        """Return how many columns ``features`` has, or the lower bound 1 before ``adapt``."""
        if not self.ready:  # Then ``features`` cannot be evaluated.
            return 1
        return self.features(
            torch.ones(2, dimension, dtype=torch.float64, device=get_module_device(self))
        ).shape[1]

    @property
    def ready(self) -> bool:
        """Whether every hyperparameter is set, so that ``adapt`` has nothing to choose."""
        return True

    def adapt(self, points: Tensor, *, seed: int = 0) -> "Dictionary":
        """Return a dictionary whose unset hyperparameters are chosen for (point, state) samples."""
        return self

    def get_arguments(self) -> dict[str, Any]:
        """Return the constructor arguments that reproduce this dictionary."""
        return {"constant": self.constant, "state": self.state}

    def replace_arguments(self, **changes: Any) -> Self:
        """Return this dictionary with some constructor arguments changed."""
        return type(self)(**(self.get_arguments() | changes))

    def count_linear_features(self, dimension: int) -> int:
        """Return how many columns the constant and the state take."""
        return self.constant + self.state * dimension

    def count_columns(self, dimension: int) -> int:
        """Return the total number of columns, and raise an ``ArgumentError`` for too many."""
        size = self.count_linear_features(dimension) + self.count_features(dimension)
        if not 0 < size <= MAX_FEATURES:
            raise ArgumentError(
                f"{self} has {size:,} features on {dimension:,} states, and must have from 1 to "
                f"{MAX_FEATURES:,}. If the data are (state, time), transpose them; otherwise "
                "choose another dictionary, or fewer coordinates with rank=..."
            )
        return size

    def forward(self, points: ArrayOrTensor | NestedList) -> ArrayOrTensor:
        """Map (..., state) points to (..., feature) values."""
        if not self.ready:
            raise ArgumentError(
                f"{self} takes some hyperparameters from data. Pass it to `fit` and use the "
                "model's dictionary, or call its adapt(points) first."
            )
        values = as_tensor(points)
        rows = values.reshape(-1, values.shape[-1])
        parts: list[Tensor] = [rows.new_ones(1, len(rows))] * self.constant + [rows.T] * self.state
        # With each feature's values adjacent in memory, joining and summing them are faster.
        lifted = torch.cat([*parts, self.features(rows).T]).T
        return convert_like(lifted.reshape(*values.shape[:-1], lifted.shape[1]), points)

    def compute_expansion(self, points: Tensor, weights: Tensor) -> Tensor:
        """Return ``self(points) @ weights``, several times faster for weights with few columns.

        Args:
            points: (..., point, state).
            weights: (..., feature, output), with the same leading axes.
        """
        return self.bind_weights(weights, points.shape[-1])(points)

    def bind_weights(self, weights: Tensor, dimension: int) -> RowFunction:
        """Return ``compute_expansion`` for fixed weights, with all that depends on them prepared.

        A long rollout of a few states is limited by the number of tensor operations in a step.
        """
        offset = self.count_linear_features(dimension)
        sum_features = self._bind_feature_weights(weights[..., offset:, :].mT, dimension)
        linear, constant = weights[..., int(self.constant) : offset, :].mT, weights[..., :1, :]

        def compute_values(points: Tensor) -> Tensor:
            total = sum_features(points)
            if self.state:
                total += linear @ points.mT
            return total.mT + constant if self.constant else total.mT

        return compute_values

    def _bind_feature_weights(self, weights: Tensor, dimension: int) -> RowFunction:
        """Return the map from points to (..., output, point) sums of weighted ``features``."""

        def sum_features(points: Tensor) -> Tensor:
            if points.ndim == 2:
                return weights @ self.features(points).T
            features: Tensor = self.features(points.flatten(0, -2)).unflatten(0, points.shape[:-1])
            return weights @ features.mT

        return sum_features

    def __add__(self, other: object) -> "Concatenated":
        return Concatenated([self, as_dictionary(other)])

    def __repr__(self) -> str:
        omitted = [f"{name}=False" for name in ("constant", "state") if not getattr(self, name)]
        return f"{type(self).__name__}({', '.join(filter(None, [self.extra_repr(), *omitted]))})"


class Identity(Dictionary):
    """The constant and the state alone, which gives dynamic mode decomposition (DMD).

    Example:
        >>> import deepkoop as dk
        >>> dk.Identity()([[2.0, 3.0]])
        array([[1., 2., 3.]])
    """

    def features(self, points: Tensor) -> Tensor:
        return points[:, :0]


class Custom(Dictionary):
    """The values of a user's function or torch module.

    Args:
        function: Maps a (point, state) float64 tensor to (point, feature). A module is copied, in
            float64 and in evaluation mode, so the original is unchanged.
        constant: Whether the constant is included.
        state: Whether the state is included.

    Example:
        >>> import deepkoop as dk
        >>> dk.Custom(lambda x: x**3)([[2.0]])
        array([[1., 2., 8.]])
    """

    def __init__(
        self, function: Callable[[Tensor], Any], *, constant: bool = True, state: bool = True
    ) -> None:
        super().__init__(constant=constant, state=state)
        if isinstance(function, nn.Module):
            function = deepcopy(function).double().eval().requires_grad_(False)
        self.function = function

    def features(self, points: Tensor) -> Tensor:
        try:
            result = self.function(points.clone())
        except (IndexError, RuntimeError, TypeError, ValueError) as error:
            raise ArgumentError(
                f"{self} failed on a (point, state) tensor of shape {tuple(points.shape)}: {error}"
            ) from error
        values = as_tensor(result, f"The values of {self}")
        if values.ndim not in (1, 2) or len(values) != len(points):
            raise ArgumentError(
                f"{self} returned shape {tuple(values.shape)} for {len(points)} points. It must "
                "return one row of features for each point."
            )
        return values if values.ndim == 2 else values[:, None]

    def get_arguments(self) -> dict[str, Any]:
        return super().get_arguments() | {"function": self.function}

    def extra_repr(self) -> str:
        return str(getattr(self.function, "__name__", type(self.function).__name__))


class Concatenated(Dictionary):
    """The features of several dictionaries, with the constant and the state at most once."""

    def __init__(self, parts: Sequence[Dictionary]) -> None:
        super().__init__(
            constant=any(part.constant for part in parts), state=any(part.state for part in parts)
        )
        self.parts = tuple(parts)
        self.registered = nn.ModuleList(parts)
        self.bounded = all(part.bounded for part in parts)

    def features(self, points: Tensor) -> Tensor:
        return torch.cat([part.features(points).T for part in self.parts]).T

    def count_features(self, dimension: int) -> int:
        return sum(part.count_features(dimension) for part in self.parts)

    @property
    def ready(self) -> bool:
        return all(part.ready for part in self.parts)

    def adapt(self, points: Tensor, *, seed: int = 0) -> "Concatenated":
        return Concatenated([part.adapt(points, seed=seed) for part in self.parts])

    def get_arguments(self) -> dict[str, Any]:
        return {"parts": self.parts}

    def __repr__(self) -> str:
        return " + ".join(map(repr, self.parts))


def as_dictionary(value: object) -> Dictionary:
    """Return a dictionary, wrapping a module or a function."""
    if isinstance(value, Dictionary):
        return value
    if isinstance(value, type) or not callable(value):
        raise ArgumentError(
            "`dictionary` must be an instance such as dk.RBF(100), a torch module or a function; "
            f"got {value!r}. Of a learned pair, give .source or .target."
        )
    return Custom(value)


def check_dimension(dictionary: Dictionary, expected: int, actual: int) -> None:
    """Raise an ``ArgumentError`` unless the dictionary gets its own number of states."""
    if expected != actual:
        raise ArgumentError(
            f"{dictionary} was made for {expected} states and is given {actual}. Make one for "
            "these data; each delay adds another copy of the states."
        )
