"""What fvcore's tables have in common."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

import tabulate

from jitcount.capture.base.patching import patched

_UNITS = {"P": 1e15, "T": 1e12, "G": 1e9, "M": 1e6, "K": 1e3}


def abbreviate(count: float, decimals: int, units: str = "PTGMK", trim: bool = True) -> str:
    """A unit takes over above a tenth of itself, so 101 is 0.101K."""
    for unit in units:
        if abs(count) > _UNITS[unit] / 10:
            digits = f"{count / _UNITS[unit]:.{decimals}f}"
            return (digits.rstrip("0").rstrip(".") if trim else digits) + unit
    return str(count)


def children_by_parent(dotted_names: Iterable[str]) -> defaultdict[str, list[str]]:
    children = defaultdict(list)
    for name in filter(None, dotted_names):
        children[name.rpartition(".")[0]].append(name)
    return children


def pipe_table(header: list[str], rows: Iterable[tuple[int, list[str | None]]]) -> str:
    """Each cell is indented by its row's level. From 0.10 on, tabulate strips that, under fvcore too."""
    cells = [["" if cell is None else " " * level + cell for cell in row] for level, row in rows]
    with patched(tabulate, PRESERVE_WHITESPACE=True):
        return tabulate.tabulate(cells, headers=header, tablefmt="pipe")
