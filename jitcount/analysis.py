"""JitModelAnalysis and Analysis: lazy, cached questions about one run of a model."""

from __future__ import annotations

import os
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from jitcount.counting.pricing import SavedCounts, uncalled
from jitcount.counting.queries import Queries
from jitcount.counting.settings import ANCESTOR_MODES, TRACER_WARNINGS, Settings
from jitcount.display.table import Table
from jitcount.errors import BadTypeError, NotCapturedError, check_name
from jitcount.handles import CUSTOM, METRICS, Handle, metric_named
from jitcount.hardware.crossbar import CrossbarConfig, CrossbarResult, price_crossbars
from jitcount.hardware.devices import Device
from jitcount.hardware.roofline import Roofline
from jitcount.hardware.synaptic import SynapticEnergy, count_synaptic_ops
from jitcount.memory.chunks import Chunk
from jitcount.memory.planner import ChunkPlan, plan_chunks
from jitcount.memory.timeline import Timeline
from jitcount.report.listings import AncestorComparison, compare_modes, list_ops
from jitcount.report.summary import Report
from jitcount.saved import files
from jitcount.sources import ModelSource, Source

if TYPE_CHECKING:
    from torch import nn

Self = TypeVar("Self", bound="JitModelAnalysis")
Path = str | os.PathLike[str]


