"""The simulated systems that the groups share."""

import numpy as np

from deepkoop.systems import Duffing, SecondOrder, Simulation, System, ToggleSwitch

_R2 = "(x**2 + y**2)"
_GROWTH, _FREQUENCY = f"-0.5*(1 - {_R2})*(4 - {_R2})/(4 + {_R2}**2)", f"(1 + 0.1*{_R2})"

# Each system, with the bounds of its initial conditions.
SYSTEMS: dict[str, tuple[System, list[list[float]]]] = {
    "toggle": (ToggleSwitch(), [[0, 4]] * 2),
    "second order": (SecondOrder(), [[-3, 3], [-1, 3]]),
    "Duffing": (Duffing(), [[-2, 2]] * 2),
    "four wells": (System({"x": "x - x**3 + 0.2*y", "y": "y - y**3 - 0.2*x"}), [[-2, 2]] * 2),
    "nested": (
        System({"x": f"{_GROWTH}*x - {_FREQUENCY}*y", "y": f"{_GROWTH}*y + {_FREQUENCY}*x"}),
        [[-2.5, 2.5]] * 2,
    ),
    "monostable": (ToggleSwitch(alpha2=0.3), [[0, 4]] * 2),
    "Lorenz": (
        System({"x": "10*(y - x)", "y": "x*(28 - z) - y", "z": "x*y - 8*z/3"}),
        [[-20, 20], [-25, 25], [0, 50]],
    ),
}


def gene_ring(size: int) -> System:
    """Return a ring of ``size`` genes, each repressed by the previous one."""
    return System({f"x{i}": f"1/(1 + x{(i - 1) % size}**3.5) - x{i}/2" for i in range(size)})


def create_simulation(
    system: System, box: list[list[float]], *, long: bool, noise: float = 0.0, dt: float = 0.1
) -> Simulation:
    """Return 81 trajectories of 1,000 steps or 1,000 of 10; ``noise`` scales the half-widths."""
    runs, steps = (81, 1000) if long else (1000, 10)
    return Simulation(system, box, dt, steps, runs, noise=(noise * np.diff(box)[:, 0] / 2).tolist())


def create_case(name: str, *, long: bool, noise: float = 0.0) -> Simulation:
    """Return the simulation of one of ``SYSTEMS``, at its sampling interval."""
    dt = 0.02 if name == "Lorenz" else 0.25 if name == "Duffing" and not long else 0.1
    return create_simulation(*SYSTEMS[name], long=long, noise=noise, dt=dt)
