"""Reduces ops to totals, so that a long run takes no more memory than a short one."""

from __future__ import annotations

from collections.abc import Iterable

from jitcount.counting.pricing import Pricer
from jitcount.counting.settings import Settings
from jitcount.graph import Call, Graph, Op, Phase, Schema, Totals


class Folder:
    def __init__(self, metrics: Iterable[str]) -> None:
        self._metrics = list(metrics)
        self._totals: dict[tuple[str, int, Phase], Totals] = {}

    def fold(self, graph: Graph, settings: Settings) -> None:
        for metric in self._metrics:
            for entry in Pricer(graph, settings, metric).price(graph.ops):
                op, counts, unsupported = entry.op, entry.counts, entry.unsupported
                if counts or unsupported:
                    folded = self._totals.setdefault((entry.operator, op.scope, op.phase), Totals())
                    totals = folded.counts.setdefault(metric, {})
                    for label, count in counts.items():
                        totals[label] = totals.get(label, 0) + count
                    if unsupported:
                        folded.unsupported[metric] = folded.unsupported.get(metric, 0) + unsupported

    def ops(self) -> list[Op]:
        return [
            Op(Call(Schema(operator), (), ()), scope, phase, totals=folded)
            for (operator, scope, phase), folded in self._totals.items()
        ]
