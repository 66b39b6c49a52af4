"""Small models and helpers that several test files use."""

import pytest
import torch
from torch import nn

from jitcount import Analysis

needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch has dropped it")

RUNS = []  # forward passes of Logged


class Wrap(nn.Module):
    """A module whose forward is `function(self, ...)`, with these children, parameters and attributes."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def op(function):
    return Wrap(lambda _, *args, **kwargs: function(*args, **kwargs))


def with_linear(function, **members):
    """`self.fc` costs 24 MACs a row."""
    return Wrap(function, fc=nn.Linear(4, 6), **members)


class Logged(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        RUNS.append(None)
        return self.inner(x)


class Threshold(nn.Module):
    def forward(self, x):
        return (x > 0).float()


def script_function(x):
    """For `torch.jit.script`, which needs a named function."""
    return x @ x.t()


def mlp(width=8, hidden=32):
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width)).eval()


def shared_model():
    """One 4 x 4 layer, owned by `left` and called once by each side."""
    layer = nn.Linear(4, 4, bias=False)
    return Wrap(lambda m, x: m.right(m.left(x)), left=nn.Sequential(layer), right=nn.Sequential(layer)).eval()


def spiking_model():
    return nn.Sequential(nn.Conv2d(3, 70, 3), Threshold(), nn.Conv2d(70, 5, 3, padding=1), Threshold()).eval()


def spikes(*shape, rate=0.2):
    return (torch.rand(shape) < rate).float()


HOSTILE = [
    "=1+1",
    "@cmd",
    "\x1b[2Jwiped",
    "<img src=x onerror=alert(1)>",
    "a|b\nc",
    "50%_$x$",
    "</script><b>",
    "\u202eback",
]


def hostile():
    """An analysis whose modules have those names."""
    model = nn.Sequential()
    for name in HOSTILE:
        model.add_module(name, nn.Linear(4, 4))
    return Analysis(model.eval(), spikes(2, 4))


@torch.library.custom_op("jitcount_tests::mystery", mutates_args=())
def mystery(x: torch.Tensor) -> torch.Tensor:
    return x * 2


def with_mystery():
    return with_linear(lambda m, x: m.odd(m.fc(x)), odd=op(mystery))


def count(model, inputs, metric="macs", **options):
    """The total, which must be complete."""
    return Analysis(model, inputs, metric=metric, strict=True, **options).total()


def answers(analysis):
    """All that the common queries say, for comparing two analyses."""
    timeline = analysis.peak_memory()
    metrics = [analysis.metric(name) for name in ("macs", "flops", "memory", "activations")]
    counts = [
        (each.by_module_and_operator(), each.unsupported_ops(), each.compare_ancestor_modes())
        for each in metrics
    ]
    return counts, timeline.during, timeline.after, timeline.peak_tensors, analysis.parameter_counts()
