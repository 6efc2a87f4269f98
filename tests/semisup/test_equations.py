import math

import pytest
import torch

from cst_d2.modeling.losses import reweighted_loss, softmax_focal_loss
from cst_d2.semisup.dcr import js_consistency, l1_consistency

FIRST = torch.tensor([[0.7, 0.2, 0.1], [1.0, 0.0, 0.0], [0.5, 0.5, 0.0], [0.3, 0.3, 0.4]])
SECOND = torch.tensor([[0.4, 0.5, 0.1], [0.0, 1.0, 0.0], [0.5, 0.0, 0.5], [0.3, 0.3, 0.4]])


def test_equation_4():
    # The distances are 0.6, 2, 1 and 0, and 2(1 − sigmoid d) = 2 / (1 + e^d).
    assert l1_consistency(FIRST, SECOND).tolist() == pytest.approx([0.708687, 0.238406, 0.537883, 1.0], abs=1e-6)


def test_equation_5():
    # Disjoint distributions differ by one bit. In the third row half of the mass is disjoint: JS = 0.5.
    assert js_consistency(FIRST, SECOND, 2)[1:].tolist() == pytest.approx([0.0, 0.25, 1.0], abs=1e-6)
    assert js_consistency(FIRST, SECOND, 1)[2] == pytest.approx(0.5)


def test_equation_6_in_both_forms():
    losses = torch.tensor([[2.0, 4.0, 1.0, 3.0, 2.0], [6.0, 2.0, 99.0, 99.0, 99.0]])
    weights = torch.tensor([[0.5, 0.25, 9.0, 9.0, 9.0], [9.0] * 5])  # a background box's weight has no effect
    foreground = torch.tensor([[1, 1, 0, 0, 0], [0, 0, 0, 0, 0]], dtype=torch.bool)
    background = torch.tensor([[0, 0, 1, 1, 1], [1, 1, 0, 0, 0]], dtype=torch.bool)
    pooled, printed = (
        reweighted_loss(losses, weights, foreground, background, separate_means=s) for s in (False, True)
    )
    assert pooled == pytest.approx((1 + 1 + 6 + 8) / 7)
    assert printed == pytest.approx(((2 / 2 + 6 / 3) + (0 + 8 / 2)) / 2)


def test_focal_loss():
    logits = torch.tensor([[0.75, 0.25], [0.75, 0.25]]).log()
    expected = [0.125 * math.log(4 / 3), 0.75**1.5 * math.log(4)]
    assert softmax_focal_loss(logits, torch.tensor([0, 1]), 1.5).tolist() == pytest.approx(expected)


@pytest.mark.parametrize("gamma", [0, 0.5, 1.5])
def test_focal_loss_has_a_finite_gradient_at_certainty(gamma):
    logits = torch.tensor([[200.0, -200.0]] * 2, requires_grad=True)
    softmax_focal_loss(logits, torch.tensor([0, 1]), gamma).sum().backward()
    assert logits.grad.isfinite().all()
