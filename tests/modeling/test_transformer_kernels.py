"""The CPU kernels for a frozen transformer, against PyTorch's own."""

import pytest
import torch
from timm.models.vision_transformer import Block
from torch.nn import functional as F

from cst_d2.modeling.kernels.transformer import OneDnnKernels
from cst_d2.modeling.precision import reduced_dtype


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-5), (torch.bfloat16, 0.03)])
@torch.no_grad()
def test_a_block_gives_pytorchs_output(dtype, error):
    if dtype is torch.bfloat16 and not reduced_dtype(torch.device("cpu")):
        pytest.skip("This CPU has no bf16.")
    torch.manual_seed(0)
    block, tokens = Block(48, 3).eval(), torch.randn(2, 37, 48)
    with torch.profiler.profile(acc_events=True) as profile, OneDnnKernels(dtype):
        found = block(tokens)
    assert not any("addmm" in event.key or "attention" in event.key for event in profile.key_averages())
    torch.testing.assert_close(found, block(tokens), atol=error, rtol=0)


@pytest.mark.parametrize("option", [{"attn_mask": torch.ones(5, 5).tril()}, {"scale": 2.0}, {"is_causal": True}])
def test_attention_with_options_is_left_to_pytorch(option):
    parts = torch.randn(3, 1, 2, 5, 4)
    with OneDnnKernels(torch.float32):
        found = F.scaled_dot_product_attention(*parts, **option)
    assert torch.equal(found, F.scaled_dot_product_attention(*parts, **option))
