"""Random systems, and their attractors computed from the equations, without deepkoop."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from scipy.integrate import solve_ivp
from scipy.spatial import KDTree

# Transients of the slowest systems decay by a factor of 1e-6 in this many time units, or steps.
SETTLING_TIME = 300
# Derivatives by the complex-step method are exact to rounding error.
COMPLEX_STEP = 1e-30
# A state this close to an attractor's points is on it.
ATTRACTOR_DISTANCE = 0.03
MAX_MAP_PERIOD = 4
# Per step. Weaker chaos, and longer periods, cannot be told apart from a few noisy samples.
MIN_LYAPUNOV_EXPONENT = 0.2
FOLD_PARAMETER = 2 / 27**0.5


@dataclass(frozen=True)
class TrueAttractor:
    """An attractor's kind, its (point, state) points, and its rates as `dk.Attractor` has them."""

    kind: str
    points: np.ndarray
    rates: np.ndarray
    period: float | None = None


@dataclass(frozen=True)
class RandomSystem:
    """A vector field or a map, as a function of the separate states, with its sampling bounds."""

    name: str
    function: Callable[..., list]
    bounds: list[list[float]]
    is_discrete: bool = False

    def evaluate_function(self, states: np.ndarray) -> np.ndarray:
        """Return the derivatives, or the next states, of (..., state) states."""
        return np.array(self.function(*states.T)).T

    def compute_jacobian(self, state: np.ndarray) -> np.ndarray:
        perturbed = state + 1j * COMPLEX_STEP * np.eye(len(state))
        return self.evaluate_function(perturbed).imag.T / COMPLEX_STEP

    def draw_states(self, count: int, rng: Generator) -> np.ndarray:
        return rng.uniform(*np.transpose(self.bounds), (count, len(self.bounds)))

    def simulate_states(
        self, initial: np.ndarray, times: np.ndarray, tolerance: float = 1e-11
    ) -> np.ndarray:
        """Return the (trajectory, time, state) states at `times`, which are integers for a map."""
        if self.is_discrete:
            states = [initial]
            for _ in range(int(times[-1])):
                states.append(self.evaluate_function(states[-1]))
            return np.stack(states, axis=1)[:, times.astype(int)]
        solution = solve_ivp(
            lambda _, flat: self.evaluate_function(flat.reshape(initial.shape)).ravel(),
            *((0, times[-1]), initial.ravel(), "DOP853", times),
            rtol=tolerance,
            atol=tolerance,
        )
        return solution.y.reshape(*initial.shape, -1).transpose(0, 2, 1)

    def find_attractors(self, initial: np.ndarray) -> tuple[list[TrueAttractor], np.ndarray] | None:
        """Return the attractors that initial conditions reach, and each one's attractor index.

        None if a trajectory diverges or has not converged.
        """
        with np.errstate(all="ignore"):
            final = self.simulate_states(initial, np.array([SETTLING_TIME]), 1e-6)[:, -1]
        if not (np.abs(final) < 1e3).all():
            return None
        attractors, labels = [], np.full(len(initial), -1)
        while (labels < 0).any():
            state = final[labels < 0][0]
            attractor = (self._identify_orbit if self.is_discrete else self._identify_flow)(state)
            if attractor is None:
                return None
            distance = ATTRACTOR_DISTANCE * (3 if attractor.kind == "other" else 1)
            is_member = (KDTree(attractor.points).query(final)[0] < distance) & (labels < 0)
            if not is_member.any() or (attractor.rates.real >= 0).any():
                return None
            labels[is_member] = len(attractors)
            attractors.append(attractor)
        return attractors, labels

    def _identify_flow(self, state: np.ndarray) -> TrueAttractor | None:
        if np.linalg.norm(self.evaluate_function(state)) < 1e-3:
            for _ in range(8):
                jacobian = self.compute_jacobian(state)
                state = state - np.linalg.solve(jacobian, self.evaluate_function(state))
            return TrueAttractor("point", state[None], np.linalg.eigvals(jacobian) + 0j)
        normal = self.evaluate_function(state)

        def compute_section(_: float, augmented: np.ndarray) -> float:
            return (augmented[:-1] - state) @ normal

        def compute_derivative(_: float, augmented: np.ndarray) -> list:
            return [*self.function(*augmented[:-1]), self.compute_jacobian(augmented[:-1]).trace()]

        # The Floquet exponent of a planar cycle is the mean divergence over one period.
        compute_section.direction, compute_section.terminal = 1, 8
        options = {"events": compute_section, "dense_output": True, "rtol": 1e-11, "atol": 1e-11}
        solution = solve_ivp(compute_derivative, (0, 100), [*state, 0], "DOP853", **options)
        times, crossings = solution.t_events[0], solution.y_events[0]
        if len(state) != 2 or len(times) < 3 or np.ptp(crossings[-2:, :-1], axis=0).max() > 1e-6:
            return None
        period = times[-1] - times[-2]
        points = solution.sol(np.linspace(times[-2], times[-1], 1_000, endpoint=False))[:-1].T
        exponent = (crossings[-1, -1] - crossings[-2, -1]) / period
        return TrueAttractor("cycle", points, np.array([exponent + 0j]), period)

    def _identify_orbit(self, state: np.ndarray) -> TrueAttractor | None:
        orbit = self.simulate_states(state[None], np.arange(3_000))[0]
        for period in range(1, MAX_MAP_PERIOD + 1):
            if np.abs(orbit[-1] - orbit[-1 - period]).max() < 1e-12:
                monodromy = np.eye(len(state))
                for point in orbit[-period:]:
                    monodromy = self.compute_jacobian(point) @ monodromy
                rates = np.log(np.linalg.eigvals(monodromy) + 0j) / period
                if period == 1:
                    return TrueAttractor("point", orbit[-1:], rates)
                return TrueAttractor("cycle", orbit[-period:], rates, period)
        tangent = np.ones(len(state))
        for point in orbit[-500:]:
            tangent = self.compute_jacobian(point) @ tangent
        is_chaotic = np.log(np.abs(tangent).max()) / 500 > MIN_LYAPUNOV_EXPONENT
        return TrueAttractor("other", orbit, np.zeros(0, complex)) if is_chaotic else None


