"""Writes results in the format that was asked for."""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping

from jitcount.display.table import Tabular
from jitcount.saved.files import write_atomically

FORMATS = ("table", "markdown", "csv", "json", "latex")
DATA_FORMATS = ("csv", "json")


def render(results: Mapping[str, Tabular], style: str) -> str:
    """The results one after another, in one of `FORMATS`. As JSON, several become one object, by name."""
    if style == "json" and len(results) > 1:
        by_name = {name: json.loads(result.to_json()) for name, result in results.items()}
        return json.dumps(by_name, indent=1) + "\n"
    return "\n".join(_render_one(result, style) for result in results.values())


def _render_one(result: Tabular, style: str) -> str:
    if style == "table":
        return f"{result}\n"
    export = getattr(result, f"to_{style}")
    return export()


def write(text: str, path: str | None) -> None:
    """Writes to the file, or to standard output if the path is None or "-"."""
    if path is None or path == "-":
        sys.stdout.write(text)
    else:
        write_atomically(path, text.encode())
