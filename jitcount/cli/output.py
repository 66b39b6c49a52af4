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
    if style == "json" and len(results) > 1:
        return (
            json.dumps({name: json.loads(each.to_json()) for name, each in results.items()}, indent=1) + "\n"
        )
    return "\n".join(
        f"{each}\n" if style == "table" else getattr(each, f"to_{style}")() for each in results.values()
    )


def write(text: str, path: str | None) -> None:
    if path in (None, "-"):
        sys.stdout.write(text)
    else:
        write_atomically(path, text.encode())