class JitModelAnalysis:
    """Runs a model once, when first asked, and counts its ops with the handles that you set.

    `inputs` is a tensor, a tuple of arguments, or a mapping of keywords. The root module is named "".
    """

    def __init__(
        self,
        model: nn.Module,
        inputs: Any,
        *,
        engine: str = "auto",
        strict: bool = False,
        weightless: bool = True,
        cache: Path | None = None,
    ) -> None:
        source = ModelSource(model=model, inputs=inputs, engine=engine, weightless=weightless, cache=cache)
        self._queries = Queries(source, Settings(metric=CUSTOM.name, strict=bool(strict)))

    @classmethod
    def _over(cls: type[Self], queries: Queries) -> Self:
        analysis = cls.__new__(cls)
        analysis._queries = queries
        return analysis

    def _with(self: Self, queries: Queries) -> Self:
        """A twin that keeps a subclass's attributes."""
        twin = self._over(queries)
        vars(twin).update(vars(self), _queries=queries)
        return twin

    # Counts

    def total(self, module: str = "") -> int:
        return sum(self.by_operator(module).values())

    def by_operator(self, module: str = "") -> Counter[str]:
        counts = self._queries.counts()
        return Counter(counts.totals(self._queries.settings.ancestor_mode)[counts.graph.module_index(module)])

    def by_module(self) -> Counter[str]:
        return Counter(self._queries.counts().by_name(self._queries.settings.ancestor_mode))

    def by_module_and_operator(self) -> dict[str, Counter[str]]:
        counts = self._queries.counts()
        totals = counts.totals(self._queries.settings.ancestor_mode)
        return {module.name: Counter(each) for module, each in zip(counts.graph.modules, totals)}

    def by_phase(self, module: str = "") -> dict[str, int]:
        """The total split into "forward", "backward" (with recomputation) and "optimizer"."""
        phases = self._queries.counts().by_phase(module, self._queries.settings.ancestor_mode)
        phases["backward"] += phases.pop("recompute")
        return phases

    def recomputed(self, module: str = "") -> int:
        """The part of the backward phase that checkpointing ran a second time."""
        return self._queries.counts().by_phase(module, self._queries.settings.ancestor_mode)["recompute"]

    def parameter_counts(self) -> Counter[str]:
        """Parameters by module, with each tied weight once."""
        graph = self._queries.graph()
        return Counter({module.name: count for module, count in zip(graph.modules, graph.parameter_counts)})

    def op_listing(self, module: str = "") -> Table:
        """Each counted op with its module, shapes and count, to check a number by hand."""
        return list_ops(self._queries, module)

    def compare_ancestor_modes(self) -> AncestorComparison:
        """`{module: (owner, caller)}` for the modules whose counts differ between the two modes."""
        return compare_modes(self._queries)

    # Completeness

    def unsupported_ops(self, module: str = "") -> Counter[str]:
        """Calls that no handle or rule could count. While there are any, the module's count is too low."""
        lenient = self._queries.fork(strict=False) if self._queries.settings.strict else self._queries
        counts = lenient.counts()
        return Counter(counts.unsupported(lenient.settings.ancestor_mode)[counts.graph.module_index(module)])

    def is_complete(self, module: str = "") -> bool:
        return not self.unsupported_ops(module) and not self._queries.graph().run.gaps

    def uncalled_modules(self) -> set[str]:
        return uncalled(self._queries.graph(), self._queries.settings)

    def canonical_module_name(self, name: str) -> str:
        """The first name of a module that has several."""
        graph = self._queries.graph()
        return graph.modules[graph.module_index(name)].name

    @property
    def engine(self) -> str:
        """ "jit" or "dispatch": the engine that was used."""
        return self._queries.graph().run.engine

    @property
    def weightless(self) -> bool:
        """Whether the run got by without computing what depends on weights. The report says why not."""
        return self._queries.graph().run.weightless

    # Settings. None of these runs the model again.

    def set_op_handle(self: Self, *pairs: Any, **named: Handle | None) -> Self:
        """Sets this metric's handles, as `name, handle, ...` or by keyword. None ignores the op.

        A handle is `fn(inputs, outputs)`, and returns a number or a mapping of names to numbers.
        """
        if len(pairs) % 2:
            raise BadTypeError("set_op_handle takes pairs of an op's name and its handle")
        handles = {
            operator_name(op): handle for op, handle in (*zip(pairs[::2], pairs[1::2]), *named.items())
        }
        graph = self._queries.source.captured
        for name, handle in handles.items():
            if handle is not None and not callable(handle):
                raise BadTypeError(f"the handle for {name} must be callable or None, not {handle!r}")
            if handle is not None and graph is not None and graph.run.totals_only:
                raise NotCapturedError("only totals were kept; set handles before the recorded block runs")
        settings = self._queries.settings
        settings.handles.setdefault(settings.metric, {}).update(handles)
        self._queries.forget_counts()
        return self

    def clear_op_handles(self: Self) -> Self:
        """Removes all of this metric's handles, the built-in ones too."""
        settings = self._queries.settings
        settings.handles.pop(settings.metric, None)
        settings.without_rules |= {settings.metric}
        self._queries.forget_counts()
        return self

    def ignore_ops(self: Self, *ops: Any) -> Self:
        """Leaves these ops out of every metric."""
        self._queries.settings.ignored_ops |= set(map(operator_name, _flatten(ops)))
        self._queries.forget_counts()
        return self

    def ignore_modules(self: Self, *modules: Any) -> Self:
        """Leaves out all that runs inside these modules, given as classes, instances or names."""
        source, settings = self._queries.source, self._queries.settings
        names, classes = set(), set()
        for module in _flatten(modules):
            if isinstance(module, str):
                names.add(check_name("module", module, source.modules()))
            elif not hasattr(module, "named_modules"):
                raise BadTypeError(f"ignore_modules takes module classes, instances or names, not {module!r}")
            elif isinstance(module, type):
                classes.add(f"{module.__module__}.{module.__qualname__}")
            else:
                names.add(source.name_of(module))
        settings.ignored_modules |= names
        settings.ignored_classes |= classes
        self._queries.forget_counts()
        return self

    def ancestor_mode(self: Self, mode: str) -> Self:
        """ "owner" adds an op to its module's parents; "caller" to every module on the call stack."""
        self._queries.settings.ancestor_mode = check_name("ancestor mode", mode, ANCESTOR_MODES)  # type: ignore[assignment]
        return self

    def tracer_warnings(self: Self, mode: str) -> Self:
        """Which warnings of the run to show: "all", "no_tracer_warning" or "none"."""
        self._queries.settings.tracer_warnings = check_name("tracer warning mode", mode, TRACER_WARNINGS)  # type: ignore[assignment]
        return self

    def unsupported_ops_warnings(self: Self, enabled: bool) -> Self:
        self._queries.settings.warn_unsupported = bool(enabled)
        return self

    def uncalled_modules_warnings(self: Self, enabled: bool) -> Self:
        self._queries.settings.warn_uncalled = bool(enabled)
        return self

    def copy(self: Self, new_model: nn.Module | None = None, new_inputs: Any = None) -> Self:
        """A fresh analysis with all of these settings, on another model or other inputs if given."""
        old, settings = self._queries.source, self._queries.settings.copy()
        source = old.again(new_model, new_inputs)
        if source is not old and any(
            isinstance(handle, SavedCounts) for each in settings.handles.values() for handle in each.values()
        ):
            raise NotCapturedError(
                "a saved file holds the counts of custom handles, not their code; set them again"
            )
        return self._with(Queries(source, settings))

    # Results

    def report(
        self,
        depth: int | None = None,
        *,
        metrics: Sequence[str] | str | None = None,
        module: str = "",
        top: int | None = None,
        fold: bool = True,
        phases: bool = False,
    ) -> Report:
        """The module tree as a table. With no `depth` it prints three levels, and exports all.

        `top` lists the costliest modules in place of the tree; `fold` shows repeated blocks once;
        `phases` splits the first metric into forward, backward and optimizer.
        """
        return Report(self._queries.fork(), depth, metrics, module, top, fold, phases)

    def peak_memory(self, lifetime: str = "eager", chunks: Iterable[Chunk] | None = None) -> Timeline:
        """The bytes that are live at each op. `lifetime` is "eager" or "last_use"."""
        graph = self._queries.detailed_graph("peak memory")
        return Timeline(
            graph, lifetime, () if chunks is None else chunks, self._queries.settings.ancestor_mode
        )

    def plan_chunks(self, budget_bytes: int | str) -> ChunkPlan:
        """Modules to run in chunks so that the peak fits the budget, or as near to it as can be."""
        return plan_chunks(self._queries.detailed_graph("a chunk plan"), budget_bytes)

    def save(self, path: Path, *, activity: bool = False) -> None:
        """Writes the analysis for `jitcount.load`. `activity` captures spike activity first, if need be."""
        needs_activity = activity or metric_named(self._queries.settings.metric).needs_activity
        files.save(path, self._queries.graph(needs_activity), self._queries.settings)

    def __repr__(self) -> str:
        graph = self._queries.source.captured
        state = "not run yet" if graph is None else f"{graph.run.engine} engine, {len(graph.modules)} modules"
        return f"<{type(self).__name__} of {self._queries.settings.metric}: {state}>"

    def _repr_html_(self) -> str | None:
        return None if self._queries.source.captured is None else self.report()._repr_html_()


