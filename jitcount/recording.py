"""`record`: an Analysis of whatever a block of code really runs."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from jitcount.analysis import Analysis
from jitcount.capture.base.patching import CAPTURE_LOCK
from jitcount.capture.base.storages import Tracked
from jitcount.capture.base.tree import ModuleTree, check_model, named_modules
from jitcount.capture.kernels.activity import ActivityOptions
from jitcount.capture.kernels.observer import ACTIVE
from jitcount.capture.kernels.phases import Phases
from jitcount.capture.ops.functions import FunctionRecorder
from jitcount.capture.session import Session
from jitcount.counting.pricing import Pricer
from jitcount.counting.queries import Queries, Source
from jitcount.counting.settings import Settings
from jitcount.counting.totals_only import RunningTotals
from jitcount.display.text import printable
from jitcount.errors import BadValueError, JitcountError, check_name
from jitcount.graph import Op
from jitcount.handles import METRICS
from jitcount.report.listings import describe_entry

_FOLD_EVERY = 512  # ops


@dataclass(eq=False)
class _RecordedSource(Source):
    root: Any = field(default_factory=dict)

    def modules(self) -> Mapping[str, Any]:
        return {"": None, **named_modules(self.root)}


def _root_of(models: Sequence[Any]) -> nn.Module | dict[str, nn.Module]:
    """One model is the root. Several get names: their keys, or else their classes'."""
    if len(models) == 1 and isinstance(models[0], (list, tuple)):
        models = models[0]
    if len(models) == 1 and isinstance(models[0], Mapping):
        named = dict(models[0])
        if not all(isinstance(name, str) and name and "." not in name for name in named):
            raise BadValueError(f"models' names must be text, not empty and without dots; got {list(named)}")
    else:
        models = [model for model in models if model is not None]
        if len(models) == 1:
            check_model(models[0])
            return models[0]
        classes = [type(model).__name__ for model in models]
        repeated = {name for name, count in Counter(classes).items() if count > 1}
        named = {
            name + f"_{i}" * (name in repeated): model for i, (name, model) in enumerate(zip(classes, models))
        }
    for model in named.values():
        check_model(model)
    return named


class _Recorder:
    def __init__(
        self, analysis: Analysis, root: Any, level: str, activity: bool, totals_only: bool, verbose: bool
    ) -> None:
        self._queries, self._root, self._verbose = analysis._queries, root, verbose
        wanted = ActivityOptions(effective=False, crossbar_sizes=()) if totals_only else ActivityOptions()
        self._session = session = Session(
            ModuleTree(root), wanted if activity else None, "input", keep_calls=not totals_only
        )
        session.run.recorded, session.run.totals_only = True, totals_only
        self._phases = Phases(session, bounded=totals_only)
        self._functions = FunctionRecorder(session.observer) if level == "function" else None
        metrics = [name for name, metric in METRICS.items() if activity or not metric.needs_activity]
        self._folder = RunningTotals(metrics) if totals_only else None
        self._top = session.observer.ops
        session.observer.on_kernel = self._on_kernel
        if totals_only:
            session.observer.memo, session.observer.memo_limit = {}, _FOLD_EVERY

    def _on_kernel(self, op: Op, inputs: list[Tracked], made: list[Tracked]) -> None:
        self._phases.place(op, inputs, made)
        if self._verbose:
            self._log(op)
        if self._folder is not None and len(self._top) >= _FOLD_EVERY:
            # The newest op stays, since the observer may still learn that unseen code wrote its result.
            self._folder.add(self._session.graph(self._top[:-1]), self._queries.settings)
            del self._top[:-1]

    def _log(self, op: Op) -> None:
        graph, settings = self._session.graph([op]), self._queries.settings
        for entry in Pricer(graph, settings, settings.metric).price([op]):
            row = describe_entry(graph, entry)
            count = "unsupported" if entry.unsupported else f"{row['count']:,} {settings.metric}"
            line = f"{row['phase']} {row['module'] or '(model)'} {row['op']}"
            line += f"({row['inputs']}) -> {row['outputs']}: {count}"
            print(printable(line), file=sys.stderr)

    @contextmanager
    def running(self) -> Iterator[None]:
        finished = False
        try:
            with ExitStack() as stack:
                stack.enter_context(self._phases.watching())
                stack.enter_context(self._session.observing(explain_failures=False))
                if self._functions is not None:
                    stack.enter_context(self._functions.running())
                yield
            finished = True
        finally:
            self._finish(finished)

    def _finish(self, finished: bool) -> None:
        session = self._session
        session.storages.stop()
        session.tree.count_lazy_parameters()
        graph = session.graph(self._top)
        if self._folder is not None:
            self._folder.add(graph, self._queries.settings)
            graph = session.graph(self._folder.ops())
        if not finished:
            graph.run.gaps.append("the recorded block ended with an exception")
        if self._phases.saw_older_nodes:
            graph.run.notes.append(
                "Backward work whose forward pass was not recorded is charged to the root."
            )
        self._queries.source.captured = graph


class Recording(Analysis):
    """An Analysis whose graph comes from a `with` block. Settings can be made before the block runs."""

    _options: tuple[Any, ...]
    _exits: ExitStack

    def __enter__(self) -> Recording:
        if self._queries.source.captured is not None:
            raise JitcountError("this recording is finished; call jitcount.record() again for another block")
        with ExitStack() as stack:
            stack.enter_context(CAPTURE_LOCK)
            if ACTIVE:
                raise JitcountError(
                    "record() cannot be nested in another recording or analysis; record the outer block alone"
                )
            stack.enter_context(_Recorder(self, *self._options).running())
            self._exits = stack.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._exits.__exit__(*exception)
        if exception[0] is None and self._queries.settings.strict:
            self._queries.counts()


def record(
    *models: Any,
    metric: str = "flops",
    level: str = "kernel",
    activity: bool = False,
    totals_only: bool = False,
    strict: bool = False,
    verbose: bool = False,
) -> Recording:
    """Counts all that a `with` block runs: forward, backward, optimizer steps, generation.

    `models` name the modules: none, one, several, or a mapping of names to models. `level="function"`
    also keeps the torch function calls, for handles on them. `activity` captures spikes. `totals_only`
    drops each op once it is counted. `verbose` prints each kernel to stderr as it runs.
    """
    root = _root_of(models)
    settings = Settings(metric=check_name("metric", metric, METRICS), strict=bool(strict))
    recording = Recording._over(Queries(_RecordedSource(root=root), settings))
    check_name("level", level, ("kernel", "function"))
    recording._options = (
        root,
        level,
        bool(activity) or METRICS[metric].needs_activity,
        bool(totals_only),
        verbose,
    )
    return recording
