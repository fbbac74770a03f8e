"""Attractors, their basins, one operator per basin, and active learning of basins."""

from deepkoop.basins.attractor import Attractor, Saddle
from deepkoop.basins.result import Basins
from deepkoop.basins.spectral import InvariantSets
from deepkoop.basins.stitched import StitchedModel

__all__ = ["Attractor", "Basins", "InvariantSets", "Saddle", "StitchedModel"]
