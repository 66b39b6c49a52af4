"""What evaluate, record and show cost, as ratios: `python -m benchmarks.overhead`."""

import subprocess
import sys
import tempfile
import warnings

import torch
from torch.utils.flop_counter import FlopCounterMode

import jitcount
from benchmarks import zoo
from benchmarks.timing import Targets, race
from jitcount.capture.base.describe import tensors_in
from jitcount.sources import split_inputs


def evaluating(targets):
    from spikingjelly.activation_based.functional import reset_net

    model, frames = zoo.spiking_resnet(sew=True)
    batches = [frames] * 3

    def plain():
        with torch.no_grad():
            for batch in batches:
                reset_net(model)
                model(batch)

    def evaluate(metrics):
        options = {
            "crossbar": jitcount.CrossbarConfig(),
            "reset": reset_net,
            "batch_dim": 1,
            "progress": False,
        }
        return lambda: jitcount.evaluate(model, batches, metrics=metrics, **options)

    seconds = race(
        {"plain": plain, "events": evaluate(()), "all": evaluate(("flops", "memory", "synops"))}, 15
    )
    targets.at_most("evaluate with event counts / forward", seconds["events"] / seconds["plain"], 1.2)
    targets.at_most("with FLOPs, memory and SynOps too / forward", seconds["all"] / seconds["plain"], 1.5)


def recording(targets, name, model, inputs):
    args, kwargs, _ = split_inputs(inputs)
    optimizer = torch.optim.SGD(model.train().parameters(), lr=1e-6, momentum=0.9)

    def step():
        optimizer.zero_grad()
        tensors_in(model(*args, **kwargs))[0].mean().backward()
        optimizer.step()

    def ours():
        with jitcount.record(model) as run:
            step()
        return run.by_module()

    def theirs():
        with FlopCounterMode(display=False) as mode:
            step()
        return mode.get_flop_counts()

    seconds = race({"plain": step, "record": ours, "FlopCounterMode": theirs}, 31)
    print(f"{name}: " + ", ".join(f"{key} {1e3 * each:.1f} ms" for key, each in seconds.items()))
    targets.at_most(
        f"{name} step: record / FlopCounterMode", seconds["record"] / seconds["FlopCounterMode"], 1
    )


def showing(targets):
    def command(*arguments):
        return lambda: subprocess.run(
            [sys.executable, "-m", "jitcount", *arguments], check=True, capture_output=True
        )

    with tempfile.TemporaryDirectory() as folder:
        run = ("run", "torchvision.models:resnet50", "--input", "1x3x224x224")
        command(*run, "--save", f"{folder}/run.json")()
        seconds = race({"run": command(*run), "show": command("show", f"{folder}/run.json")}, 5)
    print(f"ResNet-50: run {seconds['run']:.2f} s, show {seconds['show']:.2f} s")
    targets.at_least("jitcount run / jitcount show", seconds["run"] / seconds["show"], 10)


def main():
    targets = Targets()
    evaluating(targets)
    recording(targets, "ResNet-18", *zoo.torchvision_model("resnet18", batch=2))
    recording(targets, "small GPT-2", *zoo.other_model("gpt2"))
    showing(targets)
    return targets.finish()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    sys.exit(main())
