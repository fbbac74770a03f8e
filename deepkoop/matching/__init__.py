"""Conjugacies between two systems, and their comparison by principal eigenvalues."""

from deepkoop.matching.comparison import Comparison, DistanceMatrix
from deepkoop.matching.fitted_map import FittedMap

__all__ = ["Comparison", "DistanceMatrix", "FittedMap"]
