"""Each fast path against the plain computation, on seeded random shapes."""

import copy

import pytest
import torch
from detectron2.layers import Conv2d, FrozenBatchNorm2d
from detectron2.modeling.poolers import ROIPooler
from detectron2.modeling.proposal_generator import StandardRPNHead
from detectron2.structures import Boxes
from torch.nn import functional as F

from cst_d2.modeling.kernels.convolution import speed_up_convolutions
from cst_d2.modeling.kernels.roi_align import pool
from cst_d2.modeling.kernels.rpn_patches import predict_at, predict_everywhere
from cst_d2.modeling.kernels.winograd import pays_off, winograd_conv2d


def assert_same(fast, fast_inputs, plain, plain_inputs=None):
    """The same values, and the same gradients for a random upstream one."""
    upstream = torch.randn_like(plain)
    results = [
        (output, *torch.autograd.grad(output, inputs, upstream))
        for output, inputs in ((fast, fast_inputs), (plain, plain_inputs or fast_inputs))
    ]
    for ours, wanted in zip(*results, strict=True):
        assert ours.shape == wanted.shape
        assert (ours - wanted).norm() <= 2e-5 * wanted.norm()


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 8, 12), (3, 13, 6), (50, 7, 7), (2, 61, 90)])
def test_winograd(shape):
    torch.manual_seed(0)
    x, weight, bias = (torch.randn(s, requires_grad=True) for s in ((shape[0], 5, *shape[1:]), (7, 5, 3, 3), 7))
    assert_same(winograd_conv2d(x, weight, bias), (x, weight, bias), F.conv2d(x, weight, bias, padding=1))


@pytest.mark.parametrize("size", [(3, 4), (33, 30)])
@pytest.mark.parametrize("norm", ["none", "frozen", "live"])
@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 1},
        {"kernel_size": 1, "stride": 2},
        {"kernel_size": 3, "padding": 1},
        {"kernel_size": 3, "padding": 1, "stride": 2},
        {"kernel_size": 3, "padding": 2, "dilation": 2},
        {"kernel_size": 3, "padding": 1, "groups": 4},
    ],
)
def test_convolutions(options, norm, size):
    torch.manual_seed(0)
    layer = {"none": None, "frozen": FrozenBatchNorm2d(64), "live": torch.nn.GroupNorm(2, 64)}[norm]
    plain = Conv2d(64, 64, bias=layer is None, norm=layer, **options)
    for buffer in plain.buffers():
        buffer.uniform_(0.5, 2) if buffer.is_floating_point() else None
    fast = speed_up_convolutions(copy.deepcopy(plain))
    assert type(fast) is not Conv2d
    x = torch.randn(2, 64, *size).contiguous(memory_format=torch.channels_last).requires_grad_()
    assert pays_off(fast, x) == (options == {"kernel_size": 3, "padding": 1} and size == (33, 30))
    assert_same(fast(x), (x, *fast.parameters()), plain(x), (x, *plain.parameters()))


@pytest.mark.parametrize(("sampling_ratio", "kind"), [(0, "ROIAlignV2"), (2, "ROIAlignV2"), (0, "ROIAlign")])
@pytest.mark.parametrize("seed", range(4))
def test_roi_align(seed, sampling_ratio, kind):
    torch.manual_seed(seed)
    maps = [torch.randn(3, 4, 320 // stride, 448 // stride, requires_grad=True) for stride in (4, 8, 16, 32)]
    corners = torch.rand(60, 2) * 500 - 60  # some lie partly or wholly outside the image
    boxes = torch.cat([corners, corners + torch.rand(60, 2) ** 3 * 600], dim=1)
    special = torch.tensor([[0, 0, 0, 0], [9, 9, 9, 50], [0, 0, 448, 320], [0, 0, 900, 900], [20, 20, 21, 21.0]])
    batch = [boxes, boxes[:0], special]
    pooler = ROIPooler(7, [1 / 4, 1 / 8, 1 / 16, 1 / 32], sampling_ratio, kind)
    assert_same(pool(pooler, maps, batch), maps, pooler(maps, [Boxes(each) for each in batch]))


def test_rpn_on_patches():
    torch.manual_seed(0)
    head = StandardRPNHead(in_channels=6, num_anchors=3)
    maps = [torch.randn(2, 6, height, width, requires_grad=True) for height, width in ((5, 7), (3, 4), (1, 1))]
    anchors = torch.stack([torch.randperm(3 * (35 + 12 + 1)) for _ in range(2)])  # all, the edges included
    dense = [
        torch.cat([level.permute(0, 2, 3, 1).reshape(2, -1, width) for level in levels], dim=1)
        for levels, width in zip(head(maps), (1, 4), strict=True)
    ]
    expected = torch.cat(dense, dim=2).gather(1, anchors[..., None].expand(-1, -1, 5))
    assert_same(predict_at(head, maps, anchors), (*maps, *head.parameters()), expected)
    torch.testing.assert_close(predict_everywhere(head, maps), torch.cat(dense, dim=2))


@pytest.mark.parametrize("kind", ["ROIAlignV2", "ROIAlign"])  # the second takes the path of a GPU
def test_sixteen_bit_maps_do_not_round_the_boxes(kind):
    torch.manual_seed(0)
    maps, boxes = [torch.randn(1, 2, 8, 300).bfloat16()], torch.tensor([[1100.5, 3, 1107.5, 20]])
    pooler = ROIPooler(7, [1 / 4], 0, kind)
    with torch.autocast("cpu", torch.bfloat16):
        pooled = pool(pooler, maps, [boxes])
    torch.testing.assert_close(pooled, pooler([maps[0].float()], [Boxes(boxes)]).bfloat16())
