"""Koopman models, basins and changes of coordinates, from trajectories alone.

The public names are listed in ``__init__.pyi`` and load on first use, so importing the package
loads neither torch nor Lightning.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
