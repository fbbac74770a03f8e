"""Migrations between format versions. Each maps a dict to a dict, and imports no model class."""

from typing import Any

from deepkoop.serialization.migrations import version_1

# The migration from each version to the next.
MIGRATIONS = {1: version_1.migrate_checkpoint}


def migrate_contents(contents: dict[str, Any]) -> dict[str, Any]:
    """Bring a checkpoint's contents to the current format version."""
    while (version := contents["version"]) in MIGRATIONS:
        contents = MIGRATIONS[version](contents) | {"version": version + 1}
    return contents
