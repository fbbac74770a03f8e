"""Quoting command-line values that Hydra's override grammar would reject or alter."""

import re
from functools import partial

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from deepkoop.exceptions import ArgumentError

# Settings that name files or columns, for which 2024_01 and 1.10 are not numbers.
TEXT_SETTINGS = re.compile(
    r"\+*(name|checkpoint|resume|task\.(sweep|others|metric)|hydra\.(run|sweep)\.dir"
    r"|(data|target)\.(path|variable|run|time|states))"
)
# Values that cannot be split at commas: quoted text, dicts, interpolations and function calls.
NESTED_VALUE = re.compile(r"""['"{]|\([^)]*,""")
LIST_ITEM = re.compile(r"[^\[\],\s]([^\[\],]*[^\[\],\s])?")
SWEEP_ITEM = re.compile(r"[^,]+|^,$")


def quote_override(override: str) -> str:
    """Return ``key=value`` with quotes around each item of the value that needs them.

    Raises:
        ArgumentError: If Hydra still cannot parse the override. The message has its quoted form.
    """
    key, separator, value = override.partition("=")
    if not separator:
        return override
    quoted = override
    if not NESTED_VALUE.search(value):
        item_pattern = LIST_ITEM if value.startswith("[") else SWEEP_ITEM
        quoted = f"{key}={item_pattern.sub(partial(_quote_item, key), value)}"
    if _parse_override(quoted) is None:
        raise ArgumentError(
            f"Cannot parse {override}. Check its key and brackets or, if the value is text, quote "
            f'it: "{key}={_quote_text(value)}"'
        )
    return quoted


def _quote_item(key: str, match: re.Match[str]) -> str:
    """Quote an item that is unparsable, or whose text would be changed by parsing a number."""
    if (parsed := _parse_override(f"{key}={match[0]}")) is None:
        return _quote_text(match[0])
    is_altered = isinstance(value := parsed.value(), int | float) and str(value) != match[0].strip()
    return _quote_text(match[0]) if is_altered and TEXT_SETTINGS.fullmatch(key) else match[0]


def _quote_text(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _parse_override(override: str) -> Override | None:
    """Return None if Hydra cannot parse the override."""
    try:
        return OverridesParser.create().parse_overrides([override])[0]
    except HydraException:
        return None
