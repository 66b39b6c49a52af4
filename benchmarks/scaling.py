"""A 70B model without weights, and cost against length and modules: `python -m benchmarks.scaling`."""

import json
import sys
import time
import tracemalloc
import warnings

import torch
from torch import nn

from benchmarks import zoo
from benchmarks.timing import Race, Targets, in_child, in_children, peak_rss
from jitcount import Analysis, diff

STEPS = 200
BLOCKS = 150
PROCESSES = 3
ENGINES = ("jit", "dispatch")


class Unrolled(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(64, 64)
        self.head = nn.Linear(64, 10)

    def forward(self, sequence):
        state, outputs = None, []
        for step in sequence:
            state = self.cell(step, state)
            outputs.append(self.head(state))
        return torch.stack(outputs)


def allocated(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def work_on(sequence, what):
    """A function that counts on one engine, or that makes the timeline of a finished count."""
    model = Unrolled().eval()
    if what in ENGINES:
        return lambda: Analysis(model, sequence, engine=what).by_module()
    analysis = Analysis(model, sequence)
    analysis.total()
    return lambda: analysis.peak_memory().by_module()


def growth(what):
    short, long = (work_on(torch.rand(steps, 4, 64), what) for steps in (STEPS, 10 * STEPS))
    time_ratio = Race({"short": short, "long": long}, 8).ratio("long", "short")
    return {"time": time_ratio, "Python memory": allocated(long) / allocated(short)}


def questions_about(blocks):
    """Functions that each ask one thing of a finished count. The budget needs a chunk in every block."""
    model = nn.Sequential(
        *(nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 8)) for _ in range(blocks))
    )
    analysis = Analysis(model, torch.ones(64, 8))
    plan = analysis.plan_chunks(12000)
    assert plan.fits and len(plan) == blocks
    return {
        "chunk plan": lambda: analysis.plan_chunks(12000),
        "chunk plan that does not fit": lambda: analysis.plan_chunks(1),
        "chunked timeline": lambda: analysis.peak_memory(chunks=plan),
        "page": lambda: analysis.report().to_html(),
        "diff": lambda: str(diff(analysis, analysis)),
    }


def growth_in_modules(_):
    few, many = questions_about(BLOCKS), questions_about(10 * BLOCKS)
    return {what: Race({"few": few[what], "many": many[what]}, 4).ratio("many", "few") for what in few}


def llama(engine):
    model, inputs = zoo.llama_70b()
    start = time.perf_counter()
    macs = Analysis(model, inputs, metric="macs", engine=engine, strict=True).by_module()[""]
    return {"macs": macs, "seconds": time.perf_counter() - start, "rss": peak_rss()}


def child(task, argument):
    print(json.dumps({"growth": growth, "modules": growth_in_modules, "llama": llama}[task](argument)))


def main():
    targets = Targets()
    for engine in ENGINES:
        result = in_child(__spec__.name, "llama", engine)
        print(f"Llama-3-70B, {engine}: {result['macs'] / 1e12:.3f} TMACs in {result['seconds']:.1f} s")
        error = abs(round(result["macs"] / 1e12, 3) - 306.669)
        targets.at_most(f"Llama-3-70B, {engine}: TMACs off 306.669", error, 0)
        targets.at_most(f"Llama-3-70B, {engine}: peak RSS in GiB", result["rss"] / 2**30, 2)
    for what in (*ENGINES, "timeline"):
        for measure, ratios in in_children(PROCESSES, __spec__.name, "growth", what).items():
            targets.at_most(f"{what}, 10x longer: {measure}", ratios, 12)
    for what, ratios in in_children(PROCESSES, __spec__.name, "modules", "").items():
        targets.at_most(f"{what}, 10x the modules: time", ratios, 15)
    return targets.finish()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    sys.exit(child(*sys.argv[2:]) if "--child" in sys.argv else main())
