"""Eigenfunctions and maps from known equations, against the matching paper's worked examples."""

from collections.abc import Callable, Iterator

import numpy as np
import sympy

import deepkoop as dk
from benchmarks.table import BenchmarkOptions, Row, time_call
from deepkoop.analytic import Conjugacy
from deepkoop.numerics.tensors import Points
from deepkoop.systems import Linear, Quadratic, VanDerPol, grid_starts, random_starts
from deepkoop.tasks.linearize import compute_scaled_error
from deepkoop.tasks.rectify import compute_field_error

BLOWUP, QUADRATIC = dk.System({"x": "x**2"}), Quadratic(a1=-1, a2=-0.7)
DIAGONAL, UNSTABLE_NODE = Linear([[-1, 0], [0, -0.7]]), dk.System({"x": "x", "y": "2*y"})
FACTORS = ["x1 - x2**2", "x2 - (x1 - x2**2)**2"]
# The eigenfunction at mu = 0.5, from an integration in 32 digits.
REFERENCE_VALUES = {
    (0.5, 0): 0.516802204368 + 0.023945341684j,
    (0, 0.5): -0.134855871236 + 0.497610219623j,
    (1, 0.5): 0.950840691982 + 0.751559524666j,
    (0.3, -0.2): 0.360575280352 - 0.191564006961j,
}
# Systems in neither paper, each with a box that contains no equilibrium.
EXTRA_SYSTEMS = {
    "pendulum": (dk.System({"x": "v", "v": "-v/2 - sin(x)"}), [[0.8, 1.8], [-0.5, 0.5]]),
    "3-D": (
        dk.System({"x": "-x/2 + y + y*z", "y": "-x - y/2 + sin(x*z)", "z": "-0.7*z + x**2"}),
        [[0.3, 0.6]] * 3,
    ),
}


def generate_rows(options: BenchmarkOptions) -> Iterator[Row]:
    for name, example in EXAMPLES.items():
        if options.is_selected(name):
            yield Row(name, "error at the reference points", [example()], "1e-09", ".1e")
    for name, group in GROUPS.items():
        if options.is_selected(name):
            yield from group(name, options.seeds)


def _compute_max_error(actual: Points, expected: Points) -> float:
    return float(np.abs(np.ravel(actual) - np.ravel(expected)).max())


def _build_stack(system: dk.System, formulas: list[str]) -> list:
    return [dk.eigenfunction(system, formula) for formula in formulas]


def _match_blowup(field: str) -> Conjugacy:
    target = dk.System({"y": field})
    return dk.match_eigenfunctions(*(dk.integrating_factor(side, 1) for side in (BLOWUP, target)))


def _match_flow_box(system: dk.System, formulas: list[str]) -> Conjugacy:
    targets = _build_stack(dk.System({"y1": 1, "y2": 0}), ["exp(-y1 + y2)", "exp(-0.7*y1 + y2)"])
    return dk.match_eigenfunctions(_build_stack(system, formulas), targets)


def _measure_example_3() -> float:
    h = dk.match_eigenfunctions(
        _build_stack(QUADRATIC, FACTORS), _build_stack(DIAGONAL, ["x1", "x2"])
    )
    flowed = h.inverse(h([0.5, 0.3]) * np.exp([-1, -0.7]))
    return _compute_max_error(
        [h([0.5, 0.3]), flowed], [0.41, 0.1319, 0.158618538544, 0.088249462682]
    )


def _measure_example_4() -> float:
    h = _match_flow_box(DIAGONAL, ["x1", "x2"])
    actual = [h([2, 3]), dk.compose(dk.linearize(QUADRATIC), h)([0.5, 0.3])]
    return _compute_max_error(
        actual, [1.351550360361, 2.044697540920, -3.780376999917, -4.671975119201]
    )


def _measure_appendix_b21() -> float:
    corrected = dk.characteristics(dk.System({"x": "y", "y": "2*y**2/x"}), 1, on="x = y")
    printed = dk.characteristics(dk.System({"x": "y", "y": "y**2/x"}), 1, on="x = 1")
    return _compute_max_error(
        [corrected([1, 2]), printed([2, 4])], [1.648721270700, 1.414213562373]
    )


def _measure_appendix_b22() -> float:
    curve = dk.transverse_set(UNSTABLE_NODE, "x**2 + abs(y) = 1")
    actual = [curve.time([0.6, 0.8]), *curve.foot([0.6, 0.8])]
    return _compute_max_error(actual, [0.07421000255914, 0.5570860145312, 0.6896551724138])


def _measure_appendix_c() -> float:
    h = dk.match_eigenfunctions(
        _build_stack(UNSTABLE_NODE, ["x", "y + x**2"]), _build_stack(UNSTABLE_NODE, ["x", "y"])
    )
    return _compute_max_error(h([0.6, 0.8]), [0.6, 1.16])


def _generate_exact_rows(name: str, _: range) -> Iterator[Row]:
    swap, split = Linear([[0, 1], [1, 0]]), Linear([[1, 0], [0, -1]])
    for case, source, target, pins, degree, formulas in (
        ("Example 5", swap, split, ([1, 2], [3, -1]), 1, ["x1 + x2", "x1 - x2"]),
        ("Example 6", QUADRATIC, DIAGONAL, ([2, 2], [-2, -2]), 4, FACTORS),
    ):
        h = dk.match_equations(source, target, pins=pins, degree=degree)
        is_equal = h.expressions == [sympy.expand(source.parse_formula(text)) for text in formulas]
        yield Row(case, name, [float(is_equal)], "always", ".0%")


