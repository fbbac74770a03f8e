"""Batched integration of Ito equations with independent noise in each state.

The scheme is Platen's explicit one of weak order 2. For constant diffusion it is Heun's method.
"""

import math
from collections.abc import Callable
from itertools import combinations
from typing import Any

import numpy as np
import sympy

from deepkoop.exceptions import SimulationError
from deepkoop.numerics.tensors import Array
from deepkoop.systems.expressions import VectorizedExpressions, compute_symbolic_jacobian
from deepkoop.systems.system import System

# The step size times the RMS, and times the maximum, of the trajectories' local rates. Rates and
# variances have a relative error of about a quarter of the first one's square.
RMS_STEP_RATE, MAX_STEP_RATE = 0.1, 0.3
MIN_SUBSTEPS, MAX_SUBSTEPS = 8, 100_000
# The step size is selected again after at most this many steps, and then at most doubles.
CHUNK_STEPS = 32


class StochasticIntegrator:
    """Advances all trajectories with one step size, which is selected before the noise is drawn.

    Args:
        system: Equations with a diffusion term.
        dt: The sampling interval.
        generator: The source of the noise.
    """

    def __init__(self, system: System, dt: float, generator: np.random.Generator) -> None:
        self._dt, self._generator, self._step = dt, generator, dt / MIN_SUBSTEPS / CHUNK_STEPS
        self._dimension = len(system.names)
        variables = [*system.symbols, *system.control_symbols]
        terms = [*system.expressions, *system.diffusion_expressions]
        self._terms = VectorizedExpressions(variables, terms)
        jacobian = compute_symbolic_jacobian(terms, system.symbols)
        self._jacobian = VectorizedExpressions(variables, list(jacobian))
        self._predictor, self._corrector, self._sign_count = _build_stages(system)

    @np.errstate(all="ignore")
    def fill_samples(self, samples: Array, controls: Array) -> None:
        """Fill (trajectory, time, state) ``samples`` from time 0, under (..., control) inputs."""
        for index in range(samples.shape[1] - 1):
            states, remaining_time = samples[:, index], self._dt
            while remaining_time > 0:
                rates = self._compute_rates(states, controls[:, index])
                rate = max(np.sqrt(np.mean(rates**2)) / RMS_STEP_RATE, rates.max() / MAX_STEP_RATE)
                self._step = min(2 * self._step, 1 / max(rate, MIN_SUBSTEPS / self._dt))
                if self._step * MAX_SUBSTEPS < self._dt:
                    raise self._build_error(samples, int(rates.argmax()), index)
                count = math.ceil(remaining_time / self._step * (1 - 1e-9))
                step = remaining_time / count
                states = self._advance(states, controls[:, index], step, min(count, CHUNK_STEPS))
                remaining_time = step * max(count - CHUNK_STEPS, 0)
                if not np.isfinite(states).all():
                    raise self._build_error(
                        samples, int(np.isfinite(states).all(1).argmin()), index
                    )
            samples[:, index + 1] = states

    def _compute_rates(self, states: Array, controls: Array) -> Array:
        """Return each trajectory's largest local rate, at its state and at two nearby ones."""
        dimension, duration = self._dimension, MIN_SUBSTEPS * self._step
        probes = np.repeat(np.concatenate([states, controls], axis=1)[None], 3, axis=0)
        terms = self._terms(probes[0])
        deviations = terms[:, dimension:] * (2 * duration**0.5)
        probes[1, :, :dimension] += duration * terms[:, :dimension] + deviations
        probes[2, :, :dimension] += duration * terms[:, :dimension] - deviations
        jacobians = self._jacobian(probes).reshape(3, -1, 2, dimension, dimension)
        # The eighth root of the eighth power's norm approximates the spectral radius.
        for _ in range(3):
            jacobians = jacobians @ jacobians
        radii = np.square(jacobians).sum(axis=(3, 4)) ** (1 / 16)
        return np.asarray(np.fmax.reduce(radii[..., 0] + radii[..., 1] ** 2, axis=0, initial=0.0))

    def _advance(self, states: Array, controls: Array, step: float, count: int) -> Array:
        root = step**0.5
        draws = self._generator.normal(0, root, (count, self._dimension, len(states)))
        if self._sign_count:
            signs = self._generator.choice([-step, step], (count, self._sign_count, len(states)))
            draws = np.concatenate([draws, signs], axis=1)
        columns, inputs = states.T, controls.T
        if len(states) == 1:  # Arithmetic on scalars is ten times faster than on arrays.
            columns, inputs, draws = states[0], controls[0], draws[..., 0]
        for draw in draws:
            arguments = (*columns, *inputs, step, root, *draw)
            columns = self._corrector(*arguments, *self._predictor(*arguments))
        return np.array(columns).T.reshape(states.shape)

    def _build_error(self, samples: Array, row: int, index: int) -> SimulationError:
        return SimulationError(
            f"Integration from initial condition {row}, {samples[row, 0].tolist()}, fails after "
            f"time {index * self._dt:.6g}: the trajectory diverges, is too stiff, or the noise "
            "takes it out of the domain. Reduce `diffusion`, or use abs(x) under roots and powers."
        )


def _build_stages(system: System) -> tuple[Callable[..., Any], Callable[..., Any], int]:
    """Return the two stages of a step, as functions of columns, and their number of random signs.

    Both take the states, the controls, the step size, its root, the Wiener increments and the
    signed steps. The second also takes the first one's results, and returns the next states.
    """
    states, diffusions, indices = (
        system.symbols,
        system.diffusion_expressions,
        range(len(system.names)),
    )
    step, root = sympy.Dummy(), sympy.Dummy()
    increments, drifts, predicted = ([sympy.Dummy() for _ in indices] for _ in range(3))
    # An antisymmetric matrix of random signs replaces the Levy areas of coupled noise terms.
    areas = -step * sympy.eye(len(states))
    signs = []
    for i, j in combinations(indices, 2):
        if diffusions[i].has(states[j]) or diffusions[j].has(states[i]):
            signs.append(sympy.Dummy())
            areas[i, j], areas[j, i] = signs[-1], -signs[-1]
    drifted = {x: x + drift * step for x, drift in zip(states, drifts, strict=True)}
    next_states = []
    for j, diffusion in enumerate(diffusions):
        next_drift = system.expressions[j].xreplace(dict(zip(states, predicted, strict=True)))
        value = predicted[j] + (next_drift - drifts[j]) * step / 2
        for i in (i for i in indices if diffusion != 0 and (i == j or diffusion.has(states[i]))):
            center = drifted if i == j else {states[i]: states[i]}
            above, below = (
                diffusion.xreplace(center | {states[i]: center[states[i]] + shift})
                for shift in (diffusions[i] * root, -diffusions[i] * root)
            )
            value += (above + below - 2 * diffusion) * increments[j] / 4
            value += (above - below) * (increments[i] * increments[j] + areas[i, j]) / (4 * root)
        next_states.append(value)
    euler = [
        states[j] + system.expressions[j] * step + diffusions[j] * increments[j] for j in indices
    ]
    arguments = [*states, *system.control_symbols, step, root, *increments, *signs]
    predictor = VectorizedExpressions(arguments, [*system.expressions, *euler])
    corrector = VectorizedExpressions([*arguments, *drifts, *predicted], next_states)
    return predictor.evaluate_columns, corrector.evaluate_columns, len(signs)
