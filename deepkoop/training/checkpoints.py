"""Lightning's checkpoints as deepkoop's: atomic, free of code, and opened by ``load``.

Lightning asks the module for a checkpoint's contents, so this is the one module that imports a
higher layer.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch.nn.parameter import is_lazy

from deepkoop.exceptions import ArgumentError
from deepkoop.serialization.codec import Encoder, decode_value
from deepkoop.serialization.file import FORMAT, VERSION, read_checkpoint, write_checkpoint
from deepkoop.serialization.records import Record


class AtomicCheckpointIO(TorchCheckpointIO):
    """Replaces a local file atomically, and loads it with checksums and without running code."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        if "://" in str(path):
            return super().save_checkpoint(checkpoint, path, storage_options)
        return write_checkpoint(checkpoint, path)

    def load_checkpoint(self, path: Any, *arguments: Any, **keywords: Any) -> dict[str, Any]:
        if "://" in str(path):
            return super().load_checkpoint(path, *arguments, **keywords)
        return read_checkpoint(path)


def check_resumable(path: Path, name: str) -> None:
    """Require the argument called ``name`` to be a checkpoint that holds a training's state."""
    if "optimizer_states" not in read_checkpoint(path):
        raise ArgumentError(
            f"`{name}` must be a training checkpoint, such as checkpoints/last.ckpt; {path} has no "
            "optimizer state."
        )


def check_weights(stored: Mapping[str, Any], expected: Mapping[str, Any]) -> None:
    """Require a checkpoint's ``state_dict`` to have the names and the shapes of the module's."""
    for name in sorted({*stored, *expected} - {"_extra_state"}):
        if name in stored and name in expected and is_lazy(expected[name]):
            continue
        shapes = [
            tuple(getattr(x[name], "shape", ())) if name in x else None for x in (stored, expected)
        ]
        if shapes[0] != shapes[1]:
            raise ArgumentError(
                f"The checkpoint is of other parts: the shape of {name} is {shapes[0]} there, and "
                f"{shapes[1]} in this model. Resume with the original settings."
            )


def encode_record(result: object, fields: dict[str, Any]) -> dict[str, Any]:
    """Return the entries that make a checkpoint hold ``result``, with a ``Record``'s ``fields``."""
    contents = Encoder().encode_fields(vars(Record(result, **fields)))
    return {"format": FORMAT, "version": VERSION, **contents}


def encode_analyses(analyses: object) -> Any:
    """Return deepkoop's own values as plain ones."""
    return Encoder().encode_value(analyses)


def decode_analyses(value: Any) -> Any:
    """Invert ``encode_analyses``."""
    return decode_value(value, {})
