"""Finding which channels are wrapped angles, their ranges, and the arcs that the data leave free.

Every function reads the data one block at a time, so memory-mapped data are never loaded whole.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from numbers import Integral
from typing import Any, Literal, TypeAlias

import numpy as np

from deepkoop.data.angles import Angle, Angles
from deepkoop.exceptions import ArgumentError, format_list
from deepkoop.numerics.tensors import Array
from deepkoop.validation import check_positive

Periods: TypeAlias = Mapping[Any, float | str] | Literal[False] | None
# Returns a new iterator over lists of (time, channel) segments, as ``iterate_blocks`` does.
BlockSource: TypeAlias = Callable[[], Iterator[list[Array]]]

UNIT_PERIODS = {"radians": math.tau, "degrees": 360.0}
# As fractions of the period: how far noise that is added after wrapping may exceed the range, and
# the longest step and the largest second difference of an angle that its sampling resolves.
RANGE_TOLERANCE, MAX_STEP, MAX_SECOND_DIFFERENCE = 0.1, 1 / 3, 1 / 4
# The number of larger steps and second differences that are tolerated for each jump.
MAX_OUTLIERS_PER_JUMP = 0.1
# Fewer steps can be smooth by chance.
MIN_STEP_COUNT = 20
# White noise at the cut crosses it in half of the steps, and an alternating sign in all of them.
MAX_JUMP_FRACTION = 0.75
# The mean second difference at the jumps is at most this multiple of the maximum elsewhere, plus
# this fraction of the longest step for rounding error.
MAX_JUMP_RATIO, ROUNDING_FRACTION = 1.5, 1e-3
# The circle is divided into this many bins, and the cut is moved only into so many empty ones.
BIN_COUNT, MIN_GAP_BINS = 720, 16


def check_periods(periods: object, names: tuple[str, ...]) -> dict[int, float]:
    """Return the period of each column that a user's ``periods`` argument declares."""
    if periods is False:
        return {}
    if not isinstance(periods, Mapping):
        raise ArgumentError(
            '`periods` must map states to periods, such as {"angle": 360}, or be False for no '
            f"angles; got {periods!r}."
        )
    checked = {}
    for key, period in periods.items():
        is_index = isinstance(key, Integral) and not isinstance(key, bool)
        if key not in (range(len(names)) if is_index else names):
            raise ArgumentError(
                f"Each key of `periods` must be one of the states {format_list(names)}, or its "
                f"index; got {key!r}."
            )
        if isinstance(period, str) and period not in UNIT_PERIODS:
            raise ArgumentError(
                f'`periods[{key!r}]` must be a number, "radians" or "degrees"; got {period!r}.'
            )
        value = UNIT_PERIODS[period] if isinstance(period, str) else period
        checked[int(key) if is_index else names.index(key)] = check_positive(
            f"periods[{key!r}]", value
        )
    return checked


def find_angles(get_blocks: BlockSource, periods: dict[int, float] | None) -> Angles:
    """Return the declared angles or, if ``periods`` is None, the recognized ones."""
    if periods == {}:
        return ()
    minima, maxima = _compute_ranges(get_blocks)
    if periods is None:
        periods = {}
        for period in UNIT_PERIODS.values() if len(minima) else ():
            is_candidate = _is_in_range(minima, maxima, -period / 2, period)
            is_candidate |= _is_in_range(minima, maxima, 0.0, period)
            is_candidate &= maxima - minima > (1 - MAX_STEP) * period
            if len(columns := np.flatnonzero(is_candidate)):
                columns = columns[_test_continuity(get_blocks, columns, period)]
                periods |= dict.fromkeys(columns.tolist(), period)
    angles = []
    for index, period in sorted(periods.items()):
        low = _select_range(minima[index], maxima[index], period) if len(minima) else -period / 2
        angles.append(locate_cut(get_blocks, Angle(index, period, low)))
    return tuple(angles)


def locate_cut(get_blocks: BlockSource, angle: Angle) -> Angle:
    """Return ``angle`` with its cut in the middle of the widest arc that no step enters."""
    is_empty, width = ~_find_visited_bins(get_blocks, angle), angle.period / BIN_COUNT
    visited = np.flatnonzero(~is_empty) if not is_empty.all() else np.zeros(1, dtype=int)
    gaps = np.diff(visited, prepend=visited[-1] - BIN_COUNT) - 1
    cut = angle.low + width * float(visited[gaps.argmax()] - gaps.max() / 2)
    return Angle(angle.index, angle.period, angle.low, cut if gaps.max() >= MIN_GAP_BINS else None)


def is_cut_crossed(get_blocks: BlockSource, angle: Angle) -> bool:
    """Whether a step of the data crosses the cut of ``angle``, which was located in other data."""
    if angle.cut is None:
        return False
    steps = (np.diff((x - angle.cut) % angle.period) for x in _iterate_column(get_blocks, angle))
    return any((np.abs(block) > angle.period / 2).any() for block in steps)


