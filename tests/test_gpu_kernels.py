"""Rules for CUDA's fused kernels: on meta tensors everywhere, and for real where there is a GPU."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import jitcount
from jitcount.capture.base.describe import describe
from jitcount.capture.base.facts import KernelFacts
from jitcount.graph import Call, Inputs
from jitcount.handles import METRICS
from tests.models import answers, count, op

aten = torch.ops.aten
cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def recorded_macs(kernel, *args, **kwargs):
    with jitcount.record(metric="macs", strict=True) as run:
        kernel(*args, **kwargs)
    return run.total()


QUERY, KEY = meta(2, 4, 16, 32), meta(2, 4, 24, 32)
ATTENTION_MACS = 2 * 4 * 16 * 24 * (32 + 32)


@pytest.mark.parametrize(
    ("kernel", "rest"),
    [
        (aten._scaled_dot_product_flash_attention, ()),
        (aten._scaled_dot_product_efficient_attention, (None, False)),
        (aten._scaled_dot_product_cudnn_attention, (None, False)),
    ],
)
def test_attention_with_heads_first(kernel, rest):
    assert recorded_macs(kernel, QUERY, KEY, KEY, *rest) == ATTENTION_MACS


@pytest.mark.parametrize(
    ("kernel", "rest"),
    [
        (aten._flash_attention_forward, (None, None, 16, 24, 0.0, False, False)),
        (aten._efficient_attention_forward, (None, None, None, None, None, 0.0, 0)),
    ],
)
def test_attention_with_tokens_first(kernel, rest):
    query, key = QUERY.transpose(1, 2), KEY.transpose(1, 2)
    assert recorded_macs(kernel, query, key, key, *rest) == ATTENTION_MACS


def test_attention_over_ragged_lengths_is_unsupported():
    tokens, offsets = meta(40, 4, 32), meta(3, dtype=torch.int32)
    with pytest.raises(jitcount.JitcountError, match="_flash_attention_forward"):
        recorded_macs(
            aten._flash_attention_forward, tokens, tokens, tokens, offsets, offsets, 24, 24, 0.0, False, False
        )


def test_scaled_matmul():
    left, right = meta(32, 64, dtype=torch.float8_e4m3fn), meta(16, 64, dtype=torch.float8_e4m3fn).t()
    scale = meta(dtype=torch.float32)
    assert (
        recorded_macs(torch._scaled_mm, left, right, scale, scale, out_dtype=torch.bfloat16) == 32 * 64 * 16
    )


@pytest.mark.parametrize(
    ("left", "right", "macs"),
    [
        ((48, 32), (3, 32, 16), 48 * 32 * 16),
        ((3, 48, 32), (32, 64), 48 * 32 * 64),
        ((48, 32), (32, 16), 48 * 32 * 16),
        ((3, 48, 32), (3, 32, 16), 3 * 48 * 32 * 16),
    ],
)
def test_grouped_matmul(left, right, macs):
    offsets = None if len(left) == len(right) == 3 else meta(3, dtype=torch.int32)
    assert recorded_macs(torch._grouped_mm, meta(*left), meta(*right), offsets) == macs


def test_cudnn_recurrent_stack():
    weights = list(nn.GRU(3, 5, 2, bidirectional=True, device="meta").parameters())
    source, state = meta(7, 2, 3, dtype=torch.float32), meta(4, 2, 5, dtype=torch.float32)
    facts = KernelFacts(
        aten._cudnn_rnn.default,
        (source, weights, 4, None, state, None, 3, 5, 0, 2, False, 0.0, False, True, [], None),
        {},
    )
    call = Call(facts.schema, facts.inputs, (describe(meta(7, 2, 10)),))
    rule = METRICS["macs"].find(facts.schema)
    assert rule(Inputs(call), call.outputs) == 14 * 2 * 15 * ((3 + 5) + (10 + 5))


@cuda
def test_real_fused_kernels(engine):
    query = torch.rand(2, 4, 16, 32, device="cuda", dtype=torch.float16)
    assert count(op(F.scaled_dot_product_attention), (query,) * 3, engine=engine) == 8 * 256 * 64
    assert count(nn.LSTM(3, 5).cuda(), torch.rand(7, 2, 3, device="cuda"), engine=engine) == 14 * 20 * 8


@cuda
def test_weightless_equals_real_on_cuda(engine):
    model = nn.DataParallel(nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()).cuda().eval())
    image = torch.rand(2, 3, 8, 8, device="cuda")
    weightless, real = (
        jitcount.Analysis(model, image, engine=engine, weightless=each) for each in (True, False)
    )
    assert answers(weightless) == answers(real)
