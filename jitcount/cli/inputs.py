"""Inputs as people type them: shapes with names and dtypes, or files."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jitcount.capture.base.describe import dtype_name, map_leaves
from jitcount.errors import BadValueError, check_name

_DTYPES = {name: dtype for name, dtype in vars(torch).items() if isinstance(dtype, torch.dtype)}
_DTYPES |= {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32, "fp64": torch.float64}
_FILE = re.compile(r"(.+\.(?:pt|pth|npy))(?::(\w+))?", re.IGNORECASE)
_SHAPE = re.compile(r"\d+(?:(?:\s*[x×*,]\s*|\s+)\d+)*\s*,?", re.ASCII | re.IGNORECASE)
_BRACKETS = re.compile(r"(?:torch\.Size)?\s*(?:\(\[(.*)\]\)|\((.*)\)|\[(.*)\])")


@dataclass
class GivenInputs:
    args: list[Any] = field(default_factory=list)
    kwargs: dict[str, Any] = field(default_factory=dict)
    random: bool = False

    def add(self, name: str | None, value: Any) -> None:
        if name is None:
            self.args.append(value)
        elif name in self.kwargs:
            raise BadValueError(f"the input {name!r} is given twice")
        else:
            self.kwargs[name] = value


def parse_dtype(name: str) -> torch.dtype:
    return _DTYPES[check_name("dtype", name.strip().lower().removeprefix("torch."), _DTYPES)]


def parse_shape(text: str) -> tuple[int, ...]:
    brackets = _BRACKETS.fullmatch(text.strip())
    inside = ("".join(filter(None, brackets.groups())) if brackets else text).strip()
    if brackets and not inside:
        return ()
    shape = tuple(map(int, re.findall(r"\d+", inside))) if _SHAPE.fullmatch(inside) else (0,)
    if 0 in shape:
        raise BadValueError(
            f"cannot read the input {text!r}: give sizes above 0, as in 1x3x224x224, or a .pt or .npy file"
        )
    return shape


def _random_tensor(shape: tuple[int, ...], dtype: torch.dtype, name: str) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    try:
        if "mask" in name and not dtype.is_floating_point:
            return torch.ones(shape, dtype=dtype)
        if dtype.is_floating_point or dtype.is_complex:
            return torch.rand(shape, generator=generator).to(dtype)
        return torch.randint(2, shape, generator=generator).to(dtype)  # valid for any embedding table
    except (RuntimeError, TypeError) as error:
        raise BadValueError(
            f"cannot make a {dtype_name(dtype)} input of shape {shape}: {str(error).splitlines()[0]}"
        ) from error


def _load(path: Path) -> Any:
    """Never unpickles code: a .pt file may hold only tensors and plain containers."""
    try:
        if path.suffix.lower() != ".npy":
            return torch.load(path, map_location="cpu", weights_only=True)
        array = np.load(path, allow_pickle=False)
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
    except OSError as error:
        raise BadValueError(f"cannot read the input file {path}: {error.strerror or error}") from error
    except Exception as error:
        raise BadValueError(
            f"cannot read the input file {path}: it is damaged, or holds more than plain tensors"
        ) from error


def _specs(groups: list[list[str]]) -> list[str]:
    """`--input 1 3 224 224` is one shape, though the shell split it."""
    split_up = [all(word.strip(",x").isdigit() or word == "x" for word in words[1:]) for words in groups]
    return [spec for words, join in zip(groups, split_up) for spec in ([" ".join(words)] if join else words)]


def parse_inputs(groups: list[list[str]], float_dtype: torch.dtype, first_name: str) -> GivenInputs:
    """`first_name` is what the model calls its first input; token ids and masks default to int64."""
    inputs = GivenInputs()
    for spec in _specs(groups):
        named = re.fullmatch(r"\s*([A-Za-z_]\w*)\s*=(.*)", spec) if not Path(spec[:255]).is_file() else None
        name, text = (named[1], named[2].strip()) if named else (None, spec.strip())
        file = _FILE.fullmatch(text)
        if file is None:
            shape, _, dtype = text.partition(":")
            role = name or first_name * (not inputs.args)
            default = (
                torch.int64 if role.endswith(("_ids", "attention_mask")) or role == "labels" else float_dtype
            )
            inputs.add(
                name, _random_tensor(parse_shape(shape), parse_dtype(dtype) if dtype else default, role)
            )
            inputs.random = True
            continue

        def convert(tensor: Tensor, wanted: str | None = file[2]) -> Tensor:
            # NumPy's default is float64, which few models take.
            return tensor.to(
                parse_dtype(wanted) if wanted else float_dtype if tensor.is_floating_point() else tensor.dtype
            )

        loaded = map_leaves(_load(Path(file[1]).expanduser()), Tensor, convert)
        if name is None and isinstance(loaded, (Mapping, tuple, list)):
            for key, value in (
                loaded.items() if isinstance(loaded, Mapping) else ((None, each) for each in loaded)
            ):
                inputs.add(key, value)
        else:
            inputs.add(name, loaded)
    return inputs
