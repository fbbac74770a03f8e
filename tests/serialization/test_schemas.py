"""The schema registry is the file format, so every change to it must be deliberate."""

import re
from inspect import signature
from pathlib import Path

import pytest
import torch

from deepkoop.serialization.migrations import migrate_contents
from deepkoop.serialization.schemas import SCHEMAS

CHECKPOINTS = Path(__file__).parents[1] / "checkpoints"


def test_tags_and_fields_match_committed_list():
    lines = [f"{schema.tag}: {' '.join(schema.attribute_names)}" for schema in SCHEMAS]
    assert lines == (CHECKPOINTS / "schemas.txt").read_text(encoding="utf-8").splitlines()


@pytest.mark.parametrize("schema", SCHEMAS, ids=lambda schema: schema.tag)
def test_schema_lists_every_constructor_argument(schema):
    assert list(schema.attribute_names.values()) == list(signature(schema.stored_class).parameters)


def test_every_schema_has_frozen_example():
    paths = CHECKPOINTS.glob("*/*.ckpt")
    contents = repr([migrate_contents(torch.load(path, weights_only=True)) for path in paths])
    assert set(re.findall(r"'type': '(\w+)'", contents)) == {schema.tag for schema in SCHEMAS}
