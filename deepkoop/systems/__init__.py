"""Systems of ordinary differential equations, and their simulation."""

from deepkoop.systems.catalog import (
    Duffing,
    Linear,
    Quadratic,
    SecondOrder,
    ToggleSwitch,
    VanDerPol,
)
from deepkoop.systems.sampling import Simulation
from deepkoop.systems.simulation import grid_starts, random_starts, simulate
from deepkoop.systems.system import Conjugate, System

__all__ = ["Conjugate", "Simulation", "System", "grid_starts", "random_starts", "simulate"]
__all__ += ["Duffing", "Linear", "Quadratic", "SecondOrder", "ToggleSwitch", "VanDerPol"]
