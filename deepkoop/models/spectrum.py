"""An operator's eigenvalues and modes, each with the evidence that the data give for it."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from deepkoop.numerics.tensors import Array

# Smaller residuals and differences of modulus are rounding error.
ROUNDING_TOLERANCE = 1e-9
# Spurious growth by a smaller factor, over a trajectory or a forecast, gives no warning.
MAX_SPURIOUS_GROWTH = 10.0
# The data show a growth per step that exceeds the residual by this factor, trusted or not.
RESOLVED_GROWTH_RATIO = 10.0


def compute_step_change(multipliers: Tensor) -> Tensor:
    """Return the error of each discrete-time eigenvalue that changes its rate by about 100%."""
    return torch.minimum((1 - multipliers).abs(), multipliers.abs())


@dataclass(frozen=True)
class Spectrum:
    """An operator's eigenpairs.

    The trusted eigenvalues at one and the principal ones come first, then their harmonics, each
    group by decreasing modulus. The untrusted ones follow, by increasing relative error.

    Attributes:
        multipliers: (mode,) the complex discrete-time eigenvalues.
        residuals: (mode,) the RMS over the data of ``g(x_next) - multiplier * g(x)``, for the
            eigenfunction ``g`` of unit RMS (residual DMD; Colbrook and Townsend, 2024). Infinite
            where the data are too few to test anything.
        trusted: (mode,) whether the data show it to be an eigenvalue of the system.
        shares: (mode,) the fraction of the variance that each explains, with its conjugate.
        modes: (mode, channel) the Koopman modes: ``eigenfunctions(x) @ modes`` reconstructs ``x``.
        vectors: (feature, mode) on the CPU. ``lift(x) @ vectors`` are the eigenfunctions.
        dt: The time step.
        principal: (mode,) whether it is trusted and a principal eigenvalue: neither one nor a
            product of others. All false in a checkpoint of deepkoop 0.1.
        rate_errors: (mode,) the standard error of each rate, per unit time; NaN if unknown.
    """

    multipliers: Array
    residuals: Array
    trusted: Array
    shares: Array
    modes: Array
    vectors: Tensor
    dt: float
    principal: Array = field(default_factory=lambda: np.zeros(0, dtype=bool))
    rate_errors: Array = field(default_factory=lambda: np.zeros(0))

    def __post_init__(self) -> None:
        if not len(self.principal):
            object.__setattr__(self, "principal", np.zeros_like(self.trusted))
        if not len(self.rate_errors):
            object.__setattr__(self, "rate_errors", np.full(len(self.trusted), np.nan))

    @property
    def rates(self) -> Array:
        """(mode,) the continuous-time eigenvalues, ``log(multiplier) / dt``."""
        with np.errstate(divide="ignore"):
            decay = np.log(np.abs(self.multipliers)) / self.dt
        # Adding zero turns an imaginary part of -0 into 0, so a negative multiplier gives +pi.
        rates: Array = decay + 1j * np.angle(self.multipliers + 0j) / self.dt
        return rates

    @property
    def frequencies(self) -> Array:
        """(mode,) in cycles per unit time, never negative."""
        frequencies: Array = np.abs(self.rates.imag) / (2 * np.pi)
        return frequencies

    def unit_multipliers(self, tolerance: float = 1e-3) -> Array:
        """Return the indices of the discrete-time eigenvalues within ``tolerance`` of one."""
        return np.flatnonzero(np.abs(self.multipliers - 1) <= tolerance)

    @property
    def spurious_growth(self) -> float:
        """The largest modulus above one that the data do not support; otherwise one."""
        moduli = np.abs(self.multipliers)
        is_supported = (
            moduli - 1 > np.where(self.trusted, 1, RESOLVED_GROWTH_RATIO) * self.residuals
        )
        return float(moduli[~is_supported].max(initial=1.0))

    def has_spurious_growth(self, steps: int) -> bool:
        """Whether a mode that the data do not support grows tenfold within ``steps``."""
        return steps * math.log(self.spurious_growth) > math.log(MAX_SPURIOUS_GROWTH)

    def get_leading_indices(self) -> Array:
        """Return one index per conjugate pair: principal, other trusted, and untrusted modes.

        The first two groups are each sorted by explained variance.
        """
        order = np.lexsort([np.where(self.trusted, -self.shares.round(6), 1.0), ~self.principal])
        indices: Array = order[self.multipliers.imag[order] >= 0]
        return indices

    def __len__(self) -> int:
        return len(self.multipliers)

    def __repr__(self) -> str:
        return self.format_table()

    def format_mode(self, index: int) -> str:
        """Return a mode's continuous-time eigenvalue as text, with its conjugate."""
        rate = self.rates[index]
        decay = 0.0 if abs(rate.real * self.dt) < ROUNDING_TOLERANCE else rate.real
        return f"{decay:.5g}" + (f" +/- {abs(rate.imag):.5g}i" if rate.imag else "")

    def format_status(self, index: int) -> str:
        """Return "principal", "harmonic", "invariant", "trusted" or "not trusted" for a mode."""
        if not self.trusted[index]:
            return "not trusted"
        if self.principal[index]:
            return "principal"
        if abs(self.multipliers[index] - 1) <= self.residuals[index] + ROUNDING_TOLERANCE:
            return "invariant"
        return "harmonic" if self.principal.any() else "trusted"

    def format_table(self, max_rows: int = 8) -> str:
        """Return the leading modes as text, one conjugate pair per line."""
        lines = [
            f"{len(self)} modes, {self.trusted.sum()} trusted, {self.principal.sum()} principal"
        ]
        has_errors = bool(np.isfinite(self.rate_errors).any())
        header = f"{'eigenvalue (rate)':>26}" + f"{'error':>10}" * has_errors
        lines.append(f"{header}{'frequency':>11}{'variance':>10}{'residual':>10}")
        for i in self.get_leading_indices()[:max_rows]:
            rate = f"{self.format_mode(i):>26}" + f"{self.rate_errors[i]:>10.2g}" * has_errors
            lines.append(
                f"{rate}{self.frequencies[i]:>11.5g}{self.shares[i]:>10.1%}"
                f"{self.residuals[i]:>10.1e}  {self.format_status(i)}"
            )
        return "\n".join(lines)
