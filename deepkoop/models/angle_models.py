"""Converting between a model of data with angles, and one of their continuous coordinates."""

from dataclasses import replace
from inspect import signature
from typing import Any, TypeVar

from deepkoop.data.angles import Angles
from deepkoop.models.angle_embedding import AngleEmbedding
from deepkoop.models.model import KoopmanModel
from deepkoop.numerics.tensors import as_tensor

Model = TypeVar("Model", bound=KoopmanModel)


def attach_angles(model: Model, names: tuple[str, ...], angles: Angles) -> Model:
    """Return the model of the channels ``names``, given one of their continuous coordinates."""
    if not angles:
        return model
    embedding = AngleEmbedding(model.embedding, names, angles)
    modes = model.spectrum.modes[:, : len(names)].copy()
    for angle, sine_column in embedding.circles:  # These modes reconstruct exp(i * angle).
        modes[:, angle.index] += 1j * model.spectrum.modes[:, sine_column]
    changes = {"embedding": embedding, "spectrum": replace(model.spectrum, modes=modes)}
    for name in ("noise", "process_noise"):
        if (noise := getattr(model, name)) is not None:
            changes[name] = embedding.merge_deviations(as_tensor(noise)).numpy()
    return replace_arguments(model, changes)


def detach_angles(model: Model) -> Model:
    """Invert ``attach_angles``, for a model none of whose angles covers the circle."""
    if not isinstance(model.embedding, AngleEmbedding):
        return model
    return replace_arguments(model, {"embedding": model.embedding.base})


def replace_arguments(model: Model, changes: dict[str, Any]) -> Model:
    """Return a model of the same class, with ``changes`` to its constructor's arguments."""
    arguments = {name: getattr(model, name) for name in signature(type(model)).parameters}
    return type(model)(**(arguments | changes))
