"""Matching of column and variable names, and the names that imply a role."""

import re
from collections.abc import Sequence
from functools import lru_cache
from unicodedata import normalize

TIME_UNIT = r"([mnuμ]?s|m?secs?|(milli)?seconds?|min|minutes?|h|hrs?|hours?|d|days?|yr|years?)"
_UNIT_SUFFIX = rf"((_in)?_{TIME_UNIT})?"
# Each pattern is matched against a whole normalized name.
TIME_NAME = re.compile(rf"(times?|time_?stamp|date|date_?time|elapsed(_time)?){_UNIT_SUFFIX}")
SECONDARY_TIME_NAME = re.compile(rf"t{_UNIT_SUFFIX}|seconds|minutes|hours?|days?|years?")
TRAJECTORY_NAME = re.compile(
    r"(run|traj|trajectory|trial|episode|experiment|series)(_?(id|no|nr|number|index|name))?"
)
COUNTER_NAME = re.compile(r"|unnamed_\d+|index|idx|row|sample|frame|step|time_?step|id")
_BRACKETS = re.compile(r"[(\[]([^()\[\]]*(?:\([^()]*\)[^()\[\]]*)*)[)\]]")


@lru_cache(maxsize=4096)
def normalize_name(name: str) -> str:
    """Return ``name`` without its letter case, unit and punctuation."""
    stem = _BRACKETS.sub(" ", normalize("NFKC", name).casefold()).partition("/")[0]
    return "_".join(re.findall(r"[^\W_]+", stem))


def is_time_name(name: str) -> bool:
    """Return whether ``name`` denotes time. ``T`` and ``t (°C)`` may be temperatures: False."""
    stem = normalize_name(name)
    if stem == "t":
        unit = rf"\W+(?i:{TIME_UNIT}|a\.?u|1|τ|tau|T|steps?|samples?)"
        return bool(re.fullmatch(rf"t({unit})?\W*|T\W+{TIME_UNIT}\W*", normalize("NFKC", name)))
    return bool(TIME_NAME.fullmatch(stem) or SECONDARY_TIME_NAME.fullmatch(stem))


def is_trajectory_name(name: str, *, or_id: bool = False) -> bool:
    """Return whether ``name`` denotes a trajectory label or, with ``or_id``, is ``id``."""
    return bool(TRAJECTORY_NAME.fullmatch(normalize_name(name))) or (or_id and name.lower() == "id")


def find_matches(names: Sequence[str], requested: str) -> list[int]:
    """Return the indices of ``requested``: exact, or else in any letter case and with any unit."""
    if requested in names:
        return [index for index, name in enumerate(names) if name == requested]
    stem, units = normalize_name(requested), _extract_units(requested)
    matches = [index for index, name in enumerate(names) if stem and normalize_name(name) == stem]
    # x[0] is not x[1], and x (m) is not x (mm).
    return [index for index in matches if not units or _extract_units(names[index]) in ([], units)]


def build_natural_key(label: object) -> str:
    """Return a sort key that puts run2 before run10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(30), str(label))


def build_default_names(count: int) -> list[str]:
    """Return x1, x2, ..."""
    return [f"x{index + 1}" for index in range(count)]


def _extract_units(name: str) -> list[str]:
    """Return the bracketed parts of ``name``."""
    return [unit.strip() for unit in _BRACKETS.findall(name.casefold())]
