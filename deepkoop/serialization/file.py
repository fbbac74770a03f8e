"""The checkpoint file: plain values and tensors under a version number, written atomically."""

import os
import uuid
import zlib
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import torch
from torch.utils.serialization import config as torch_config

from deepkoop.exceptions import ArgumentError, CheckpointError

FORMAT = "deepkoop"
VERSION = 2


def write_checkpoint(contents: dict[str, Any], path: str | os.PathLike[str]) -> None:
    """Write a temporary file and rename it, so that a failure leaves any existing file intact."""
    path, buffer = _resolve_path(path), BytesIO()
    with torch_config.patch("save.compute_crc32", True):  # type: ignore[attr-defined]
        torch.save({"format": FORMAT, "version": VERSION, **contents}, buffer)
    prefix = f".{zlib.crc32(os.fsencode(path.name)):08x}-"
    temporary = path.parent / f"{prefix}{uuid.uuid4().hex}.partial"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            # A concurrent save to this path may remove the temporary file, which is then rewritten.
            while not _write_and_rename(buffer, temporary, path):
                continue
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise CheckpointError(
            f"Cannot write {path}: {error.strerror}. Free some space or choose another path; "
            "any existing file there is unchanged."
        ) from error
    for orphan in path.parent.glob(f"{prefix}*.partial"):  # Left by a process that was killed.
        with suppress(OSError):
            orphan.unlink()


def _resolve_path(path: object) -> Path:
    """Expand a leading ``~``. Unlike ``Path.expanduser``, this accepts a name like ``~a.ckpt``."""
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"`path` must be a file name or a Path; got {type(path).__name__}.")
    return Path(os.path.expanduser(path))  # noqa: PTH111


def _write_and_rename(buffer: BytesIO, temporary: Path, path: Path) -> bool:
    with temporary.open("wb") as file:
        file.write(buffer.getbuffer())
        file.flush()
        os.fsync(file.fileno())
    with suppress(FileNotFoundError):
        temporary.replace(path)
        return True
    return False


def read_checkpoint(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return a checkpoint's contents, verified by their checksums, without running stored code."""
    path = _resolve_path(path)
    if not path.is_file():
        raise CheckpointError(f"There is no checkpoint file at {path}. Check the path.")
    message = f"{path} is damaged or is not a deepkoop checkpoint. Use a .ckpt that deepkoop wrote."
    try:
        # torch ignores the archive's checksums, so it is given only what zipfile has verified.
        verified = BytesIO()
        with ZipFile(path) as archive, ZipFile(verified, "w") as copy:
            for name in archive.namelist():
                copy.writestr(name, archive.read(name))
        verified.seek(0)
        contents = torch.load(verified, map_location="cpu", weights_only=True)
    except PermissionError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from error
    except Exception as error:  # The exception type depends on which bytes are damaged.
        raise CheckpointError(message) from error
    if not isinstance(contents, dict) or contents.get("format") != FORMAT:
        raise CheckpointError(message)
    if contents.get("version") not in range(1, VERSION + 1):
        raise CheckpointError(
            f"{path} has format version {contents.get('version')}, and this deepkoop reads "
            f"versions 1 to {VERSION}. Upgrade deepkoop."
        )
    return contents
