"""Phrases that messages and reports share."""

from collections.abc import Collection
from itertools import islice


def abbreviate_list(items: Collection[str], max_count: int) -> str:
    """Join the first `max_count` of `items`, and count the rest."""
    remainder = f" and {len(items) - max_count} more" if len(items) > max_count else ""
    return ", ".join(islice(items, max_count)) + remainder
