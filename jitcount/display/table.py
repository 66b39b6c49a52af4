"""One table of raw values, and every form that it can be written in."""

from __future__ import annotations

import csv
import html
import io
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tabulate import tabulate

from jitcount.display import text

INCOMPLETE = "*"
_BLANK = "\u2800"  # holds an indent's place, since tabulate strips white space
_FORMATS: dict[str, Callable[[Any], str]] = {
    "text": str,
    "integer": "{:,}".format,
    "count": text.format_count,
    "bytes": text.format_bytes,
    "energy": text.format_energy,
    "seconds": text.format_seconds,
    "share": "{:.1%}".format,
    "change": "{:+.2%}".format,
    "ratio": "{:,.1f}".format,
}


class Column(NamedTuple):
    key: str
    title: str
    kind: str = "text"


MODULE = Column("module", "module")


def metric_column(key: str, title: str, unit: text.Unit) -> Column:
    return Column(key, title, unit.kind)


@dataclass
class Row:
    values: dict[str, Any]
    indent: int = 0
    shown: dict[str, str] = field(default_factory=dict)  # text to print in place of a value
    incomplete: dict[str, str] = field(default_factory=dict)  # by column: why its number is too low


class Tabular:
    """A result that prints as a table, shows as one in a notebook, and exports."""

    def _table(self, for_export: bool = False) -> Table:
        raise NotImplementedError

    def __str__(self) -> str:
        table = self._table()
        lines = [*map(text.printable, table.heading)]
        if table.rows:
            lines += [""] * bool(lines) + [table.render("simple", text.printable, "  ")]
        if table.notes:
            lines += ["", *map(text.printable, table.notes)]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        table = self._table()
        heading, notes = (
            "".join(f"<p>{html.escape(text.printable(line))}</p>" for line in lines)
            for lines in (table.heading, table.notes)
        )
        return heading + table.render("html", text.printable, "\u2003") + notes

    def to_markdown(self) -> str:
        table = self._table()
        heading, notes = (map(text.for_markdown, lines) for lines in (table.heading, table.notes))
        return "\n\n".join([*heading, table.render("pipe", text.for_markdown, ""), *notes]) + "\n"

    def to_latex(self) -> str:
        """A `tabular` in the style of booktabs. Its notes are its last rows."""
        table = self._table()
        header, *body = (" & ".join(cells) + r" \\" for cells in table.cells(text.for_latex, r"\quad{}"))
        notes = [
            rf"\multicolumn{{{len(table.columns)}}}{{p{{0.9\linewidth}}}}"
            rf"{{\footnotesize {text.for_latex(note)}}} \\"
            for note in table.notes
        ]
        alignment = "".join("l" if column.kind == "text" else "r" for column in table.columns)
        lines = [r"\toprule", header, r"\midrule", *body, r"\bottomrule", *notes]
        return "\n".join([rf"\begin{{tabular}}{{{alignment}}}", *lines, r"\end{tabular}", ""])

    def to_records(self) -> list[dict[str, Any]]:
        """One dict of exact values a row, as `pandas.DataFrame` takes them."""
        return self._table(for_export=True).records()

    def to_csv(self) -> str:
        table, out = self._table(for_export=True), io.StringIO()
        writer = csv.writer(out, lineterminator="\n")
        writer.writerow([*(column.key for column in table.columns), "incomplete"])
        for record in table.records():
            writer.writerow(text.for_csv(each) if isinstance(each, str) else each for each in record.values())
        return out.getvalue()

    def to_json(self) -> str:
        table = self._table(for_export=True)
        return (
            json.dumps({"heading": table.heading, "rows": table.records(), "notes": table.notes}, indent=1)
            + "\n"
        )


@dataclass(repr=False)
class Table(Tabular):
    columns: list[Column]
    rows: list[Row]
    heading: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def _table(self, for_export: bool = False) -> Table:
        return self

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return iter(self.records())

    def __len__(self) -> int:
        return len(self.rows)

    def records(self) -> list[dict[str, Any]]:
        return [
            {
                **{column.key: row.values.get(column.key) for column in self.columns},
                "incomplete": "; ".join(f"{key}: {why}" for key, why in row.incomplete.items()),
            }
            for row in self.rows
        ]

    def cells(self, escape: Callable[[str], str], indent: str) -> list[list[str]]:
        """The header and then each row, as text."""

        def cell(row: Row, column: Column) -> str:
            value = row.values.get(column.key)
            if column.key in row.shown:
                return escape(row.shown[column.key])
            shown = "" if value is None else _FORMATS[column.kind](value)
            if column is MODULE and value == "":
                shown = "(model)"
            return escape(shown + INCOMPLETE * (column.key in row.incomplete))

        body = [[cell(row, column) for column in self.columns] for row in self.rows]
        for row, cells in zip(self.rows, body):
            cells[0] = indent * row.indent + cells[0]
        return [[escape(column.title) for column in self.columns], *body]

    def render(self, style: str, escape: Callable[[str], str], indent: str) -> str:
        header, *body = self.cells(escape, _BLANK * len(indent))
        alignment = ["left" if column.kind == "text" else "right" for column in self.columns]
        table = tabulate(body, header, style, colalign=alignment if body else None, disable_numparse=True)
        return table.replace(_BLANK, indent[:1])


def footnotes(gaps: list[str]) -> list[str]:
    return [f"{INCOMPLETE} {gap}" for gap in gaps]
