"""Markdown in which a user's text stays text."""

import html
import re
from collections.abc import Iterable, Sequence


def text(value: object) -> str:
    """On one line, with no markup, and so that no site takes it for a mention or a link."""
    escaped = re.sub(r"([\\`*_\[\]|~$])", r"\\\1", html.escape(" ".join(str(value).split()), quote=False))
    return escaped.replace("@", "@<!---->").replace("://", ":<!---->//")


def table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    """Its lines. Cells are Markdown already, and a column whose heading starts with `>` is set flush right."""
    rule = "".join("|---:" if each.startswith(">") else "|---" for each in columns) + "|"
    heading, *body = (f"| {' | '.join(cells)} |" for cells in ([each.lstrip(">") for each in columns], *rows))
    return [heading, rule, *body]
