"""A system given by its equations, and the same system in other coordinates."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from keyword import iskeyword
from numbers import Real

import numpy as np
import sympy
import torch

from deepkoop.exceptions import ArgumentError, SimulationError, format_list
from deepkoop.numerics.newton import invert_function
from deepkoop.numerics.tensors import Array, Points, as_points, as_real_array, compute_std
from deepkoop.systems import expressions as symbolic


class System:
    """A system of differential equations, x' = f(x, u), or dx = f(x, u) dt + g(x, u) dW.

    Args:
        equations: Each state's name, and its time derivative as a formula or a SymPy expression.
        parameters: The values of the other names in the formulas.
        controls: The names of the inputs u, whose values ``simulate`` takes.
        diffusion: The formula of g for each state that has process noise, or one number for all.
            The equation is Ito's, and each state has its own independent Wiener process.

    Attributes:
        names: The names of the states.
        control_names: The names of the controls.
        symbols: The states, as SymPy symbols.
        expressions: Their time derivatives, as SymPy expressions.
        field: The vector field f, which maps (..., state) points to their time derivatives. Any
            controls are further columns of the points.

    Raises:
        ArgumentError: If a name or a formula is invalid, or the vector field is complex.

    Example:
        >>> import deepkoop as dk
        >>> pendulum = dk.System({"x": "v", "v": "-c*v - sin(x)"}, {"c": 0.5})
        >>> pendulum.field([0.0, 2.0]).tolist()
        [2.0, -1.0]
        >>> well = dk.System({"x": "x - x**3 + u"}, controls=["u"], diffusion={"x": 0.5})
    """

    def __init__(
        self,
        equations: Mapping[str, object],
        parameters: Mapping[str, float] | None = None,
        controls: Sequence[str] | None = None,
        diffusion: Mapping[str, object] | float | None = None,
    ) -> None:
        if not isinstance(equations, Mapping) or not equations:
            raise ArgumentError(f"`equations` must map state names to formulas; got {equations!r}.")
        if not isinstance(parameters := {} if parameters is None else parameters, Mapping):
            raise ArgumentError(f"`parameters` must map names to numbers; got {parameters!r}.")
        if not isinstance(controls := () if controls is None else controls, Sequence):
            raise ArgumentError(f"`controls` must list names, such as ['u']; got {controls!r}.")
        self.equations = {str(k): symbolic.format_expression(v) for k, v in equations.items()}
        self.names = tuple(self.equations)
        self.control_names = (controls,) if isinstance(controls, str) else tuple(map(str, controls))
        for name in map(str, [*equations, *parameters, *self.control_names]):
            if not name.isidentifier() or iskeyword(name):
                raise ArgumentError(f"Names must be identifiers and not Python keywords: {name!r}.")
        for name, value in parameters.items():
            if name in self.equations or not isinstance(value, Real):
                raise ArgumentError(f"Parameter {name!r} must be a number, and not also a state.")
        if len(set(self.control_names) - {*self.names, *parameters}) < len(self.control_names):
            raise ArgumentError(
                f"`controls` must be different names, and not states or parameters; got {controls}."
            )
        diffusion = {} if diffusion is None else diffusion
        if isinstance(diffusion, int | float) and not isinstance(diffusion, bool):
            diffusion = dict.fromkeys(self.names, diffusion)
        if not isinstance(diffusion, Mapping) or not set(diffusion) <= set(self.names):
            raise ArgumentError(
                f"`diffusion` must map some of the states {format_list(self.names)} to formulas; "
                f"got {diffusion!r}."
            )
        self.parameters = {name: float(value) for name, value in parameters.items()}
        self.diffusion = {k: symbolic.format_expression(v) for k, v in diffusion.items()}
        self.symbols = symbolic.create_real_symbols(self.names)
        self.control_symbols = symbolic.create_real_symbols(self.control_names)
        self.expressions = [self.parse_formula(formula) for formula in self.equations.values()]
        self.diffusion_expressions = [
            self.parse_formula(self.diffusion[name]) if name in diffusion else sympy.Integer(0)
            for name in self.names
        ]
        if any(x.has(sympy.I) for x in (*self.expressions, *self.diffusion_expressions)):
            raise ArgumentError(
                "`equations` must be real; got complex values. Check the parameters under each "
                "root and logarithm, and write a complex state as two real states."
            )
        self._variables = [*self.symbols, *self.control_symbols]
        self.field = symbolic.VectorizedExpressions(self._variables, self.expressions)

    @property
    def is_stochastic(self) -> bool:
        """Whether some diffusion term is not zero."""
        return any(expression != 0 for expression in self.diffusion_expressions)

    @cached_property
    def _flat_jacobian(self) -> Callable[[Array], Array]:
        jacobian = symbolic.compute_symbolic_jacobian(self.expressions, self.symbols)
        return symbolic.VectorizedExpressions(self._variables, list(jacobian))

    def jacobian(self, points: Array) -> Array:
        """Return the (..., state, state) Jacobians of the vector field at (..., state) points."""
        dimension = len(self.names)
        return self._flat_jacobian(points).reshape(*np.shape(points)[:-1], dimension, dimension)

    def parse_formula(self, formula: str) -> sympy.Expr:
        """Parse a formula in this system's states, controls and parameters."""
        values = {k: symbolic.rationalize_number(v) for k, v in self.parameters.items()}
        values |= {symbol.name: symbol for symbol in (*self.symbols, *self.control_symbols)}
        return symbolic.parse_expression(formula, values)

    def fix_controls(self, values: Points) -> "System":
        """Return the autonomous system in which the controls have these (control,) ``values``."""
        numbers = as_real_array(values, "`values`").ravel().tolist()
        if len(numbers) != len(self.control_names):
            raise ArgumentError(
                f"`values` must have one number for each of {self.control_names}; got {numbers}."
            )
        parameters = self.parameters | dict(zip(self.control_names, numbers, strict=True))
        return System(self.equations, parameters, diffusion=self.diffusion)

    def check_autonomous(self, caller: str) -> None:
        """Raise an ``ArgumentError`` if the system has controls or diffusion."""
        if self.control_names or self.is_stochastic:
            raise ArgumentError(
                f"{caller} needs equations without `controls` or `diffusion`; got {self}. Omit "
                "`diffusion`, and give each control a value in `parameters`."
            )

    def get_arguments(self) -> dict[str, object]:
        """Return the constructor arguments of an equal system."""
        arguments: dict[str, object] = {"equations": self.equations, "parameters": self.parameters}
        return arguments | {"controls": list(self.control_names), "diffusion": self.diffusion}

    def __repr__(self) -> str:
        text = f"System({self.equations}, parameters={self.parameters}"
        text += f", controls={list(self.control_names)}" if self.control_names else ""
        return text + (f", diffusion={self.diffusion})" if self.diffusion else ")")


