"""The manual's examples run, its links resolve, and its API page is complete."""

import re
from inspect import getmembers, isclass, isfunction, signature
from operator import attrgetter
from pathlib import Path
from typing import Any

import pytest

import deepkoop as dk

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_resolve(page, tmp_path, monkeypatch):
    text = page.read_text(encoding="utf-8")
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", text)
    assert [target for target in targets if not (page.parent / target).exists()] == []
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(EXAMPLE.findall(text)), str(page), "exec"), {"__name__": "example"})


def test_api_page_lists_every_name_with_its_arguments():
    text = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    cells = " ".join(re.findall(r"^\|([^|]*)\|", text, re.MULTILINE))
    calls = dict(re.findall(r"`([\w.]+)\((.*?)\)`", cells))
    classes = set(re.findall(r"`([A-Z]\w+)`", text))
    assert {name.partition(".")[0] for name in calls} | classes == {*dir(dk), "ValueError"}
    assert calls == {name: ", ".join(signature(attrgetter(name)(dk)).parameters) for name in calls}


def test_public_functions_are_documented_and_typed():
    exported = [getattr(dk, name) for name in dir(dk)]
    for function in filter(isfunction, exported):
        sections = ["Args:", "Example:"] + ["Returns:"] * bool(function.__annotations__["return"])
        missing = [section for section in sections if section not in function.__doc__]
        assert missing == [], function
    methods = [
        method
        for value in filter(isclass, exported)
        for name, method in getmembers(value, isfunction)
        if method.__module__.startswith("deepkoop") and (name == "__call__" or name[0] != "_")
    ]
    functions = [*filter(isfunction, exported), *methods]
    assert [x for x in functions if x.__annotations__.get("return", Any) is Any] == []
