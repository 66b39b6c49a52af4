"""`evaluate`: totals and per-sample means over a whole data set."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add as plus
from typing import Any

from torch import Tensor, distributed, nn
from tqdm.auto import tqdm

from jitcount.analysis import Analysis
from jitcount.capture.base.describe import tensors_in
from jitcount.capture.batches import batch_runner
from jitcount.capture.kernels.activity import ActivityOptions
from jitcount.counting.queries import Queries
from jitcount.counting.settings import Settings
from jitcount.display.table import Column, Row, Table, Tabular, footnotes
from jitcount.display.text import format_energy, printable
from jitcount.errors import BadTypeError, BadValueError, NotCapturedError, check_integer, check_name, warn
from jitcount.handles import METRICS
from jitcount.hardware.crossbar import CrossbarConfig, CrossbarResult, add
from jitcount.hardware.synaptic import CONVENTIONS, SynapticEnergy
from jitcount.sources import Source, check_model, split_inputs


@dataclass(frozen=True, repr=False)
class Evaluation(Tabular):
    """Sums over batches. Results add with `+`."""

    samples: int
    batches: int
    crossbar: CrossbarResult | None
    synaptic_energy: SynapticEnergy | None
    _counts: dict[str, dict[str, int]]  # by metric and module
    _gaps: dict[str, list[str]]

    @property
    def warnings(self) -> list[str]:
        """Why any of the numbers is incomplete or in doubt."""
        results = [each.warnings for each in (self.crossbar, self.synaptic_energy) if each]
        return list(dict.fromkeys(line for lines in (*self._gaps.values(), *results) for line in lines))

    def by_module(self, metric: str) -> dict[str, int]:
        if check_name("metric", metric, METRICS) not in self._counts:
            raise NotCapturedError(f"{metric} was not counted; evaluate again with it among the metrics")
        return dict(self._counts[metric])

    def total(self, metric: str, module: str = "") -> int:
        by_module = self.by_module(metric)
        return by_module[check_name("module", module, by_module)]

    def per_sample(self, metric: str, module: str = "") -> float:
        return self.total(metric, module) / self.samples

    def __add__(self, other: Evaluation) -> Evaluation:
        if not isinstance(other, Evaluation):
            return NotImplemented
        parts = [(getattr(self, name), getattr(other, name)) for name in ("crossbar", "synaptic_energy")]
        if self._counts.keys() != other._counts.keys() or any(
            (one is None) != (two is None) for one, two in parts
        ):
            raise BadValueError("evaluations that counted different things do not add")
        crossbar, synaptic = (one and one + two for one, two in parts)
        # The same op is missing from every batch; one reason a metric keeps the result small.
        gaps = {metric: reasons or other._gaps[metric] for metric, reasons in self._gaps.items()}
        counts = add(self._counts, other._counts)
        return Evaluation(
            self.samples + other.samples, self.batches + other.batches, crossbar, synaptic, counts, gaps
        )

    def __radd__(self, other: Any) -> Evaluation:
        return self if other == 0 else NotImplemented

    def _table(self, for_export: bool = False) -> Table:
        figures: list[tuple[str, float, Callable[[float], str], str]] = [
            (
                metric,
                counts[""],
                METRICS[metric].unit.long,
                " ".join(self._gaps[metric]),
            )
            for metric, counts in self._counts.items()
        ]
        if self.synaptic_energy:
            gaps = " ".join(self.synaptic_energy._gaps)
            figures.append(("synaptic_energy_pj", self.synaptic_energy.energy_pj, format_energy, gaps))
        if self.crossbar:
            gaps = "some work is not mapped to crossbars" * self.crossbar._unmapped
            figures.append(("crossbar_energy_pj", self.crossbar.energy_pj, format_energy, gaps))
            figures.append(("crossbar_dense_energy_pj", self.crossbar.dense_energy_pj, format_energy, gaps))
        rows = []
        for name, total, show, gaps in figures:
            values = {"total": total, "per_sample": total / self.samples}
            shown = {"metric": name.removesuffix("_pj").replace("_", " ")}
            shown |= {key: show(value) + "*" * bool(gaps) for key, value in values.items()}
            rows.append(
                Row({"metric": name, **values}, shown=shown, incomplete={"total": gaps} if gaps else {})
            )
        columns = [
            Column("metric", "metric"),
            Column("total", "total", "count"),
            Column("per_sample", "per sample", "count"),
        ]
        return Table(
            columns, rows, [f"{self.samples:,} samples in {self.batches:,} batches"], footnotes(self.warnings)
        )


def _required_arguments(function: Callable[..., Any]) -> int | None:
    """How many positional arguments it needs, or None if that cannot be told."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    positional = [
        each for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
    ]
    takes_any = any(each.kind is each.VAR_POSITIONAL for each in parameters)
    return None if takes_any and not positional else sum(each.default is each.empty for each in positional)


