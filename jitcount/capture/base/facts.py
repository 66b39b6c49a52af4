"""What is known about a kernel call from its operator and its arguments' shapes, worked out once."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from jitcount.capture.base.describe import Layout, describe, freeze, is_ordinary, map_leaves, tensors_in
from jitcount.graph import Call, Schema
from jitcount.handles.contractions import CONTRACTIONS
from jitcount.handles.ignored import IGNORED_OPS, OVERWRITING, SHAPE_ONLY
from jitcount.handles.registry import family, names
from jitcount.handles.scatters import SCATTERS

COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd

# They update running statistics, which their schemas do not admit.
_UPDATE_STATISTICS = names(
    "native_batch_norm cudnn_batch_norm miopen_batch_norm batch_norm_update_stats batch_norm_gather_stats "
    "batch_norm_gather_stats_with_counts"
)
_ASSERTIONS = names("_assert_async _linalg_check_errors")
# Their results' shapes follow from values, though no tag says so.
_VALUE_SHAPED = names("_pack_padded_sequence _nested_tensor_from_mask_left_aligned _local_scalar_dense")
_BLANK = frozenset(name for name in IGNORED_OPS if "empty" in name)
# Code that is known to be sound passes uninitialised memory as their first argument.
_ACCEPT_BLANK = SCATTERS | names(
    "baddbmm addmm clone _to_copy select_scatter slice_scatter masked_scatter masked_fill"
)
_UNDECLARED_VIEWS = names("_unsafe_view unsafe_split unsafe_split_with_sizes")
_ROUTINE = names("_to_copy clone")
_INDEX = names("index _unsafe_index")
_LAZY_VIEWS = names("_conj _neg_view")  # they set a flag that a layout does not carry


@cache
def schema_from(text: str, tags: tuple[Any, ...] = ()) -> Schema:
    """Our schema for one of torch's."""
    source = torch._C.parse_schema(text)
    arguments = source.arguments
    written = tuple(i for i, each in enumerate(arguments) if each.alias_info and each.alias_info.is_write)
    labels = {tag.name for tag in tags} - {"core", "generated", "pt2_compliant_tag"}
    aliased = [result.alias_info is not None for result in source.returns]
    if "inplace_view" in labels or source.name in _UNDECLARED_VIEWS or (any(aliased) and not written):
        labels.add("view")
    elif aliased and all(aliased):
        labels.add("returns_argument")
    outs = tuple(index for index in written if arguments[index].kwarg_only)
    return Schema(source.name, tuple(each.name for each in arguments), written, outs, frozenset(labels))