def draw_oscillator(rng: Generator) -> RandomSystem:
    damping, left, barrier, right = rng.uniform([0.3, -1.3, -0.3, 0.7], [1.0, -0.7, 0.3, 1.3])
    return RandomSystem(
        "two-well oscillator",
        lambda x, v: [v, -damping * v - (x - left) * (x - barrier) * (x - right)],
        [[-1.8, 1.8], [-1.2, 1.2]],
    )


def draw_four_wells(rng: Generator) -> RandomSystem:
    a, b, speed = rng.uniform([-0.2, -0.2, 0.4], [0.2, 0.2, 1.0])
    return RandomSystem(
        "four wells",
        lambda x, y: [x - x**3 + a * y, speed * (y - y**3 + b * x)],
        [[-1.8, 1.8]] * 2,
    )


def draw_switch(rng: Generator) -> RandomSystem:
    a, b, decay = rng.uniform([2.2, 2.2, 0.5], [3.2, 3.2, 1.0])
    m, n = rng.integers(2, 5, 2).tolist()
    return RandomSystem(
        "two-gene switch",
        lambda x, y: [a / (1 + y**m) - x, decay * (b / (1 + x**n) - y)],
        [[0, 3.5]] * 2,
    )


def draw_periodic_wells(rng: Generator) -> RandomSystem:
    damping, stiffness, torque = rng.uniform([0.6, 0.02, -0.2], [1.4, 0.1, 0.2])
    return RandomSystem(
        "periodic wells",
        lambda x, v: [v, torque - damping * v - np.sin(2.5 * x) - stiffness * x],
        [[-3, 3], [-1, 1]],
    )


def draw_van_der_pol(rng: Generator) -> RandomSystem:
    mu = rng.uniform(0.3, 1.2)
    return RandomSystem(
        "Van der Pol", lambda x, v: [v, mu * (1 - x**2) * v - x], [[-2.5, 2.5], [-2.5, 2.5]]
    )


def draw_brusselator(rng: Generator) -> RandomSystem:
    b = rng.uniform(2.25, 2.6)
    return RandomSystem(
        "Brusselator",
        lambda x, y: [1 + x**2 * y - (b + 1) * x, b * x - x**2 * y],
        [[0.4, 2.2], [1.0, 3.4]],
    )


