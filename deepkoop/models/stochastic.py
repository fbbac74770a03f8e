"""The Koopman model of a system with process noise."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from deepkoop.models.calibration import CalibrationWindows
from deepkoop.models.embedding import StateEmbedding
from deepkoop.models.expansion import FlowMap
from deepkoop.models.model import KoopmanModel
from deepkoop.models.operators import KoopmanOperator
from deepkoop.models.outputs import ValidationResult
from deepkoop.models.spectrum import Spectrum
from deepkoop.numerics.tensors import Array


@dataclass(frozen=True, repr=False)
class StochasticSpectrum(Spectrum):
    """A spectrum with the constant first and the other modes slowest first, trusted or not.

    Its residuals include the process noise, so they say nothing about trust. No mode is principal.
    """

    def get_leading_indices(self) -> Array:
        """Return one index per conjugate pair, slowest first."""
        return np.flatnonzero(self.multipliers.imag >= 0)

    def format_status(self, index: int) -> str:
        """Return "invariant", "trusted" or "not trusted" for a mode."""
        return ("trusted" if index else "invariant") if self.trusted[index] else "not trusted"


@dataclass(frozen=True)
class SlowSubspace:
    """The operator on the span of its slowest eigenfunctions, the constant among them.

    Attributes:
        weights: (feature, function) on the CPU. The functions are orthonormal over the data.
        matrix: (function, function) advances them by one step.
        replicates: (replicate, function, function) matrices one standard error from ``matrix``.
    """

    weights: Tensor
    matrix: Tensor
    replicates: Tensor


@dataclass(frozen=True)
class LagAnalysis:
    """How the slow modes depend on the lag. The modes follow the constant in the spectrum's order.

    Attributes:
        lag: The selected lag, in steps: from the instruments to the later sample of a pair.
        lags: (lag,) those that were tried. Lag 1 is plain least squares.
        rates: (lag, mode) the continuous-time eigenvalues; NaN where a mode has decayed.
        rate_errors: (lag, mode) their standard errors.
        horizons: (horizon,) the numbers of steps of the Chapman-Kolmogorov test.
        correlations: (horizon, mode) the measured factor by which each eigenfunction's expectation
            changes over that many steps. A Markov model predicts ``multiplier ** horizon``.
        correlation_errors: (horizon, mode) their standard errors.
    """

    lag: int
    lags: Array
    rates: Array
    rate_errors: Array
    horizons: Array
    correlations: Array
    correlation_errors: Array


class StochasticModel(KoopmanModel):
    """A model whose operator gives conditional expectations. ``fit`` returns one for process noise.

    ``predict`` is the conditional mean, and ``flow_map`` is that of one step. The spectrum is
    sorted slowest first, and has ``rate_errors``. The other arguments are ``KoopmanModel``'s.

    Args:
        slow_subspace: The operator on its slowest modes, with its uncertainty.
        lag_analysis: The implied timescales and the Chapman-Kolmogorov test.

    Example:
        >>> import numpy as np
        >>> from scipy.signal import lfilter
        >>> import deepkoop as dk
        >>> x = lfilter([1], [1, -0.8], np.random.default_rng(0).normal(size=5000))
        >>> model = dk.fit(dk.Trajectories(x, dt=1.0))
        >>> model.process_noise.round(1), model.spectrum.multipliers[:2].real.round(1)
        (array([1.]), array([1. , 0.8]))
    """

    def __init__(
        self,
        embedding: StateEmbedding,
        flow_map: FlowMap,
        koopman_operator: KoopmanOperator,
        spectrum: Spectrum,
        support_points: Tensor,
        ridge: float,
        noise: Array | None,
        validation: ValidationResult | None,
        fold_flow_maps: FlowMap | None,
        process_noise: Array,
        calibration: CalibrationWindows | None,
        slow_subspace: SlowSubspace,
        lag_analysis: LagAnalysis,
    ) -> None:
        parts = embedding, flow_map, koopman_operator, spectrum, support_points, ridge
        super().__init__(*parts, noise, validation, fold_flow_maps, prefers_linear=True)
        self.process_noise, self.calibration = process_noise, calibration
        self.slow_subspace, self.lag_analysis = slow_subspace, lag_analysis
