"""Checks that whole libraries are counted: `python -m benchmarks.architectures [--resume FILE] [NAME ...]`.

It builds every causal and masked language model of transformers at its default config, and one model of every
timm family, on the meta device. Where plain torch can run a forward pass there, jitcount must neither fail
nor be incomplete. Names are such as `causal:llama`, `masked:bert` and `timm:resnet`.

Each model has a forked process, which is ended if it takes too long or too much memory. Linux only.
"""

import argparse
import gc
import inspect
import json
import multiprocessing
import os
import sys
import time
import warnings
from collections import Counter, defaultdict
from contextlib import nullcontext
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch
from tabulate import tabulate
from torch.utils._pytree import tree_map_only

from jitcount import Analysis
from jitcount.errors import JitcountError, check_name

METRICS = ("macs", "flops", "memory", "activations")
TOKENS = 16
MOST_SECONDS = 300
MOST_BYTES = 4 * 2**30

COUNTED, MISSED, LEFT_OUT = "counted", "missed", "torch cannot run"


class Outcome(NamedTuple):
    verdict: str
    reason: str = ""


# The models. A builder takes a dtype, and returns a model and the sets of keyword arguments to try.


def language_model(auto_class, model_type, dtype):
    import transformers

    config = transformers.AutoConfig.for_model(model_type)
    model = auto_class.from_config(config, dtype=dtype)
    inputs = {"input_ids": torch.ones(1, TOKENS, dtype=torch.long)}
    return model, [inputs, {**inputs, "use_cache": False}]  # some default configs do not suit their cache


def timm_model(name, dtype):
    import timm

    model = timm.create_model(name).to(dtype)
    first_parameter, *_ = inspect.signature(model.forward).parameters
    return model, [{first_parameter: torch.ones(1, *model.pretrained_cfg["input_size"], dtype=dtype)}]


def builders():
    """By name."""
    os.environ["HF_HUB_OFFLINE"] = "1"  # some configs and models would fetch their parts
    import timm
    import transformers
    from transformers.models.auto import modeling_auto

    transformers.logging.set_verbosity_error()
    _ = transformers.LlamaForCausalLM  # it imports what all models share, once for all the processes
    found = {}
    for kind, auto_class, model_types in [
        ("causal", transformers.AutoModelForCausalLM, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
        ("masked", transformers.AutoModelForMaskedLM, modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
    ]:
        for model_type in model_types:
            found[f"{kind}:{model_type}"] = partial(language_model, auto_class, model_type)
    for family in timm.list_modules():
        first = timm.list_models(module=family)[0]
        found[f"timm:{family}"] = partial(timm_model, first)
    return found


# One model


def described(error):
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:300]}"


def run_by_torch(build, dtype):
    """A model and its inputs, once plain torch has run them on the meta device."""
    with torch.device("meta"):
        model, candidates = build(dtype)
    model.eval()
    # Some models make tensors on the default device.
    for inputs, context in product(candidates, [nullcontext(), torch.device("meta")]):
        try:
            with torch.no_grad(), context:
                model(**inputs)
        except Exception as error:
            failure = error
        else:
            return model, inputs
    raise failure


def runnable(build):
    try:
        return run_by_torch(build, torch.float32)
    except Exception:
        return run_by_torch(build, torch.bfloat16)  # the grouped products of experts take no other on meta


def count(model, inputs):
    """Raises if a count fails or is incomplete. It tries each engine, and inputs with and without values."""
    for options, device in [({}, "meta"), ({"engine": "dispatch"}, "cpu")]:
        arguments = tree_map_only(torch.Tensor, partial(torch.ones_like, device=device), inputs)
        analysis = Analysis(model, arguments, strict=True, **options)
        for metric in METRICS:
            if analysis.metric(metric).total() <= 0:
                raise AssertionError(f"it counts no {metric}")
        analysis.peak_memory()


def examine(build, send):
    """Sends the outcome. Once torch has run the model it sends a miss, in case it gets no further."""
    verdict = LEFT_OUT
    try:
        model, inputs = runnable(build)
        verdict = MISSED
        send(Outcome(verdict))
        count(model, inputs)
    except Exception as error:
        send(Outcome(verdict, described(error)))
    else:
        send(Outcome(COUNTED))


def resident_bytes(process):
    with open(f"/proc/{process.pid}/statm") as sizes:
        return int(sizes.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def supervise(process, most_seconds, most_bytes):
    """Waits for the process, or ends it. Returns what went wrong, or None."""
    deadline = time.monotonic() + most_seconds
    trouble = None
    while process.is_alive() and trouble is None:
        if time.monotonic() > deadline:
            trouble = f"it took more than {most_seconds} s"
        elif resident_bytes(process) > most_bytes:
            trouble = f"it took more than {most_bytes / 2**30:.1f} GiB"
        else:
            process.join(0.05)
    process.kill()
    process.join()
    if trouble is None and process.exitcode != 0:
        return f"its process ended with code {process.exitcode}"
    return trouble


def outcome_of(build, most_seconds=MOST_SECONDS, most_bytes=MOST_BYTES):
    """Examines one model in a process of its own."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=examine, args=(build, sender.send), daemon=True)
    process.start()
    trouble = supervise(process, most_seconds, most_bytes)
    outcome = Outcome(LEFT_OUT)
    while receiver.poll():
        outcome = receiver.recv()
    if trouble and outcome.verdict != COUNTED:
        return outcome._replace(reason=trouble)
    return outcome


# All of them


def examine_all(builds, progress=None):
    """Outcomes by name. They are kept in the file `progress`, of whose models only the misses run again."""
    outcomes = {}
    if progress and progress.exists():
        outcomes = {name: Outcome(*fields) for name, fields in json.loads(progress.read_text()).items()}
    for name, build in builds.items():
        if name in outcomes and outcomes[name].verdict != MISSED:
            continue
        outcomes[name] = outcome_of(build)
        print(name, *outcomes[name], file=sys.stderr, flush=True)
        if progress:
            progress.write_text(json.dumps(outcomes))
    return {name: outcomes[name] for name in builds}


def summarise(outcomes):
    """Prints the misses and the totals, and returns the exit code."""
    totals = defaultdict(Counter)
    for name, outcome in outcomes.items():
        totals[name.partition(":")[0]][outcome.verdict] += 1
        if outcome.verdict == MISSED:
            print(f"{name}: {outcome.reason}")
    verdicts = [COUNTED, MISSED, LEFT_OUT]
    rows = [[kind, *(total[verdict] for verdict in verdicts)] for kind, total in totals.items()]
    print(tabulate(rows, ["models", *verdicts]))
    seen = {outcome.verdict for outcome in outcomes.values()}
    return 0 if COUNTED in seen and MISSED not in seen else 1


def warm_up():
    """Imports, once for all the processes, what a first count and torch's meta kernels import."""
    with torch.device("meta"):
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)).eval()
        model(torch.ones(2, 2))
    count(model, {"input": torch.ones(2, 2)})
    gc.freeze()  # or each process would copy the pages of all that the libraries hold


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition(":")[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help="the models to examine; by default, all")
    parser.add_argument("--resume", type=Path, metavar="FILE", help="keep outcomes here, and go on from them")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    known = builders()
    try:
        builds = {name: known[check_name("model", name, known)] for name in options.names or known}
    except JitcountError as error:
        parser.error(str(error))
    warm_up()
    return summarise(examine_all(builds, options.resume))


if __name__ == "__main__":
    sys.exit(main())