def build_radial_system(
    name: str, compute_growth: Callable, radius: float, rng: Generator
) -> RandomSystem:
    """Return a rotation with random shear, whose radial growth rate is a function of r^2."""
    frequency, shear = rng.uniform([1.0, -0.1], [2.0, 0.2])

    def compute_derivative(x, y):
        growth, rotation = compute_growth(x**2 + y**2), frequency + shear * (x**2 + y**2)
        return [growth * x - rotation * y, growth * y + rotation * x]

    return RandomSystem(name, compute_derivative, [[-radius, radius]] * 2)


def draw_nested_cycle(rng: Generator) -> RandomSystem:
    gain, inner = rng.uniform([0.3, 0.8], [0.7, 1.5])
    return build_radial_system(
        "point inside a cycle", lambda s: -gain * (inner - s) * (4 - s) / (4 + s**2), 2.2, rng
    )


def draw_henon_map(rng: Generator) -> RandomSystem:
    # The intervals of a fixed point, of period 2, and of chaos.
    a = rng.uniform(*[(0.1, 0.3), (0.45, 0.85), (1.3, 1.4)][rng.integers(3)])
    return RandomSystem(
        "Henon map", lambda x, y: [1 - a * x**2 + 0.3 * y, x], [[-0.8, 0.8]] * 2, True
    )


def draw_recurrent_map(rng: Generator) -> RandomSystem:
    gain, a, b, leak = rng.uniform([1.4, -0.3, -0.3, 0.3], [2.2, 0.3, 0.3, 0.6])
    other_gain = rng.choice([0.4, 1.8])
    return RandomSystem(
        "recurrent network",
        lambda x, y: [
            x + leak * (np.tanh(gain * x + a * y) - x),
            y + leak * (np.tanh(other_gain * y + b * x) - y),
        ],
        [[-1.5, 1.5]] * 2,
        True,
    )


def draw_delayed_ricker_map(rng: Generator) -> RandomSystem:
    r = rng.uniform(0.5, 0.85)
    return RandomSystem(
        "delayed Ricker map", lambda x, y: [x * np.exp(r * (1 - y)), x], [[0.5, 1.6]] * 2, True
    )


def draw_fold(rng: Generator) -> RandomSystem:
    b, decay = FOLD_PARAMETER + rng.choice([-1, 1]) * rng.uniform(0.02, 0.1), rng.uniform(0.5, 1.5)
    return RandomSystem(
        f"fold at {b - FOLD_PARAMETER:+.3f}",
        lambda x, y: [x - x**3 + b, -decay * y],
        [[-1.8, 1.8]] * 2,
    )


def draw_hopf(rng: Generator) -> RandomSystem:
    mu = rng.choice([-1, 1]) * rng.uniform(0.05, 0.2)
    return build_radial_system(f"Hopf at {mu:+.3f}", lambda s: mu - s, 0.8, rng)


def draw_pitchfork(rng: Generator) -> RandomSystem:
    mu, decay = rng.choice([-1, 1]) * rng.uniform(0.08, 0.25), rng.uniform(0.6, 1.5)
    return RandomSystem(
        f"pitchfork at {mu:+.3f}",
        lambda x, y: [mu * x - x**3, decay * (0.5 * x**2 - y)],
        [[-1, 1]] * 2,
    )


def draw_period_doubling(rng: Generator) -> RandomSystem:
    r = 3 + rng.choice([-1, 1]) * rng.uniform(0.05, 0.15)
    return RandomSystem(
        f"period doubling at {r - 3:+.3f}", lambda x: [r * x * (1 - x)], [[0.1, 0.9]], True
    )


FAMILIES = {
    "wells": (draw_oscillator, draw_four_wells, draw_switch, draw_periodic_wells),
    "cycles": (draw_van_der_pol, draw_brusselator, draw_nested_cycle),
    "discrete": (draw_henon_map, draw_recurrent_map, draw_delayed_ricker_map),
    "bifurcations": (draw_fold, draw_hopf, draw_pitchfork, draw_period_doubling),
}
