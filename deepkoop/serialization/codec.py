"""Encoding results as plain values and tensors, and decoding them without running stored code.

A registered class becomes ``{"type": tag, "fields": {...}}``. Any other torch module is stored by
its attributes and its tensors, and is restored only if it is one of torch's layers or the caller
supplies its class.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from deepkoop.exceptions import CheckpointError
from deepkoop.serialization.library_modules import MODULES_BY_TAG, TAGS_BY_MODULE
from deepkoop.serialization.schemas import SCHEMAS_BY_CLASS, SCHEMAS_BY_TAG
from deepkoop.systems import System

TORCH_LAYERS: dict[str, type] = {
    name: value
    for name, value in vars(nn.modules).items()
    if isinstance(value, type) and issubclass(value, nn.Module)
} | MODULES_BY_TAG


class Encoder:
    """Encodes the values of one checkpoint. A tensor that occurs twice is stored once."""

    def __init__(self) -> None:
        # Holding the original keeps its id from being reused.
        self._tensors: dict[int, tuple[Tensor, Tensor]] = {}

    def encode_value(self, value: Any) -> Any:
        """Return a form of ``value`` that ``torch.load(weights_only=True)`` reads."""
        match value:
            case np.generic():
                return value.item()
            case None | bool() | int() | float() | complex() | str():
                return value
            case Tensor():  # Cloned, because a view would store all of its base.
                return self._tensors.setdefault(id(value), (value, value.detach().cpu().clone()))[1]
            case np.ndarray():
                return {"array": torch.from_numpy(value.copy())}
            case list() | tuple() | set() if type(value) not in SCHEMAS_BY_CLASS:
                container = next(c for c in (list, tuple, set) if isinstance(value, c))
                return container(map(self.encode_value, value))
            case dict():
                return {"items": self.encode_fields(value)}
        if schema := SCHEMAS_BY_CLASS.get(System if isinstance(value, System) else type(value)):
            return {"type": schema.tag, "fields": self.encode_fields(schema.get_fields(value))}
        if isinstance(value, nn.Module):
            return self._encode_module(value)
        raise CheckpointError(
            f"Cannot save {value!r}: a checkpoint holds no code or trajectories. Write your own "
            "dictionary, or the `model` of find_basins, as a torch module whose attributes are "
            "numbers, tensors and other modules."
        )

    def encode_fields(self, fields: Mapping[Any, Any]) -> dict[Any, Any]:
        """Encode the keys and the values of a mapping."""
        return {self.encode_value(key): self.encode_value(item) for key, item in fields.items()}

    def _encode_module(self, module: nn.Module) -> dict[str, Any]:
        is_parametrized = parametrize.is_parametrized(module)
        attributes = dict(vars(module) if is_parametrized else module.__getstate__())
        parameters, buffers, children = map(attributes.pop, ("_parameters", "_buffers", "_modules"))
        module_class: type = parametrize.type_before_parametrizations(module)
        if is_parametrized:  # A constrained weight is stored as its value.
            children = dict(children)
            parameters = parameters | {
                x: getattr(module, x) for x in children.pop("parametrizations")
            }
        for name in vars(nn.Module()):  # The empty tables of hooks are private to torch's version.
            if name in attributes and attributes[name] == {}:
                del attributes[name]
        return {
            "module": TAGS_BY_MODULE.get(module_class, module_class.__name__),
            "attributes": self.encode_fields(attributes),
            "children": self.encode_fields(children),
            "state_dict": self.encode_fields(parameters | buffers),
            "parameters": {key: x is not None and x.requires_grad for key, x in parameters.items()},
        }


def decode_value(value: Any, module_classes: Mapping[str, type]) -> Any:
    """Invert ``Encoder.encode_value``, with the ``module_classes`` that may be restored."""

    def decode_fields(fields: dict[Any, Any]) -> dict[Any, Any]:
        return {key: decode_value(item, module_classes) for key, item in fields.items()}

    match value:
        case {"array": tensor}:
            return tensor.numpy()
        case {"items": items}:
            return decode_fields(items)
        case {"type": tag, "fields": fields}:
            return SCHEMAS_BY_TAG[tag].build_instance(decode_fields(fields))
        case {"module": name} if name not in module_classes:
            raise CheckpointError(
                f"The checkpoint holds a {name}, which is not one of deepkoop's classes. Name it: "
                f"dk.load(path, classes=[{name}]), or 'classes=[your_module.{name}]' on the "
                "command line."
            )
        case {"module": name, "state_dict": tensors, "parameters": requires_grad}:
            module: nn.Module = object.__new__(module_classes[name])
            nn.Module.__init__(module)
            module._modules.update(decode_fields(value["children"]))
            for key, tensor in tensors.items():
                if key not in requires_grad:
                    module._buffers[key] = tensor
                elif tensor is None:
                    module._parameters[key] = None
                else:
                    module._parameters[key] = nn.Parameter(tensor, requires_grad[key])
            module.__setstate__(vars(module) | decode_fields(value["attributes"]))
            return module
        case list() | tuple():
            return type(value)(decode_value(item, module_classes) for item in value)
    return value