def _compute_ranges(get_blocks: BlockSource) -> tuple[Array, Array]:
    """Return each channel's minimum and maximum; empty arrays if the data have no step."""
    minima, maxima = np.zeros(0), np.zeros(0)
    for segments in get_blocks():
        # Reductions along a contiguous axis are many times faster.
        columns = np.ascontiguousarray(np.concatenate(segments).T, dtype=np.float64)
        low, high = columns.min(axis=1), columns.max(axis=1)
        minima = np.minimum(minima, low) if len(minima) else low
        maxima = np.maximum(maxima, high) if len(maxima) else high
    return minima, maxima


def _is_in_range(minima: Array, maxima: Array, low: float, period: float) -> Array:
    margin = RANGE_TOLERANCE * period
    return (minima >= low - margin) & (maxima <= low + period + margin)


def _select_range(minimum: float, maximum: float, period: float) -> float:
    """Return the lower bound of the range of one period that holds a channel's values."""
    if maximum - minimum > (1 + 2 * RANGE_TOLERANCE) * period:  # The data are unwrapped.
        return -period / 2
    excess, low = min((max(x - minimum, maximum - x - period, 0), x) for x in (-period / 2, 0.0))
    if excess <= RANGE_TOLERANCE * period:
        return low
    return float(minimum + maximum - period) / 2


def _test_continuity(get_blocks: BlockSource, columns: Array, period: float) -> Array:
    """Return which columns jump, and are as smooth at the jumps as elsewhere modulo ``period``.

    A map's large steps, a reset and a square wave fail the test, since their jumps differ from the
    period by more than the neighboring steps explain.
    """
    step_count, (jump_counts, outlier_counts, max_steps) = 0, np.zeros((3, len(columns)))
    # One row for first and one for second differences. Trajectories of one step have no second.
    counts, sums, maxima = np.zeros((3, 2, len(columns)))
    for segments in get_blocks():
        steps = np.diff(_join_segments(segments, columns))
        is_jump = np.abs(steps) > period / 2
        steps -= period * np.round(steps / period)
        step_count += sum(map(len, segments)) - len(segments)
        jump_counts += is_jump.sum(axis=1)
        max_steps = np.fmax(max_steps, np.fmax.reduce(np.abs(steps), axis=1))
        masks = is_jump, is_jump[:, 1:] | is_jump[:, :-1]
        for order, limit in enumerate((MAX_STEP, MAX_SECOND_DIFFERENCE)):
            magnitudes, is_at_jump = np.abs(np.diff(steps, order)), masks[order]
            outlier_counts += (magnitudes > limit * period).sum(axis=1)
            is_counted = is_at_jump & ~np.isnan(magnitudes)
            counts[order] += is_counted.sum(axis=1)
            sums[order] += magnitudes.sum(axis=1, where=is_counted)
            others = np.fmax.reduce(magnitudes, axis=1, where=~is_at_jump, initial=0.0)
            maxima[order] = np.maximum(maxima[order], others)
    means, maxima = (np.where(counts[1], x[1], x[0]) for x in (sums / counts.clip(min=1), maxima))
    limits = MAX_JUMP_RATIO * maxima + ROUNDING_FRACTION * max_steps
    is_angle: Array = (jump_counts > 0) & (jump_counts <= MAX_JUMP_FRACTION * step_count)
    is_angle &= outlier_counts <= MAX_OUTLIERS_PER_JUMP * jump_counts
    is_angle &= (means < limits) & (step_count >= MIN_STEP_COUNT)
    return is_angle


def _find_visited_bins(get_blocks: BlockSource, angle: Angle) -> Array:
    """Return which bins of the circle, counted from ``angle.low``, some step passes through."""
    changes = np.zeros(2 * BIN_COUNT + 1)
    for values in _iterate_column(get_blocks, angle):
        bins = np.floor((values - angle.low) * (BIN_COUNT / angle.period))
        steps = (np.diff(bins) + BIN_COUNT // 2) % BIN_COUNT - BIN_COUNT // 2
        is_step = ~np.isnan(steps)
        first = ((bins[:-1] + np.minimum(steps, 0))[is_step] % BIN_COUNT).astype(int)
        last = first + np.abs(steps[is_step]).astype(int)
        changes += np.bincount(first, minlength=len(changes))
        changes -= np.bincount(last + 1, minlength=len(changes))
    return np.asarray(changes.cumsum()[:-1].reshape(2, BIN_COUNT).any(axis=0))


def _iterate_column(get_blocks: BlockSource, angle: Angle) -> Iterator[Array]:
    return (_join_segments(segments, np.array([angle.index]))[0] for segments in get_blocks())


def _join_segments(segments: list[Array], columns: Array) -> Array:
    """Return (column, sample) float64 values, with NaN between consecutive segments."""
    values = np.concatenate(segments).T[columns].astype(np.float64, order="C")
    return np.insert(values, np.cumsum([len(x) for x in segments[:-1]], dtype=int), np.nan, axis=1)
