"""Markdown tables, shared by the benchmarks and the comparison with the papers."""


def format_markdown_table(header: list[str], rows: list[list[str]]) -> str:
    """Return a table of `rows` under `header`, followed by a blank line."""
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows]) + "\n"
