"""Selecting a device, and moving modules to it.

Functions create their tensors on the device of their inputs. Index tensors stay on the CPU, from
where they can index a tensor on any device.
"""

from copy import deepcopy
from typing import TypeAlias, TypeVar

import torch
from torch import Tensor, nn

from deepkoop.exceptions import ArgumentError

Device: TypeAlias = str | torch.device | None
Movable = TypeVar("Movable")

CPU = torch.device("cpu")
SINGLE_DEVICE_HINT = (
    "A job uses one device, since each of several would solve for a different operator. To use "
    "more, launch a sweep with one job on each (deepkoop -m ... hydra/launcher=slurm)."
)


def resolve_device(device: object) -> torch.device:
    """Return the named device, if it is available and supports float64. None is the CPU."""
    if device is None:
        return CPU
    if not isinstance(device, str | torch.device) or "," in str(device):
        raise ArgumentError(
            f'`device` must be a name such as "cpu", "cuda" or "cuda:1"; got {device!r}. '
            + SINGLE_DEVICE_HINT
        )
    try:
        probe = torch.zeros(1, dtype=torch.float64, device=device)
        probe.item()
    except Exception as error:  # The exception type depends on torch's build and on the device.
        raise ArgumentError(
            f"torch {torch.__version__} cannot compute in float64 on the device {device}: "
            f"{str(error).splitlines()[0].rstrip('.')}. Omit `device` to use the CPU, or "
            "install a build of torch for that device on a machine that has it."
        ) from error
    return probe.device


def get_module_device(module: nn.Module) -> torch.device:
    """Return the device of a module's tensors; the CPU if it has none."""
    return next((tensor.device for tensor in _list_tensors(module)), CPU)


def move_to_device(module: Movable, device: torch.device) -> Movable:
    """Return a module on ``device``, copied if it has to move. Other values are left as given."""
    if not isinstance(module, nn.Module) or all(t.device == device for t in _list_tensors(module)):
        return module
    module = deepcopy(module)
    # nn.Module.to skips tensors that are plain attributes, as a user's dictionary may have.
    for attributes in map(vars, module.modules()):
        attributes |= {k: v.to(device) for k, v in attributes.items() if isinstance(v, Tensor)}
    return module.to(device)


def _list_tensors(module: nn.Module) -> list[Tensor]:
    attributes = [value for part in module.modules() for value in vars(part).values()]
    return [x for x in (*module.parameters(), *module.buffers(), *attributes) if torch.is_tensor(x)]