class Conjugate:
    """A system after an invertible change of coordinates y = h(x): y' = Dh(x) f(x).

    Args:
        system: The original system.
        mapping: Each new state's name, and its formula in the original states.

    Attributes:
        names: The names of the new states.
        forward: The map h, from (..., state) points of the original to the new coordinates.

    Raises:
        ArgumentError: If ``mapping`` does not have one valid formula per state.
    """

    def __init__(self, system: System, mapping: Mapping[str, object]) -> None:
        if len(mapping) != (dimension := len(system.names)):
            raise ArgumentError(f"`mapping` must have {dimension} formulas; got {len(mapping)}.")
        self.mapping = {str(name): str(formula) for name, formula in mapping.items()}
        self.system, self.names = system, tuple(self.mapping)
        expressions = [system.parse_formula(formula) for formula in self.mapping.values()]
        if any(expression.has(*system.control_symbols) for expression in expressions):
            raise ArgumentError(f"`mapping` must not depend on the controls; got {self.mapping}.")
        self.control_names, self.is_stochastic = system.control_names, system.is_stochastic
        self.forward = symbolic.VectorizedExpressions(system.symbols, expressions)
        jacobian = symbolic.compute_symbolic_jacobian(expressions, system.symbols)
        pushforward = list(jacobian @ sympy.Matrix(system.expressions))
        self._pushforward = symbolic.VectorizedExpressions(system.symbols, pushforward)

    def inverse(self, points: Points) -> Array:
        """Map points back to the original coordinates, by Newton's method.

        Args:
            points: Points of shape (..., state) in the new coordinates.

        Returns:
            The preimages, in the same shape.

        Raises:
            SimulationError: If Newton's method does not converge at some point.
        """
        images = as_points(points, len(self.names))
        values = images.reshape(-1, len(self.names))
        preimages, scale = torch.full_like(values, torch.nan), compute_std(values)
        for guesses in (values, torch.ones_like(values)):
            rows = preimages[:, 0].isnan()
            preimages[rows] = invert_function(
                lambda x: torch.tensor(self.forward(x.numpy())), values[rows], guesses[rows], scale
            )
        if indices := np.flatnonzero(preimages[:, 0].isnan()).tolist():
            raise SimulationError(
                f"`mapping` cannot be inverted at points {format_list(indices)}. Choose points in "
                "its range, such as forward(x) for some x."
            )
        return preimages.reshape(images.shape).numpy()

    def field(self, points: Points) -> Array:
        """Return the time derivatives at (..., state) points in the new coordinates."""
        self.system.check_autonomous("Conjugate.field")
        return self._pushforward(self.inverse(points))

    def get_arguments(self) -> dict[str, object]:
        """Return the constructor arguments of an equal system."""
        return {"system": self.system, "mapping": self.mapping}

    def __repr__(self) -> str:
        return f"Conjugate({self.system}, {self.mapping})"
