"""Quoting of override values. Hydra's grammar rejects non-ASCII letters, brackets and `~` outside quotes."""

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import OverrideParseException


def quote_value(value: object) -> str:
    """Return `value` as a single-quoted string in Hydra's override grammar."""
    return QuotedString(str(value), Quote.single).with_quotes()


def quote_override(override: str) -> str:
    """Quote each value of `override` that Hydra cannot parse.

    Commas still separate the values of a sweep. A syntax error in a list or a dict is left for Hydra to report.
    """
    key, _, value = override.partition("=")
    if not value or value[0] in "[{'\"" or _can_parse(override):
        return override
    return f"{key}={','.join(part if _can_parse(f'key={part}') else quote_value(part) for part in value.split(','))}"


def _can_parse(override: str) -> bool:
    try:
        OverridesParser.create().parse_overrides([override])
    except OverrideParseException:
        return False
    return True
