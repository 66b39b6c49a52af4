"""Checks counts on real models: `python -m benchmarks.accuracy [NAME ...]`.

Each torchvision classifier must match its published GMACs. On every model there must be no unsupported
op, and both engines, weightless and for real, must agree module by module.
"""

import sys
import warnings

import torchvision
from tabulate import tabulate

from benchmarks import zoo
from jitcount import Analysis

METRICS = ("macs", "flops", "memory", "activations")


def fingerprint(analysis):
    timeline = analysis.peak_memory()
    counts = {metric: analysis.metric(metric).by_module() for metric in METRICS}
    return {**counts, "peak": timeline.by_module()}


def check(model, inputs):
    """The weightless JIT analysis, and what is wrong with it."""
    runs = [
        Analysis(model, inputs, metric="macs", engine=engine, weightless=weightless)
        for engine in ("jit", "dispatch")
        for weightless in (True, False)
    ]
    first, expected = runs[0], fingerprint(runs[0])
    problems = [f"unsupported {op}" for metric in METRICS for op in first.metric(metric).unsupported_ops()]
    for run, name in zip(runs[1:], ("jit, real", "dispatch", "dispatch, real")):
        problems += [
            f"{key} differs on {name}" for key, value in fingerprint(run).items() if value != expected[key]
        ]
    return first, problems


def cases():
    """Each model's name, builder, and published GMACs."""
    for name in torchvision.models.list_models(torchvision.models):
        weights = next(iter(torchvision.models.get_model_weights(name)))
        side = weights.transforms().crop_size[0]
        yield (
            name,
            (lambda name=name, side=side: zoo.torchvision_model(name, side=side)),
            weights.meta["_ops"],
        )
    for name in zoo.TIMM_MODELS:
        yield f"timm:{name}", (lambda name=name: zoo.timm_model(name)), None
    for name in zoo.OTHER_MODELS:
        yield name, (lambda name=name: zoo.other_model(name)), None


def main(wanted):
    warnings.simplefilter("ignore")
    rows, failed = [], 0
    for name, build, published in cases():
        if wanted and name not in wanted:
            continue
        analysis, problems = check(*build())
        gmacs = round(analysis.total() / 1e9, 3)
        if published is not None and gmacs != published:
            problems.append("differs from the published figure")
        if problems:
            failed += 1
        rows.append([name, gmacs, published, analysis.weightless, "; ".join(problems) or "ok"])
        print(*rows[-1], file=sys.stderr, flush=True)
    print(tabulate(rows, ["model", "GMACs", "published", "weightless", ""], floatfmt=".3f"))
    print(f"{len(rows) - failed} of {len(rows)} models pass")
    return 1 if failed or not rows else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
