"""Dictionaries: torch modules from (..., state) to (..., feature)."""

from deepkoop.models.dictionaries.base import (
    Concatenated,
    Custom,
    Dictionary,
    DictionaryLike,
    Identity,
    as_dictionary,
)
from deepkoop.models.dictionaries.fourier import Fourier
from deepkoop.models.dictionaries.neural import DictionaryPair, Neural
from deepkoop.models.dictionaries.polynomial import Monomials, Polynomials
from deepkoop.models.dictionaries.radial import RBF, ThinPlate

__all__ = [
    "RBF",
    "Concatenated",
    "Custom",
    "Dictionary",
    "DictionaryLike",
    "DictionaryPair",
    "Fourier",
    "Identity",
    "Monomials",
    "Neural",
    "Polynomials",
    "ThinPlate",
    "as_dictionary",
]