class KernelFacts:
    """One operator on one set of argument layouts and constants. It outlives the run, so keeps no tensor."""

    def __init__(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.func = func
        schema, arguments = _bind(func, args, kwargs)
        by_name = dict(zip(schema.arguments, arguments))
        if schema.name in _UPDATE_STATISTICS and by_name.get("training", True):
            statistics = (schema.arguments.index("running_mean"), schema.arguments.index("running_var"))
            schema = replace(schema, written=statistics)
        self.schema, name, tags = schema, schema.name, schema.tags
        self.inputs = tuple(map(describe, arguments))

        tensors = tensors_in(arguments)
        owners = [i for i, value in enumerate(self.inputs) for _ in value.tensors()]
        self.is_view = "view" in tags
        self.is_blank = name in _BLANK
        self.is_constant = name == "aten::lift_fresh"
        self.is_assertion = name in _ASSERTIONS
        self.is_contraction = CONTRACTIONS.get(schema) is not None
        self.is_random = "nondeterministic_seeded" in tags and _draws(by_name)
        self.generator = isinstance(by_name.get("generator"), torch.Generator)
        self.decomposes = _is_composite(func, tensors)
        masks = [index for index in by_name.get("indices") or () if _is_mask(index)] if name in _INDEX else ()
        dynamic = bool(masks) if name in _INDEX else "dynamic_output_shape" in tags
        self.reads_values = dynamic or "data_dependent_output" in tags or name in _VALUE_SHAPED

        # Positions in the call's tensors: those that it changes, and those whose values it uses.
        self.written = [i for i, owner in enumerate(owners) if owner in schema.written]
        data_free = self.is_view or (name in IGNORED_OPS and not self.reads_values and not self.is_assertion)
        first = int(name in SHAPE_ONLY)
        self.used = [] if data_free else [i for i, owner in enumerate(owners) if owner >= first]
        tolerant = family(name) in _ACCEPT_BLANK | OVERWRITING
        self.needs_data = [i for i in self.used if i not in self.written and (owners[i] or not tolerant)]

        # Whether every call of this operator contracts nothing, and changes at most its first argument.
        self.is_routine = (
            bool({"pointwise", "view"} & tags or name in _ROUTINE)
            and schema.written in ((), (0,))
            and not self.decomposes
            and not self.is_constant
        )

        # Whether the call can be made again from a description alone.
        self.replayable = (
            isinstance(func, torch._ops.OpOverload)
            and name not in _LAZY_VIEWS
            and "c10d" not in name
            and all(map(is_ordinary, tensors))
            and not any(value.kind == "opaque" for each in self.inputs for value in (each, *each.items))
        )
        self.template: Any = map_leaves((args, kwargs), Tensor, Layout.of) if self.replayable else None
        # Whether its one result is laid out the same each time, and so need not be looked at again.
        self._is_static = self.replayable and not self.written and bool({"pointwise", "view"} & tags)
        self._static_call: Call | None = None
        self.calls: dict[Any, Call] = {}
        self.prediction: Any = None

    def call_for(self, result: Any, outputs: list[Tensor]) -> Call:
        """The call that gave this result, whose tensors are appended to `outputs`."""
        if self._static_call is not None:
            outputs.append(result)
            return self._static_call
        results = result if isinstance(result, tuple) else () if result is None else (result,)
        if self.reads_values and not tensors_in(results):
            results = ()  # a value that was read is data, and no part of the graph
        key = freeze(results, outputs)
        call = self.calls.get(key)
        if call is None:
            call = Call(self.schema, self.inputs, tuple(map(describe, results)))
            if not self.reads_values:
                self.calls[key] = call
        if self._is_static and type(result) is Tensor:
            self._static_call = call
        return call


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _draws(arguments: dict[str, Any]) -> bool:
    """Attention, recurrent and dropout kernels are tagged random even when their dropout is off."""
    off = arguments.get("train", arguments.get("training")) is False
    return not off and arguments.get("dropout_p", arguments.get("dropout", 1)) != 0


@cache
def _tags(func: Any) -> tuple[Any, ...]:
    """torch leaves some overloads of an elementwise op or a reduction untagged; they take their kin's tag."""
    kinds = {torch.Tag.pointwise, torch.Tag.reduction}
    namespace, _, name = family(func._schema.name).partition("::")
    kin = getattr(getattr(torch.ops, namespace), name, func.overloadpacket)
    inherited = kinds.intersection(tag for overload in kin.overloads() for tag in getattr(kin, overload).tags)
    return (*func.tags, *(inherited if len(inherited) == 1 and kinds.isdisjoint(func.tags) else ()))


def _bind(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Schema, list[Any]]:
    """The operator's schema, and one argument for each of its parameters."""
    if not isinstance(func, torch._ops.OpOverload):
        given = [*args, *kwargs.values()]
        known = ("query", "key", "value") if func.name() == "flex_attention" else ()
        parameters = (*known, *(f"argument_{i}" for i in range(len(known), len(given))))
        return Schema(f"higher_order::{func.name()}", parameters), given
    rest = [kwargs.get(each.name, each.default_value) for each in func._schema.arguments[len(args) :]]
    return schema_from(str(func._schema), _tags(func)), [*args, *rest]


def _backend(tensor: Tensor) -> str:
    device = {"meta": "Meta"}.get(tensor.device.type, tensor.device.type.upper())
    if is_ordinary(tensor) or tensor.is_quantized:
        return "Quantized" * tensor.is_quantized + device
    kinds = {torch.strided: "NestedTensor" * tensor.is_nested, torch.sparse_coo: "Sparse"}
    return ("Mkldnn" if tensor.is_mkldnn else kinds.get(tensor.layout, "SparseCsr")) + device


def _is_composite(func: Any, tensors: list[Tensor]) -> bool:
    """Whether the op is made of other ops. Such ops reach the observer whole in inference mode."""
    if not isinstance(func, torch._ops.OpOverload) or not torch._C._dispatch_has_kernel(func.name()):
        return False
    keys = {"CompositeExplicitAutograd", *map(_backend, tensors)}
    if any(tensor.is_nested for tensor in tensors):
        keys.add("CompositeImplicitAutogradNestedTensor")
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    parsed = [getattr(torch._C.DispatchKey, key, None) for key in keys]
    return has_kernel(func.name(), COMPOSITE) and not any(
        key and has_kernel(func.name(), key) for key in parsed
    )


_memos: dict[Any, dict[Any, KernelFacts]] = {}


def facts_memo() -> dict[Any, KernelFacts]:
    """The plans made so far under the settings that steer torch's choice of layouts."""
    backends = torch.backends
    settings = (
        torch.get_default_dtype(),
        torch.get_num_threads(),
        backends.mkldnn.enabled,
        backends.cudnn.enabled,
    )
    return _memos.setdefault(settings, {})


def remember(memo: dict[Any, KernelFacts], key: Any, facts: KernelFacts, limit: int) -> None:
    if len(memo) >= limit:
        memo.clear()
    memo[key] = facts
