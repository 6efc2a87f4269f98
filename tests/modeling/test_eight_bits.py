"""Linear layers in eight bits, against PyTorch's own in fp32."""

import pytest
import torch
from timm.models.vision_transformer import Block
from torch import nn
from torch.nn import functional as F

from cst_d2.modeling.kernels.eight_bits import EightBitLinears

pytestmark = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="The kernel is for x86 CPUs."
)


def past_the_first_block(x, weight, bias=None):
    with torch.no_grad(), EightBitLinears():
        for _ in range(4):
            F.linear(x, weight.clone())
        return F.linear(x, weight, bias)


@pytest.mark.parametrize("seed", range(5))
def test_each_token_is_exact_to_a_few_percent_however_large_the_others_are(seed):
    torch.manual_seed(seed)
    tokens = torch.randn(2, 9, 96) * torch.logspace(-3, 3, 9)[:, None]
    weight = torch.randn(40, 96) * torch.logspace(-1, 1, 40)[:, None]
    expected = tokens @ weight.T
    errors = (past_the_first_block(tokens, weight) - expected).norm(dim=2) / expected.norm(dim=2)
    assert 0 < errors.min() < errors.max() < 0.04


def test_the_largest_products_do_not_saturate():
    assert past_the_first_block(torch.ones(3, 64), torch.ones(5, 64)) == pytest.approx(torch.full((3, 5), 64.0))


def test_a_token_of_zeros_gives_the_bias():
    bias = torch.arange(5.0)
    assert torch.equal(past_the_first_block(torch.zeros(1, 8), torch.randn(5, 8), bias)[0], bias)


@torch.no_grad()
def test_only_the_first_block_stays_exact_and_the_batch_changes_nothing():
    torch.manual_seed(0)
    blocks, tokens = nn.Sequential(Block(48, 3), Block(48, 3)).eval(), torch.randn(2, 37, 48)
    kernels = EightBitLinears()
    with kernels:
        both = blocks(tokens)
    with kernels:
        first_block = blocks[0](tokens)
    with kernels:
        alone = blocks(tokens[:1])
    assert torch.equal(first_block, blocks[0](tokens))
    assert 0 < (both - blocks(tokens)).abs().max() < 0.03
    torch.testing.assert_close(alone, both[:1], atol=2e-3, rtol=0)
