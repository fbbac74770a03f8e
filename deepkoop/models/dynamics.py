"""The interface through which basins and matching use a model."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from torch import Tensor

from deepkoop.numerics.tensors import RowFunction


@runtime_checkable
class DiscreteDynamics(Protocol):
    """A flow map ``x_next = F(x)``, with the region in which it holds and its uncertainty.

    A ``KoopmanModel`` is one. For your own, subclass this and define ``dt``, ``support_points``
    and ``advance_states``; the defaults of the other members describe an exact map.

    Attributes:
        dt: The time that one step takes.
        support_points: (point, state) float64 states distributed over the region of interest.
        validation_error: The multi-step error, as a fraction of the persistence baseline's.
        step_error: The same error per step, in standard deviations of ``support_points``.
        noise_radius: The RMS distance between a measured and the true state, in that same unit.

    Example:
        >>> import numpy as np
        >>> import torch
        >>> import deepkoop as dk
        >>> class Bistable(dk.DiscreteDynamics):
        ...     dt = 1.0
        ...     support_points = torch.linspace(-2, 2, 200, dtype=torch.float64)[:, None]
        ...     def advance_states(self, states):
        ...         return torch.tanh(2 * states)
        >>> starts = np.linspace(-2, 2, 20)[:, None]
        >>> data = dk.Trajectories(np.stack([starts, np.tanh(2 * starts)], axis=1), dt=1.0)
        >>> [a.location.round(3) for a in dk.find_basins(data, model=Bistable()).attractors]
        [array([-0.958]), array([0.958])]
    """

    dt: float
    support_points: Tensor
    validation_error: float = 0.0
    step_error: float = 0.0
    noise_radius: float = 0.0

    def advance_states(self, states: Tensor) -> Tensor:
        """Map (..., state) float64 states to those one step later, on the same device."""
        raise NotImplementedError

    def get_ensemble(self, scale: float = 1.0) -> Sequence[RowFunction]:
        """Return flow maps that differ from this one by ``scale`` times its standard error."""
        return ()
