"""Diffusions in one-dimensional potentials, with their exact eigenvalues."""

from collections.abc import Callable

import numpy as np
from scipy.linalg import eigh_tridiagonal

GRID_SIZE = 2_000


def compute_exact_rates(
    potential: Callable[[np.ndarray], np.ndarray], sigma: float, radius: float, count: int = 12
) -> np.ndarray:
    """Return the eigenvalues of dx = -V'(x) dt + sigma dW after zero, slowest first.

    The generator is discretized on [-radius, radius] as a reversible jump process, whose symmetric
    form is tridiagonal.
    """
    grid = np.linspace(-radius, radius, GRID_SIZE)
    steps, rate = np.diff(potential(grid)) / sigma**2, sigma**2 / 2 / (grid[1] - grid[0]) ** 2
    diagonal = rate * (np.append(np.exp(-steps), 0) + np.append(0, np.exp(steps)))
    values = eigh_tridiagonal(
        diagonal, np.full(len(steps), -rate), eigvals_only=True, select="i", select_range=(1, count)
    )
    return -values


def compute_double_well(x: np.ndarray) -> np.ndarray:
    return x**4 / 4 - x**2 / 2


def compute_prinz_potential(x: np.ndarray) -> np.ndarray:
    """Return the four-well potential of Prinz et al. (2011), whose sigma is sqrt(2)."""
    barriers = [(0.8, 80, 0.0), (0.2, 80, 0.5), (0.5, 40, -0.5)]
    return 4 * (x**8 + sum(a * np.exp(-b * (x - c) ** 2) for a, b, c in barriers))
