import pytest
import torch

from cst_d2.solver.muon import Muon, orthogonalize


@pytest.mark.parametrize("shape", [(8, 72), (72, 8)])
def test_orthogonalizing_keeps_the_singular_vectors_and_evens_out_the_values(shape):
    matrices = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0)) * torch.logspace(-1, 0, shape[1])
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    values = left.mT @ orthogonalize([matrices])[0] @ right.mT
    diagonal = values.diagonal(dim1=1, dim2=2)
    assert torch.allclose(values, diagonal.diag_embed(), atol=1e-4) and 0.6 < diagonal.min() < diagonal.max() < 1.25


def test_matrices_of_many_shapes_get_what_the_plain_iteration_gives_each():
    torch.manual_seed(0)
    shapes = [(2, 16, 144), (3, 40, 16), (1, 16, 16), (2, 32, 600), (1, 1, 9)]
    batches = [torch.randn(shape) * torch.logspace(-4, 0, shape[1])[:, None] for shape in shapes]
    batches.append(torch.randn(2, 32, 2) @ torch.randn(2, 2, 90))  # of rank 2
    for batch, result in zip(batches, orthogonalize(batches), strict=True):
        for x, actual in zip(batch.double(), result, strict=True):
            x = x / x.norm()
            for _ in range(4):
                gram = x @ x.T
                x = 3.4445 * x - 4.775 * gram @ x + 2.0315 * gram @ gram @ x
            assert (actual - x).norm() < 1e-3 * x.norm()  # bf16, in which Muon usually runs, has 2e-2
    assert not orthogonalize([torch.zeros(1, 4, 9)])[0].any()


def test_steps_equal_those_of_pytorchs_muon_and_adamw():
    torch.manual_seed(0)
    start = torch.randn(8, 3, 3, 4), torch.randn(8)
    kernel, bias = (each.clone().requires_grad_() for each in start)
    matrix, vector = start[0].flatten(1).clone().requires_grad_(), start[1].clone().requires_grad_()
    groups = [{"params": [each], "muon": each is kernel, "weight_decay": 0.1} for each in (kernel, bias)]
    optimizers = (
        Muon(groups, 0.01, 0.9),
        torch.optim.Muon([matrix], 0.01, 0.1, 0.9, ns_steps=4, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([vector], 0.01, weight_decay=0.1),
    )
    for _ in range(3):
        kernel.grad, bias.grad = map(torch.randn_like, start)
        matrix.grad, vector.grad = kernel.grad.flatten(1).clone(), bias.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert torch.allclose(bias, vector, atol=1e-6)
    assert (kernel.flatten(1) - matrix).norm() < 0.05 * (kernel - start[0]).norm()  # PyTorch's computes in bf16