class Analysis(JitModelAnalysis):
    """A JitModelAnalysis with the built-in rules of one metric."""

    def __init__(
        self,
        model: nn.Module,
        inputs: Any,
        *,
        metric: str = "flops",
        engine: str = "auto",
        strict: bool = False,
        weightless: bool = True,
        cache: Path | None = None,
    ) -> None:
        super().__init__(model, inputs, engine=engine, strict=strict, weightless=weightless, cache=cache)
        self._queries.settings.metric = check_name("metric", metric, METRICS)

    def metric(self: Self, name: str) -> Self:
        """A sibling over the same capture, with a copy of these settings. Handles belong to one metric."""
        known = [*METRICS, CUSTOM.name] if CUSTOM.name in self._queries.settings.handles else METRICS
        return self._with(self._queries.fork(metric=check_name("metric", name, known)))

    def crossbar(self, config: CrossbarConfig | None = None) -> CrossbarResult:
        """Events and energy on compute-in-memory crossbars, given the spikes that the model fires."""
        return price_crossbars(self._queries, CrossbarConfig() if config is None else config)

    def synaptic_energy(
        self, *, accumulate_pj: float = 0.9, mac_pj: float = 4.6, convention: str = "spikes"
    ) -> SynapticEnergy:
        """Accumulates for spiking inputs and MACs for the rest. `convention` may be "neurobench"."""
        return count_synaptic_ops(self._queries, accumulate_pj, mac_pj, convention)

    def roofline(self, device: Device | str) -> Roofline:
        """Arithmetic intensity and a lower bound on time, for a `Device` or a preset's name."""
        return Roofline(self._queries, device if isinstance(device, Device) else Device.preset(device))


def load(path: Path) -> Analysis:
    """Opens a saved analysis. It needs neither the model nor torch."""
    saved = files.load(path)
    return Analysis._over(Queries(Source(saved.graph), saved.settings))


def _flatten(items: Iterable[Any]) -> list[Any]:
    return [
        each
        for item in items
        for each in (item if isinstance(item, (list, tuple, set, frozenset)) else [item])
    ]


def operator_name(op: Any) -> str:
    """The graph's name for an op that is given by name, as `torch.ops.aten.mm`, or as a torch function."""
    if isinstance(op, str) and not (op.startswith("torch.") and "torch" in sys.modules):
        return op if "::" in op or op.startswith("torch.") else f"aten::{op}"
    if not isinstance(op, str) and (not callable(op) or isinstance(op, (type, Mapping))):
        raise BadTypeError(
            f"an op is given by its name, such as 'aten::gelu', or as a torch function; got {op!r}"
        )
    from jitcount.capture.ops.functions import function_name

    return function_name(op)
