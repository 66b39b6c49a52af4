"""CUDA's fused kernels, for real where there is a GPU. tests/prices has their rules without one."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import jitcount
from tests.models import answers, count, op

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_a_kernel_that_cannot_be_priced_is_named_under_strict():
    tokens = torch.empty(40, 4, 32, dtype=torch.bfloat16, device="meta")
    offsets = torch.empty(3, dtype=torch.int32, device="meta")
    ragged = (tokens, tokens, tokens, offsets, offsets, 24, 24, 0.0, False, False)
    with (
        pytest.raises(jitcount.JitcountError, match="_flash_attention_forward"),
        jitcount.record(metric="macs", strict=True),
    ):
        torch.ops.aten._flash_attention_forward(*ragged)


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
