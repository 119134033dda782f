"""A comparison of two builds, in words and tables."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from trtbuild.records.diff import Diff, Figure, RangeChange
from trtbuild.support import markdown
from trtbuild.support.errors import listed

_MOST_ROWS = 12
_NOTABLE_DB = 3.0


class Table(NamedTuple):
    title: str
    columns: list[str]
    rows: list[list[str]]


def _number(value: float | None, missing: str = "") -> str:
    return missing if value is None else f"{value:.4g}"


def _loss(figure: Figure) -> str:
    if figure.loss is None:
        return ""
    span = f" ({figure.interval[0]:g} to {figure.interval[1]:g})" if figure.interval else ""
    return f"{figure.loss:g}{figure.unit}{span}"


def _suspect(change: RangeChange) -> str:
    """The first range, if it stands out as a cause."""
    after, before = change.sqnr_b_db, math.inf if change.sqnr_a_db is None else change.sqnr_a_db
    if change.b is None or (after is not None and before - after < _NOTABLE_DB):
        return ""
    where = f"{listed(change.layers, 3)}, whose input {change.tensor}" if change.layers else f"{change.tensor}, which"
    how = "was not quantized before" if change.a is None else f"went from a range of {change.a:.4g} to {change.b:.4g}"
    return f" Look first at {where} {how}."


def headline(diff: Diff) -> str:
    if worse := [each for each in diff.figures if each.is_worse]:
        reasons = "; ".join(f"{each.name} went from {_number(each.a)} to {_number(each.b)}" for each in worse)
        return f"B is WORSE beyond doubt: {reasons}.{_suspect(diff.ranges[0]) if diff.ranges else ''}"
    if diff.same_graph:
        return "B has the same graph as A, byte for byte."
    if not any(each.interval for each in diff.figures):
        return "A and B cannot be compared: they have no figure of accuracy in common."
    return (
        f"B is not worse beyond doubt, {f'on {diff.samples} samples' if diff.samples else 'by the recorded figures'}."
    )


def _cut(title: str, columns: list[str], rows: list[list[str]], is_whole: bool) -> Iterator[Table]:
    shown = rows if is_whole else rows[:_MOST_ROWS]
    if rows:
        yield Table(f"{title}: {len(rows)}" + f", the first {len(shown)} here" * (shown != rows), columns, shown)


def tables(diff: Diff, is_whole: bool = False) -> Iterator[Table]:
    figures = [
        [f.name, _number(f.a), _number(f.b), _loss(f), _number(f.limit), f.basis, "WORSE" * f.is_worse]
        for f in diff.figures
    ]
    yield Table("Side by side", ["", ">A", ">B", "loss (95%)", ">limit", "basis", ""], figures)
    inputs = [[each.group, each.name, each.a, each.b] for each in diff.inputs]
    yield from _cut("Inputs that differ", ["", "", "A", "B"], inputs, True)
    ranges = [
        [
            listed(r.layers, 2),
            r.tensor,
            _number(r.a, "float"),
            _number(r.b, "float"),
            *map(_number, (r.sqnr_a_db, r.sqnr_b_db)),
        ]
        for r in diff.ranges
    ]
    count = 6 if any(row[4] or row[5] for row in ranges) else 4
    columns = ["layer", "its input", ">range in A", ">range in B", ">dB in A", ">dB in B"][:count]
    yield from _cut("Ranges that moved", columns, [row[:count] for row in ranges], is_whole)
    precisions = [[each.name, each.a, each.b] for each in diff.precisions]
    yield from _cut("Nodes that changed precision", ["node", "A", "B"], precisions, is_whole)


def as_markdown(diff: Diff, is_whole: bool = False) -> str:
    text = markdown.text
    lines = [f"## From {text(diff.a)} (A) to {text(diff.b)} (B)", "", f"**{text(headline(diff))}**"]
    for each in tables(diff, is_whole):
        lines += ["", f"### {each.title}", "", *markdown.table(each.columns, (list(map(text, r)) for r in each.rows))]
    return "\n".join([*lines, *(line for note in diff.notes for line in ("", f"Note: {text(note)}")), ""])
