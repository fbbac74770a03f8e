"""Importing the modules that register ``singledispatch`` implementations."""

from importlib import import_module
from pkgutil import iter_modules
from types import ModuleType


def import_submodules(package: ModuleType) -> None:
    """Import every module of a package."""
    for module in iter_modules(package.__path__, f"{package.__name__}."):
        import_module(module.name)
