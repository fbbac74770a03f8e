"""Where a function holds, as (kind, text) clauses that are formatted for display."""

from typing import TypeAlias

Domain: TypeAlias = tuple[tuple[str, str], ...]

CLAUSE_FORMATS = {
    "region": "{}",  # A set, with its preposition: "in the basin of (0, 0)".
    "condition": "where {}",  # Inequalities: "x > 0".
    "note": "{}",  # A remark that reads the same in any coordinates.
    "image_region": "where its image lies {}",
    "image_condition": "where its image has {}",
    "intermediate_condition": "where, in intermediate coordinates, {}",
}


def describe_region(text: str) -> Domain:
    """Return the domain that consists of one region."""
    return (("region", text),)


def pull_back_domain(domain: Domain, *, is_final: bool = True) -> Domain:
    """Describe the points that map into ``domain``, at the final stage or an intermediate one."""
    condition = "image_condition" if is_final else "intermediate_condition"
    kinds = {"region": "image_region", "condition": condition}
    return tuple((kinds.get(kind, kind), text) for kind, text in domain)


def format_domain(domain: Domain) -> str:
    """Join the distinct clauses into a phrase that follows "holds"."""
    phrases = dict.fromkeys(CLAUSE_FORMATS[kind].format(text) for kind, text in domain)
    return ", and ".join(phrases) or "everywhere"
