"""`jitcount run`: from the options to an analysis that has run."""

from __future__ import annotations

import os
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from jitcount.analysis import Analysis, analysis_of, queries_of
from jitcount.capture.base.describe import summarise, tensors_in
from jitcount.cli.inputs import GivenInputs, parse_dtype, parse_inputs
from jitcount.cli.isolation import isolated
from jitcount.cli.targets import Target, build_target
from jitcount.cli.views import parse_keywords
from jitcount.errors import BadValueError, JitcountError, ModelError, ValuesAbsentError, check_name
from jitcount.recording import record
from jitcount.sources import ENGINES, Arguments, split_inputs

_OPTIMIZERS = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW, "sgd": torch.optim.SGD, "none": None}


def _inputs(options: Namespace, target: Target, folder: Path) -> GivenInputs:
    model = target.model
    if target.inputs is not None and not options.input:
        args, kwargs, _ = split_inputs(target.inputs)
        inputs = GivenInputs(list(args), kwargs)
    else:
        groups = options.input or [[spec] for spec in target.default_specs]
        if not groups and not options.arg:
            raise BadValueError("the model needs an input; give one, as in --input 1x3x224x224")
        floats = (each.dtype for each in model.parameters() if each.is_floating_point())
        first_name = getattr(model, "main_input_name", "")
        inputs = parse_inputs(groups, next(floats, torch.float32), first_name, folder)
    for name, value in parse_keywords(options.arg, "--arg").items():
        inputs.add(name, value)
    return inputs


def analyse(options: Namespace, activity: bool) -> Analysis:
    """Builds the target and its inputs, and runs it."""
    optimizer, dtype = _check_options(options)
    needs_values = activity or options.train or options.no_weightless
    keywords = parse_keywords(options.model_arg, "--model-arg")
    folder = Path.cwd()  # the model may move to another, and need to stay there while it runs
    with isolated(options.target, options.owns_process):
        torch.manual_seed(0)  # random weights are the same each time, and so are counts that depend on them
        target = build_target(options.target, keywords, options.weights, needs_values)
        model = target.model
        if dtype is not None:
            model.to(dtype)
        given = _inputs(options, target, folder)
        inputs = Arguments(tuple(given.args), given.kwargs, are_random=given.random)
        if options.train:
            model.train()
            analysis = _training_step(model, inputs, optimizer, activity)
        else:
            model.eval()
            analysis = _forward_pass(model, inputs, options, activity, folder)
    return _with_caveats(analysis, target)


def _with_caveats(analysis: Analysis, target: Target) -> Analysis:
    """The result has no model, so none of the user's code can run from here on."""
    queries = queries_of(analysis)
    graph = queries.graph()
    notes = [*graph.run.notes, *dict.fromkeys(target.notes)]
    gaps = [*graph.run.gaps, *dict.fromkeys(target.gaps)]
    return analysis_of(graph.with_run(notes=notes, gaps=gaps), queries.settings)


def _check_options(options: Namespace) -> tuple[str, torch.dtype | None]:
    """Before the model is built, which may take long. It returns the optimizer's name and the dtype."""
    check_name("engine", options.engine, ENGINES)
    optimizer = check_name("optimizer", options.optimizer or "adam", _OPTIMIZERS)
    if options.optimizer and not options.train:
        raise BadValueError("--optimizer goes with --train")
    if options.train and (options.cache or options.engine == "jit"):
        raise BadValueError("--train records a real step, so it takes neither --cache nor --engine jit")
    dtype = None if options.dtype is None else parse_dtype(options.dtype)
    if dtype is not None and not dtype.is_floating_point:
        raise BadValueError(f"--dtype must be a floating-point type, not {options.dtype}")
    return optimizer, dtype


def _forward_pass(
    model: nn.Module, inputs: Arguments, options: Namespace, activity: bool, folder: Path
) -> Analysis:
    weightless = not options.no_weightless
    cache = None if options.cache is None else folder / os.path.expanduser(options.cache)
    analysis = Analysis(model, inputs, engine=options.engine, weightless=weightless, cache=cache)
    try:
        queries_of(analysis).graph(activity)
    except ValuesAbsentError as error:
        raise JitcountError(
            f"{error} (for timm: and hf:, add --weights random or --weights pretrained)"
        ) from error
    return analysis


def _loss(output: Any) -> tuple[Tensor, str]:
    """What to differentiate, and what to call it."""
    own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if isinstance(own, Tensor):
        return own, "the model's own"
    parts = tensors_in(output) or tensors_in(getattr(output, "__dict__", {}))
    sums = [each.sum() for each in parts if each.requires_grad]
    if not sums:
        raise BadValueError("--train needs an output that depends on a trainable parameter")
    return sum(sums[1:], sums[0]), "the sum of the outputs"


def _training_step(model: nn.Module, inputs: Arguments, optimizer_name: str, activity: bool) -> Analysis:
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    kind = _OPTIMIZERS[optimizer_name]
    optimizer = kind(trainable, lr=1e-3) if kind and trainable else None
    given = summarise(inputs.args, inputs.kwargs)
    try:
        with record(model, activity=activity) as step:
            loss, loss_name = _loss(model(*inputs.args, **inputs.kwargs))
            loss.backward()
            if optimizer is not None:
                optimizer.step()
    except JitcountError:
        raise
    except Exception as error:
        raise ModelError(
            f"the training step failed on inputs ({given}): {type(error).__name__}: {error}"
        ) from error
    # A recording knows neither its inputs nor what the block was for.
    queries = queries_of(step)
    graph = queries.graph().with_run(inputs=given, random_inputs=inputs.are_random)
    graph = graph.with_note(f"One training step. The loss is {loss_name}; the optimizer is {optimizer_name}.")
    return analysis_of(graph, queries.settings)
