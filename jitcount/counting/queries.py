"""What the result builders need from an analysis: its graph, its settings and its cached counts."""

from __future__ import annotations

from typing import Any

from jitcount.counting.pricing import Counts, Pricer, UnsupportedOpError, uncalled
from jitcount.counting.settings import Settings
from jitcount.display.text import printable
from jitcount.errors import NotCapturedError, warn
from jitcount.graph import Graph
from jitcount.handles import metric_named
from jitcount.sources import Source

_NAMES_IN_A_MESSAGE = 8


class Queries:
    def __init__(self, source: Source, settings: Settings) -> None:
        self.source, self.settings = source, settings
        self._counts: dict[str, Counts] = {}
        self._warned_about: Counts | None = None

    def fork(self, **changes: Any) -> Queries:
        """The same capture under settings of its own."""
        fork = Queries(self.source, self.settings.copy(**changes))
        fork._counts = dict(self._counts)
        return fork

    def forget_counts(self) -> None:
        self._counts.clear()

    def graph(self, activity: bool = False) -> Graph:
        return self.source.graph(activity, self.settings.tracer_warnings)

    def detailed_graph(self, question: str, activity: bool = False) -> Graph:
        graph = self.graph(activity)
        if graph.run.totals_only:
            raise NotCapturedError(f"{question} needs each op; record again without `totals_only=True`")
        return graph

    def counts(self, metric: str | None = None, quiet: bool = False) -> Counts:
        """`quiet` is for results that print their own gaps."""
        metric = metric or self.settings.metric
        graph = self.graph(metric_named(metric).needs_activity)
        counts = self._counts.get(metric)
        if counts is None or counts.graph is not graph:
            counts = self._counts[metric] = Counts(
                graph, Pricer(graph, self.settings, metric).price(graph.ops)
            )
        if self.settings.strict and (reasons := self.gaps(counts, metric)):
            raise UnsupportedOpError(f"strict: {' '.join(reasons)}")
        if not quiet and counts is not self._warned_about:
            self._warned_about = counts
            self._warn(counts, metric)
        return counts

    def gaps(self, counts: Counts, metric: str) -> list[str]:
        """Why this metric's total is incomplete."""
        reasons = [f"Every count is incomplete: {gap}." for gap in counts.graph.run.gaps]
        if counts.missing:
            reasons.append(f"The {metric} count is incomplete: unsupported op {counts.describe_missing()}.")
        return reasons

    def uncalled_note(self, graph: Graph) -> str | None:
        names = sorted(uncalled(graph, self.settings))
        if not names or not self.settings.warn_uncalled:
            return None
        listed = ", ".join(names[:_NAMES_IN_A_MESSAGE])
        more = f" and {len(names) - _NAMES_IN_A_MESSAGE} more" if len(names) > _NAMES_IN_A_MESSAGE else ""
        return (
            f"Modules never called: {listed}{more}. If their work ran through forward() or a fused kernel, "
            "it is counted in the module that ran it."
        )

    def _warn(self, counts: Counts, metric: str) -> None:
        gaps = self.gaps(counts, metric) if self.settings.warn_unsupported else []
        advice = " Set a handle for it with set_op_handle(), or leave it out with ignore_ops()."
        messages = [" ".join(gaps) + (advice if counts.missing else "")] if gaps else []
        if note := self.uncalled_note(counts.graph):
            messages.append(note)
        for message in messages:
            if message not in self.source.warned:
                self.source.warned.add(message)
                warn(printable(message))