def _generate_example_6_rows(name: str, seeds: range) -> Iterator[Row]:
    box, truth, errors = [[-1, 1]] * 2, dk.conjugacy(QUADRATIC, DIAGONAL, FACTORS), []
    for seed in seeds:
        a, b = (
            dk.simulate(system, random_starts(box, 2000, seed=3 * seed + side), dt=0.1, steps=1)
            for side, system in enumerate((QUADRATIC, DIAGONAL))
        )
        options = {"dictionary": dk.Monomials(4), "method": "full_spectrum", "seed": seed}
        h = dk.match(a, b, pins=([2, 2], [-2, -2]), **options)
        points = random_starts(box, 1000, seed=3 * seed + 2)
        errors.append(float(np.nanmax(np.abs(h.images(points) - truth(points)))))
    yield Row(name, "largest error of h, where both data sets lie", errors, "1e-08", ".1e")


def _generate_rectification_rows(name: str, seeds: range) -> Iterator[Row]:
    linear = dk.linearize(QUADRATIC)
    routes = {
        "directly, by eigenfunctions": _match_flow_box(QUADRATIC, FACTORS),
        "directly, by characteristics": dk.rectify(QUADRATIC, [0.5, 0.3], method="characteristics"),
        "by composition": dk.compose(linear, dk.rectify(linear.target)),
    }
    point_sets = [linear.inverse(random_starts([[0.05, 1]] * 2, 1000, seed=seed)) for seed in seeds]
    for route, h in routes.items():
        errors = [compute_field_error(h, QUADRATIC, points) for points in point_sets]
        yield Row(name, f"largest error of Dh F, {route}", errors, "1e-08", ".1e")


def _generate_van_der_pol_rows(name: str, seeds: range) -> Iterator[Row]:
    g = dk.laplace_average(VanDerPol(mu=0.5, reverse=True))
    error = _compute_max_error(g(list(REFERENCE_VALUES)), list(REFERENCE_VALUES.values()))
    yield Row(name, "error at the reference points", [error], "1e-09", ".1e")
    closures = [dk.level_set(g, start).closure for start in ([0.5, 0], [1, 0.5])]
    yield Row(name, "closure of a level set", closures, "1e-08", ".1e")
    for half_width, region in ((1.0, "inside the cycle"), (2.5, "half of it outside")):
        grid = grid_starts([[-half_width, half_width]] * 2, 200)
        seconds = [time_call(lambda x=grid: g.compute_values(x))[1] for _ in range(3)]
        yield Row(name, f"seconds for a 200 x 200 grid, {region}", seconds, "10", ".1f")
    system, box, errors = VanDerPol(reverse=True), [[-0.5, 0.5]] * 2, []
    for seed in seeds:
        data = dk.simulate(system, random_starts(box, 500, seed=seed), dt=0.1, steps=20)
        errors.append(
            compute_scaled_error(dk.linearize(data, seed=seed), system, grid_starts(box, 50))
        )
    yield Row(name, "largest error of the fit to data, up to scale", errors, "1e-05", ".1e")


def _generate_extra_system_rows(_: str, seeds: range) -> Iterator[Row]:
    """Map simulated trajectories, which tests each map independently of the code that built it."""
    for name, (system, box) in EXTRA_SYSTEMS.items():
        center = np.mean(box, axis=1)
        maps = {
            "linearize": dk.linearize(system),
            "rectify, by characteristics": dk.rectify(system, center),
            "rectify, by eigenfunctions": dk.rectify(system, center, method="eigenfunctions"),
        }
        for route, h in maps.items():
            errors = [
                _compute_trajectory_error(h, random_starts(box, 100, seed=seed)) for seed in seeds
            ]
            yield Row(
                name, f"{route}: largest error along trajectories and back", errors, "", ".1e"
            )


def _compute_trajectory_error(h: Conjugacy, points: np.ndarray) -> float:
    states = np.stack(dk.simulate(h.source, points, dt=0.1, steps=3).runs)
    expected = np.stack(dk.simulate(h.target, h(points), dt=0.1, steps=3).runs)
    return max(
        _compute_max_error(h(states), expected), _compute_max_error(h.inverse(expected), states)
    )


def _generate_timeout_rows(name: str, _: range) -> Iterator[Row]:
    system = dk.System({"x": "1/(1 + x**3.55) - x/2 + sin(x)/9"})
    seconds = time_call(lambda: dk.integrating_factor(system, 1, box=[0, 3]))[1]
    yield Row(name, "seconds to a numerical result", [seconds], "bounded", ".1f")


EXAMPLES: dict[str, Callable[[], float]] = {
    "Example 1": lambda: _compute_max_error(
        _match_blowup("y")([[0.5], [2], [-1]]), [0.1353352832366, 0.6065306597126, 2.718281828459]
    ),
    "Example 2": lambda: _compute_max_error(_match_blowup("1")([2]), -0.5),
    "Example 3": _measure_example_3,
    "Example 4": _measure_example_4,
    "Appendix B.2.1": _measure_appendix_b21,
    "Appendix B.2.2": _measure_appendix_b22,
    "Appendix C": _measure_appendix_c,
}
GROUPS: dict[str, Callable[[str, range], Iterator[Row]]] = {
    "h is exact, as expressions": _generate_exact_rows,
    "Example 6 from data": _generate_example_6_rows,
    "quadratic system rectified": _generate_rectification_rows,
    "Van der Pol eigenfunction": _generate_van_der_pol_rows,
    "pendulum and 3-D": _generate_extra_system_rows,
    "integral that SymPy cannot do": _generate_timeout_rows,
}