def _inputs_of(model: nn.Module, batch: Any) -> Any:
    """A loader's `(x, y)` holds labels too, so the model gets as many items as its forward needs."""
    if not isinstance(batch, (list, tuple)):
        return batch
    return tuple(batch[: _required_arguments(model.forward) or 1])


def _count_samples(batch: Any, inputs: Any, batch_dim: int | None) -> int:
    given = tensors_in(inputs)
    labels = [
        each for each in tensors_in(batch) if each.dim() == 1 and not any(each is tensor for tensor in given)
    ]
    if batch_dim is None and labels:
        return len(labels[-1])
    if not given or not -given[0].dim() <= (batch_dim or 0) < given[0].dim():
        raise BadValueError(
            f"cannot count a batch's samples: it has no input with a dimension {batch_dim or 0}"
        )
    return given[0].shape[batch_dim or 0]


def evaluate(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    metrics: Sequence[str] | str = ("macs", "flops", "memory", "synops"),
    crossbar: CrossbarConfig | None = None,
    convention: str = "spikes",
    reset: Callable[..., Any] | None = None,
    inputs: Callable[[Any], Any] | None = None,
    batch_dim: int | None = None,
    like: Analysis | None = None,
    strict: bool = False,
    progress: bool = True,
) -> Evaluation:
    """Runs the model on each batch, without gradients, and adds up what it costs.

    `reset(model)` is called before each batch. `inputs(batch)` picks the model's inputs from a batch.
    Samples are counted along `batch_dim` of the first input; by default, by the labels or along
    dimension 0. `like` lends its handles, ignored ops and ancestor mode. Under torch.distributed every
    rank must call this, and each gets the sum over ranks. The model is left as it was.
    """
    check_model(model)
    metrics = [
        check_name("metric", each, METRICS) for each in ([metrics] if isinstance(metrics, str) else metrics)
    ]
    check_name("convention", convention, CONVENTIONS)
    if isinstance(batches, (Tensor, Mapping)) or not isinstance(batches, Iterable):
        raise BadTypeError(
            f"batches must be an iterable of batches, not a {type(batches).__name__}; wrap one in a list"
        )
    if batch_dim is not None:
        check_integer("batch_dim", batch_dim, minimum=None)
    wanted = None
    if crossbar is not None or "synops" in metrics:
        if not isinstance(crossbar, (CrossbarConfig, type(None))):
            raise BadTypeError(f"crossbar must be a CrossbarConfig, not {type(crossbar).__name__}")
        wanted = ActivityOptions(convention == "neurobench", () if crossbar is None else (crossbar.size,))
    if not isinstance(like, (Analysis, type(None))):
        raise BadTypeError(f"like must be an Analysis, not {type(like).__name__}")
    settings = Settings() if like is None else like._queries.settings.copy()
    settings.strict |= bool(strict)
    before_batch = reset and (
        (lambda: reset()) if _required_arguments(reset) == 0 else (lambda: reset(model))
    )

    # Custom handles may price any kernel; without them, these metrics see only contractions.
    contractions_only = not settings.handles and {"macs", "activations", "synops", "crossbar"}.issuperset(
        metrics
    )
    in_group = distributed.is_available() and distributed.is_initialized()
    total: Evaluation | None = None
    with batch_runner(model, wanted, before_batch, contractions_only) as run:
        for batch in tqdm(
            batches,
            "jitcount",
            unit="batch",
            disable=not progress or (in_group and distributed.get_rank() > 0),
        ):
            model_inputs = _inputs_of(model, batch) if inputs is None else inputs(batch)
            samples = _count_samples(batch, model_inputs, batch_dim)
            result = _summarise(
                Source(run(*split_inputs(model_inputs))), settings, metrics, crossbar, convention
            )
            result = replace(result, samples=samples)
            total = result if total is None else total + result
    if in_group:
        gathered: list[Any] = [None] * distributed.get_world_size()
        distributed.all_gather_object(gathered, total)
        results = [each for each in gathered if each is not None]
        total = reduce(plus, results) if results else None
    if total is None or not total.samples:
        raise BadValueError("there were no samples to evaluate: the batches are empty")
    gaps = [reason for reasons in total._gaps.values() for reason in reasons]
    if gaps and settings.warn_unsupported:
        warn(printable(" ".join(gaps)))
    return total


def _summarise(
    source: Source, settings: Settings, metrics: list[str], crossbar: CrossbarConfig | None, convention: str
) -> Evaluation:
    analysis = Analysis._over(Queries(source, settings))
    queries, counts, gaps = analysis._queries, {}, {}
    for metric in metrics:
        priced = queries.counts(metric, quiet=True)
        counts[metric], gaps[metric] = priced.by_name(settings.ancestor_mode), queries.gaps(priced, metric)
    synaptic = analysis.synaptic_energy(convention=convention) if "synops" in metrics else None
    return Evaluation(0, 1, None if crossbar is None else analysis.crossbar(crossbar), synaptic, counts, gaps)
