"""Differentiable means and least squares over a batch that may be split among processes."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, distributed

from deepkoop.numerics.tensors import build_identity

# For features of about unit size. It keeps a Gram matrix invertible and changes little else.
RIDGE = 1e-12

_is_batch_split = ContextVar("is_batch_split", default=False)


@contextmanager
def split_batch(process_count: int) -> Iterator[None]:
    """Make this module's results cover all processes, each of which must make the same calls."""
    token = _is_batch_split.set(process_count > 1)
    try:
        yield
    finally:
        _is_batch_split.reset(token)


class _SumOverProcesses(torch.autograd.Function):
    """The gradients are summed too, so DDP's average of them is that of one process."""

    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        distributed.all_reduce(total := values.clone(memory_format=torch.contiguous_format))
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return _SumOverProcesses.forward(context, gradient)


def divide_sums(total: Tensor, count: Tensor | int) -> Tensor:
    """Return ``total / count``, each summed over the processes; zero for a zero count."""
    divisor = torch.as_tensor(count).to(total)
    if _is_batch_split.get():
        total, divisor = map(_SumOverProcesses.apply, (total, divisor))
    return total / divisor.clamp(min=1)


def compute_gram(values: Tensor, others: Tensor | None = None) -> Tensor:
    """Return the mean of the (sample, feature) rows' outer products, in float64."""
    values = values.double()
    return divide_sums(values.T @ (values if others is None else others.double()), len(values))


def compute_regularized_gram(values: Tensor, ridge: float = RIDGE) -> Tensor:
    """Return ``compute_gram(values)`` plus ``ridge`` times the identity."""
    gram = compute_gram(values)
    return gram + ridge * build_identity(len(gram), gram)


def solve_normal_equations(inputs: Tensor, outputs: Tensor, ridge: float = RIDGE) -> Tensor:
    """Solve ``inputs @ matrix = outputs`` for inputs of about unit size, with a cheap gradient."""
    gram = compute_regularized_gram(inputs, ridge)
    matrix: Tensor = torch.linalg.solve_ex(gram, compute_gram(inputs, outputs)).result
    return matrix


def compute_whitening(values: Tensor, ridge: float = RIDGE) -> Tensor:
    """Return the matrix whose product with (sample, feature) values has orthonormal columns."""
    factor = torch.linalg.cholesky_ex(compute_regularized_gram(values, ridge)).L
    identity = build_identity(len(factor), factor)
    whitening: Tensor = torch.linalg.solve_triangular(factor.T, identity, upper=True)
    return whitening


def prepend_ones(values: Tensor) -> Tensor:
    """Map (..., feature) values to (..., 1 + feature), with the constant first."""
    return torch.nn.functional.pad(values, (1, 0), value=1.0)
