"""The built-in systems."""

from deepkoop.exceptions import ArgumentError
from deepkoop.numerics.tensors import Points, as_real_array
from deepkoop.systems.system import System
from deepkoop.validation import check_boolean


class ToggleSwitch(System):
    """Two genes that repress each other (the stitching paper's Eq. 6), for non-negative states.

    x1' = alpha1 / (1 + x2^beta) - kappa1 x1, and x2' = alpha2 / (1 + x1^gamma) - kappa2 x2.

    Args:
        alpha1: The maximum production rate of x1.
        alpha2: The maximum production rate of x2.
        beta: The Hill coefficient of the repression of x1.
        gamma: The Hill coefficient of the repression of x2.
        kappa1: The degradation rate of x1.
        kappa2: The degradation rate of x2.
    """

    def __init__(
        self,
        *,
        alpha1: float = 1.0,
        alpha2: float = 1.0,
        beta: float = 3.55,
        gamma: float = 3.53,
        kappa1: float = 0.5,
        kappa2: float = 0.5,
    ) -> None:
        equations = {"x1": "alpha1/(1 + x2**beta) - kappa1*x1"}
        equations["x2"] = "alpha2/(1 + x1**gamma) - kappa2*x2"
        parameters = {"alpha1": alpha1, "alpha2": alpha2, "beta": beta, "gamma": gamma}
        super().__init__(equations, parameters | {"kappa1": kappa1, "kappa2": kappa2})


class SecondOrder(System):
    """Two stable foci on either side of the line x1 = 0 (the stitching paper's Eq. 7)."""

    def __init__(self) -> None:
        super().__init__({"x1": "x1 - x1*x2", "x2": "x1**2 - 2*x2"})


class VanDerPol(System):
    """The Van der Pol oscillator, x'' = mu (1 - x^2) x' - x, which has a stable limit cycle.

    Args:
        mu: The strength of the nonlinear damping.
        reverse: Whether to reverse time, which makes the origin a stable focus.
    """

    def __init__(self, *, mu: float = 1.0, reverse: bool = False) -> None:
        equations = {"x1": "x2", "x2": "mu*(1 - x1**2)*x2 - x1"}
        if check_boolean("reverse", reverse):
            equations = {name: f"-({formula})" for name, formula in equations.items()}
        super().__init__(equations, {"mu": mu})


class Duffing(System):
    """The unforced double-well Duffing oscillator, x'' = -damping x' + x - x^3.

    Args:
        damping: The linear damping coefficient.
    """

    def __init__(self, *, damping: float = 0.5) -> None:
        super().__init__({"x": "v", "v": "-damping*v + x - x**3"}, {"damping": damping})


class Linear(System):
    """The linear system x' = matrix @ x.

    Args:
        matrix: A real matrix of shape (state, state).

    Raises:
        ArgumentError: If ``matrix`` is not square.
    """

    def __init__(self, matrix: Points) -> None:
        array = as_real_array(matrix, "`matrix`")
        if array.ndim != 2 or array.shape[0] != array.shape[1]:
            raise ArgumentError(f"`matrix` must be square; got shape {array.shape}.")
        rows = [[f"{float(a)!r}*x{index + 1}" for index, a in enumerate(row)] for row in array]
        super().__init__({f"x{index + 1}": " + ".join(row) for index, row in enumerate(rows)})


class Quadratic(System):
    """The matching paper's Example 3.

    Args:
        a1: The continuous-time eigenvalue of the eigenfunction g1 = x1 - x2^2.
        a2: The continuous-time eigenvalue of the eigenfunction g2 = x2 - g1^2.
    """

    def __init__(self, *, a1: float = -1.0, a2: float = -0.7) -> None:
        g1 = "(x1 - x2**2)"
        dx2 = f"(2*a1*{g1}**2 + a2*(x2 - {g1}**2))"
        super().__init__({"x1": f"a1*{g1} + 2*x2*{dx2}", "x2": dx2}, {"a1": a1, "a2": a2})
