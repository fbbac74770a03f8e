"""``save`` and ``load``: results as checkpoints."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, TypeAlias

from torch import nn

from deepkoop import analytic, basins, matching
from deepkoop.basins.diagram import BifurcationDiagram
from deepkoop.exceptions import CheckpointError, DeepKoopError
from deepkoop.models.dictionaries import Dictionary, DictionaryPair
from deepkoop.models.model import KoopmanModel
from deepkoop.models.network_model import ModelPair
from deepkoop.serialization.codec import TORCH_LAYERS, Encoder, decode_value
from deepkoop.serialization.file import read_checkpoint, write_checkpoint
from deepkoop.serialization.migrations import migrate_contents
from deepkoop.systems import Simulation

SavedResult: TypeAlias = (
    KoopmanModel
    | Dictionary
    | DictionaryPair
    | basins.Basins
    | basins.StitchedModel
    | basins.InvariantSets
    | BifurcationDiagram
    | ModelPair
    | matching.FittedMap
    | matching.Comparison
    | matching.DistanceMatrix
    | analytic.Conjugacy
    | analytic.Eigenfunction
    | analytic.EigenfunctionCheck
    | analytic.Generator
    | analytic.LevelSet
    | analytic.TransverseSet
    | list[analytic.Equilibrium]
)
# A torch module class, or an instance that stands for its own class and those of its submodules.
ModuleClasses: TypeAlias = Sequence[type | nn.Module]


@dataclass(frozen=True)
class Record:
    """A result, with the configuration of the job that produced it.

    Attributes:
        settings: The job's resolved config, as plain values. It is never instantiated.
        simulations: The job's "data" and "target", where those were simulated.
        training: For a dictionary in training, the state that ``resume`` needs.
    """

    result: Any
    settings: dict[str, Any] = field(default_factory=dict)
    simulations: dict[str, Simulation] = field(default_factory=dict)
    training: dict[str, Any] = field(default_factory=dict)


def save(result: object, path: str | os.PathLike[str]) -> None:
    """Write a result to a checkpoint, atomically. It holds no code, and only a sample of the data.

    Args:
        result: A model, a dictionary, or the result of any analysis.
        path: The file. Missing directories are created.

    Raises:
        CheckpointError: If the result holds a Python function, or the file cannot be written.

    Example:
        >>> import tempfile
        >>> import deepkoop as dk
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     dk.save(dk.Monomials(3), f"{directory}/dictionary.ckpt")
    """
    record = result if isinstance(result, Record) else Record(result)
    write_checkpoint(Encoder().encode_fields(vars(record)), path)


def load(path: str | os.PathLike[str], *, classes: ModuleClasses = ()) -> SavedResult:
    """Read a checkpoint of this or any earlier release, without running code from the file.

    Args:
        path: The file.
        classes: Your own dictionary and module classes that it holds. An instance stands for its
            class and those of all its submodules.

    Returns:
        The saved result, on the CPU.

    Raises:
        CheckpointError: If the file is missing, damaged or newer, or needs a class not named.

    Example:
        >>> import tempfile
        >>> import deepkoop as dk
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     dk.save(dk.Monomials(3), f"{directory}/dictionary.ckpt")
        ...     dk.load(f"{directory}/dictionary.ckpt")
        Monomials(degree=3)
    """
    result: SavedResult = load_record(path, classes=classes).result
    return result


def load_record(path: str | os.PathLike[str], *, classes: ModuleClasses = ()) -> Record:
    """Read, migrate and decode a checkpoint. See ``load``."""
    module_classes = dict(TORCH_LAYERS)
    for entry in classes if isinstance(classes, Iterable) else [classes]:
        for item in map(type, entry.modules()) if isinstance(entry, nn.Module) else [entry]:
            if not (isinstance(item, type) and issubclass(item, nn.Module)):
                raise CheckpointError(f"`classes` must list torch module classes; got {entry!r}.")
            module_classes[item.__name__] = item
    contents = read_checkpoint(path)
    try:
        contents = migrate_contents(contents)
        return Record(*(decode_value(contents[x.name], module_classes) for x in fields(Record)))
    except CheckpointError:
        raise
    except (AttributeError, DeepKoopError, LookupError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"{path} is damaged or comes from a newer deepkoop ({error!r}). Use another copy of "
            "the file, or upgrade deepkoop."
        ) from error


def check_storable(value: object) -> None:
    """Raise the ``CheckpointError`` that ``save`` would raise for ``value``, if any."""
    Encoder().encode_value(value)
