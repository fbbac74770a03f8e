"""The default optimizer: Adam in the eigenbasis of each weight matrix's gradient covariance."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from deepkoop.exceptions import ArgumentError
from deepkoop.validation import check_integer, check_positive

# Adam's offset of the second moment's root.
EPSILON = 1e-12
# Just after the basis changes, a direction's second moment may be far too small.
MAX_STEP = 3.0


class SOAP(Optimizer):
    """Shampoo with Adam in the preconditioner's eigenbasis (Vyas et al., 2024).

    Koopman losses are badly conditioned regressions, on which it needs several times fewer steps
    than Adam, at little more cost for each.

    Args:
        params: The parameters. Each is treated as a matrix, whose rows are its first axis.
        lr: The learning rate.
        betas: The decay of the gradient's mean, and of its second moments.
        update_interval: The number of steps between eigendecompositions, and before the first.
        max_size: A longer axis is not rotated, so very wide layers get plain Adam steps.

    Example:
        >>> import torch
        >>> optimizer = SOAP(torch.nn.Linear(2, 2).parameters(), lr=3e-3)
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 1e-2,
        betas: tuple[float, float] = (0.95, 0.99),
        update_interval: int = 20,
        max_size: int = 512,
    ) -> None:
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ArgumentError(f"`betas` must be two numbers in [0, 1); got {betas}.")
        options: dict[str, Any] = {"lr": check_positive("lr", lr), "betas": tuple(betas)}
        options["update_interval"] = check_integer("update_interval", update_interval)
        options["max_size"] = check_integer("max_size", max_size)
        super().__init__(params, options)

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    _update_parameter(parameter, parameter.grad, self.state[parameter], group)
        return loss


def _update_parameter(
    values: Tensor, gradient: Tensor, state: dict[str, Any], options: dict[str, Any]
) -> None:
    if values.is_complex():
        values, gradient = torch.view_as_real(values), torch.view_as_real(gradient.resolve_conj())
    matrix = gradient.to_dense().reshape(len(values) if values.ndim else 1, -1)
    values.sub_(_compute_direction(matrix, state, options).view_as(values), alpha=options["lr"])


def _compute_direction(gradient: Tensor, state: dict[str, Any], options: dict[str, Any]) -> Tensor:
    """Update a matrix's moments, and return its step for a learning rate of one."""
    if not state:
        state |= {
            "step": 0,
            "mean": torch.zeros_like(gradient),
            "square": torch.zeros_like(gradient),
        }
        for side, size in zip(("left", "right"), gradient.shape, strict=True):
            if 1 < size <= options["max_size"]:
                state[f"{side}_covariance"] = gradient.new_zeros(size, size)
    (mean_decay, decay), step = options["betas"], int(state["step"])
    state["step"] = step + 1
    for side, rows in ("left", gradient), ("right", gradient.T):
        if (covariance := state.get(f"{side}_covariance")) is not None:
            covariance.addmm_(rows, rows.T, beta=decay, alpha=1 - decay)
            # Sorted by eigenvalue, the new directions inherit the second moments of the old ones.
            # The first gradient alone would leave most of them to be decided by rounding error.
            if step and step % options["update_interval"] == 0:
                state[side] = torch.linalg.eigh(covariance.double().nan_to_num()).eigenvectors.to(
                    rows
                )
    left, right = state.get("left"), state.get("right")
    mean = state["mean"].lerp_(gradient, 1 - mean_decay)
    both = _multiply_sides(left if left is None else left.T, torch.stack([gradient, mean]), right)
    # The second moments of the standard basis say nothing of the first eigenbasis.
    age = step - options["update_interval"] * (step >= options["update_interval"])
    square = (state["square"] if age else state["square"].zero_()).lerp_(both[0] ** 2, 1 - decay)
    correction = (1 - decay ** (age + 1)) ** 0.5 / (1 - mean_decay ** (step + 1))
    scaled = both[1].div_(square.sqrt().add_(EPSILON)).mul_(correction).clamp_(-MAX_STEP, MAX_STEP)
    return _multiply_sides(left, scaled, right if right is None else right.T)


def _multiply_sides(left: Tensor | None, values: Tensor, right: Tensor | None) -> Tensor:
    values = values if left is None else left @ values
    return values if right is None else values @ right
