"""The default learning rate schedule, and when Lightning steps a scheduler."""

import math
from collections.abc import Callable
from inspect import signature
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, OneCycleLR, ReduceLROnPlateau

from deepkoop.training.callbacks import VALIDATION_LOSS


def build_cosine_schedule(
    optimizer: Optimizer, total_steps: int, warmup_steps: int = 100, *, first_step: int = 0
) -> LambdaLR:
    """Return a schedule that rises linearly, and falls on a cosine to zero at ``total_steps``.

    Args:
        optimizer: Its learning rate is the peak.
        total_steps: The number of scheduler steps. Training without a limit gets a constant rate.
        warmup_steps: The number of steps in which the rate rises; at most a tenth of all.
        first_step: The number of steps that were already taken.
    """

    def compute_factor(step: int) -> float:
        if total_steps <= 0:
            return 1.0
        decay = math.cos(math.pi / 2 * min(1.0, step / total_steps)) ** 2
        return decay * min(1.0, (step + 1) / max(1, min(warmup_steps, total_steps // 10)))

    return LambdaLR(optimizer, lambda step: compute_factor(first_step + step))


def configure_scheduler(
    build_scheduler: Callable[..., Any], optimizer: Optimizer, *, total_steps: float
) -> Any:
    """Return Lightning's dict for a scheduler, which steps every batch if it takes their number."""
    parameter, options = signature(build_scheduler).parameters.get("total_steps"), {}
    if parameter is not None and parameter.default in (None, parameter.empty):
        options["total_steps"] = int(total_steps) if math.isfinite(total_steps) else 0
    if isinstance(scheduler := build_scheduler(optimizer, **options), dict):
        return scheduler
    if isinstance(scheduler, ReduceLROnPlateau):
        return {"scheduler": scheduler, "monitor": VALIDATION_LOSS, "strict": False}
    # A one-cycle schedule counts batches, however it was built.
    is_stepwise = parameter is not None or isinstance(scheduler, OneCycleLR)
    return {"scheduler": scheduler, "interval": "step" if is_stepwise else "epoch"}
